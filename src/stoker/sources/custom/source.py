"""Turns the object given to `from_source` into a `Source`, and checks all that it says and returns."""

from __future__ import annotations

import contextlib
import math
import numbers
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from stoker.core.errors import ConfigError, DataError, describe, printable, quoted
from stoker.core.keys import Ints, digest
from stoker.core.ranges import bounds_of
from stoker.protocols.source import Stored
from stoker.sources.chosen import chosen_columns
from stoker.sources.custom.returned import BadReturnError, checked_columns
from stoker.sources.tables.arrays import evenly_spaced, fixed_size, groups_of, value_bytes, whole
from stoker.sources.tables.files import TableSource, locate
from stoker.sources.tables.schemas import plain_type
from stoker.table.columns import ARROW, Column, Columns, size_in_bytes, take_rows

MOST_BLOCKS = 10_000_000
MOST_ROWS = 1 << 40
_REQUIRED = ("schema", "blocks", "fingerprint", "read")
#: Where a row's size does not follow from the schema, this many rows are read from each of a few blocks.
_SAMPLE_ROWS, _SAMPLE_BLOCKS = 16, 3


class CustomSource(TableSource):
    """Unless the object says that it is `thread_safe`, it is read by one thread at a time."""

    def __init__(self, name: str, obj: Any, columns: Sequence[str] | None = None) -> None:
        if absent := [attribute for attribute in _REQUIRED if not hasattr(obj, attribute)]:
            raise ConfigError(
                f"{name}: the object has no {quoted(absent)}. It needs a pyarrow `schema`, `blocks` (the "
                "rows in each), a `fingerprint` (text) and a method `read(block, rows, columns)`."
            )
        self.name, self._obj = name, obj
        self.schema = _schema(name, obj.schema, columns)
        self._own_blocks = _blocks(name, obj.blocks)
        self._starts = bounds_of(self._own_blocks)
        if not isinstance(mark := obj.fingerprint, str) or not mark:
            raise ConfigError(f"{name}: `fingerprint` must be text that changes with the data, not {mark!r}.")
        self.fingerprint = digest("custom", mark, self._own_blocks)
        self.direct = bool(getattr(obj, "random_access", False))
        self.blocks = self._starts[-1:] if self.direct else self._own_blocks
        self._lock = None if getattr(obj, "thread_safe", False) else threading.Lock()
        self._measure(getattr(obj, "row_bytes", None), obj.schema)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_lock": self._lock is not None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock() if state["_lock"] else None)

    def _measure(self, stated: object, every: pa.Schema) -> None:
        sizes: dict[str, float | None] = {field.name: _fixed_size(field.type) for field in self.schema}
        varying = [name for name, size in sizes.items() if size is None]
        if stated is None:
            sizes |= self._sampled_sizes(varying) if varying else {}
        elif not isinstance(stated, numbers.Real) or not 0 < float(stated) < math.inf:
            raise ConfigError(f"{self.name}: `row_bytes` must be a number above 0, not {stated!r}.")
        else:
            rest = float(stated) - sum(_fixed_size(field.type) or 0 for field in every)
            sizes |= dict.fromkeys(varying, max(rest, 0) / max(len(varying), 1))
        self._set_sizes({name: size or 0.0 for name, size in sizes.items()})
        if isinstance(stated, numbers.Real) and len(self.schema) == len(every):
            self.row_bytes = max(self.row_bytes, float(stated))

    def _sampled_sizes(self, names: Sequence[str]) -> dict[str, float]:
        filled = np.flatnonzero(self._own_blocks)
        totals, count, failure = dict.fromkeys(names, 0), 0, None
        for block in filled[evenly_spaced(len(filled), _SAMPLE_BLOCKS)].tolist():
            rows = np.arange(min(int(self._own_blocks[block]), _SAMPLE_ROWS))
            try:
                found = self._read_block(block, rows, names)
            except ConfigError:
                raise
            except Exception as error:  # A bad block is reported with its rows, where `on_error` applies.
                failure = error
                continue
            count += len(rows)
            for name, column in found.items():
                totals[name] += (
                    value_bytes([whole(column)]) if isinstance(column, ARROW) else size_in_bytes(column)
                )
        if failure and not count:
            raise DataError(
                f"{self.name}: no block could be read to measure a row. {printable(describe(failure))}"
            ) from failure
        return {name: total / max(count, 1) for name, total in totals.items()}

    def _read_block(self, block: int, rows: Ints, columns: Sequence[str]) -> Columns:
        fields = [self.schema.field(name) for name in columns]
        with self._lock or contextlib.nullcontext():
            returned = self._obj.read(block, rows.copy(), list(columns))
            found = checked_columns(f"read({block}, ...)", returned, fields, len(rows))
            # An object that serves one caller at a time may write its next read into the same memory.
            return {name: _joined([column]) for name, column in found.items()} if self._lock else found

    def read(self, block: int, rows: Ints, columns: Sequence[str]) -> Stored:
        if not self.direct:
            return Stored(self._read_block(block, rows, columns))
        # The object is always asked for ascending, distinct rows of one of its blocks.
        distinct, back = np.unique(rows, return_inverse=True)
        pieces: list[Columns] = []
        errors: dict[int, Exception] = {}
        for own, at in groups_of(locate(self._starts, distinct)):
            pieces += self._read_apart(own, distinct[at], columns, errors)
        faults = {at: errors[row] for at, row in enumerate(rows.tolist()) if row in errors} if errors else {}
        if not pieces:
            return Stored({}, faults)
        if errors:
            back = np.maximum(np.cumsum(~np.isin(distinct, list(errors))) - 1, 0)[back]
        found = {name: take_rows(_joined([piece[name] for piece in pieces]), back) for name in columns}
        return Stored(found, faults)

    def _read_apart(
        self, block: int, rows: Ints, columns: Sequence[str], errors: dict[int, Exception]
    ) -> list[Columns]:
        """Reads rows in halves until each failure is traced to one row, which is noted in `errors`."""
        try:
            return [self._read_block(block, rows - self._starts[block], columns)]
        except (ConfigError, BadReturnError):
            raise
        except Exception as error:
            if len(rows) == 1:
                errors[int(rows[0])] = error
                return []
        halves = np.array_split(rows, 2)
        return [piece for half in halves for piece in self._read_apart(block, half, columns, errors)]

    def place(self, row: int) -> str:
        block = int(locate(self._starts, np.array([row]))[0])
        return f"{self.name}, block {block}, row {row - self._starts[block]}"

    def cache_key(self) -> str:
        return digest(self.fingerprint, self.name)


