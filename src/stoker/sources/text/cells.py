"""The type of a CSV column, from the forms that its cells take.

Each block reports the forms that it saw. Their union over all blocks and files decides the type, so neither
the order of the rows nor the place of a block's edge matters.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stoker.storage.names import pack_names

#: Missing values, in any column but one of text. These are pyarrow's, and the errors of spreadsheets.
NULLS = frozenset(
    ",#N/A,#N/A N/A,#NA,-1.#IND,-1.#QNAN,-NaN,-nan,1.#IND,1.#QNAN,N/A,NA,NULL,NaN,n/a,nan,null,"  # noqa: SIM905
    "#DIV/0!,#NAME?,#NULL!,#NUM!,#REF!,#VALUE!".split(",")
)
#: The largest whole number up to which float64 holds every one.
EXACT = 2**53

_TIMES = {
    "date": pa.date32(),
    "time": pa.time32("s"),
    "seconds": pa.timestamp("s"),
    "nanoseconds": pa.timestamp("ns"),
    "zoned seconds": pa.timestamp("s", "UTC"),
    "zoned nanoseconds": pa.timestamp("ns", "UTC"),
}
_WHOLE = "(0|[1-9][0-9]*)"
_POWER = "([eE][+-]?[0-9]+)"
_LEAD = "[1-9][0-9]{0,2}"
#: Tried in order. "point" and "comma" show the decimal mark; with a "?" it may as well separate thousands.
_NUMBERS = {
    "whole": _WHOLE,
    "point?": rf"{_LEAD}\.[0-9]{{3}}",
    "point": rf"({_WHOLE}\.[0-9]*|\.[0-9]+){_POWER}?",
    "power": rf"{_WHOLE}{_POWER}|(?i:inf|infinity|nan)",
    "comma?": rf"{_LEAD},[0-9]{{3}}",
    "comma": rf"{_WHOLE},[0-9]+{_POWER}?",
    "commas": rf"{_LEAD}(,[0-9]{{3}})+",
    "points": rf"{_LEAD}(\.[0-9]{{3}})+",
    "commas and point": rf"{_LEAD}(,[0-9]{{3}})+\.[0-9]+",
    "points and comma": rf"{_LEAD}(\.[0-9]{{3}})+,[0-9]+",
    "spaces": rf"{_LEAD}([ \x{{a0}}\x{{202f}}'’][0-9]{{3}})+",  # noqa: RUF001
    "spaces and point": rf"{_LEAD}([ \x{{a0}}\x{{202f}}'’][0-9]{{3}})+\.[0-9]+",  # noqa: RUF001
    "spaces and comma": rf"{_LEAD}([ \x{{a0}}\x{{202f}}'’][0-9]{{3}})+,[0-9]+",  # noqa: RUF001
}
_NUMERAL = r" *[+-]?[0-9.,]*[0-9]([eE][+-]?[0-9]+)? *"
_INTEGERS = {"bit", "whole", "negative", "inexact", "unsigned", "spaces"}
_PLAIN = _INTEGERS - {"spaces"} | {"power"}
#: For each decimal mark, the forms that are whole numbers and the forms that are not.
_READINGS = {
    ".": ({"comma?", "commas"}, {"point?", "point", "power", "commas and point", "spaces and point"}),
    ",": ({"point?", "points"}, {"comma?", "comma", "power", "points and comma", "spaces and comma"}),
}
_SHOWS = {
    ".": {"point", "commas", "commas and point"},
    ",": {"comma", "points and comma", "spaces and comma"},
}


@dataclass(frozen=True)
class Reading:
    """How a column's cells become values."""

    type: pa.DataType
    decimal: str = "."
    #: Whether Arrow's CSV parser can convert the cells by itself.
    plain: bool = True


