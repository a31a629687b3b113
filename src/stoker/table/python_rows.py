"""Rows as Python objects, which is how they pass from one user's function to the next."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter, methodcaller
from typing import Any

import numpy as np
import pyarrow as pa

from stoker.table.columns import Column, Columns, NeedsBatch, require_alike
from stoker.table.dense import dense
from stoker.table.flat import is_numeric
from stoker.table.tensors import is_tensor_subclass
from stoker.table.values import as_array, column_of, is_picture, with_nulls


class Row(dict[str, Any]):
    """A row with nested parts, in which `row["a.b"]` is `row["a"]["b"]`."""

    def __missing__(self, name: str) -> Any:
        for outer, inner in self.items():
            if isinstance(inner, dict) and isinstance(name, str) and name.startswith(f"{outer}."):
                return Row(inner)[name[len(outer) + 1 :]]
        raise KeyError(name)

    def merged(self, new: Mapping[str, Any]) -> Row:
        """A copy with `new` added, where "a.b" goes into the part "a"."""
        row = Row(self)
        for name, value in new.items():
            parts = (outer for outer, inner in row.items() if isinstance(inner, dict))
            outer = next((outer for outer in parts if f"{name}".startswith(f"{outer}.")), None)
            if outer is None or name in row:
                row[name] = value
            else:
                row[outer] = dict(Row(row[outer]).merged({name[len(outer) + 1 :]: value}))
        return row


@dataclass(frozen=True)
class PythonRows:
    rows: list[Any]
    #: What Python values do not tell of the columns that they came from. See `dtype_of`.
    dtypes: dict[str, Any] = field(default_factory=dict)
    #: Whether the rows came from a torch-style dataset, and so are collated as torch does.
    foreign: bool = False

    def columns(self, *, strict: bool = False) -> Columns | None:
        """Returns a column for each key, or None unless the rows are dicts. A missing key counts as None."""
        are_dicts = [issubclass(kind, Mapping) for kind in set(map(type, self.rows))]
        require_alike(are_dicts, strict)
        if not all(are_dicts):
            return None
        keys = dict.fromkeys(map(tuple, self.rows))
        require_alike(keys, strict)
        getter: Any = itemgetter if len(keys) == 1 else partial(methodcaller, "get")
        return {
            name: typed_column(list(map(getter(name), self.rows)), self.dtypes.get(name), strict=strict)
            for name in dict.fromkeys(name for some in keys for name in some)
        }

    def with_arrays(self, row: Any) -> Any:
        """Does for one row the costly part of `columns`, which a worker should do. It may raise."""
        for picture in filter(is_picture, row.values()):
            picture.load()
        typed = ((n, v, object if is_tensor_subclass(v) else self.dtypes.get(n)) for n, v in row.items())
        return type(row)({n: v if t is object else as_array(v, _float_dtype(t)) for n, v, t in typed})


def with_subclasses(converted: Any, returned: Any) -> Any:
    """Puts the tensor subclasses that a function returned in a row back in place of their arrays."""
    if isinstance(converted, dict) and isinstance(returned, Mapping):
        converted.update({name: with_subclasses(v, returned.get(name)) for name, v in converted.items()})
    return returned if is_tensor_subclass(returned) else converted


def dtype_of(column: Column) -> Any:
    """Returns a column's dtype, a dict of those for a struct, or `object` if its values stay as they are.

    It is None where the values will tell their own type, as arrays do.
    """
    if isinstance(column, dict):
        return {name: dtype_of(member) for name, member in column.items()}
    if isinstance(column, list):
        return None if any(isinstance(value, np.ndarray) for value in column) else object
    if not isinstance(column, np.ndarray):
        if not is_numeric(column.type):
            return None if pa.types.is_null(column.type) else object
        column = np.asarray(dense(column.slice(0, 0)))
    told = column.dtype.kind in "biuf" if column.ndim == 1 else column.dtype == np.float64
    return column.dtype if told else None


def only_floats(dtype: Any) -> Any:
    """Returns what still holds of a column's dtype once a function has returned a value under its name."""
    if isinstance(dtype, dict):
        return {name: only_floats(member) for name, member in dtype.items()}
    is_float = isinstance(dtype, np.dtype) and dtype.kind == "f"
    return np.promote_types(dtype, np.float32) if is_float else None


def _float_dtype(dtype: Any) -> Any:
    return dtype if isinstance(dtype, np.dtype) and dtype.kind == "f" else np.float32


def typed_column(values: list[Any], dtype: Any, *, strict: bool = False) -> Column:
    """Makes a column of Python values, given its entry in `PythonRows.dtypes`."""
    if dtype is object:
        return values
    if isinstance(dtype, dict) and all(isinstance(value, Mapping) and value for value in values):
        return PythonRows(values, dtype).columns(strict=strict)
    if isinstance(dtype, np.dtype):
        kinds, own = set(map(type, values)), {"b": bool, "f": float}.get(dtype.kind, int)
        # A function may have changed its row in place, to a value that the stored type cannot hold.
        if kinds <= {own, type(None)} and (own is not int or _in_range(values, dtype)):
            return with_nulls(values, dtype) if type(None) in kinds else np.array(values, dtype)
        if strict and own in kinds:
            raise NeedsBatch
    return column_of(values, _float_dtype(dtype), strict=strict)


def _in_range(values: list[Any], dtype: np.dtype[Any]) -> bool:
    numbers = list(filter(None, values)) or [0]
    return np.iinfo(dtype).min <= min(numbers) and max(numbers) <= np.iinfo(dtype).max
