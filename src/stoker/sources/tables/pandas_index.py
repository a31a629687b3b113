"""How pandas stores the index of a frame: as a column, or only as a note if it is a range."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any


def is_unnamed_index(name: str) -> bool:
    return re.fullmatch(r"__index_level_\d+__|__null_dask_index__", name) is not None


def named_ranges(metadata: bytes, rows: int) -> Mapping[str, range]:
    """Takes the pandas metadata of a file with so many rows, which may be empty."""
    if not metadata:
        return {}
    try:
        levels: list[Any] = json.loads(metadata)["index_columns"]
        named = (one for one in levels if isinstance(one, dict) and one["name"] is not None)
        ranges = {str(one["name"]): range(one["start"], one["stop"], one["step"]) for one in named}
        # A file that holds a part of the frame keeps the range of the whole, which pandas ignores too.
        return {name: numbers for name, numbers in ranges.items() if len(numbers) == rows}
    except (ValueError, LookupError, TypeError, OverflowError):
        return {}
