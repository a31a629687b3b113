"""Arrow arrays seen as plain NumPy buffers, and back.

Everything goes through buffers, since pyarrow's own conversions import pandas and turn integers with nulls
into floats.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stoker.core.keys import Ints
from stoker.core.ranges import bounds_of
from stoker.table.columns import Column, arrow_numbers, members

types, _array = pa.types, pa.Array.from_buffers
_NUMBERS = ["bool", "f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]
_TIMES = [pa.date32(), pa.date64(), pa.time32("s"), pa.time64("us"), pa.timestamp("s"), pa.duration("s")]
#: The dtype that holds the values of each fixed-width Arrow type, by the type's id.
_DTYPES = {pa.from_numpy_dtype(np.dtype(name)).id: np.dtype(name) for name in _NUMBERS}
_DTYPES |= {kind.id: np.dtype(f"int{kind.bit_width}") for kind in _TIMES}


@dataclass(frozen=True)
class Flat:
    """Row i is `values[i]`, or with offsets `values[offsets[i]:offsets[i + 1]]`."""

    values: NDArray[Any]
    offsets: Ints | None = None
    #: Which rows are not null, if any is.
    valid: NDArray[np.bool_] | None = None
    #: The Arrow type, where `values` alone does not tell it: text, bytes and times.
    type: pa.DataType | None = None

    def __getitem__(self, rows: slice) -> Flat:
        """A view of the rows from `rows.start` to `rows.stop`."""
        valid = None if self.valid is None or self.valid[rows].all() else self.valid[rows]
        if self.offsets is None:
            return Flat(self.values[rows], None, valid, self.type)
        offsets = self.offsets[rows.start : rows.stop + 1]
        return Flat(self.values[offsets[0] : offsets[-1]], offsets - offsets[0], valid, self.type)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + (0 if self.offsets is None else self.offsets.nbytes)

    def column(self) -> Column:
        """A NumPy array where that says it all, else an Arrow array."""
        plain = self.offsets is None and self.valid is None and self.type is None
        return self.values if plain else self.arrow()

    def arrow(self) -> pa.Array:
        values, offsets, mask = self.values, self.offsets, _bits(self.valid)
        if offsets is not None and self.type is not None:
            return _array(self.type, len(offsets) - 1, [mask, _buffer(offsets), _buffer(values)])
        if offsets is not None:
            return _lists(Flat(values).arrow(), offsets, self.valid)
        if values.ndim > 1:
            rows, size, *rest = values.shape
            return _even_lists(Flat(values.reshape(rows * size, *rest)).arrow(), rows, size, self.valid)
        data = _bits(values) if values.dtype == bool else _buffer(values)
        return _array(self.type or pa.from_numpy_dtype(values.dtype), len(values), [mask, data])


def _buffer(values: NDArray[Any]) -> pa.Buffer:
    return pa.py_buffer(np.ascontiguousarray(values))


def _bits(flags: NDArray[np.bool_] | None) -> pa.Buffer | None:
    return None if flags is None else pa.py_buffer(np.packbits(flags, bitorder="little"))


def _flags(buffer: pa.Buffer | None, array: pa.Array) -> NDArray[np.bool_]:
    first, skip = divmod(array.offset, 8)
    packed = np.frombuffer(buffer or b"", np.uint8)[first:]
    return np.unpackbits(packed, count=skip + len(array), bitorder="little")[skip:].view(bool)


def _view(buffer: pa.Buffer | None, dtype: Any, count: int, skip: int) -> NDArray[Any]:
    if buffer is None or not count:
        return np.zeros(count, dtype)
    values = np.frombuffer(buffer, dtype, count, skip * np.dtype(dtype).itemsize)
    values.flags.writeable = False
    return values


def is_list(kind: pa.DataType) -> bool:
    return types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)


def is_numeric(kind: pa.DataType) -> bool:
    """Whether values of this type, inside however many lists, become tensors."""
    if isinstance(kind, pa.BaseExtensionType):
        return is_numeric(kind.storage_type)
    if is_list(kind) or types.is_dictionary(kind):
        return is_numeric(kind.value_type)
    return kind.id in _DTYPES or types.is_decimal(kind)


def validity(array: pa.Array) -> NDArray[np.bool_] | None:
    if not array.null_count:
        return None
    mask = array.buffers()[0]
    return np.zeros(len(array), bool) if mask is None else _flags(mask, array)


def widened(kind: pa.DataType) -> pa.DataType:
    """The form of a type that may hold over 2 GiB."""
    if types.is_string(kind) or types.is_string_view(kind):
        return pa.large_string()
    if types.is_binary(kind) or types.is_binary_view(kind):
        return pa.large_binary()
    if types.is_list(kind) or types.is_large_list(kind):
        return pa.large_list(widened(kind.value_type))
    if types.is_struct(kind) and len({field.name for field in kind}) == kind.num_fields:
        return pa.struct([(field.name, widened(field.type)) for field in kind])
    return kind


def simplify(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    """One array of the same values, without an encoding or an extension type around them."""
    if isinstance(array, pa.ChunkedArray):
        if array.num_chunks <= 1:
            return simplify(array.chunk(0) if array.num_chunks else pa.nulls(0, array.type))
        return join_arrays([simplify(chunk) for chunk in array.chunks])
    kind = array.type
    if kind.id in _DTYPES:
        return array
    if isinstance(kind, pa.FixedShapeTensorType):
        return _tensor(array)
    if isinstance(kind, pa.BaseExtensionType):
        storage = simplify(array.storage)
        return storage.cast(pa.bool_()) if kind.extension_name == "arrow.bool8" else storage
    if types.is_dictionary(kind):
        values = simplify(array.dictionary)
        return values.cast(widened(values.type)).take(array.indices)
    if types.is_run_end_encoded(kind):
        runs = np.searchsorted(
            fixed_width(array.run_ends).values, np.arange(len(array)) + array.offset, "right"
        )
        return simplify(array.values).take(arrow_numbers(runs))
    if types.is_string_view(kind) or types.is_binary_view(kind):
        return array.cast(widened(kind))
    if types.is_list_view(kind) or types.is_large_list_view(kind):
        sizes = np.array([size or 0 for size in array.value_lengths().to_pylist()], np.int64)
        return _lists(array.flatten(), bounds_of(sizes), validity(array))
    return array


def join_arrays(arrays: list[pa.Array]) -> pa.Array:
    """Simplified arrays end to end. Their types may differ by a safe widening."""
    kinds = dict.fromkeys(widened(array.type) for array in arrays)
    schemas = [pa.schema([("column", kind)]) for kind in kinds]
    kind = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    return pa.concat_arrays([array if array.type == kind else array.cast(kind) for array in arrays])


def _lists(items: pa.Array, offsets: Ints, valid: NDArray[np.bool_] | None = None) -> pa.Array:
    buffers = [_bits(valid), _buffer(offsets)]
    return _array(pa.large_list(items.type), len(offsets) - 1, buffers, children=[items])


def _even_lists(items: pa.Array, count: int, size: int, valid: NDArray[np.bool_] | None = None) -> pa.Array:
    return _array(pa.list_(items.type, size), count, [_bits(valid)], children=[items])


def with_items(lists: pa.Array, items: pa.Array) -> pa.Array:
    """Puts other items in lists of the same sizes. A null list becomes empty, unless their size is fixed."""
    if types.is_fixed_size_list(lists.type):
        return _even_lists(items, len(lists), lists.type.list_size)
    offsets, valid = list_items(lists)[1], validity(lists)
    if valid is not None:
        items = items.filter(Flat(np.repeat(valid, np.diff(offsets))).arrow())
        offsets = bounds_of(np.diff(offsets) * valid)
    return _lists(items, offsets)


def _tensor(array: pa.Array) -> pa.Array:
    """A tensor array as nested fixed-size lists, with its axes in their logical order."""
    shape, permutation = array.type.shape, array.type.permutation
    items, _ = list_items(array.storage)
    if permutation:
        order = np.arange(len(items)).reshape(len(array), *shape).transpose(0, *(1 + a for a in permutation))
        items, shape = items.take(arrow_numbers(order.reshape(-1))), list(order.shape[1:])
    for axis in reversed(range(len(shape))):
        valid = None if axis else validity(array.storage)
        items = _even_lists(items, len(array) * math.prod(shape[:axis]), shape[axis], valid)
    return items


def list_items(array: pa.Array) -> tuple[pa.Array, Ints]:
    """The items of a list array, and offsets into them from 0. A null row may own some."""
    if types.is_fixed_size_list(array.type):
        size = array.type.list_size
        return array.values.slice(array.offset * size, len(array) * size), np.arange(len(array) + 1) * size
    offsets = _offsets(array, np.int64 if types.is_large_list(array.type) else np.int32)
    return array.values.slice(offsets[0], offsets[-1] - offsets[0]), offsets - offsets[0]


def _offsets(array: pa.Array, dtype: Any) -> Ints:
    if not len(array):
        return np.zeros(1, np.int64)
    return _view(array.buffers()[1], dtype, len(array) + 1, array.offset).astype(np.int64, copy=False)


def fixed_width(array: pa.Array) -> Flat:
    """Returns a view of an array of numbers, booleans or times."""
    kind, data, dtype = array.type, array.buffers()[1], _DTYPES[array.type.id]
    values = _flags(data, array) if dtype.kind == "b" else _view(data, dtype, len(array), array.offset)
    return Flat(values, None, validity(array), kind if types.is_temporal(kind) else None)


def flatten(array: pa.Array) -> Flat | None:
    """A view of a simplified array, or None for a type or a pattern of nulls that `Flat` cannot hold."""
    kind = array.type
    if kind.id in _DTYPES:
        return fixed_width(array)
    if (wide := widened(kind)) in (pa.large_string(), pa.large_binary()):
        offsets, data = _offsets(array, np.int64 if kind == wide else np.int32), array.buffers()[2]
        values = _view(data, np.uint8, int(offsets[-1] - offsets[0]), int(offsets[0]))
        return Flat(values, offsets - offsets[0], validity(array), wide)
    if not is_list(kind):
        return None
    items, offsets = list_items(array)
    inner = flatten(simplify(items))
    if inner is None or inner.offsets is not None or inner.valid is not None or inner.type is not None:
        return None
    if types.is_fixed_size_list(kind):
        values = inner.values.reshape(len(array), kind.list_size, *inner.values.shape[1:])
        return Flat(values, None, validity(array))
    return Flat(inner.values, offsets, validity(array))


def unpacked(column: Column) -> Column:
    """An Arrow column simplified, with structs as dicts. Any other column as it is."""
    if isinstance(column, pa.Array | pa.ChunkedArray):
        column = simplify(column)
        if types.is_struct(column.type) and len({f.name for f in column.type}) < column.type.num_fields:
            return column
    inner = members(column)
    return column if inner is None else {name: unpacked(member) for name, member in inner.items()}
