"""`fill_null`."""

from __future__ import annotations

from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from stoker.core.errors import ConfigError, printable
from stoker.core.keys import KeyParts, key_parts
from stoker.protocols.transform import Context, Types
from stoker.table import flat
from stoker.table.columns import Column, Columns, own_copy
from stoker.table.flat import Flat, flatten, is_list, is_numeric, list_items, unpacked, widened, with_items
from stoker.table.values import column_of, numpy_column, python_values
from stoker.transforms.each_column import EachColumn
from stoker.transforms.lengths import cannot_hold, fitting


class FillNull(EachColumn):
    """With one value, it fills the columns of that value's kind: numbers, text or bytes."""

    batch = "types"

    def __init__(self, values: Any) -> None:
        super().__init__("fill_null", values if isinstance(values, Mapping) else {})
        self._everywhere = None if isinstance(values, Mapping) else values
        if values is None or any(value is None for value in self.arguments.values()):
            raise ConfigError("fill_null() needs a value other than None, or a dict of columns and values.")
        if self._everywhere is not None:
            self.name, self.writes = f"fill_null({printable(repr(values))})", None

    def __call__(self, columns: Columns, context: Context) -> Columns:
        if self._everywhere is None:
            return super().__call__(columns, context)
        return {n: _filled(n, each, self._everywhere, False, context.untyped) for n, each in columns.items()}

    def change(self, name: str, column: Column, argument: Any, context: Context) -> Column:
        return _filled(name, column, argument, True, context.untyped)

    def types_after(self, before: Types) -> Types:
        return before

    def key_parts(self) -> KeyParts:
        return key_parts("FillNull", self, "arguments", "writes", "_everywhere")


def _filled(name: str, column: Column, value: Any, named: bool, untyped: bool) -> Column:
    column = unpacked(numpy_column(column) if isinstance(column, np.ndarray) else column)
    if isinstance(column, dict):
        return {n: _filled(f"{name}.{n}", member, value, False, untyped) for n, member in column.items()}
    if isinstance(column, np.ndarray):
        return column
    if isinstance(column, list):
        model = next((each for each in column if each is not None), value)
        if isinstance(model, np.ndarray) and not isinstance(value, str | bytes | list):
            value = np.full_like(model, fitting(value, model.dtype, name, "fill_null"))
        elif isinstance(model, np.ndarray) and named and isinstance(value, list):
            value = np.array(value, model.dtype)
        elif not named and type(model) is not type(value):
            return column
        return [own_copy(value) if each is None else each for each in column]
    if pa.types.is_null(column.type):
        return column_of([value] * len(column))
    try:
        return _filled_arrow(name, column, value, named)
    except ConfigError:
        if not untyped or is_list(column.type):
            raise
        # A function's column has only the type of this batch's values, and the filler is one more of those.
        return column_of([value if each is None else each for each in python_values(column)])


def _filled_arrow(name: str, array: pa.Array, value: Any, named: bool) -> pa.Array:
    number = isinstance(value, int | float | np.number | np.bool_)
    if is_list(array.type) and not isinstance(value, list):
        items = flat.simplify(list_items(array)[0])
        if (valid := flat.validity(array)) is not None and pa.types.is_fixed_size_list(array.type):
            present = Flat(np.arange(len(items)), valid=np.repeat(valid, array.type.list_size))
            items = items.take(present.arrow())
        return with_items(array, _filled_arrow(name, items, value, named))
    if not array.null_count:
        return array
    if number and is_numeric(array.type) and (view := flatten(array)) and view.valid is not None:
        values = np.where(view.valid, view.values, fitting(value, view.values.dtype, name, "fill_null"))
        return Flat(values, type=view.type).arrow()
    text = {pa.large_string(): str, pa.large_binary(): bytes}.get(widened(array.type))
    if not named and not (isinstance(value, text) if text else number and is_numeric(array.type)):
        return array
    try:
        exact = Decimal(str(value)) if number and pa.types.is_decimal(array.type) else value
        return array.fill_null(pa.scalar(exact).cast(array.type))
    except (pa.ArrowException, TypeError, ArithmeticError) as error:
        raise cannot_hold("fill_null", name, array.type, value) from error
