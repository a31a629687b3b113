"""Seeds a worker's global generators (`random`, NumPy's and torch's) for each row.

Seeding by the row makes draws independent of how rows fell into tasks. It costs more than many functions do,
so a generator is seeded only once it has been seen in use. A step's first rows are watched closely; a job in
which a generator turns out to have been used unseeded is run again.
"""

from __future__ import annotations

import random
import sys
from collections import Counter
from typing import Any

import numpy as np

from stoker.core.keys import keys_for
from stoker.protocols.transform import Context

_WATCHED_ROWS = 16


def _torch() -> Any:
    module = sys.modules.get("torch")
    return module if hasattr(module, "default_generator") else None


def _seed(name: str, key: int) -> None:
    if name == "random":
        random.seed(key)
    elif name == "numpy":
        np.random.seed(key >> 32)
    elif _torch():
        _torch().default_generator.manual_seed(key)


def _states() -> dict[str, Any]:
    _, words, *rest = np.random.get_state()
    states = {"random": random.getstate(), "numpy": (np.asarray(words).tobytes(), rest)}
    if torch := _torch():
        states["torch"] = torch.default_generator.get_state().numpy().tobytes()
    return states


def _untouched_torch_state() -> bytes:
    torch = _torch()
    return torch.Generator().manual_seed(torch.initial_seed()).get_state().numpy().tobytes()


class Seeder:
    def __init__(self) -> None:
        self.used: set[str] = set()
        self._rows: Counter[int] = Counter()
        self._step = -1
        self._known: dict[str, Any] = {}
        #: Whether every generator was seeded for the latest row, and whether a draw has escaped seeding.
        self._covered = self._missed = False
        self._keys: list[int] = []
        #: While False, `before_row` has nothing to do.
        self.active = False

    def begin_job(self) -> None:
        self._known, self._covered, self._missed = _states(), False, False

    def enter(self, step: int) -> None:
        self._step, self._keys, self.active = step, [], True

    def before_row(self, context: Context, index: int) -> None:
        watching = self._rows[self._step] < _WATCHED_ROWS
        if watching or self._covered:
            self._notice()
        self._covered = watching
        self.active = watching or bool(self.used)
        if self.active:
            self._keys = self._keys or keys_for(1, context.keys()).tolist()
            for name in ("random", "numpy", "torch") if watching else self.used:
                _seed(name, self._keys[index])
        if watching:
            self._rows[self._step] += 1
            self._known = _states()

    def _notice(self) -> None:
        for name, state in _states().items():
            if name not in self.used and state != (self._known.get(name) or _untouched_torch_state()):
                self.used.add(name)
                self._missed |= not self._covered or name not in self._known

    def must_repeat_job(self) -> bool:
        self._notice()
        return self._missed
