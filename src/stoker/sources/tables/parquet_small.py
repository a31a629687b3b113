"""Decodes many small row groups at once. One at a time, they would cost far more in Python than in bytes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from stoker.core.errors import ConfigError
from stoker.core.keys import Ints
from stoker.core.ranges import bounds_of
from stoker.protocols.source import Stored
from stoker.sources.tables import native
from stoker.sources.tables.files import read_scattered
from stoker.sources.tables.parquet_footers import open_reader
from stoker.sources.tables.parquet_groups import RowGroup
from stoker.sources.tables.parquet_parts import joined
from stoker.sources.tables.parquet_thrift import describe_row_group
from stoker.storage.binary import Bytes
from stoker.table.columns import Columns, take_rows

#: A row group is small up to this decoded size, and this many of them are read together.
SMALL_BYTES, _MOST_TOGETHER = 128 << 10, 64
#: Old writers stated a chunk's length too short, so pyarrow may read this many bytes past its end.
_PADDING = 100


def runs_of_small(kinds: Ints) -> Ints:
    """Returns the first block of each run that may be read as one, and the end.

    Neighbours of the same kind may be read together, unless their kind is negative.
    """
    numbers = np.arange(len(kinds))
    is_first = (np.diff(kinds, prepend=-1) != 0) | (kinds < 0)
    within = numbers - np.maximum.accumulate(numbers * is_first)
    return np.append(np.flatnonzero(within % _MOST_TOGETHER == 0), len(kinds))


def read_each(
    read: Callable[[int, Ints, Sequence[str]], Stored],
    parts: Sequence[tuple[int, Ints]],
    names: Sequence[str],
) -> Stored:
    """Reads some rows of several blocks one block at a time, so that a failure costs only its own rows."""
    faults: dict[int, Exception] = {}
    good: list[Columns] = []
    is_read: list[bool] = []
    for block, rows in parts:
        try:
            stored = read(block, rows, names)
        except ConfigError:
            raise
        except Exception as error:
            stored = Stored({}, dict.fromkeys(range(len(rows)), error))
        faults |= {len(is_read) + row: fault for row, fault in stored.faults.items()}
        is_read += [bool(stored.columns)] * len(rows)
        good += [stored.columns] if stored.columns else []
    # Any good row will do as the filler of a failed one.
    picks = np.maximum(np.cumsum(is_read) - 1, 0)
    columns = {name: take_rows(joined([one[name] for one in good]), picks) for name in names if good}
    return Stored(columns, faults)


def decode_together(groups: Sequence[RowGroup], names: Sequence[str]) -> Columns:
    """Returns all rows of row groups with the same columns, end to end. Its errors name no place."""
    columns, rows = groups[0].columns, sum(group.rows for group in groups)
    data, starts = _read(groups, [leaf.number for name in names for leaf in columns.leaves[name]])
    requests = {}
    for name in names if native.kernel else ():
        if name in columns.numbers:
            leaf = columns.leaves[name][0].number
            chunks = [(one.rows, one.chunks[leaf], at) for one, at in zip(groups, starts[leaf], strict=True)]
            requests[name] = columns.numbers[name], data, chunks
    found = native.decode_numbers(rows, requests)
    rest = [name for name in names if name not in found]
    return found | _decode_in_pyarrow(groups, rest, data, starts) if rest else found


def _read(groups: Sequence[RowGroup], leaves: list[int]) -> tuple[Bytes, dict[int, list[int]]]:
    """Returns the stored bytes, and for each leaf where each row group's chunk starts in them."""
    leaves = sorted(leaves)
    chunks = [group.chunks[leaf] for group in groups for leaf in leaves]
    starts, lengths = np.array([one.start for one in chunks]), np.array([one.length for one in chunks])
    which = np.repeat(np.arange(len(groups)), len(leaves))
    room = np.array([group.file.size for group in groups])[which] - starts
    if (lengths > room).any():
        raise ValueError("a column lies outside its file")
    # Where the next chunk follows at once, its bytes are the padding.
    is_last = np.append((starts[1:] != (starts + lengths)[:-1]) | (which[1:] != which[:-1]), True)
    lengths = np.minimum(lengths + _PADDING * is_last, room)
    data = read_scattered([group.file for group in groups], which, starts, lengths)
    return data, dict(zip(leaves, bounds_of(lengths)[:-1].reshape(len(groups), -1).T.tolist(), strict=True))


def _decode_in_pyarrow(
    groups: Sequence[RowGroup], names: Sequence[str], data: Bytes, starts: dict[int, list[int]]
) -> Columns:
    """Shows pyarrow one file that has all the row groups."""
    leaves = [leaf for name in names for leaf in groups[0].columns.leaves[name]]
    described = []
    for index, group in enumerate(groups):
        chunks: list[Sequence[int]] = [(0,) * 6] * len(group.chunks)
        for leaf in leaves:
            codec, values, size, _, length = group.chunks[leaf.number]
            if not leaf.repetition and values != group.rows:
                raise ValueError("a column does not have the rows of its row group")
            chunks[leaf.number] = leaf.type, codec, values, size, starts[leaf.number][index], length
        described.append(describe_row_group(chunks, group.rows))
    reader = open_reader(pa.BufferReader(pa.py_buffer(data)), groups[0].footer.metadata(*described))
    numbers, every, tables = [leaf.number for leaf in leaves], list(range(len(groups))), []
    # In one call, a damaged list could pass some of its items on to the next row group.
    for some in [[at] for at in every] if any(leaf.repetition for leaf in leaves) else [every]:
        tables.append(reader.read_row_groups(some, numbers, use_threads=False))
        if tables[-1].num_rows != sum(groups[at].rows for at in some):
            raise ValueError("the row groups do not hold the rows that they declare")
    table = pa.concat_tables(tables)
    return dict(zip(table.schema.names, table.columns, strict=True))
