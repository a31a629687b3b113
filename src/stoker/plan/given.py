"""An order of the user's own: `Loader(order=fn)`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from stoker.core.errors import ConfigError
from stoker.core.keys import Ints
from stoker.plan.orders import Order, Window


class GivenOrder:
    """Calls the user's function, checks what it returns, and remembers that for the latest epoch."""

    def __init__(self, function: Callable[[int], Any], rows: int) -> None:
        self._function, self._rows = function, rows
        self._latest: tuple[int, Ints] | None = (0, first := self._call(0))
        #: The number of rows in each epoch.
        self.total = len(first)

    def __call__(self, epoch: int) -> Ints:
        if (latest := self._latest) is None or latest[0] != epoch:
            if len(rows := self._call(epoch)) != self.total:
                raise ConfigError(
                    f"order({epoch}) returned {len(rows):,} row numbers, but order(0) returned "
                    f"{self.total:,}. Return equally many in every epoch, repeating some if need be."
                )
            latest = self._latest = (epoch, rows)
        return latest[1]

    def remember(self, epoch: int, rows: Ints) -> None:
        self._latest = (epoch, rows)

    def forget(self) -> None:
        self._latest = None

    def _call(self, epoch: int) -> Ints:
        given = self._function(epoch)
        if (
            isinstance(given, Iterable)
            and not isinstance(given, Sequence)
            and not hasattr(given, "__array__")
        ):
            given = list(given)
        rows = np.zeros(())
        with contextlib.suppress(TypeError, ValueError):
            rows = np.asarray(given)
        if rows.ndim != 1 or not len(rows) or rows.dtype.kind not in "iu":
            found = f"{rows.dtype} values of shape {rows.shape}" if rows.ndim else f"a {type(given).__name__}"
            hint = " For a mask, return numpy.flatnonzero(mask)." if rows.dtype == bool else ""
            raise ConfigError(
                f"order({epoch}) returned {found}. Return a flat list of one or more row numbers.{hint}"
            )
        for row in rows[(rows < 0) | (rows >= self._rows)][:1]:
            raise ConfigError(
                f"order({epoch}) returned the row number {row}, but they run from 0 to {self._rows - 1:,}."
            )
        return rows.astype(np.int64)


class InTurn(Order):
    """Deals the numbers up to `total` to the ranks as cards are dealt, so that they advance together.

    `earlier` says for each earlier leg how many each of its ranks has had. Those are left out.
    """

    def __init__(self, total: int, earlier: Iterable[Ints], world_size: int, window: int) -> None:
        # What is left is a few numbers from the last rounds that were dealt, and all from `rest` on.
        few, rest = np.zeros(0, np.int64), 0
        for done in earlier:
            reached = min(max(int(done.max()) * len(done), len(few)), len(few) + total - rest)
            places = np.arange(min(int(done.min()) * len(done), reached), reached)
            places = places[places // len(done) >= done[places % len(done)]]
            few, rest = _at(few, rest, places), rest + reached - len(few)
        super().__init__(len(few) + total - rest, world_size)
        self._few, self._rest, self._window = few, rest, window

    def window_at(self, rank: int, position: int) -> Window:
        return self._even_window(rank, position, self._window)

    def rows(self, rank: int, start: int, stop: int) -> Ints:
        return _at(self._few, self._rest, np.arange(start, stop) * self.world_size + rank)


def _at(few: Ints, rest: int, places: Ints) -> Ints:
    """Returns some entries of the list that starts with `few`, and then counts up from `rest`."""
    numbers, is_early = places + (rest - len(few)), places < len(few)
    numbers[is_early] = few[places[is_early]]
    return numbers
