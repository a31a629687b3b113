"""Ranges of what a file holds, even if it is compressed or not in UTF-8.

Such a file can only be decoded from its start. So the pass that indexes it also leaves a seekable copy.
"""

from __future__ import annotations

import bz2
import codecs
import gzip
import lzma
import sys
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from stoker.core.errors import DataError, describe, is_shortage, printable
from stoker.core.keys import Ints
from stoker.storage import File
from stoker.storage.unpacked import FRAME, Unpacked

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    import backports.zstd as zstd

_DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError)
#: `zstd --long` writes windows of up to 2 GiB, and by default a decoder refuses any above 128 MiB.
_ZSTD_OPTIONS: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}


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
        yield from self._decoded() if self.verbatim else self._unpacked.chunks()

    def read_ranges(self, starts: Ints, lengths: Ints) -> NDArray[np.uint8]:
        """The ranges end to end, as `File.read_ranges` gives them."""
        return (self.file if self.verbatim else self._unpacked).read_ranges(starts, lengths)

    def read(self, start: int, stop: int) -> bytes:
        return self.read_ranges(np.array([start]), np.array([stop - start])).tobytes()

    @property
    def _unpacked(self) -> Unpacked:
        return Unpacked(self.file, self.encoding, self._decoded)

    def _decoded(self) -> Iterator[bytes]:
        """Whole frames, and then the rest."""
        held = bytearray()
        chunks = self.decompressed()
        for chunk in as_utf8(chunks, self.encoding, self.file.location) if self.encoding else chunks:
            held += chunk
            while len(held) >= FRAME:
                yield bytes(held[:FRAME])
                del held[:FRAME]
        if held:
            yield bytes(held)

    def decompressed(self) -> Iterator[bytes]:
        """Everything, in chunks of any size and in the file's own encoding. It leaves no copy."""
        stream = _OPENERS[self.codec](self.file.stream()) if self.codec else self.file.stream()
        try:
            yield from iter(lambda: stream.read1(FRAME), b"")
        except _DAMAGE as error:
            if not self.codec or isinstance(error, FileNotFoundError) or is_shortage(error):
                raise
            raise DataError(
                f"{self.file.location}: its {self.codec} stream is cut short or damaged "
                f"({printable(describe(error))}). Copy or write it again."
            ) from error


def as_utf8(chunks: Iterable[bytes], encoding: str, location: str, line: int = 1) -> Iterator[bytes]:
    """Converts text in `encoding`, whose first line has the number `line`, to UTF-8."""
    try:
        for text in codecs.iterdecode(chunks, encoding):
            yield text.encode()
            line += text.count("\n")
    except UnicodeError as error:
        raise DataError(
            f"{location}: the text from line {line} on is not all {encoding} "
            f"({getattr(error, 'reason', error)}). Pass its real encoding as encoding=."
        ) from error


class _ZlibReader:
    """Reads a zlib stream, as TensorFlow writes with "ZLIB"."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._state = stream, zlib.decompressobj()

    def read1(self, size: int) -> bytes:
        while not self._state.eof:
            packed = self._state.unconsumed_tail or self._stream.read(FRAME)
            if data := self._state.decompress(packed, size):
                return data
            if not packed and not self._state.eof:
                raise EOFError("the end marker is missing")
        return b""


_OPENERS: dict[str, Callable[[Any], Any]] = {
    "gzip": gzip.open,
    "bz2": bz2.open,
    "xz": lzma.open,
    "zlib": _ZlibReader,
    "zstd": lambda stream: zstd.open(stream, options=_ZSTD_OPTIONS),
}
