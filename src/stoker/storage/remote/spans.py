"""Arithmetic on spans of a file. A span is a start and an end; lists of them ascend and do not touch."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Iterator

import numpy as np

from stoker.core.keys import Ints
from stoker.core.ranges import bounds_of
from stoker.storage.binary import Bytes, allocate

Span = tuple[int, int]

#: A gap no larger than a request's own headers, or a tar member's, is always fetched.
_FREE_GAP = 2048
#: Larger gaps are fetched, smallest first, while they add at most this share to the bytes wanted.
_WASTE = 0.04
#: Longer spans are cut, since one connection is slower than a network.
_LONGEST = 8 << 20


class Gathering:
    """Collects ranges from pieces of a file, which may come in any order, overlap, and from many threads."""

    def __init__(self, starts: Ints, lengths: Ints, out: Bytes) -> None:
        self._starts, self._lengths, self._out = starts[lengths > 0], lengths[lengths > 0], out
        order = np.argsort(self._starts, kind="stable")
        firsts, reach = self._starts[order], np.maximum.accumulate((self._starts + self._lengths)[order])
        apart = firsts[1:] > reach[:-1]
        firsts, ends = firsts[np.r_[True, apart]], reach[np.r_[apart, True]]
        self.spans: list[Span] = list(zip(firsts.tolist(), ends.tolist(), strict=True))
        self._ends: list[int] = ends.tolist()
        self._shifts = bounds_of(ends - firsts)[:-1] - firsts
        in_order = (self._starts[1:] >= (self._starts + self._lengths)[:-1]).all()
        self._flat = out if in_order else allocate(int((ends - firsts).sum()))

    def put(self, start: int, piece: Bytes) -> None:
        end = start + len(piece)
        for at in range(bisect.bisect_right(self._ends, start), len(self.spans)):
            first, last = max(self.spans[at][0], start), min(self.spans[at][1], end)
            if first >= last:
                break
            shift = self._shifts[at]
            self._flat[first + shift : last + shift] = piece[first - start : last - start]

    def finish(self) -> None:
        if self._flat is not self._out:
            places = self._starts + self._shifts[np.searchsorted(self._ends, self._starts, side="right")]
            pieces = [self._flat[at : at + length] for at, length in zip(places, self._lengths, strict=True)]
            np.concatenate(pieces, out=self._out)


def requests_for(spans: list[Span]) -> list[Span]:
    """Few requests that cover the spans and little else."""
    if not spans:
        return []
    starts, ends = np.array(spans, np.int64).T
    gaps = starts[1:] - ends[:-1]
    order = np.argsort(gaps, kind="stable")
    apart = gaps > _FREE_GAP
    apart[order[np.cumsum(gaps[order]) <= _WASTE * (ends - starts).sum()]] = False
    merged = zip(starts[np.r_[True, apart]].tolist(), ends[np.r_[apart, True]].tolist(), strict=True)
    return [(at, min(at + _LONGEST, end)) for start, end in merged for at in range(start, end, _LONGEST)]


def without(spans: Iterable[Span], held: Iterable[Span]) -> Iterator[Span]:
    """The parts of `spans` that lie in none of `held`, which may overlap."""
    rest = sorted(held, reverse=True)
    reach = 0
    for start, end in spans:
        start = max(start, reach)
        while rest and rest[-1][0] < end:
            first, last = rest.pop()
            if first > start:
                yield start, first
            reach = max(reach, last)
            start = max(start, reach)
        if start < end:
            yield start, end
