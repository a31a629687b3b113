"""The threads that wait for replies, shared by the whole process: as many as the latency calls for."""

from __future__ import annotations

import os
import resource
import threading
from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from stoker.core.cores import allowed_cores

T = TypeVar("T")
R = TypeVar("R")

#: Requests a second to aim for. By Little's law it takes this many, times the latency, in flight.
_RATE = 4000
_FEWEST, _MOST = 16, 256
#: Busy cores look like latency too, and there more requests only cost switches and each connection's buffers.
_MOST_FOR_A_CORE = 40
_REST_SECONDS = 1.0
_ABANDONED = Exception("the caller has stopped waiting")


class _Call:
    """One caller's requests."""

    def __init__(self, function: Callable[[Any], Any], items: Sequence[Any]) -> None:
        self.function = function
        self.items = items
        self.results: list[Any] = [None] * len(items)
        self.left = len(items)
        self.error: BaseException | None = None
        self.done = threading.Event()


class InFlight:
    """Calls are served oldest first, which is the order in which the training loop needs them."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        #: A call and one of its items. None lets a thread that is not needed end.
        self._queue: SimpleQueue[tuple[_Call, int] | None] = SimpleQueue()
        self._threads: set[threading.Thread] = set()
        self._unfinished = 0
        self._latency = 0.016
        # Each request holds a socket, and the user's code needs descriptors too.
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        cores = allowed_cores()
        self._most = min(
            _MOST, _MOST_FOR_A_CORE * max(cores, 2), descriptors // 4 if descriptors > 0 else _MOST
        )
        self._allowed = float(self._most)

    @property
    def limit(self) -> int:
        return int(min(max(_RATE * self._latency, _FEWEST), self._allowed))

    def note_reply(self, seconds: float) -> None:
        # Settles on the lower quartile: slower replies mostly tell of queues, which more requests would
        # lengthen.
        self._latency = min(max(self._latency * (0.97 if seconds < self._latency else 1.01), 0.002), 0.1)
        self._allowed = min(self._allowed + 0.25, self._most)

    def note_throttling(self) -> None:
        self._allowed = max(self.limit * 0.9, 4)

    def map(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """`function` of each item. After an error the rest are not started, and it is raised."""
        if len(items) < 2:
            return [function(item) for item in items]
        call = _Call(function, items)
        try:
            with self._lock:
                for at in range(len(items)):
                    self._unfinished += 1
                    self._queue.put((call, at))
                self._recruit()
            call.done.wait()
        except BaseException as interruption:
            call.error = interruption
        if call.error:
            try:
                raise call.error
            finally:
                # The error's traceback holds this call, so keeping the error here would make a cycle.
                call.error = _ABANDONED
        return call.results

    def release(self) -> None:
        """Ends the idle threads. Busy ones end once there is nothing to do."""
        # Not under the lock: a loader's finalizer may call this on a thread that holds it.
        threads = self._threads.copy()
        for _ in threads:
            self._queue.put(None)
        for thread in () if self._unfinished or self._lock.locked() else threads:
            if thread is not threading.current_thread():
                thread.join(0.05)

    def _recruit(self) -> None:
        for _ in range(min(self._unfinished, self.limit) - len(self._threads)):
            thread = threading.Thread(target=self._serve, name="stoker-fetch", daemon=True)
            try:
                thread.start()
            except RuntimeError:
                # At the system's limit on threads, those that there are do the work.
                if self._threads:
                    return
                raise
            self._threads.add(thread)

    def _serve(self) -> None:
        while self._serve_one():
            pass

    def _serve_one(self) -> bool:
        try:
            request = self._queue.get(timeout=_REST_SECONDS)
        except Empty:
            request = None
        if request:
            call, at = request
            try:
                call.results[at] = None if call.error else call.function(call.items[at])
            except BaseException as error:
                call.error = call.error or error
        with self._lock:
            if request:
                self._unfinished -= 1
                call.left -= 1
                if not call.left:
                    call.done.set()
            limit, threads = self.limit, len(self._threads)
            # The limit wavers, and threads are not started and ended for that.
            if threads > (limit * 9 // 8 if request else self._unfinished):
                self._threads.discard(threading.current_thread())
                return False
            # The limit may have grown since the requests came.
            if threads < limit:
                self._recruit()
        return True


in_flight = InFlight()
