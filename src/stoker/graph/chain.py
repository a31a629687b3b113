"""The nodes of a plain pipeline, and their ops: a source, a step, and a row index."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stoker.core.clock import timed
from stoker.core.draws import DrawWatch
from stoker.core.errors import ConfigError, quoted
from stoker.core.keys import Ints, derive
from stoker.graph.node import ROW, Node
from stoker.graph.task import Failure, Op, Task, Workplace
from stoker.plan.layout import Layout
from stoker.protocols.source import Source, Stored
from stoker.protocols.transform import Allocate, Context, RowTransform, Transform, Wanted, is_wanted
from stoker.table.columns import NeedsBatch, with_column
from stoker.table.table import Table, concat, merge_python_rows


class Leaf(Node):
    loads = True

    def __init__(self, source: Source) -> None:
        super().__init__()
        self.source, self.classes = source, source.classes
        #: The columns to read.
        self.columns = self.names = tuple(source.schema.names)
        self.types = {field.name: field.type for field in source.schema if not pa.types.is_null(field.type)}

    @property
    def is_held(self) -> bool:
        """Whether its blocks are read ahead of the tasks and held for them."""
        return bool(self.columns) and not self.source.direct

    def _describe(self, *children: str) -> str:
        return self.source.name

    def _layout(self) -> Layout:
        source = self.source
        return Layout(source.blocks, source.row_bytes, source.direct, grains=(source.grain,))

    def _fingerprint(self) -> str:
        return self.source.fingerprint

    def key_parts(self) -> tuple[str, object]:
        types = [(field.name, str(field.type)) for field in self.source.schema]
        return "Leaf", (self.source.cache_key(), types)

    def bind(self, wanted: Wanted) -> Op | None:
        self.columns = tuple(name for name in self.columns if is_wanted(name, wanted))
        self.reads = bool(self.columns) and self.source.direct
        return None if self.is_held else Read(self.columns)

    @cached_property
    def block_row_bytes(self) -> NDArray[np.float64]:
        """The expected size of a row's columns in each block."""
        factors = self.source.block_row_bytes()
        mean = self.source.bytes_per_row(self.columns)
        return np.broadcast_to(mean * (1.0 if factors is None else factors), len(self.source.blocks))

    def read_bytes(self) -> float:
        return self.source.bytes_per_row(self.columns) if self.reads else 0.0


@dataclass
class Read(Op):
    """Reads the rows of a direct source, whose numbers the task was loaded with."""

    columns: tuple[str, ...]

    def run(self, task: Task, worker: Workplace) -> list[Table]:
        table = concat(task.tables[self.number])
        if not self.columns:
            return [Table({}, table.slots)]
        source, slots = worker.program.sources[self.number], table.slots
        worker.monitor.enter(self.number, slots)
        with timed(worker.timings, source.name, "storage", len(slots), self.number):
            stored = read_rows(source, 0, row_numbers(table), self.columns)
        task.failures += [Failure(int(slots[at]), self.number, error) for at, error in stored.faults.items()]
        table = Table(stored.columns, slots)
        return [table.without(slots[list(stored.faults)]) if stored.faults else table]


def row_numbers(table: Table) -> Ints:
    """Returns the numbers in a table that `Node.load` made."""
    return np.asarray(table.to_columns()[0][ROW])


def read_rows(source: Source, block: int, rows: Ints, columns: tuple[str, ...]) -> Stored:
    """Reads from a source. If the whole read fails, each of its rows gets that error."""
    try:
        return source.read(block, rows, columns)
    except ConfigError:
        raise
    except Exception as error:
        return Stored({}, dict.fromkeys(range(len(rows)), error))


class Step(Node):
    def __init__(self, child: Node, step: Transform) -> None:
        super().__init__(child)
        self.step, self.names, self.types = step, step.names_after(child.names), step.types_after(child.types)
        self.foreign = isinstance(step, RowTransform) and (step.makes_foreign_rows or child.foreign)

    def _describe(self, *children: str) -> str:
        return f"{children[0]}.{self.step.name}"

    def key_parts(self) -> tuple[str, object]:
        return "Step", None

    def needs(self, wanted: Wanted) -> list[Wanted]:
        step = self.step.narrowed(wanted)
        return [step.needs(wanted) if _is_used(step, wanted) else wanted]

    def bind(self, wanted: Wanted) -> Op | None:
        self.step = self.step.narrowed(wanted)
        return Apply(self.step, user_code=self.step.user_code) if _is_used(self.step, wanted) else None


def _is_used(step: Transform, wanted: Wanted) -> bool:
    return step.writes is None or any(is_wanted(name, wanted) for name in step.writes)


