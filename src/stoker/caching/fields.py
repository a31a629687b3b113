"""Puts a column into records, and takes it out again. A field is the JSON that says how it lies there.

Shapes and nulls are in the records and not in the field, so that nearly all tasks arrive at the same one.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from itertools import chain, pairwise, repeat
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stoker.caching import objects
from stoker.caching.objects import dtype_name, dtype_named
from stoker.caching.records import Draft, Records, bytes_of
from stoker.core.errors import quoted
from stoker.core.keys import Ints
from stoker.core.ranges import bounds_of
from stoker.table.columns import Column, dotted
from stoker.table.finish import Formats, TorchItems
from stoker.table.flat import Flat, flatten, join_arrays, unpacked
from stoker.table.python_rows import Row
from stoker.table.values import as_array, column_of, numpy_column

Field = dict[str, Any]

_SCALARS: dict[type, str] = {bool: "|b1", int: "<i8", float: "<f8"}


# Python values, as a user's function returned them.


def put_values(values: list[Any], draft: Draft, name: str) -> Field:
    present = [value for value in values if value is not None]
    kinds = set(map(type, present))
    if kinds <= {dict, Row} and len(kinds) == 1 and len(present) == len(values):
        names = list(values[0])
        if set(map(type, names)) == {str} and all(list(value) == names for value in values):
            members = [[n, put_values([v[n] for v in values], draft, dotted(name, n))] for n in names]
            return {"kind": "dicts", "dotted": Row in kinds, "members": members}
    if len(kinds) == 1:
        valid = np.array([value is not None for value in values])
        with contextlib.suppress(OverflowError, UnicodeError):
            if found := _put_alike(kinds.pop(), present, valid, draft):
                return {**found, "valid": draft.head(valid)}
    place = f"column {quoted([name])}" if name else "a row"
    return {"kind": "objects", "body": draft.body_of([objects.to_bytes(value, place) for value in values])}


def _put_alike(kind: type, present: list[Any], valid: NDArray[np.bool_], draft: Draft) -> Field | None:
    """Values of one type, which stand where `valid` is set."""
    if kind in _SCALARS:
        at = draft.head(_spread(np.array(present, _SCALARS[kind]), valid))
        return {"kind": "scalars", "dtype": _SCALARS[kind], "head": at}
    if kind in (str, bytes):
        encoded = list(map(str.encode, present)) if kind is str else present
        offsets = bounds_of(_spread(np.array(list(map(len, encoded))), valid))
        return {
            "kind": kind.__name__,
            "body": draft.body(np.frombuffer(b"".join(encoded), np.uint8), offsets),
        }
    if kind is list:
        items = list(chain.from_iterable(present))
        if (inner := set(map(type, items))) not in ({int}, {float}):
            return None
        flat = np.array(items, _SCALARS[inner.pop()])
        if flat.dtype.kind == "i" and flat.min() >= -(2**31) and flat.max() < 2**31:
            flat = flat.astype("<i4")
        return _put_arrays("list", flat, np.array(list(map(len, present)))[:, None], valid, draft)
    wrapper = "array" if kind is np.ndarray else "scalar" if issubclass(kind, np.number | np.bool_) else None
    if objects.is_plain_tensor(kind):
        wrapper, present = "tensor", list(map(as_array, present))
    if wrapper is None or len({(array.dtype, array.ndim) for array in present}) > 1:
        return None
    if not isinstance(present[0], np.ndarray | np.generic) or present[0].dtype.kind not in "biufc":
        return None
    shapes = np.array([array.shape for array in present], np.int64)
    return _put_arrays(
        wrapper, np.concatenate(present, axis=None, dtype=present[0].dtype), shapes, valid, draft
    )


def _spread(values: NDArray[Any], valid: NDArray[np.bool_]) -> NDArray[Any]:
    spread = np.zeros((len(valid), *values.shape[1:]), values.dtype)
    spread[valid] = values
    return spread


def _put_arrays(
    wrapper: str, flat: NDArray[Any], shapes: Ints, valid: NDArray[np.bool_], draft: Draft
) -> Field:
    offsets = bounds_of(_spread(shapes.prod(axis=1), valid)) * flat.itemsize
    return {
        "kind": "arrays",
        "as": wrapper,
        "dtype": dtype_name(flat.dtype),
        "axes": shapes.shape[1],
        "head": draft.head(_spread(shapes.astype("<i8"), valid)),
        "body": draft.body(bytes_of(flat), offsets),
    }


def values_of(field: Field, records: Records) -> list[Any]:
    """What `put_values` was given."""
    values: list[Any]
    match field["kind"]:
        case "dicts":
            names = [name for name, _ in field["members"]]
            rows = zip(*(values_of(member, records) for _, member in field["members"]), strict=True)
            return list(map(Row if field["dotted"] else dict, map(zip, repeat(names), rows)))
        case "objects":
            return list(map(objects.from_bytes, records.each_body(field["body"])))
        case "scalars":
            values = records.head(field["head"], dtype_named(field["dtype"])).tolist()
        case "bytes":
            values = list(map(bytes, records.each_body(field["body"])))
        case "str":
            values = list(map(str, records.each_body(field["body"]), repeat("utf-8")))
        case _:
            values = _wrapped(field["as"], *_arrays(field, records), _valid(field, records))
    for row in np.flatnonzero(~_valid(field, records)).tolist():
        values[row] = None
    return values


def _valid(field: Field, records: Records) -> NDArray[np.bool_]:
    return records.head(field["valid"], bool)


def _arrays(field: Field, records: Records) -> tuple[NDArray[Any], Ints, Ints]:
    """The items of all rows, each row's offset in them, and its shape."""
    data, offsets = records.body(field["body"])
    flat = data.view(dtype_named(field["dtype"]))
    return flat, offsets // flat.itemsize, records.head(field["head"], "<i8", (field["axes"],))


