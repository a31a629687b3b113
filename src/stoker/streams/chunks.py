"""Cuts a part's windows into chunks, and runs on each the steps that follow the shuffle."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from stoker.batch.on_error import LocatedFailure
from stoker.core.clock import Timing, timed
from stoker.core.keys import Ints
from stoker.engine.budget import TASK_SECONDS
from stoker.executors.threads import start
from stoker.plan.shares import Share
from stoker.streams.job import StreamJob
from stoker.streams.program import Part
from stoker.streams.windows import Places, StreamWindow, WindowMaker
from stoker.streams.work import Prefetcher, StreamWork
from stoker.table.table import Table

#: The size of tasks follows timing, but no result may. So the rows that a user's function returns are
#: converted in fixed runs of the first size, and a step that takes batches is given runs of the second.
_FUNCTION_ROWS, _BATCH_ROWS = 16, 256
_MOST_TASK_BYTES = 8 << 20
#: The shares of the budget for windows, and for the rows that have come out of them.
_FOR_WINDOWS, _FOR_CHUNKS = 0.6, 0.15


@dataclass(eq=False)
class RowChunk:
    """Some finished rows of one window. The table's slots are their rows in it."""

    table: Table
    ids: Ints
    places: Places
    #: See `StreamWindow.share`.
    share: Share


class ChunkResult(NamedTuple):
    chunks: list[RowChunk]
    #: Their positions are rows of the window.
    failures: list[LocatedFailure]
    #: For the first of a window's tasks: the window's input rows, and when they had been read.
    input_rows: int
    loaded_at: float


class ChunkMaker:
    def __init__(self, work: StreamWork, part: Part, key: int, memory: float, *, makes_arrays: bool) -> None:
        """`memory` is the part's share of the budget."""
        self._work, self._ops, self._key, self._memory = work, part.on_rows, key, memory
        self._makes_arrays = makes_arrays
        takes_batches = any(work.ops[at].by_batch for at in self._ops)
        is_untyped = any(work.ops[at].user_code or work.ops[at].untyped for at in self._ops)
        self._unit = _BATCH_ROWS if takes_batches else _FUNCTION_ROWS if is_untyped else 1
        #: The rows of the next task, and the size of the latest one's result.
        self._rows, self._bytes = self._unit, 0

    def ahead(self, maker: WindowMaker, share: Share) -> Prefetcher[Future[ChunkResult]]:
        """Returns the tasks of a share, in order."""
        depth = 2 * self._work.resources.workers

        def windows_ahead() -> float:
            fitting = _FOR_WINDOWS * self._memory / maker.most_bytes - 1 if maker.most_bytes else 1
            return min(1 + depth / max(maker.tasks, 1) + 0.99, fitting)

        def tasks_ahead() -> float:
            return (
                min(depth + 2, max(_FOR_CHUNKS * self._memory / self._bytes, 1))
                if self._bytes
                else depth // 2
            )

        return Prefetcher(
            self._work, self._tasks(Prefetcher(self._work, maker.windows(share), windows_ahead)), tasks_ahead
        )

    def _tasks(self, windows: Prefetcher[Future[StreamWindow]]) -> Iterator[Future[ChunkResult]]:
        while making := windows.next():
            window = self._work.result_of(making)
            first, end, failures = window.rows.start, window.rows.stop, window.failures
            input_rows = window.input_rows
            while first < end or failures or input_rows:
                stop = min((first + self._rows) // self._unit * self._unit, end)
                own = [failure for failure in failures if failure.position <= stop or stop == end]
                failures = [failure for failure in failures if failure.position > stop and stop < end]
                yield start(
                    self._make(window, range(first, stop), ChunkResult([], own, input_rows, window.loaded_at))
                )
                first, input_rows = stop, 0
            del window, making

    async def _make(self, window: StreamWindow, rows: range, made: ChunkResult) -> ChunkResult:
        if not rows:
            return made
        work, unit, timings = self._work, self._unit, list[Timing]()
        await work.resources.cpu
        first, stop = rows.start // unit * unit, min(-(-rows.stop // unit) * unit, len(window.order))
        with timed(timings, "batching", "transform", 0):
            table = replace(window.table.take(window.order[first:stop]), slots=np.arange(stop - first))
        work.stats.add(timings)
        edges = [*range(0, len(table), unit), len(table)] if unit > 1 else None
        job = StreamJob(
            [table], window.ids[first:stop], self._key, self._ops, edges, makes_arrays=self._makes_arrays
        )
        result = await work.run(job)
        for table in result.tables:
            table = replace(table, slots=first + table.slots)
            if len(table := table.take(slice(*table.slots.searchsorted([rows.start, rows.stop]).tolist()))):
                made.chunks.append(
                    chunk := RowChunk(table, window.ids[table.slots], window.places, window.share)
                )
                work.charge(chunk, table.nbytes)
        for row, failure in {first + one.slot: one for one in reversed(result.failures)}.items():
            if row in rows:
                node = work.resources.pipeline.nodes[failure.node]
                made.failures.append(LocatedFailure.of(node, row, window.places(row), failure.error))
        work.stats.window_rows -= len(rows) - sum(len(chunk.table) for chunk in made.chunks)
        size = max(sum(table.nbytes for table in result.tables), job.tables[0].nbytes, 1)
        self._learn(stop - first, size, sum(timing.seconds for timing in timings + result.timings))
        return made

    def _learn(self, rows: int, size: int, seconds: float) -> None:
        most_bytes = min(_MOST_TASK_BYTES, _FOR_CHUNKS * self._memory / (self._work.resources.workers + 2))
        wanted = min(
            rows * TASK_SECONDS / max(seconds, 1e-9), rows * most_bytes / size, 4 * max(rows, self._rows)
        )
        self._rows = max(int(wanted), self._unit)
        self._bytes = size * self._rows // rows + 1
