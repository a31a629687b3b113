"""`filter` by a pyarrow expression."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from stoker.core.errors import ConfigError, describe, printable, quoted
from stoker.protocols.transform import Context, Names, Transform, Types, Wanted
from stoker.table.columns import Columns, arrow_numbers, members
from stoker.table.dense import dense
from stoker.table.values import as_arrow

_NUMBER = "\0number"


class Where(Transform):
    """Drops the rows for which the expression is not true, and every column."""

    def __init__(self, expression: Any, before: Names, types: Types) -> None:
        self.name, self.expression = f"filter({printable(expression)})", expression
        self._before = before
        self._reads = None if before is None else self._mentioned(before)
        # Dotted names are a zip's, whose parts are structs only once their rows are there.
        nested = "Nested(" in str(expression) and any("." in name for name in self._reads or ())
        if self._reads is not None and not nested and all(name in types for name in self._reads):
            empty = {name: pa.nulls(0, types[name]) for name in self._reads}
            self._matches(self._fields(empty), 0)
            self._reads = [name for name in self._reads if not self._works_without(name, empty)]

    def _mentioned(self, names: Iterable[str]) -> list[str]:
        """pyarrow does not list an expression's fields. They are among the names that its text mentions."""
        text = str(self.expression)
        return [name for name in names if all(part in text for part in str(name).split("."))]

    def _fields(self, columns: Columns, prefix: str = "") -> dict[str, pa.Array]:
        """What it may read. A member of a struct is both `field("a.b")` and `field("a", "b")`."""
        fields = {}
        for name in self._mentioned(columns):
            inner = self._fields(members(columns[name]) or {}, f"{prefix}{name}.")
            fields.update(inner)
            own = {member[len(f"{prefix}{name}.") :]: array for member, array in inner.items()}
            if own and isinstance(columns[name], dict):
                fields[prefix + name] = pa.StructArray.from_arrays(list(own.values()), list(own))
            else:
                # The name may be only a part of another, and the column hold what Arrow cannot.
                with contextlib.suppress(pa.ArrowException, TypeError, OverflowError):
                    fields[prefix + name] = as_arrow(columns[name])
        return fields

    def _works_without(self, name: str, arrays: dict[str, pa.Array]) -> bool:
        try:
            self._matches(self._fields({other: a for other, a in arrays.items() if other != name}), 0)
        except ConfigError:
            return False
        return True

    def _matches(self, arrays: dict[str, pa.Array], count: int) -> Any:
        from pyarrow import acero

        table = pa.Table.from_arrays([*arrays.values(), arrow_numbers(np.arange(count))], [*arrays, _NUMBER])
        try:
            plan = [
                acero.Declaration("table_source", acero.TableSourceNodeOptions(table)),
                acero.Declaration("filter", acero.FilterNodeOptions(self.expression)),
            ]
            return dense(acero.Declaration.from_sequence(plan).to_table(use_threads=False)[_NUMBER])
        except pa.ArrowException as error:
            cause = printable(describe(error).splitlines()[0].split(" in \0")[0])
            raise ConfigError(
                f"{self.name} cannot be evaluated ({cause}). "
                f"The columns are {quoted(self._before or arrays)}."
            ) from error

    def __call__(self, columns: Columns, context: Context) -> Columns:
        fields = self._fields(columns)
        try:
            kept = self._matches(fields, len(context))
        except ConfigError:
            # Where a function gave None in all of a task's rows, nothing tells that the column is text.
            untyped = [name for name, array in fields.items() if pa.types.is_null(array.type)]
            if not untyped:
                raise
            texts = dict.fromkeys(untyped, pa.nulls(len(context), pa.large_string()))
            kept = self._matches(fields | texts, len(context))
        context.lost = dict.fromkeys(np.delete(np.arange(len(context)), kept).tolist())
        return {}

    def names_after(self, before: Names) -> Names:
        return ()

    def needs(self, wanted: Wanted) -> Wanted:
        return None if self._reads is None else frozenset(self._reads)
