"""Some of a stream's rows on their way through some of its ops, on a thread or in a worker."""

from __future__ import annotations

import contextlib
import math
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from stoker.core.buffers import Allowance
from stoker.core.clock import Timing
from stoker.core.keys import Ints, keys_for
from stoker.graph.task import Failure, Program, Task
from stoker.protocols.executor import Monitor
from stoker.sources.tables.arrays import chunks_of, contents
from stoker.sources.tables.schemas import conform, plain_type
from stoker.streams.steps import Regroup, step_of
from stoker.table.columns import ARROW, NeedsBatch
from stoker.table.python_rows import PythonRows
from stoker.table.table import Table, concat

_PLAIN = {str, bytes, int, float, bool, type(None)}
_PAGE = 4096


class Result(NamedTuple):
    #: The rows in order, in several tables where they could not be converted together.
    tables: list[Table]
    #: By slot: each row's id, and the slot of the job's row that it was made from.
    ids: Ints
    origins: Ints
    #: Their slots are those of the job's rows.
    failures: list[Failure]
    timings: list[Timing]
    checksum: int = 0
    #: How many rows a step that takes a window has left out: the documents that are too long to pack.
    left_out: int = 0


@dataclass(frozen=True)
class StreamJob:
    """It is one of the engine's tasks, or one more after each step that makes new rows."""

    tables: list[Table]
    #: By slot. Ids include the pass, so that one key serves the rows of every pass.
    ids: Ints
    key: int
    ops: range
    #: The slots at which the runs of rows start that the ops take for batches. By default there is one.
    edges: list[int] | None = None
    most_bytes: float = math.inf
    #: Whether its result is to have a checksum, and whether no user's function will see its rows next.
    is_checked: bool = False
    makes_arrays: bool = False
    barred: dict[tuple[int, int], Exception] = field(default_factory=dict)

    def without(self, step: int, slot: int, error: Exception) -> StreamJob:
        return replace(self, barred={**self.barred, (step, slot): error})

    def run(self, program: Program, monitor: Monitor) -> Result:
        tables, ids, origins = list(filter(len, self.tables)), self.ids, np.arange(len(self.ids))
        failures, timings, allowance = list[Failure](), list[Timing](), Allowance(self.most_bytes)
        regroups = {at + 1: step for at in self.ops if isinstance(step := step_of(program.ops[at]), Regroup)}
        left_out = 0
        for first, stop in pairwise(sorted({self.ops.start, *regroups, self.ops.stop})):
            task = Task(ids, self.key, self.edges or [0, len(ids)], allowance, next_op=first, stop=stop)
            task.barred = self.barred
            task.keep(program.ops[first].inputs[0], tables)
            tasks, own = task.run(program, monitor)
            timings += own
            if stop == first + 1 and stop in regroups and regroups[stop].takes_a_window:
                left_out += len(task.dropped)
            failures += [f._replace(slot=int(origins[f.slot])) for done in tasks for f in done.failures]
            tables = [table for done in tasks for table in _merged(done, program.ops[stop - 1].number)]
            if stop in regroups and tables:
                parents = tables[0].slots
                ids, origins = _ids_of_children(ids, parents), origins[parents]
                tables = [replace(tables[0], slots=np.arange(len(parents)))]
        for index, table in enumerate(tables if self.makes_arrays and self.ops else ()):
            tables[index], errors = table.with_arrays()
            failures += [
                Failure(int(origins[at]), program.ops[stop - 1].number, e) for at, e in errors.items()
            ]
        checksum = checksum_of(tables) if self.is_checked else 0
        return Result(tables, ids, origins, failures, timings, checksum, left_out)


def _merged(task: Task, node: int) -> list[Table]:
    if node not in task.tables:
        return []
    with contextlib.suppress(NeedsBatch):
        return [concat(task.tables[node], strict=task.strict)]
    return [table for batch in task.by_batch() for table in _merged(batch, node)]


def ids_of(key: int, numbers: Ints) -> Ints:
    return (keys_for(key, numbers) >> np.uint64(1)).view(np.int64)


def _ids_of_children(ids: Ints, parents: Ints) -> Ints:
    turns = np.arange(len(parents)) - parents.searchsorted(parents)
    return ids_of(0, ids[parents] ^ ids_of(1, turns))


def checksum_of(tables: list[Table]) -> int:
    """Tells whether a window has the rows that it had when a state was saved. States hold its value."""
    checksum = 0
    for table in tables:
        for data in _bytes_of(table.data.rows if isinstance(table.data, PythonRows) else table.data):
            # Summing each page first is several times faster, and still shows a change in any value.
            data = np.frombuffer(data, np.uint8)
            whole = len(data) // _PAGE * _PAGE
            sums = data[:whole].view("<u8").reshape(-1, _PAGE // 8).sum(1) if whole else b""
            checksum = zlib.crc32(data[whole:], zlib.crc32(sums, checksum))  # type: ignore[arg-type]
    return checksum


def _bytes_of(value: Any) -> Iterator[Any]:
    """Yields a value's contents, wherever they lie in memory. Of an unknown object it has only the class."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple) and not _PLAIN.issuperset(map(type, value)):
        for member in value:
            yield from _bytes_of(member)
    elif isinstance(value, ARROW):
        for chunk in chunks_of(value):
            yield from map(np.ascontiguousarray, contents(_plain(chunk)))
    elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        yield np.ascontiguousarray(value).reshape(-1).view(np.uint8)
    elif isinstance(value, bytes):
        yield value
    else:
        is_plain = type(value) in _PLAIN or isinstance(value, list | tuple)
        yield (ascii(value) if is_plain else type(value).__name__).encode()


def _plain(array: pa.Array) -> pa.Array:
    return conform(array, plain_type(array.type))
