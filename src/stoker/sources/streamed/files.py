"""What the streamed formats share: a sample that gives the types, and reading records from front to back."""

from __future__ import annotations

import contextlib
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from stoker.core.errors import DataError, is_outage, is_shortage
from stoker.core.keys import Ints, digest
from stoker.protocols.inputs import BLOCK_BYTES, Block, Inputs, Parsed, Reader, Visit
from stoker.protocols.source import Source, Stored
from stoker.sources.contents import codec_of
from stoker.sources.conventions.added import AddedColumn
from stoker.sources.conventions.converted import ConvertedSource
from stoker.sources.conventions.opening import open_converted
from stoker.sources.file_rows import FileRows
from stoker.sources.suffixes import matching
from stoker.storage import File, release
from stoker.storage.binary import Bytes
from stoker.table.table import Table

#: Compressed files are taken to grow at least so much. It decides only how evenly the work is divided.
_LEAST_GROWTH = 4
#: Where so many files in a row give no sample, the fault is hardly that of a few broken shards.
_MOST_SAMPLED = 8
_is_compressed = matching(r"\.(?:gz|gzip|bz2|xz|zst|zstd|tgz|zlib|z)")


@dataclass(frozen=True)
class HeldFile(File):
    """Bytes in memory that a source can read as a file. It has no version, so nothing of it is cached."""

    data: bytes = field(default=b"", repr=False)

    @staticmethod
    def of(file: File, data: bytes) -> HeldFile:
        return HeldFile(file.name, file.address, len(data), "", file.options, None, data)

    @property
    def remote(self) -> bool:
        return False

    def read_into(self, starts: Ints, lengths: Ints, out: Bytes) -> None:
        ranges = zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
        np.concatenate([np.frombuffer(self.data, np.uint8)[a:b] for a, b in ranges], out=out)


def first_bytes(file: File) -> bytes:
    """A stream of a remote file keeps its start, so this costs no request of its own."""
    return file.stream().read(12) if file.remote else file.read(0, 12)


class FileInputs(Inputs):
    #: The start of the first file as a source, whose columns and types are those of the stream.
    sample: Source

    def __init__(
        self, name: str, files: Sequence[File], columns: Any, types: Mapping[str, Any] | None
    ) -> None:
        self.name, self.files, self.columns, self.types = name, files, columns, types
        self.fingerprint = digest([(file.name, file.size) for file in files])
        errors = []
        for file in [file for file in files if file.size][:_MOST_SAMPLED]:
            try:
                if self._learn_from(file):
                    return
            except DataError as error:
                if is_outage(error) or is_shortage(error):
                    raise
                # Damage is reported when its turn comes, where `on_error` applies.
                errors.append(error)
        raise errors[0] if errors else DataError(f"{name}: there are no rows in {files[0].location}.")

    @abstractmethod
    def _learn_from(self, file: File) -> bool:
        """Sets `sample` and the sizes from the start of a file. Returns False if that has no rows."""

    def location(self, file: int) -> str:
        return self.files[file].location

    def release(self) -> None:
        release(self.files[0].options)


def parsed(stored: Stored, numbers: Ints, place: Callable[[int], str]) -> Parsed:
    table = Table(stored.columns, np.arange(len(numbers)))
    return Parsed(
        table.without(list(stored.faults)) if stored.faults else table, numbers, stored.faults, place
    )


class RecordRows(NamedTuple):
    """What some records hold. See `Parsed` for the last two."""

    read: Callable[[Sequence[str]], Stored]
    numbers: Ints
    place: Callable[[int], str]


class RecordRun(NamedTuple):
    """Some consecutive records of a file."""

    #: The offset of each.
    starts: Ints
    #: Takes the first of some of them and the one after the last.
    rows: Callable[[int, int], RecordRows]


