"""What the formats share whose files must be scanned once: several files, each with its own blocks."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Generic, Protocol, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stoker.core.cores import allowed_cores
from stoker.core.errors import ConfigError
from stoker.core.keys import Ints, digest
from stoker.protocols.source import Source
from stoker.sources.contents import Contents
from stoker.sources.file_rows import FileRows
from stoker.sources.suffixes import matching
from stoker.sources.wrong_files import explaining_wrong_file
from stoker.storage import File, Paths, StorageOptions, list_files, parallel_map, release


class IndexedFile(Protocol):
    """One indexed file."""

    @property
    def contents(self) -> Contents: ...

    @property
    def blocks(self) -> Ints:
        """The rows in each block."""

    @property
    def digest(self) -> str:
        """Follows from the stored data alone."""


P = TypeVar("P", bound=IndexedFile)
R = TypeVar("R")


class IndexedSource(Source, Generic[P]):
    direct = False

    def __init__(self, name: str, parts: Sequence[P], schema: pa.Schema, sizes: dict[str, float]) -> None:
        """`sizes` has the bytes that each column takes over all rows."""
        self.name, self.parts, self.schema = name, parts, schema
        self.blocks = np.concatenate([np.zeros(0, np.int64), *(part.blocks for part in parts)])
        self._first_blocks = np.cumsum([0, *(len(part.blocks) for part in parts)])
        self._first_rows = np.append(0, np.cumsum(self.blocks))
        self.file_rows = FileRows(
            [part.contents.file for part in parts], self._first_rows[self._first_blocks]
        )
        rows = max(int(self._first_rows[-1]), 1)
        self._sizes = {column: sizes[column] / rows for column in schema.names}
        self.row_bytes = self.bytes_per_row(schema.names)
        self.fingerprint = digest([part.digest for part in parts], [(f.name, str(f.type)) for f in schema])

    def bytes_per_row(self, columns: Sequence[str]) -> float:
        return max(sum(self._sizes[column] for column in columns), 1.0)

    def block_row_bytes(self) -> NDArray[np.float64] | None:
        stored = np.concatenate([np.zeros(0), *map(self._block_bytes, self.parts)])
        if not stored.any():
            return None
        return stored / np.maximum(self.blocks, 1) / (stored.sum() / self._first_rows[-1])

    @abstractmethod
    def _block_bytes(self, part: P) -> Ints:
        """The stored bytes that a read of each of the file's blocks yields."""

    def cache_key(self) -> str:
        return digest(self.fingerprint, [part.contents.file.cache_key for part in self.parts])

    def release(self) -> None:
        if self.parts:
            release(self.parts[0].contents.file.options)

    def part_of(self, block: int) -> tuple[P, int, int]:
        """A block's file, and the block's number and first row within that file."""
        part = int(np.searchsorted(self._first_blocks, block, "right")) - 1
        first = self._first_blocks[part]
        return self.parts[part], int(block - first), int(self._first_rows[block] - self._first_rows[first])

    def block_of(self, row: int) -> tuple[int, int]:
        """A row's block, and its number within that block."""
        block = int(np.searchsorted(self._first_rows, row, "right")) - 1
        return block, int(row - self._first_rows[block])


def scan_threads() -> int:
    cores = allowed_cores()
    return min(cores, 8)


def index_all(index: Callable[[File], R], files: Sequence[File]) -> list[R]:
    """Few threads, since each scan holds some blocks in memory."""

    def explained(file: File) -> R:
        with explaining_wrong_file(file):
            return index(file)

    return parallel_map(explained, files, 8 if any(file.remote for file in files) else scan_threads())


def files_with(
    path: Paths, options: StorageOptions, asker: str, usual: str, *kinds: Callable[[str], bool]
) -> list[File]:
    """The files that `path` names. From a folder, those of the first kind that it has, or else bare ones."""
    for keep in (*kinds, matching("(^|/)[^./]+")):
        if len(listing := list_files(path, options, keep)):
            return listing.files()
    raise ConfigError(
        f"{asker}: there is no {usual} file there. Name the files, or choose them by a pattern such as "
        '"data/*.bin".'
    )
