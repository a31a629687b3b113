"""`read_csv`, `read_jsonl`, `read_json` and `read_text`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from stoker.core.errors import ConfigError, quoted
from stoker.dataset import Dataset, dataset_of
from stoker.protocols.source import Source
from stoker.sources.conventions.opening import Opener, open_converted
from stoker.sources.file_sets import file_set_doubts
from stoker.sources.indexed import files_with, index_all
from stoker.sources.pairs import pair_doubts
from stoker.sources.suffixes import CSV, JSONL, OTHER_TEXT, TEXT, with_extension
from stoker.storage import File, Paths, StorageOptions, call_name

if TYPE_CHECKING:
    from stoker.sources.text.csv import CsvOptions

#: From a folder, the first of these kinds that it has.
CSV_FILES = [with_extension(kind) for kind in (CSV, "txt", OTHER_TEXT)]
JSONL_FILES = [with_extension(kind) for kind in (JSONL, "json", "txt", OTHER_TEXT)]
_JSON_FILES = [with_extension(kind) for kind in ("json", "txt", OTHER_TEXT)]
TEXT_FILES = [with_extension(kind) for kind in (TEXT, f"{OTHER_TEXT}|{CSV}|{JSONL}|log|md")]


class _Default(str):
    """Tells the default of an option from the same value passed by the caller, which settles a doubt."""


_QUOTE = _Default('"')


def read_csv(
    path: Paths,
    *,
    columns: Sequence[str] | None = None,
    types: Mapping[str, Any] | None = None,
    delimiter: str | None = None,
    quote: str | None = _QUOTE,
    escape: str | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    date_format: str | Mapping[str, str] | None = None,
    null_values: Sequence[str] = (),
    skip_rows: int | None = None,
    names: Sequence[str] | None = None,
    keep_empty_rows: bool | None = None,
    keep_total_row: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
) -> Dataset:
    """Reads CSV files, plain or compressed. The first call scans them for their length and types.

    The dialect is detected, and each column gets the one type that fits all of its cells in all files.
    Where the reading is in doubt, a warning names the option that settles it.

    Whole numbers are int64, or uint64 if they need it, and other numbers float64. Booleans, dates and times
    get their own types, and two-digit years are 1969 to 2068. Codes such as 007, and integers that a float
    would round, are text. Empty cells, NA, n/a, NaN, null and spreadsheet errors are nulls, except in a
    column of text. With a type of "float64", the cells $12.50, 12% and (3.25) give 12.5, 12 and -3.25.

    Quotes follow Python's `csv` module. A first row of plain words cannot be told from a header, so a file
    without one needs `names`. A column without a name is called `column_1` and so on after its place, and a
    repeated name gets `_2`. Several files may differ in their dialect and in the order of their columns.

    Args:
        columns: The columns to read, in this order.
        types: A pyarrow type or its name for some columns, as in `{"zip": "string"}`.
        delimiter: One or more characters between fields, or "whitespace" for any run of spaces and tabs.
        quote: The character around fields that hold delimiters or line ends. None makes quotes plain text.
        escape: The character, usually a backslash, that makes the quote or delimiter after it plain text.
        encoding: Needed only where it is not UTF-8, UTF-16 or UTF-32.
        decimal: The decimal mark, "." or ",". The other one may then separate thousands.
        date_format: A format such as "%d/%m/%Y" for the columns that it fits, or a dict of them by column.
        null_values: More spellings of a missing value. They apply to columns of text too.
        skip_rows: The number of lines above the header, or above the first row if there are `names`.
        names: The columns of files that have no header. Add `skip_rows=1` to replace a header.
        keep_empty_rows: Whether a line of only delimiters is a row of nulls. By default it is left out.
        keep_total_row: Whether a file's last row is read if it is "Total" and numbers. By default it is.
    """
    call = call_name("read_csv", path)
    options = csv_options(call, locals())
    from stoker.sources.text.csv import CsvSource

    files = files_with(path, StorageOptions(storage_options, cache_dir, cache_size), call, ".csv", *CSV_FILES)

    def opened(chosen: Any, own: Any) -> Source:
        return CsvSource(call, files, replace(options, columns=chosen, types=own))

    return _dataset(call, opened, path, files, columns, types)


def csv_options(call: str, given: Mapping[str, Any]) -> CsvOptions:
    """Checks the arguments of `read_csv`, which are given by name."""
    from stoker.sources.text.csv import CsvOptions
    from stoker.sources.text.dates import check_format
    from stoker.sources.text.dialect import Overrides
    from stoker.sources.text.encoding import check_encoding

    delimiter, decimal, date_format = given["delimiter"], given["decimal"], given["date_format"]
    skip_rows, names, keep_total_row = given["skip_rows"], given["names"], given["keep_total_row"]
    quoting = _checked_quoting(call, delimiter, given["quote"], given["escape"])
    if decimal not in (None, ".", ","):
        raise ConfigError(f'{call}: decimal={quoted([decimal])} is neither "." nor ",".')
    if skip_rows is not None and not (isinstance(skip_rows, int) and skip_rows >= 0):
        raise ConfigError(f"{call}: skip_rows={quoted([skip_rows])} is not a number of lines.")
    for option in ("keep_empty_rows", "keep_total_row"):
        if given[option] not in (None, True, False):
            raise ConfigError(f"{call}: {option}= is True or False, not {quoted([given[option]])}.")
    if names is not None:
        is_text, names = isinstance(names, str), tuple(names)
        if is_text or {type(name) for name in names} != {str} or len(set(names)) < len(names):
            raise ConfigError(f"{call}: names= takes a list of different names, one for each column.")
    if date_format is not None:
        for spelling in date_format.values() if isinstance(date_format, Mapping) else [date_format]:
            check_format(spelling, call)
    return CsvOptions(
        Overrides(delimiter, skip_rows, names, quoting, given["keep_empty_rows"]),
        check_encoding(given["encoding"], call),
        decimal,
        given["types"],
        given["columns"],
        date_format,
        _checked_nulls(call, given["null_values"]),
        None if keep_total_row is None else bool(keep_total_row),
    )


def _checked_quoting(call: str, delimiter: Any, quote: Any, escape: Any) -> tuple[str, str] | None:
    """The quote and the escape character, or None if the caller left both to be detected."""
    for option, value in (("quote", quote), ("escape", escape)):
        is_sign = isinstance(value, str) and len(value) == 1 and "!" <= value <= "~" and not value.isalnum()
        if value is not None and not is_sign:
            raise ConfigError(f"{call}: {option}={quoted([value])} is neither one ASCII sign nor None.")
    # Doubling a quote always escapes it, and other libraries spell that as an escape character.
    escape = None if escape == quote else escape
    taken = {quote, escape, "\r", "\n", "\0"}
    if delimiter is not None and not (
        isinstance(delimiter, str) and delimiter and taken.isdisjoint(delimiter)
    ):
        raise ConfigError(
            f'{call}: delimiter={quoted([delimiter])} is not text such as ";", "::" or "whitespace". It '
            "cannot hold a line end, the quote or the escape character."
        )
    if delimiter in (r"\t", r"\s", r"\s+"):
        meant = "a real tab" if delimiter == r"\t" else '"whitespace"'
        raise ConfigError(f"{call}: delimiter={quoted([delimiter])} is not read as a pattern. Pass {meant}.")
    return None if quote is _QUOTE and escape is None else (str(quote or ""), escape or "")


def _checked_nulls(call: str, null_values: Any) -> tuple[str, ...]:
    one = isinstance(null_values, str) or not isinstance(null_values, Iterable)
    values = [] if null_values is None else [null_values] if one else list(null_values)
    if isinstance(null_values, Mapping) or not all(isinstance(value, str | int | float) for value in values):
        raise ConfigError(f'{call}: null_values= takes a list of cells as they are spelled, such as ["?"].')
    return tuple(sorted(set(map(str, values))))


def read_jsonl(
    path: Paths,
    *,
    columns: Sequence[str] | None = None,
    types: Mapping[str, Any] | None = None,
    encoding: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
) -> Dataset:
    """Reads JSON Lines files, plain or compressed. The first call scans them for their length and types.

    Every key of any row is a column, and is null where a row lacks it. A column that no one Arrow type can
    hold exactly, such as objects whose keys differ, is delivered as `json.loads` gives it.

    Such columns are read by Python's `json`, which is slower. Strings are never taken for dates. A row that
    is nested deeper than 64 levels is a bad row.

    Args:
        columns: The columns to read, in this order.
        types: A pyarrow type or its name for some columns, as in `{"score": "float32"}`. "struct" gives
            objects whose keys differ all of those keys, with nulls.
        encoding: Needed only where it is not UTF-8, UTF-16 or UTF-32.
    """
    from stoker.sources.text.encoding import check_encoding
    from stoker.sources.text.jsonl import JsonlSource, index_lines

    call = call_name("read_jsonl", path)
    encoding = check_encoding(encoding, call)
    files = files_with(
        path, StorageOptions(storage_options, cache_dir, cache_size), call, ".jsonl", *JSONL_FILES
    )
    parts = index_all(partial(index_lines, encoding=encoding), files)
    return _dataset(call, partial(JsonlSource, call, parts, encoding=encoding), path, files, columns, types)


def read_json(
    path: Paths,
    field: str | None = None,
    *,
    columns: Sequence[str] | None = None,
    types: Mapping[str, Any] | None = None,
    encoding: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
) -> Dataset:
    """Reads JSON files that hold an array of objects, as `read_jsonl` reads lines. None is loaded whole.

    Args:
        field: The key of the array, where the document is an object. Dots lead into inner objects.
    """
    from stoker.sources.text.encoding import check_encoding
    from stoker.sources.text.json_array import JsonArraySource, index_array

    call = call_name("read_json", path)
    if not isinstance(field, str | None):
        raise ConfigError(f'{call}: field= takes one key, such as "data", not {quoted([field])}.')
    encoding = check_encoding(encoding, call)
    files = files_with(
        path, StorageOptions(storage_options, cache_dir, cache_size), call, ".json", *_JSON_FILES
    )
    parts = index_all(partial(index_array, encoding=encoding, field=field), files)
    return _dataset(
        call, partial(JsonArraySource, call, parts, encoding=encoding), path, files, columns, types
    )


def read_text(
    path: Paths,
    *,
    columns: Sequence[str] | None = None,
    encoding: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
) -> Dataset:
    """Reads text files, plain or compressed, into the column `text`. Each line is a row, even an empty one.

    Args:
        encoding: Needed only where it is not UTF-8, UTF-16 or UTF-32.
    """
    from stoker.sources.text.encoding import check_encoding
    from stoker.sources.text.plain import PlainTextSource

    call = call_name("read_text", path)
    encoding = check_encoding(encoding, call)
    files = files_with(
        path, StorageOptions(storage_options, cache_dir, cache_size), call, ".txt", *TEXT_FILES
    )
    source = open_converted(
        call, lambda chosen, _: PlainTextSource(call, files, chosen, encoding), columns, None
    )
    return dataset_of(source, file_set_doubts(call, path, files))


def _dataset(
    call: str,
    open_source: Opener,
    path: Paths,
    files: Sequence[File],
    columns: Any,
    types: Mapping[str, Any] | None,
) -> Dataset:
    source = open_converted(call, open_source, columns, types, files=files, parses_types=True)
    doubts = (*file_set_doubts(source.name, path, files), *pair_doubts(source, files[0], types or {}))
    return dataset_of(source, doubts)
