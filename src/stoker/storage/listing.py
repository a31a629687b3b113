"""The files that a path stands for, held in little more than the bytes of their names."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from stoker.core.errors import printable
from stoker.core.keys import Ints
from stoker.storage.addresses import display, is_remote
from stoker.storage.file import File, open_file
from stoker.storage.options import StorageOptions
from stoker.storage.packing import take, unpack
from stoker.storage.parallel import parallel_map


@dataclass(frozen=True, eq=False)
class Listing:
    """Files in their order. Picklable; making one looks at no file, only at folders."""

    #: Each file's address is `prefix` and its entry in `tails`. Both may hold credentials.
    prefix: str = field(repr=False)
    tails: pa.LargeBinaryArray = field(repr=False)
    #: Paths relative to the folder that was named, or to the deepest one that holds all that was named.
    relative: pa.LargeBinaryArray = field(repr=False)
    options: StorageOptions
    #: Where one local folder was listed: the folders directly in it, empty ones too.
    folders: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.tails)

    @property
    def remote(self) -> bool:
        return bool(len(self)) and is_remote(self.address(0))

    def names(self) -> list[str]:
        return unpack(self.relative)

    def name(self, index: int) -> str:
        return os.fsdecode(self.relative[index].as_py())

    def address(self, index: int) -> str:
        return self.prefix + os.fsdecode(self.tails[index].as_py())

    def location(self, index: int) -> str:
        """For messages: printable, and free of credentials."""
        return printable(display(self.address(index)))

    def take(self, indices: Ints | Sequence[int]) -> Listing:
        rows = np.asarray(indices, np.int64)
        tails = take(self.tails, rows)
        relative = tails if self.relative is self.tails else take(self.relative, rows)
        return replace(self, tails=tails, relative=relative)

    def file(self, index: int) -> File:
        return open_file(self.address(index), self.options, self.name(index))

    def files(self) -> list[File]:
        """Every file with its size and version, as of now."""
        return parallel_map(self.file, range(len(self)), 32 if self.remote else 1)
