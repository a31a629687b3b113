"""Decoding one row group of a Parquet file, whole or in steps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import pyarrow as pa

from stoker.core.columns import Columns
from stoker.sources.tables import native
from stoker.sources.tables.parquet_footers import Footer, open_reader
from stoker.storage import File

#: From a disk, columns are read and decoded about this much at a time, in memory that is used again.
_LOCAL_READ_BYTES = 4 << 20


class RowGroup:
    """Lives for one read."""

    def __init__(self, file: File, footer: Footer, number: int) -> None:
        self.file, self.columns = file, footer.columns
        self.place = f"{file.location}, row group {number}"
        self._footer, self._number = footer, number
        self._rows = int(footer.rows[number])

    @cached_property
    def _metadata(self) -> tuple[Any, int]:
        return self._footer.metadata(self._number)

    @cached_property
    def _chunks(self) -> Any:
        metadata, number = self._metadata
        return metadata.row_group(number)

    def decoded_bytes(self, name: str) -> tuple[int, bool]:
        """A column's size by the footer, and whether that is all: encoded text may be much larger."""
        leaves = self.columns.leaves[name]
        size = 8 * self._rows * any(leaf.repeated for leaf in leaves)
        for leaf in leaves:
            chunk = self._chunks.column(leaf.number)
            size += chunk.num_values * leaf.width or chunk.total_uncompressed_size
        return size, all(leaf.width for leaf in leaves)

    def _leaves(self, names: Sequence[str]) -> list[int]:
        return [leaf.number for name in names for leaf in self.columns.leaves[name]]

    def decode(self, names: Sequence[str]) -> Columns:
        chunks = {leaf: self._chunks.column(leaf) for leaf in self._leaves(names)}
        extents = {leaf: _extent(chunk) for leaf, chunk in chunks.items()}
        found: Columns = {}
        held: list[str] = []
        size = 0
        for name in names:
            held.append(name)
            size += sum(extents[leaf.number][1] for leaf in self.columns.leaves[name])
            if name == names[-1] or (size >= _LOCAL_READ_BYTES and not self.file.remote):
                source = self.file.open([extents[leaf] for leaf in self._leaves(held)])
                numbers = {}
                for one in held if native.kernel else ():
                    if one in self.columns.numbers:
                        leaf = self.columns.leaves[one][0].number
                        source.seek(extents[leaf][0])
                        numbers[one] = (
                            self.columns.numbers[one],
                            chunks[leaf],
                            source.read_buffer(extents[leaf][1]),
                        )
                found |= native.decode_numbers(self._rows, numbers)
                if rest := [one for one in held if one not in found]:
                    found |= self._decode_in_pyarrow(source, rest)
                held, size = [], 0
        return found

    def _decode_in_pyarrow(self, source: Any, names: Sequence[str]) -> Columns:
        metadata, number = self._metadata
        reader = open_reader(pa.PythonFile(source, "r"), metadata)
        try:
            table = reader.read_row_group(number, self._leaves(names), use_threads=False)
        except pa.ArrowNotImplementedError:
            # A nested column cannot be split into chunks, as over 2 GiB of text must be. Steps are smaller.
            steps = list(self.stream(names, max(self._rows // 64, 1), 1 << 20))
            table = pa.table({name: pa.chunked_array([step[name] for step in steps]) for name in names})
        if table.num_rows != self._rows:
            raise ValueError(f"it holds {table.num_rows:,} rows and declares {self._rows:,}")
        return dict(zip(table.schema.names, table.columns, strict=True))

    def stream(self, names: Sequence[str], rows: int, buffer: int) -> Iterator[Columns]:
        """Steps of `rows` rows. Each column holds a page and `buffer` bytes of the file at a time."""
        metadata, number = self._metadata
        reader = open_reader(pa.PythonFile(self.file.open(), "r"), metadata, buffer)
        for batch in reader.iter_batches(rows, [number], self._leaves(names), use_threads=False):
            yield dict(zip(batch.schema.names, batch.columns, strict=True))


def _extent(chunk: Any) -> tuple[int, int]:
    start = chunk.data_page_offset
    if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < start:
        start = chunk.dictionary_page_offset
    return start, chunk.total_compressed_size
