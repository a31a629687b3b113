"""Reorders a share so that rows of like length share a batch."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from stoker.core.keys import Ints, derive, keys_for
from stoker.core.ranges import bounds_of
from stoker.plan.layout import split_evenly
from stoker.plan.orders import Order, Windowed

#: A window's batches are divided into equal pools of at most this many, so about 256 on average.
MOST_POOL_BATCHES = 384


class Bucketed(Windowed):
    """Sorts pools of batches by length. A pool lies within one window, so no block is read more often."""

    def __init__(
        self, inner: Order, batch_size: int, lengths: Callable[[Ints], Ints], key: int | None
    ) -> None:
        super().__init__(inner.total, inner.world_size)
        self._inner, self._batch_size, self._lengths, self._key = inner, batch_size, lengths, key

    def cuts(self, rank: int) -> Ints:
        return self._inner.cuts(rank)

    def window(self, rank: int, index: int) -> Ints:
        start, stop = self.cuts(rank)[index : index + 2].tolist()
        rows = self._inner.rows(rank, start, stop).copy()
        lengths, size = self._lengths(rows), self._batch_size
        first = -(-start // size)
        whole = max(stop // size - first, 0)
        pools = first + bounds_of(split_evenly(np.array([whole]), MOST_POOL_BATCHES))
        for begin, end in pairwise(pools.tolist()):
            pool = slice(begin * size - start, end * size - start)
            batches = rows[pool][np.argsort(lengths[pool], kind="stable")].reshape(-1, size)
            if self._key is not None:
                # A step's draw is the same on every rank, so all take short or long rows together.
                draws = keys_for(derive(self._key, "buckets"), np.arange(begin, end))
                batches = batches[np.argsort(np.argsort(draws, kind="stable"))]
            rows[pool] = batches.reshape(-1)
        return rows
