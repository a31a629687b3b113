"""The Transform protocol: one step from columns to columns."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from stoker.core.errors import ConfigError
from stoker.core.keys import Ints, KeyParts, Keys, keys_for
from stoker.table.columns import Columns, overlaps, take_rows

#: Column names in order, or None where a user's function has made them unknown.
Names = tuple[str, ...] | None
#: The columns that something later uses, or None for all of them.
Wanted = frozenset[str] | None
#: The stored type of each column that no step has changed.
Types = dict[str, pa.DataType]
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
    #: Names the `filter` or `cache` that will freeze this step's result, so that it must not be random.
    frozen_by: str | None = None
    #: Told each row's index before a user's function gets it. Worker processes use it.
    on_row: Callable[[Context, int], None] | None = None
    #: The rows given up so far, by index: the error, or None for a row dropped on purpose.
    lost: dict[int, BaseException | None] = field(default_factory=dict)
    #: For the report: the wall and CPU time spent in each foreign function that the step holds, by name.
    inner_seconds: dict[str, tuple[float, float]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.ids)

    def keys(self) -> Keys:
        """A random key for each row, for `stoker.core.keys.uniform`."""
        return keys_for(self.key, self.ids)

    def allocate(self, column: str, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """An uninitialised array with a `shape` for each row. Where it can be, it is the batch's own."""
        return self.allocator(column, len(self), shape, dtype)

    def fail(self, index: int, error: BaseException) -> None:
        """Gives up a bad row. The error states the cause and the fix; the engine adds the place.

        A ConfigError is no fault of the row, and is raised.
        """
        if isinstance(error, ConfigError):
            raise error
        self.lost[index] = error

    def fail_batch(self, rows: slice, error: BaseException) -> None:
        for index in range(rows.start, rows.stop):
            self.fail(index, error)

    def drop(self, index: int) -> None:
        self.lost[index] = None

    def kept(self) -> Ints:
        """The indices of the rows that have not been given up."""
        return np.delete(np.arange(len(self)), list(self.lost))

    def batch_slices(self) -> list[slice]:
        """The rows of each batch."""
        inner = [] if self.batches is None else (np.flatnonzero(np.diff(self.batches)) + 1).tolist()
        return [slice(a, b) for a, b in zip([0, *inner], [*inner, len(self)], strict=True)]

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
    #: Whether the types that it gives follow from those that it gets. After a user's function these follow
    #: from the values at hand, so it is then run on each batch by itself.
    follows_types: bool = False
    #: Whether the size of its rows depends on their batch, so that later functions need `whole_batches`.
    pads_to_batch: bool = False
    #: Whether the rows of a torch-style dataset reach it as one column of objects, even if they are dicts.
    takes_foreign_rows: bool = False
    #: The column that it reads, if just one: after a `zip`, that tells which part's file was bad.
    column: str | None = None
    #: The columns that it adds or replaces, if that is all it does: it is left out when none is used.
    writes: tuple[str, ...] | None = None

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

    def narrowed(self, wanted: Wanted) -> Transform:
        """This step without its work on columns that nothing uses, and which `needs` did not ask for."""
        return self

    def key_parts(self) -> KeyParts:
        """Returns what `cache()` hashes of this step. A step that may precede a cache must override it."""
        raise NotImplementedError

    def types_after(self, before: Types) -> Types:
        if self.writes is None:
            return {}
        return {name: kind for name, kind in before.items() if not is_wanted(name, self.writes)}


def is_wanted(name: str, wanted: Iterable[str] | None) -> bool:
    return wanted is None or name in wanted or any(overlaps(name, other) for other in wanted)
