"""Writes a file under another name and then renames it, so that a reader finds all of it or none."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any


class AtomicFile:
    """A file that appears at `path` on `publish`. As a context manager, it removes a draft that did not.

    With `sync` the file also outlives a loss of power. Caches do without that, since their readers check what
    they find and can make it again. A writer that holds a lock may name its `draft`, so that the next one
    overwrites whatever a killed process has left.
    """

    def __init__(self, path: Path, *, sync: bool, draft: Path | None = None, buffering: int = -1) -> None:
        self._path, self._sync = path, sync
        self.draft = draft or path.with_name(f".{path.name}.{os.urandom(6).hex()}.draft")
        self._published = False
        path.parent.mkdir(parents=True, exist_ok=True)
        self.out = open(self.draft, "wb", buffering)  # noqa: SIM115

    def __enter__(self) -> AtomicFile:
        return self

    def __exit__(self, *exception: object) -> None:
        self.discard()

    def finish(self) -> None:
        """Ends the writing, so that the draft can be read. `publish` may follow much later."""
        if not self.out.closed:
            self.out.flush()
            if self._sync:
                os.fsync(self.out.fileno())
            self.out.close()

    def publish(self) -> None:
        self.finish()
        os.replace(self.draft, self._path)
        self._published = True
        if self._sync:
            _sync_folder(self._path.parent)

    def discard(self) -> None:
        """Removes the draft, unless it has been published."""
        with contextlib.suppress(OSError):
            self.out.close()
        if not self._published:
            with contextlib.suppress(OSError):
                self.draft.unlink()


def write_atomically(path: Path, pieces: Iterable[Any], *, sync: bool = False) -> None:
    """Writes bytes-like pieces as one `AtomicFile`."""
    with AtomicFile(path, sync=sync) as file:
        file.out.writelines(pieces)
        file.publish()


def _sync_folder(folder: Path) -> None:
    """Makes a rename durable. Some network and FUSE file systems cannot sync a folder, which is no error."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
