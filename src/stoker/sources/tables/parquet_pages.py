"""Finds the pages of a Parquet column at which a read can start, by walking from one page header to the next.

Most files have no page index, and a page of lists does not say how many rows it holds, so those are counted.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from stoker.sources.tables.native import Chunk
from stoker.sources.tables.parquet_footers import LeafColumn, walker
from stoker.storage import File
from stoker.storage.binary import Bytes

# The numbers of parquet.thrift.
_DATA_PAGE, _DICTIONARY_PAGE, _DATA_PAGE_V2 = 0, 2, 3
_RLE, _DICTIONARY_ENCODINGS = 3, (2, 8)
_UNCOMPRESSED, _SNAPPY = 0, 1
_CODECS = {_SNAPPY: "snappy", 2: "gzip", 4: "brotli", 6: "zstd", 7: "lz4_raw"}
#: It holds most headers. One with long statistics is read again, with more.
_HEADER_BYTES = 512
#: Pages count as equally long if they differ by this many bytes at most.
_SLACK, _MOST_GUESSES = 32, 64
#: From a store, pages that are small or needed whole are read about this much at a time.
_REMOTE_BYTES, _SMALL_PAGE_BYTES, _USUAL_PAGE_ROWS = 2 << 20, 64 << 10, 20_000


class Header(NamedTuple):
    """The fields of a PageHeader, and of the struct inside it that describes a data page."""

    length: int
    type: int
    uncompressed_size: int
    size: int
    values: int
    #: In a data page of version 1: the encodings of its values, its definitions and its repetitions.
    #: In version 2 the last of the three is the encoding of its values.
    encodings: tuple[int, ...]


class Selection(NamedTuple):
    """Some pages of a chunk, which make a valid chunk when they are laid end to end."""

    starts: list[int]
    lengths: list[int]
    values: int


class Pages:
    """What is known so far of one chunk's entries. An entry is a page that starts with a new row."""

    def __init__(self, chunk: Chunk, leaf: LeafColumn, rows: int) -> None:
        self._chunk, self._leaf, self._all_rows = chunk, leaf, rows
        #: For each entry: its first row, its place in the file, and the values before it. The end is one too.
        self.rows, self._places, self._values = list[int](), list[int](), list[int]()
        #: The dictionary's place and length, and the place after the last page that refers to it.
        self._dictionary, self._encoded_until = (0, 0), 0
        self._at, self._row, self._value = chunk.start, 0, 0
        self._wanted, self._can_count = _HEADER_BYTES, True
        #: The length of the last page, and how many before it in a row were about as long.
        self._stride = self._streak = 0
        #: How many pages it has gone past.
        self.passed = 0

    @property
    def dictionary_bytes(self) -> int:
        return self._dictionary[1]

    def reaches(self, row: int) -> bool:
        """Whether an entry at or after this row is known."""
        return bool(self.rows) and self.rows[-1] >= row

    def uses_dictionary(self, row: int) -> bool:
        return self._places[bisect_right(self.rows, row) - 1] < self._encoded_until

    def next_ranges(self, *, remote: bool) -> list[tuple[int, int]]:
        """Returns the starts and the lengths of the bytes to read next, in as few round trips as may be."""
        end, length = self._chunk.start + self._chunk.length, self._wanted
        has_small_pages = self._chunk.length * _USUAL_PAGE_ROWS <= _SMALL_PAGE_BYTES * self._all_rows
        if remote and (has_small_pages or length >= self._stride > 0):
            return [(self._at, min(length + _REMOTE_BYTES, end - self._at))]
        # Pages of numbers are often equally long, so the places of the next headers can be guessed.
        guesses = min(2 * self._streak, _MOST_GUESSES) if 4 * length < self._stride else 0
        starts = (self._at + n * (self._stride - _SLACK) for n in range(guesses + 1))
        return [(at, min(length + 2 * n * _SLACK, end - at)) for n, at in enumerate(starts) if at < end]

    def part_of(self, start: int, data: Bytes) -> Bytes | None:
        """Returns what `advance` needs, if that lies in `data`, which was read from `start`."""
        wanted = min(self._wanted, self._chunk.start + self._chunk.length - self._at)
        if self.reaches(self._all_rows) or not 0 <= self._at - start <= len(data) - wanted:
            return None
        return data[self._at - start :][:wanted]

    def advance(self, data: Bytes) -> None:
        """Passes one page, or else asks for more of its bytes."""
        more_can_come = len(data) < self._chunk.start + self._chunk.length - self._at
        try:
            fields = walker().read_page_header(data)
        except (ValueError, IndexError):
            if not more_can_come:
                raise ValueError("a page's header is not valid, or its last pages are missing") from None
            self._wanted *= 8
            return
        header = Header._make([*fields[:5], tuple(fields[5:])])
        end = self._at + header.length + header.size
        if min(header.size, header.values) < 0 or end > self._chunk.start + self._chunk.length:
            raise ValueError("a page has an impossible size")
        if header.type == _DICTIONARY_PAGE:
            self._dictionary = self._at, end - self._at
        elif header.type in (_DATA_PAGE, _DATA_PAGE_V2):
            if (counted := self._count(header, data[header.length :][: header.size])) is None:
                return
            if counted[1] or not self.rows:
                self._add_entry()
            if header.encodings[0 if header.type == _DATA_PAGE else 2] in _DICTIONARY_ENCODINGS:
                self._encoded_until = end
            self._row, self._value = self._row + counted[0], self._value + header.values
        self._streak = self._streak + 1 if abs(end - self._at - self._stride) <= _SLACK else 0
        self._at, self._stride, self.passed = end, end - self._at, self.passed + 1
        if self._value >= self._chunk.values:
            self._finish()

    def _count(self, header: Header, body: Bytes) -> tuple[int, bool] | None:
        """Returns a page's rows and whether it starts with a new one, or None if it needs more of `body`."""
        if not self._leaf.repetition or not header.values:
            return header.values, bool(header.values)
        codec, is_whole = self._chunk.codec, len(body) == header.size
        if header.type == _DATA_PAGE_V2:
            # Its levels are not compressed, and have no length before them. Some writers miscount its rows.
            body, codec = np.append(np.array([len(body)], "<u4").view(np.uint8), body), _UNCOMPRESSED
        elif header.encodings[2] != _RLE or codec not in (_UNCOMPRESSED, *_CODECS):
            self._can_count = False
        if not self._can_count:
            return 0, False
        # The levels come first in a page, and the kernel decompresses no more of Snappy than those.
        if codec != _UNCOMPRESSED and (codec != _SNAPPY or not walker().READS_SNAPPY):
            if not is_whole:
                self._wanted = header.length + header.size * 33 // 32
                return None
            plain = pa.decompress(pa.py_buffer(body), header.uncompressed_size, _CODECS[codec])
            body, codec = np.frombuffer(plain, np.uint8), _UNCOMPRESSED
        try:
            width = self._leaf.repetition.bit_length()
            return walker().count_rows(body, codec == _SNAPPY, width, header.values)
        except (ValueError, IndexError):
            if is_whole:
                raise ValueError("a page's repetition levels are not valid") from None
        self._wanted *= 3
        return None

    def _add_entry(self) -> None:
        self.rows.append(self._row)
        self._places.append(self._at)
        self._values.append(self._value)

    def _finish(self) -> None:
        if self._can_count and (self._row, self._value) != (self._all_rows, self._chunk.values):
            raise ValueError(f"its pages hold {self._row:,} rows, and it declares {self._all_rows:,}")
        self._row = self._all_rows
        self._add_entry()

    def select(self, ranges: Sequence[tuple[int, int]]) -> Selection:
        """Returns the pages of some ranges of rows, each from one entry to another."""
        pairs = [(bisect_left(self.rows, start), bisect_left(self.rows, stop)) for start, stop in ranges]
        parts = [(self._places[a], self._places[b] - self._places[a]) for a, b in pairs]
        if parts[0][0] < self._encoded_until:
            parts.insert(0, self._dictionary)
        starts, lengths = map(list, zip(*parts, strict=True))
        return Selection(starts, lengths, sum(self._values[b] - self._values[a] for a, b in pairs))


def walk(file: File, targets: Mapping[Pages, int], most_pages: float = np.inf) -> None:
    """Goes on in each chunk until it has an entry at or after its target row. All share each request."""
    while behind := [one for one, row in targets.items() if not one.reaches(row) and one.passed < most_pages]:
        reads = [(one, *place) for one in behind for place in one.next_ranges(remote=file.remote)]
        _, starts, lengths = zip(*reads, strict=True)
        data, at = file.read_ranges(starts, lengths), 0
        for one, start, length in reads:
            own = data[at : (at := at + length)]
            # It goes past its target as far as these bytes reach, or a later walk would read them again.
            while one.passed < most_pages and (part := one.part_of(start, own)) is not None:
                one.advance(part)


def common_entries(leaves: Iterable[Pages]) -> list[int]:
    """Returns the rows at which every leaf of a column has an entry."""
    first, *others = (one.rows for one in leaves)
    return sorted(set(first).intersection(*others)) if others else first
