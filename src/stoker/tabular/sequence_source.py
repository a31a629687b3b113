"""The source behind `Dataset.sequences`. Its row is a place in a stretch of another dataset's rows."""

from __future__ import annotations

import contextlib
import copy
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from stoker.batch.deliver import Delivery
from stoker.caching.node import key_of
from stoker.core.doubts import Doubt, warn_of
from stoker.core.errors import ConfigError, quoted
from stoker.core.keys import Ints, digest
from stoker.core.ranges import bounds_of, expand
from stoker.engine.scan import evaluate
from stoker.graph.chain import Step
from stoker.graph.node import Node
from stoker.graph.pipeline import Pipeline
from stoker.protocols.source import Source, Stored
from stoker.protocols.transform import Wanted
from stoker.queries import value_codes
from stoker.sources.tables.files import DIRECT_ROW_BYTES, even_blocks
from stoker.table.columns import Column, Columns, size_in_bytes
from stoker.table.flat import flatten, unpacked

NAME = "sequences()"
#: A sequence is the rows of `STRETCH` from `START` on. The start is -1 if a function dropped one of them.
STRETCH, START = "stretch", "start"
#: Reads run on several threads, and a user's function may not.
_USER_CODE = threading.RLock()
_SAMPLE_ROWS = 8
#: Rows that need no blocks are cut into ones so small that a shuffle window mixes over a hundred.
_BLOCK_BYTES, _MOST_BLOCK_ROWS = 1 << 20, 8192


@dataclass(frozen=True, eq=False)
class SharedRows:
    """The rows that one read made, which all of its sequences share."""

    columns: Columns
    #: Each sequence's share of their size, since the budget counts it once for each.
    nbytes: int


@dataclass(frozen=True)
class _Runs:
    """The runs of rows that no sequence crosses."""

    #: The first row of each run.
    starts: Ints
    #: The number of each run's first sequence, and then the number of all.
    firsts: Ints


