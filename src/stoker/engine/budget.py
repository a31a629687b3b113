"""The byte budget, and the size of tasks, which follows from it and from what earlier tasks cost."""

from __future__ import annotations

from stoker.batch.group import Group
from stoker.core.buffers import BufferPool
from stoker.core.errors import ConfigError, warn
from stoker.core.sizes import format_bytes
from stoker.graph.pipeline import Pipeline
from stoker.plan.layout import ROW_OVERHEAD
from stoker.runtime.resources import Resources

#: The shares of the budget for all that is admitted, and for spans alone. What admission leaves free is for
#: blocks being decoded, and for rows that turn out larger than those before them.
ADMITTED, READ_AHEAD = 0.8, 0.6
#: Long enough to hide a task's Python, short enough to keep every core busy at an epoch's start and end.
TASK_SECONDS = 0.04
#: Without a user's function, what limits many cores is each task's millisecond under the GIL.
_NATIVE_TASK_SECONDS = 0.08
#: A batch that the caller keeps holds on to the buffers of the batches made with it. So a group has at most
#: this many bytes or, where batches are large, this many batches.
GROUP_BYTES, _LARGE_BATCHES = 32 << 20, 3
GROUP_BATCHES = 256
#: A piece of a batch leaves its worker as single rows, which costs a function of 0.2 ms a tenth of its time.
#: So a batch of a function's rows stays whole unless it would make this many tasks.
_LEAST_FUNCTION_PIECES = 4


class Budget:
    """Only the scheduler's thread uses it."""

    def __init__(self, memory: int, buffers: BufferPool) -> None:
        self.memory, self._buffers = memory, buffers
        self.used = 0
        buffers.most_bytes = int(ADMITTED * memory)
        self._warned = False

    def admits(self, size: int) -> bool:
        return self.used + size <= ADMITTED * self.memory

    def charge(self, size: int) -> None:
        self.used += size
        self._buffers.most_idle_bytes = max(min(self.memory - self.used, self.memory // 16), 0)

    def most_for(self, expected: int) -> float:
        """Returns how far a group may outgrow what was expected. Admission leaves room for that."""
        return 1.15 * expected + self.memory / 128

    def warn_if_oversized(self, size: int) -> None:
        if size > self.memory and not self._warned:
            self._warned = True
            warn(
                f"one batch takes {format_bytes(size)}, more than memory={format_bytes(self.memory)}. It is "
                "made all the same, but nothing can be read ahead. Raise `memory` or lower `batch_size`."
            )


def check_window(pipeline: Pipeline, window_rows: int, memory: int) -> None:
    """Refuses a shuffle whose window cannot be held."""
    row_bytes = pipeline.held_row_bytes + ROW_OVERHEAD
    needed = int(window_rows * row_bytes / ADMITTED)
    if pipeline.held_row_bytes and needed > memory:
        raise ConfigError(
            f"memory={format_bytes(memory)} is too small to shuffle this data, whose window of "
            f'{window_rows:,} rows needs memory="{(needed >> 20) + 1}MiB". Raise it, or mix fewer rows at a '
            f"time with shuffle_window={max(int(memory * READ_AHEAD / row_bytes / 2.5), 1)}."
        )


class Sizer:
    """Learns what a row costs. Task sizes never change what is in a batch, so they may follow timing."""

    def __init__(self, resources: Resources, batch_size: int) -> None:
        self.resources, self._batch_size = resources, batch_size
        self._workers, self._memory = resources.workers, resources.settings.memory
        pipeline = resources.pipeline
        self.row_bytes = pipeline.held_row_bytes + pipeline.direct_row_bytes + ROW_OVERHEAD
        self._row_seconds = 0.0
        self._task_seconds = TASK_SECONDS if pipeline.user_code else _NATIVE_TASK_SECONDS
        self._most_batches = self._batches = 1
        #: How many tasks are made ahead of the loop.
        self.depth = 2 * self._workers + 4

    @property
    def has_learned(self) -> bool:
        return self._row_seconds > 0

    def learn(self, group: Group) -> int:
        """Takes in what a finished group has cost, and returns the most bytes that it has held."""
        cost, rows = group.cost, len(group.positions)
        passes_through = self.resources.pipeline.only_batches and group.pieces == 1
        size = cost.output_bytes + (0 if passes_through else sum(cost.input_bytes))
        row_bytes = max(size, sum(cost.allocated_bytes)) / rows + ROW_OVERHEAD
        row_seconds = max(sum(cost.seconds) / rows, 1e-12)
        # Quick to expect more bytes, and slow to expect fewer.
        self.row_bytes = max(row_bytes, 0.9 * self.row_bytes + 0.1 * row_bytes if self.has_learned else 0)
        self._row_seconds = min(row_seconds * 2, 0.7 * self._row_seconds + 0.3 * row_seconds)
        self._most_batches = min(max(self._most_batches, 4 * rows // self._batch_size), GROUP_BATCHES)
        return size

    def batches_in_a_group(self) -> int:
        if not self.has_learned:
            return 1
        share, batch_bytes = self._memory / (2 * self.depth), self._batch_size * self.row_bytes
        by_bytes = max(min(GROUP_BYTES, share / 2) / batch_bytes, min(share / batch_bytes, _LARGE_BATCHES))
        by_time = self._task_seconds / (self._batch_size * self._row_seconds)
        count = max(1, int(min(by_bytes, by_time, self._most_batches)))
        # Groups of one size reuse each other's buffers, so a small change is not followed.
        if not 0.8 * count <= self._batches <= 1.1 * count:
            self._batches = count
        return self._batches

    def tasks_in_a_batch(self, rows: int, least: int = 1) -> int:
        if not self.resources.splits:
            return 1
        if not self.has_learned:
            return min(self._workers, rows)
        by_time = round(rows * self._row_seconds / self._task_seconds / 1.25)
        # Where the budget holds only a few batches, those must still fill every core.
        by_room = int(self._workers * rows * self.row_bytes * 2 / self._memory) if by_time else 0
        if self.resources.pipeline.user_code and by_time < _LEAST_FUNCTION_PIECES:
            by_time = 0
        return min(max(least, by_time, min(by_room, self._workers)), rows)
