"""A group is the unit that the scheduler starts: several batches made by one task, or one made by several."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

import numpy as np

from stoker.batch.on_error import LocatedFailure
from stoker.core.buffers import Allowance
from stoker.core.clock import Timing, timed
from stoker.core.keys import Ints
from stoker.core.ranges import index_of
from stoker.executors.threads import finished
from stoker.fetch.blocks import BlockReader
from stoker.fetch.span import Span
from stoker.graph.node import RowsMoved
from stoker.graph.task import Failure, Task
from stoker.plan.endless import Stretch
from stoker.plan.epoch import EpochPlan
from stoker.runtime.resources import Resources, ThreadMonitor
from stoker.runtime.stats import Stats


@dataclass(eq=False)
class Epoch:
    """An epoch, or as much of one as a loop takes, as a run goes through it."""

    stretch: Stretch
    stats: Stats
    #: Done once the loop has reached it. Its rows may be read before, but a user's code waits for this.
    begun: Future[None] = field(default_factory=Future)
    #: By step: a mailbox for the group that starts there and its deliveries, or for an error. A future
    #: would not do, since Ctrl-C in the loop's thread may leave its lock held.
    results: dict[int, SimpleQueue[Any]] = field(default_factory=dict)
    _next: list[Epoch] = field(default_factory=list)

    @property
    def plan(self) -> EpochPlan:
        return self.stretch.plan

    def result_at(self, step: int) -> SimpleQueue[Any]:
        return self.results.get(step) or self.results.setdefault(step, SimpleQueue())

    def following(self) -> Epoch:
        """Returns what comes next. If two threads make it at once, both get the first."""
        if not self._next:
            stretch = self.stretch.following()
            stats = self.stats if self.stretch.left else Stats(stretch.loop, self.stats.workers)
            self._next.append(Epoch(stretch, stats))
        return self._next[0]


@dataclass
class Cost:
    """What a group has taken so far. Each of its tasks appends to the lists, from any thread."""

    seconds: list[float] = field(default_factory=list)
    input_bytes: list[int] = field(default_factory=list)
    allocated_bytes: list[int] = field(default_factory=list)
    output_bytes: int = 0
    #: When the last of its rows had been read.
    loaded_at: float = 0.0


@dataclass(eq=False)
class Group:
    resources: Resources
    epoch: Epoch
    first_step: int
    #: The position at which each of its batches starts, and the end of the last.
    bounds: Ints
    spans: list[Span]
    #: The number of tasks that its one batch is divided into, or 1.
    pieces: int = 1
    #: The bytes charged to the budget, and the most that its tasks may take before they give up.
    charged: int = 0
    most_bytes: float = math.inf
    #: Done once the loop is near enough for the rows to be made. They may be read before.
    turn: Future[None] = field(default_factory=Future)
    cost: Cost = field(default_factory=Cost)

    def __post_init__(self) -> None:
        #: By slot: each row's position in the plan. Stand-ins add to it.
        self.positions = np.arange(self.bounds[0], self.bounds[-1])

    @property
    def order(self) -> tuple[int, int]:
        return self.epoch.plan.epoch, self.first_step

    def _by_span(self, slots: Ints) -> Iterator[tuple[Span, Ints, Ints]]:
        """Yields each span that holds some of these rows, with their positions and their slots."""
        positions = self.positions if len(slots) == len(self.positions) else self.positions[slots]
        is_alone = len(self.spans) == 1
        for span in self.spans:
            inside = slice(None) if is_alone else (span.start <= positions) & (positions < span.stop)
            if len(own := slots[inside]):
                yield span, positions[inside], own

    def look_up(self, name: str) -> Ints:
        values = np.empty_like(self.positions)
        for span, positions, slots in self._by_span(np.arange(len(values))):
            values[index_of(slots)] = getattr(span, name)[index_of(positions, span.start)]
        return values

    async def read_span(self, start: int, rows: Ints, ids: Ints) -> Span:
        """Reads rows that the scheduler has not read ahead."""
        span = Span.routed(self.resources.pipeline, start, rows, ids, self.epoch.plan.draw)
        BlockReader(self.resources).read(span, self.epoch.stats)
        await finished(span.ready)
        return span

    async def make(self, edges: list[int], stop: int, monitor: ThreadMonitor, **options: Any) -> list[Task]:
        """Loads a task with the rows between the slots `edges`, and runs it up to the op `stop`."""
        resources, pipeline = self.resources, self.resources.pipeline
        reads = pipeline.reads and not resources.reads_remotely
        if not reads:
            await finished(self.turn)
        await (resources.io if reads else resources.cpu)
        allowance = Allowance(self.most_bytes * (edges[-1] - edges[0]) / len(self.positions))
        task = Task(self.look_up("ids"), self.epoch.plan.key, edges, allowance, **options)
        timings: list[Timing] = []
        for span, positions, slots in self._by_span(np.arange(edges[0], edges[-1])):
            while True:
                timer = nullcontext() if reads else timed(timings, "batching", "transform", 0)
                try:
                    with monitor, allowance, timer:
                        span.load(task, positions, slots, timings)
                    break
                except RowsMoved:
                    task.forget(slots, range(len(pipeline.nodes)))
                    some = slice(positions.min() - span.start, positions.max() + 1 - span.start)
                    span = await self.read_span(int(positions.min()), span.rows[some], span.ids[some])
        self.cost.seconds += [timing.seconds for timing in timings]
        if reads:
            with monitor:
                timings += task.read(pipeline.program, monitor)
            self.cost.loaded_at = time.perf_counter()
        self.cost.input_bytes.append(task.nbytes)
        self.epoch.stats.add(timings)
        return await self.run(task, stop, monitor, is_on_cpu=not reads)

    async def run(self, task: Task, stop: int, monitor: ThreadMonitor, *, is_on_cpu: bool) -> list[Task]:
        """Runs a task up to the op `stop`: in a worker if it meets a user's code, and else on a thread."""
        resources, executor = self.resources, self.resources.executor
        task.stop, program = stop, resources.pipeline.program
        user_code = resources.pipeline.user_code and task.runs_user_code(program)
        for gate in (self.turn, self.epoch.begun) if user_code else (self.turn,):
            if not gate.done():
                await finished(gate)
                is_on_cpu = False
        result = None
        always = resources.settings.always_remote and not task.is_joined
        if executor and (always or user_code):
            result, is_on_cpu = await finished(resources.submit(task)), False
        if not is_on_cpu:
            await resources.cpu
        if result is None:
            with monitor:
                result = task.run(program, monitor)
        tasks, timings = result
        self.cost.seconds.append(sum(timing.seconds for timing in timings))
        self.cost.allocated_bytes.append(tasks[0].allowance.taken)
        self.epoch.stats.add(timings)
        return tasks

    def located(self, failures: list[Failure]) -> list[LocatedFailure]:
        """Says of each row's first failure where the row is stored. They come in the order of their slots."""
        first = sorted({failure.slot: failure for failure in reversed(failures)}.values())
        if not first:
            return []
        pipeline, slots = self.resources.pipeline, [failure.slot for failure in first]
        places = pipeline.places(self.look_up("rows")[slots], [f.node for f in first], self.epoch.plan.draw)
        found = zip(first, self.positions[slots].tolist(), places, strict=True)
        return [LocatedFailure.of(pipeline.nodes[f.node], at, place, f.error) for f, at, place in found]
