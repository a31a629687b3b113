"""The type of a CSV column, from the forms that its cells take.

Each block reports the forms that it saw. Their union over all blocks and files decides the type, so neither
the order of the rows nor the place of a block's edge matters. A form that starts with "~" is a hint: it
changes no type, and tells only whether the reading is in doubt.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from stoker.sources.tables.arrays import view_of
from stoker.sources.text import dates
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
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DAY = r"[0-9]{1,2}(st|nd|rd|th|\.)?"
_DAYS = (
    "[0-9]{4}[-/.][0-9]{1,2}[-/.][0-9]{1,2}",
    "[0-9]{1,2}[-/.][0-9]{1,2}[-/.][0-9]{4}",
    "[0-3][0-9][-/.][0-3][0-9][-/.][0-9]{2}",
    rf"([A-Z][a-z]+,? )?({_DAY}[-/ ]{_MONTH}|{_MONTH} {_DAY}),?[-/ ][0-9]{{2,4}}(:[0-9:]+)?",
)
#: What a person takes for a date, perhaps with a time and a zone, whether or not it can be parsed.
_DATELIKE = (
    rf"({'|'.join(_DAYS)})(,?[ T][0-9][0-9:.,]*)?( ?([A-Z]{{1,4}}|[ap]m|[+-][0-9:]+|[0-9]{{4}})){{0,2}}"
)
#: What databases, statistics programs and people write for a missing value. These are not assumed to be null.
_MARKERS = r"(?i:\\N|[-?.*_\x{2013}\x{2014}]+|none|nil|null|nat|n\.?a\.?|n/a|<na>|\(null\)|missing|unknown)"
_SIGN = r"(?:[A-Z]{0,2}\p{Sc}|USD|EUR|GBP|CHF|JPY|%)"
_DIGITS = r"[0-9.][0-9.,' \x{a0}\x{202f}]*"
_AMOUNT = rf"[+-]?({_SIGN}[ \x{{a0}}]?[+-]?{_DIGITS}|{_DIGITS}{_SIGN})|\({_SIGN}?{_DIGITS}{_SIGN}?\)"
#: Hints on whether "2,10" and "147 616" are numbers or lists of labels. No label starts with a zero.
_LIST_HINTS = {
    "comma": {"~proven comma": "-.*|.*,(0[0-9].*|[0-9]{5,})|.*[eE].*", "~last zero": ".*,[0-9]+0"},
    "spaces": {"~proven spaces": "-.*|.* 0.*|.*[^0-9 ].*"},
}
#: The usual forms of numbers in wide tables, which `common_forms` finds for all columns at once.
COMMON = {
    "bit": "[01]",
    "whole": "[2-9]|[1-9][0-9]{1,14}",
    "negative": "-[1-9][0-9]{0,14}",
    "point?": rf"-?{_NUMBERS['point?']}",
    "point": rf"-?(0|[1-9][0-9]{{0,14}})\.[0-9]*{_POWER}?",
    "power": rf"-?{_WHOLE}{_POWER}",
    "truth": "(?i:true|false)",
}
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
    #: The formats of dates that are not in ISO 8601. Each cell takes the first that fits.
    date_formats: tuple[str, ...] = ()
    #: Whether a currency or percent sign is dropped.
    amounts: bool = False


def trimmed(cells: pa.Array) -> pa.Array:
    """Without padding, with nulls for missing values, and with typographic digits and signs in ASCII."""
    cells = pc.utf8_trim_whitespace(cells)
    if not pc.all(pc.string_is_ascii(cells), min_count=0).as_py():
        cells = pc.replace_substring(cells, "\N{MINUS SIGN}", "-")
        wide = pc.match_substring_regex(cells, r"^[ -~\x{ff0b}-\x{ff19}]*$")
        cells = pc.if_else(wide, pc.utf8_normalize(cells, "NFKC"), cells)
    return pc.if_else(_is_in(cells, NULLS), pa.nulls(1, pa.string())[0], cells)


def _is_in(cells: pa.Array, values: Iterable[str]) -> pa.Array:
    return pc.is_in(cells, pack_names(values).cast(pa.string()))


def without(cells: pa.Array, null_values: Sequence[str]) -> pa.Array:
    """The cells, with a null for each that is one of `null_values`."""
    if not null_values:
        return cells
    missing = pc.or_(_is_in(cells, null_values), _is_in(pc.utf8_trim_whitespace(cells), null_values))
    return pc.if_else(missing, pa.nulls(1, pa.string())[0], cells)


def _cast(cells: pa.Array, to: pa.DataType) -> pa.Array:
    if pa.types.is_null(to):
        return pa.nulls(len(cells))
    if not pa.types.is_time(to):
        return cells.cast(to)
    stamps = pc.binary_join_element_wise("1970-01-01 ", cells, "")
    return stamps.cast(pa.timestamp(to.unit)).cast(to)


def _try_cast(cells: pa.Array, to: pa.DataType) -> pa.Array | None:
    try:
        # A cast that fails builds a message for every cell, so a few go first.
        _cast(cells[:8], to)
        return _cast(cells, to)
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

    Cells that fit no type are "text"; or, among numerals, a "code" such as `007` or a "stray" word. Dates
    in no known format are "unparsed".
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
    if "text" in found and len(_matching(sample, _DATELIKE)[0]) > 0.7 * len(sample):
        days, strays = _matching(trimmed(cells).drop_null(), _DATELIKE)
        return {"stray": strays[0].as_py(), "date": ""} if len(strays) else {"unparsed": days[0].as_py()}
    if "text" in found and len(_matching(sample, _NUMERAL)[0]) > 0.7 * len(sample):
        strays = _matching(trimmed(cells).drop_null(), _NUMERAL)[1]
        is_code = not len(strays) or len(_matching(cells, "0[0-9].*")[0])
        return {"code": ""} if is_code else {"stray": strays[0].as_py()}
    return found


def common_forms(cells: pa.Array) -> NDArray[np.uint8]:
    """For each cell, the bit of its first form in `COMMON`, or the next bit for none; 0 if null."""
    encoded = cells.dictionary_encode(null_encoding="encode")
    values, left = encoded.dictionary, np.arange(len(encoded.dictionary))
    bits = np.full(len(values), 1 << len(COMMON), np.uint8)
    for form, pattern in enumerate([*COMMON.values(), None]):
        found = pc.match_substring_regex(values, f"^({pattern})$") if pattern else values.is_null()
        found = pc.and_kleene(found, values.is_valid()) if pattern else found
        chosen = view_of(found.cast(pa.uint8()), np.uint8).view(bool)
        bits[left[chosen]] = 1 << form if pattern else 0
        values, left = values.filter(pc.invert(found)), left[~chosen]
    return bits[view_of(encoded.indices, np.int32)]


def _without_signs(cells: pa.Array) -> pa.Array:
    bare = pc.utf8_trim_whitespace(pc.replace_substring_regex(cells, rf"{_SIGN}[ \x{{a0}}]?", ""))
    # Accountants put negative amounts in brackets.
    bare = pc.replace_substring_regex(bare, r"^\((.*?) ?\)$", r"-\1")
    return pc.if_else(pc.match_substring_regex(cells, f"^({_AMOUNT})$"), bare, cells)


def _matched_forms(cells: pa.Array) -> dict[str, str]:
    cells = trimmed(cells).drop_null()
    found: dict[str, str] = {}
    markers, cells = _matching(cells, _MARKERS)
    if len(markers):
        found["marker"] = markers[0].as_py()
    if len(amounts := _matching(cells, _AMOUNT)[0]):
        found["amount"], cells = amounts[0].as_py(), _without_signs(cells)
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
        hints = _LIST_HINTS.get(form, {})
        found.update({hint: "" for hint, shape in hints.items() if len(_matching(some, shape)[0])})
    truths, cells = _matching(cells, "(?i:true|false)")
    if len(truths):
        found["truth"] = ""
    if len(cells):
        found.update(_time_forms(cells))
    return {"text": ""} if "text" in found else found


def _time_forms(cells: pa.Array) -> dict[str, str]:
    """Dates in other spellings than ISO 8601 have the form "dates:", followed by the formats that fit."""
    clock = not len(_matching(cells, "[0-9]{2}:[0-9]{2}(:[0-9]{2})?")[1])
    for form, to in _TIMES.items():
        if (form == "time") == clock and _try_cast(cells, to) is not None:
            finest, coarser = _matching(cells, r".*\..*" if "nano" in form else ".*:.*")
            return {form: "", **({"~finer": finest[0].as_py()} if len(finest) and len(coarser) else {})}
    if not (spellings := dates.fitting_formats(cells)):
        return {"text": ""}
    timed, untimed = _matching(cells, ".*:.*")
    found = {f"dates:{'|'.join(spellings)}": cells[0].as_py()}
    for spelling in (one for one in spellings if "%y" in one):
        years = pc.year(dates.parse(cells, dates.with_clocks(spelling)))
        late = cells.filter(pc.greater(years, dates.LAST_LIKELY_YEAR))
        found.update({f"~century {spelling}": late[0].as_py()} if len(late) else {})
    return found | {hint: "" for hint, some in (("~timed", timed), ("~untimed", untimed)) if len(some)}


def date_formats(seen: set[str]) -> list[str] | None:
    """The formats that fit every cell of a column of dates. None if it is no such column, or all ISO 8601."""
    fitting = [form.removeprefix("dates:").split("|") for form in seen if form.startswith("dates:")]
    iso = seen & {"date", "seconds"}
    if not fitting or len(fitting) + len(iso) < len(seen):
        return None
    return sorted(set.intersection(*map(set, fitting + [[dates.ISO]] * len(iso))))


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
    """Cells that Arrow's CSV parser would not convert, spelled as `converted` takes them."""
    if is_text(how.type):
        return cells
    cells = _without_signs(trimmed(cells)) if how.amounts else trimmed(cells)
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


def converted(cells: pa.Array, how: Reading) -> pa.Array:
    """The values of tidied cells. ArrowInvalid if one of them does not convert."""
    if not how.date_formats:
        return _cast(cells, how.type)
    stamps = dates.parse(cells, how.date_formats)
    if stamps.null_count > cells.null_count:
        raise pa.ArrowInvalid(f"a cell is no date in the format {how.date_formats[0]}")
    return stamps.cast(how.type)


def position(cells: pa.Array, example: str) -> int:
    """The first cell that is `example`, but for padding or a currency sign."""
    found = pc.or_(_is_in(cells := trimmed(cells), [example]), _is_in(_without_signs(cells), [example]))
    return int(view_of(found.cast(pa.uint8()), np.uint8).argmax())
