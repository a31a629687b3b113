"""Many names in one Arrow array. They are bytes, since a name on a disk need not be valid UTF-8."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np
import pyarrow as pa

from stoker.core.ranges import bounds_of
from stoker.storage.binary import binary_array


def pack_names(names: Iterable[str]) -> pa.LargeBinaryArray:
    """Packs names into an Arrow array in chunks, so that few Python strings are alive at a time."""
    data, lengths = bytearray(), [np.zeros(0, np.int64)]
    rest = iter(names)
    while chunk := list(islice(rest, 8192)):
        text = "".join(chunk)
        data += os.fsencode(text)
        sizes = map(len, chunk if text.isascii() else map(os.fsencode, chunk))
        lengths.append(np.fromiter(sizes, np.int64, len(chunk)))
    return binary_array(data, bounds_of(np.concatenate(lengths)))


def each_name(array: pa.LargeBinaryArray) -> Iterator[str]:
    for at in range(0, len(array), 8192):
        yield from map(os.fsdecode, array.slice(at, 8192).to_pylist())


def unpack_names(array: pa.LargeBinaryArray) -> list[str]:
    return list(each_name(array))
