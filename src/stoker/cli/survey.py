"""Samples a source's rows to learn about its columns, and finds the steps that batching them needs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from stoker.cli.recordings import recording_kind
from stoker.core.errors import DataError
from stoker.dataset import Dataset, node_of
from stoker.graph.chain import Leaf, read_rows
from stoker.image.decode import Decoder
from stoker.protocols.source import Source
from stoker.readers.detect import format_of_bytes
from stoker.showing.tiles import IMAGE_NAMES
from stoker.table.columns import Column, take_rows
from stoker.table.dense import unfit_rows
from stoker.table.flat import is_list, is_numeric, unpacked
from stoker.table.values import python_values
from stoker.transforms.lengths import row_lengths

_MOST_BYTES, _MOST_BLOCKS = 16 << 20, 8
#: Of a direct source, whose rows may each be a request.
_MOST_FILES = 32
_PYTHON_ROWS = 256


@dataclass
class ColumnSummary:
    """What the sample showed of one column."""

    name: str
    type: pa.DataType
    example: Any = None
    has_nulls: bool = False
    is_image: bool = False
    #: "audio" or "video" for a column of such files.
    recording: str | None = None
    #: By the dotted name of the column, or of each member of a struct: a value for the nulls that a tensor
    #: cannot hold, and the lengths of rows that are lists or arrays of numbers.
    fills: dict[str, int | bool] = field(default_factory=dict)
    lengths: dict[str, set[int]] = field(default_factory=dict)

    def note(self, column: Column) -> None:
        for name, leaf in leaves(self.name, column):
            if isinstance(leaf, pa.Array) and is_numeric(leaf.type) and unfit_rows(leaf):
                self.fills[name] = False if str(leaf.type).rstrip(">[]0123456789").endswith("bool") else 0
            self.lengths.setdefault(name, set()).update(_lengths(leaf))
        values = python_values(take_rows(column, slice(0, _PYTHON_ROWS)))
        present = [value for value in values if value is not None]
        self.has_nulls |= len(present) < len(values) or bool(getattr(column, "null_count", 0))
        if self.example is None:
            self.example = next((value for value in present if not isinstance(value, str) or value), None)
        files = [value for value in present[:16] if isinstance(value, bytes)]
        self.is_image |= 2 * sum(format_of_bytes(one[:512]) == "images" for one in files) > len(files)


def is_mask(file: bytes) -> bool:
    """Whether an image holds class numbers rather than colours."""
    try:
        Decoder("L", exif=False, max_pixels=250_000_000).labels(file)
    except DataError:
        return False
    return True


def leaves(name: str, column: Column) -> Iterator[tuple[str, Any]]:
    if isinstance(column := unpacked(column), dict):
        for inner, member in column.items():
            yield from leaves(f"{name}.{inner}", member)
    else:
        yield name, column


def _lengths(leaf: Column) -> set[int]:
    if isinstance(leaf, list):
        return {len(value) for value in leaf if isinstance(value, np.ndarray) and value.ndim}
    if isinstance(leaf, pa.Array) and is_list(leaf.type):
        return set(row_lengths(leaf).tolist()) if is_numeric(leaf.type) else set()
    return set()


def source_of(dataset: Dataset) -> Source:
    return next(node.source for node in node_of(dataset, "stoker").walk() if isinstance(node, Leaf))


def survey(kind: str, source: Source) -> list[ColumnSummary]:
    """Samples a source and describes its columns. It ignores bad rows, which `stoker check` finds."""
    seen = [ColumnSummary(one.name, one.type) for one in source.schema]
    with contextlib.ExitStack() as stack:
        stack.callback(source.release)
        for block, rows in _sample(source):
            stored = read_rows(source, block, rows, tuple(source.schema.names))
            good = np.delete(np.arange(len(rows)), list(stored.faults))
            for column in seen if len(good) else ():
                values = stored.columns[column.name]
                # Python has no value for some dates and times, and an example is not worth a failure.
                with contextlib.suppress(ValueError, OverflowError, KeyError):
                    column.note(take_rows(values, good) if stored.faults else values)
    for column in seen:
        named = column.name.rpartition(".")[2] in IMAGE_NAMES and pa.types.is_large_binary(column.type)
        column.is_image |= named and (kind == "images" or column.name != "image")
        column.recording = recording_kind(kind, column.name, column.example)
    return seen


def _sample(source: Source) -> list[tuple[int, Any]]:
    blocks, most_rows = np.flatnonzero(source.blocks), max(int(_MOST_BYTES / max(source.row_bytes, 1)), 1)
    if not len(blocks):
        return []
    if source.direct:
        return [(0, _spread(int(source.blocks[0]), min(most_rows, _MOST_FILES)))]
    count = int(np.clip(most_rows // source.blocks.max(), 1, _MOST_BLOCKS))
    chosen = blocks[_spread(len(blocks), count)].tolist()
    return [(block, np.arange(min(source.blocks[block], most_rows))) for block in chosen]


def _spread(total: int, count: int) -> Any:
    return np.linspace(0, total - 1, min(total, count)).astype(np.int64)
