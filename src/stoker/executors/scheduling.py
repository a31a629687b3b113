"""How the loader's threads share the cores with the training thread."""

from __future__ import annotations

import contextlib
import ctypes
import os
import platform
import struct
import sys
import time

#: The number of `sched_setattr`, which neither Python nor most C libraries wrap.
_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}
_SLICE_NANOSECONDS = 20_000_000


def yield_to_training() -> None:
    """Marks this thread, and the workers that it starts, as batch work. Its share of the cores is unchanged.

    On Linux a batch thread does not displace a running thread when it wakes. From Linux 6.12, asking for
    long turns also lets a thread with the default short ones, such as the training thread, displace it.
    """
    if sys.platform != "linux":
        return
    with contextlib.suppress(OSError, AttributeError):
        if os.sched_getscheduler(0) != os.SCHED_OTHER:
            return
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        if (number := _SCHED_SETATTR.get(platform.machine())) and sys.maxsize > 2**32:
            nice = os.getpriority(os.PRIO_PROCESS, 0)
            # struct sched_attr: size, policy, flags, nice, priority, runtime, deadline, period
            attributes = struct.pack("IIQiIQQQ", 48, os.SCHED_BATCH, 0, nice, 0, _SLICE_NANOSECONDS, 0, 0)
            ctypes.CDLL(None).syscall(ctypes.c_long(number), ctypes.c_long(0), attributes, ctypes.c_long(0))


def runnable_seconds() -> float:
    """This thread's time on a core, and on Linux in the queue for one: a crowded machine is no slow disk."""
    try:
        descriptor = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
    except OSError:
        return time.thread_time()
    try:
        on_core, in_queue, _ = os.read(descriptor, 128).split()
    finally:
        os.close(descriptor)
    return (int(on_core) + int(in_queue)) / 1e9 or time.thread_time()
