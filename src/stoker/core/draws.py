"""Notices draws from the global generators of `random`, NumPy and torch."""

from __future__ import annotations

import contextlib
import random
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from stoker.core.errors import warn

if TYPE_CHECKING:
    from stoker.protocols.transform import Context

#: A step's first rows tell enough, and looking at the generators costs more than many functions do.
_WATCHED_ROWS = 32


def loaded_torch() -> Any:
    """Returns torch if it has been imported, and else None."""
    module = sys.modules.get("torch")
    return module if hasattr(module, "default_generator") else None


def generator_states() -> dict[str, Any]:
    _, words, *rest = np.random.get_state()
    states = {"random": random.getstate(), "numpy": (np.asarray(words).tobytes(), rest)}
    if torch := loaded_torch():
        states["torch"] = torch.default_generator.get_state().numpy().tobytes()
    return states


@contextlib.contextmanager
def generators_restored() -> Iterator[None]:
    """Undoes, on leaving, whatever was drawn from the global generators meanwhile."""
    torch = loaded_torch()
    python, numpy, own = random.getstate(), np.random.get_state(legacy=False), torch and torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        if torch:
            torch.set_rng_state(own)


@contextlib.contextmanager
def seeded(key: int) -> Iterator[None]:
    """Seeds the global generators for a while. `torch.manual_seed` would seed those of the GPUs too."""
    with generators_restored():
        random.seed(key)
        np.random.seed(key >> 32)
        if torch := loaded_torch():
            torch.default_generator.manual_seed(key)
        yield


class DrawWatch:
    """Warns if a step draws for its rows, though a cache will keep them."""

    def __init__(self) -> None:
        self.rows_left = _WATCHED_ROWS
        #: In how many rows each thread has seen each generator move.
        self.moves: dict[tuple[int, str], int] = {}

    def watch(self, context: Context, other_threads: Callable[[], object]) -> None:
        """Call it before the step gets the rows of `context`. For `other_threads`, see `Monitor`."""
        if context.frozen_by == "cache()" and self.rows_left > 0:
            context.on_row = _RowWatch(self, context.on_row, other_threads)

    def conclude(self, step: str, context: Context) -> None:
        if not isinstance(context.on_row, _RowWatch):
            return
        context.on_row.end_row()
        # One row alone may have built a model, whose layers draw their first weights.
        if drawn := [name for (_, name), rows in self.moves.copy().items() if rows > 1]:
            self.rows_left, self.moves = 0, {}
            warn(
                f"{step} draws random numbers from {min(drawn)}, and cache() keeps one epoch's draws for "
                "good. Move the random step after cache(). If the draws are meant to stay, take them from "
                "a generator made for the row, such as np.random.default_rng(row_number)."
            )


@dataclass
class _RowWatch:
    """Stands in for `Context.on_row`, and compares the generators before and after each row."""

    watch: DrawWatch
    on_row: Callable[[Context, int], None] | None
    other_threads: Callable[[], object]
    before: tuple[object, dict[str, Any]] | None = None

    def __call__(self, context: Context, index: int) -> None:
        self.end_row()
        if self.on_row:
            self.on_row(context, index)
        if self.watch.rows_left > 0 and (others := self.other_threads()) is not None:
            self.watch.rows_left -= 1
            self.before = others, generator_states()

    def end_row(self) -> None:
        if self.before:
            (others, states), self.before = self.before, None
            moved = [name for name, state in generator_states().items() if states.get(name, state) != state]
            if others == self.other_threads():
                moves, thread = self.watch.moves, threading.get_ident()
                moves.update({(thread, name): moves.get((thread, name), 0) + 1 for name in moved})
