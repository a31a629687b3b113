"""Batches of many columns, for which making and freeing the tensors is a cost of its own."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

from stoker.executors.threads import Pool
from stoker.table.columns import Column, Columns

#: Another thread's help gains nothing unless the loop stays away this long, several times in a row.
_UNHURRIED_SECONDS, _UNHURRIED_STEPS = 0.0002, 4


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
    _made: tuple[Columns, list[Any]] | None = None

    def made(self) -> tuple[Columns, list[Any]]:
        """Returns the batch and its tensors. If two threads make them at once, either's will do."""
        if self._made is None:
            tensors = list(map(self._convert, map(itemgetter(self._rows), self._arrays)))
            batch = self._others.copy()
            batch.update(zip(self._names, tensors, strict=True))
            self._made = self._made or (batch, tensors)
        return self._made


class Handover:
    """While the loop trains on a wide batch, another thread frees the one before and makes the one after."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._latest: list[Any] = []
        self._at, self._unhurried = 0.0, 0

    def take(self, wide: WideBatch, upcoming: object) -> Columns:
        self._unhurried = self._unhurried + 1 if time.perf_counter() - self._at > _UNHURRIED_SECONDS else 0
        batch, tensors = wide.made()
        before, self._latest = self._latest, tensors
        if self._unhurried >= _UNHURRIED_STEPS:
            self._pool.post(partial(_prepare, before, upcoming))
        else:
            before.clear()
        self._at = time.perf_counter()
        return batch


def _prepare(before: list[Any], upcoming: object) -> None:
    before.clear()
    if isinstance(upcoming, WideBatch):
        upcoming.made()
