"""`stoker._files` in Python, for installations without a compiler. An outcome is 0, an errno or CHANGED."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Callable, Iterable

import numpy as np

from stoker.core.keys import Ints
from stoker.core.ranges import bounds_of
from stoker.storage.binary import Bytes

CHANGED = -1


def read_files(
    prefix: bytes,
    names: Bytes,
    name_offsets: Ints,
    rows: Ints,
    largest: int,
    allocate: Callable[[int], Bytes],
) -> tuple[Bytes, Ints, dict[int, int]]:
    """Reads the files `prefix + names[row]`. Returns their bytes, their offsets and the failures' codes."""
    paths = [prefix + names[name_offsets[row] : name_offsets[row + 1]].tobytes() for row in rows]
    found: dict[int, os.stat_result] = {}
    outcomes: dict[int, int] = {}
    sizes = np.zeros(len(paths), np.int64)
    for at, path in enumerate(paths):
        try:
            status = os.stat(b"" if b"\0" in path else path)
        except OSError as error:
            outcomes[at] = error.errno or errno.EIO
        else:
            outcomes[at] = outcome_of(status) or (errno.EFBIG if status.st_size > largest else 0)
            if not outcomes[at]:
                found[at], sizes[at] = status, status.st_size
    offsets = bounds_of(sizes)
    data = allocate(int(offsets[-1]))
    for at, status in found.items():
        size, out = status.st_size, data[offsets[at] :]
        outcomes[at] = _fill(paths[at], size, status.st_mtime_ns, [(0, size)], out)
    return data, offsets, {at: outcome for at, outcome in outcomes.items() if outcome}


def read_ranges(
    path: bytes,
    size: int,
    modified_ns: int,
    starts: Ints,
    lengths: Ints,
    out: Bytes,
    inode: int = 0,
    changed_ns: int = 0,
) -> int:
    """Lays ranges of one file end to end in `out`, unless the file has been modified or replaced.

    It counts as replaced if both its `inode` and the time of that inode's last change are new. One alone is
    not enough: a chmod or a new hard link moves the time, and FUSE drivers renumber the files that they list.
    """
    ranges = zip(starts.tolist(), lengths.tolist(), strict=True)
    return _fill(path, size, modified_ns, ranges, out, inode, changed_ns)


def outcome_of(status: os.stat_result) -> int:
    """Returns 0 for a regular file, and otherwise an errno, since a FIFO or a device could block for ever."""
    return (
        0 if stat.S_ISREG(status.st_mode) else errno.EISDIR if stat.S_ISDIR(status.st_mode) else errno.ESPIPE
    )


def _fill(
    path: bytes,
    size: int,
    modified_ns: int,
    ranges: Iterable[tuple[int, int]],
    out: Bytes,
    inode: int = 0,
    changed_ns: int = 0,
) -> int:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            view, at = out.data, 0
            for start, length in ranges:
                end = at + length
                while at < end:
                    count = os.preadv(descriptor, [view[at : min(end, at + (1 << 30))]], start)
                    if not count:
                        return CHANGED
                    at, start = at + count, start + count
            status = os.fstat(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        return error.errno or errno.EIO
    replaced = inode not in (0, status.st_ino) and status.st_ctime_ns != changed_ns
    return 0 if (status.st_size, status.st_mtime_ns) == (size, modified_ns) and not replaced else CHANGED
