"""Opens a source, and works out how each of its columns is delivered."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from stoker.core.doubts import Doubt
from stoker.core.errors import ConfigError, DataError, StokerError, missing_column, quoted
from stoker.protocols.source import Source
from stoker.sources.chosen import chosen_columns, named_columns
from stoker.sources.conventions.added import AddedColumn, range_indexes
from stoker.sources.conventions.casts import JSON, STORED, TEXT, CheckedCast, checked_types
from stoker.sources.conventions.conversion import ColumnConversion, Origin
from stoker.sources.conventions.converted import ColumnRecipe, ConvertedSource
from stoker.sources.conventions.decimals import may_be_rounded, rounding_doubt
from stoker.sources.conventions.features import JsonValues, NamedFiles
from stoker.sources.conventions.recognise import conversion_of, extension_of
from stoker.sources.conventions.tensors import SparkMatrices, SparkVectors
from stoker.sources.file_rows import file_rows_of
from stoker.sources.tables.arrays import value_bytes, whole
from stoker.sources.tables.hive import Partitions, partitions_of
from stoker.sources.tables.huggingface import NAMED_FILE_BYTES, Features
from stoker.sources.tables.pandas_index import is_unnamed_index
from stoker.storage import File

#: So many rows are looked at where the metadata cannot tell something.
_SAMPLE_ROWS = 64
#: A column of file structs that is smaller than this holds only their names.
_MOST_NAME_BYTES = 512
_PICKLED = "ray.data.arrow_pickled_object"

#: Takes `columns`, and the part of `types` that concerns stored columns.
Opener = Callable[[Any, Mapping[str, Any]], Source]


def open_converted(
    call: str,
    open_source: Opener,
    columns: Any,
    types: Mapping[str, Any] | None,
    *,
    files: Sequence[File] = (),
    parses_types: bool = False,
) -> Source:
    """Returns the opened source, inside a `ConvertedSource` if any column needs that.

    With `parses_types`, the source itself gives its columns their `types`, as a reader of text does. Its
    `files` are then needed, to tell which of those types are for the keys of partition folders.
    """
    types = checked_types(types, call)
    keys = partitions_of([file.name for file in files]).types
    own_types = {name: given for name, given in types.items() if name not in keys}
    if columns is not None and not isinstance(columns, Mapping):
        columns = named_columns(columns, call)
    source = _open(call, open_source, columns, own_types)
    if parses_types and (shadowing := keys.keys() & types.keys() & set(source.schema.names)):
        own_types |= {name: types[name] for name in shadowing}
        source = _open(call, open_source, columns, own_types)
    casts = {name: given for name, given in types.items() if not (parses_types and name in own_types)}
    return _converted(source, columns, casts)


def _open(call: str, open_source: Opener, columns: Any, types: Mapping[str, Any]) -> Source:
    try:
        return open_source(columns, types)
    except ConfigError as refusal:
        if not isinstance(columns, list):
            raise
        # Some of the columns may be added ones, which only the opened source can tell.
        try:
            source = open_source(None, types)
        except StokerError:
            raise refusal from None
        if not set(columns) & set(added := _added(source, {})):
            raise
        chosen_columns(columns, [*source.schema.names, *added], call)
        stored = [name for name in columns if name in source.schema.names]
        return open_source(stored or source.schema.names[:1], types)


def _features(source: Source) -> Features | None:
    return getattr(source, "features", None)


def _partitions(source: Source) -> Partitions:
    file_rows = file_rows_of(source)
    return partitions_of([file.name for file in file_rows.files] if file_rows else [])


def _added(source: Source, types: Mapping[str, Any]) -> dict[str, AddedColumn]:
    if not (file_rows := file_rows_of(source)):
        return {}
    partitions, metadata = _partitions(source), getattr(source, "pandas_metadata", None)
    added = range_indexes(metadata, file_rows) if metadata and all(metadata) else {}
    added |= {key: AddedColumn(partitions.values(key, as_text=key in types)) for key in partitions.types}
    stored = getattr(source, "stored_names", source.schema.names)
    return {name: column for name, column in added.items() if name not in stored}


def _converted(source: Source, columns: Any, types: Mapping[str, Any]) -> Source:
    added, features = _added(source, types), _features(source)
    names = list(columns or dict.fromkeys([*source.schema.names, *added]))
    if columns is None and features:
        names = [name for name in names if not is_unnamed_index(name) or name in features.declared] or names
    if unknown := [name for name in types if name not in names]:
        raise missing_column(unknown[0], names, f"{source.name}, types=")

    implied = {name: notes.implied_type for name, notes in source.notes.items()}
    stored = dict(zip(source.schema.names, source.schema.types, strict=True))
    deliveries = {}
    for name in names:
        # Parquet adds its partitions' keys itself, though only in the type that they seem to have.
        if name in added and (name not in stored or name in types):
            delivery = ColumnRecipe(added[name].firsts.type, added[name])
        else:
            delivery = ColumnRecipe(stored[name])
        deliveries[name] = _with_conversions(source, name, delivery, types.get(name, implied.get(name)))

    unsettled = [name for name in names if name not in types]
    doubts = _partitions(source).doubts(source.name, [name for name in unsettled if name in added])
    doubts += _pickle_doubts(source, unsettled) + _integer_doubts(source, unsettled)
    watched = []
    for name in (name for name in unsettled if name in stored and may_be_rounded(stored[name])):
        sample = _sample(source, name)
        if doubt := sample is not None and rounding_doubt(source.name, name, sample):
            doubts += (doubt,)
        elif not stored[name].scale:
            watched.append(name)
    source.doubts += doubts
    unchanged = names == list(stored) and all(
        one == ColumnRecipe(stored[name]) for name, one in deliveries.items()
    )
    return source if unchanged and not watched else ConvertedSource(source, deliveries, watched)


def _with_conversions(source: Source, name: str, delivery: ColumnRecipe, given: Any) -> ColumnRecipe:
    if isinstance(given, str) and given == STORED:
        return delivery
    if isinstance(given, str) and given == JSON and delivery.type in TEXT:
        return replace(delivery, type=pa.null(), conversion=JsonValues())
    if conversion := None if delivery.added else _conversion(source, name, keep_bfloat16=given is None):
        growth = _growth(source, name, conversion)
        delivery = ColumnRecipe(conversion.type(delivery.type), conversion=conversion, growth=growth)
    if given is None:
        return delivery
    cast = CheckedCast.of(name, delivery.type, given, source.name)
    return replace(delivery, type=cast.type, cast=cast)


def _stored_fields(source: Source, name: str) -> list[tuple[str, pa.Field]]:
    """Returns the column's field, as its writer stored it, from each file that has another schema."""
    features = _features(source)
    schemas = features.schemas if features and name not in features.images else ()
    return [
        (place, schema.field(at)) for place, schema in schemas if (at := schema.get_field_index(name)) >= 0
    ]


