"""Reads the blocks of spans."""

from __future__ import annotations

import contextlib
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass

from stoker.core.keys import Ints
from stoker.engine.budget import SCRATCH
from stoker.engine.resources import Resources, ThreadMonitor
from stoker.engine.stats import Stats
from stoker.executors.threads import IoPool, finished, start
from stoker.fetch.span import Span
from stoker.fetch.window import BlockRead, WindowBuffer
from stoker.graph.work import Program, Timing, read_rows, timed
from stoker.protocols.executor import Monitor
from stoker.protocols.source import Stored


@dataclass(frozen=True)
class BlockJob:
    node: int
    block: int
    rows: Ints
    columns: tuple[str, ...]

    def run(self, program: Program, monitor: Monitor) -> tuple[Stored, list[Timing]]:
        source = program.sources[self.node]
        timings: list[Timing] = []
        monitor.enter(self.node, self.rows[:0])
        with timed(timings, source.name, "storage", len(self.rows), self.node):
            stored = read_rows(source, self.block, self.rows, self.columns)
        return stored, timings

    def without(self, step: int, slot: int, error: Exception) -> BlockJob:
        raise error


class BlockReader:
    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        #: The latest read of each block that is being read.
        self._under_way: dict[tuple[int, int], Future[None]] = {}
        #: The latest reads on other machines. No pool limits these, so each waits for an earlier one.
        self._remote: deque[Future[None]] = deque()

    def read(self, span: Span, stats: Stats) -> None:
        """Starts the reads, and sets `span.ready`."""
        reads = [(held, read) for held in span.held.values() for read in held.reads]
        if reads and isinstance(pool := self._resources.blocks, IoPool):
            largest = max(held.row_bytes * len(read.rows) for held, read in reads)
            pool.keep_below(max(1, min(int(SCRATCH * self._resources.settings.memory / (largest + 1)), 64)))
        self._under_way = {key: read for key, read in list(self._under_way.items()) if not read.done()}
        futures = []
        for held, read in reads:
            key = (held.leaf.number, read.block)
            futures.append(start(self._read(held, read, self._under_way.get(key), self._ahead(), stats)))
            self._under_way[key] = futures[-1]
            if self._resources.reads_remotely:
                self._remote.append(futures[-1])
        span.ready = start(self._seal(span, futures))

    def _ahead(self) -> list[Future[None]]:
        """The reads that must end before another starts, to keep blocks in flight within their share."""
        pool = self._resources.blocks
        most = min(2 * self._resources.workers, pool.most) if isinstance(pool, IoPool) else 1
        return [self._remote.popleft() for _ in range(len(self._remote) - most + 1)]

    async def _read(
        self,
        held: WindowBuffer,
        read: BlockRead,
        before: Future[None] | None,
        ahead: list[Future[None]],
        stats: Stats,
    ) -> None:
        resources = self._resources
        for other in ahead:
            with contextlib.suppress(Exception):
                await finished(other)
        if before is not None:
            # The pieces of one block are read in turn, since a source may be streaming it.
            await finished(before)
        await resources.blocks
        job = BlockJob(held.leaf.number, read.block, read.rows, held.leaf.columns)
        if resources.reads_remotely:
            stored, timings = await finished(resources.submit(job))
            await resources.blocks
        else:
            with ThreadMonitor(resources) as monitor:
                stored, timings = job.run(resources.pipeline.program, monitor)
        with timed(timings, "batching", "transform", 0):
            held.put(read, stored, SCRATCH * resources.settings.memory, resources.buffers)
        stats.add_block(timings)

    async def _seal(self, span: Span, reads: list[Future[None]]) -> None:
        for read in reads:
            await finished(read)
        for held in span.held.values():
            held.seal()

    def keep_tail(self, span: Span, position: int) -> Span:
        """A copy of the end of `span`, so that a batch which runs on into the next does not hold both."""
        tail = span.tail(position)
        tail.ready = start(self._copy(span, tail))
        return tail

    async def _copy(self, span: Span, tail: Span) -> None:
        await finished(span.ready)
        await self._resources.cpu
        for number, held in span.held.items():
            if number in tail.routes:
                skipped = len(span.routes[number].values) - len(tail.routes[number].values)
                # A new dict, since the scheduler may be going through the old one.
                tail.held = tail.held | {number: held.tail(skipped, self._resources.buffers)}
