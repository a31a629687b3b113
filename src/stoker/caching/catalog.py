"""Lists and clears the caches in a folder."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from stoker.caching.journal import DESCRIPTION, ENTRY, VERSION, sound_entries
from stoker.core.errors import ConfigError, printable, quoted
from stoker.core.keys import derive
from stoker.storage import cache_home

_NAME = re.compile(r"[0-9a-f]{32}")
_OWN_FILE = re.compile(rf"{re.escape(DESCRIPTION)}|[0-9a-f]+\.(rows|journal|form)|\..*\.draft|\.nfs.*")


@dataclass(frozen=True)
class CacheInfo:
    path: Path
    #: The calls that made the dataset, as printable text.
    dataset: str
    #: The dataset's rows, and how many of those the cache holds or knows to be dropped.
    rows: int
    kept: int
    #: In bytes.
    size: int
    #: When it was last written to, in seconds since 1970.
    modified: float


def description_of(dataset: str, rows: int, key: str | int | None) -> str:
    about = {"stoker_cache": VERSION, "dataset": dataset, "rows": rows, "key": key}
    return json.dumps(about, indent=2) + "\n"


def list_caches(path: str | os.PathLike[str] | None = None) -> list[CacheInfo]:
    """The caches under the `path` that `cache()` was given, the most recently written first."""
    found = []
    for folder in _folders(path):
        with contextlib.suppress(FileNotFoundError):
            found.append(_info(folder))
    return sorted(found, key=lambda info: -info.modified)


def clear_caches(
    path: str | os.PathLike[str] | None = None, names: Iterable[str] | None = None
) -> list[CacheInfo]:
    """Deletes all caches under `path`, or those whose folders' names start with `names`, and returns them.

    Nothing else in `path` is touched. A run that is using one computes its rows again.
    """
    caches = list_caches(path)
    if names is not None:
        chosen = {}
        for name in names:
            matches = [info for info in caches if name and info.path.name.startswith(name)]
            if len(matches) != 1:
                raise ConfigError(
                    f"{quoted([name])} names {len(matches) or 'no'} caches. The caches are "
                    f"{quoted(info.path.name for info in caches)}."
                )
            chosen[matches[0].path] = matches[0]
        caches = list(chosen.values())
    for info in caches:
        # Moved away first, so that a run which is filling it cannot keep the folder from being empty.
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(info.path.rename(info.path.with_name(os.urandom(16).hex())))
    return caches


def _folders(path: str | os.PathLike[str] | None) -> list[Path]:
    home = cache_home("rows") if path is None else Path(path).expanduser()
    return [folder for folder in home.iterdir() if _is_cache(folder)] if home.is_dir() else []


def _is_cache(folder: Path) -> bool:
    """Other tools name folders by hashes too, so one that holds anything else is left alone."""
    if not _NAME.fullmatch(folder.name) or folder.is_symlink():
        return False
    try:
        names = os.listdir(folder)
    except OSError:
        return False
    ours = any(name.endswith(".journal") for name in names) or _description(folder) is not None
    return ours and all(map(_OWN_FILE.fullmatch, names))


def _description(folder: Path) -> tuple[str, int] | None:
    try:
        about = json.loads((folder / DESCRIPTION).read_bytes())
        return (printable(about["dataset"]), int(about["rows"])) if about["stoker_cache"] else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _info(folder: Path) -> CacheInfo:
    dataset, count = _description(folder) or ("(its description is missing or damaged)", 0)
    kept = np.zeros(count, bool)
    for path in folder.glob("*.journal"):
        with open(path, "rb") as file:
            while data := file.read(ENTRY.itemsize << 17):
                rows, _ = sound_entries(derive(folder.name), data)
                kept[rows[rows < count]] = True
    files = [path.stat() for path in folder.iterdir() if not path.name.startswith(".")]
    modified = max((file.st_mtime for file in files), default=0.0)
    return CacheInfo(folder, dataset, count, int(kept.sum()), sum(file.st_size for file in files), modified)
