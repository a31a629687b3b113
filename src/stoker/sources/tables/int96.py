"""Parquet's old INT96 timestamps, which Spark still writes, and which pyarrow lets overflow in silence."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import pyarrow as pa

from stoker.core.errors import DataError, quoted
from stoker.core.keys import Ints
from stoker.sources.tables.arrays import flags_of, view_of
from stoker.sources.tables.schemas import conform, plain_type
from stoker.table.flat import is_list, list_items

_IN_A_SECOND = {"ns": 10**9, "us": 10**6, "ms": 10**3, "s": 1}


def unit_for(given: Any) -> str:
    """Returns the unit to read such a column in, given its entry in `types=`."""
    match = re.search(r"timestamp\[([mun]?s)", str(given))
    return match[1] if match else "ns"


def out_of_range(name: str, seconds: pa.Array, unit: str) -> dict[int, Exception]:
    """Takes the column as read in seconds, and returns a fault for each row that `unit` cannot hold."""
    column = quoted([name])
    fix = f'Pass types={{{column}: "timestamp[us]"}}' if unit == "ns" else "Leave it out with columns="
    error = DataError(
        f"column {column} holds a time that is too early or too late for an int64 of {unit}, as 9999-12-31 "
        f"is for nanoseconds. {fix}."
    )
    rows = _beyond(conform(seconds, plain_type(seconds.type)), (2**63 - 1) // _IN_A_SECOND[unit])
    return dict.fromkeys(rows.tolist(), error)


def _beyond(array: pa.Array, limit: int) -> Ints:
    if pa.types.is_map(array.type):
        array = array.cast(pa.large_list(array.type.field(0).type))
    if is_list(array.type):
        items, offsets = list_items(array)
        return np.searchsorted(offsets, _beyond(items, limit), "right") - 1
    if pa.types.is_struct(array.type):
        return np.concatenate([_beyond(member, limit) for member in array.flatten()])
    if array.type != pa.timestamp("s", getattr(array.type, "tz", None)):
        return np.zeros(0, np.int64)
    return np.flatnonzero((np.abs(view_of(array, np.int64)) >= limit) & flags_of(array.is_valid()))
