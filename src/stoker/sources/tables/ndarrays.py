"""NumPy's types as a source delivers them."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stoker.table.columns import BFLOAT16, Column


def arrow_type(dtype: np.dtype[Any], shape: tuple[int, ...] = ()) -> pa.DataType:
    """For a schema: the type of rows of this `shape`, or the null type where Arrow has none."""
    shape, dtype = shape + dtype.shape, dtype.base
    if dtype.names and dtype != BFLOAT16:
        kind = pa.struct({name: arrow_type(dtype[name]) for name in dtype.names})
    elif dtype.kind in "UTSV" and dtype != BFLOAT16:
        kind = pa.large_string() if dtype.kind in "UT" else pa.large_binary()
    elif dtype.kind in "mM":
        kind = pa.int64()
    else:
        try:
            kind = pa.from_numpy_dtype(dtype.newbyteorder("="))
        except pa.ArrowNotImplementedError:
            return pa.null()
    for size in reversed(shape):
        kind = pa.list_(kind, size)
    return kind


def delivered(rows: NDArray[Any]) -> Column:
    """Numbers in this machine's byte order, times as int64, text as lists, and records as a dict."""
    dtype = rows.dtype
    if dtype == BFLOAT16:
        return rows
    if dtype.names:
        return {name: delivered(rows[name]) for name in dtype.names}
    if dtype.kind in "UTSV":
        return rows.tolist()
    rows = np.ascontiguousarray(rows, dtype.newbyteorder("="))
    if dtype.kind not in "mM":
        return rows
    missing = np.isnat(rows)
    if not missing.any():
        return rows.view(np.int64)
    column = pa.array(rows.view(np.int64).ravel(), mask=missing.ravel())
    for size in reversed(rows.shape[1:]):
        column = pa.FixedSizeListArray.from_arrays(column, size)
    return column
