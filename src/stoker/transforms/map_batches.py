"""`map_batches`: a user's function on the columns of each batch."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from stoker.core.errors import ConfigError, quoted
from stoker.core.keys import KeyParts
from stoker.protocols.transform import Context, is_wanted
from stoker.table.columns import Column, Columns, dotted, row_count, with_column
from stoker.table.dense import BatchError
from stoker.table.finish import Formats, Ragged, finish, settle
from stoker.table.tuples import AsTuple, numbered
from stoker.table.values import as_array, column_of, numpy_column, python_values
from stoker.transforms.functions import Calls, call_on_batch
from stoker.transforms.lengths import AsRagged


class MapBatches(Calls):
    batch = "given"

    def __call__(self, columns: Columns, context: Context) -> Columns:
        columns = context.survivors(settle("", columns, context.formats, context.fail))
        given = _for_user("", columns, context.formats)
        rows = len(context) - len(context.lost)
        if not rows or (returned := call_on_batch(self.function, given, context)) is None:
            context.lost = dict.fromkeys(range(len(context))) | context.lost
            return {}
        if not isinstance(returned, Mapping):
            raise ConfigError(f"{self.name} returned {type(returned).__name__}. Return a dict of columns.")
        has_views = any(isinstance(form, AsTuple) for form in context.formats.values())
        replaced = frozenset(map(str, returned)) if self.merge else None
        context.formats = {n: form for n, form in context.formats.items() if not is_wanted(n, replaced)}
        result = self._columns("", returned, rows, given, context.formats, has_views)
        for name, new in result.items() if self.merge else ():
            columns = with_column(columns, name, new) if isinstance(name, str) else {**columns, name: new}
        return columns if self.merge else result

    def _columns(
        self, outer: str, returned: Any, rows: int, given: Any, formats: Formats, has_views: bool
    ) -> Columns:
        columns: Columns = {}
        for name, value in returned.items():
            before = given.get(name) if isinstance(given, dict) else None
            if has_views and _are_views(value, before):
                value, formats[dotted(outer, name)] = numbered(value), AsTuple()
            if isinstance(value, Mapping):
                columns[name] = self._columns(dotted(outer, name), value, rows, before, formats, has_views)
                continue
            column = _from_user(value, getattr(before, "dtype", None) == np.float64)
            if column is None or row_count(column) != rows:
                raise ConfigError(
                    f"{self.name} was given {rows} rows, but its column {quoted([name])} does not hold "
                    "one value for each. To drop rows, use .filter(), or return None from .map()."
                )
            columns[name] = column
            if isinstance(value, Ragged):
                formats[dotted(outer, name)] = AsRagged()
        return columns

    def key_parts(self) -> KeyParts:
        return "MapBatches", {"function": self.function, "merge": self.merge}


def _are_views(value: Any, before: Any) -> bool:
    """Whether a function that was given views has returned batches of images, not a value for each row."""
    if type(value) is type(before) is tuple:
        return True
    may_be = type(value) is tuple or (type(value) is list and type(before) is tuple)
    return may_be and bool(value) and all(getattr(each, "ndim", 0) == 4 for each in value)


def _for_user(name: str, column: Column, formats: Formats) -> Any:
    """Returns a batch's column, or a list of its rows where those cannot be stacked."""
    if isinstance(column, dict) and name not in formats:
        return {inner: _for_user(dotted(name, inner), member, formats) for inner, member in column.items()}
    try:
        return finish(name, column, formats)
    except BatchError:
        return python_values(column)


def _from_user(value: Any, float64: bool) -> Column | None:
    if isinstance(value, Ragged):
        offsets = np.asarray(value.offsets).tolist()
        return [np.array(value.values[a:b]) for a, b in pairwise(offsets)]
    if isinstance(value, pa.Array | pa.ChunkedArray):
        return value
    if isinstance(value, list | tuple):
        return column_of(value, np.float64 if float64 else np.float32) if value else None
    array = as_array(value)
    if not hasattr(array, "__array__") or not np.ndim(array):
        return None
    # The function may keep the array, or return it again, and a batch belongs to the caller alone.
    return numpy_column(np.array(array, order="C"))
