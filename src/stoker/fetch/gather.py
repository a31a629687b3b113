"""Takes rows out of several pieces at once: the copy that turns a window into batches."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from itertools import starmap
from typing import Any, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stoker.core.buffers import Buffers
from stoker.core.keys import Ints
from stoker.core.native import native_module
from stoker.core.ranges import bounds_of
from stoker.table.columns import Column, Columns, own_copy, take_rows, writable
from stoker.table.flat import Flat, flatten, unpacked
from stoker.table.join import join

Gatherer = getattr(native_module("rows"), "Gatherer", None)

#: A column's name, after those of the structs around it.
Path = tuple[str, ...]
#: Rows of one block, each column converted once: to an array or a `Flat` where its type allows.
Piece = dict[Path, "Flat | Column"]


def piece_of(columns: Columns) -> Piece:
    return dict(_leaves((), columns))


def _leaves(path: Path, column: Column) -> Iterator[tuple[Path, Flat | Column]]:
    if isinstance(column, np.ndarray):
        yield path, np.ascontiguousarray(column)
    elif isinstance(column := column if isinstance(column, dict) else unpacked(column), dict):
        for name, member in column.items():
            yield from _leaves((*path, name), member)
    else:
        yield path, (isinstance(column, pa.Array) and flatten(column)) or column


def take_ownership(piece: Piece) -> None:
    """Makes the lists of a piece writable where their memory is, so that a batch of them needs no copy.

    Nothing else may use that memory.
    """
    for column in piece.values():
        if isinstance(column, Flat) and column.offsets is not None and column.type is None:
            with contextlib.suppress(ValueError):
                column.values.flags.writeable = True


def columns_of(piece: Piece, *, for_batches: bool = False) -> Columns:
    """With `for_batches`, no step will see the columns, so lists of one size may become one array."""
    columns: Columns = {}
    for path, column in piece.items():
        inner: Any = columns
        for name in path[:-1]:
            inner = inner.setdefault(name, {})
        if isinstance(column, Flat):
            column = (_even(column) if for_batches else column).column()
        inner[path[-1]] = column
    return columns


def _even(flat: Flat) -> Flat:
    if flat.offsets is None or flat.valid is not None or flat.type is not None or len(flat.offsets) < 2:
        return flat
    sizes = np.diff(flat.offsets)
    if sizes.min() < sizes.max():
        return flat
    return Flat(flat.values.reshape(len(sizes), sizes[0], *flat.values.shape[1:]))


def _form(column: Flat | Column | None) -> object:
    if isinstance(column, np.ndarray) and not column.dtype.hasobject:
        return column.dtype, column.shape[1:], True, None
    if not isinstance(column, Flat):
        return None
    return column.values.dtype, column.values.shape[1:], column.offsets is None, column.type


class Pieces:
    """Flat columns are gathered natively, in one call. The others are joined once, then indexed."""

    def __init__(self, pieces: Sequence[Piece], sizes: Sequence[int]) -> None:
        self._paths = list(dict.fromkeys(path for piece in pieces for path in piece))
        self._starts = bounds_of(np.array(sizes))
        self._native: Any = Gatherer(sizes) if Gatherer is not None else None
        #: The row shape and dtype of each array that is gathered, and which of them have offsets.
        self._forms: list[tuple[tuple[int, ...], np.dtype[Any]]] = []
        self._varying: list[int] = []
        #: Each flat column's path, its array, whether its validity follows that, and its Arrow type.
        self._columns: list[tuple[Path, int, bool, pa.DataType | None]] = []
        self._joined: dict[Path, Column] = {}
        for path in self._paths:
            parts: list[Any] = [piece.get(path) for piece in pieces]
            forms = set(map(_form, parts))
            if self._native is None or len(forms) > 1 or None in forms:
                filled = (pa.nulls(n) if p is None else p for p, n in zip(parts, sizes, strict=True))
                self._joined[path] = join([p.column() if isinstance(p, Flat) else p for p in filled])
            elif all(isinstance(part, np.ndarray) for part in parts):
                self._columns.append((path, len(self._forms), False, None))
                self._add(parts, [])
            else:
                self._add_flat(path, [p if isinstance(p, Flat) else Flat(p) for p in parts], sizes)
        self._pieces = () if self._joined else pieces

    def _add(self, values: list[NDArray[Any]], offsets: list[Ints]) -> None:
        self._native.add(values, offsets)
        self._varying += [len(self._forms)] * bool(offsets)
        self._forms.append((values[0].shape[1:], values[0].dtype))

    def _add_flat(self, path: Path, parts: list[Flat], sizes: Sequence[int]) -> None:
        nullable = any(part.valid is not None for part in parts)
        self._columns.append((path, len(self._forms), nullable, parts[0].type))
        self._add([p.values for p in parts], [p.offsets for p in parts if p.offsets is not None])
        if nullable:
            masks = zip(parts, sizes, strict=True)
            self._add([np.ones(n, bool) if p.valid is None else p.valid for p, n in masks], [])

    def view(self, piece: int, rows: slice) -> Piece | None:
        """Neighbouring rows without a copy, unless some column had to be joined."""
        if not self._pieces:
            return None
        return {path: cast(Any, column)[rows] for path, column in self._pieces[piece].items()}

    def take(self, piece: Ints, slot: Ints, buffers: Buffers, *, together: bool = False) -> Piece:
        """New copies of some rows. With `together`, all columns share one buffer."""
        taken: Piece = dict.fromkeys(self._paths)
        if self._joined:
            rows = self._starts[piece] + slot
            for path, column in self._joined.items():
                # A row may be drawn again, as by `weights` or `refill`.
                some = take_rows(column, rows)
                taken[path] = own_copy(some) if isinstance(some, list) else some
        if not self._forms:
            return taken
        offsets = {at: self._native.offsets(at, piece, slot) for at in self._varying}
        shapes = [((len(slot), *shape), dtype) for shape, dtype in self._forms]
        for at, ends in offsets.items():
            shapes[at] = ((int(ends[-1]), *self._forms[at][0]), self._forms[at][1])
        arrays = _carve(shapes, buffers) if together else list(starmap(buffers.empty, shapes))
        self._native.gather(piece, slot, arrays)
        for path, at, nullable, kind in self._columns:
            valid = arrays[at + 1] if nullable and not arrays[at + 1].all() else None
            plain = valid is None and kind is None and at not in offsets
            taken[path] = arrays[at] if plain else Flat(arrays[at], offsets.get(at), valid, kind)
        return taken


def take_ranges(parts: Sequence[Flat], part: Ints, slot: Ints, buffers: Buffers) -> tuple[NDArray[Any], Ints]:
    """Rows of varying length, from `parts` of one type, end to end in a writable array, and their offsets."""
    sizes = [len(each.offsets) - 1 for each in parts if each.offsets is not None]
    taken = Pieces([{(): each} for each in parts], sizes).take(part, slot, buffers)[()]
    flat: Any = taken if isinstance(taken, Flat) else flatten(taken)
    return writable(flat.values), flat.offsets


def _carve(shapes: list[tuple[tuple[int, ...], np.dtype[Any]]], buffers: Buffers) -> list[NDArray[Any]]:
    sizes = [-(-math.prod(shape) * dtype.itemsize // 64) * 64 for shape, dtype in shapes]
    starts = bounds_of(np.array(sizes)).tolist()
    memory = buffers.empty((starts[-1],), np.uint8)
    return [np.ndarray(shape, dtype, memory, at) for (shape, dtype), at in zip(shapes, starts, strict=False)]