def _trimmed(cells: pa.Array) -> pa.Array:
    """Without padding, with nulls for missing values, and with typographic digits and signs in ASCII."""
    cells = pc.utf8_trim_whitespace(cells)
    if not pc.all(pc.string_is_ascii(cells), min_count=0).as_py():
        cells = pc.replace_substring(cells, "\N{MINUS SIGN}", "-")
        wide = pc.match_substring_regex(cells, r"^[ -~\x{ff0b}-\x{ff19}]*$")
        cells = pc.if_else(wide, pc.utf8_normalize(cells, "NFKC"), cells)
    return pc.if_else(
        pc.is_in(cells, pack_names(NULLS).cast(pa.string())), pa.nulls(1, pa.string())[0], cells
    )


def cast(cells: pa.Array, to: pa.DataType) -> pa.Array:
    if pa.types.is_null(to):
        return pa.nulls(len(cells))
    if not pa.types.is_time(to):
        return cells.cast(to)
    stamps = pc.binary_join_element_wise("1970-01-01 ", cells, "")
    return stamps.cast(pa.timestamp(to.unit)).cast(to)


def _try_cast(cells: pa.Array, to: pa.DataType) -> pa.Array | None:
    try:
        # A cast that fails builds a message for every cell, so a few go first.
        cast(cells[:8], to)
        return cast(cells, to)
    except pa.ArrowInvalid:
        return None


def _matching(cells: pa.Array, pattern: str) -> tuple[pa.Array, pa.Array]:
    matches = pc.match_substring_regex(cells, f"^({pattern})$")
    return cells.filter(matches), cells.filter(pc.invert(matches))


def _has_odd_start(cells: pa.Array) -> bool:
    """Whether a cell starts like `007`, `0x1F` or `+1`, which Arrow's casts take for plain numbers."""
    offsets = np.frombuffer(cells.buffers()[1], np.int32)[cells.offset : cells.offset + len(cells) + 1]
    codes = np.frombuffer(cells.buffers()[2], np.uint8)
    first = codes[offsets[:-1]]
    starts = offsets[:-1] + (first == ord("-"))
    zeros = starts[(codes.take(starts, mode="clip") == ord("0")) & (starts + 1 < offsets[1:])]
    return bool((first == ord("+")).any() or (codes[zeros + 1] != ord(".")).any())


def range_forms(low: int, high: int) -> Iterator[str]:
    yield "bit" if 0 <= low <= high <= 1 else "whole"
    if low < 0:
        yield "negative"
    if max(high, -low) > EXACT:
        yield "inexact"
    if high >= 2**63:
        yield "unsigned"


def _whole_forms(cells: pa.Array) -> list[str]:
    for to in (pa.int64(), pa.uint64()):
        if (numbers := _try_cast(cells, to)) is not None:
            found = list(range_forms(*pc.min_max(numbers).as_py().values()))
            # "-0" is zero, but no boolean.
            return ["whole"] if "bit" in found and pc.max(pc.binary_length(cells)).as_py() > 1 else found
    return []


def forms(cells: pa.Array) -> dict[str, str]:
    """The forms among a block's cells, each with an example. Missing values are nulls already.

    Cells that fit no type are "text"; or, among numerals, a "code" such as `007` or a "stray" word.
    """
    cells = cells.drop_null()
    if not len(cells):
        return {}
    if not _has_odd_start(cells):
        if whole := _whole_forms(cells):
            return dict.fromkeys(whole, "")
        if len(_matching(cells[:64], r"-?(0\.[0-9]+|[0-9]+\.([0-9]{1,2}|[0-9]{4,}))")[0]):
            numbers = _try_cast(cells, pa.float64())
            if numbers is not None and pc.max(pc.abs(numbers)).as_py() < EXACT:
                return {"point": ""}
    # Most columns of text show it at once, which saves matching all of their cells.
    sample = cells[:64]
    found = _matched_forms(sample)
    if "text" not in found and len(cells) > len(sample):
        found = _matched_forms(cells.unique())
    if "text" in found and len(_matching(sample, _NUMERAL)[0]) > 0.7 * len(sample):
        strays = _matching(_trimmed(cells).drop_null(), _NUMERAL)[1]
        is_code = not len(strays) or len(_matching(cells, "0[0-9].*")[0])
        return {"code": ""} if is_code else {"stray": strays[0].as_py()}
    return found


