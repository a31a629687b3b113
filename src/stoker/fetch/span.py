"""A span is a stretch of the plan, one window or a few, routed to the sources. Tasks load from spans."""

from __future__ import annotations

from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from stoker.core.clock import Timing
from stoker.core.keys import Ints
from stoker.core.ranges import index_of
from stoker.fetch.gather import columns_of
from stoker.fetch.window import WindowBuffer
from stoker.graph.chain import Leaf
from stoker.graph.node import Route, route
from stoker.graph.pipeline import Pipeline
from stoker.graph.task import Failure, Task
from stoker.plan.layout import ROW_OVERHEAD
from stoker.plan.passes import Draw
from stoker.table.table import Table


@dataclass(eq=False)
class Span:
    pipeline: Pipeline
    start: int
    stop: int
    #: For each position: the dataset's row, and what identifies it in the epoch. They differ under `weights`.
    rows: Ints
    ids: Ints
    #: By the number of each node: the rows that reached it, and for a block source their stored values.
    routes: dict[int, Route]
    held: dict[int, WindowBuffer]
    #: Done once the blocks have been read.
    ready: Future[None] = field(default_factory=Future)
    #: The bytes charged to the budget, and how many still need the span. Only the scheduler touches these.
    charged: int = 0
    users: int = 1

    @staticmethod
    def routed(
        pipeline: Pipeline, start: int, rows: Ints, ids: Ints, draw: Draw, *, zero_copy: bool = False
    ) -> Span:
        routes = route(pipeline.root, rows, start, draw)
        leaves = (node for n in routes if isinstance(node := pipeline.nodes[n], Leaf) and node.is_held)
        held = {leaf.number: WindowBuffer(leaf, routes[leaf.number].rows, zero_copy) for leaf in leaves}
        return Span(pipeline, start, start + len(rows), rows, ids, routes, held)

    def size(self) -> int:
        """Returns its bytes, as measured once it is ready and as expected before."""
        return sum(held.size for held in self.held.values()) + ROW_OVERHEAD * (self.stop - self.start)

    def clear(self) -> None:
        self.held, self.routes, self.rows, self.ids = {}, {}, np.zeros(0, np.int64), np.zeros(0, np.int64)

    def tail(self, start: int) -> Span:
        """Returns a copy of a span that is ready, from `start` on."""
        routes, held, rest = {}, dict[int, WindowBuffer](), slice(start - self.start, None)
        for number, reached in self.routes.items():
            if (skipped := int(reached.positions.searchsorted(start))) < len(reached.rows):
                routes[number] = Route._make(
                    each if each is None else each[skipped:].copy() for each in reached
                )
                held |= {number: self.held[number].tail(skipped)} if number in self.held else {}
        rows, ids = self.rows[rest].copy(), self.ids[rest].copy()
        return Span(self.pipeline, start, self.stop, rows, ids, routes, held, self.ready)

    def zero_copy_until(self, position: int) -> int:
        """Returns where a group that starts at `position` must end for its rows to need no copy."""
        whole = (held for n, held in self.held.items() if len(self.routes[n].rows) == self.stop - self.start)
        ends = (held.zero_copy_until(position - self.start) for held in whole)
        return min((self.start + end for end in ends if end), default=self.stop)

    def load(self, task: Task, positions: Ints, slots: Ints, timings: list[Timing]) -> None:
        """Gives a task the rows at some of this span's positions, which are its rows at `slots`."""
        for number, reached in self.routes.items():
            at, own = index_of(positions, self.start), slots
            if len(reached.rows) < self.stop - self.start:
                at = reached.positions.searchsorted(positions)
                found = reached.positions.take(at, mode="clip") == positions
                at, own = index_of(at[found]), slots[found]
            if not len(own):
                continue
            if number not in self.held:
                answered = np.zeros(len(own), bool) if reached.answered is None else reached.answered[at]
                # A view would keep the whole span's numbers alive.
                self.pipeline.nodes[number].load(task, reached.rows[at].copy(), own, answered.copy(), timings)
                continue
            piece, faults = self.held[number].take(at)
            task.failures += [Failure(int(own[index]), number, error) for index, error in faults.items()]
            is_all = len(slots) == task.edges[-1] - task.edges[0]
            columns = columns_of(piece, for_batches=self.pipeline.only_batches and is_all)
            task.keep(number, [Table(columns, np.delete(own, list(faults)) if faults else own)])
