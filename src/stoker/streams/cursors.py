"""Takes finished rows out of a stream's parts, mixes and concats, in order, and tracks the position."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from stoker.batch.on_error import LocatedFailure, refuse_shortages
from stoker.core.errors import ConfigError, DataError, warn
from stoker.core.keys import Ints
from stoker.graph.node import Node
from stoker.plan.interleave import Interleave
from stoker.plan.shares import whole_pass
from stoker.protocols.inputs import Block, Parsed, Reader, Visit
from stoker.streams.chunks import ChunkMaker, ChunkResult, RowChunk
from stoker.streams.inputs import fault_of
from stoker.streams.iterables import BLOCK_ROWS
from stoker.streams.nodes import InputNode, Joined
from stoker.streams.position import JoinPosition, PartPosition, StreamOrder, StreamPosition
from stoker.streams.program import Part, Tree
from stoker.streams.windows import WindowMaker
from stoker.streams.work import Prefetcher, StreamWork
from stoker.table.table import Table, concat

#: Bad rows may lie together, so their share is judged as if at least this many rows had been seen.
_LEAST_JUDGED = 2000


class TakenRows:
    """Rows that have been taken from chunks, and the slots at which they are to stand."""

    def __init__(self) -> None:
        self.count = 0
        self._chunks: dict[RowChunk, tuple[int, list[Ints]]] = {}

    def add(self, chunk: RowChunk, first: int, slots: Ints) -> None:
        self._chunks.setdefault(chunk, (first, []))[1].append(slots)

    def _each(self) -> Iterator[tuple[RowChunk, slice, Ints]]:
        for chunk, (first, pieces) in self._chunks.items():
            slots = np.concatenate(pieces)
            # An error may have come while some rows were being added. Those do not count.
            if len(slots := slots[: slots.searchsorted(self.count)]):
                yield chunk, slice(first, first + len(slots)), slots

    def tables(self) -> tuple[list[Table], Ints]:
        """Returns the rows, and their ids by slot."""
        tables, ids = [], np.empty(self.count, np.int64)
        for chunk, rows, slots in self._each():
            tables.append(replace(chunk.table.take(rows), slots=slots))
            ids[slots] = chunk.ids[rows]
        return tables, ids

    def places(self) -> Callable[[int], str]:
        """Returns what says where the row at a slot is stored. It does not hold the rows."""
        each = [(chunk.places, chunk.table.slots[rows], slots) for chunk, rows, slots in self._each()]
        return lambda slot: next(place(rows[own == slot][0]) for place, rows, own in each if slot in own)


@dataclass(frozen=True)
class CursorOptions:
    """The loader's options, as far as cursors need them."""

    order: StreamOrder
    executor: str
    #: The share of rows that may fail, or None if any failure is raised.
    most_rate: float | None
    #: Whether no user's function sees the rows after their parts' own steps.
    makes_arrays: bool = False
    #: Whether one pass follows another within a loop, as it does with `steps`.
    is_endless: bool = False


class StreamCursor:
    """Goes through a whole stream from a position."""

    def __init__(self, work: StreamWork, tree: Tree, policy: CursorOptions, position: StreamPosition) -> None:
        self.work, self.tree, self.policy = work, tree, policy
        self.parts, self.joins = list(position.parts), list(position.joins)
        #: The failures that have been passed over, for the caller to take away.
        self.skipped: list[LocatedFailure] = []
        self._leaves: list[_PartCursor] = []
        self.root = self._cursor(tree.root, iter(range(len(self.parts))), iter(range(len(self.joins))))

    def _cursor(self, node: Node, parts: Iterator[int], joins: Iterator[int]) -> Cursor:
        if not isinstance(node, Joined):
            self._leaves.append(_PartCursor(self, next(parts)))
            return self._leaves[-1]
        index, children = next(joins), [self._cursor(child, parts, joins) for child in node.children]
        return (
            _Mix(self, index, children, node.interleave)
            if node.interleave
            else _Concat(self, index, children)
        )

    def position(self) -> StreamPosition:
        return StreamPosition(tuple(self.parts), tuple(self.joins))

    def take(self, most: int, picks: TakenRows) -> int:
        """Adds up to `most` rows to `picks`, and returns how many. They are fewer only at a pass's end."""
        if count := self.root.available(most):
            self.root.take(np.arange(picks.count, picks.count + count), picks)
            picks.count += count
        return count

    def forget(self) -> None:
        """Frees the rows of a closed run at once. Cursors refer to each other, so Python would not."""
        vars(self).pop("root", None)
        while self._leaves:
            self._leaves.pop().forget()

    def take_skipped(self) -> list[LocatedFailure]:
        skipped, self.skipped = self.skipped, []
        return skipped


