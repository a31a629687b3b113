"""Makes what a forked process has inherited safe to use."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import gc
import io
import os
import signal
import sys
import warnings
from collections.abc import Iterable
from typing import Any

import pyarrow as pa
import threadpoolctl

from stoker.executors.child import MALLOC_MMAP_THRESHOLD, MALLOC_TRIM_THRESHOLD, ONE_THREAD_EACH

#: From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def flush_files(values: Iterable[Any]) -> None:
    """Flushes the files among `values`. Each worker would write its copy of a buffer once more."""
    for value in values:
        if issubclass(type(value), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError):
                # Flushing a pipe could block, and a worker cannot write to one anyway.
                if value.writable() and value.seekable():
                    value.flush()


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
    for pool in pools.lib_controllers:
        # OpenBLAS has just started all its threads again, which would spin on every core for a while.
        if shut_down := getattr(pool.dynlib, "blas_thread_shutdown_", None):
            shut_down()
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
