"""The Transform protocol: one step from columns to columns."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from stoker.core.buffers import read_buffers
from stoker.core.errors import ConfigError
from stoker.core.keys import Ints, KeyParts, Keys, keys_for
from stoker.table.columns import Columns, overlaps, take_rows
from stoker.table.finish import Formats
from stoker.table.table import Table

#: Column names in order, or None where a user's function has made them unknown.
Names = tuple[str, ...] | None
#: The columns that something later uses, or None for all of them.
Wanted = frozenset[str] | None
#: The stored type of each column that no step has changed.
Types = dict[str, pa.DataType]
#: Takes a column's name, a number of rows, the shape of a row and a dtype. Returns an uninitialised array.
Allocate = Callable[[str, int, tuple[int, ...], DTypeLike], NDArray[Any]]


@dataclass
class Context:
    """What a step knows about the rows that it is given, and how it gives some of them up."""

    #: Identifies each row within its epoch.
    ids: Ints
    #: Fixed by the seed, the epoch and the step's place in the pipeline.
    key: int = 0
    allocator: Allocate | None = None
    #: Names the `filter` or `cache` that will freeze this step's result, so that it must not be random.
    frozen_by: str | None = None
    #: Told each row's index before a user's function gets it. Worker processes use it.
    on_row: Callable[[Context, int], None] | None = None
    #: Whether the rows are more or less than one batch. See `NeedsBatch`.
    strict: bool = False
    #: Whether a user's function came before, so that the columns' types follow from the values at hand.
    untyped: bool = False
    #: How some columns will be finished for their batch. A step may add to it and remove from it.
    formats: Formats = field(default_factory=dict)
    #: The rows given up so far, by index: the error, or None for a row dropped on purpose.
    lost: dict[int, BaseException | None] = field(default_factory=dict)
    #: For the report: the wall and CPU time spent in each foreign function that the step holds, by name.
    inner_seconds: dict[str, tuple[float, float]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.ids)

    def keys(self) -> Keys:
        """Returns a random key for each row, for `stoker.core.keys.uniform`."""
        return keys_for(self.key, self.ids)

    def allocate(self, column: str, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """Returns an uninitialised array with a `shape` for each row. It may be the batch's own."""
        if self.allocator is None:
            return read_buffers.empty((len(self), *shape), dtype)
        return self.allocator(column, len(self), shape, dtype)

    def fail(self, index: int, error: BaseException) -> None:
        """Gives up a bad row. The error states the cause and the fix, and the engine adds the place.

        A ConfigError is no fault of the row, and is raised.
        """
        if isinstance(error, ConfigError):
            raise error
        self.lost[index] = error

    def kept(self) -> Ints | slice:
        """Returns the indices of the rows that have not been given up."""
        return np.delete(np.arange(len(self)), list(self.lost)) if self.lost else slice(None)

    def survivors(self, columns: Columns) -> Columns:
        """Returns full-length `columns` without the rows that were given up."""
        return take_rows(columns, self.kept()) if self.lost else columns


class Transform:
    """A pure, picklable step. It runs on any thread or process, and never writes into its input."""

    #: How reports and errors call the step: `map_image(RandomResizedCrop, Normalize)`.
    name: str
    #: The bottleneck that its time counts towards. A "storage" step may be run on the I/O threads.
    stage: Literal["storage", "decode", "transform"] = "transform"
    #: Whether its result differs between epochs.
    random: bool = False
    #: Whether it runs Python for every row, and so belongs in a worker process.
    user_code: bool = False
    #: Whether it counts among the steps that may draw because it once did. Later steps' draws depend on that.
    keeps_its_number: bool = False
    #: How it depends on batches: it is "given" exactly one; the "types" of its result follow from its input,
    #: which after a function differ from batch to batch; or it "pads" rows, which later functions will see.
    batch: Literal["given", "types", "pads"] | None = None
    #: The column that it reads, if just one: after a `zip`, that tells which part's file was bad.
    column: str | None = None
    #: The columns that it adds or replaces, if that is all it does: it is left out when none is used.
    writes: tuple[str, ...] | None = None

    @property
    def is_costly(self) -> bool:
        return self.user_code or self.stage != "transform"

    def __call__(self, columns: Columns, context: Context) -> Columns:
        """Returns the rows that it did not give up. It is given at least one.

        A ConfigError stops the loader. After any other exception, the engine looks for the row to blame.
        """
        raise NotImplementedError

    def apply(self, table: Table, context: Context) -> list[Table]:
        """The engine calls this. A step that works on Python rows overrides it in place of `__call__`."""
        columns = self(table.named_columns(self.name, strict=context.strict), context)
        formats = {new: form for name, form in context.formats.items() if (new := self.renamed(name))}
        return [Table(columns, table.slots[context.kept()], formats)]

    def names_after(self, before: Names) -> Names:
        """Returns the resulting columns. Raises ConfigError where `before` lacks one that the step reads."""
        return None

    def needs(self, wanted: Wanted) -> Wanted:
        """Returns the input columns that it takes to produce `wanted`. It may list ones that do not exist."""
        return None

    def narrowed(self, wanted: Wanted) -> Transform:
        """Returns this step without its work on the columns that nothing uses."""
        return self

    def renamed(self, name: str) -> str | None:
        """Returns what an input column is called after this step, or None if the step removes it."""
        return name

    def types_after(self, before: Types) -> Types:
        if self.writes is None:
            return {}
        return {name: kind for name, kind in before.items() if not is_wanted(name, self.writes)}

    def key_parts(self) -> KeyParts:
        """Returns what `cache()` hashes of this step. A step that may precede a cache must override it."""
        raise NotImplementedError


class RowTransform(Transform):
    """A step on Python rows. Between two of these, rows are never turned into columns."""

    user_code = True
    #: Whether its rows are a torch-style dataset's items. See `PythonRows.foreign`.
    makes_foreign_rows = False


def is_wanted(name: str, wanted: Iterable[str] | None) -> bool:
    return wanted is None or name in wanted or any(overlaps(name, other) for other in wanted)
