"""The plan of an epoch whose batches depend on the rows' values, as with `group_by` and `max_tokens`.

Arithmetic cannot tell how many batches such an epoch has. So every rank cuts the whole job's order into the
same list of batches, and keeps its own part of that list.

That takes time in proportion to all rows, and for that while up to about 30 bytes a row outside the budget.
`fixed_shares` holds but for a few batches at each share's edge. Rows that fail while the column is read form
a group of their own, and on several ranks each batch of it becomes a step with one stand-in.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.core.errors import ConfigError
from stoker.core.keys import Ints, derive
from stoker.core.ranges import bounds_of
from stoker.plan.batches import Batching
from stoker.plan.cutting import Batches, cut, most_rows, runs_of
from stoker.plan.epoch import EpochPlan, Leg, Measure, Recipe
from stoker.plan.layout import split_evenly
from stoker.plan.orders import Shares, Window


def plan_for(recipe: Recipe, epoch: int, legs: tuple[Leg, ...], rank: int) -> EpochPlan:
    return (CutPlan if recipe.cuts else EpochPlan)(recipe, epoch, legs, rank)


@dataclass(frozen=True)
class _Share:
    """One rank's batches."""

    ids: Ints
    #: The positions at which its batches and its windows start, each followed by the end.
    bounds: Ints
    windows: Ints
    #: Whether its last batch repeats a row.
    repeats: bool
    job_steps: int
    #: With `order`: the rows that it gave. It may give others when it is asked for the epoch again.
    given: Ints | None


