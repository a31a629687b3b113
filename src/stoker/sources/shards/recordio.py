"""MXNet's RecordIO image files as a source.

A record is a magic number, a word with 3 bits of flag and 29 of length, and its data, padded to 4 bytes.
A writer splits data that holds the magic number at such a place into parts, flagged 1, 2, ..., 3, and leaves
the number out. The data is a header, any further labels, and the image.
"""

from __future__ import annotations

import struct
import zlib
from array import array
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from stoker.core.errors import DataError
from stoker.core.keys import Ints, digest
from stoker.core.ranges import bounds_of
from stoker.protocols.source import Stored
from stoker.sources.chosen import chosen_columns
from stoker.sources.contents import Contents, codec_of
from stoker.sources.indexed import index_all
from stoker.sources.shards import common
from stoker.sources.shards.common import RecordSource, Shard, ShardScanner, cut_out, cut_short, fetch
from stoker.storage import File, Index, cached_index
from stoker.storage.binary import binary_array
from stoker.table.columns import arrow_numbers, take_rows

INDEX_VERSION = 1
MAGIC = struct.pack("<I", 0xCED7230A)
MOST_LABELS = 1 << 20

#: The number of labels that follow, the label if none do, and two identifiers.
_HEADER = struct.Struct("<IfQQ")


def _frame(word: bytes) -> tuple[int, int]:
    return divmod(int.from_bytes(word, "little"), 1 << 29)


def _records(cursor: ShardScanner, contents: Contents) -> Iterator[tuple[int, int, int, bytes]]:
    """Yields each record's start and end in the file, its size, and the first bytes, with its labels."""
    at = start = size = 0
    front = b""
    while frame := cursor.read(at, 8):
        flag, length = _frame(frame[4:])
        if len(frame) == 8 and (frame[:4] != MAGIC or flag not in ((0, 1) if at == start else (2, 3))):
            problem = f"is damaged at byte {at:,}. Copy or write it again" if at else "is not a RecordIO file"
            raise DataError(f"{contents.file.location} {problem}.")
        if at > start:
            front, size = front + MAGIC * (len(front) == size), size + 4
        if len(front) == size:
            count = min(int.from_bytes((front + cursor.read(at + 8, 4))[:4], "little"), MOST_LABELS)
            front += cursor.read(at + 8, max(min(length, _HEADER.size + 4 * count + 64 - size), 0))
        if len(frame) < 8 or (length and not cursor.read(at + 7 + length, 1)):
            raise cut_short(contents, "inside a record")
        size += length
        if size > common.LARGEST_RECORD:
            raise common.too_large(f"{contents.file.location}: the record at byte {start:,}", size)
        end, at = at + 8 + length, at + 8 - length // -4 * 4
        if flag in (0, 3):
            yield start, end, size, front
            start, size, front = at, 0, b""
    if at > start:
        raise cut_short(contents, "inside a record")


def _index(file: File) -> Index:
    contents = Contents(file, codec_of(file.read(0, 10)))
    starts, ends, sizes, counts = (array("q") for _ in range(4))
    labels, content = bytearray(), 0
    with common.cursor_on(contents) as cursor:
        for start, end, size, front in _records(cursor, contents):
            count = int.from_bytes(front[:4], "little")
            image = size - _HEADER.size - 4 * count
            if image < 0 or count > MOST_LABELS:
                raise DataError(
                    f"{file.location}: the record at byte {start:,} is no image record, or claims more than "
                    f"the limit of {MOST_LABELS:,} labels. Only files as im2rec writes them are read."
                )
            content = zlib.crc32(front, content)
            # Face datasets keep tables of their identities in records that have no image.
            if image:
                labels += front[_HEADER.size : _HEADER.size + 4 * count] if count else front[4:8]
                starts.append(start)
                ends.append(end)
                sizes.append(image)
                counts.append(count)
    return {
        "codec": contents.codec,
        "digest": digest(np.asarray(sizes, "<i8"), content),
        "blocks": common.blocks_of(np.asarray(ends, np.int64) - np.asarray(starts, np.int64)),
        "start": common.compact(starts),
        "end": common.compact(ends),
        "size": common.compact(sizes),
        "count": common.compact(counts),
        "labels": np.frombuffer(labels, "<f4"),
        "label_offsets": common.compact(bounds_of(np.maximum(np.asarray(counts, np.int64), 1))),
    }


