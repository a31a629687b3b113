"""Reads from a disk without the GIL. `stoker.storage.plain_reads` is the same in Python, and documents it."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

def read_files(
    prefix: bytes,
    names: NDArray[np.uint8],
    name_offsets: NDArray[np.int64],
    rows: NDArray[np.int64],
    largest: int,
    allocate: Callable[[int], NDArray[np.uint8]],
) -> tuple[NDArray[np.uint8], NDArray[np.int64], dict[int, int]]: ...
def read_ranges(
    path: bytes,
    size: int,
    modified_ns: int,
    starts: NDArray[np.int64],
    lengths: NDArray[np.int64],
    out: NDArray[np.uint8],
    inode: int = 0,
    changed_ns: int = 0,
) -> int: ...
