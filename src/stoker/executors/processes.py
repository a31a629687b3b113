"""The process executor: users' Python on every core, away from the training thread's GIL.

It uses the first of three places that works for the pipeline: forks of this process, fresh interpreters, or
one thread of this process. A job that shows a place to be unfit moves the executor on to the next for good.
"""

from __future__ import annotations

import contextlib
import enum
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from stoker.core.buffers import BufferPool
from stoker.core.errors import ConfigError, describe, warn
from stoker.executors import wire
from stoker.executors.blame import DeathCounter
from stoker.executors.child import Child
from stoker.executors.deadlock import DeadlockWatch
from stoker.executors.fork_faults import ForkFault
from stoker.executors.pickling import Pickled
from stoker.executors.pools import ForkPool, InterpreterPool, StartedPoolError, UnloadableError, WorkerPool
from stoker.executors.priority import take_long_turns
from stoker.executors.threads import ThreadPool
from stoker.executors.worker import CANNOT_FORK, Reply
from stoker.protocols.executor import Executor, Job, Monitor
from stoker.protocols.transform import Context

#: macOS's own libraries do not survive a fork.
CAN_FORK = sys.platform == "linux"
#: A job that nobody waits for any more may run this long before its worker is replaced.
_ABANDONED_SECONDS = 3.0
_POLL_SECONDS = 0.25
_CLOSE_SECONDS = 1.0


class _Place(enum.Enum):
    FORKS = enum.auto()
    INTERPRETERS = enum.auto()
    THREAD = enum.auto()


@dataclass
class _Request:
    job: Job
    buffers: BufferPool
    future: Future[Any] = field(default_factory=Future)
    #: The pickled job, and the kind of pool that it was pickled for.
    pickled: tuple[Pickled, type] | None = None

    def pickled_for(self, pool: WorkerPool) -> Pickled:
        if self.pickled is None or self.pickled[1] is not type(pool):
            self.pickled = pool.wrap(self.job), type(pool)
        return self.pickled[0]

    def settle(self, result: Any = None, error: BaseException | None = None) -> None:
        with contextlib.suppress(InvalidStateError):
            self.future.set_result(result) if error is None else self.future.set_exception(error)


class _DeadlockError(Exception):
    pass