def _wrapped(wrapper: str, flat: NDArray[Any], offsets: Ints, shapes: Ints, valid: Any) -> list[Any]:
    wrappers: dict[str, Callable[[NDArray[Any]], Any]] = {
        "array": np.asarray,
        "list": np.ndarray.tolist,
        "scalar": lambda array: array[()],
        "tensor": objects.tensor_of,
    }
    wrap, rows = wrappers[wrapper], zip(pairwise(offsets.tolist()), shapes.tolist(), valid, strict=True)
    return [wrap(flat[start:stop].reshape(shape)) if there else None for (start, stop), shape, there in rows]


def holds_only_arrays(field: Field, records: Records) -> bool:
    return field["kind"] == "arrays" and bool(_valid(field, records).all())


def arrays_column(field: Field, records: Records, float_dtype: Any = np.float32) -> Column:
    """A field that `holds_only_arrays` as one column, without an object for each row where that can be."""
    if field["dtype"] == "|u1" and records.data.flags.writeable:
        shapes = records.head(field["head"], "<i8", (field["axes"],))
        if (shapes != shapes[0]).any():
            # Pixels of varying shape stay where they were read: bytes need no alignment.
            rows = map(np.asarray, records.each_body(field["body"]))
            return list(map(np.ndarray.reshape, rows, shapes.tolist()))
    flat, offsets, shapes = _arrays(field, records)
    if field["as"] == "list":
        flat = flat.astype(np.int64 if flat.dtype.kind == "i" else float_dtype, copy=False)
    if (shapes == shapes[0]).all():
        return numpy_column(flat.reshape(len(shapes), *shapes[0]))
    # Rows of bytes may be image files, which `map_image` knows only as arrays.
    fits_arrow = flat.dtype.kind in "biuf" and flat.dtype.isnative and 1 < flat.itemsize <= 8
    if field["axes"] == 1 and fits_arrow:
        return Flat(flat, offsets).arrow()
    return _wrapped("array", flat, offsets, shapes, [True] * len(shapes))