class SequenceSource(Source):
    """Nothing is read until `blocks` or `fingerprint` is needed."""

    schema = pa.schema({STRETCH: pa.null(), START: pa.int64()})

    def __init__(self, rows: Node, length: int, stride: int, by: str | None) -> None:
        self._rows, self._length, self._stride, self._by = rows, length, stride, by
        self._wanted: Wanted = None
        self.name, self.classes = rows.describe(), rows.classes

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_pipeline"}

    def narrowed(self, wanted: Wanted) -> SequenceSource:
        """Returns a copy that makes only these columns."""
        source = copy.copy(self)
        source._wanted = wanted
        return source

    @cached_property
    def _pipeline(self) -> Pipeline:
        return Pipeline.of(self._rows, self._wanted, NAME)

    @cached_property
    def _runs(self) -> _Runs:
        starts, recurring = np.zeros(1, np.int64), []
        if self._by is not None:
            codes = value_codes(self._rows, self._by, "sequences(by=)")
            # A bad row stays in the run before it, so that the sequences which hold it are reported.
            good = np.flatnonzero(codes)
            steps = np.diff(codes[good])
            starts = np.append(starts, good[1:][steps != 0])
            # Values are numbered as they first come, so only one that comes back has a lower number.
            recurring = good[1:][steps < 0][:1].tolist()
        sizes = np.diff(starts, append=len(self._rows))
        warn_of(self._doubts(recurring, int(sizes.max())))
        return _Runs(starts, bounds_of(np.maximum((sizes - self._length) // self._stride + 1, 0)))

    def _doubts(self, recurring: list[int], longest_run: int) -> Iterator[Doubt]:
        if recurring:
            assumed = (
                f"row {recurring[0]} goes back to an earlier value of {quoted([self._by])}, and its rows "
                "are not joined to the earlier ones"
                + (", so there is no sequence." if longest_run < self._length else ".")
            )
            yield Doubt(NAME, assumed, "Sort the rows by that column, or give each run a value of its own.")
        elif 0 < longest_run < self._length:
            rows = "the data" if self._by is None else f"the longest run of {quoted([self._by])}"
            assumed = f"there is no sequence of {self._length} rows, since {rows} has only {longest_run}."
            yield Doubt(NAME, assumed, "Pass a smaller length.")

    @cached_property
    def _made_row_bytes(self) -> float:
        """The size of one of the rows. Where a step decodes or computes them, only a sample can tell."""
        stored = self._rows.layout().row_bytes
        if not has_costly_step(self._rows) or not len(self._rows):
            return stored
        pipeline = Pipeline.of(self._rows, None, NAME)
        with contextlib.ExitStack() as stack:
            stack.callback(pipeline.release)
            made = _made(pipeline, np.arange(min(len(self._rows), _SAMPLE_ROWS))).batch
            size = size_in_bytes(made.named_columns(NAME)) / len(made) if len(made) else 0
        # Rounded up to a power of two, since a shuffle's order follows from it.
        return max(stored, 1 << int(size).bit_length())

    @cached_property
    def direct(self) -> bool:  # type: ignore[override]
        """Small rows are read in blocks even from memory, so that each is made once in an epoch."""
        return self._rows.layout().direct and self._made_row_bytes >= DIRECT_ROW_BYTES

    @cached_property
    def row_bytes(self) -> float:  # type: ignore[override]
        return self._made_row_bytes * min(self._stride, self._length) + 16

    @property
    def sequence_bytes(self) -> float:
        """The size of a sequence once it is cut out."""
        return self._made_row_bytes * self._length

    @cached_property
    def blocks(self) -> Ints:  # type: ignore[override]
        """A block has the sequences that start in one block of the rows."""
        runs, layout = self._runs, self._rows.layout()
        bounds = layout.bounds
        if layout.direct and not self.direct:
            most = max(min(_BLOCK_BYTES / max(self._made_row_bytes, 1), _MOST_BLOCK_ROWS), 4 * self._length)
            bounds = bounds_of(even_blocks(layout.rows, most))
        run = np.searchsorted(runs.starts, bounds, "right") - 1
        before = runs.firsts[run] - (runs.starts[run] - bounds) // self._stride
        return np.diff(np.minimum(before, runs.firsts[run + 1]))

    @cached_property
    def _block_starts(self) -> Ints:
        return bounds_of(self.blocks)

    @cached_property
    def fingerprint(self) -> str:  # type: ignore[override]
        return digest("sequences", self._rows.fingerprint(), self._length, self._stride, self._runs.starts)

    def cache_key(self) -> str:
        return digest(self.fingerprint, key_of(self._rows))

    def _first_rows(self, sequences: Ints) -> Ints:
        run = np.searchsorted(self._runs.firsts, sequences, "right") - 1
        return self._runs.starts[run] + (sequences - self._runs.firsts[run]) * self._stride

    def place(self, row: int) -> str:
        first = int(self._first_rows(np.array([row]))[0])
        return f"the sequence of rows {first} to {first + self._length - 1}"

    def release(self) -> None:
        if "_pipeline" in vars(self):
            self._pipeline.release()

    def read(self, block: int, rows: Ints, columns: Sequence[str]) -> Stored:
        firsts, which = np.unique(self._first_rows(rows + self._block_starts[block]), return_inverse=True)
        # Each sequence adds the rows up to the next one's first, so that no row is made twice.
        own = np.minimum(np.diff(firsts, append=firsts[-1] + self._length), self._length)
        starts, needed = bounds_of(own)[which], expand(firsts, own)
        delivery = _made(self._pipeline, needed)
        made, faults = delivery.batch, {}
        if made.formats:
            raise ConfigError(
                f"{NAME} cannot follow the step that finishes {quoted(made.formats)}. Call it afterwards."
            )
        if len(made) < len(needed):
            errors = {failure.position: failure.error() for failure in delivery.failures}
            bad = np.array([*sorted(errors), len(needed) + self._length])
            next_bad = bad[bad.searchsorted(starts)]
            failed = np.flatnonzero(next_bad < starts + self._length).tolist()
            faults = {at: errors[int(next_bad[at])] for at in failed}
            starts, ends = made.slots.searchsorted([starts, starts + self._length])
            starts = np.where(ends - starts == self._length, starts, -1)
        found = _dense(made.named_columns(NAME)) if len(made) else {}
        stretch = SharedRows(found, size_in_bytes(found) // len(rows))
        return Stored({STRETCH: [stretch] * len(rows), START: starts}, dict(faults))


def has_costly_step(node: Node) -> bool:
    steps = (each.step for each in node.walk() if isinstance(each, Step))
    return any(step.user_code or step.stage != "transform" for step in steps)


def _made(pipeline: Pipeline, rows: Ints) -> Delivery:
    with _USER_CODE if pipeline.user_code else contextlib.nullcontext():
        return evaluate(pipeline, rows)


def _dense(column: Column) -> Any:
    """Returns a column as NumPy where that loses nothing, since sequences are cut from that fastest."""
    column = unpacked(column)
    if isinstance(column, dict):
        return {name: _dense(member) for name, member in column.items()}
    flat = flatten(column) if isinstance(column, pa.Array) else None
    column = flat.column() if flat else column
    return np.ascontiguousarray(column) if isinstance(column, np.ndarray) else column
