"""What every conversion of a column has, and the conversions that reach into lists and structs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from stoker.core.errors import DataError, quoted
from stoker.sources.tables.arrays import flags_of, validity_of
from stoker.storage import File
from stoker.table.columns import Column
from stoker.table.flat import list_items


@dataclass(frozen=True)
class Origin:
    """Leads from a value that is being converted back to the row that holds it."""

    column: str
    faults: dict[int, Exception]
    #: Gives the file that a row is stored in, if there is one.
    file_of_row: Callable[[int], File | None]
    #: Gives the row of a value. Inside lists, a row has many.
    row_of: Callable[[int], int] = int

    def fail(self, index: int, problem: str) -> None:
        error = DataError(f"column {quoted([self.column])} {problem}")
        self.faults.setdefault(self.row_of(index), error)

    def as_stored(self) -> str:
        """Returns the end of a message that offers to turn the conversion off."""
        return f'pass types={{{quoted([self.column])}: "stored"}} to get the column as it is stored.'


class ColumnConversion(ABC):
    """Subclasses are frozen dataclasses, so that those of different files can be compared."""

    @abstractmethod
    def type(self, stored: pa.DataType) -> pa.DataType:
        """Returns the type of the result. Python objects have the null type."""

    @abstractmethod
    def __call__(self, array: pa.Array, origin: Origin) -> Column:
        """Converts an array of a plain type. A value that cannot be converted fails its row."""

    def walk(self) -> Iterator[ColumnConversion]:
        yield self


@dataclass(frozen=True)
class InLists(ColumnConversion):
    items: ColumnConversion

    def type(self, stored: pa.DataType) -> pa.DataType:
        inner = self.items.type(stored.value_type)
        if _holds_objects(inner):
            return pa.null()
        return (
            pa.list_(inner, stored.list_size) if pa.types.is_fixed_size_list(stored) else pa.large_list(inner)
        )

    def __call__(self, array: pa.Array, origin: Origin) -> Column:
        stored, offsets = list_items(array)

        def row_of(index: int) -> int:
            return origin.row_of(int(np.searchsorted(offsets, index, "right")) - 1)

        items = self.items(stored, Origin(origin.column, origin.faults, origin.file_of_row, row_of))
        if isinstance(items, pa.Array):
            buffers = [validity_of(array)]
            buffers += [] if pa.types.is_fixed_size_list(array.type) else [pa.py_buffer(offsets)]
            return pa.Array.from_buffers(self.type(array.type), len(array), buffers, children=[items])
        values = _objects(items, stored)
        return _with_nulls([values[start:stop] for start, stop in pairwise(offsets.tolist())], array)

    def walk(self) -> Iterator[ColumnConversion]:
        yield from self.items.walk()


@dataclass(frozen=True)
class InStructs(ColumnConversion):
    members: tuple[tuple[str, ColumnConversion], ...]

    def type(self, stored: pa.DataType) -> pa.DataType:
        types = {field.name: field.type for field in stored}
        return pa.struct(types | {name: inner.type(types[name]) for name, inner in self.members})

    def __call__(self, array: pa.Array, origin: Origin) -> Column:
        members = dict(zip(array.type.names, array.flatten(), strict=True))
        members |= {name: inner(members[name], origin) for name, inner in self.members}
        if not all(isinstance(member, pa.Array) for member in members.values()):
            return members
        children = list(members.values())
        return pa.Array.from_buffers(
            self.type(array.type), len(array), [validity_of(array)], children=children
        )

    def walk(self) -> Iterator[ColumnConversion]:
        for _, inner in self.members:
            yield from inner.walk()


def _holds_objects(kind: pa.DataType) -> bool:
    return pa.types.is_null(kind) or (pa.types.is_struct(kind) and any(_holds_objects(f.type) for f in kind))


def _objects(column: Any, stored: pa.Array) -> list[Any]:
    if not isinstance(column, dict):
        return column if isinstance(column, list) else column.to_pylist()
    members = map(_objects, column.values(), stored.flatten())
    return _with_nulls([dict(zip(column, row, strict=True)) for row in zip(*members, strict=True)], stored)


def _with_nulls(values: list[Any], stored: pa.Array) -> list[Any]:
    for index in np.flatnonzero(flags_of(stored.is_null())).tolist() if stored.null_count else ():
        values[index] = None
    return values
