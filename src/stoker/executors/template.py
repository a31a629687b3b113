"""The template: a fork of the loader's process, from which workers are forked in turn.

It runs no user's code and has one thread. So the training process pauses for one fork however many workers
there are, and a worker that starts late, or replaces a dead one, sees the same objects as the first.
"""

from __future__ import annotations

import contextlib
import gc
import os
import selectors
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib import _bootstrap
from typing import Any, NoReturn

from stoker.core.fork_gate import fork_gate
from stoker.executors import inherited, worker
from stoker.executors.child import is_readable
from stoker.executors.deadlock import DeadlockWatch
from stoker.executors.descriptors import Descriptors
from stoker.executors.priority import take_long_turns

_NUMBER = struct.Struct("i")
#: How long a fork waits for an import on another thread.
_IMPORT_SECONDS = 5.0
#: How often the template looks whether its parent is still there.
_WATCH_SECONDS = 0.5
#: Modules that were waited for in vain, such as one whose import runs the whole training.
_endless_imports: set[str] = set()
_TOKENIZERS = "TOKENIZERS_PARALLELISM"


class Template:
    """Forks this process. Raises OSError if that fails, or if the fork cannot make itself ready."""

    def __init__(self, program: Any) -> None:
        self._control, theirs = _pair()
        parent = os.getpid()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
        with theirs, fork_gate.closed():
            _wait_for_imports()
            pools = inherited.thread_pools()
            self._pid = _fork(lambda: _Server(theirs, program, parent, pools).serve())
        self._reaper = threading.Thread(target=self._reap, name="stoker-template", daemon=True)
        self._reaper.start()
        try:
            # Until it is ready it shares the positions of open files, which the caller could move.
            self._answer_on(self._control)
        except BaseException:
            self._kill()
            self.retire()
            raise

    def _answer_on(self, channel: socket.socket) -> int:
        watch = DeadlockWatch(self._pid)
        while not is_readable(channel, 0.25):
            if watch.is_deadlocked():
                self._kill()
        if not (answer := channel.recv(_NUMBER.size)):
            raise ChildProcessError("the process that forks the workers has died")
        return _NUMBER.unpack(answer)[0]

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(self._pid, 0)

    def _kill(self) -> None:
        if self._reaper.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)

    def launch(self, channel: int, status: int) -> ForkedProcess:
        """Forks a worker. Raises OSError if the template has gone."""
        lifeline, theirs = _pair()
        with contextlib.ExitStack() as on_failure:
            on_failure.enter_context(lifeline)
            with theirs:
                socket.send_fds(self._control, [b"w"], [channel, status, theirs.fileno()])
            pid = self._answer_on(lifeline)
            on_failure.pop_all()
        return ForkedProcess(pid, lifeline)

    def retire(self) -> None:
        """Lets the template exit once its workers have."""
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)
        self._control.close()

    def has_ended(self, seconds: float = 0.0) -> bool:
        if self._reaper is not threading.current_thread():
            self._reaper.join(seconds)
        return not self._reaper.is_alive()


class ForkedProcess:
    """A child of the template, which sends its exit code down `lifeline`, and kills it when that is cut."""

    def __init__(self, pid: int, lifeline: socket.socket) -> None:
        self.pid, self._lifeline = pid, lifeline
        self._code: int | None = None

    def poll(self, seconds: float | None = 0.0) -> int | None:
        if self._code is None and is_readable(self._lifeline, seconds):
            with self._lifeline:
                code = self._lifeline.recv(_NUMBER.size)
            # Without a code the template has died, and has taken its workers along.
            self._code = _NUMBER.unpack(code)[0] if code else -signal.SIGKILL
        return self._code

    def wait(self, timeout: float | None = None) -> int:
        if (code := self.poll(timeout)) is None:
            raise subprocess.TimeoutExpired("worker", timeout or 0)
        return code

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)


def _pair() -> tuple[socket.socket, socket.socket]:
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    # The script may have set a default timeout for sockets.
    ours.setblocking(True)
    theirs.setblocking(True)
    return ours, theirs


