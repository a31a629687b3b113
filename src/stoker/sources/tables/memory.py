"""Tables that are in memory already: pyarrow, pandas, Polars, Hugging Face, or a dict of columns."""

from __future__ import annotations

import pickle
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stoker.core.buffers import read_buffers
from stoker.core.doubts import Doubt
from stoker.core.errors import ConfigError, quoted
from stoker.core.keys import Ints, digest
from stoker.core.ranges import bounds_of
from stoker.protocols.notes import ColumnNotes
from stoker.protocols.source import Stored
from stoker.sources.chosen import chosen_columns
from stoker.sources.tables.arrays import (
    chunks_of,
    contents,
    dictionary_of,
    evenly_spaced,
    fixed_size,
    groups_of,
    runs_of,
    taken_bytes,
    ungroup,
    view_of,
    whole,
)
from stoker.sources.tables.files import TableSource, locate
from stoker.sources.tables.huggingface import features_of
from stoker.sources.tables.ndarrays import arrow_type, delivered
from stoker.sources.tables.schemas import conform, plain_type, unify
from stoker.table.columns import (
    ARROW,
    Column,
    Columns,
    own_copy,
    row_count,
    size_in_bytes,
    take_rows,
)
from stoker.table.tensors import from_tensor, is_tensor

_TABLES = (pa.Table, pa.RecordBatch)
#: Small chunked columns are joined once, up to this much in all: one `take` beats one for each chunk.
_MOST_JOINED = 32 << 20
#: A column of text, bytes or lists of this size reserves the memory for the rows that are taken from it.
_MEASURED_FROM = 4 << 20
#: About what the fingerprint reads of each table, and the cache key at a time.
_SAMPLE_BYTES = 4 << 20


@dataclass(frozen=True)
class _Chunks:
    """An Arrow column. pyarrow's own `take` would join all its chunks on every call."""

    column: pa.ChunkedArray
    kind: pa.DataType

    @cached_property
    def _parts(self) -> tuple[list[pa.Array], Ints]:
        chunks = self.column.chunks
        return chunks, bounds_of(np.fromiter(map(len, chunks), np.int64))

    @cached_property
    def _is_worth_measuring(self) -> bool:
        """Whether a few rows could be far larger than the budget expects from the mean."""
        return fixed_size(self.kind) is None and self.column.get_total_buffer_size() >= _MEASURED_FROM

    def __len__(self) -> int:
        return len(self.column)

    def take(self, rows: Ints) -> pa.Array:
        chunks, starts = self._parts
        if len(chunks) == 1:
            return self._take(chunks[0], rows)
        groups = list(groups_of(locate(starts, rows)))
        pieces = [self._take(chunks[number], rows[at] - starts[number]) for number, at in groups]
        return ungroup(pieces, [at for _, at in groups])

    def _take(self, chunk: pa.Array, rows: Ints) -> pa.Array:
        if self._is_worth_measuring:
            read_buffers.reserve(taken_bytes(chunk, rows))
        try:
            return conform(take_rows(chunk, rows), self.kind)
        except pa.ArrowInvalid:
            # With rows that repeat, the result may pass the 2 GiB that the chunk's own type can hold.
            starts, counts = runs_of(rows)
            runs = zip(starts.tolist(), counts.tolist(), strict=True)
            return pa.concat_arrays([conform(chunk.slice(*run), self.kind) for run in runs])


