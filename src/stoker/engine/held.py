"""The rows of one block source that a span needs: read once, block by block, and held for its tasks."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from stoker.core.buffers import BufferPool
from stoker.core.keys import Ints
from stoker.core.source import Stored
from stoker.engine.gather import Piece, Pieces, columns_of, piece_bytes, piece_of
from stoker.graph.chain import Leaf


@dataclass(frozen=True)
class BlockRead:
    """Some rows of one block."""

    index: int
    block: int
    #: Counted from the block's start, in the order of their use.
    rows: Ints
    #: Which of the held rows they are.
    uses: Ints | slice

    def distinct(self) -> tuple[Ints, Ints | None]:
        """The rows in stored order, and where each use is among those, unless that is the same order."""
        rows = self.rows
        if np.all(rows[1:] > rows[:-1]):
            return rows, None
        first, extent = int(rows.min()), int(np.ptp(rows)) + 1
        if extent > 8 * len(rows):
            return np.unique(rows, return_inverse=True)
        used = np.zeros(extent, bool)
        offsets = rows - first
        used[offsets] = True
        distinct = np.flatnonzero(used) + first
        return distinct, offsets if len(distinct) == extent else (np.cumsum(used) - 1)[offsets]


class Held:
    """Held row i is at `slot[i]` of piece `piece[i]`."""

    def __init__(self, leaf: Leaf, rows: Ints) -> None:
        self.leaf = leaf
        self.row_bytes = leaf.source.bytes_per_row(leaf.columns)
        self._piece, self._slot = np.empty_like(rows), np.empty_like(rows)
        self.reads = self._divide(rows, leaf.layout().bounds)
        self._pieces: list[tuple[Piece, int] | None] = [None] * len(self.reads)
        self._faults: dict[int, Exception] = {}
        self._table: Pieces | None = None
        self.size = 0

    def _divide(self, rows: Ints, bounds: Ints) -> list[BlockRead]:
        first, last = np.searchsorted(bounds, [rows.min(), rows.max()], side="right") - 1
        bounds = bounds[first : last + 2]
        order = None
        if first == last or np.all(rows[1:] >= rows[:-1]):
            ends = np.array([0, len(rows)]) if first == last else np.searchsorted(rows, bounds)
        else:
            blocks = _blocks_of(rows, bounds)
            # NumPy sorts 16-bit numbers by radix, in linear time.
            order = np.argsort(blocks.astype(np.uint16) if len(bounds) < 1 << 16 else blocks, kind="stable")
            ends = np.concatenate([[0], np.cumsum(np.bincount(blocks))])
        reads: list[BlockRead] = []
        for block in np.flatnonzero(np.diff(ends)).tolist():
            part = slice(ends[block], ends[block + 1])
            uses = part if order is None else order[part]
            reads.append(BlockRead(len(reads), int(first) + block, rows[uses] - bounds[block], uses))
        return reads

    def put(
        self, read: BlockRead, stored: Stored, slots: Ints | None, spare: float, buffers: BufferPool
    ) -> None:
        """Keeps what a read returned. `spare` is the room that it has for a second copy."""
        count = len(read.rows)
        self._piece[read.uses] = read.index
        self._slot[read.uses] = np.arange(count) if slots is None else slots
        distinct = count if slots is None else int(slots.max()) + 1
        if stored.faults:
            uses, at = np.arange(len(self._slot))[read.uses], self._slot[read.uses]
            bad = np.isin(at, list(stored.faults))
            pairs = zip(uses[bad].tolist(), at[bad].tolist(), strict=True)
            self._faults.update({use: stored.faults[slot] for use, slot in pairs})
        if len(stored.faults) == distinct:
            return
        piece = piece_of(stored.columns)
        # Narrow values picked at random from a whole window would each miss the cache. Put in the order of
        # their use while the block is still in it, they are later read front to back.
        if slots is not None and self.row_bytes < 128 * len(piece) and self.row_bytes * count <= spare:
            piece = Pieces([piece], [distinct]).take(np.zeros_like(slots), slots, buffers, together=True)
            self._slot[read.uses], distinct = np.arange(count), count
        self._pieces[read.index] = (piece, distinct)

    def seal(self) -> None:
        """Called once every read has been put."""
        self.reads = []
        good = [entry for entry in self._pieces if entry is not None]
        self.size = sum(piece_bytes(piece) for piece, _ in good)
        if good:
            # No row points into a piece that failed whole, so any other can stand in its place.
            self._table = Pieces(*zip(*(entry or good[0] for entry in self._pieces), strict=True))
        self._pieces = []

    def take(self, uses: Ints, buffers: BufferPool) -> tuple[Piece, dict[int, Exception]]:
        """The good ones among some held rows, and the faults of the others by their index in `uses`."""
        faults: dict[int, Exception] = {}
        if self._faults:
            faults = {at: self._faults[use] for at, use in enumerate(uses.tolist()) if use in self._faults}
            uses = np.delete(uses, list(faults))
        if self._table is None:
            return {}, faults
        return self._table.take(self._piece[uses], self._slot[uses], buffers), faults

    def tail(self, start: int, buffers: BufferPool) -> Held:
        """A copy of the rows from `start` on, which lets the rest go."""
        count = len(self._slot) - start
        piece, faults = self.take(np.arange(start, start + count), buffers)
        tail = object.__new__(Held)
        good = np.ones(count, bool)
        good[list(faults)] = False
        vars(tail).update(vars(self), _piece=np.zeros(count, np.int64), _slot=np.cumsum(good) - 1)
        tail._faults, tail._table = faults, None
        tail._pieces = [(piece_of(columns_of(piece)), int(good.sum())) if good.any() else None]
        tail.seal()
        return tail


def _blocks_of(rows: Ints, bounds: Ints) -> Ints:
    """The block of each row. A binary search for random rows mispredicts at every turn, so a table leads."""
    shift = max(int(bounds[-1] - bounds[0]) // (64 * len(bounds)), 1).bit_length() - 1
    if len(rows) < 256 * len(bounds):
        return np.searchsorted(bounds, rows, side="right") - 1
    table = np.searchsorted(bounds, np.arange(bounds[0], bounds[-1], 1 << shift), side="right") - 1
    blocks = table[(rows - bounds[0]) >> shift]
    past = np.flatnonzero(rows >= bounds[1:][blocks])
    blocks[past] = np.searchsorted(bounds, rows[past], side="right") - 1
    return blocks
