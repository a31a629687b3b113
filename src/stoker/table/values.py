"""Between columns and the Python values that users' functions see and return."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from stoker.table.columns import ARROW, BFLOAT16, Column, Marked
from stoker.table.dense import BatchError, common_dtype, dense, jagged, null_error, unfit_rows
from stoker.table.flat import Flat, is_list, is_numeric, simplify, unpacked, validity

_NONE = type(None)
_PYTHON = frozenset({bool, int, float, _NONE})
_SCALARS: dict[type, type] = {bool: np.bool_, int: np.int64}


@dataclass(frozen=True)
class Loose(Marked):
    """Numbers of several types, Python's or NumPy's, or with None among them.

    Each batch settles its own type, which would otherwise depend on how rows fell into tasks.
    """

    #: What Python's floats become.
    float_dtype: str = "float32"
    #: Whether the column was stored as floats, so that a batch with nothing but None is NaN too.
    floating: bool = False

    def settled(self) -> Column:
        present = [value for value in self.column if value is not None]
        if not present and not self.floating:
            return pa.nulls(len(self.column))
        by_type = ([value for value in present if type(value) is kind] for kind in set(map(type, present)))
        try:
            arrays = [_numbers(values, self.float_dtype) for values in by_type]
            return with_nulls(self.typed(), common_dtype(arrays) if arrays else self.float_dtype)
        except (OverflowError, BatchError):
            return list(self.column)

    def finish(self, name: str) -> Any:
        column = self.settled()
        if not isinstance(column, pa.Array):
            return column
        if pa.types.is_null(column.type):
            return list(self.column)
        if unfit_rows(column) is not None:
            raise null_error(name, column.type, self.column.index(None))
        return dense(column)

    def typed(self) -> list[Any]:
        """The values, with Python's floats as NumPy's."""
        make = np.dtype(self.float_dtype).type
        return [make(value) if type(value) is float else value for value in self.column]


def _numbers(values: Sequence[Any], float_dtype: DTypeLike) -> NDArray[Any]:
    """Numbers of one type as an array. Raises OverflowError for integers that none can hold."""
    kind = type(values[0])
    if kind is int and min(values) >= 0 and max(values) >= 2**63:
        return np.array(values, np.uint64)
    return np.array(values, float_dtype if kind is float else _SCALARS.get(kind, kind))


def with_nulls(values: Sequence[Any], dtype: DTypeLike) -> Column:
    """Numbers and None as a column of `dtype`, which holds all of them."""
    valid = np.array([value is not None for value in values])
    filled = np.array([0 if value is None else value for value in values], dtype)
    return Flat(filled, valid=None if valid.all() else valid).column()


def plain(column: Column) -> Column:
    """A column without marks, encodings or chunks: an array, a simplified Arrow array, a list or a dict."""
    return plain(column.settled()) if isinstance(column, Marked) else unpacked(column)


def as_arrow(column: Column) -> pa.Array:
    column = plain(column)
    if isinstance(column, dict):
        return pa.StructArray.from_arrays(list(map(as_arrow, column.values())), list(column))
    if isinstance(column, np.ndarray) and column.dtype.kind in "biuf" and column.dtype.isnative:
        return Flat(column).arrow()
    if isinstance(column, list) and np.ndarray in set(map(type, column)):
        column = [_for_arrow(value) for value in column]
    return column if isinstance(column, pa.Array) else simplify(pa.array(column))


def _for_arrow(value: Any) -> Any:
    """An empty array says nothing of its neighbours' type, and pyarrow takes none with several axes."""
    return value.tolist() if isinstance(value, np.ndarray) and (value.ndim > 1 or not value.size) else value


def numpy_column(values: NDArray[Any]) -> Column:
    """Any NumPy array as numbers that torch takes, or as a list."""
    if values.dtype.kind in "OUST":
        return values.tolist()
    if not values.dtype.isnative:
        values = values.astype(values.dtype.newbyteorder("="))
    if values.dtype.kind in "mM":
        missing = np.isnat(values) if values.ndim == 1 else np.zeros(1, bool)
        return Flat(values.view(np.int64), valid=~missing if missing.any() else None).column()
    return values


def python_values(column: Column) -> list[Any]:
    """Each row's value: a Python scalar, text, bytes, None, a writable array, or a dict or list of such."""
    if isinstance(column, Loose):
        return [None if value is None else _item(value) for value in column.typed()]
    if isinstance(column, Marked):
        return python_values(column.column)
    if isinstance(column, np.ndarray):
        column = numpy_column(column)
    column = unpacked(column)
    if isinstance(column, dict):
        names = list(column)
        return [
            dict(zip(names, row, strict=True))
            for row in zip(*map(python_values, column.values()), strict=True)
        ]
    if isinstance(column, np.ndarray):
        return (
            column.tolist() if column.ndim == 1 else list(column if column.flags.writeable else column.copy())
        )
    if not isinstance(column, ARROW):
        return column
    if not is_numeric(column.type):
        return column.to_pylist()
    values = _numeric_values(column)
    if (valid := validity(column)) is not None:
        for row in np.flatnonzero(~valid).tolist():
            values[row] = None
    return values


