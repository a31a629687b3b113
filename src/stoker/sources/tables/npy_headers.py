"""Where the arrays of `.npy` and `.npz` files lie. Only headers are read, and nothing is ever unpickled."""

from __future__ import annotations

import ast
import math
import re
import struct
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.core.errors import DataError, quoted
from stoker.sources.tables.files import check_row_count, decoding
from stoker.sources.wrong_files import explaining_wrong_file
from stoker.storage import File

FORMAT = "NumPy data"
NPY_MAGIC, ZIP_MAGIC = b"\x93NUMPY", b"PK"
_MOST_HEADER_BYTES = 1 << 20
#: Deflate cannot shrink anything further than this.
_MOST_RATIO = 1040


@dataclass(frozen=True)
class StoredArray:
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    fortran: bool
    #: Where the values start in the file; or where the deflated member does, header and all.
    start: int
    #: For a deflated member: its stored size, the size of its header, and its CRC-32.
    deflated: tuple[int, int, int] | None = None

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def by_columns(self) -> bool:
        """Whether the values of one row lie apart."""
        return self.fortran and math.prod(self.shape[1:]) > 1


class Inflater:
    """Reads a deflated member from its start on, and checks it at its end."""

    def __init__(self, file: File, start: int, size: int) -> None:
        self._file, self._at, self._end = file, start, start + size
        self._decoder = zlib.decompressobj(-15)
        self.checksum = 0

    @property
    def nbytes(self) -> int:
        """What it holds between reads: deflate's window and tables, and the input that it has not used."""
        return (48 << 10) + len(self._decoder.unconsumed_tail)

    def read(self, count: int) -> bytes:
        pieces = []
        ahead = min(max(count, 4096), 4 << 20 if self._file.remote else 1 << 18)
        while count and not self._decoder.eof:
            data = self._decoder.unconsumed_tail
            if not data:
                data = self._file.read(self._at, min(ahead, self._end - self._at))
                self._at += len(data)
            piece = self._decoder.decompress(data, count)
            if not piece and not data:
                break
            pieces.append(piece)
            count -= len(piece)
        inflated = b"".join(pieces)
        self.checksum = zlib.crc32(inflated, self.checksum)
        return inflated


def find_arrays(file: File) -> dict[str, StoredArray]:
    with explaining_wrong_file(file, must_be_plain=True), decoding(file.location, FORMAT):
        start = file.read(0, 6)
        if start.startswith(ZIP_MAGIC):
            return _members(file)
        if start != NPY_MAGIC:
            raise ValueError("it starts as neither a .npy nor a .npz file does")
        dtype, shape, fortran, size = read_header(file.stream(0, 4096).read, file.size)
        return {"array": StoredArray(dtype, shape, fortran, size)}


def _members(file: File) -> dict[str, StoredArray]:
    arrays = {}
    with zipfile.ZipFile(file.stream(0, 4096)) as archive:
        members = [one for one in archive.infolist() if one.filename.endswith(".npy")]
    for member in members:
        if member.filename.startswith("__MACOSX/"):
            continue
        if member.flag_bits & 1 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise NotImplementedError("it is encrypted, or compressed otherwise than by deflate")
        # The lengths of the name and of the extra field may differ from those in the central directory.
        start = member.header_offset + 30 + sum(struct.unpack("<HH", file.read(member.header_offset + 26, 4)))
        stored = member.compress_type == zipfile.ZIP_STORED
        if start + member.compress_size > file.size or member.file_size > member.compress_size * (
            1 if stored else _MOST_RATIO
        ):
            raise ValueError(f"member {quoted([member.filename])} claims more than it can hold")
        read = file.stream(start, 4096).read if stored else Inflater(file, start, member.compress_size).read
        dtype, shape, fortran, size = read_header(read, member.file_size)
        deflated = None if stored else (member.compress_size, size, member.CRC)
        arrays[member.filename[:-4]] = StoredArray(dtype, shape, fortran, start + size * stored, deflated)
    return arrays


def read_header(
    read: Callable[[int], bytes], total: float = math.inf
) -> tuple[np.dtype[Any], tuple[int, ...], bool, int]:
    """The dtype, the shape, whether the order is Fortran's, and the header's size, of `total` bytes."""
    start = read(8)
    if not start.startswith(NPY_MAGIC) or start[6] not in (1, 2, 3):
        raise ValueError("an array has no header of a known version")
    width = 2 if start[6] == 1 else 4
    length = int.from_bytes(read(width), "little")
    if length > _MOST_HEADER_BYTES:
        raise ValueError(f"a header claims {length:,} bytes")
    text = read(length).decode("utf-8" if start[6] == 3 else "latin-1")
    try:
        fields = ast.literal_eval(text)
    except SyntaxError:
        # Python 2 wrote long integers as 10L.
        fields = ast.literal_eval(re.sub(r"(?<=\d)L(?=[,)])", "", text))
    dtype, shape = np.lib.format.descr_to_dtype(fields["descr"]), tuple(fields["shape"])
    if not all(isinstance(size, int) and 0 <= size < 1 << 62 for size in shape):
        raise ValueError(f"an array has the shape {shape}")
    size = 8 + width + length
    if not dtype.hasobject and size + math.prod(shape) * dtype.itemsize > total:
        raise ValueError(f"an array of shape {shape} needs more than the {total:,} bytes that there are")
    return dtype, shape, bool(fields["fortran_order"]), size


def check_rows(file: File, name: str, array: StoredArray) -> None:
    """Refuses an array that is wanted but cannot be a column."""
    if array.dtype.hasobject:
        raise DataError(
            f"{file.location}: {quoted([name])} holds Python objects, which are never unpickled, since that "
            "can run code. Save it with a numeric or text dtype, or leave it out with columns=."
        )
    if not array.shape:
        raise DataError(
            f"{file.location}: {quoted([name])} is one value, not rows. Leave it out with columns=."
        )
    check_row_count(file, array.shape[0])
