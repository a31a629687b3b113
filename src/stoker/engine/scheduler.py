"""Decides what starts when: spans to read, groups to load, and groups to make, all in the plan's order.

The scheduler is one thread's. Other threads tell it things by posting functions, so it needs no locks.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue

import numpy as np

from stoker.batch.batcher import Delivery, deliveries
from stoker.core.ranges import bounds_of
from stoker.engine.budget import READ_AHEAD, Budget, Sizer
from stoker.engine.group import Epoch, Group
from stoker.engine.resources import Resources
from stoker.executors.threads import start
from stoker.fetch.blocks import BlockReader
from stoker.fetch.span import Span
from stoker.plan.layout import ROW_OVERHEAD, split_evenly, thin_out

#: Windows smaller than this are read together.
_LEAST_SPAN_BYTES = 32 << 20


class Scheduler:
    def __init__(self, resources: Resources, epochs: Iterator[Epoch], batch_size: int) -> None:
        self._resources, self._epochs = resources, epochs
        self._inline = not resources.settings.workers
        self._budget = Budget(resources.settings.memory, resources.buffers)
        self._sizer = Sizer(resources.pipeline, batch_size, resources.workers, resources.settings.memory)
        self._reader = BlockReader(resources)
        self.inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        #: For the loop: groups in order, and an error where planning failed.
        self.outbox: SimpleQueue[Group | BaseException] = SimpleQueue()
        #: Spans that are being read or are ready, and that groups are still to be cut from.
        self._spans: deque[tuple[Epoch, Span]] = deque()
        #: Groups that the loop has not finished with, and those of them that wait for their turn.
        self._groups: deque[Group] = deque()
        self._waiting: deque[Group] = deque()
        self._span_bytes = self._tasks = self._tasks_with_turn = self._copies = 0
        self._needs_span = False
        self._current: Epoch | None = None
        self._reading, self._loading = self._read_ahead(), self._load_ahead()

    def advance(self) -> None:
        """Starts whatever can be started."""
        while not self._resources.stopped:
            while not self.inbox.empty():
                self.inbox.get()()
            self._open_turns()
            try:
                if not (next(self._loading, False) or next(self._reading, False)) and self.inbox.empty():
                    return
            except BaseException as error:
                self._reading = self._loading = iter(())
                self.outbox.put(error)

    def begin(self, epoch: Epoch) -> None:
        """The loop has reached `epoch`."""
        epoch.begun, self._current = True, epoch
        self._charge(0)
        for group in self._groups:
            if group.epoch is epoch and not group.epoch_turn.done():
                group.epoch_turn.set_result(None)

    def consumed(self) -> None:
        """The loop has taken the last batch of the oldest group."""
        group = self._groups.popleft()
        self._tasks -= group.tasks
        self._tasks_with_turn -= group.tasks
        self._charge(-group.charged)
        group.charged = 0

    def forget(self) -> None:
        """Frees the rows of a closed run at once: its parts refer to each other, so Python would not."""
        for group in self._groups.copy():
            for span in group.spans:
                span.held = {}
            group.result, group.turn, group.epoch_turn = Future(), Future(), Future()
        for _, span in self._spans.copy():
            span.held = {}
        self._budget.memory = 0

    def _charge(self, size: int) -> None:
        self._budget.charge(size)
        if self._current:
            self._current.stats.peak_bytes = max(self._current.stats.peak_bytes, self._budget.used)

    # Each generator below yields True when it has started something, and False while it must wait.

    def _read_ahead(self) -> Iterator[bool]:
        before: Epoch | None = None
        for epoch in self._epochs:
            plan = epoch.plan
            # Reading runs on into the next epoch, but no further.
            while not epoch.begun and (self._inline or not (before and before.begun) or self._is_filling()):
                yield False
            before = epoch
            for begin, end in self._span_ranges(epoch):
                expected = int((end - begin) * (self._resources.pipeline.held_row_bytes + ROW_OVERHEAD))
                while not self._admits_span(expected):
                    yield False
                ids = plan.ids(begin, end)
                span = Span.routed(
                    self._resources.pipeline,
                    begin,
                    plan.rows_of(ids),
                    ids,
                    plan.draw,
                    self._is_zero_copy(epoch),
                )
                self._reader.read(span, epoch.stats)
                self._track(span)
                self._spans.append((epoch, span))
                self._needs_span = False
                del ids, span
                yield True

    def _is_zero_copy(self, epoch: Epoch) -> bool:
        """Whether batches may be views of what was read. Not if a row may stand in after it was delivered."""
        plan, settings = epoch.plan, self._resources.settings
        all_arrive = self._resources.pipeline.only_batches and not settings.skip
        return not (plan.recipe.shuffle or settings.refill) and (plan.batching.world_size == 1 or all_arrive)

    def _is_filling(self) -> bool:
        return any(node.is_filling() for node in self._resources.pipeline.nodes)

    def _span_ranges(self, epoch: Epoch) -> Iterator[tuple[int, int]]:
        plan, settings = epoch.plan, self._resources.settings
        begin = int(plan.bounds(epoch.first_step, epoch.first_step)[0])
        if settings.refill:
            # Stand-ins come from anywhere in a batch's window.
            begin = int(plan.cuts[np.searchsorted(plan.cuts, begin, side="right") - 1])
        row_bytes = self._resources.pipeline.held_row_bytes + ROW_OVERHEAD
        most = max(int(settings.memory / 8 / row_bytes), 1)
        cuts = np.concatenate([[begin], plan.cuts[plan.cuts > begin]])
        if self._resources.pipeline.held_row_bytes:
            cuts = thin_out(cuts, min(int(_LEAST_SPAN_BYTES / row_bytes), most // 2, 1 << 17) + 1)
        if not plan.recipe.shuffle or not self._resources.pipeline.held_row_bytes:
            cuts = begin + bounds_of(split_evenly(np.diff(cuts), most))
        return zip(map(int, cuts), map(int, cuts[1:]), strict=False)

    def _admits_span(self, size: int) -> bool:
        if self._needs_span:
            # With nothing under way, nothing will free memory: it is read even over budget.
            return self._budget.admits(size) or not (self._groups or self._copies)
        if self._inline or self._span_bytes + size > READ_AHEAD * self._budget.memory:
            return False
        reads = sum(span.blocks for _, span in list(self._spans)[1:])
        enough = len(self._spans) > 1 and (not reads or reads > self._resources.blocks.limit)
        return not enough and self._budget.admits(size)

    def _track(self, span: Span) -> None:
        self._recharge(span)
        span.ready.add_done_callback(lambda _: self.inbox.put(partial(self._recharge, span)))

    def _recharge(self, span: Span) -> None:
        change = (span.size() if span.users else 0) - span.charged
        span.charged += change
        self._span_bytes += change
        self._charge(change)

    def _let_go(self, span: Span) -> None:
        span.users -= 1
        if not span.users:
            self._recharge(span)
            span.held, span.routes, span.ids = {}, {}, np.zeros(0, np.int64)

    def _load_ahead(self) -> Iterator[bool]:
        while True:
            while not self._spans:
                self._needs_span = True
                yield False
            epoch = self._spans[0][0]
            plan, step = epoch.plan, epoch.first_step
            while step < plan.steps:
                begin, end = plan.bounds(step, step + 1).tolist()
                self._drop_spans_before(epoch, begin, end)
                while not any(at is epoch and span.stop >= end for at, span in self._spans):
                    self._needs_span = True
                    yield False
                self._drop_spans_before(epoch, begin, end)
                while (group := self._next_group(epoch, step)) is None:
                    yield False
                step += len(group.bounds) - 1
                self._start(group)
                del group
                yield True
            self._drop_spans_before(epoch, plan.end, plan.end)

    def _drop_spans_before(self, epoch: Epoch, begin: int, end: int) -> None:
        """Lets go of all that lies before the batch from `begin` to `end`."""
        spans = self._spans
        while spans and spans[0][0] is epoch and spans[0][1].stop <= begin:
            self._let_go(spans.popleft()[1])
        if spans and spans[0][0] is epoch:
            span = spans[0][1]
            large = span.held and span.charged > self._budget.memory / 16
            if large and span.stop < end and span.stop - begin < begin - span.start:
                tail = self._reader.keep_tail(span, begin)
                spans[0] = (epoch, tail)
                self._copies += 1
                self._track(tail)
                tail.ready.add_done_callback(lambda _: self.inbox.put(partial(self._copied, span)))

    def _copied(self, span: Span) -> None:
        self._copies -= 1
        self._let_go(span)

    def _next_group(self, epoch: Epoch, step: int) -> Group | None:
        sizer, plan = self._sizer, epoch.plan
        if self._groups:
            ahead = sizer.depth + (2 * self._resources.io.limit if self._resources.pipeline.reads else 0)
            if self._inline or not sizer.has_learned or (self._tasks >= ahead and len(self._groups) >= 4):
                return None
        count = 1 if self._inline and self._resources.pipeline.user_code else sizer.batches_in_a_group()
        bounds = plan.bounds(step, min(step + count, plan.steps))
        # A batch that runs on into the next span or lent piece is a group by itself, since it costs a copy.
        stop = self._spans[0][1].zero_copy_until(int(bounds[0]))
        bounds = bounds[: max(int(np.searchsorted(bounds, stop, side="right")), 2)]
        rows = int(bounds[-1] - bounds[0])
        size = int(rows * sizer.row_bytes)
        # The oldest group is admitted even over budget: the loop waits for it, so nothing can free memory.
        if self._groups and not self._budget.admits(size):
            return None
        spans = [span for at, span in self._spans if at is epoch and span.start < bounds[-1]]
        tasks = sizer.tasks_in_a_batch(rows) if len(bounds) == 2 and not self._inline else 1
        return Group(self._resources, epoch, step, bounds, spans, tasks, size)

    def _start(self, group: Group) -> None:
        for span in group.spans:
            span.users += 1
        self._groups.append(group)
        self._waiting.append(group)
        self._tasks += group.tasks
        self._charge(group.charged)
        if group.epoch.begun:
            group.epoch_turn.set_result(None)
        self._open_turns()
        group.result = start(self._make(group))
        self.outbox.put(group)

    def _open_turns(self) -> None:
        while self._waiting and (
            self._tasks_with_turn < self._sizer.depth or len(self._groups) - len(self._waiting) < 3
        ):
            group = self._waiting.popleft()
            self._tasks_with_turn += group.tasks
            group.turn.set_result(None)

    async def _make(self, group: Group) -> list[Delivery]:
        """Runs on whichever thread its tasks leave it on."""
        outcome = await group.make()
        result = await deliveries(group, outcome)
        self.inbox.put(partial(self._made, group, *group.size(outcome)))
        return result

    def _made(self, group: Group, most_bytes: int, kept_bytes: int) -> None:
        self._sizer.learn(group.rows, most_bytes, sum(group.seconds))
        group.epoch.stats.made_rows += group.rows
        group.epoch.stats.made_bytes += kept_bytes
        self._budget.warn_if_oversized(most_bytes)
        self._charge(most_bytes - group.charged)
        self._charge(kept_bytes - most_bytes)
        group.charged = kept_bytes
        for span in group.spans:
            self._let_go(span)
        group.spans = []
