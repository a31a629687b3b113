"""Puts data into the page cache, or takes it out."""

from __future__ import annotations

import os
from pathlib import Path

from benchmarks.harness.workload import Unavailable


def files_in(path: Path) -> list[str]:
    return sorted(os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)


def read_through(file: str, buffer: bytearray) -> None:
    with open(file, "rb", buffering=0) as stream:
        while stream.readinto(buffer):
            pass


def warm(path: Path) -> None:
    buffer = bytearray(1 << 20)
    for file in files_in(path):
        read_through(file, buffer)


def evict(path: Path) -> None:
    """Only clean pages go, which is why data is synced when it is made."""
    if not hasattr(os, "posix_fadvise"):
        raise Unavailable("this system has no posix_fadvise")
    for file in files_in(path):
        with open(file, "rb", buffering=0) as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
