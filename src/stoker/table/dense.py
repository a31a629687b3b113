"""Numeric columns as the arrays that become tensors, by the rules for nulls, times and decimals."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stoker.core.errors import DataError, printable
from stoker.core.keys import Ints
from stoker.table.flat import fixed_width, is_list, list_items, simplify, validity


class BatchError(DataError):
    """A batch cannot be built. `index` is the row of the batch that shows it."""

    def __init__(self, message: str, index: int = 0) -> None:
        super().__init__(message)
        self.index = index


def null_error(name: str, kind: object, index: int = 0) -> BatchError:
    name = printable(name)
    return BatchError(
        f'column "{name}" is {kind} and holds a null, which a tensor cannot.\n'
        f'Use .fill_null({{"{name}": 0}}), or drop such rows with .filter(pc.field("{name}").is_valid()).',
        index,
    )


def uneven_error(name: str, first: object, other: object, index: int) -> BatchError:
    name = printable(name)
    return BatchError(
        f'column "{name}" has shape {other} here but {first} in the first row of its batch, so they cannot '
        f'be stacked.\nUse .pad("{name}") or .ragged("{name}"); give images one size with Resize or a crop. '
        'After AspectBuckets, pass the loader group_by="bucket".',
        index,
    )


def _holds_nan(kind: pa.DataType) -> bool:
    while is_list(kind) or pa.types.is_dictionary(kind):
        kind = kind.value_type
    return pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def unfit_rows(array: pa.Array) -> list[int]:
    """Returns the rows of a simplified numeric array that hold a null which cannot become NaN."""
    if _holds_nan(array.type):
        return []
    unfit = [] if (valid := validity(array)) is None else np.flatnonzero(~valid).tolist()
    if is_list(array.type):
        items, offsets = list_items(array)
        unfit += (offsets.searchsorted(unfit_rows(simplify(items)), "right") - 1).tolist()
    return sorted(set(unfit))


def dense(array: pa.Array) -> NDArray[Any] | None:
    """A numeric array with one row an entry, or None if its lists differ in size. It may be a view.

    Nulls become NaN in floats. In other types they become anything: ask `unfit_rows` first.
    """
    array = simplify(array)
    if pa.types.is_decimal(array.type):
        # Through text, since Arrow's direct cast can miss the nearest float64.
        array = array.cast(pa.large_string()).cast(pa.float64())
    valid = validity(array)
    if is_list(array.type):
        if valid is not None and not pa.types.is_fixed_size_list(array.type):
            return _dense_around_nulls(array, valid)
        items, offsets = list_items(array)
        sizes = np.diff(offsets)
        size = int(sizes[0]) if len(sizes) else getattr(array.type, "list_size", 0)
        inner = dense(items) if np.all(sizes == size) else None
        if inner is None:
            return None
        values = inner.reshape(len(array), size, *inner.shape[1:])
    else:
        flat = fixed_width(array)
        values = flat.values if flat.type is None else flat.values.astype(np.int64, copy=False)
    if valid is not None and values.dtype.kind == "f":
        values = values.copy()
        values[~valid] = np.nan
    return values


def _dense_around_nulls(array: pa.Array, valid: NDArray[np.bool_]) -> NDArray[Any] | None:
    present = dense(array.drop_null())
    if present is None:
        return None
    filler = np.nan if present.dtype.kind == "f" else 0
    values = np.full((len(array), *present.shape[1:]), filler, present.dtype)
    values[valid] = present
    return values


def jagged(array: pa.Array) -> tuple[NDArray[Any], Ints] | None:
    """The items of a numeric list array and their offsets, if only the outermost lists differ in size."""
    items, offsets = list_items(array)
    if (valid := validity(array)) is not None:
        items, offsets = array.flatten(), np.concatenate([[0], np.cumsum(np.diff(offsets) * valid)])
    values = dense(items)
    return None if values is None else (values, offsets)


def common_dtype(arrays: Sequence[NDArray[Any]]) -> np.dtype[Any]:
    """Integers among floats take the floats' type. An empty list says nothing of its type."""
    kinds = {array.dtype for array in arrays if array.size} or {arrays[0].dtype}
    if len(kinds) == 1:
        return kinds.pop()
    if inexact := [kind for kind in kinds if kind.kind in "fc"]:
        return np.result_type(*inexact)
    dtype = np.result_type(*kinds)
    if dtype.kind != "f":
        return dtype
    # NumPy would make floats of uint64 among signed integers.
    if all(array.min(initial=0) >= 0 for array in arrays):
        return np.dtype(np.uint64)
    if all(int(array.max(initial=0)) < 2**63 for array in arrays):
        return np.dtype(np.int64)
    raise BatchError("no integer type holds both negative numbers and those from 2**63. Give them one sign.")


def stacked(name: str, rows: Sequence[NDArray[Any] | None]) -> NDArray[Any]:
    """Arrays of one shape as one array, with NaN for a missing one."""
    present = [row for row in rows if row is not None]
    shape, dtype = present[0].shape, common_dtype(present)
    result = np.empty((len(rows), *shape), dtype)
    for index, row in enumerate(rows):
        if row is None and dtype.kind != "f":
            raise null_error(name, dtype, index)
        if row is not None and row.shape != shape:
            raise uneven_error(name, shape, row.shape, index)
        result[index] = np.nan if row is None else row
    return result
