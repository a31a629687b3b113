"""The ordered loop: hands the scheduler's groups to the caller, step by step."""

from __future__ import annotations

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
from stoker.core.errors import ConfigError, WorkerError, warn
from stoker.engine.scheduler import Scheduler
from stoker.runtime.resources import Resources

T = TypeVar("T")

#: Without a timeout, a wait of this many seconds gets a warning.
PATIENCE = 60.0
#: Between two loops, what has been read ahead is kept this long. It is enough to save a checkpoint.
IDLE_SECONDS = 3.0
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
        #: Under `one_ahead`, since when the caller has waited. Only that counts as waiting, or to a timeout.
        self._wanted_since = 0.0
        #: What has ended the scheduler's thread. The loop raises it.
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._schedule, name="stoker-plan", daemon=True)

    def _schedule(self) -> None:
        try:
            while not self._resources.stopped:
                self._resources.priority.adopt()
                try:
                    self._scheduler.inbox.get(timeout=IDLE_SECONDS)()
                except Empty:
                    self._on_idle(self)
                self._scheduler.advance()
        except BaseException as error:
            self._error = error

    def deliveries(self) -> Iterator[Delivery]:
        """Yields the steps of `epoch`, which moves on to the next one as the last step is handed over."""
        epoch, scheduler, inline = self.epoch, self._scheduler, not self._resources.settings.workers
        scheduler.inbox.put(partial(scheduler.begin, epoch))
        if not inline and self._thread.ident is None:
            self._thread.start()
        step, stop = epoch.stretch.first, epoch.stretch.stop
        while step < stop:
            asked, result = time.perf_counter(), epoch.result_at(step)
            if inline:
                scheduler.advance()
            self._punctual = self._punctual + 1 if result.qsize() else 0
            self._resources.priority.ahead = self._punctual >= _WELL_AHEAD
            group, steps = self._wait(result, asked)
            epoch.results.pop(step, None)
            epoch.stats.waited_for_reads += max(group.cost.loaded_at - max(asked, self._wanted_since), 0)
            step += len(group.bounds) - 1
            steps.reverse()
            while len(steps) > 1:
                yield self._take(steps)
                self._check_open()
            scheduler.inbox.put(partial(scheduler.consumed, group))
            if step == stop:
                self.epoch = epoch.following()
            yield self._take(steps)

    def _take(self, steps: list[Delivery]) -> Delivery:
        step = steps.pop()
        if type(step.batch) is not WideBatch:
            return step
        return Delivery(self._handover.take(step.batch, steps and steps[-1].batch), *step[1:])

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
            self._wanted_since = time.perf_counter()
            if step == first or not threaded:
                self._resources.ahead.post(fetch)
            delivery = self._wait(mailbox, math.inf)
            self._wanted_since = math.inf
            if step + 1 < stop and threaded:
                self._resources.ahead.post(fetch)
            yield delivery._replace(batch=receive(delivery.batch)) if delivery.rows else delivery

    def _wait(self, mailbox: SimpleQueue[Any], since: float) -> Any:
        """Returns what comes into the mailbox, or raises it."""
        resources, warned = self._resources, False
        timeout, executor = resources.settings.timeout, resources.executor
        while True:
            self._check_open()
            if mailbox.empty() and os.getpid() != self._pid:
                raise ConfigError("This loop began before a fork, which stops its threads. Start a new loop.")
            resources.loop_waits += since < math.inf
            try:
                outcome = mailbox.get(timeout=min((timeout or PATIENCE) / 4, 0.25))
                break
            except Empty:
                pass
            finally:
                resources.loop_waits -= since < math.inf
            if timeout and executor and executor.is_starting():
                since = max(since, time.perf_counter())
            if time.perf_counter() - max(since, self._wanted_since) > (timeout or PATIENCE) and not warned:
                step, warned = resources.slowest_step() or "a step", True
                message = f"batch has come for {timeout or PATIENCE:g} s: {step} is still running."
                if timeout:
                    raise WorkerError(f"No {message} If it is just slow, raise `timeout`.")
                warn(f"no {message} To make a hang an error, pass `timeout`.")
        self._check_open()
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def _check_open(self) -> None:
        if self._resources.stopped:
            raise ConfigError("The loader was closed during this loop. Start a new loop to use it again.")
        if self._error is not None:
            raise self._error

    def close(self) -> None:
        """May be called from any thread, by the garbage collector, and again after an interruption."""
        if os.getpid() == self._pid:
            self._resources.stopped = True
            self._scheduler.inbox.put(lambda: None)
            self._resources.close(self._thread)
            self._scheduler.forget()
            self._resources.pipeline.release()
