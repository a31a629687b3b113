"""Columns that no file stores: the keys of partition folders, and the index that pandas notes as a range."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from stoker.core.keys import Ints
from stoker.sources.file_rows import FileRows
from stoker.sources.tables.pandas_index import named_ranges
from stoker.table.columns import arrow_numbers


@dataclass(frozen=True, eq=False)
class AddedColumn:
    #: The value of each file's first row.
    firsts: pa.Array
    #: What each further row of a file adds to it, if the rows are numbered.
    steps: Ints | None = None

    def read(self, file_rows: FileRows, rows: Ints) -> pa.Array:
        files = file_rows.numbers(rows)
        values = self.firsts.take(arrow_numbers(files))
        if self.steps is None:
            return values
        return arrow_numbers(values.to_numpy() + (rows - file_rows.starts[files]) * self.steps[files])


def range_indexes(metadata: Sequence[bytes], file_rows: FileRows) -> dict[str, AddedColumn]:
    """Takes each file's pandas metadata. pandas stores no column for an index of evenly spaced integers."""
    found = [named_ranges(text, rows) for text, rows in zip(metadata, np.diff(file_rows.starts), strict=True)]
    columns = {}
    for name in found[0]:
        if all(name in ranges for ranges in found):
            firsts, steps = np.array(
                [(ranges[name].start, ranges[name].step) for ranges in found], np.int64
            ).T
            columns[name] = AddedColumn(arrow_numbers(firsts), steps)
    return columns
