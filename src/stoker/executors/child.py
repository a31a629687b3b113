"""One worker process, as its parent sees it."""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import select
import signal
import socket
import struct
import subprocess
import sys
import tempfile

from stoker.executors.worker import STATUS_BYTES

# A fresh interpreter: forking is unsafe once threads run, and multiprocessing's spawn would run the user's
# script again. Ctrl-C is the parent's to handle.
_BOOT = """
import json, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
sys.path[:], sys.argv[:], arguments = json.loads(sys.argv[1])
from stoker.executors.worker import main
main(*arguments)
"""
#: There is a worker for every core, so each library's own pool gets one thread.
ONE_THREAD_EACH = {
    **{f"{name}_NUM_THREADS": "1" for name in ("OMP", "MKL", "OPENBLAS", "NUMEXPR", "RAYON")},
    "VECLIB_MAXIMUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
#: glibc would hand a task's rows back to the system as they are freed, and fault in fresh pages for the next.
_KEEP_FREED_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(64 << 20), "MALLOC_MMAP_THRESHOLD_": str(16 << 20)}


class Child:
    def __init__(self) -> None:
        self.channel, theirs = socket.socketpair()
        self.channel.setblocking(True)
        with theirs, tempfile.TemporaryFile() as status:
            for end in (self.channel, theirs):
                with contextlib.suppress(OSError):
                    end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
            status.write(b"\xff" * STATUS_BYTES)
            status.flush()
            self._status = mmap.mmap(status.fileno(), STATUS_BYTES)
            descriptors = [theirs.fileno(), status.fileno()]
            setup = json.dumps([list(map(str, sys.path)), sys.argv[:1], [*descriptors, os.getpid()]])
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, setup],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                env={**_KEEP_FREED_MEMORY, **os.environ, **ONE_THREAD_EACH},
            )

    def status(self) -> tuple[int, int]:
        """The step that it is in, and the slot of its row."""
        try:
            return struct.unpack("qq", self._status)
        except ValueError:
            return -1, -1

    def has_answered(self, seconds: float) -> bool:
        """Raises EOFError if it has died, even while a process that it forked keeps the socket open."""
        poll = select.poll()
        poll.register(self.channel, select.POLLIN)
        if poll.poll(1000 * seconds):
            return True
        if self._process.poll() is not None:
            raise EOFError
        return False

    def hang_up(self) -> None:
        """Lets an idle worker exit in good order, and wakes whoever waits on it."""
        with contextlib.suppress(OSError):
            self.channel.shutdown(socket.SHUT_RDWR)

    def end(self, patience: float) -> str:
        """Frees everything, and says how the process ended."""
        self.hang_up()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)
        self._process.kill()
        code = self._process.wait()
        self.channel.close()
        self._status.close()
        if code >= 0:
            return f"exit code {code}"
        hint = ", which is often the system running out of memory" if -code == signal.SIGKILL else ""
        return f"signal {-code}, {signal.strsignal(-code)}{hint}"
