"""A group is the unit of the ordered loop: several batches made by one task, or one batch made by several."""

from __future__ import annotations

import time
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stoker.core.errors import DataError, WorkerError, describe
from stoker.core.keys import Ints
from stoker.engine.resources import Resources, SharedBatch, ThreadMonitor
from stoker.engine.stats import RowError, Stats
from stoker.executors.threads import finished, start
from stoker.fetch.span import Span, SpanFeed, place_of
from stoker.graph.work import Rows, TaskResult, Timing, at_slots, merge, timed
from stoker.plan.epoch import EpochPlan
from stoker.protocols.transform import Transform
from stoker.table.columns import Column, size_in_bytes
from stoker.table.join import join


@dataclass(eq=False)
class Epoch:
    """An epoch, or the rest of one, as a run goes through it."""

    plan: EpochPlan
    first_step: int
    stats: Stats
    #: Whether the loop has reached it.
    begun: bool = False
    next: Epoch | None = None


@dataclass(frozen=True)
class Fault:
    """A row that failed."""

    position: int
    record: RowError
    cause: BaseException
    #: The step that it failed in, unless it could not be read.
    step: Transform | None

    def error(self) -> Exception:
        error = (WorkerError if isinstance(self.cause, WorkerError) else DataError)(str(self.record))
        error.__cause__ = self.cause
        return error


@dataclass
class Outcome:
    """Rows with their positions as slots."""

    rows: Rows
    faults: list[Fault]


@dataclass(eq=False)
class Group:
    resources: Resources
    epoch: Epoch
    first_step: int
    #: The position at which each of its batches starts, and the end of the last.
    bounds: Ints
    spans: list[Span]
    tasks: int
    #: The bytes charged to the budget.
    charged: int
    #: Set when the loop is near enough for the rows to be made. A user's code also waits for the epoch.
    turn: Future[None] = field(default_factory=Future)
    epoch_turn: Future[None] = field(default_factory=Future)
    result: Future[Any] = field(default_factory=Future)
    #: When the last of its rows had been read, and what it has cost.
    loaded_at: float = 0.0
    input_bytes: list[int] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)

    @property
    def rows(self) -> int:
        return int(self.bounds[-1] - self.bounds[0])

    async def make(self) -> Outcome:
        for span in self.spans:
            await finished(span.ready)
        self.loaded_at = time.perf_counter()
        positions = np.arange(self.bounds[0], self.bounds[-1])
        batches = np.arange(len(self.bounds) - 1).repeat(self.bounds[1:] - self.bounds[:-1])
        if self.tasks == 1:
            return await self.run_task(self.spans, positions, batches, ThreadMonitor(self.resources))
        shared = SharedBatch(len(positions))
        edges = [len(positions) * task // self.tasks for task in range(self.tasks + 1)]
        tasks = [
            start(
                self.run_task(
                    self.spans, positions[rows], batches[rows], ThreadMonitor(self.resources, shared, rows)
                )
            )
            for rows in map(slice, edges, edges[1:])
        ]
        outcomes = [await finished(task) for task in tasks]
        faults = [fault for outcome in outcomes for fault in outcome.faults]
        parts = [outcome.rows for outcome in outcomes]
        if (
            all(isinstance(part.data, dict) for part in parts)
            and sum(len(p.slots) for p in parts) == self.rows
        ):
            return Outcome(Rows(_rejoined([part.data for part in parts], shared), positions), faults)
        return Outcome(merge(parts), faults)

    async def run_task(
        self, spans: list[Span], positions: Ints, batches: Ints, monitor: ThreadMonitor
    ) -> Outcome:
        resources, pipeline = self.resources, self.resources.pipeline
        reads = pipeline.reads and not resources.reads_remotely
        if not reads:
            await finished(self.turn)
        await (resources.io if reads else resources.cpu)
        feed = SpanFeed(
            pipeline, spans, positions, batches, self.epoch.plan.key, resources.buffers, monitor, not reads
        )
        timings: list[Timing] = []
        with monitor, nullcontext() if reads else timed(timings, "batching", "transform", 0):
            task = feed.task()
        self.input_bytes.append(task.work.size())
        if reads:
            self.loaded_at = time.perf_counter()
            await finished(self.turn)
        user_code = pipeline.user_code and any(
            pipeline.program.steps[n].step.user_code for n in task.work.steps()
        )
        hop = reads or (user_code and not self.epoch_turn.done())
        if user_code:
            await finished(self.epoch_turn)
        executor = resources.executor
        made: TaskResult | None = None
        if executor and (resources.settings.always_remote or (user_code and executor.is_worthwhile())):
            made = await finished(resources.submit(task))
            await resources.cpu
        if made is None:
            if hop:
                await resources.cpu
            with monitor:
                made = task.run(pipeline.program, monitor)
        timings += made.timings
        self.seconds.append(sum(timing.seconds for timing in timings))
        self.epoch.stats.add(feed.timings + timings)
        first = {failure.slot: failure for failure in reversed(made.failures)}
        faults = [
            self.fault(spans, int(positions[at]), first[at].node, first[at].error) for at in sorted(first)
        ]
        return Outcome(Rows(made.rows.data, at_slots(positions, made.rows.slots)), faults)

    def fault(self, spans: list[Span], position: int, node: int, error: BaseException) -> Fault:
        pipeline = self.resources.pipeline
        place, cause = place_of(pipeline, spans, pipeline.nodes[node], position), describe(error)
        placed = pipeline.program.steps.get(node)
        if placed and not isinstance(error, DataError | WorkerError):
            cause = f"{placed.step.name} raised {cause}"
        return Fault(position, RowError(place, cause), error, placed.step if placed else None)

    def size(self, outcome: Outcome) -> tuple[int, int]:
        """The most bytes that it has held, and those that it still holds."""
        output = size_in_bytes(outcome.rows.columns())
        passes_through = self.resources.pipeline.only_batches and self.tasks == 1
        return (output if passes_through else output + sum(self.input_bytes)), output


def _rejoined(parts: list[Column], shared: SharedBatch) -> Column:
    if all(isinstance(part, dict) and part.keys() == parts[0].keys() for part in parts):
        return {name: _rejoined([part[name] for part in parts], shared) for name in parts[0]}
    whole = shared.whole(parts)
    return join(parts) if whole is None else whole
