"""The order of one part of a mix or of an unaligned zip, which gives its rows in shuffled passes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from stoker.core.keys import Ints, derive, keys_for
from stoker.plan.dealing import BlockSequence
from stoker.plan.layout import Layout
from stoker.plan.permutation import fractions, permute
from stoker.plan.striping import Striping

#: A pass is planned for at most this many epochs.
_MOST_EPOCHS = 1 << 20


@dataclass(frozen=True)
class Draw:
    """What a mix or an unaligned zip needs in order to turn its positions into its parts' rows."""

    #: Inside a mix, a part's epoch is the pass that it is on, which differs from row to row.
    epoch: int | Ints = 0
    #: None without shuffling.
    key: int | None = None
    #: The most rows that a window may have of this data.
    window: int = 1
    #: The rows that it does have, which are fewer where a rank's share is short.
    window_used: int = 1
    version: int = 2

    def of_part(self, epoch: int | Ints, name: str, part: int, share: float = 1) -> Draw:
        """Returns the draw of a part that gives this `share` of the rows."""
        key = None if self.key is None else derive(self.key, name, part)
        window, used = (max(int(rows * share), 1) for rows in (self.window, self.window_used))
        return Draw(epoch, key, window, used, self.version)

    def for_any_ranks(self, count: int) -> Draw:
        """Returns the draw for an inner mix that gives `count` rows, which must not depend on the ranks."""
        return replace(self, window_used=min(self.window, count))


def draw_in_passes(layout: Layout, draw: Draw, positions: Ints, first: Ints | None, count: int) -> Ints:
    """Returns the rows at `positions` of the passes `draw.epoch`.

    The current epoch takes `count` positions from `first` on, which may reach into the passes before and
    after. Without `first`, it has a pass of its own and takes them from a random place in that. Which rows
    an epoch gets does not depend on the ranks, so those may change between epochs. Neighbouring positions
    lie in the same blocks unless single rows are cheap, so the caller mixes them.
    """
    assert draw.key is not None
    passes = np.broadcast_to(draw.epoch, positions.shape)
    firsts = np.zeros_like(positions) if first is None else first
    if layout.direct or layout.rows <= draw.window:
        return permute(positions, layout.rows, keys_for(draw.key, passes))
    rows = np.empty_like(positions)
    for number, start, chosen in _stretches(passes, firsts):
        key, at = int(keys_for(draw.key, np.array([number]))[0]), positions[chosen]
        if draw.version == 1:
            dealt = BlockSequence.of(layout).dealt(-(-layout.rows // draw.window), key, by_size=False)
            rows[chosen] = _turned(dealt, draw.window, key).rows_at(at)
            continue
        if first is None:
            start = derive(key, "first") % (layout.rows - count + 1)
            at = at + start
        start, stop = max(start, 0), min(start + count, layout.rows)
        striping = Striping.choose(layout, draw.window, min(count, draw.window))
        epochs = min(-(-layout.rows // count), _MOST_EPOCHS)
        whole_pass = striping.shared_out(layout, epochs, key, scatter=True)
        blocks = whole_pass.between(start, stop).in_stored_order()
        rows[chosen] = _in_windows(layout, blocks, draw, derive(key, start), at - start)
    return rows if layout.listing is None else layout.listing[rows]


def _in_windows(layout: Layout, blocks: BlockSequence, draw: Draw, key: int, positions: Ints) -> Ints:
    """Returns the rows at some positions of an order of `blocks` in which any window spans the data."""
    hands = max(round(blocks.rows / draw.window_used), 1)
    if stripes := Striping.choose(layout, draw.window, draw.window_used).of(blocks, hands, key):
        low, high = int(positions.min()), int(positions.max())
        return stripes.between(low, high + 1).rows_at(positions - low)
    dealt = blocks.dealt(min(hands, len(blocks.starts)), key, by_size=True, scatter=True)
    return _turned(dealt, draw.window, key).rows_at(positions)


def _turned(blocks: BlockSequence, window: int, key: int) -> BlockSequence:
    """Starts each block at a random row, or two zipped parts with equal blocks would always pair alike."""
    sizes = blocks.sizes
    return blocks.turned(
        blocks.bounds, (fractions(len(sizes), key) * sizes).astype(np.int64) * (sizes <= window)
    )


def _stretches(passes: Ints, firsts: Ints) -> Iterator[tuple[int, int, Ints]]:
    """Yields each distinct pair of a pass and a first position, and the indices that have it."""
    left = np.arange(len(passes))
    while len(left):
        same = (passes == passes[0]) & (firsts == firsts[0])
        yield int(passes[0]), int(firsts[0]), left[same]
        left, passes, firsts = left[~same], passes[~same], firsts[~same]
