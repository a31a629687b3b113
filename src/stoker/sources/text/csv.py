"""CSV files as a source."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from stoker.core.doubts import Doubt
from stoker.core.errors import ConfigError, DataError, quoted
from stoker.core.keys import Ints, digest
from stoker.protocols.source import Stored
from stoker.sources.casting import convert_or_fault, spread
from stoker.sources.chosen import chosen_columns
from stoker.sources.indexed import index_all, scan_threads
from stoker.sources.text import cells, fields
from stoker.sources.text.census import Census, bad_rows
from stoker.sources.text.dialect import Dialect, Overrides, sniff
from stoker.sources.text.lines import LONGEST_RECORD, Syntax, TextRecords
from stoker.sources.text.readings import Readings
from stoker.sources.text.scan import Scan, TextFile, TextSource, encoding_doubts, given_types, scan_text
from stoker.storage import File, Index, cached_index

INDEX_VERSION = 3

_QUOTE_OPTIONS = "Pass quote=None if quotes are plain text, escape= if they are escaped, or else quote='\"'."


@dataclass(frozen=True)
class CsvOptions:
    overrides: Overrides
    encoding: str | None = None
    decimal: str | None = None
    types: Mapping[str, Any] | None = None
    columns: Sequence[str] | None = None
    #: One format, for the columns whose cells it mostly fits, or a format for each of some columns.
    date_format: str | Mapping[str, str] | None = None
    null_values: tuple[str, ...] = ()
    keep_total_row: bool | None = None

    @property
    def shared_date_format(self) -> str | None:
        return self.date_format if isinstance(self.date_format, str) else None


def find_dialect(scan: Scan, given: Overrides) -> tuple[Syntax, Dialect] | None:
    size = 1 << 16
    while True:
        head, mark = scan.head(size)
        whole, longest = len(head) + mark < size, size >= 2 * LONGEST_RECORD
        # Long rows need a longer look, or a title could not be told from a header.
        if whole or longest or max(map(head.count, b"\r\n")) > 20 + (given.skip_rows or 0):
            if found := sniff(head, whole, scan.location, given):
                return found[0], replace(found[1], start=mark + found[1].start)
            if whole:
                return None
        if longest:
            raise DataError(
                f"{scan.location}: the first row is longer than the limit of {LONGEST_RECORD >> 20} MiB. A "
                "quote in it may never be closed; if quotes are plain text, pass quote=None."
            )
        size = min(size * 8, 2 * LONGEST_RECORD)


def _index(options: CsvOptions, stop: int | None, scan: Scan) -> Index:
    """The index of the text before `stop`, or else what a second scan needs.

    That is "quoting" where quotes below the first rows overturn their reading, and "stop" for a total row
    that is to be left out.
    """
    if (found := find_dialect(scan, options.overrides)) is None:
        return {"blocks": np.zeros((0, 7), "<i8"), "dialect": None}
    syntax, dialect = found
    census = Census(dialect, options.null_values, options.shared_date_format)
    index = scan.blocks(
        census, syntax, dialect.start, dialect.line, scan.chunks_before(stop) if stop else None
    )
    quotes, guessed = census.quotes, options.overrides.quoting is None and not syntax.escape
    if guessed and (better := quotes.better_syntax(syntax)):
        return {"quoting": (better.quote, better.escape)}
    if quotes.unclosed or (guessed and quotes.first_joining and quotes.broken):
        cause = "is never closed" if quotes.unclosed else "seems to be plain text"
        raise DataError(
            f"{scan.location}, line {quotes.unclosed or quotes.first_joining}: a field starts with a quote "
            f"that {cause}, and would swallow the rows after it. If quotes are plain text, pass quote=None."
        )
    if options.keep_total_row is False and not stop and census.total_offset:
        return {"stop": census.total_offset}
    return {**index, **census.index(), "quote_doubt": quotes.doubt(syntax) if guessed else None}


def _indexed(file: File, options: CsvOptions, threads: int) -> TextFile:
    def build() -> Index:
        settled = options
        index = scan_text(file, options.encoding, threads, partial(_index, settled, None))
        if "quoting" in index:
            settled = replace(options, overrides=replace(options.overrides, quoting=index["quoting"]))
            index = scan_text(file, options.encoding, threads, partial(_index, settled, None))
        if "stop" in index:
            index = scan_text(file, options.encoding, threads, partial(_index, settled, index["stop"]))
        return index

    settings = (
        options.encoding,
        options.null_values,
        options.shared_date_format,
        options.keep_total_row is False,
        *astuple(options.overrides),
    )
    return TextFile.of(file, cached_index("csv", INDEX_VERSION, file, build, *settings))


def _filled_names(part: TextFile) -> list[str]:
    """Without the empty columns that a trailing delimiter or a spreadsheet's margin makes."""
    names, unnamed = part.index["dialect"]["names"], set(part.index["dialect"]["unnamed"])
    return [name for name in names if part.index["forms"][name] or name not in unnamed]


