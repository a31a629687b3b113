"""Parquet columns of numbers, and of lists of numbers, through the compiled kernel."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from stoker.core.buffers import read_buffers
from stoker.core.native import native_module
from stoker.sources.tables.schemas import conform, plain_type
from stoker.storage.binary import Bytes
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
            return NumericColumn(plain, item, stored, max_definition, is_list)
    return None


def decode_numbers(rows: int, chunks: Mapping[str, tuple[NumericColumn, int, int, Any]]) -> Columns:
    """From each column's description, codec, number of values and stored bytes. It may leave some out."""
    sizes = {
        name: (count * numbers.stored.byte_width, 8 * (rows + 1) if numbers.is_list else (rows + 7) // 8)
        for name, (numbers, codec, count, _) in chunks.items()
        if codec in (_UNCOMPRESSED, _SNAPPY) and rows <= count <= _MOST_VALUES
    }
    requests = {}
    for name in sizes:
        numbers, codec, _, data = chunks[name]
        kind = codec == _SNAPPY, numbers.stored.byte_width, numbers.max_definition, numbers.is_list
        requests[name] = data, *kind, *_buffers(*sizes[name])
    nulls = kernel.decode_chunks(rows, list(requests.values())) if requests else []
    arrays = (
        (name, _array(chunks[name][0], rows, count, *request[-2:]))
        for (name, request), count in zip(requests.items(), nulls, strict=True)
        if count >= 0
    )
    return {name: array for name, array in arrays if array is not None}


def _buffers(data: int, layout: int) -> tuple[Bytes, Bytes]:
    """From recycled memory. Arrow's allocator would hand out fresh pages."""
    start = -(-data // 64) * 64
    memory = read_buffers.empty((start + layout,), np.uint8)
    return memory[:data], memory[start:]


def _array(numbers: NumericColumn, rows: int, nulls: int, data: Bytes, layout: Bytes) -> Column | None:
    if not nulls and (dtype := PLAIN_DTYPES.get(numbers.plain.id)) and numbers.stored.id == numbers.plain.id:
        return data.view(dtype)
    values, shape = pa.py_buffer(data), pa.py_buffer(layout)
    count = values.size // numbers.stored.byte_width
    array = pa.Array.from_buffers(numbers.stored, count, [shape if nulls else None, values], nulls)
    if numbers.stored != numbers.item:
        array = array.cast(numbers.item, safe=False)
    if not numbers.is_list:
        return array
    if types.is_large_list(numbers.plain):
        return pa.Array.from_buffers(numbers.plain, rows, [None, shape], children=[array])
    fixed = getattr(numbers.plain, "storage_type", numbers.plain)
    if (np.diff(np.frombuffer(shape, np.int64)) != fixed.list_size).any():
        return None
    return conform(pa.Array.from_buffers(fixed, rows, [None], children=[array]), numbers.plain)
