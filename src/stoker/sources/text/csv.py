"""CSV files as a source."""

from __future__ import annotations

import re
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from stoker.core.doubts import Doubt
from stoker.core.errors import ConfigError, DataError, quoted
from stoker.core.keys import Ints, digest
from stoker.protocols.source import Stored
from stoker.sources.casting import convert_or_fault, excerpt, spread
from stoker.sources.chosen import chosen_columns
from stoker.sources.indexed import index_all, scan_threads
from stoker.sources.text import cells
from stoker.sources.text.dialect import Dialect, Overrides, sniff
from stoker.sources.text.lines import LONGEST_RECORD, Piece, TextRecords
from stoker.sources.text.scan import Scan, TextFile, TextSource, given_types, scan_text, undecodable
from stoker.storage import File, Index, cached_index

INDEX_VERSION = 1

_TOTAL = re.compile(rb'[\s",;|]*(grand )?totals?:?[\t",;|][\s\d",;|.+-]*$', re.IGNORECASE)
_TSV_FIELD = rb'(?:"(?:[^"]|"")*"|[^"\t\r\n][^\t\r\n]*|)'
_SOUND_TSV = re.compile(rb"%s(?:\t%s)*[\r\n]*" % (_TSV_FIELD, _TSV_FIELD))


@dataclass(frozen=True)
class CsvOptions:
    overrides: Overrides
    encoding: str | None = None
    decimal: str | None = None
    types: Mapping[str, Any] | None = None
    columns: Sequence[str] | None = None


def _parse(text: bytes, dialect: Dialect, types: Mapping[str, pa.DataType], text_nulls: bool) -> pa.Table:
    delimiter = dialect.delimiter.encode()
    if dialect.spaced:
        records = TextRecords(text, delimiter, spaced=True)
        after = records.delimiters[records.delimiters + 1 < len(text)] + 1
        text = np.delete(records.codes, after[records.codes[after] == ord(" ")]).tobytes()
    return pyarrow.csv.read_csv(
        # Arrow would take a first cell that starts with U+FEFF for a byte-order mark.
        pa.BufferReader(b"\n" + text if text.startswith(b"\xef\xbb\xbf") else text),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=len(text) + 16, column_names=dialect.names),
        pyarrow.csv.ParseOptions(delimiter=dialect.delimiter, newlines_in_values=True),
        pyarrow.csv.ConvertOptions(
            check_utf8=False,
            column_types=types,
            include_columns=list(types),
            null_values=sorted(cells.NULLS),
            strings_can_be_null=text_nulls,
        ),
    )


def _bad_rows(records: TextRecords, rows: Ints, dialect: Dialect, count_fields: bool) -> dict[int, Exception]:
    """The faults among `rows`, by their index in `rows`."""
    faults = undecodable(records, rows)
    if records.ends_in_quote and rows[-1] == len(records.bounds) - 2:
        faults[len(rows) - 1] = DataError("the file ends inside a quoted field. It may have been cut short.")
    header = dialect.header.encode("latin-1")
    if len(dialect.names) > 1 and header and header in records.data:
        repeat = DataError("the row repeats the header. Remove it, or pass the joined files one by one.")
        alike = np.flatnonzero(np.isin(np.diff(records.bounds)[rows] - len(header), (0, 1, 2))).tolist()
        faults.update({at: repeat for at in alike if records[rows[at]].rstrip(b"\r\n") == header})
    if count_fields:
        widths = records.widths[rows]
        for at in np.flatnonzero(widths != len(dialect.names)).tolist():
            faults.setdefault(
                at,
                DataError(
                    f"the row has {widths[at]} field(s), not {len(dialect.names)}. Mend it, and put quotes "
                    f"around any field that holds {quoted([dialect.delimiter])}."
                ),
            )
    return faults


def _swallowing_record(records: TextRecords, width: int) -> int | None:
    """Tab-separated text is often written without quoting. Two stray quotes then join the rows between."""
    if records.delimiter != b"\t" or width < 2 or len(records.line_ends) < len(records.bounds) - 1:
        return None
    lines = np.diff(np.searchsorted(records.line_ends, records.bounds[:-1]), append=len(records.line_ends))
    lines[-1] += records.data[-1:] not in b"\r\n"
    for record in np.flatnonzero(lines > 1).tolist():
        text = records[record]
        if text.count(b"\t") == lines[record] * (width - 1) and not _SOUND_TSV.fullmatch(text):
            return record
    return None


