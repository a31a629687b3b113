"""The Source protocol: where rows are stored."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stoker.core.doubts import Doubt
from stoker.core.keys import Ints
from stoker.protocols.notes import ColumnNotes
from stoker.table.columns import Columns


@dataclass(frozen=True)
class Stored:
    """What a read returns: an entry in every column for every row asked for, in the order asked for.

    A row that alone is bad (a missing file, a broken line) holds a null or any filler, and is listed in
    `faults` by its index in the columns. Its exception gives the cause and the fix, but not the place.
    """

    columns: Columns
    faults: dict[int, Exception] = field(default_factory=dict)
    #: Whether each column has memory of its own that the source will not use again, so that it needs no copy.
    fresh: bool = False


class Grain(NamedTuple):
    """How finely a shuffle may cut a source's blocks, in rows."""

    #: The shortest run of rows that is worth reading, and holding a place in the block for.
    piece: float
    #: The fewest rows to take from one block at a time, where each visit has a cost, such as a dictionary.
    read: float = 0
    #: Whether a read can start in the middle of a block without decoding all that lies before.
    seeks: bool = True


class Source(ABC):
    """Stored rows, in blocks. A source is immutable, picklable, and read from many threads at once.

    The order of a shuffle follows from `blocks`, `direct`, `row_bytes` and `grain`. So these, and
    `fingerprint`, depend on the stored data alone: never on its location, its age, a cache or the machine.
    """

    #: The call that opened it, for `repr` and messages: `read_parquet("data/train")`. No credentials.
    name: str
    #: The columns that the reader was asked for. A column of Python objects has the null type.
    schema: pa.Schema
    #: The rows in each block. A block is the unit that is efficient to read; it may be empty.
    blocks: Ints
    #: Whether single rows are cheap to reach. A direct source is one block.
    direct: bool
    #: The mean size of a row of `schema` once read.
    row_bytes: float
    #: Equal for copies of the same data and different for other data. Checkpoints hold it.
    fingerprint: str
    #: The names that `label` numbers.
    classes: Sequence[str] | None = None
    #: What the writer says of some of the columns. It is replaced, never changed in place.
    notes: Mapping[str, ColumnNotes] = {}
    #: What was assumed in opening the data. Each becomes one warning when the dataset is made.
    doubts: tuple[Doubt, ...] = ()

    @abstractmethod
    def read(self, block: int, rows: Ints, columns: Sequence[str]) -> Stored:
        """Reads some rows of one block, counted from the block's start. Neither argument is empty.

        For a direct source `rows` come in any order and may repeat. Otherwise they ascend and are distinct;
        a block too large to hold is asked for in pieces, one read at a time, and must be streamed.
        An exception fails every row asked for.
        """

    @abstractmethod
    def place(self, row: int) -> str:
        """Where a row, counted over all blocks, is stored: `train/part-3.parquet, row 81207`."""

    @abstractmethod
    def cache_key(self) -> str:
        """Changes whenever the data may have: unlike `fingerprint`, it covers locations and ages."""

    def grain(self) -> Grain:
        """Says how finely its blocks may be cut. Checkpoints depend on it. By default they stay whole."""
        return Grain(int(self.blocks.max(initial=1)))

    def block_ranges(self, blocks: Ints, columns: Sequence[str]) -> list[dict[str, tuple[object, object]]]:
        """Returns the least and the greatest value of each column in some blocks, where metadata has them.

        Integers are `int`. Other values may be in any form, since they are only compared for equality.
        """
        return [{} for _ in blocks]

    def bytes_per_row(self, columns: Sequence[str]) -> float:
        """Like `row_bytes`, for some of the columns. Only the budget uses it."""
        return self.row_bytes

    def block_row_bytes(self) -> NDArray[np.float64] | None:
        """The size of a row in each block, as a multiple of `row_bytes`; None if it is even or unknown.

        It is an estimate from metadata that the source already holds, and reads no data. Only the budget
        uses it, so it may change between releases. It goes through every block, so keep the result.
        """
        return None

    def list_lengths(self, column: str) -> Ints | None:
        """The length of every row of a column of lists, where an index tells it without reading the rows."""
        return None

    def joined_blocks(self, columns: Sequence[str], *, in_order: bool) -> Ints | None:
        """Returns the first of each run of blocks that may be read as one, and the end.

        `read` is then given a run's first block, and rows that count from its start. With `in_order`, the
        rows are neighbours, and batches will be views of them.
        """
        return None

    def release(self) -> None:  # noqa: B027
        """Closes what reads have left open. Another loader may still be reading, so they reopen it."""
