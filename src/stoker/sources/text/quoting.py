"""Tells from a file's quotes whether its writer quoted fields, escaped quotes, or left them as text."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

import numpy as np

from stoker.sources.text.lines import WHITESPACE, Piece, Syntax, TextRecords, byte_set

#: Text holds these so often that writers who separate fields with them always quote.
_ALWAYS_QUOTED = (",", ";")


@dataclass(frozen=True)
class Quotes:
    """How the quotes of some blocks look when they are read as quoting. A line is 0 where there is none."""

    #: Quoted fields that end where a field ends, and those with text after their closing quote.
    sound: int = 0
    broken: int = 0
    #: Quotes inside fields that are not quoted, which a writer that quotes would not leave.
    inner: int = 0
    #: Blocks whose broken fields are sound once a backslash is taken for an escape.
    escaped: int = 0
    first_sound: int = 0
    first_broken: int = 0
    #: The first quoted field that spans lines which would each be a whole row.
    first_joining: int = 0
    #: A quote that is never closed, and so swallows the lines after it.
    unclosed: int = 0

    def __add__(self, other: Quotes) -> Quotes:
        mine, others = vars(self), vars(other)
        counts = {name: mine[name] + others[name] for name in ("sound", "broken", "inner", "escaped")}
        lines = {n: min(filter(None, (mine[n], others[n])), default=0) for n in mine if n not in counts}
        return Quotes(**counts, **lines)

    def better_syntax(self, syntax: Syntax) -> Syntax | None:
        """The syntax that the file's writer must have used, if that is not `syntax`."""
        if self.escaped:
            return replace(syntax, escape="\\")
        faults = self.broken + bool(self.unclosed) + bool(self.first_joining and self.inner)
        if syntax.delimiter not in _ALWAYS_QUOTED and faults and faults + self.inner >= self.sound:
            return replace(syntax, quote="")
        return None

    def doubt(self, syntax: Syntax) -> tuple[int, str] | None:
        """The line and the description of a quote that may be plain text."""
        if self.first_joining:
            return self.first_joining, "a quoted field spans lines that look like rows. They are read as one."
        if self.broken:
            return self.first_broken, "text follows the quote that closes a field. The quotes are dropped."
        if syntax.delimiter not in _ALWAYS_QUOTED and 0 < self.sound <= self.inner:
            return self.first_sound, "the quotes around a field are dropped, though others seem to be text."
        return None


def count_quotes(piece: Piece, width: int, *, whole: bool = True) -> Quotes:
    """`width` is the number of fields in a row. Text that is not `whole` may end inside a quoted field."""
    records = piece.records
    if not len(records.quote_runs[0]):
        return Quotes()

    def line(places: np.ndarray) -> int:
        """The line on which the record starts that holds the first of `places`."""
        return (
            piece.line_of(int(np.searchsorted(records.bounds, places[0], "right")) - 1) if len(places) else 0
        )

    sound, broken, inner = _closing_quotes(records)
    last = records[len(records.bounds) - 2]
    unclosed = whole and records.ends_in_quote and len(TextRecords(last).rows) > 1
    if whole and records.ends_in_quote and last.endswith(b"\n") and not unclosed:
        broken = np.append(broken, len(records.data) - 1)
    escaped = False
    if (len(broken) or unclosed) and b"\\" + records.syntax.quote.encode() in records.data:
        other = TextRecords(records.data, replace(records.syntax, escape="\\"))
        other_sound, other_broken, _ = _closing_quotes(other)
        escaped = len(other_sound) > 0 and not len(other_broken)
    return Quotes(
        len(sound),
        len(broken),
        inner,
        int(escaped),
        line(sound),
        line(broken),
        line(records.bounds[_joining_records(records, width)]),
        piece.line_of(-2) if unclosed else 0,
    )


def _closing_quotes(records: TextRecords) -> tuple[np.ndarray, np.ndarray, int]:
    """The places of the closing quotes that end a field and of those that do not, and the inner quotes."""
    starts, lengths, leading = records.quote_runs
    inside, odd = records.in_quotes(starts), lengths & 1 == 1
    last_quotes = (starts + lengths - 1)[np.where(inside, odd, leading & ~odd)]
    delimiter = b" " if records.syntax.delimiter == WHITESPACE else records.syntax.delimiter.encode()
    sound = byte_set(delimiter[:1] + b"\r\n")[records.codes.take(last_quotes + 1, mode="clip")]
    padded_end = re.compile(rb"[ \t]*?(%s|[\r\n\x1a]|\Z)" % re.escape(delimiter)).match
    others = np.flatnonzero(~sound)
    sound[others] = [bool(padded_end(records.data, at + 1)) for at in last_quotes[others].tolist()]
    return last_quotes[sound], last_quotes[~sound], int(np.count_nonzero(~inside & ~leading))


def _joining_records(records: TextRecords, width: int) -> np.ndarray:
    """The records of several lines in which every line, read without quoting, has `width` fields."""
    several_lines = len(records.line_ends) > len(records.bounds) - 1 - (records.data[-1:] not in b"\r\n")
    if records.syntax.delimiter in _ALWAYS_QUOTED or width < 2 or not several_lines:
        return np.zeros(0, np.int64)
    lines = TextRecords(records.data, replace(records.syntax, quote=""))
    firsts = np.searchsorted(lines.bounds, records.bounds)
    all_rows = np.logical_and.reduceat(lines.widths == width, firsts[:-1])
    return np.flatnonzero(all_rows & (np.diff(firsts) > 1))
