"""Reads a part of a Parquet row group by decoding only the pages that hold it."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from stoker.core.buffers import read_buffers
from stoker.core.keys import Ints
from stoker.core.native import native_module
from stoker.core.ranges import bounds_of
from stoker.protocols.source import Grain
from stoker.sources.tables.arrays import chunks_of, pick
from stoker.sources.tables.parquet_groups import RowGroup
from stoker.sources.tables.parquet_pages import Pages, common_entries, walk
from stoker.table.columns import Columns, arrow_numbers, size_in_bytes

_rows_kernel = native_module("rows")

#: Rows that lie further apart than this belong to different runs.
_GAP = 1024
#: A column whose entries are further apart than this, once decoded, is left to pyarrow's streaming reader.
MOST_PAGE_BYTES = 32 << 20
#: Each run may decode ahead into this share of the room that is left for cursors.
_AHEAD_SHARE = 1 / 16
#: `grain` looks at this many of a row group's largest columns, and at this many pages of each.
_SAMPLED_COLUMNS, _SAMPLED_PAGES = 256, 24
#: With less in a run, or of each column in a read, Python costs more than the decoding does.
_LEAST_RUN_BYTES, _LEAST_COLUMN_BYTES = 64 << 10, 128 << 10
#: A page's entry takes about this much memory, as Python's integers.
_ENTRY_BYTES = 120
#: What is left among the cursors counts as at least this much, so that they stay few enough to search.
_LEAST_KEPT_BYTES = 128 << 10


class _Segment(NamedTuple):
    """Consecutive decoded rows of one column."""

    start: int
    values: Any

    @property
    def stop(self) -> int:
        return self.start + len(self.values)


class PartReader:
    """Lives for one read. The next read of the row group goes on from what it leaves among the cursors.

    That is the entries that it has found, and for each run of rows the rest of its last pages. Either may
    have been dropped for lack of room, which costs only time.
    """

    def __init__(self, group: RowGroup, owner: object, key: Hashable) -> None:
        self._group, self._owner, self._key = group, owner, key
        self._cursors = read_buffers.pool.cursors
        self._pages: dict[str, list[Pages]] = self._cursors.take(owner, (key, "pages"), 0) or {}

    def read(
        self, rows: Ints, row_bytes: dict[str, float], conform: Callable[[Columns], Columns], form: Hashable
    ) -> Columns:
        """Returns the columns that `row_bytes` names at ascending `rows`. It leaves out those of huge pages.

        `conform` converts what is decoded. Reads share decoded rows only if their `form` is equal, so it
        must tell apart reads that decode or convert in different ways.
        """
        firsts = np.flatnonzero(np.diff(rows, prepend=-_GAP - 1) > _GAP)
        starts, stops = rows[firsts], np.append(rows[firsts[1:] - 1], rows[-1]) + 1
        runs, key = (
            list(zip(starts.tolist(), stops.tolist(), strict=True)),
            (self._key, "rests", form, *row_bytes),
        )
        gaps = list(zip(stops.tolist(), [*starts[1:].tolist(), self._group.rows], strict=True))
        held = self._cursors.take(self._owner, key, runs[-1][0]) or {name: [] for name in row_bytes}
        found, rests = {}, {name: list[_Segment]() for name in row_bytes}
        for name, segments in self._segments(runs, held, row_bytes, conform):
            found[name] = joined([part.values for run in runs for part in _parts(segments, *run)])
            if parts := [part for gap in gaps for part in _parts(segments, *gap)]:
                copy = joined([part.values for part in parts])
                rests[name] = _laid_out(copy, [(part.start, part.stop) for part in parts])
        if runs[0][1] < self._group.rows:
            entries = sum(len(one.rows) for leaves in self._pages.values() for one in leaves)
            size = max(entries * _ENTRY_BYTES, _LEAST_KEPT_BYTES)
            self._cursors.keep(self._owner, (self._key, "pages"), 0, self._pages, size)
        if size := sum(size_in_bytes(part.values) for parts in rests.values() for part in parts):
            self._cursors.keep(self._owner, key, runs[0][1], rests, max(size, _LEAST_KEPT_BYTES))
        if (stops - starts).sum() == len(rows):
            return found
        places = rows - np.repeat(starts - bounds_of(stops - starts)[:-1], np.diff(firsts, append=len(rows)))
        return {name: pick(column, places) for name, column in found.items()}

    def _segments(
        self,
        runs: list[tuple[int, int]],
        held: dict[str, list[_Segment]],
        row_bytes: dict[str, float],
        conform: Callable[[Columns], Columns],
    ) -> Iterator[tuple[str, list[_Segment]]]:
        """Yields each column with segments that cover the runs: those that were held, and new ones."""
        ranges = self._ranges(runs, held, row_bytes)
        counts = {name: sum(stop - start for start, stop in own) for name, own in ranges.items()}
        for names in self._group.in_batches(list(ranges), lambda name: counts[name] * row_bytes[name]):
            pages = {n: [one.select(ranges[n]) for one in self._pages[n]] for n in names if counts[n]}
            decoded: Any = conform(self._group.decode_pages(pages, counts)) if pages else {}
            for name in names:
                segments = held.pop(name) + _laid_out(decoded.get(name), ranges[name])
                yield name, sorted(segments, key=lambda segment: segment.start)

    def _ranges(
        self, runs: list[tuple[int, int]], held: dict[str, list[_Segment]], row_bytes: dict[str, float]
    ) -> dict[str, list[tuple[int, int]]]:
        """Returns for each column the ranges of rows to decode, each from one entry to another."""
        group, room = self._group, max(self._cursors.most_bytes - self._cursors.nbytes, 0)
        ahead = int(_AHEAD_SHARE * room / sum(row_bytes.values()))
        self._walk(dict.fromkeys(row_bytes, runs[-1][1]))
        # Each read of a dictionary-encoded page needs the whole dictionary, so it pays to decode further.
        further = {
            name: min(ahead, int(leaves[0].dictionary_bytes / size))
            for name, size in row_bytes.items()
            if len(leaves := self._pages[name]) == 1 and leaves[0].uses_dictionary(runs[0][1] - 1)
        }
        self._walk({name: min(runs[-1][1] + rows, group.rows) for name, rows in further.items()})
        ranges = {}
        for name, size in row_bytes.items():
            leaves, merged = self._pages[name], list[tuple[int, int]]()
            entries = common_entries(leaves)
            for start, stop in runs:
                start += sum(len(part.values) for part in _parts(held[name], start, stop))
                if start == stop:
                    continue
                if name in further and leaves[0].uses_dictionary(stop - 1):
                    stop = max(stop, entries[bisect_right(entries, stop + further[name]) - 1])
                low, high = entries[bisect_right(entries, start) - 1], entries[bisect_left(entries, stop)]
                if max(start - low, high - stop) * size > MOST_PAGE_BYTES:
                    break
                if merged and low <= merged[-1][1]:
                    low, high = merged[-1][0], max(high, merged.pop()[1])
                merged.append((low, high))
            else:
                ranges[name] = merged
        return ranges

    def _walk(self, targets: dict[str, int], most_pages: float = np.inf) -> None:
        group, wanted = self._group, dict[Pages, int]()
        for name, row in targets.items():
            if name not in self._pages:
                leaves = group.columns.leaves[name]
                self._pages[name] = [Pages(group.chunks[leaf.number], leaf, group.rows) for leaf in leaves]
            # The leaves of one column may have no entry in common before its end.
            wanted |= dict.fromkeys(self._pages[name], row if len(self._pages[name]) == 1 else group.rows)
        walk(group.file, wanted, most_pages)

    def grain(self, row_bytes: dict[str, float]) -> Grain:
        """Works out from the first pages of the largest columns how finely such row groups may be cut."""
        group, total = self._group, sum(row_bytes.values())
        names = sorted(row_bytes, key=row_bytes.__getitem__, reverse=True)[:_SAMPLED_COLUMNS]
        self._walk(dict.fromkeys(names, group.rows), _SAMPLED_PAGES)
        page_bytes = dictionary_bytes = 0.0
        for name in names:
            leaves = self._pages[name]
            entries = common_entries(leaves)
            page = (entries[-1] / (len(entries) - 1) if len(entries) > 1 else group.rows) * row_bytes[name]
            if page > MOST_PAGE_BYTES:
                return Grain(0, seeks=False)
            page_bytes += page
            for one in leaves:
                # Writers give up on a dictionary that has grown large, so only the first pages may need it.
                plain = (row for row in one.rows[:-1] if not one.uses_dictionary(row))
                dictionary_bytes += one.dictionary_bytes * next(plain, group.rows) / group.rows
        sampled = sum(row_bytes[name] for name in names)
        # A place in a column holds half a page on average, and all places must fit among the open cursors.
        piece = max(0.75 * page_bytes / sampled, _LEAST_RUN_BYTES / total)
        return Grain(piece, max(dictionary_bytes, len(names) * _LEAST_COLUMN_BYTES) / sampled)


def covered_rows(rows: Ints) -> Ints:
    """Returns for each of ascending `rows` how many rows it takes to decode up to it, with the short gaps."""
    steps = np.diff(rows, prepend=rows[0] - 1)
    return np.cumsum(np.minimum(steps, _GAP))


def _laid_out(values: Any, ranges: Sequence[tuple[int, int]]) -> list[_Segment]:
    """Returns the segments of some ranges of rows, whose `values` lie end to end."""
    ends = accumulate(stop - start for start, stop in ranges)
    return [_Segment(a, values[end - (b - a) : end]) for (a, b), end in zip(ranges, ends, strict=True)]


def _parts(segments: Sequence[_Segment], start: int, stop: int) -> list[_Segment]:
    """Returns the rows from `start` to `stop`, or to the first that none of the sorted segments holds."""
    parts = []
    for first, values in segments:
        if first > start or start == stop:
            break
        if start < first + len(values):
            parts.append(_Segment(start, values[start - first : stop - first]))
            start = parts[-1].stop
    return parts


def joined(parts: Sequence[Any]) -> Any:
    """Copies parts of a column into one. The kernel gives NumPy arrays for those without nulls."""
    if not all(isinstance(part, np.ndarray) for part in parts):
        arrays = (arrow_numbers(part) if isinstance(part, np.ndarray) else part for part in parts)
        return pa.concat_arrays([chunk for array in arrays for chunk in chunks_of(array)])
    out = read_buffers.empty((sum(map(len, parts)),), parts[0].dtype)
    if _rows_kernel is None:
        return np.concatenate(parts, out=out)
    # NumPy would give up the GIL, and wait to get it back, once for each part.
    _rows_kernel.concatenate([part.view(np.uint8) for part in parts], out.view(np.uint8))
    return out
