"""The ordered loop: hands the scheduler's groups to the caller, step by step."""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from functools import partial
from queue import Empty
from typing import Any, TypeVar

from stoker.batch.batcher import Delivery
from stoker.batch.wide import Handover, WideBatch
from stoker.core.errors import ConfigError, WorkerError, warn
from stoker.engine.group import Epoch, Group
from stoker.engine.pipeline import Pipeline
from stoker.engine.resources import Resources, Settings
from stoker.engine.scheduler import Scheduler
from stoker.executors.threads import start
from stoker.graph.work import Timing, timed
from stoker.protocols.executor import Executor

T = TypeVar("T")

#: Without a timeout, a wait of this many seconds gets a warning.
PATIENCE = 60.0
_CLOSE_SECONDS = 1.0
#: The loader is well ahead once this many groups in a row were ready before the loop asked.
_WELL_AHEAD = 16


class Run:
    """Goes through `first`, and reads on into the epochs that `following` gives, until it is closed."""

    def __init__(
        self,
        pipeline: Pipeline,
        settings: Settings,
        executor: Executor | None,
        first: Epoch,
        following: Callable[[Epoch], Epoch] | None = None,
    ) -> None:
        self._resources = Resources(pipeline, settings, executor)
        #: The epoch that `deliveries` goes through next.
        self.epoch = first
        self._chain = _Chain(first, following)
        self._scheduler = Scheduler(self._resources, self._chain.epochs(), first.plan.batching.batch_size)
        self._pid = os.getpid()
        self._punctual = 0
        self._handover = Handover(self._resources.tensors)
        #: Under `one_ahead`, since when the caller has waited. Only that counts as waiting, or to a timeout.
        self._wanted_since = 0.0
        self._thread: threading.Thread | None = None
        if settings.workers:
            self._thread = threading.Thread(target=self._plan, name="stoker-plan", daemon=True)
            self._thread.start()

    def _plan(self) -> None:
        while not self._resources.stopped:
            self._resources.priority.adopt()
            self._scheduler.inbox.get()()
            self._scheduler.advance()

    def deliveries(self) -> Iterator[Delivery]:
        """The steps of `epoch`, which moves on to the next one as the last step is handed over."""
        epoch, scheduler = self.epoch, self._scheduler
        scheduler.inbox.put(partial(scheduler.begin, epoch))
        step = epoch.first_step
        while step < epoch.plan.steps:
            asked = time.perf_counter()
            if self._thread is None:
                scheduler.advance()
            group = self._wait(lambda seconds: scheduler.outbox.get(timeout=seconds), asked)
            if not isinstance(group, Group):
                raise group
            steps = self._steps_of(group, asked)
            epoch.stats.waited_for_reads += max(group.loaded_at - max(asked, self._wanted_since), 0)
            step += len(group.bounds) - 1
            del group
            while len(steps) > 1:
                yield self._take(steps)
                self._check_open()
            scheduler.inbox.put(scheduler.consumed)
            if step == epoch.plan.steps:
                self.epoch = self._chain.after(epoch) or epoch
            yield self._take(steps)

    def _take(self, steps: list[Delivery]) -> Delivery:
        step = steps.pop()
        if type(step.batch) is not WideBatch:
            return step
        return Delivery(self._handover.take(step.batch, steps and steps[-1].batch), *step[1:])

    def one_ahead(self, send: Callable[[Any], T], receive: Callable[[T], Any]) -> Iterator[Delivery]:
        """`deliveries`, each batch going to `send` on another thread while the caller has the last one."""
        epoch, deliveries = self.epoch, self.deliveries()

        async def fetch() -> Delivery:
            if self._thread is not None:
                await self._resources.ahead
            delivery = next(deliveries)
            timings: list[Timing] = []
            with timed(timings, "device", "transform", delivery.rows):
                batch = send(delivery.batch) if delivery.rows else None
            epoch.stats.add(timings)
            return delivery._replace(batch=batch)

        upcoming = None
        for left in reversed(range(epoch.plan.steps - epoch.first_step)):
            self._wanted_since = time.perf_counter()
            self._check_open()
            upcoming = upcoming or start(fetch())
            while not futures.wait([upcoming], 0.25).done:
                self._check_open()
            delivery = upcoming.result()
            self._wanted_since = math.inf
            upcoming = start(fetch()) if left and self._thread is not None else None
            yield delivery._replace(batch=receive(delivery.batch)) if delivery.rows else delivery

    def _steps_of(self, group: Group, asked: float) -> list[Delivery]:
        self._punctual = self._punctual + 1 if group.result.done() else 0
        self._resources.priority.ahead = self._punctual >= _WELL_AHEAD
        self._wait(group.result.exception, asked)
        steps: list[Delivery] = group.result.result()
        steps.reverse()
        return steps

    def _wait(self, wait: Callable[[float], T], since: float) -> T:
        resources, warned = self._resources, False
        limit = resources.settings.timeout or PATIENCE
        while True:
            self._check_open()
            resources.loop_waits = True
            try:
                return wait(min(limit / 4, 0.25))
            except (Empty, futures.TimeoutError):
                pass
            finally:
                resources.loop_waits = False
            if resources.settings.timeout and resources.executor and resources.executor.is_starting():
                since = time.perf_counter()
            if time.perf_counter() - max(since, self._wanted_since) > limit and not warned:
                step = resources.slowest_step() or "a step"
                message = f"no batch has come for {limit:g} s: {step} is still running."
                if resources.settings.timeout:
                    raise WorkerError(
                        f"{message[0].upper()}{message[1:]} If it is just slow, raise `timeout`."
                    )
                warn(f"{message} To make a hang an error, pass `timeout`.")
                warned = True

    def _check_open(self) -> None:
        if self._resources.stopped:
            raise ConfigError("The loader was closed during this loop. Start a new loop to use it again.")

    def close(self) -> None:
        """May be called from any thread, and by the garbage collector."""
        if self._resources.stopped or os.getpid() != self._pid:
            return
        threads = self._resources.close()
        self._scheduler.inbox.put(lambda: None)
        deadline = time.monotonic() + _CLOSE_SECONDS
        for thread in [self._thread, *threads]:
            if thread is not None and thread is not threading.current_thread():
                thread.join(max(deadline - time.monotonic(), 0))
        self._scheduler.forget()
        self._resources.pipeline.release()


class _Chain:
    """The epochs in turn, each made once for both the scheduler and the loop."""

    def __init__(self, first: Epoch, following: Callable[[Epoch], Epoch] | None) -> None:
        self._first, self._following = [first], following
        self._lock = threading.Lock()

    def after(self, epoch: Epoch) -> Epoch | None:
        with self._lock:
            if epoch.next is None and self._following is not None:
                epoch.next = self._following(epoch)
        return epoch.next

    def epochs(self) -> Iterator[Epoch]:
        epoch: Epoch | None = self._first.pop()
        while epoch is not None:
            yield epoch
            epoch = self.after(epoch)
