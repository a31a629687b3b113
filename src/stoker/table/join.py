"""Puts pieces of a column end to end, whatever form each piece has."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from stoker.table.columns import ARROW, Column, Marked, row_count
from stoker.table.flat import Flat, flatten, join_arrays, unpacked
from stoker.table.values import Loose, python_values


def join(pieces: Sequence[Column]) -> Column:
    """Also joins dicts of columns. A piece that lacks one of them gets None there."""
    if len(pieces) == 1:
        return pieces[0]
    pieces = [unpacked(piece) for piece in pieces]
    if any(isinstance(piece, dict) for piece in pieces) and all(map(_is_struct_or_nothing, pieces)):
        names = dict.fromkeys(name for piece in pieces if isinstance(piece, dict) for name in piece)
        return {name: join([_member(piece, name) for piece in pieces]) for name in names}
    if all(isinstance(piece, np.ndarray) for piece in pieces):
        if len({(piece.shape[1:], piece.dtype) for piece in pieces}) == 1:
            return np.concatenate(pieces)
        # Rows that differ stay apart, so that a batch's type follows from its own rows alone.
        if any(piece.ndim > 1 or piece.dtype.kind not in "biuf" for piece in pieces):
            return [row for piece in pieces for row in piece]
    marks = [piece for piece in pieces if isinstance(piece, Marked) and not isinstance(piece, Loose)]
    if marks:
        inner = [piece.column if type(piece) is type(marks[0]) else piece for piece in pieces]
        return replace(marks[0], column=join(inner))
    kinds = set(map(_number_type, pieces))
    if None not in kinds and (len(kinds) > 1 or "loose" in kinds):
        floating = (piece for piece in pieces if isinstance(piece, Loose) and piece.floating)
        return replace(next(floating, Loose([])), column=[n for piece in pieces for n in _numbers(piece)])
    if all(isinstance(piece, (np.ndarray, *ARROW)) for piece in pieces):
        try:
            return join_arrays([Flat(p).arrow() if isinstance(p, np.ndarray) else p for p in pieces])
        except pa.ArrowException:
            pass
    return [value for piece in pieces for value in python_values(piece)]


def _number_type(piece: Column) -> str | None:
    """Names the type of a piece that holds a plain number in each row."""
    if isinstance(piece, pa.Array) and pa.types.is_primitive(piece.type) and (flat := flatten(piece)):
        piece = None if flat.type else flat.values
    if isinstance(piece, np.ndarray) and piece.ndim == 1 and piece.dtype.kind in "biuf":
        return piece.dtype.name
    return "loose" if isinstance(piece, Loose) else None


def _numbers(piece: Column) -> list[Any]:
    """Each row's number in its own type, or None."""
    if isinstance(piece, Loose):
        return piece.typed()
    flat = flatten(piece) if isinstance(piece, pa.Array) else Flat(piece)
    assert flat is not None
    if flat.valid is None:
        return list(flat.values)
    return [value if valid else None for value, valid in zip(flat.values, flat.valid, strict=True)]


def _is_struct_or_nothing(piece: Column) -> bool:
    return isinstance(piece, dict) or (isinstance(piece, Loose) and all(v is None for v in piece.column))


def _member(piece: Column, name: str) -> Column:
    if isinstance(piece, dict) and name in piece:
        return piece[name]
    return Loose([None] * (row_count(piece) if len(piece) else 0))
