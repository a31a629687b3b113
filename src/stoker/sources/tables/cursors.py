"""Where the reading of a large block stopped, so that its next piece need not be decoded from the start."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from stoker.core.keys import Ints
from stoker.sources.tables.arrays import chained, pick
from stoker.table.columns import Columns, row_count

#: A cursor decodes about this much at a time.
STEP_BYTES = 8 << 20
#: Each holds a step and its decoders' buffers. Past this many the least recently used starts again.
_MOST_CURSORS = 32


class Cursors:
    """Safe to share between threads. A pickled copy starts empty."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[tuple[Hashable, _Cursor]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Cursors, ()

    def read(self, key: Hashable, total: int, rows: Ints, steps: Callable[[], Iterator[Columns]]) -> Columns:
        """Ascending `rows` of the `total` that `steps()` yields. Equal keys must mean equal steps."""
        with self._lock:
            # Two loaders, or two epochs, may be at different places in one block.
            behind = [entry for entry in self._idle if entry[0] == key and entry[1].start <= rows[0]]
            entry = max(behind, key=lambda entry: entry[1].start, default=None)
            if entry:
                self._idle.remove(entry)
        cursor = entry[1] if entry else _Cursor(steps())
        columns = cursor.read(rows)
        if rows[-1] + 1 < total:
            with self._lock:
                self._idle = [*self._idle[1 - _MOST_CURSORS :], (key, cursor)]
        return columns

    def clear(self) -> None:
        with self._lock:
            self._idle = []


class _Cursor:
    def __init__(self, steps: Iterator[Columns]) -> None:
        self._steps = steps
        self._step: Columns = {}
        self.start = self._stop = 0

    def read(self, rows: Ints) -> Columns:
        pieces = []
        while len(rows):
            while rows[0] >= self._stop:
                self._step = next(self._steps, {})
                if not self._step:
                    raise ValueError(f"it ends after {self._stop:,} rows, before those that it declares")
                self.start, self._stop = self._stop, self._stop + row_count(self._step)
            here, rows = np.split(rows, [np.searchsorted(rows, self._stop)])
            here = here - self.start
            pieces.append({name: pick(column, here) for name, column in self._step.items()})
        return {name: chained([piece[name] for piece in pieces]) for name in pieces[0]}
