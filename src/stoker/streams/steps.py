"""The steps that only a stream has, since they change the number of its rows."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from stoker.core.buffers import read_buffers
from stoker.core.errors import ConfigError
from stoker.graph.chain import Apply
from stoker.graph.task import Op
from stoker.protocols.transform import Context, Names, Transform, Types, Wanted
from stoker.table.columns import get_column, own_copy, size_in_bytes
from stoker.table.python_rows import PythonRows, only_floats
from stoker.table.table import Table
from stoker.tokens.options import SEGMENT_IDS, PackOptions
from stoker.tokens.table import pack_documents
from stoker.transforms.functions import Calls, call_on_each
from stoker.transforms.lengths import row_lengths, sequences

#: What Python takes for a small dict and its entry in a list, beyond the values.
_DICT_BYTES = 240


class Regroup(Transform):
    """Makes new rows. It returns one table, in which each has the slot of a row that it was made from."""

    #: Whether it must be given a whole window, and not just a block of it.
    takes_a_window = False


def step_of(op: Op) -> Transform | None:
    return op.step if isinstance(op, Apply) else None


class FlatMap(Calls, Regroup):
    def apply(self, table: Table, context: Context) -> list[Table]:
        given, made = table.to_python(), dict[int, list[Any]]()

        def expand(index: int) -> tuple[()]:
            made[index] = list(map(self._kept, self._rows(self.function(given.rows[index]))))
            return ()

        call_on_each(expand, list(range(len(table))), context)
        rows = PythonRows([row for some in made.values() for row in some], only_floats(given.dtypes))
        return [Table(rows, np.repeat(table.slots[list(made)], list(map(len, made.values()))))]

    def _rows(self, result: Any) -> Iterable[Any]:
        if isinstance(result, Mapping) or not isinstance(result, Iterable | None):
            raise ConfigError(
                f"{self.name} returned {type(result).__name__}, but must return or yield any number of rows. "
                "Return a list of dicts, or use .map() for one row."
            )
        return () if result is None else result

    def _kept(self, row: Any) -> dict[str, Any]:
        if not isinstance(row, Mapping):
            raise ConfigError(
                f'{self.name} gave {type(row).__name__}, but a row is a dict of columns: {{"name": value}}.'
            )
        # A generator may fill one dict or list again and again, and may never end.
        read_buffers.reserve(size_in_bytes(row := own_copy(dict(row))) + _DICT_BYTES)
        return row


class Filter(Transform):
    """Keeps the rows that pass a test, which is a step that gives up the others."""

    def __init__(self, test: Transform, views: list[Transform]) -> None:
        """`views` are steps that change the rows for the test alone."""
        self._test, self._views, self.name, self.user_code = test, views, test.name, test.user_code

    def apply(self, table: Table, context: Context) -> list[Table]:
        seen = table
        for view in self._views:
            [seen] = view.apply(seen, context)
        self._test.apply(seen, context)
        return [table.take(context.kept())]

    def names_after(self, before: Names) -> Names:
        return before

    def types_after(self, before: Types) -> Types:
        return before

    def needs(self, wanted: Wanted) -> Wanted:
        tested = self._test.needs(wanted)
        return None if wanted is None or tested is None else wanted | tested


class Pack(Regroup):
    """Packs a window's documents. The rows stay compact until `finishing_step`, after the shuffle."""

    takes_a_window, batch = True, "given"

    def __init__(self, options: PackOptions) -> None:
        self.options, self.name = options, options.name

    def apply(self, table: Table, context: Context) -> list[Table]:
        packed = pack_documents(columns := table.named_columns(self.name), self.options, finish=False)
        if packed.dropped:
            name = self.options.columns[0]
            lengths = row_lengths(sequences(name, get_column(columns, name, self.name), self.name))
            context.lost = dict.fromkeys(np.flatnonzero(lengths > self.options.length).tolist())
        for index, error in packed.errors.items():
            context.fail(index, error)
        return [Table(packed.columns, np.full(len(packed.columns[SEGMENT_IDS]), table.slots[0]))]

    def names_after(self, before: Names) -> Names:
        return (*self.options.columns, SEGMENT_IDS)

    def needs(self, wanted: Wanted) -> Wanted:
        return frozenset(self.options.columns)
