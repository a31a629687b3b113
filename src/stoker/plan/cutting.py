"""Cuts a sequence of rows into batches by their values: one group in each, or a budget of tokens."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.core.keys import Ints, keys_for
from stoker.core.ranges import bounds_of, expand
from stoker.plan.batches import Batching
from stoker.plan.buckets import MOST_POOL_BATCHES
from stoker.plan.layout import split_evenly


@dataclass(frozen=True)
class Batches:
    """Batch i holds the `sizes[i]` places of the sequence that are listed from `places[starts[i]]` on."""

    places: Ints
    starts: Ints
    sizes: Ints
    #: The window in which each is completed.
    windows: Ints

    def __len__(self) -> int:
        return len(self.sizes)

    def take(self, which: Ints | slice | NDArray[np.bool_]) -> Batches:
        return Batches(self.places, self.starts[which], self.sizes[which], self.windows[which])

    def listed(self) -> Ints:
        """Returns the places of all batches, one batch after another."""
        return self.places[expand(self.starts, self.sizes)]

    def halved(self, wanted: int) -> Batches:
        """Halves the last batches until there are `wanted`, or until each has a single row."""
        batches = self
        while len(batches) < wanted and len(able := np.flatnonzero(batches.sizes > 1)):
            able = able[len(batches) - wanted :]
            halves, firsts = batches.sizes[able] // 2, able + np.arange(len(able))
            batches = batches.take(np.insert(np.arange(len(batches)), able, able))
            batches.sizes[firsts] -= halves
            batches.starts[firsts + 1] += batches.sizes[firsts]
            batches.sizes[firsts + 1] = halves
        return batches


def cut(
    edges: Ints,
    groups: NDArray[Any] | None,
    lengths: NDArray[Any] | None,
    batching: Batching,
    key: int | None,
) -> Batches:
    """Cuts a sequence whose windows start at `edges`. A `key` shuffles batches that were sorted by length.

    A group's rows wait until they fill a batch, which then stands where its last row did. With `lengths`,
    each pool of batches is sorted by them. Under `max_tokens` nothing waits beyond the end of its pool.
    """
    total, size = int(edges[-1]), batching.batch_size
    places = np.arange(total) if groups is None else np.argsort(groups, kind="stable")
    runs = np.array([0, total]) if groups is None else runs_of(groups[places])
    pools = edges
    if lengths is not None:
        usual = int(most_rows(np.array([lengths.mean()]), batching)[0])
        pools = bounds_of(split_evenly(np.diff(edges), MOST_POOL_BATCHES * usual))
    if batching.max_tokens is None:
        counts = -(-np.diff(runs) // size)
        starts = np.repeat(runs[:-1], counts) + size * expand(np.zeros_like(counts), counts)
        bounds = np.append(starts, total)
        lasts = places[bounds[1:] - 1]
        pool = np.searchsorted(pools, lasts, side="right") - 1
        if lengths is not None:
            _sort_within(np.union1d(runs, bounds[runs_of(pool)]), places, lengths)
    else:
        assert lengths is not None
        pool = np.repeat(np.arange(len(pools) - 1, dtype=np.int32), np.diff(pools))[places]
        pieces = np.union1d(runs, runs_of(pool))
        _sort_within(pieces, places, lengths)
        bounds = _within_budget(pieces, places, lengths, batching)
        pool = pool[bounds[:-1]]
    if lengths is None:
        order = np.argsort(lasts)
    else:
        ties = np.arange(len(pool))
        order = np.lexsort((ties if key is None else keys_for(key, ties), pool))
    windows = np.searchsorted(edges, pools[pool], side="right") - 1
    return Batches(places, bounds[:-1], np.diff(bounds), windows).take(order)


def most_rows(longest: NDArray[Any], batching: Batching) -> Ints:
    """Returns how many rows a batch may have, for each length of its longest row."""
    if batching.max_tokens is None:
        return np.full(len(longest), batching.batch_size)
    least = batching.max_tokens / (batching.batch_size + 1)
    fitting = batching.max_tokens // np.maximum(longest.astype(np.float64), least)
    return np.clip(fitting, 1, batching.batch_size).astype(np.int64)


def runs_of(values: NDArray[Any]) -> Ints:
    """Returns where each run of equal values starts, followed by where the last one ends."""
    return np.concatenate([[0], np.flatnonzero(values[1:] != values[:-1]) + 1, [len(values)]])


def _sort_within(pieces: Ints, places: Ints, lengths: NDArray[Any]) -> None:
    # A piece fits the processor's cache, so this loop is quicker than one sort of everything.
    for start, stop in pairwise(pieces.tolist()):
        own = places[start:stop]
        own[:] = own[np.argsort(lengths[own], kind="stable")]


def _within_budget(pieces: Ints, places: Ints, lengths: NDArray[Any], batching: Batching) -> Ints:
    """Returns the bounds of batches that are cut from the long end of each piece, in all pieces at once."""
    firsts, ends, bounds = pieces[:-1], pieces[1:], [pieces[:1]]
    while len(ends):
        bounds.append(ends)
        ends = ends - most_rows(lengths[places[ends - 1]], batching)
        firsts, ends = firsts[ends > firsts], ends[ends > firsts]
    return np.sort(np.concatenate(bounds))
