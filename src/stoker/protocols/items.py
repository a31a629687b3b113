"""Rows as Python objects, which is how they pass from one user's function to the next."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from stoker.protocols.transform import Context, Transform
from stoker.table.columns import Column, Columns, Marked, take_rows
from stoker.table.dense import dense
from stoker.table.finish import WHOLE, Objects, finish
from stoker.table.flat import is_numeric, unpacked
from stoker.table.values import Loose, column_of, python_values, with_nulls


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
class Items:
    rows: list[Any]
    #: What Python values do not tell: a column's dtype or mark, or object if its values stay as they are.
    dtypes: dict[str, Any] = field(default_factory=dict)
    #: Whether the rows came from a torch-style dataset, and so are collated as torch does.
    foreign: bool = False

    @staticmethod
    def of(columns: Columns, context: Context) -> Items:
        if WHOLE in columns:
            return Items(python_values(columns[WHOLE]), foreign=True)
        columns = unpacked(columns)
        values = [_row_values(name, column, context) for name, column in columns.items()]
        names = list(columns)
        make = Row if any(isinstance(column, dict) for column in columns.values()) else dict
        rows = [make(zip(names, row)) for row in zip(*values)] if names else [{} for _ in context.ids]  # noqa: B905
        return Items(rows, {name: _dtype(column) for name, column in columns.items()})

    def is_like(self, other: Items) -> bool:
        """Whether the rows of both turn into columns by the same rules."""
        return self.foreign == other.foreign and _told(self.dtypes) == _told(other.dtypes)

    def columns(self) -> Columns:
        if not all(kind is dict or issubclass(kind, Mapping) for kind in set(map(type, self.rows))):
            return {WHOLE: Objects(self.rows)}
        first = self.rows[0].keys()
        try:
            if len(set(map(len, self.rows))) == 1:
                return {
                    name: typed_column([row[name] for row in self.rows], self.dtypes.get(name))
                    for name in first
                }
        except KeyError:
            pass
        names = dict.fromkeys(name for row in self.rows for name in row)
        return {
            name: typed_column([row.get(name) for row in self.rows], self.dtypes.get(name)) for name in names
        }


def _told(dtypes: dict[str, Any]) -> dict[str, str]:
    return {name: repr(dtype) for name, dtype in dtypes.items() if dtype is not None}


def _row_values(name: str, column: Column, context: Context) -> list[Any]:
    if isinstance(column, Marked) and column.alters_rows:
        batches = (finish(name, take_rows(column, rows)) for rows in context.batch_slices())
        return [row for batch in batches for row in python_values(batch)]
    return python_values(column)


def _dtype(column: Column) -> Any:
    if isinstance(column, dict):
        return {name: _dtype(member) for name, member in column.items()}
    if isinstance(column, Loose):
        return np.dtype(column.float_dtype) if column.floating or column.float_dtype == "float64" else None
    if isinstance(column, Marked):
        return take_rows(column, slice(1)) if column.lasts else _dtype(column.column)
    if isinstance(column, pa.Array) and is_numeric(column.type):
        column = dense(column.slice(0, 0))
    if isinstance(column, np.ndarray):
        # A row that is an array carries its own type.
        told = column.dtype.kind in "biuf" if column.ndim == 1 else column.dtype == np.float64
        return column.dtype if told else None
    return (
        object if isinstance(column, pa.Array) or not any(isinstance(v, np.ndarray) for v in column) else None
    )


def only_floats(dtype: Any) -> Any:
    """What still holds of a column's type once a function has returned a value under its name."""
    if isinstance(dtype, dict):
        return {name: only_floats(member) for name, member in dtype.items()}
    if isinstance(dtype, Marked):
        return only_floats(_dtype(dtype.column))
    if not isinstance(dtype, np.dtype) or dtype.kind != "f":
        return None
    return np.promote_types(dtype, np.float32)


def typed_column(values: list[Any], dtype: Any) -> Column:
    """A column of Python values, given its entry in `Items.dtypes`."""
    if dtype is object:
        return values
    if isinstance(dtype, Marked):
        return replace(dtype, column=values)
    if isinstance(dtype, dict) and all(isinstance(value, Mapping) and value for value in values):
        return Items(values, dtype).columns()
    if not isinstance(dtype, np.dtype):
        return column_of(values)
    kinds = set(map(type, values))
    if dtype.kind == "f":
        if kinds == {float, type(None)}:
            return with_nulls(values, dtype)
        column = column_of(values, dtype)
        return replace(column, floating=True) if isinstance(column, Loose) else column
    # A function may have changed its row in place, to a value that the stored type cannot hold.
    if not kinds <= {bool if dtype.kind == "b" else int, type(None)} or not _in_range(values, dtype):
        return column_of(values)
    return with_nulls(values, dtype) if type(None) in kinds else np.array(values, dtype)


def _in_range(values: list[Any], dtype: np.dtype[Any]) -> bool:
    if dtype.kind == "b" or not (numbers := list(filter(None, values))):
        return True
    return np.iinfo(dtype).min <= min(numbers) and max(numbers) <= np.iinfo(dtype).max


class RowTransform(Transform):
    """A step on Python rows. Between two of these, rows are never turned into columns."""

    user_code = True
    #: Whether it makes `Items.foreign` rows out of others.
    makes_foreign_rows: bool = False

    @abstractmethod
    def on_items(self, items: Items, context: Context) -> Items:
        """Returns the rows that it did not give up."""

    def __call__(self, columns: Columns, context: Context) -> Columns:
        return self.on_items(Items.of(columns, context), context).columns()
