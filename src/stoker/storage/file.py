"""One version of one file, wherever it lies."""

from __future__ import annotations

import bisect
import functools
import io
import os
import posixpath
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from stoker.core.errors import DataError, printable
from stoker.core.keys import Ints
from stoker.storage import local
from stoker.storage.addresses import address_of, beside, display, is_remote, key_of, plain_path
from stoker.storage.binary import Bytes, allocate
from stoker.storage.failures import at_location
from stoker.storage.names import pack_names
from stoker.storage.options import StorageOptions
from stoker.table.columns import take_rows

#: It is enough compressed data for any look at the start of a file's contents.
_START_BYTES = 512 << 10
#: About what a `File` takes in memory.
REFERENCE_BYTES = 512


@dataclass(frozen=True)
class File:
    """A picklable handle that holds nothing open. Every read checks that the file has not changed."""

    #: The path relative to the listing's root: all that a fingerprint may hold.
    name: str
    #: The absolute path or the URL, with any credentials. Never show or store it.
    address: str = field(repr=False)
    size: int
    #: Changes with the contents. Empty where a server tells neither an ETag nor a date.
    version: str
    options: StorageOptions = field(default=StorageOptions(), repr=False)
    #: Set for a local file, so that one which was renamed into its place is noticed.
    inode: local.Inode | None = field(default=None, repr=False, compare=False)

    @property
    def location(self) -> str:
        """The address as messages show it: printable, and without credentials."""
        return printable(display(self.address))

    @property
    def remote(self) -> bool:
        return is_remote(self.address)

    @property
    def key(self) -> str:
        """Identifies the location, whatever its contents."""
        return key_of(self.address)

    @property
    def cache_key(self) -> str:
        """Identifies the location and its contents."""
        return f"{self.key} {self.size} {self.version or self.options.opened}"

    def sibling(self, name: str) -> File:
        """Opens the file of this name in the same folder. Raises FileNotFoundError if there is none."""
        relative = posixpath.join(posixpath.dirname(self.name), name)
        return open_file(beside(self.address, name), self.options, relative)

    def read(self, start: int = 0, length: int | None = None) -> bytes:
        """Returns `length` bytes, or fewer where the file ends. A negative `start` counts from the end."""
        start = min(start if start >= 0 else max(self.size + start, 0), self.size)
        length = self.size - start if length is None else min(length, self.size - start)
        return self.read_ranges([start], [length]).tobytes()

    def read_ranges(self, starts: ArrayLike, lengths: ArrayLike) -> Bytes:
        """The ranges, in the order given and end to end, in one writable buffer (`pa.py_buffer` takes it).

        They may overlap and repeat. Neighbours are fetched together, and remote ones all at once.
        """
        starts = np.ascontiguousarray(starts, np.int64)
        lengths = np.ascontiguousarray(lengths, np.int64)
        if ((starts < 0) | (lengths < 0) | (lengths > self.size - starts)).any():
            raise DataError(
                f"{self.location}: it refers to bytes outside its own {self.size:,}, so it is cut short or "
                "damaged. Copy or write it again."
            )
        out = allocate(int(lengths.sum()))
        if len(out):
            self.read_into(starts, lengths, out)
        return out

    def read_into(self, starts: Ints, lengths: Ints, out: Bytes) -> None:
        """Like `read_ranges`, into the caller's buffer. The ranges must lie within the file."""
        with at_location(self.address):
            if self.remote:
                from stoker.storage.remote.reads import read_ranges

                read_ranges(self.address, (self.size, self.version), self.options, starts, lengths, out)
            else:
                local.read_ranges(self.address, self.size, self.version, self.inode, starts, lengths, out)

    def open(self, preload: Sequence[tuple[int, int]] = ()) -> FileReader:
        """A seekable, unbuffered file object, as pyarrow takes.

        Each read is a request, unless it lies in the (start, length) ranges of `preload`, fetched here at
        once.
        """
        return FileReader(self, preload)

    def stream(self, start: int = 0, chunk: int | None = None) -> io.BufferedReader:
        """A seekable file object for small consecutive reads. It fetches `chunk` bytes at a time."""
        reader = _StartKeeper(self) if self.remote and chunk is None else FileReader(self)
        reader.seek(start)
        return io.BufferedReader(reader, chunk or (8 << 20 if self.remote else 1 << 18))


@dataclass(frozen=True)
class Stretch(File):
    """A file that lies whole inside another, such as a member of a tar shard."""

    outer: Any = field(default=None, repr=False)
    start: int = 0

    @staticmethod
    def of(outer: File, start: int, size: int) -> Stretch:
        return Stretch(outer.name, outer.address, size, outer.version, outer.options, None, outer, start)

    def read_into(self, starts: Ints, lengths: Ints, out: Bytes) -> None:
        self.outer.read_into(starts + self.start, lengths, out)


