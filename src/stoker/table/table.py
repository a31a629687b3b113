"""`Table`, the one form in which rows pass between sources, steps, workers and the batcher."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np

from stoker.core.errors import ConfigError
from stoker.core.keys import Ints
from stoker.table.columns import Columns, find_column, require_alike, size_in_bytes, take_rows, with_column
from stoker.table.finish import WHOLE, Formats, TorchItems
from stoker.table.flat import unpacked
from stoker.table.join import join
from stoker.table.python_rows import PythonRows, Row, dtype_of, with_subclasses
from stoker.table.values import python_values

#: The values that `Table.with_arrays` would leave as they are.
_READY = {np.ndarray, bool, int, float, str, bytes, type(None)}


@dataclass(frozen=True)
class Table:
    """Some rows of a task, as columns or, after a user's function, as the objects that it returned."""

    data: Columns | PythonRows
    #: Which of the task's rows these are, ascending. A row that fails or is dropped leaves a gap.
    slots: Ints
    formats: Formats = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.slots)

    @property
    def nbytes(self) -> int:
        own = size_in_bytes(self.data.rows if isinstance(self.data, PythonRows) else self.data)
        return own + sum(form.nbytes for form in self.formats.values())

    @property
    def is_foreign(self) -> bool:
        return isinstance(self.data, PythonRows) and self.data.foreign

    def take(self, indices: Ints | slice) -> Table:
        data = self.data
        if isinstance(data, PythonRows):
            return Table(replace(data, rows=take_rows(data.rows, indices)), self.slots[indices], self.formats)
        return Table(take_rows(data, indices), self.slots[indices], self.formats)

    def without(self, slots: Ints | Sequence[int]) -> Table:
        return self.take(np.flatnonzero(~np.isin(self.slots, slots)))

    def to_columns(self, *, strict: bool = False) -> tuple[Columns, Formats]:
        """Returns the columns and their formats. Rows that are not dicts become the one column `WHOLE`."""
        if not isinstance(self.data, PythonRows):
            return self.data, self.formats
        if (columns := self.data.columns(strict=strict)) is None:
            return {WHOLE: self.data.rows}, {WHOLE: TorchItems()}
        return columns, self.formats

    def named_columns(self, asker: str, *, strict: bool = False) -> Columns:
        """Returns the columns, or refuses rows that are not dicts."""
        columns, _ = self.to_columns(strict=strict)
        if WHOLE in columns:
            raise ConfigError(
                f"{asker} needs rows that are dicts, not {type(python_values(columns[WHOLE])[0]).__name__}. "
                'Name their parts first, as in .map(lambda item: {"image": item[0], "label": item[1]}).'
            )
        return columns

    def with_arrays(self) -> tuple[Table, dict[int, Exception]]:
        """Does the costly part of `to_columns` for each Python row. Errors are returned by their slots."""
        if not isinstance(self.data, PythonRows) or self.data.foreign:
            return self, {}
        dicts = (row for row in self.data.rows if isinstance(row, dict))
        if set(map(type, chain.from_iterable(map(dict.values, dicts)))) <= _READY:
            return self, {}
        rows, errors = [], {}
        for slot, row in zip(self.slots.tolist(), self.data.rows, strict=True):
            try:
                rows.append(self.data.with_arrays(row) if isinstance(row, dict) else row)
            except Exception as error:
                errors[slot] = error
        slots = self.without(list(errors)).slots if errors else self.slots
        return Table(replace(self.data, rows=rows), slots, self.formats), errors

    def finished_rows(self) -> PythonRows:
        """Returns the rows with the types that they would have in a batch, for a `collate_fn` or a look."""
        if self.is_foreign:
            return self.to_python()
        columns, formats = self.to_columns()
        finished = Table(columns, self.slots, formats).to_python()
        if not isinstance(self.data, PythonRows):
            return finished
        return replace(finished, rows=list(map(with_subclasses, finished.rows, self.data.rows)))

    def to_python(self) -> PythonRows:
        """Returns the rows as a function sees them. Where a column is padded, they must be one batch."""
        if isinstance(self.data, PythonRows):
            return self.data
        if WHOLE in self.data:
            return PythonRows(python_values(self.data[WHOLE]), foreign=True)
        columns = {name: unpacked(column) for name, column in self.data.items()}
        dtypes = dtype_of(columns)
        for name, form in self.formats.items():
            if (column := find_column(columns, name)) is not None:
                columns = with_column(columns, name, form.for_function(name, column))
        # Made from a dict, it would have spare room, which slows every `{**row}` in a user's function.
        blank = dict.fromkeys(list(columns))
        make = Row if any(isinstance(column, dict) for column in columns.values()) else dict.copy
        # Filling copies a column at a time takes half as long as making each row from pairs.
        rows = [make(blank) for _ in range(len(self))]
        for name, column in columns.items():
            for row, value in zip(rows, python_values(column), strict=True):
                row[name] = value
        return PythonRows(rows, dtypes)


def concat(parts: Sequence[Table], *, strict: bool = False) -> Table:
    """Returns the rows of tables with different slots, in the order of their slots.

    Python rows stay so unless they meet columns, or rows that turn into columns by other rules.
    """
    if len(parts) == 1:
        return parts[0]
    if len(parts := merge_python_rows(parts)) <= 1:
        return parts[0] if parts else Table({}, np.zeros(0, np.int64))
    columns, formats = zip(*(part.to_columns(strict=strict) for part in parts), strict=True)
    require_alike(map(repr, formats), strict)
    return _in_order(join(columns, strict=strict), parts, {n: f for some in formats for n, f in some.items()})


def merge_python_rows(parts: Sequence[Table]) -> list[Table]:
    """Merges the tables of Python rows that would turn into columns by the same rules."""
    groups: dict[object, list[Table]] = {}
    for part in sorted(filter(len, parts), key=lambda part: part.slots[0]):
        groups.setdefault(_rules(part), []).append(part)
    return [group[0] if len(group) == 1 else _python_rows(group) for group in groups.values()]


def _rules(table: Table) -> object:
    if not isinstance(data := table.data, PythonRows):
        return id(table)
    return repr((data.foreign, table.formats, {n: t for n, t in data.dtypes.items() if t is not None}))


def _python_rows(parts: list[Table]) -> Table:
    rows = [row for part in parts for row in part.to_python().rows]
    return _in_order(replace(parts[0].to_python(), rows=rows), parts, parts[0].formats)


def _in_order(data: Any, parts: Sequence[Table], formats: Formats) -> Table:
    slots = np.concatenate([part.slots for part in parts])
    table = Table(data, slots, formats)
    return table if np.all(slots[1:] > slots[:-1]) else table.take(np.argsort(slots))