class Cursor(ABC):
    @abstractmethod
    def available(self, most: int) -> int:
        """Waits until `most` rows are ready or the pass has ended, and returns how many can be taken."""

    @abstractmethod
    def take(self, slots: Ints, picks: TakenRows) -> None:
        """Takes a row that is available for each of `slots`."""

    @abstractmethod
    def restart(self) -> None:
        """Goes on to the next pass, once this one has ended."""

    @abstractmethod
    def was_empty(self) -> bool:
        """Whether the pass that has ended gave no row from its very start."""


class _PartCursor(Cursor):
    def __init__(self, stream: StreamCursor, index: int) -> None:
        self._stream, self._index, self._part = stream, index, stream.tree.parts[index]
        work, policy = stream.work, stream.policy
        self._key, memory = policy.order.steps_key, work.resources.settings.memory / len(stream.parts)
        self._maker = ChunkMaker(work, self._part, self._key, memory, makes_arrays=policy.makes_arrays)
        self._tasks: Prefetcher[Future[ChunkResult]] | None = None
        self._has_ended = False
        #: Whether this pass was resumed part of the way through, or has made a row.
        self._has_rows = False
        self._chunks: deque[RowChunk] = deque()
        #: How many rows of the first chunk have been taken; and of all chunks, how many have come and gone.
        self._first = self._made = self._taken = 0
        #: Each failure that is yet to be passed, with the number of good rows before it.
        self._failures: deque[tuple[int, LocatedFailure]] = deque()
        self._input_rows = self._failed = 0

    def available(self, most: int) -> int:
        while self._made - self._taken < most:
            if self._failures and self._stream.policy.most_rate is None:
                return most  # taking them will raise
            if self._has_ended:
                return self._made - self._taken
            self._receive()
        return most

    def take(self, slots: Ints, picks: TakenRows) -> None:
        self._taken += len(slots)
        self._pass_failures(self._taken)
        while len(slots):
            chunk, first = self._chunks[0], self._first
            self._first = min(first + len(slots), len(chunk.table))
            picks.add(chunk, first, slots[: self._first - first])
            slots, row = slots[self._first - first :], int(chunk.table.slots[self._first - 1]) + 1
            if self._first == len(chunk.table):
                self._chunks.popleft()
                self._first = 0
        number, shares = self._stream.parts[self._index]
        share = (chunk.share[0]._replace(row=row), *chunk.share[1:])
        self._stream.parts[self._index] = PartPosition(number, (share, *shares[1:]))

    def restart(self) -> None:
        self._pass_failures(math.inf)
        number, shares = self._stream.parts[self._index]
        self._stream.parts[self._index] = PartPosition(number + 1, shares[1:])
        self._tasks, self._has_ended = None, False

    def was_empty(self) -> bool:
        return not self._has_rows

    def forget(self) -> None:
        """Lets go of the tasks that were made ahead, whose readers refer back to this cursor."""
        self._tasks = None

    def _pass_failures(self, rows: float) -> None:
        while self._failures and self._failures[0][0] < rows:
            if self._stream.policy.most_rate is None:
                raise self._failures[0][1].error()
            self._stream.skipped.append(self._failures.popleft()[1])

    def _begin(self) -> Prefetcher[Future[ChunkResult]]:
        (number, shares), order, part = self._stream.parts[self._index], self._stream.policy.order, self._part
        lanes, self._has_rows = order.lanes(part, self._index, number), bool(shares)
        if not shares:
            shares = (
                order.fresh_shares(lanes, number)[order.rank] if part.inputs.is_shared else whole_pass(lanes),
            )
        keys = self._key, order.key(self._index, number)
        maker = WindowMaker(self._stream.work, part, lanes, keys, partial(self._open_file, number))
        return self._maker.ahead(maker, shares[0])

    def _open_file(self, number: int, file: int, bookmark: Any) -> Reader:
        work, policy, node = self._stream.work, self._stream.policy, self._part.node
        if not isinstance(node, InputNode):
            return _TakeReader(work, self._part, policy, number)
        visit = Visit(
            columns=node.columns,
            pass_number=number,
            shuffle=policy.order.shuffle,
            seed=policy.order.seed,
            rank=policy.order.rank,
            world_size=policy.order.world_size,
            executor=policy.executor,
            workers=work.resources.settings.workers,
            wait=work.result_of,
            bookmark=bookmark,
        )
        return work.own(node.inputs).open(file, visit)

    def _receive(self) -> None:
        work, self._tasks = self._stream.work, self._tasks or self._begin()
        if (making := self._tasks.next()) is None:
            self._has_ended = True
            self._judge_failures(is_over=True)
            return
        made = work.result_of(making)
        refuse_shortages(made.failures)
        for failure in sorted(made.failures, key=lambda failure: failure.position):
            before = sum(int(chunk.table.slots.searchsorted(failure.position)) for chunk in made.chunks)
            self._failures.append((self._made + before, failure))
        self._chunks += made.chunks
        self._has_rows |= any(len(chunk.table) for chunk in made.chunks)
        self._made += sum(len(chunk.table) for chunk in made.chunks)
        self._input_rows, self._failed = self._input_rows + made.input_rows, self._failed + len(made.failures)
        work.loaded_at = max(work.loaded_at, made.loaded_at)
        self._judge_failures(is_over=False)

    def _judge_failures(self, *, is_over: bool) -> None:
        rate, seen = self._stream.policy.most_rate, max(self._input_rows, self._made + self._failed)
        if rate is None or rate == 1 or not self._failures:
            return
        expected = rate * max(seen, _LEAST_JUDGED)
        chance = 4 * math.sqrt(expected * (1 - rate)) + 4 if rate else 0
        has_all_failed = is_over and self._failed == seen and self._stream.policy.order.world_size == 1
        if self._failed > expected + chance or has_all_failed:
            raise DataError(
                f"{self._failed:,} of the first {seen:,} rows have failed, which is clearly more than "
                f"max_error_rate={rate:g}. Fix the cause, or raise max_error_rate. One was "
                f"{self._failures[0][1].record}"
            ) from self._failures[0][1].cause


