"""A dataset as the inputs of a stream. Its offsets count rows."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np

from stoker.batch.deliver import Delivery
from stoker.batch.on_error import LocatedFailure
from stoker.core.errors import DataError
from stoker.core.keys import Ints, derive
from stoker.engine.engine import Engine
from stoker.executors.choose import choose_executor
from stoker.graph.node import Node
from stoker.graph.pipeline import Pipeline
from stoker.plan.permutation import permute
from stoker.protocols.inputs import BLOCK_BYTES, Block, Inputs, Parsed, Reader, Visit
from stoker.runtime.resources import RunSettings
from stoker.table.table import Table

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
