"""The threads, buffers and settings that the parts of one run share."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from stoker.core.buffers import BufferPool, read_buffers
from stoker.engine.pipeline import Pipeline
from stoker.executors.priority import Priority
from stoker.executors.threads import IoPool, Pool, ThreadPool
from stoker.protocols.executor import Executor, Job, Monitor
from stoker.protocols.transform import Allocate, Context


@dataclass(frozen=True)
class Settings:
    memory: int
    #: 0 runs everything in the caller.
    workers: int
    skip: bool = False
    refill: bool = False
    timeout: float | None = None
    #: Turns a finished column into what the loop gets. Without it, the loop gets `Rows`, a group at a time.
    deliver: Callable[[Any], Any] | None = None
    #: The same for plain arrays of numbers, with less to check.
    deliver_array: Callable[[NDArray[Any]], Any] = np.asarray
    #: Whether every task goes to the executor, not just those with a user's code.
    always_remote: bool = False


class Stopped(BaseException):
    """Unwinds a task of a run that has been closed. No step catches it."""


class Resources:
    def __init__(self, pipeline: Pipeline, settings: Settings, executor: Executor | None) -> None:
        self.pipeline, self.settings, self.executor = pipeline, settings, executor
        self.buffers = BufferPool(settings.memory)
        self.stopped = self.loop_waits = False
        self._submitted: set[Future[Any]] = set()
        #: The step that each thread is in, and since when.
        self.running: dict[int, tuple[float, int]] = {}
        self.priority = priority = Priority()
        self.cpu = self.io = self.blocks = self.tensors = Pool()
        #: Takes batches from the ordered loop one ahead of the caller, where they go on to a device.
        self.ahead = ThreadPool("device", 1)
        if cores := settings.workers:
            # The loop soon waits for the tensors, so their thread does not give way.
            self.cpu, self.tensors = ThreadPool("make", cores, priority), ThreadPool("tensors", 1)
            self.io, self.blocks = (
                IoPool(name, cores, priority, lambda: self.loop_waits) for name in ("read", "blocks")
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

    def close(self) -> list[threading.Thread]:
        self.stopped = True
        for future in self._submitted.copy():
            future.cancel()
        self.buffers.close()
        pools = (self.cpu, self.io, self.blocks, self.tensors, self.ahead)
        return [thread for pool in pools for thread in pool.close()]


class SharedBatch:
    """The arrays of a batch that several tasks fill, each its own rows, so that nothing is copied after."""

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self.arrays: dict[object, NDArray[Any]] = {}
        #: By the id of each slice that was handed out: the slice, to keep that id its own, and its array.
        self.slices: dict[int, tuple[NDArray[Any], NDArray[Any]]] = {}
        self.lock = threading.Lock()

    def whole(self, parts: list[Any]) -> NDArray[Any] | None:
        """The array of which `parts` are all the slices, if they are."""
        arrays = [self.slices.get(id(part), (None, None))[1] for part in parts]
        first = arrays[0]
        fits = first is not None and all(array is first for array in arrays)
        return first if fits and sum(map(len, parts)) == self.rows else None


class ThreadMonitor(Monitor):
    """Used as a context manager around work on one thread."""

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

    def on_row(self, context: Context, index: int) -> None:
        if self._resources.stopped:
            raise Stopped

    def enter(self, step: int, slots: Any) -> None:
        if self._resources.stopped:
            raise Stopped
        self._resources.running[threading.get_ident()] = (time.perf_counter(), step)

    def allocator(self, step: int) -> Allocate:
        def allocate(column: str, rows: int, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
            shared, buffers = self._shared, self._resources.buffers
            key = (step, column, shape, np.dtype(dtype))
            if shared is None or rows != self._rows.stop - self._rows.start or key in taken:
                return buffers.empty((rows, *shape), dtype)
            taken.add(key)
            with shared.lock:
                if key not in shared.arrays:
                    shared.arrays[key] = buffers.empty((shared.rows, *shape), dtype)
                part = shared.arrays[key][self._rows]
                shared.slices[id(part)] = (part, shared.arrays[key])
            return part

        taken: set[object] = set()
        return allocate
