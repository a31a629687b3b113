"""A task's work: a small picklable tree, with stored rows at its leaves, that any worker can run."""

from __future__ import annotations

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from stoker.core.clock import thread_time_after_work
from stoker.core.errors import ConfigError, DataError
from stoker.core.keys import Ints, derive
from stoker.protocols.executor import Monitor
from stoker.protocols.items import Items, RowTransform
from stoker.protocols.source import Source, Stored
from stoker.protocols.transform import Allocate, Context, Transform, allocate_fresh
from stoker.table.columns import Columns, Marked, size_in_bytes, take_rows, with_column
from stoker.table.finish import WHOLE, Objects
from stoker.table.join import join


@dataclass(frozen=True)
class Rows:
    """The rows of a task that are still there. `slots`, ascending, says which of the task's they are."""

    data: Columns | Items
    slots: Ints

    def columns(self) -> Columns:
        if isinstance(self.data, Items):
            return self.data.columns() if len(self.slots) else {}
        return self.data

    def take(self, indices: Ints) -> Rows:
        if isinstance(self.data, Items):
            return Rows(replace(self.data, rows=take_rows(self.data.rows, indices)), self.slots[indices])
        return Rows(take_rows(self.data, indices), self.slots[indices])


def at_slots(values: Ints, slots: Ints) -> Ints:
    """`values[slots]`, without a copy if they are all the slots."""
    return values if len(slots) == len(values) else values[slots]


def merge(parts: list[Rows]) -> Rows:
    """Rows with different slots, in the order of their slots."""
    parts = [part for part in parts if len(part.slots)] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    slots = np.concatenate([part.slots for part in parts])
    items = [part.data for part in parts if isinstance(part.data, Items)]
    if len(items) == len(parts) and all(part.is_like(items[0]) for part in items):
        rows = Rows(replace(items[0], rows=[row for part in items for row in part.rows]), slots)
    else:
        rows = Rows(join([part.columns() for part in parts]), slots)
    return rows if np.all(slots[1:] > slots[:-1]) else rows.take(np.argsort(slots))


class Failure(NamedTuple):
    slot: int
    #: The number of the node at which the row failed.
    node: int
    error: BaseException


class Timing(NamedTuple):
    """One step's turn on one task, for the report."""

    name: str
    stage: str
    start: float
    seconds: float
    cpu_seconds: float
    rows: int
    thread: int
    #: The number of the step or source, or -1 for the engine's own work.
    node: int = -1
    #: See `Context.inner_seconds`.
    inner: tuple[tuple[str, tuple[float, float]], ...] = ()


class timed:
    """A context manager that adds a `Timing` to a list."""

    __slots__ = ("_cpu", "_given", "_start")

    def __init__(self, timings: list[Timing], name: str, stage: str, rows: int, node: int = -1) -> None:
        self._given = timings, name, stage, rows, node

    def __enter__(self) -> None:
        self._start, self._cpu = time.perf_counter(), time.thread_time()

    def __exit__(self, *exception: object) -> None:
        timings, name, stage, rows, node = self._given
        seconds = time.perf_counter() - self._start
        cpu = (thread_time_after_work() if seconds > 3e-4 else time.thread_time()) - self._cpu
        thread = threading.current_thread().native_id or 0
        timings.append(Timing(name, stage, self._start, seconds, cpu, rows, thread, node))


@dataclass(frozen=True)
class BoundStep:
    """A step in its place in a pipeline."""

    step: Transform
    #: How many steps that may draw random numbers come before it. Others do not change the draws.
    place: int
    frozen_by: str | None
    #: See `Transform.follows_types`.
    by_batch: bool = False


@dataclass
class Program:
    """What all tasks of a pipeline share, by node number."""

    steps: dict[int, BoundStep] = field(default_factory=dict)
    sources: dict[int, Source] = field(default_factory=dict)

    def without_sources(self) -> Program:
        """For workers that are sent their rows."""
        return replace(self, sources={})


@dataclass(frozen=True)
class TaskResult:
    rows: Rows
    failures: list[Failure]
    timings: list[Timing]


@dataclass(frozen=True)
class Task:
    work: Work
    #: Each slot's id and batch.
    ids: Ints
    batches: Ints
    key: int
    #: Rows that are known to kill a worker: (node, slot) to the error that they fail with.
    barred: dict[tuple[int, int], Exception] = field(default_factory=dict)

    def run(self, program: Program, monitor: Monitor) -> TaskResult:
        state = TaskState(program, self, monitor)
        return TaskResult(self.work.run(state), state.failures, state.timings)

    def without(self, step: int, slot: int, error: Exception) -> Task:
        return replace(self, barred={**self.barred, (step, slot): error})


