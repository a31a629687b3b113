"""A Python iterable as the inputs of a stream. Its offsets count rows."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from stoker.core.errors import ConfigError, warn
from stoker.protocols.inputs import Block, Inputs, Parsed, Reader, Visit
from stoker.table.columns import own_copy
from stoker.table.python_rows import PythonRows
from stoker.table.table import Table
from stoker.transforms.functions import name_of

#: Rows of unknown size come in blocks of this many.
BLOCK_ROWS = 128


class IterableInputs(Inputs):
    """Each rank goes through the object by itself."""

    row_size, row_bytes, is_shared = 1.0, None, False
    #: It may never end.
    sizes, seeks = np.array([1 << 60]), np.zeros(1, bool)

    def __init__(self, rows: Any) -> None:
        if isinstance(rows, Iterator) or not (isinstance(rows, Iterable) or callable(rows)):
            raise ConfigError(
                f"from_iterable() cannot go through a {type(rows).__name__} again for each pass. Pass an "
                "IterableDataset, or a function that returns an iterator."
            )
        self.rows, self.name, self.fingerprint = rows, f"from_iterable({name_of(rows)})", "iterable"
        self.divides_itself = not _needs_dividing(rows)

    def open(self, file: int, visit: Visit) -> Reader:
        return _IterableReader(self, visit)


def _is_hugging_face(rows: Any) -> bool:
    return isinstance(rows, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def _needs_dividing(rows: Any) -> bool:
    """Tells whether `rows` is a dataset of Hugging Face's that the user has not yet split among the ranks."""
    # `split_dataset_by_node` sets this attribute, and nothing public tells of it.
    return _is_hugging_face(rows) and not getattr(rows, "_distributed", None)


class _IterableReader(Reader):
    def __init__(self, inputs: IterableInputs, visit: Visit) -> None:
        self._name, self._object, self._visit = inputs.name, inputs.rows, visit
        self._rows: Iterator[Any] | None = None

    def _begin(self, start: int) -> Iterator[Any]:
        rows, visit = self._object, self._visit
        if visit.world_size > 1 and _needs_dividing(rows):
            from datasets.distributed import split_dataset_by_node

            rows = split_dataset_by_node(rows, visit.rank, visit.world_size)
        elif _is_hugging_face(rows):
            # The original would start every later pass from a state that has been loaded into it.
            rows = copy.copy(rows)
        if hasattr(rows, "set_epoch"):
            rows.set_epoch(visit.pass_number)
        self._object, self.bookmark = rows, visit.bookmark
        if start and visit.bookmark is not None:
            rows.load_state_dict(copy.deepcopy(visit.bookmark))
            start = 0
        elif start:
            warn(
                f"{self._name} has no state_dict, so its first {start:,} rows are made again and left out. "
                "That is right only if it gives the same rows each time."
            )
        return islice(rows if isinstance(rows, Iterable) else rows(), start, None)

    def read(self, start: int, stop: int) -> Iterator[Block]:
        if self._rows is None:
            self._rows = self._begin(start)
        elif hasattr(self._object, "load_state_dict"):
            self.bookmark = copy.deepcopy(self._object.state_dict())
        for first in range(start, stop, BLOCK_ROWS):
            # A generator may fill one dict or list again and again, so each row is copied as it comes.
            drawn = islice(self._rows, count := min(BLOCK_ROWS, stop - first))
            rows = [own_copy(dict(row) if isinstance(row, Mapping) else row) for row in drawn]
            yield partial(self._parse, first, rows)
            if len(rows) < count:
                self.has_more = False
                return

    def _parse(self, first: int, rows: list[Any]) -> Parsed:
        foreign, name = not all(isinstance(row, Mapping) for row in rows), self._name
        table = Table(PythonRows(rows, {}, foreign), np.arange(len(rows)))
        return Parsed(table, first + table.slots, {}, lambda index: f"{name}, row {first + index}")
