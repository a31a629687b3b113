"""One schema for the files of a table, and arrays made to fit it.

A plain type is what table sources deliver: text, bytes and lists have 64-bit offsets, so that they may pass
2 GiB; dictionaries, views and run-end encoding are decoded; and of extension types only those remain that
change what a batch holds. So it depends neither on the writer nor on which types libraries have registered.

Files may differ in the width of an integer, a float or a decimal, in the unit of a time, and in whether a
list has a fixed size. A column of only nulls fits any type. Any other difference is refused.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from pyarrow import types

from stoker.core.errors import DataError, printable, quoted
from stoker.core.ranges import bounds_of, expand
from stoker.sources.chosen import chosen_columns
from stoker.sources.tables.arrays import validity_of, view_of
from stoker.sources.tables.pandas_index import is_unnamed_index
from stoker.table.columns import take_rows

_KEPT_EXTENSIONS = ("arrow.fixed_shape_tensor", "arrow.uuid")
_UNITS = ("s", "ms", "us", "ns")


def is_list_view(kind: pa.DataType) -> bool:
    return types.is_list_view(kind) or types.is_large_list_view(kind)


def is_any_list(kind: pa.DataType) -> bool:
    return types.is_list(kind) or types.is_large_list(kind) or is_list_view(kind)


def plain_type(kind: pa.DataType) -> pa.DataType:
    if isinstance(kind, pa.BaseExtensionType):
        if kind.extension_name == "arrow.bool8":
            return pa.bool_()
        return kind if kind.extension_name in _KEPT_EXTENSIONS else plain_type(kind.storage_type)
    if types.is_primitive(kind):
        return kind
    if types.is_string(kind) or types.is_string_view(kind):
        return pa.large_string()
    if types.is_binary(kind) or types.is_binary_view(kind):
        return pa.large_binary()
    if types.is_dictionary(kind) or types.is_run_end_encoded(kind):
        return plain_type(kind.value_type)
    if types.is_map(kind):
        return pa.map_(plain_type(kind.key_type), plain_type(kind.item_type))
    if is_any_list(kind):
        return pa.large_list(plain_type(kind.value_type))
    if types.is_fixed_size_list(kind):
        return pa.list_(plain_type(kind.value_type), kind.list_size)
    if types.is_struct(kind) or types.is_union(kind):
        fields = [pa.field(field.name, plain_type(field.type)) for field in kind]
        # Always dense: pyarrow 23 and earlier find the wrong nulls in a slice of a sparse union.
        return pa.struct(fields) if types.is_struct(kind) else pa.dense_union(fields, kind.type_codes)
    return kind


def conform(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """`array` as `kind`, which is its plain type or a widening of that."""
    stored = array.type
    if stored == kind:
        return array
    if isinstance(stored, pa.BaseExtensionType):
        return conform(array.storage, kind)
    if types.is_null(stored):
        return pa.nulls(len(array), kind)
    if types.is_dictionary(stored):
        # Converting first keeps the decoded text from overflowing 32-bit offsets.
        return conform(array.dictionary, kind).take(array.indices)
    if types.is_run_end_encoded(stored):
        ends = view_of(array.run_ends, f"i{stored.run_end_type.byte_width}")
        runs = np.searchsorted(ends, np.arange(len(array)) + array.offset, "right")
        return conform(take_rows(array.values, runs), kind)
    if isinstance(kind, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(kind, conform(array, kind.storage_type))
    if types.is_union(kind):
        return _conform_union(array, kind)
    if types.is_struct(kind):
        names = [field.name for field in kind]
        keys = range(len(names)) if names == [field.name for field in stored] else names
        members = [conform(array.field(key), field.type) for key, field in zip(keys, kind, strict=True)]
        return pa.Array.from_buffers(kind, len(array), [validity_of(array)], children=members)
    return _conform_list(array, kind) if types.is_nested(kind) else array.cast(kind)


def _conform_list(array: pa.Array, kind: pa.DataType) -> pa.Array:
    stored, count = array.type, len(array)
    width = np.int64 if types.is_large_list(stored) or types.is_large_list_view(stored) else np.int32
    if types.is_fixed_size_list(stored):
        offsets = np.arange(count + 1) * stored.list_size
        values = array.values.slice(array.offset * stored.list_size, count * stored.list_size)
    elif is_list_view(stored):
        sizes = view_of(array.sizes, width).astype(np.int64)
        offsets, values = bounds_of(sizes), take_rows(array.values, expand(view_of(array, width), sizes))
    else:
        offsets = view_of(array, width, 1).astype(np.int64)
        values = array.values[int(offsets[0]) : int(offsets[-1])]
        offsets -= offsets[0]
    if types.is_map(kind):
        values, offsets = map_entries(values, kind), offsets.astype(np.int32)
    else:
        values = conform(values, kind.value_type)
    buffers = [validity_of(array)] + [pa.py_buffer(offsets)] * (not types.is_fixed_size_list(kind))
    return pa.Array.from_buffers(kind, count, buffers, children=[values])


def map_entries(pairs: pa.StructArray, kind: pa.MapType) -> pa.StructArray:
    keys, items = conform(pairs.field(0), kind.key_type), conform(pairs.field(1), kind.item_type)
    # Arrow aborts the process on a map whose keys have nulls, or whose nulls have not been counted.
    if pairs.null_count or keys.null_count or len(pairs) >> 31:
        raise ValueError("a map has a null key, or too many entries")
    return pa.StructArray.from_arrays([keys, items], fields=list(kind.field(0).type))


def _conform_union(array: pa.Array, kind: pa.DataType) -> pa.Array:
    array = take_rows(array, np.arange(len(array))) if array.offset else array
    members = [conform(array.field(index), field.type) for index, field in enumerate(kind)]
    buffers = array.buffers()[: array.type.num_buffers]
    if array.type.mode == "sparse":
        buffers.append(pa.py_buffer(np.arange(len(array), dtype=np.int32)))
    return pa.Array.from_buffers(kind, len(array), buffers, children=members)


def widen(a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
    """The plain type that holds the values of two plain types unchanged, if there is one."""
    if a == b or types.is_null(b):
        return a
    if types.is_null(a):
        return b
    if any(both(a) and both(b) for both in (types.is_integer, types.is_floating)):
        # Not `to_pandas_dtype`, for which old pyarrow needs pandas.
        wider = np.promote_types(*(pa.nulls(0, kind).to_numpy().dtype for kind in (a, b)))
        return None if types.is_integer(a) and wider.kind == "f" else pa.from_numpy_dtype(wider)
    if a.id == b.id and (types.is_duration(a) or (types.is_timestamp(a) and a.tz == b.tz)):
        return max(a, b, key=lambda kind: _UNITS.index(kind.unit))
    if types.is_decimal(a) and types.is_decimal(b):
        scale = max(a.scale, b.scale)
        digits = max(a.precision - a.scale, b.precision - b.scale) + scale
        return None if digits > 76 else (pa.decimal128 if digits <= 38 else pa.decimal256)(digits, scale)
    if all(types.is_large_list(kind) or types.is_fixed_size_list(kind) for kind in (a, b)):
        item = widen(a.value_type, b.value_type)
        sizes = {kind.list_size for kind in (a, b) if types.is_fixed_size_list(kind)}
        if item is None or len(sizes) > 1:
            return None
        return pa.list_(item, a.list_size) if sizes and a.id == b.id else pa.large_list(item)
    if types.is_map(a) and types.is_map(b):
        key, item = widen(a.key_type, b.key_type), widen(a.item_type, b.item_type)
        return None if key is None or item is None else pa.map_(key, item)
    if types.is_struct(a) and types.is_struct(b):
        others = {field.name: field.type for field in b}
        if sorted(others) != sorted(field.name for field in a):
            return None
        members = {field.name: widen(field.type, others[field.name]) for field in a}
        return None if any(member is None for member in members.values()) else pa.struct(members)
    return None


def unify(schemas: Sequence[tuple[str, pa.Schema]], columns: Sequence[str] | None, asker: str) -> pa.Schema:
    """The plain schema of the chosen columns, from each file's location and schema. Only those must agree."""
    owners: dict[str, str] = {}
    for location, schema in schemas:
        for name in schema.names:
            owners.setdefault(name, location)
    if columns is None:
        # pandas stores an unnamed index only in the files whose rows are not simply numbered.
        partial = [n for n in owners if is_unnamed_index(n) and any(n not in s.names for _, s in schemas)]
        owners = {name: owner for name, owner in owners.items() if name not in partial}
    seen: dict[str, dict[pa.DataType, str]] = {name: {} for name in chosen_columns(columns, owners, asker)}
    unified = dict.fromkeys(seen, pa.null())
    previous = None
    for location, schema in schemas:
        if previous is not None and schema.equals(previous):
            continue
        previous, counts = schema, Counter(schema.names)
        for name, earlier in seen.items():
            if counts[name] != 1:
                raise _not_once(name, location, owners[name], schema)
            kind = plain_type(schema.field(name).type)
            wider = widen(unified[name], kind)
            if wider is None:
                other = next((one for one in earlier if widen(one, kind) is None), next(iter(earlier)))
                raise DataError(
                    f"{asker}: column {quoted([name])} is {type_name(other)} in {earlier[other]} but "
                    f"{type_name(kind)} in {location}. Write the files with one type, or leave the column "
                    "out with columns=."
                )
            earlier.setdefault(kind, location)
            unified[name] = wider
    return pa.schema(unified)


def type_name(kind: pa.DataType) -> str:
    return printable(kind).replace("large_", "")


def _not_once(name: str, location: str, owner: str, schema: pa.Schema) -> DataError:
    kinds = [type_name(field.type) for field in schema if field.name == name]
    if kinds:
        return DataError(
            f"{location}: {len(kinds)} columns are called {quoted([name])} ({', '.join(kinds)}), and a batch "
            "can hold only one. Rename them, or leave them out with columns=."
        )
    return column_missing(name, location, owner)


def column_missing(name: str, location: str, owner: str) -> DataError:
    return DataError(
        f"{location} has no column {quoted([name])}, which {owner} has. Write the files with the same "
        "columns, or name those that they share with columns=."
    )
