"""A task is some rows on their way through a program. It can be pickled at any point, and go on elsewhere."""

from __future__ import annotations

import contextlib
from bisect import bisect_right
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from stoker.core.buffers import Allowance
from stoker.core.clock import Timing
from stoker.core.keys import Ints
from stoker.protocols.executor import Monitor
from stoker.protocols.source import Source
from stoker.table.columns import NeedsBatch
from stoker.table.python_rows import dtype_of
from stoker.table.table import Table


class Failure(NamedTuple):
    slot: int
    #: The number of the node at which the row failed.
    node: int
    error: BaseException


@dataclass(kw_only=True)
class Op:
    """One instruction of a program. It makes the rows of node `number` from those of the nodes `inputs`."""

    number: int = -1
    inputs: tuple[int, ...] = ()
    #: Whether it must be given exactly one batch, and whether a user's function has come before it.
    by_batch: bool = False
    untyped: bool = False
    user_code: bool = False

    def run(self, task: Task, worker: Workplace) -> list[Table]:
        """Returns the rows in any number of tables. `NeedsBatch` may be raised only before any effect."""
        raise NotImplementedError


@dataclass
class Program:
    """A pipeline's ops in the order that they run, in three parts."""

    ops: list[Op]
    #: The ops before this one read, or lead to a read, and run on an I/O thread.
    rows_start: int
    #: The ops before this one may run on a part of a batch, and the others once it has been put together.
    batch_start: int
    #: The number under which a finished task holds its rows.
    output: int
    sources: dict[int, Source]

    def without_sources(self) -> Program:
        """Returns the program for workers that are sent their rows."""
        return replace(self, sources={})


class Workplace(NamedTuple):
    """What the thread or process that runs a task gives to its ops."""

    program: Program
    monitor: Monitor
    timings: list[Timing]


