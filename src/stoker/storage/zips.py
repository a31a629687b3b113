"""One ZIP archive: its directory, and its members as files that are read where they lie.

Members may be stored, or packed with Deflate, bzip2 or LZMA. Others, and encrypted ones, are refused when
they are read. Members that are read whole are checked against their CRCs.
"""

from __future__ import annotations

import bisect
import contextlib
import io
import lzma
import os
import posixpath
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import IO, Any

import numpy as np

from stoker.core.errors import DataError, describe, is_shortage, printable
from stoker.core.keys import Ints
from stoker.storage.addresses import inside
from stoker.storage.binary import Bytes, binary_array, data_and_offsets
from stoker.storage.failures import LARGEST_ROW, at_location, missing, too_large
from stoker.storage.file import File, FileReader
from stoker.storage.indexes import Index, cached_index
from stoker.storage.names import each_name, pack_names
from stoker.storage.unpacked import FRAME, Unpacked

INDEX_VERSION = 1
#: About three million members. `zipfile` holds some ten times as much while it reads the directory.
LARGEST_DIRECTORY = 256 << 20

#: The columns of an archive's entries. A member's span is its own header and its packed bytes.
_START, _SPAN, _PACKED, _SIZE, _CRC, _METHOD = range(6)
#: A member's own header: a signature, and the lengths of the name and the extra field that follow.
_HEADER = struct.Struct("<4s22xHH")
_LONGEST_HEADER = _HEADER.size + 2 * 0xFFFF
_ENCRYPTED_FLAG, _UTF8_FLAG = 0x1, 0x800
#: Stands for the method of an encrypted member.
_ENCRYPTED = -1
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_DAMAGE = (zipfile.BadZipFile, EOFError, OSError, zlib.error, lzma.LZMAError, struct.error)


class _DirectoryReader(FileReader):
    def read(self, size: int | None = -1) -> bytes:
        if (size or 0) > LARGEST_DIRECTORY:
            raise DataError(
                f"{self._file.location}: its directory is larger than the limit of "
                f"{LARGEST_DIRECTORY >> 20} MiB, about three million members. Split it, or unpack it."
            )
        return super().read(size)


def _name_of(info: zipfile.ZipInfo) -> str:
    name = info.filename
    if not info.flag_bits & _UTF8_FLAG and not name.isascii():
        # The format says code page 437, but macOS and Linux write UTF-8 without saying so.
        with contextlib.suppress(UnicodeError):
            name = name.encode("cp437").decode()
    # Some Windows tools write backslashes, and others start each name with "./" or "/".
    return name.replace("\\", "/").removeprefix("./").lstrip("/")


def _index(file: File) -> Index:
    try:
        with zipfile.ZipFile(_DirectoryReader(file)) as archive:
            infos = archive.infolist()
        # As when it is unpacked, a later member replaces an earlier one of the same name.
        latest = {os.fsencode(_name_of(info)): info for info in infos}
        names = sorted(latest)
        entries = np.zeros((len(names), 6), "<i8")
        for row, info in zip(entries, map(latest.__getitem__, names), strict=True):
            method = _ENCRYPTED if info.flag_bits & _ENCRYPTED_FLAG else info.compress_type
            row[:] = info.header_offset, 0, info.compress_size, info.file_size, info.CRC, method
        if ((entries[:, [_START, _PACKED]] < 0) | (entries[:, [_START, _PACKED]] >= file.size)).any():
            raise zipfile.BadZipFile("a member lies outside the file")
    except (zipfile.BadZipFile, NotImplementedError, UnicodeError, OverflowError) as error:
        raise DataError(
            f"{file.location} is not a whole ZIP archive ({printable(describe(error))}). It may be cut "
            "short, or one part of a split archive. Copy it again, or unpack it."
        ) from error
    starts = np.append(np.sort(entries[:, _START]), file.size)
    room = starts[np.searchsorted(starts, entries[:, _START], "right")] - entries[:, _START]
    entries[:, _SPAN] = np.minimum(room, entries[:, _PACKED] + _LONGEST_HEADER)
    text, offsets = data_and_offsets(pack_names(map(os.fsdecode, names)))
    return {"names": text.tobytes(), "offsets": offsets.astype("<i8"), "entries": entries}


