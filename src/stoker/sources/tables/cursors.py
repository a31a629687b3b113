"""Remembers where the reading of a large block stopped, so that its next piece goes on from there.

Some blocks can be read only from their start: compressed Arrow batches over 32 MiB, compressed `.npz` files,
and Parquet columns in which over 32 MiB pass between two pages that start with a new row. A window takes from
one place in each, so a sorted file that is a single such block mixes poorly.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import numpy as np

from stoker.core.buffers import read_buffers
from stoker.core.keys import Ints
from stoker.sources.tables.arrays import chained, pick
from stoker.table.columns import Columns, row_count, size_in_bytes

#: A cursor decodes at most about this much at a time.
STEP_BYTES = 8 << 20
#: Steps shrink until this many fit in the memory that a run has for its cursors.
_STEPS_IN_THE_SHARE = 64
#: With less of each column in a step, Python would cost more than the decoding does.
_LEAST_COLUMN_BYTES = 128 << 10


class Step(NamedTuple):
    """Consecutive rows of a block, and an estimate of what their decoder holds besides them."""

    columns: Columns
    decoder_bytes: int


def step_rows(row_bytes: float, columns: int) -> int:
    """How many rows of this size, in so many columns, a new cursor should decode at a time."""
    size = max(read_buffers.pool.cursors.most_bytes // _STEPS_IN_THE_SHARE, columns * _LEAST_COLUMN_BYTES)
    return int(min(size, STEP_BYTES) / max(row_bytes, 1)) + 1


class Cursors:
    """One source's access to the open cursors of the run that the calling thread works for."""

    def read(self, key: Hashable, total: int, rows: Ints, steps: Callable[[], Iterator[Step]]) -> Columns:
        """Reads ascending `rows` of the `total` that `steps()` yields. Equal keys must mean equal rows."""
        idle = read_buffers.pool.cursors
        cursor = idle.take(self, key, int(rows[0])) or _Cursor(steps())
        columns = cursor.read(rows)
        if rows[-1] + 1 < total:
            idle.keep(self, key, cursor.start, cursor, cursor.nbytes)
        return columns

    def clear(self) -> None:
        """Closes the cursors that reads outside any run have left. A run closes its own when it ends."""
        read_buffers.pool.cursors.clear(self)


class _Cursor:
    def __init__(self, steps: Iterator[Step]) -> None:
        self._steps = steps
        self._step = Step({}, 0)
        self.start = self._stop = 0

    @property
    def nbytes(self) -> int:
        return size_in_bytes(self._step.columns) + self._step.decoder_bytes

    def read(self, rows: Ints) -> Columns:
        pieces = []
        while len(rows):
            while rows[0] >= self._stop:
                self._step = next(self._steps, Step({}, 0))
                if not self._step.columns:
                    raise ValueError(f"it ends after {self._stop:,} rows, before those that it declares")
                self.start, self._stop = self._stop, self._stop + row_count(self._step.columns)
            here, rows = np.split(rows, [np.searchsorted(rows, self._stop)])
            here = here - self.start
            pieces.append({name: pick(column, here) for name, column in self._step.columns.items()})
        return {name: chained([piece[name] for piece in pieces]) for name in pieces[0]}
