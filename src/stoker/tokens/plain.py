"""`stoker._tokens` in Python, for installations without a compiler.

Row r holds the pieces from `bounds[r]` to `bounds[r + 1]`, and every piece is in a row.
"""

from __future__ import annotations

import bisect
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.core.keys import Ints
from stoker.core.ranges import bounds_of, expand


def best_fit(sizes: Ints, length: int) -> Ints:
    """Each piece's row. Largest first, each goes into the fullest row that has room for it.

    Equal pieces go in their own order, and of equally full rows the one that was added to last is taken. Rows
    are numbered in the order of their first pieces.
    """
    rows = np.empty_like(sizes)
    #: The room left in each row that has any, the turn of its latest piece negated, and the row.
    rooms: list[tuple[int, int, int]] = []
    order = np.argsort(-sizes, kind="stable")
    for turn, (piece, size) in enumerate(zip(order.tolist(), sizes[order].tolist(), strict=True)):
        at = bisect.bisect_left(rooms, (size,))
        room, _, row = rooms.pop(at) if at < len(rooms) else (length, 0, turn)
        rows[piece] = row
        if room > size:
            bisect.insort(rooms, (room - size, -turn, row))
    _, firsts, which = np.unique(rows, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(firsts))[which]


def lay_out(
    tokens: NDArray[Any], starts: Ints, sizes: Ints, bounds: Ints, pad: NDArray[Any], out: NDArray[Any]
) -> None:
    """Fills each row of `out` with its pieces of `tokens`, and then with `pad`."""
    _fill(out, tokens[expand(starts, sizes)], sizes, bounds, pad)


def label(sizes: Ints, bounds: Ints, segment_ids: NDArray[np.int32], positions: NDArray[np.int32]) -> None:
    """Numbers each row's pieces from 1, and each piece's tokens from 0. Padding gets 0 in both."""
    counts = np.diff(bounds)
    _fill(segment_ids, np.repeat(expand(np.ones_like(counts), counts), sizes), sizes, bounds, 0)
    _fill(positions, expand(np.zeros_like(sizes), sizes), sizes, bounds, 0)


def label_causal(sizes: Ints, bounds: Ints, targets: Ints, positions: Ints, labels: Ints) -> None:
    """Numbers each piece's tokens from 0. `labels` are `targets`, but -100 on first tokens and on padding."""
    _fill(positions, expand(np.zeros_like(sizes), sizes), sizes, bounds, 0)
    labels[:] = np.where(positions, targets, -100)


def enclose(ids: NDArray[np.uint32], offsets: Ints, first: Ints, last: Ints, out: Ints) -> None:
    """Writes each document of `ids` to `out`, after the ids `first` and before the ids `last`."""
    places = np.repeat(np.stack([offsets[:-1], offsets[1:]], 1), [len(first), len(last)], axis=1)
    ends = np.tile(np.concatenate([first, last]), len(offsets) - 1)
    out[:] = np.insert(ids.astype(np.int64), places.ravel(), ends)


def _fill(out: NDArray[Any], values: NDArray[Any], sizes: Ints, bounds: Ints, pad: Any) -> None:
    out[:] = pad
    out[np.arange(out.shape[1]) < np.diff(bounds_of(sizes)[bounds])[:, None]] = values
