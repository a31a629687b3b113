"""The metadata of an Arrow IPC file or stream: where each buffer of each record batch lies.

pyarrow does not tell, so the flatbuffers are read here. Slot numbers follow the order of the fields in
Message.fbs, Schema.fbs and File.fbs of the Arrow format.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from pyarrow import types

from stoker.core.keys import Ints
from stoker.core.ranges import bounds_of
from stoker.sources.tables.files import sample_digest
from stoker.sources.tables.schemas import is_list_view, plain_type
from stoker.storage import File, Index

INDEX_VERSION = 1
#: The columns of an index's "messages". The last three count the entries that the message has in each table.
DICTIONARY, DELTA, ROWS, CODEC, NODES, BUFFERS, VIEWS = range(7)
#: In the DICTIONARY column, a record batch; in the CODEC column, no compression.
NONE = -1
CODECS = ("lz4", "zstd")

_FILE_MAGIC = b"ARROW1"
_CONTINUATION = b"\xff\xff\xff\xff"
_SCHEMA, _DICTIONARY_BATCH, _RECORD_BATCH = 1, 2, 3
_V4, _V5 = 3, 4
_MOST_METADATA = 256 << 20


def looks_like_arrow(start: bytes) -> bool:
    return start.startswith((_FILE_MAGIC, _CONTINUATION))


class _Table:
    """One table of a flatbuffer."""

    def __init__(self, data: bytes, pointer: int = 0) -> None:
        self._data = data
        self._at = pointer + self._unpack("<I", pointer)
        self._slots = self._at - self._unpack("<i", self._at)
        self._size = self._unpack("<H", self._slots)

    def _unpack(self, code: str, at: int) -> int:
        return struct.unpack_from(code, self._data, at)[0]

    def _find(self, slot: int) -> int:
        offset = self._unpack("<H", self._slots + 4 + 2 * slot) if 4 + 2 * slot < self._size else 0
        return offset and self._at + offset

    def _vector(self, slot: int) -> tuple[int, int]:
        at = self._find(slot)
        if not at:
            return 0, 0
        at += self._unpack("<I", at)
        return at + 4, self._unpack("<I", at)

    def number(self, slot: int, code: str) -> int:
        at = self._find(slot)
        return at and self._unpack(code, at)

    def table(self, slot: int) -> _Table | None:
        at = self._find(slot)
        return _Table(self._data, at) if at else None

    def required(self, slot: int) -> _Table:
        table = self.table(slot)
        if table is None:
            raise ValueError("a message has no header")
        return table

    def tables(self, slot: int) -> list[_Table]:
        at, count = self._vector(slot)
        return [_Table(self._data, at + 4 * index) for index in range(count)]

    def text(self, slot: int) -> bytes:
        at, count = self._vector(slot)
        return self._data[at : at + count]

    def longs(self, slot: int, width: int) -> Ints:
        """A vector of structs, each as wide as `width` 64-bit numbers."""
        at, count = self._vector(slot)
        return np.frombuffer(self._data, "<i8", count * width, at).reshape(count, width)


def build_index(file: File) -> Index:
    """Reads the metadata of every message, and no data."""
    start = file.read(0, 8)
    if start.startswith(b"FEA1"):
        raise NotImplementedError("it is Feather version 1, and only version 2 is Arrow IPC")
    ending = ""
    if start.startswith(_FILE_MAGIC):
        schema, found = _file_messages(file)
    else:
        schema, found, ending = _stream_messages(file)
    messages = []
    tables: dict[str, list[Ints]] = {"nodes": [], "buffers": [], "views": []}
    for message, body in found:
        kind, batch, dictionary, delta = message.number(1, "<B"), message.required(2), NONE, 0
        if kind == _DICTIONARY_BATCH:
            batch, dictionary, delta = batch.required(1), batch.number(0, "<q"), batch.number(2, "<B")
        elif kind != _RECORD_BATCH:
            raise ValueError("a message is neither a record batch nor a dictionary")
        nodes, buffers, views = batch.longs(1, 2), batch.longs(2, 2), batch.longs(4, 1)
        rows, compression = batch.number(0, "<q"), batch.table(3)
        if rows < 0 or (buffers < 0).any() or (buffers[:, 1] > message.number(3, "<q") - buffers[:, 0]).any():
            raise ValueError(f"the batch at byte {body:,} has buffers outside itself")
        codec = compression.number(0, "<B") if compression else _early_codec(message)
        messages.append((dictionary, delta, rows, codec, len(nodes), len(buffers), len(views)))
        for name, entries in zip(tables, (nodes, np.add(buffers, (body, 0)), views), strict=True):
            tables[name].append(entries)
    return {
        "schema": schema,
        "messages": np.array(messages, np.int64).reshape(-1, 7),
        "nodes": np.concatenate([np.zeros((0, 2), np.int64), *tables["nodes"]]),
        "buffers": np.concatenate([np.zeros((0, 2), np.int64), *tables["buffers"]]),
        "views": np.concatenate([np.zeros((0, 1), np.int64), *tables["views"]])[:, 0],
        "ending": ending,
        # A footer may name a later version than its batches do.
        "metadata": found[0][0].number(0, "<h") if found else _V5,
        "digest": sample_digest(file),
    }


def _early_codec(message: _Table) -> int:
    """Arrow 0.17 named a batch's codec in the message's own metadata."""
    metadata = {pair.text(0): pair.text(1) for pair in message.tables(4)}
    name = metadata.get(b"ARROW:experimental_compression", b"").decode().lower()
    return CODECS.index(name.removesuffix("_frame")) if name else NONE


def may_miss_compression(index: Index) -> bool:
    """Whether a cached index may be one that took a compressed file of Arrow 0.17 for a plain one."""
    return bool(index["metadata"] < _V5 and (index["messages"][:, CODEC] == NONE).all())


def _split_prefix(data: bytes) -> tuple[int, int]:
    """Where a message's flatbuffer starts, and its size. Before Arrow 0.15 there was no continuation mark."""
    skip = 8 if data.startswith(_CONTINUATION) else 4
    if len(data) < skip:
        raise ValueError("it ends within a message")
    size = struct.unpack_from("<i", data, skip - 4)[0]
    if not 0 <= size <= _MOST_METADATA:
        raise ValueError(f"a message claims {size:,} bytes of metadata")
    return skip, size


