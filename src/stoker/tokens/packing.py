"""Which documents share a row. It follows from their lengths and the stored blocks alone.

Checkpoints count packed rows, so a golden test pins this: a change to it must change `VERSION`.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from stoker.core.keys import Ints
from stoker.core.native import native_module
from stoker.core.ranges import bounds_of, expand
from stoker.plan.layout import Layout
from stoker.tokens import plain

kernel = native_module("tokens") or plain

VERSION = 1
#: A run is packed by itself. Short ones waste room in their last rows, and long ones take memory.
_RUN_ROWS, _RUN_TOKENS = 2048, 1 << 22
_FEWEST_RUN_ROWS, _FEWEST_RUN_DOCUMENTS = 128, 512

Lengths = NDArray[np.uint32]


@dataclass(frozen=True)
class Packing:
    """The rows of one run. Row r holds the pieces from `bounds[r]` to `bounds[r + 1]`."""

    #: Each piece's document within the run, where in that it starts, and its size.
    documents: Ints
    skips: Ints
    sizes: Ints
    bounds: Ints

    @staticmethod
    def of(lengths: Lengths, length: int, method: str = "best_fit") -> Packing:
        if method == "concat" or not lengths.any():
            return _joined(lengths, length)
        documents, skips, sizes = _pieces(lengths, length)
        rows = kernel.best_fit(sizes, length)
        # NumPy sorts 16-bit numbers by radix, in linear time.
        order = np.argsort(rows.astype(np.uint16) if rows.max() < 1 << 16 else rows, kind="stable")
        return Packing(documents[order], skips[order], sizes[order], bounds_of(np.bincount(rows)))

    def take(self, rows: Ints) -> Packing:
        counts = self.bounds[rows + 1] - self.bounds[rows]
        pieces = expand(self.bounds[rows], counts)
        return Packing(self.documents[pieces], self.skips[pieces], self.sizes[pieces], bounds_of(counts))


def _joined(lengths: Lengths, length: int) -> Packing:
    """The documents end to end, cut wherever a row is full."""
    edges = bounds_of(lengths.astype(np.int64))
    row_edges = np.append(np.arange(0, edges[-1], length), edges[-1])
    cuts = np.union1d(edges, row_edges)
    documents = edges.searchsorted(cuts[:-1], "right") - 1
    return Packing(documents, cuts[:-1] - edges[documents], np.diff(cuts), cuts.searchsorted(row_edges))


def _pieces(lengths: Lengths, length: int) -> tuple[Ints, Ints, Ints]:
    """A document that is longer than a row is cut into full rows and a rest. An empty one has no piece."""
    counts = -(-lengths.astype(np.int64) // length)
    documents = np.repeat(np.arange(len(lengths)), counts)
    skips = expand(np.zeros_like(counts), counts) * length
    return documents, skips, np.minimum(lengths[documents] - skips, length)


@dataclass(frozen=True)
class Runs:
    """All documents, in stored order, divided into runs, and the runs into blocks."""

    lengths: Lengths
    #: The first document and the first packed row of each run, and the first run of each block. Each of the
    #: three ends with the total.
    documents: Ints
    rows: Ints
    blocks: Ints

    @staticmethod
    def of(lengths: Lengths, layout: Layout, length: int, method: str = "best_fit") -> Runs:
        tokens = np.zeros(len(lengths) + 1, np.int64)
        np.cumsum(lengths, dtype=np.int64, out=tokens[1:])
        least = _run_tokens(length, int(tokens[-1]) // max(len(lengths), 1))
        documents, blocks = [0], [0]
        for stop in _block_ends(layout.bounds, tokens[layout.bounds], least):
            first, total = int(tokens[documents[-1]]), int(tokens[stop] - tokens[documents[-1]])
            count = max(total // least, 1)
            cuts = np.unique(np.searchsorted(tokens, first + np.arange(1, count) * (total // count)))
            documents += [*cuts[tokens[cuts] < tokens[stop]].tolist(), stop]
            blocks.append(len(documents) - 1)
        rows = [
            -((tokens[start] - tokens[stop]) // length)
            if method == "concat"
            else kernel.best_fit(_pieces(lengths[start:stop], length)[2], length).max() + 1
            for start, stop in pairwise(documents)
        ]
        firsts = np.arange(len(documents)) if layout.direct else np.array(blocks)
        return Runs(lengths, np.array(documents), bounds_of(np.array(rows, np.int64)), firsts)


def _run_tokens(length: int, mean: int) -> int:
    """Long rows get runs of fewer rows, but those must still offer enough documents to choose from."""
    needed = max(_FEWEST_RUN_ROWS * length, min(_FEWEST_RUN_DOCUMENTS * mean, _RUN_ROWS // 4 * length))
    return min(_RUN_ROWS * length, max(_RUN_TOKENS, needed))


def _block_ends(bounds: Ints, tokens: Ints, least: int) -> list[int]:
    """Joins stored blocks until they hold `least` tokens. A small rest joins the block before it."""
    ends, at = [], 0
    while tokens[at] < tokens[-1]:
        at = int(np.searchsorted(tokens, tokens[at] + least))
        if at == len(tokens) or tokens[-1] - tokens[at] < least // 2:
            at = len(tokens) - 1
        ends.append(int(bounds[at]))
    return ends
