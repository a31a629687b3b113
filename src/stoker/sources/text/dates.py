"""Dates that are not spelled as in ISO 8601. Arrow parses them; this module knows which formats to try."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from stoker.core.errors import ConfigError, quoted

ISO = "%Y-%m-%d"
#: What may follow a date.
CLOCKS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p", "T%H:%M:%S")
#: Short years are read as 1969 to 2068. Past this one, spreadsheets read them as the century before.
LAST_LIKELY_YEAR = 2029
#: Three pairs of digits with hyphens are as often a bank's sort code or a part number.
LIKE_CODES = ("%d-%m-%y", "%m-%d-%y", "%y-%m-%d")

_NUMERIC = ("%d/%m/%Y", "%m/%d/%Y", "%Y/%m/%d", "%d/%m/%y", "%m/%d/%y", "%y/%m/%d")
_FORMATS = (
    *_NUMERIC,
    *(spelling.replace("/", "-") for spelling in _NUMERIC),
    # With points and a short year, a date cannot be told from a version number.
    *(spelling.replace("/", ".") for spelling in _NUMERIC[:3]),
    *("%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%d/%b/%Y", "%d %b %y", "%d%b%Y", "%d. %b %Y", "%d %b, %Y"),
    *("%b %d, %Y", "%b %d %Y", "%b-%d-%Y", "%Y-%b-%d", "%a, %d %b %Y", "%a, %b %d, %Y", "%a %d %b %Y"),
    "%Y年%m月%d日",
)
#: Arrow would read the year "24" under %Y as the year 24, so each cell must also have its format's shape.
_SHAPES = {"%Y": "[0-9]{4}", "%y": "[0-9]{2}", "%d": "(?P<day>[0-9]{1,2})", "%m": "[0-9]{1,2}"}
_DIRECTIVES = "aAbBdeHIjmMpSTyYzDFR%"


def check_format(spelling: object, asker: str) -> None:
    found = re.findall("%(.?)", spelling) if isinstance(spelling, str) else []
    if not found or not all(letter and letter in _DIRECTIVES for letter in found) or found.count("d") > 1:
        raise ConfigError(
            f'{asker}: date_format={quoted([spelling])} is not a format such as "%d/%m/%Y %H:%M". It may '
            f"hold {' '.join(f'%{letter}' for letter in _DIRECTIVES)}, and no fractions of a second."
        )


def type_for(spelling: str) -> pa.DataType:
    if "%z" in spelling:
        return pa.timestamp("s", "UTC")
    return pa.timestamp("s") if re.search("%[HIMSTR]", spelling) else pa.date32()


@functools.cache
def _shape(spelling: str) -> str:
    parts = re.findall("%.|.", spelling, re.DOTALL)
    loose = {" ": " +", "%b": "[A-Za-z]+", "%a": "[A-Za-z]+"}
    return "".join(_SHAPES.get(p) or loose.get(p) or (".+?" if p[0] == "%" else re.escape(p)) for p in parts)


def parse(cells: pa.Array, spellings: Sequence[str]) -> pa.Array:
    """Timestamps, by the first of the formats that fits each cell, and nulls where none does."""
    result = None
    for spelling in spellings:
        stamps = pc.strptime(cells, spelling, "s", error_is_null=True)
        if stamps.null_count < len(stamps):
            parts = pc.extract_regex(cells, f"^(?P<all>{_shape(spelling)})$")
            fits = parts.is_valid()
            if "%d" in spelling and "%z" not in spelling:
                # Some releases of Arrow read 30 February as a day in March.
                fits = pc.equal(pc.struct_field(parts, "day").cast(pa.int64()), pc.day(stamps))
            stamps = pc.if_else(fits, stamps, pa.nulls(1, stamps.type)[0])
        result = stamps if result is None else pc.coalesce(result, stamps)
        if result.null_count == cells.null_count:
            break
    return result


def with_clocks(spelling: str) -> tuple[str, ...]:
    return tuple(spelling + clock for clock in CLOCKS)


def fitting_formats(cells: pa.Array) -> list[str]:
    """The formats under which every cell is a date, with or without a time of day."""
    first = cells[0].as_py()
    likely = [spelling for spelling in _FORMATS if re.match(_shape(spelling) + "($|[ T][0-9])", first)]
    return [spelling for spelling in likely if not parse(cells, with_clocks(spelling)).null_count]
