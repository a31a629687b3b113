"""`types=` for the formats that store a type with each column."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from stoker.core.errors import ConfigError, quoted
from stoker.sources.casting import convert_or_fault, named_type
from stoker.sources.tables.arrays import validity_of, whole
from stoker.sources.tables.schemas import conform, plain_type, type_name
from stoker.table.columns import Column
from stoker.table.flat import Flat, is_list

#: Stands for the column as it is stored, whatever its writer means by it.
STORED = "stored"
#: Stands for lists of any length, of the column's own values.
LIST = "list"
#: Stands for the objects that the column's text spells out in JSON.
JSON = "json"
TEXT = (pa.large_string(), pa.large_binary())


def checked_types(types: Mapping[str, Any] | None, asker: str) -> Mapping[str, Any]:
    if not isinstance(types, Mapping | None):
        raise ConfigError(f'{asker}: types= takes a dict, as in {{"id": "int64"}}.')
    return types or {}


@dataclass(frozen=True)
class CheckedCast:
    """Changes a column's type. A value that the new type cannot hold fails its row."""

    name: str
    type: pa.DataType

    @staticmethod
    def of(name: str, stored: pa.DataType, given: Any, asker: str) -> CheckedCast:
        if given is list or (isinstance(given, str) and given == LIST):
            wanted = pa.large_list(stored.value_type if is_list(stored) else stored)
        else:
            wanted = _around(stored, plain_type(named_type(name, given, asker)))
        cast = CheckedCast(name, wanted)
        try:
            cast._cast(pa.nulls(1, stored))
        except (pa.ArrowException, TypeError):
            raise ConfigError(
                f"{asker}: types= cannot turn column {quoted([name])} from {type_name(stored)} into "
                f"{type_name(wanted)}. Convert it with .map()."
            ) from None
        return cast

    def __call__(self, column: Column, faults: dict[int, Exception]) -> pa.Array:
        if isinstance(column, dict):
            raise ConfigError(f"types= cannot change {quoted([self.name])}. Convert it with .map().")
        if not isinstance(column, list):
            column = Flat(column).arrow() if isinstance(column, np.ndarray) else whole(column)
        return convert_or_fault(
            self.name, column, self.type, self._cast, faults, "Choose another type in types=."
        )

    def _cast(self, values: Any) -> pa.Array:
        array = pa.array(values) if isinstance(values, list) else values
        array, wanted = getattr(array, "storage", array), getattr(self.type, "storage_type", self.type)
        if is_list(wanted) and not is_list(array.type) and not pa.types.is_null(array.type):
            buffers = [validity_of(array), pa.py_buffer(np.arange(len(array) + 1))]
            array = pa.Array.from_buffers(pa.large_list(array.type), len(array), buffers, children=[array])
        if array.type in TEXT and (pa.types.is_integer(wanted) or pa.types.is_floating(wanted)):
            # Importing it takes a while, and few readers need it.
            import pyarrow.compute as pc

            array = pc.ascii_trim_whitespace(array.cast(pa.large_string()))
        if pa.types.is_decimal(array.type) and pa.types.is_floating(self.type):
            # Through text, since Arrow's direct cast can miss the nearest float.
            array = array.cast(pa.large_string())
        return conform(array.cast(wanted), self.type)


def _around(stored: pa.DataType, wanted: pa.DataType) -> pa.DataType:
    """The type of a single value, given for a column of lists or tensors, is that of their items."""
    if is_list(getattr(wanted, "storage_type", wanted)):
        return wanted
    if isinstance(stored, pa.FixedShapeTensorType):
        return pa.fixed_shape_tensor(wanted, stored.shape, stored.dim_names, stored.permutation)
    if pa.types.is_fixed_size_list(stored):
        return pa.list_(_around(stored.value_type, wanted), stored.list_size)
    return pa.large_list(_around(stored.value_type, wanted)) if is_list(stored) else wanted
