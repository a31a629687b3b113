"""Steps for rows of varying length: `pad` and `ragged`."""

from __future__ import annotations

import numbers
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stoker.core.errors import ConfigError, printable, quoted
from stoker.core.keys import Ints, KeyParts, key_parts
from stoker.core.ranges import bounds_of, expand
from stoker.protocols.transform import Context, Names, Transform, Wanted
from stoker.table.columns import Column, Columns, get_column, require_alike, require_column, with_column
from stoker.table.dense import BatchError, common_dtype, jagged, null_error, unfit_rows
from stoker.table.finish import Format, Ragged
from stoker.table.flat import is_list, is_numeric, list_items, simplify, unpacked, validity
from stoker.table.values import as_array, is_picture, picture_array, python_values


def sequences(name: str, column: Column, asker: str) -> Column:
    """A column of sequences of numbers: an Arrow list array, or arrays. A null is an empty sequence."""
    column = unpacked(column)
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


def end_to_end(name: str, column: Column) -> tuple[NDArray[Any], Ints]:
    """Returns the items of all rows, and the offset at which each row starts."""
    if isinstance(column, pa.Array | pa.ChunkedArray) and (parts := jagged(simplify(column))):
        return parts
    rows = _arrays(column)
    model = _model(name, rows, (0,))
    rows = [np.zeros((0, *model.shape[1:]), model.dtype) if row.shape == (0,) else row for row in rows]
    values = np.concatenate(rows, dtype=common_dtype(rows), casting="unsafe")
    return values, bounds_of(np.array([len(row) for row in rows]))


def _model(name: str, rows: list[NDArray[Any]], axes: tuple[int, ...]) -> NDArray[Any]:
    """Returns a row whose shape all others have, apart from `axes`. An empty list fits any shape."""
    model = next((row for row in rows if row.size), max(rows, key=np.ndim))
    fixed = [axis for axis in range(model.ndim) if axis not in axes and axis - model.ndim not in axes]
    for index, row in enumerate(rows):
        shape = row.shape
        if shape != (0,) and (row.ndim != model.ndim or any(shape[a] != model.shape[a] for a in fixed)):
            raise BatchError(
                f'column "{printable(name)}" has shape {shape} here and {model.shape} elsewhere in its '
                f"batch, but only axis {', '.join(map(str, axes))} may differ. Pad each axis that does.",
                index,
            )
    return model


def _padded(name: str, column: Column, length: int | None, value: float, axes: tuple[int, ...]) -> Any:
    if axes != (0,):
        return _padded_by_row(name, _arrays(column), length, value, axes)
    values, offsets = end_to_end(name, column)
    sizes = np.diff(offsets)
    length = int(sizes.max()) if length is None else length
    if sizes.max() > length:
        sizes = np.minimum(sizes, length)
        values = values[expand(offsets[:-1], sizes)]
    result = np.full((len(sizes), length, *values.shape[1:]), fitting(value, values.dtype, name, "pad"))
    result[np.arange(length) < sizes[:, None]] = values
    return result


def _padded_by_row(
    name: str, rows: list[Any], length: int | None, value: float, axes: tuple[int, ...]
) -> Any:
    shape = list(_model(name, rows, axes).shape)
    present = [(index, row) for index, row in enumerate(rows) if row.shape != (0,)]
    for axis in (axis % len(shape) for axis in axes):
        shape[axis] = max((row.shape[axis] for _, row in present), default=0) if length is None else length
    result = np.full((len(rows), *shape), fitting(value, common_dtype(rows), name, "pad"))
    for index, row in present:
        part = tuple(map(slice, np.minimum(row.shape, shape)))
        result[index][part] = row[part]
    return result


def fitting(value: Any, dtype: np.dtype[Any], name: str, asker: str) -> Any:
    """`value` in a column's own type, which must hold it exactly unless it is floating."""
    if dtype.kind == "V" and not value:
        return np.zeros((), dtype)
    with np.errstate(all="ignore"):
        cast = np.array(value).astype(dtype) if isinstance(value, numbers.Real | np.bool_) else None
    if cast is None or (dtype.kind not in "fc" and cast.item() != value):
        raise cannot_hold(asker, name, dtype, value)
    return cast