@dataclass
class Task:
    """A task holds whole batches or a piece of one. Its rows are known by their slots, which count from 0."""

    #: By slot: what identifies the row within its epoch, and so fixes its random draws.
    ids: Ints
    key: int
    #: The slots at which its batches, or its piece, start, and the end of the last.
    edges: list[int]
    allowance: Allowance
    #: Whether it is a piece of a batch, or was put together from such.
    is_piece: bool = False
    is_joined: bool = False
    #: A batch that has lost rows and has fewer than this stops at `Program.batch_start`, to get stand-ins.
    least_rows: int = 0
    #: The op that comes next, and the one before which `run` stops.
    next_op: int = 0
    stop: int = 0
    #: The rows that each node has made or was loaded with, until an op takes them.
    tables: dict[int, list[Table]] = field(default_factory=dict)
    failures: list[Failure] = field(default_factory=list)
    dropped: list[int] = field(default_factory=list)
    #: Of a piece: the columns and types that each op made of a function's rows. Its batch must agree on them.
    forms: set[tuple[int, str]] = field(default_factory=set)
    #: Rows that are known to kill a worker, as (node, slot), and the error that they fail with.
    barred: dict[tuple[int, int], Exception] = field(default_factory=dict)

    @property
    def strict(self) -> bool:
        """Whether it holds more or less than one batch. See `NeedsBatch`."""
        return self.is_piece or len(self.edges) > 2

    @property
    def nbytes(self) -> int:
        return sum(table.nbytes for tables in self.tables.values() for table in tables)

    def alive(self) -> Ints:
        """Returns the slots of the rows that have neither failed nor been dropped."""
        lost = np.array([*self.dropped, *(failure.slot for failure in self.failures)], np.int64)
        return np.delete(np.arange(self.edges[0], self.edges[-1]), lost - self.edges[0])

    def is_short(self) -> bool:
        if not self.least_rows or not (self.dropped or self.failures):
            return False
        alive = np.diff(self.alive().searchsorted(self.edges))
        return bool(np.any(alive < np.minimum(np.diff(self.edges), self.least_rows)))

    def forget(self, slots: Ints, nodes: Container[int]) -> None:
        """Takes some rows out of what these nodes hold, along with their failures there."""
        self.failures = [each for each in self.failures if each.node not in nodes or each.slot not in slots]
        for node in [node for node in self.tables if node in nodes]:
            self.keep(node, [table.without(slots) for table in self.tables.pop(node)])

    def keep(self, node: int, tables: Iterable[Table]) -> None:
        if tables := list(filter(len, tables)):
            self.tables.setdefault(node, []).extend(tables)

    def runs_user_code(self, program: Program) -> bool:
        """Whether any of its rows will reach a user's function. Those that a cache holds do not."""
        reached = set(self.tables)
        for op in program.ops[self.next_op : self.stop]:
            if op.number in reached or not reached.isdisjoint(op.inputs):
                if op.user_code:
                    return True
                reached.add(op.number)
        return False

    def without(self, step: int, slot: int, error: Exception) -> Task:
        return replace(self, barred={**self.barred, (step, slot): error})

    def read(self, program: Program, monitor: Monitor) -> list[Timing]:
        """Runs the ops that belong on an I/O thread. One that needs its batch is left for `run`."""
        worker = Workplace(program, monitor, [])
        with self.allowance, contextlib.suppress(NeedsBatch):
            for op in program.ops[: program.rows_start]:
                self._run_op(op, worker)
                self.next_op += 1
        return worker.timings

    def run(self, program: Program, monitor: Monitor) -> tuple[list[Task], list[Timing]]:
        """Runs up to `stop`. Returns itself, or a task for each batch if they had to go on one by one."""
        worker = Workplace(program, monitor, [])
        with self.allowance:
            return self._advance(worker), worker.timings

    def _advance(self, worker: Workplace) -> list[Task]:
        program = worker.program
        while self.next_op < self.stop:
            waits = self.next_op == program.batch_start and self.is_short()
            if waits and not self.strict:
                break
            try:
                if waits:
                    raise NeedsBatch
                self._run_op(program.ops[self.next_op], worker)
                self.next_op += 1
            except NeedsBatch:
                if self.is_piece:
                    raise
                return [done for batch in self.by_batch() for done in batch._advance(worker)]
        if program.rows_start < self.next_op < len(program.ops):
            self._make_arrays()
        return [self]

    def _run_op(self, op: Op, worker: Workplace) -> None:
        if op.number not in self.tables and self.tables.keys().isdisjoint(op.inputs):
            return
        if op.by_batch and self.strict:
            raise NeedsBatch
        made = op.run(self, worker)
        for node in (op.number, *op.inputs):
            self.tables.pop(node, None)
        self.keep(op.number, made)
        if self.is_piece and op.untyped:
            self.forms |= {(op.number, repr(dtype_of(t.data))) for t in made if isinstance(t.data, dict)}

    def by_batch(self) -> list[Task]:
        """Returns a task for each of its batches."""
        pairs = map(list, pairwise(self.edges))
        batches = [replace(self, edges=edges, tables={}, failures=[], dropped=[]) for edges in pairs]
        for node, table in ((node, table) for node, tables in self.tables.items() for table in tables):
            for batch in batches:
                batch.keep(node, [table.take(slice(*table.slots.searchsorted(batch.edges).tolist()))])
        for failure in self.failures:
            batches[bisect_right(self.edges, failure.slot) - 1].failures.append(failure)
        for slot in self.dropped:
            batches[bisect_right(self.edges, slot) - 1].dropped.append(slot)
        return batches

    def _make_arrays(self) -> None:
        """The rest of the batch is made in the training process, which should be left only the stacking."""
        for node, tables in self.tables.items():
            for index, table in enumerate(tables):
                tables[index], errors = table.with_arrays()
                self.failures += [Failure(slot, node, error) for slot, error in errors.items()]


def joined(pieces: Sequence[Task]) -> Task:
    """Puts the pieces of one batch together. Raises NeedsBatch if they gave its columns different types."""
    forms = set().union(*(piece.forms for piece in pieces))
    if len(forms) > len({number for number, _ in forms}):
        raise NeedsBatch
    task = replace(pieces[-1], edges=[pieces[0].edges[0], pieces[-1].edges[-1]], tables={})
    task.is_piece, task.is_joined, task.allowance = False, True, Allowance()
    task.failures = [failure for piece in pieces for failure in piece.failures]
    task.dropped = [slot for piece in pieces for slot in piece.dropped]
    for piece in pieces:
        for node, tables in piece.tables.items():
            task.keep(node, tables)
    return task
