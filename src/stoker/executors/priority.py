"""How the loader's threads share the cores with the training thread.

On Linux they ask for long turns, which from Linux 6.12 lets the training thread displace them at once. While
they are well ahead of the loop they also become batch threads, which displace nobody. As batch threads all
the time, they would lose a third of their speed on tables.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import platform
import struct
import sys
import threading
import time

#: The number of `sched_setattr`, which neither Python nor most C libraries wrap.
_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}
_SLICE_NANOSECONDS = 20_000_000


class Priority:
    """Lets the training thread go first on Linux, without changing anybody's share of the cores.

    From Linux 6.12, a thread that asks for long turns is displaced at once by one with the default short
    ones. A batch thread also does not displace others when it wakes. That costs throughput where tasks are
    short, so the loader's threads are batch threads only while they are well ahead of the loop.
    """

    def __init__(self) -> None:
        self.ahead = False
        self._thread = threading.local()

    def adopt(self) -> None:
        """Called by each of the loader's threads between tasks."""
        if getattr(self._thread, "batch", None) is not (batch := self.ahead):
            self._thread.batch = batch
            take_long_turns(batch)


def take_long_turns(batch: bool) -> None:
    """For this thread, and the processes that it starts. A policy that the user has chosen is left alone."""
    if sys.platform != "linux" or sys.maxsize < 2**32 or platform.machine() not in _SCHED_SETATTR:
        return
    with contextlib.suppress(OSError, AttributeError):
        if os.sched_getscheduler(os.getpid()) == os.SCHED_OTHER:
            policy, nice = os.SCHED_BATCH if batch else os.SCHED_OTHER, os.getpriority(os.PRIO_PROCESS, 0)
            # struct sched_attr: size, policy, flags, nice, priority, runtime, deadline, period
            attributes = struct.pack("IIQiIQQQ", 48, policy, 0, nice, 0, _SLICE_NANOSECONDS, 0, 0)
            number, zero = ctypes.c_long(_SCHED_SETATTR[platform.machine()]), ctypes.c_long(0)
            _libc().syscall(number, zero, attributes, zero)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def scheduled_seconds() -> tuple[float, float] | None:
    """This thread's time on a core and in the queue for one, where the system tells."""
    try:
        descriptor = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
        try:
            on_core, in_queue = os.read(descriptor, 128).split()[:2]
        finally:
            os.close(descriptor)
        return int(on_core) / 1e9, int(in_queue) / 1e9
    except (OSError, ValueError):
        return None


def runnable_seconds() -> float:
    """This thread's time on a core, and on Linux in the queue for one: a crowded machine is no slow disk."""
    return sum(scheduled_seconds() or ()) or time.thread_time()