def _indexed(file: File) -> Shard:
    index = cached_index("recordio", INDEX_VERSION, file, partial(_index, file))
    return Shard(Contents(file, index["codec"]), index)


def _label_type(parts: Sequence[Shard]) -> pa.DataType:
    counts = {max(int(count), 1) for part in parts for count in np.unique(part.index["count"])}
    if len(counts) > 1:
        return pa.large_list(pa.float32())
    if max(counts, default=1) > 1:
        return pa.list_(pa.float32(), max(counts))
    every = (part.index["labels"] for part in parts)
    whole = all((np.abs(labels) < 2**31).all() and (labels == np.floor(labels)).all() for labels in every)
    return pa.int64() if whole else pa.float32()


def _rejoined(record: bytes) -> bytes:
    parts, at = [], 0
    while at < len(record):
        length = _frame(record[at + 4 : at + 8])[1]
        parts.append(record[at + 8 : at + 8 + length])
        at += 8 - length // -4 * 4
    return MAGIC.join(parts)


def _images(part: Shard, rows: Ints) -> pa.Array:
    starts, ends, sizes, counts = (
        part.index[n][rows].astype(np.int64) for n in ("start", "end", "size", "count")
    )
    data, places = fetch(part.contents, starts, ends - starts)
    images = cut_out(data, places + ends - starts - sizes, sizes)
    split = np.flatnonzero(ends - starts != 8 + _HEADER.size + 4 * counts + sizes)
    if not len(split):
        return images
    mended = (_rejoined(data[places[at] :][: ends[at] - starts[at]].tobytes())[-sizes[at] :] for at in split)
    order = np.arange(len(rows))
    order[split] = len(rows) + np.arange(len(split))
    return take_rows(
        pa.concat_arrays([images, binary_array(b"".join(mended), bounds_of(sizes[split]))]), order
    )


def _labels(index: Index, rows: Ints, to: pa.DataType) -> pa.Array:
    if pa.types.is_primitive(to):
        return arrow_numbers(index["labels"][rows]).cast(to)
    offsets = index["label_offsets"][rows[0] : rows[-1] + 2].astype(np.int64)
    lists = pa.LargeListArray.from_arrays(arrow_numbers(offsets), arrow_numbers(index["labels"]))
    return take_rows(lists, rows - rows[0]).cast(to)


class RecordIoSource(RecordSource):
    def __init__(self, name: str, files: Sequence[File], columns: Sequence[str] | None) -> None:
        parts = index_all(_indexed, files)
        types = {"image": pa.large_binary(), "label": _label_type(parts)}
        schema = pa.schema([(column, types[column]) for column in chosen_columns(columns, types, name)])
        sizes = {
            "image": float(sum(int(part.index["size"].sum()) for part in parts)),
            "label": 8.0 * sum(part.index["labels"].size for part in parts),
        }
        super().__init__(name, parts, schema, sizes)

    def _block_bytes(self, part: Shard) -> Ints:
        sizes = 8 * np.diff(part.index["label_offsets"].astype(np.int64))
        if "image" in self.schema.names:
            sizes += part.index["size"].astype(np.int64)
        return np.diff(bounds_of(sizes)[bounds_of(part.blocks)])

    def read(self, block: int, rows: Ints, columns: Sequence[str]) -> Stored:
        part, _, first_row = self.part_of(block)
        rows = rows + first_row
        return Stored(
            {
                name: _images(part, rows)
                if name == "image"
                else _labels(part.index, rows, self.schema.field(name).type)
                for name in columns
            }
        )
