"""The disk cache of remote bytes: what an entry is, and how one is found.

Under `stoker-1/<dataset>/`, a file that is one row lies at `<xx>/<file>`. Any other is kept as the extents
that were fetched, at `<file>/<version>-<region>/<start>-<end>`: so a later read hits however its ranges were
merged, and a rank stores only its own share. An entry is its CRC-32, the length of a label, the label (a
version), and the bytes.

A server that sends neither `ETag` nor `Last-Modified` shows a change only by size, so a later run reuses
nothing from it. For a list of URLs, finding the versions takes one `HEAD` request for each file in each run.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import os
import struct
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from stoker.core.buffers import read_buffers
from stoker.core.keys import digest
from stoker.storage.binary import Bytes
from stoker.storage.home import scanning
from stoker.storage.options import StorageOptions
from stoker.storage.remote.eviction import Evictor
from stoker.storage.remote.spans import Span
from stoker.storage.shortages import patiently

_HEADER = struct.Struct("<IH")
#: An extent is read whole, to check it.
_EXTENT = 1 << 19
#: Extents are filed by region, so that finding one costs the same in a file of any size.
_REGION = 1 << 24


@dataclass(frozen=True)
class Whole:
    data: Bytes
    version: str
    #: If not, the server has to confirm the version first.
    current: bool


@dataclass(frozen=True)
class CachedFile:
    """The extents of one version of one file. Made by the thread that reads, and used by any."""

    evictor: Evictor
    folder: str
    version: str
    #: Whether the bytes are for an index, and so may never be wanted again.
    scan: bool

    def read(self, spans: list[Span], put: Callable[[int, Bytes], None]) -> list[Span]:
        """Hands over each extent that overlaps the spans, and returns where those lie."""
        ends = [end for _, end in spans]
        held = []
        for region in {
            at for start, end in spans for at in range(start // _REGION, (end - 1) // _REGION + 1)
        }:
            for start, end in self._extents(region):
                at = bisect.bisect_right(ends, start)
                if at < len(spans) and spans[at][0] < end:
                    path = self._path(start, end)
                    entry = _load(path)
                    if entry and entry[0] == self._label(start) and len(entry[1]) == end - start:
                        put(start, entry[1])
                        held.append((start, end))
                        if not self.scan:
                            self.evictor.touch(path)
                    else:
                        self.evictor.discard(path)
        return held

    def write(self, start: int, data: Bytes) -> None:
        if not os.path.isdir(os.path.dirname(self._path(start, start))):
            for name in _names(self.folder):
                if not name.startswith(self.version):
                    self.evictor.discard(f"{self.folder}/{name}")
        entries, at, end = [], start, start + len(data)
        while at < end:
            stop = min(at + _EXTENT, (at // _REGION + 1) * _REGION, end)
            entries.append(_entry(self._path(at, stop), self._label(at), data[at - start : stop - start]))
            at = stop
        self.evictor.store(entries, self.scan)

    def _label(self, start: int) -> str:
        return f"{self.version} {start}"

    def _path(self, start: int, end: int) -> str:
        return f"{self.folder}/{self.version}-{start // _REGION}/{start}-{end}"

    def _extents(self, region: int) -> list[Span]:
        parts = (name.partition("-") for name in _names(f"{self.folder}/{self.version}-{region}"))
        return [(int(start), int(end)) for start, _, end in parts if start.isdecimal() and end.isdecimal()]


@dataclass(frozen=True)
class DiskCache:
    """One opened dataset's view of the cache."""

    evictor: Evictor

    def file(self, key: str, stamp: tuple[int, str]) -> CachedFile:
        # Nothing would tell of a change to a file without a version, so its bytes serve this opening alone.
        version = digest(stamp[0], stamp[1] or self.evictor.opened)[:16]
        return CachedFile(self.evictor, f"{self.evictor.own}/{digest(key)}", version, scanning.get())

    def read_whole(self, key: str, stamp: tuple[int, str] | None) -> Whole | None:
        """Without a listing's stamp, an entry is current if it has been used since the dataset was opened."""
        path = self._path(key)
        entry = _load(path, read_buffers.reserve)
        if entry is None:
            return None
        version, data, used = entry
        current = stamp == (len(data), version) if stamp and version else used >= self.evictor.opened
        if current:
            self.evictor.touch(path)
        return Whole(data, version, current) if current or (version and not stamp) else None

    def confirm_whole(self, key: str) -> None:
        self.evictor.touch(self._path(key))

    def write_wholes(self, files: list[tuple[str, str, Bytes]]) -> None:
        self.evictor.store(
            [_entry(self._path(key), version, data) for key, version, data in files], scan=False
        )

    def _path(self, key: str) -> str:
        name = digest(key)
        return f"{self.evictor.own}/{name[:2]}/{name}"


def cache_for(options: StorageOptions, always: bool = False) -> DiskCache | None:
    """The cache that the user asked for, if any; with `always`, the default one otherwise."""
    if not (options.caches or always):
        return None
    cache = _cache(options.cache_folder, options.cache_bytes, options.dataset, options.opened, os.getpid())
    cache.evictor.touch(cache.evictor.own)
    return cache


@functools.lru_cache(maxsize=64)
def _cache(folder: Path, size: int | None, dataset: str, opened: int, process: int) -> DiskCache:
    return DiskCache(Evictor(folder / "stoker-1", size, digest(dataset)[:16], opened))


def _names(folder: str) -> list[str]:
    with contextlib.suppress(OSError):
        return os.listdir(folder)
    return []


def _entry(path: str, label: str, data: Bytes) -> tuple[str, int, Callable[[], list[Any]]]:
    """The checksum waits until there is room: a full cache refuses most of what it is offered."""
    text = label.encode()[:0xFFFF]

    def pieces() -> list[Any]:
        return [_HEADER.pack(zlib.crc32(data.data, zlib.crc32(text)), len(text)) + text, data.data]

    return path, _HEADER.size + len(text) + len(data), pieces


def _load(path: str, reserve: Callable[[int], None] = lambda nbytes: None) -> tuple[str, Bytes, int] | None:
    """The label, the bytes and the time of last use; None for an entry that is missing or damaged."""
    try:
        with patiently(lambda: open(path, "rb", buffering=0)) as file:
            status = os.fstat(file.fileno())
            reserve(status.st_size)
            raw, used = file.readall(), status.st_mtime_ns
        checksum, length = _HEADER.unpack_from(raw)
        if zlib.crc32(memoryview(raw)[_HEADER.size :]) == checksum:
            start = _HEADER.size + length
            return raw[_HEADER.size : start].decode(), np.frombuffer(raw, np.uint8, offset=start), used
    except (OSError, struct.error, ValueError):
        pass
    return None
