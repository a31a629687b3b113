"""What the sources that read a table from files have in common."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stoker.core.buffers import read_buffers
from stoker.core.errors import DataError, StokerError, describe, is_shortage, printable
from stoker.core.keys import Ints, digest
from stoker.core.ranges import bounds_of
from stoker.plan.layout import split_evenly
from stoker.protocols.source import Grain, Source
from stoker.sources.file_rows import FileRows
from stoker.sources.suffixes import is_bare
from stoker.sources.tables.arrays import evenly_spaced, fixed_size, groups_of
from stoker.sources.tables.cursors import Cursors
from stoker.storage import File, Listing, parallel_map, release

#: From this size on, a row is worth a read of its own.
DIRECT_ROW_BYTES = 8 << 10
#: Shorter ranges cost more in requests and in Python than in bytes.
_LEAST_RANGE_BYTES = 128 << 10
#: What an open decoder holds for one column, with room to spare.
_STREAM_BYTES = 6 << 20
#: Runs of equal or null values take almost no room, so a file may have more rows than bits, up to here.
_MOST_ROWS_A_BYTE, _MOST_ENCODED_ROWS = 1 << 20, 1 << 36


class DamageError(DataError):
    """The bytes arrived, and are not what the format says. Unlike a failed read, it would happen anywhere."""


class TableSource(Source):
    """A source that knows the size of each column."""

    _sizes: Mapping[str, float]

    def _set_sizes(self, sizes: Mapping[str, float]) -> None:
        self._sizes = sizes
        #: The columns whose values differ in size.
        self._varying = frozenset(field.name for field in self.schema if fixed_size(field.type) is None)
        self.row_bytes = self.bytes_per_row(self.schema.names)

    def bytes_per_row(self, columns: Sequence[str]) -> float:
        return max(sum(self._sizes[name] for name in columns), 1.0)

    def _grain_of_ranges(self) -> Grain:
        """Returns the grain of a format that reads any range of rows, at some cost for each column."""
        return Grain(max(_LEAST_RANGE_BYTES, len(self.schema) << 15) / self.row_bytes)

    def _grain_of_streams(self) -> Grain:
        """Returns the grain of blocks that are read from their start, by a decoder for each column."""
        return Grain(_STREAM_BYTES * (len(self.schema) + 2) / self.row_bytes, seeks=False)

    def _relative_row_bytes(self, stored: Mapping[str, NDArray[Any]]) -> NDArray[np.float64] | None:
        """Computes `block_row_bytes` from the bytes that each block stores of each varying column."""
        if not stored or not self.blocks.any():
            return None
        sizes = np.full(
            len(self.blocks), sum(self._sizes[name] for name in self._sizes if name not in stored)
        )
        for name, by_block in stored.items():
            # Encoded or compressed values are larger once read, by the factor that sampling found.
            growth = max(self._sizes[name] * self.blocks.sum() / max(by_block.sum(), 1), 1)
            sizes = sizes + growth * by_block / self.blocks
        return sizes / self.row_bytes


class FileTableSource(TableSource):
    """The rows of several files, one file after another."""

    def __init__(self, name: str, files: Sequence[File], rows: Sequence[int]) -> None:
        self.name = name
        self._files = list(files)
        self._file_starts = bounds_of(np.array(rows, np.int64))
        self.file_rows = FileRows(self._files, self._file_starts)
        self._cursors = Cursors()

    def place(self, row: int) -> str:
        index = int(locate(self._file_starts, np.array([row]))[0])
        return f"{self._files[index].location}, row {row - self._file_starts[index]}"

    def cache_key(self) -> str:
        return digest(self.fingerprint, [file.cache_key for file in self._files])

    def release(self) -> None:
        self._cursors.clear()
        release(self._files[0].options)


def check_row_count(file: File, rows: int) -> None:
    """Refuses a number of rows that the file cannot plausibly hold, before anything is planned for them."""
    most = max(min(file.size * _MOST_ROWS_A_BYTE, _MOST_ENCODED_ROWS), 8 * file.size)
    if rows > most:
        raise DataError(
            f"{file.location} claims {rows:,} rows, and a file of {file.size:,} bytes may hold at most "
            f"{most:,}. It is probably damaged. Copy or write it again."
        )


def locate(starts: Ints, rows: Ints) -> Ints:
    """The part that each row lies in, given where the parts start. Empty parts are never named."""
    return np.searchsorted(starts, rows, "right") - 1


def cut_range(starts: Ints, first: int, stop: int) -> tuple[Ints, Ints, Ints]:
    """The parts that a range of rows touches, where it starts in each, and how many rows it has there."""
    low, high = locate(starts, np.array([first, stop - 1])).tolist()
    edges = np.clip(starts[low : high + 2], first, stop)
    return np.arange(low, high + 1), edges[:-1] - starts[low : high + 1], np.diff(edges)


def even_blocks(rows: int, most: float) -> Ints:
    """`rows` cut into the fewest equal blocks of at most `most` rows."""
    return split_evenly(np.array([rows], np.int64), max(int(most), 1))


def files_with_data(listing: Listing, recognise: Callable[[bytes], bool]) -> list[File]:
    """All but the empty files, and the files without a suffix that do not start as the format does."""

    def holds_data(file: File) -> bool:
        if not file.size:
            return False
        return len(listing) == 1 or not is_bare(file.name) or recognise(file.read(0, 8))

    files = listing.files()
    wanted = parallel_map(holds_data, files, listing.threads)
    return [file for file, keep in zip(files, wanted, strict=True) if keep]


def sample_digest(file: File) -> str:
    """Tells files of one size apart by a few pieces of each."""
    piece = min(file.size, 512)
    starts = evenly_spaced(file.size - piece + 1, 8)
    return digest(file.size, file.read_ranges(starts, np.full(len(starts), piece)))


#: The words in pyarrow's errors for the LIST and MAP annotations of a Parquet schema.
_BAD_ANNOTATION = re.compile("annotated|Key-value (map )?node")


@contextmanager
def decoding(place: str, what: str) -> Iterator[None]:
    """Turns whatever a decoder raises into an error that names the place."""
    try:
        yield
    except StokerError:
        raise
    except Exception as error:
        # pyarrow reports damage as an OSError too, but without a number.
        if (isinstance(error, OSError) and error.errno) or is_shortage(error):
            raise DataError(f"{place}: {describe(error)}") from error
        cause = printable(str(error).strip().rstrip(".") or type(error).__name__)
        if isinstance(error, pa.ArrowNotImplementedError | NotImplementedError):
            raise DamageError(f"{place}: this {what} cannot be read ({cause}). Write it again.") from error
        if isinstance(error, pa.ArrowInvalid) and _BAD_ANNOTATION.search(cause):
            raise DamageError(
                f"{place}: its schema declares a map or list in a way that the format does not allow "
                f"({cause}). Another copy will not help. Write it with another program, or without that "
                "column."
            ) from error
        raise DamageError(
            f"{place}: damaged, cut short or not {what} ({cause}). Copy or write it again."
        ) from error


def read_scattered(files: Sequence[File], which: Ints, starts: Ints, lengths: Ints) -> NDArray[np.uint8]:
    """Ranges of several files, end to end in the order given. They must lie within their files."""
    if (which == which[0]).all():
        return files[which[0]].read_ranges(starts, lengths)
    offsets = bounds_of(lengths)
    out = read_buffers.empty((int(offsets[-1]),), np.uint8)

    if not any(files[index].remote for index in set(which.tolist())):
        # Straight into place: a buffer and a copy for each file would cost more than the reading.
        firsts = np.flatnonzero(np.diff(which, prepend=-1)).tolist()
        for first, stop in pairwise([*firsts, len(which)]):
            file, part = files[which[first]], out[offsets[first] : offsets[stop]]
            file.read_into(starts[first:stop], lengths[first:stop], part)
        return out

    def fill(group: tuple[int, Ints]) -> None:
        index, at = group
        data, used = files[index].read_ranges(starts[at], lengths[at]), 0
        for offset, length in zip(offsets[at].tolist(), lengths[at].tolist(), strict=True):
            out[offset : offset + length] = data[used : used + length]
            used += length

    parallel_map(fill, groups_of(which))
    return out
