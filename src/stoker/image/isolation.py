"""Makes trial calls of a user's code in a short-lived fork, so that the program does not notice them."""

from __future__ import annotations

import contextlib
import gc
import mmap
import os
import pickle
import signal
import sys
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from stoker.core.fork_gate import fork_gate

T = TypeVar("T")
#: A fork that takes longer is most likely waiting for a lock that another thread held.
_MOST_SECONDS = 30
#: The audit events, besides opening a file to write, by which Python code changes something outside it.
_OUTWARD = ("socket.connect", "socket.send", "subprocess.", "os.system", "os.re", "os.mkdir", "shutil.")


def isolated(task: Callable[[], T]) -> T | None:
    """Returns the small result of `task`, or None if it failed or hung."""
    with mmap.mmap(-1, mmap.PAGESIZE) as answer:
        try:
            with fork_gate.closed(), warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*fork")
                pid = os.fork()
        except OSError:
            return None
        if not pid:
            try:
                _cut_off()
                answer.write(pickle.dumps(task()))
            finally:
                os._exit(0)
        with contextlib.suppress(ChildProcessError):  # the program may have its children reaped for it
            os.waitpid(pid, 0)
        return pickle.loads(answer) if answer[0] else None


def _cut_off() -> None:
    """Parts the fork from the program's files, connections, signal handlers and thread pools."""
    gc.disable()  # a finalizer of the program's objects might delete its temporary files
    for number in (signal.SIGALRM, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    signal.alarm(_MOST_SECONDS)
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/dev/fd")):
        os.dup2(nothing, descriptor)
    for name, setter, count in (("torch", "set_num_threads", 1), ("cv2", "setNumThreads", 0)):
        if function := getattr(sys.modules.get(name), setter, None):
            function(count)
    warnings.simplefilter("ignore")
    sys.addaudithook(_refuse_effects)


def _refuse_effects(event: str, arguments: tuple[Any, ...]) -> None:
    if event.startswith(_OUTWARD) or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        raise PermissionError("A trial call may change nothing outside its process.")
