"""Reads the blocks of spans."""

from __future__ import annotations

from concurrent.futures import Future
from dataclasses import dataclass

from stoker.core.clock import Timing, timed
from stoker.core.keys import Ints
from stoker.executors.threads import IoPool, finished, start
from stoker.fetch.span import Span
from stoker.fetch.window import BlockRead, WindowBuffer
from stoker.graph.chain import read_rows
from stoker.graph.task import Program
from stoker.protocols.executor import Monitor
from stoker.protocols.source import Stored
from stoker.runtime.resources import Resources, ThreadMonitor
from stoker.runtime.stats import Stats

#: The share of the budget for blocks that are being decoded.
SCRATCH = 0.2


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

    def read(self, span: Span, stats: Stats) -> None:
        """Starts the reads, and sets `span.ready`."""
        reads = [(held, read) for held in span.held.values() for read in held.reads]
        if reads and isinstance(pool := self._resources.blocks, IoPool):
            largest = max(read.expected_bytes for _, read in reads)
            pool.keep_below(max(1, min(int(SCRATCH * self._resources.settings.memory / (largest + 1)), 64)))
        self._under_way = {key: read for key, read in list(self._under_way.items()) if not read.done()}
        futures = []
        for held, read in reads:
            key = (held.leaf.number, read.block)
            futures.append(start(self._read(held, read, key, stats)))
            self._under_way[key] = futures[-1]
        span.ready = start(self._seal(span, futures))

    async def _read(self, held: WindowBuffer, read: BlockRead, key: tuple[int, int], stats: Stats) -> None:
        resources = self._resources
        if before := self._under_way.get(key):
            # The pieces of one block are read in turn, since a source may be streaming it.
            await finished(before)
        await resources.blocks
        job = BlockJob(held.leaf.number, read.block, read.rows, held.leaf.columns)
        with ThreadMonitor(resources) as monitor:
            # This thread waits even for a read on another machine, so that the pool limits those too.
            remote = resources.submit(job).result() if resources.reads_remotely else None
            stored, timings = remote or job.run(resources.pipeline.program, monitor)
            with timed(timings, "batching", "transform", 0):
                held.put(read, stored, SCRATCH * resources.settings.memory)
        stats.add_block(timings)

    async def _seal(self, span: Span, reads: list[Future[None]]) -> None:
        for read in reads:
            await finished(read)
        for held in span.held.values():
            held.seal()