class ProcessExecutor(Executor):
    """Starts workers as jobs call for them. Unless it is `optional`, it refuses to fall back to a thread."""

    def __init__(self, program: Any, workers: int, optional: bool) -> None:
        self._program, self.workers, self._optional = program, workers, optional
        self.queue: SimpleQueue[_Request | None] = SimpleQueue()
        self.closed = False
        self._proxies: list[_Proxy] = []
        self._lock = threading.RLock()
        # Forking or pickling takes a while, and `submit` must not wait for it.
        self._pool_lock = threading.RLock()
        self._place = _Place.FORKS if CAN_FORK else _Place.INTERPRETERS
        self._pool: WorkerPool | None = None
        self._retired: list[WorkerPool] = []
        self._failed_forks = 0
        #: Why forks were given up, until the user has been told.
        self._fault: ForkFault | None = None
        self._thread = _OneThread(program)

    def begin_loop(self, *, has_work: bool) -> None:
        with self._pool_lock:
            self._failed_forks, kept = 0, False
            if self._pool:
                # If the program can no longer be pickled, making a new pool says so.
                with contextlib.suppress(Exception):
                    kept = self._pool.refresh()
            if not kept:
                self._retire()
            if has_work:
                self.pool()

    def rest(self) -> None:
        # An idle fork keeps a copy of every page that this process goes on to change.
        if self._place is _Place.FORKS and self._pool_lock.acquire(blocking=False):
            try:
                self._retire()
            finally:
                self._pool_lock.release()

    def pool(self) -> WorkerPool | None:
        """Returns the current workers, or None if jobs are to run on a thread."""
        with self._pool_lock:
            while self._pool is None and self._place is not _Place.THREAD and not self.closed:
                if self._place is _Place.FORKS:
                    try:
                        self._pool = ForkPool(self._program)
                    except StartedPoolError:
                        self.stop_forking(ForkFault.POOL)
                    except OSError:
                        self.fork_again(None)
                else:
                    try:
                        self._pool = InterpreterPool(self._program)
                    except Exception as error:
                        need = "your functions do not work in a forked process, and " if CAN_FORK else ""
                        self.stop_processes(f"{need}the pipeline cannot be pickled ({describe(error)})")
            if self.closed:
                self._retire()
            return self._pool

    def _retire(self) -> None:
        pool, self._pool = self._pool, None
        self._retired = [each for each in self._retired if not each.has_ended()]
        if pool:
            pool.retire()
            self._retired.append(pool)

    def fork_again(self, pool: WorkerPool | None, *, deadlock: bool = True) -> None:
        """Replaces a pool. One fork may have caught a lock by bad luck, but a second one shows a pattern."""
        with self._pool_lock:
            if pool is self._pool:
                self._retire()
                self._failed_forks += deadlock
                if self._failed_forks > 1:
                    self.stop_forking(ForkFault.DEADLOCK if pool else ForkFault.NO_FORK)

    def stop_forking(self, fault: ForkFault) -> None:
        with self._pool_lock:
            if self._place is _Place.FORKS:
                self._retire()
                self._place, self._fault = _Place.INTERPRETERS, fault

    def warn_of_interpreters(self) -> None:
        """Is called once one has loaded the program, since a move on to a thread has a warning of its own."""
        with self._lock:
            fault, self._fault = self._fault, None
        if fault:
            warn(
                f"your function now runs in new Python processes, because {fault.value}. They get the "
                "variables of your own modules and torch's default dtype, but not other settings that your "
                "script has changed in installed libraries. If your function depends on such a setting, set "
                "it inside the function. Otherwise there is nothing to do."
            )

    def try_interpreters(self) -> bool:
        """Like `stop_forking`, but only if the pipeline can be pickled: a crash must not reach a thread."""
        with self._pool_lock:
            if self._place is _Place.FORKS and not self.closed:
                with contextlib.suppress(Exception):
                    pool = InterpreterPool(self._program)
                    self.stop_forking(ForkFault.CRASH)
                    self._pool = pool
            return self._place is _Place.INTERPRETERS

    def stop_processes(self, cause: str) -> None:
        if not self._optional:
            raise ConfigError(
                f'executor="processes": {cause}. Create what cannot be pickled inside the function on first '
                "use, or leave `executor` out."
            )
        with self._pool_lock:
            if self._place is not _Place.THREAD:
                self._retire()
                self._place = _Place.THREAD
                warn(
                    f"{cause}, so your functions run on one thread. Create what cannot be pickled inside the "
                    'function on first use, or pass executor="threads" if they are safe on several threads.'
                )

    def run_on_thread(self, request: _Request) -> None:
        self._thread.post(partial(self._thread.run, request))

    def submit(self, job: Job, buffers: BufferPool) -> Future[Any]:
        request = _Request(job, buffers)
        if pool := self._pool:
            # Pickling here keeps it out of the worker's way. A failure comes up again when the job is sent.
            with contextlib.suppress(Exception):
                request.pickled_for(pool)
        self.queue.put(request)
        with self._lock:
            idle = sum(proxy.request is None for proxy in self._proxies)
            if idle < self.queue.qsize() and len(self._proxies) < self.workers and not self.closed:
                self._proxies.append(_Proxy(self))
        return request.future

    def is_starting(self) -> bool:
        return any(proxy.is_starting() for proxy in self._proxies)

    def running_steps(self) -> list[int]:
        children = [proxy.child for proxy in sorted(self._proxies, key=lambda proxy: proxy.since)]
        steps = [self._thread.step, *(child.status()[0] for child in children if child)]
        return [step for step in steps if step >= 0]

    def close(self) -> None:
        with self._lock:
            self.closed = True
        for proxy in self._proxies:
            if child := proxy.child:
                child.hang_up()
        # The garbage collector may call this anywhere, so it takes no lock that is held while forking.
        self._retire()
        deadline = time.monotonic() + _CLOSE_SECONDS
        for pool in self._retired:
            pool.has_ended(max(deadline - time.monotonic(), 0))
        # A fresh interpreter is killed when the thread that started it ends, so those threads end last.
        for _ in self._proxies:
            self.queue.put(None)
        for thread in (*(proxy.thread for proxy in self._proxies), *self._thread.close()):
            if thread is not threading.current_thread():
                thread.join(max(deadline - time.monotonic(), 0))


class _Cancelled(BaseException):
    """Unwinds a job that nobody waits for. No step catches it."""


class _OneThread(ThreadPool, Monitor):
    """Runs jobs in this process one after another, since the user's code may not be safe on two threads."""

    def __init__(self, program: Any) -> None:
        super().__init__("function", 1)
        self._program, self.step = program, -1
        self._future: Future[Any] | None = None

    def run(self, request: _Request) -> None:
        self._future = request.future
        try:
            request.settle(request.job.run(self._program, self))
        except BaseException as error:
            request.settle(error=error)
        self._future, self.step = None, -1

    def enter(self, step: int, slots: Any) -> None:
        self.step = step

    def on_row(self, context: Context, index: int) -> None:
        if self._future and self._future.cancelled():
            raise _Cancelled


