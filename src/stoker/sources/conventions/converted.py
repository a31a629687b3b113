"""A source whose columns are converted, hidden or added to after they are read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stoker.core.doubts import warn_of
from stoker.core.keys import Ints, digest
from stoker.core.ranges import bounds_of
from stoker.protocols.source import Grain, Source, Stored
from stoker.sources.conventions.added import AddedColumn
from stoker.sources.conventions.casts import CheckedCast
from stoker.sources.conventions.conversion import ColumnConversion, Origin
from stoker.sources.conventions.decimals import rounding_doubt
from stoker.sources.conventions.features import NamedFiles
from stoker.sources.file_rows import file_rows_of
from stoker.sources.tables.arrays import whole
from stoker.storage import File


@dataclass(frozen=True)
class ColumnRecipe:
    """How one column is made: it is read or added, then converted, then cast."""

    type: pa.DataType
    added: AddedColumn | None = None
    conversion: ColumnConversion | None = None
    cast: CheckedCast | None = None
    #: What the conversion adds to the size of a row.
    growth: float = 0.0


class ConvertedSource(Source):
    """It has the rows, blocks and fingerprint of the source inside, so a checkpoint holds for both."""

    def __init__(
        self, inner: Source, columns: Mapping[str, ColumnRecipe], watched: Sequence[str] = ()
    ) -> None:
        """`watched` names columns of decimals, for which a rounded value is to be warned of once."""
        self.inner, self.columns, self._watched = inner, columns, dict.fromkeys(watched, True)
        self.name, self.classes, self.fingerprint = inner.name, inner.classes, inner.fingerprint
        self.blocks, self.direct, self.doubts = inner.blocks, inner.direct, inner.doubts
        self.notes = {name: notes for name, notes in inner.notes.items() if name in columns}
        self.schema = pa.schema((name, column.type) for name, column in columns.items())
        self.row_bytes = inner.row_bytes + sum(column.growth for column in columns.values())
        self.file_rows, self._starts = file_rows_of(inner), bounds_of(inner.blocks)

    def _stored(self, columns: Sequence[str]) -> list[str]:
        return [name for name in columns if not self.columns[name].added]

    def read(self, block: int, rows: Ints, columns: Sequence[str]) -> Stored:
        names = self._stored(columns)
        stored = self.inner.read(block, rows, names) if names else Stored({}, fresh=True)
        found, faults, rows = dict(stored.columns), dict(stored.faults), rows + self._starts[block]
        if len(faults) == len(rows):
            return Stored({}, faults)

        def file_of(index: int) -> File | None:
            if not self.file_rows:
                return None
            return self.file_rows.files[int(self.file_rows.numbers(rows[index : index + 1])[0])]

        for name in columns:
            column = self.columns[name]
            if column.added and self.file_rows:
                found[name] = column.added.read(self.file_rows, rows)
            if column.conversion:
                found[name] = column.conversion(whole(found[name]), Origin(name, faults, file_of))
            if column.cast:
                found[name] = column.cast(found[name], faults)
            doubt = name in self._watched and rounding_doubt(self.name, name, whole(found[name]))
            if doubt and self._watched.pop(name, False):
                warn_of([doubt])
        return Stored({name: found[name] for name in columns}, faults, stored.fresh)

    def place(self, row: int) -> str:
        return self.inner.place(row)

    def cache_key(self) -> str:
        """A row cache's key has the schema besides, so this adds only a change that the types cannot show."""
        conversions = {name: one.conversion.walk() for name, one in self.columns.items() if one.conversion}
        filled = [
            name for name, every in conversions.items() if NamedFiles() in every and self.columns[name].growth
        ]
        return digest(self.inner.cache_key(), filled) if filled else self.inner.cache_key()

    def bytes_per_row(self, columns: Sequence[str]) -> float:
        stored = self._stored(columns)
        extra = sum(self.columns[name].growth for name in columns) + 8 * (len(columns) - len(stored))
        return (self.inner.bytes_per_row(stored) if stored else 0) + extra

    def grain(self) -> Grain:
        return self.inner.grain()

    def block_ranges(self, blocks: Ints, columns: Sequence[str]) -> list[dict[str, tuple[object, object]]]:
        return self.inner.block_ranges(blocks, self._stored(columns))

    def block_row_bytes(self) -> NDArray[np.float64] | None:
        return self.inner.block_row_bytes()

    def joined_blocks(self, columns: Sequence[str], *, in_order: bool) -> Ints | None:
        return self.inner.joined_blocks(self._stored(columns), in_order=in_order)

    def release(self) -> None:
        self.inner.release()
