"""The inside of a worker: runs jobs on one program, and shows which row it is at."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stoker.core.buffers import BufferPool, read_buffers
from stoker.core.errors import ConfigError, collected_warnings, describe, warn
from stoker.executors import wire
from stoker.executors.descriptors import Descriptors
from stoker.executors.fork_faults import ForkFault, fault_behind
from stoker.executors.pickling import Pickled, is_inherited, load_program, wrap
from stoker.executors.seeding import Seeder
from stoker.protocols.executor import Monitor
from stoker.protocols.transform import Context

#: Two numbers in shared memory, which outlast a crash: the step, and the slot of its row. -1 is none.
STATUS_BYTES = 16
#: A worker shows this as its step when it exits because the job cannot work in a fork. Its slot is then
#: the position of the reason in `ForkFault`.
CANNOT_FORK = -2
_PR_SET_PDEATHSIG = 1


class Reply(NamedTuple):
    result: Any = None
    error: BaseException | None = None
    warnings: Sequence[str] = ()

    def outcome(self) -> Any:
        """Gives the worker's warnings, and then returns its result or raises its error."""
        for message in self.warnings:
            warn(message)
        if self.error is not None:
            raise self.error
        return self.result


class Worker(Monitor):
    def __init__(self, program: Any, status: Any, *, forked: bool = False) -> None:
        self._program, self._status = program, status
        self._is_shared = is_inherited if forked else None
        self._seeder = Seeder(program)
        self._slots: list[int] = []
        self.buffers = BufferPool(32 << 20)

    def enter(self, step: int, slots: Any) -> None:
        self._status[0], self._status[1] = step, -1
        self._slots = slots.tolist()
        self._seeder.enter(step)

    def on_row(self, context: Context, index: int) -> None:
        self._status[1] = self._slots[index]
        if self._seeder.active:
            self._seeder.before_row(context, index)

    def _copy_of(self, job: Pickled) -> Pickled:
        """A function may change its rows in place, and the job may have to run again."""
        copies = [self.buffers.empty((len(buffer),), np.uint8) for buffer in job.buffers]
        for copy, buffer in zip(copies, job.buffers, strict=True):
            copy[:] = np.frombuffer(buffer, np.uint8)
        return Pickled(job.data, copies)

    def answer(self, job: Pickled, met: list[Any] | None = None) -> Pickled:
        """Runs a job, and returns its pickled `Reply`. For `met`, see `wrap`."""
        read_buffers.pool = self.buffers
        collecting = collected_warnings.set(warnings := list[str]())
        try:
            while True:
                self._seeder.begin_job()
                result = self._copy_of(job).open().run(self._program, self)
                if not self._seeder.must_repeat_job():
                    break
            reply = Reply(result, None, warnings)
        except BaseException as error:
            reply = Reply(None, error, warnings)
        collected_warnings.reset(collecting)
        self._status[0] = self._status[1] = -1
        try:
            return wrap(reply, self._is_shared, met)
        except Exception as error:
            cause = f"A function returned something that cannot leave its worker ({describe(error)})."
            return wrap(Reply(error=ConfigError(f'{cause} Return plain values, or pass executor="threads".')))


def _die_with(parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    # The kernel's signal also ends a worker that is stuck holding the GIL.
    if sys.platform == "linux" and not ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL):
        if os.getppid() != parent:
            os._exit(1)
    else:
        threading.Thread(target=watch, daemon=True).start()


def _connect(channel_fd: int, status_fd: int, parent: int) -> tuple[socket.socket, memoryview[int]]:
    _die_with(parent)
    channel = socket.socket(fileno=channel_fd)
    channel.set_inheritable(False)
    channel.setblocking(True)
    return channel, memoryview(mmap.mmap(status_fd, STATUS_BYTES)).cast("q")


def _send(channel: socket.socket, answer: Pickled) -> None:
    with contextlib.suppress(AttributeError, OSError, ValueError):
        sys.stdout.flush()
    wire.send(channel, answer)


def _answer_in_fork(worker: Worker, job: Pickled, descriptors: Descriptors) -> Pickled | ForkFault:
    while True:
        answer = worker.answer(job, met := list[Any]())
        # A function may have turned the failure of a connection into a row, so even a result is suspect.
        if not descriptors.were_used():
            faults = (fault_behind(value) for value in met if isinstance(value, Exception))
            return next(filter(None, faults), answer)
        if not descriptors.have_reconnected():
            return ForkFault.CONNECTION


def serve_in_fork(
    channel_fd: int, status_fd: int, parent: int, program: Any, descriptors: Descriptors
) -> None:
    """Runs jobs on the program that this process has inherited, until the loader hangs up."""
    channel, status = _connect(channel_fd, status_fd, parent)
    worker = Worker(program, status, forked=True)
    with channel, contextlib.suppress(EOFError, ConnectionError):
        while True:
            answer = _answer_in_fork(worker, wire.receive(channel, worker.buffers), descriptors)
            if isinstance(answer, ForkFault):
                status[1], status[0] = list(ForkFault).index(answer), CANNOT_FORK
                return
            _send(channel, answer)
            del answer


def serve_in_interpreter(channel_fd: int, status_fd: int, parent: int) -> None:
    """Runs jobs until the loader hangs up. A message without a pickle carries a program as its buffer."""
    channel, status = _connect(channel_fd, status_fd, parent)
    worker = Worker(None, status)
    with channel, contextlib.suppress(EOFError, ConnectionError):
        while True:
            message = wire.receive(channel, worker.buffers)
            if message.data:
                answer = worker.answer(message)
            else:
                try:
                    worker, answer = Worker(load_program(message.buffers[0])[0], status), wrap(Reply())
                except BaseException as error:
                    answer = wrap(Reply(error=error))
            _send(channel, answer)
            del message, answer