def _checked(file: File, message: _Table, body: int) -> tuple[_Table, int]:
    if message.number(0, "<h") < _V4:
        raise NotImplementedError("it was written before Arrow 0.8")
    if not 0 <= message.number(3, "<q") <= file.size - body:
        raise ValueError(f"it ends within the batch at byte {body:,}")
    return message, body


def _file_messages(file: File) -> tuple[bytes, list[tuple[_Table, int]]]:
    tail = file.read(-10)
    size = int.from_bytes(tail[:4], "little")
    if not tail.endswith(_FILE_MAGIC) or size > min(file.size - 18, _MOST_METADATA):
        raise ValueError("its footer is missing")
    data = file.read(file.size - 10 - size, size)
    footer = _Table(data)
    # In a file, every dictionary holds for every batch.
    blocks = np.concatenate([footer.longs(2, 3), footer.longs(3, 3)])
    starts, lengths = blocks[:, 0], blocks[:, 1] & 0xFFFFFFFF
    if lengths.sum() > file.size:
        raise ValueError("its footer lists more than it holds")
    heads = np.split(file.read_ranges(starts, lengths), np.cumsum(lengths))
    found = [
        _checked(file, _Table(head[_split_prefix(head)[0] :]), body)
        for head, body in zip(map(bytes, heads), (starts + lengths).tolist(), strict=False)
    ]
    return _FILE_MAGIC + b"\0\0" + data + tail, found


def _stream_messages(file: File) -> tuple[bytes, list[tuple[_Table, int]], str]:
    schema, found, at = b"", [], 0
    held, held_at, ahead = b"", 0, 4096
    while at < file.size:
        if at + 8 > held_at + len(held):
            held, held_at = file.read(at, ahead), at
        skip, size = _split_prefix(held[at - held_at : at - held_at + 8])
        if not size:
            at += skip
            break
        if skip + size > file.size - at:
            raise ValueError("it ends within a message")
        if at + skip + size > held_at + len(held):
            held, held_at = file.read(at, max(skip + size, ahead)), at
        data = held[at - held_at : at - held_at + skip + size]
        message, body = _checked(file, _Table(data[skip:]), at + len(data))
        if schema:
            found.append((message, body))
        elif message.number(1, "<B") != _SCHEMA:
            raise ValueError("it does not start with a schema")
        schema, length = schema or data, message.number(3, "<q")
        # Each message says where the next one is. Where they are small, one request brings many.
        ahead = (
            (4 << 20 if file.remote else 1 << 16) if 0 < length < (1 << 17 if file.remote else 1 << 13) else 0
        )
        ahead, at = max(ahead, 2 * len(data)), body + length
    else:
        return schema, found, "has no end marker, so it may be cut short"
    if not schema:
        raise ValueError("it does not start with a schema")
    return schema, found, "goes on after its end marker, and the rest is not read" if at < file.size else ""