def _conversion(source: Source, name: str, *, keep_bfloat16: bool) -> ColumnConversion | None:
    features = _features(source)
    feature = features.declared.get(name) if features else None
    found: dict[ColumnConversion, str] = {}
    for place, field in _stored_fields(source, name):
        if conversion := conversion_of(field, feature, keep_bfloat16=keep_bfloat16):
            found.setdefault(conversion, place)
    if len(found) > 1:
        first, second, *_ = found.values()
        raise DataError(
            f"{source.name}: the tensors of column {quoted([name])} differ in shape between {first} and "
            f'{second}. Read those apart, or pass types={{{quoted([name])}: "stored"}} to get flat lists.'
        )
    return next(iter(found), None)


def _growth(source: Source, name: str, conversion: ColumnConversion) -> float:
    kinds, size = set(map(type, conversion.walk())), source.bytes_per_row([name])
    if NamedFiles in kinds and size < _MOST_NAME_BYTES:
        return NAMED_FILE_BYTES
    if not kinds & {SparkVectors, SparkMatrices} or (sample := _sample(source, name, 8)) is None:
        return 0.0
    dense = _dense_bytes(conversion(sample, Origin(name, {}, lambda row: None))) / len(sample)
    return max(dense - size, 0.0)


def _dense_bytes(column: Any) -> int:
    if isinstance(column, list | dict):
        return sum(map(_dense_bytes, column.values() if isinstance(column, dict) else column))
    return value_bytes([column]) if isinstance(column, pa.Array) else getattr(column, "nbytes", 0)


def _sample(source: Source, name: str, rows: int = _SAMPLE_ROWS) -> pa.Array | None:
    # Damage is reported when its rows are read, where `on_error` applies.
    with contextlib.suppress(DataError):
        for block in np.flatnonzero(source.blocks)[:1].tolist():
            return whole(source.read(block, np.arange(min(rows, source.blocks[block])), [name]).columns[name])
    return None


def _pickle_doubts(source: Source, names: Sequence[str]) -> tuple[Doubt, ...]:
    return tuple(
        Doubt(
            place,
            f"column {quoted([name])} holds objects that Ray pickled. They are delivered as bytes, since "
            "unpickling can run code.",
            f'If you trust them, pass types={{{quoted([name])}: "stored"}} and unpickle them in a .map().',
        )
        for name in names
        for place, field in _stored_fields(source, name)[:1]
        if extension_of(field)[0] == _PICKLED
    )


def _integer_doubts(source: Source, names: Sequence[str]) -> tuple[Doubt, ...]:
    doubts = []
    for name in (name for name in getattr(source, "may_be_integers", ()) if name in names):
        sample, column = _sample(source, name, 8), quoted([name])
        values = [] if sample is None else sample.drop_null().to_pylist()
        if values and all(value.strip().lstrip(b"-").isdigit() for value in values):
            assumed = (
                f"the members {column} are delivered as bytes, though webdataset decodes them as integers."
            )
            doubts.append(Doubt(source.name, assumed, f'Pass types={{{column}: "int64"}}, or "stored".'))
    return tuple(doubts)
