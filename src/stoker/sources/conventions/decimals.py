"""Notices whole numbers that are stored as decimals, and are too large for the float64 that they become."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from stoker.core.doubts import Doubt
from stoker.core.errors import quoted
from stoker.sources.tables.arrays import view_of

#: Every whole number of up to this many digits is a float64.
_EXACT_DIGITS = 15


def may_be_rounded(kind: pa.DataType) -> bool:
    return pa.types.is_decimal(kind) and kind.precision - kind.scale > _EXACT_DIGITS


def rounding_doubt(place: str, name: str, values: pa.Array) -> Doubt | None:
    values = values.drop_null()
    large = np.flatnonzero(np.abs(view_of(values.cast(pa.float64()), np.float64)) >= 2.0**53)
    # Fractions are expected to be rounded, so a column that has any is not one of ids.
    if not len(large) or any(value != int(value) for value in values[:1024].to_pylist()):
        return None
    return Doubt(
        place,
        f"column {quoted([name])} holds whole numbers such as {int(values[large[0]].as_py())} as decimals, "
        "which are rounded to float64.",
        f'Pass types={{{quoted([name])}: "int64"}} or "string" to keep them exact, or "float64".',
    )
