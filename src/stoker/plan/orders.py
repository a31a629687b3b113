"""An order deals an epoch's rows to the ranks, and says in which sequence each rank gets its share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.core.keys import Ints, derive
from stoker.core.ranges import bounds_of
from stoker.plan.layout import Layout, split_evenly, thin_out
from stoker.plan.permutation import permute, shuffled

#: Direct data needs no windows. It is planned this many rows at a time.
DIRECT_WINDOW = 1 << 16


class Order(ABC):
    """A position counts from the start of a rank's share. Shares differ in size by one row at most."""

    def __init__(self, total: int, world_size: int) -> None:
        self.total = total
        self.world_size = world_size

    def start(self, rank: int) -> int:
        each, extra = divmod(self.total, self.world_size)
        return rank * each + min(rank, extra)

    def size(self, rank: int) -> int:
        return self.start(rank + 1) - self.start(rank)

    @abstractmethod
    def cuts(self, rank: int) -> Ints:
        """The positions at which windows start, and the share's end."""

    @abstractmethod
    def rows(self, rank: int, start: int, stop: int) -> Ints:
        """The rows at some positions, of which there is at least one."""

    def _even_cuts(self, rank: int, window: int) -> Ints:
        return bounds_of(split_evenly(np.array([self.size(rank)]), window))


def overlapping(cuts: Ints, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Each piece between `cuts` that meets [start, stop), and the part of it that does."""
    first, last = np.searchsorted(cuts, [start, stop - 1], side="right") - 1
    for piece in range(first, last + 1):
        begin, end = int(cuts[piece]), int(cuts[piece + 1])
        if end > begin:
            yield piece, max(start, begin) - begin, min(stop, end) - begin


class Windowed(Order):
    """An order that is worked out a window at a time."""

    _latest: tuple[tuple[int, int], Ints] | None = None

    @abstractmethod
    def window(self, rank: int, index: int) -> Ints: ...

    def rows(self, rank: int, start: int, stop: int) -> Ints:
        parts = []
        for index, begin, end in overlapping(self.cuts(rank), start, stop):
            latest = self._latest
            if latest is None or latest[0] != (rank, index):
                latest = self._latest = ((rank, index), self.window(rank, index))
            parts.append(latest[1][begin:end])
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


class InOrder(Order):
    def __init__(self, layout: Layout, world_size: int) -> None:
        super().__init__(layout.rows, world_size)
        self._layout = layout

    def cuts(self, rank: int) -> Ints:
        layout, window = self._layout, self._layout.default_window()
        if layout.direct or layout.listing is not None:
            return self._even_cuts(rank, DIRECT_WINDOW if layout.direct else window)
        cuts = np.unique(np.clip(layout.bounds - self.start(rank), 0, self.size(rank)))
        return bounds_of(split_evenly(np.diff(thin_out(cuts, window // 32 + 1)), window // 4 + 1))

    def rows(self, rank: int, start: int, stop: int) -> Ints:
        return np.arange(self.start(rank) + start, self.start(rank) + stop)


class FullShuffle(Order):
    """One permutation of all rows. With a `share_key`, that decides the shares and `key` their order."""

    def __init__(self, layout: Layout, world_size: int, key: int, share_key: int | None) -> None:
        super().__init__(layout.rows, world_size)
        self._window = DIRECT_WINDOW if layout.direct else layout.rows
        self._key, self._share_key = key, share_key

    def cuts(self, rank: int) -> Ints:
        return self._even_cuts(rank, self._window)

    def rows(self, rank: int, start: int, stop: int) -> Ints:
        positions = np.arange(start, stop)
        if self._share_key is None:
            return permute(positions + self.start(rank), self.total, self._key)
        positions = permute(positions, self.size(rank), derive(self._key, rank))
        return permute(positions + self.start(rank), self.total, self._share_key)


class LaneShuffle(Windowed):
    """Shuffles within windows, but trades a row only for one in the same lane: a mix keeps its interleave."""

    def __init__(
        self, total: int, world_size: int, key: int, window: int, lanes: Callable[[Ints], Ints]
    ) -> None:
        super().__init__(total, world_size)
        self._key, self._window, self._lanes = key, window, lanes

    def cuts(self, rank: int) -> Ints:
        return self._even_cuts(rank, self._window)

    def window(self, rank: int, index: int) -> Ints:
        rows = np.arange(*self.cuts(rank)[index : index + 2]) + self.start(rank)
        lanes = self._lanes(rows)
        mixed = shuffled(len(rows), derive(self._key, rank, index))
        result = np.empty_like(rows)
        result[np.argsort(lanes, kind="stable")] = rows[mixed[np.argsort(lanes[mixed], kind="stable")]]
        return result


class Remainder(Order):
    """What the ranks of an interrupted order had not reached, dealt out again to `world_size` ranks."""

    def __init__(self, before: Order, done: Ints, world_size: int) -> None:
        self._before, self._done = before, done
        self._bounds = bounds_of(np.array([before.size(rank) for rank in range(len(done))]) - done)
        super().__init__(int(self._bounds[-1]), world_size)

    def _origins(self, rank: int, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        first = self.start(rank)
        for old_rank, begin, end in overlapping(self._bounds, first + start, first + stop):
            yield old_rank, int(self._done[old_rank]) + begin, int(self._done[old_rank]) + end

    def cuts(self, rank: int) -> Ints:
        sizes: list[NDArray[Any]] = [np.zeros(0, np.int64)]
        for old_rank, begin, end in self._origins(rank, 0, self.size(rank)) if self.size(rank) else ():
            sizes.append(np.diff(np.unique(np.clip(self._before.cuts(old_rank), begin, end))))
        return bounds_of(np.concatenate(sizes))

    def rows(self, rank: int, start: int, stop: int) -> Ints:
        return np.concatenate([self._before.rows(*origin) for origin in self._origins(rank, start, stop)])
