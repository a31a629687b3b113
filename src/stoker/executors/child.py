"""One worker process, as the loader's process sees it."""

from __future__ import annotations

import contextlib
import mmap
import select
import signal
import socket
import struct
import subprocess
import tempfile
from collections.abc import Callable
from typing import Protocol

from stoker.executors.worker import STATUS_BYTES

#: There is a worker for every core, so each library's own pool gets one thread.
ONE_THREAD_EACH = {
    **{f"{name}_NUM_THREADS": "1" for name in ("OMP", "MKL", "OPENBLAS", "NUMEXPR", "RAYON")},
    "VECLIB_MAXIMUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
#: Without these, glibc would hand a task's rows back to the system as they are freed, and fault in fresh
#: pages for the next task.
MALLOC_TRIM_THRESHOLD, MALLOC_MMAP_THRESHOLD = 64 << 20, 16 << 20


class Process(Protocol):
    """The part of `subprocess.Popen` that is used here."""

    pid: int

    def poll(self) -> int | None: ...

    def wait(self, timeout: float | None = None) -> int: ...

    def kill(self) -> None: ...


class Child:
    """`launch` starts the process, given the descriptors of its socket and of its status file."""

    def __init__(self, launch: Callable[[int, int], Process]) -> None:
        self.channel, theirs = socket.socketpair()
        self.channel.setblocking(True)
        with theirs, tempfile.TemporaryFile() as status:
            for end in (self.channel, theirs):
                with contextlib.suppress(OSError):
                    end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
            status.write(b"\xff" * STATUS_BYTES)
            status.flush()
            self._status = mmap.mmap(status.fileno(), STATUS_BYTES)
            try:
                self.process = launch(theirs.fileno(), status.fileno())
            except BaseException:
                self.channel.close()
                raise
        #: The pickled program that a fresh interpreter has loaded.
        self.program: bytes | None = None

    def status(self) -> tuple[int, int]:
        """Returns the step that the worker is in, and the slot of its row."""
        try:
            return struct.unpack("qq", self._status)
        except ValueError:
            return -1, -1

    def has_answered(self, seconds: float) -> bool:
        """Raises EOFError if the worker has died, even if a fork of it keeps the socket open."""
        if is_readable(self.channel, seconds):
            return True
        if self.process.poll() is not None:
            raise EOFError
        return False

    def hang_up(self) -> None:
        """Lets an idle worker exit in good order, and wakes whoever waits on it."""
        with contextlib.suppress(OSError):
            self.channel.shutdown(socket.SHUT_RDWR)

    def end(self, patience: float) -> str:
        """Kills the worker unless it exits within `patience` seconds, and says how it ended."""
        self.hang_up()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(patience)
        self.process.kill()
        code = self.process.wait()
        self.channel.close()
        self._status.close()
        if code >= 0:
            return f"exit code {code}"
        hint = ", which is often the system running out of memory" if -code == signal.SIGKILL else ""
        return f"signal {-code}, {signal.strsignal(-code)}{hint}"


def is_readable(channel: socket.socket, seconds: float | None) -> bool:
    poll = select.poll()
    poll.register(channel, select.POLLIN)
    return bool(poll.poll(None if seconds is None else 1000 * seconds))