class RecordInputs(FileInputs):
    """Files that are a run of records, plain or compressed. Offsets count their decompressed bytes."""

    #: Whether the source itself applies `types=`, and whether a plain file can be entered at any offset.
    parses_types = may_seek = False
    #: The source inside `sample`, without the conversions that follow a reader.
    stored: Any

    @abstractmethod
    def records(self, file: File) -> Iterator[RecordRun]:
        """Yields all of a file's records."""

    def records_between(self, file: File, start: int, stop: int) -> RecordRun | None:
        """Returns the records that begin between two offsets, or None if the file cannot be entered there."""
        return None

    @abstractmethod
    def _head(self, file: File) -> bytes:
        """Returns the first records of a file, as an uncompressed file of their own."""

    @abstractmethod
    def _open(self, head: File, columns: Any, types: Mapping[str, Any]) -> Source: ...

    def _learn_from(self, file: File) -> bool:
        if not (head := self._head(file)):
            return False

        def opened(columns: Any, types: Mapping[str, Any]) -> Source:
            self.stored = self._open(HeldFile.of(file, head), columns, types)
            # The keys of partition folders get their types from all the files' names.
            self.stored.file_rows = FileRows(self.files, np.arange(len(self.files) + 1) << 32)
            return self.stored

        self.sample = open_converted(
            self.name, opened, self.columns, self.types, files=self.files, parses_types=self.parses_types
        )
        if not (rows := int(self.sample.blocks.sum())):
            return False
        self.row_size = self.row_bytes = len(head) / rows
        is_packed = np.array([_is_compressed(each.name) for each in self.files])
        is_packed |= bool(codec_of(first_bytes(file))) and not _is_compressed(file.name)
        growth = np.where(is_packed, max(len(head) // file.size, _LEAST_GROWTH), 1)
        self.sizes, self.seeks = growth * [each.size for each in self.files], ~is_packed & self.may_seek
        return True

    def open(self, file: int, visit: Visit) -> Reader:
        return _RecordReader(self, file, visit.columns)

    def parse(self, file: int, columns: Sequence[str], records: RecordRun, first: int, stop: int) -> Parsed:
        rows = records.rows(first, stop)
        source: Source = _OneBlock(self.stored, self.files[file], rows)
        if isinstance(self.sample, ConvertedSource):
            own = {
                name: replace(one, added=AddedColumn(one.added.firsts[file : file + 1])) if one.added else one
                for name, one in self.sample.columns.items()
            }
            source = ConvertedSource(source, own)
        has_cells = len(rows.numbers) and columns
        stored = source.read(0, np.arange(len(rows.numbers)), columns) if has_cells else Stored({})
        return parsed(stored, rows.numbers, rows.place)


class _OneBlock(Source):
    """Rows that are in hand, as a source for the conversions that follow a reader."""

    def __init__(self, like: Source, file: File, rows: RecordRows) -> None:
        vars(self).update(vars(like))
        self.direct, self.blocks, self._rows = False, np.array([len(rows.numbers)]), rows
        self.file_rows = FileRows([file], np.array([0, len(rows.numbers)]))

    def read(self, block: int, rows: Ints, columns: Sequence[str]) -> Stored:
        return self._rows.read(columns)

    def place(self, row: int) -> str:
        return self._rows.place(row)

    def cache_key(self) -> str:
        return self.fingerprint


class _RecordReader(Reader):
    def __init__(self, inputs: RecordInputs, file: int, columns: Sequence[str]) -> None:
        self._inputs, self._file, self._seeks = inputs, inputs.files[file], bool(inputs.seeks[file])
        self._parse = partial(inputs.parse, file, columns)
        self._rest = inputs.records(self._file)
        self._latest: RecordRun | None = None

    def read(self, start: int, stop: int) -> Iterator[Block]:
        if self._seeks and (records := self._inputs.records_between(self._file, start, stop)):
            self.has_more = stop < self._file.size
            yield from self._blocks(records, start, stop)
            return
        self._seeks = False
        with contextlib.suppress(StopIteration):
            while True:
                records = self._latest = self._latest or next(self._rest)
                yield from self._blocks(records, start, stop)
                if len(records.starts) and records.starts[-1] >= stop:
                    return
                self._latest = None
        self.has_more = False

    def _blocks(self, records: RecordRun, start: int, stop: int) -> Iterator[Block]:
        first, end = records.starts.searchsorted([start, stop]).tolist()
        if first < end:
            low, high = records.starts[[first, end - 1]].tolist()
            inner = records.starts.searchsorted(np.arange(low, high - BLOCK_BYTES // 2, BLOCK_BYTES))
            for a, b in pairwise(sorted({first, *inner.tolist(), end})):
                yield partial(self._parse, records, a, b)
