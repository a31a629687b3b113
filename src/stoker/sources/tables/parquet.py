"""Parquet files. A block is a row group, read directly: pyarrow's scanner does not bound its memory."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stoker.core.buffers import read_buffers
from stoker.core.errors import ConfigError
from stoker.core.keys import Ints, digest
from stoker.core.ranges import bounds_of
from stoker.protocols.source import Grain, Stored
from stoker.sources.file_sets import file_set_doubts
from stoker.sources.suffixes import PARQUET, is_bare, with_extension
from stoker.sources.tables import int96
from stoker.sources.tables.arrays import chained, chunks_of, dictionary_of, evenly_spaced, pick, whole
from stoker.sources.tables.cursors import Step, step_rows
from stoker.sources.tables.files import DamageError, FileTableSource, decoding, files_with_data, locate
from stoker.sources.tables.hive import partitions_of
from stoker.sources.tables.huggingface import features_of
from stoker.sources.tables.logs import refuse_table_with_log
from stoker.sources.tables.native import PLAIN_DTYPES
from stoker.sources.tables.pandas_index import named_ranges
from stoker.sources.tables.parquet_footers import FORMAT, MAGIC, Footer, read_footers
from stoker.sources.tables.parquet_groups import RowGroup
from stoker.sources.tables.parquet_parts import PartReader, covered_rows, joined
from stoker.sources.tables.parquet_small import SMALL_BYTES, decode_together, read_each, runs_of_small
from stoker.sources.tables.schemas import conform, plain_type, unify
from stoker.sources.tables.sizes import SAMPLE_STEP, column_sizes
from stoker.storage import File, Paths, StorageOptions, call_name, list_files
from stoker.table.columns import Column, Columns, arrow_numbers

_is_parquet = with_extension(PARQUET)
#: Up to this decoded size a row group is decoded whole, even for a few of its rows.
_SMALL_BYTES = 2 << 20
#: Up to this size it is decoded whole for rows that lie all over it.
_MOST_AT_ONCE = 64 << 20


def open_parquet(
    path: Paths,
    columns: Sequence[str] | None,
    options: StorageOptions,
    types: Mapping[str, Any] | None = None,
) -> ParquetSource:
    """Of `types`, it uses only the units of INT96 timestamps, which must be known in decoding."""
    name = call_name("read_parquet", path)
    files = parquet_files(name, path, options)
    source = ParquetSource(name, files, read_footers(files), columns, types or {})
    source.doubts += file_set_doubts(name, path, files)
    return source


def parquet_files(name: str, path: Paths, options: StorageOptions) -> list[File]:
    listing = list_files(path, options, lambda one: _is_parquet(one) or is_bare(one))
    files = files_with_data(listing, lambda start: start.startswith(MAGIC))
    if not files:
        raise ConfigError(f"{name}: there are no Parquet files with data (.parquet). Check the path.")
    refuse_table_with_log(name, path, files)
    return files


class ParquetSource(FileTableSource):
    direct = False

    def __init__(
        self,
        name: str,
        files: Sequence[File],
        footers: Sequence[Footer],
        columns: Sequence[str] | None,
        types: Mapping[str, Any],
    ):
        kept = [number for number, footer in enumerate(footers) if any(footer.rows)] or [0]
        self._footers = [footers[number] for number in kept]
        super().__init__(name, [files[number] for number in kept], [sum(one.rows) for one in self._footers])
        self._partitions = partitions_of([file.name for file in self._files])
        distinct = {id(footer.columns): footer.columns for footer in self._footers}
        self.stored_names = {name for one in distinct.values() for name in one.leaves}
        schemas = []
        for file, footer, keys in zip(self._files, self._footers, self._partitions.keys, strict=True):
            schema = footer.columns.schema
            for key in keys:
                if key not in footer.columns.leaves:
                    schema = schema.append(pa.field(key, self._partitions.types[key]))
            for key in self.stored_names.intersection(named_ranges(footer.pandas, sum(footer.rows))):
                if key not in schema.names:
                    schema = schema.append(pa.field(key, pa.int64()))
            schemas.append((file.location, schema))
        self.features = features_of(unify(schemas, columns, name), schemas)
        self.schema, self.classes = self.features.schema, self.features.classes
        self.notes = self.features.notes(self._categories)
        self._types = dict(zip(self.schema.names, self.features.stored.types, strict=True))

        self._units = {name: int96.unit_for(given) for name, given in types.items()}
        self.pandas_metadata = [footer.pandas for footer in self._footers]

        groups = [
            (file, group, rows)
            for file, footer in enumerate(self._footers)
            for group, rows in enumerate(footer.rows)
            if rows
        ]
        self._file_of, self._group_of, self.blocks = np.array(groups, np.int64).reshape(-1, 3).T.copy()
        self._block_starts = bounds_of(self.blocks)
        self.fingerprint = digest(
            "parquet", [footer.digest for footer in self._footers], self._partitions.keys
        )
        self._measure()

    def _measure(self) -> None:
        totals, rows = dict.fromkeys(self.schema.names, 0.0), 0
        encoded = set()
        for block in evenly_spaced(len(self.blocks), 16).tolist():
            group, count = self._group(block), int(self.blocks[block])
            rows += count
            for name in totals:
                if name not in group.columns.leaves:
                    totals[name] += count * self._partitions.size(name)
                    continue
                with decoding(group.place, FORMAT):
                    size, exact = group.decoded_bytes(name)
                totals[name] += size
                encoded.update([] if exact else [name])
        stored = {name: total / max(rows, 1) for name, total in totals.items()}

        def sampler(block: int, names: Sequence[str]) -> Iterator[Columns]:
            return (step.columns for step in self._steps(block, names, SAMPLE_STEP, 1 << 16))

        self._set_sizes(column_sizes(self.features, stored, encoded, len(self.blocks), sampler, self._files))

    def block_row_bytes(self) -> NDArray[np.float64] | None:
        return self._block_row_bytes

    @cached_property
    def _block_row_bytes(self) -> NDArray[np.float64] | None:
        stored = {name: np.zeros(len(self.blocks)) for name in self._varying}
        for block, count in enumerate(self.blocks.tolist() if stored else ()):
            group = self._group(block)
            # Damage is reported when its rows are read.
            with suppress(DamageError), decoding(group.place, FORMAT):
                for name, sizes in stored.items():
                    is_key = name not in group.columns.leaves
                    sizes[block] = (
                        count * self._partitions.size(name) if is_key else group.decoded_bytes(name)[0]
                    )
        return self._relative_row_bytes(stored)

    def joined_blocks(self, columns: Sequence[str], *, in_order: bool) -> Ints | None:
        """Small row groups on a disk are read together. Remote ones are better read side by side."""
        return self._runs

    @cached_property
    def _runs(self) -> Ints | None:
        factors = self._block_row_bytes
        is_small = self.blocks * self.row_bytes * (1 if factors is None else factors) <= SMALL_BYTES
        if is_small.sum() < 2:
            return None
        numbers: dict[int, int] = {}
        kinds = [
            -1 if file.remote or one.columns.int96 else numbers.setdefault(id(one.columns), len(numbers))
            for file, one in zip(self._files, self._footers, strict=True)
        ]
        return runs_of_small(np.where(is_small, np.array(kinds)[self._file_of], -1))

    def grain(self) -> Grain:
        return self._grain

    @cached_property
    def _grain(self) -> Grain:
        group = self._group(block := int(self.blocks.argmax()))
        sizes = {
            name: max(self._sizes[name], 1) for name in self.schema.names if name in group.columns.leaves
        }
        if self.blocks[block] * sum(sizes.values()) > _SMALL_BYTES:
            # Damage is reported when its rows are read.
            with suppress(DamageError), decoding(group.place, FORMAT):
                grain = PartReader(group, object(), block).grain(sizes)
                return grain if grain.seeks else self._grain_of_streams()
        return super().grain()

    def block_ranges(self, blocks: Ints, columns: Sequence[str]) -> list[dict[str, tuple[object, object]]]:
        ranges = []
        for block in blocks.tolist():
            group, keys = self._group(block), self._partitions.keys[self._file_of[block]]
            ranges.append(
                dict[str, tuple[object, object]]((n, (keys[n], keys[n])) for n in columns if n in keys)
            )
            with suppress(DamageError), decoding(group.place, FORMAT):
                ranges[-1] |= group.ranges(columns)
        return ranges

    def _categories(self, name: str) -> list[Any]:
        if not len(self.blocks):
            return []
        with decoding((group := self._group(0)).place, FORMAT):
            return dictionary_of(group.decode([name])[name])

    def _group(self, block: int, int96_unit: str | None = None) -> RowGroup:
        file = int(self._file_of[block])
        return RowGroup(self._files[file], self._footers[file], int(self._group_of[block]), int96_unit)

    def read(self, block: int, rows: Ints, columns: Sequence[str]) -> Stored:
        if rows[-1] < self.blocks[block]:
            return self._read_block(block, rows, columns)
        rows = rows + self._block_starts[block]
        blocks, counts = np.unique(locate(self._block_starts, rows), return_counts=True)
        rows -= np.repeat(self._block_starts[blocks], counts)
        # If this fails, reading each block alone finds the one to blame, and words the error.
        with suppress(Exception):
            return self._read_together(blocks, counts, rows, columns)
        return read_each(self._read_block, _by_block(blocks, counts, rows), columns)

    def _read_together(self, blocks: Ints, counts: Ints, rows: Ints, columns: Sequence[str]) -> Stored:
        """Reads `counts` rows of each of some small blocks. Each of `rows` counts from its block's start."""
        groups = [self._group(block) for block in blocks.tolist()]
        names = [name for name in columns if name in groups[0].columns.leaves]
        picks = rows + np.repeat(bounds_of(self.blocks[blocks])[:-1], counts)
        decoded = self._conformed(decode_together(groups, names)) if names else {}
        found = {name: pick(column, picks) for name, column in decoded.items()}
        for name in columns:
            if name not in found:
                parts = [self._unstored(*part, name) for part in _by_block(blocks, counts, rows)]
                found[name] = conform(pa.concat_arrays(parts), self._types[name])
        group_of = np.repeat(np.arange(len(blocks)), counts)
        found = {name: found[name] for name in columns}
        return self.features.deliver(found, lambda row: groups[group_of[row]].file, fresh=True)

    def _read_block(self, block: int, rows: Ints, columns: Sequence[str]) -> Stored:
        group = self._group(block)
        names = [name for name in columns if name in group.columns.leaves]
        found, fresh = self._decode(block, rows, names) if names else ({}, False)
        for name in columns:
            if name not in found:
                found[name] = conform(self._unstored(block, rows, name), self._types[name])
        faults: dict[int, Exception] = {}
        for name in group.columns.int96.intersection(names):
            if (unit := self._units.get(name, "ns")) != "ns":
                exact = whole(self._decode(block, rows, [name], unit)[0][name])
                found[name] = conform(exact, plain_type(exact.type))
            faults |= int96.out_of_range(name, whole(self._decode(block, rows, [name], "s")[0][name]), unit)
        stored = self.features.deliver({name: found[name] for name in columns}, lambda row: group.file, fresh)
        stored.faults.update(faults)
        return stored

    def _unstored(self, block: int, rows: Ints, name: str) -> pa.Array:
        """Returns a partition's key, or an index that pandas stored in other files and only noted in this."""
        footer = self._footers[file := int(self._file_of[block])]
        if name in self._partitions.keys[file]:
            return self._partitions.column(file, name, len(rows))
        index = named_ranges(footer.pandas, sum(footer.rows))[name]
        return arrow_numbers(index.start + index.step * (sum(footer.rows[: self._group_of[block]]) + rows))

    def _decode(
        self, block: int, rows: Ints, names: Sequence[str], int96_unit: str | None = None
    ) -> tuple[Columns, bool]:
        """Returns stored columns, and whether they are `fresh`. With a unit, they are not conformed."""
        group = self._group(block, int96_unit)
        conform = (lambda columns: columns) if int96_unit else self._conformed
        with decoding(group.place, FORMAT):
            sizes = {name: self._row_bytes_in(group, name) for name in names}
            if not (parts := _in_parts(rows, group.rows, sum(sizes.values()))):
                found = conform(group.decode(names))
                return {name: pick(column, rows) for name, column in found.items()}, True
            pieces = []
            for part in parts:
                found = PartReader(group, self._cursors, block).read(part, sizes, conform, int96_unit)
                rest = {name: size for name, size in sizes.items() if name not in found}
                pieces.append(found | self._streamed(block, part, rest, int96_unit) if rest else found)
        if len(pieces) == 1:
            return pieces[0], not rest
        return {name: joined([piece.pop(name) for piece in pieces]) for name in names}, True

    def _streamed(
        self, block: int, rows: Ints, sizes: Mapping[str, float], int96_unit: str | None
    ) -> Columns:
        """Reads columns whose pages cannot be entered, through a decoder that stays open."""
        remote, names = self._files[self._file_of[block]].remote, list(sizes)
        # Each column needs a buffer of its own, and each refill of one is a request.
        buffer = min(max((32 << 20) // len(names), 1 << 16), 8 << 20 if remote else 1 << 17)
        steps = partial(
            self._steps, block, names, step_rows(sum(sizes.values()), len(names)), buffer, int96_unit
        )
        return self._cursors.read((block, int96_unit, *names), int(self.blocks[block]), rows, steps)

    def _row_bytes_in(self, group: RowGroup, name: str) -> float:
        """The size of a column's value in one row group, which may be far above the mean of the source."""
        own = group.decoded_bytes(name)[0] / group.rows if name in self._varying else 0
        return max(self._sizes[name], own, 1)

    def _steps(
        self, block: int, names: Sequence[str], rows: int, buffer: int, int96_unit: str | None = None
    ) -> Iterator[Step]:
        group = self._group(block, int96_unit)
        file, stored = int(self._file_of[block]), [name for name in names if name in group.columns.leaves]
        with decoding(group.place, FORMAT):
            for step, decoder_bytes in group.stream(stored, rows, buffer) if stored else ():
                # Only a sample asks for keys: of columns that are stored in other files.
                count = len(step[stored[0]])
                keys = {
                    name: self._partitions.column(file, name, count) for name in names if name not in step
                }
                yield Step(step if int96_unit else self._conformed(step | keys), decoder_bytes)

    def _conformed(self, columns: Columns) -> Columns:
        return {name: _conformed(column, self._types[name]) for name, column in columns.items()}


def _by_block(blocks: Ints, counts: Ints, rows: Ints) -> list[tuple[int, Ints]]:
    return list(zip(blocks.tolist(), np.split(rows, np.cumsum(counts)[:-1]), strict=True))


def _in_parts(rows: Ints, count: int, row_bytes: float) -> list[Ints]:
    """Divides some of a row group's `count` rows into reads of pages. With none, it is decoded whole."""
    size = count * row_bytes
    if size <= _SMALL_BYTES or (len(rows) == count and size < 1 << 30):
        return []
    # A part is held several times while it is decoded, and on many threads, so it follows the budget.
    part_bytes = min(read_buffers.pool.cursors.most_bytes / 8, _MOST_AT_ONCE / 2)
    covered, step = covered_rows(rows), int(max(part_bytes, _SMALL_BYTES) / row_bytes) + 1
    if size <= _MOST_AT_ONCE and covered[-1] > 0.8 * count:
        return []
    return np.split(rows, np.unique(covered.searchsorted(np.arange(covered[0] + step, covered[-1], step))))


def _conformed(column: Column, kind: pa.DataType) -> Column:
    if isinstance(column, np.ndarray):
        if column.dtype == PLAIN_DTYPES.get(kind.id, "V"):
            return column
        column = arrow_numbers(column)
    return chained([conform(chunk, kind) for chunk in chunks_of(column)])
