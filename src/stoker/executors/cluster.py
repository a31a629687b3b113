"""The Ray executor: reads and steps run on a cluster's CPUs, and a lost task runs again elsewhere."""

from __future__ import annotations

import contextlib
import os
import threading
import time
import uuid
from collections import Counter
from concurrent.futures import CancelledError, Future, InvalidStateError
from functools import partial
from typing import Any

from stoker.core.buffers import BufferPool
from stoker.core.errors import ConfigError, WorkerError, describe, printable, warn
from stoker.executors import cluster_session
from stoker.executors.cluster_worker import Witness, as_arrays, run_job, writable
from stoker.executors.pickling import PickledProgram, wrap
from stoker.executors.threads import ThreadPool, finished, start
from stoker.executors.worker import Reply
from stoker.protocols.executor import Executor, Job

#: How often a task may be lost with no row to blame. A dead node may be offered tasks until Ray notices.
_MOST_LOSSES = 4
#: How long the first answer may take, while workers start, before `timeout` counts.
_START_SECONDS = 120
#: How long tasks under way get to finish on closing, before their workers are killed.
_CLOSE_SECONDS = 0.5


class RayExecutor(Executor):
    reads = True

    def __init__(self, program: PickledProgram, workers: int | None) -> None:
        self._ray = ray = cluster_session.connect()
        self._session, self._program = cluster_session.session(ray), program
        cpus = int(cluster_session.free_cpus(ray))
        if cpus < 1:
            warn(
                'the Ray cluster has no CPU free for executor="ray", so no batch comes until it has one. '
                "Add a node, reserve fewer CPUs for training, or leave `executor` out."
            )
        self.workers = workers or max(cpus, 1)
        self._name, self._folder = uuid.uuid4().hex, os.getcwd()
        self._stored = (program.data, ray.put(program.data))
        # Naming the strategy keeps tasks out of a Ray Train worker's placement group, which has no CPU free.
        self._remote = ray.remote(num_cpus=1, max_retries=1, scheduling_strategy="DEFAULT")(run_job)
        errors = ray.exceptions
        self._losses = (
            errors.WorkerCrashedError,
            errors.NodeDiedError,
            errors.LocalRayletDiedError,
            errors.ObjectLostError,
        )
        # Ray calls back on one thread, which must not be kept for copying and unpickling.
        self._pool = ThreadPool("ray", 4)
        self._tasks: set[Any] = set()
        self._shipping, self._asking = threading.Lock(), threading.RLock()
        self._closed = False
        self._patient_until: float | None = time.monotonic() + _START_SECONDS

    def submit(self, job: Job, buffers: BufferPool) -> Future[Any]:
        # A cancelled future's task runs on: Ray would interrupt it, perhaps in the middle of an import.
        future: Future[Any] = Future()
        start(self._run(job, buffers, future)).add_done_callback(partial(_pass_on, future))
        return future

    async def _run(self, job: Job, buffers: BufferPool, future: Future[Any]) -> Any:
        deaths: Counter[tuple[int, int]] = Counter()
        witness = None
        try:
            while not future.cancelled():
                shipped = self._stored[0]
                try:
                    answer = await self._attempt(job, witness)
                except self._losses as loss:
                    if witness is None:
                        witness = self._ask(self._new_witness)
                    else:
                        job = await self._after_loss(job, witness, deaths, loss)
                    continue
                self._patient_until = None
                if isinstance(answer, str):
                    self._ship_module(answer, shipped)
                    continue
                reply: Reply = writable(answer, buffers).open()
                del answer
                if reply.error is not None:
                    raise reply.error
                return reply.result
        except self._ray.exceptions.RayError as error:
            raise WorkerError(f"A task failed on the Ray cluster: {describe(error)}") from error

    async def _attempt(self, job: Job, witness: Any) -> Any:
        remote = self._remote if witness is None else self._remote.options(max_retries=0)
        arguments = (self._name, [self._stored[1]], self._folder, as_arrays(wrap(job)), witness)
        return await self._outcome(remote.remote, *arguments)

    async def _outcome(self, call: Any, *arguments: Any) -> Any:
        with self._asking:
            task = self._ask(call, *arguments)
            self._tasks.add(task)
            done: Future[Any] = task.future()
        del arguments
        with contextlib.suppress(Exception):
            await finished(done)
        self._tasks.discard(task)
        await self._pool
        return done.result()

    def _ask(self, call: Any, *arguments: Any) -> Any:
        """Any call after a shutdown would make Ray start a new cluster."""
        with self._asking:
            if self._closed:
                raise CancelledError
            if cluster_session.session(self._ray) != self._session:
                raise WorkerError("Ray was shut down under the loader. Call loader.close(), then loop again.")
            return call(*arguments)

    def _new_witness(self) -> Any:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        here = NodeAffinitySchedulingStrategy(self._ray.get_runtime_context().get_node_id(), soft=False)
        return self._ray.remote(num_cpus=0, scheduling_strategy=here)(Witness).remote()

    async def _after_loss(self, job: Job, witness: Any, deaths: Counter[Any], loss: Exception) -> Job:
        """The job to run next. A row is blamed for two deaths, since one may have been its node's."""
        step, slot = place = await self._outcome(witness.take.remote)
        deaths[place] += 1
        if slot >= 0 and deaths[place] == 2:
            advice = 'Pass on_error="skip" to go on without it, or num_workers=0 to debug it.'
            return job.without(step, slot, WorkerError(f"this row killed its Ray worker twice. {advice}"))
        if deaths[place] == _MOST_LOSSES:
            raise WorkerError(
                f"The Ray cluster keeps losing one task ({describe(loss)}). Debug it with num_workers=0."
            ) from loss
        return job

    def _ship_module(self, missing: str, tried: bytes) -> None:
        refusal = ConfigError(
            f'The Ray cluster cannot import "{printable(missing)}". Install it on every node.'
        )
        with self._shipping:
            try:
                helps = self._program.send_by_value(missing, tried)
            except Exception as error:
                raise refusal from error
            if not helps:
                raise refusal
            if self._stored[0] is not self._program.data:
                self._stored = (self._program.data, self._ask(self._ray.put, self._program.data))

    def is_starting(self) -> bool:
        return self._patient_until is not None and time.monotonic() < self._patient_until

    def close(self) -> None:
        with self._asking:
            if self._closed:
                return
            self._closed = True
        ray, threads, deadline = self._ray, self._pool.close(), time.monotonic() + _CLOSE_SECONDS
        while self._tasks and time.monotonic() < deadline:
            time.sleep(0.01)
        if cluster_session.session(ray) == self._session:
            for task in self._tasks.copy():
                # A witness's tasks cannot be cancelled by force.
                with contextlib.suppress(ValueError):
                    ray.cancel(task, force=True)
        for thread in threads:
            if thread is not threading.current_thread():
                thread.join(0.2)
        self._stored = (b"", None)
        cluster_session.disconnect(ray)


def _pass_on(target: Future[Any], source: Future[Any]) -> None:
    with contextlib.suppress(InvalidStateError):
        error = source.exception()
        target.set_result(source.result()) if error is None else target.set_exception(error)
