"""The window shuffle, for data that is read in blocks."""

from __future__ import annotations

import numpy as np

from stoker.core.keys import Ints, derive
from stoker.core.ranges import bounds_of
from stoker.plan.dealing import BlockSequence, Stripes, deal
from stoker.plan.layout import Layout, split_evenly
from stoker.plan.orders import Window, Windowed
from stoker.plan.permutation import shuffled
from stoker.plan.striping import Striping


class WindowShuffle(Windowed):
    """Divides the data among the ranks, then each rank's share among its windows, and shuffles a window."""

    def __init__(
        self, layout: Layout, world_size: int, window: int, striping: Striping, key: int, share_key: int
    ) -> None:
        super().__init__(layout.rows, world_size)
        self._listing = layout.listing
        self._window, self._striping, self._key = window, striping, key
        self._all = striping.shared_out(layout, world_size, derive(share_key, "ranks"))
        self._shares: dict[int, tuple[BlockSequence | Stripes, Ints]] = {}

    def _share(self, rank: int) -> tuple[BlockSequence | Stripes, Ints]:
        """Returns a rank's rows window after window, and where each window starts."""
        if rank not in self._shares:
            blocks = self._all.between(self.start(rank), self.start(rank + 1)).in_stored_order()
            count, key = -(-self.size(rank) // self._window), derive(self._key, "windows", rank)
            if stripes := self._striping.of(blocks, count, key):
                self._shares[rank] = stripes, stripes.hand_bounds()
            else:
                self._shares[rank] = self._deal_windows(blocks, count, key)
        return self._shares[rank]

    def _deal_windows(self, blocks: BlockSequence, count: int, key: int) -> tuple[BlockSequence, Ints]:
        # Windows hold whole blocks, so that none is read twice. Uneven blocks may call for more windows.
        sizes, most = blocks.sizes, self._window + self._window // 8
        count = min(count, len(sizes))
        for _ in range(6):
            hands = deal(sizes, count, key, by_size=self._striping.by_size)
            totals = np.bincount(hands, weights=sizes).astype(np.int64)
            if totals.max() <= most or count == len(sizes):
                break
            count = min(count + count // 8 + 1, len(sizes))
        order = shuffled(len(sizes), key)
        order = order[np.argsort(hands[order], kind="stable")]
        windows = split_evenly(totals, most if sizes.max() <= most else self._window)
        return blocks.reordered(order), bounds_of(windows)

    def window_at(self, rank: int, position: int) -> Window:
        return Window.between(self._share(rank)[1], position)

    def window_rows(self, rank: int, window: Window) -> Ints:
        rows = self._share(rank)[0].between(window.start, window.stop).all_rows()
        rows = rows[shuffled(len(rows), derive(self._key, "rows", rank, window.number))]
        return rows if self._listing is None else self._listing[rows]
