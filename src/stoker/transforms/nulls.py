"""`fill_null`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stoker.core.errors import ConfigError, printable, quoted
from stoker.core.keys import KeyParts, key_parts
from stoker.protocols.transform import Context, Types
from stoker.table.columns import (
    Column,
    Columns,
    Marked,
    own_copy,
)
from stoker.table.flat import (
    Flat,
    flatten,
    is_list,
    is_numeric,
    list_items,
    simplify,
    validity,
    widened,
    with_items,
)
from stoker.table.values import Loose, column_of, numpy_column, plain
from stoker.transforms.each_column import EachColumn
from stoker.transforms.lengths import fitting


class FillNull(EachColumn):
    """With one value, it fills the columns of that value's kind: numbers, text or bytes."""

    follows_types = True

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
        return {name: _filled(name, column, self._everywhere, False) for name, column in columns.items()}

    def change(self, name: str, column: Column, argument: Any, context: Context) -> Column:
        return _filled(name, column, argument, True)

    def types_after(self, before: Types) -> Types:
        return before

    def key_parts(self) -> KeyParts:
        return key_parts("FillNull", self, "arguments", "writes", "_everywhere")


def _filled(name: str, column: Column, value: Any, named: bool) -> Column:
    if isinstance(column, Loose):
        return _filled_loose(column, value, named)
    if isinstance(column, Marked):
        return replace(column, column=_filled(name, column.column, value, named))
    column = plain(column)
    if isinstance(column, dict):
        return {inner: _filled(f"{name}.{inner}", member, value, False) for inner, member in column.items()}
    if isinstance(column, np.ndarray):
        return column if column.dtype.kind in "biufV" else _filled(name, _listed(column), value, named)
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
    return _filled_arrow(name, column, value, named)


def _filled_loose(column: Loose, value: Any, named: bool) -> Column:
    present = [each for each in column.column if each is not None]
    if not named and isinstance(value, str | bytes) and (present or column.floating):
        return column
    if column.floating and type(value) is int and all(isinstance(v, float | np.floating) for v in present):
        value = float(value)
    return column_of([value if each is None else each for each in column.column], column.float_dtype)


def _listed(column: NDArray[Any]) -> Column:
    converted = numpy_column(column)
    return (
        converted.astype(converted.dtype.newbyteorder("="))
        if isinstance(converted, np.ndarray)
        else converted
    )


def _filled_arrow(name: str, array: pa.Array, value: Any, named: bool) -> pa.Array:
    number = isinstance(value, int | float | np.number | np.bool_)
    if is_list(array.type) and not isinstance(value, list):
        items = simplify(list_items(array)[0])
        if (valid := validity(array)) is not None and pa.types.is_fixed_size_list(array.type):
            items = items.take(
                Flat(np.arange(len(items)), valid=np.repeat(valid, array.type.list_size)).arrow()
            )
        return with_items(array, _filled_arrow(name, items, value, named))
    if not array.null_count:
        return array
    flat = flatten(array) if is_numeric(array.type) and number else None
    if flat is not None and flat.valid is not None:
        values = np.where(flat.valid, flat.values, fitting(value, flat.values.dtype, name, "fill_null"))
        return Flat(values, type=flat.type).arrow()
    text = {pa.large_string(): str, pa.large_binary(): bytes}.get(widened(array.type))
    if not named and not (isinstance(value, text) if text else number and is_numeric(array.type)):
        return array
    try:
        exact = Decimal(str(value)) if number and pa.types.is_decimal(array.type) else value
        return array.fill_null(pa.scalar(exact).cast(array.type))
    except (pa.ArrowException, TypeError, ArithmeticError) as error:
        raise ConfigError(
            f"fill_null: column {quoted([name])} is {array.type}, which cannot hold {value!r}."
        ) from error
