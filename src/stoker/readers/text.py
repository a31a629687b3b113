"""`read_csv` and `read_jsonl`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from stoker.core.errors import ConfigError, quoted
from stoker.dataset import Dataset, dataset_of
from stoker.sources.indexed import files_with
from stoker.sources.splits import file_set_doubts
from stoker.sources.suffixes import CSV, JSONL, OTHER_TEXT, with_extension
from stoker.storage import Paths, StorageOptions, call_name

#: From a folder, the first of these kinds that it has.
_CSV = [with_extension(kind) for kind in (CSV, "txt", OTHER_TEXT)]
_JSONL = [with_extension(kind) for kind in (JSONL, "json", "txt", OTHER_TEXT)]


def read_csv(
    path: Paths,
    *,
    columns: Sequence[str] | None = None,
    types: Mapping[str, Any] | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    skip_rows: int | None = None,
    names: Sequence[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
) -> Dataset:
    """Reads CSV files, plain or compressed. The first call scans them for their length and types.

    The dialect is detected, and each column gets the one type that fits all of its cells in all files.

    Args:
        columns: The columns to read, in this order.
        types: A pyarrow type or its name for some columns, as in `{"zip": "string"}`.
        delimiter: The character between fields.
        encoding: Needed only where it is not UTF-8, UTF-16, UTF-32 or Windows-1252.
        decimal: The decimal mark, "." or ",". The other one may then separate thousands.
        skip_rows: The number of lines above the header, or above the first row if there are `names`.
        names: The columns of files that have no header. Add `skip_rows=1` to replace a header.
    """
    from stoker.sources.text.csv import CsvOptions, CsvSource
    from stoker.sources.text.dialect import Overrides
    from stoker.sources.text.scan import check_encoding

    call = call_name("read_csv", path)
    if delimiter is not None and not (
        isinstance(delimiter, str)
        and len(delimiter) == 1
        and delimiter.isascii()
        and delimiter not in '"\r\n\0'
    ):
        raise ConfigError(f'{call}: delimiter={quoted([delimiter])} is not one ASCII character such as ";".')
    if decimal not in (None, ".", ","):
        raise ConfigError(f'{call}: decimal={quoted([decimal])} is neither "." nor ",".')
    if skip_rows is not None and not (isinstance(skip_rows, int) and skip_rows >= 0):
        raise ConfigError(f"{call}: skip_rows={quoted([skip_rows])} is not a number of lines.")
    if names is not None:
        given, names = names, tuple(names)
        if isinstance(given, str) or {type(name) for name in names} != {str} or len(set(names)) < len(names):
            raise ConfigError(f"{call}: names= takes a list of different names, one for each column.")
    options = CsvOptions(
        Overrides(delimiter, skip_rows, names), check_encoding(encoding, call), decimal, types, columns
    )
    storage = StorageOptions(storage_options, cache_dir, cache_size)
    files = files_with(path, storage, call, ".csv", *_CSV)
    return dataset_of(CsvSource(call, files, options), file_set_doubts(call, path, files))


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
    hold exactly is delivered as Python objects.

    Args:
        columns: The columns to read, in this order.
        types: A pyarrow type or its name for some columns, as in `{"score": "float32"}`.
        encoding: Needed only where it is not UTF-8, UTF-16, UTF-32 or Windows-1252.
    """
    from stoker.sources.text.jsonl import JsonlSource
    from stoker.sources.text.scan import check_encoding

    call = call_name("read_jsonl", path)
    encoding = check_encoding(encoding, call)
    storage = StorageOptions(storage_options, cache_dir, cache_size)
    files = files_with(path, storage, call, ".jsonl", *_JSONL)
    return dataset_of(JsonlSource(call, files, columns, types, encoding), file_set_doubts(call, path, files))