class _Census:
    """Gathers the forms and the sizes of each column's cells, from blocks in any order."""

    def __init__(self, dialect: Dialect, location: str) -> None:
        self._dialect, self._location = dialect, location
        self._lock = threading.Lock()
        #: For each column and form, the line and the text of the first example.
        self.forms: dict[str, dict[str, list[Any]]] = {name: {} for name in dialect.names}
        self.sizes = Counter(dict.fromkeys(dialect.names, 0))
        #: The line of the last row so far, and whether that looks like a spreadsheet's sum of the others.
        self.last_row = (0, False)

    def __call__(self, piece: Piece) -> tuple[int, bool]:
        records, rows = piece.records, piece.records.rows
        if not len(rows):
            return 0, True
        if records.ends_in_quote and len(TextRecords(records[len(records.bounds) - 2]).rows) > 1:
            raise DataError(
                f"{self._location}, line {piece.line_of(-2)}: a field starts with a quote that is never "
                "closed, which would swallow the rest of the file. Close or remove it."
            )
        if (record := _swallowing_record(records, len(self._dialect.names))) is not None:
            raise DataError(
                f"{self._location}, line {piece.line_of(record)}: a field starts with a quote that seems to "
                "be plain text, and would swallow the rows after it. Write the file with quoting, as in "
                'pandas.read_csv(path, sep="\\t", quoting=3).to_csv(new_path, index=False).'
            )
        with self._lock:
            self.last_row = max(
                self.last_row, (piece.line_of(rows[-1]), bool(_TOTAL.match(records[rows[-1]])))
            )
        try:
            sound = self._count(piece, _bad_rows(records, rows, self._dialect, count_fields=False))
        except pa.ArrowInvalid:
            sound = self._count(piece, _bad_rows(records, rows, self._dialect, count_fields=True))
        return len(rows), sound

    def _count(self, piece: Piece, faults: dict[int, Exception]) -> bool:
        good = np.delete(piece.records.rows, list(faults))
        if not len(good):
            return False
        types = dict.fromkeys(self._dialect.names, pa.string())
        table = _parse(piece.records.joined(good), self._dialect, types, text_nulls=True)
        for name, column in zip(types, table.columns, strict=True):
            column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
            found = {} if "text" in self.forms[name] else cells.forms(column)
            with self._lock:
                self.sizes[name] += column.nbytes
                for form, example in found.items():
                    first = [0, ""]
                    if form.endswith("?") or form in ("comma", "stray"):
                        first = [piece.line_of(good[cells.position(column, example)]), example]
                    self.forms[name][form] = min(self.forms[name].get(form, first), first)
        return not faults


def _index(overrides: Overrides, scan: Scan) -> Index:
    location = scan.contents.file.location
    size = 1 << 16
    while True:
        head, mark = scan.head(size)
        whole = len(head) + mark < size
        # Long rows need a longer look, or a title could not be told from a header.
        if (
            whole
            or size >= 2 * LONGEST_RECORD
            or max(map(head.count, b"\r\n")) > 20 + (overrides.skip_rows or 0)
        ):
            dialect = sniff(head, whole, location, overrides)
            if dialect or whole:
                break
        if size >= 2 * LONGEST_RECORD:
            raise DataError(
                f"{location}: the first row is longer than the limit of {LONGEST_RECORD >> 20} MiB. A quote "
                "in it may never be closed."
            )
        size = min(size * 8, 2 * LONGEST_RECORD)
    if dialect is None:
        return {"blocks": np.zeros((0, 7), "<i8"), "dialect": None}
    census = _Census(dialect, location)
    index = scan.blocks(
        census, mark + dialect.start, dialect.line, dialect.delimiter.encode(), dialect.spaced
    )
    forms = {
        name: {"text": [0, ""]} if "text" in seen else dict(sorted(seen.items()))
        for name, seen in census.forms.items()
    }
    total = census.last_row[0] if census.last_row[1] else None
    return {**index, "dialect": asdict(dialect), "forms": forms, "sizes": dict(census.sizes), "total": total}


def _filled_names(part: TextFile) -> list[str]:
    """Without the empty columns that a trailing delimiter or a spreadsheet's margin makes."""
    dialect = part.index["dialect"]
    return [name for name in dialect["names"] if part.index["forms"][name] or name not in dialect["unnamed"]]


def _shared_names(parts: Sequence[TextFile]) -> list[str]:
    names = _filled_names(parts[0])
    for part in parts[1:]:
        if differing := sorted(set(names) ^ set(_filled_names(part))):
            raise DataError(
                f"{parts[0].contents.file.location} and {part.contents.file.location} differ in columns: "
                f"only one has {quoted(differing)}. Read them apart, or name the shared ones in columns=."
            )
    return names


def _example(name: str, parts: Sequence[TextFile], *forms: str) -> str:
    found = ((part, part.index["forms"].get(name, {}).get(form)) for part in parts for form in forms)
    part, (line, cell) = next((part, example) for part, example in found if example)
    return f"{part.contents.file.location}, line {line}: column {quoted([name])} holds {excerpt(cell)}"


def _decimal_mark(name: str, parts: Sequence[TextFile], seen: set[str], shown: set[str | None]) -> str:
    """The decimal mark of a column: the only one that fits it, or else the one that other columns show."""
    marks = cells.marks(seen)
    delimiters = {part.index["dialect"]["delimiter"] for part in parts}
    if len(marks) == 1 and marks != [","]:
        return "."
    if len(marks) == 1 and ("," not in delimiters or "comma" not in seen):
        # 192.168.100.200 is a number only where something shows that commas are the decimal mark.
        return "," if "," in shown else "."
    if not marks or not seen & {"point?", "comma?", "comma"}:
        return "."
    if len(marks) == 2 and len(shown) == 1:
        return str(*shown)
    if "comma?" not in seen and "comma" not in seen and ";" not in delimiters:
        return "."
    if "." in shown and "comma" in seen:
        return "."
    raise ConfigError(
        f"{_example(name, parts, 'comma', 'comma?', 'point?')}, and "
        'nothing shows whether that has a decimal mark in it. Pass decimal="," or decimal=".", or keep the '
        f'text with types={{{quoted([name])}: "string"}}.'
    )


