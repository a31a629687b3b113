"""Parquet and Arrow files as the inputs of a stream. A file's metadata is read when its turn comes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from stoker.core.errors import ConfigError, DataError, quoted
from stoker.core.keys import Ints
from stoker.core.ranges import bounds_of
from stoker.protocols.inputs import BLOCK_BYTES, Block, Parsed, Reader, Visit
from stoker.protocols.source import Source, Stored
from stoker.sources.conventions.casts import CheckedCast
from stoker.sources.conventions.opening import open_converted
from stoker.sources.streamed.files import FileInputs, parsed
from stoker.sources.tables.arrow import ArrowSource, index_arrow
from stoker.sources.tables.files import cut_range
from stoker.sources.tables.parquet import ParquetSource
from stoker.sources.tables.parquet_footers import read_footers
from stoker.sources.tables.schemas import type_name, widen
from stoker.storage import File
from stoker.table.columns import take_rows

#: Opens one file, given the name of the call, `columns` and `types`.
OpenFile = Callable[[str, File, Any, Mapping[str, Any]], Source]


def open_parquet_file(name: str, file: File, columns: Any, types: Mapping[str, Any]) -> Source:
    return ParquetSource(name, [file], read_footers([file]), columns, types)


def open_arrow_file(name: str, file: File, columns: Any, types: Mapping[str, Any]) -> Source:
    return ArrowSource(name, [file], [index_arrow(file)], columns)


class TableInputs(FileInputs):
    """Offsets count decoded bytes as the first file suggests them, and rows lie evenly along them."""

    def __init__(
        self, name: str, files: Sequence[File], columns: Any, types: Any, open_file: OpenFile
    ) -> None:
        self._open_file = partial(open_file, name)
        super().__init__(name, files, columns, types)

    def _learn_from(self, file: File) -> bool:
        self.sample = open_converted(self.name, partial(self._open_file, file), self.columns, self.types)
        self.row_size, rows = self.sample.row_bytes, int(self.sample.blocks.sum())
        self.row_bytes = self.row_size
        sizes = np.array([each.size for each in self.files]) * (rows * self.row_size / file.size)
        self.sizes, self.seeks = sizes.astype(np.int64) + 1, np.ones(len(sizes), bool)
        return rows > 0

    def open(self, file: int, visit: Visit) -> Reader:
        return _TableReader(self, file, list(visit.columns))

    def source_of(self, file: int, columns: list[str]) -> tuple[Source, list[CheckedCast]]:
        """Opens a file, and returns it with the casts that give its columns the stream's types."""
        types = {name: given for name, given in (self.types or {}).items() if name in columns}
        try:
            source = open_converted(
                self.name, partial(self._open_file, self.files[file]), columns or None, types
            )
        except ConfigError as error:
            raise DataError(f"the file differs from the first one. {error}") from error
        casts = []
        for name in columns if source.blocks.any() else ():
            wanted, own = (each.schema.field(name).type for each in (self.sample, source))
            if own == wanted or pa.types.is_null(wanted):
                continue
            if widen(wanted, own) != wanted:
                raise DataError(
                    f"column {quoted([name])} is {type_name(own)} here, but {type_name(wanted)} in the first "
                    "file. Give it one type with types=."
                )
            casts.append(CheckedCast(name, wanted))
        return source, casts


class _TableReader(Reader):
    def __init__(self, inputs: TableInputs, file: int, columns: list[str]) -> None:
        self._inputs, self._file, self._columns = inputs, file, columns
        self._opened: tuple[Source, list[CheckedCast]] | None = None

    def read(self, start: int, stop: int) -> Iterator[Block]:
        source, casts = self._opened = self._opened or self._inputs.source_of(self._file, self._columns)
        bounds, size = bounds_of(source.blocks), int(self._inputs.sizes[self._file])
        first, end = (-(-min(offset, size) * int(bounds[-1]) // size) for offset in (start, stop))
        self.has_more = end < bounds[-1]
        if first == end:
            return
        step = max(int(BLOCK_BYTES / source.row_bytes), 1)
        for block, skipped, count in zip(*cut_range(bounds, first, end), strict=True):
            rows = skipped + np.arange(count)
            try:
                stored = (
                    source.read(int(block), rows, self._columns) if count and self._columns else Stored({})
                )
            except DataError as error:
                stored = Stored({}, dict.fromkeys(range(count), error))
            for edges in pairwise([*range(0, count, step), count]):
                yield partial(self._parse, stored, casts, bounds[block] + rows, slice(*edges))

    def _parse(self, stored: Stored, casts: list[CheckedCast], numbers: Ints, rows: slice) -> Parsed:
        # A slice of Arrow's would take the whole of its buffers along to a worker process.
        indices = rows if rows.stop - rows.start == len(numbers) else np.arange(rows.start, rows.stop)
        columns, location = take_rows(stored.columns, indices), self._inputs.location(self._file)
        faults = {at - rows.start: why for at, why in stored.faults.items() if rows.start <= at < rows.stop}
        columns |= {cast.name: cast(columns[cast.name], faults) for cast in casts if columns}
        first = int(numbers[rows.start])
        return parsed(Stored(columns, faults), numbers[rows], lambda row: f"{location}, row {first + row}")
