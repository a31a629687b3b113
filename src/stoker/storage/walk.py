"""The files under a local folder, found without a `stat` for each."""

from __future__ import annotations

import heapq
import os
from collections.abc import Iterator
from pathlib import Path

from stoker.storage.patterns import Glob, is_junk


def walk(root: str, glob: Glob, folders: list[str]) -> Iterator[str]:
    """Finds the files' relative paths, in any order. Adds the folders directly in `root` to `folders`.

    Each folder is entered once: by its real name if it has one under `root`, else by its first link.
    """
    # A link to a folder above the root is a loop too, and would bring in the root's neighbours.
    seen = {_identity(parent) for parent in Path(os.path.realpath(root)).parents}
    pending = [(0, "", glob.start)]
    while pending:
        links, folder, state = heapq.heappop(pending)
        path = os.path.join(root, folder)
        identity = _identity(path)
        if identity in seen:
            continue
        seen.add(identity)
        if folder.count("/") == 1:
            folders.append(folder[:-1])
        everything = glob.done(state)
        with os.scandir(path) as entries:
            for entry in entries:
                name = entry.name
                if is_junk(name):
                    continue
                if entry.is_file(follow_symlinks=False) or _is_link_to_file(entry):
                    if everything or glob.done(glob.step(state, name)):
                        yield folder + name
                elif entry.is_dir() and (inner := glob.step(state, name)):
                    heapq.heappush(pending, (links + entry.is_symlink(), f"{folder}{name}/", inner))


def _identity(path: str | Path) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino


def _is_link_to_file(entry: os.DirEntry[str]) -> bool:
    """Tells whether an entry links to a file. A broken link counts, so that reading it reports it missing."""
    return entry.is_symlink() and (os.path.isfile(entry.path) or not os.path.exists(entry.path))