def _item(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _numeric_values(array: pa.Array) -> list[Any]:
    if not is_list(array.type):
        return python_values(dense(array))
    if (parts := jagged(array)) is None:
        return [python_values(row.values) if row.is_valid else None for row in array]
    items, offsets = np.array(parts[0]), parts[1].tolist()
    values: list[Any] = [items[start:stop] for start, stop in pairwise(offsets)]
    if (unfit := unfit_rows(array)) is not None:
        for row in np.flatnonzero(unfit).tolist():
            values[row] = array[row].as_py()
    return values


def is_picture(value: object) -> bool:
    """Whether it is a PIL image, without importing Pillow."""
    return hasattr(value, "getbands")


def as_array(value: Any, float_dtype: DTypeLike = np.float32) -> Any:
    """A tensor, or a list of numbers, as an array. Anything else as it is."""
    if isinstance(value, list | tuple):
        first = value
        while isinstance(first, list | tuple) and first:
            first = first[0]
        if isinstance(first, str | bytes | Mapping) or first is None:
            return value
        try:
            array = np.asarray([picture_array(item) for item in value] if is_picture(first) else value)
        except (ValueError, TypeError):
            return value
        if array.dtype.kind not in "biufc":
            return value
        if array.dtype == np.float64 and isinstance(first, int) and array.max() >= 2**63:
            # NumPy makes floats of integers on both sides of 2**63, such as hashes.
            whole = np.array(value, object)
            if all(isinstance(item, int) for item in whole.flat):
                return whole.astype(np.uint64) if array.min() >= 0 else value
        from_python = array.dtype == np.float64 and type(first) in (float, int, bool, list, tuple)
        return array.astype(float_dtype) if from_python else array
    if type(value).__module__.startswith("torch") and hasattr(value, "detach"):
        tensor = value.detach().cpu()
        if str(tensor.dtype) == "torch.bfloat16":
            return (tensor.float().numpy().view(np.uint32) >> 16).astype(np.uint16).view(BFLOAT16)
        return tensor.numpy() if not tensor.is_sparse else value
    return value


def picture_array(picture: Any) -> NDArray[Any]:
    """A PIL image's pixels, channels first like those of `map_image`."""
    return np.ascontiguousarray(np.atleast_3d(np.array(picture)).transpose(2, 0, 1))


def column_of(values: Sequence[Any], float_dtype: DTypeLike = np.float32) -> Column:
    """A column of the values that a function returned, one a row."""
    kinds = set(map(type, values))
    if kinds <= {str, bytes} or kinds in ({str, _NONE}, {bytes, _NONE}):
        return list(values)
    if all(kind in _PYTHON or _is_numpy_number(kind) for kind in kinds):
        if len(kinds) == 1 and (kind := kinds.pop()) is not _NONE:
            with contextlib.suppress(OverflowError):
                return np.array(values, float_dtype if kind is float else _SCALARS.get(kind, kind))
        return Loose(list(values), np.dtype(float_dtype).name)
    if all(kind is _NONE or issubclass(kind, Mapping) for kind in kinds):
        names = dict.fromkeys(name for value in values if value for name in value)
        if names and all(isinstance(name, str) for name in names):
            return {
                name: column_of([value.get(name) if value else None for value in values], float_dtype)
                for name in names
            }
        return list(values)
    if kinds != {np.ndarray}:
        values = [as_array(value, float_dtype) for value in values]
    return _stacked_if_alike(values, float_dtype)


def _is_numpy_number(kind: type) -> bool:
    return issubclass(kind, np.generic) and np.dtype(kind).kind in "biuf"


def _stacked_if_alike(values: Sequence[Any], float_dtype: DTypeLike) -> Column:
    numpy = (np.ndarray, np.generic)
    forms = {(value.shape, value.dtype) if isinstance(value, numpy) else None for value in values}
    if len(forms) == 1 and None not in forms:
        return numpy_column(np.array(values))
    if any(form and _needs_converting(*form) for form in forms):
        values = [_converted(value) if isinstance(value, numpy) else value for value in values]
        if all(type(value) in _PYTHON or _is_numpy_number(type(value)) for value in values):
            return column_of(values, float_dtype)
    return list(values)


def _needs_converting(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bool:
    return not shape or dtype.kind not in "biufcV" or not dtype.isnative


def _converted(value: Any) -> Any:
    """A row's value as it would be if all rows were like it."""
    column = numpy_column(np.array([value]))
    return None if isinstance(column, pa.Array) else column[0]
