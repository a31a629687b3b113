"""Many names in one Arrow array. They are bytes, since a name on a disk need not be valid UTF-8.

Arrays are built from buffers here because `pyarrow.array` imports pandas, which takes longer than most
listings.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stoker.core.buffers import read_buffers
from stoker.core.keys import Ints

Bytes = NDArray[np.uint8]


def allocate(size: int) -> Bytes:
    return read_buffers.empty((size,), np.uint8)


def binary_array(data: Any, offsets: Ints) -> pa.LargeBinaryArray:
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def data_and_offsets(array: pa.LargeBinaryArray) -> tuple[NDArray[np.uint8], Ints]:
    _, offsets, data = array.buffers()
    return np.frombuffer(data or b"", np.uint8), np.frombuffer(
        offsets, np.int64, len(array) + 1, 8 * array.offset
    )


def offsets_of(lengths: Ints) -> Ints:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def pack(names: Iterable[str]) -> pa.LargeBinaryArray:
    """Holds only a few thousand Python strings at a time."""
    data, lengths = bytearray(), [np.zeros(0, np.int64)]
    rest = iter(names)
    while chunk := list(islice(rest, 8192)):
        text = "".join(chunk)
        data += os.fsencode(text)
        sizes = map(len, chunk if text.isascii() else map(os.fsencode, chunk))
        lengths.append(np.fromiter(sizes, np.int64, len(chunk)))
    return binary_array(data, offsets_of(np.concatenate(lengths)))


def each(array: pa.LargeBinaryArray) -> Iterator[str]:
    for at in range(0, len(array), 8192):
        yield from map(os.fsdecode, array.slice(at, 8192).to_pylist())


def unpack(array: pa.LargeBinaryArray) -> list[str]:
    return list(each(array))


def take(array: pa.Array, rows: Ints) -> pa.Array:
    rows = np.ascontiguousarray(rows, np.int64)
    return array.take(pa.Array.from_buffers(pa.int64(), len(rows), [None, pa.py_buffer(rows)]))