@dataclass
class TaskState:
    """A task while it runs."""

    program: Program
    task: Task
    monitor: Monitor
    failures: list[Failure] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)

    def apply(self, node: int, rows: Rows) -> Rows:
        placed = self.program.steps[node]
        if self.task.barred:
            rows = self._without_barred(node, rows, placed.step.whole_batches)
        if placed.by_batch and len(starts := np.flatnonzero(np.diff(self.task.batches[rows.slots])) + 1):
            batches = np.split(np.arange(len(rows.slots)), starts)
            return merge([self._attempt(node, rows.take(batch), allocate_fresh) for batch in batches])
        return self._attempt(node, rows, self.monitor.allocator(node)) if len(rows.slots) else rows

    def _attempt(self, node: int, rows: Rows, allocator: Allocate) -> Rows:
        placed, slots = self.program.steps[node], rows.slots
        step, halves = placed.step, []
        context = Context(
            at_slots(self.task.ids, slots),
            derive(self.task.key, "step", placed.place),
            at_slots(self.task.batches, slots),
            allocator,
            placed.frozen_by,
            self.monitor.on_row,
        )
        self.monitor.enter(node, slots)
        data: Columns | Items
        with timed(self.timings, step.name, step.stage, len(slots), node):
            try:
                data = _call(step, rows, context)
            except ConfigError:
                raise
            except Exception as error:
                data, context.lost = {}, dict.fromkeys(range(len(slots)), error)
                halves = _halves(context, step.whole_batches or (step.user_code and _is_padded(rows.data)))
        if halves:
            # The error does not tell its row, and which rows share a task is a matter of timing.
            return merge([self._attempt(node, rows.take(half), allocate_fresh) for half in halves])
        if context.inner_seconds:
            self.timings[-1] = self.timings[-1]._replace(inner=tuple(context.inner_seconds.items()))
        if not context.lost:
            return Rows(data, slots)
        lost = context.lost.items()
        self.failures += [Failure(int(slots[at]), node, error) for at, error in lost if error is not None]
        return Rows(data, slots[context.kept()])

    def _without_barred(self, node: int, rows: Rows, whole_batches: bool) -> Rows:
        for (at, slot), error in self.task.barred.items():
            if at == node:
                batches = self.task.batches
                hit = batches[rows.slots] == batches[slot] if whole_batches else rows.slots == slot
                self.failures += [Failure(other, node, error) for other in rows.slots[hit].tolist()]
                rows = rows.take(np.flatnonzero(~hit))
        return rows


def _is_padded(data: object) -> bool:
    """Whether what a step sees of a row depends on its batch."""
    if isinstance(data, dict):
        return any(map(_is_padded, data.values()))
    return isinstance(data, Marked) and data.alters_rows