def _shared_names(parts: Sequence[TextFile]) -> list[str]:
    names = _filled_names(parts[0])
    for part in parts[1:]:
        if differing := sorted(set(names) ^ set(_filled_names(part))):
            raise DataError(
                f"{parts[0].location} and {part.location} differ in columns: only one has "
                f"{quoted(differing)}. Read them apart, or name the shared ones in columns=. If they have no "
                "header, pass names=."
            )
    return names


def _layout_doubts(parts: Sequence[TextFile], options: CsvOptions) -> Iterator[Doubt]:
    """The doubts about rows and quotes. Each kind is told once, for the first file that has it."""
    for part in parts:
        if doubts := part.index["dialect"]["doubts"]:
            yield from (Doubt(part.location, assumed, remedy) for assumed, remedy in doubts)
            break
    for part in [part for part in parts if part.index["quote_doubt"]][:1]:
        line, assumed = part.index["quote_doubt"]
        yield Doubt(f"{part.location}, line {line}", assumed, _QUOTE_OPTIONS)
    if options.overrides.keep_empty_rows is None:
        assumed = "every field of the row is empty. Such rows are left out, so those after them move up."
        remedy = "Pass keep_empty_rows=True to read them as nulls, or False to leave them out."
        places = [f"{part.location}, line {line}" for part in parts if (line := part.index["empty_row"])]
        yield from (Doubt(place, assumed, remedy) for place in places[:1])
    if options.keep_total_row is None:
        assumed = "the last row looks like a total of the others, and is read as a row."
        remedy = "Pass keep_total_row=False to leave it out, or True to keep it."
        places = [f"{part.location}, line {line}" for part in parts if (line := part.index["total"])]
        yield from (Doubt(place, assumed, remedy) for place in places[:1])


def _date_formats(call: str, parts: Sequence[TextFile], options: CsvOptions) -> Mapping[str, str]:
    """The format that `date_format=` gives each of the columns to which it applies."""
    if not isinstance(options.date_format, str):
        if options.date_format:
            chosen_columns(options.date_format, parts[0].index["forms"], f"{call}, date_format=")
        return options.date_format or {}
    if not (dated := [name for part in parts for name in part.index["dated"]]):
        raise ConfigError(
            f"{call}: date_format={quoted([options.date_format])} fits most cells of no column. It must "
            'spell the whole cell, with any time of day, as "%d/%m/%Y %H:%M" does.'
        )
    return dict.fromkeys(dated, options.date_format)


