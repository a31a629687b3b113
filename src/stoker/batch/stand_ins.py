"""Finds rows to stand in for those that a batch has lost."""

from __future__ import annotations

import copy
import itertools

import numpy as np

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

    async def find(self, needed: int, stop: int) -> list[Task]:
        """Returns tasks that have run up to the op `stop`, and have `needed` rows left among them."""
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
            count = needed if len(alive) else min(2 * count, max(needed, 64))
            if failed >= min(_MOST_FAILED_CANDIDATES, self._plan.recipe.layout.rows):
                raise DataError(
                    f"No row can stand in for a dropped one: {failed:,} in a row were dropped or failed. "
                    'Check the functions that return None, and run with on_error="raise" to see the errors.'
                )
        return tasks

    async def _near(self, count: int) -> Ints:
        first, stop = self._plan.window_at(self._stop - 1)
        turns = np.arange(self._tried_near, min(self._tried_near + count, stop - first))
        self._tried_near += count
        positions = np.sort(first + permute(turns, stop - first, self._key))
        positions = positions[(positions < self._start) | (positions >= self._stop)]
        if not len(positions) or self._at_hand[0] <= positions[0] <= positions[-1] < self._at_hand[1]:
            return positions
        return await self._add_span(self._plan.ids(first, stop)[positions - first])

    async def _far(self, count: int) -> Ints:
        total, turns = self._plan.recipe.layout.rows, self._tried_far + np.arange(count)
        self._tried_far += count
        return await self._add_span(permute(turns % total, total, derive(self._key, "far")))

    async def _add_span(self, ids: Ints) -> Ints:
        group = self.group
        await group.resources.cpu
        span = await group.read_span(max(_FAR, group.spans[-1].stop), self._plan.rows_of(ids), ids)
        group.spans.append(span)
        return np.arange(span.start, span.stop)
