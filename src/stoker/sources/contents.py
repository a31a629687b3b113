"""Ranges of what a file holds, even if it is compressed or not in UTF-8.

Such a file can only be decoded from its start. So the pass that indexes it also writes a seekable copy into
the cache: the line `stoker unpacked 1`, a stamp of the file's version, and Zstandard frames of 256 KiB each.
The copy ends with a table of each frame's end, decoded size and CRC-32, and the number of frames, all int64.
"""

from __future__ import annotations

import bz2
import codecs
import contextlib
import functools
import gzip
import io
import lzma
import os
import tempfile
import zlib
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stoker.core.errors import DataError, describe, printable, warn
from stoker.core.keys import Ints, digest
from stoker.storage import File, cache_home

_FRAME = 256 << 10
#: A file that unpacks to no more than this is about one block, so a copy would save nothing.
_SMALL_FRAMES = 8
_MAGIC = b"stoker unpacked 1\n"
_DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, pa.ArrowException)

#: The folders that this process has failed to write to.
_unwritable: set[Path] = set()


def codec_of(head: bytes) -> str:
    """The compression that a file's first ten bytes show, or "" for none."""
    if head[:3] == b"BZh" and head[4:10] in (b"1AY&SY", b"\x17rE8P\x90"):
        return "bz2"
    if head[1:4] == b"\x2a\x4d\x18" and head[0] >> 4 == 5:  # a skippable frame, as pzstd starts with
        return "zstd"
    magics = {b"\x1f\x8b\x08": "gzip", b"\xfd7zXZ\0": "xz", b"\x28\xb5\x2f\xfd": "zstd"}
    return next((codec for magic, codec in magics.items() if head.startswith(magic)), "")


