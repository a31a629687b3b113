"""Waits out a shortage of descriptors, memory or threads, which often ends when other reads do."""

from __future__ import annotations

import errno
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

from stoker.core.errors import is_shortage

T = TypeVar("T")

#: The pauses between tries, in seconds. They add up to about 2.5.
_PAUSES = [0.01 * 2**step for step in range(8)]
_DESCRIPTORS = "Too many open files. Close some, or raise the limit with `ulimit -n`"
_waiting = ContextVar("waiting", default=False)


def patiently(attempt: Callable[[], T]) -> T:
    """Calls `attempt` again while it fails from a shortage. One that lasts is raised."""
    if _waiting.get():
        # The outer call does the waiting, so that the pauses do not multiply.
        return attempt()
    token = _waiting.set(True)
    try:
        return _tried_again(attempt)
    finally:
        _waiting.reset(token)


def _tried_again(attempt: Callable[[], T]) -> T:
    for pause in _PAUSES:
        try:
            return attempt()
        except Exception as error:
            if not is_shortage(error):
                raise
        time.sleep(pause)
    try:
        return attempt()
    except OSError as error:
        if error.errno == errno.EMFILE:
            error.strerror = _DESCRIPTORS
        raise