class MemorySource(TableSource):
    """Shares the caller's memory wherever it can."""

    direct = True

    def __init__(self, table: Any, columns: Sequence[str] | None) -> None:
        self.name = f"from_table({type(table).__name__})"
        self._indices: Ints | None = None
        pairs, metadata = self._unpack(table)
        names = chosen_columns(columns, (name for name, _ in pairs), self.name)
        wanted = set(names)
        with_nans = [name for name, values in pairs if name in wanted and _has_pandas_nans(values)]
        pairs = [(name, _as_column(name, values)) for name, values in pairs if name in wanted]
        # An extension type whose library is not imported shows only in its field's metadata.
        marks = {field.name: field.metadata for field in table.schema} if isinstance(table, _TABLES) else {}
        fields = [pa.field(name, _type_of(one), metadata=marks.get(name)) for name, one in pairs]
        described = [(self.name, pa.schema(fields, metadata))]
        self.features = features_of(unify(described, names, self.name), described)
        self.schema, self.classes = self.features.schema, self.features.classes
        categories = {
            name: dictionary_of(one) for name, one in pairs if getattr(_type_of(one), "ordered", False)
        }
        self.notes = self.features.notes(categories.__getitem__)
        self.notes |= dict.fromkeys(with_nans, ColumnNotes(nan_is_null=True))
        self._columns = _prepared(dict(pairs), [_MOST_JOINED])
        count = _common_length(self._columns, self.name) if self._indices is None else len(self._indices)
        self.blocks = np.array([count], np.int64)

        sample = self._stored(evenly_spaced(count, 64), names) if count else {}
        sizes = dict.fromkeys(names, 0.0)
        for name, column in sample.items():
            size = self.features.sample_bytes(name, column) if name in self.features.images else None
            sizes[name] = (size or size_in_bytes(column)) / row_count(column)
        self._set_sizes(sizes)
        self.fingerprint = self._digest([evenly_spaced(count, max(self._rows_at_a_time(4096), 16))], False)

    def _unpack(self, table: Any) -> tuple[list[tuple[str, Any]], Any]:
        """The names and values of the columns, and the schema's metadata. It imports no library."""
        libraries = _libraries(table)
        if "datasets" in libraries:
            table = self._unpack_huggingface(table)
        elif "polars" in libraries and hasattr(table, "collect"):
            raise ConfigError("from_table takes a Polars DataFrame, not a LazyFrame. Call .collect() first.")
        elif "polars" in libraries and hasattr(table, "columns"):
            return [(series.name, series) for series in table.get_columns()], None
        elif "pandas" in libraries and hasattr(table, "columns"):
            levels = [name for name in table.index.names if name is not None and name not in table.columns]
            index = [(str(name), table.index.get_level_values(name)) for name in levels]
            return [(str(name), values) for name, values in table.items()] + index, None
        if isinstance(table, _TABLES):
            return list(zip(table.schema.names, table.columns, strict=True)), table.schema.metadata
        if isinstance(table, Mapping):
            return [(str(name), values) for name, values in table.items()], None
        if isinstance(table, np.ndarray) and table.dtype.names:
            return [(name, table[name]) for name in table.dtype.names], None
        raise ConfigError(
            "from_table takes a pyarrow, pandas or Polars table, a Hugging Face Dataset or a dict of "
            f'columns, not {type(table).__name__}. Name an array as in {{"x": array}}; give a list of '
            "rows to from_dataset, and a path to read."
        )

    def _unpack_huggingface(self, dataset: Any) -> pa.Table:
        if isinstance(dataset, Mapping):
            raise ConfigError(
                f"from_table takes one split, and this has {quoted(dataset)}. Pass one of those."
            )
        if not hasattr(dataset, "_indices"):
            raise ConfigError(f"from_table needs a Hugging Face Dataset, not {type(dataset).__name__}.")
        if dataset.format["type"] == "custom":
            assumed = "the stored rows are read, without the dataset's transform."
            remedy = "Pass that to .map(), and give from_table the result of .with_format(None)."
            self.doubts += (Doubt("from_table", assumed, remedy),)
        if dataset._indices is not None:
            self._indices = view_of(whole(dataset._indices.column(0)).cast(pa.int64()), np.int64)
        return dataset.data.table.replace_schema_metadata(dataset.features.arrow_schema.metadata)

    def _stored(self, rows: Ints, columns: Sequence[str]) -> Columns:
        rows = rows if self._indices is None else self._indices[rows]
        return {name: _take(self._columns[name], rows) for name in columns}

    def read(self, block: int, rows: Ints, columns: Sequence[str]) -> Stored:
        return self.features.deliver(self._stored(rows, columns), lambda row: None)

    def place(self, row: int) -> str:
        return f"{self.name}, row {row}"

    def cache_key(self) -> str:
        count, step = int(self.blocks[0]), self._rows_at_a_time(1 << 20)
        pieces = (np.arange(start, min(start + step, count)) for start in range(0, count, step))
        return self._digest(pieces, True)

    def _rows_at_a_time(self, most: int) -> int:
        # A power of two, so that the small differences between two ways to hold a table rarely change it.
        return min(1 << int(_SAMPLE_BYTES / self.row_bytes + 1).bit_length() - 1, most)

    def _digest(self, pieces: Any, complete: bool) -> str:
        state = digest(self.blocks, str(self.schema))
        for rows in pieces:
            if len(rows):
                state = digest(state, *_parts(self._stored(rows, self.schema.names), complete))
        return state


def _libraries(value: object) -> set[str]:
    return {kind.__module__.partition(".")[0] for kind in type(value).__mro__}


def _has_pandas_nans(values: Any) -> bool:
    is_series = "pandas" in _libraries(values) and hasattr(values, "hasnans")
    return is_series and values.dtype.kind == "f" and values.hasnans


def _as_column(name: str, values: Any) -> Column:
    if isinstance(values, ARROW):
        return values
    if isinstance(values, Mapping) and values:
        return {str(member): _as_column(f"{name}.{member}", inner) for member, inner in values.items()}
    if "polars" in _libraries(values) and str(values.dtype) == "Object":
        return _from_objects(values.to_list())
    if "polars" in _libraries(values) and "Int128" in str(values.dtype):
        raise ConfigError(
            f"from_table: column {quoted([name])} holds 128-bit integers, which neither Arrow nor torch has. "
            "Cast it to Int64 or String, or leave it out with columns=."
        )
    if hasattr(values, "to_arrow"):
        return values.to_arrow()
    if "pandas" in _libraries(values):
        if hasattr(values.array, "to_dense"):
            return _as_column(name, values.array.to_dense())
        if not isinstance(values.dtype, np.dtype) or values.dtype.kind in "mM":
            return pa.array(values, from_pandas=True)
        if values.dtype.hasobject:
            return _from_objects(values.to_numpy(na_value=None).tolist())
    values = _untensored(values)
    if isinstance(values, np.ma.MaskedArray) and values.mask.any():
        return _from_objects(values.tolist()) if values.ndim > 1 else pa.array(values)
    if hasattr(values, "__array__") and (values := np.asarray(values)).ndim:
        return _from_objects(values.tolist()) if values.dtype.hasobject else values
    if isinstance(values, Sequence) and not isinstance(values, str | bytes):
        return _from_objects(list(values))
    raise ConfigError(
        f"from_table: column {quoted([name])} is a {type(values).__name__}, which has no rows. "
        "Give an array, a tensor or a list."
    )


