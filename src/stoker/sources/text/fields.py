"""Splits rows of CSV into cells with Arrow's parser, rewriting first what that parser does not know."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.csv

from stoker.core.errors import DataError
from stoker.sources.text.lines import WHITESPACE, Syntax, TextRecords, byte_set
from stoker.table.columns import take_rows

#: Arrow reserves a block's size for every column of text, so more than this many are parsed as one column.
WIDE = 1024

_CONTROL_BYTES = [bytes([code]) for code in range(31, 0, -1) if code not in b"\r\n"]


def parse_columns(
    records: TextRecords,
    names: Sequence[str],
    types: Mapping[str, pa.DataType],
    nulls: Sequence[str],
    *,
    text_nulls: bool,
) -> dict[str, pa.Array]:
    """The columns in `types`, of rows whose fields are `names`. ArrowInvalid if one does not fit."""
    delimiter = _arrow_delimiter(records)
    text = _rewritten(records, delimiter, delimiter)
    table = _read(text, records.syntax, delimiter, names, types, nulls, text_nulls, cell_lines=False)
    return {name: _whole(column) for name, column in zip(types, table.columns, strict=True)}


def parse_cells(
    records: TextRecords, width: int, columns: Sequence[int], nulls: Sequence[str], *, text_nulls: bool
) -> pa.Array:
    """The cells of the columns with these numbers as text, one column after the other."""
    records = TextRecords(records.joined(records.rows), records.syntax)
    if (records.widths != width).any():
        raise pa.ArrowInvalid("a row has another number of fields")
    delimiter = _arrow_delimiter(records)
    text = _rewritten(records, delimiter, b"\n")
    text += b"" if records.data.endswith((b"\r", b"\n")) else b"\n"
    types = {"cell": pa.string()}
    table = _read(text, records.syntax, delimiter, ["cell"], types, nulls, text_nulls, cell_lines=True)
    places = np.add.outer(np.asarray(columns, np.int64), np.arange(len(records.widths)) * width)
    return take_rows(_whole(table.column(0)), places.ravel())


def _whole(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _arrow_delimiter(records: TextRecords) -> bytes:
    """Arrow takes one byte, so a longer delimiter is replaced by a byte that the text does not hold."""
    if len(delimiter := records.syntax.delimiter.encode()) == 1:
        return delimiter
    for spare in _CONTROL_BYTES:
        if spare not in records.data:
            return spare
    raise DataError("the text holds every control character, so it seems to be binary data. Check the file.")


def _rewritten(records: TextRecords, delimiter: bytes, separator: bytes) -> bytes:
    """The text with the one byte `separator` between its fields, and with escapes as Arrow reads them."""
    if records.has_simple_delimiter and separator == delimiter and not len(records.escapes):
        return records.data
    codes, syntax = records.codes.copy(), records.syntax
    starts, ends, separating = records.gaps
    # A CR that ends a row must not join an LF that replaces the delimiter after it.
    row_ends = records.bounds[1:] - 1
    codes[row_ends[records.unescaped[row_ends] == ord("\r")]] = ord("\n")
    codes[starts[separating]] = separator[0]
    edges = np.zeros(len(codes) + 1, np.int8)
    edges[starts + separating] += 1
    edges[ends] -= 1
    copies = 1 - np.cumsum(edges[:-1], dtype=np.int8)
    # Before a character that needs no escape, as in C:\data or \N, the escape character is text itself.
    special = byte_set(f"{syntax.quote}{syntax.escape}\r\n".encode())
    special[list(b" \t" if syntax.delimiter == WHITESPACE else syntax.delimiter.encode()[:1])] = True
    copies[records.escapes[~special[records.codes[records.escapes + 1]]]] = 2
    return codes.repeat(copies).tobytes()


def _read(
    text: bytes,
    syntax: Syntax,
    delimiter: bytes,
    names: Sequence[str],
    types: Mapping[str, pa.DataType],
    nulls: Sequence[str],
    text_nulls: bool,
    *,
    cell_lines: bool,
) -> pa.Table:
    # Arrow drops one byte-order mark, which must not be a U+FEFF that the first cell starts with.
    text = b"\xef\xbb\xbf" + text if text.startswith(b"\xef\xbb\xbf") else text
    return pyarrow.csv.read_csv(
        pa.BufferReader(text),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=len(text) + 16, column_names=names),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter.decode(),
            quote_char=syntax.quote or False,
            escape_char=syntax.escape or False,
            newlines_in_values=True,
            ignore_empty_lines=not (cell_lines or syntax.keep_blank),
        ),
        pyarrow.csv.ConvertOptions(
            check_utf8=False,
            column_types=types,
            include_columns=list(types),
            null_values=nulls,
            strings_can_be_null=text_nulls,
        ),
    )
