"""Steps for rows of varying length: `pad` and `ragged`."""

from __future__ import annotations

import numbers
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stoker.core.errors import ConfigError, printable, quoted
from stoker.core.keys import Ints, KeyParts, key_parts
from stoker.core.ranges import bounds_of, expand
from stoker.protocols.transform import Context, Names, Transform, Wanted
from stoker.table.columns import Column, Columns, Marked, get_column, require_column, take_rows, with_column
from stoker.table.dense import BatchError, common_dtype, jagged, null_error, unfit_rows
from stoker.table.finish import Ragged
from stoker.table.flat import is_list, is_numeric, list_items, simplify, validity
from stoker.table.values import as_array, is_picture, picture_array, plain, python_values


def sequences(name: str, column: Column, asker: str) -> Column:
    """A column of sequences of numbers: an Arrow list array, or arrays. A null is an empty sequence."""
    column = plain(column)
    if isinstance(column, pa.Array) and is_list(column.type) and is_numeric(column.type):
        return column
    if isinstance(column, np.ndarray) and column.ndim > 1:
        return column
    if not isinstance(column, dict | np.ndarray):
        rows = [picture_array(row) if is_picture(row) else as_array(row) for row in python_values(column)]
        present = [row for row in rows if row is not None]
        if all(isinstance(row, np.ndarray) and row.ndim and row.dtype.kind in "biufcV" for row in present):
            return [np.zeros(0, np.int64) if row is None else row for row in rows]
    raise ConfigError(f"{asker}: column {quoted([name])} must hold lists or arrays of numbers.")


def row_lengths(column: Column, axis: int = 0) -> Ints:
    """The length of each of some `sequences`."""
    if isinstance(column, np.ndarray) and column.shape[1:] != (0,):
        return np.full(len(column), column.shape[1:][axis])
    if isinstance(column, pa.Array) and not axis:
        sizes, valid = np.diff(list_items(column)[1]), validity(column)
        return sizes if valid is None else np.where(valid, sizes, 0)
    return np.array([row.shape[axis] if row.size or row.ndim > 1 else 0 for row in _arrays(column)], np.int64)


def _arrays(column: Column) -> list[NDArray[Any]]:
    rows = [np.zeros(0) if row is None else row for row in python_values(column)]
    for index, row in enumerate(rows):
        if isinstance(row, list):
            raise BatchError("the lists inside this row differ in size. Reshape it with .map().", index)
    return rows


def end_to_end(name: str, column: Column, axis: int = 0) -> tuple[NDArray[Any], Ints]:
    """The items of all rows along `axis`, which comes first in them, and each row's offset."""
    if isinstance(column, pa.Array | pa.ChunkedArray) and not axis and (parts := jagged(simplify(column))):
        return parts
    rows = _arrays(column)
    model = next((row for row in rows if row.size), max(rows, key=np.ndim))
    rest = np.moveaxis(model, axis, 0).shape[1:]
    rows = [
        np.zeros((0, *rest), model.dtype) if row.shape == (0,) else np.moveaxis(row, axis, 0) for row in rows
    ]
    for index, row in enumerate(rows):
        if row.shape[1:] != rest:
            raise BatchError(
                f'column "{printable(name)}" has shape {np.moveaxis(row, 0, axis).shape} here and '
                f"{model.shape} elsewhere in its batch, but only axis {axis} may differ. Pass pad() the axis "
                "that does.",
                index,
            )
    values = np.concatenate(rows, dtype=common_dtype(rows), casting="unsafe")
    return values, bounds_of(np.array([len(row) for row in rows]))


def _padded(
    name: str, column: Column, length: int | None, value: float, axes: tuple[int, ...]
) -> NDArray[Any]:
    if axes != (0,):
        return _padded_by_row(name, _arrays(column), length, value, axes)
    values, offsets = end_to_end(name, column)
    sizes = np.diff(offsets)
    length = int(sizes.max()) if length is None else length
    if sizes.max() > length:
        sizes = np.minimum(sizes, length)
        values = values[expand(offsets[:-1], sizes)]
    result = _filled(name, (len(sizes), length, *values.shape[1:]), value, values.dtype)
    result[np.arange(length) < sizes[:, None]] = values
    return result


def _padded_by_row(
    name: str, rows: list[NDArray[Any]], length: int | None, value: float, axes: tuple[int, ...]
) -> NDArray[Any]:
    model = max(rows, key=lambda row: (row.ndim, row.size > 0))
    present = [(index, row) for index, row in enumerate(rows) if row.shape != (0,)]
    padded = {axis % model.ndim for axis in axes}
    shape = list(model.shape)
    for index, row in present:
        if row.ndim != model.ndim or any(
            row.shape[a] != shape[a] for a in range(row.ndim) if a not in padded
        ):
            raise BatchError(
                f'column "{printable(name)}" has shape {row.shape} here and {model.shape} elsewhere in its '
                f"batch, but only axis {', '.join(map(str, axes))} is padded. Pad the other axis too.",
                index,
            )
    for axis in padded:
        shape[axis] = max((row.shape[axis] for _, row in present), default=0) if length is None else length
    result = _filled(name, (len(rows), *shape), value, common_dtype(rows))
    for index, row in present:
        part = tuple(map(slice, np.minimum(row.shape, shape)))
        result[index][part] = row[part]
    return result


