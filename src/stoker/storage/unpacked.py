"""Seekable copies, in the cache, of files that can only be decoded from their start.

A copy is the line `stoker unpacked 1`, a stamp of the file's version, and Zstandard frames of 256 KiB each.
It ends with a table of each frame's end, decoded size and CRC-32, and the number of frames, all int64.

If the cache cannot be written, the copy goes to a temporary folder for this run. If that fails too, each
block is decoded from the start of its file. A file written with `zstd --long` needs its window in memory, up
to 2 GiB, while it is copied.
"""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
import threading
import zlib
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from stoker.core.errors import DataError, is_shortage, printable, warn
from stoker.core.keys import Ints, digest
from stoker.storage.atomic import AtomicFile
from stoker.storage.binary import Bytes
from stoker.storage.file import File
from stoker.storage.home import cache_home
from stoker.storage.shortages import patiently

FRAME = 256 << 10
#: A file that unpacks to no more than this is about one block, so a copy would save nothing.
SMALL_FRAMES = 8
_MAGIC = b"stoker unpacked 1\n"
#: The folders that this process has failed to write to.
_unwritable: set[Path] = set()
_scratch_lock = threading.Lock()


@dataclass(frozen=True)
class Unpacked:
    """What a file decodes to, readable at any place."""

    file: File
    #: Tells apart the copies of one file that are decoded in different ways.
    variant: str
    #: Decodes the file from its start, into whole frames and then the rest.
    decode: Callable[[], Iterator[bytes]]

    def chunks(self) -> Generator[bytes, None, None]:
        """Everything, in order. Reading to the end leaves the seekable copy; close it if you stop sooner."""
        if folder := writable_folder():
            path, head = copy_of(self.file, self.variant, folder)
            with PartialCopy(path, head) as draft:
                # Ranks open a file together. Only the first has to write the copy.
                if not read_copy(path, head, [0]):
                    yield from draft.record(self.decode())
                    return
        yield from self.decode()

    def read_ranges(self, starts: Ints, lengths: Ints) -> Bytes:
        """The ranges end to end, as `File.read_ranges` gives them."""
        ends = starts + lengths
        needed = np.cumsum(
            np.bincount(starts // FRAME, minlength=(top := int(ends.max(initial=0)) // FRAME + 2))
            - np.bincount(-(-ends // FRAME), minlength=top)
        )
        wanted = np.flatnonzero(needed)
        data = np.frombuffer(b"".join(self._frames(wanted.tolist())), np.uint8)
        places = np.searchsorted(wanted, starts // FRAME) * FRAME + starts % FRAME
        if (places + lengths > len(data))[lengths > 0].any():
            raise DataError(
                f"{self.file.location}: it is shorter than its index says. Open the dataset again."
            )
        ranges = zip(places.tolist(), lengths.tolist(), strict=True)
        return np.concatenate([data[:0], *(data[at : at + length] for at, length in ranges)])

    def _frames(self, wanted: list[int]) -> list[Any]:
        if not wanted:
            return []
        chosen = set(wanted)
        if folder := writable_folder():
            path, head = copy_of(self.file, self.variant, folder)
            if (frames := read_copy(path, head, wanted)) is not None:
                return frames
            if wanted[-1] >= SMALL_FRAMES:
                with PartialCopy(path, head) as draft:
                    # Another thread or rank may have written it while this one waited for the lock.
                    return read_copy(path, head, wanted) or [
                        frame for at, frame in enumerate(draft.record(self.decode())) if at in chosen
                    ]
        return [
            frame for at, frame in zip(range(wanted[-1] + 1), self.decode(), strict=False) if at in chosen
        ]


def copy_of(file: File, variant: str, folder: Path) -> tuple[Path, bytes]:
    """Where the file's copy lies, and what it starts with if it is up to date."""
    # The name leaves out the version, so that a new copy replaces the one that it outdates.
    stamp = digest(file.size, file.version or _this_process())
    return folder / digest(file.key, variant), _MAGIC + stamp.encode()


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
        # Two threads must not make a folder each, since the one that is not kept would be deleted.
        with contextlib.suppress(OSError), _scratch_lock:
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
