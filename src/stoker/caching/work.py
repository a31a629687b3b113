"""What a task does about a cache, wherever it runs: decode the rows that were kept, and keep the others."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stoker.caching import forms
from stoker.caching.forms import Encoded
from stoker.caching.journal import Writer
from stoker.caching.records import Bytes
from stoker.core.clock import timed
from stoker.core.errors import ConfigError, warn
from stoker.core.keys import Ints
from stoker.graph.chain import Apply, row_numbers
from stoker.graph.node import ROW
from stoker.graph.task import Op, Program, Task, Workplace
from stoker.graph.union import Collect
from stoker.protocols.transform import RowTransform, Wanted
from stoker.table.columns import NeedsBatch
from stoker.table.finish import Format
from stoker.table.table import Table, concat

NAME = "cache()"


@dataclass(frozen=True)
class _Records(Format):
    """Marks a column that tells where in `data` each row's record starts."""

    form: str
    data: Bytes

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return len(self.data)


def table_of(records: Encoded) -> Table:
    """Wraps records in a table, so that a task can carry them to its worker undecoded."""
    return Table({ROW: records.starts}, records.slots, {ROW: _Records(records.form, records.data)})


@dataclass
class UseCache(Op):
    """The task was loaded with the records that the cache held, and with the numbers of the other rows."""

    writer: Writer
    wanted: Wanted

    def run(self, task: Task, worker: Workplace) -> list[Table]:
        loaded, made = task.tables.get(self.number, []), task.tables.get(self.inputs[0], [])
        records = [
            Encoded(held.form, held.data, row_numbers(table), table.slots)
            for table in loaded
            if isinstance(held := table.formats.get(ROW), _Records)
        ]
        missing = concat([table for table in loaded if not table.formats])
        with timed(worker.timings, NAME, "storage", len(missing), self.number):
            # Rows that a function will get, or that will meet other rows, must be the objects that were kept.
            if not (made or task.is_piece or self._feeds_function(worker.program)) and records:
                with contextlib.suppress(NeedsBatch):
                    made, records = [forms.as_columns(records, self.wanted)], []
            kept = [part.exactly(self.wanted, strict=task.strict) for part in records]
            if len(missing) and self._is_writable:
                self._keep_all(missing, task.tables.get(self.inputs[0], []), task)
        return [*kept, *made]

    @cached_property
    def _is_writable(self) -> bool:
        return self.writer.is_writable()

    def _feeds_function(self, program: Program) -> bool:
        number = self.number
        for op in program.ops:
            if number in op.inputs:
                if not isinstance(op, Collect):
                    return (
                        isinstance(op.step, RowTransform)
                        if isinstance(op, Apply)
                        else isinstance(op, UseCache)
                    )
                number = op.number
        return False

    def _keep_all(self, missing: Table, made: list[Table], task: Task) -> None:
        """Writes down what became of each missing row, unless it failed."""
        rows, others = row_numbers(missing), [failure.slot for failure in task.failures]
        is_dropped = ~np.isin(missing.slots, np.concatenate([others, *(table.slots for table in made)]))
        if count := int(is_dropped.sum()):
            self.writer.add(rows[is_dropped], None, np.zeros(0, np.uint8), np.zeros(count + 1, np.int64))
        for table in made:
            self._keep(table, rows[missing.slots.searchsorted(table.slots)])

    def _keep(self, table: Table, rows: Ints) -> None:
        try:
            encoded = forms.encode(table)
        except ConfigError:
            raise
        except Exception as error:
            # An image that was opened lazily may turn out to be broken. The step that uses it fails its row.
            if len(table) == 1:
                warn(f"{NAME} cannot keep a row ({type(error).__name__}), and computes it in every epoch.")
                return
            for one in map(slice, range(len(table)), range(1, len(table) + 1)):
                self._keep(table.take(one), rows[one])
            return
        self.writer.add(rows, *encoded)
