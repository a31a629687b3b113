"""Two ways to divide blocks into hands so that every hand spans the data. A hand is a share or a window."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from stoker.core.keys import Ints, Keys, derive
from stoker.core.ranges import bounds_of, expand
from stoker.plan.layout import Layout, thin_out
from stoker.plan.permutation import fractions, shuffled

#: A block may trade places with those this far from it, as a share of one round of the deal. Without it the
#: same blocks would meet in every epoch; with much more, windows miss parts of sorted data.
_JITTER = 0.25


def deal(sizes: Ints, hands: int, key: int, *, by_size: bool) -> Ints:
    """The hand that each block goes to, dealt as cards are, so that each hand spans the data.

    Small files end in a short block each. With `by_size` those are dealt apart, or some hands would get the
    short blocks of one part of the data, and others the full ones.
    """
    count = len(sizes)
    places = np.arange(count, dtype=np.float64)
    if by_size and 8 * (is_short := sizes < 0.6 * typical_size(sizes)).sum() > count:
        places[np.argsort(is_short, kind="stable")] = np.arange(count)
        places += is_short * (2 + _JITTER * hands)
    places += fractions(count, derive(key, "jitter")) * (1.2 + _JITTER * hands)
    turn = np.empty(count, np.int64)
    turn[np.argsort(places, kind="stable")] = np.arange(count)
    return shuffled(hands, derive(key, "hands"))[turn % hands]


def typical_size(sizes: Ints) -> int:
    """Returns the size of block that half of all rows lie in, or in a smaller one."""
    ordered = np.sort(sizes)
    return int(ordered[np.searchsorted(bounds_of(ordered)[1:], sizes.sum() // 2)])


def _scattered(numbers: Ints) -> Keys:
    """Returns keys by which any run of the sorted numbers spans them all: multiples of the golden ratio."""
    return numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class BlockSequence:
    """Pieces of blocks, one after another: piece i is `bounds[i + 1] - bounds[i]` rows from `starts[i]`."""

    starts: Ints
    bounds: Ints

    @staticmethod
    def of(layout: Layout) -> BlockSequence:
        """Returns all blocks that have rows, in stored order."""
        blocks = np.flatnonzero(layout.blocks)
        return BlockSequence(layout.bounds[blocks], bounds_of(layout.blocks[blocks]))

    @property
    def rows(self) -> int:
        return int(self.bounds[-1])

    @property
    def sizes(self) -> Ints:
        return np.diff(self.bounds)

    def reordered(self, order: Ints) -> BlockSequence:
        return BlockSequence(self.starts[order], bounds_of(self.sizes[order]))

    def in_stored_order(self) -> BlockSequence:
        return self.reordered(np.argsort(self.starts))

    def dealt(self, hands: int, key: int, *, by_size: bool, scatter: bool = False) -> BlockSequence:
        """Returns the pieces hand after hand. With `scatter`, a part of a hand spans the data too."""
        count = len(self.starts)
        within = [_scattered(np.arange(count) // hands)] if scatter else []
        return self.reordered(np.lexsort([*within, deal(self.sizes, hands, key, by_size=by_size)]))

    def between(self, start: int, stop: int) -> BlockSequence:
        return self.ranges(np.array([start]), np.array([stop]))

    def ranges(self, starts: Ints, stops: Ints) -> BlockSequence:
        """Returns what lies in several ranges of positions, one range after another."""
        starts, stops = starts[stops > starts], stops[stops > starts]
        first, last = (np.searchsorted(self.bounds, at, side="right") - 1 for at in (starts, stops - 1))
        pieces = expand(first, counts := last - first + 1)
        low = np.maximum(self.bounds[pieces], np.repeat(starts, counts))
        high = np.minimum(self.bounds[pieces + 1], np.repeat(stops, counts))
        return BlockSequence(self.starts[pieces] + low - self.bounds[pieces], bounds_of(high - low))

    def turned(self, edges: Ints, turns: Ints) -> BlockSequence:
        """Makes each stretch between two `edges` start `turns` rows in, and end with the rows left out."""
        middles = edges[:-1] + turns
        return self.ranges(np.c_[middles, edges[:-1]].ravel(), np.c_[edges[1:], middles].ravel())

    def rows_at(self, positions: Ints) -> Ints:
        piece = np.searchsorted(self.bounds, positions, side="right") - 1
        return positions + (self.starts - self.bounds[:-1])[piece]

    def all_rows(self) -> Ints:
        return expand(self.starts, self.sizes)


@dataclass(frozen=True)
class Stripes:
    """Divides the data into stripes of about equal length, and gives each hand a slice of every stripe.

    Successive hands get successive slices, so a source reads each stripe from front to back.
    """

    #: The stripes end to end, and where each starts.
    sequence: BlockSequence
    edges: Ints
    hands: int

    @staticmethod
    def of(blocks: BlockSequence, count: int, hands: int, key: int, *, seeks: bool) -> Stripes:
        """Unless the source `seeks`, each stripe starts at the start of a block."""
        length = max(blocks.rows // count, 1)
        if not seeks or 4 * blocks.sizes.max() <= length:
            edges = thin_out(blocks.bounds, length)
            order = shuffled(len(blocks.starts), key)
            stripe = np.searchsorted(edges, blocks.bounds[order], side="right")
            return Stripes(blocks.reordered(order[np.argsort(stripe, kind="stable")]), edges, hands)
        # There are too few blocks to shuffle, so each epoch cuts the stripes at other places instead.
        draws = fractions(count + 1, key)
        turn = (draws[:1] * blocks.rows).astype(np.int64)
        edges = ((np.arange(1, count) + _JITTER * (draws[1:-1] - 0.5)) / count * blocks.rows).astype(np.int64)
        return Stripes(blocks.turned(blocks.bounds[[0, -1]], turn), np.r_[0, edges, blocks.rows], hands)

    def _cuts(self, first: int, last: int) -> Ints:
        """Returns where the hands from `first` to `last`, both included, start in each stripe."""
        hands, (each, extra) = np.arange(first, last + 1)[:, None], np.divmod(np.diff(self.edges), self.hands)
        return self.edges[:-1] + hands * each + hands * extra // self.hands

    def hand_bounds(self) -> Ints:
        return (self._cuts(0, self.hands) - self.edges[:-1]).sum(axis=1)

    def between(self, start: int, stop: int) -> BlockSequence:
        """Returns what lies between two positions, where the hands are laid end to end."""
        # Rounding makes a hand start earlier than its exact share, by less than a row for each stripe.
        first, last = (at * self.hands // self.sequence.rows for at in (start, stop + len(self.edges)))
        cuts = self._cuts(first, min(last + 1, self.hands))
        before = int((cuts[0] - self.edges[:-1]).sum())
        # The windows of a mix do not end where hands do, so a part of a hand must span the data too.
        cuts = cuts[:, np.argsort(_scattered(np.arange(cuts.shape[1])))]
        return self.sequence.ranges(cuts[:-1].ravel(), cuts[1:].ravel()).between(
            start - before, stop - before
        )