@dataclass
class Apply(Op):
    """Applies a step, and finds the rows to blame if it raises."""

    step: Transform
    #: How many steps that may draw random numbers come before it. Users' draws depend on this numbering.
    place: int = 0
    frozen_by: str | None = None
    draws: DrawWatch = field(default_factory=DrawWatch)

    def run(self, task: Task, worker: Workplace) -> list[Table]:
        allocator, made = worker.monitor.allocator(self.number), []
        for table in self._grouped(task.tables[self.inputs[0]], task.strict):
            for (node, slot), error in task.barred.items():
                if node == self.number and slot in table.slots:
                    slots = table.slots.tolist() if self.step.batch == "given" else [slot]
                    task.failures += [Failure(slot, node, error) for slot in slots]
                    table = table.without(slots)
            made += self._attempt(table, task, worker, allocator) if len(table) else []
        return made

    def _grouped(self, parts: list[Table], strict: bool) -> Sequence[Table]:
        """A function gets each part of a mix as it is, since merging may turn its rows into columns."""
        if len(parts) == 1 or self.by_batch or not isinstance(self.step, RowTransform):
            return [concat(parts, strict=strict)]
        if not self.untyped:
            with contextlib.suppress(NeedsBatch):
                return [concat(parts, strict=True)]
        return merge_python_rows(parts)

    def _attempt(
        self, table: Table, task: Task, worker: Workplace, allocator: Allocate | None
    ) -> list[Table]:
        step, slots = self.step, table.slots
        ids = task.ids if len(slots) == len(task.ids) else task.ids[slots]
        key, on_row = derive(task.key, "step", self.place), worker.monitor.on_row
        context = Context(ids, key, allocator, self.frozen_by, on_row, task.strict, self.untyped)
        context.formats.update(table.formats)
        worker.monitor.enter(self.number, slots)
        self.draws.watch(context, worker.monitor.other_threads)
        try:
            with timed(worker.timings, step.name, step.stage, len(slots), self.number):
                made = step.apply(table, context)
        except (ConfigError, NeedsBatch):
            worker.timings.pop()
            raise
        except Exception as error:
            if len(slots) > 1 and step.batch != "given" and not (self.by_batch and step.user_code):
                # The error does not tell its row, so each half is tried until the bad ones are alone.
                halves = (slice(len(slots) // 2), slice(len(slots) // 2, None))
                attempts = (self._attempt(table.take(half), task, worker, None) for half in halves)
                return [table for tables in attempts for table in tables]
            made, context.lost = [], dict.fromkeys(range(len(slots)), error)
        self.draws.conclude(step.name, context)
        if context.inner_seconds:
            worker.timings[-1] = worker.timings[-1]._replace(inner=tuple(context.inner_seconds.items()))
        if context.lost:
            lost = list(zip(slots[list(context.lost)].tolist(), context.lost.values(), strict=True))
            task.failures += [Failure(slot, self.number, why) for slot, why in lost if why is not None]
            task.dropped += [slot for slot, why in lost if why is None]
        return made


def refuse_random(node: Node, asker: str) -> None:
    """Refuses rows that change between epochs, for an `asker` that keeps what it sees of them for good."""
    if node.redraws:
        raise ConfigError(
            f"{asker} cannot follow a mix or an unaligned zip, whose rows change from epoch to epoch. "
            "Call it on the parts."
        )
    for other in node.walk():
        if isinstance(other, Step) and other.step.random:
            raise ConfigError(
                f"{asker} cannot follow the random step {other.step.name}, since it would keep one epoch's "
                f"draws for good. Move the random step after {asker}."
            )


class Numbered(Node):
    def __init__(self, child: Node, name: str) -> None:
        super().__init__(child)
        if not isinstance(name, str) or not name or name in (child.names or ()):
            raise ConfigError(f"with_row_index: {quoted([name])} cannot name a new column. Pass another.")
        self.name, self.types, self.foreign = name, {**child.types, name: pa.int64()}, False
        self.names = None if child.names is None else (*child.names, name)

    def _describe(self, *children: str) -> str:
        return f"{children[0]}.with_row_index({quoted([self.name])})"

    def key_parts(self) -> tuple[str, object]:
        return "Numbered", self.name

    def bind(self, wanted: Wanted) -> Op | None:
        self.loads = is_wanted(self.name, wanted)
        return AddNumbers(self.name) if self.loads else None


@dataclass
class AddNumbers(Op):
    name: str

    def run(self, task: Task, worker: Workplace) -> list[Table]:
        table = concat(task.tables.get(self.inputs[0], []), strict=task.strict)
        loaded = concat(task.tables[self.number])
        columns = table.named_columns(f'with_row_index("{self.name}")', strict=task.strict)
        numbers = row_numbers(loaded)[loaded.slots.searchsorted(table.slots)]
        return [Table(with_column(columns, self.name, numbers), table.slots, table.formats)]
