"""From columns to what a batch holds. `settle` works on a whole task, and `finish` on one batch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from stoker.core.errors import describe, printable
from stoker.table.columns import Column, Marked, size_in_bytes
from stoker.table.dense import BatchError, dense, null_error, stacked, unfit_rows
from stoker.table.flat import is_list, is_numeric, unpacked
from stoker.table.values import is_picture, numpy_column, picture_array, python_values

#: The name of the only column when rows are not dicts, or a `collate_fn` has made the batch.
WHOLE = "\0"


class Ragged(NamedTuple):
    """Rows of varying length, end to end: row i is `values[offsets[i]:offsets[i + 1]]`."""

    values: Any
    offsets: Any


class Uncollated(list[Any]):
    """A batch's rows, to be collated as torch does."""


@dataclass(frozen=True)
class Objects(Marked):
    """Whole rows that are not taken apart into columns, such as the tuples of a torch-style dataset."""

    def finish(self, name: str) -> Any:
        return Uncollated(self.column)


@dataclass(frozen=True)
class Collated(Marked):
    """Finished batches: each is in a 1-tuple at its first row, and the other rows hold None."""

    def finish(self, name: str) -> Any:
        return self.column[0][0]

    def size(self) -> int:
        return sum(size_in_bytes(batch) for batch in self.column if batch)


def settle(name: str, column: Column, fail: Callable[[int, Exception], None]) -> Column:
    """Does all conversion that does not depend on where batches end, and fails the rows that cannot be."""
    if isinstance(column, np.ndarray):
        column = numpy_column(column)
        if isinstance(column, np.ndarray):
            return column if column.flags.writeable and column.flags.c_contiguous else column.copy()
    column = unpacked(column)
    if isinstance(column, dict):
        prefix = f"{name}." if name else ""
        return {inner: settle(prefix + str(inner), member, fail) for inner, member in column.items()}
    if isinstance(column, list):
        first = next((value for value in column if value is not None), None)
        return _pixels(column, fail) if is_picture(first) else column
    if isinstance(column, Marked):
        return column
    if not is_numeric(column.type):
        return _listed(name, column, fail)
    if (unfit := unfit_rows(column)) is not None:
        for row in np.flatnonzero(unfit).tolist():
            fail(row, null_error(name, column.type))
    return column if _varies(column.type) else settle(name, dense(column), fail)


def _pixels(pictures: list[Any], fail: Callable[[int, Exception], None]) -> list[Any]:
    """Pillow decodes late, so this is where a broken file shows."""
    values = list(pictures)
    for row, picture in enumerate(pictures):
        try:
            values[row] = picture_array(picture) if is_picture(picture) else picture
        except Exception as error:
            values[row] = None
            fail(row, error)
    return values


def _varies(kind: pa.DataType) -> bool:
    while pa.types.is_fixed_size_list(kind):
        kind = kind.value_type
    return is_list(kind)


def _listed(name: str, array: pa.Array, fail: Callable[[int, Exception], None]) -> list[Any]:
    try:
        return array.to_pylist()
    except (ValueError, OverflowError, KeyError):
        values: list[Any] = [None] * len(array)
    for row in range(len(array)):
        try:
            values[row] = array[row].as_py()
        except (ValueError, OverflowError, KeyError) as error:
            cause = f'column "{printable(name)}" is {array.type}, and Python cannot hold this value'
            fail(row, BatchError(f"{cause} ({describe(error)}). Leave the column out with .select()."))
    return values


def finish(name: str, column: Column) -> Any:
    """One batch's rows of a settled column, as arrays, lists, `Ragged` and dicts of those."""
    if isinstance(column, np.ndarray):
        return column
    if isinstance(column, dict):
        prefix = f"{name}." if name else ""
        return {inner: finish(prefix + str(inner), member) for inner, member in column.items()}
    if isinstance(column, Marked):
        return column.finish(name)
    if isinstance(column, list):
        if all(value is None or isinstance(value, np.ndarray) for value in column):
            return stacked(name, column) if any(value is not None for value in column) else column
        # A function's empty list became an array, before its neighbours showed that they hold no numbers.
        if list in set(map(type, column)):
            return [[] if isinstance(v, np.ndarray) and v.shape == (0,) else v for v in column]
        return column
    if (values := dense(column)) is not None:
        return values if values.flags.writeable else values.copy()
    rows = python_values(column)
    for index, row in enumerate(rows):
        if isinstance(row, list):
            raise BatchError(
                f'column "{printable(name)}" is {column.type}, and the lists inside this row differ in size, '
                "which neither a tensor, .pad() nor .ragged() can hold. Reshape it with .map().",
                index,
            )
    return stacked(name, rows)
