"""Steps for rows of varying length: `pad` and `ragged`."""

from __future__ import annotations

import numbers
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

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

_NO_LIMIT = np.iinfo(np.int64).max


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


class Padding(NamedTuple):
    """How one axis of the rows is padded."""

    axis: int
    #: None for the longest of the rows.
    length: int | None = None
    side: str = "right"


def _padded(name: str, column: Column, value: float, paddings: tuple[Padding, ...]) -> Any:
    (axis, length, side), *others = paddings
    if axis or others:
        return _padded_by_row(name, _arrays(column), value, paddings)
    values, offsets = end_to_end(name, column)
    sizes = np.diff(offsets)
    length = int(sizes.max()) if length is None else length
    if sizes.max() > length:
        sizes = np.minimum(sizes, length)
        values = values[expand(offsets[:-1], sizes)]
    result = np.full((len(sizes), length, *values.shape[1:]), fitting(value, values.dtype, name, "pad"))
    is_value = np.arange(length) < sizes[:, None]
    result[is_value if side == "right" else is_value[:, ::-1]] = values
    return result


def _padded_by_row(name: str, rows: list[Any], value: float, paddings: tuple[Padding, ...]) -> Any:
    shape = list(_model(name, rows, tuple(padding.axis for padding in paddings)).shape)
    present = [(index, row) for index, row in enumerate(rows) if row.shape != (0,)]
    if not present:  # empty lists do not tell how many axes they stand for
        shape = [0] * max(max(axis + 1, -axis) for axis, _, _ in paddings)
    for axis, length, _ in paddings:
        shape[axis] = max((row.shape[axis] for _, row in present), default=0) if length is None else length
    at_end = [axis % len(shape) for axis, _, side in paddings if side == "left"]
    result = np.full((len(rows), *shape), fitting(value, common_dtype(rows), name, "pad"))
    for index, row in present:
        part = tuple(map(slice, np.minimum(row.shape, shape)))
        place = tuple(slice(shape[a] - own.stop, None) if a in at_end else own for a, own in enumerate(part))
        result[index][place] = row[part]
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
    paddings: tuple[Padding, ...]

    def finish(self, name: str, column: Any) -> Any:
        return _padded(name, column, self.value, self.paddings)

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
    def __init__(self, column: str, length: Any, value: float, axis: Any, side: str = "right") -> None:
        self.name, self.column = f"pad({quoted([column])})", column
        several = isinstance(axis, list | tuple)
        axes = tuple(axis) if several else (axis,)
        lengths = tuple(length) if several and isinstance(length, list | tuple) else (length,) * len(axes)
        if (
            not axes
            or not all(isinstance(one, numbers.Integral) for one in axes)
            or len(set(axes)) < len(axes)
        ):
            raise ConfigError(f"{self.name}: `axis` must be a whole number, or several different ones.")
        if length is not None and (
            len(lengths) != len(axes)
            or not all(isinstance(n, numbers.Integral) and int(n) >= 1 for n in lengths)
        ):
            raise ConfigError(
                f"{self.name}: length={length!r} must be a whole number from 1, one for each axis, or None."
            )
        self.length, self.value, self.side = length, value, side
        if not isinstance(self.value, numbers.Real | float):
            raise ConfigError(f"{self.name}: `value` must be a number, not {value!r}.")
        if side not in ("left", "right"):
            raise ConfigError(f'{self.name}: side must be "left" or "right", not {side!r}.')
        self._paddings = tuple(Padding(int(one), n, side) for one, n in zip(axes, lengths, strict=True))
        self.axis = tuple(map(int, axes)) if several else int(axis)
        self.writes = (column, f"{column}_length")
        self.batch = "pads" if length is None else "types"

    def __call__(self, columns: Columns, context: Context) -> Columns:
        before = context.formats.pop(self.column, None)
        columns, column = self._sequences(columns, context)
        if len(context.lost) == len(context):
            return columns
        try:
            lengths = [np.minimum(row_lengths(column, axis), n or _NO_LIMIT) for axis, n, _ in self._paddings]
        except IndexError:
            raise ConfigError(f"{self.name}: its rows have no axis {self.axis}.") from None
        own = [padding.axis for padding in self._paddings]
        left = (
            tuple(one for one in before.paddings if one.axis not in own) if isinstance(before, Padded) else ()
        )
        if self.length is None:
            context.formats[self.column] = Padded(self.value, (*left, *self._paddings))
        else:
            column = self._to_length(column, context.strict)
            if left and isinstance(before, Padded):
                context.formats[self.column] = Padded(before.value, left)
        by_row = np.stack(lengths, 1) if isinstance(self.axis, tuple) else lengths[0]
        return with_column(with_column(columns, self.column, column), f"{self.column}_length", by_row)

    def _to_length(self, column: Column, strict: bool) -> Column:
        if isinstance(column, list):
            require_alike(((row.ndim, row.dtype) for row in column), strict)
        pad = partial(_padded, self.column, value=self.value, paddings=self._paddings)
        try:
            return pad(column)
        except BatchError:
            # Other axes differ too. Whether they do within a batch is for the batch to say.
            return [pad([row])[0] for row in _arrays(column)]

    def key_parts(self) -> KeyParts:
        name, settings = key_parts("Pad", self, "column", "length", "value", "axis", "writes")
        settings |= {} if self.side == "right" else {"side": self.side}
        return name, {**settings, "pads_to_batch": self.length is None}


class MakeRagged(_OnSequences):
    def __init__(self, column: str) -> None:
        self.name, self.column, self.writes = f"ragged({quoted([column])})", column, (column,)

    def __call__(self, columns: Columns, context: Context) -> Columns:
        columns, column = self._sequences(columns, context)
        context.formats[self.column] = AsRagged()
        return with_column(columns, self.column, column)
