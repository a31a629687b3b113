"""The files of a cache, and how rows are added to them.

A cache is a folder that holds:

- `cache.json`, which describes it to people;
- `<machine>.rows`, records end to end;
- `<machine>.journal`, an `ENTRY` for each of those, appended after it;
- `<number>.form`, each form in use, named by its hash.

Files are only ever appended to, which one kernel does atomically, so writers need no lock that could be left
held. Network file systems do not, and so each machine has its own two files. Nothing is synced: a reader
trusts no byte that it has not checked.
"""

from __future__ import annotations

import contextlib
import errno
import importlib
import platform
import shutil
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.caching.records import Bytes
from stoker.core.errors import printable, warn
from stoker.core.keys import Ints, derive, digest, keys_for
from stoker.storage import write_atomically

crc32c: Any
try:
    crc32c = importlib.import_module("stoker._records").crc32c
except ImportError:
    crc32c = None

VERSION = 1
#: Part of every key, so that installations with and without the native module keep their caches apart.
FORMAT = f"stoker cache {VERSION}, {'crc32' if crc32c is None else 'crc32c'}"
DESCRIPTION = "cache.json"
#: Its size divides that of a page, so an append that is under way, or was killed, ends at an entry's end.
#: `row` has the row's number above a check of the whole entry.
ENTRY = np.dtype([("row", "<u8"), ("start", "<i8"), ("form", "<u8"), ("size", "<u4"), ("checksum", "<u4")])
#: The form of a row that a step dropped.
DROPPED = 1
_CHECK_BITS = 24
#: A cache leaves this much of the disk, or a twentieth of a small one, to checkpoints and logs.
_RESERVE = 1 << 30

_warned: set[Path] = set()


def machine() -> str:
    return digest(platform.node())[:12]


def form_number(form: str) -> int:
    return derive(form) | 2


def form_path(folder: Path, number: int) -> Path:
    return folder / f"{number:016x}.form"


def checksums(key: int, rows: Ints, data: Bytes, offsets: Ints) -> NDArray[np.uint32]:
    """They hold for one row of one cache, so even a sound record is no good in another place."""
    starts, sizes = np.ascontiguousarray(offsets[:-1]), np.diff(offsets)
    if crc32c is not None:
        sums = crc32c(data, starts, sizes)
    else:
        spans = map(slice, starts.tolist(), offsets[1:].tolist())
        sums = np.fromiter(map(zlib.crc32, map(data.data.__getitem__, spans)), np.uint32, len(rows))
    return sums ^ keys_for(key, rows).astype(np.uint32)


def _sealed(key: int, rows: NDArray[Any], entries: NDArray[Any]) -> NDArray[np.uint64]:
    check = keys_for(key, rows)
    for name in ("start", "form", "size", "checksum"):
        check = keys_for(key, check ^ entries[name].astype(np.uint64))
    return rows.astype(np.uint64) << np.uint64(_CHECK_BITS) | check >> np.uint64(64 - _CHECK_BITS)


def sound_entries(key: int, data: bytes) -> tuple[Ints, NDArray[Any]]:
    """The entries in some of a journal that pass their check, and their rows."""
    entries = np.frombuffer(data, ENTRY, len(data) // ENTRY.itemsize)
    rows = (entries["row"] >> np.uint64(_CHECK_BITS)).astype(np.int64)
    sound = (entries["row"] == _sealed(key, rows, entries)) & (entries["form"] > 0)
    return rows[sound], entries[sound]


@dataclass(frozen=True)
class Writer:
    """Holds nothing open, so it can go to any thread or process, and outlives the folder's deletion."""

    folder: Path
    description: str

    @property
    def key(self) -> int:
        return derive(self.folder.name)

    def add(self, rows: Ints, form: str | None, data: Bytes, offsets: Ints) -> bool:
        """Keeps the records of `rows`, or without a form that they were dropped. False if it cannot."""
        try:
            self._add(rows, form, data, offsets)
        except FileNotFoundError:
            # The folder was deleted in mid-write. The next write makes it again.
            return False
        except OSError as error:
            if self.folder not in _warned:
                _warned.add(self.folder)
                warn(
                    f"cache() cannot write to {printable(self.folder.parent)} ({error.strerror}), so rows "
                    "that it does not hold yet are computed in every epoch. Pass it a `path` with free space."
                )
            return False
        return True

    def is_writable(self) -> bool:
        """Finds out by adding nothing, so that the warning comes from the caller's own process."""
        return self.add(np.zeros(0, np.int64), None, np.zeros(0, np.uint8), np.zeros(1, np.int64))

    def _add(self, rows: Ints, form: str | None, data: Bytes, offsets: Ints) -> None:
        if not (self.folder / DESCRIPTION).exists():
            write_atomically(self.folder / DESCRIPTION, [self.description.encode()])
        disk = shutil.disk_usage(self.folder)
        if disk.total and disk.free < len(data) + min(_RESERVE, disk.total // 20):
            raise OSError(errno.ENOSPC, "the disk is nearly full")
        if np.diff(offsets).max(initial=0) >= 1 << 32:
            raise OSError(errno.EFBIG, "a row is larger than 4 GiB")
        entries = np.zeros(len(rows), ENTRY)
        entries["form"] = DROPPED if form is None else self._put_form(form)
        entries["start"] = _append(self.folder / f"{machine()}.rows", data) + offsets[:-1]
        entries["size"] = np.diff(offsets)
        entries["checksum"] = checksums(self.key, rows, data, offsets)
        entries["row"] = _sealed(self.key, rows, entries)
        _append(self.folder / f"{machine()}.journal", entries.view(np.uint8), ENTRY.itemsize)

    def _put_form(self, form: str) -> int:
        number, text = form_number(form), form.encode()
        with contextlib.suppress(OSError):
            if form_path(self.folder, number).read_bytes() == text:
                return number
        write_atomically(form_path(self.folder, number), [text])
        return number


def _append(path: Path, data: Bytes, grain: int = 1) -> int:
    """Returns where the data starts, which is at a multiple of `grain` even after a torn append."""
    with open(path, "ab", buffering=0) as file:
        if gap := -file.tell() % grain:
            data = np.concatenate([np.zeros(gap, np.uint8), data])
        written = file.write(data.data)
        start = file.tell() - written
        # A short write tells no cause: the next one either raises it, or goes on past the 2 GiB of one call.
        # If another writer has come between the two, checksums show it.
        while written < len(data):
            written += file.write(data.data[written:])
    return start + gap