def _filled(name: str, shape: tuple[int, ...], value: float, dtype: np.dtype[Any]) -> NDArray[Any]:
    return np.full(shape, fitting(value, dtype, name, "pad"), dtype)


def fitting(value: Any, dtype: np.dtype[Any], name: str, asker: str) -> Any:
    """`value` in a column's own type, which must hold it exactly unless it is floating."""
    if dtype.kind == "V" and not value:
        return np.zeros((), dtype)
    with np.errstate(all="ignore"):
        cast = np.array(value).astype(dtype) if isinstance(value, numbers.Real | np.bool_) else None
    if cast is None or (dtype.kind not in "fc" and cast.item() != value):
        raise ConfigError(f"{asker}: column {quoted([name])} is {dtype}, which cannot hold {value!r}.")
    return cast


@dataclass(frozen=True)
class Padded(Marked):
    alters_rows: ClassVar[bool] = True
    value: float = 0
    axes: tuple[int, ...] = (0,)
    #: Set for rows that are all empty, and so do not tell their type or their other axes.
    length: int | None = None

    def settled(self) -> Column:
        return self.column if self.length is None else self.finish("")

    def finish(self, name: str) -> Any:
        return _padded(name, self.column, self.length, self.value, self.axes)


@dataclass(frozen=True)
class Jagged(Marked):
    lasts: ClassVar[bool] = True

    def finish(self, name: str) -> Any:
        values, offsets = end_to_end(name, self.column)
        return Ragged(values if values.flags.writeable else values.copy(), offsets)


class _OnSequences(Transform):
    column: str

    def _sequences(self, columns: Columns, context: Context) -> tuple[Columns, Column]:
        """The columns and this step's own, without the rows whose nulls no tensor can hold."""
        column = sequences(self.column, get_column(columns, self.column, self.name), self.name)
        if isinstance(column, pa.Array) and (unfit := unfit_rows(column)) is not None:
            valid = validity(column)
            for row in np.flatnonzero(unfit if valid is None else unfit & valid).tolist():
                context.fail(row, null_error(self.column, column.type))
        return context.survivors(columns), take_rows(column, context.kept()) if context.lost else column

    def needs(self, wanted: Wanted) -> Wanted:
        return None if wanted is None else wanted | {self.column}


class Pad(_OnSequences):
    length: int | None
    value: float
    axis: int

    def __init__(self, column: str, length: int | None, value: float, axis: int) -> None:
        self.name, self.column = f"pad({quoted([column])})", column
        if length is not None and (not isinstance(length, numbers.Integral) or length < 1):
            raise ConfigError(f"{self.name}: length={length!r} must be a whole number from 1, or None.")
        if not isinstance(axis, numbers.Integral) or not isinstance(value, numbers.Real):
            raise ConfigError(f"{self.name}: `axis` must be a whole number, and `value` a number.")
        self.length, self.value, self.axis = length, value, int(axis)
        self.writes = (column, f"{column}_length")
        self.pads_to_batch = length is None

    def __call__(self, columns: Columns, context: Context) -> Columns:
        before = get_column(columns, self.column, self.name)
        columns, column = self._sequences(columns, context)
        if not len(column):
            return columns
        try:
            lengths = row_lengths(column, self.axis)
        except IndexError:
            raise ConfigError(f"{self.name}: its rows have no axis {self.axis}.") from None
        if self.length is None:
            axes = (
                (*before.axes, self.axis)
                if isinstance(before, Padded) and not before.length
                else (self.axis,)
            )
            column = Padded(column, self.value, axes)
        else:
            lengths = np.minimum(lengths, self.length)
            column = self._to_length(column)
            if isinstance(before, Padded) and before.length is None and before.axes != (self.axis,):
                column = replace(before, column=column)
        return with_column(with_column(columns, self.column, column), f"{self.column}_length", lengths)

    def _to_length(self, column: Column) -> Column:
        if isinstance(column, list | np.ndarray) and all(row.shape == (0,) for row in column):
            return Padded(list(column), self.value, (self.axis,), self.length)
        try:
            return _padded(self.column, column, self.length, self.value, (self.axis,))
        except BatchError:
            # Other axes differ too. Whether they do within a batch is for the batch to say.
            return [
                _padded(self.column, [row], self.length, self.value, (self.axis,))[0]
                for row in _arrays(column)
            ]

    def names_after(self, before: Names) -> Names:
        require_column(before, self.column, self.name)
        return None if before is None else tuple(dict.fromkeys([*before, f"{self.column}_length"]))

    def key_parts(self) -> KeyParts:
        return key_parts("Pad", self, "column", "length", "value", "axis", "writes", "pads_to_batch")


class MakeRagged(_OnSequences):
    def __init__(self, column: str) -> None:
        self.name, self.column, self.writes = f"ragged({quoted([column])})", column, (column,)

    def __call__(self, columns: Columns, context: Context) -> Columns:
        columns, column = self._sequences(columns, context)
        return with_column(columns, self.column, Jagged(column))

    def names_after(self, before: Names) -> Names:
        require_column(before, self.column, self.name)
        return before
