"""Steps that call a user's function on each row: `map`, `filter`, and a torch-style dataset's items."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from stoker.core.errors import ConfigError, printable
from stoker.core.keys import KeyParts
from stoker.core.rng import RowScope
from stoker.protocols.items import Items, Row, RowTransform, only_floats
from stoker.protocols.transform import Context, Names, Transform, Wanted

#: What a user's function may raise and fail just its row.
USERS_ERRORS = (Exception, SystemExit)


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


class Map(Calls, RowTransform):
    def on_items(self, items: Items, context: Context) -> Items:
        results = call_on_each(self.function, items.rows, context)
        others = set(map(type, results)) - {dict, Row, type(None)}
        if others and (self.merge or not items.foreign):
            results = [self._as_dict(result) for result in results]
        if not self.merge:
            dtypes = only_floats(items.dtypes)
            return replace(items, rows=_without_dropped(results, context), dtypes=dtypes)
        changed = {name for result in results if result for name in result}
        nested = [outer for outer, kind in items.dtypes.items() if isinstance(kind, dict)]
        changed |= {outer for outer in nested for name in changed if f"{name}".startswith(f"{outer}.")}
        dtypes = {name: only_floats(kind) if name in changed else kind for name, kind in items.dtypes.items()}
        merged = [
            None if new is None else {**old, **new} if type(old) is dict else self._merged(old, new)
            for old, new in zip(items.rows, results, strict=True)
        ]
        return replace(items, rows=_without_dropped(merged, context), dtypes=dtypes)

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

    def on_items(self, items: Items, context: Context) -> Items:
        function = self.function
        verdicts = call_on_each(lambda row: () if function(row) else None, items.rows, context)
        return Items([{}] * len(_without_dropped(verdicts, context)))


class GetItems(RowTransform):
    """Turns the row numbers of `stoker.sources.numbers` into a torch-style dataset's items."""

    makes_foreign_rows = True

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

    def key_parts(self) -> KeyParts:
        return "GetItems", {"dataset": self.dataset}
