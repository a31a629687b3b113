"""Between columns and the Python values that users' functions see and return."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from stoker.table.columns import ARROW, Column, NeedsBatch, require_alike, writable
from stoker.table.dense import BatchError, common_dtype, dense, jagged, unfit_rows
from stoker.table.flat import Flat, is_list, is_numeric, simplify, unpacked, validity
from stoker.table.tensors import from_tensor, is_tensor

_NONE = type(None)
_PYTHON = frozenset({bool, int, float, _NONE})
_SCALARS: dict[type, type] = {bool: np.bool_, int: np.int64}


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


def as_arrow(column: Column) -> pa.Array:
    column = unpacked(column)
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
    if isinstance(column, np.ndarray):
        column = numpy_column(column)
    column = unpacked(column)
    if isinstance(column, dict):
        rows = zip(*map(python_values, column.values()), strict=True)
        return [dict(zip(column, row, strict=True)) for row in rows]
    if isinstance(column, np.ndarray):
        return column.tolist() if column.ndim == 1 else list(writable(column))
    if not isinstance(column, ARROW):
        return column
    if not is_numeric(column.type):
        return column.to_pylist()
    values = _numeric_values(column)
    for row in () if (valid := validity(column)) is None else np.flatnonzero(~valid).tolist():
        values[row] = None
    return values


def _numeric_values(array: pa.Array) -> list[Any]:
    if not is_list(array.type):
        return python_values(dense(array))
    if (parts := jagged(array)) is None:
        return [python_values(row.values) if row.is_valid else None for row in array]
    items, offsets = np.array(parts[0]), parts[1].tolist()
    values: list[Any] = [items[start:stop] for start, stop in pairwise(offsets)]
    for row in unfit_rows(array):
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
    return from_tensor(value) if is_tensor(value) and not value.is_sparse else value


def picture_array(picture: Any) -> NDArray[Any]:
    """A PIL image's pixels, channels first like those of `map_image`."""
    return np.ascontiguousarray(np.atleast_3d(np.array(picture)).transpose(2, 0, 1))


def column_of(values: Sequence[Any], float_dtype: DTypeLike = np.float32, *, strict: bool = False) -> Column:
    """Makes a column of the values that a function returned, one for each row. See `NeedsBatch`."""
    kinds = set(map(type, values))
    require_alike(kinds, strict)
    if kinds == {_NONE}:
        return pa.nulls(len(values))
    if kinds <= {str, bytes, _NONE}:
        return list(values)
    if all(map(_is_number, kinds)):
        return _number_column(values, kinds, float_dtype, strict)
    if all(kind is _NONE or issubclass(kind, Mapping) for kind in kinds):
        require_alike(map(tuple, values), strict)
        names = dict.fromkeys(name for value in values if value for name in value)
        if not names or not all(isinstance(name, str) for name in names):
            return list(values)
        members = ([value.get(name) if value else None for value in values] for name in names)
        return {n: column_of(m, float_dtype, strict=strict) for n, m in zip(names, members, strict=True)}
    if kinds != {np.ndarray}:
        values = [as_array(value, float_dtype) for value in values]
    numpy = (np.ndarray, np.generic)
    forms = {(value.shape, value.dtype) if isinstance(value, numpy) else None for value in values}
    require_alike((form and (len(form[0]), form[1]) for form in forms), strict)
    if len(forms) == 1 and None not in forms:
        return numpy_column(np.array(values))
    if any(form and _needs_converting(*form) for form in forms):
        values = [_converted(value) if isinstance(value, numpy) else value for value in values]
        if all(map(_is_number, set(map(type, values)))):
            return column_of(values, float_dtype)
    return list(values)


def _is_number(kind: type) -> bool:
    return kind in _PYTHON or (issubclass(kind, np.generic) and np.dtype(kind).kind in "biuf")


def _number_column(values: Sequence[Any], kinds: set[type], float_dtype: DTypeLike, strict: bool) -> Column:
    """Numbers of several types take one that holds them all. Where there is none, they stay a list."""
    if len(kinds) == 1:
        with contextlib.suppress(OverflowError):
            return np.array(values, float_dtype if float in kinds else _SCALARS.get(*kinds, *kinds))
    if strict:
        raise NeedsBatch
    by_type = ([value for value in values if type(value) is kind] for kind in kinds - {_NONE})
    try:
        dtype = common_dtype([_numbers(some, float_dtype) for some in by_type])
        to_float: Any = np.dtype(float_dtype).type
        return with_nulls([to_float(value) if type(value) is float else value for value in values], dtype)
    except (OverflowError, BatchError):
        return list(values)


def _needs_converting(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bool:
    return not shape or dtype.kind not in "biufcV" or not dtype.isnative


def _converted(value: Any) -> Any:
    """Converts one row's array or NumPy scalar as a whole column of them would be."""
    column: Any = numpy_column(np.array([value]))
    return None if isinstance(column, pa.Array) else column[0]
