"""Pools of threads, and the coroutines that hop between them.

`await pool` carries a coroutine on in one of the pool's threads, and `await finished(future)` in the thread
that completes the future. So a task reads as one function, and no scheduler stands between its stages.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import CancelledError, Future
from queue import Empty, SimpleQueue
from types import coroutine
from typing import Any, TypeVar

from stoker.core.buffers import Outgrown
from stoker.executors.priority import Priority, runnable_seconds

T = TypeVar("T")
#: Takes the function that resumes a coroutine, and sees to it that it is called.
Resumer = Callable[[Callable[[], None]], None]
#: While reads wait this long for their storage, there may be this many of them for each core.
_DISTANT_SECONDS, _DISTANT_READS = 0.015, 4


class Stopped(BaseException):
    """Unwinds a task of a run that has been closed. No step catches it."""


def start(routine: Coroutine[Resumer, None, T]) -> Future[T]:
    """Runs `routine` up to its first hop."""
    future: Future[T] = Future()
    _Driver(routine, future).resume()
    return future


class _Driver:
    def __init__(self, routine: Coroutine[Resumer, None, Any], future: Future[Any]) -> None:
        self._routine, self._future = routine, future

    def resume(self, _: object = None, error: BaseException | None = None) -> None:
        self._pinned: _Driver | None = None
        try:
            resumer = self._routine.throw(error) if error else self._routine.send(None)
        except StopIteration as stop:
            self._future.set_result(stop.value)
        except BaseException as raised:
            if isinstance(raised, CancelledError | Stopped | Outgrown):
                # Nobody reads such a traceback, and its frames would keep the task's rows alive.
                raised.__traceback__ = None
            self._future.set_exception(raised)
        else:
            # A wait that is abandoned is a cycle, and the collector may close an inner coroutine first. Were
            # that to free the outer one, it would close the inner one again, and Python would print an error.
            if isinstance(getattr(resumer, "__self__", None), Future):
                self._pinned = self
            try:
                resumer(self.resume)
            except Exception as refused:  # a pool could not start a thread
                self.resume(error=refused)


@coroutine
def finished(future: Future[T]) -> Generator[Resumer, None, T]:
    if not future.done():
        yield future.add_done_callback  # type: ignore[misc]
    return future.result()


class Pool:
    """Runs whatever hops to it in the caller. Its subclasses have threads."""

    limit = 1

    def __await__(self) -> Generator[Resumer, None, None]:
        yield from ()

    def post(self, call: Callable[[], object]) -> None:
        call()

    def close(self) -> list[threading.Thread]:
        """Returns the threads that are still to be joined."""
        return []


class ThreadPool(Pool):
    """Starts threads as they are needed, up to `limit`.

    They are daemons, unlike those of `concurrent.futures`, so that a stuck read cannot keep Python alive.
    """

    def __init__(self, name: str, limit: int, priority: Priority | None = None) -> None:
        self.limit, self._name, self._priority = limit, name, priority
        self._queue: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._lock = threading.RLock()
        self._unfinished = 0
        self._closed = False

    def __await__(self) -> Generator[Resumer, None, None]:
        yield self.post

    def post(self, call: Callable[[], object]) -> None:
        self._count(1)
        self._queue.put(call)
        if self._closed:
            self._drain()

    def _count(self, change: int) -> None:
        with self._lock:
            self._unfinished += change
            while len(self._threads) < min(self._unfinished, self.limit) and not self._closed:
                thread = threading.Thread(target=self._serve, name=f"stoker-{self._name}", daemon=True)
                thread.start()
                self._threads.append(thread)

    def _serve(self) -> None:
        while (call := self._queue.get()) is not None:
            if self._closed:
                _call_off(call)
            else:
                if self._priority:
                    self._priority.adopt()
                self._run(call)
                self._count(-1)
            del call
            with self._lock:
                if len(self._threads) > self.limit and not self._closed:
                    self._threads.remove(threading.current_thread())
                    return
        # An interruption may have kept a thread off the list, so each passes the word on to the next.
        self._queue.put(None)

    def _run(self, call: Callable[[], object]) -> None:
        call()

    def close(self) -> list[threading.Thread]:
        with self._lock:
            self._closed = True
        self._drain()
        return self._threads

    def _drain(self) -> None:
        """Calls off what is queued, and tells the threads to end."""
        try:
            with contextlib.suppress(Empty):
                while True:
                    _call_off(self._queue.get_nowait())
        finally:
            self._queue.put(None)


def _call_off(call: object) -> None:
    """Unwinds a coroutine that has hopped to a closed pool. Left waiting, it would keep its rows alive."""
    if isinstance(driver := getattr(call, "__self__", None), _Driver):
        driver.resume(error=Stopped())


class IoPool(ThreadPool):
    """Follows the storage's latency: it grows while reads queue up, cores are idle and the loop waits."""

    def __init__(self, name: str, cores: int, priority: Priority, loop_waits: Callable[[], bool]) -> None:
        super().__init__(name, max(cores, 2), priority)
        self._cores, self._loop_waits, self.most = cores, loop_waits, 64

    def keep_below(self, most: int) -> None:
        self.most, self.limit = most, min(self.limit, most)

    def _run(self, call: Callable[[], object]) -> None:
        least = min(max(self._cores, 2), self.most)
        if self.limit == least and self._queue.empty():
            call()
            return
        started, own, everyone = time.perf_counter(), runnable_seconds(), time.process_time()
        call()
        elapsed = time.perf_counter() - started
        runnable = runnable_seconds() - own
        # Such reads must overlap before the cores run dry, however long they then queue for a core.
        distant = elapsed - runnable > _DISTANT_SECONDS and self.limit <= _DISTANT_READS * least
        if runnable > elapsed / 4 and not distant:
            self.limit = max(self.limit - 1, least)
        elif elapsed > 0.002 and not self._queue.empty() and self._loop_waits():
            idle = time.process_time() - everyone < 0.85 * self._cores * elapsed
            self.limit = min(self.limit + (idle or distant), self.most)
