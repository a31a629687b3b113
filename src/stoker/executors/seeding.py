"""Seeds a worker's generators for each row: those of `random`, NumPy and torch, and captured ones.

Seeding by the row makes draws independent of how rows fell into tasks. It costs more than many functions do,
so a generator is seeded only once it has been seen in use. A step's first rows are watched closely; a job in
which a generator turns out to have been used unseeded is run again.

A generator that a function has captured, such as those in an Albumentations `Compose`, would give the same
draws in every worker and every loop. It is seeded only if it also moves when the job runs again. Otherwise it
has served to set something up on first use, which must come out the same in every worker.
"""

from __future__ import annotations

import pickle
import random
from collections import Counter
from typing import Any

import numpy as np

from stoker.core.draws import generator_states, loaded_torch
from stoker.core.keys import derive, keys_for
from stoker.executors.reach import reachable
from stoker.protocols.transform import Context

_WATCHED_ROWS = 16


def _seed(name: str, key: int) -> None:
    if name == "random":
        random.seed(key)
    elif name == "numpy":
        np.random.seed(key >> 32)
    elif loaded_torch():
        loaded_torch().default_generator.manual_seed(key)


def _untouched_torch_state() -> bytes:
    torch = loaded_torch()
    return torch.Generator().manual_seed(torch.initial_seed()).get_state().numpy().tobytes()


def _captured_generators(program: Any) -> list[Any]:
    torch = loaded_torch()
    kinds = (random.Random, np.random.Generator, np.random.RandomState, *([torch.Generator] if torch else []))
    # `from random import random` leads to a global generator, which is seeded by its name.
    by_name = {id(getattr(draw, "__self__", None)) for draw in (random.random, np.random.random)}
    return [
        value
        for value in reachable(program)
        if issubclass(type(value), kinds)
        and not isinstance(value, random.SystemRandom)
        and id(value) not in by_name
    ]


def _state_of(generator: Any) -> object:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    state = generator.get_state()
    return pickle.dumps(state) if isinstance(generator, np.random.RandomState) else state.numpy().tobytes()


def _seed_captured(generator: Any, key: int) -> None:
    if isinstance(generator, random.Random):
        generator.seed(key)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(key).state
    elif isinstance(generator, np.random.RandomState):
        generator.seed(key >> 32)
    else:
        generator.manual_seed(key)


class Seeder:
    def __init__(self, program: Any) -> None:
        self.used: set[str] = set()
        #: Captured generators by their number: those that are not seeded, and those that are.
        self._unseeded = dict(enumerate(_captured_generators(program)))
        self._seeded: dict[int, Any] = {}
        self._unseeded_states: dict[int, object] = {}
        #: The unseeded generators that moved in the previous run of this job.
        self._moved: set[int] = set()
        self._rows: Counter[int] = Counter()
        self._step = -1
        self._known: dict[str, Any] = {}
        #: Whether every generator was seeded for the latest row, and whether a draw has escaped seeding.
        self._covered = self._missed = False
        self._keys: list[int] = []
        #: While False, `before_row` has nothing to do.
        self.active = False

    def begin_job(self) -> None:
        self._known, self._covered, self._missed = generator_states(), False, False
        self._unseeded_states = {number: _state_of(each) for number, each in self._unseeded.items()}

    def enter(self, step: int) -> None:
        self._step, self._keys, self.active = step, [], True

    def before_row(self, context: Context, index: int) -> None:
        watching = self._rows[self._step] < _WATCHED_ROWS
        if watching or self._covered:
            self._notice()
        self._covered = watching
        self.active = watching or bool(self.used or self._seeded)
        if self.active:
            self._keys = self._keys or keys_for(1, context.keys()).tolist()
            for name in ("random", "numpy", "torch") if watching else self.used:
                _seed(name, self._keys[index])
            for number, generator in self._seeded.items():
                _seed_captured(generator, derive(self._keys[index], number))
        if watching:
            self._rows[self._step] += 1
            self._known = generator_states()

    def _notice(self) -> None:
        for name, state in generator_states().items():
            if name not in self.used and state != (self._known.get(name) or _untouched_torch_state()):
                self.used.add(name)
                self._missed |= not self._covered or name not in self._known

    def must_repeat_job(self) -> bool:
        self._notice()
        before = self._unseeded_states
        moved = {number for number, each in self._unseeded.items() if _state_of(each) != before[number]}
        for number in moved & self._moved:
            self._seeded[number] = self._unseeded.pop(number)
        self._moved = self._moved | moved if self._missed or moved else set()
        return self._missed or bool(moved)
