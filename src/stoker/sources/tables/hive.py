"""Folders named `key=value`, whose values become columns."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from stoker.core.doubts import Doubt
from stoker.core.errors import quoted
from stoker.sources.casting import spread
from stoker.storage.binary import binary_array
from stoker.storage.names import pack_names
from stoker.table.columns import arrow_numbers

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"-?[0-9]{1,18}")
_LEADING_ZERO = re.compile(r"0[0-9]")
#: Keys whose values are padded only so that their folders sort.
_COUNTER = re.compile(
    r"(.*[_-])?(year|month|day|date|week|hour|minute|second|quarter|mm?|dd?|hh?|hr|min|doy"
    r"|part|partition|shard|bucket|chunk|batch|fold|epoch|step)",
    re.IGNORECASE,
)

Keys = dict[str, int | str | None]


@dataclass(frozen=True)
class Partitions:
    """Each file's keys, and each key's type."""

    keys: list[Keys]
    types: dict[str, pa.DataType]
    #: Each file's keys as its folders spell them.
    texts: list[dict[str, str | None]]

    def column(self, file: int, name: str, rows: int) -> pa.Array:
        value = self.keys[file][name]
        if value is None:
            return pa.nulls(rows, self.types[name])
        if isinstance(value, int):
            return arrow_numbers(np.full(rows, value, np.int64))
        text = value.encode(errors="replace")
        return binary_array(text * rows, np.arange(rows + 1) * len(text)).view(pa.large_string())

    def values(self, name: str, *, as_text: bool) -> pa.Array:
        """Returns the key's value for each file, which is null for a file outside such folders."""
        texts = [one.get(name) for one in self.texts]
        present = (text.encode(errors="replace").decode() for text in texts if text is not None)
        values = spread(pack_names(present).view(pa.large_string()), np.array([t is not None for t in texts]))
        return values if as_text else values.cast(self.types[name])

    def size(self, name: str) -> float:
        """Returns the mean bytes of a value."""
        values = (keys.get(name) for keys in self.keys)
        return 8 + sum(len(value) for value in values if isinstance(value, str)) / len(self.keys)

    def doubts(self, place: str, names: Sequence[str]) -> tuple[Doubt, ...]:
        """Returns a doubt for each of these keys that is read as a number, and looks like a code."""
        doubts = []
        for name in names:
            padded = (text for one in self.texts if (text := one.get(name)) and _LEADING_ZERO.match(text))
            is_number = self.types.get(name) == pa.int64()
            if is_number and not _COUNTER.fullmatch(name) and (example := next(padded, None)):
                folder, column = quoted([f"{name}={example}"]), quoted([name])
                assumed = f"the folder {folder} gives column {column} the number {int(example)}."
                remedy = f'Pass types={{{column}: "string"}} to keep its zeros, or "int64" if it is a number.'
                doubts.append(Doubt(place, assumed, remedy))
        return tuple(doubts)


def partitions_of(names: Sequence[str]) -> Partitions:
    """Takes relative paths. A key is int64 if its values are whole numbers, each with only one spelling."""
    texts: list[dict[str, str | None]] = []
    spellings: dict[str, set[str]] = {}
    for name in names:
        pairs = [part.partition("=") for part in name.split("/")[:-1] if "=" in part[1:]]
        texts.append({unquote(key): None if value == _NULL else unquote(value) for key, _, value in pairs})
        for key, value in texts[-1].items():
            spellings.setdefault(key, set()).update([] if value is None else [value])
    whole = {
        key
        for key, values in spellings.items()
        if all(map(_INTEGER.fullmatch, values)) and len(set(map(int, values))) == len(values)
    }
    keys: list[Keys] = [
        {key: int(value) if key in whole and value is not None else value for key, value in one.items()}
        for one in texts
    ]
    return Partitions(
        keys, {key: pa.int64() if key in whole else pa.large_string() for key in spellings}, texts
    )
