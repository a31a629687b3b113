"""The files that a path stands for, held in little more than the bytes of their names."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from stoker.core.errors import printable
from stoker.core.keys import Ints, digest
from stoker.storage import local
from stoker.storage.addresses import display
from stoker.storage.archives import locate, read_whole_files
from stoker.storage.file import File, open_file, release
from stoker.storage.names import unpack_names
from stoker.storage.options import StorageOptions
from stoker.storage.parallel import parallel_map
from stoker.table.columns import take_rows


@dataclass(frozen=True, eq=False)
class Listing:
    """Files in their order. Picklable; making one looks at no file, only at folders."""

    #: Each file's address is `prefix` and its entry in `tails`. Both may hold credentials.
    prefix: str = field(repr=False)
    tails: pa.LargeBinaryArray = field(repr=False)
    #: Paths relative to the folder that was named, or to the deepest one that holds all that was named.
    relative: pa.LargeBinaryArray = field(repr=False)
    options: StorageOptions
    #: Whether any file is remote.
    remote: bool = False
    #: "size version" for each file that an object store listed, and "" for others.
    stamps: pa.LargeBinaryArray | None = field(default=None, repr=False)
    #: Where one folder was listed: the folders directly in it, empty ones too.
    folders: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.tails)

    @property
    def threads(self) -> int:
        """How many files are worth asking about at once."""
        return 32 if self.remote else 1

    def names(self) -> list[str]:
        return unpack_names(self.relative)

    def name(self, index: int) -> str:
        return os.fsdecode(self.relative[index].as_py())

    def address(self, index: int) -> str:
        return self.prefix + os.fsdecode(self.tails[index].as_py())

    def location(self, index: int) -> str:
        """For messages: printable, and free of credentials."""
        return printable(display(self.address(index)))

    def take(self, indices: Ints | Sequence[int]) -> Listing:
        rows = np.asarray(indices, np.int64)
        tails = take_rows(self.tails, rows)
        relative = tails if self.relative is self.tails else take_rows(self.relative, rows)
        stamps = None if self.stamps is None else take_rows(self.stamps, rows)
        return replace(self, tails=tails, relative=relative, stamps=stamps)

    def read(self, rows: Ints) -> tuple[pa.LargeBinaryArray, dict[int, Exception]]:
        """Whole files, fetched together, and the errors of those that failed, by their index in `rows`."""
        if not (self.remote or self._has_archives):
            return local.read_files(self.prefix, self.tails, rows)
        indices = rows.tolist()
        return read_whole_files(
            list(map(self.address, indices)), self.options, list(map(self._stamp, indices))
        )

    def file(self, index: int, *, for_ranges: bool = True) -> File:
        if self._has_archives and (found := locate(self.address(index), self.options)) and found[1]:
            return found[0].member(found[1], self.name(index))
        if stamp := self._stamp(index):
            return File(self.name(index), self.address(index), *stamp, self.options)
        return open_file(self.address(index), self.options, self.name(index), for_ranges=for_ranges)

    def files(self) -> list[File]:
        """Every file with its size and version."""
        return parallel_map(self.file, range(len(self)), self.threads)

    def cache_key(self) -> str:
        """Covers every file's location and version, so it looks at each. Missing files count as missing."""

        def key(index: int) -> str:
            try:
                return self.file(index, for_ranges=False).cache_key
            except OSError:
                return self.location(index)

        chunks = (range(at, min(at + 4096, len(self))) for at in range(0, len(self), 4096))
        return digest(*(digest(parallel_map(key, chunk, self.threads)) for chunk in chunks))

    def release(self) -> None:
        release(self.options)

    @property
    def _has_archives(self) -> bool:
        return any(self.options.archives.values())

    def _stamp(self, index: int) -> tuple[int, str] | None:
        size, _, version = (b"" if self.stamps is None else self.stamps[index].as_py()).partition(b" ")
        return (int(size), version.decode()) if size else None
