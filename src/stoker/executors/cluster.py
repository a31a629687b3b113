"""The Ray executor: reads and steps run on a cluster's CPUs. Ray runs a lost task again elsewhere."""

from __future__ import annotations

import contextlib
import os
import time
import uuid
from collections import OrderedDict
from concurrent.futures import Future, InvalidStateError
from functools import partial
from typing import Any

import numpy as np

from stoker.core.buffers import BufferPool
from stoker.core.errors import ConfigError, WorkerError, describe
from stoker.core.executor import Executor, Job
from stoker.executors.parcels import Parcel, Shipment, open_shipment, wrap
from stoker.executors.threads import Pool, ThreadPool, finished, start
from stoker.executors.worker import Reply, Worker

_RETRIES = 4
#: In a Ray worker, which serves whichever loaders come: the latest few programs, already loaded.
_workers: OrderedDict[str, Worker] = OrderedDict()


def _arrays(parcel: Parcel) -> Parcel:
    """Ray moves NumPy arrays through its object store without copying them."""
    return Parcel(parcel.data, [np.frombuffer(buffer, np.uint8) for buffer in parcel.buffers])


def _writable(parcel: Parcel, buffers: BufferPool) -> Parcel:
    copies = [buffers.empty(buffer.shape, np.uint8) for buffer in parcel.buffers]
    for copy, buffer in zip(copies, parcel.buffers, strict=True):
        copy[:] = buffer
    return Parcel(parcel.data, copies)


def _run_job(name: str, shipment: list[Any], folder: str, job: Parcel) -> Parcel | str:
    """The answer, or the name of a module that the program needs and this machine lacks."""
    import ray

    if name not in _workers:
        with contextlib.suppress(OSError):
            os.chdir(folder)
        try:
            _workers[name] = Worker(open_shipment(ray.get(shipment[0])), [-1, -1])
        except ModuleNotFoundError as error:
            return str(error.name)
        while len(_workers) > 4:
            _workers.popitem(last=False)
    _workers.move_to_end(name)
    worker = _workers[name]
    return _arrays(worker.answer(_writable(job, worker.buffers)))


class RayExecutor(Executor):
    reads = True

    def __init__(self, shipment: Shipment, workers: int | None) -> None:
        try:
            import ray
        except ImportError as error:
            raise ConfigError(
                'executor="ray" needs Ray. Install the extra: pip install "stoker[ray]".'
            ) from error
        if not ray.is_initialized():
            os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
            ray.init(include_dashboard=False)
        self._ray, self._shipment = ray, shipment
        self.workers = workers or max(int(ray.cluster_resources().get("CPU", 1)), 1)
        self._name, self._folder = uuid.uuid4().hex, os.getcwd()
        self._stored = (shipment.data, ray.put(shipment.data))
        # The default strategy keeps tasks out of a Ray Train worker's placement group, which has no CPU free.
        self._remote = ray.remote(num_cpus=1, max_retries=_RETRIES, scheduling_strategy="DEFAULT")(_run_job)
        # Ray calls back on one thread, which must not be kept for copying and unpickling.
        self._pool: Pool = ThreadPool("ray", 4)
        self._patient_until: float | None = time.monotonic() + 120

    def submit(self, job: Job, buffers: BufferPool) -> Future[Any]:
        future: Future[Any] = Future()
        start(self._run(job, buffers, future)).add_done_callback(partial(_pass_on, future))
        return future

    async def _run(self, job: Job, buffers: BufferPool, future: Future[Any]) -> Any:
        parcel = _arrays(wrap(job))
        while True:
            sent, stored = self._stored
            task = self._remote.remote(self._name, [stored], self._folder, parcel)
            future.add_done_callback(partial(self._cancel_if_abandoned, [task]))
            try:
                answer = await finished(task.future())
            except self._ray.exceptions.RayError as error:
                raise WorkerError(
                    f"A task failed on the Ray cluster ({describe(error)}). If a row crashes its worker, "
                    'executor="processes" names it and can skip it.'
                ) from error
            await self._pool
            self._patient_until = None
            if not isinstance(answer, str):
                break
            if not self._shipment.send_by_value(answer, sent):
                raise ConfigError(f'The Ray cluster cannot import "{answer}". Install it on every node.')
            self._stored = (self._shipment.data, self._ray.put(self._shipment.data))
        reply: Reply = _writable(answer, buffers).open()
        if reply.error is not None:
            raise reply.error
        return reply.result

    def _cancel_if_abandoned(self, tasks: list[Any], future: Future[Any]) -> None:
        # The reference is let go either way, or the object store would keep the result.
        task = tasks.pop()
        if future.cancelled() and self._ray.is_initialized():
            self._ray.cancel(task)

    def is_starting(self) -> bool:
        return self._patient_until is not None and time.monotonic() < self._patient_until

    def close(self) -> None:
        for thread in self._pool.close():
            with contextlib.suppress(RuntimeError):
                thread.join(0.2)


def _pass_on(target: Future[Any], source: Future[Any]) -> None:
    with contextlib.suppress(InvalidStateError):
        error = source.exception()
        target.set_result(source.result()) if error is None else target.set_exception(error)
