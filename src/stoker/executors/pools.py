"""The two kinds of worker processes: forks of this process, and fresh interpreters.

An idle fork keeps a copy of every page that the training process changes, so forks end when the loader is
idle. Fresh interpreters are started with `subprocess`, because `multiprocessing` would run the user's script
again.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import threading
from abc import ABC, abstractmethod
from typing import Any

from stoker.core.buffers import BufferPool
from stoker.core.errors import describe
from stoker.core.installed import is_installed
from stoker.executors import wire
from stoker.executors.child import (
    MALLOC_MMAP_THRESHOLD,
    MALLOC_TRIM_THRESHOLD,
    ONE_THREAD_EACH,
    Child,
    Process,
)
from stoker.executors.fork_faults import is_started_pool
from stoker.executors.inherited import flush_files
from stoker.executors.pickling import Pickled, PickledProgram, wrap
from stoker.executors.reach import reachable
from stoker.executors.snapshot import Snapshot
from stoker.executors.template import Template
from stoker.protocols.executor import Job

# multiprocessing's spawn would run the user's script again. Ctrl-C is the parent's to handle.
_BOOT = """
import json, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
sys.path[:], sys.argv[:], arguments = json.loads(sys.argv[1])
from stoker.executors.worker import serve_in_interpreter
serve_in_interpreter(*arguments)
"""
#: How long an idle worker gets to flush its files and exit.
_EXIT_SECONDS = 0.5


class UnloadableError(Exception):
    """Workers cannot unpickle the program."""


class StartedPoolError(Exception):
    """The program holds a pool of its own, whose threads a fork would not copy."""


class WorkerPool(ABC):
    """Starts workers, and keeps those that are between jobs."""

    def __init__(self) -> None:
        self._idle: list[Child] = []
        self._retired = False
        # The garbage collector may close a loader on a thread that holds this lock.
        self._lock = threading.RLock()
        self._ending: threading.Thread | None = None

    @abstractmethod
    def _launch(self, channel: int, status: int) -> Process: ...

    @abstractmethod
    def refresh(self) -> bool:
        """Makes the workers see the user's objects as they are now. Returns False if they cannot."""

    def wrap(self, job: Job) -> Pickled:
        return wrap(job)

    def take(self) -> Child:
        with self._lock:
            if self._idle:
                return self._idle.pop()
        return Child(self._launch)

    def prepare(self, child: Child) -> None:  # noqa: B027
        """Waits until the worker has the current program."""

    def give_back(self, child: Child) -> None:
        with self._lock:
            if not self._retired:
                return self._idle.append(child)
        child.end(_EXIT_SECONDS)

    def retire(self) -> None:
        """Ends the idle workers in the background. The others end when they are given back."""
        with self._lock:
            idle, self._idle, self._retired = self._idle, [], True
        for child in idle:
            child.hang_up()
        if idle:
            ending = threading.Thread(target=_end, args=(idle,), name="stoker-retire", daemon=True)
            try:
                ending.start()
                self._ending = ending
            except RuntimeError:
                # No thread can start while Python exits.
                _end(idle)

    def has_ended(self, seconds: float = 0.0) -> bool:
        """Waits up to `seconds` for what `retire` began."""
        if self._ending and self._ending is not threading.current_thread():
            self._ending.join(seconds)
        return not (self._ending and self._ending.is_alive())


def _end(children: list[Child]) -> None:
    for child in children:
        child.end(_EXIT_SECONDS)


class ForkPool(WorkerPool):
    """Its workers see this process as it was when the pool was made."""

    def __init__(self, program: Any) -> None:
        super().__init__()
        values = list(reachable(program))
        if any(map(is_started_pool, values)):
            raise StartedPoolError
        flush_files(values)
        self._program = program
        self._snapshot: Snapshot | None = Snapshot(program)
        self._template = Template(program)

    def refresh(self) -> bool:
        return self._snapshot is not None and self._snapshot.matches(Snapshot(self._program))

    def _launch(self, channel: int, status: int) -> Process:
        return self._template.launch(channel, status)

    def wrap(self, job: Job) -> Pickled:
        met: list[Any] = []
        pickled = wrap(job, lambda kind: True, met)
        if self._snapshot and not all(
            is_installed(getattr(value, "__module__", "builtins")) for value in met
        ):
            # The rows are objects of the user's, whose methods may read what the snapshot does not cover.
            self._snapshot = None
        return pickled

    def retire(self) -> None:
        super().retire()
        self._template.retire()

    def has_ended(self, seconds: float = 0.0) -> bool:
        return super().has_ended(seconds) and self._template.has_ended(seconds)


class InterpreterPool(WorkerPool):
    """Its workers are sent the program, and stay from loop to loop. Raises if that cannot be pickled."""

    def __init__(self, program: Any) -> None:
        super().__init__()
        self._program = PickledProgram(program, local=True)
        self._surroundings = _surroundings()

    def refresh(self) -> bool:
        if self._surroundings != _surroundings():
            return False
        self._program.refresh()
        return True

    def _launch(self, channel: int, status: int) -> Process:
        folder, path, environment = self._surroundings
        malloc = {
            "MALLOC_TRIM_THRESHOLD_": str(MALLOC_TRIM_THRESHOLD),
            "MALLOC_MMAP_THRESHOLD_": str(MALLOC_MMAP_THRESHOLD),
        }
        setup = json.dumps([path, sys.argv[:1], [channel, status, os.getpid()]])
        return subprocess.Popen(
            [sys.executable, "-c", _BOOT, setup],
            stdin=subprocess.DEVNULL,
            pass_fds=(channel, status),
            cwd=folder,
            env={**malloc, **environment, **ONE_THREAD_EACH},
        )

    def prepare(self, child: Child) -> None:
        while child.program is not (sent := self._program.data):
            wire.send(child.channel, Pickled(b"", [sent]))
            if (error := wire.receive(child.channel, BufferPool(0)).open().error) is None:
                child.program = sent
                return
            missing = error.name if isinstance(error, ModuleNotFoundError) else None
            if not (missing and self._program.send_by_value(missing, sent)):
                raise UnloadableError(describe(error)) from error


def _surroundings() -> tuple[str, list[str], dict[str, str]]:
    return os.getcwd(), list(map(str, sys.path)), dict(os.environ)