class FileReader(io.RawIOBase):
    """A position in a `File`. It holds no descriptor, so it need not be closed."""

    def __init__(self, file: File, preload: Sequence[tuple[int, int]] = ()) -> None:
        self._file = file
        self._position = 0
        #: How many bytes all reads so far have returned.
        self.bytes_read = 0
        self._starts: list[int] = []
        ends: list[int] = []
        for start, length in sorted(preload):
            if ends and start <= ends[-1]:
                ends[-1] = max(ends[-1], start + length)
            else:
                self._starts.append(start)
                ends.append(start + length)
        lengths = np.subtract(ends, self._starts, dtype=np.int64) if ends else np.zeros(0, np.int64)
        self._held = (
            np.split(file.read_ranges(self._starts, lengths), np.cumsum(lengths)[:-1]) if ends else []
        )

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError(f"{self._file.location}: cannot seek before the start")
        self._position = position
        return position

    def read_buffer(self, size: int | None = -1) -> Bytes:
        """`read` without a copy. pyarrow prefers a method of this name."""
        start = min(self._position, self._file.size)
        left = self._file.size - start
        size = left if size is None or size < 0 else min(size, left)
        self._position += size
        self.bytes_read += size
        at = bisect.bisect_right(self._starts, start) - 1
        if at >= 0 and (skip := start - self._starts[at]) + size <= len(self._held[at]):
            return self._held[at][skip : skip + size]
        return self._file.read_ranges([start], [size])

    def read(self, size: int | None = -1) -> bytes:
        return self.read_buffer(size).tobytes()

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self.read_buffer(len(view))
        view[: len(data)] = data.data
        return len(data)

    def close(self) -> None:
        self._starts, self._held = [], []
        super().close()


class _StartKeeper(FileReader):
    """Shares a remote file's first bytes with its other streams. Opening looks at them several times."""

    def readinto(self, buffer: Any) -> int:
        at, view = self.tell(), memoryview(buffer).cast("B")
        if at >= _START_BYTES:
            return super().readinto(view)
        data = _start_of(_Version(self._file.cache_key, self._file))
        data = data[at : at + len(view)]
        view[: len(data)] = data
        self.seek(len(data), os.SEEK_CUR)
        return len(data)


@dataclass(frozen=True)
class _Version:
    key: str
    file: File = field(compare=False)


@functools.lru_cache(maxsize=32)
def _start_of(version: _Version) -> bytes:
    return version.file.read(0, _START_BYTES)


def open_file(
    path: str | os.PathLike[str], options: StorageOptions, name: str | None = None, *, for_ranges: bool = True
) -> File:
    """The file at exactly this path or URL, as it is now. FileNotFoundError if there is none.

    Where only its size and version are wanted, `for_ranges=False` gets them by a cheaper request.
    """
    address, inode = address_of(path), None
    with at_location(address):
        if is_remote(address):
            from stoker.storage.remote.host import host_of

            size, version = host_of(address, options).stat(address, for_ranges=for_ranges)
        else:
            size, version, inode = local.describe_file(address)
    return File(name or posixpath.basename(plain_path(address)), address, size, version, options, inode)


def read_loose_files(
    addresses: Sequence[str], options: StorageOptions, stamps: Sequence[tuple[int, str] | None] = ()
) -> tuple[pa.LargeBinaryArray, dict[int, Exception]]:
    """Files that lie in no archive, fetched together, and the errors of those that failed, by index."""
    remote = np.array([is_remote(address) for address in addresses], bool)
    near, far = np.flatnonzero(~remote), np.flatnonzero(remote).tolist()
    parts = []
    if len(near) or not len(far):
        parts.append(local.read_files("", pack_names(addresses), near))
    if len(far):
        from stoker.storage.remote.reads import read_files

        parts.append(
            read_files([addresses[at] for at in far], [stamps[at] if stamps else None for at in far], options)
        )
    if len(parts) == 1:
        return parts[0]
    (near_data, near_faults), (far_data, far_faults) = parts
    faults = {int(near[at]): error for at, error in near_faults.items()}
    faults.update((far[at], error) for at, error in far_faults.items())
    return take_rows(pa.concat_arrays([near_data, far_data]), np.argsort(np.r_[near, far])), faults


def release(options: StorageOptions) -> None:
    """Ends a dataset's connections and the threads behind them now, and not after a second or two of rest."""
    if release_host := getattr(sys.modules.get("stoker.storage.remote.host"), "release", None):
        release_host(options)
