"""Decoding one row group of a Parquet file, whole, in steps or from some of its pages."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import pyarrow as pa

from stoker.sources.tables import native
from stoker.sources.tables.cursors import Step
from stoker.sources.tables.native import Chunk
from stoker.sources.tables.parquet_footers import Footer, open_reader
from stoker.sources.tables.parquet_pages import Selection
from stoker.sources.tables.parquet_thrift import describe_row_group, find_ranges
from stoker.storage import File
from stoker.table.columns import Columns

#: From a disk, columns are read and decoded about this much at a time, in memory that is used again.
_LOCAL_READ_BYTES = 4 << 20
#: INT32 and INT64, as parquet.thrift numbers them.
_INTEGERS = (1, 2)


class RowGroup:
    """Lives for one read."""

    def __init__(self, file: File, footer: Footer, number: int, int96_unit: str | None = None) -> None:
        self._int96_unit = int96_unit
        self.file, self.columns = file, footer.columns
        self.footer, self._number = footer, number
        self.rows = footer.rows[number]

    @property
    def place(self) -> str:
        return f"{self.file.location}, row group {self._number}"

    @cached_property
    def _metadata(self) -> Any:
        return self.footer.metadata(self.footer.row_group(self._number))

    @cached_property
    def chunks(self) -> list[Chunk]:
        return self.footer.chunks(self._number)

    def decoded_bytes(self, name: str) -> tuple[int, bool]:
        """A column's size by the footer, and whether that is all: encoded text may be much larger."""
        leaves = self.columns.leaves[name]
        size = 8 * self.rows * any(leaf.repetition for leaf in leaves)
        for leaf in leaves:
            chunk = self.chunks[leaf.number]
            size += chunk.values * leaf.width or chunk.uncompressed_size
        return size, all(leaf.width for leaf in leaves)

    def _leaves(self, names: Sequence[str]) -> list[int]:
        return [leaf.number for name in names for leaf in self.columns.leaves[name]]

    def decode(self, names: Sequence[str]) -> Columns:
        found: Columns = {}
        chunks, leaves = self.chunks, self.columns.leaves
        for some in self.in_batches(names, lambda name: sum([chunks[n.number].length for n in leaves[name]])):
            found |= self._decode_together(some)
        return found

    def in_batches(self, names: Sequence[str], size_of: Callable[[str], float]) -> Iterator[list[str]]:
        """Yields the columns that are to be read together."""
        held, size = [], 0.0
        for name in names:
            held.append(name)
            size += size_of(name)
            if name == names[-1] or (size >= _LOCAL_READ_BYTES and not self.file.remote):
                yield held
                held, size = [], 0

    def decode_pages(self, pages: Mapping[str, Sequence[Selection]], rows: Mapping[str, int]) -> Columns:
        """Decodes some pages of each leaf of some columns. They hold so many `rows` of each column."""
        every = [one for leaves in pages.values() for one in leaves]
        starts, lengths = [n for one in every for n in one.starts], [n for one in every for n in one.lengths]
        data, found, chunks, at = self.file.read_ranges(starts, lengths), Columns(), {}, 0
        for name, selections in pages.items():
            for leaf, one in zip(self.columns.leaves[name], selections, strict=True):
                chunk = self.chunks[leaf.number]._replace(
                    values=one.values, start=at, length=sum(one.lengths)
                )
                chunks[leaf.number], at = (leaf.type, *chunk), at + chunk.length
            if native.kernel and name in self.columns.numbers:
                request = self.columns.numbers[name], data, [(rows[name], chunk, chunk.start)]
                found |= native.decode_numbers(rows[name], {name: request})
        if rest := [name for name in pages if name not in found]:
            # pyarrow reads only whole chunks, so it is shown a file in which these pages are all there is.
            leaves = [chunks.get(number, (0,) * 6) for number in range(len(self.chunks))]
            metadata = self.footer.metadata(describe_row_group(leaves, max(rows.values())))
            reader = open_reader(pa.BufferReader(pa.py_buffer(data)), metadata, 0, self._int96_unit)
            for name in rest:
                found[name] = reader.read_row_group(0, self._leaves([name]), use_threads=False).column(0)
                if len(found[name]) != rows[name]:
                    raise ValueError(f"some pages hold {len(found[name]):,} rows and declare {rows[name]:,}")
        return found

    def ranges(self, names: Sequence[str]) -> dict[str, tuple[object, object]]:
        """Returns the least and the greatest stored value of those plain columns that have statistics."""
        found = find_ranges(self.footer.row_group(self._number))
        ranges = dict[str, tuple[object, object]]()
        for name in names:
            leaves = self.columns.leaves.get(name, [])
            if len(leaves) == 1 and not (leaf := leaves[0]).repetition and (pair := found[leaf.number]):
                low, high = (int.from_bytes(value, "little", signed=True) for value in pair)
                ranges[name] = (low, high) if leaf.type in _INTEGERS else pair
        return ranges

    def _decode_together(self, names: Sequence[str]) -> Columns:
        chunks = [self.chunks[leaf] for leaf in self._leaves(names)]
        source = self.file.open([(chunk.start, chunk.length) for chunk in chunks])
        numbers = {}
        for name in names if native.kernel else ():
            if name in self.columns.numbers:
                chunk = self.chunks[self.columns.leaves[name][0].number]
                source.seek(chunk.start)
                data = source.read_buffer(chunk.length)
                numbers[name] = self.columns.numbers[name], data, [(self.rows, chunk, 0)]
        found = native.decode_numbers(self.rows, numbers)
        rest = [name for name in names if name not in found]
        return found | self._decode_in_pyarrow(source, rest) if rest else found

    def _decode_in_pyarrow(self, source: Any, names: Sequence[str]) -> Columns:
        reader = open_reader(pa.PythonFile(source, "r"), self._metadata, 0, self._int96_unit)
        try:
            table = reader.read_row_group(0, self._leaves(names), use_threads=False)
        except pa.ArrowNotImplementedError:
            # A nested column cannot be split into chunks, as over 2 GiB of text must be. Steps are smaller.
            steps = [step.columns for step in self.stream(names, max(self.rows // 64, 1), 1 << 20)]
            table = pa.table({name: pa.chunked_array([step[name] for step in steps]) for name in names})
        if table.num_rows != self.rows:
            raise ValueError(f"it holds {table.num_rows:,} rows and declares {self.rows:,}")
        return dict(zip(table.schema.names, table.columns, strict=True))

    def stream(self, names: Sequence[str], rows: int, buffer: int) -> Iterator[Step]:
        """Yields steps of `rows` rows. Each column holds a page and `buffer` bytes of the file at a time."""
        source, leaves = self.file.open(), self._leaves(names)
        reader = open_reader(pa.PythonFile(source, "r"), self._metadata, buffer, self._int96_unit)
        chunks = [self.chunks[leaf] for leaf in leaves]
        inflation = sum(one.uncompressed_size for one in chunks) / max(sum(one.length for one in chunks), 1)
        most = before = 0
        for batch in reader.iter_batches(rows, [0], leaves, use_threads=False):
            # pyarrow does not tell what a reader holds, and pages range from a few KB to a whole chunk. The
            # pages that one step reads are the best guess. It keeps them as stored, decompressed and, in
            # the case of a dictionary, decoded.
            most, before = max(most, source.bytes_read - before), source.bytes_read
            columns = dict(zip(batch.schema.names, batch.columns, strict=True))
            yield Step(columns, int(most * (1 + 2 * inflation)))
