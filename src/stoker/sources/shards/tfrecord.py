"""TFRecord files of `tf.train.Example` or `SequenceExample` messages as a source.

A record is its length (8 bytes), that length's checksum (4), the message, and the message's checksum (4).
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stoker.core.errors import DataError, quoted
from stoker.core.keys import Ints, digest
from stoker.core.ranges import bounds_of
from stoker.protocols.notes import ColumnNotes
from stoker.protocols.source import Stored
from stoker.sources.casting import spread
from stoker.sources.chosen import chosen_columns
from stoker.sources.contents import Contents, codec_of
from stoker.sources.indexed import index_all
from stoker.sources.shards import common
from stoker.sources.shards.common import (
    RecordSource,
    Shard,
    ShardScanner,
    cut_out,
    cut_short,
    fetch,
    too_large,
)
from stoker.sources.shards.example import Feature, masked_checksums, parse_examples
from stoker.sources.shards.plain_records import BYTES, FLOAT, INT, STEPS
from stoker.sources.shards.tfds import notes_beside
from stoker.storage import File, Index, cached_index
from stoker.table.columns import arrow_numbers

INDEX_VERSION = 1
MOST_FEATURES = 100_000

_HEAD, _TAIL = 12, 4
_TYPES = {BYTES: pa.large_binary(), FLOAT: pa.float32(), INT: pa.int64()}
_TYPES |= {kind + STEPS: pa.large_list(item) for kind, item in _TYPES.items()}


def _checksums_fail(data: NDArray[np.uint8], starts: Ints, sizes: Ints) -> NDArray[np.bool_]:
    """Compares each range with the checksum that follows it."""
    stored = data[(starts + sizes)[:, None] + np.arange(4)].view("<u4").ravel()
    return masked_checksums(data, starts, sizes) != stored


def starts_a_record(head: bytes) -> bool:
    data = np.frombuffer(head[:_HEAD], np.uint8)
    return len(data) == _HEAD and not _checksums_fail(data, np.array([0]), np.array([8]))[0]


def runs_of_records(cursor: ShardScanner, contents: Contents) -> Iterator[tuple[NDArray[np.uint8], Ints]]:
    """Whole records, about a block of them at a time, with the bounds of each."""
    at = row = 0
    size = common.BLOCK_BYTES
    while chunk := cursor.read(at, size):
        bounds, end = [0], 0
        while end + _HEAD <= len(chunk):
            end += _HEAD + int.from_bytes(chunk[end : end + 8], "little") + _TAIL
            bounds.append(end)
        data, where = np.frombuffer(chunk, np.uint8), contents.file.location
        starts = np.array(bounds[:-1], np.int64)
        if len(bad := np.flatnonzero(_checksums_fail(data, starts, np.full(len(starts), 8)))):
            if not at + bad[0]:
                raise DataError(f"{where} is not a TFRecord file: its first length has a wrong checksum.")
            raise DataError(
                f"{where}, record {row + bad[0]}: its length has a wrong checksum, so the records after it "
                "cannot be found. Copy or write the file again."
            )
        if end > len(chunk):
            bounds.pop()
        if len(bounds) > 1:
            yield data, np.array(bounds)
            at, row, size = at + bounds[-1], row + len(bounds) - 1, common.BLOCK_BYTES
        elif end - _HEAD - _TAIL > common.LARGEST_RECORD:
            raise too_large(f"{where}, record {row}", end - _HEAD - _TAIL)
        elif len(chunk) < size:
            raise cut_short(contents, f"inside record {row}")
        else:
            size = end


def _parse(
    data: NDArray[np.uint8], starts: Ints, sizes: Ints, wanted: Sequence[bytes] = ()
) -> tuple[list[Feature], Ints, dict[int, Exception]]:
    """The features of the sound records, which records those are, and what is wrong with the others."""
    starts, sizes = starts + _HEAD, sizes - _HEAD - _TAIL
    wrong = _checksums_fail(data, starts, sizes)
    damaged = DataError("the record has a wrong checksum. Copy or write the file again.")
    faults: dict[int, Exception] = dict.fromkeys(np.flatnonzero(wrong).tolist(), damaged)
    good = np.flatnonzero(~wrong)
    features, malformed = parse_examples(data, starts[good], sizes[good], wanted)
    if malformed:
        foreign = DataError("the record is not a tf.train.Example or SequenceExample, which alone are read.")
        faults.update(dict.fromkeys(good[malformed].tolist(), foreign))
        good = np.delete(good, malformed)
        features, _ = parse_examples(data, starts[good], sizes[good], wanted)
    return [feature for feature in features if len(feature.rows)], good, faults


def tfrecord_codec(head: bytes) -> str:
    if starts_a_record(head):
        return ""
    return "zlib" if head[:1] == b"\x78" and int.from_bytes(head[:2], "big") % 31 == 0 else codec_of(head)


def _index(file: File) -> Index:
    codec = tfrecord_codec(file.read(0, _HEAD))
    contents = Contents(file, codec)
    sizes, bad = [np.zeros(0, np.int64)], list[int]()
    # For each name and kind: the fewest and the most values in a record, and their size in all records.
    seen: dict[tuple[bytes, int], tuple[int, int, int]] = {}
    rows = content = 0
    with common.cursor_on(contents) as cursor:
        for data, bounds in runs_of_records(cursor, contents):
            sizes.append(np.diff(bounds))
            content = zlib.crc32(data[bounds[1:, None] - np.arange(1, 5)].tobytes(), content)
            features, _, faults = _parse(data, bounds[:-1], sizes[-1])
            bad += [rows + at for at in sorted(faults)]
            rows += len(bounds) - 1
            for feature in features:
                low, high = int(feature.counts.min()), int(feature.counts.max())
                is_bytes = feature.kind % STEPS == BYTES
                size = feature.values.nbytes + (is_bytes and int(feature.values[1::2].sum()))
                before = seen.get((feature.name, feature.kind), (low, high, 0))
                seen[feature.name, feature.kind] = min(low, before[0]), max(high, before[1]), size + before[2]
            if len(seen) > MOST_FEATURES:
                raise DataError(f"{file.location} has more than the limit of {MOST_FEATURES:,} features.")
    return {
        "codec": codec,
        "digest": digest(rows, content),
        "blocks": common.blocks_of(np.concatenate(sizes)),
        "offsets": common.compact(bounds_of(np.concatenate(sizes))),
        **({"reads_sequences": True} if bad else {}),
        "bad": common.compact(bad),
        "features": [[name.decode("latin-1"), kind, *stats] for (name, kind), stats in sorted(seen.items())],
    }


def _indexed(file: File) -> Shard:
    index = cached_index("tfrecord", INDEX_VERSION, file, partial(_index, file))
    if len(index["bad"]) and "reads_sequences" not in index:
        # An earlier release counted every SequenceExample as a bad record.
        index = cached_index("tfrecord-sequences", INDEX_VERSION, file, partial(_index, file))
    return Shard(Contents(file, index["codec"]), index)


def _column(feature: Feature, data: NDArray[np.uint8], to: pa.DataType) -> pa.Array:
    """A value for each row that has the feature, or for each step of a feature list."""
    flat = feature.values
    values = cut_out(data, flat[::2], flat[1::2]) if feature.kind % STEPS == BYTES else arrow_numbers(flat)
    if pa.types.is_large_list(to):
        return pa.LargeListArray.from_arrays(arrow_numbers(bounds_of(feature.counts)), values)
    return pa.FixedSizeListArray.from_arrays(values, type=to) if pa.types.is_fixed_size_list(to) else values


class TfRecordSource(RecordSource):
    def __init__(self, name: str, files: Sequence[File], columns: Sequence[str] | None) -> None:
        parts = index_all(_indexed, files)
        seen: dict[str, list[Any]] = {}
        self._stored_names: dict[str, bytes] = {}
        for part in parts:
            for stored, *stats in part.index["features"]:
                column = stored.encode("latin-1").decode(errors="backslashreplace")
                self._stored_names[column] = stored.encode("latin-1")
                seen.setdefault(column, []).append((part.contents.file.location, *stats))
        if not seen:
            raise DataError(
                f"{name}: no record of {files[0].location} is a tf.train.Example with features and a right "
                "checksum. Other messages than that and SequenceExample are not read."
            )
        # Writers order a record's features at random, so the columns are sorted.
        fields, sizes = [], {}
        self._with_steps = set()
        for column in chosen_columns(columns, sorted(seen), name):
            places, kinds, lows, highs, totals = zip(*seen[column], strict=True)
            if len(by_kind := dict(zip(kinds, places, strict=True))) > 1:
                found = " and ".join(f"{_TYPES[kind]} in {place}" for kind, place in by_kind.items())
                raise DataError(f"{name}: feature {quoted([column])} is {found}. Leave it out with columns=.")
            to, count = _TYPES[kinds[0] % STEPS], max(highs)
            if min(lows) != count or not count:
                to = pa.large_list(to)
            elif count > 1:
                to = pa.list_(to, count)
            if kinds[0] > STEPS:
                to = pa.large_list(to)
                self._with_steps.add(column)
            fields.append((column, to))
            sizes[column] = float(sum(totals))
        super().__init__(name, parts, pa.schema(fields), sizes)
        singles = (field.name for field in self.schema if not pa.types.is_nested(field.type))
        self.notes = dict.fromkeys(singles, ColumnNotes(holds_lists_of_one=True))
        self.notes |= notes_beside(files[0], self.schema)
        self.classes = self.notes.get("label", ColumnNotes()).classes

    def misfits(self, data: NDArray[np.uint8], bounds: Ints, columns: Sequence[str]) -> dict[int, Exception]:
        """Returns the faults of those among some new records that do not have the columns' types."""
        names, faults = {self._stored_names[name]: name for name in columns}, dict[int, Exception]()
        features, good, _ = _parse(data, bounds[:-1], np.diff(bounds), list(names))
        for feature in features:
            to = declared = self.schema.field(name := names[feature.name]).type
            to = to.value_type if (has_steps := name in self._with_steps) else to
            is_alike = _TYPES[feature.kind % STEPS] == getattr(to, "value_type", to)
            fits = pa.types.is_large_list(to) | (feature.counts == getattr(to, "list_size", 1))
            error = DataError(
                f"feature {quoted([name])} is not {declared} here, as at the start of the first file. If its "
                f'length varies, pass types={{{quoted([name])}: "list"}}.'
            )
            unfit = ~(fits & is_alike & (has_steps == (feature.kind > STEPS)))
            faults |= dict.fromkeys(good[feature.rows[unfit]].tolist(), error)
        return faults

    def _block_bytes(self, part: Shard) -> Ints:
        return np.diff(part.index["offsets"][bounds_of(part.blocks)].astype(np.int64))

    def read(self, block: int, rows: Ints, columns: Sequence[str]) -> Stored:
        part, _, first_row = self.part_of(block)
        rows = rows + first_row
        starts, ends = (part.index["offsets"][at].astype(np.int64) for at in (rows, rows + 1))
        data, places = fetch(part.contents, starts, ends - starts)
        # What is wrong with a bad record may lie in a feature that was not asked for.
        wanted = [] if np.isin(rows, part.index["bad"]).any() else [self._stored_names[n] for n in columns]
        features, good, faults = _parse(data, places, ends - starts, wanted)
        by_name = {feature.name: feature for feature in features}
        result = {}
        for name in columns:
            to = self.schema.field(name).type
            feature = by_name.get(self._stored_names[name])
            if name in self._with_steps:
                steps = _column(feature, data, to.value_type) if feature else pa.nulls(0, to.value_type)
                counts = np.bincount(good[feature.rows] if feature else rows[:0], minlength=len(rows))
                result[name] = pa.LargeListArray.from_arrays(arrow_numbers(bounds_of(counts)), steps)
            elif feature:
                present = np.zeros(len(rows), bool)
                present[good[feature.rows]] = True
                result[name] = spread(_column(feature, data, to), present)
            else:
                result[name] = pa.nulls(len(rows), to)
        return Stored(result, faults)
