"""Helpers for all shard formats: scanning a file, grouping rows into blocks, and reading byte ranges."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stoker.core.errors import DataError
from stoker.core.keys import Ints
from stoker.core.ranges import bounds_of
from stoker.protocols.source import Grain
from stoker.sources.contents import Contents
from stoker.sources.indexed import IndexedSource
from stoker.storage import Index
from stoker.storage.binary import binary_array, joined
from stoker.table.columns import take_rows

BLOCK_BYTES = 4 << 20
LARGEST_RECORD = 1 << 30

#: Reading through a gap of this size costs less than another call.
_GAP = 4096
#: Values of this size are worth copying one by one into recycled memory. Arrow would take fresh pages.
_LARGE_VALUE = 16 << 10


@dataclass(frozen=True)
class Shard:
    contents: Contents
    index: Index

    @property
    def blocks(self) -> Ints:
        return self.index["blocks"].astype(np.int64)

    @property
    def digest(self) -> str:
        return self.index["digest"]


class ShardSource(IndexedSource[Shard]):
    def grain(self) -> Grain:
        """The index tells where each row lies, so any range of rows can be read by itself."""
        return Grain(BLOCK_BYTES / 16 / self.row_bytes)


class RecordSource(ShardSource):
    """A source of shards whose records have no keys, so that messages name a record by its number."""

    def place(self, row: int) -> str:
        block, within = self.block_of(row)
        part, _, first_row = self.part_of(block)
        return f"{part.contents.file.location}, record {first_row + within}"


class ShardScanner:
    """Scans a shard from front to back, with small reads on a disk and large ones over a network."""

    def __init__(self, contents: Contents, chunks: Iterator[bytes]) -> None:
        self._contents, self._chunks = contents, chunks
        self._held, self._start = b"", 0

    def read(self, start: int, size: int) -> bytes:
        """Returns `size` bytes from `start`, or fewer where the shard ends. `start` must never decrease."""
        at = start - self._start
        if at + size > len(self._held):
            self._refill(start, size)
            at = start - self._start
        return self._held[at : at + size]

    def _refill(self, start: int, size: int) -> None:
        end = self._start + len(self._held)
        if self._contents.verbatim:
            file = self._contents.file
            ahead = 8 << 20 if file.remote else 2048 if start > end + (16 << 10) else 32 << 10
            kept = self._held[start - self._start :]
            self._held, self._start = kept + file.read(start + len(kept), max(size, ahead)), start
            return
        pieces = [self._held[start - self._start :]]
        while end < start + size and (chunk := next(self._chunks, b"")):
            if end + len(chunk) > start:
                pieces.append(chunk[max(start - end, 0) :])
            end += len(chunk)
        self._held, self._start = b"".join(pieces), start


@contextlib.contextmanager
def cursor_on(contents: Contents) -> Iterator[ShardScanner]:
    with contextlib.closing(contents.chunks()) as chunks:
        yield ShardScanner(contents, chunks)
        if not contents.verbatim:
            # Only its end proves a compressed stream whole, and completes the seekable copy.
            for _ in chunks:
                pass


def cut_short(contents: Contents, where: str) -> DataError:
    return DataError(f"{contents.file.location} is cut short: it ends {where}. Copy or write it again.")


def too_large(what: str, size: int) -> DataError:
    return DataError(f"{what} claims {size:,} bytes, which is over the limit of {LARGEST_RECORD >> 30} GiB.")


def blocks_of(sizes: Ints) -> Ints:
    """Groups rows of these byte sizes into blocks, and returns the number of rows in each block."""
    counts = np.unique(bounds_of(sizes)[:-1] // BLOCK_BYTES, return_counts=True)[1]
    return counts.astype("<i8")


def compact(numbers: Any) -> NDArray[Any]:
    """Returns non-negative numbers in the narrowest type that holds them."""
    numbers = np.asarray(numbers, np.int64)
    return numbers.astype(np.min_scalar_type(numbers.max(initial=0)).newbyteorder("<"))


def fetch(contents: Contents, starts: Ints, sizes: Ints) -> tuple[NDArray[np.uint8], Ints]:
    """Reads ranges into one buffer, and returns it with each range's offset. Near ranges share a read."""
    if not len(starts):
        return np.zeros(0, np.uint8), starts
    order = np.argsort(starts, kind="stable")
    sorted_starts = starts[order]
    reach = np.maximum.accumulate(sorted_starts + sizes[order])
    firsts = np.flatnonzero(np.append(True, sorted_starts[1:] > reach[:-1] + _GAP))
    run_starts = sorted_starts[firsts]
    run_sizes = reach[np.append(firsts[1:], len(reach)) - 1] - run_starts
    runs = np.searchsorted(run_starts, starts, "right") - 1
    return contents.read_ranges(run_starts, run_sizes), bounds_of(run_sizes)[runs] + starts - run_starts[runs]


def cut_out(data: NDArray[np.uint8], starts: Ints, sizes: Ints) -> pa.Array:
    """Returns ranges of `data` as an Arrow binary array. Two ranges must be equal or not overlap."""
    if sizes.sum() > _LARGE_VALUE * len(sizes):
        values = [
            data[start : start + size] for start, size in zip(starts.tolist(), sizes.tolist(), strict=True)
        ]
        return binary_array(joined(values), bounds_of(sizes))
    distinct, firsts, which = np.unique(starts, return_index=True, return_inverse=True)
    # Every other value of this array is a gap.
    offsets = np.append(0, np.stack([distinct, distinct + sizes[firsts]], 1))
    return take_rows(binary_array(data, offsets), 2 * which + 1)
