"""Batches of many columns, for which making and freeing the tensors is a cost of its own."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from operator import itemgetter
from typing import Any

from stoker.executors.threads import Pool
from stoker.table.columns import Column, Columns

#: Another thread's help gains nothing unless the loop stays away this long, several times in a row.
_UNHURRIED_SECONDS, _UNHURRIED_STEPS = 0.0002, 4
#: Waking that thread costs the loop more than taking a batch does, so it is called at every other step. It
#: makes one batch more than the loop needs until the next call, since it may have to wait for a core.
_STEPS_A_CALL, _BATCHES_AHEAD = 2, 3


@dataclass(eq=False, slots=True)
class WideBatch:
    """A batch whose tensors are made only just before the loop takes it.

    Made a group at a time, thousands would outlive a young collection. Python would then run a full one every
    few hundred steps, and with torch imported each of those stops all threads for tens of milliseconds.
    """

    #: The batch with its columns in order, and with placeholders for `names`, which are `rows` of `arrays`.
    _others: Columns
    _names: list[str]
    _arrays: list[Column]
    _rows: slice
    _convert: Callable[[Any], Any]
    #: The next batch of its group.
    following: WideBatch | None = None
    _made: tuple[Columns, list[Any]] | None = None

    def made(self) -> tuple[Columns, list[Any]]:
        """Returns the batch and its tensors. If two threads make them at once, either's will do."""
        if self._made is None:
            tensors = list(map(self._convert, map(itemgetter(self._rows), self._arrays)))
            batch = self._others.copy()
            batch.update(zip(self._names, tensors, strict=True))
            self._made = self._made or (batch, tensors)
        return self._made


def wide_batches(
    others: list[Columns], plain: Columns, slices: list[slice], convert: Callable[[Any], Any]
) -> list[WideBatch]:
    """Returns for each of `slices` a batch of those rows of `plain`, beside its `others`."""
    names, arrays = list(plain), list(plain.values())
    batches = [WideBatch(one, names, arrays, rows, convert) for one, rows in zip(others, slices, strict=True)]
    for batch, following in pairwise(batches):
        batch.following = following
    # No batch comes before the first ones, so the handover cannot prepare them.
    _prepare([], batches[0] if batches else None)
    return batches


class Handover:
    """While the loop trains on wide batches, another thread frees those before and makes those after."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._latest: list[Any] = []
        self._spent: list[list[Any]] = []
        self._at, self._unhurried = 0.0, 0

    def take(self, wide: WideBatch) -> Columns:
        self._unhurried = self._unhurried + 1 if time.perf_counter() - self._at > _UNHURRIED_SECONDS else 0
        batch, tensors = wide.made()
        self._spent.append(self._latest)
        self._latest = tensors
        if self._unhurried < _UNHURRIED_STEPS:
            _prepare(self._spent, None)
        elif len(self._spent) >= _STEPS_A_CALL:
            spent, self._spent = self._spent, []
            self._pool.post(partial(_prepare, spent, wide.following))
        self._at = time.perf_counter()
        return batch


def _prepare(spent: list[list[Any]], upcoming: WideBatch | None) -> None:
    """Frees the tensors of `spent` batches, and makes those of a few from `upcoming` on."""
    while spent:
        spent.pop().clear()
    for _ in range(_BATCHES_AHEAD):
        if upcoming is not None:
            upcoming.made()
            upcoming = upcoming.following
