"""The part of the Ray executor that runs in Ray's workers."""

from __future__ import annotations

import contextlib
import os
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np

from stoker.core.buffers import BufferPool
from stoker.executors.pickling import Pickled, load_program
from stoker.executors.worker import Worker

_KEPT_PROGRAMS = 4


class CrashRecorder:
    """An actor that outlives a worker's crash, and so can tell the step and the row that it was at."""

    def __init__(self) -> None:
        self._place = (-1, -1)

    def note(self, step: int, slot: int) -> None:
        self._place = (step, slot)

    def take(self) -> tuple[int, int]:
        place, self._place = self._place, (-1, -1)
        return place


class _Status:
    """Stands where a worker process has shared memory. Only a job that has crashed before has a witness."""

    def __init__(self) -> None:
        self.witness: Any = None
        self._place = [-1, -1]

    def __setitem__(self, index: int, value: int) -> None:
        self._place[index] = value
        if self.witness is not None and index:
            import ray

            ray.get(self.witness.note.remote(*self._place))


_status = _Status()
#: A Ray worker serves whichever loaders come. These are the latest few programs, already loaded.
_workers: OrderedDict[str, tuple[Worker, Callable[[], None]]] = OrderedDict()


def as_arrays(pickled: Pickled) -> Pickled:
    """Ray moves NumPy arrays through its object store without pickling them."""
    return Pickled(pickled.data, [np.frombuffer(buffer, np.uint8) for buffer in pickled.buffers])


def writable(pickled: Pickled, buffers: BufferPool) -> Pickled:
    """A copy outside the object store, whose memory is read-only."""
    copies = [buffers.empty(buffer.shape, np.uint8) for buffer in pickled.buffers]
    for copy, buffer in zip(copies, pickled.buffers, strict=True):
        copy[:] = buffer
    return Pickled(pickled.data, copies)


def run_job(name: str, program: list[Any], folder: str, job: Pickled, witness: Any) -> Pickled | str:
    """The answer, or the name of a module that the program needs and this machine lacks.

    The program's reference is in a list, or Ray would fetch it for every job.
    """
    import ray

    with contextlib.ExitStack() as stack:
        # Relative paths mean what they do in the loader's process, where this machine has that folder.
        with contextlib.suppress(OSError):
            stack.callback(os.chdir, os.getcwd())
            os.chdir(folder)
        if name not in _workers:
            try:
                loaded, set_variables = load_program(ray.get(program[0]))
            except ModuleNotFoundError as error:
                return str(error.name)
            _workers[name] = Worker(loaded, _status), set_variables
            while len(_workers) > _KEPT_PROGRAMS:
                _workers.popitem(last=False)
        (worker, set_variables), _status.witness = _workers[name], witness
        if next(reversed(_workers)) != name:
            _workers.move_to_end(name)
            set_variables()
        stack.callback(setattr, _status, "witness", None)
        return as_arrays(worker.answer(writable(job, worker.buffers)))
