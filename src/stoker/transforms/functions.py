"""Steps that call a user's function: `map`, `map_batches`, `filter`, and a torch-style dataset's items."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from stoker.core.batch import WHOLE, Ragged, finish, settle
from stoker.core.columns import Column, Columns, row_count, take_rows
from stoker.core.dense import BatchError
from stoker.core.errors import ConfigError, printable, quoted
from stoker.core.items import Items, Row, RowTransform, only_float64
from stoker.core.join import join
from stoker.core.rng import RowScope
from stoker.core.transform import Context, Names, Transform, Wanted
from stoker.core.values import as_array, column_of, numpy_column, python_values
from stoker.transforms.lengths import Jagged

#: What a user's function may raise and fail just its row.
USERS_ERRORS = (Exception, SystemExit)


def name_of(function: object) -> str:
    if isinstance(function, partial):
        return name_of(function.func)
    name = getattr(function, "__name__", type(function).__name__)
    if name == "<lambda>":
        name = f"lambda at line {function.__code__.co_firstlineno}"  # type: ignore[attr-defined]
    return printable(name)


class _Calls(Transform):
    """What the steps below have in common."""

    user_code = True

    def __init__(self, method: str, function: Callable[[Any], Any], merge: bool = False) -> None:
        if not callable(function):
            raise ConfigError(f"{method}() needs a function, not {type(function).__name__}.")
        self.name = f"{method}({name_of(function)})"
        self.function, self.merge = function, merge

    def names_after(self, before: Names) -> Names:
        return None

    def needs(self, wanted: Wanted) -> Wanted:
        return None


def call_on_each(function: Callable[[Any], Any], rows: list[Any], context: Context) -> list[Any]:
    """Each row's result, or None where the row failed."""
    results: list[Any] = [None] * len(rows)
    on_row = context.on_row
    with RowScope(context) as scope:
        for index, row in enumerate(rows):
            scope.index = index
            if on_row:
                on_row(context, index)
            try:
                results[index] = function(row)
            except USERS_ERRORS as error:
                context.fail(index, error)
    return results


def _without_dropped(results: list[Any], context: Context) -> list[Any]:
    kept = [result for result in results if result is not None]
    if len(kept) < len(results):
        for index, result in enumerate(results):
            if result is None and index not in context.lost:
                context.drop(index)
    return kept


class Map(_Calls, RowTransform):
    def on_items(self, items: Items, context: Context) -> Items:
        results = call_on_each(self.function, items.rows, context)
        others = set(map(type, results)) - {dict, Row, type(None)}
        if others and (self.merge or not items.foreign):
            results = [self._as_dict(result) for result in results]
        if not self.merge:
            dtypes = only_float64(items.dtypes)
            return replace(items, rows=_without_dropped(results, context), dtypes=dtypes)
        changed = {name for result in results if result for name in result}
        dtypes = {
            name: only_float64(kind) if name in changed else kind for name, kind in items.dtypes.items()
        }
        merged = [
            None if new is None else type(old)(old, **new)
            for old, new in zip(items.rows, results, strict=True)
        ]
        return replace(items, rows=_without_dropped(merged, context), dtypes=dtypes)

    def _as_dict(self, result: Any) -> Any:
        if result is None or isinstance(result, dict):
            return result
        if isinstance(result, Mapping):
            return dict(result)
        raise ConfigError(
            f"{self.name} returned {type(result).__name__}, but a row is a dict of columns. "
            'Return {"name": value}, or None to drop the row.'
        )


class Keep(_Calls, RowTransform):
    """Drops the rows that a predicate rejects, and every column."""

    def on_items(self, items: Items, context: Context) -> Items:
        function = self.function
        verdicts = call_on_each(lambda row: () if function(row) else None, items.rows, context)
        return Items([{}] * len(_without_dropped(verdicts, context)))


class GetItems(RowTransform):
    """Turns the row numbers of `stoker.sources.numbers` into a torch-style dataset's items."""

    def __init__(self, dataset: Any) -> None:
        self.name = f"{name_of(type(dataset))}.__getitem__"
        self.dataset = dataset

    def on_items(self, items: Items, context: Context) -> Items:
        numbers = [row["number"] for row in items.rows]
        results = call_on_each(self.dataset.__getitem__, numbers, context)
        return Items(_without_dropped(results, context), foreign=True)

    def names_after(self, before: Names) -> Names:
        return None

    def needs(self, wanted: Wanted) -> Wanted:
        return None


class MapBatches(_Calls):
    whole_batches = True

    def __call__(self, columns: Columns, context: Context) -> Columns:
        if WHOLE in columns:
            raise ConfigError(
                f"{self.name} needs rows that are dicts. Turn them into dicts with .map() first."
            )
        settled = settle("", columns, context.fail)
        results = []
        with RowScope(context) as scope:
            for batch in context.batch_slices():
                good = [row for row in range(batch.start, batch.stop) if row not in context.lost]
                if not good:
                    continue
                rows = batch if len(good) == batch.stop - batch.start else np.array(good)
                given = {name: _for_user(name, take_rows(column, rows)) for name, column in settled.items()}
                scope.move_to(good[0])
                try:
                    returned = self.function(given)
                except USERS_ERRORS as error:
                    context.fail_batch(batch, error)
                    continue
                if returned is None:
                    context.lost.update(dict.fromkeys(good))
                    continue
                result = self._columns(returned, len(good), given)
                results.append({**take_rows(settled, rows), **result} if self.merge else result)
        return join(results) if results else {}

    def _columns(self, returned: Any, rows: int, given: Any) -> Columns:
        if not isinstance(returned, Mapping):
            raise ConfigError(f"{self.name} returned {type(returned).__name__}. Return a dict of columns.")
        columns: Columns = {}
        for name, value in returned.items():
            before = given.get(name) if isinstance(given, dict) else None
            if isinstance(value, Mapping):
                columns[name] = self._columns(value, rows, before)
                continue
            columns[name] = _from_user(value, getattr(before, "dtype", None) == np.float64)
            if columns[name] is None or row_count(columns[name]) != rows:
                raise ConfigError(
                    f"{self.name} was given {rows} rows, but its column {quoted([name])} does not hold "
                    "one value for each. To drop rows, use .filter(), or return None from .map()."
                )
        return columns


def _for_user(name: str, column: Column) -> Any:
    """A batch's column, or a list of its rows where those cannot be stacked."""
    if isinstance(column, dict):
        return {inner: _for_user(f"{name}.{inner}", member) for inner, member in column.items()}
    try:
        return finish(name, column)
    except BatchError:
        return python_values(column)


def _from_user(value: Any, float64: bool) -> Column | None:
    if isinstance(value, Ragged):
        offsets = np.asarray(value.offsets).tolist()
        return Jagged([np.array(value.values[a:b]) for a, b in pairwise(offsets)])
    if isinstance(value, pa.Array | pa.ChunkedArray):
        return value
    if isinstance(value, list | tuple):
        return column_of(value, np.float64 if float64 else np.float32) if value else None
    array = as_array(value)
    if not hasattr(array, "__array__") or not np.ndim(array):
        return None
    # The function may keep the array, or return it again, and a batch belongs to the caller alone.
    return numpy_column(np.array(array, order="C"))
