"""`map_batches`: a user's function on the columns of each batch."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from stoker.core.errors import ConfigError, quoted
from stoker.core.keys import KeyParts
from stoker.core.rng import RowScope
from stoker.protocols.transform import Context
from stoker.table.columns import Column, Columns, row_count, take_rows, with_column
from stoker.table.dense import BatchError
from stoker.table.finish import Ragged, finish, settle
from stoker.table.join import join
from stoker.table.values import as_array, column_of, numpy_column, python_values
from stoker.transforms.functions import USERS_ERRORS, Calls
from stoker.transforms.lengths import Jagged


class MapBatches(Calls):
    whole_batches = True

    def __call__(self, columns: Columns, context: Context) -> Columns:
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
                results.append(_merged(take_rows(settled, rows), result) if self.merge else result)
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

    def key_parts(self) -> KeyParts:
        return "MapBatches", {"function": self.function, "merge": self.merge}


def _merged(columns: Columns, new: Columns) -> Columns:
    for name, column in new.items():
        columns = with_column(columns, name, column) if isinstance(name, str) else {**columns, name: column}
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
