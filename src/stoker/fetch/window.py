"""The rows of one block source that a span needs: read once, block by block, and held for its tasks."""

from __future__ import annotations

import copy
from dataclasses import dataclass

import numpy as np

from stoker.core.buffers import read_buffers
from stoker.core.keys import Ints
from stoker.core.ranges import index_of
from stoker.fetch.division import divide, take_turns
from stoker.fetch.gather import Piece, Pieces, columns_of, piece_of, take_ownership
from stoker.graph.chain import Leaf
from stoker.protocols.source import Stored
from stoker.table.columns import size_in_bytes

#: Views are taken only of pieces of these sizes. Smaller ones would make tasks too short, and a batch that
#: the caller keeps holds on to its column of the piece.
_LEAST_VIEWED_BYTES, _MOST_VIEWED_BYTES = 8 << 20, 64 << 20


@dataclass(frozen=True)
class BlockRead:
    """Some rows of one block."""

    index: int
    block: int
    #: Ascending and distinct, counted from the block's start.
    rows: Ints
    #: Indices into `rows` in the order of their use, if the piece is to be put in that order.
    picks: Ints | None
    expected_bytes: float


class WindowBuffer:
    """Holds rows in the order of their use: row i is at `slot[i]` of the piece `piece[i]` of a block.

    With `zero_copy`, no row is taken twice. Rows in stored order may then be handed out as views.
    """

    def __init__(self, leaf: Leaf, rows: Ints, zero_copy: bool = False) -> None:
        self.leaf = leaf
        bounds = leaf.layout().bounds
        joined = leaf.source.joined_blocks(leaf.columns, in_order=zero_copy)
        division = divide(rows, bounds if joined is None else bounds[joined])
        self._piece, self._slot = division.piece, division.slot
        # Narrow values picked at random from a whole window would each miss the cache. Put in the order of
        # their use while the block is still in it, they are later read front to back.
        narrow = not division.in_order and leaf.source.bytes_per_row(leaf.columns) < 128 * len(leaf.columns)
        picks = take_turns(division) if narrow else [None] * len(division.blocks)
        blocks = division.blocks if joined is None else joined[division.blocks]
        sizes = np.diff(division.ends) * leaf.block_row_bytes[blocks]
        parts = zip(blocks.tolist(), np.split(division.rows, division.ends[1:-1]), picks, sizes, strict=True)
        self.reads = [BlockRead(index, *part) for index, part in enumerate(parts)]
        #: How many blocks it reads, and its bytes: as expected until it is sealed, and then as measured.
        self.blocks, self.size = len(blocks), int(sizes.sum())
        #: Whether each piece may be handed out as views, and the row at which it ends.
        fits = (sizes >= _LEAST_VIEWED_BYTES) & (sizes <= _MOST_VIEWED_BYTES)
        self._viewed = fits & (zero_copy and division.in_order)
        self._ends = division.ends[1:]
        self._pieces: list[tuple[Piece, int] | None] = [None] * len(self.reads)
        self._faults: dict[int, Exception] = {}
        self._table: Pieces | None = None

    def put(self, read: BlockRead, stored: Stored, spare: float) -> None:
        """Keeps what a read returned. `spare` is the room that it has for a second copy."""
        picks, count = read.picks, len(read.rows)
        if not stored.fresh:
            self._viewed[read.index] = False
        if stored.faults:
            uses = np.flatnonzero(self._piece == read.index)
            at = self._slot[uses] if picks is None else picks
            bad = np.isin(at, list(stored.faults))
            pairs = zip(uses[bad].tolist(), at[bad].tolist(), strict=True)
            self._faults.update({use: stored.faults[slot] for use, slot in pairs})
        if len(stored.faults) == count:
            return
        piece = piece_of(stored.columns)
        if self._viewed[read.index]:
            take_ownership(piece)
        if picks is not None and read.expected_bytes * len(picks) / count <= spare:
            pieces, count = Pieces([piece], [count]), len(picks)
            piece = pieces.take(np.zeros_like(picks), picks, read_buffers.pool, together=True)
        elif picks is not None:
            self._slot[self._piece == read.index] = picks
        self._pieces[read.index] = (piece, count)

    def zero_copy_until(self, use: int) -> int | None:
        """Returns the row at which the piece with the row `use` ends, if it is handed out as views."""
        index = self._piece[use]
        return int(self._ends[index]) if self._viewed[index] else None

    def seal(self) -> None:
        """Called once every read has been put."""
        self.reads = []
        good = [entry for entry in self._pieces if entry is not None]
        self.size = sum(size_in_bytes(piece) for piece, _ in good)
        if good:
            # No row points into a piece that failed whole, so any other can stand in its place.
            self._table = Pieces(*zip(*(entry or good[0] for entry in self._pieces), strict=True))
        self._pieces = []

    def take(self, uses: Ints | slice) -> tuple[Piece, dict[int, Exception]]:
        """Returns the good ones among some rows, and the errors of the others by their index in `uses`."""
        faults: dict[int, Exception] = {}
        if self._faults:
            uses = np.arange(uses.start, uses.stop) if isinstance(uses, slice) else uses
            faults = {at: self._faults[use] for at, use in enumerate(uses.tolist()) if use in self._faults}
            uses = index_of(np.delete(uses, list(faults)))
        if self._table is None:
            return {}, faults
        piece, slot = self._piece[uses], self._slot[uses]
        in_one_view = isinstance(uses, slice) and uses.stop <= (self.zero_copy_until(uses.start) or 0)
        if in_one_view and (view := self._table.view(int(piece[0]), slice(int(slot[0]), int(slot[-1]) + 1))):
            return view, faults
        return self._table.take(piece, slot, read_buffers), faults

    def tail(self, start: int) -> WindowBuffer:
        """Returns a copy of the rows from `start` on, so that the rest can be freed."""
        count = len(self._slot) - start
        tail = copy.copy(self)
        tail._viewed = np.zeros_like(self._viewed)
        piece, faults = tail.take(slice(start, start + count))
        good = np.ones(count, bool)
        good[list(faults)] = False
        tail._piece, tail._slot = np.zeros(count, np.int64), np.cumsum(good) - 1
        tail._faults, tail._table = faults, None
        tail._pieces = [(piece_of(columns_of(piece)), int(good.sum())) if good.any() else None]
        tail.seal()
        return tail
