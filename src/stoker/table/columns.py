"""Columns, and the dotted names of those inside structs.

A column has one entry for each row, and is of one of four kinds:

- dense: a NumPy array, whose first axis is the rows;
- Arrow: a pyarrow array of any type, chunked or not;
- objects: a list of Python objects;
- struct: a dict of columns, such as a part of a `zip`. Steps call its members `"outer.inner"`.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stoker.core.errors import missing_column
from stoker.core.keys import Ints

Column: TypeAlias = "NDArray[Any] | pa.Array | pa.ChunkedArray | list[Any] | Columns"
Columns: TypeAlias = dict[str, "Column"]

ARROW = (pa.Array, pa.ChunkedArray)
#: NumPy has no bfloat16. Arrays of this dtype hold its bits, and become torch.bfloat16 in a batch.
BFLOAT16 = np.dtype([("bfloat16", np.uint16)])
_MUTABLE = frozenset({list, tuple, dict, set, bytearray, np.ndarray})


class NeedsBatch(BaseException):
    """Some rows differ so that their columns or types would depend on which of them are taken together.

    Conversions raise it when called with `strict`. The engine then goes on a batch at a time, so that what a
    batch holds never depends on the size of tasks. It is no `Exception`, since it is no fault of any row.
    """


def require_alike(forms: Iterable[object], strict: bool) -> None:
    if strict and len(set(forms)) > 1:
        raise NeedsBatch


def row_count(column: Column) -> int:
    return row_count(next(iter(column.values()))) if isinstance(column, dict) else len(column)


def take_rows(column: Any, rows: Ints | slice) -> Any:
    """Returns some rows of a column, as a column of the same kind. A slice gives views."""
    if isinstance(column, dict):
        return {name: take_rows(member, rows) for name, member in column.items()}
    if isinstance(column, np.ndarray) or isinstance(rows, slice):
        return column[rows]
    if isinstance(column, list):
        return [column[row] for row in rows.tolist()]
    return column.take(arrow_numbers(rows))


def own_copy(value: Any) -> Any:
    """Copies a stored value's containers and arrays, so that a function may change what it is given."""
    kind = type(value)
    if kind is list or kind is tuple:
        return kind(map(own_copy, value)) if _MUTABLE.intersection(map(type, value)) else kind(value)
    if kind is dict:
        return {name: own_copy(member) for name, member in value.items()}
    return value.copy() if kind in _MUTABLE else value


def writable(values: NDArray[Any]) -> NDArray[Any]:
    return values if values.flags.writeable else values.copy()


def arrow_numbers(values: NDArray[Any]) -> pa.Array:
    """A view of a 1-D array of numbers. `pyarrow.array` would import pandas, which takes up to seconds."""
    buffers = [None, pa.py_buffer(np.ascontiguousarray(values))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def size_in_bytes(column: Any) -> int:
    """The memory that a column or any value in one holds. Long lists are sampled."""
    if isinstance(column, (np.ndarray, *ARROW)):
        return column.nbytes
    if isinstance(column, dict):
        return sum([v.nbytes if type(v) is np.ndarray else size_in_bytes(v) for v in column.values()])
    if isinstance(column, list | tuple):
        sample: Sequence[Any] = column[:: len(column) // 64 + 1]
        measure = sys.getsizeof if set(map(type, sample)) <= {str, bytes} else size_in_bytes
        return 8 * len(column) + sum(map(measure, sample)) * len(column) // max(len(sample), 1)
    size = getattr(column, "nbytes", None)
    if isinstance(size, int):
        return size
    return 4 * column.width * column.height if hasattr(column, "getbands") else sys.getsizeof(column)


def members(column: Any) -> Columns | None:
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


def selected(source: Columns, name: str, target: Columns) -> Columns:
    """Adds a column of `source` to `target`, inside the same structs as there, and returns the result."""
    for outer, inner, rest in () if name in source else _outer(source, name):
        if find_column(inner, rest) is not None:
            return target | {outer: selected(inner, rest, {**(members(target.get(outer)) or {})})}
    target[name] = source[name]
    return target


def pruned(columns: Columns) -> Columns:
    """Returns the columns without the structs that have no members left."""
    inner = {name: pruned(column) if isinstance(column, dict) else column for name, column in columns.items()}
    return {name: column for name, column in inner.items() if not isinstance(column, dict) or column}


def dotted(outer: str, inner: object) -> str:
    return f"{outer}.{inner}" if outer else str(inner)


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
