"""Cuts a stream's rows into batches, has those finished, and hands them to the loop in order."""

from __future__ import annotations

import os
import time
from bisect import bisect_right
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from itertools import accumulate, pairwise
from queue import SimpleQueue
from typing import Any, NamedTuple

from stoker.batch.deliver import Delivery, cut_into_batches
from stoker.batch.on_error import LocatedFailure
from stoker.batch.wide import WideBatch
from stoker.core.clock import Timing, timed
from stoker.core.errors import DataError, warn
from stoker.engine.waiting import Waiter
from stoker.executors.threads import start
from stoker.graph.node import Node
from stoker.graph.task import Failure
from stoker.runtime.resources import Resources, RunSettings
from stoker.runtime.stats import Stats
from stoker.streams.cursors import CursorOptions, StreamCursor, TakenRows
from stoker.streams.job import StreamJob
from stoker.streams.position import StreamOrder, StreamPosition
from stoker.streams.program import StreamProgram, Tree, compile_stream
from stoker.streams.work import Prefetcher, StreamWork, mailbox_of

#: Quick batches are finished in groups, which end at the first of these limits.
_GROUP_SECONDS, _GROUP_BYTES, _GROUP_BATCHES = 0.01, 2 << 20, 128
#: The share of the budget for finished batches.
_FOR_BATCHES = 0.2
_LOOK_MEMORY = 1 << 30


class StreamBatch(NamedTuple):
    delivery: Delivery
    #: The position after it. After the last one of a pass, that is the start of the next.
    position: StreamPosition
    is_last: bool


class _Group(NamedTuple):
    steps: list[StreamBatch]
    loaded_at: float


class BatchOptions(NamedTuple):
    batch_size: int
    drop_last: bool
    #: Whether one pass follows another, and a batch may hold rows of both.
    is_endless: bool


