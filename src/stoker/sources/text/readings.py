"""Decides how each column of some CSV files is read, from the forms that their scans found."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain

import pyarrow as pa

from stoker.core.doubts import Doubt
from stoker.core.errors import ConfigError, quoted
from stoker.sources.casting import excerpt
from stoker.sources.text import cells, dates
from stoker.sources.text.cells import Reading
from stoker.sources.text.scan import TextFile

#: Forms that make a column text, unless `types=` says what its other cells are.
_OBSTACLES = {"marker", "amount"}


class Readings:
    def __init__(self, parts: Sequence[TextFile], names: Sequence[str], decimal: str | None) -> None:
        """`names` are all the columns, since one may show the decimal mark or date order of another."""
        self._parts, self._decimal = parts, decimal
        self._delimiters = {part.index["syntax"]["delimiter"] for part in parts}
        found = {n: {form for part in parts for form in part.index["forms"].get(n, ())} for n in names}
        self._hints = {name: {form for form in forms if form[0] == "~"} for name, forms in found.items()}
        self._seen = {name: forms - self._hints[name] for name, forms in found.items()}
        self._shown_marks = set(map(cells.shown_mark, self._seen.values())) - {None}
        self._proven = set().union(*self._hints.values())
        fitting = filter(None, map(cells.date_formats, self._seen.values()))
        self._shown_formats = {formats[0] for formats in fitting if len(formats) == 1}

    def of(self, name: str, given: pa.DataType | None, date_format: str | None) -> Reading:
        if given is not None and cells.is_text(given):
            return Reading(given)
        if date_format:
            return Reading(given or dates.type_for(date_format), plain=False, date_formats=(date_format,))
        seen = self._seen[name] if given is None else self._seen[name] - _OBSTACLES
        formats = self._date_formats(seen)
        timed = "~timed" in self._hints[name] or "seconds" in seen
        if (
            formats
            and len(formats) == 1
            and (timed or given is not None or formats[0] not in dates.LIKE_CODES)
        ):
            if borrowed := self._borrowed_order(
                name, "is read as text" if given is None else "cannot be read as dates yet"
            ):
                if given is not None:
                    raise ConfigError(str(borrowed))
                return Reading(pa.string())
            to = given or (pa.timestamp("s") if timed else pa.date32())
            return Reading(to, plain=False, date_formats=dates.with_clocks(formats[0]))
        if formats and given is not None:
            raise ConfigError(str(self._date_order_doubt(name, formats, "cannot be read as dates yet")))
        decimal = self._decimal or self._decimal_mark(name, seen)
        reading = cells.reading(seen, decimal)
        if given is not None and (given != reading.type or seen != self._seen[name]):
            plain = given == pa.float32() and reading.type == pa.float64() and reading.plain
            reading = Reading(given, decimal, plain and seen == self._seen[name])
        return (
            replace(reading, amounts=True) if given is not None and "amount" in self._seen[name] else reading
        )

    def doubts(self, readings: Mapping[str, Reading]) -> Iterator[Doubt]:
        """One doubt of each kind for the columns whose type was not given. It names all that it concerns."""
        kinds: dict[str, list[tuple[str, Doubt]]] = {}
        for name, reading in readings.items():
            if found := self._doubt(name, reading):
                kinds.setdefault(found[0], []).append((name, found[1]))
        for (_, doubt), *others in kinds.values():
            also = f" The same goes for {quoted([name for name, _ in others], 20)}." if others else ""
            yield replace(doubt, assumed=doubt.assumed + also)

    def _doubt(self, name: str, reading: Reading) -> tuple[str, Doubt] | None:
        seen, hints = self._seen[name], self._hints[name]

        def types(to: object) -> str:
            return f'types={{{quoted([name])}: "{to}"}}'

        def doubt(form: str, assumed: str, remedy: str) -> tuple[str, Doubt]:
            place, holds = self._example(name, form)
            return form, Doubt(place, f"{holds}{assumed}", remedy)

        as_text = f"{types('string')} keeps the text."
        if "stray" in seen and not seen & {"text", "code"}:
            among, to = ("dates", "date32") if "date" in seen else ("numbers", "float64")
            remedy = f"If that means no value, pass it in null_values=. With {types(to)} such rows fail;"
            return doubt("stray", f" among {among}, so all of it is read as text.", f"{remedy} {as_text}")
        if "unparsed" in seen and not seen & {"text", "code"}:
            remedy = f'Pass their format as date_format=, such as "%d.%m.%y %H:%M"; {as_text}'
            return doubt(
                "unparsed", ", and is read as text, since no known format fits all its dates.", remedy
            )
        if reading.date_formats and (late := f"~century {reading.date_formats[0]}") in hints:
            remedy = f"If that is right, pass the format as date_format=; {as_text}"
            return doubt(late, ", whose year is read as one between 1969 and 2068.", remedy)
        others = seen - _OBSTACLES
        typed = bool(others and (cells.date_formats(others) or cells.marks(others))) or not cells.is_text(
            cells.reading(others or {"text"}, ".").type
        )
        if "~null" in hints or (typed and "marker" in seen):
            form = "marker" if typed and "marker" in seen else "~null"
            marker = self._first(name, form)[2].replace("\\", "\\\\")
            remedy = f"If that means no value, pass null_values=[{quoted([marker])}]; {as_text}"
            return doubt(form, ", and is read as text.", remedy)
        if typed and "amount" in seen:
            remedy = f"{types('float64')} reads the numbers without their sign; {as_text}"
            return doubt("amount", ", and is read as text.", remedy)
        if not reading.date_formats and (formats := self._date_formats(seen)) is not None:
            if len(formats) == 1 and (borrowed := self._borrowed_order(name, "is read as text")):
                return "dialects", borrowed
            return "dates", self._date_order_doubt(name, formats, "is read as text")
        if pa.types.is_timestamp(reading.type) and self._has_two_units(seen, hints):
            unit = "nanoseconds" if reading.type.unit == "ns" else "seconds"
            assumed = (
                f"column {quoted([name])} is counted in {unit}, since some of its cells are more exact than "
                "the others. A file that happens to have none of those gets another unit."
            )
            remedy = f"Fix the unit with {types(f'timestamp[{reading.type.unit}]')}."
            return "unit", Doubt(self._parts[0].location, assumed, remedy)
        if not self._decimal and (lists := self._possible_lists(seen, hints, reading)):
            remedy = (
                f'If it is a list of labels, pass {types("string")}; if not, decimal="{reading.decimal}".'
            )
            return doubt(lists, ", which is read as one number.", remedy)
        return None

    @staticmethod
    def _has_two_units(seen: set[str], hints: set[str]) -> bool:
        iso = [form for form in seen if not form.startswith("dates:")]
        return len(iso) > 1 or "~finer" in hints or {"~timed", "~untimed"} <= hints

    def _possible_lists(self, seen: set[str], hints: set[str], reading: Reading) -> str | None:
        """The form of cells such as "2,10" or "147 616", if nothing in the files proves them numbers."""
        if cells.is_text(reading.type):
            return None
        if "spaces" in seen and "~proven spaces" not in self._proven and pa.types.is_integer(reading.type):
            return "spaces"
        if "comma" not in seen or "~proven comma" in self._proven or "negative" in seen:
            return None
        # A writer of numbers pads all fractions with zeros or none, and those with commas mostly use ";".
        signs = bool(seen & {"bit", "whole"}) + ("~last zero" in hints) + (";" not in self._delimiters)
        return "comma" if signs > 1 else None

    def _date_formats(self, seen: set[str]) -> list[str] | None:
        formats = cells.date_formats(seen)
        return formats and ([one for one in formats if one in self._shown_formats] or formats)

    @cached_property
    def _by_dialect(self) -> list[Readings]:
        """A reading for the files of each delimiter and decimal mark, if the files differ in those."""
        if len(self._parts) == 1:
            return []
        groups: dict[str, dict[str | None, list[TextFile]]] = {}
        for part in self._parts:
            mark = min(filter(None, Readings([part], list(self._seen), None)._shown_marks), default=None)
            groups.setdefault(part.index["syntax"]["delimiter"], {}).setdefault(mark, []).append(part)
        # A file that shows no decimal mark goes with the others of its delimiter, unless those disagree.
        dialects = [
            parts
            for marks in groups.values()
            for parts in (marks.values() if {".", ","} <= marks.keys() else [list(chain(*marks.values()))])
        ]
        return [Readings(parts, list(self._seen), None) for parts in dialects] if len(dialects) > 1 else []

    def _borrowed_order(self, name: str, outcome: str) -> Doubt | None:
        """The doubt about dates whose order only files of another dialect, and so perhaps country, show."""
        for own in self._by_dialect:
            if len(own._date_formats(own._seen[name] - _OBSTACLES) or ()) > 1:
                place, holds = own._example(name, *sorted(own._seen[name] - _OBSTACLES))
                assumed = (
                    f"{holds}, and {outcome}, since only files with another delimiter or decimal mark show "
                    "the order of day and month."
                )
                remedy = (
                    "If all files have one order, pass it as date_format=. If not, read each with its own "
                    "and join them with stoker.concat."
                )
                return Doubt(place, assumed, remedy)
        return None

    def _date_order_doubt(self, name: str, formats: Sequence[str], outcome: str) -> Doubt:
        forms = sorted(form for form in self._seen[name] if form.startswith("dates:"))
        place, holds = self._example(name, forms[0])
        cause = "day, month and year cannot be told apart" if formats else "its dates have several spellings"
        cause = "it may be a code as well as a date" if len(formats) == 1 else cause
        clock = " %H:%M" + ":%S" * (holds.count(":") > 1) if "~timed" in self._hints[name] else ""
        choices = " or ".join(f'"{one}{clock}"' for one in formats or forms[0][6:].split("|"))
        remedy = f'Pass date_format={choices}, or types={{{quoted([name])}: "string"}}.'
        return Doubt(place, f"{holds}, and {outcome}, since {cause}.", remedy)

    def _first(self, name: str, *forms: str) -> tuple[TextFile, int, str]:
        found = (
            (part, part.index["forms"].get(name, {}).get(form)) for part in self._parts for form in forms
        )
        return next((part, example[0], example[1]) for part, example in found if example)

    def _example(self, name: str, *forms: str) -> tuple[str, str]:
        """The place of the first cell with one of the forms, and a clause that shows it."""
        part, line, cell = self._first(name, *forms)
        return f"{part.location}, line {line}", f"column {quoted([name])} holds {excerpt(cell)}"

    def _decimal_mark(self, name: str, seen: set[str]) -> str:
        """The decimal mark of a column: the only one that fits it, or else the one that others show."""
        marks, shown = cells.marks(seen), self._shown_marks
        if len(marks) == 1 and marks != [","]:
            return "."
        if len(marks) == 1 and ("," not in self._delimiters or "comma" not in seen):
            # 192.168.100.200 is a number only where something shows that commas are the decimal mark.
            return "," if "," in shown | {cells.shown_mark(seen)} else "."
        if not marks or not seen & {"point?", "comma?", "comma"}:
            return "."
        if len(marks) == 2 and len(shown) == 1:
            return str(*shown)
        if "comma?" not in seen and "comma" not in seen and ";" not in self._delimiters:
            return "."
        if "." in shown and "comma" in seen:
            return "."
        place, holds = self._example(name, "comma", "comma?", "point?")
        raise ConfigError(
            f'{place}: {holds}, and nothing shows whether that has a decimal mark in it. Pass decimal="," or '
            f'decimal=".", or keep the text with types={{{quoted([name])}: "string"}}.'
        )
