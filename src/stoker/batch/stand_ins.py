"""Finds rows to stand in for those that a batch has lost."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from stoker.batch.group import Group
from stoker.batch.on_error import refuse_shortages
from stoker.core.errors import DataError
from stoker.core.keys import Ints, derive
from stoker.graph.task import Task
from stoker.plan.permutation import permute
from stoker.runtime.resources import ThreadMonitor

#: Rounds of candidates from the batch's own window, whose rows are at hand, before any row may stand in.
_NEAR_ROUNDS = 12
_MOST_FAILED_CANDIDATES = 20_000
#: Rows from outside the group's spans get positions from here on.
_FAR = 1 << 60
#: At most so many rows are tested at once for whether they may join a batch.
_MOST_TESTED = 1 << 16


class StandIns:
    """Finds rows for the one batch of a task. The choice depends on the seed, the step and the data alone."""

    def __init__(self, group: Group, task: Task) -> None:
        #: A copy of the group, in which the candidates take the slots after the batch's own.
        self.group = copy.copy(group)
        self.group.spans, self.group.positions = list(group.spans), group.positions[: task.edges[-1]]
        self._plan, self._at_hand = group.epoch.plan, (group.spans[0].start, group.spans[-1].stop)
        self._start, self._stop = (int(group.bounds[0]) + edge for edge in task.edges)
        self._key = derive(self._plan.key, "stand-ins", len(self._plan.legs), self._plan.rank, self._start)
        self._tried_near = self._tried_far = 0
        #: The rows that the batch is to have.
        self.wanted = min(task.edges[-1] - task.edges[0], task.least_rows)
        self._may_join: Callable[[Ints], NDArray[np.bool_]] | None = None

    async def find(self, beside: Ints, stop: int) -> list[Task]:
        """Returns tasks that have run up to the op `stop`, with the rows that the slots `beside` lack."""
        if len(beside) or not self._plan.recipe.cuts:
            self._may_join = self._plan.may_join(self.group.look_up("ids")[beside], self.wanted)
            return await self._find(self.wanted - len(beside), stop)
        # Any row may start the batch anew, and decides which others may join it. Its length is not known
        # beforehand, so under a budget of tokens it stays alone.
        self._may_join, self.wanted = None, 1 if self._plan.batching.max_tokens else self.wanted
        tasks = await self._find(1, stop, most=1)
        return tasks + (await self.find(tasks[-1].alive(), stop) if self.wanted > 1 else [])

    async def _find(self, needed: int, stop: int, most: int = 64) -> list[Task]:
        """While none succeed, ever more candidates are tried together, up to `most` or `needed`."""
        group, tasks, failed, count = self.group, list[Task](), 0, needed
        for turn in itertools.count():
            near, alive = turn < _NEAR_ROUNDS, np.zeros(0, np.int64)
            if len(positions := await (self._near(count) if near else self._far(count))):
                first, group.positions = len(group.positions), np.concatenate([group.positions, positions])
                [task] = await group.make([first, len(group.positions)], stop, ThreadMonitor(group.resources))
                refuse_shortages(group.located(task.failures))
                alive = task.alive()
                task.forget(alive[needed:], task.tables)
                task.dropped += alive[needed:].tolist()
                tasks.append(task)
            if (needed := needed - len(alive)) <= 0:
                break
            failed = 0 if near or len(alive) else failed + count
            count = needed if len(alive) else min(2 * count, max(needed, most))
            if failed >= min(_MOST_FAILED_CANDIDATES, self._plan.recipe.total):
                raise DataError(
                    f"No row can stand in for a dropped one: {failed:,} in a row were dropped or failed. "
                    'Check the functions that return None, and run with on_error="raise" to see the errors.'
                )
        return tasks

    async def _near(self, count: int) -> Ints:
        first, stop = self._plan.window_at(self._stop - 1)
        places, self._tried_near = self._draw(
            count, self._tried_near, stop - first, self._key, lambda: self._plan.ids(first, stop)
        )
        positions = np.sort(first + places)
        positions = positions[(positions < self._start) | (positions >= self._stop)]
        if not len(positions) or self._at_hand[0] <= positions[0] <= positions[-1] < self._at_hand[1]:
            return positions
        return await self._add_span(self._plan.ids(first, stop)[positions - first])

    async def _far(self, count: int) -> Ints:
        key = derive(self._key, "far")
        ids, self._tried_far = self._draw(count, self._tried_far, self._plan.recipe.total, key, None)
        return await self._add_span(ids)

    def _draw(
        self, count: int, tried: int, total: int, key: int, window: Callable[[], Ints] | None
    ) -> tuple[Ints, int]:
        """Returns the next `count` of `total` places that may join the batch, and how many have been tried.

        Those of a `window` run out. Without one they are ids, and come round again.
        """
        found, step = [np.zeros(0, np.int64)], count
        while count and (window is None or tried < total):
            turns = np.arange(tried, min(tried + step, total) if window else tried + step)
            places, fitting = permute(turns % total, total, key), np.arange(len(turns))
            if self._may_join:
                fitting = np.flatnonzero(self._may_join(window()[places] if window else places))[:count]
            found.append(places[fitting])
            count, step = count - len(fitting), min(4 * step, _MOST_TESTED)
            tried = int(turns[-1 if count else fitting[-1]]) + 1
        return np.concatenate(found), tried

    async def _add_span(self, ids: Ints) -> Ints:
        group = self.group
        await group.resources.cpu
        span = await group.read_span(max(_FAR, group.spans[-1].stop), self._plan.rows_of(ids), ids)
        group.spans.append(span)
        return np.arange(span.start, span.stop)
