"""The cores that this process may run on."""

from __future__ import annotations

import contextlib
import os


def affinity(pid: int = 0) -> frozenset[int]:
    """The cores of this process or another. Where the system does not tell, they are all of the machine's."""
    if hasattr(os, "sched_getaffinity"):
        with contextlib.suppress(OSError):
            return frozenset(os.sched_getaffinity(pid))
    return frozenset(range(os.cpu_count() or 1))


def allowed_cores() -> int:
    return len(affinity())
