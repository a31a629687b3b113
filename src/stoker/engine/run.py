"""The ordered loop: hands the scheduler's groups to the caller, step by step."""

from __future__ import annotations

import _thread
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from stoker.batch.deliver import Delivery
from stoker.batch.group import Epoch
from stoker.batch.wide import Handover, WideBatch
from stoker.core.clock import Timing, timed
from stoker.engine.scheduler import Scheduler
from stoker.engine.waiting import Waiter
from stoker.runtime.resources import Resources

T = TypeVar("T")

#: Between two loops, what has been read ahead is kept this long. It is enough to save a checkpoint.
IDLE_SECONDS = 3.0
#: That time is counted in this many waits. A process that is suspended, however long, so uses up only one.
_IDLE_WAITS = 6
#: The loader is well ahead once this many groups in a row were ready before the loop asked.
_WELL_AHEAD = 16


class Run:
    """Goes through an epoch, and with `reads_on` through the later ones, until it is closed."""

    def __init__(
        self, resources: Resources, epoch: Epoch, reads_on: bool, on_idle: Callable[[Run], None]
    ) -> None:
        self._resources, self._on_idle = resources, on_idle
        #: The epoch that `deliveries` goes through next.
        self.epoch = epoch
        self._scheduler = Scheduler(resources, epoch, reads_on)
        self._handover = Handover(resources.tensors)
        self._pid, self._punctual = os.getpid(), 0
        self._waiter = Waiter(resources)
        self._thread = threading.Thread(target=self._schedule, name="stoker-plan", daemon=True)
        self._has_begun = False

    def _start_thread(self) -> None:
        """Runs on a bare thread. Ctrl-C in `Thread.start` would leave the thread listed, and never run."""
        try:
            self._thread.start()
        except BaseException as error:
            self._waiter.error = error

    def _schedule(self) -> None:
        empty_waits = 0
        try:
            while not self._resources.stopped:
                self._resources.priority.adopt()
                try:
                    self._scheduler.inbox.get(timeout=IDLE_SECONDS / _IDLE_WAITS)()
                    empty_waits = 0
                except Empty:
                    if (empty_waits := empty_waits + 1) >= _IDLE_WAITS:
                        self._on_idle(self)
                self._scheduler.advance()
        except BaseException as error:
            self._waiter.error = error

    def deliveries(self) -> Iterator[Delivery]:
        """Yields the steps of `epoch`, which moves on to the next one as the last step is handed over."""
        epoch, scheduler, inline = self.epoch, self._scheduler, not self._resources.settings.workers
        scheduler.inbox.put(partial(scheduler.begin, epoch))
        if not inline and not self._has_begun:
            self._has_begun = True
            _thread.start_new_thread(self._start_thread, ())
        step, stop = epoch.stretch.first, epoch.stretch.stop
        while step < stop:
            asked, result = time.perf_counter(), epoch.result_at(step)
            if inline:
                scheduler.advance()
            self._punctual = self._punctual + 1 if result.qsize() else 0
            self._resources.priority.ahead = self._punctual >= _WELL_AHEAD
            group, steps = self._waiter.wait(result, asked)
            epoch.results.pop(step, None)
            epoch.stats.waited_for_reads += max(
                group.cost.loaded_at - max(asked, self._waiter.wanted_since), 0
            )
            step += len(group.bounds) - 1
            steps.reverse()
            while len(steps) > 1:
                yield self._take(steps)
                self._waiter.check_open()
            scheduler.inbox.put(partial(scheduler.consumed, group))
            if step == stop:
                self.epoch = epoch.following()
            yield self._take(steps)

    def _take(self, steps: list[Delivery]) -> Delivery:
        step = steps.pop()
        if type(step.batch) is not WideBatch:
            return step
        return Delivery(self._handover.take(step.batch), *step[1:])

    def one_ahead(self, send: Callable[[Any], T], receive: Callable[[T], Any]) -> Iterator[Delivery]:
        """Like `deliveries`, but each batch goes to `send` on another thread, one step ahead."""
        epoch, deliveries, threaded = self.epoch, self.deliveries(), self._resources.settings.workers
        mailbox: SimpleQueue[Delivery | BaseException] = SimpleQueue()

        def fetch() -> None:
            try:
                delivery, timings = next(deliveries), list[Timing]()
                with timed(timings, "device", "transform", delivery.rows):
                    batch = send(delivery.batch) if delivery.rows else None
                epoch.stats.add(timings)
                mailbox.put(delivery._replace(batch=batch))
            except BaseException as error:
                mailbox.put(error)

        for step in range(first := epoch.stretch.first, stop := epoch.stretch.stop):
            self._waiter.wanted_since = time.perf_counter()
            if step == first or not threaded:
                self._resources.ahead.post(fetch)
            delivery = self._waiter.wait(mailbox, math.inf)
            self._waiter.wanted_since = math.inf
            if step + 1 < stop and threaded:
                self._resources.ahead.post(fetch)
            yield delivery._replace(batch=receive(delivery.batch)) if delivery.rows else delivery

    def close(self) -> None:
        """May be called from any thread, by the garbage collector, and again after an interruption."""
        if os.getpid() == self._pid:
            self._resources.stopped = True
            self._scheduler.inbox.put(lambda: None)
            self._resources.close(self._thread)
            self._scheduler.forget()
            self._resources.pipeline.release()
