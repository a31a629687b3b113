"""Finds the header among the first rows of a CSV file, and notices where there seems to be none."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence

from stoker.core.errors import ConfigError
from stoker.sources.casting import excerpt
from stoker.sources.text.cells import NULLS

_NUMBER = re.compile(r"[+-]?(\d[\d.,]*|[.,]\d+)([eE][+-]?\d+)?")
_YEAR = re.compile(r"(1[5-9]|20)\d\d")
#: What stands for a missing value besides `NULLS`, and would be an odd name.
_GAP = re.compile(r"\\N|None|[-?.]+")
#: The kinds of cell that are values, and hardly ever the name of a column of their own kind.
_VALUES = {
    "a number": _NUMBER,
    "a boolean": re.compile("true|false", re.IGNORECASE),
    "a date or time": re.compile(
        r"(\d{1,4}[-/. ]\w{1,9}[-/. ]\d{2,4}|\d\d?:\d\d|\w{3,9} \d\d?, \d{4})\b.*|.*\dT\d.*"
    ),
    "a path": re.compile(
        r"\w+://.*|/\S+|.*\.(jpe?g|png|gif|bmp|tiff?|webp|wav|mp[34]|flac|avi|np[yz]|txt|dcm)", re.I
    ),
}


def usual_width(widths: Sequence[int]) -> int:
    counts = Counter(widths)
    return max(counts, key=lambda width: (counts[width], width == widths[0] > 1, width))


def _is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def refuse_spaces(rows: Sequence[Sequence[str]], name: str) -> None:
    """What `numpy.savetxt` writes would pass for one column of text, with its first row as the header."""
    lines = [row[0].removeprefix("# ").split() if len(row) == 1 else [] for row in rows]
    numbers = all(_is_number(word) or word in NULLS for line in lines[1:] for word in line)
    if len(lines) > 1 and len(lines[0]) > 1 and len(set(map(len, lines))) == 1 and numbers:
        raise ConfigError(
            f'{name}: the fields seem to be separated by spaces. Pass delimiter="whitespace", or '
            'delimiter="," to keep each line whole, and names=[...] if there is no header.'
        )


def seems_spaced(rows: Sequence[Sequence[str]]) -> bool:
    """Whether lines that were read as one field each split on spaces into columns, one of them numbers."""
    lines = [row[0].split() if len(row) == 1 else [] for row in rows]
    widths = set(map(len, lines))
    return len(widths) == 1 and min(widths) > 1 and bool(_numeric_columns(lines[1:], min(widths)))


def _numeric_columns(rows: Sequence[Sequence[str]], width: int) -> list[int]:
    columns = zip(*(row for row in rows if len(row) == width), strict=True)
    filled = ([cell for cell in column if cell not in NULLS] for column in columns)
    return [at for at, cells in enumerate(filled) if cells and all(map(_is_number, cells))]


def header_row(rows: list[list[str]], records: Sequence[int], name: str) -> int:
    """The first row that is not a title. Only clear titles are passed over: a wrong guess would lose rows."""
    width = usual_width([len(row) for row in rows])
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


def possible_header(rows: list[list[str]], at: int) -> int | None:
    """The last row above the header, which is `rows[at]`, that has a field for every column as well."""
    header = rows[at]
    # A title that a spreadsheet has padded needs no doubt if words above numbers show where the header is.
    is_shown = any(header[column] not in NULLS for column in _numeric_columns(rows[at + 1 :], len(header)))
    full = (n for n in reversed(range(at)) if len(rows[n]) == len(header))
    return next((n for n in full if any(rows[n][1:]) or not is_shown), None)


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


def require_header(header: list[str], body: list[list[str]], name: str, lines_above: int) -> None:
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


def header_doubt(header: list[str], body: list[list[str]], *, is_list: bool) -> str | None:
    """Why the row that was taken for the header may be data. `is_list` is for a `.txt` file of one column."""
    rows = [row for row in body if len(row) == len(header) and row != header]
    if not rows:
        values = [name for name in header if any(rule.fullmatch(name) for rule in _VALUES.values())]
        return (
            f"holds {excerpt(values[0])} and is the only row" if values and not _is_series(header) else None
        )
    reasons = ["is the first line of a file with one column"] if is_list else []
    # Only above whole numbers can the names that pandas gives to unnamed columns be a row like the others.
    if header == [str(n) for n in range(len(header))] and all(cell.isdigit() for row in rows for cell in row):
        return "holds whole numbers, as the rows below it do"
    has_name = has_gap = False
    for at, (name, *cells) in enumerate(zip(header, *rows, strict=True)):
        cells = [cell for cell in cells if cell not in NULLS]
        if not cells:
            continue
        kind = next((kind for kind, rule in _VALUES.items() if all(map(rule.fullmatch, cells))), None)
        if name in NULLS or _GAP.fullmatch(name):
            # pandas leaves the first names blank, above its index.
            has_gap |= bool(name or (kind and any(header[:at])))
        elif kind and not _VALUES[kind].fullmatch(name):
            has_name = True
        elif _YEAR.fullmatch(name) and all(map(_YEAR.fullmatch, cells)):
            reasons.append(f"holds {excerpt(name)}, which is a year like the cells below it")
        elif kind != "a number" and (reason := _like_its_column(name, cells, kind)):
            reasons.append(f"holds {excerpt(name)}, which {reason}")
    if has_gap and not has_name:
        reasons.append("has a missing value in the place of a name")
    # A word above a column of values is nearly always a name, so then one sign of data is not enough.
    return reasons[-1] if len(reasons) > has_name else None


def _like_its_column(name: str, cells: list[str], kind: str | None) -> str | None:
    def most(alike: Callable[[str], object]) -> bool:
        return 2 * sum(bool(alike(cell)) for cell in cells) > len(cells)

    def shape(cell: str) -> str:
        return re.sub(r"\d+", "0", cell)

    def has_number(cell: str) -> bool:
        return any(map(_is_number, re.split(r"[\s:]+", cell)))

    if kind:
        return f"is {kind} like the cells below it"
    if name in cells:
        return "recurs in its column"
    if "0" in shape(name) and (most(lambda cell: shape(cell) == shape(name)) or _is_code(name, cells)):
        return "looks like the cells below it"
    words = len(name.split())
    if words > 1 and has_number(name) and most(lambda cell: has_number(cell) and len(cell.split()) > 1):
        return "looks like the cells below it"
    # The questions of a survey are long names too.
    is_sentence = name.endswith((".", "!", "\u3002")) and (
        words > 1 or most(lambda cell: cell[-1] in ".!?\u3002")
    )
    if is_sentence or (
        words > 3 and not name.endswith(("?", ":", ")")) and most(lambda c: len(c.split()) > 2)
    ):
        return "reads like a sentence"
    return None


def _is_code(name: str, cells: list[str]) -> bool:
    """Whether the name is one of a column of hashes or ids, which all have the same length."""
    return len(name) > 7 and sum(map(str.isdigit, name)) > 2 and set(map(len, cells)) == {len(name)}
