"""Columns: how rows travel between a source and a batch.

A column is any of these, with one entry a row:

- a NumPy array, whose first axis is the rows;
- a pyarrow array, chunked or not, of any type;
- a list of Python objects;
- a dict of columns, for a struct or a part of a `zip`. Steps call its members `"outer.inner"`;
- a `Marked` column, which carries an instruction for the making of the batch.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stoker.core.errors import missing_column
from stoker.core.keys import Ints

Column = Any
Columns = dict[str, Column]

ARROW = (pa.Array, pa.ChunkedArray)
#: NumPy has no bfloat16. Arrays of this dtype hold its bits, and become torch.bfloat16 in a batch.
BFLOAT16 = np.dtype([("bfloat16", np.uint16)])
_MUTABLE = frozenset({list, tuple, dict, set, bytearray, np.ndarray})


@dataclass(frozen=True)
class Marked:
    """A column whose final form depends on the batch, as padding to the longest row does."""

    column: Column
    #: Whether a later function sees a row as `finish` leaves it, not as it is in `column`.
    alters_rows: ClassVar[bool] = False
    #: Whether the mark stays on a column that a later `map(merge=True)` leaves alone.
    lasts: ClassVar[bool] = False

    def finish(self, name: str) -> Any:
        """What the batch holds, when `column` is that batch's rows."""
        raise NotImplementedError

    def settled(self) -> Column:
        """What a built-in step works on."""
        return self.column

    def __len__(self) -> int:
        return row_count(self.column)

    def size(self) -> int:
        return size_in_bytes(self.column)


def row_count(column: Column) -> int:
    return row_count(next(iter(column.values()))) if isinstance(column, dict) else len(column)


def take_rows(column: Column, rows: Ints | slice) -> Column:
    """Some rows of a column, or of a dict of columns. A slice gives views."""
    if isinstance(column, np.ndarray):
        return column[rows]
    if isinstance(column, dict):
        return {name: take_rows(member, rows) for name, member in column.items()}
    if isinstance(column, Marked):
        return replace(column, column=take_rows(column.column, rows))
    if isinstance(rows, slice):
        return column[rows]
    if isinstance(column, list):
        return [column[row] for row in rows.tolist()]
    return column.take(arrow_numbers(rows))


def own_copy(value: Any) -> Any:
    """A stored Python value, with new containers and arrays, so that changing it harms no later use."""
    kind = type(value)
    if kind is list or kind is tuple:
        return kind(map(own_copy, value)) if _MUTABLE.intersection(map(type, value)) else kind(value)
    if kind is dict:
        return {name: own_copy(member) for name, member in value.items()}
    return value.copy() if kind in _MUTABLE else value


def arrow_numbers(values: NDArray[Any]) -> pa.Array:
    """A view of a 1-D array of numbers. `pyarrow.array` would import pandas, which takes up to seconds."""
    buffers = [None, pa.py_buffer(np.ascontiguousarray(values))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def size_in_bytes(column: Column) -> int:
    """The memory that a column or any value in one holds. Long lists are sampled."""
    if isinstance(column, (np.ndarray, *ARROW)):
        return column.nbytes
    if isinstance(column, dict):
        return sum(
            [each.nbytes if type(each) is np.ndarray else size_in_bytes(each) for each in column.values()]
        )
    if isinstance(column, Marked):
        return column.size()
    if isinstance(column, list | tuple):
        sample: Sequence[Any] = column[:: len(column) // 64 + 1]
        measure = sys.getsizeof if set(map(type, sample)) <= {str, bytes} else size_in_bytes
        return 8 * len(column) + sum(map(measure, sample)) * len(column) // max(len(sample), 1)
    size = getattr(column, "nbytes", None)
    if isinstance(size, int):
        return size
    if hasattr(column, "getbands"):  # a PIL image
        return 4 * column.width * column.height
    return sys.getsizeof(column)


def members(column: Column) -> Columns | None:
    """The columns inside a struct, or None for any other column."""
    if isinstance(column, dict):
        return column
    if isinstance(column, ARROW) and pa.types.is_struct(column.type) and column.type.num_fields:
        return dict(zip((field.name for field in column.type), column.flatten(), strict=True))
    return None


def _outer(columns: Columns, name: str) -> Iterator[tuple[str, Columns, str]]:
    """Each way to read a dotted name as (a struct of `columns`, its members, the rest of the name)."""
    for at, letter in enumerate(name):
        if letter == "." and (inner := members(columns.get(name[:at]))) is not None:
            yield name[:at], inner, name[at + 1 :]


def find_column(columns: Columns, name: str) -> Column | None:
    if name in columns:
        return columns[name]
    found = (find_column(inner, rest) for _, inner, rest in _outer(columns, name))
    return next((column for column in found if column is not None), None)


def get_column(columns: Columns, name: str, asker: str) -> Column:
    column = find_column(columns, name)
    if column is None:
        raise missing_column(name, dotted_names(columns), asker)
    return column


def with_column(columns: Columns, name: str, column: Column | None) -> Columns:
    """A copy of `columns` with one replaced or added, or with it removed if `column` is None.

    A struct stays when its last member goes, so that another can be added. `pruned` removes it.
    """
    if name not in columns:
        for outer, inner, rest in _outer(columns, name):
            return with_column(columns, outer, with_column(inner, rest, column))
    if column is None:
        return {other: value for other, value in columns.items() if other != name}
    return {**columns, name: column}


def pruned(columns: Columns) -> Columns:
    """Without the structs that have no members left."""
    inner = {name: pruned(column) if isinstance(column, dict) else column for name, column in columns.items()}
    return {name: column for name, column in inner.items() if not isinstance(column, dict) or column}


def dotted_names(columns: Columns) -> Iterator[str]:
    for name, column in columns.items():
        if isinstance(column, dict):
            yield from (f"{name}.{inner}" for inner in dotted_names(column))
        else:
            yield name


def overlaps(a: str, b: str) -> bool:
    """Whether two names are the same column, or one may be a member of the other."""
    return a == b or a.startswith(b + ".") or b.startswith(a + ".")


def require_column(names: Iterable[str] | None, name: str, asker: str) -> None:
    """Refuses a name that cannot be among `names`, if those are known."""
    if names is not None and not (isinstance(name, str) and any(overlaps(name, known) for known in names)):
        raise missing_column(name, names, asker)
