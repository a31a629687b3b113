"""What the stages of a running stream share, and how each keeps ahead of the next."""

from __future__ import annotations

import contextlib
import copy
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

from stoker.core.errors import warn
from stoker.core.sizes import format_bytes
from stoker.executors.threads import Pool, Stopped, ThreadPool, finished
from stoker.protocols.inputs import Inputs
from stoker.runtime.resources import Resources, ThreadMonitor
from stoker.runtime.stats import Stats
from stoker.streams.job import Result, StreamJob

T = TypeVar("T")

#: How soon a waiting thread notices that the run has been closed.
_POLL_SECONDS = 0.1


class StreamWork:
    """The threads, open inputs and counts that all stages of one running stream share."""

    def __init__(self, resources: Resources, stats: Stats) -> None:
        self.resources, self.ops = resources, resources.pipeline.program.ops
        #: Those of the current loop. It is a list, so that the work that `inner` returns follows a change.
        self._stats = [stats]
        #: When the reads ended of the latest window that the batches have come to.
        self.loaded_at = 0.0
        self.pools: set[Pool] = set()
        #: Blocks have threads of their own, so that the rows of one window never queue behind the next ones.
        self.for_blocks = self.pool("window", resources.workers + bool(resources.executor))
        self.pools.add(self.for_blocks)
        self._inputs: dict[Inputs, Inputs] = {}
        self._outer: StreamWork | None = None
        self._inner: set[StreamWork] = set()
        self._is_closed = self._has_warned = False
        self._held: dict[int, int] = {}

    @property
    def stats(self) -> Stats:
        return self._stats[0]

    @stats.setter
    def stats(self, stats: Stats) -> None:
        self._stats[0] = stats

    @property
    def is_stopped(self) -> bool:
        return self._is_closed or self.resources.stopped

    def inner(self) -> StreamWork:
        """Returns a part of this work that can be closed by itself."""
        work = copy.copy(self)
        work.pools, work._outer, work._inner = set(), self, set()
        self._inner.add(work)
        return work

    def pool(self, name: str, threads: int) -> Pool:
        resources = self.resources
        return ThreadPool(name, threads, resources.priority) if resources.settings.workers else Pool()

    def own(self, inputs: Inputs) -> Inputs:
        """Returns this run's copy of some inputs, which holds whatever their readers share."""
        return self._inputs.get(inputs) or self._inputs.setdefault(inputs, copy.copy(inputs))

    def release_inputs(self) -> None:
        for inputs in self._inputs.copy().values():
            inputs.release()

    def result_of(self, future: Future[T]) -> T:
        return self.wait(mailbox_of(future))

    def has_user_code(self, ops: range) -> bool:
        return any(self.ops[at].user_code for at in ops)

    async def run(self, job: StreamJob) -> Result:
        """Runs a job in a worker if it meets a user's code. Otherwise it runs on the calling thread."""
        resources, result = self.resources, None
        is_remote = self.has_user_code(job.ops) or (resources.settings.always_remote and job.ops)
        if resources.executor and is_remote and any(map(len, job.tables)):
            result = await finished(resources.submit(job))
            await resources.cpu
        if result is None:
            with ThreadMonitor(resources) as monitor:
                result = job.run(resources.pipeline.program, monitor)
        self.stats.add(result.timings)
        return result

    def charge(self, holder: object, size: int) -> None:
        """Counts some bytes for as long as their holder lives."""
        self._held[id(holder)] = size
        weakref.finalize(holder, self._held.pop, id(holder)).atexit = False
        held, memory = sum(self._held.copy().values()), self.resources.settings.memory
        self.stats.peak_bytes = max(self.stats.peak_bytes, held)
        if held > memory and not self._has_warned:
            self._has_warned = True
            warn(
                f"the stream's open windows and batches take {format_bytes(held)}, more than "
                f"memory={format_bytes(memory)}. Raise `memory`, or lower `shuffle_window`."
            )

    def wait(self, mailbox: SimpleQueue[Any]) -> Any:
        """Returns what comes into a mailbox, or raises it. The loop's own thread uses `Waiter` instead."""
        while not self.is_stopped:
            with contextlib.suppress(Empty):
                if isinstance(outcome := mailbox.get(timeout=_POLL_SECONDS), BaseException):
                    raise outcome
                return outcome
        raise Stopped

    def close(self) -> list[threading.Thread]:
        """Returns the threads that are still to be joined."""
        self._is_closed = True
        if self._outer:
            self._outer._inner.discard(self)
        owners: list[Pool | StreamWork] = [*self.pools.copy(), *self._inner.copy()]
        return [thread for owner in owners for thread in owner.close()]


def mailbox_of(future: Future[Any]) -> SimpleQueue[Any]:
    mailbox: SimpleQueue[Any] = SimpleQueue()
    future.add_done_callback(lambda done: mailbox.put(done.exception() or done.result()))
    return mailbox


class Prefetcher(Generic[T]):
    """Goes through an iterator on a thread of its own, and keeps up to `most()` items ready.

    Without workers there is no thread, and each item is made when it is asked for.
    """

    def __init__(self, work: StreamWork, items: Iterator[T], most: Callable[[], float]) -> None:
        self._work, self._items, self._most = work, items, most
        self._pool = work.pool("stream", 1)
        self._ready: SimpleQueue[T | BaseException | None] = SimpleQueue()
        self._asked = 0

    def next(self, wait: Callable[[SimpleQueue[Any]], Any] | None = None) -> T | None:
        """Returns the next item, or None at the end. After that it must not be called again."""
        self._work.pools.add(self._pool)
        self._ask_for(1)
        item = (wait or self._work.wait)(self._ready)
        self._asked -= 1
        if item is None:
            self._pool.close()
            self._work.pools.discard(self._pool)
        elif isinstance(self._pool, ThreadPool):
            self._ask_for(int(self._most()))
        return item

    def _ask_for(self, count: int) -> None:
        if self._work.is_stopped:
            self._pool.close()
        for _ in range(count - self._asked):
            self._asked += 1
            self._pool.post(self._make_one)

    def _make_one(self) -> None:
        try:
            self._ready.put(next(self._items, None))
        except Stopped as stopped:
            # Its frames refer to it, and would keep the rows alive.
            self._ready.put(stopped.with_traceback(None))
        except BaseException as error:
            self._ready.put(error)