def _fork(run: Callable[[], None]) -> int:
    """Returns the id of a new process, which calls `run` and never returns into the caller's code."""
    parent, code = os.getpid(), 1
    try:
        with _undisturbed():
            if pid := os.fork():
                return pid
            # The collector must neither write to the parent's pages nor finalize its objects.
            gc.freeze()
            inherited.reset_signals()
        run()
        code = 0
    except Exception:
        if os.getpid() == parent:
            raise
        traceback.print_exc()
    finally:
        if os.getpid() != parent:
            os._exit(code)
    raise AssertionError("unreachable")


def _wait_for_imports() -> None:
    """A module that another thread is importing would stay half made and locked in the fork."""
    deadline, mine = time.monotonic() + _IMPORT_SECONDS, (None, threading.get_ident())
    while True:
        locks = getattr(_bootstrap, "_module_locks", {}).copy()
        importing = {name for name, lock in locks.items() if getattr(lock(), "owner", None) not in mine}
        if importing <= _endless_imports:
            return
        if time.monotonic() > deadline:
            _endless_imports.update(importing)
        time.sleep(0.005)


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Holds off signal handlers and the collector, and silences libraries' warnings about forks."""
    with contextlib.ExitStack() as stack:
        # Python 3.12, Lance and JAX warn of every fork, and tokenizers does unless this variable is set.
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", ".*fork")
        if "tokenizers" in sys.modules and _TOKENIZERS not in os.environ:
            os.putenv(_TOKENIZERS, "true")
            stack.callback(os.unsetenv, _TOKENIZERS)
        if gc.isenabled():
            stack.callback(gc.enable)
            gc.disable()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        yield


class _Server:
    """The inside of the template."""

    def __init__(self, control: socket.socket, program: Any, parent: int, pools: Any) -> None:
        self._control, self._program, self._parent = control, program, parent
        self._descriptors = Descriptors(control.fileno())
        inherited.limit_libraries(pools)
        control.send(_NUMBER.pack(0))
        take_long_turns(batch=False)
        self._lifelines: dict[int, socket.socket] = {}
        self._selector = selectors.PollSelector()
        self._selector.register(control, selectors.EVENT_READ, self._fork_worker)
        # A worker's death writes to one of these, which ends the wait for the other sockets.
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._selector.register(self._woken, selectors.EVENT_READ, partial(self._woken.recv, 1024))
        signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def serve(self) -> NoReturn:
        """Exits once it is retired and has no worker left, or its parent has died."""
        # Another fork of the parent may keep the control socket open after the parent's death.
        while (self._control.fileno() >= 0 or self._lifelines) and os.getppid() == self._parent:
            for key, _ in self._selector.select(_WATCH_SECONDS):
                key.data()
            while self._lifelines and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                with self._lifelines.pop(ended[0]) as lifeline, contextlib.suppress(OSError):
                    with contextlib.suppress(KeyError):
                        self._selector.unregister(lifeline)
                    lifeline.send(_NUMBER.pack(os.waitstatus_to_exitcode(ended[1])), socket.MSG_NOSIGNAL)
        os._exit(0)

    def _fork_worker(self) -> None:
        descriptors: list[int] = []
        with contextlib.suppress(ConnectionError):
            descriptors = socket.recv_fds(self._control, 1, 3)[1]
        if not descriptors:
            self._selector.unregister(self._control)
            self._control.close()
            return
        channel, status, lifeline = descriptors[0], descriptors[1], socket.socket(fileno=descriptors[2])
        lifeline.setblocking(True)
        pid = _fork(partial(self._become_worker, channel, status, lifeline, os.getpid()))
        os.close(channel)
        os.close(status)
        self._lifelines[pid] = lifeline
        self._selector.register(lifeline, selectors.EVENT_READ, partial(self._kill_worker, pid))
        with contextlib.suppress(OSError):
            lifeline.send(_NUMBER.pack(pid), socket.MSG_NOSIGNAL)

    def _kill_worker(self, pid: int) -> None:
        self._selector.unregister(self._lifelines[pid])
        os.kill(pid, signal.SIGKILL)

    def _become_worker(self, channel: int, status: int, lifeline: socket.socket, template: int) -> None:
        for end in (self._control, self._woken, self._waker, lifeline, *self._lifelines.values()):
            end.close()
        self._descriptors.renew()
        inherited.forget_exit_handlers()
        worker.serve_in_fork(channel, status, template, self._program, self._descriptors)
        inherited.run_exit_handlers()
