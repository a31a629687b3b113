"""Where the records of a text lie, found with array operations rather than a loop over its bytes.

A record is a line, or in CSV several lines whose ends are quoted. Lines end in LF, CRLF or CR.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stoker.core.errors import DataError
from stoker.core.keys import Ints
from stoker.storage.binary import binary_array, data_and_offsets
from stoker.table.columns import take_rows

BLOCK_BYTES = 2 << 20
LONGEST_RECORD = 64 << 20

#: The delimiter that stands for any run of spaces and tabs.
WHITESPACE = "whitespace"

_LF, _CR, _SPACE, _NOT_UTF8 = b"\n\r \xff"
_NOWHERE = np.zeros(0, np.int64)
#: Ctrl-Z ends files that DOS tools wrote.
_BLANKS = b" \t\r\n\x1a"


def byte_set(members: bytes) -> NDArray[np.bool_]:
    table = np.zeros(256, bool)
    table[list(members)] = True
    return table


@dataclass(frozen=True)
class Syntax:
    """How a text is split into records and fields. The default is plain lines, as in JSON Lines."""

    #: One character, several, or `WHITESPACE`.
    delimiter: str = ""
    #: Whether a space after a delimiter belongs to the delimiter.
    spaced: bool = False
    quote: str = ""
    escape: str = ""
    #: Whether a record of only delimiters is a row, and whether a blank line is one too.
    keep_empty: bool = False
    keep_blank: bool = False


@dataclass(frozen=True)
class TextRecords:
    """A text that begins at the start of a record."""

    data: bytes
    syntax: Syntax = Syntax()

    @cached_property
    def codes(self) -> NDArray[np.uint8]:
        return np.frombuffer(self.data, np.uint8)

    @cached_property
    def escapes(self) -> Ints:
        """The escape characters that apply to the byte after them: every other one in a run."""
        escape = self.syntax.escape.encode()
        if not escape or escape not in self.data:
            return _NOWHERE
        places = np.flatnonzero(self.codes == escape[0])
        run_starts = np.maximum.accumulate(np.where(np.diff(places, prepend=-2) != 1, places, 0))
        return places[((places - run_starts) & 1 == 0) & (places + 1 < len(self.data))]

    @cached_property
    def unescaped(self) -> NDArray[np.uint8]:
        """The bytes, with each escaped one replaced by a byte that has no meaning."""
        if not len(self.escapes):
            return self.codes
        codes = self.codes.copy()
        codes[self.escapes + 1] = _NOT_UTF8
        return codes

    @cached_property
    def line_ends(self) -> Ints:
        """The last byte of each line end."""
        ends = np.flatnonzero(self.codes == _LF)
        if b"\r" not in self.data:
            return ends
        returns = np.flatnonzero(self.codes == _CR)
        alone = returns[self.codes.take(returns + 1, mode="clip") != _LF]
        return np.union1d(ends, alone) if len(alone) else ends

    @cached_property
    def _gaps(self) -> tuple[Ints, Ints]:
        """Where each delimiter starts and ends, inside quotes too. Indentation counts as white space."""
        codes, delimiter = self.unescaped, self.syntax.delimiter.encode()
        if self.syntax.delimiter == WHITESPACE:
            edges = np.flatnonzero(np.diff(byte_set(b" \t")[codes], prepend=False, append=False))
            return edges[::2], edges[1::2]
        if len(delimiter) == 1:
            starts = np.flatnonzero(codes == delimiter[0])
        else:
            marked = codes.tobytes().replace(delimiter, bytes([_NOT_UTF8]) + delimiter[1:])
            starts = np.flatnonzero(np.frombuffer(marked, np.uint8) != codes)
        ends = starts + len(delimiter)
        if self.syntax.spaced:
            ends += (codes.take(ends, mode="clip") == _SPACE) & (ends < len(codes))
        return starts, ends

    @property
    def has_simple_delimiter(self) -> bool:
        return len(self.syntax.delimiter.encode()) == 1 and not self.syntax.spaced

    @cached_property
    def quote_runs(self) -> tuple[Ints, Ints, NDArray[np.bool_]]:
        """The start and length of each run of quotes, and whether it stands where a field would start."""
        quote = self.syntax.quote.encode()
        if not quote or quote not in self.data:
            return _NOWHERE, _NOWHERE, np.zeros(0, bool)
        quotes = np.flatnonzero(self.unescaped == quote[0])
        firsts = np.flatnonzero(np.diff(quotes, prepend=-2) != 1)
        starts = quotes[firsts]
        simple = self.syntax.delimiter.encode() if self.has_simple_delimiter else b""
        leading = byte_set(simple + b"\r\n")[self.unescaped[starts - 1]] | (starts == 0)
        if not simple:
            leading |= np.isin(starts, self._gaps[1])
        return starts, np.diff(firsts, append=len(quotes)), leading

    @cached_property
    def _quoting(self) -> tuple[Ints, NDArray[np.bool_]]:
        """The places where quoting may change, and whether it is on before the first and after each.

        These are the rules of Python's `csv` and of Arrow. A run of quotes of even length changes nothing.
        An odd run closes an open field; otherwise it opens one if it starts a field, and is plain text if
        not. So odd runs at a field's start toggle the state and all others clear it.
        """
        starts, lengths, leading = self.quote_runs
        odd = lengths & 1 == 1
        toggles = leading[odd]
        toggled = np.cumsum(toggles)
        since_clear = toggled - np.maximum.accumulate(np.where(toggles, 0, toggled))
        return starts[odd], np.append(False, since_clear & 1 == 1)

    def in_quotes(self, places: Ints) -> NDArray[np.bool_]:
        changes, quoted = self._quoting
        return quoted[np.searchsorted(changes, places)] if len(changes) else np.zeros(len(places), bool)

    @property
    def ends_in_quote(self) -> bool:
        return bool(self._quoting[1][-1])

    @cached_property
    def bounds(self) -> Ints:
        """Record `i` is `data[bounds[i]:bounds[i + 1]]`, with its line end."""
        ends = self.line_ends
        bounds = np.append(0, ends[~self.in_quotes(ends) & (self.unescaped[ends] != _NOT_UTF8)] + 1)
        return bounds if bounds[-1] == len(self.data) else np.append(bounds, len(self.data))

    @cached_property
    def rows(self) -> Ints:
        """The records that hold more than white space and delimiters, and empty ones if those are kept."""
        starts, codes, delimiter = self.bounds[:-1], self.codes, self.syntax.delimiter.encode()
        if self.syntax.keep_blank:
            return np.arange(len(starts))
        if len(delimiter) > 1:
            if self.syntax.delimiter != WHITESPACE:
                codes = np.frombuffer(self.data.replace(delimiter, b" " * len(delimiter)), np.uint8)
            delimiter = b""
        filled = ~byte_set(_BLANKS + delimiter)
        kept = filled[codes[starts]]
        for step in range(1, 5):
            if kept.all():
                break
            kept |= filled[codes[np.minimum(starts + step, self.bounds[1:] - 1)]]
        if not kept.all():
            kept = np.logical_or.reduceat(filled[codes], starts)
            if self.syntax.keep_empty:
                kept |= self.widths > 1
        return np.flatnonzero(kept)

    @cached_property
    def gaps(self) -> tuple[Ints, Ints, NDArray[np.bool_]]:
        """The start and end of each delimiter outside quotes, and whether it stands between two fields."""
        starts, ends = self._gaps
        if len(self._quoting[0]):
            outside = ~self.in_quotes(starts)
            starts, ends = starts[outside], ends[outside]
        if self.syntax.delimiter != WHITESPACE:
            return starts, ends, np.ones(len(starts), bool)
        breaks, codes = byte_set(b"\r\n"), self.unescaped
        at_edge = (starts == 0) | (ends == len(codes)) | breaks[codes[starts - 1]]
        return starts, ends, ~(at_edge | breaks[codes.take(ends, mode="clip")])

    @cached_property
    def widths(self) -> Ints:
        """The number of fields in each record."""
        starts, _, separating = self.gaps
        return np.diff(np.searchsorted(starts[separating], self.bounds)) + 1

    def __getitem__(self, record: int) -> bytes:
        return self.data[self.bounds[record] : self.bounds[record + 1]]

    def array(self) -> pa.Array:
        return binary_array(self.data, self.bounds)

    def joined(self, records: Ints) -> bytes:
        """The text of some records, which ascend."""
        if len(records) == len(self.bounds) - 1:
            return self.data
        data, offsets = data_and_offsets(take_rows(self.array(), records))
        return data[: offsets[-1]].tobytes()

    def lines_before(self, record: int) -> int:
        return int(np.searchsorted(self.line_ends, self.bounds[record]))


@dataclass(frozen=True)
class Piece:
    """A block's records, and where they lie in the whole text."""

    records: TextRecords
    start: int
    line: int

    def line_of(self, record: int) -> int:
        return self.line + self.records.lines_before(record)


