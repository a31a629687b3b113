"""The process executor: users' Python on every core, away from the training thread's GIL."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from stoker.core.buffers import BufferPool
from stoker.core.errors import ConfigError, WorkerError, describe, warn
from stoker.executors import wire
from stoker.executors.child import Child
from stoker.executors.pickling import Pickled, PickledProgram, wrap
from stoker.executors.priority import take_long_turns
from stoker.executors.worker import Reply
from stoker.protocols.executor import Executor, Job

#: A job that nobody waits for any more may run this long before its worker is replaced.
_ABANDONED_SECONDS = 3.0
#: Sending is weighed against computing over this many jobs, and only if they are this large on average.
_TRIAL_JOBS, _TRIAL_BYTES = 12, 1 << 20


@dataclass
class _Request:
    job: Job
    pickled: Pickled
    buffers: BufferPool
    future: Future[Any] = field(default_factory=Future)

    def settle(self, result: Any = None, error: BaseException | None = None) -> None:
        with contextlib.suppress(InvalidStateError):
            self.future.set_result(result) if error is None else self.future.set_exception(error)


class _Unloadable(Exception):
    """Workers cannot unpickle the program."""


class ProcessExecutor(Executor):
    """Starts workers as jobs call for them. With `optional`, it hands jobs back where threads do better."""

    def __init__(self, program: PickledProgram, workers: int, optional: bool) -> None:
        self.program, self.workers, self._optional = program, workers, optional
        self.queue: SimpleQueue[_Request | None] = SimpleQueue()
        self.closed = False
        self._proxies: list[_Proxy] = []
        self._lock = threading.RLock()
        self._worthwhile = True
        self._trial: list[tuple[float, float, int]] = []

    def submit(self, job: Job, buffers: BufferPool) -> Future[Any]:
        try:
            request = _Request(job, wrap(job), buffers)
        except Exception as error:
            request = _Request(job, Pickled(b"", []), buffers)
            self.give_up(request, f"rows cannot be sent to a worker process ({describe(error)})")
            return request.future
        self.queue.put(request)
        with self._lock:
            idle = sum(proxy.request is None for proxy in self._proxies)
            if idle < self.queue.qsize() and len(self._proxies) < self.workers and not self.closed:
                self._proxies.append(_Proxy(self))
        return request.future

    def give_up(self, request: _Request, cause: str) -> None:
        if not self._optional:
            return request.settle(
                error=ConfigError(f'executor="processes": {cause}. Pass executor="threads".')
            )
        with self._lock:
            if self._worthwhile:
                self._worthwhile = False
                warn_of_threads(cause)
        return request.settle(None)

    def weigh(self, reply: Reply, sending: float, size: int) -> None:
        if self._optional and len(self._trial) < _TRIAL_JOBS:
            # Threads would make the draws of global generators depend on timing.
            self._trial.append(
                (float("inf") if reply.uses_global_generators else reply.seconds, sending, size)
            )
            computing, sending, total = map(sum, zip(*self._trial, strict=True))
            if len(self._trial) == _TRIAL_JOBS and total > _TRIAL_JOBS * _TRIAL_BYTES and sending > computing:
                self._worthwhile = False

    def is_worthwhile(self) -> bool:
        return self._worthwhile

    def is_starting(self) -> bool:
        return any(proxy.is_starting() for proxy in self._proxies)

    def running_steps(self) -> list[int]:
        children = [proxy.child for proxy in sorted(self._proxies, key=lambda proxy: proxy.since)]
        return [step for child in children if child and (step := child.status()[0]) >= 0]

    def close(self) -> None:
        with self._lock:
            self.closed = True
        for proxy in self._proxies:
            self.queue.put(None)
            if child := proxy.child:
                child.hang_up()
        deadline = time.monotonic() + 1.0
        for proxy in self._proxies:
            if proxy.thread is not threading.current_thread():
                proxy.thread.join(max(deadline - time.monotonic(), 0))


def warn_of_threads(cause: str) -> None:
    warn(
        f"{cause}, so your functions run on threads, which share one core. Create what cannot be pickled "
        'inside the function on first use, or pass executor="threads" to accept this.'
    )


class _Proxy:
    """The thread that feeds one worker, and replaces it when it dies."""

    def __init__(self, executor: ProcessExecutor) -> None:
        self._executor = executor
        self.child: Child | None = None
        self.request: _Request | None = None
        self.since = 0.0
        self._ready = False
        self.thread = threading.Thread(target=self._serve, name="stoker-worker", daemon=True)
        self.thread.start()

    def is_starting(self) -> bool:
        request = self.request
        return request is not None and (not self._ready or request.future.cancelled())

    def _serve(self) -> None:
        take_long_turns(batch=False)
        executor = self._executor
        # A reply is opened once the next job is on its way, so that the worker does not wait for that.
        backlog: list[Callable[[], None]] = []
        try:
            while not executor.closed:
                if executor.queue.empty():
                    _work_off(backlog)
                try:
                    self.request = executor.queue.get(block=not backlog)
                except Empty:
                    continue
                if self.request is None:
                    break
                try:
                    self._carry_out(self.request, backlog)
                except _Unloadable as error:
                    executor.give_up(self.request, f"worker processes cannot load your functions ({error})")
                except Exception as error:
                    self.request.settle(error=error)
                self.request = None
        finally:
            if self.child:
                self.child.end(0.3 if self._ready else 0)

    def _carry_out(self, request: _Request, backlog: list[Callable[[], None]]) -> None:
        deaths: Counter[tuple[int, int]] = Counter()
        while not request.future.cancelled() and not self._executor.closed:
            self.since = time.perf_counter()
            try:
                child = self.child if self.child and self._ready else self._start(request)
                started = time.thread_time()
                wire.send(child.channel, request.pickled)
                sending = time.thread_time() - started
                _work_off(backlog)
                started = time.thread_time()
                answer = self._receive(child, request)
                return backlog.append(
                    partial(self._finish, request, answer, sending + time.thread_time() - started)
                )
            except (EOFError, ConnectionError):
                _work_off(backlog)
                self._bury(request, deaths)

    def _start(self, request: _Request) -> Child:
        program = self._executor.program
        child = self.child = self.child or Child()
        while not self._executor.closed:
            sent = program.data
            wire.send(child.channel, Pickled(sent, []))
            error = wire.receive(child.channel, request.buffers).open().error
            if error is None:
                self._ready = True
                return child
            missing = error.name if isinstance(error, ModuleNotFoundError) else None
            if not (missing and program.send_by_value(missing, sent)):
                raise _Unloadable(describe(error)) from error
        raise EOFError

    def _receive(self, child: Child, request: _Request) -> Pickled:
        abandoned = 0.0
        while not child.has_answered(0.25):
            abandoned += 0.25 * request.future.cancelled()
            if abandoned > _ABANDONED_SECONDS:
                raise EOFError
        return wire.receive(child.channel, request.buffers)

    def _bury(self, request: _Request, deaths: Counter[tuple[int, int]]) -> None:
        child, self.child, self._ready = self.child, None, False
        if child is None:
            return
        step, slot = child.status()
        how = child.end(0 if self._executor.closed or request.future.cancelled() else 0.5)
        deaths[step, slot] += 1
        if slot >= 0 and deaths[step, slot] == 2:
            error = WorkerError(
                f"this row killed its worker process twice ({how}). "
                'Pass on_error="skip" to go on without it, or num_workers=0 to debug it.'
            )
            request.job = request.job.without(step, slot, error)
            request.pickled = wrap(request.job)
        elif deaths[step, slot] == 3:
            raise WorkerError(
                f"Three worker processes died on one task ({how}). Debug it with num_workers=0."
            )

    def _finish(self, request: _Request, answer: Pickled, sending: float) -> None:
        started = time.thread_time()
        try:
            reply: Reply = answer.open()
        except Exception as error:
            return self._executor.give_up(request, f"a worker's rows cannot be unpickled ({describe(error)})")
        # The worker's side of the sending costs about as much as this one.
        sending = 2 * (sending + time.thread_time() - started)
        self._executor.weigh(reply, sending, answer.size() + request.pickled.size())
        return request.settle(reply.result, reply.error)


def _work_off(backlog: list[Callable[[], None]]) -> None:
    while backlog:
        backlog.pop()()
