"""JSON Lines, CSV and plain text as the inputs of a stream."""

from __future__ import annotations

import codecs
import copy
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from stoker.core.errors import DataError, quoted
from stoker.core.keys import Ints
from stoker.protocols.source import Source, Stored
from stoker.sources.casting import convert_or_fault
from stoker.sources.contents import Contents, codec_of
from stoker.sources.streamed.csv_sample import CsvSample
from stoker.sources.streamed.files import HeldFile, RecordInputs, RecordRows, RecordRun, first_bytes
from stoker.sources.text import jsonl
from stoker.sources.text.csv import CsvOptions, find_dialect
from stoker.sources.text.dialect import Dialect
from stoker.sources.text.encoding import unicode_encoding
from stoker.sources.text.lines import LONGEST_RECORD, Piece, Syntax, TextRecords, cut
from stoker.sources.text.plain import PlainTextSource
from stoker.sources.text.scan import Scan, TextFile
from stoker.sources.text.shapes import Shape
from stoker.sources.wrong_files import refuse_wrong_file
from stoker.storage import File

#: To name a line, a file that was entered in the middle is read up to there, but no further than this.
_MOST_COUNTED_BYTES = 64 << 20


class TextInputs(RecordInputs):
    may_seek = True
    syntax = Syntax()

    def __init__(
        self, name: str, files: Sequence[File], columns: Any, types: Any, encoding: str | None
    ) -> None:
        self._encoding = encoding
        super().__init__(name, files, columns, types)

    @abstractmethod
    def _read(self, file: File, dialect: Dialect | None, text: TextRecords, columns: Sequence[str]) -> Stored:
        """Parses all the rows of a text."""

    def _layout(self, scan: Scan) -> tuple[Syntax, Dialect | None] | None:
        """Returns how a file is written, or None if it is empty."""
        return self.syntax, None

    def _scan(self, file: File) -> Scan:
        chunks = Contents(file, codec_of(first_bytes(file))).decompressed()
        first = next(chunks, b"")
        # A guess at another encoding would depend on which rows happened to be read first.
        return Scan(file, chain([first], chunks), self._encoding or unicode_encoding(first) or "utf-8", 1)

    def _pieces(self, scan: Scan) -> Iterator[tuple[Piece, Dialect | None]]:
        """Yields a file's text. If the file is damaged, the whole records before that still come."""
        damage, size = list[DataError](), 0

        def until_damage() -> Iterator[bytes]:
            nonlocal size
            try:
                for chunk in scan.chunks():
                    size += len(chunk)
                    yield chunk
            except DataError as error:
                damage.append(error)

        if (layout := self._layout(scan)) is None:
            return
        syntax, dialect = layout
        start, line = (dialect.start, dialect.line) if dialect else (scan.head(4)[1], 1)
        for piece in cut(until_damage(), scan.location, syntax, start, line):
            text = piece.records
            if damage and piece.start + len(text.data) == size and text.data[-1:] != b"\n":
                piece = replace(piece, records=TextRecords(text.data[: text.bounds[-2]], syntax))
            yield piece, dialect
        if damage:
            raise damage[0]

    def _head(self, file: File) -> bytes:
        scan = self._scan(file)
        for piece, dialect in self._pieces(scan):
            if piece.records.data and len(piece.records.rows):
                return (scan.head(dialect.start)[0] if dialect else b"") + piece.records.data
        return b""

    def records(self, file: File) -> Iterator[RecordRun]:
        for piece, dialect in self._pieces(self._scan(file)):
            yield RecordRun(
                piece.start + piece.records.bounds[:-1], partial(self._rows, file, dialect, piece)
            )

    def records_between(self, file: File, start: int, stop: int) -> RecordRun | None:
        head = file.read(0, 256)
        if codec_of(head) or (self._encoding or unicode_encoding(head) or "utf-8") not in (
            "utf-8",
            "utf-8-sig",
        ):
            return None
        refuse_wrong_file(file, head)
        mark = len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8)
        # The byte before tells whether a record starts at `start`. Whatever it belongs to is left out later.
        first, stop, extra = max(start - 1, mark), min(stop, file.size), 1 << 14
        while True:
            text = TextRecords(file.read(first, max(stop - first, 0) + extra), self.syntax)
            if stop + extra >= file.size or first + text.bounds[-2] >= stop:
                piece = Piece(text, first, 1 if first == mark else 0)
                return RecordRun(first + text.bounds[:-1], partial(self._rows, file, None, piece))
            if (extra := extra * 4) > 4 * LONGEST_RECORD:
                raise DataError(
                    f"the line at byte {stop:,} is longer than the limit of {LONGEST_RECORD >> 20} MiB."
                )

    def _rows(self, file: File, dialect: Dialect | None, piece: Piece, first: int, stop: int) -> RecordRows:
        whole = piece.records
        text = TextRecords(whole.data[whole.bounds[first] : whole.bounds[stop]], whole.syntax)
        starts = whole.bounds[first + text.rows]
        place = _Lines(
            file, piece.start, piece.line, whole.line_ends.searchsorted(starts), piece.start + starts
        )
        return RecordRows(partial(self._read, file, dialect, text), place.starts, place)

    def _read_as_block(
        self, file: File, dialect: Dialect | None, text: TextRecords, columns: Sequence[str]
    ) -> Stored:
        """Has the sample's source read a text as its one block, in which any row may be bad."""
        blocks = np.array([[0, len(text.data), 1, len(text.rows), False, False, 0]])
        index = {"blocks": blocks, "syntax": asdict(text.syntax), "dialect": dialect and vars(dialect)}
        source = copy.copy(self.stored)
        source.parts = [TextFile(Contents(HeldFile.of(file, text.data)), index)]
        return source.read(0, np.arange(len(text.rows)), columns)