# Columns, as sources and built-in steps give them.


def put_column(column: Column, draft: Draft, name: str, formats: Formats) -> Field:
    column = numpy_column(column) if isinstance(column, np.ndarray) else unpacked(column)
    if isinstance(column, dict):
        members = [[n, put_column(member, draft, dotted(name, n), formats)] for n, member in column.items()]
        return {"kind": "columns", "members": members}
    if isinstance(column, list):
        field = put_values(column, draft, name)
        return {"kind": "whole", "of": field} if name in formats else field
    valid = np.ones(draft.count, bool)
    if isinstance(column, np.ndarray):
        if column.ndim == 1:
            return {"kind": "numbers", "dtype": dtype_name(column.dtype), "head": draft.head(column)}
        shapes = np.tile(np.array(column.shape[1:]), (len(column), 1))
        return {**_put_arrays("array", column, shapes, valid, draft), "valid": draft.head(valid)}
    if (flat := flatten(column)) is None:
        rows = (pa.RecordBatch.from_arrays([column.slice(row, 1)], [""]) for row in range(len(column)))
        body = draft.body_of([row.serialize().to_pybytes() for row in rows])
        return {"kind": "arrow", "type": _type_name(column.type), "body": body}
    values = flat.values
    place = {"head": draft.head(values)} if flat.offsets is None else {}
    if flat.offsets is not None:
        item_bytes = values.itemsize * int(np.prod(values.shape[1:]))
        place = {"body": draft.body(bytes_of(values), flat.offsets * item_bytes)}
        if not item_bytes:
            place["counts"] = draft.head(np.diff(flat.offsets))
    return {
        "kind": "flat",
        "dtype": dtype_name(values.dtype),
        "shape": values.shape[1:],
        "type": None if flat.type is None else _type_name(flat.type),
        "valid": draft.head(valid if flat.valid is None else flat.valid),
        **place,
    }


def _type_name(kind: pa.DataType) -> str:
    return pa.schema([("", kind)]).serialize().hex().decode()


def _schema_named(name: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(bytes.fromhex(name)))


def column_in(field: Field, records: Records, name: str, formats: Formats, strict: bool) -> Column:
    """Returns what `put_column` was given, and adds to `formats`."""
    match field["kind"]:
        case "columns":
            return {
                n: column_in(member, records, dotted(name, n), formats, strict)
                for n, member in field["members"]
            }
        case "numbers":
            return records.head(field["head"], dtype_named(field["dtype"]))
        case "flat":
            return _flat(field, records).arrow()
        case "arrow":
            schema, rows = _schema_named(field["type"]), records.each_body(field["body"])
            batches = (pa.ipc.read_record_batch(pa.py_buffer(bytes(row)), schema) for row in rows)
            return join_arrays([batch.column(0) for batch in batches])
        case "loose":
            # Only the first release wrote these: numbers of several types, or with None among them.
            return column_of(values_of(field["of"], records), field["floats"], strict=strict)
        case "whole":
            formats[name] = TorchItems()
            return values_of(field["of"], records)
    if field.get("as") == "array" and field["axes"] and holds_only_arrays(field, records):
        return arrays_column(field, records)
    return values_of(field, records)


def _flat(field: Field, records: Records) -> Flat:
    dtype, shape, valid = dtype_named(field["dtype"]), tuple(field["shape"]), _valid(field, records)
    offsets = None
    if "head" in field:
        values = records.head(field["head"], dtype, shape)
    else:
        data, offsets = records.body(field["body"])
        item_bytes = dtype.itemsize * int(np.prod(shape))
        offsets = offsets // item_bytes if item_bytes else bounds_of(records.head(field["counts"], "<i8"))
        values = data.view(dtype).reshape(offsets[-1], *shape)
    kind = field["type"] and _schema_named(field["type"]).field(0).type
    return Flat(values, offsets, None if valid.all() else valid, kind)
