"""Notices the cells of a streamed CSV that the types from its start would change in silence."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from stoker.core.errors import DataError, quoted
from stoker.core.keys import Ints
from stoker.protocols.source import Stored
from stoker.sources.casting import excerpt
from stoker.sources.text import cells
from stoker.sources.text.csv import CsvOptions, CsvSource
from stoker.storage import File

#: Arrow takes `007` and `0x1F` for numbers, and rounds a long integer to a float. A scan would keep the text.
_CODE, _LONG = "0[0-9xX]", "[0-9]{16}"
#: Most blocks of numbers have no such text anywhere, and need not be parsed twice.
_ANYWHERE = f"(^|[^0-9.])({_CODE}|{_LONG})"


class CsvSample(CsvSource):
    """The start of a stream's first file. It also reads the later rows, which its scan has not seen."""

    def __init__(self, name: str, files: Sequence[File], options: CsvOptions) -> None:
        super().__init__(name, files, options)
        self._guessed = {one.name: one.type for one in self.schema if one.name not in (options.types or ())}

    def read(self, block: int, rows: Ints, columns: Sequence[str]) -> Stored:
        stored, (part, own, _) = super().read(block, rows, columns), self.part_of(block)
        guessed = {name: self._guessed[name] for name in columns if name in self._guessed}
        doubtful = [name for name, to in guessed.items() if pa.types.is_null(to)]
        numbers = [name for name, to in guessed.items() if to in (pa.int64(), pa.uint64(), pa.float64())]
        if numbers and pc.any(pc.match_substring_regex(part.records(own).array(), _ANYWHERE)).as_py():
            doubtful += numbers
        if not doubtful:
            return stored
        as_text = copy.copy(self)
        as_text._readings = dict.fromkeys(doubtful, cells.Reading(pa.string()))
        for name, texts in CsvSource.read(as_text, block, rows, doubtful).columns.items():
            kind = "is empty" if pa.types.is_null(guessed[name]) else f"is {guessed[name]}"
            for row, text in _changed(texts, guessed[name]):
                cause = (
                    f"column {quoted([name])} holds {excerpt(text)}, which would not be kept, since the "
                    f"column {kind} at the start of the first file. Pass the right type in types=."
                )
                stored.faults.setdefault(row, DataError(cause))
        return stored


def _changed(texts: pa.Array, to: pa.DataType) -> Iterator[tuple[int, str]]:
    """Yields the row and the text of each cell that converts to a type, but loses something on the way."""
    texts = cells.trimmed(texts)
    pattern = "." if pa.types.is_null(to) else f"^[+-]?({_CODE}|{_LONG}[0-9]*$)"
    pattern = f"^[+-]?{_CODE}" if pa.types.is_integer(to) else pattern
    rows = pc.indices_nonzero(pc.match_substring_regex(texts, pattern))
    for row, text in zip(rows.to_pylist(), texts.take(rows).to_pylist(), strict=True):
        digits = text.lstrip("+-")
        is_exact = len(digits) == 16 and "1" <= digits <= str(cells.EXACT)
        if not (is_exact and pa.types.is_floating(to)):
            yield row, text