def _matched_forms(cells: pa.Array) -> dict[str, str]:
    cells = _trimmed(cells).drop_null()
    found: dict[str, str] = {}
    for form, pattern in _NUMBERS.items():
        if not len(cells):
            return found
        some, cells = _matching(cells, f"[+-]?({pattern})")
        if not len(some):
            continue
        if form in ("whole", "commas", "points", "spaces"):
            ranges = _whole_forms(pc.replace_substring_regex(some, "[^0-9-]", ""))
            found.update(dict.fromkeys(ranges or ["text"], ""))
        if form != "whole":
            found[form] = some[0].as_py()
    truths, cells = _matching(cells, "(?i:true|false)")
    if len(truths):
        found["truth"] = ""
    if len(cells):
        clock = not len(_matching(cells, "[0-9]{2}:[0-9]{2}(:[0-9]{2})?")[1])
        fitting = (
            f for f, to in _TIMES.items() if (f == "time") == clock and _try_cast(cells, to) is not None
        )
        found[next(fitting, "text")] = ""
    return {"text": ""} if "text" in found else found


def marks(seen: set[str]) -> list[str]:
    """The decimal marks under which every cell is a number."""
    return [mark for mark, (whole, other) in _READINGS.items() if seen and seen <= _INTEGERS | whole | other]


def shown_mark(seen: set[str]) -> str | None:
    """The decimal mark that a column proves its file to use."""
    return next((mark for mark in marks(seen) if seen & _SHOWS[mark]), None)


def reading(seen: set[str], decimal: str) -> Reading:
    """The narrowest type that loses nothing of any cell."""
    if not seen:
        return Reading(pa.null(), plain=False)
    if decimal in marks(seen):
        plain = seen <= (_PLAIN | {"point", "point?"} if decimal == "." else _PLAIN)
        if seen & _READINGS[decimal][1]:
            return Reading(pa.string()) if "inexact" in seen else Reading(pa.float64(), decimal, plain)
        if "unsigned" not in seen:
            return Reading(pa.int64(), decimal, plain)
        return Reading(pa.string()) if "negative" in seen else Reading(pa.uint64(), decimal, plain)
    if seen <= {"truth", "bit"}:
        return Reading(pa.bool_())
    for family in (("time",), ("date", "seconds", "nanoseconds"), ("zoned seconds", "zoned nanoseconds")):
        if seen <= set(family):
            return Reading(_TIMES[max(seen, key=family.index)])
    return Reading(pa.string())


def is_text(to: pa.DataType) -> bool:
    return to in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def tidied(cells: pa.Array, how: Reading) -> pa.Array:
    """Cells that Arrow's CSV parser would not convert, spelled as `cast` takes them."""
    if is_text(how.type):
        return cells
    cells = _trimmed(cells)
    if pa.types.is_integer(how.type) or pa.types.is_floating(how.type) or pa.types.is_decimal(how.type):
        group = "," if how.decimal == "." else "."
        separators = rf"[{group} \x{{a0}}\x{{202f}}'’]"  # noqa: RUF001
        grouped = rf"^[+-]?{_LEAD}({separators}[0-9]{{3}})+([{how.decimal}][0-9]+)?$"
        is_grouped = pc.match_substring_regex(cells, grouped)
        if pc.any(is_grouped).as_py():
            cells = pc.if_else(is_grouped, pc.replace_substring_regex(cells, separators, ""), cells)
        cells = pc.utf8_ltrim(cells, "+")
        if how.decimal == ",":
            # A point that is left separates no thousands, so it must fail rather than pass as a decimal mark.
            cells = pc.replace_substring(pc.replace_substring(cells, ".", " ."), ",", ".")
        if pa.types.is_integer(how.type) and _try_cast(cells, how.type) is None:
            cells = pc.replace_substring_regex(cells, r"\.0*$", "")
    return cells


def position(cells: pa.Array, example: str) -> int:
    return pc.index(_trimmed(cells), pack_names([example]).cast(pa.string())[0]).as_py()
