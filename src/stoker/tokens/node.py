"""The nodes behind `Dataset.pack_tokens`: a source of packed rows, and a step that labels their tokens."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np
import pyarrow as pa

from stoker.caching.node import Cache
from stoker.core.errors import ConfigError, quoted
from stoker.core.keys import KeyParts
from stoker.graph.chain import Leaf, Step, refuse_random
from stoker.graph.node import Node
from stoker.protocols.transform import Context, Names, Transform, Wanted
from stoker.table.columns import Columns, require_column
from stoker.table.dense import dense, jagged
from stoker.table.flat import is_list, simplify
from stoker.tokens import packing
from stoker.tokens.documents import NAME, not_tokens
from stoker.tokens.source import SEGMENT_IDS, PackedSource
from stoker.transforms.lengths import fitting
from stoker.transforms.names import Select

POSITIONS = "positions"
MOST_LENGTH = 1 << 24


def pack_tokens(node: Node, column: str, length: int, pad_value: int) -> Node:
    if not isinstance(column, str) or column in (SEGMENT_IDS, POSITIONS):
        raise ConfigError(f"{NAME} cannot pack a column named {quoted([column])}. Use .rename() first.")
    require_column(node.names, column, NAME)
    if not isinstance(length, numbers.Integral) or isinstance(length, bool) or not 1 <= length <= MOST_LENGTH:
        raise ConfigError(f"{NAME}: length={length!r} must be a whole number from 1 to {MOST_LENGTH:,}.")
    refuse_random(node, NAME)
    for step in (each.step for each in node.walk(lambda n: isinstance(n, Cache)) if isinstance(each, Step)):
        if step.user_code:
            raise ConfigError(
                f"{NAME} needs every document's length before the first batch, so {step.name} would run "
                f"twice. Keep its results: .cache().pack_tokens({quoted([column])}, {length})."
            )
        if step.batch == "pads" and step.column == column:
            raise ConfigError(f"{NAME} does its own padding. Leave out {step.name}.")
    dtype = _token_dtype(column, node.types.get(column))
    pad = fitting(pad_value, dtype, column, NAME)
    source = PackedSource(Step(node, Select((column,))), column, int(length), pad)
    return Step(_Packed(source), Segments(column, int(length)))


def _token_dtype(column: str, stored: pa.DataType | None) -> np.dtype[Any]:
    """The stored type. What a function made has none that holds for all rows, and is int64."""
    if stored is None:
        return np.dtype(np.int64)
    kind = simplify(pa.nulls(0, stored)).type
    if not is_list(kind) or not pa.types.is_integer(kind.value_type):
        raise not_tokens(column, stored)
    empty = dense(pa.nulls(0, kind.value_type))
    assert empty is not None
    return empty.dtype


class _Packed(Leaf):
    """A leaf whose length takes a pass over the documents."""

    scans = True

    def key_parts(self) -> tuple[str, object]:
        return "_Packed", super().key_parts()[1]


class Segments(Transform):
    """Turns the sizes of each row's pieces into a segment and a position for every token."""

    writes = (SEGMENT_IDS, POSITIONS)

    def __init__(self, column: str, length: int) -> None:
        self.name, self.length = f"pack_tokens({quoted([column])}, {length})", length

    def __call__(self, columns: Columns, context: Context) -> Columns:
        pieces = jagged(simplify(columns[SEGMENT_IDS]))
        assert pieces is not None
        labels = {name: context.allocate(name, (self.length,), np.int32) for name in self.writes}
        packing.kernel.label(*pieces, *labels.values())
        return {**columns, **labels}

    def names_after(self, before: Names) -> Names:
        return before and (*before, POSITIONS)

    def needs(self, wanted: Wanted) -> Wanted:
        return None if wanted is None else wanted | {SEGMENT_IDS}

    def key_parts(self) -> KeyParts:
        return "Segments", {"length": self.length}
