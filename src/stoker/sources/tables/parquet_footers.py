"""Parquet footers, kept as their compressed bytes: parsed, they take ten times their stored size and more."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import pyarrow as pa

from stoker.core.keys import digest
from stoker.sources.tables import native, parquet_thrift
from stoker.sources.tables.files import check_row_count, decoding
from stoker.sources.tables.native import Chunk
from stoker.sources.wrong_files import explaining_wrong_file
from stoker.storage import File, Index, cached_index, parallel_map

FORMAT = "Parquet data"
MAGIC = b"PAR1"
FOOTER_VERSION = 1
_MOST_FOOTER_BYTES = 1 << 30
#: Compressing a smaller piece of a footer saves little, and takes longer than reading a small file.
_LEAST_PACKED_BYTES = 2 << 10
#: If one of the first few local footers is read within this time, a second thread would only add waits for
#: the GIL.
_TIMED_FILES, _QUICK_SECONDS = 8, 0.0002
_TYPES = ("BOOLEAN", "INT32", "INT64", "INT96", "FLOAT", "DOUBLE", "BYTE_ARRAY", "FIXED_LEN_BYTE_ARRAY")
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "BYTE_ARRAY": 0}


@dataclass(frozen=True)
class LeafColumn:
    """A column as Parquet stores it: one for each primitive value within a table's column."""

    number: int
    #: The bytes of a stored value; 0 where they vary.
    width: int
    #: How many lists it lies in.
    repetition: int
    #: The number of its physical type in parquet.thrift.
    type: int


@dataclass(frozen=True)
class FileColumns:
    """Files with the same schema share one of these."""

    schema: pa.Schema
    leaves: Mapping[str, list[LeafColumn]]
    #: The columns that the kernel can read.
    numbers: Mapping[str, native.NumericColumn]
    #: The columns that hold timestamps in the old INT96 form.
    int96: frozenset[str]

    def __reduce__(self) -> tuple[Any, ...]:
        # Another process may not know the extension types that this one has registered.
        return _restore_columns, (self.schema.serialize().to_pybytes(), self.leaves, self.numbers, self.int96)


def _restore_columns(schema: bytes, *others: Any) -> FileColumns:
    return FileColumns(pa.ipc.read_schema(pa.py_buffer(schema)), *others)


@dataclass(frozen=True, eq=False)
class Footer:
    columns: FileColumns
    #: The rows of each row group.
    rows: Sequence[int]
    digest: str
    #: What lies before and after the list of row groups, then each row group, so a read parses only its own.
    pieces: Sequence[bytes]
    #: What pandas noted of its frame, if that includes a named index that it did not store.
    pandas: bytes

    def row_group(self, group: int) -> bytes:
        """Returns the Thrift struct that describes a row group."""
        return _unpack(self.pieces[2 + group])

    def metadata(self, *row_groups: bytes) -> Any:
        """Returns pyarrow's FileMetaData for a file of these row groups alone."""
        listed = parquet_thrift.list_of_structs(row_groups)
        return _parse(_unpack(self.pieces[0]) + listed + _unpack(self.pieces[1])).metadata

    def chunks(self, group: int) -> list[Chunk]:
        """One for each leaf."""
        chunks = []
        for codec, values, size, length, data, dictionary in walker().find_chunks(self.row_group(group)):
            start = dictionary if 0 < dictionary < data else data
            if values | size | length | start < 0:
                raise ValueError("a column has no place or size")
            chunks.append(Chunk(codec, values, size, start, length))
        if len(chunks) != sum(map(len, self.columns.leaves.values())):
            raise ValueError("a row group does not have the columns of its schema")
        return chunks


def walker() -> Any:
    """Returns the kernel, or its counterpart in Python."""
    return native.kernel or parquet_thrift


def _pack(data: bytes) -> bytes:
    """Returns the size of `data` and its compressed bytes, or else a size of 0 and its own bytes."""
    if len(data) < _LEAST_PACKED_BYTES:
        return bytes(4) + data
    return len(data).to_bytes(4, "little") + pa.compress(data, "zstd", asbytes=True)


def _unpack(packed: bytes) -> bytes:
    size = int.from_bytes(packed[:4], "little")
    return pa.decompress(packed[4:], size, "zstd", asbytes=True) if size else packed[4:]


def open_reader(
    source: Any, metadata: Any = None, buffer_size: int = 0, int96_unit: str | None = None
) -> Any:
    """pyarrow's reader, set to use none of Arrow's threads."""
    # Importing pyarrow.parquet loads every cloud file system, so only its users pay for it.
    from pyarrow.parquet import ParquetReader

    reader = ParquetReader()
    reader.open(
        source,
        metadata=metadata,
        buffer_size=buffer_size,
        pre_buffer=False,
        coerce_int96_timestamp_unit=int96_unit,
        page_checksum_verification=True,
        arrow_extensions_enabled=True,
    )
    reader.set_use_threads(False)
    return reader


