"""Tells a CSV file's delimiter, quoting and header from its first rows, or says which option settles them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from stoker.core.errors import ConfigError, quoted
from stoker.sources.text import header
from stoker.sources.text.lines import WHITESPACE, Piece, Syntax, TextRecords
from stoker.sources.text.quoting import count_quotes

MOST_COLUMNS = 100_000

_DELIMITERS = (",", ";", "\t", "|", "::")
#: Between delimiters that fit equally well. A tab is hardly ever part of a field, and two colons often are.
_PREFERENCE = {"\t": 1, "::": -1}
_SAMPLE_ROWS = 200
#: Of a wide table, only as many rows as hold this many cells are sampled, but at least `_FEWEST_ROWS`.
_SAMPLE_CELLS, _FEWEST_ROWS = 200_000, 10
_EXCEL_HINT = re.compile(rb'"?sep=([^\r\n\x80-\xff])"?(\r\n|\r|\n)')
_PLAIN_TEXT = re.compile(r"\.te?xt(\.\w+)?$", re.IGNORECASE)


@dataclass(frozen=True)
class Overrides:
    """What the caller said of the dialect. None leaves it to be detected."""

    delimiter: str | None = None
    skip_rows: int | None = None
    names: tuple[str, ...] | None = None
    #: The quote and the escape character, each "" for none.
    quoting: tuple[str, str] | None = None
    keep_empty_rows: bool | None = None


@dataclass(frozen=True)
class Dialect:
    #: A name for every field of a row, and the ones among them that the file left blank.
    names: Sequence[str]
    unnamed: Sequence[str]
    #: The header without its line end, in Latin-1 so that any bytes fit; empty if there is none.
    header: str
    #: The offset and the line number of the first record after the header.
    start: int
    line: int
    #: What was assumed of the first rows, each with its remedy.
    doubts: Sequence[tuple[str, str]]


def sniff(head: bytes, whole: bool, name: str, given: Overrides) -> tuple[Syntax, Dialect] | None:
    """The syntax and dialect of a text that starts with `head`, or None if that holds no complete row."""
    lines = TextRecords(head)
    hint = _EXCEL_HINT.match(head)
    skipped = min(given.skip_rows or int(bool(hint)), len(lines.bounds) - 1)
    start = int(lines.bounds[skipped])
    text = head[start:]
    delimiter = given.delimiter or (hint[1].decode() if hint else _delimiter(text, whole, name, given))
    records = _records(text, whole, delimiter, given)
    sample = _sample(records, whole)
    if not sample:
        return None
    if (width := records.widths[sample].max()) > MOST_COLUMNS:
        raise ConfigError(f"{name} has more than the limit of {MOST_COLUMNS:,} columns.")
    sample = sample[: max(_SAMPLE_CELLS // width, _FEWEST_ROWS)]
    rows = [_cells(records, record) for record in sample]
    if not given.delimiter:
        header.refuse_spaces(rows, name)

    at = 0
    if given.names is not None:
        if len(given.names) not in map(len, rows):
            raise ConfigError(
                f"{name}: names= has {len(given.names)} names, but the first row has {len(rows[0])} fields. "
                "Give a name for each, or pass delimiter= if they are not told apart rightly."
            )
        cells, header_text, first = list(given.names), b"", 0
    else:
        if given.skip_rows is None:
            at = header.header_row(rows, sample, name)
            header.require_header(rows[at], rows[at + 1 :], name, skipped + records.lines_before(sample[at]))
        cells, header_text, first = rows[at], records[sample[at]].rstrip(b"\r\n"), sample[at] + 1
        body = rows[at + 1 :]
        if body and all(row[len(cells) :] == [""] for row in body):
            cells = [*cells, ""]
    names = _distinct(cells)
    lines_above = skipped + records.lines_before(sample[at])
    doubts = list(_doubts(rows[at:], lines_above, name, given))
    if at and (other := header.possible_header(rows, at)) is not None:
        doubts.append(_title_doubt(skipped + records.lines_before(sample[other]), lines_above))
    keep = bool(given.keep_empty_rows)
    return replace(records.syntax, keep_empty=keep, keep_blank=keep and len(names) == 1), Dialect(
        names,
        [new for new, old in zip(names, cells, strict=True) if not old],
        header_text.decode("latin-1"),
        start + int(records.bounds[first]),
        1 + skipped + records.lines_before(first),
        doubts,
    )


def _title_doubt(above_title: int, above_header: int) -> tuple[str, str]:
    return (
        f"line {above_title + 1} is left out as a title or comment, though it has a field for every column, "
        f"and line {above_header + 1} is read as the header.",
        f"If line {above_title + 1} is the header, pass skip_rows={above_title}. If not, pass "
        f"skip_rows={above_header}.",
    )


def _doubts(
    rows: list[list[str]], lines_above: int, name: str, given: Overrides
) -> Iterator[tuple[str, str]]:
    """`rows` start with the header, if there is one."""
    spaced = not given.delimiter and given.names is None and header.seems_spaced(rows)
    if spaced:
        assumed = "the fields seem to be separated by spaces, but each line is read as one field."
        yield assumed, 'Pass delimiter="whitespace" to split them, or delimiter="," to keep them whole.'
    if given.names is None and given.skip_rows is None:
        is_list = len(rows[0]) == 1 and not spaced and _PLAIN_TEXT.search(name) is not None
        if reason := header.header_doubt(rows[0], rows[1:], is_list=is_list):
            lines = ", or use read_text for a row a line" if len(rows[0]) == 1 else ""
            yield (
                f"line {lines_above + 1} is read as the header, though it {reason}.",
                f"If it is data, pass names=[...] to name the {len(rows[0])} column(s){lines}. If it is the "
                f"header, pass skip_rows={lines_above}.",
            )
    filled = [cell for row in rows[1:] for cell in row if cell[:1] == "'"]
    if given.quoting is None and 2 * sum(len(c) > 1 and c[-1] == "'" for c in filled) > max(
        len(rows), len(filled)
    ):
        yield (
            "fields stand in single quotes, which are kept as text.",
            "Pass quote=\"'\", or else quote='\"'.",
        )


def _sample(records: TextRecords, whole: bool) -> list[int]:
    rows = records.rows
    return (rows if whole else rows[rows < len(records.bounds) - 2])[:_SAMPLE_ROWS].tolist()


def _cells(records: TextRecords, record: int) -> list[str]:
    starts, ends, separating = records.gaps
    first, last = np.searchsorted(starts, records.bounds[record : record + 2])
    between = first + np.flatnonzero(separating[first:last])
    spans = zip(
        [records.bounds[record], *ends[between].tolist()],
        [*starts[between].tolist(), records.bounds[record + 1]],
        strict=True,
    )
    cells = [records.data[start:stop].decode(errors="replace").strip() for start, stop in spans]
    quote, escape = records.syntax.quote, records.syntax.escape
    cells = [
        c[1:-1].replace(2 * quote, quote).strip() if len(c) > 1 and c[0] == c[-1] == quote else c
        for c in cells
    ]
    return [cell.replace(escape + quote, quote) for cell in cells] if escape and quote else cells


def _records(text: bytes, whole: bool, delimiter: str, given: Overrides) -> TextRecords:
    """The text under the syntax that fits it best with this delimiter."""
    quote, escape = given.quoting or ('"', "")
    syntax = Syntax(delimiter, False, quote, escape)
    records = TextRecords(text, replace(syntax, spaced=_is_spaced(text, syntax)))
    if given.quoting is None and len(records.rows):
        quotes = count_quotes(Piece(records, 0, 1), int(records.widths[records.rows[0]]), whole=whole)
        if better := quotes.better_syntax(records.syntax):
            return TextRecords(text, better)
    return records


def _delimiter(text: bytes, whole: bool, name: str, given: Overrides) -> str:
    """The candidate that splits the most rows into one number of fields."""
    scores = {}
    first_line = re.split(rb"[\r\n]", text.lstrip(), maxsplit=1)[0]
    for candidate in _DELIMITERS:
        # Two colons also stand in code and in addresses, so they count only if the first line has them.
        if candidate.encode() not in (first_line if candidate == "::" else text):
            continue
        records = _records(text, whole, candidate, given)
        if widths := records.widths[_sample(records, whole)].tolist():
            width = len(given.names) if given.names else header.usual_width(widths)
            if width > 1 and width in widths:
                share = widths.count(width) / len(widths)
                # Rows of decimal commas agree with each other, but not with their header.
                scores[candidate] = (share + (widths[0] == width) / 2, _PREFERENCE.get(candidate, 0))
            elif widths[0] > 1 and not given.names and candidate != "::":
                scores[candidate] = (0.0, _PREFERENCE.get(candidate, 0))
    best = [candidate for candidate, score in scores.items() if score == max(scores.values())]
    if len(best) > 1:
        raise ConfigError(
            f"{name}: the fields may be separated by any of {quoted(best)}. "
            f'Say which, as in delimiter="{best[-1]}".'
        )
    return best[0] if best else ","


def _is_spaced(text: bytes, syntax: Syntax) -> bool:
    """Whether the file was typed as `a, b, c`."""
    if syntax.delimiter in (" ", "\t", WHITESPACE) or f"{syntax.delimiter} ".encode() not in text:
        return False
    records = TextRecords(text, replace(syntax, spaced=True))
    after = records.gaps[0] + len(syntax.delimiter.encode())
    following = records.codes[after[after < records.bounds[min(_SAMPLE_ROWS, len(records.bounds) - 1)]]]
    return bool(
        2 * np.count_nonzero(following == ord(" ")) > len(following)
        and np.isin(following, list(f" \r\n{syntax.quote}".encode())).all()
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
