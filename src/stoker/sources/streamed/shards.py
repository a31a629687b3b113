"""Tar and TFRecord shards as the inputs of a stream."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stoker.core.errors import DataError, quoted
from stoker.core.keys import Ints
from stoker.core.ranges import bounds_of
from stoker.protocols.inputs import BLOCK_BYTES
from stoker.protocols.source import Source, Stored
from stoker.sources.casting import spread
from stoker.sources.contents import Contents, codec_of
from stoker.sources.conventions.casts import LIST
from stoker.sources.shards.common import LARGEST_RECORD, Shard, ShardScanner, cut_short, too_large
from stoker.sources.shards.members import decoded, unzipped
from stoker.sources.shards.tar import TarSource
from stoker.sources.shards.tar_index import SECTOR, key_and_suffix, members
from stoker.sources.shards.tar_names import stand_for_each_other
from stoker.sources.shards.tfrecord import TfRecordSource, runs_of_records, tfrecord_codec
from stoker.sources.streamed.files import HeldFile, RecordInputs, RecordRows, RecordRun, first_bytes
from stoker.storage import File
from stoker.storage.binary import binary_array

#: So many keys are remembered, to notice a sample whose members do not lie together.
_REMEMBERED_KEYS = 100_000


class _Sample(NamedTuple):
    key: bytes
    start: int
    #: By suffix: each member's bytes, or None if it is a link or a sparse file.
    members: dict[str, bytes | None]


class TarInputs(RecordInputs):
    def _samples(self, file: File) -> Iterator[tuple[_Sample, int]]:
        """Yields each sample, with the offset at which it ends."""
        contents = Contents(file, codec_of(first_bytes(file)))
        cursor, sample, end = ShardScanner(contents, contents.decompressed()), None, 0
        earlier: dict[bytes, list[str]] = {}
        for member in members(cursor, contents):
            if (named := key_and_suffix(member.name)) is None:
                continue
            key, suffix = named
            if sample and (key != sample.key or suffix in sample.members):
                yield sample, end
                earlier = earlier if len(earlier) < _REMEMBERED_KEYS else {}
                earlier[sample.key], sample = list(sample.members), None
            if not sample and suffix not in earlier.get(key, [suffix]):
                raise DataError(
                    f"the members of sample {quoted([key.decode(errors='replace')])} do not lie together, "
                    "as a stream needs. Write the tar with --sort=name, or use stoker.read(...).stream()."
                )
            if member.size > LARGEST_RECORD:
                raise too_large(f"the member at byte {member.offset:,}", member.size)
            if len(data := cursor.read(member.offset, member.size)) < member.size:
                raise cut_short(contents, "inside a member")
            sample, end = sample or _Sample(key, member.offset, {}), member.offset + member.size
            sample.members[suffix] = data if member.kind == b"0" else None
        if sample:
            yield sample, end

    def _groups(self, file: File) -> Iterator[tuple[list[_Sample], int]]:
        """Yields about a block of samples at a time. Those before any damage still come."""
        group, end = list[_Sample](), 0
        try:
            for sample, end in self._samples(file):
                group.append(sample)
                if end - group[0].start >= BLOCK_BYTES:
                    yield group, end
                    group = []
        except DataError:
            yield from [(group, end)] if group else []
            raise
        yield from [(group, end)] if group else []

    def _head(self, file: File) -> bytes:
        if not (size := -(-next(self._groups(file), ([], 0))[1] // SECTOR) * SECTOR):
            return b""
        contents = Contents(file, codec_of(first_bytes(file)))
        return ShardScanner(contents, contents.decompressed()).read(0, size).ljust(size + 2 * SECTOR, b"\0")

    def _open(self, head: File, columns: Any, types: Mapping[str, Any]) -> Source:
        return TarSource(self.name, [head], columns, whole_folders=False, is_sample=True)

    def records(self, file: File) -> Iterator[RecordRun]:
        for group, _ in self._groups(file):
            yield RecordRun(np.array([sample.start for sample in group]), partial(self._rows, file, group))

    def _rows(self, file: File, group: list[_Sample], first: int, stop: int) -> RecordRows:
        samples = group[first:stop]
        keys = [sample.key.decode(errors="backslashreplace") for sample in samples]
        starts = np.array([sample.start for sample in samples])
        read = partial(self._read, samples, keys)
        return RecordRows(read, starts, lambda row: f"{file.location}, sample {quoted([keys[row]])}")

    def _read(self, samples: list[_Sample], keys: list[str], columns: Sequence[str]) -> Stored:
        stored = Stored({})
        for name, column in ((name, self.stored.columns[name]) for name in columns):
            if not column.suffixes:
                stored.columns[name] = _binary([key.encode() for key in keys]).view(pa.large_string())
                continue
            suffixes = [next((s for s in column.suffixes if s in one.members), "") for one in samples]
            found = [one.members.get(suffix) for one, suffix in zip(samples, suffixes, strict=True)]
            for row in (row for row, data in enumerate(found) if suffixes[row] and data is None):
                stored.faults[row] = DataError(
                    f"its member {quoted([name])} is a link or a sparse file, which a stream cannot read. "
                    "Write the tar with --dereference --hard-dereference, and without --sparse."
                )
            for row in (row for row, suffix in enumerate(suffixes) if not suffix):
                if error := self._other_format(samples[row], name, column.suffixes):
                    stored.faults[row] = error
            is_there = np.array([data is not None for data in found])
            values = spread(_binary([data for data in found if data is not None]), is_there)
            if (is_zipped := np.array([suffix.endswith(".gz") for suffix in suffixes])).any():
                values = unzipped(name, values, is_zipped, stored.faults)
            stored.columns[name] = decoded(column, values, stored.faults)
        return stored

    def _other_format(self, sample: _Sample, name: str, suffixes: Sequence[str]) -> DataError | None:
        """The error for a sample that has a column's value under an extension that no column knows of."""
        for other in sample.members:
            is_new = other not in self.stored.parts[0].index["suffixes"]
            if is_new and stand_for_each_other(suffixes[0], other):
                return DataError(
                    f"it has a member {quoted([other])} in place of {quoted(suffixes)}, unlike the samples "
                    f"at the start of the first file. Pass columns={{{quoted([name])}: "
                    f"{quoted([';'.join([*suffixes, other])])}, ...}} to read them as one column."
                )
        return None