@dataclass(frozen=True)
class Contents:
    file: File
    codec: str = ""
    #: The encoding to turn into UTF-8, or "" to leave the bytes as they are.
    encoding: str = ""

    @property
    def verbatim(self) -> bool:
        return not (self.codec or self.encoding)

    def head(self, size: int) -> bytes:
        if self.verbatim:
            return self.file.read(0, size)
        data = bytearray()
        for chunk in self._decoded():
            data += chunk
            if len(data) >= size:
                break
        return bytes(data[:size])

    def chunks(self) -> Generator[bytes, None, None]:
        """Everything, in order. Reading to the end leaves the seekable copy; close it if you stop sooner."""
        folder = None if self.verbatim else _writable_folder()
        if folder:
            path, head = self._copy_in(folder), self._head_of_copy()
            with _Draft(path, head) as draft:
                # Ranks open a file together. Only the first has to write the copy.
                if not _read_copy(path, head, [0]):
                    yield from draft.record(self._decoded())
                    return
        yield from self._decoded()

    def read_ranges(self, starts: Ints, lengths: Ints) -> NDArray[np.uint8]:
        """The ranges end to end, as `File.read_ranges` gives them."""
        if self.verbatim:
            return self.file.read_ranges(starts, lengths)
        ends = starts + lengths
        needed = np.cumsum(
            np.bincount(starts // _FRAME, minlength=(top := int(ends.max(initial=0)) // _FRAME + 2))
            - np.bincount(-(-ends // _FRAME), minlength=top)
        )
        wanted = np.flatnonzero(needed)
        data = np.frombuffer(b"".join(self._frames(wanted.tolist())), np.uint8)
        places = np.searchsorted(wanted, starts // _FRAME) * _FRAME + starts % _FRAME
        if (places + lengths > len(data))[lengths > 0].any():
            raise DataError(
                f"{self.file.location}: it is shorter than its index says. Open the dataset again."
            )
        ranges = zip(places.tolist(), lengths.tolist(), strict=True)
        return np.concatenate([data[:0], *(data[at : at + length] for at, length in ranges)])

    def read(self, start: int, stop: int) -> bytes:
        return self.read_ranges(np.array([start]), np.array([stop - start])).tobytes()

    def _frames(self, wanted: list[int]) -> list[Any]:
        if not wanted:
            return []
        chosen = set(wanted)
        if folder := _writable_folder():
            path, head = self._copy_in(folder), self._head_of_copy()
            if (frames := _read_copy(path, head, wanted)) is not None:
                return frames
            if wanted[-1] >= _SMALL_FRAMES:
                with _Draft(path, head) as draft:
                    # Another thread or rank may have written it while this one waited for the lock.
                    return _read_copy(path, head, wanted) or [
                        frame for at, frame in enumerate(draft.record(self._decoded())) if at in chosen
                    ]
        return [
            frame for at, frame in zip(range(wanted[-1] + 1), self._decoded(), strict=False) if at in chosen
        ]

    def _copy_in(self, folder: Path) -> Path:
        # The name leaves out the version, so that a new copy replaces the one that it outdates.
        return folder / digest(self.file.key, self.encoding)

    def _head_of_copy(self) -> bytes:
        return _MAGIC + digest(self.file.size, self.file.version or _this_process()).encode()

    def _decoded(self) -> Iterator[bytes]:
        """Whole frames, and then the rest."""
        held = bytearray()
        decoder = codecs.getincrementaldecoder(self.encoding)() if self.encoding else None
        stream = _decompressed(self.file.stream(), self.codec)
        lines = 1
        while True:
            try:
                chunk = raw = stream.read(_FRAME)
                if decoder:
                    chunk = decoder.decode(raw, not raw).encode()
                    lines += chunk.count(b"\n")
            except UnicodeError as error:
                raise DataError(
                    f"{self.file.location}: the text from line {lines} on is not all {self.encoding} "
                    f"({getattr(error, 'reason', error)}). Pass its real encoding as encoding=."
                ) from error
            except _DAMAGE as error:
                if not self.codec or isinstance(error, FileNotFoundError):
                    raise
                raise DataError(
                    f"{self.file.location}: its {self.codec} stream is cut short or damaged "
                    f"({printable(describe(error))}). Copy or write it again."
                ) from error
            held += chunk
            while len(held) >= _FRAME or (held and not raw):
                yield bytes(held[:_FRAME])
                del held[:_FRAME]
            if not raw:
                return


class _Inflater:
    """Reads a zlib stream, as TensorFlow writes with "ZLIB"."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._state = stream, zlib.decompressobj()

    def read(self, size: int) -> bytes:
        while not self._state.eof:
            packed = self._state.unconsumed_tail or self._stream.read(_FRAME)
            if data := self._state.decompress(packed, size):
                return data
            if not packed and not self._state.eof:
                raise EOFError("the end marker is missing")
        return b""


def _decompressed(stream: io.BufferedReader, codec: str) -> Any:
    if codec == "zstd":
        return pa.CompressedInputStream(stream, "zstd")
    openers: dict[str, Any] = {"gzip": gzip.open, "bz2": bz2.open, "xz": lzma.open, "zlib": _Inflater}
    return openers[codec](stream) if codec else stream


@functools.cache
def _this_process() -> bytes:
    """Stands in for the version of a file that has none, so that its copy is not trusted by a later run."""
    return os.urandom(8)


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="stoker-")


def _writable_folder() -> Path | None:
    folder = cache_home("unpacked")
    if folder in _unwritable:
        with contextlib.suppress(OSError):
            folder = Path(_scratch().name)
    return None if folder in _unwritable else folder


class _Draft:
    """A copy on its way to the disk. A disk that refuses it costs a warning, not the read."""

    def __init__(self, path: Path, head: bytes) -> None:
        self._path, self._head = path, head
        self._draft = path.with_suffix(".draft")
        self._cleanup = contextlib.ExitStack()
        self._failed = False

    def __enter__(self) -> _Draft:
        from filelock import FileLock

        with self._guarded():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._cleanup.enter_context(FileLock(self._path.with_suffix(".lock"), thread_local=False))
            self._cleanup.callback(self._draft.unlink, missing_ok=True)
            self._out = self._cleanup.enter_context(open(self._draft, "wb"))
            self._out.write(self._head)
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
                    self._out.write(packed)
                    table.append((self._out.tell(), len(frame), zlib.crc32(packed)))
            yield frame
        if not self._failed and len(table) > _SMALL_FRAMES:
            with self._guarded():
                self._out.write(np.append(table, len(table)).astype("<i8").tobytes())
                self._out.close()
                os.replace(self._draft, self._path)

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._failed = True
            _unwritable.add(self._path.parent)
            warn(
                f"Files cannot be unpacked into {printable(self._path.parent)} ({error.strerror}), "
                "so reading them is slower. Set STOKER_CACHE_DIR to a writable folder with free space."
            )


def _read_copy(path: Path, head: bytes, wanted: list[int]) -> list[Any] | None:
    """None for a copy that is missing, outdated or damaged."""
    try:
        with open(path, "rb", buffering=0) as copy:
            size = os.fstat(copy.fileno()).st_size
            count = int.from_bytes(os.pread(copy.fileno(), 8, size - 8), "little")
            if copy.read(len(head)) != head or not wanted[-1] < count < size:
                return None
            frames = []
            for at in wanted:
                entries = os.pread(copy.fileno(), 48, size - 8 - 24 * (count - at + 1))
                start, _, _, end, length, checksum = np.frombuffer(entries, "<i8").tolist()
                start = start if at else len(head)
                if not (0 < end - start < 2 * _FRAME and 0 < length <= _FRAME):
                    return None
                packed = os.pread(copy.fileno(), end - start, start)
                if zlib.crc32(packed) != checksum:
                    return None
                frames.append(pa.decompress(packed, length, "zstd"))
            return frames
    except (OSError, ValueError, OverflowError):
        return None
