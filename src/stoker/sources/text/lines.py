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

_LF, _CR, _SPACE, _QUOTE = b'\n\r "'
#: Ctrl-Z ends files that DOS tools wrote.
_BLANKS = b" \t\r\n\x1a"


def byte_set(members: bytes) -> NDArray[np.bool_]:
    table = np.zeros(256, bool)
    table[list(members)] = True
    return table


@dataclass(frozen=True)
class TextRecords:
    """A text that begins at the start of a record. Without a `delimiter`, quotes mean nothing."""

    data: bytes
    delimiter: bytes = b""
    #: Whether a space after a delimiter belongs to the delimiter.
    spaced: bool = False

    @cached_property
    def codes(self) -> NDArray[np.uint8]:
        return np.frombuffer(self.data, np.uint8)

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
    def _quoting(self) -> tuple[Ints, NDArray[np.bool_]]:
        """The places where quoting may change, and whether it is on before the first and after each.

        These are the rules of Python's `csv` and of Arrow. A run of quotes of even length changes nothing.
        An odd run closes an open field; otherwise it opens one if it starts a field, and is plain text if
        not. So odd runs at a field's start toggle the state and all others clear it.
        """
        if not self.delimiter or b'"' not in self.data:
            return np.empty(0, np.int64), np.zeros(1, bool)
        quotes = np.flatnonzero(self.codes == _QUOTE)
        firsts = np.flatnonzero(np.diff(quotes, prepend=-2) != 1)
        runs = quotes[firsts[np.diff(firsts, append=len(quotes)) & 1 == 1]]
        before = self.codes[runs - 1]
        toggles = byte_set(self.delimiter + b"\r\n")[before] | (runs == 0)
        if self.spaced:
            toggles |= (before == _SPACE) & (self.codes.take(runs - 2, mode="clip") == self.delimiter[0])
        toggled = np.cumsum(toggles)
        since_clear = toggled - np.maximum.accumulate(np.where(toggles, 0, toggled))
        return runs, np.append(False, since_clear & 1 == 1)

    def unquoted(self, places: Ints) -> Ints:
        changes, quoted = self._quoting
        return places[~quoted[np.searchsorted(changes, places)]] if len(changes) else places

    @property
    def ends_in_quote(self) -> bool:
        return bool(self._quoting[1][-1])

    @cached_property
    def bounds(self) -> Ints:
        """Record `i` is `data[bounds[i]:bounds[i + 1]]`, with its line end."""
        bounds = np.append(0, self.unquoted(self.line_ends) + 1)
        return bounds if bounds[-1] == len(self.data) else np.append(bounds, len(self.data))

    @cached_property
    def rows(self) -> Ints:
        """The records that hold more than white space and delimiters."""
        filled = ~byte_set(_BLANKS + self.delimiter)
        starts = self.bounds[:-1]
        kept = filled[self.codes[starts]]
        for step in range(1, 5):
            if kept.all():
                break
            kept |= filled[self.codes[np.minimum(starts + step, self.bounds[1:] - 1)]]
        if not kept.all():
            kept = np.logical_or.reduceat(filled[self.codes], starts)
        return np.flatnonzero(kept)

    @cached_property
    def delimiters(self) -> Ints:
        return self.unquoted(np.flatnonzero(self.codes == self.delimiter[0]))

    @cached_property
    def widths(self) -> Ints:
        """The number of fields in each record."""
        return np.diff(np.searchsorted(self.delimiters, self.bounds)) + 1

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


def cut(
    chunks: Iterable[bytes], name: str, delimiter: bytes, spaced: bool, start: int, line: int
) -> Iterator[Piece]:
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
                yield Piece(TextRecords(bytes(held), delimiter, spaced), start, line)
            return
        # The extra byte tells a CR that ends a line from the first half of a CRLF.
        ahead = TextRecords(bytes(memoryview(held)[: size + 1]), delimiter, spaced)
        skip = int(ahead.bounds[-2])
        if skip:
            yield Piece(_all_but_last(ahead), start, line)
            start, line, size = start + skip, line + ahead.lines_before(-2), BLOCK_BYTES
        elif size < LONGEST_RECORD:
            size = min(2 * size, LONGEST_RECORD)
        else:
            hint = "A quote opened there may never be closed" if ahead.ends_in_quote else "It may not be text"
            raise DataError(
                f"{name}, line {line}: the row is longer than the limit of {LONGEST_RECORD >> 20} MiB. "
                f"{hint}."
            )


def _all_but_last(records: TextRecords) -> TextRecords:
    """Drops the last record, keeping what is already known of the others."""
    size = records.bounds[-2]
    changes, quoted = records._quoting
    kept = np.searchsorted(changes, size)
    shorter = TextRecords(records.data[:size], records.delimiter, records.spaced)
    vars(shorter).update(
        bounds=records.bounds[:-1],
        line_ends=records.line_ends[: records.lines_before(-2)],
        _quoting=(changes[:kept], quoted[: kept + 1]),
    )
    return shorter
