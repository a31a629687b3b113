"""`filter` by a pyarrow expression."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

from stoker.core.columns import Columns, arrow_numbers, dotted_names, get_column
from stoker.core.dense import dense
from stoker.core.errors import ConfigError, describe, printable, quoted
from stoker.core.transform import Context, Names, Transform, Types, Wanted
from stoker.transforms.columnar import as_arrow

_NUMBER = "\0number"


class Where(Transform):
    """Drops the rows for which the expression is not true, and every column."""

    def __init__(self, expression: Any, before: Names, types: Types) -> None:
        self.name, self.expression = f"filter({printable(expression)})", expression
        self._before = before
        # pyarrow does not list an expression's fields. They are among the names that its text mentions.
        self._reads = None if before is None else self._mentioned(before)
        if self._reads is not None and all(name in types for name in self._reads):
            empty = {name: as_arrow(pa.nulls(0, types[name])) for name in self._reads}
            self._matches(empty, 0)
            self._reads = [name for name in self._reads if not self._works_without(name, empty)]

    def _mentioned(self, names: Any) -> list[str]:
        text = str(self.expression)
        return [name for name in names if name in text]

    def _works_without(self, name: str, arrays: dict[str, pa.Array]) -> bool:
        try:
            self._matches({other: array for other, array in arrays.items() if other != name}, 0)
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
        names = self._mentioned([*columns, *dotted_names(columns)]) if self._reads is None else self._reads
        kept = self._matches(
            {name: as_arrow(get_column(columns, name, self.name)) for name in names}, len(context)
        )
        context.lost = dict.fromkeys(np.delete(np.arange(len(context)), kept).tolist())
        return {}

    def names_after(self, before: Names) -> Names:
        return ()

    def needs(self, wanted: Wanted) -> Wanted:
        return None if self._reads is None else frozenset(self._reads)
