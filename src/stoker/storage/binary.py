"""Arrow arrays of bytes, to and from buffers. `pyarrow.array` would import pandas, which is slow."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stoker.core.buffers import read_buffers
from stoker.core.keys import Ints
from stoker.core.native import native_module

Bytes = NDArray[np.uint8]

_concatenate = getattr(native_module("rows"), "concatenate", np.concatenate)


def allocate(size: int) -> Bytes:
    return read_buffers.empty((size,), np.uint8)


def joined(pieces: list[Bytes]) -> Bytes:
    out = allocate(sum(map(len, pieces)))
    if pieces:
        _concatenate(pieces, out=out)
    return out


def binary_array(data: Any, offsets: Ints) -> pa.LargeBinaryArray:
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def data_and_offsets(array: pa.LargeBinaryArray) -> tuple[NDArray[np.uint8], Ints]:
    _, offsets, data = array.buffers()
    return np.frombuffer(data or b"", np.uint8), np.frombuffer(
        offsets, np.int64, len(array) + 1, 8 * array.offset
    )