class CsvSource(TextSource):
    def __init__(self, name: str, files: Sequence[File], options: CsvOptions) -> None:
        threads = max(scan_threads() // len(files), 1)

        def indexed(file: File) -> TextFile:
            build = partial(scan_text, file, options.encoding, threads, partial(_index, options.overrides))
            settings = (options.encoding, *asdict(options.overrides).values())
            return TextFile.of(file, cached_index("csv", INDEX_VERSION, file, build, *settings))

        parts = [part for part in index_all(indexed, files) if part.index["dialect"]]
        if not parts:
            raise DataError(f"{name}: there is no header and no row in {files[0].location}.")
        if totalled := next((part for part in parts if part.index["total"]), None):
            place = f"{totalled.contents.file.location}, line {totalled.index['total']}"
            assumed = "the last row looks like a total of the others. It is read as a row;"
            self.doubts += (Doubt(place, assumed, "remove it if it is none."),)
        present = _shared_names(parts) if options.columns is None else parts[0].index["dialect"]["names"]
        names = chosen_columns(options.columns, present, name)
        for part in parts[1:]:
            chosen_columns(names, part.index["forms"], part.contents.file.location)
        given = given_types(options.types, present, name)
        seen = {n: {form for part in parts for form in part.index["forms"].get(n, ())} for n in present}
        shown = set(map(cells.shown_mark, seen.values())) - {None}

        self._readings = {}
        for column in names:
            to = given.get(column)
            if to is not None and (pa.types.is_nested(to) or pa.types.is_dictionary(to)):
                raise ConfigError(
                    f'{name}: a CSV cell cannot be read as {to}. Read it as "string" and map it.'
                )
            if to is not None and cells.is_text(to):
                self._readings[column] = cells.Reading(to)
                continue
            decimal = options.decimal or _decimal_mark(column, parts, seen[column], shown)
            reading = cells.reading(seen[column], decimal)
            if to is None and "stray" in seen[column] and not seen[column] & {"text", "code"}:
                place, _, holds = _example(column, parts, "stray").partition(": column ")
                assumed = f"column {holds} among numbers, so all of it is read as text."
                remedy = f'With types={{{quoted([column])}: "float64"}} such rows fail; "string" keeps it.'
                self.doubts += (Doubt(place, assumed, remedy),)
            if to is not None and to != reading.type:
                fits = to == pa.float32() and reading.type == pa.float64() and reading.plain
                reading = cells.Reading(to, decimal, plain=fits)
            self._readings[column] = reading

        rows = sum(int(part.blocks.sum()) for part in parts)
        schema = pa.schema([(column, reading.type) for column, reading in self._readings.items()])
        sizes = {
            field.name: rows * max(field.type.bit_width / 8, 1)
            if pa.types.is_primitive(field.type) and not pa.types.is_null(field.type)
            else sum(part.index["sizes"][field.name] for part in parts)
            for field in schema
        }
        super().__init__(name, parts, schema, sizes)
        self.fingerprint = digest(self.fingerprint, [reading.decimal for reading in self._readings.values()])

    def read(self, block: int, rows: Ints, columns: Sequence[str]) -> Stored:
        part, own, _ = self.part_of(block)
        dialect, records = Dialect(**part.index["dialect"]), part.records(own)
        good = np.ones(len(rows), bool)
        faults: dict[int, Exception] = {}
        if part.is_sound(own) and part.is_dense(own) and len(rows) == part.blocks[own]:
            text = records.data
        else:
            if not part.is_sound(own):
                faults = _bad_rows(records, records.rows[rows], dialect, count_fields=True)
                good[list(faults)] = False
            text = records.joined(records.rows[rows[good]])
        if not text:
            return Stored({name: pa.nulls(len(rows), self._readings[name].type) for name in columns}, faults)

        types = {n: r.type if (r := self._readings[n]).plain else pa.string() for n in columns}
        try:
            table = _parse(text, dialect, types, text_nulls=False)
        except pa.ArrowInvalid:
            # Some cell needs more than Arrow's parser does: trimming, say.
            table = _parse(text, dialect, dict.fromkeys(columns, pa.string()), text_nulls=False)
        if len(table) != good.sum():
            raise DataError("the block no longer holds the rows that were indexed. Open the dataset again.")

        result = {}
        misfits: dict[int, Exception] = {}
        for name in columns:
            column, reading = table[name], self._readings[name]
            column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
            if column.type != reading.type:
                column, convert = cells.tidied(column, reading), partial(cells.cast, to=reading.type)
                column = convert_or_fault(name, column, reading.type, convert, misfits, "Change types=.")
            result[name] = spread(column, good)
        places = np.flatnonzero(good)
        return Stored(result, faults | {int(places[at]): error for at, error in misfits.items()})
