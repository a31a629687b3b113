"""What the plan knows about data: its blocks, and how large its rows are."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from stoker.core.keys import Ints
from stoker.core.ranges import bounds_of, expand
from stoker.protocols.source import Grain

WINDOW_BYTES = 256 << 20
#: What the engine spends on keeping track of a row in a window.
ROW_OVERHEAD = 48
#: Longer windows miss the processor's cache, which halves the speed. They are used where mixing needs them.
SHORT_WINDOW_ROWS = 1 << 20


def split_evenly(sizes: Ints, most: int) -> Ints:
    """`sizes`, with zeros left out and each one above `most` divided into nearly equal parts."""
    counts = -(-sizes // most)
    part = expand(np.zeros_like(sizes), counts)
    sizes, counts = np.repeat(sizes, counts), np.repeat(counts, counts)
    return sizes // counts + (part < sizes % counts)


def thin_out(cuts: Ints, least: int) -> Ints:
    """The first and last of ascending `cuts`, and those between that are about `least` apart."""
    keep = np.diff(cuts // least, prepend=-1) > 0
    keep[-1] = True
    return cuts[keep]


@dataclass(frozen=True, eq=False)
class Layout:
    #: The rows in each block.
    blocks: Ints
    row_bytes: float
    #: Whether single rows are cheap to reach, so that blocks do not matter.
    direct: bool
    #: The row numbers block after block, where a subset has put them in another order.
    listing: Ints | None = None
    #: `Source.grain` of each source in it. They may read data, so they are called only for a large shuffle.
    grains: tuple[Callable[[], Grain], ...] = ()

    @cached_property
    def grain(self) -> Grain:
        pieces, reads, seeks = zip(Grain(1), *(grain() for grain in dict.fromkeys(self.grains)), strict=True)
        return Grain(max(pieces), max(reads), all(seeks))

    @cached_property
    def bounds(self) -> Ints:
        return bounds_of(self.blocks)

    @property
    def rows(self) -> int:
        return int(self.bounds[-1])

    def default_window(self) -> int:
        """Returns the most rows that a window has by default."""
        return max(1, int(WINDOW_BYTES / (self.row_bytes + ROW_OVERHEAD)))

    def short_window(self) -> int:
        return min(self.default_window(), SHORT_WINDOW_ROWS)

    def subset(self, rows: Ints) -> Layout:
        if self.direct:
            return replace(self, blocks=np.array([len(rows)]))
        stored = rows if self.listing is None else np.argsort(self.listing)[rows]
        listing = None if np.all(stored[1:] >= stored[:-1]) else np.argsort(stored, kind="stable")
        ends = np.searchsorted(stored if listing is None else stored[listing], self.bounds)
        return replace(self, blocks=np.diff(ends), listing=listing)


def drawn(rows: int, row_bytes: float, *, direct: bool) -> Layout:
    """Returns the layout of a mix or an unaligned zip: one block, whose order already follows its parts'."""
    return Layout(np.array([rows]), row_bytes, direct, grains=(partial(Grain, rows),))


def one_after_another(parts: Sequence[Layout]) -> Layout:
    total = sum(part.rows for part in parts)
    row_bytes = sum(part.rows * part.row_bytes for part in parts) / max(total, 1)
    if all(part.direct for part in parts):
        return Layout(np.array([total]), row_bytes, direct=True)
    # Among blocks, a direct part stands as many small blocks, so that every window gets some of it.
    blocks = [split_evenly(p.blocks, max(1, p.rows // 4096)) if p.direct else p.blocks for p in parts]
    listing = None
    if any(part.listing is not None for part in parts):
        starts = bounds_of(np.array([part.rows for part in parts]))
        listings = (np.arange(part.rows) if part.listing is None else part.listing for part in parts)
        listing = np.concatenate([rows + start for rows, start in zip(listings, starts, strict=False)])
    return Layout(np.concatenate(blocks), row_bytes, False, listing, _grains(parts))


def side_by_side(parts: Sequence[Layout]) -> Layout:
    """Follows the part whose blocks are dearest to read twice."""
    lead = max(parts, key=lambda part: (not part.direct, part.row_bytes * part.blocks.max(initial=0)))
    held = [part for part in parts if not part.direct] or parts
    return replace(lead, row_bytes=sum(part.row_bytes for part in held), grains=_grains(parts))


def _grains(parts: Sequence[Layout]) -> tuple[Callable[[], Grain], ...]:
    return tuple(grain for part in parts if not part.direct for grain in part.grains)
