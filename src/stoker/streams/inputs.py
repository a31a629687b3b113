"""Datasets and Python's iterables as the inputs of a stream. Their offsets count rows."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np

from stoker.batch.deliver import Delivery
from stoker.batch.on_error import LocatedFailure
from stoker.core.errors import ConfigError, DataError, warn
from stoker.core.keys import Ints, derive
from stoker.engine.engine import Engine
from stoker.executors.choose import choose_executor
from stoker.graph.node import Node
from stoker.graph.pipeline import Pipeline
from stoker.plan.permutation import permute
from stoker.protocols.inputs import BLOCK_BYTES, Block, Inputs, Parsed, Reader, Visit
from stoker.runtime.resources import RunSettings
from stoker.table.columns import own_copy
from stoker.table.python_rows import PythonRows
from stoker.table.table import Table
from stoker.transforms.functions import name_of

#: Rows of unknown size come in blocks of this many.
BLOCK_ROWS = 128
#: A stored row may be only a number or a path, and stand for much more.
_LEAST_ROW_BYTES = 256
_MEMORY = 256 << 20


def fault_of(failure: LocatedFailure) -> Exception:
    """Returns the error of a row that failed before it entered the stream, without its place."""
    error = DataError(failure.record.cause)
    error.__cause__ = failure.cause
    return error


class DatasetInputs(Inputs):
    """A dataset counts as one file that can be entered anywhere."""

    row_size, seeks = 1.0, np.ones(1, bool)

    def __init__(self, node: Node) -> None:
        self.node, self.name = node, f"{node.describe()}.stream()"
        self._engine: Engine | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_engine": None}

    @cached_property
    def sizes(self) -> Ints:  # type: ignore[override]
        return np.array([len(self.node)])

    @cached_property
    def row_bytes(self) -> float:  # type: ignore[override]
        return max(self.node.layout().row_bytes, _LEAST_ROW_BYTES)

    @cached_property
    def fingerprint(self) -> str:  # type: ignore[override]
        return self.node.fingerprint()

    def open(self, file: int, visit: Visit) -> Reader:
        if self._engine is None:
            pipeline = Pipeline.of(self.node, None if self.node.names is None else frozenset(visit.columns))
            name = "threads" if visit.executor == "threads" else "auto"
            executor = partial(choose_executor, name, pipeline.program, pipeline.user_code, visit.workers)
            self._engine = Engine(pipeline, RunSettings(_MEMORY, visit.workers), executor)
            # Several readers will submit at once, and must find one set of threads.
            self._engine.batches_to_submit(1)
        return _DatasetReader(self, self._engine, visit)

    def release(self) -> None:
        if self._engine:
            self._engine.close()
            self._engine.pipeline.release()
        self._engine = None


class _DatasetReader(Reader):
    def __init__(self, inputs: DatasetInputs, engine: Engine, visit: Visit) -> None:
        self._engine, self._epoch = engine, engine.epoch(visit.seed, visit.pass_number)
        self._rows, self._block_rows = len(inputs.node), max(int(BLOCK_BYTES / inputs.row_bytes), 1)
        self._wait = visit.wait
        is_drawn = visit.shuffle and inputs.node.layout().direct
        self._key = derive(visit.seed, "stream rows", visit.pass_number) if is_drawn else None

    def read(self, start: int, stop: int) -> Iterator[Block]:
        self.has_more = stop < self._rows
        if len(rows := np.arange(start, min(stop, self._rows))):
            rows = rows if self._key is None else np.sort(permute(rows, self._rows, self._key))
            made = self._wait(self._engine.submit(rows, rows, self._epoch))
            for first in range(0, len(rows), self._block_rows):
                yield partial(self._parse, made, first, rows[first : first + self._block_rows])

    def _parse(self, made: Delivery, first: int, rows: Ints) -> Parsed:
        own = made.batch.take(np.arange(*made.batch.slots.searchsorted([first, first + len(rows)])))
        failures = {f.position - first: f for f in made.failures if 0 <= f.position - first < len(rows)}
        places, pipeline = {index: one.record.place for index, one in failures.items()}, self._engine.pipeline

        def place(index: int) -> str:
            stored = pipeline.places(rows[[index]], [pipeline.root.number], self._epoch.plan.draw)
            return places.get(index) or next(stored)

        faults = {index: fault_of(failure) for index, failure in failures.items()}
        return Parsed(Table(own.data, own.slots - first, own.formats), rows, faults, place)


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
        self.divides_itself = not _is_hugging_face(rows) or bool(getattr(rows, "_distributed", None))

    def open(self, file: int, visit: Visit) -> Reader:
        return _IterableReader(self, visit)


def _is_hugging_face(rows: Any) -> bool:
    return isinstance(rows, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


class _IterableReader(Reader):
    def __init__(self, inputs: IterableInputs, visit: Visit) -> None:
        self._name, self._object, self._visit = inputs.name, inputs.rows, visit
        self._rows: Iterator[Any] | None = None

    def _begin(self, start: int) -> Iterator[Any]:
        rows, visit = self._object, self._visit
        if _is_hugging_face(rows):
            from datasets.distributed import split_dataset_by_node

            is_whole = visit.world_size > 1 and not getattr(rows, "_distributed", None)
            # It would start every later pass from a state that has been loaded into it.
            rows = split_dataset_by_node(rows, visit.rank, visit.world_size) if is_whole else copy.copy(rows)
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
