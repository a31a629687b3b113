"""What the scan of a CSV file learns from its rows: the bad ones, the forms of the cells, and the quotes."""

from __future__ import annotations

import re
import threading
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stoker.core.errors import DataError, quoted
from stoker.core.keys import Ints
from stoker.sources.tables.arrays import view_of
from stoker.sources.text import cells, dates, fields
from stoker.sources.text.dialect import Dialect
from stoker.sources.text.encoding import undecodable
from stoker.sources.text.lines import Piece, Syntax, TextRecords
from stoker.sources.text.quoting import Quotes, count_quotes
from stoker.storage import Index

_TOTAL = re.compile(rb'[\s",;|]*(grand )?totals?:?[\t",;|][\s\d",;|.+-]*$', re.IGNORECASE)
#: How database dumps write a null. Unlike the other markers, it means nothing else in a column of text.
_DUMP_NULL = r"\N"


def bad_rows(
    records: TextRecords, rows: Ints, dialect: Dialect, *, count_fields: bool
) -> dict[int, Exception]:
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
            remedy = _remedy(records[rows[at]], records.syntax)
            error = DataError(f"the row has {widths[at]} field(s), not {len(dialect.names)}. {remedy}")
            faults.setdefault(at, error)
    return faults


def _remedy(row: bytes, syntax: Syntax) -> str:
    """What may be done about a row with the wrong number of fields."""
    remedy = f"Mend it, and put quotes around any field that holds {quoted([syntax.delimiter])}."
    escaped = (b"\\" + sign for sign in (syntax.delimiter.encode(), b'"', b"\r", b"\n"))
    if not syntax.escape and any(sign in row for sign in escaped):
        return f'{remedy} If backslashes are escapes in this file, pass escape="\\\\".'
    if syntax.quote and syntax.quote.encode() in row:
        return f"{remedy} If quotes are plain text in this file, pass quote=None."
    return remedy


