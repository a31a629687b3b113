"""The Ray executor: reads and steps run on a cluster's CPUs, and a lost task runs again elsewhere.

Shuffle windows are held by the loader's process, so rows of block formats cross the network before they are
transformed, and again afterwards. Ray gives up a task on a silent node only after about seven minutes, unless
the cluster lowers `grpc_client_keepalive_time_ms` and `grpc_client_keepalive_timeout_ms`.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future, InvalidStateError
from functools import partial
from typing import Any

from stoker.core.buffers import BufferPool
from stoker.core.errors import ConfigError, WorkerError, describe, printable, warn
from stoker.executors import cluster_session
from stoker.executors.blame import DeathCounter
from stoker.executors.cluster_worker import CrashRecorder, as_arrays, run_job, writable
from stoker.executors.pickling import PickledProgram, wrap
from stoker.executors.threads import ThreadPool, finished, start
from stoker.executors.worker import Reply
from stoker.protocols.executor import Executor, Job

#: How long the first answer may take, while workers start, before `timeout` counts.
_START_SECONDS = 120
#: How long tasks under way get to finish on closing, before their workers are killed.
_CLOSE_SECONDS = 0.5


class RayExecutor(Executor):
    reads = True

    def __init__(self, program: Any, workers: int | None) -> None:
        with _refusing_unpicklable():
            self._program = program = PickledProgram(program, local=False)
        self._ray = ray = cluster_session.connect()
        self._session = cluster_session.session(ray)
        cpus = int(cluster_session.free_cpus(ray))
        if cpus < 1:
            warn(
                'the Ray cluster has no CPU free for executor="ray", so no batch comes until it has one. '
                "Add a node, reserve fewer CPUs for training, or leave `executor` out."
            )
        self.workers = workers or max(cpus, 1)
        self._folder = os.getcwd()
        #: The pickled program, its reference in Ray's store, and the name under which workers keep it.
        self._stored = (program.data, ray.put(program.data), uuid.uuid4().hex)
        self._has_looped = False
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
        blame, witness = DeathCounter("Ray worker"), None
        try:
            while not future.cancelled():
                shipped = self._stored[0]
                try:
                    answer = await self._attempt(job, witness)
                except self._losses as loss:
                    if witness is None:
                        witness = self._ask(self._new_witness)
                    else:
                        step, slot = await self._outcome(witness.take.remote)
                        job = blame.after_death(job, step, slot, type(loss).__name__)
                    continue
                self._patient_until = None
                if isinstance(answer, str):
                    self._ship_module(answer, shipped)
                    continue
                reply: Reply = writable(answer, buffers).open()
                del answer
                return reply.outcome()
        except self._ray.exceptions.RayError as error:
            raise WorkerError(f"A task failed on the Ray cluster: {describe(error)}") from error

    async def _attempt(self, job: Job, witness: Any) -> Any:
        remote = self._remote if witness is None else self._remote.options(max_retries=0)
        _, program, name = self._stored
        arguments = (name, [program], self._folder, as_arrays(wrap(job)), witness)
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
        return self._ray.remote(num_cpus=0, scheduling_strategy=here)(CrashRecorder).remote()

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
            self._store()

    def _store(self) -> None:
        if self._stored[0] is not (data := self._program.data):
            self._stored = (data, self._ask(self._ray.put, data), uuid.uuid4().hex)

    def begin_loop(self, *, has_work: bool) -> None:
        with self._shipping:
            if self._has_looped:
                with _refusing_unpicklable():
                    self._program.refresh()
                self._store()
            self._has_looped = True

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
        self._stored = (b"", None, "")
        cluster_session.disconnect(ray)


@contextlib.contextmanager
def _refusing_unpicklable() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ConfigError(
            f'executor="ray": the pipeline cannot be pickled ({describe(error)}). Create what cannot be '
            "pickled inside the function on first use, or leave `executor` out."
        ) from error


def _pass_on(target: Future[Any], source: Future[Any]) -> None:
    with contextlib.suppress(InvalidStateError):
        error = source.exception()
        target.set_result(source.result()) if error is None else target.set_exception(error)
