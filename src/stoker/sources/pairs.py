"""Notices when two splits of one dataset get different types, by the chance of their values.

Text and records have no declared types: a column is int64 in `test.csv` and float64 in `train.csv` if only
the latter has a fraction. Neither file shows that alone, so the types of the splits that this process has
opened are kept.
"""

from __future__ import annotations

import re
from collections.abc import Collection

import pyarrow as pa

from stoker.core.doubts import Doubt
from stoker.core.errors import quoted
from stoker.protocols.source import Source
from stoker.storage import File

_SPLIT = re.compile(r"(?<![a-z])(train|val|test|dev|eval)(ing|id|idation|uation)?(?![a-z])", re.IGNORECASE)
_MOST_DATASETS = 64
#: By a file's location without the name of its split: each split's location and types, the latest last.
_opened: dict[str, dict[str, dict[str, pa.DataType]]] = {}


def pair_doubts(source: Source, file: File, given: Collection[str]) -> tuple[Doubt, ...]:
    """`file` is the source's first, and `given` are the columns whose types the caller has set."""
    # The name of a split stands in the file's name or in its folder's.
    *above, folder, name = ["", "", *file.location.split("/")]
    ending, count = _SPLIT.subn("", re.sub(r"-\d+-of-\d+", "", f"{folder}/{name}"))
    if not count:
        return ()
    splits = _opened.setdefault("/".join([*above, ending]), {})
    splits.pop(file.location, None)
    latest = list(splits.items())[-1:]
    types = splits[file.location] = {field.name: field.type for field in source.schema}
    for key in list(_opened)[:-_MOST_DATASETS]:
        _opened.pop(key, None)
    for other, other_types in latest:
        if differing := [n for n, to in types.items() if n not in given and other_types.get(n, to) != to]:
            column = differing[0]
            more = f" The same goes for {quoted(differing[1:])}." if differing[1:] else ""
            assumed = (
                f"column {quoted([column])} is {_named(types[column])} here, but "
                f"{_named(other_types[column])} in {other}, since types follow from the values.{more}"
            )
            return (Doubt(file.location, assumed, "Pass the same types= for both files."),)
    return ()


def _named(to: pa.DataType) -> str:
    return "empty or Python objects" if pa.types.is_null(to) else str(to).replace("double", "float64")
