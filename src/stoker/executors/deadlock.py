"""Recognises a forked process that waits for a thread which the fork did not copy.

Linux shows the system call that each thread is blocked in. A private futex can only be woken by a thread of
the same process, so a process whose threads all wait on one without a time limit will never run again.
"""

from __future__ import annotations

import platform
import time
from pathlib import Path

_FUTEX = {"x86_64": "202", "aarch64": "98"}.get(platform.machine())
_FUTEX_PRIVATE_FLAG = 128
#: Some runtimes wait in short turns, to look for Ctrl-C in between. A function may also pause in this way
#: on purpose, so such a wait must last much longer to count.
_POLLING_SECONDS = 10.0


class DeadlockWatch:
    """Watches one process during one wait for it."""

    def __init__(self, pid: int) -> None:
        self._threads = Path(f"/proc/{pid}/task")
        self._last: list[tuple[str, bool]] = []
        self._since = 0.0

    def is_deadlocked(self) -> bool:
        """Takes a sample. Threads are read one by one, so it takes two samples that agree."""
        last, waits = self._last, self._waits()
        self._last = waits
        if not waits or waits != last:
            self._since = time.monotonic()
            return False
        return not any(timed for _, timed in waits) or time.monotonic() - self._since > _POLLING_SECONDS

    def _waits(self) -> list[tuple[str, bool]]:
        """Returns each thread's futex and whether its wait has a time limit, or nothing unless all wait."""
        waits = []
        try:
            for thread in sorted(self._threads.iterdir()):
                call, address, operation, _, limit, *_ = (thread / "syscall").read_text().split()
                if call != _FUTEX or not int(operation, 16) & _FUTEX_PRIVATE_FLAG:
                    return []
                timed = bool(int(limit, 16))
                # A thread that has run between two samples has been switched out once more.
                switches = "" if timed else (thread / "status").read_text().partition("voluntary_ctxt")[2]
                waits.append((address + switches, timed))
        except (OSError, ValueError):
            return []
        return waits