class Census:
    """Is called with each block of a file, in any order and from several threads."""

    def __init__(self, dialect: Dialect, null_values: Sequence[str], date_format: str | None) -> None:
        self._dialect, self._null_values, self._date_format = dialect, null_values, date_format
        self._lock = threading.Lock()
        self.quotes = Quotes()
        #: For each column and form, the line and the text of the first example.
        self._forms: dict[str, dict[str, list[Any]]] = {name: {} for name in dialect.names}
        self._sizes = np.zeros(len(dialect.names), np.int64)
        #: For each column, the cells that `date_format` fits, less those that it does not.
        self._date_votes = np.zeros(len(dialect.names), np.int64)
        #: In a wide table, each column's bits from `cells.common_forms` so far.
        self._common = np.zeros(len(dialect.names), np.uint8)
        #: The last row so far: its line, whether it looks like a sum of the others, and its offset.
        self._last_row = (0, False, 0)
        #: The first line in each block that has a field for every column, but nothing in any.
        self._empty_rows: list[int] = []

    def __call__(self, piece: Piece) -> tuple[int, bool]:
        records, rows, width = piece.records, piece.records.rows, len(self._dialect.names)
        if len(rows) < len(records.bounds) - 1:
            empty = np.setdiff1d(np.flatnonzero(records.widths == width), rows, assume_unique=True)
            self._empty_rows.extend(map(piece.line_of, empty[:1]))
        if not len(rows):
            return 0, True
        quotes, last = count_quotes(piece, width), records[rows[-1]]
        offset = piece.start + int(records.bounds[rows[-1]])
        with self._lock:
            self.quotes += quotes
            self._last_row = max(self._last_row, (piece.line_of(rows[-1]), bool(_TOTAL.match(last)), offset))
        try:
            sound = self._count(piece, bad_rows(records, rows, self._dialect, count_fields=False))
        except pa.ArrowInvalid:
            sound = self._count(piece, bad_rows(records, rows, self._dialect, count_fields=True))
        return len(rows), sound

    @property
    def total_offset(self) -> int | None:
        return self._last_row[2] if self._last_row[1] else None

    def index(self) -> Index:
        def settled(seen: dict[str, list[Any]]) -> dict[str, list[Any]]:
            return {
                form: seen[form] for form in sorted(seen) if "text" not in seen or form in ("text", "~null")
            }

        names, empty_row = self._dialect.names, min(self._empty_rows, default=0)
        # With one column an empty row is a blank line, and people leave those at the end of any file.
        is_margin = len(names) == 1 and empty_row > self._last_row[0]
        return {
            "dialect": asdict(self._dialect),
            "forms": {name: settled(seen) for name, seen in self._forms.items()},
            "sizes": dict(zip(names, self._sizes.tolist(), strict=True)),
            "dated": [names[at] for at in np.flatnonzero(self._date_votes > 0).tolist()],
            "total": self._last_row[0] if self._last_row[1] else None,
            "empty_row": None if is_margin else empty_row,
        }

    def _count(self, piece: Piece, faults: dict[int, Exception]) -> bool:
        good = np.delete(piece.records.rows, list(faults))
        if not len(good):
            return False
        names, nulls = self._dialect.names, sorted(cells.NULLS)
        records = TextRecords(piece.records.joined(good), piece.records.syntax)
        columns: Iterator[tuple[int, pa.Array]]
        if len(names) > fields.WIDE:
            every = fields.parse_cells(records, len(names), range(len(names)), nulls, text_nulls=True)
            columns = self._count_common(cells.without(every, self._null_values), piece, good)
        else:
            types = dict.fromkeys(names, pa.string())
            parsed = fields.parse_columns(records, names, types, nulls, text_nulls=True).values()
            with self._lock:
                self._sizes += [column.nbytes for column in parsed]
            columns = enumerate(cells.without(column, self._null_values) for column in parsed)
        has_dump_nulls = _DUMP_NULL.encode() in records.data
        for at, column in columns:
            seen = self._forms[names[at]]
            found = {} if "text" in seen else cells.forms(column)
            if has_dump_nulls and cells.without(column, [_DUMP_NULL]).null_count > column.null_count:
                found["~null"] = _DUMP_NULL
            firsts = {
                form: [piece.line_of(good[cells.position(column, example)]) if example else 0, example]
                for form, example in found.items()
                if form not in seen or seen[form][0] > piece.line
            }
            votes = self._votes(column)
            with self._lock:
                self._date_votes[at] += votes
                seen.update({form: min(seen.get(form, first), first) for form, first in firsts.items()})
        return not faults

    def _votes(self, column: pa.Array) -> int:
        if not self._date_format:
            return 0
        filled = cells.trimmed(column).drop_null()
        return len(filled) - 2 * dates.parse(filled, [self._date_format]).null_count

    def _count_common(self, every: pa.Array, piece: Piece, good: Ints) -> Iterator[tuple[int, pa.Array]]:
        """Counts the common forms in all columns at once, and yields the columns that have others."""
        names, rows = self._dialect.names, len(good)
        bits = cells.common_forms(every).reshape(-1, rows)
        found = np.bitwise_or.reduce(bits, axis=1)
        lengths = np.where(bits, view_of(pc.binary_length(every), np.int32).reshape(-1, rows), 0)
        with self._lock:
            # As Arrow counts a column: its text, its offsets, and a bitmap if it has nulls.
            self._sizes += lengths.sum(axis=1) + 4 * rows + (bits == 0).any(axis=1) * -(-rows // 8)
            new, self._common = found & ~self._common, self._common | found
            for bit, form in enumerate(cells.COMMON):
                for at in np.flatnonzero(new >> bit & 1).tolist():
                    first: list[Any] = [0, ""]
                    if form.endswith("?"):
                        row = int(np.argmax(bits[at] == 1 << bit))
                        first = [piece.line_of(good[row]), every[at * rows + row].as_py()]
                    self._forms[names[at]].setdefault(form, first)
        for at in np.flatnonzero((found >> len(cells.COMMON) > 0) | bool(self._date_format)).tolist():
            yield at, every.slice(at * rows, rows)
