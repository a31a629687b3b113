"""Reads from a disk.

They copy rather than map: mapped pages count as memory, and a mapped file that is cut short kills the
process.
"""

from __future__ import annotations

import errno
import os
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from stoker.core.errors import DataError, is_shortage
from stoker.core.keys import Ints
from stoker.core.native import native_module
from stoker.core.ranges import bounds_of
from stoker.storage import plain_reads
from stoker.storage.binary import Bytes, allocate, binary_array, data_and_offsets, joined
from stoker.storage.failures import LARGEST_ROW, Changed, too_large
from stoker.storage.shortages import patiently

kernel = native_module("files") or plain_reads

_MACHINE = os.uname().nodename
_SPECIAL = "it is a pipe, a socket or a device, and not a file. Save its contents to a file first."


class Inode(NamedTuple):
    """Identifies a local file, so that its replacement by one of equal size and time is noticed."""

    machine: str
    number: int


def describe_file(path: str) -> tuple[int, str, Inode]:
    """Returns a file's size, version and inode.

    The version includes the time of the inode's last change, which no tool can set back.
    """
    status = os.stat(path)
    if outcome := plain_reads.outcome_of(status):
        raise _error(outcome, path)
    return status.st_size, f"{status.st_mtime_ns}:{status.st_ctime_ns}", Inode(_MACHINE, status.st_ino)


def read_ranges(
    path: str, size: int, version: str, inode: Inode | None, starts: Ints, lengths: Ints, out: Bytes
) -> None:
    """Lays ranges end to end in `out`, provided that the file is still the one that was described."""
    modified, changed = map(int, version.split(":"))
    number = inode.number if inode and inode.machine == _MACHINE else 0

    def attempt() -> None:
        if outcome := kernel.read_ranges(
            os.fsencode(path), size, modified, starts, lengths, out, number, changed
        ):
            raise _error(outcome, path)

    patiently(attempt)


def read_files(
    prefix: str, tails: pa.LargeBinaryArray, rows: Ints
) -> tuple[pa.LargeBinaryArray, dict[int, Exception]]:
    """Reads the files `prefix + tails[row]`, and returns them with the errors of the bad ones, by index.

    A shortage of descriptors or memory is no fault of a file. It is waited out, or else raised.
    """

    def read(some: Ints) -> tuple[Bytes, Ints, dict[int, Exception]]:
        data, offsets, outcomes = kernel.read_files(
            os.fsencode(prefix), *data_and_offsets(tails), some, LARGEST_ROW, allocate
        )
        return data, offsets, {at: _error(outcome) for at, outcome in outcomes.items()}

    def read_alone(at: int) -> tuple[Bytes, Exception | None]:
        data, _, faults = read(rows[at : at + 1])
        if faults and is_shortage(faults[0]):
            raise faults[0]
        return data, faults.get(0)

    data, offsets, faults = read(rows)
    if starved := [at for at, error in faults.items() if is_shortage(error)]:
        # One at a time, since a single descriptor may be all that is left.
        files = np.split(data, offsets[1:-1])
        for at in starved:
            del faults[at]
            files[at], error = patiently(partial(read_alone, at))
            faults.update({at: error} if error else {})
        data, offsets = joined(files), bounds_of(np.array([len(file) for file in files], np.int64))
    return binary_array(data, offsets), faults


def _error(outcome: int, *path: str) -> Exception:
    if outcome == plain_reads.CHANGED:
        return Changed()
    if outcome == errno.ESPIPE:
        return DataError(_SPECIAL)
    return too_large() if outcome == errno.EFBIG else OSError(outcome, os.strerror(outcome), *path)