class _Proxy:
    """A thread that carries jobs to workers, one at a time, and runs a job again if its worker dies."""

    def __init__(self, executor: ProcessExecutor) -> None:
        self._executor = executor
        self.child: Child | None = None
        self.request: _Request | None = None
        self.since = 0.0
        self._has_sent = False
        # A reply is opened once the next job is on its way, so that the worker does not wait for that.
        self._backlog: list[Callable[[], None]] = []
        self.thread = threading.Thread(target=self._serve, name="stoker-worker", daemon=True)
        self.thread.start()

    def is_starting(self) -> bool:
        request = self.request
        return request is not None and (not self._has_sent or request.future.cancelled())

    def _serve(self) -> None:
        take_long_turns(batch=False)
        executor = self._executor
        while not executor.closed:
            if executor.queue.empty():
                self._work_off_backlog()
            try:
                self.request = executor.queue.get(block=not self._backlog)
            except Empty:
                continue
            if self.request is None:
                break
            try:
                self._carry_out(self.request)
            except Exception as error:
                self.request.settle(error=error)
            self.request = None

    def _work_off_backlog(self) -> None:
        while self._backlog:
            self._backlog.pop()()

    def _carry_out(self, request: _Request) -> None:
        executor, blame, whole_job = self._executor, DeathCounter(), request.job
        while not request.future.cancelled() and not executor.closed:
            self.since, self._has_sent = time.perf_counter(), False
            if (pool := executor.pool()) is None:
                return executor.run_on_thread(request)
            try:
                pickled = request.pickled_for(pool)
            except Exception as error:
                executor.stop_processes(f"rows cannot be sent to a worker process ({describe(error)})")
                continue
            forked = isinstance(pool, ForkPool)
            try:
                child = self.child = pool.take()
            except OSError as error:
                if not forked:
                    raise
                executor.fork_again(pool, deadlock=False)
                blame.after_death(request.job, -1, -1, describe(error))
                continue
            try:
                answer = self._exchange(pool, child, request, pickled)
            except UnloadableError as error:
                child.end(0)
                executor.stop_processes(f"worker processes cannot load your functions ({error})")
            except _DeadlockError:
                child.end(0)
                executor.fork_again(pool)
            except (EOFError, ConnectionError):
                self._work_off_backlog()
                step, slot = child.status()
                how = child.end(0 if executor.closed or request.future.cancelled() else 0.5)
                if step == CANNOT_FORK:
                    executor.stop_forking(list(ForkFault)[slot])
                    continue
                request.job, request.pickled = blame.after_death(request.job, step, slot, how), None
                # Some libraries abort in a fork. If a job's first rows all do, it is not those rows' fault.
                if forked and {0, 1} <= blame.slots and executor.try_interpreters():
                    request.job, blame = whole_job, DeathCounter()
            except BaseException:
                child.end(0)
                raise
            else:
                self.child = None
                pool.give_back(child)
                return self._backlog.append(partial(self._finish, request, answer))
            finally:
                self.child = None

    def _exchange(self, pool: WorkerPool, child: Child, request: _Request, pickled: Pickled) -> Pickled:
        """Raises EOFError or ConnectionError if the worker dies."""
        if self._executor.closed:
            raise EOFError
        pool.prepare(child)
        if isinstance(pool, InterpreterPool):
            self._executor.warn_of_interpreters()
        wire.send(child.channel, pickled)
        self._has_sent = True
        self._work_off_backlog()
        abandoned, watch = 0.0, None
        while not child.has_answered(_POLL_SECONDS):
            abandoned += _POLL_SECONDS * request.future.cancelled()
            if abandoned > _ABANDONED_SECONDS:
                raise EOFError
            watch = watch or DeadlockWatch(child.process.pid)
            if isinstance(pool, ForkPool) and watch.is_deadlocked():
                raise _DeadlockError
        return wire.receive(child.channel, request.buffers)

    def _finish(self, request: _Request, answer: Pickled) -> None:
        try:
            reply: Reply = answer.open()
        except Exception as error:
            try:
                self._executor.stop_processes(f"a worker's rows cannot be unpickled ({describe(error)})")
            except Exception as refusal:
                return request.settle(error=refusal)
            return self._executor.run_on_thread(request)
        try:
            return request.settle(reply.outcome())
        except BaseException as error:
            return request.settle(error=error)