def _parse(footer: bytes) -> Any:
    return open_reader(pa.BufferReader(MAGIC + footer + len(footer).to_bytes(4, "little") + MAGIC))


def read_footers(files: Sequence[File]) -> list[Footer]:
    shared: dict[object, FileColumns] = {}
    endings: dict[str, bytes] = {}

    def read(file: File) -> Footer:
        with explaining_wrong_file(file, must_be_plain=True), decoding(file.location, FORMAT):
            index = (
                cached_index("parquet", FOOTER_VERSION, file, lambda: build_index(file))
                if file.remote
                else build_index(file)
            )
            footer = _footer(index, shared, endings)
        check_row_count(file, sum(footer.rows))
        return footer

    if files[0].remote:
        return parallel_map(read, files, 32)
    footers, quickest = [], _QUICK_SECONDS
    for file in files[:_TIMED_FILES]:
        started = time.perf_counter()
        footers.append(read(file))
        quickest = min(quickest, time.perf_counter() - started)
    return footers + parallel_map(read, files[_TIMED_FILES:], 1 if quickest < _QUICK_SECONDS else 2)


def build_index(file: File) -> Index:
    tail = file.read(-(16 << 10))
    size = int.from_bytes(tail[-8:-4], "little")
    if tail.endswith(b"PARE"):
        raise NotImplementedError("it is encrypted")
    if not tail.endswith(MAGIC) or size > min(file.size - 12, _MOST_FOOTER_BYTES):
        raise ValueError("its footer is missing")
    # The data before the footer tells apart files that were written without statistics.
    mark = digest(file.size, tail)
    if size + 8 > len(tail):
        tail = file.read(file.size - size - 8, size + 8 - len(tail)) + tail
    return {"footer": tail[-size - 8 : -8], "digest": digest(mark, tail)}


def _footer(index: Index, shared: dict[object, FileColumns], endings: dict[str, bytes]) -> Footer:
    """Files that end alike share their columns through `shared`, and their last piece through `endings`."""
    data = index["footer"]
    schema_end, start, bounds, rows = walker().find_row_groups(data)
    pieces = [data[:start], data[bounds[-1] :], *(data[a:b] for a, b in pairwise(bounds))]
    key = digest(data[: schema_end or start], pieces[1])
    if key not in shared:
        # This byte is an empty list of structs.
        shared[key] = _shared_columns(_parse(pieces[0] + b"\x0c" + pieces[1]), shared)
    if min(rows, default=0) < 0 or sum(rows) >> 62:
        raise ValueError("a row group has an impossible number of rows")
    pandas = b""
    if b'"kind": "range", "name": "' in pieces[1]:
        pandas = _parse(pieces[0] + b"\x0c" + pieces[1]).metadata.metadata.get(b"pandas", b"")
    ending = endings.get(key) or endings.setdefault(key, _pack(pieces[1]))
    packed = [_pack(pieces[0]), ending, *map(_pack, pieces[2:])]
    return Footer(shared[key], rows, index["digest"], packed, pandas)


def _shared_columns(reader: Any, shared: dict[object, FileColumns]) -> FileColumns:
    from pyarrow.parquet import ParquetSchema

    # `metadata.schema` would tie the two in a cycle, and parsed footers would pile up until a collection.
    schema, stored = reader.schema_arrow, ParquetSchema(reader.metadata)
    # Other metadata, such as that of pandas, differs from file to file.
    schema = schema.with_metadata({b"huggingface": (schema.metadata or {}).get(b"huggingface", b"")})
    # The first line of `stored` holds its address.
    key = schema.serialize().to_pybytes(), str(stored).partition("\n")[2]
    return shared.get(key) or shared.setdefault(key, _columns(schema, stored, reader.column_paths))


def _columns(schema: pa.Schema, stored: Any, paths: Sequence[Sequence[str]]) -> FileColumns:
    leaves: dict[str, list[LeafColumn]] = {name: [] for name in schema.names}
    kinds, numbers = dict(zip(schema.names, schema.types, strict=True)), {}
    for number, (name, *_) in enumerate(paths):
        column = stored.column(number)
        physical, repetition = column.physical_type, column.max_repetition_level
        width = column.length if physical == "FIXED_LEN_BYTE_ARRAY" else _WIDTHS.get(physical, 8)
        leaves[name].append(LeafColumn(number, width, repetition, _TYPES.index(physical)))
        if found := native.numbers_of(kinds[name], physical, column.max_definition_level, repetition):
            numbers[name] = found
    int96 = (name for at, (name, *_) in enumerate(paths) if stored.column(at).physical_type == "INT96")
    return FileColumns(schema, leaves, numbers, frozenset(int96))
