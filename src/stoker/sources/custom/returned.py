"""Checks what an object's `read` returned against its schema."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stoker.core.errors import DataError, printable, quoted
from stoker.sources.tables.arrays import whole
from stoker.sources.tables.schemas import conform, plain_type, type_name, widen
from stoker.table.columns import ARROW, own_copy
from stoker.table.flat import Flat, is_numeric
from stoker.table.tensors import from_tensor, is_tensor


class BadReturnError(DataError):
    """What `read` returned is not what the object's schema and the rows asked for call for."""


def checked_columns(call: str, found: object, fields: Sequence[pa.Field], rows: int) -> dict[str, Any]:
    """Returns each field's column as an Arrow array of its type, or as a list where the type is null."""
    if isinstance(found, pa.Table | pa.RecordBatch):
        found = dict(zip(found.schema.names, found.columns, strict=True))
    if not isinstance(found, Mapping):
        raise BadReturnError(f"{call} returned a {type(found).__name__}. Return a dict of arrays.")
    columns = {}
    for field in fields:
        name = quoted([field.name])
        if field.name not in found:
            raise BadReturnError(f"{call} returned no column {name}. Return each of `columns`.")
        try:
            column = columns[field.name] = _converted(found[field.name], field.type)
        except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
            raise BadReturnError(
                f"{call} returned a column {name} that is not {type_name(field.type)} "
                f"({printable(error)}). Correct `read` or `schema`."
            ) from error
        if len(column) != rows:
            raise BadReturnError(
                f"{call} was asked for {rows:,} rows and returned {len(column):,} in column {name}. Return "
                "an entry for each of `rows`, and check `blocks`."
            )
    return columns


def _converted(values: Any, kind: pa.DataType) -> Any:
    if isinstance(values, Mapping) and pa.types.is_struct(kind):
        if sorted(values) != sorted(kind.names):
            raise ValueError(f"its members are {quoted(values)}")
        members = [_converted(values[field.name], field.type) for field in kind]
        return pa.StructArray.from_arrays(members, fields=list(kind))
    if isinstance(values, str | bytes | Mapping) or not hasattr(values, "__len__"):
        raise TypeError(f"it is a {type(values).__name__}, not an array or a list")
    if pa.types.is_null(kind):
        return values.to_pylist() if isinstance(values, ARROW) else own_copy(list(values))
    if isinstance(values, ARROW):
        return _cast(whole(values), kind)
    values = from_tensor(values) if is_tensor(values) else values
    shape = _row_shape(kind)
    if isinstance(values, list) and shape and all(hasattr(row, "shape") for row in values):
        values = np.asarray(values)
    if type(values) is not np.ma.MaskedArray and getattr(values, "dtype", np.dtype("O")).kind in "biuf":
        return _from_numbers(np.asarray(values), kind, shape)
    if isinstance(kind, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(kind, pa.array(values, kind.storage_type))
    # Asked for integers, pyarrow would cut off the fractions of Python's floats.
    return _cast(pa.array(values), kind) if pa.types.is_integer(kind) else pa.array(values, kind)


def _row_shape(kind: pa.DataType) -> tuple[int, ...]:
    if isinstance(kind, pa.FixedShapeTensorType):
        return tuple(kind.shape)
    return (kind.list_size, *_row_shape(kind.value_type)) if pa.types.is_fixed_size_list(kind) else ()


def _from_numbers(values: NDArray[Any], kind: pa.DataType, shape: tuple[int, ...]) -> pa.Array:
    if values.shape[1 : 1 + len(shape)] != shape:
        raise ValueError(f"its rows have the shape {values.shape[1:]}")
    values = values.astype(values.dtype.newbyteorder("="), copy=False)
    if isinstance(kind, pa.FixedShapeTensorType) and values.ndim == 1 + len(shape):
        values = values.reshape(len(values), math.prod(shape))
    return _cast(Flat(values).arrow(), kind)


def _cast(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """Numbers may change their type if they keep their value, and floats may be rounded."""
    own = plain_type(array.type)
    if widen(own, kind) == kind:
        return conform(array, kind)
    if not (is_numeric(own) and is_numeric(kind)):
        raise TypeError(f"it is {type_name(own)}")
    return conform(conform(array, own).cast(getattr(kind, "storage_type", kind)), kind)
