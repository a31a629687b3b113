"""Rows as Python objects, which is how they pass from one user's function to the next."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from stoker.core.batch import WHOLE, Objects, finish
from stoker.core.columns import Column, Columns, Marked, take_rows
from stoker.core.dense import dense
from stoker.core.flat import is_numeric, unpacked
from stoker.core.transform import Context, Transform
from stoker.core.values import Loose, column_of, python_values


class Row(dict[str, Any]):
    """A row with nested parts, in which `row["a.b"]` is `row["a"]["b"]`."""

    def __missing__(self, name: str) -> Any:
        for outer, inner in self.items():
            if isinstance(inner, dict) and isinstance(name, str) and name.startswith(f"{outer}."):
                return Row(inner)[name[len(outer) + 1 :]]
        raise KeyError(name)


@dataclass(frozen=True)
class Items:
    rows: list[Any]
    #: What Python values do not tell: a column's dtype, or object if its values stay as they are.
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


def _row_values(name: str, column: Column, context: Context) -> list[Any]:
    if isinstance(column, Marked) and column.alters_rows:
        batches = (finish(name, take_rows(column, rows)) for rows in context.batch_slices())
        return [row for batch in batches for row in python_values(batch)]
    return python_values(column)


def _dtype(column: Column) -> Any:
    if isinstance(column, dict):
        return {name: _dtype(member) for name, member in column.items()}
    if isinstance(column, Loose):
        return np.dtype(np.float64) if column.float_dtype == "float64" else None
    if isinstance(column, Marked):
        return _dtype(column.column)
    if isinstance(column, pa.Array) and is_numeric(column.type):
        column = dense(column.slice(0, 0))
    if isinstance(column, np.ndarray):
        return column.dtype if column.dtype.kind in "biuf" else None
    return (
        object if isinstance(column, pa.Array) or not any(isinstance(v, np.ndarray) for v in column) else None
    )


def only_float64(dtype: Any) -> Any:
    """What still holds of a column's type once a function has returned a value under its name."""
    if isinstance(dtype, dict):
        return {name: only_float64(member) for name, member in dtype.items()}
    return dtype if isinstance(dtype, np.dtype) and dtype == np.float64 else None


def typed_column(values: list[Any], dtype: Any) -> Column:
    """A column of Python values, given its entry in `Items.dtypes`."""
    if dtype is object:
        return values
    if isinstance(dtype, dict) and all(isinstance(value, Mapping) and value for value in values):
        return Items(values, dtype).columns()
    if not isinstance(dtype, np.dtype):
        return column_of(values)
    column = column_of(values, dtype if dtype.kind == "f" else np.float32)
    untouched = isinstance(column, np.ndarray) and column.ndim == 1 and dtype.kind in "iu"
    return column.astype(dtype) if untouched else column


class RowTransform(Transform):
    """A step on Python rows. Between two of these, rows are never turned into columns."""

    user_code = True

    @abstractmethod
    def on_items(self, items: Items, context: Context) -> Items:
        """Returns the rows that it did not give up."""

    def __call__(self, columns: Columns, context: Context) -> Columns:
        return self.on_items(Items.of(columns, context), context).columns()
