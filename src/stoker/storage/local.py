"""Reads from a disk. They copy, since mapped pages count as memory and a truncated mapping kills the process."""

from __future__ import annotations

import errno
import os
import stat

import numpy as np
from numpy.typing import NDArray

from stoker.core.keys import Ints


def size_and_version(path: str) -> tuple[int, str]:
    """The version has the time of the last change to the inode too, which no tool can set back."""
    status = os.stat(path)
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.ESPIPE, "Not a regular file; save its contents to one", path)
    return status.st_size, f"{status.st_mtime_ns}:{status.st_ctime_ns}"


def read_ranges(
    path: str, size: int, version: str, starts: Ints, lengths: Ints, out: NDArray[np.uint8]
) -> bool:
    """Lays the ranges end to end in `out`. False if the file has changed."""
    # A chmod or a new hard link changes the inode but no byte, and must not stop a training run.
    modified = int(version.partition(":")[0])
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        view, at = out.data, 0
        for start, length in zip(starts.tolist(), lengths.tolist(), strict=True):
            end = at + length
            while at < end:
                count = os.preadv(descriptor, [view[at:end]], start)
                if not count:
                    return False
                at, start = at + count, start + count
        status = os.fstat(descriptor)
        return (status.st_size, status.st_mtime_ns) == (size, modified)
    finally:
        os.close(descriptor)