def _halves(context: Context, whole_batches: bool) -> list[Ints]:
    """The indices of the rows in two parts, or none if they cannot be parted."""
    starts = [rows.start for rows in context.batch_slices()] if whole_batches else range(len(context))
    return np.split(np.arange(len(context)), [starts[len(starts) // 2]]) if len(starts) > 1 else []


def _call(step: Transform, rows: Rows, context: Context) -> Columns | Items:
    data = rows.data
    if isinstance(step, RowTransform):
        return step.on_items(data if isinstance(data, Items) else Items.of(data, context), context)
    if isinstance(data, Items) and data.foreign and step.takes_foreign_rows:
        return step({WHOLE: Objects(data.rows)}, context)
    columns = rows.columns()
    if not step.takes_foreign_rows:
        _require_dicts(columns, step.name)
    return step(columns, context)


def _require_dicts(columns: Columns, asker: str) -> None:
    if isinstance(columns.get(WHOLE), Objects):
        raise ConfigError(
            f"{asker} needs rows that are dicts, not {type(columns[WHOLE].column[0]).__name__}. "
            'Name their parts first, as in .map(lambda item: {"image": item[0], "label": item[1]}).'
        )


class Work(ABC):
    parts: tuple[Work, ...] = ()

    @abstractmethod
    def run(self, state: TaskState) -> Rows: ...

    def size(self) -> int:
        """The bytes of stored rows that it holds."""
        return sum(part.size() for part in self.parts)

    def steps(self) -> Iterator[int]:
        for part in self.parts:
            yield from part.steps()


@dataclass(frozen=True)
class Loaded(Work):
    rows: Rows
    failures: tuple[Failure, ...] = ()

    @staticmethod
    def of(node: int, stored: Stored, slots: Ints) -> Loaded:
        rows = Rows(stored.columns, slots)
        if stored.faults:
            rows = rows.take(np.delete(np.arange(len(slots)), list(stored.faults)))
        return Loaded(rows, tuple(Failure(int(slots[at]), node, why) for at, why in stored.faults.items()))

    def run(self, state: TaskState) -> Rows:
        state.failures += self.failures
        return self.rows

    def size(self) -> int:
        data = self.rows.data
        return size_in_bytes(data.rows if isinstance(data, Items) else data)


def read_rows(source: Source, block: int, rows: Ints, columns: tuple[str, ...]) -> Stored:
    """A read whose failure is that of each of its rows."""
    try:
        return source.read(block, rows, columns)
    except ConfigError:
        raise
    except Exception as error:
        return Stored({}, dict.fromkeys(range(len(rows)), error))


@dataclass(frozen=True)
class Read(Work):
    """Rows of a direct source, which are read where this runs."""

    node: int
    rows: Ints
    columns: tuple[str, ...]
    slots: Ints

    def run(self, state: TaskState) -> Rows:
        source = state.program.sources[self.node]
        state.monitor.enter(self.node, self.slots)
        with timed(state.timings, source.name, "storage", len(self.rows), self.node):
            stored = read_rows(source, 0, self.rows, self.columns)
        return Loaded.of(self.node, stored, self.slots).run(state)


@dataclass(frozen=True)
class Applied(Work):
    node: int
    parts: tuple[Work]

    def run(self, state: TaskState) -> Rows:
        return state.apply(self.node, self.parts[0].run(state))

    def steps(self) -> Iterator[int]:
        yield from super().steps()
        yield self.node


@dataclass(frozen=True)
class Added(Work):
    """Adds a column that is known beforehand for all of `slots`."""

    name: str
    values: Ints
    slots: Ints
    parts: tuple[Work]

    def run(self, state: TaskState) -> Rows:
        rows = self.parts[0].run(state)
        values, columns = self.values[np.searchsorted(self.slots, rows.slots)], rows.columns()
        _require_dicts(columns, f'with_row_index("{self.name}")')
        return Rows(with_column(columns, self.name, values), rows.slots)


@dataclass(frozen=True)
class AsColumns(Work):
    """A torch-style dataset's rows among other rows. They follow the same rules as those."""

    parts: tuple[Work]

    def run(self, state: TaskState) -> Rows:
        rows = self.parts[0].run(state)
        columns = rows.columns()
        _require_dicts(columns, "A concat or mix of from_dataset() with other data")
        return Rows(columns, rows.slots)


@dataclass(frozen=True)
class Merged(Work):
    parts: tuple[Work, ...]

    def run(self, state: TaskState) -> Rows:
        parts = [part.run(state) for part in self.parts]
        try:
            return merge(parts)
        except (ValueError, TypeError) as error:
            raise DataError(f"The parts of a concat or mix give columns that do not fit: {error}") from error


def applied_to_parts(node: int, work: Work) -> Work:
    """A step on single rows, applied before they are merged, which would turn them into columns."""
    if isinstance(work, Merged) and not all(isinstance(part, Loaded) for part in work.parts):
        return Merged(tuple(applied_to_parts(node, part) for part in work.parts))
    return Applied(node, (work,))


@dataclass(frozen=True)
class Zipped(Work):
    """A row is lost if any part loses it."""

    names: tuple[str, ...]
    parts: tuple[Work, ...]

    def run(self, state: TaskState) -> Rows:
        parts = [part.run(state) for part in self.parts]
        slots = min((part.slots for part in parts), key=len)
        if len(slots) < len(state.task.ids):
            slots = reduce(np.intersect1d, (part.slots for part in parts))
            parts = [part.take(np.searchsorted(part.slots, slots)) for part in parts]
        columns = {name: part.columns() for name, part in zip(self.names, parts, strict=True)}
        return Rows({name: part.get(WHOLE, part) for name, part in columns.items() if part}, slots)