class CsvSource(TextSource):
    def __init__(self, name: str, files: Sequence[File], options: CsvOptions) -> None:
        indexed = partial(_indexed, options=options, threads=max(scan_threads() // len(files), 1))
        parts = [part for part in index_all(indexed, files) if part.index["dialect"]]
        if not parts:
            raise DataError(f"{name}: there is no header and no row in {files[0].location}.")
        present = _shared_names(parts) if options.columns is None else parts[0].index["dialect"]["names"]
        names = chosen_columns(options.columns, present, name)
        for part in parts[1:]:
            chosen_columns(names, part.index["forms"], part.location)
        given = given_types(options.types, present, name)
        for to in (given[column] for column in names if column in given):
            if pa.types.is_nested(to) or pa.types.is_dictionary(to):
                raise ConfigError(
                    f'{name}: a CSV cell cannot be read as {to}. Read it as "string" and map it.'
                )

        readings, formats = Readings(parts, present, options.decimal), _date_formats(name, parts, options)
        self._readings = {n: readings.of(n, given.get(n), formats.get(n)) for n in names}
        self._null_values = options.null_values
        guessed = {n: one for n, one in self._readings.items() if n not in given and n not in formats}
        self.doubts = (
            *encoding_doubts(parts, options.encoding),
            *_layout_doubts(parts, options),
            *readings.doubts(guessed),
        )

        dated = {n: one.date_formats for n, one in self._readings.items() if one.date_formats}
        rows = sum(int(part.blocks.sum()) for part in parts)
        schema = pa.schema([(column, reading.type) for column, reading in self._readings.items()])
        sizes = {
            n: rows * max(one.type.bit_width / 8, 1)
            if pa.types.is_primitive(one.type) and not pa.types.is_null(one.type) and n not in dated
            else sum(part.index["sizes"][n] for part in parts)
            for n, one in self._readings.items()
        }
        super().__init__(name, parts, schema, sizes, dict.fromkeys(dated, pa.string()))
        self.fingerprint = digest(self.fingerprint, [reading.decimal for reading in self._readings.values()])
        self._value_key += [*dated.items(), *options.null_values]
        self._value_key += [n for n, one in self._readings.items() if one.amounts]
        for number, part in enumerate(parts):
            syntax = Syntax(**part.index["syntax"])
            if syntax.quote != '"' or syntax.escape or len(syntax.delimiter) > 1:
                self._value_key.append((number, *astuple(syntax)))

    def read(self, block: int, rows: Ints, columns: Sequence[str]) -> Stored:
        part, own, _ = self.part_of(block)
        dialect, records = Dialect(**part.index["dialect"]), part.records(own)
        good = np.ones(len(rows), bool)
        faults: dict[int, Exception] = {}
        if not (part.is_sound(own) and part.is_dense(own) and len(rows) == part.blocks[own]):
            if not part.is_sound(own):
                faults = bad_rows(records, records.rows[rows], dialect, count_fields=True)
                good[list(faults)] = False
            records = TextRecords(records.joined(records.rows[rows[good]]), records.syntax)
        if not records.data:
            return Stored({name: pa.nulls(len(rows), self._readings[name].type) for name in columns}, faults)

        misfits: dict[int, Exception] = {}
        if len(dialect.names) > fields.WIDE:
            values = self._wide_columns(records, dialect.names, columns, misfits)
        else:
            values = self._columns(records, dialect.names, columns, misfits)
        if len(values[columns[0]]) != good.sum():
            raise DataError("the block no longer holds the rows that were indexed. Open the dataset again.")
        places = np.flatnonzero(good)
        result = {name: spread(values[name], good) if faults else values[name] for name in columns}
        return Stored(result, faults | {int(places[at]): error for at, error in misfits.items()})

    def _columns(
        self,
        records: TextRecords,
        names: Sequence[str],
        columns: Sequence[str],
        misfits: dict[int, Exception],
    ) -> dict[str, pa.Array]:
        parse = partial(fields.parse_columns, nulls=[*cells.NULLS, *self._null_values], text_nulls=False)
        readings = ((name, self._readings[name]) for name in columns)
        types = {
            n: one.type if one.plain and not cells.is_text(one.type) else pa.string() for n, one in readings
        }
        try:
            parsed = parse(records, names, types)
        except pa.ArrowInvalid:
            # Some cell needs more than Arrow's parser does: trimming, say.
            parsed = parse(records, names, dict.fromkeys(columns, pa.string()))
        return {name: self._converted(name, column, misfits) for name, column in parsed.items()}

    def _wide_columns(
        self,
        records: TextRecords,
        names: Sequence[str],
        columns: Sequence[str],
        misfits: dict[int, Exception],
    ) -> dict[str, pa.Array]:
        """Converts all the columns that are read alike as one, since a call for each would cost far more."""
        groups: dict[cells.Reading, list[str]] = {}
        for name in columns:
            groups.setdefault(self._readings[name], []).append(name)
        numbers = {name: number for number, name in enumerate(names)}
        chosen = [numbers[name] for group in groups.values() for name in group]
        every = fields.parse_cells(records, len(names), chosen, (), text_nulls=False)
        rows, values = len(every) // len(chosen), {}
        for reading, group in groups.items():
            some, every = every[: rows * len(group)], every[rows * len(group) :]
            whole = None
            with contextlib.suppress(pa.ArrowInvalid):
                whole = cells.converted(
                    cells.tidied(cells.without(some, self._null_values), reading), reading
                )
            for at, name in enumerate(group):
                column = (some if whole is None else whole).slice(at * rows, rows)
                values[name] = self._converted(name, column, misfits) if whole is None else column
        return values

    def _converted(self, name: str, column: pa.Array, misfits: dict[int, Exception]) -> pa.Array:
        reading = self._readings[name]
        if column.type == pa.string():
            column = cells.without(column, self._null_values)
        if column.type == reading.type:
            return column
        convert = partial(cells.converted, how=reading)
        fix = "Change date_format=." if reading.date_formats else "Change types=."
        return convert_or_fault(name, cells.tidied(column, reading), reading.type, convert, misfits, fix)
