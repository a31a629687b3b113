"""Keeps a forked process away from obstore's runtime.

The runtime's threads do not exist in the child, so a request would hang there. The child also shares the
parent's epoll descriptor, so a socket that it registers or drops can crash the parent.
"""

from __future__ import annotations

import ctypes
import os

from stoker.core.errors import ConfigError, printable
from stoker.storage.addresses import display

_started = _lost = False


def claim() -> bool:
    """To be called before each use of the runtime. Returns whether this process may use it."""
    global _started
    _started = True
    return not _lost


def is_lost() -> bool:
    """Whether this process was forked from one in which the runtime had started."""
    return _lost


def _note_fork() -> None:
    global _lost
    _lost = _started


os.register_at_fork(after_in_child=_note_fork)


def abandon(inherited: object) -> None:
    """Keeps an object from ever being freed, even at exit, because freeing it would use the runtime."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def refusal(address: str) -> ConfigError:
    return ConfigError(
        f"{printable(display(address))} cannot be reached from this process, because it was forked after its "
        'parent had read remote data. Start processes with "spawn" (strategy="ddp_spawn", '
        'multiprocessing_context="spawn"), or open remote data only after the fork.'
    )
