"""A thread's CPU time."""

from __future__ import annotations

import ctypes
import sys
import time

_Timespec = ctypes.c_long * 2
_clock_gettime = ctypes.CDLL(None).clock_gettime if sys.platform == "linux" and sys.maxsize > 2**32 else None


def thread_time_after_work() -> float:
    """`time.thread_time()` without the GIL.

    When Linux reads this clock it may find that the thread's turn is over, and take it off its core. With the
    GIL held, that would stop every other thread for a whole turn.
    """
    now = _Timespec()
    if _clock_gettime is None or _clock_gettime(time.CLOCK_THREAD_CPUTIME_ID, now):
        return time.thread_time()
    return now[0] + now[1] / 1e9
