"""Steps that call a user's function on each row: `map`, `filter`, and a torch-style dataset's items."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from stoker.core.buffers import read_buffers
from stoker.core.errors import ConfigError, printable
from stoker.core.keys import KeyParts
from stoker.core.rng import RowScope
from stoker.protocols.transform import Context, RowTransform, Transform, is_wanted
from stoker.table.columns import size_in_bytes
from stoker.table.python_rows import PythonRows, Row, only_floats
from stoker.table.table import Table
from stoker.table.tuples import with_tuples
from stoker.table.values import python_values

#: A function's results are weighed this often, and counted against the budget if they are this large.
_WEIGH_SECONDS, _LARGE_ROW_BYTES = 0.001, 4096
#: Reading the clock would slow a trivial function, so while rows are quick it is read only this often.
_QUICK_ROWS = 8
#: What a user's function may raise and fail just its row.
USERS_ERRORS = (Exception, SystemExit)
#: The column in which `CountPassed` counts. No stored column has such a name.
PASSED = "\0passed"


def name_of(function: object) -> str:
    if isinstance(function, partial):
        return name_of(function.func)
    name = getattr(function, "__name__", type(function).__name__)
    if name == "<lambda>":
        name = f"lambda at line {function.__code__.co_firstlineno}"  # type: ignore[attr-defined]
    return printable(name)


class Calls(Transform):
    """A step that calls a user's function, which may read and make any column."""

    user_code = True

    def __init__(self, method: str, function: Callable[[Any], Any], merge: bool = False) -> None:
        if not callable(function):
            raise ConfigError(f"{method}() needs a function, not {type(function).__name__}.")
        self.name = f"{method}({name_of(function)})"
        self.function, self.merge = function, merge


def call_on_each(
    function: Callable[[Any], Any], rows: list[Any], context: Context, indices: Sequence[int] | None = None
) -> list[Any]:
    """Returns each row's result. It is None for a row that has failed, or that the function drops.

    If `rows` are only some of the context's, `indices` says which, and the others' results are None too.
    """
    results: list[Any] = [None] * len(rows if indices is None else context)
    on_row, weighed, next_look, due = context.on_row, 0, 0, 0.0
    with RowScope(context) as scope:
        for index, row in enumerate(rows) if indices is None else zip(indices, rows, strict=True):
            scope.index = index
            if on_row:
                on_row(context, index)
            try:
                results[index] = result = function(row)
            except USERS_ERRORS as error:
                context.fail(index, error)
                continue
            if result is None:
                context.lost[index] = None
            elif index < next_look:
                continue
            elif time.perf_counter() < due:
                next_look = index + _QUICK_ROWS
            else:
                if size_in_bytes(result) > _LARGE_ROW_BYTES:
                    size = size_in_bytes(results[weighed : index + 1])
                    read_buffers.reserve(size, size / (index + 1 - weighed))
                weighed, due = index + 1, time.perf_counter() + _WEIGH_SECONDS
    return results


def call_on_batch(function: Callable[[Any], Any], batch: Any, context: Context) -> Any:
    """Returns the result for the rows that have not been given up. If the function raises, they all fail."""
    rows = np.arange(len(context))[context.kept()].tolist()
    with RowScope(context) as scope:
        scope.move_to(rows[0])
        try:
            result = function(batch)
        except USERS_ERRORS as error:
            for row in rows:
                context.fail(row, error)
            return None
    read_buffers.reserve(size := size_in_bytes(result), size / len(rows))
    return result


def _table_of(results: list[Any], table: Table, context: Context, dtypes: Any, *, foreign: bool) -> Table:
    rows = [result for result in results if result is not None] if context.lost else results
    return Table(PythonRows(rows, dtypes, foreign), table.slots[context.kept()])


