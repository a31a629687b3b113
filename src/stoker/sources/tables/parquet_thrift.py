"""The kernel's two walks through a footer, for where it was not built. `stoker/_parquet.pyi` documents them.

pyarrow cannot stand in: its description of a column chunk aborts the process on some damaged footers.
"""

from __future__ import annotations

from collections.abc import Iterator

# The types of Thrift's compact protocol.
_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT, _UUID = range(1, 14)
_FIXED = {_TRUE: 1, _FALSE: 1, _BYTE: 1, _DOUBLE: 8, _UUID: 16}
#: The fields of a ColumnMetaData that `find_chunks` gives, in order.
_CHUNK_FIELDS = (4, 5, 6, 7, 9, 11)


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._data, self.at = data, 0

    def _byte(self) -> int:
        self.at += 1
        return self._data[self.at - 1]

    def _varint(self) -> int:
        value = 0
        for shift in range(0, 64, 7):
            byte = self._byte()
            value |= (byte & 127) << shift
            if byte < 128:
                return value
        raise ValueError("its metadata is not valid Thrift")

    def integer(self) -> int:
        zigzag = self._varint()
        return (zigzag >> 1) ^ -(zigzag & 1)

    def items(self) -> Iterator[int]:
        """Starts a list, and gives the type of each item."""
        head = self._byte()
        return (head & 15 for _ in range(self._varint() if head >> 4 == 15 else head >> 4))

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
            self._varint()
        elif kind in (_LIST, _SET):
            for item in self.items():
                self._skip(item)
        elif kind == _STRUCT:
            for _ in self.fields():
                pass
        elif kind == _MAP:
            count = self._varint()
            kinds = self._byte() if count else 0
            for _ in range(count):
                self._skip(kinds >> 4)
                self._skip(kinds & 15)
        else:
            size = self._varint() if kind == _BINARY else _FIXED.get(kind, len(self._data))
            self.at += size
            if self.at > len(self._data):
                raise ValueError("its metadata is not valid Thrift")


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
