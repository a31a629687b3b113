"""Takes rows out of several pieces at once: the copy that turns a window into batches."""

from __future__ import annotations

import importlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stoker.core.buffers import BufferPool
from stoker.core.columns import Column, Columns, size_in_bytes, take_rows
from stoker.core.flat import Flat, flatten, unpacked
from stoker.core.join import join
from stoker.core.keys import Ints
from stoker.plan.layout import bounds_of

Gatherer: Any
try:
    Gatherer = importlib.import_module("stoker._rows").Gatherer
except ImportError:
    Gatherer = None

#: A column's name, after those of the structs around it.
Path = tuple[str, ...]
#: Rows of one block, each column converted once: to a `Flat` where its type allows.
Piece = dict[Path, Flat | Column]


def piece_of(columns: Columns) -> Piece:
    return dict(_leaves((), unpacked(columns)))


def _leaves(path: Path, column: Column) -> Iterator[tuple[Path, Flat | Column]]:
    if isinstance(column, dict):
        for name, member in column.items():
            yield from _leaves((*path, name), member)
    elif isinstance(column, np.ndarray) and not column.dtype.hasobject:
        yield path, Flat(np.ascontiguousarray(column))
    else:
        yield path, (isinstance(column, pa.Array) and flatten(column)) or column


def columns_of(piece: Piece) -> Columns:
    columns: Columns = {}
    for path, column in piece.items():
        inner = columns
        for name in path[:-1]:
            inner = inner.setdefault(name, {})
        inner[path[-1]] = _column(column)
    return columns


def _column(column: Flat | Column) -> Column:
    return column.column() if isinstance(column, Flat) else column


def piece_bytes(piece: Piece) -> int:
    return sum(
        column.values.nbytes + (0 if column.offsets is None else column.offsets.nbytes)
        if isinstance(column, Flat)
        else size_in_bytes(column)
        for column in piece.values()
    )


def _form(column: Flat | Column | None) -> object:
    if not isinstance(column, Flat):
        return None
    return column.values.dtype, column.values.shape[1:], column.offsets is None, column.type


class Pieces:
    """Flat columns are gathered natively, in one call. The others are joined once, then indexed."""

    def __init__(self, pieces: Sequence[Piece], sizes: Sequence[int]) -> None:
        self._paths = list(dict.fromkeys(path for piece in pieces for path in piece))
        self._starts = bounds_of(np.array(sizes))
        self._native = Gatherer(sizes) if Gatherer is not None else None
        #: One piece of each native column, as a model. A column's validity follows it as one more.
        self._models: dict[Path, Flat] = {}
        self._joined: dict[Path, Column] = {}
        for path in self._paths:
            parts = [piece.get(path) for piece in pieces]
            forms = set(map(_form, parts))
            if self._native is not None and len(forms) == 1 and None not in forms:
                self._add_native(path, parts, sizes)  # type: ignore[arg-type]
            else:
                filled = zip(parts, sizes, strict=True)
                self._joined[path] = join([pa.nulls(n) if p is None else _column(p) for p, n in filled])

    def _add_native(self, path: Path, parts: list[Flat], sizes: Sequence[int]) -> None:
        assert self._native is not None
        self._native.add([p.values for p in parts], [p.offsets for p in parts if p.offsets is not None])
        self._models[path] = next((part for part in parts if part.valid is not None), parts[0])
        if self._models[path].valid is not None:
            masks = zip(parts, sizes, strict=True)
            self._native.add([np.ones(n, bool) if p.valid is None else p.valid for p, n in masks], [])

    def take(self, piece: Ints, slot: Ints, buffers: BufferPool, *, together: bool = False) -> Piece:
        """New copies of some rows. With `together`, all columns share one buffer."""
        taken: Piece = dict.fromkeys(self._paths)
        if self._joined:
            rows = self._starts[piece] + slot
            taken.update({path: take_rows(column, rows) for path, column in self._joined.items()})
        if not self._models:
            return taken
        assert self._native is not None
        shapes: list[tuple[tuple[int, ...], np.dtype[Any]]] = []
        offsets: dict[Path, Ints] = {}
        for path, model in self._models.items():
            count = len(slot)
            if model.offsets is not None:
                offsets[path] = self._native.offsets(len(shapes), piece, slot)
                count = int(offsets[path][-1])
            shapes.append(((count, *model.values.shape[1:]), model.values.dtype))
            if model.valid is not None:
                shapes.append(((len(slot),), model.valid.dtype))
        arrays = _carve(shapes, buffers) if together else [buffers.empty(*shape) for shape in shapes]
        self._native.gather(piece, slot, arrays)
        filled = iter(arrays)
        for path, model in self._models.items():
            flat = Flat(next(filled), offsets.get(path), None, model.type)
            if model.valid is not None and not (valid := next(filled)).all():
                flat = replace(flat, valid=valid)
            taken[path] = flat
        return taken


def take_ranges(
    parts: Sequence[Flat], part: Ints, slot: Ints, buffers: BufferPool
) -> tuple[NDArray[Any], Ints]:
    """Rows of varying length, from `parts` of one type, end to end in a writable array, and their offsets."""
    sizes = [len(each.offsets) - 1 for each in parts if each.offsets is not None]
    taken = Pieces([{(): each} for each in parts], sizes).take(part, slot, buffers)[()]
    flat = taken if isinstance(taken, Flat) else flatten(taken)
    assert flat is not None
    assert flat.offsets is not None
    return flat.values if flat.values.flags.writeable else flat.values.copy(), flat.offsets


def _carve(shapes: list[tuple[tuple[int, ...], np.dtype[Any]]], buffers: BufferPool) -> list[NDArray[Any]]:
    sizes = [-(-math.prod(shape) * dtype.itemsize // 64) * 64 for shape, dtype in shapes]
    starts = bounds_of(np.array(sizes)).tolist()
    memory = buffers.empty((starts[-1],), np.uint8)
    return [np.ndarray(shape, dtype, memory, at) for (shape, dtype), at in zip(shapes, starts, strict=False)]
