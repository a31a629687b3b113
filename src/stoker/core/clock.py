"""Measures the wall and CPU time that a step spends on a task, for the report."""

from __future__ import annotations

import ctypes
import sys
import threading
import time
from typing import NamedTuple

_Timespec = ctypes.c_long * 2
_clock_gettime = ctypes.CDLL(None).clock_gettime if sys.platform == "linux" and sys.maxsize > 2**32 else None


def _thread_time_without_gil() -> float:
    """Linux may take a thread off its core when it reads this clock, which with the GIL would stop all."""
    now = _Timespec()
    if _clock_gettime is None or _clock_gettime(time.CLOCK_THREAD_CPUTIME_ID, now):
        return time.thread_time()
    return now[0] + now[1] / 1e9


class Timing(NamedTuple):
    name: str
    stage: str
    start: float
    seconds: float
    cpu_seconds: float
    rows: int
    thread: int
    #: The number of the step or source, or -1 for the engine's own work.
    node: int = -1
    #: See `Context.inner_seconds`.
    inner: tuple[tuple[str, tuple[float, float]], ...] = ()


class timed:
    """A context manager that adds a `Timing` to a list."""

    __slots__ = ("_cpu", "_given", "_start")

    def __init__(self, timings: list[Timing], name: str, stage: str, rows: int, node: int = -1) -> None:
        self._given = timings, name, stage, rows, node

    def __enter__(self) -> None:
        self._start, self._cpu = time.perf_counter(), time.thread_time()

    def __exit__(self, *exception: object) -> None:
        timings, name, stage, rows, node = self._given
        seconds = time.perf_counter() - self._start
        cpu = (_thread_time_without_gil() if seconds > 3e-4 else time.thread_time()) - self._cpu
        thread = threading.current_thread().native_id or 0
        timings.append(Timing(name, stage, self._start, seconds, cpu, rows, thread, node))
