"""The step that a loader adds to its dataset: its `collate_fn`, or else the conversion of columns."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from stoker.protocols.transform import Context, Transform
from stoker.table.finish import WHOLE, Collated, Formats, TorchItems, settle
from stoker.table.table import Table
from stoker.transforms.functions import Calls, call_on_batch


class Settle(Transform):
    """Converts columns for all of a task's batches at once, so that each batch is only a slice of them."""

    name = "batching"

    def apply(self, table: Table, context: Context) -> list[Table]:
        if table.is_foreign:
            return [Table({WHOLE: table.to_python().rows}, table.slots, {WHOLE: TorchItems()})]
        columns, formats = table.to_columns(strict=context.strict)
        if rest := {name: column for name, column in columns.items() if not _is_ready(column)}:
            columns = context.survivors(columns | settle("", rest, formats, context.fail))
        return [Table(columns, table.slots[context.kept()], formats)]


def _is_ready(column: Any) -> bool:
    """Most columns of a wide table are, and are spared the checks of `settle`."""
    is_numbers = type(column) is np.ndarray and column.dtype.kind in "biuf"
    return is_numbers and column.dtype.isnative and column.flags.carray


class Collate(Calls):
    batch = "given"

    def __init__(self, function: Callable[[list[Any]], Any], *, tensors: bool) -> None:
        super().__init__("collate_fn", function)
        self._tensors = tensors

    def apply(self, table: Table, context: Context) -> list[Table]:
        given = table.finished_rows()
        rows = given.rows
        if self._tensors and not given.foreign:
            from stoker.table.to_torch import to_tensors

            rows = list(map(to_tensors, rows))
        formats: Formats = {WHOLE: Collated(call_on_batch(self.function, rows, context))}
        return [] if context.lost else [Table({WHOLE: np.zeros((len(table), 0))}, table.slots, formats)]
