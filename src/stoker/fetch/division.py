"""Sorts the rows of a span into the blocks that hold them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from stoker.core.keys import Ints
from stoker.core.native import native_module
from stoker.core.ranges import bounds_of

kernel = native_module("rows")


class Division(NamedTuple):
    """Row i is `rows[ends[piece[i]] + slot[i]]` of the block `blocks[piece[i]]`."""

    piece: Ints
    slot: Ints
    #: Each piece's distinct rows, ascending and counted from its block's start.
    rows: Ints
    blocks: Ints
    ends: Ints
    #: Whether the rows came ascending and distinct.
    in_order: bool


def divide(rows: Ints, bounds: Ints) -> Division:
    if kernel is not None:
        piece, slot, distinct = (np.empty(len(rows), np.int64) for _ in range(3))
        # The kernel declines rows that are few and far apart, which are cheap to sort.
        if found := kernel.divide(rows, bounds, piece, slot, distinct):
            return Division(piece, slot, distinct[: found[1][-1]], *found)
    distinct, inverse = np.unique(rows, return_inverse=True)
    block_of = np.searchsorted(bounds, distinct, side="right") - 1
    blocks, piece_of, sizes = np.unique(block_of, return_inverse=True, return_counts=True)
    ends, piece = bounds_of(sizes), piece_of[inverse]
    in_order = np.array_equal(distinct, rows)
    return Division(piece, inverse - ends[piece], distinct - bounds[block_of], blocks, ends, in_order)


def take_turns(division: Division) -> list[Ints]:
    """Each piece's slots in the order of their use. `division.slot` becomes each row's place in that list."""
    piece, slot, count = division.piece, division.slot, len(division.blocks)
    if kernel is not None:
        picks = np.empty_like(slot)
        ends = kernel.take_turns(piece, slot, count, picks)
    else:
        order, ends = np.argsort(piece, kind="stable"), bounds_of(np.bincount(piece))
        picks = slot[order]
        slot[order] = np.arange(len(slot)) - ends[piece[order]]
    return np.split(picks, ends[1:-1])
