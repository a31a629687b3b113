"""Decides whether a window is filled from whole blocks, or from slices of many."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from stoker.plan.dealing import BlockSequence, Stripes, typical_size
from stoker.plan.layout import Layout

#: With this many slices in a window, a batch of 1,000 from a file that is sorted into 10 classes varies
#: less than 1.5 times as much as after a perfect shuffle.
_MOST_STRIPES = 96
#: A block is cut only if it has more pieces than this. Reading a few pages at a time takes twice as long.
_LEAST_PIECES = 5
#: Two stripes both read the page in which they meet. So there is a stripe for every 7 pieces of the data,
#: less 2, which spares small files most of that cost.
_STRIPE_PIECES, _SPARED_STRIPES = 7, 2
#: Blocks stay whole where a window holds this many of them.
_ENOUGH_BLOCKS = 48


def _least_slice(layout: Layout, window: int) -> float:
    """Returns the fewest rows that a window of `window` rows should take from one place."""
    (piece, read, _), largest = layout.grain, int(layout.blocks.max())
    if largest <= _LEAST_PIECES * piece:
        return largest
    # A few blocks are all visited by each window anyway, however many slices it takes from each.
    return max(piece, read if np.count_nonzero(layout.blocks) * read > window else 0, 1)


def rows_to_mix(layout: Layout, window: int) -> int:
    """Returns how many rows a window needs to mix this data well. It may return less if `window` will do."""
    rows = _MOST_STRIPES * int(layout.blocks.max())
    return rows if rows <= window else min(rows, int(_MOST_STRIPES * _least_slice(layout, window)))


@dataclass(frozen=True)
class Striping:
    """A `count` of 0 keeps blocks whole."""

    count: int = 0
    seeks: bool = True
    #: Whether whole blocks are dealt by their size too. Version 1 of the order does not do that.
    by_size: bool = True

    @staticmethod
    def choose(layout: Layout, window: int, rows: int) -> Striping:
        """Chooses for windows that may hold `window` rows, and do hold `rows`.

        With many ranks or a short epoch, `rows` is far less. Such a window is striped even where that means
        reading a whole block for each slice, which needs no seeking and costs no more than a full window.
        """
        largest = int(layout.blocks.max())
        count, seeks = min(window // largest, _ENOUGH_BLOCKS), True
        if count < _ENOUGH_BLOCKS:
            least, (piece, _, can_seek) = _least_slice(layout, window), layout.grain
            most = min(layout.rows / piece / _STRIPE_PIECES - _SPARED_STRIPES, _MOST_STRIPES)
            stripes = int(min(window / least, most))
            if largest > 2 * least and stripes > max(count, 1):
                count, seeks = stripes, can_seek
        return Striping(count, seeks) if largest * count > 2 * rows else Striping()

    def of(self, blocks: BlockSequence, hands: int, key: int) -> Stripes | None:
        """Returns None where whole blocks already give each hand as many places in the data."""
        if hands == 1 or int(blocks.sizes.max()) * self.count * hands <= blocks.rows:
            return None
        return Stripes.of(blocks, self.count, hands, key, seeks=self.seeks)

    def shared_out(
        self, layout: Layout, hands: int, key: int, *, scatter: bool = False
    ) -> Stripes | BlockSequence:
        """Divides all data among ranks or epochs. Each starts its slices afresh, so they need seeking."""
        blocks = BlockSequence.of(layout)
        stripes = self.of(blocks, hands, key) if self.seeks else None
        return stripes or blocks.dealt(hands, key, by_size=self.by_size, scatter=scatter)

    def places(self, layout: Layout, share: int, rows: int) -> float:
        """Estimates from how many places in the data a window of `rows` rows, out of a `share`, is filled."""
        block = typical_size(layout.blocks)
        return max(self.count if self.seeks else min(self.count, share / block), rows / block, 1)