class StreamRun:
    """Goes through a stream from a position: to the end of the pass, or without end."""

    def __init__(
        self,
        resources: Resources,
        program: StreamProgram,
        policy: CursorOptions,
        cutting: BatchOptions,
        position: StreamPosition,
    ) -> None:
        self.work, self.waiter = StreamWork(resources, Stats()), Waiter(resources)
        makes_arrays = not self.work.has_user_code(program.on_batches)
        policy = replace(policy, makes_arrays=makes_arrays, is_endless=cutting.is_endless)
        if not cutting.is_endless:
            _warn_of_uneven_loops(program.tree, position)
        self._cursor = StreamCursor(self.work, program.tree, policy, position)
        self._ops, self._cutting, self._pid = program.on_batches, cutting, os.getpid()
        #: The size of the latest batch.
        self._batch_bytes = 0

    def steps(self, send: Callable[[Any], Any] | None = None) -> Iterator[StreamBatch]:
        """Yields every step. With `send`, each batch goes through that on another thread, a step ahead."""
        if send is None:
            yield from self._steps(self._loop_waits)
            return
        ahead = Prefetcher(
            self.work, (self._sent(step, send) for step in self._steps(self.work.wait)), lambda: 1
        )
        while step := ahead.next(self._loop_waits):
            yield step

    def _loop_waits(self, mailbox: SimpleQueue[Any]) -> Any:
        return self.waiter.wait(mailbox, time.perf_counter())

    def _sent(self, step: StreamBatch, send: Callable[[Any], Any]) -> StreamBatch:
        delivery, timings = step.delivery, list[Timing]()
        with timed(timings, "device", "transform", delivery.rows):
            delivery = delivery._replace(batch=send(delivery.batch) if delivery.rows else None)
        self.work.stats.add(timings)
        return step._replace(delivery=delivery)

    def _steps(self, wait: Callable[[SimpleQueue[Any]], Any]) -> Iterator[StreamBatch]:
        resources = self.work.resources

        def most() -> float:
            fitting = _FOR_BATCHES * resources.settings.memory / max(self._batch_bytes, _GROUP_BYTES)
            return min(max(fitting, 1), 2 * resources.workers + 4) if self._batch_bytes else 1

        groups, asked = Prefetcher(self.work, self._groups(), most), time.perf_counter()
        while making := groups.next(wait):
            steps, loaded_at = wait(mailbox_of(making))
            self.work.stats.waited_for_reads += max(loaded_at - asked, 0)
            del making
            steps.reverse()
            while steps:
                step = steps.pop()
                if type(wide := step.delivery.batch) is WideBatch:
                    step = step._replace(delivery=step.delivery._replace(batch=wide.made()[0]))
                yield step
                self.waiter.check_open()
            asked = time.perf_counter()

    def _groups(self) -> Iterator[Future[_Group]]:
        is_over = False
        while not is_over:
            picks, steps, deadline = TakenRows(), list[StreamBatch](), time.perf_counter() + _GROUP_SECONDS
            try:
                for _ in range(self._batches_in_a_group()):
                    steps.append(step := self._cut(picks))
                    if (is_over := step.is_last) or time.perf_counter() > deadline:
                        break
            except Exception:
                # The batches before an error still arrive.
                if steps:
                    yield start(self._finish(picks, steps))
                raise
            yield start(self._finish(picks, steps))

    def _batches_in_a_group(self) -> int:
        if not self._batch_bytes or self.work.has_user_code(self._ops):
            return 1
        return min(max(_GROUP_BYTES // self._batch_bytes, 1), _GROUP_BATCHES)

    def _cut(self, picks: TakenRows) -> StreamBatch:
        """Adds the rows of one batch to `picks`. The step's delivery has no batch yet."""
        cursor, (size, drop_last, is_endless) = self._cursor, self._cutting
        if is_endless:
            self._fill(picks, size)
            return StreamBatch(Delivery(None, size, cursor.take_skipped()), cursor.position(), is_last=False)
        least = size if drop_last else 1
        rows = cursor.take(size, picks) if cursor.root.available(least) == least else 0
        if is_last := cursor.root.available(least) < least:
            cursor.take(size, TakenRows())
            cursor.root.restart()
        return StreamBatch(Delivery(None, rows, cursor.take_skipped()), cursor.position(), is_last)

    def _fill(self, picks: TakenRows, rows: int) -> None:
        cursor, empty_passes = self._cursor, 0
        while (taken := cursor.take(rows, picks)) < rows:
            rows, empty_passes = rows - taken, 0 if taken else empty_passes + 1
            # Where ranks outnumber the rows, a rank's share is empty in most passes.
            if empty_passes > 8 * cursor.policy.order.world_size:
                failed = f" One failed at {cursor.skipped[0].record}" if cursor.skipped else ""
                raise DataError(
                    f"The stream, or a part of its mix, has given no row in {empty_passes} passes. Check its "
                    f"files, and the steps that drop rows.{failed}"
                )
            cursor.root.restart()

    async def _finish(self, picks: TakenRows, steps: list[StreamBatch]) -> _Group:
        work, loaded_at = self.work, self.work.loaded_at
        await work.resources.cpu
        edges = [0, *accumulate(step.delivery.rows for step in steps)]
        if not edges[-1]:
            return _Group(steps, loaded_at)
        picks.count = edges[-1]
        tables, ids = picks.tables()
        result = await work.run(StreamJob(tables, ids, self._cursor.policy.order.steps_key, self._ops, edges))
        places, nodes = picks.places(), work.resources.pipeline.nodes

        def located(failure: Failure) -> LocatedFailure:
            return LocatedFailure.of(nodes[failure.node], failure.slot, places(failure.slot), failure.error)

        timings, size = list[Timing](), sum(table.nbytes for table in result.tables)
        with timed(timings, "batching", "transform", edges[-1]):
            made = [Delivery(None, 0)] * len(steps)
            for table in result.tables:
                first, last = (bisect_right(edges, slot) for slot in table.slots[[0, -1]].tolist())
                made[first - 1 : last] = cut_into_batches(
                    table, edges[first - 1 : last + 1], work.resources, located
                )
        work.stats.add(timings)
        work.stats.made_rows += edges[-1]
        work.stats.made_bytes += size
        self._batch_bytes = size // len(steps) + 1
        failures = {failure.slot: located(failure) for failure in reversed(result.failures)}
        for index, (step, (first, stop)) in enumerate(zip(steps, pairwise(edges), strict=True)):
            own = [failures[slot] for slot in sorted(failures) if first <= slot < stop]
            delivery = made[index]._replace(failures=[*step.delivery.failures, *own])
            steps[index] = step._replace(delivery=delivery)
        return _Group(steps, loaded_at)

    def close(self) -> None:
        if os.getpid() == self._pid:
            self.work.resources.stopped = True
            self.work.resources.close(*self.work.close())
            self._cursor.forget()
            self.work.release_inputs()


def _warn_of_uneven_loops(tree: Tree, position: StreamPosition) -> None:
    is_mixed = any(join.interleave and sum(map(bool, join.interleave.weights)) > 1 for join in tree.joins)
    if is_mixed and len({part.pass_number for part in position.parts}) > 1:
        warn(
            "a loop over a mix of streams ends when any part runs out, and the others go on in the next "
            "loop, so this one may be very short. Pass the loader `steps`, or use concat() to get every row."
        )


def rows_of(node: Node) -> Iterator[Any]:
    """Yields a stream's finished rows, made in the caller as pass 0 with seed 0 gives them."""
    program, order = compile_stream(node, None, None), StreamOrder(0, False, None, 0, 1, rotates=False)
    work = StreamWork(Resources(program.pipeline, RunSettings(_LOOK_MEMORY, 0), None), Stats())
    cursor = StreamCursor(
        work, program.tree, CursorOptions(order, "threads", None), StreamPosition.at_start(program.tree)
    )
    try:
        while cursor.take(1, picks := TakenRows()):
            yield from picks.tables()[0][0].finished_rows().rows
        cursor.root.restart()
    finally:
        work.resources.close()
        work.release_inputs()