class CutPlan(EpochPlan):
    """It is worked out when it is first used, so that the scheduler can do so ahead of the loop."""

    @cached_property
    def steps(self) -> int:
        return len(self._own.bounds) - 1

    @cached_property
    def job_steps(self) -> int:
        return self._own.job_steps

    @cached_property
    def share(self) -> int:
        return len(self._own.ids) - self._own.repeats

    @property
    def shuffles_fully(self) -> bool:
        # Bad rows have neither a group nor a length, so they come together.
        return False

    @property
    def usual_rows(self) -> int:
        return max(self.end // max(self.steps, 1), 1)

    def window_at(self, position: int) -> tuple[int, int]:
        return Window.between(self._own.windows, position)[1:]

    def bounds(self, first: int, last: int) -> Ints:
        return self._own.bounds[first : last + 1]

    def ids(self, start: int, stop: int) -> Ints:
        return self._own.ids[start:stop]

    def may_join(self, ids: Ints, size: int) -> Callable[[Ints], NDArray[np.bool_]]:
        recipe, batching = self.recipe, self.batching

        def test(others: Ints) -> NDArray[np.bool_]:
            rows, fits = self.rows_of(np.concatenate([ids[:1], others])), np.ones(len(others), bool)
            if recipe.groups:
                groups = recipe.groups(rows, self.draw)
                fits &= groups[1:] == groups[0]
            if recipe.lengths and batching.max_tokens:
                fits &= most_rows(recipe.lengths(rows[1:], self.draw), batching) >= size
            return fits

        return test

    @cached_property
    def _own(self) -> _Share:
        known, key = self.recipe.shares, (self.epoch, self.legs[:-1], self.batching, self.rank)
        given = self.given_rows if self.recipe.order else None
        if (share := known.get(key)) is None or share.given is not given:
            share = self._work_out(given)
            for old in list(known)[:-1]:
                known.pop(old, None)
            known[key] = share
        return share

    def _work_out(self, given: Ints | None) -> _Share:
        ids, edges = self._whole_job()
        for number, leg in enumerate(self.legs[:-1]):
            batches, _, steps = self._dealt(ids, edges, number)
            if leg.done > steps.max(initial=-1) + 1:
                raise ConfigError("The loader's state is past its epoch's end. Load an earlier checkpoint.")
            is_left = np.ones(len(ids), bool)
            is_left[batches.take(steps < leg.done).listed()] = False
            ids, edges = ids[is_left], np.unique(bounds_of(is_left.astype(np.int64))[edges])
        batches, ranks, steps = self._dealt(ids, edges, len(self.legs) - 1)
        own, job_steps = batches.take(ranks == self.rank), int(steps.max(initial=-1)) + 1
        if not job_steps and len(self.legs) == 1:
            of_group = " of a single group" if self.recipe.groups else ""
            raise ConfigError(
                f"The dataset's {len(ids):,} rows do not fill one batch{of_group} on each of "
                f"{self.batching.world_size} rank(s), so drop_last drops them all. Make the batches "
                "smaller, or unset drop_last."
            )
        repeats = self.batching.equal_steps and len(own) < job_steps
        if repeats:
            # All batches have been halved down to single rows, and are still too few.
            mine = np.flatnonzero(ranks == self.rank)
            own = batches.take(np.append(mine, mine[-1] if len(mine) else self.rank % len(batches)))
        bounds = bounds_of(own.sizes)
        # Rows that have waited for their batch make a window longer, and may not do so without limit.
        most = max(self._window * 5 // 4, int(np.diff(edges).max(initial=1))) + self.batching.batch_size
        windows = bounds_of(split_evenly(np.diff(bounds[runs_of(own.windows)]), most))
        return _Share(ids[own.listed()], bounds, windows, repeats, job_steps, given)

    def _whole_job(self) -> tuple[Ints, Ints]:
        """Returns the ids of the ranks' shares, one share after another, and where each window starts."""
        total = self.recipe.total
        if self.recipe.order:
            return np.arange(total), bounds_of(split_evenly(np.array([total]), self._window))
        order = self._first_order(self.legs[0].batching.world_size)
        ids, edges = np.empty(total, np.int64), [0]
        for rank in range(order.world_size):
            start = 0
            while start < order.size(rank):
                stop = order.window_at(rank, start).stop
                edges.append(order.start(rank) + stop)
                ids[edges[-2] : edges[-1]], start = order.rows(rank, start, stop), stop
        return ids, np.array(edges)

    def _dealt(self, ids: Ints, edges: Ints, leg: int) -> tuple[Batches, Ints, Ints]:
        """Returns the batches that a leg makes of some rows, and the rank and the step of each."""
        recipe, batching = self.recipe, self.legs[leg].batching
        if not len(ids):
            return Batches(ids, ids, ids, ids), ids, ids
        groups, lengths = (self._measured(each, ids, edges) for each in (recipe.groups, recipe.lengths))
        key = derive(self.key, "batches", leg) if recipe.shuffle else None
        batches = _evened(cut(edges, groups, lengths, batching, key), batching)
        numbers = np.arange(len(batches))
        if recipe.order:
            return batches, numbers % batching.world_size, numbers // batching.world_size
        # A rank's batches are neighbours in the list, so it reads about the blocks of its own share.
        shares = Shares(len(batches), batching.world_size)
        starts = np.array([shares.start(rank) for rank in range(batching.world_size)])
        ranks = np.searchsorted(starts, numbers, side="right") - 1
        return batches, ranks, numbers - starts[ranks]

    def _measured(self, measure: Measure | None, ids: Ints, edges: Ints) -> NDArray[Any] | None:
        if measure is None:
            return None
        windows = pairwise(edges.tolist())
        return np.concatenate([measure(self.rows_of(ids[start:stop]), self.draw) for start, stop in windows])


def _evened(batches: Batches, batching: Batching) -> Batches:
    """Drops or halves the last batches, so that each rank can have equally many."""
    if batching.drop_last and batching.max_tokens is None:
        batches = batches.take(batches.sizes == batching.batch_size)
    extra = len(batches) % batching.world_size
    if not extra or not batching.equal_steps:
        return batches
    if batching.drop_last:
        return batches.take(slice(len(batches) - extra))
    return batches.halved(len(batches) - extra + batching.world_size)
