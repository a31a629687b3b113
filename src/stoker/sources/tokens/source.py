"""Token files as rows: stretches of one length, or Megatron's documents."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa

from stoker.core.buffers import read_buffers
from stoker.core.keys import Ints, digest
from stoker.core.ranges import bounds_of
from stoker.protocols.source import Grain, Stored
from stoker.sources.tables.files import DIRECT_ROW_BYTES, FileTableSource, even_blocks, locate, read_scattered
from stoker.sources.tokens.headers import TokenFile
from stoker.table.flat import Flat

COLUMN = "input_ids"
#: The size of a block once it is read.
_BLOCK_BYTES = 8 << 20


class _TokenSource(FileTableSource):
    def __init__(self, name: str, parts: Sequence[TokenFile], rows: Sequence[int], kind: pa.DataType) -> None:
        super().__init__(name, [part.file for part in parts], rows)
        self._parts, self._dtype = list(parts), parts[0].dtype
        self.schema = pa.schema([(COLUMN, kind)])

    def _set_blocks(self, row_tokens: float, *, direct: bool) -> None:
        self._set_sizes({COLUMN: 8 * row_tokens})
        counts, most = np.diff(self._file_starts).tolist(), _BLOCK_BYTES / self.row_bytes
        self.direct = direct
        self.blocks = (
            self._file_starts[-1:] if direct else np.concatenate([even_blocks(n, most) for n in counts])
        )
        self._block_starts = bounds_of(self.blocks)

    def grain(self) -> Grain:
        return self._grain_of_ranges()

    def _widened(self, data: np.ndarray[tuple[int, ...], np.dtype[np.uint8]]) -> Ints:
        tokens = read_buffers.empty((len(data) // self._dtype.itemsize,), np.int64)
        tokens[:] = data.view(self._dtype)
        return tokens


class StretchSource(_TokenSource):
    """No row crosses from one file into the next."""

    def __init__(self, name: str, parts: Sequence[TokenFile], length: int, stride: int, marks: str) -> None:
        rows = [max((part.count - length) // stride + 1, 0) for part in parts]
        super().__init__(name, parts, rows, pa.list_(pa.int64(), length))
        self._length, self._stride = length, stride
        self._starts = np.array([part.start for part in parts])
        self._set_blocks(length, direct=8 * length >= DIRECT_ROW_BYTES)
        self.fingerprint = digest("tokens", marks, length, stride, self._dtype.str, self._starts)

    def read(self, block: int, rows: Ints, columns: Sequence[str]) -> Stored:
        rows, width = rows + self._block_starts[block], self._dtype.itemsize
        files = locate(self._file_starts, rows)
        starts = self._starts[files] + (rows - self._file_starts[files]) * (self._stride * width)
        data = read_scattered(self._files, files, starts, np.full(len(rows), self._length * width))
        return Stored({COLUMN: self._widened(data).reshape(len(rows), self._length)}, fresh=True)


class DocumentSource(_TokenSource):
    """Every part has an index. Only what a read needs of it is fetched, so a corpus opens at once."""

    def __init__(self, name: str, parts: Sequence[TokenFile], marks: str) -> None:
        self._indexes = [part.index for part in parts if part.index is not None]
        rows = list(map(len, self._indexes))
        super().__init__(name, parts, rows, pa.large_list(pa.int64()))
        self._set_blocks(sum(part.count for part in parts) / max(sum(rows), 1), direct=False)
        self.fingerprint = digest("megatron", marks)

    def cache_key(self) -> str:
        return digest(super().cache_key(), [index.file.cache_key for index in self._indexes])

    def _bounds(self, first: int, stop: int) -> tuple[int, Ints]:
        """Returns the file that holds a range of rows, and the tokens at which they start and end."""
        number = int(locate(self._file_starts, np.array([first]))[0])
        skipped = int(self._file_starts[number])
        return number, self._indexes[number].bounds(first - skipped, stop - skipped)

    def read(self, block: int, rows: Ints, columns: Sequence[str]) -> Stored:
        first, width = int(rows[0] + self._block_starts[block]), self._dtype.itemsize
        rows = rows - rows[0]
        number, bounds = self._bounds(first, first + int(rows[-1]) + 1)
        lengths = np.diff(bounds)[rows]
        data = self._files[number].read_ranges(bounds[rows] * width, lengths * width)
        return Stored({COLUMN: Flat(self._widened(data), bounds_of(lengths)).arrow()})

    def list_lengths(self, column: str) -> Ints:
        blocks = pairwise(np.unique(self._block_starts).tolist())
        return np.concatenate([np.diff(self._bounds(first, stop)[1]) for first, stop in blocks])