class _Mix(Cursor):
    """Its pass ends when a part whose turn it is has run out. Only the parts that have are begun again."""

    def __init__(self, stream: StreamCursor, index: int, children: list[Cursor], turns: Interleave) -> None:
        self._joins, self._index, self._children, self._interleave = stream.joins, index, children, turns
        self._policy = stream.policy
        #: The parts of the next draws.
        self._turns = np.zeros(0, np.int64)

    def _by_part(self, count: int) -> Iterator[tuple[Cursor, Ints]]:
        if len(self._turns) < count:
            drawn = self._joins[self._index].reached
            self._turns = self._interleave.locate(np.arange(drawn, drawn + max(count, 4096)))[0]
        turns = self._turns[:count]
        return ((self._children[part], np.flatnonzero(turns == part)) for part in sorted(set(turns.tolist())))

    def available(self, most: int) -> int:
        for child, draws in self._by_part(most):
            if (ready := child.available(len(draws))) < len(draws):
                most = min(most, int(draws[ready]))
        return most

    def take(self, slots: Ints, picks: TakenRows) -> None:
        for child, draws in self._by_part(len(slots)):
            child.take(slots[draws], picks)
        self._turns = self._turns[len(slots) :]
        self._joins[self._index] = JoinPosition(0, self._joins[self._index].reached + len(slots))

    def restart(self) -> None:
        if not self._policy.is_endless and self.was_empty():
            cause = "A part of the mix has given no row, which ends the loop before the other parts are read"
            if self._policy.order.world_size == 1:
                raise DataError(f"{cause}. Check its files, and the steps that drop rows.")
            warn(f"{cause} on rank {self._policy.order.rank}. Pass the loader `steps`, or use concat().")
        for child in self._run_out():
            child.restart()

    def was_empty(self) -> bool:
        return any(child.was_empty() for child in self._run_out())

    def _run_out(self) -> list[Cursor]:
        weighted = zip(self._children, self._interleave.weights, strict=True)
        return [child for child, weight in weighted if weight and not child.available(1)]


