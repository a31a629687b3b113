"""Keeps a fork from happening while a user's function is running on another thread.

Such a function may hold any lock, and the fork would copy that lock in its held state. OpenBLAS also stops
its threads before a fork, which leaves a matrix product that is under way waiting for them for ever.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator

#: A function that takes longer than this to return is most likely waiting for something, and is passed over.
_PATIENCE_SECONDS = 2.0


class ForkGate:
    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._changed = threading.Condition()
        #: The threads that are in a user's function, once for each level of nesting.
        self._inside: list[int] = []
        self._forks = 0

    def enter(self) -> None:
        thread = threading.get_ident()
        with self._changed:
            while self._forks and thread not in self._inside:
                self._changed.wait()
            self._inside.append(thread)

    def leave(self) -> None:
        with self._changed, contextlib.suppress(ValueError):
            self._inside.remove(threading.get_ident())
            self._changed.notify_all()

    @contextlib.contextmanager
    def closed(self) -> Iterator[None]:
        """Waits for other threads to leave users' functions, and keeps them out until the block ends."""
        changed, mine = self._changed, {threading.get_ident()}
        with changed:
            self._forks += 1
            try:
                changed.wait_for(lambda: mine.issuperset(self._inside), _PATIENCE_SECONDS)
                yield
            finally:
                if changed is self._changed:
                    self._forks -= 1
                    changed.notify_all()


fork_gate = ForkGate()
