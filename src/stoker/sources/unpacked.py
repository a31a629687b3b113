"""Seekable copies, in the cache, of files that can only be decoded from their start.

A copy is the line `stoker unpacked 1`, a stamp of the file's version, and Zstandard frames of 256 KiB each.
It ends with a table of each frame's end, decoded size and CRC-32, and the number of frames, all int64.
"""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from stoker.core.errors import is_shortage, printable, warn
from stoker.core.keys import digest
from stoker.storage import AtomicFile, File, cache_home
from stoker.storage.shortages import patiently

FRAME = 256 << 10
#: A file that unpacks to no more than this is about one block, so a copy would save nothing.
SMALL_FRAMES = 8
_MAGIC = b"stoker unpacked 1\n"
#: The folders that this process has failed to write to.
_unwritable: set[Path] = set()


def copy_of(file: File, encoding: str, folder: Path) -> tuple[Path, bytes]:
    """Where the file's copy lies, and what it starts with if it is up to date."""
    # The name leaves out the version, so that a new copy replaces the one that it outdates.
    stamp = digest(file.size, file.version or _this_process())
    return folder / digest(file.key, encoding), _MAGIC + stamp.encode()


@functools.cache
def _this_process() -> bytes:
    """Stands in for the version of a file that has none, so that its copy is not trusted by a later run."""
    return os.urandom(8)


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="stoker-")


def writable_folder() -> Path | None:
    folder = cache_home("unpacked")
    if folder in _unwritable:
        with contextlib.suppress(OSError):
            folder = Path(_scratch().name)
    return None if folder in _unwritable else folder


class PartialCopy:
    """A copy on its way to the disk. A disk that refuses it costs a warning, not the read."""

    def __init__(self, path: Path, head: bytes) -> None:
        self._path, self._head = path, head
        self._cleanup = contextlib.ExitStack()
        self._failed = False

    def __enter__(self) -> PartialCopy:
        from filelock import FileLock

        with self._guarded():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._cleanup.enter_context(FileLock(self._path.with_suffix(".lock"), thread_local=False))
            file = AtomicFile(self._path, sync=False, draft=self._path.with_suffix(".draft"))
            self._file = self._cleanup.enter_context(file)
            self._file.out.write(self._head)
        return self

    def __exit__(self, *exception: object) -> None:
        with contextlib.suppress(OSError):
            self._cleanup.close()

    def record(self, frames: Iterator[bytes]) -> Iterator[bytes]:
        table = []
        zstd = pa.Codec("zstd", 1)
        for frame in frames:
            if not self._failed:
                with self._guarded():
                    packed = zstd.compress(frame)
                    self._file.out.write(packed)
                    table.append((self._file.out.tell(), len(frame), zlib.crc32(packed)))
            yield frame
        if not self._failed and len(table) > SMALL_FRAMES:
            with self._guarded():
                self._file.out.write(np.append(table, len(table)).astype("<i8").tobytes())
                self._file.publish()

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._failed = True
            if is_shortage(error):
                return
            _unwritable.add(self._path.parent)
            warn(
                f"Files cannot be unpacked into {printable(self._path.parent)} ({error.strerror}), "
                "so reading them is slower. Set STOKER_CACHE_DIR to a writable folder with free space."
            )


def read_copy(path: Path, head: bytes, wanted: list[int]) -> list[Any] | None:
    """None for a copy that is missing, outdated or damaged."""
    try:
        with patiently(lambda: open(path, "rb", buffering=0)) as copy:
            size = os.fstat(copy.fileno()).st_size
            count = int.from_bytes(os.pread(copy.fileno(), 8, size - 8), "little")
            if copy.read(len(head)) != head or not wanted[-1] < count < size:
                return None
            frames = []
            for at in wanted:
                entries = os.pread(copy.fileno(), 48, size - 8 - 24 * (count - at + 1))
                start, _, _, end, length, checksum = np.frombuffer(entries, "<i8").tolist()
                start = start if at else len(head)
                if not (0 < end - start < 2 * FRAME and 0 < length <= FRAME):
                    return None
                packed = os.pread(copy.fileno(), end - start, start)
                if zlib.crc32(packed) != checksum:
                    return None
                frames.append(pa.decompress(packed, length, "zstd"))
            return frames
    except (OSError, ValueError, OverflowError) as error:
        if is_shortage(error):
            raise
        return None