def cut(chunks: Iterable[bytes], name: str, syntax: Syntax, start: int, line: int) -> Iterator[Piece]:
    """Cuts a text into blocks of whole records from `start` on, wherever its chunks happen to end."""
    stream = iter(chunks)
    held = bytearray()
    skip, size = start, BLOCK_BYTES
    while True:
        while len(held) <= skip + size and (chunk := next(stream, None)) is not None:
            held += chunk
        del held[:skip]
        if len(held) <= size:
            if held:
                yield Piece(TextRecords(bytes(held), syntax), start, line)
            return
        # The extra byte tells a CR that ends a line from the first half of a CRLF.
        ahead = TextRecords(bytes(memoryview(held)[: size + 1]), syntax)
        skip = int(ahead.bounds[-2])
        if skip:
            yield Piece(_all_but_last(ahead), start, line)
            start, line, size = start + skip, line + ahead.lines_before(-2), BLOCK_BYTES
        elif size < LONGEST_RECORD:
            size = min(2 * size, LONGEST_RECORD)
        else:
            hint = "It may not be text, or be a JSON document, which read_json reads"
            if ahead.ends_in_quote:
                hint = "A quote opened there may never be closed. If quotes are plain text, pass quote=None"
            raise DataError(
                f"{name}, line {line}: the row is longer than the limit of {LONGEST_RECORD >> 20} MiB. "
                f"{hint}."
            )


def _all_but_last(records: TextRecords) -> TextRecords:
    """Drops the last record, keeping what is already known of the others."""
    size = records.bounds[-2]
    changes, quoted = records._quoting
    kept = np.searchsorted(changes, size)
    runs = np.searchsorted(records.quote_runs[0], size)
    shorter = TextRecords(records.data[:size], records.syntax)
    vars(shorter).update(
        bounds=records.bounds[:-1],
        line_ends=records.line_ends[: records.lines_before(-2)],
        quote_runs=tuple(values[:runs] for values in records.quote_runs),
        _quoting=(changes[:kept], quoted[: kept + 1]),
    )
    return shorter
