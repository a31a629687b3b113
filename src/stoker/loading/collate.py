"""A loader's `collate_fn`, as the last step of its pipeline."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from stoker.core.rng import RowScope
from stoker.protocols.items import Items
from stoker.protocols.transform import Context, Names, Transform, Wanted
from stoker.table.columns import Columns
from stoker.table.finish import WHOLE, Collated
from stoker.transforms.functions import USERS_ERRORS, name_of


class Collate(Transform):
    user_code = whole_batches = takes_foreign_rows = True

    def __init__(self, function: Callable[[list[Any]], Any], tensors: bool) -> None:
        self.name = f"collate_fn({name_of(function)})"
        self._function, self._tensors = function, tensors

    def __call__(self, columns: Columns, context: Context) -> Columns:
        items = Items.of(columns, context)
        rows = items.rows
        if self._tensors and not items.foreign:
            from stoker.table.to_torch import to_tensors

            rows = list(map(to_tensors, rows))
        batches: list[Any] = []
        with RowScope(context) as scope:
            for batch in context.batch_slices():
                scope.move_to(batch.start)
                try:
                    batches += [(self._function(rows[batch]),), *[None] * (batch.stop - batch.start - 1)]
                except USERS_ERRORS as error:
                    context.fail_batch(batch, error)
        return {WHOLE: Collated(batches)}

    def names_after(self, before: Names) -> Names:
        return None

    def needs(self, wanted: Wanted) -> Wanted:
        return None
