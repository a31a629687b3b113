"""An order deals an epoch's rows to the ranks, and says in which sequence each rank gets its share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from stoker.core.keys import Ints, derive
from stoker.core.ranges import bounds_of
from stoker.plan.layout import Layout, split_evenly, thin_out
from stoker.plan.permutation import permute, shuffled

#: Direct data needs no windows. It is planned this many rows at a time.
DIRECT_WINDOW = 1 << 16


class Window(NamedTuple):
    """The positions of a share whose rows are read and shuffled together."""

    #: It counts a rank's windows, and is part of the key that shuffles this one.
    number: int
    start: int
    stop: int

    @staticmethod
    def between(cuts: Ints, position: int) -> Window:
        number = int(np.searchsorted(cuts, position, side="right")) - 1
        return Window(number, int(cuts[number]), int(cuts[number + 1]))


class Shares:
    """`total` rows, divided among the ranks. Shares differ in size by one row at most."""

    def __init__(self, total: int, world_size: int) -> None:
        self.total = total
        self.world_size = world_size

    def start(self, rank: int) -> int:
        each, extra = divmod(self.total, self.world_size)
        return rank * each + min(rank, extra)

    def size(self, rank: int) -> int:
        return self.start(rank + 1) - self.start(rank)


class Order(Shares, ABC):
    """Says which row stands at each position. A position counts from the start of a rank's share."""

    @abstractmethod
    def window_at(self, rank: int, position: int) -> Window: ...

    @abstractmethod
    def rows(self, rank: int, start: int, stop: int) -> Ints:
        """Returns the rows at some positions, of which there is at least one."""

    def _even_window(self, rank: int, position: int, most: int) -> Window:
        """Divides the share into nearly equal windows by arithmetic, since a mix may have billions."""
        windows = Shares(self.size(rank), -(-self.size(rank) // most))
        each, extra = divmod(windows.total, windows.world_size)
        number = max(position // (each + 1), (position - extra) // each)
        return Window(number, windows.start(number), windows.start(number + 1))


class Windowed(Order):
    """An order that is worked out a window at a time."""

    _latest: tuple[int, Window, Ints] | None = None

    @abstractmethod
    def window_rows(self, rank: int, window: Window) -> Ints: ...

    def rows(self, rank: int, start: int, stop: int) -> Ints:
        parts = []
        while start < stop:
            window, latest = self.window_at(rank, start), self._latest
            if latest is None or latest[:2] != (rank, window):
                latest = self._latest = (rank, window, self.window_rows(rank, window))
            parts.append(latest[2][start - window.start : stop - window.start])
            start = window.stop
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


class InOrder(Order):
    def __init__(self, layout: Layout, world_size: int) -> None:
        super().__init__(layout.rows, world_size)
        self._layout = layout
        self._cuts: dict[int, Ints] = {}

    def window_at(self, rank: int, position: int) -> Window:
        layout, window = self._layout, self._layout.short_window()
        if layout.direct or layout.listing is not None:
            return self._even_window(rank, position, DIRECT_WINDOW if layout.direct else window)
        if len(layout.blocks) == 1:
            return self._even_window(rank, position, window // 4 + 1)
        if rank not in self._cuts:
            cuts = np.unique(np.clip(layout.bounds - self.start(rank), 0, self.size(rank)))
            sizes = np.diff(thin_out(cuts, window // 32 + 1))
            self._cuts[rank] = bounds_of(split_evenly(sizes, window // 4 + 1))
        return Window.between(self._cuts[rank], position)

    def rows(self, rank: int, start: int, stop: int) -> Ints:
        return np.arange(self.start(rank) + start, self.start(rank) + stop)


class FullShuffle(Order):
    """One permutation of all rows. With a `share_key`, that decides the shares and `key` their order."""

    def __init__(self, layout: Layout, world_size: int, key: int, share_key: int | None) -> None:
        super().__init__(layout.rows, world_size)
        self._window = DIRECT_WINDOW if layout.direct else layout.rows
        self._key, self._share_key = key, share_key

    def window_at(self, rank: int, position: int) -> Window:
        return self._even_window(rank, position, self._window)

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

    def window_at(self, rank: int, position: int) -> Window:
        return self._even_window(rank, position, self._window)

    def window_rows(self, rank: int, window: Window) -> Ints:
        rows = np.arange(window.start, window.stop) + self.start(rank)
        lanes = self._lanes(rows)
        mixed = shuffled(len(rows), derive(self._key, rank, window.number))
        result = np.empty_like(rows)
        result[np.argsort(lanes, kind="stable")] = rows[mixed[np.argsort(lanes[mixed], kind="stable")]]
        return result
