"""Arrow IPC files and streams, and the folders that Hugging Face saves them in."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stoker.core.doubts import Doubt
from stoker.core.errors import ConfigError, DataError, quoted
from stoker.core.keys import Ints, digest
from stoker.core.ranges import bounds_of
from stoker.protocols.source import Grain, Stored
from stoker.sources.file_sets import file_set_doubts
from stoker.sources.suffixes import is_bare
from stoker.sources.tables import huggingface
from stoker.sources.tables.arrays import dictionary_of, groups_of, pick, runs_of, ungroup
from stoker.sources.tables.arrow_buffers import Fetcher, MessageIndex
from stoker.sources.tables.arrow_gather import RowRuns, gather_columns
from stoker.sources.tables.arrow_messages import (
    INDEX_VERSION,
    NONE,
    ROWS,
    Field,
    Header,
    build_index,
    looks_like_arrow,
    may_miss_compression,
    parse_schema,
)
from stoker.sources.tables.cursors import Step, step_rows
from stoker.sources.tables.files import (
    DIRECT_ROW_BYTES,
    DamageError,
    FileTableSource,
    check_row_count,
    cut_range,
    decoding,
    even_blocks,
    files_with_data,
    locate,
)
from stoker.sources.tables.schemas import conform, type_name, unify
from stoker.sources.tables.sizes import SAMPLE_STEP, column_sizes
from stoker.sources.wrong_files import explaining_wrong_file
from stoker.storage import (
    File,
    Index,
    Paths,
    StorageOptions,
    cached_index,
    call_name,
    list_files,
    parallel_map,
)
from stoker.table.columns import Columns

SUFFIXES = (".arrow", ".arrows", ".feather", ".ipc", ".arrow_file", ".stream")
_FORMAT = "Arrow IPC data"
_OLD_INTERVALS = ("month_interval", "day_time_interval")
#: A local file is indexed in less time than a cache would save, up to this size.
_CACHED_FROM = 64 << 20
#: A compressed batch that inflates to more is streamed.
_MOST_AT_ONCE = 32 << 20


def open_arrow(
    path: Paths, split: str | None, columns: Sequence[str] | None, options: StorageOptions
) -> ArrowSource:
    name = call_name("read_arrow", path)
    files = arrow_files(name, path, split, options)
    indexes = parallel_map(index_arrow, files, 32 if any(file.remote for file in files) else 1)
    source = ArrowSource(name, files, indexes, columns)
    source.doubts += file_set_doubts(name, path, files)
    return source


def arrow_files(name: str, path: Paths, split: str | None, options: StorageOptions) -> list[File]:
    manifests = (huggingface.STATE, huggingface.SPLITS)
    listing = list_files(
        path,
        options,
        lambda one: one.lower().endswith(SUFFIXES) or one.rpartition("/")[2] in manifests or is_bare(one),
    )
    saved = huggingface.saved_files(listing, split, name)
    if saved is None:
        files = files_with_data(huggingface.without_cached_files(listing, split, name), looks_like_arrow)
    else:
        files = saved.files()
    if not files:
        raise ConfigError(
            f"{name}: there are no Arrow files with data ({', '.join(SUFFIXES[:4])}). Check the path."
        )
    return files


def index_arrow(file: File) -> Index:
    with explaining_wrong_file(file, must_be_plain=True), decoding(file.location, _FORMAT):
        if not file.size:
            raise ValueError("it is empty")
        if file.remote or file.size >= _CACHED_FROM:
            index = cached_index("arrow", INDEX_VERSION, file, lambda: build_index(file))
            if not may_miss_compression(index):
                return index
            return cached_index("arrow-v4", INDEX_VERSION, file, lambda: build_index(file))
        return build_index(file)


@dataclass(frozen=True)
class _Family:
    """The files that share a stored schema."""

    layout: MessageIndex
    fields: Mapping[str, Field]


class ArrowSource(FileTableSource):
    """Reads ranges of buffers and never maps a file, so memory does not grow with the data."""

    def __init__(
        self, name: str, files: Sequence[File], indexes: Sequence[Index], columns: Sequence[str] | None
    ):
        headers: list[Header] = []
        for file, index in zip(files, indexes, strict=True):
            if index["ending"]:
                remedy = "Close its writer, or copy it again."
                self.doubts += (Doubt(file.location, f"the file {index['ending']}.", remedy),)
            with decoding(file.location, _FORMAT):
                headers.append(parse_schema(index, headers[-1] if headers else None))
            check_row_count(file, sum(index["messages"][:, ROWS].tolist()))
        counts = [MessageIndex.row_count(index) for index in indexes]
        kept = [number for number, count in enumerate(counts) if count] or [0]
        files, indexes = [files[number] for number in kept], [indexes[number] for number in kept]
        headers = [headers[number] for number in kept]
        super().__init__(name, files, [counts[number] for number in kept])

        schemas = [(file.location, header.schema) for file, header in zip(files, headers, strict=True)]
        self.features = huggingface.features_of(unify(schemas, columns, name), schemas)
        self.schema, self.classes = self.features.schema, self.features.classes
        self.notes = self.features.notes(self._categories)
        self.stored_names = {name for _, schema in self.features.schemas for name in schema.names}
        self.pandas_metadata = [(header.schema.metadata or {}).get(b"pandas", b"") for header in headers]
        self.fingerprint = digest("arrow", self._file_starts, [index["digest"] for index in indexes])
        self._arrange(indexes, headers)
        self._valueless = {
            name
            for family in self._families
            for name, field in family.fields.items()
            if any(str(one.stored) in _OLD_INTERVALS for one in field.walk())
        }
        self._measure()
        self.direct = self.row_bytes >= DIRECT_ROW_BYTES and not self._compressed.any()
        self.blocks = self._file_starts[-1:] if self.direct else self._cut()
        self._block_starts = bounds_of(self.blocks)

    def _arrange(self, indexes: Sequence[Index], headers: Sequence[Header]) -> None:
        """Numbers the record batches that have rows, over all files, and notes where each is described."""
        members: dict[tuple[Field, ...], list[int]] = {}
        for number, header in enumerate(headers):
            fields = (header.fields[header.schema.get_field_index(name)] for name in self.schema.names)
            members.setdefault(tuple(fields), []).append(number)
        self._families, batches = [], []
        for family, (chosen, numbers) in enumerate(members.items()):
            layout = MessageIndex(
                [self._files[number] for number in numbers], [indexes[number] for number in numbers]
            )
            self._families.append(_Family(layout, dict(zip(self.schema.names, chosen, strict=True))))
            at = np.flatnonzero((layout.dictionaries == NONE) & (layout.rows > 0))
            files = np.array(numbers)[layout.file_of[at]]
            batches.append([files, np.full_like(at, family), at, layout.rows[at], layout.codecs[at] != NONE])
        table = np.concatenate(batches, axis=1)
        self._file_of, self._family_of, self._message_of, rows, self._compressed = table[
            :, np.argsort(table[0], kind="stable")
        ]
        self._batch_starts = bounds_of(rows)

    def _measure(self) -> None:
        stored, encoded = dict.fromkeys(self.schema.names, 0.0), set()
        total = max(int(self._file_starts[-1]), 1)
        for number, family in enumerate(self._families):
            messages = self._message_of[self._family_of == number]
            for name, field in family.fields.items():
                stored[name] += int(family.layout.stored_bytes(field, messages).sum()) / total
                if self._compressed.any() or any(one.is_encoded for one in field.walk()):
                    encoded.add(name)

        def sampler(batch: int, names: Sequence[str]) -> Iterator[Columns]:
            return (step.columns for step in self._steps(batch, names, SAMPLE_STEP))

        batches = len(self._message_of)
        self._set_sizes(column_sizes(self.features, stored, encoded, batches, sampler, self._files))

    def block_row_bytes(self) -> NDArray[np.float64] | None:
        stored = {}
        for name in () if self.direct else self._varying:
            by_batch = np.zeros(len(self._message_of), np.int64)
            for number, family in enumerate(self._families):
                own = self._family_of == number
                by_batch[own] = family.layout.stored_bytes(family.fields[name], self._message_of[own])
            stored[name] = np.diff(np.interp(self._block_starts, self._batch_starts, bounds_of(by_batch)))
        return self._relative_row_bytes(stored)

    def grain(self) -> Grain:
        if not self._compressed.any():
            return self._grain_of_ranges()
        is_streamed = self.blocks.max() * self.row_bytes > _MOST_AT_ONCE
        return self._grain_of_streams() if is_streamed else super().grain()

    def _cut(self) -> Ints:
        """Joins small batches of a file into blocks, and splits large ones unless they are compressed."""
        # A read costs some Python for each column, so wider tables get larger blocks.
        most = int(min(max(4 << 20, len(self.schema) << 18), 16 << 20) / self.row_bytes) + 1
        blocks: list[int] = []
        open_in = None
        counts = np.diff(self._batch_starts).tolist()
        for file, rows, compressed in zip(
            self._file_of.tolist(), counts, self._compressed.tolist(), strict=True
        ):
            if file == open_in and blocks[-1] + rows <= most:
                blocks[-1] += rows
            else:
                blocks += [rows] if compressed else even_blocks(rows, most).tolist()
            open_in = file if rows <= most else None
        return np.array(blocks, np.int64)

    def read(self, block: int, rows: Ints, columns: Sequence[str]) -> Stored:
        for name in self._valueless.intersection(columns):
            raise DataError(
                f"column {quoted([name])} is {type_name(self.schema.field(name).type)}, which has no value "
                "in Python. Leave it out with columns=, or store it as month_day_nano_interval."
            )
        start = int(self._block_starts[block])
        if self.direct:
            found = self._read_direct(rows, columns)
        else:
            found = self._read_block(start, int(self.blocks[block]), rows, columns)
        if self.features.images.isdisjoint(columns):
            return Stored(found)
        files = locate(self._file_starts, rows + start)
        return self.features.deliver(found, lambda row: self._files[files[row]])

    def _read_block(self, start: int, count: int, rows: Ints, columns: Sequence[str]) -> Columns:
        batch = int(locate(self._batch_starts, np.array([start]))[0])
        if self._compressed[batch]:
            # This batch's rows may be far above the mean. What they take compressed is a lower bound.
            family, message = self._families[self._family_of[batch]], self._message_of[batch : batch + 1]
            varying = (family.fields[name] for name in columns if name in self._varying)
            stored = sum(int(family.layout.stored_bytes(field, message)[0]) for field in varying)
            rows_in_batch = self._batch_starts[batch + 1] - self._batch_starts[batch]
            if max(count * self.row_bytes, stored) > _MOST_AT_ONCE and count == rows_in_batch:
                step = step_rows(max(self.bytes_per_row(columns), stored / count), len(columns))
                return self._cursors.read(
                    (batch, *columns), count, rows, lambda: self._steps(batch, columns, step)
                )
        found = self._gather(*cut_range(self._batch_starts, start + rows[0], start + rows[-1] + 1), columns)
        return {name: pick(column, rows - rows[0]) for name, column in found.items()}

    def _read_direct(self, rows: Ints, columns: Sequence[str]) -> Columns:
        def read_from(rows: Ints, batches: Ints) -> Columns:
            # A gap between batches keeps a run from crossing into the next one.
            starts, counts = runs_of(rows + batches)
            batches = batches[bounds_of(counts)[:-1]]
            return self._gather(batches, starts - batches - self._batch_starts[batches], counts, columns)

        batches = locate(self._batch_starts, rows)
        try:
            if len(self._families) == 1:
                return read_from(rows, batches)
            positions = [at for _, at in groups_of(self._family_of[batches])]
            pieces = [read_from(rows[at], batches[at]) for at in positions]
        except DamageError:
            # Read file by file, the error names the one that is damaged.
            positions = [at for _, at in groups_of(self._file_of[batches])]
            pieces = [read_from(rows[at], batches[at]) for at in positions]
        return {name: ungroup([piece[name] for piece in pieces], positions) for name in columns}

    def _steps(self, batch: int, columns: Sequence[str], step: int) -> Iterator[Step]:
        fetcher = Fetcher(self._families[self._family_of[batch]].layout, streamed=True)
        count = int(self._batch_starts[batch + 1] - self._batch_starts[batch])
        for start in range(0, count, step):
            batches, starts, counts = np.array([[batch], [start], [min(step, count - start)]])
            yield Step(self._gather(batches, starts, counts, columns, fetcher), fetcher.decoder_bytes)

    def _gather(
        self,
        batches: Ints,
        starts: Ints,
        counts: Ints,
        columns: Sequence[str],
        fetcher: Fetcher | None = None,
    ) -> Columns:
        """Runs of rows from batches of one family, in the unified stored types."""
        family, runs = (
            self._families[self._family_of[batches[0]]],
            RowRuns(self._message_of[batches], starts, counts),
        )
        fetcher = fetcher or Fetcher(family.layout, scattered=self.direct)
        fields = {name: family.fields[name] for name in columns}
        images = self.features.images.intersection(columns)
        with decoding(self._files[self._file_of[batches[0]]].location, _FORMAT):
            for name in images:
                fields[name] = _without_paths(fields[name], family.layout, runs.messages)
            found = gather_columns(family.layout, fetcher, fields, runs)
            return {name: conform(found[name], self.features.stored.field(name).type) for name in columns}

    def _categories(self, name: str) -> list[Any]:
        file = self._files[0]
        with decoding(file.location, _FORMAT):
            if file.read(0, 6) == b"ARROW1":
                return dictionary_of(pa.ipc.open_file(pa.PythonFile(file.open(), "r")).get_batch(0)[name])
            return dictionary_of(pa.ipc.open_stream(pa.PythonFile(file.open(), "r")).read_next_batch()[name])

    def release(self) -> None:
        super().release()
        for family in self._families:
            family.layout.release()


def _without_paths(image: Field, layout: MessageIndex, messages: Ints) -> Field:
    """Where every image is stored, its path is taken as null, which saves a read for each row."""
    if not pa.types.is_struct(image.stored):
        return image
    data, path = (image.stored.get_field_index(name) for name in ("bytes", "path"))
    if layout.nodes[layout.first_node[messages] + image.children[data].node, 1].any():
        return image
    children = list(image.children)
    children[path] = replace(children[path], stored=pa.null())
    return replace(image, children=tuple(children))