@dataclass(frozen=True, eq=False)
class Archive:
    """A picklable directory that holds nothing open. Its names are sorted, and a folder's ends in a slash."""

    file: File
    names: bytes = field(repr=False)
    offsets: Ints = field(repr=False)
    entries: Ints = field(repr=False)

    @classmethod
    def of(cls, file: File) -> Archive:
        return cls(file, **cached_index("zip", INDEX_VERSION, file, partial(_index, file)))

    def each_name(self) -> Iterator[str]:
        return each_name(binary_array(self.names, self.offsets))

    def find(self, name: str) -> int | None:
        """The number of the member of this name."""
        names, offsets, wanted = self.names, self.offsets.data.cast("B").cast("q"), os.fsencode(name)
        at = bisect.bisect_left(
            range(len(self.entries)), wanted, key=lambda n: names[offsets[n] : offsets[n + 1]]
        )
        return at if at < len(self.entries) and names[offsets[at] : offsets[at + 1]] == wanted else None

    def member(self, name: str, relative: str) -> Member:
        """`relative` becomes its `File.name`. FileNotFoundError if there is no such member."""
        address = inside(self.file.address, name)
        with at_location(address):
            if (number := self.find(name)) is None:
                raise missing(address)
        size = int(self.entries[number, _SIZE])
        return Member(relative, address, size, self.file.version, self.file.options, None, self, name, number)

    def read(self, names: Sequence[str]) -> list[bytes | Exception]:
        """Whole members, fetched together and checked against their CRCs, or else their errors."""
        results: list[bytes | Exception] = [missing("")] * len(names)
        found = {at: number for at, number in enumerate(map(self.find, names)) if number is not None}
        for at in np.array(list(found))[self.entries[list(found.values()), _SIZE] > LARGEST_ROW].tolist():
            results[at] = too_large()
            del found[at]
        entries = self.entries[list(found.values())]
        spans, end = self.file.read_ranges(entries[:, _START], entries[:, _SPAN]).data, 0
        for at, entry in zip(found, entries.tolist(), strict=True):
            start, end = end, end + entry[_SPAN]
            try:
                results[at] = _whole(spans[start:end], entry)
            except DataError as error:
                results[at] = error.with_traceback(None)
        return results


def _header_size(header: bytes) -> int:
    signature, name, extra = _HEADER.unpack(header.ljust(_HEADER.size))
    if signature != b"PK\x03\x04":
        raise _damaged("its header is missing")
    return _HEADER.size + name + extra


def _damaged(cause: str) -> DataError:
    return DataError(
        f"this member of the ZIP archive is damaged ({printable(cause)}). Copy the archive again."
    )


def _whole(span: memoryview, entry: Sequence[int]) -> bytes:
    """A member's contents. For small files in the two usual methods, `zipfile` would cost more than zlib."""
    size, method = entry[_SIZE], entry[_METHOD]
    if method not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        return b"".join(_unpack(io.BytesIO(span), entry, size))
    packed = span[_header_size(bytes(span[: _HEADER.size])) :][: entry[_PACKED]]
    try:
        data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(packed, size + 1) if method else bytes(packed)
    except zlib.error as error:
        raise _damaged(describe(error)) from error
    if len(data) != size or zlib.crc32(data) != entry[_CRC]:
        raise _damaged("its size or its CRC is not the one in the directory")
    return data


def _unpack(stream: IO[bytes], entry: Sequence[int], chunk: int) -> Iterator[bytes]:
    """A member's contents in pieces of `chunk` bytes, from a stream that stands at its header."""
    if entry[_METHOD] == _ENCRYPTED:
        raise DataError("this member of the ZIP archive is encrypted. Unpack the archive with its password.")
    if entry[_METHOD] not in _METHODS:
        raise DataError(
            f"this member of the ZIP archive is packed by method {entry[_METHOD]}, and only Deflate, bzip2 "
            "and LZMA are read. Unpack the archive first."
        )
    stream.seek(_header_size(stream.read(_HEADER.size)) - _HEADER.size, os.SEEK_CUR)
    info = zipfile.ZipInfo("member")
    info.compress_size, info.file_size, info.CRC, info.compress_type = entry[_PACKED:]
    member, left = zipfile.ZipExtFile(stream, "r", info), info.file_size
    while left:
        try:
            data = member.read(min(chunk, left))
        except _DAMAGE as error:
            # The decoder of bzip2 raises OSError too, but with no number.
            if getattr(error, "errno", None) or is_shortage(error):
                raise
            raise _damaged(describe(error)) from error
        if not data:
            raise _damaged("it is shorter than the directory says")
        left -= len(data)
        yield data


@dataclass(frozen=True)
class Member(File):
    """A stored member is read by ranges of the archive, and a large packed one from a seekable copy."""

    archive: Any = field(default=None, repr=False, compare=False)
    #: Its name and its number in the archive.
    path: str = ""
    number: int = 0

    def sibling(self, name: str) -> File:
        folder, relative = posixpath.dirname(self.path), posixpath.dirname(self.name)
        return self.archive.member(posixpath.join(folder, name), posixpath.join(relative, name))

    def read_into(self, starts: Ints, lengths: Ints, out: Bytes) -> None:
        if self._entry[_METHOD] == zipfile.ZIP_STORED:
            self.archive.file.read_into(starts + self._data_start, lengths, out)
        else:
            out[: lengths.sum()] = Unpacked(self, "zip", self._frames).read_ranges(starts, lengths)

    @property
    def _entry(self) -> list[int]:
        return self.archive.entries[self.number].tolist()

    @cached_property
    def _data_start(self) -> int:
        entry = self._entry
        header = self.archive.file.read(entry[_START], _HEADER.size)
        with at_location(self.address):
            if _header_size(header) + self.size > entry[_SPAN]:
                raise _damaged("it is shorter than the directory says")
            return entry[_START] + _header_size(header)

    def _frames(self) -> Iterator[bytes]:
        entry = self._entry
        stream = self.archive.file.stream(entry[_START], min(entry[_SPAN], 8 << 20 if self.remote else FRAME))
        with at_location(self.address):
            yield from _unpack(stream, entry, FRAME)
