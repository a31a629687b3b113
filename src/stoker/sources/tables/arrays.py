"""Picking rows from Arrow arrays, and measuring them.

Arrays are built from buffers and viewed through buffers, since pyarrow's own conversions import pandas.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from stoker.core.keys import Ints
from stoker.table.columns import Column, take_rows
from stoker.table.values import python_values

#: The type of the offsets of text, bytes and lists, by the id of the Arrow type.
_OFFSET_DTYPES = {
    **{kind.id: np.int32 for kind in (pa.string(), pa.binary(), pa.list_(pa.null()))},
    **{kind.id: np.int64 for kind in (pa.large_string(), pa.large_binary(), pa.large_list(pa.null()))},
}


def view_of(array: pa.Array, dtype: DTypeLike, extra: int = 0) -> NDArray[Any]:
    """The values of a flat array, or with `extra=1` the offsets of a list or of text."""
    if not len(array):
        return np.zeros(extra, dtype)
    skip = array.offset * np.dtype(dtype).itemsize
    return np.frombuffer(array.buffers()[1], dtype, len(array) + extra, skip)


def flags_of(array: pa.BooleanArray) -> NDArray[np.bool_]:
    return view_of(array.cast(pa.uint8()), np.bool_)


def validity_of(array: pa.Array) -> pa.Buffer | None:
    """A bitmap that starts at the array's first row, even if the array is a slice."""
    return array.is_valid().buffers()[1] if array.null_count else None


def runs_of(numbers: Ints) -> tuple[Ints, Ints]:
    """The starts and counts that `expand` would make `numbers` of."""
    firsts = np.flatnonzero(np.diff(numbers, prepend=numbers[:1]) != 1)
    return numbers[firsts], np.diff(firsts, append=len(numbers))


def groups_of(keys: Ints) -> Iterator[tuple[int, Ints]]:
    """Each distinct key, ascending, with the positions that hold it."""
    order = np.argsort(keys, kind="stable")
    firsts = np.flatnonzero(np.diff(keys[order], prepend=-1)).tolist()
    for first, stop in zip(firsts, [*firsts[1:], len(keys)], strict=False):
        yield int(keys[order[first]]), order[first:stop]


def chained(pieces: Sequence[Any]) -> Any:
    """Pieces of one column, one after another. Arrow arrays are not copied."""
    if len(pieces) == 1:
        return pieces[0]
    if isinstance(pieces[0], np.ndarray):
        return np.concatenate(pieces)
    return pa.chunked_array([chunk for piece in pieces for chunk in chunks_of(piece)], pieces[0].type)


def chunks_of(column: pa.Array | pa.ChunkedArray) -> list[pa.Array]:
    return column.chunks if isinstance(column, pa.ChunkedArray) else [column]


def whole(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    chunks = chunks_of(column)
    return chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks or [pa.nulls(0, column.type)])


def ungroup(pieces: Sequence[Column], positions: Sequence[Ints]) -> Any:
    """Puts the rows that were read for each of `groups_of` back into the order asked for."""
    if len(pieces) == 1:
        return pieces[0]
    order = np.concatenate(positions)
    back = np.empty_like(order)
    back[order] = np.arange(len(order))
    joined = chained(pieces)
    return joined[back] if isinstance(joined, np.ndarray) else take_rows(whole(joined), back)


def pick(column: Any, rows: Ints) -> Any:
    """Ascending, distinct rows. The result keeps little more than those rows alive."""
    if len(rows) == len(column):
        return column
    if rows[-1] - rows[0] == len(rows) - 1 and len(rows) > 0.9 * len(column):
        return column[int(rows[0]) : int(rows[-1]) + 1]
    return column[rows] if isinstance(column, np.ndarray) else take_rows(whole(column), rows)


def taken_bytes(array: pa.Array, rows: Ints) -> int:
    """An estimate of the memory that these rows of the array take once copied out and decoded."""
    kind = array.type
    if not len(array):
        return 0
    if isinstance(kind, pa.BaseExtensionType):
        return taken_bytes(array.storage, rows)
    if pa.types.is_struct(kind):
        return sum(taken_bytes(array.field(index), rows) for index in range(kind.num_fields))
    if pa.types.is_dictionary(kind):
        indices = take_rows(array.indices, rows).drop_null().cast(pa.int64())
        return taken_bytes(array.dictionary, view_of(indices, np.int64))
    if kind.id not in _OFFSET_DTYPES:
        return len(rows) * (fixed_size(kind) or array.nbytes // len(array))
    offsets = view_of(array, _OFFSET_DTYPES[kind.id], 1)
    items = int((offsets[rows + 1] - offsets[rows]).sum(dtype=np.int64))
    item_bytes = array.values.nbytes / max(len(array.values), 1) if kind.num_fields else 1
    return 8 * len(rows) + int(items * item_bytes)


def evenly_spaced(total: int, most: int) -> Ints:
    """Up to `most` numbers below `total`, among them the first and the last."""
    count = min(total, most)
    return np.arange(count) * (total - 1) // max(count - 1, 1)


def fixed_size(kind: pa.DataType) -> int | None:
    """The bytes of one value, if every value of the type has as many."""
    if isinstance(kind, pa.BaseExtensionType):
        return fixed_size(kind.storage_type)
    if pa.types.is_fixed_size_list(kind):
        item = fixed_size(kind.value_type)
        return None if item is None else item * kind.list_size
    if pa.types.is_struct(kind):
        members = [fixed_size(field.type) for field in kind]
        return None if None in members else sum(filter(None, members))
    if pa.types.is_null(kind) or pa.types.is_boolean(kind):
        return 1
    return kind.byte_width if is_flat(kind) else None


def is_flat(kind: pa.DataType) -> bool:
    """Whether the values are all as long and lie in one buffer."""
    return pa.types.is_primitive(kind) or pa.types.is_fixed_size_binary(kind) or pa.types.is_decimal(kind)


def contents(array: pa.Array) -> Iterator[NDArray[Any]]:
    """The values of an array of a plain type, the same however it was sliced, built or stored."""
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        yield from contents(array.storage)
        return
    if array.null_count:
        yield np.packbits(flags_of(array.is_valid()))
        array = array.drop_null()
    if not len(array):
        return
    if pa.types.is_boolean(kind):
        yield flags_of(array)
    elif is_flat(kind):
        yield view_of(array, f"V{kind.byte_width}").view(np.uint8)
    elif kind in (pa.large_string(), pa.large_binary()):
        offsets = view_of(array, np.int64, 1)
        yield np.diff(offsets)
        yield np.frombuffer(array.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]]
    elif pa.types.is_large_list(kind) or pa.types.is_map(kind):
        offsets = view_of(array, np.int32 if pa.types.is_map(kind) else np.int64, 1)
        yield np.diff(offsets)
        yield from contents(array.values[int(offsets[0]) : int(offsets[-1])])
    elif pa.types.is_fixed_size_list(kind):
        yield from contents(array.flatten())
    elif pa.types.is_struct(kind):
        for member in array.flatten():
            yield from contents(member)
    else:
        yield np.frombuffer(repr(array.to_pylist()).encode(), np.uint8)


def value_bytes(arrays: Iterable[pa.Array]) -> int:
    """Like `nbytes`, but fixed by the values alone, so that a shuffle's window may depend on it."""
    return sum(part.nbytes for array in arrays for part in contents(array))


def dictionary_of(column: Any) -> list[Any]:
    """Returns the values that a dictionary-encoded column may have, in their order."""
    first = next((chunk for chunk in chunks_of(column) if hasattr(chunk, "dictionary")), None)
    return [] if first is None else python_values(first.dictionary)