def _joined(pieces: Sequence[Column]) -> Column:
    """Returns a copy of the pieces, one after another."""
    if isinstance(pieces[0], list):
        return [value for piece in pieces for value in piece]
    return pa.concat_arrays(pieces)


def _fixed_size(kind: pa.DataType) -> int | None:
    return None if pa.types.is_null(kind) else fixed_size(kind)


def _schema(name: str, schema: object, columns: Sequence[str] | None) -> pa.Schema:
    if not isinstance(schema, pa.Schema) or len(set(schema.names)) < len(schema):
        raise ConfigError(
            f"{name}: `schema` must be a pyarrow schema with distinct names, such as "
            'pa.schema({"x": pa.float32()}).'
        )
    chosen = chosen_columns(columns, schema.names, name)
    return pa.schema((column, plain_type(schema.field(column).type)) for column in chosen)


def _blocks(name: str, given: Any) -> Ints:
    wrong = f"{name}: `blocks` must be a list with the number of rows in each block, such as [1000, 250]."
    if not hasattr(given, "__len__"):
        raise ConfigError(wrong)
    if len(given) > MOST_BLOCKS:
        raise ConfigError(f"{name}: it has more than the limit of {MOST_BLOCKS:,} blocks. Join small ones.")
    try:
        blocks = np.asarray(given if len(given) else np.zeros(0, np.int64))
    except ValueError:
        raise ConfigError(wrong) from None
    if blocks.ndim != 1 or blocks.dtype.kind not in "iu" or (blocks < 0).any():
        raise ConfigError(wrong)
    if blocks.sum(dtype=float) > MOST_ROWS:
        raise ConfigError(f"{name}: it has more than the limit of {MOST_ROWS:,} rows.")
    return blocks.astype(np.int64)


class StoredArraysSource(CustomSource):
    """For Stoker's own objects, which also know where their rows lie and when their files last changed."""

    def place(self, row: int) -> str:
        return self._obj.place(row)

    def cache_key(self) -> str:
        return digest(self.fingerprint, self._obj.cache_key())

    def release(self) -> None:
        self._obj.release()
