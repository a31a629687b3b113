"""The threads, buffers and settings that the parts of one run share."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from stoker.core.buffers import BufferPool, read_buffers
from stoker.executors.priority import Priority
from stoker.executors.threads import IoPool, Pool, Stopped, ThreadPool
from stoker.graph.pipeline import Pipeline
from stoker.protocols.executor import Executor, Job, Monitor
from stoker.protocols.transform import Allocate


@dataclass(frozen=True)
class RunSettings:
    """What the engine needs to know of a loader's options."""

    memory: int
    #: 0 runs everything in the caller.
    workers: int
    skip: bool = False
    refill: bool = False
    timeout: float | None = None
    #: Turns a finished column into what the loop gets. Without it, the loop gets a table at a time.
    deliver: Callable[[Any], Any] | None = None
    #: The same for plain arrays of numbers, with less to check.
    deliver_array: Callable[[NDArray[Any]], Any] = np.asarray
    #: Whether every task goes to the executor, not just those with a user's code.
    always_remote: bool = False
    #: The pool to take memory from, where the run is a part of another's read.
    buffers: BufferPool | None = None


class Resources:
    def __init__(self, pipeline: Pipeline, settings: RunSettings, executor: Executor | None) -> None:
        self.pipeline, self.settings, self.executor = pipeline, settings, executor
        self.buffers = settings.buffers or BufferPool(settings.memory)
        self.stopped, self.loop_waits = False, 0
        #: Whether batches are still divided among workers. That ends once one could not be put together.
        self.splits = pipeline.splits and settings.workers > 0
        self._submitted: set[Future[Any]] = set()
        #: The step that each thread is in, and since when.
        self.running: dict[int, tuple[float, int]] = {}
        self.priority = priority = Priority()
        self.cpu = self.io = self.blocks = self.tensors = self.ahead = Pool()
        if cores := settings.workers:
            # The loop soon waits for the tensors, so their thread does not give way.
            self.cpu, self.tensors = ThreadPool("make", cores, priority), ThreadPool("tensors", 1)
            self.ahead = ThreadPool("device", 1)
            self.io, self.blocks = (
                IoPool(name, cores, priority, lambda: self.loop_waits > 0) for name in ("read", "blocks")
            )

    @property
    def workers(self) -> int:
        return self.executor.workers if self.executor else max(self.settings.workers, 1)

    @property
    def reads_remotely(self) -> bool:
        return self.executor is not None and self.executor.reads

    def submit(self, job: Job) -> Future[Any]:
        assert self.executor is not None
        if self.stopped:
            raise Stopped
        future = self.executor.submit(job, self.buffers)
        self._submitted.add(future)
        future.add_done_callback(self._submitted.discard)
        return future

    def slowest_step(self) -> str | None:
        """The name of the step or source that has kept a worker the longest."""
        steps = self.executor.running_steps() if self.executor else []
        steps += [step for _, step in sorted(self.running.copy().values())]
        return self.pipeline.step_name(steps[0]) if steps else None

    def close(self, *others: threading.Thread) -> None:
        """Stops all work, and waits a moment for the pools' threads and for `others` to end."""
        self.stopped = True
        for future in self._submitted.copy():
            future.cancel()
        if self.settings.buffers is None:
            self.buffers.close()
        pools, deadline = (self.cpu, self.io, self.blocks, self.tensors, self.ahead), time.monotonic() + 1.0
        for thread in [*others, *(thread for pool in pools for thread in pool.close())]:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(max(deadline - time.monotonic(), 0))


@dataclass
class SharedBatch:
    """The arrays of a batch that several tasks fill, each its own rows, so that nothing is copied after."""

    rows: int
    arrays: dict[object, NDArray[Any]] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)


class ThreadMonitor(Monitor):
    """Serves a task that runs on one of the run's threads. It is a context manager around that work."""

    def __init__(
        self, resources: Resources, shared: SharedBatch | None = None, rows: slice = slice(0, 0)
    ) -> None:
        self._resources, self._shared, self._rows = resources, shared, rows

    def __enter__(self) -> ThreadMonitor:
        self._outer, read_buffers.pool = read_buffers.pool, self._resources.buffers
        return self

    def __exit__(self, *exception: object) -> None:
        read_buffers.pool = self._outer
        self._resources.running.pop(threading.get_ident(), None)

    def on_row(self, *row: object) -> None:
        if self._resources.stopped:
            raise Stopped

    def enter(self, step: int, slots: Any) -> None:
        self.on_row()
        self._resources.running[threading.get_ident()] = (time.perf_counter(), step)

    def other_threads(self) -> object:
        running = (resources := self._resources).running.copy()
        loop_rests = resources.loop_waits or not resources.settings.workers
        return running if loop_rests and len({step for _, step in running.values()}) == 1 else None

    def allocator(self, step: int) -> Allocate | None:
        def allocate(column: str, rows: int, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
            key = (step, column, shape, np.dtype(dtype))
            if shared is None or rows != self._rows.stop - self._rows.start or key in taken:
                return read_buffers.empty((rows, *shape), dtype)
            read_buffers.reserve(rows * math.prod(shape) * key[-1].itemsize)
            taken.add(key)
            with shared.lock:
                if key not in shared.arrays:
                    shared.arrays[key] = self._resources.buffers.empty((shared.rows, *shape), dtype)
                return shared.arrays[key][self._rows]

        shared, taken = self._shared, set[object]()
        return allocate
