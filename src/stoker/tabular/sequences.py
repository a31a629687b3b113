"""`Dataset.sequences`: a source that tells where each sequence starts, and a step that cuts it out.

Sequences overlap, so a shuffle window holds each stored row once, and only a task's own are copied out.
"""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np
import pyarrow as pa

from stoker.core.buffers import read_buffers
from stoker.core.doubts import Doubt, warn_of
from stoker.core.errors import ConfigError, quoted
from stoker.core.keys import Ints, KeyParts
from stoker.graph.chain import Leaf, Step, refuse_random
from stoker.graph.node import Node
from stoker.graph.subset import Subset
from stoker.graph.task import Op
from stoker.protocols.transform import Context, Names, Transform, Types, Wanted
from stoker.sources.tables.arrays import groups_of
from stoker.table.columns import Column, own_copy, require_column, take_rows
from stoker.table.join import join
from stoker.table.table import Table
from stoker.tabular.sequence_source import NAME, START, STRETCH, SequenceSource, has_costly_step


def sequences(node: Node, length: int, stride: int, by: str | None) -> Node:
    for option, value in (("length", length), ("stride", stride)):
        if not isinstance(value, numbers.Integral) or isinstance(value, bool) or not 1 <= value < 2**31:
            raise ConfigError(f"{NAME}: {option}={value!r} must be a whole number from 1 to {2**31 - 1:,}.")
    if by is not None:
        if not isinstance(by, str):
            raise ConfigError(f'{NAME}: by= takes the name of one column, as in by="series".')
        require_column(node.names, by, NAME)
    refuse_random(node, NAME)
    for step in (each.step for each in node.walk() if isinstance(each, Step)):
        if step.batch == "pads":
            raise ConfigError(
                f"{NAME} cannot follow {step.name}, which works on batches. Call it afterwards."
            )
    if any(isinstance(each, Subset) and each.scattered for each in node.walk()):
        assumed = "it follows a split() that picks rows at random, so each sequence has gaps in it."
        remedy = (
            "Divide the rows with take(range(start, stop)), or keep each series whole with split(group=)."
        )
        warn_of([Doubt(NAME, assumed, remedy)])
    options = [str(length), *[f"stride={stride}"] * (stride != 1), *[f"by={quoted([by])}"] * (by is not None)]
    leaf = _Starts(SequenceSource(node, int(length), int(stride), by))
    leaf.scans = by is not None or has_costly_step(node) or not node.length_is_known()
    return Step(leaf, CutOut(f"sequences({', '.join(options)})", int(length), node.names, node.types))


class _Starts(Leaf):
    source: SequenceSource

    def bind(self, wanted: Wanted) -> Op | None:
        self.source = self.source.narrowed(wanted)
        return super().bind(None)

    def read_bytes(self) -> float:
        return self.source.sequence_bytes


class CutOut(Transform):
    # It runs where the rows were read, so that no whole stretch is sent to a worker process.
    stage = "storage"

    def __init__(self, name: str, length: int, names: Names, types: Types) -> None:
        self.name, self.length, self._names, self._types = name, length, names, types

    def apply(self, table: Table, context: Context) -> list[Table]:
        columns = table.named_columns(self.name)
        stretches, starts = list(columns[STRETCH]), np.asarray(columns[START])
        context.lost = dict.fromkeys(np.flatnonzero(starts < 0).tolist())
        kept = context.kept()
        stretches, starts = take_rows(stretches, kept), starts[kept]
        if not stretches:
            return []
        places = [at for _, at in groups_of(np.fromiter(map(id, stretches), np.int64, len(stretches)))]
        parts = [stretches[at[0]].columns for at in places]
        return [Table(self._gathered(parts, places, starts, context), table.slots[kept])]

    def _gathered(self, parts: list[Any], places: list[Ints], starts: Ints, context: Context) -> Any:
        """Takes one column of each stretch, and the places of the sequences that start in that stretch."""
        first = parts[0]
        if all(isinstance(part, dict) and part.keys() == first.keys() for part in parts):
            return {name: self._gathered([p[name] for p in parts], places, starts, context) for name in first}
        forms = {(part.dtype, part.shape[1:]) if isinstance(part, np.ndarray) else None for part in parts}
        if None in forms or len(forms) > 1:
            pieces = [self._cut(part, starts[at]) for part, at in zip(parts, places, strict=True)]
            return take_rows(join(pieces, strict=context.strict), np.argsort(np.concatenate(places)))
        result = read_buffers.empty((len(starts), self.length, *first.shape[1:]), first.dtype)
        for part, at in zip(parts, places, strict=True):
            result[at] = self._cut(part, starts[at])
        return result

    def _cut(self, column: Column, starts: Ints) -> Any:
        if isinstance(column, dict):
            return {name: self._cut(member, starts) for name, member in column.items()}
        if isinstance(column, np.ndarray):
            shape = (len(column) - self.length + 1, self.length, *column.shape[1:])
            return np.ndarray(shape, column.dtype, column, 0, (column.strides[0], *column.strides))[starts]
        if isinstance(column, list):
            return [_stacked(own_copy(column[start : start + self.length])) for start in starts.tolist()]
        items = take_rows(column, (starts[:, None] + np.arange(self.length)).ravel())
        return pa.Array.from_buffers(pa.list_(items.type, self.length), len(starts), [None], children=[items])

    def names_after(self, before: Names) -> Names:
        return self._names

    def needs(self, wanted: Wanted) -> Wanted:
        return wanted

    def types_after(self, before: Types) -> Types:
        plain = {name: kind for name, kind in self._types.items() if not pa.types.is_struct(kind)}
        return {name: pa.list_(kind, self.length) for name, kind in plain.items()}

    def key_parts(self) -> KeyParts:
        return "CutOut", {"length": self.length}


def _stacked(values: list[Any]) -> Any:
    """Arrays of one shape become one array. Anything else stays a list."""
    shapes = {value.shape if isinstance(value, np.ndarray) else None for value in values}
    return np.stack(values) if len(shapes) == 1 and None not in shapes else values