def _binary(values: list[bytes]) -> pa.Array:
    return binary_array(b"".join(values), bounds_of(np.fromiter(map(len, values), np.int64)))


class TfRecordInputs(RecordInputs):
    def _runs(self, file: File) -> Iterator[tuple[NDArray[np.uint8], Ints]]:
        contents = Contents(file, tfrecord_codec(first_bytes(file)))
        return runs_of_records(ShardScanner(contents, contents.decompressed()), contents)

    def _head(self, file: File) -> bytes:
        return next((data[: bounds[-1]].tobytes() for data, bounds in self._runs(file)), b"")

    def _open(self, head: File, columns: Any, types: Mapping[str, Any]) -> Source:
        source = TfRecordSource(self.name, [head], columns)
        # Where all of the sample's lists have one length, those of later records may still differ.
        lists = [name for name, given in types.items() if given is list or str(given) == LIST]
        source.schema = pa.schema(
            (one.name, pa.large_list(getattr(one.type, "value_type", one.type))) if one.name in lists else one
            for one in source.schema
        )
        return source

    def records(self, file: File) -> Iterator[RecordRun]:
        offset = number = 0
        for data, bounds in self._runs(file):
            yield RecordRun(offset + bounds[:-1], partial(self._rows, file, number, data, bounds))
            offset, number = offset + int(bounds[-1]), number + len(bounds) - 1

    def _rows(
        self, file: File, number: int, data: NDArray[np.uint8], bounds: Ints, first: int, stop: int
    ) -> RecordRows:
        read = partial(
            self._read, file, data[bounds[first] : bounds[stop]], bounds[first : stop + 1] - bounds[first]
        )
        numbers = number + np.arange(first, stop)
        return RecordRows(read, numbers, lambda row: f"{file.location}, record {numbers[row]}")

    def _read(self, file: File, data: NDArray[np.uint8], bounds: Ints, columns: Sequence[str]) -> Stored:
        misfits = self.stored.misfits(data, bounds, columns)
        fits = ~np.isin(np.arange(len(bounds) - 1), list(misfits))
        if not len(rows := np.flatnonzero(fits)):
            return Stored({}, misfits)
        source = copy.copy(self.stored)
        source.parts = [
            Shard(Contents(HeldFile.of(file, data.tobytes())), {"offsets": bounds, "bad": rows[:0]})
        ]
        stored = source.read(0, rows, columns)
        faults = misfits | {int(rows[at]): error for at, error in stored.faults.items()}
        return Stored({name: spread(values, fits) for name, values in stored.columns.items()}, faults)
