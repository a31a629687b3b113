"""The order of an epoch that was resumed under other batchings, or whose batches are bucketed."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from stoker.core.keys import Ints
from stoker.core.ranges import bounds_of
from stoker.plan.orders import Order, Shares, Window, Windowed

#: Takes the number of a leg, the position at which a window starts and its rows, and reorders the rows.
Reorder = Callable[[int, int, Ints], Ints]


class Remainder(Shares):
    """The rows that the ranks of one leg did not reach, laid end to end and shared out again."""

    def __init__(self, shares: Ints, done: Ints, world_size: int) -> None:
        self.done, self._bounds = done, bounds_of(shares - done)
        super().__init__(int(self._bounds[-1]), world_size)

    def origin(self, rank: int, position: int) -> tuple[int, int]:
        """Returns the rank and the position that this row had in the leg before."""
        at = self.start(rank) + position
        before = int(np.searchsorted(self._bounds, at, side="right")) - 1
        return before, int(self.done[before] + at - self._bounds[before])


class ThroughLegs(Windowed):
    """Follows the first leg's order through each later leg, in a loop, since there may be any number.

    A window of a later leg is always a part of one window of the leg before.
    """

    def __init__(self, first: Order, remainders: Sequence[Remainder], reorder: Reorder | None) -> None:
        last = remainders[-1] if remainders else first
        super().__init__(last.total, last.world_size)
        self._first, self._remainders, self._reorder = first, remainders, reorder

    def window_at(self, rank: int, position: int) -> Window:
        _, start, stop, _ = self._trace(rank, position)[-1]
        return Window(start, start, stop)

    def window_rows(self, rank: int, window: Window) -> Ints:
        trace = self._trace(rank, window.start)
        rows = self._first.rows(*trace[0][:3])
        for leg, (_, start, stop, skipped) in enumerate(trace):
            rows = rows[skipped : skipped + stop - start]
            rows = self._reorder(leg, start, rows) if self._reorder else rows
        return rows

    def _trace(self, rank: int, position: int) -> list[tuple[int, int, int, int]]:
        """For each leg: the row's rank, its window's start and stop, and the earlier rows in that window."""
        places = [(rank, position)]
        for remainder in reversed(self._remainders):
            places.append(remainder.origin(*places[-1]))
        rank, position = places.pop()
        _, start, stop = self._first.window_at(rank, position)
        trace = [(rank, start, stop, 0)]
        for remainder, (later_rank, later) in zip(self._remainders, reversed(places), strict=True):
            shift = later - position
            begin = max(max(start, int(remainder.done[rank])) + shift, 0)
            trace.append(
                (later_rank, begin, min(stop + shift, remainder.size(later_rank)), begin - shift - start)
            )
            (rank, start, stop, _), position = trace[-1], later
        return trace
