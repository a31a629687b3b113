"""Between columns and the Python values that users' functions see and return."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from stoker.core.columns import ARROW, BFLOAT16, Column, Marked
from stoker.core.dense import dense, jagged, null_error, unfit_rows
from stoker.core.flat import Flat, is_list, is_numeric, unpacked, validity

_NONE = type(None)
_SCALARS = {bool: np.bool_, int: np.int64}


@dataclass(frozen=True)
class Loose(Marked):
    """Python numbers of several types, or with None among them.

    Each batch settles its own type, which would otherwise depend on how rows fell into tasks.
    """

    float_dtype: str = "float32"

    def settled(self) -> Column:
        present = [value for value in self.column if value is not None]
        if not present:
            return pa.nulls(len(self.column))
        floating = any(type(value) is float for value in present)
        values = np.array(
            [present[0] if v is None else v for v in self.column], self.float_dtype if floating else None
        )
        valid = np.array([value is not None for value in self.column])
        return Flat(values, valid=None if valid.all() else valid).column()

    def finish(self, name: str) -> Any:
        column = self.settled()
        if isinstance(column, np.ndarray):
            return column
        if pa.types.is_null(column.type):
            return list(self.column)
        if unfit_rows(column) is not None:
            raise null_error(name, column.type, self.column.index(None))
        return dense(column)


def plain(column: Column) -> Column:
    """A column without marks, encodings or chunks: an array, a simplified Arrow array, a list or a dict."""
    if isinstance(column, Loose):
        return column.settled()
    return plain(column.column) if isinstance(column, Marked) else unpacked(column)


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
    if kinds <= {bool, int, float, _NONE}:
        try:
            if len(kinds) == 1 and kinds != {_NONE}:
                return np.array(values, _SCALARS.get(kinds.pop(), float_dtype))
            np.array([value for value in values if type(value) is int], np.int64)
        except OverflowError:
            fits = all(type(value) is int and 0 <= value < 2**64 for value in values)
            return np.array(values, np.uint64) if fits else list(values)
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


def _stacked_if_alike(values: Sequence[Any], float_dtype: DTypeLike) -> Column:
    numpy = (np.ndarray, np.generic)
    forms = {(value.shape, value.dtype) if isinstance(value, numpy) else None for value in values}
    if len(forms) == 1 and None not in forms:
        return numpy_column(np.array(values))
    scalars = [value.item() if isinstance(value, numpy) and not value.ndim else value for value in values]
    if all(type(value) in (bool, int, float, str, bytes, _NONE) for value in scalars) and any(
        isinstance(value, numpy) for value in values
    ):
        wide = any(getattr(value, "dtype", None) == np.float64 for value in values)
        return column_of(scalars, np.float64 if wide else float_dtype)
    return list(values)
