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
from typing import Any, NamedTuple

import numpy as np

from stoker.core.buffers import BufferPool, read_buffers
from stoker.core.errors import ConfigError, describe
from stoker.executors import wire
from stoker.executors.pickling import Pickled, load_program, wrap
from stoker.executors.seeding import Seeder
from stoker.protocols.executor import Monitor
from stoker.protocols.transform import Allocate, Context

#: Two numbers in shared memory, which outlast a crash: the step, and the slot of its row. -1 is none.
STATUS_BYTES = 16
_PR_SET_PDEATHSIG = 1


class Reply(NamedTuple):
    result: Any = None
    error: BaseException | None = None
    seconds: float = 0.0
    uses_global_generators: bool = False


class Worker(Monitor):
    def __init__(self, program: Any, status: Any) -> None:
        self._program, self._status = program, status
        self._seeder = Seeder()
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

    def allocator(self, step: int) -> Allocate:
        return lambda column, rows, shape, dtype: self.buffers.empty((rows, *shape), dtype)

    def _copy_of(self, job: Pickled) -> Pickled:
        """A function may change its rows in place, and the job may have to run again."""
        copies = [self.buffers.empty((len(buffer),), np.uint8) for buffer in job.buffers]
        for copy, buffer in zip(copies, job.buffers, strict=True):
            copy[:] = np.frombuffer(buffer, np.uint8)
        return Pickled(job.data, copies)

    def answer(self, job: Pickled) -> Pickled:
        read_buffers.pool = self.buffers
        try:
            while True:
                self._seeder.begin_job()
                opened, started = self._copy_of(job).open(), time.thread_time()
                result = opened.run(self._program, self)
                if not self._seeder.must_repeat_job():
                    break
            reply = Reply(result, None, time.thread_time() - started, bool(self._seeder.used))
        except BaseException as error:
            reply = Reply(error=error)
        self._status[0] = self._status[1] = -1
        try:
            return wrap(reply)
        except Exception as error:
            cause = f"A function returned something that cannot leave its worker ({describe(error)})."
            return wrap(Reply(error=ConfigError(f'{cause} Return plain values, or pass executor="threads".')))


def _die_with(parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    # The kernel's signal also ends a worker that is stuck holding the GIL.
    if sys.platform == "linux":
        with contextlib.suppress(OSError, AttributeError):
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    threading.Thread(target=watch, daemon=True).start()


def main(channel_fd: int, status_fd: int, parent: int) -> None:
    _die_with(parent)
    channel = socket.socket(fileno=channel_fd)
    channel.set_inheritable(False)
    channel.setblocking(True)
    status = memoryview(mmap.mmap(status_fd, STATUS_BYTES)).cast("q")
    worker = None
    with contextlib.suppress(EOFError, ConnectionError):
        while worker is None:
            program = wire.receive(channel, BufferPool(0)).data
            try:
                worker, reply = Worker(load_program(program), status), Reply()
            except BaseException as error:
                reply = Reply(error=error)
            del program
            wire.send(channel, wrap(reply))
        while True:
            answer = worker.answer(wire.receive(channel, worker.buffers))
            sys.stdout.flush()
            wire.send(channel, answer)
            del answer
