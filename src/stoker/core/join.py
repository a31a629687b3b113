"""Puts pieces of a column end to end, whatever form each piece has."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from stoker.core.columns import ARROW, Column, Marked, row_count
from stoker.core.dense import common_dtype
from stoker.core.flat import Flat, join_arrays, unpacked
from stoker.core.values import Loose, python_values


def join(pieces: Sequence[Column]) -> Column:
    """Also joins dicts of columns. A piece that lacks one of them gets None there."""
    if len(pieces) == 1:
        return pieces[0]
    pieces = [unpacked(piece) for piece in pieces]
    if any(isinstance(piece, dict) for piece in pieces) and all(map(_is_struct_or_nothing, pieces)):
        names = dict.fromkeys(name for piece in pieces if isinstance(piece, dict) for name in piece)
        return {name: join([_member(piece, name) for piece in pieces]) for name in names}
    if all(isinstance(piece, np.ndarray) for piece in pieces):
        if len({piece.shape[1:] for piece in pieces}) == 1:
            return np.concatenate(pieces, dtype=common_dtype(pieces), casting="unsafe")
        return [row for piece in pieces for row in piece]
    marks = [piece for piece in pieces if isinstance(piece, Marked) and not isinstance(piece, Loose)]
    if marks:
        inner = [piece.column if type(piece) is type(marks[0]) else piece for piece in pieces]
        return replace(marks[0], column=join(inner))
    if all(isinstance(piece, (np.ndarray, *ARROW)) for piece in pieces):
        try:
            return join_arrays([Flat(p).arrow() if isinstance(p, np.ndarray) else p for p in pieces])
        except pa.ArrowException:
            pass
    values = [value for piece in pieces for value in python_values(piece)]
    loose = next((piece for piece in pieces if isinstance(piece, Loose)), None)
    if loose and all(value is None or type(value) in (bool, int, float) for value in values):
        wide = any(getattr(piece, "dtype", None) == np.float64 for piece in pieces)
        return Loose(values, "float64" if wide else loose.float_dtype)
    return values


def _is_struct_or_nothing(piece: Column) -> bool:
    return isinstance(piece, dict) or (
        isinstance(piece, Loose) and not any(v is not None for v in piece.column)
    )


def _member(piece: Column, name: str) -> Column:
    if isinstance(piece, dict) and name in piece:
        return piece[name]
    return Loose([None] * (row_count(piece) if len(piece) else 0))
