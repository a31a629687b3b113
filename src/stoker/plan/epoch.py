"""The plan of one epoch on one rank: the entry point of this package."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.core.keys import Ints, derive, digest
from stoker.plan.batches import Batching
from stoker.plan.buckets import bucketed
from stoker.plan.given import GivenOrder, InTurn
from stoker.plan.layout import Layout
from stoker.plan.legs import Remainder, ThroughLegs
from stoker.plan.orders import DIRECT_WINDOW, FullShuffle, InOrder, LaneShuffle, Order
from stoker.plan.passes import Draw
from stoker.plan.striping import Striping
from stoker.plan.weights import draw_weighted
from stoker.plan.windows import WindowShuffle

#: The version of the order, which a state records. Version 1 kept blocks whole, in windows of limited rows.
VERSION = 2

#: Returns a number for each of some rows.
Measure = Callable[[Ints, Draw], NDArray[Any]]


@dataclass(frozen=True, eq=False)
class Recipe:
    """Everything that decides the order, apart from the epoch and the batching."""

    layout: Layout
    seed: int = 0
    shuffle: bool = False
    shuffle_window: int | None = None
    fixed_shares: bool = False
    weights: NDArray[np.float64] | None = None
    #: The length of each row, to bucket by.
    lengths: Measure | None = None
    #: Of data that draws its own rows: which of them may trade places.
    lanes: Callable[[Ints, Draw], Ints] | None = None
    version: int = VERSION
    #: The rows that a window needs in order to mix the data well.
    needed_window: int = 0
    #: A code for each row, of which a batch holds only one.
    groups: Measure | None = None
    order: GivenOrder | None = None
    #: Whether the rows' values decide where batches end, and whether their number then differs by epoch.
    cuts: bool = False
    steps_vary: bool = False
    #: The steps of a loop, if that is not an epoch.
    steps: int | None = None
    #: What `CutPlan` has worked out lately. The loop and the scheduler each have a plan of their own.
    shares: dict[Any, Any] = field(default_factory=dict)

    @property
    def total(self) -> int:
        """The rows of an epoch, over all ranks."""
        return self.order.total if self.order else self.layout.rows

    @property
    def window(self) -> int:
        needed = min(self.needed_window, self.layout.default_window()) if self.version > 1 else 0
        return self.shuffle_window or max(needed, self.layout.short_window())

    def window_used(self, world_size: int) -> int:
        """Returns the rows in each window, once a rank's share has been divided evenly."""
        share = -(-self.layout.rows // world_size)
        return -(-share // max(-(-share // self.window), 1))


@dataclass(frozen=True)
class Leg:
    """A stretch of an epoch: `done` steps under one batching. Each change of batching starts a new leg."""

    batching: Batching
    done: int = 0


class EpochPlan:
    """The steps of the last leg. A step covers a range of positions, and a position holds a row."""

    def __init__(self, recipe: Recipe, epoch: int, legs: tuple[Leg, ...], rank: int) -> None:
        self.recipe, self.epoch, self.legs, self.rank = recipe, epoch, legs, rank
        self.batching = legs[-1].batching
        self.key = derive(recipe.seed, epoch)
        key = derive(recipe.seed, "parts") if recipe.shuffle else None
        used = recipe.window_used(legs[0].batching.world_size)
        self.draw = Draw(epoch, key, recipe.window, used, recipe.version)
        #: Whether a batch that has lost every row must still be a step, as it must if other ranks wait.
        self.keeps_steps = bool(recipe.steps) or (self.batching.equal_steps and self.batching.world_size > 1)
        self._window = DIRECT_WINDOW if recipe.layout.direct else recipe.window

    @cached_property
    def _total(self) -> int:
        return rows_left(self.recipe.total, self.legs[:-1])

    @cached_property
    def steps(self) -> int:
        return self.batching.steps(self._total, self.share)

    @cached_property
    def job_steps(self) -> int:
        """The most steps that any rank makes."""
        return self.batching.steps(self._total)

    @cached_property
    def share(self) -> int:
        """Positions from here on repeat a row."""
        return int(_shares(self._total, self.batching.world_size)[self.rank])

    @cached_property
    def end(self) -> int:
        return int(self.bounds(self.steps, self.steps)[0])

    @property
    def usual_rows(self) -> int:
        """The rows in a typical batch."""
        return self.batching.batch_size

    @property
    def shuffles_fully(self) -> bool:
        return isinstance(self._order, FullShuffle)

    def window_at(self, position: int) -> tuple[int, int]:
        """Returns the positions at which the window that holds `position` starts and stops."""
        if position >= self.share:
            return self.share, self.end
        _, start, stop = self._order.window_at(self.rank, position)
        return start, min(stop, self.end)

    def following(self) -> EpochPlan:
        """Returns the plan of the whole next epoch."""
        recipe = replace(self.recipe, version=VERSION)
        return type(self)(recipe, self.epoch + 1, (Leg(self.batching),), self.rank)

    def bounds(self, first: int, last: int) -> Ints:
        """The positions at which the steps from `first` to `last`, both included, start."""
        return self.batching.bounds(self._total, self.share, np.arange(first, last + 1))

    def ids(self, start: int, stop: int) -> Ints:
        """The ids at some positions. An id is the row's number, or the draw's with weights or `order`."""
        order = self._order
        parts = [order.rows(self.rank, start, min(stop, self.share))] if start < self.share else []
        if stop > self.share:
            lender = self.rank if self.share else self.rank % self._total
            parts.append(order.rows(lender, order.size(lender) - 1, order.size(lender)))
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def rows_of(self, ids: Ints) -> Ints:
        if self.recipe.order:
            return self.given_rows[ids]
        return ids if self.recipe.weights is None else self._weighted[0][ids]

    def may_join(self, ids: Ints, size: int) -> Callable[[Ints], NDArray[np.bool_]] | None:
        """Returns a test of which rows may stand in beside `ids` in a batch of `size`, unless all may."""
        return None

    @cached_property
    def given_rows(self) -> Ints:
        assert self.recipe.order is not None
        return self.recipe.order(self.epoch)

    @cached_property
    def given_digest(self) -> str:
        return digest(self.given_rows)

    @cached_property
    def _weighted(self) -> tuple[Ints, Layout]:
        assert self.recipe.weights is not None
        return draw_weighted(self.recipe.layout, self.recipe.weights, derive(self.key, "weights"))

    @cached_property
    def _order(self) -> Order:
        if self.recipe.order:
            total, earlier = self.recipe.total, []
            for leg in self.legs[:-1]:
                earlier.append(_done(total, leg))
                total -= int(earlier[-1].sum())
            return InTurn(self.recipe.total, earlier, self.batching.world_size, self._window)
        first, remainders = self._first_order(self.legs[0].batching.world_size), list[Remainder]()
        for leg, following in pairwise(self.legs):
            total = remainders[-1].total if remainders else first.total
            shares = _shares(total, leg.batching.world_size)
            remainders.append(Remainder(shares, _done(total, leg), following.batching.world_size))
        reorder = (
            partial(_bucket, self.recipe, self.legs, self.key, self.draw) if self.recipe.lengths else None
        )
        return ThroughLegs(first, remainders, reorder) if remainders or reorder else first

    def _first_order(self, world_size: int) -> Order:
        recipe = self.recipe
        layout = recipe.layout if recipe.weights is None else self._weighted[1]
        key = derive(self.key, "order")
        if not recipe.shuffle or (recipe.lanes and layout.direct):
            return InOrder(layout, world_size)
        if recipe.lanes:
            lanes = partial(_at, recipe.lanes, self.draw)
            return LaneShuffle(layout.rows, world_size, key, recipe.window, lanes)
        share_key = derive(recipe.seed, "shares") if recipe.fixed_shares and world_size > 1 else None
        if layout.direct or (layout.rows <= recipe.window and (share_key is None or recipe.version > 1)):
            return FullShuffle(layout, world_size, key, share_key)
        striping = Striping(by_size=False)
        if recipe.version > 1:
            striping = Striping.choose(layout, recipe.window, self.draw.window_used)
        share_key = key if share_key is None else share_key
        return WindowShuffle(layout, world_size, recipe.window, striping, key, share_key)


def rows_left(total: int, legs: tuple[Leg, ...]) -> int:
    """The rows of an epoch that `legs` have not reached, over all ranks."""
    for leg in legs:
        total -= int(_done(total, leg).sum())
    return total


def _bucket(
    recipe: Recipe, legs: tuple[Leg, ...], key: int, draw: Draw, leg: int, start: int, rows: Ints
) -> Ints:
    assert recipe.lengths is not None
    size = legs[leg].batching.batch_size
    return bucketed(
        rows, recipe.lengths(rows, draw), start, size, derive(key, leg) if recipe.shuffle else None
    )


def _at(measure: Callable[[Ints, Draw], Ints], draw: Draw, rows: Ints) -> Ints:
    return measure(rows, draw)


def _shares(total: int, world_size: int) -> Ints:
    return total // world_size + (np.arange(world_size) < total % world_size)


def _done(total: int, leg: Leg) -> Ints:
    """How many rows of its share each rank has had."""
    shares, step = _shares(total, leg.batching.world_size), np.array([leg.done])
    larger, smaller = (int(leg.batching.bounds(total, int(share), step)[0]) for share in shares[[0, -1]])
    return np.minimum(np.where(shares == shares[0], larger, smaller), shares)
