"""The Inputs protocol: what a stream reads, where the rows have not been counted."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.core.keys import Ints
from stoker.table.table import Table

#: A block is one task's work, and takes some tens of milliseconds to parse and tokenize.
BLOCK_BYTES = 1 << 20


class Parsed(NamedTuple):
    """The rows of a block. They are known by their indices, which count the bad ones too."""

    #: The good rows. Their slots are their indices.
    table: Table
    #: By index: a number that no other row of the file has, and that fixes the row's random draws.
    numbers: Ints
    faults: dict[int, Exception]
    #: Says where the row at an index is stored. It outlives the block, so it must not hold the rows.
    place: Callable[[int], str]


#: Some rows that have been fetched. Calling it parses them, on any thread.
Block = Callable[[], Parsed]


class Reader(ABC):
    """Goes through one file from front to back."""

    #: False once a read has come to the end of the file.
    has_more = True
    #: A JSON value with which `Inputs.open` can go on from the start of the last read, if it needs one.
    bookmark: Any = None

    @abstractmethod
    def read(self, start: int, stop: int) -> Iterator[Block]:
        """Yields the rows that begin from offset `start` up to `stop`. An exception ends the file.

        The blocks must not depend on which reads came before, since a resume leaves those out.
        """

    def close(self) -> None:  # noqa: B027
        """Stops whatever it has under way. It is called once the rank needs no more of the file."""


class Visit(NamedTuple):
    """What a reader is opened for."""

    columns: Sequence[str]
    pass_number: int
    shuffle: bool
    seed: int
    rank: int
    world_size: int
    #: The loader's, for inputs that have steps of their own to run.
    executor: str
    workers: int
    #: Returns a future's result, and gives up if the run is closed.
    wait: Callable[[Future[Any]], Any]
    bookmark: Any = None


class Inputs(ABC):
    """A list of files, each with rows at offsets. Offsets and sizes are in bytes, or in any other unit.

    A stream's order follows from these attributes, so they depend on the stored data alone.
    """

    #: The call that opened it, without credentials.
    name: str
    fingerprint: str
    #: About where each file ends, and whether it can be entered at any offset without reading up to there.
    sizes: Ints
    seeks: NDArray[np.bool_]
    #: The mean size of a row: in the unit of offsets, and in bytes if that is known.
    row_size: float
    row_bytes: float | None
    #: False where each rank has inputs of its own, of which Stoker can promise nothing.
    is_shared = True
    #: Whether it gives each rank other rows even when it is opened as if for a single rank.
    divides_itself = False

    @abstractmethod
    def open(self, file: int, visit: Visit) -> Reader:
        """Returns a reader, without reading anything yet."""

    def location(self, file: int) -> str | None:
        """Says where a file is stored. Where it says nothing, a reader's exception cannot be skipped."""
        return None

    def release(self) -> None:  # noqa: B027
        """Closes what reads have left open. Each run reads through a copy of its own."""
