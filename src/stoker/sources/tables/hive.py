"""Folders named `key=value`, whose values become columns."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from stoker.storage.binary import binary_array
from stoker.table.columns import arrow_numbers

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"-?[0-9]{1,18}")

Keys = dict[str, int | str | None]


@dataclass(frozen=True)
class Partitions:
    """Each file's keys, and each key's type."""

    keys: list[Keys]
    types: dict[str, pa.DataType]

    def column(self, file: int, name: str, rows: int) -> pa.Array:
        value = self.keys[file][name]
        if value is None:
            return pa.nulls(rows, self.types[name])
        if isinstance(value, int):
            return arrow_numbers(np.full(rows, value, np.int64))
        text = value.encode(errors="replace")
        return binary_array(text * rows, np.arange(rows + 1) * len(text)).view(pa.large_string())

    def size(self, name: str) -> float:
        """The mean bytes of a value."""
        values = (keys.get(name) for keys in self.keys)
        return 8 + sum(len(value) for value in values if isinstance(value, str)) / len(self.keys)


def partitions_of(names: Sequence[str]) -> Partitions:
    """From relative paths. A key is int64 if its values are whole numbers, each with only one spelling."""
    keys: list[Keys] = []
    spellings: dict[str, set[str]] = {}
    for name in names:
        pairs = [part.partition("=") for part in name.split("/")[:-1] if "=" in part[1:]]
        keys.append({unquote(key): None if value == _NULL else unquote(value) for key, _, value in pairs})
        for key, value in keys[-1].items():
            spellings.setdefault(key, set()).update([] if value is None else [str(value)])
    whole = {
        key
        for key, texts in spellings.items()
        if all(map(_INTEGER.fullmatch, texts)) and len(set(map(int, texts))) == len(texts)
    }
    for one in keys:
        one.update({key: int(value) for key, value in one.items() if key in whole and value is not None})
    return Partitions(keys, {key: pa.int64() if key in whole else pa.large_string() for key in spellings})
