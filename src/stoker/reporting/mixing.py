"""Tells from the labels that were delivered whether the windows are too small to mix sorted data."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

from stoker.core.sizes import format_bytes
from stoker.plan.epoch import Recipe


def _pairs(counts: Iterable[int]) -> int:
    return sum(count * (count - 1) // 2 for count in counts)


def mixing_warning(labels: dict[int, list[Any]], recipe: Recipe) -> str | None:
    """`labels` has a sample of each window. Well mixed, two rows of one window agree no more than any two."""
    samples = [Counter(sample) for sample in labels.values()]
    pairs = _pairs(sample.total() for sample in samples)
    pooled = sum(samples, Counter())
    other_pairs = _pairs([pooled.total()]) - pairs
    if not pairs or not other_pairs:
        return None
    agreeing = sum(_pairs(sample.values()) for sample in samples)
    within, between = agreeing / pairs, (_pairs(pooled.values()) - agreeing) / other_pairs
    # By chance alone, the two differ by about this much.
    noise = math.sqrt(2 * max(within, between) / pairs) + 1 / min(pairs, other_pairs)
    excess = within - between
    if excess < 6 * noise or (excess < 0.1 * (1 - between) and within < 1.5 * between):
        return None
    window, rows = recipe.window, recipe.layout.rows
    larger = min(max(8 * window, 64 * int(recipe.layout.blocks.max())), rows)
    size = format_bytes(larger * recipe.layout.row_bytes)
    return (
        f"The data is sorted by label, and a window of {window:,} rows is too small to mix it: two rows of "
        f"one window share a label {100 * within:.3g}% of the time, and two of different windows "
        f"{100 * between:.2g}%. Pass shuffle_window={larger} ({size} of `memory`), or shuffle the data once "
        "with stoker.pack."
    )
