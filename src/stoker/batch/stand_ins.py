"""Stand-ins for dropped rows."""

from __future__ import annotations

import itertools

import numpy as np

from stoker.core.errors import DataError
from stoker.core.keys import Ints, derive
from stoker.engine.group import Group, Outcome
from stoker.engine.resources import ThreadMonitor
from stoker.executors.threads import finished
from stoker.fetch.blocks import BlockReader
from stoker.fetch.span import Span
from stoker.graph.work import Rows, merge
from stoker.plan.permutation import permute

#: Rounds of candidates from the batch's own window, whose rows are at hand, before any row may stand in.
_NEAR_ROUNDS = 12
_MOST_FAILED_CANDIDATES = 20_000
#: Rows from outside the group's spans get positions from here on.
_FAR = 1 << 60


class StandIns:
    """Finds rows for one batch. The choice depends on the seed, the step and the data alone."""

    def __init__(self, group: Group, batch: int) -> None:
        self._group, self._plan = group, group.epoch.plan
        self._start, self._stop = group.bounds[batch : batch + 2].tolist()
        self._key = derive(self._plan.key, "stand-ins", len(self._plan.legs), self._plan.rank, self._start)
        self._spans = list(group.spans)
        self._tried_near = self._tried_far = 0

    async def fill(self, own: Rows, needed: int) -> Rows:
        """`own`, and after them `needed` more rows."""
        parts = [own]
        failed, count = 0, needed
        give_up = min(_MOST_FAILED_CANDIDATES, self._plan.recipe.layout.rows)
        for turn in itertools.count():
            near = turn < _NEAR_ROUNDS
            rows = (await self._make(await (self._near(count) if near else self._far(count)))).rows
            parts.append(rows.take(np.arange(min(needed, len(rows.slots)))))
            needed -= len(parts[-1].slots)
            if not needed:
                break
            failed = 0 if near or len(rows.slots) else failed + count
            count = needed if len(rows.slots) else min(2 * count, max(needed, 64))
            if failed >= give_up:
                raise DataError(
                    f"No row can stand in for a dropped one: {failed:,} in a row were dropped or failed. "
                    'Check the functions that return None, and run with on_error="raise" to see the errors.'
                )
        if self._group.resources.pipeline.whole_batches:
            # A step that sees a batch as a whole must see this one as it is delivered.
            outcome = await self._make(np.concatenate([part.slots for part in parts]))
            if outcome.faults:
                raise outcome.faults[0].error()
            if not len(outcome.rows.slots):
                raise DataError(
                    "A function dropped a whole batch once it had its stand-ins, which would leave a step "
                    "out. Drop single rows with .map() or .filter() instead."
                )
            return outcome.rows
        starts = np.cumsum([0, *(len(part.slots) for part in parts)])
        return merge(
            [Rows(p.data, at + np.arange(len(p.slots))) for p, at in zip(parts, starts, strict=False)]
        )

    async def _near(self, count: int) -> Ints:
        cuts = self._plan.cuts
        window = int(np.searchsorted(cuts, self._stop - 1, side="right")) - 1
        first, size = int(cuts[window]), int(cuts[window + 1] - cuts[window])
        turns = np.arange(self._tried_near, min(self._tried_near + count, size))
        self._tried_near += count
        positions = np.sort(first + permute(turns, size, self._key))
        positions = positions[(positions < self._start) | (positions >= self._stop)]
        spans = self._group.spans
        if not len(positions) or spans[0].start <= positions[0] <= positions[-1] < spans[-1].stop:
            return positions
        return await self._add_span(self._plan.ids(first, first + size)[positions - first])

    async def _far(self, count: int) -> Ints:
        total, turns = self._plan.recipe.layout.rows, self._tried_far + np.arange(count)
        self._tried_far += count
        return await self._add_span(permute(turns % total, total, derive(self._key, "far")))

    async def _add_span(self, ids: Ints) -> Ints:
        group = self._group
        await group.resources.cpu
        start, rows = max(_FAR, self._spans[-1].stop), self._plan.rows_of(ids)
        span = Span.routed(group.resources.pipeline, start, rows, ids, self._plan.draw)
        BlockReader(group.resources).read(span, group.epoch.stats)
        await finished(span.ready)
        self._spans.append(span)
        return np.arange(span.start, span.stop)

    async def _make(self, positions: Ints) -> Outcome:
        if not len(positions):
            return Outcome(Rows({}, positions), [])
        monitor = ThreadMonitor(self._group.resources)
        return await self._group.run_task(self._spans, positions, np.zeros_like(positions), monitor)
