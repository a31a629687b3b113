"""Tells a CSV file's delimiter, title and header from its first rows, or says which option settles them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from stoker.core.errors import ConfigError, quoted
from stoker.sources.casting import excerpt
from stoker.sources.text.cells import NULLS
from stoker.sources.text.lines import TextRecords

MOST_COLUMNS = 100_000

_DELIMITERS = (b",", b";", b"\t", b"|")
_SAMPLE_ROWS = 200
_NUMBER = re.compile(r"[+-]?(\d[\d.,]*|[.,]\d+)([eE][+-]?\d+)?")
_EXCEL_HINT = re.compile(rb'"?sep=([^\r\n])"?(\r\n|\r|\n)')


@dataclass(frozen=True)
class Overrides:
    """What the caller said of the dialect."""

    delimiter: str | None = None
    skip_rows: int | None = None
    names: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    spaced: bool
    #: A name for every field of a row, and the ones among them that the file left blank.
    names: Sequence[str]
    unnamed: Sequence[str]
    #: The header without its line end, in Latin-1 so that any bytes fit; empty if there is none.
    header: str
    #: The offset and the line number of the first record after the header.
    start: int
    line: int


def sniff(head: bytes, whole: bool, name: str, given: Overrides) -> Dialect | None:
    """The dialect of a text that starts with `head`, or None if that holds no complete row."""
    lines = TextRecords(head)
    hint = _EXCEL_HINT.match(head)
    skipped = min(given.skip_rows or int(bool(hint)), len(lines.bounds) - 1)
    start = int(lines.bounds[skipped])
    text = head[start:]
    if given.delimiter or hint:
        delimiter = given.delimiter.encode() if given.delimiter else hint[1]  # type: ignore[index]
    else:
        delimiter = _delimiter(text, whole, name, given)
    records = TextRecords(text, delimiter, _is_spaced(text, delimiter))
    sample = _sample(records, whole)
    if not sample:
        return None
    if records.widths[sample].max() > MOST_COLUMNS:
        raise ConfigError(f"{name} has more than the limit of {MOST_COLUMNS:,} columns.")
    rows = [_cells(records, record) for record in sample]
    if not given.delimiter:
        _refuse_spaces(rows, name)

    if given.names is not None:
        if len(given.names) not in map(len, rows):
            raise ConfigError(
                f"{name}: names= has {len(given.names)} names, but the first row has {len(rows[0])} fields. "
                "Give a name for each, or pass delimiter= if they are not told apart rightly."
            )
        cells, header, first = list(given.names), b"", 0
    else:
        at = 0
        if given.skip_rows is None:
            at = _header_row(rows, sample, name)
            _require_header(rows[at], rows[at + 1 :], name, skipped + records.lines_before(sample[at]))
        cells, header, first = rows[at], records[sample[at]].rstrip(b"\r\n"), sample[at] + 1
        body = rows[at + 1 :]
        if body and all(row[len(cells) :] == [""] for row in body):
            cells = [*cells, ""]
    names = _distinct(cells)
    return Dialect(
        delimiter.decode(),
        records.spaced,
        names,
        [new for new, old in zip(names, cells, strict=True) if not old],
        header.decode("latin-1"),
        start + int(records.bounds[first]),
        1 + skipped + records.lines_before(first),
    )


def _sample(records: TextRecords, whole: bool) -> list[int]:
    rows = records.rows
    return (rows if whole else rows[rows < len(records.bounds) - 2])[:_SAMPLE_ROWS].tolist()


def _cells(records: TextRecords, record: int) -> list[str]:
    start = int(records.bounds[record])
    first, last = np.searchsorted(records.delimiters, records.bounds[record : record + 2])
    text = records[record]
    cuts = [-1, *(records.delimiters[first:last] - start).tolist(), len(text)]
    cells = (text[a + 1 : b].decode(errors="replace").strip() for a, b in pairwise(cuts))
    return [c[1:-1].replace('""', '"').strip() if len(c) > 1 and c[0] == c[-1] == '"' else c for c in cells]


def _usual_width(widths: Sequence[int]) -> int:
    counts = Counter(widths)
    return max(counts, key=lambda width: (counts[width], width == widths[0] > 1, width))


def _delimiter(text: bytes, whole: bool, name: str, given: Overrides) -> bytes:
    """The candidate that splits the most rows into one number of fields."""
    scores = {}
    for candidate in _DELIMITERS:
        if candidate not in text:
            continue
        records = TextRecords(text, candidate, _is_spaced(text, candidate))
        if widths := records.widths[_sample(records, whole)].tolist():
            width = len(given.names) if given.names else _usual_width(widths)
            if width > 1 and width in widths:
                share = widths.count(width) / len(widths)
                # Rows of decimal commas agree with each other, but not with their header.
                scores[candidate] = (share + (widths[0] == width) / 2, candidate == b"\t")
            elif widths[0] > 1 and not given.names:
                scores[candidate] = (0.0, candidate == b"\t")
    best = [candidate for candidate, score in scores.items() if score == max(scores.values())]
    if len(best) > 1:
        raise ConfigError(
            f"{name}: the fields may be separated by any of {quoted(c.decode() for c in best)}. "
            f'Say which, as in delimiter="{best[-1].decode()}".'
        )
    return best[0] if best else b","


def _is_spaced(text: bytes, delimiter: bytes) -> bool:
    """Whether the file was typed as `a, b, c`."""
    if delimiter in b" \t" or delimiter + b" " not in text:
        return False
    records = TextRecords(text, delimiter, spaced=True)
    end = records.bounds[min(_SAMPLE_ROWS, len(records.bounds) - 1)]
    following = records.codes.take(records.delimiters[records.delimiters < end - 1] + 1)
    return bool(
        2 * np.count_nonzero(following == ord(" ")) > len(following)
        and np.isin(following, list(b' "\r\n')).all()
    )


def _is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def _refuse_spaces(rows: Sequence[Sequence[str]], name: str) -> None:
    """What `numpy.savetxt` writes would pass for one column of text, with its first row as the header."""
    lines = [row[0].removeprefix("# ").split() if len(row) == 1 else [] for row in rows]
    numbers = all(_is_number(word) or word in NULLS for line in lines[1:] for word in line)
    if len(lines) > 1 and len(lines[0]) > 1 and len(set(map(len, lines))) == 1 and numbers:
        raise ConfigError(
            f'{name}: the fields seem to be separated by spaces. Pass delimiter=" " if one space stands '
            'between them, or delimiter="," to keep each line whole, and names=[...] if there is no header.'
        )


def _numeric_columns(rows: Sequence[Sequence[str]], width: int) -> list[int]:
    columns = zip(*(row for row in rows if len(row) == width), strict=True)
    filled = ([cell for cell in column if cell not in NULLS] for column in columns)
    return [at for at, cells in enumerate(filled) if cells and all(map(_is_number, cells))]


def _header_row(rows: list[list[str]], records: Sequence[int], name: str) -> int:
    """The first row that is not a title. Only clear titles are passed over: a wrong guess would lose rows."""
    width = _usual_width([len(row) for row in rows])
    # A comment may hold delimiters. But where numbers follow it, it is the header, as NumPy writes one.
    comments = next((at for at, row in enumerate(rows) if not row[0].startswith("# ")), 0)
    if comments and len(below := rows[comments]) == width and not any(map(_is_number, below)):
        numeric = _numeric_columns(rows[comments + 1 :], width)
        if numeric and all(below[column] not in NULLS for column in numeric):
            return comments

    def is_title(at: int) -> bool:
        row = rows[at]
        if len(row) != width:
            return True
        # Spreadsheets pad a title with empty cells to the width of the table.
        return width > 1 and at + 1 < len(rows) and sum(map(bool, row)) == 1 and (width > 2 or bool(row[0]))

    at = next((at for at in range(len(rows)) if not is_title(at)), 0)
    if at == 0:
        return 0
    header, body = rows[at], rows[at + 1 :]
    numeric = _numeric_columns(body, width)
    one_cell = all(sum(map(bool, row)) == 1 for row in rows[:at])
    if any(map(_is_number, header)) and not (one_cell and _is_series(header)):
        if len(rows[0]) > 1 and not (one_cell and len(rows[0]) > width):
            return _first_is_header(rows, width, name)
    elif width > 1 and (
        any(header[column] not in NULLS for column in numeric)
        or records[at] - records[0] > at
        or (one_cell and all(header) and (width > 2 or " " in rows[0][0]))
    ):
        return at
    elif len(rows[0]) > 1:
        return _first_is_header(rows, width, name)
    raise _unclear_start(rows, width, name)


def _first_is_header(rows: list[list[str]], width: int, name: str) -> int:
    """Accepts a header that some rows agree with; the others are then bad rows."""
    first = rows[0]
    if any(len(row) == len(first) or row[len(first) :] == [""] for row in rows[1:]) or len(rows) <= 2:
        return 0
    raise _unclear_start(rows, width, name)


def _unclear_start(rows: list[list[str]], width: int, name: str) -> ConfigError:
    return ConfigError(
        f"{name}: the first row, which starts with {excerpt(rows[0][0])}, has {sum(map(bool, rows[0]))} "
        f"field(s) where most rows have {width}, so it may be a title or the header. Pass skip_rows= with "
        "the number of lines above the header (0 for none), names=[...] to name the columns yourself, or "
        "delimiter= if the fields are not told apart rightly."
    )


def _is_series(cells: Sequence[str]) -> bool:
    """Whether the numbers among the cells are column names: 0, 1, 2 as pandas writes them, or years."""
    numbers = [cell for cell in cells if _is_number(cell)]
    if len(numbers) > 2 and numbers == [str(n) for n in range(len(numbers))]:
        return True
    years = all(re.fullmatch(r"(19|20)\d\d", number) for number in numbers)
    return years and len(numbers) > 1 and numbers == sorted(set(numbers))


def _require_header(header: list[str], body: list[list[str]], name: str, lines_above: int) -> None:
    numeric = _numeric_columns(body, len(header))
    cells = [header[column] for column in numeric if header[column] not in NULLS]
    if cells and all(map(_is_number, cells)) and not _is_series(header):
        raise ConfigError(
            f"{name}, line {lines_above + 1}: the first row holds numbers such as {excerpt(cells[0])}, as "
            "the rows below do, so the file seems to have no header. Pass names=[...] to name its "
            f"{len(header)} column(s), or skip_rows={lines_above} if that row is the header."
        )
    numeric = _numeric_columns(body[1:], len(header)) if len(body) > 3 and len(body[0]) == len(header) else []
    words = [cell for column in numeric if (cell := body[0][column]) not in NULLS]
    if len(words) > 1 and not any(map(_is_number, words)) and len(set(words)) > 1:
        raise ConfigError(
            f"{name}: the row below the header has words such as {excerpt(words[0])} where the others have "
            f"numbers, so the header may take two rows. Pass skip_rows={lines_above + 1} for the names in "
            f"that row, skip_rows={lines_above + 2} with names=, or skip_rows={lines_above} if it is data."
        )


def _distinct(cells: Sequence[str]) -> list[str]:
    names: dict[str, None] = {}
    taken = set(cells)
    repeats: Counter[str] = Counter()
    for at, cell in enumerate(cells):
        name = stem = cell or f"column_{at + 1}"
        while name in names or (name != cell and name in taken):
            repeats[stem] += 1
            name = f"{stem}_{repeats[stem] + 1}"
        names[name] = None
    return list(names)
