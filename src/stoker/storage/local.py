"""Reads from a disk.

They copy rather than map: mapped pages count as memory, and a mapped file that is cut short kills the
process.
"""

from __future__ import annotations

import errno
import os

import pyarrow as pa

from stoker.core.errors import DataError
from stoker.core.keys import Ints
from stoker.core.native import native_module
from stoker.storage import plain_reads
from stoker.storage.binary import Bytes, allocate, binary_array, data_and_offsets
from stoker.storage.failures import LARGEST_ROW, Changed, too_large

kernel = native_module("files") or plain_reads

_SPECIAL = "it is a pipe, a socket or a device, and not a file. Save its contents to a file first."


def size_and_version(path: str) -> tuple[int, str]:
    """The version has the time of the last change to the inode too, which no tool can set back."""
    status = os.stat(path)
    if outcome := plain_reads.outcome_of(status):
        raise _error(outcome, path)
    return status.st_size, f"{status.st_mtime_ns}:{status.st_ctime_ns}"


def read_ranges(path: str, size: int, version: str, starts: Ints, lengths: Ints, out: Bytes) -> None:
    # A chmod or a new hard link changes the inode but no byte, and must not stop a training run.
    modified = int(version.partition(":")[0])
    outcome = kernel.read_ranges(os.fsencode(path), size, modified, starts, lengths, out)
    if outcome:
        raise _error(outcome, path)


def read_files(
    prefix: str, tails: pa.LargeBinaryArray, rows: Ints
) -> tuple[pa.LargeBinaryArray, dict[int, Exception]]:
    data, offsets, outcomes = kernel.read_files(
        os.fsencode(prefix), *data_and_offsets(tails), rows, LARGEST_ROW, allocate
    )
    return binary_array(data, offsets), {at: _error(outcome) for at, outcome in outcomes.items()}


def _error(outcome: int, *path: str) -> Exception:
    if outcome == plain_reads.CHANGED:
        return Changed()
    if outcome == errno.ESPIPE:
        return DataError(_SPECIAL)
    return too_large() if outcome == errno.EFBIG else OSError(outcome, os.strerror(outcome), *path)
