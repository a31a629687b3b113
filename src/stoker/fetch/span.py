"""A span is a stretch of the plan, one window or a few, routed to the sources. Tasks feed from spans."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from stoker.core.buffers import BufferPool
from stoker.core.keys import Ints
from stoker.engine.pipeline import Pipeline
from stoker.fetch.gather import columns_of
from stoker.fetch.window import WindowBuffer
from stoker.graph.chain import Leaf
from stoker.graph.node import Node, Route, Routes
from stoker.graph.work import Failure, Loaded, Rows, Task, Timing, Work, at_slots, merge
from stoker.plan.epoch import Draw
from stoker.plan.layout import ROW_OVERHEAD
from stoker.protocols.executor import Monitor


@dataclass(eq=False)
class Span:
    start: int
    stop: int
    ids: Ints
    routes: Routes
    held: dict[int, WindowBuffer]
    #: How many blocks it reads.
    blocks: int = 0
    #: Done once the blocks have been read.
    ready: Future[None] = field(default_factory=Future)
    #: The bytes charged to the budget, and how many still need the span. Only the scheduler touches these.
    charged: int = 0
    users: int = 1

    @staticmethod
    def routed(
        pipeline: Pipeline, start: int, rows: Ints, ids: Ints, draw: Draw, zero_copy: bool = False
    ) -> Span:
        routes: Routes = {}
        pipeline.root.route(rows, np.arange(start, start + len(rows)), draw, routes)
        leaves = ((pipeline.nodes[number], picks) for number, picks in routes.items())
        held = {
            n.number: WindowBuffer(n, picks.values, zero_copy)
            for n, picks in leaves
            if isinstance(n, Leaf) and n.is_held
        }
        return Span(
            start, start + len(rows), ids, routes, held, sum(len(each.reads) for each in held.values())
        )

    def size(self) -> int:
        """As measured once it is ready, and as expected before."""
        stored = (held.size or held.row_bytes * len(self.routes[n].values) for n, held in self.held.items())
        return int(sum(stored)) + ROW_OVERHEAD * (self.stop - self.start)

    def tail(self, start: int) -> Span:
        """The span from `start` on, still without its held rows."""
        routes = {}
        for number, picks in self.routes.items():
            first = np.searchsorted(picks.positions, start)
            if first < len(picks.positions):
                routes[number] = Route(picks.positions[first:].copy(), picks.values[first:].copy())
        return Span(start, self.stop, self.ids[start - self.start :].copy(), routes, {})

    def zero_copy_until(self, position: int) -> int:
        """Where a group that starts at `position` must end for its rows to need no copy."""
        whole = (
            held for n, held in self.held.items() if len(self.routes[n].values) == self.stop - self.start
        )
        ends = (held.zero_copy_until(position - self.start) for held in whole)
        return min((self.start + end for end in ends if end), default=self.stop)

    def find(self, node: int, positions: Ints) -> Ints:
        """Where some positions, all of which reached `node`, are in what it noted."""
        noted = self.routes[node].positions
        if len(noted) < self.stop - self.start:
            return np.searchsorted(noted, positions)
        return positions - self.start

    def noted(self, node: Node, position: int) -> int | None:
        if (picks := self.routes.get(node.number)) is None:
            return None
        at = np.searchsorted(picks.positions, position)
        return int(picks.values[at]) if at < len(picks.values) and picks.positions[at] == position else None


@dataclass
class SpanFeed:
    """Loads the task whose slots stand at `positions`."""

    pipeline: Pipeline
    spans: Sequence[Span]
    positions: Ints
    batches: Ints
    key: int
    buffers: BufferPool
    monitor: Monitor
    #: Whether reading is left to the worker.
    defers: bool = False
    timings: list[Timing] = field(default_factory=list)

    def task(self) -> Task:
        slots = np.arange(len(self.positions))
        self._ids = self._collect(slots, lambda span, positions: span.ids[positions - span.start])
        return Task(self.pipeline.root.load(slots, self), self._ids, self.batches, self.key)

    def _by_span(self, slots: Ints) -> Iterator[tuple[Span, Ints, Ints]]:
        positions = at_slots(self.positions, slots)
        if len(self.spans) == 1:
            yield self.spans[0], slots, positions
            return
        for span in self.spans:
            inside = (span.start <= positions) & (positions < span.stop)
            if inside.any():
                yield span, slots[inside], positions[inside]

    def _collect(self, slots: Ints, look_up: Callable[[Span, Ints], Ints]) -> Ints:
        if len(self.spans) == 1:
            return look_up(self.spans[0], at_slots(self.positions, slots))
        values = np.empty_like(slots)
        for span, part, positions in self._by_span(slots):
            values[np.searchsorted(slots, part)] = look_up(span, positions)
        return values

    def values(self, node: Node, slots: Ints) -> Ints:
        number = node.number
        return self._collect(slots, lambda span, at: span.routes[number].values[span.find(number, at)])

    def held(self, node: Node, slots: Ints) -> Work:
        parts: list[Rows] = []
        failures: list[Failure] = []
        for span, part, positions in self._by_span(slots):
            piece, faults = span.held[node.number].take(span.find(node.number, positions), self.buffers)
            failures += [Failure(int(part[at]), node.number, error) for at, error in faults.items()]
            columns = columns_of(piece, for_batches=self.pipeline.only_batches and len(self.spans) == 1)
            parts.append(Rows(columns, np.delete(part, list(faults)) if faults else part))
        return Loaded(merge(parts), tuple(failures))

    def now(self, work: Work) -> Work:
        if self.defers:
            return work
        made = Task(work, self._ids, self.batches, self.key).run(self.pipeline.program, self.monitor)
        self.timings += made.timings
        return Loaded(made.rows, tuple(made.failures))


def place_of(pipeline: Pipeline, spans: Sequence[Span], node: Node, position: int) -> str:
    """Where the row at `position`, as `node` sees it, is stored."""
    span = next(span for span in spans if span.start <= position < span.stop)
    placed = pipeline.program.steps.get(node.number)
    places = node.places(placed.step.column if placed else None, lambda leaf: span.noted(leaf, position))
    return " and ".join(dict.fromkeys(places)) or f"row {span.ids[position - span.start]}"
