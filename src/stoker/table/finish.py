"""Turns columns into what a batch holds. `settle` works on a whole task, and `finish` on one batch."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import methodcaller
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa

from stoker.core.errors import describe, printable
from stoker.table.columns import Column, dotted, size_in_bytes, writable
from stoker.table.dense import BatchError, dense, null_error, stacked, unfit_rows
from stoker.table.flat import is_list, is_numeric, unpacked
from stoker.table.values import is_picture, numpy_column, picture_array, python_values

#: The name of the only column when rows are not dicts, or a `collate_fn` has made the batch.
WHOLE = "\0"
Fail = Callable[[int, Exception], None]


class Ragged(NamedTuple):
    """Rows of varying length, end to end: row i is `values[offsets[i]:offsets[i + 1]]`."""

    values: Any
    offsets: Any


class Format:
    """Says how a column is finished for its batch, where that is not simply by stacking its rows.

    A step sets one in `Context.formats`. The column itself stays as it is until the batch is delivered.
    """

    #: Whether it stays on a column that a later `map(merge=True)` leaves alone.
    lasts: ClassVar[bool] = False
    #: The memory that the format itself holds.
    nbytes: ClassVar[int] = 0

    def finish(self, name: str, column: Any) -> Any:
        """Returns what the batch holds, given that batch's rows of the column."""
        raise NotImplementedError

    def for_function(self, name: str, column: Any) -> Column:
        """Returns the column whose rows a later function sees."""
        return column


#: The format of each column that has one, by its dotted name.
Formats = dict[str, Format]


class Uncollated(list[Any]):
    """A batch's rows, to be collated as torch does."""


@dataclass(frozen=True)
class TorchItems(Format):
    """The format of rows that are not taken apart into columns, such as a torch-style dataset's tuples."""

    def finish(self, name: str, column: Any) -> Any:
        return Uncollated(column)


@dataclass(frozen=True)
class Collated(Format):
    """Holds the batch that a `collate_fn` has made. Its column is empty."""

    batch: Any

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return size_in_bytes(self.batch)

    def finish(self, name: str, column: Any) -> Any:
        return self.batch


def settle(name: str, column: Any, formats: Formats, fail: Fail) -> Any:
    """Does all conversion that does not depend on where batches end, and fails the rows that cannot be."""
    if name in formats:
        return column
    if isinstance(column, np.ndarray):
        column = numpy_column(column)
        if isinstance(column, np.ndarray):
            return column if column.flags.writeable and column.flags.c_contiguous else column.copy()
    column = unpacked(column)
    if isinstance(column, dict):
        return {inner: settle(dotted(name, inner), member, formats, fail) for inner, member in column.items()}
    if isinstance(column, list):
        first = next((value for value in column if value is not None), None)
        return _each(_pixels, column, fail) if is_picture(first) else column
    if not is_numeric(column.type):
        return _listed(name, column, fail)
    for row in unfit_rows(column):
        fail(row, null_error(name, column.type))
    return column if _varies(column.type) else settle(name, dense(column), formats, fail)


def _each(convert: Callable[[Any], Any], values: Iterable[Any], fail: Fail) -> list[Any]:
    """Converts each value by itself, and fails the rows of those that cannot be."""
    result = []
    for row, value in enumerate(values):
        try:
            result.append(convert(value))
        except Exception as error:
            result.append(None)
            fail(row, error)
    return result


def _pixels(value: Any) -> Any:
    """Pillow decodes late, so this is where a broken file shows."""
    return picture_array(value) if is_picture(value) else value


def _varies(kind: pa.DataType) -> bool:
    while pa.types.is_fixed_size_list(kind):
        kind = kind.value_type
    return is_list(kind)


def _listed(name: str, array: pa.Array, fail: Fail) -> list[Any]:
    def refuse(row: int, error: Exception) -> None:
        cause = f'column "{printable(name)}" is {array.type}, and Python cannot hold this value'
        fail(row, BatchError(f"{cause} ({describe(error)}). Leave the column out with .select()."))

    try:
        return array.to_pylist()
    except (ValueError, OverflowError, KeyError):
        return _each(methodcaller("as_py"), array, refuse)


def finish(name: str, column: Column, formats: Formats) -> Any:
    """Returns one batch's rows of a settled column, as arrays, lists, `Ragged` and dicts of those."""
    if name in formats:
        return formats[name].finish(name, column)
    if isinstance(column, np.ndarray):
        return column
    if isinstance(column, dict):
        return {inner: finish(dotted(name, inner), member, formats) for inner, member in column.items()}
    if isinstance(column, list):
        if all(value is None or isinstance(value, np.ndarray) for value in column):
            return stacked(name, column) if any(value is not None for value in column) else column
        # A function's empty list became an array, before its neighbours showed that they hold no numbers.
        if list in set(map(type, column)):
            return [[] if isinstance(v, np.ndarray) and v.shape == (0,) else v for v in column]
        return column
    if (values := dense(column)) is not None:
        return writable(values)
    rows = python_values(column)
    for index, row in enumerate(rows):
        if isinstance(row, list):
            raise BatchError(
                f'column "{printable(name)}" is {column.type}, and the lists inside this row differ in size, '
                "which neither a tensor, .pad() nor .ragged() can hold. Reshape it with .map().",
                index,
            )
    return stacked(name, rows)