class _Concat(Cursor):
    def __init__(self, stream: StreamCursor, index: int, children: list[Cursor]) -> None:
        self._joins, self._index, self._children = stream.joins, index, children

    def available(self, most: int) -> int:
        count = 0
        for part in range(self._joins[self._index].reached, len(self._children)):
            if (count := count + self._children[part].available(most - count)) == most:
                break
        return count

    def take(self, slots: Ints, picks: TakenRows) -> None:
        number, part = self._joins[self._index]
        while len(slots):
            if count := self._children[part].available(len(slots)):
                self._children[part].take(slots[:count], picks)
                self._joins[self._index] = JoinPosition(number, part)
            slots, part = slots[count:], part + 1

    def restart(self) -> None:
        for child in self._children:
            child.restart()
        self._joins[self._index] = JoinPosition(self._joins[self._index].pass_number + 1, 0)

    def was_empty(self) -> bool:
        return all(child.was_empty() for child in self._children)


class _TakeReader(Reader):
    """Reads the first rows of a stream as one rank would without shuffling, so all ranks agree on them."""

    def __init__(self, work: StreamWork, part: Part, policy: CursorOptions, pass_number: int) -> None:
        assert part.inner is not None
        if policy.order.world_size > 1 and len({one.inputs.divides_itself for one in part.inner.parts}) > 1:
            raise ConfigError(
                f"{part.inputs.name} joins an iterable, which gives each rank rows of its own, to data that "
                "all ranks share, so the ranks cannot agree on its first rows. Call take() on each part."
            )
        order = replace(policy.order, shuffle=False, rank=0, world_size=1)
        start = StreamPosition.at_start(part.inner, pass_number)
        self._cursor = StreamCursor(
            work.inner(), part.inner, replace(policy, order=order, makes_arrays=False), start
        )
        self._count, self._at = int(part.inputs.sizes[0]), 0

    def read(self, start: int, stop: int) -> Iterator[Block]:
        while self.has_more and self._at < stop:
            picks, first = TakenRows(), self._at
            wanted = min(BLOCK_ROWS, (start if first < start else stop) - first, self._count - first)
            self._at += self._cursor.take(wanted, picks) if wanted else 0
            self.has_more = picks.count == wanted and self._at < self._count
            if picks.count < wanted:
                self._cursor.root.restart()
            skipped = self._cursor.take_skipped()
            if first >= start:
                yield partial(_parsed, picks, first, skipped)

    def close(self) -> None:
        self._cursor.work.close()


def _parsed(picks: TakenRows, first: int, skipped: list[LocatedFailure]) -> Parsed:
    """The rows that failed follow the others."""
    count, of_rows, of_failures = picks.count, picks.places(), [failure.record.place for failure in skipped]
    faults = {count + index: fault_of(failure) for index, failure in enumerate(skipped)}
    table = concat(picks.tables()[0]).take(np.arange(count))
    numbers = first + np.arange(count + len(faults))
    return Parsed(table, numbers, faults, lambda at: of_rows(at) if at < count else of_failures[at - count])
