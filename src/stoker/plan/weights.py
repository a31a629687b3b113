"""Weighted draws with replacement, listed block by block so that reads stay sequential."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from stoker.core.keys import Ints
from stoker.plan.layout import Layout, split_evenly
from stoker.plan.permutation import fractions


def draw_weighted(layout: Layout, weights: NDArray[np.float64], key: int) -> tuple[Ints, Layout]:
    """As many rows as there are, drawn in proportion to `weights`, and the layout of that list."""
    cumulative = np.cumsum(weights if layout.listing is None else weights[layout.listing])
    points = np.sort(fractions(layout.rows, key)) * np.nextafter(cumulative[-1], 0)
    drawn = np.searchsorted(cumulative, points, side="right")
    # A block of heavy rows is dealt in parts, or it would fill whole windows by itself.
    blocks = split_evenly(np.diff(np.searchsorted(drawn, layout.bounds)), int(layout.blocks.max() * 1.25))
    rows = drawn if layout.listing is None else layout.listing[drawn]
    return rows, Layout(blocks, layout.row_bytes, layout.direct, grains=layout.grains)
