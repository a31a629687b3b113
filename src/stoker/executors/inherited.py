"""Makes what a forked process has inherited safe to use, and recognises the errors that a fork causes."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import errno
import fcntl
import functools
import gc
import io
import os
import re
import signal
import socket
import stat
import sys
import warnings
from typing import Any

import pyarrow as pa
import threadpoolctl

from stoker.executors.child import MALLOC_MMAP_THRESHOLD, MALLOC_TRIM_THRESHOLD, ONE_THREAD_EACH

#: From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
#: What torch, CuPy, Numba, fsspec, Lance and others say when they cannot work after a fork.
_FORK_ERROR = re.compile(
    r"\bforked\b|fork-safe|\b(after|before) (a )?fork|fork\(\)"
    r"|CUDA error: init|cudaErrorInit|CUDA_ERROR_NOT_INIT|CUDA driver init|CUDA failure 3\b"
)


def reset_signals() -> None:
    """The script's handlers, which may save a checkpoint, must not run here. Ctrl-C is the parent's."""
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def thread_pools() -> Any:
    """Returns the loaded libraries that have thread pools. They are looked for again after an import."""
    return _thread_pools(len(sys.modules))


@functools.lru_cache(1)
def _thread_pools(modules: int) -> Any:
    with warnings.catch_warnings():
        # Its advice about the libraries that it finds is for those who call it themselves.
        warnings.simplefilter("ignore")
        return threadpoolctl.ThreadpoolController()


def limit_libraries(pools: Any) -> None:
    """Gives each library one thread. OpenMP and tokenizers would otherwise wait for the parent's threads."""
    os.environ.update(ONE_THREAD_EACH)
    pools.limit(limits=1)
    pa.set_cpu_count(1)
    for name, setter, count in (("torch", "set_num_threads", 1), ("cv2", "setNumThreads", 0)):
        if function := getattr(sys.modules.get(name), setter, None):
            function(count)
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_TRIM_THRESHOLD, MALLOC_TRIM_THRESHOLD)
        mallopt(_M_MMAP_THRESHOLD, MALLOC_MMAP_THRESHOLD)


def forget_exit_handlers() -> None:
    """The parent's handlers are not a worker's to run. Queues and managers get connections of their own."""
    atexit._clear()
    util: Any = sys.modules.get("multiprocessing.util")
    if util:
        util._finalizer_registry.clear()
        util._run_after_forkers()


def run_exit_handlers() -> None:
    """Does for the worker's own handlers and files what a normal exit would do for the parent's too."""
    util: Any = sys.modules.get("multiprocessing.util")
    if util:
        util._run_finalizers()
    atexit._run_exitfuncs()
    # Inherited objects are frozen, and so are not listed.
    files = [value for value in gc.get_objects() if isinstance(value, io.TextIOWrapper | io.BufferedWriter)]
    for file in (*files, sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            file.flush()


class Descriptors:
    """Parts this process's descriptors from its parent's, but for `own`, the standard streams and queues.

    Their numbers stay in use, because inherited objects still refer to them.
    """

    def __init__(self, own: int) -> None:
        self._files: list[int] = []
        # With a default timeout, looking at a socket would make the parent's copy non-blocking.
        timeout = socket.getdefaulttimeout()
        socket.setdefaulttimeout(None)
        self._connections: list[int] = []
        self._pairs: list[int] = []
        found = {}
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):
                found[descriptor] = os.fstat(descriptor), os.readlink(f"/proc/self/fd/{descriptor}")
        shared = {found[descriptor][1] for descriptor in _shared() if descriptor in found}
        with open(os.devnull, "rb") as nothing:
            for descriptor, (facts, target) in found.items():
                if descriptor == own or (descriptor and target in shared):
                    continue
                if stat.S_ISSOCK(facts.st_mode):
                    (self._pairs if _is_of_a_pair(descriptor) else self._connections).append(descriptor)
                elif not descriptor or stat.S_ISFIFO(facts.st_mode) or target == "anon_inode:[eventpoll]":
                    # A pipe's reader would wait for this copy to close, and events that are registered with
                    # a shared epoll would reach the parent's runtime.
                    os.dup2(nothing.fileno(), descriptor, os.get_inheritable(descriptor))
                elif stat.S_ISREG(facts.st_mode):
                    self._files.append(descriptor)
        socket.setdefaulttimeout(timeout)
        self._far_ends: list[socket.socket] = []
        self.renew()

    def renew(self) -> None:
        """Gives each readable file a position of its own, and makes each connection look closed by its peer.

        Two workers on one connection would get each other's replies. HTTP clients open a new one.
        """
        for descriptor in self._files:
            with contextlib.suppress(OSError):
                _reopen(descriptor)
        for end in self._far_ends:
            end.close()
        self._far_ends = [_connect_elsewhere(self._connections), _connect_elsewhere(self._pairs)]
        # A socket pair must look idle instead: Lance's new runtime listens for signals on the old one's.
        self._far_ends[0].shutdown(socket.SHUT_WR)

    def is_caused_by_fork(self, error: BaseException | None) -> bool:
        """Whether `error`, or one that led to it, might not have happened in a process that is no fork."""
        for end in self._far_ends:
            with contextlib.suppress(OSError):
                if end.recv(1):
                    # Something has tried to use one of the parent's connections.
                    return True
        seen: list[BaseException] = []
        while error is not None and error not in seen:
            if getattr(error, "errno", None) == errno.EBADF or _FORK_ERROR.search(str(error)):
                return True
            seen.append(error)
            error = error.__cause__ or error.__context__
        return False


def _is_of_a_pair(descriptor: int) -> bool:
    try:
        with socket.socket(fileno=os.dup(descriptor)) as end:
            return end.family == socket.AF_UNIX and not end.getpeername()
    except OSError:
        return False


def _connect_elsewhere(descriptors: list[int]) -> socket.socket:
    """Puts one end of a new socket pair in the place of all `descriptors`, and returns the other end."""
    near, far = socket.socketpair()
    with near:
        near.setblocking(False)
        far.setblocking(False)
        for descriptor in descriptors:
            os.dup2(near.fileno(), descriptor, inheritable=False)
    return far


def _reopen(descriptor: int) -> None:
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    # The writers of a log must share one position, or they would overwrite each other.
    if flags & os.O_ACCMODE != os.O_WRONLY:
        fresh = os.open(f"/proc/self/fd/{descriptor}", flags & (os.O_ACCMODE | os.O_APPEND | os.O_DIRECT))
        try:
            os.lseek(fresh, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(fresh, descriptor, os.get_inheritable(descriptor))
        finally:
            os.close(fresh)


def _shared() -> list[Any]:
    """Returns the descriptors that are meant to be used by several processes at once."""
    shared: list[Any] = [1, 2]
    ends = [sys.stdout, sys.stderr]
    if util := sys.modules.get("multiprocessing.util"):
        ends += [getattr(queue, "_writer", None) for queue in util._afterfork_registry.values()]
    if tracker := sys.modules.get("multiprocessing.resource_tracker"):
        shared.append(tracker._resource_tracker._fd)
    for end in ends:
        with contextlib.suppress(AttributeError, OSError, ValueError):
            shared.append(end.fileno())
    return shared
