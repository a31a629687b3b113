"""What HDF5 and Zarr share: named arrays, stored in chunks, whose first axis is the rows."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from stoker.core.errors import ConfigError, DataError, quoted
from stoker.core.keys import Ints
from stoker.sources.chosen import chosen_columns
from stoker.sources.custom.source import MOST_BLOCKS
from stoker.sources.tables.ndarrays import arrow_type

#: A chunk is decoded whole, and a row is held whole, so larger ones are refused.
MOST_CHUNK_BYTES = 1 << 30
#: As for the other formats: large enough to read quickly, and small enough that a window holds many.
_BLOCK_BYTES = 4 << 20
#: The most that is decoded for a block, as a multiple of its own size.
_MOST_WASTE = 1.5


@dataclass(frozen=True)
class ChunkedArray:
    shape: tuple[int, ...]
    #: The type of the values once read. Text is `str`, and lists of varying length are objects.
    dtype: np.dtype[Any]
    #: None where any rows can be read alone.
    chunks: tuple[int, ...] | None

    @property
    def type(self) -> pa.DataType:
        return arrow_type(self.dtype, self.shape[1:])

    @property
    def row_bytes(self) -> int:
        # The size of text is not stored, so it counts as a short sentence.
        return math.prod(self.shape[1:]) * (64 if self.dtype.kind in "OUT" else self.dtype.itemsize)

    @property
    def chunk_rows(self) -> int:
        return self.chunks[0] if self.chunks else 1


def chosen_arrays(
    place: str, arrays: Mapping[str, ChunkedArray], columns: Sequence[str] | None
) -> dict[str, ChunkedArray]:
    """Returns the arrays that are to be columns. Single values, such as a version number, are none."""
    with_rows = {name: array for name, array in arrays.items() if array.shape}
    chosen = {name: with_rows[name] for name in chosen_columns(columns, with_rows, place)}
    if len({array.shape[0] for array in chosen.values()}) > 1:
        examples = {array.shape[0]: name for name, array in reversed(chosen.items())}
        lengths = " and ".join(f"{quoted([name])} has {rows:,}" for rows, name in [*examples.items()][:3])
        raise DataError(
            f"{place}: the arrays differ in their rows: {lengths}. Of {quoted(with_rows)}, choose arrays of "
            "one length with columns=."
        )
    for name, array in chosen.items():
        if max(array.row_bytes, math.prod(array.chunks or ()) * array.dtype.itemsize) > MOST_CHUNK_BYTES:
            raise DataError(
                f"{place}: a row or a chunk of {quoted([name])} is over the limit of 1 GiB. Store it in "
                "smaller pieces, or leave it out with columns=."
            )
    return chosen


def blocks_of(place: str, arrays: Sequence[ChunkedArray]) -> Ints:
    """Returns blocks of whole chunks of the largest array, long enough for the others' chunks too."""
    total, row_bytes = arrays[0].shape[0], max(sum(array.row_bytes for array in arrays), 1)
    step = max(arrays, key=lambda array: array.row_bytes).chunk_rows
    rows = max(_BLOCK_BYTES // (row_bytes * step), 1) * step
    while rows < total and (
        sum(max(array.chunk_rows, rows) * array.row_bytes for array in arrays)
        > _MOST_WASTE * rows * row_bytes
    ):
        rows *= 2
    if total > rows * MOST_BLOCKS:
        raise ConfigError(f"{place}: its {total:,} rows make more than the limit of {MOST_BLOCKS:,} blocks.")
    return np.diff(np.arange(0, total, rows), append=total) if total else np.zeros(0, np.int64)


def read_rows(read_range: Any, array: ChunkedArray, rows: Ints) -> Any:
    """Reads ascending rows with `read_range(start, stop)`, passing over the chunks that hold none of them."""
    # A gap of this size takes about as long to read as another call does.
    gap = max(array.chunk_rows, (64 << 10) // max(array.row_bytes, 1))
    pieces = []
    for run in np.split(rows, np.flatnonzero(np.diff(rows) > gap) + 1):
        values = read_range(int(run[0]), int(run[-1]) + 1)
        pieces.append(values if len(values) == len(run) else values[run - run[0]])
    return _returnable(pieces[0] if len(pieces) == 1 else np.concatenate(pieces))


def _returnable(values: Any) -> Any:
    if values.dtype.names:
        return {name: _returnable(values[name]) for name in values.dtype.names}
    if values.dtype.kind in "mM":
        return np.ma.masked_array(values.view(np.int64), np.isnat(values)).tolist()
    return values.tolist() if values.dtype.kind in "OSUTV" else values