@dataclass
class _Lines:
    """Names the line of each of a block's rows."""

    file: File
    #: The offset from which `lines` count, and its own line, which is 0 where the file was entered there.
    offset: int
    first: int
    lines: Ints
    starts: Ints

    def __call__(self, row: int) -> str:
        if not self.first and self.offset > _MOST_COUNTED_BYTES:
            return f"{self.file.location}, the line at byte {self.starts[row]:,}"
        if not self.first:
            ends = TextRecords(self.file.read(0, self.offset + 1)).line_ends
            self.first = 1 + int(ends.searchsorted(self.offset))
        return f"{self.file.location}, line {self.first + self.lines[row]}"


class PlainTextInputs(TextInputs):
    syntax = Syntax(keep_blank=True)
    _read = TextInputs._read_as_block

    def _open(self, head: File, columns: Any, types: Mapping[str, Any]) -> Source:
        return PlainTextSource(self.name, [head], columns, "utf-8")


class CsvInputs(TextInputs):
    """A line end may lie within quotes, so a file can be read only from its start."""

    parses_types, may_seek = True, False

    def __init__(self, name: str, files: Sequence[File], options: CsvOptions) -> None:
        self._options, self._given = options, options.overrides
        super().__init__(name, files, options.columns, options.types, options.encoding)
        # The sample's quotes may have shown more than the first rows of a file can.
        syntax = Syntax(**self.stored.parts[0].index["syntax"])
        if syntax.quote != '"' or syntax.escape:
            self._given = replace(self._given, quoting=(syntax.quote, syntax.escape))

    def _layout(self, scan: Scan) -> tuple[Syntax, Dialect | None] | None:
        return find_dialect(scan, self._given)

    def _open(self, head: File, columns: Any, types: Mapping[str, Any]) -> Source:
        options = replace(self._options, columns=columns, types=types, encoding="utf-8")
        return CsvSample(self.name, [head], options)

    def _read(self, file: File, dialect: Dialect | None, text: TextRecords, columns: Sequence[str]) -> Stored:
        assert dialect is not None
        if missing := [name for name in columns if name not in dialect.names]:
            error = DataError(
                f"the file has no column {quoted(missing)}, as the first one does. Name the shared ones in "
                "columns=. If the files have no header, pass names=."
            )
            return Stored({}, dict.fromkeys(range(len(text.rows)), error))
        return self._read_as_block(file, dialect, text, columns)


class JsonlInputs(TextInputs):
    parses_types = True

    def _open(self, head: File, columns: Any, types: Mapping[str, Any]) -> Source:
        part = jsonl.index_lines(head, "utf-8")
        self._shape = Shape.from_json(part.index["shape"])
        # A column that both options name need not occur in the sample.
        for name in types.keys() & set(columns or ()):
            self._shape.fields.setdefault(name, Shape())
        part.index["shape"] = self._shape.to_json()
        return jsonl.JsonlSource(self.name, [part], columns, types, "utf-8")

    def _read(self, file: File, dialect: Dialect | None, text: TextRecords, columns: Sequence[str]) -> Stored:
        types = {name: self.stored.stored_types[name] for name in columns}
        # Arrow would leave out the keys that the sample's objects do not have, in silence.
        is_flat = all(to is not None and "struct<" not in str(to) for to in types.values())
        values = (is_flat and jsonl.parse_if_sound(text, types)) or {}
        faults: dict[int, Exception] = {}
        if not values or any(self._may_be_rounded(name, column) for name, column in values.items()):
            rows, faults = jsonl.load_all(text, text.rows)
            for name, to in types.items():
                values[name] = [row.get(name) for row in rows]
                # Lists of objects, such as chats, reach a function or a batch as Python objects anyway.
                if to is not None and name not in self.stored.given_types and not _lists_objects(to):
                    convert = partial(self._as_sampled, name, to)
                    fix = "That is its type at the start of the first file. Pass the right one in types=."
                    values[name] = convert_or_fault(name, values[name], to, convert, faults, fix)
        return self.stored.with_given_types(values, faults)

    def _may_be_rounded(self, name: str, column: pa.Array) -> bool:
        """Whether Arrow may have made a float of an integer that is too large for one."""
        is_guessed = name not in self.stored.given_types and "double" in str(column.type)
        return is_guessed and not copy.deepcopy(self._shape.fields[name]).add_array(column)

    def _as_sampled(self, name: str, to: pa.DataType, values: list[Any]) -> pa.Array:
        shape = copy.deepcopy(self._shape.fields[name])
        shape.add_values(values)
        if shape.type() != to:
            raise TypeError("The values need another type.")
        return pa.array(values, to)


def _lists_objects(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) and "struct<" in str(kind)
