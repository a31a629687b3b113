"""Parquet columns of numbers, and of lists of numbers, through the compiled kernel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from stoker.core.buffers import read_buffers
from stoker.core.native import native_module
from stoker.sources.tables.schemas import conform, plain_type
from stoker.table.columns import Column, Columns

#: None where it was not built. pyarrow then does all of its work.
kernel = native_module("parquet")

_PHYSICAL = {"INT32": pa.int32(), "INT64": pa.int64(), "FLOAT": pa.float32(), "DOUBLE": pa.float64()}
#: The numbers of parquet.thrift.
_UNCOMPRESSED, _SNAPPY = 0, 1
_MOST_VALUES = 1 << 27
#: By Arrow type. Such columns without nulls are NumPy arrays, which cost far less Python to pass on.
PLAIN_DTYPES = {pa.type_for_alias(name).id: name for name in ("int32", "int64", "float32", "float64")}


@dataclass(frozen=True)
class NumericColumn:
    """A column whose values need no conversion, or only narrowing."""

    #: The column's plain type, its values' type, and what those are stored as.
    plain: pa.DataType
    item: pa.DataType
    stored: pa.DataType
    max_definition: int
    is_list: bool
    #: The type of the array that the kernel fills, and whether that array is the column, if it has no nulls.
    dtype: np.dtype[Any]
    is_plain: bool


class Chunk(NamedTuple):
    """What one row group holds of one leaf."""

    codec: int
    values: int
    uncompressed_size: int
    start: int
    length: int


#: A column's description, some stored bytes, and for each row group its rows, its chunk and where that lies
#: in those bytes.
Request = tuple[NumericColumn, Any, Sequence[tuple[int, Chunk, int]]]


def numbers_of(
    kind: pa.DataType, physical: str, max_definition: int, max_repetition: int
) -> NumericColumn | None:
    """How the kernel reads a column with one leaf, if it can."""
    plain = plain_type(kind)
    outer = getattr(plain, "storage_type", plain)
    is_list = types.is_large_list(outer) or types.is_fixed_size_list(outer)
    item, stored = outer.value_type if is_list else outer, _PHYSICAL.get(physical)
    if stored is None or max_repetition != is_list:
        return None
    if types.is_integer(item) or types.is_floating(item) or types.is_timestamp(item) or types.is_date32(item):
        stored = item if item.byte_width == stored.byte_width else stored
        if stored == item or types.is_integer(item):
            is_plain = plain.id in PLAIN_DTYPES and stored.id == plain.id
            dtype = np.dtype(PLAIN_DTYPES[plain.id] if is_plain else f"i{stored.byte_width}")
            return NumericColumn(plain, item, stored, max_definition, is_list, dtype, is_plain)
    return None


def decode_numbers(rows: int, columns: Mapping[str, Request]) -> Columns:
    """Decodes each column's chunks, which hold `rows` rows, into one array. It may leave some columns out."""
    requests, empty = {}, read_buffers.empty
    for name, (numbers, data, chunks) in columns.items():
        places, count = [], 0
        for own_rows, (codec, values, _, _, length), start in chunks:
            if codec in (_UNCOMPRESSED, _SNAPPY):
                places.append((codec == _SNAPPY, values, own_rows, start, length))
                count += values
        if len(places) == len(chunks) and rows <= count <= _MOST_VALUES:
            # The values come from recycled memory, since Arrow's allocator would hand out fresh pages.
            layout = empty((rows + 1,), np.int64) if numbers.is_list else np.empty((rows + 7) // 8, np.uint8)
            kind = numbers.dtype.itemsize, numbers.max_definition, numbers.is_list
            requests[name] = data, places, *kind, empty((count,), numbers.dtype), layout
    found = Columns()
    nulls_of = kernel.decode_columns(rows, list(requests.values())) if requests else []
    for (name, request), nulls in zip(requests.items(), nulls_of, strict=True):
        numbers = columns[name][0]
        if not nulls and numbers.is_plain:
            found[name] = request[-2]
        elif nulls >= 0 and (array := _array(numbers, rows, nulls, *request[-2:])) is not None:
            found[name] = array
    return found


def _array(
    numbers: NumericColumn, rows: int, nulls: int, data: NDArray[Any], layout: NDArray[Any]
) -> Column | None:
    values, shape, count = pa.py_buffer(data), pa.py_buffer(layout), len(data)
    array = pa.Array.from_buffers(numbers.stored, count, [shape if nulls else None, values], nulls)
    if numbers.stored != numbers.item:
        array = array.cast(numbers.item, safe=False)
    if not numbers.is_list:
        return array
    if types.is_large_list(numbers.plain):
        return pa.Array.from_buffers(numbers.plain, rows, [None, shape], children=[array])
    fixed = getattr(numbers.plain, "storage_type", numbers.plain)
    if (np.diff(layout) != fixed.list_size).any():
        return None
    return conform(pa.Array.from_buffers(fixed, rows, [None], children=[array]), numbers.plain)
