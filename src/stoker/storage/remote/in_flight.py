"""The threads that wait for replies, shared by the whole process: as many as the latency calls for."""

from __future__ import annotations

import os
import resource
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

#: Requests a second to aim for. By Little's law it takes this many, times the latency, in flight.
_RATE = 4000
_FEWEST, _MOST = 16, 256
#: Busy cores look like latency too, and there more requests only cost switches and each connection's buffers.
_MOST_FOR_A_CORE = 40
_REST_SECONDS = 1.0


class _Call:
    """One caller's requests."""

    def __init__(self, function: Callable[[Any], Any], items: Sequence[Any]) -> None:
        self.function = function
        self.items = items
        self.results: list[Any] = [None] * len(items)
        self.started = self.running = 0
        self.error: BaseException | None = None
        self.done = threading.Event()


class InFlight:
    """Calls are served oldest first, which is the order in which the training loop needs them."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.Condition(threading.Lock())
        self._calls: deque[_Call] = deque()
        self._threads: set[threading.Thread] = set()
        self._busy = 0
        self._leaving = False
        self._latency = 0.016
        # Each request holds a socket, and the user's code needs descriptors too.
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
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
                self._calls.append(call)
                self._leaving = False
                self._recruit(len(items))
            call.done.wait()
        finally:
            with self._lock:
                self._withdraw(call)
        if call.error:
            raise call.error
        return call.results

    def release(self) -> None:
        """Ends the idle threads. Busy ones end once there is nothing to do."""
        # A loader's finalizer may call this on a thread that holds the lock.
        if not self._lock.acquire(timeout=0.1):
            return
        try:
            self._leaving = True
            self._lock.notify_all()
            idle = [] if self._busy or self._calls else list(self._threads)
        finally:
            self._lock.release()
        for thread in idle:
            if thread is not threading.current_thread():
                thread.join(0.05)

    def _recruit(self, wanted: int) -> None:
        wanted = min(wanted, self.limit - self._busy)
        if wanted > 0:
            self._lock.notify(wanted)
        for _ in range(wanted - (len(self._threads) - self._busy)):
            thread = threading.Thread(target=self._serve, name="stoker-fetch", daemon=True)
            thread.start()
            self._threads.add(thread)

    def _withdraw(self, call: _Call) -> None:
        if call.started < len(call.items):
            call.started = len(call.items)
            self._calls.remove(call)

    def _serve(self) -> None:
        while self._serve_one():
            pass

    def _serve_one(self) -> bool:
        with self._lock:
            while not (self._calls and self._busy < self.limit):
                rested = self._leaving or not self._lock.wait(_REST_SECONDS)
                if rested and not (self._calls and self._busy < self.limit):
                    self._threads.discard(threading.current_thread())
                    return False
            call = self._calls[0]
            at = call.started
            call.started += 1
            call.running += 1
            self._busy += 1
            if call.started == len(call.items):
                self._calls.popleft()
            if self._calls:
                # The limit may have grown since these calls came.
                self._recruit(1)
        try:
            call.results[at] = call.function(call.items[at])
        except BaseException as error:
            call.error = call.error or error
        with self._lock:
            self._busy -= 1
            call.running -= 1
            if call.error:
                self._withdraw(call)
            if not call.running and call.started == len(call.items):
                call.done.set()
        return True


in_flight = InFlight()
