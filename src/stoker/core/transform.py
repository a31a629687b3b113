"""The Transform protocol: one step from columns to columns."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike, NDArray

from stoker.core.columns import Columns, take_rows
from stoker.core.keys import Ints, Keys, keys_for

#: Column names in order, or None where a user's function has made them unknown.
Names = tuple[str, ...] | None
#: The columns that something later uses, or None for all of them.
Wanted = frozenset[str] | None
#: (column, rows, shape of a row, dtype) to an uninitialised array.
Allocate = Callable[[str, int, tuple[int, ...], DTypeLike], NDArray[Any]]


def allocate_fresh(column: str, rows: int, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    return np.empty((rows, *shape), dtype)


@dataclass
class Context:
    """What a step knows about the rows that it is given, and how it gives some of them up."""

    #: Identifies each row within its epoch.
    ids: Ints
    #: Fixed by the seed, the epoch and the step's place in the pipeline.
    key: int = 0
    #: The batch that each row belongs to, ascending. Meaningful to steps that ask for `whole_batches`.
    batches: Ints | None = None
    allocator: Allocate = allocate_fresh
    #: The rows given up so far, by index: the error, or None for a row dropped on purpose.
    lost: dict[int, BaseException | None] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.ids)

    def keys(self) -> Keys:
        """A random key for each row, for `stoker.core.keys.uniform`."""
        return keys_for(self.key, self.ids)

    def allocate(self, column: str, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """An uninitialised array with a `shape` for each row. Where it can be, it is the batch's own."""
        return self.allocator(column, len(self), shape, dtype)

    def fail(self, index: int, error: BaseException) -> None:
        """Gives up a bad row. The error states the cause and the fix; the engine adds the place."""
        self.lost[index] = error

    def drop(self, index: int) -> None:
        self.lost[index] = None

    def kept(self) -> Ints:
        """The indices of the rows that have not been given up."""
        return np.delete(np.arange(len(self)), list(self.lost))

    def survivors(self, columns: Columns) -> Columns:
        """Full-length `columns` without the rows that were given up."""
        return take_rows(columns, self.kept()) if self.lost else columns


class Transform(ABC):
    """A pure, picklable step. It runs on any thread or process, and never writes into its input."""

    #: How reports and errors call the step: `map_image(RandomResizedCrop, Normalize)`.
    name: str
    #: The bottleneck that its time counts towards. A "storage" step may be run on the I/O threads.
    stage: Literal["storage", "decode", "transform"] = "transform"
    #: Whether its result differs between epochs.
    random: bool = False
    #: Whether it runs Python for every row, and so belongs in a worker process.
    user_code: bool = False
    #: Whether a task must hold whole batches.
    whole_batches: bool = False
    #: The column that it reads, if just one: after a `zip`, that tells which part's file was bad.
    column: str | None = None

    @abstractmethod
    def __call__(self, columns: Columns, context: Context) -> Columns:
        """Returns the rows that it did not give up. It is given at least one.

        A ConfigError stops the loader; any other exception fails every row.
        """

    @abstractmethod
    def names_after(self, before: Names) -> Names:
        """The resulting columns. Raises ConfigError where `before` lacks one that the step reads."""

    @abstractmethod
    def needs(self, wanted: Wanted) -> Wanted:
        """The input columns that it takes to produce `wanted`. It may list ones that do not exist."""