def cannot_hold(asker: str, name: str, kind: object, value: object) -> ConfigError:
    return ConfigError(f"{asker}: column {quoted([name])} is {kind}, which cannot hold {value!r}.")


@dataclass(frozen=True)
class Padded(Format):
    """Pads to the batch's longest row."""

    value: float
    axes: tuple[int, ...]

    def finish(self, name: str, column: Any) -> Any:
        return _padded(name, column, None, self.value, self.axes)

    for_function = finish


@dataclass(frozen=True)
class AsRagged(Format):
    lasts: ClassVar[bool] = True

    def finish(self, name: str, column: Any) -> Any:
        values, offsets = end_to_end(name, column)
        return Ragged(values if values.flags.writeable else values.copy(), offsets)


class _OnSequences(Transform):
    column: str

    def _sequences(self, columns: Columns, context: Context) -> tuple[Columns, Column]:
        """The columns and this step's own, without the rows whose nulls no tensor can hold."""
        column: Any = sequences(self.column, get_column(columns, self.column, self.name), self.name)
        for row in unfit_rows(column) if isinstance(column, pa.Array) else ():
            if column[row].is_valid:
                context.fail(row, null_error(self.column, column.type))
        return context.survivors(columns), context.survivors({"": column})[""]

    def needs(self, wanted: Wanted) -> Wanted:
        return None if wanted is None else wanted | {self.column}

    def names_after(self, before: Names) -> Names:
        require_column(before, self.column, self.name)
        return None if before is None else tuple(dict.fromkeys([*before, *(self.writes or ())[1:]]))


class Pad(_OnSequences):
    def __init__(self, column: str, length: int | None, value: float, axis: int) -> None:
        self.name, self.column = f"pad({quoted([column])})", column
        self.length, self.value, self.axis = length, value, axis
        if length is not None and (not isinstance(length, numbers.Integral) or length < 1):
            raise ConfigError(f"{self.name}: length={length!r} must be a whole number from 1, or None.")
        if not isinstance(axis, numbers.Integral) or not isinstance(value, numbers.Real):
            raise ConfigError(f"{self.name}: `axis` must be a whole number, and `value` a number.")
        self.axis, self.writes = int(axis), (column, f"{column}_length")
        self.batch = "pads" if length is None else "types"

    def __call__(self, columns: Columns, context: Context) -> Columns:
        before = context.formats.pop(self.column, None)
        columns, column = self._sequences(columns, context)
        if len(context.lost) == len(context):
            return columns
        try:
            lengths = row_lengths(column, self.axis)
        except IndexError:
            raise ConfigError(f"{self.name}: its rows have no axis {self.axis}.") from None
        axes = before.axes if isinstance(before, Padded) else ()
        if self.length is None:
            context.formats[self.column] = Padded(self.value, (*axes, self.axis))
        else:
            lengths, column = np.minimum(lengths, self.length), self._to_length(column, context.strict)
            if before and axes not in ((), (self.axis,)):
                context.formats[self.column] = before
        return with_column(with_column(columns, self.column, column), f"{self.column}_length", lengths)

    def _to_length(self, column: Column, strict: bool) -> Column:
        if isinstance(column, list):
            require_alike(((row.ndim, row.dtype) for row in column), strict)
        pad = partial(_padded, self.column, length=self.length, value=self.value, axes=(self.axis,))
        try:
            return pad(column)
        except BatchError:
            # Other axes differ too. Whether they do within a batch is for the batch to say.
            return [pad([row])[0] for row in _arrays(column)]

    def key_parts(self) -> KeyParts:
        name, settings = key_parts("Pad", self, "column", "length", "value", "axis", "writes")
        return name, {**settings, "pads_to_batch": self.length is None}


class MakeRagged(_OnSequences):
    def __init__(self, column: str) -> None:
        self.name, self.column, self.writes = f"ragged({quoted([column])})", column, (column,)

    def __call__(self, columns: Columns, context: Context) -> Columns:
        columns, column = self._sequences(columns, context)
        context.formats[self.column] = AsRagged()
        return with_column(columns, self.column, column)
