"""Measures the wall and CPU time that a step spends on a task, for the report."""

from __future__ import annotations

import threading
import time
from typing import NamedTuple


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
        seconds, cpu = time.perf_counter() - self._start, time.thread_time() - self._cpu
        thread = threading.current_thread().native_id or 0
        timings.append(Timing(name, stage, self._start, seconds, cpu, rows, thread, node))
