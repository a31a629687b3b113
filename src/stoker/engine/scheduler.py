"""Decides what starts when: spans to read, groups to load, and groups to make, all in the plan's order.

Only one thread runs the scheduler. Others tell it things by posting functions, so it needs no locks.
"""

from __future__ import annotations

import math
from bisect import insort
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from queue import SimpleQueue

import numpy as np

from stoker.batch.batcher import make_batches
from stoker.batch.group import Epoch, Group
from stoker.core.buffers import Outgrown
from stoker.core.keys import Ints
from stoker.engine.budget import READ_AHEAD, Budget, Sizer
from stoker.executors.threads import start
from stoker.fetch.blocks import BlockReader
from stoker.fetch.span import Span
from stoker.plan.layout import ROW_OVERHEAD, SHORT_WINDOW_ROWS
from stoker.runtime.resources import Resources

#: Windows that are smaller than both of these are read together.
_LEAST_SPAN_BYTES, _LEAST_SPAN_ROWS = 32 << 20, 1 << 17


class Scheduler:
    def __init__(self, resources: Resources, first: Epoch, reads_on: bool) -> None:
        self._resources, self._inline = resources, not resources.settings.workers
        self._budget = Budget(resources.settings.memory, resources.buffers)
        self._sizer = Sizer(resources, first.plan.usual_rows)
        self._reader = BlockReader(resources)
        self.inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        #: Spans that are being read or are ready, and that groups are still to be cut from.
        self._spans: deque[tuple[Epoch, Span]] = deque()
        #: Groups that the loop has not finished with, in the plan's order.
        self._groups: list[Group] = []
        #: Groups whose rows were larger than expected. They gave up, and start again a batch at a time.
        self._outgrown: list[Group] = []
        self._span_bytes = 0
        self._needs_span = False
        self._current = first
        self._reading, self._loading = self._read_ahead(first, reads_on), self._load_ahead()

    def advance(self) -> None:
        """Starts whatever can be started."""
        while not self._resources.stopped:
            while not self.inbox.empty():
                self.inbox.get()()
            self._open_turns()
            started = self._restart() if self._outgrown else next(self._loading) or next(self._reading, False)
            if not started and self.inbox.empty():
                return

    def begin(self, epoch: Epoch) -> None:
        """The loop has reached `epoch`."""
        self._current = epoch
        self._charge(0)
        epoch.begun.set_result(None)

    def consumed(self, group: Group) -> None:
        """The loop has taken the group's last batch."""
        self._groups.remove(group)
        self._charge(-group.charged)

    def forget(self) -> None:
        """Frees the rows of a closed run at once. Its parts refer to each other, so Python would not."""
        groups, self._reading = [*self._groups, *self._outgrown], iter(())
        for span in [span for _, span in self._spans.copy()] + [s for group in groups for s in group.spans]:
            span.clear()
        for group in groups:
            group.turn.cancel()
            group.epoch.begun.cancel()
            group.epoch.results.clear()

    def _charge(self, size: int) -> None:
        self._budget.charge(size)
        self._current.stats.peak_bytes = max(self._current.stats.peak_bytes, self._budget.used)

    # Each generator below yields True when it has started something, and False while it must wait.

    def _read_ahead(self, epoch: Epoch, reads_on: bool) -> Iterator[bool]:
        pipeline, before, plan, begin = self._resources.pipeline, None, None, 0
        row_bytes = pipeline.held_row_bytes + ROW_OVERHEAD
        while before is None or reads_on:
            # A user's order may depend on the epoch before, so it is asked for only when its loop begins.
            waits = self._inline or (epoch.plan.recipe.order and epoch.plan is not plan)
            # Reading runs on into the next epoch, but no further.
            while not epoch.begun.done() and (
                waits or not (before and before.done()) or any(n.is_filling() for n in pipeline.nodes)
            ):
                yield False
            first, last = (
                int(epoch.plan.bounds(at, at)[0]) for at in (epoch.stretch.first, epoch.stretch.stop)
            )
            if epoch.plan is not plan:
                plan = epoch.plan
                # Stand-ins come from anywhere in a batch's window.
                begin = plan.window_at(first)[0] if self._resources.settings.refill else first
            while begin < last:
                end = self._end_of_span(epoch, begin, row_bytes)
                while not self._admits_span(int((end - begin) * row_bytes)):
                    yield False
                span = self._routed(epoch, begin, end)
                while not self._admits_span(span.size()):
                    yield False
                self._reader.read(span, epoch.stats)
                self._recharge(span)
                span.ready.add_done_callback(partial(self._on_ready, span))
                self._spans.append((epoch, span))
                self._needs_span, begin = False, span.stop
                del span
                yield True
            before, epoch = epoch.begun, epoch.following()

    def _end_of_span(self, epoch: Epoch, begin: int, row_bytes: float) -> int:
        """A span is a window, or several small ones. A window that is too large may be read in parts."""
        plan, is_held = epoch.plan, self._resources.pipeline.held_row_bytes
        most, end = max(int(self._budget.memory / 8 / row_bytes), 1), plan.window_at(begin)[1]
        least = min(_LEAST_SPAN_BYTES / row_bytes, most // 2, _LEAST_SPAN_ROWS) if is_held else 0
        while end < plan.end and end - begin <= least:
            end = plan.window_at(end)[1]
        if plan.recipe.shuffle and is_held:
            # The order must not follow the budget, so a small one reads a default window in several parts.
            fits = plan.recipe.shuffle_window or (end - begin) * row_bytes <= self._budget.memory / 3
            most = end - begin if fits or end - begin <= SHORT_WINDOW_ROWS * 9 // 8 else SHORT_WINDOW_ROWS
        return begin + math.ceil((end - begin) / math.ceil((end - begin) / most))

    def _routed(self, epoch: Epoch, begin: int, end: int) -> Span:
        plan, settings, pipeline = epoch.plan, self._resources.settings, self._resources.pipeline
        # Batches may be views of what was read, unless a row may stand in after it was delivered.
        all_arrive = not plan.keeps_steps or (pipeline.only_batches and not settings.skip)
        in_order = not (plan.recipe.shuffle or plan.recipe.cuts or plan.recipe.order)
        zero_copy = all_arrive and in_order and not settings.refill
        while True:
            ids = plan.ids(begin, end)
            span = Span.routed(pipeline, begin, plan.rows_of(ids), ids, plan.draw, zero_copy=zero_copy)
            # The rows of these very blocks may be far larger than the mean.
            if plan.recipe.shuffle or span.size() <= settings.memory / 4 or end == begin + 1:
                return span
            end = (begin + end) // 2

    def _admits_span(self, size: int) -> bool:
        if self._needs_span:
            # With nothing under way, nothing will free memory: it is read even over budget.
            return self._budget.admits(size) or not self._groups
        if self._inline or self._span_bytes + size > READ_AHEAD * self._budget.memory:
            return False
        reads = sum(held.blocks for _, span in list(self._spans)[1:] for held in span.held.values())
        enough = len(self._spans) > 1 and (not reads or reads > self._resources.blocks.limit)
        return not enough and self._budget.admits(size)

    def _on_ready(self, span: Span, _: object) -> None:
        self.inbox.put(partial(self._recharge, span))

    def _recharge(self, span: Span) -> None:
        change = (span.size() if span.users else 0) - span.charged
        span.charged += change
        self._span_bytes += change
        self._charge(change)

    def _let_go(self, *spans: Span) -> None:
        for span in spans:
            span.users -= 1
            if not span.users:
                self._recharge(span)
                span.clear()

    def _load_ahead(self) -> Iterator[bool]:
        while True:
            while not self._spans:
                self._needs_span = True
                yield False
            epoch = self._spans[0][0]
            plan, step = epoch.plan, epoch.stretch.first
            while step < plan.steps:
                if step == epoch.stretch.stop:
                    # The next loop goes on in the same pass, with the spans that this one has left.
                    epoch = epoch.following()
                begin, end = plan.bounds(step, step + 1).tolist()
                self._drop_spans_before(epoch, begin)
                yield from self._keep_only_tail(epoch, begin, end)
                while not any(at.plan is plan and span.stop >= end for at, span in self._spans):
                    self._needs_span = True
                    yield False
                self._drop_spans_before(epoch, begin)
                while not (steps := self._start_next(epoch, step)):
                    yield False
                step += steps
                yield True
            self._drop_spans_before(epoch, plan.end)

    def _drop_spans_before(self, epoch: Epoch, position: int) -> None:
        while self._spans and self._spans[0][0].plan is epoch.plan and self._spans[0][1].stop <= position:
            self._let_go(self._spans.popleft()[1])

    def _keep_only_tail(self, epoch: Epoch, begin: int, end: int) -> Iterator[bool]:
        """Copies the end of a large span, so that a batch which runs on into the next does not hold both."""
        for _, span in list(self._spans)[:1]:
            large = span.held and span.charged > self._budget.memory / 16
            if large and span.stop < end and span.stop - begin < begin - span.start:
                while not span.ready.done():
                    yield False
                span.ready.result()
                self._spans[0] = (epoch, span.tail(begin))
                self._recharge(self._spans[0][1])
                self._let_go(span)

    def _start_next(self, epoch: Epoch, step: int) -> int:
        """Starts a group at `step` if there is room for one, and returns the number of its batches."""
        sizer, plan, resources = self._sizer, epoch.plan, self._resources
        if self._groups:
            ahead = sizer.depth + (2 * resources.io.limit if resources.pipeline.reads else 0)
            enough = len(self._groups) >= 4 and sum(group.pieces for group in self._groups) >= ahead
            if enough or not sizer.has_learned:
                return 0
        count = 1 if self._inline and resources.pipeline.user_code else sizer.batches_in_a_group()
        bounds = plan.bounds(step, min(step + count, epoch.stretch.stop))
        # A batch that runs on into the next span or block is a group by itself, since it costs a copy.
        stop = self._spans[0][1].zero_copy_until(int(bounds[0]))
        bounds = bounds[: max(int(np.searchsorted(bounds, stop, side="right")), 2)]
        spans = [span for at, span in self._spans if at.plan is plan and span.start < bounds[-1]]
        return len(bounds) - 1 if self._start(epoch, step, bounds, spans, is_oldest=not self._groups) else 0

    def _restart(self) -> bool:
        """Starts the first batch of the oldest group that gave up, if there is room for it."""
        old = min(self._outgrown, key=lambda group: group.order)
        is_oldest = not self._groups or old.order < self._groups[0].order
        if not self._start(old.epoch, old.first_step, old.bounds[:2], old.spans, is_oldest=is_oldest):
            return False
        old.first_step, old.bounds = old.first_step + 1, old.bounds[1:]
        if len(old.bounds) == 1:
            self._outgrown.remove(old)
            self._let_go(*old.spans)
        return True

    def _start(self, epoch: Epoch, step: int, bounds: Ints, spans: list[Span], *, is_oldest: bool) -> bool:
        rows, is_one_batch = int(bounds[-1] - bounds[0]), len(bounds) == 2
        size = int(rows * self._sizer.row_bytes)
        # The oldest group is admitted even over budget: the loop waits for it, so nothing can free memory.
        if not is_oldest and (self._inline or not self._budget.admits(size)):
            return False
        pieces = self._sizer.tasks_in_a_batch(rows) if is_one_batch else 1
        most = math.inf if is_oldest and is_one_batch else self._budget.most_for(size)
        group = Group(self._resources, epoch, step, bounds, spans, pieces, size, most)
        for span in spans:
            span.users += 1
        insort(self._groups, group, key=lambda each: each.order)
        self._charge(size)
        self._open_turns()
        start(self._make(group))
        return True

    def _open_turns(self) -> None:
        """Lets only the groups nearest to the loop be made, so that those further on do not delay them."""
        pieces = 0
        for count, group in enumerate(self._groups):
            if count >= 3 and pieces >= self._sizer.depth:
                return
            pieces += group.pieces
            if not group.turn.done():
                group.turn.set_result(None)

    async def _make(self, group: Group) -> None:
        result = group.epoch.result_at(group.first_step)
        try:
            deliveries = await make_batches(group)
        except Outgrown as outgrown:
            self.inbox.put(partial(self._gave_up, group, outgrown.row_bytes, outgrown.size))
        except BaseException as error:
            if self._resources.stopped:
                # Its frames refer to it, and would keep the task's rows until Python's next full collection.
                error.__traceback__ = None
            else:
                result.put(error)
        else:
            self.inbox.put(partial(self._made, group))
            result.put((group, deliveries))

    def _gave_up(self, group: Group, row_bytes: float, size: int) -> None:
        needed = max(size * group.pieces, 1.5 * group.charged) / len(group.positions)
        self._sizer.row_bytes = max(self._sizer.row_bytes, row_bytes, needed)
        self.consumed(group)
        self._outgrown.append(group)
        group.turn.cancel()

    def _made(self, group: Group) -> None:
        most_bytes, stats = self._sizer.learn(group), group.epoch.stats
        stats.made_rows += len(group.positions)
        stats.made_bytes += group.cost.output_bytes
        self._charge(most_bytes - group.charged)
        self._charge(group.cost.output_bytes - most_bytes)
        group.charged = group.cost.output_bytes
        self._let_go(*group.spans)
        group.spans = []
        self._budget.warn_if_oversized(most_bytes)