@dataclass(frozen=True)
class Field:
    """Where a column, or a member of one, has its entries in each message."""

    #: As stored, but never an extension type.
    stored: pa.DataType
    plain: pa.DataType
    node: int
    #: Not counting the data buffers of the `views` view-typed fields before it, whose number varies.
    buffer: int
    views: int
    children: tuple[Field, ...]
    #: The `buffer` and `views` of whatever follows it and its children.
    end: tuple[int, int]
    #: For a dictionary: its id. The only child is then the column of the dictionary's own messages.
    dictionary: int = NONE

    @property
    def is_encoded(self) -> bool:
        """Whether one stored value may stand for many."""
        kind = self.stored
        shared = types.is_run_end_encoded(kind) or is_list_view(kind) or kind.has_variadic_buffers
        return shared or self.dictionary != NONE

    def walk(self) -> Iterator[Field]:
        yield self
        for child in self.children:
            yield from child.walk()


@dataclass
class _Counter:
    """Numbers the entries of one kind of message, as the format lays them out: depth first."""

    version: int
    #: The nodes, buffers and view-typed fields that each kind of message must have, by dictionary id.
    totals: dict[int, tuple[int, int, int]] = field(default_factory=dict)
    nodes: int = 0
    buffers: int = 0
    views: int = 0

    def columns(self, dictionary: int, kinds: list[pa.DataType], tables: list[_Table]) -> list[Field]:
        fields = [self._field(*pair, dictionary == NONE) for pair in zip(kinds, tables, strict=True)]
        self.totals[dictionary] = self.nodes, self.buffers, self.views
        return fields

    def _field(self, kind: pa.DataType, table: _Table, may_be_encoded: bool = True) -> Field:
        plain = plain_type(kind)
        while isinstance(kind, pa.BaseExtensionType):
            kind = kind.storage_type
        node, buffer, views = self.nodes, self.buffers, self.views
        self.nodes += 1
        if types.is_dictionary(kind) and may_be_encoded:
            self.buffers += 2
            key = table.required(4).number(0, "<q")
            values = _Counter(self.version, self.totals).columns(key, [kind.value_type], [table])
            return Field(
                kind.index_type, plain, node, buffer, views, tuple(values), (self.buffers, self.views), key
            )
        if types.is_union(kind):
            # Unions lost their validity buffer in version 5.
            buffer += self.version < _V5
            self.buffers = buffer + kind.num_buffers - 1
        elif not (types.is_null(kind) or types.is_run_end_encoded(kind)):
            self.buffers += kind.num_buffers
            self.views += kind.has_variadic_buffers
        children = [self._field(kind.field(index).type, child) for index, child in enumerate(table.tables(5))]
        return Field(kind, plain, node, buffer, views, tuple(children), (self.buffers, self.views))


@dataclass(frozen=True)
class Header:
    """A file's schema, and where each of its columns has its entries."""

    schema: pa.Schema
    fields: list[Field]
    totals: dict[int, tuple[int, int, int]]
    source: tuple[bytes, int]


def parse_schema(index: Index, previous: Header | None = None) -> Header:
    """Also checks that each message has the entries that the schema calls for. It may return `previous`."""
    source = index["schema"], index["metadata"]
    header = previous if previous and previous.source == source else _header(*source)
    messages, views = index["messages"], index["views"]
    data_buffers = np.diff(bounds_of(views)[bounds_of(messages[:, VIEWS])])
    found = np.column_stack([messages[:, NODES], messages[:, BUFFERS] - data_buffers, messages[:, VIEWS]])
    for dictionary in np.unique(messages[:, DICTIONARY]).tolist():
        expected = header.totals.get(dictionary, (-1, -1, -1))
        if (found[messages[:, DICTIONARY] == dictionary] != expected).any() or (views < 0).any():
            raise ValueError("a batch does not have the columns of its schema")
    firsts = bounds_of(messages[:, NODES])[:-1]
    if header.fields and (index["nodes"][firsts, 0] != messages[:, ROWS]).any():
        raise ValueError("a batch and its columns differ in length")
    return header


def _header(data: bytes, version: int) -> Header:
    if data.startswith(_FILE_MAGIC):
        root = _Table(data[8:])
        table, schema = root.required(1), pa.ipc.open_file(pa.py_buffer(data)).schema
    else:
        root = _Table(data[_split_prefix(data)[0] :])
        table, schema = root.required(2), pa.ipc.read_schema(pa.py_buffer(data))
    if table.number(0, "<h"):
        raise NotImplementedError("it is big-endian")
    counter = _Counter(version)
    # Names that are not UTF-8 fail here, where the file is known.
    kinds = [schema.field(index).type for index, _ in enumerate(schema.names)]
    return Header(schema, counter.columns(NONE, kinds, table.tables(1)), counter.totals, (data, version))
