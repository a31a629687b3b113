"""Reorders a window so that rows of similar length share a batch."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from stoker.core.keys import Ints, derive, keys_for
from stoker.core.ranges import bounds_of
from stoker.plan.layout import split_evenly

#: A window's batches are divided into equal pools of at most this many, so about 256 on average.
MOST_POOL_BATCHES = 384


def bucketed(rows: Ints, lengths: Ints, start: int, batch_size: int, key: int | None) -> Ints:
    """Returns the rows of the window at position `start`, with each pool of whole batches sorted by length.

    A pool lies within one window, so no block is read more often. With a `key`, its batches are shuffled.
    """
    rows, first = rows.copy(), -(-start // batch_size)
    whole = max((start + len(rows)) // batch_size - first, 0)
    pools = first + bounds_of(split_evenly(np.array([whole]), MOST_POOL_BATCHES))
    for begin, end in pairwise(pools.tolist()):
        pool = slice(begin * batch_size - start, end * batch_size - start)
        batches = rows[pool][np.argsort(lengths[pool], kind="stable")].reshape(-1, batch_size)
        if key is not None:
            # A step's draw is the same on every rank, so all take short or long rows together.
            draws = keys_for(derive(key, "buckets"), np.arange(begin, end))
            batches = batches[np.argsort(np.argsort(draws, kind="stable"))]
        rows[pool] = batches.reshape(-1)
    return rows
