"""Parquet's metadata in Thrift's compact protocol.

Most functions here stand in for the kernel's where it was not built. `stoker/_parquet.pyi` documents those.
pyarrow cannot stand in: its description of a column chunk aborts the process on some damaged footers.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

# The types of Thrift's compact protocol.
_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT, _UUID = range(1, 14)
_FIXED = {_TRUE: 1, _FALSE: 1, _BYTE: 1, _DOUBLE: 8, _UUID: 16}
#: The fields of a ColumnMetaData that `find_chunks` gives, in order.
_CHUNK_FIELDS = (4, 5, 6, 7, 9, 11)
READS_SNAPPY = False


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._data, self.at = data, 0

    def _byte(self) -> int:
        self.at += 1
        return self._data[self.at - 1]

    def varint(self) -> int:
        value = 0
        for shift in range(0, 64, 7):
            byte = self._byte()
            value |= (byte & 127) << shift
            if byte < 128:
                return value
        raise ValueError("its metadata is not valid Thrift")

    def integer(self) -> int:
        zigzag = self.varint()
        return (zigzag >> 1) ^ -(zigzag & 1)

    def take(self, size: int) -> bytes:
        self.at += size
        if self.at > len(self._data):
            raise ValueError("its metadata is not valid Thrift")
        return self._data[self.at - size : self.at]

    def items(self) -> Iterator[int]:
        """Starts a list, and gives the type of each item."""
        head = self._byte()
        return (head & 15 for _ in range(self.varint() if head >> 4 == 15 else head >> 4))

    def fields(self) -> Iterator[tuple[int, int]]:
        """The id and type of each field of a struct. A value that the caller leaves unread is skipped."""
        field = 0
        while head := self._byte():
            field = field + (head >> 4) if head >> 4 else self.integer()
            start, kind = self.at, head & 15
            yield field, kind
            # A boolean field has its value in its type.
            if self.at == start and kind not in (_TRUE, _FALSE):
                self._skip(kind)

    def _skip(self, kind: int) -> None:
        if kind in (_I16, _I32, _I64):
            self.varint()
        elif kind in (_LIST, _SET):
            for item in self.items():
                self._skip(item)
        elif kind == _STRUCT:
            for _ in self.fields():
                pass
        elif kind == _MAP:
            count = self.varint()
            kinds = self._byte() if count else 0
            for _ in range(count):
                self._skip(kinds >> 4)
                self._skip(kinds & 15)
        else:
            self.take(self.varint() if kind == _BINARY else _FIXED.get(kind, len(self._data)))


def find_row_groups(footer: bytes) -> tuple[int, int, list[int], list[int]]:
    reader, schema_end, start, bounds, rows = _Reader(footer), 0, 0, [], []
    for field in reader.fields():
        if field[0] == 3:
            schema_end = reader.at
        elif field == (4, _LIST):
            start, groups = reader.at, reader.items()
            bounds = [reader.at]
            for _ in groups:
                rows.append(
                    max((reader.integer() for one in reader.fields() if one == (3, _I64)), default=-1)
                )
                bounds.append(reader.at)
    if len(bounds) != len(rows) + 1:
        raise ValueError("its metadata is not valid Thrift")
    return schema_end, start, bounds, rows


def find_chunks(row_group: bytes) -> list[list[int]]:
    reader, chunks = _Reader(row_group), []
    for field in reader.fields():
        for _ in reader.items() if field == (1, _LIST) else ():
            found = {}
            for member in reader.fields():
                if member == (3, _STRUCT):
                    found = {key: reader.integer() for key, kind in reader.fields() if kind in (_I32, _I64)}
            chunks.append([found.get(key, -1) for key in _CHUNK_FIELDS])
    return chunks


def read_page_header(data: Any) -> list[int]:
    reader, outer, inner = _Reader(bytes(data)), {}, {}
    for field, kind in reader.fields():
        if kind == _I32:
            outer[field] = reader.integer()
        elif kind == _STRUCT:
            inner = {member: reader.integer() for member, own in reader.fields() if own == _I32}
    return [reader.at, *(outer.get(n, -1) for n in (1, 2, 3)), *(inner.get(n, -1) for n in (1, 2, 3, 4))]


def count_rows(body: Any, snappy: bool, width: int, values: int) -> tuple[int, bool]:
    page = _Reader(bytes(body))
    levels, rows, first = _Reader(page.take(int.from_bytes(page.take(4), "little"))), 0, None
    while values:
        run, is_packed = divmod(levels.varint(), 2)
        bits = int.from_bytes(levels.take(run * width if is_packed else (width + 7) // 8), "little")
        if not (run := min(8 * run if is_packed else run, values)):
            raise ValueError("a run is empty")
        zeros = [not bits >> at * width & (1 << width) - 1 for at in range(run if is_packed else 1)]
        rows, values = rows + sum(zeros) * (1 if is_packed else run), values - run
        first = zeros[0] if first is None else first
    return rows, bool(first)


def find_ranges(row_group: bytes) -> list[tuple[bytes, bytes] | None]:
    """Returns the least and the greatest value in each chunk's statistics, field 12 of its metadata."""
    reader, ranges = _Reader(row_group), []
    for field in reader.fields():
        for _ in reader.items() if field == (1, _LIST) else ():
            found = {}
            for member in reader.fields():
                for inner in reader.fields() if member == (3, _STRUCT) else ():
                    if inner == (12, _STRUCT):
                        found = {
                            n: reader.take(reader.varint()) for n, kind in reader.fields() if kind == _BINARY
                        }
            # Old writers have only the deprecated fields 2 and 1.
            ranges.append(
                next(((found[a], found[b]) for a, b in ((6, 5), (2, 1)) if {a, b} <= set(found)), None)
            )
    return ranges


def describe_row_group(chunks: Sequence[Sequence[int]], rows: int) -> bytes:
    """Returns a RowGroup struct. Each chunk is its physical type, followed by the fields of a `Chunk`."""
    listed = list_of_structs([_describe_chunk(*chunk) for chunk in chunks])
    return b"".join([_field(1, _LIST), listed, _field(2, _I64, 0), _field(3, _I64, rows), bytes(1)])


def list_of_structs(structs: Sequence[bytes]) -> bytes:
    return b"".join([bytes([0xF0 | _STRUCT]), _varint(len(structs)), *structs])


# Most chunks are the same placeholder, for a column that is not read.
@lru_cache(maxsize=16)
def _describe_chunk(kind: int, codec: int, values: int, size: int, start: int, length: int) -> bytes:
    parts = [_field(2, _I64, start), _field(3, _STRUCT), _field(1, _I32, kind)]
    # The lists of encodings and of the path's names are required, but may be empty.
    parts += [_field(2, _LIST), bytes([_I32]), _field(3, _LIST), bytes([_BINARY]), _field(4, _I32, codec)]
    parts += [_field(n, _I64, value) for n, value in ((5, values), (6, size), (7, length), (9, start))]
    return b"".join([*parts, bytes(2)])


def _field(number: int, kind: int, value: int | None = None) -> bytes:
    return bytes([kind, 2 * number]) + (b"" if value is None else _varint(2 * value))


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
