"""The steps that finish packed rows. Until then, `segment_ids` holds only the sizes of a row's pieces."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.core.keys import Ints, KeyParts
from stoker.protocols.transform import Context, Names, Transform, Wanted
from stoker.table.columns import Column, Columns
from stoker.table.dense import dense, jagged
from stoker.table.flat import simplify
from stoker.tokens import packing
from stoker.tokens.options import INPUT_IDS, LABELS, POSITION_IDS, POSITIONS, SEGMENT_IDS, PackOptions


def finishing_step(options: PackOptions) -> Transform:
    return CausalInputs(options) if options.style else Segments(options)


def _pieces(columns: Columns) -> tuple[Ints, Ints]:
    pieces = jagged(simplify(columns[SEGMENT_IDS]))
    assert pieces is not None
    return pieces


class Segments(Transform):
    """Gives every token a segment and a position."""

    writes = (SEGMENT_IDS, POSITIONS)

    def __init__(self, options: PackOptions) -> None:
        self.name, self.length = options.name, options.length

    def __call__(self, columns: Columns, context: Context) -> Columns:
        labels = {name: context.allocate(name, (self.length,), np.int32) for name in self.writes}
        packing.kernel.label(*_pieces(columns), *labels.values())
        return {**columns, **labels}

    def names_after(self, before: Names) -> Names:
        return before and (*before, POSITIONS)

    def needs(self, wanted: Wanted) -> Wanted:
        return None if wanted is None else wanted | {SEGMENT_IDS}

    def key_parts(self) -> KeyParts:
        return "Segments", {"length": self.length}


class CausalInputs(Transform):
    """Gives the arguments of a causal model of Transformers."""

    writes = (INPUT_IDS, POSITION_IDS, LABELS)

    def __init__(self, options: PackOptions) -> None:
        self.name, self.length = options.name, options.length
        self._tokens = options.columns[0]
        self._labels = LABELS if LABELS in options.columns else self._tokens
        self._used = frozenset({self._tokens, self._labels, SEGMENT_IDS})

    def __call__(self, columns: Columns, context: Context) -> Columns:
        tokens = _wide(columns[self._tokens])
        targets = tokens if self._labels == self._tokens else _wide(columns[self._labels])
        made = {name: context.allocate(name, (self.length,), np.int64) for name in (POSITION_IDS, LABELS)}
        packing.kernel.label_causal(*_pieces(columns), targets, *made.values())
        return {INPUT_IDS: tokens, **made, **{n: c for n, c in columns.items() if n not in self._used}}

    def names_after(self, before: Names) -> Names:
        return before and (*self.writes, *(name for name in before if name not in self._used))

    def needs(self, wanted: Wanted) -> Wanted:
        return None if wanted is None else wanted | self._used

    def key_parts(self) -> KeyParts:
        return "CausalInputs", {"length": self.length, "tokens": self._tokens, "labels": self._labels}


def _wide(column: Column) -> NDArray[Any]:
    return np.ascontiguousarray(column if isinstance(column, np.ndarray) else dense(column), np.int64)
