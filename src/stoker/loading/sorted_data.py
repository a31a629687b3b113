"""Warns before the first batch when metadata shows data to be sorted, and a window cannot mix it."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import numpy as np

from stoker.core.errors import quoted
from stoker.engine.budget import READ_AHEAD
from stoker.graph.chain import Leaf
from stoker.graph.node import Node
from stoker.graph.union import shuffled_parts
from stoker.plan.dealing import typical_size
from stoker.plan.epoch import Recipe
from stoker.plan.layout import ROW_OVERHEAD, Layout
from stoker.plan.striping import Striping

#: A batch of B rows out of 10 sorted classes, from a window that is filled from N places, has a variance
#: of about 1 + 3 B / N² times a perfect shuffle's. More than 5 times is warned of, and 2 is proposed.
_POOR, _GOOD = 4 / 3, 1 / 3
#: Neighbouring blocks are compared at this many places in a source, and in this many sources.
_PAIRS, _SOURCES = 4, 16


def poor_shuffle(root: Node, recipe: Recipe, world_size: int, batch_size: int) -> str | None:
    """Returns the warning for a bound tree, if it calls for one."""
    if not recipe.shuffle:
        return None
    rank_rows = -(-recipe.layout.rows // world_size)
    for node, share in shuffled_parts(root):
        layout, window = node.layout(), recipe.window

        def excess(window: int, layout: Layout = layout, share: float = share) -> float:
            return batch_size * share / _places(layout, window * share, rank_rows * share) ** 2

        if excess(window) > _POOR and (column := _sorted_column(node)):
            places = _places(layout, window * share, rank_rows * share)
            while excess(window) > _GOOD:
                window = -(-window * 3 // 2)
            # Two windows are held at once, so that the next is read while one is used.
            held = min(window * share, layout.rows) / share * (recipe.layout.row_bytes + ROW_OVERHEAD)
            memory = (int(2 * held / READ_AHEAD) >> 20) + 1
            return (
                f"{_name_of(node)} is sorted by {quoted([column])}, and a shuffle window of "
                f"{recipe.window:,} rows takes from only about {places:.0f} place(s) in it, so batches are "
                f'poorly mixed. Pass shuffle_window={window} and at least memory="{memory}MiB", or shuffle '
                "the rows once before you write them."
            )
    return None


def _name_of(node: Node) -> str:
    first, *others = (leaf.source.name for leaf in node.walk() if isinstance(leaf, Leaf))
    return f"the data of {first} and {len(others)} more" if others else first


def _places(layout: Layout, window: float, rank_rows: float) -> float:
    if layout.rows <= window:
        return np.inf
    rows = max(int(rank_rows / np.ceil(rank_rows / window)), 1)
    return Striping.choose(layout, max(int(window), 1), rows).places(layout, int(rank_rows), rows)


def _sorted_column(node: Node) -> str | None:
    """Returns a column in use whose values repeat and run through the data in order, as labels do.

    Ids and times do not repeat. They are in order in most files, and that alone does no harm.
    """
    block_rows = typical_size(node.layout().blocks)
    leaves = [leaf for leaf in node.walk() if isinstance(leaf, Leaf) and leaf.is_held and len(leaf)]
    leaves = leaves[:: -(-len(leaves) // _SOURCES) or 1]
    ranges, pairs = list[dict[str, tuple[object, object]]](), list[tuple[int, int]]()
    for leaf in leaves:
        blocks = np.flatnonzero(leaf.source.blocks)
        # Reading the statistics of many columns takes a while.
        count = 2 if len(leaves) > 1 or len(leaf.columns) > 500 else _PAIRS
        firsts = np.linspace(0, max(len(blocks) - 2, 0), count).astype(np.int64)
        chosen = np.unique(np.minimum([firsts, firsts + 1], len(blocks) - 1))
        pairs += [
            (len(ranges) + at, len(ranges) + at + 1) for at in np.flatnonzero(np.diff(chosen) == 1).tolist()
        ]
        ranges += leaf.source.block_ranges(blocks[chosen], leaf.columns)
    pairs = pairs or list(pairwise(range(len(ranges))))
    for name in ranges[0] if pairs else ():
        if all(name in one for one in ranges):
            own = [one[name] for one in ranges]
            runs_on = sum(_runs_on(own[a], own[b], block_rows) for a, b in pairs)
            if own[0][0] != own[-1][0] and own[0][1] != own[-1][1] and 2 * runs_on > len(pairs):
                return name
    return None


def _runs_on(first: tuple[Any, Any], second: tuple[Any, Any], rows: int) -> bool:
    """Whether the ranges of two neighbouring blocks are those of a sorted column whose values repeat."""
    (low, high), (next_low, next_high) = first, second
    if low in (high, next_high) or high == next_low:
        return True
    is_narrow = all(isinstance(value, int) for value in (*first, *second)) and 10 * abs(high - low) < rows
    return is_narrow and (high < next_low or next_high < low)
