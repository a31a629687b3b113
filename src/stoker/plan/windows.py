"""The window shuffle, for data whose blocks must be read whole."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from stoker.core.keys import Ints, Keys, derive, keys_for
from stoker.core.ranges import bounds_of, expand
from stoker.plan.layout import Layout, split_evenly
from stoker.plan.orders import Window, Windowed
from stoker.plan.permutation import fractions, permute, shuffled

#: A block may trade places with those this far from it, as a share of one round of the deal. Without it the
#: same blocks would meet in every epoch; with much more, windows miss parts of sorted data.
_JITTER = 0.25


def deal(count: int, hands: int, key: int) -> Ints:
    """The hand that each of `count` blocks goes to, dealt as cards are, so that each hand spans the data."""
    places = np.arange(count) + fractions(count, derive(key, "jitter")) * (1.2 + _JITTER * hands)
    turn = np.empty(count, np.int64)
    turn[np.argsort(places, kind="stable")] = np.arange(count)
    return shuffled(hands, derive(key, "hands"))[turn % hands]


@dataclass(frozen=True)
class BlockSequence:
    """Pieces of blocks, one after another: piece i is `bounds[i + 1] - bounds[i]` rows from `starts[i]`."""

    starts: Ints
    bounds: Ints

    @staticmethod
    def dealt(layout: Layout, hands: int, key: int) -> BlockSequence:
        """All blocks, in an order in which any 1/`hands` of the rows spans the data."""
        blocks = np.flatnonzero(layout.blocks)
        blocks = blocks[np.argsort(deal(len(blocks), hands, key), kind="stable")]
        return BlockSequence(layout.bounds[blocks], bounds_of(layout.blocks[blocks]))

    def pieces(self, start: int, stop: int) -> tuple[Ints, Ints]:
        """The starts and sizes of the pieces between two positions."""
        first, last = np.searchsorted(self.bounds, [start, stop - 1], side="right") - 1
        bounds = self.bounds[first : last + 2]
        clipped = np.clip(bounds, start, stop)
        return self.starts[first : last + 1] + (clipped - bounds)[:-1], np.diff(clipped)


class WindowShuffle(Windowed):
    """Deals blocks to the ranks, then each rank's blocks to its windows, and shuffles a window's rows."""

    def __init__(self, layout: Layout, world_size: int, window: int, key: int, share_key: int) -> None:
        super().__init__(layout.rows, world_size)
        self._listing = layout.listing
        self._window, self._key = window, key
        self._run = BlockSequence.dealt(layout, world_size, derive(share_key, "ranks"))
        self._shares: dict[int, tuple[BlockSequence, Ints]] = {}

    def _share(self, rank: int) -> tuple[BlockSequence, Ints]:
        if rank not in self._shares:
            self._shares[rank] = self._deal_windows(rank)
        return self._shares[rank]

    def _deal_windows(self, rank: int) -> tuple[BlockSequence, Ints]:
        starts, sizes = self._run.pieces(self.start(rank), self.start(rank + 1))
        stored = np.argsort(starts)
        starts, sizes = starts[stored], sizes[stored]
        key = derive(self._key, "windows", rank)
        # Windows hold whole blocks, so that none is read twice. Uneven blocks may call for more windows.
        most = self._window + self._window // 8
        count = min(-(-self.size(rank) // self._window), len(sizes))
        for _ in range(6):
            hands = deal(len(sizes), count, key)
            totals = np.bincount(hands, weights=sizes).astype(np.int64)
            if totals.max() <= most or count == len(sizes):
                break
            count = min(count + count // 8 + 1, len(sizes))
        order = shuffled(len(sizes), key)
        order = order[np.argsort(hands[order], kind="stable")]
        windows = split_evenly(totals, most if sizes.max() <= most else self._window)
        return BlockSequence(starts[order], bounds_of(sizes[order])), bounds_of(windows)

    def window_at(self, rank: int, position: int) -> Window:
        return Window.between(self._share(rank)[1], position)

    def window_rows(self, rank: int, window: Window) -> Ints:
        rows = expand(*self._share(rank)[0].pieces(window.start, window.stop))
        rows = rows[shuffled(len(rows), derive(self._key, "rows", rank, window.number))]
        return rows if self._listing is None else self._listing[rows]


def draw_in_passes(layout: Layout, window: int, key: int, passes: Ints, positions: Ints) -> Ints:
    """The rows at `positions` of shuffled passes over some data, whatever the world size.

    Neighbouring positions lie in the same blocks unless single rows are cheap; mixing them is the caller's.
    """
    keys: Keys = keys_for(key, passes)
    if layout.direct or layout.rows <= window:
        return permute(positions, layout.rows, keys)
    rows = np.empty_like(positions)
    for pass_key in np.unique(keys):
        run = BlockSequence.dealt(layout, -(-layout.rows // window), int(pass_key))
        chosen = keys == pass_key
        block = np.searchsorted(run.bounds, positions[chosen], side="right") - 1
        sizes = np.diff(run.bounds)
        # A block starts at a random row, or two zipped parts with equal blocks would always pair alike.
        turn = (fractions(len(sizes), int(pass_key)) * sizes).astype(np.int64) * (sizes <= window)
        offset = (positions[chosen] - run.bounds[block] + turn[block]) % sizes[block]
        rows[chosen] = run.starts[block] + offset
    return rows if layout.listing is None else layout.listing[rows]