def _untensored(value: Any) -> Any:
    return from_tensor(value) if is_tensor(value) else value


def _from_objects(values: list[Any]) -> Column:
    """An array if the values have one type. Otherwise they stay as they are."""
    first = next((value for value in values if value is not None), None)
    if is_tensor(first) or isinstance(first, np.ndarray):
        values = [_untensored(value) for value in values]
        forms = {(value.shape, value.dtype) if isinstance(value, np.ndarray) else None for value in values}
        if len(forms) == 1 and not values[0].dtype.hasobject:
            return np.stack(values)
    kinds = set(map(type, values)) - {type(None)}
    # pyarrow would turn text among bytes into bytes, and a set into a list in no fixed order.
    if {str, bytes} <= kinds or set in kinds:
        return values
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError, ValueError, TypeError):
        return values


def _type_of(column: Column) -> pa.DataType:
    if isinstance(column, dict):
        return pa.struct({name: _type_of(member) for name, member in column.items()})
    if isinstance(column, np.ndarray):
        return arrow_type(column.dtype, column.shape[1:])
    return column.type if isinstance(column, ARROW) else pa.null()


def _prepared(columns: Columns, room: list[int]) -> Columns:
    prepared: Columns = {}
    for name, column in columns.items():
        if isinstance(column, dict):
            column = _prepared(column, room)
        elif isinstance(column, ARROW):
            kind, chunks = plain_type(column.type), chunks_of(column)
            if not _can_take(column.type):
                chunks = [conform(chunk, kind) for chunk in chunks]
                column = pa.chunked_array(chunks, kind)
            size = column.get_total_buffer_size()
            if len(chunks) > 1 and column.type == kind and size <= min(room[0], 64 * len(column)):
                room[0] -= size
                chunks = [whole(column)]
            column = _Chunks(pa.chunked_array(chunks, column.type), kind)
        prepared[name] = column
    return prepared


def _can_take(kind: pa.DataType) -> bool:
    """pyarrow cannot take rows of views or of run ends, so those are converted once."""
    kind = getattr(kind, "storage_type", kind)
    if kind.has_variadic_buffers or pa.types.is_run_end_encoded(kind):
        return False
    return all(_can_take(kind.field(index).type) for index in range(kind.num_fields))


def _common_length(columns: Columns, asker: str) -> int:
    lengths = {
        _common_length(column, asker) if isinstance(column, dict) else len(column): name
        for name, column in columns.items()
    }
    if len(lengths) > 1:
        (a, first), (b, second), *_ = lengths.items()
        raise ConfigError(
            f"{asker}: column {quoted([first])} has {a:,} rows but {quoted([second])} has {b:,}. "
            "All must have as many."
        )
    return next(iter(lengths))


def _take(column: Column, rows: Ints) -> Column:
    if isinstance(column, dict):
        return {name: _take(member, rows) for name, member in column.items()}
    if isinstance(column, np.ndarray):
        # `take` is faster for short rows, but would first copy an array that is not contiguous.
        return delivered(column.take(rows, axis=0) if column.flags.c_contiguous else column[rows])
    return own_copy([column[row] for row in rows.tolist()]) if isinstance(column, list) else column.take(rows)


def _parts(column: Column, complete: bool) -> Iterator[NDArray[Any] | bytes | str]:
    """What is hashed. Objects that cannot be told apart make a `complete` digest unlike any other."""
    if isinstance(column, dict):
        for member in column.values():
            yield from _parts(member, complete)
    elif isinstance(column, ARROW):
        yield from contents(whole(column))
    elif isinstance(column, np.ndarray):
        yield from (f"{column.dtype} {column.shape}", column)
    else:
        for value in column:
            yield from _object_parts(value, complete)


def _object_parts(value: Any, complete: bool) -> Iterator[NDArray[Any] | bytes | str]:
    value = _untensored(value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield from _parts(value, complete)
    elif value is None or isinstance(value, str | bytes | int | float):
        yield repr(value)
    elif isinstance(value, list | tuple | dict | set | frozenset):
        items = value.items() if isinstance(value, dict) else value
        yield f"{type(value).__name__} {len(value)}"
        for item in sorted(items, key=repr) if isinstance(value, set | frozenset) else items:
            yield from _object_parts(item, complete)
    elif not complete:
        # A pickle may differ from run to run, and a fingerprint must not.
        yield value.tobytes() if hasattr(value, "getbands") else type(value).__name__
    else:
        try:
            yield pickle.dumps(value)
        except Exception:
            yield uuid.uuid4().hex