class Map(Calls, RowTransform):
    def apply(self, table: Table, context: Context) -> list[Table]:
        given = table.to_python()
        results = call_on_each(self.function, given.rows, context)
        if set(map(type, results)) - {dict, Row, type(None)} and (self.merge or not given.foreign):
            results = list(map(self._as_dict, results))
        if not self.merge:
            made = _table_of(results, table, context, only_floats(given.dtypes), foreign=given.foreign)
            return [with_tuples(made, table.formats)]
        # A column that the function leaves alone keeps its type, so rows are grouped by their new keys.
        groups: dict[tuple[Any, ...], list[int]] = {}
        for index, (old, new) in enumerate(zip(given.rows, results, strict=True)):
            if new is not None:
                groups.setdefault(tuple(new), []).append(index)
                results[index] = {**old, **new} if type(old) is dict else self._merged(old, new)
        tables = []
        for keys, indices in groups.items():
            changed = frozenset(map(str, keys))
            dtypes = {n: only_floats(d) if is_wanted(str(n), changed) else d for n, d in given.dtypes.items()}
            formats = {n: f for n, f in table.formats.items() if f.lasts and not is_wanted(n, changed)}
            rows = PythonRows([results[index] for index in indices], dtypes, given.foreign)
            tables.append(with_tuples(Table(rows, table.slots[indices], formats), table.formats))
        return tables

    def _merged(self, old: Any, new: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(old, Mapping):
            raise ConfigError(
                f"{self.name}: merge=True needs rows that are dicts, not {type(old).__name__}. "
                "Leave it out, and return the whole row."
            )
        return old.merged(new) if isinstance(old, Row) else {**old, **new}

    def _as_dict(self, result: Any) -> Any:
        if result is None or isinstance(result, dict):
            return result
        if isinstance(result, Mapping):
            return dict(result)
        raise ConfigError(
            f"{self.name} returned {type(result).__name__}, but a row is a dict of columns. "
            'Return {"name": value}, or None to drop the row.'
        )

    def key_parts(self) -> KeyParts:
        return "Map", {"function": self.function, "merge": self.merge}


class Keep(Calls, RowTransform):
    """Drops the rows that a predicate rejects, and every column."""

    def apply(self, table: Table, context: Context) -> list[Table]:
        call_on_each(lambda row: () if self.function(row) else None, table.to_python().rows, context)
        return [Table({}, table.slots[context.kept()])]


class CountPassed(Calls, RowTransform):
    """One of several filters in a single pass. It drops no row, but counts the filters that each has passed.

    Its predicate gets only the rows that have passed the `number` filters before it. They are made anew from
    the columns, which it hands on unless it is the last.
    """

    def __init__(self, predicate: Callable[[Any], Any], number: int, *, is_last: bool) -> None:
        super().__init__("filter", predicate)
        self.number, self.is_last = number, is_last

    def apply(self, table: Table, context: Context) -> list[Table]:
        columns, predicate = dict(table.to_columns()[0]), self.function
        passed = np.asarray(columns.pop(PASSED, np.zeros(len(table), np.int32)))
        asked = np.flatnonzero(passed == self.number)
        rows = Table(columns, table.slots, table.formats).take(asked if self.number else slice(None))
        answers = call_on_each(
            lambda row: bool(predicate(row)), rows.to_python().rows, context, asked.tolist()
        )
        counted = {**({} if self.is_last else columns), PASSED: passed + np.array(answers, bool)}
        formats = {} if self.is_last else table.formats
        return [Table(context.survivors(counted), table.slots[context.kept()], formats)]


class GetItems(RowTransform):
    """Turns the row numbers of `stoker.sources.numbers` into a torch-style dataset's items."""

    makes_foreign_rows = True

    def __init__(self, dataset: Any) -> None:
        self.name = f"{name_of(type(dataset))}.__getitem__"
        self.dataset = dataset

    def apply(self, table: Table, context: Context) -> list[Table]:
        numbers = python_values(table.named_columns(self.name)["number"])
        results = call_on_each(self.dataset.__getitem__, numbers, context)
        return [_table_of(results, table, context, {}, foreign=True)]

    def key_parts(self) -> KeyParts:
        return "GetItems", {"dataset": self.dataset}
