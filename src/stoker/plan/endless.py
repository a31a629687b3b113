"""What a loop covers: an epoch, or with `steps` a fixed number of batches of an endless run of passes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from stoker.plan.batches import Batching
from stoker.plan.cut_plan import plan_for
from stoker.plan.epoch import EpochPlan, Leg, Recipe
from stoker.plan.state import Position


@dataclass(frozen=True)
class Stretch:
    """The steps that a loop takes from one plan. Without `steps`, that is the whole loop."""

    plan: EpochPlan
    first: int = 0
    #: With `steps`: the number of its first batch in the endless run.
    batch: int = 0

    @property
    def loop(self) -> int:
        """The number of its loop."""
        steps = self.plan.recipe.steps
        return self.batch // steps if steps else self.plan.epoch

    @cached_property
    def stop(self) -> int:
        steps = self.plan.recipe.steps
        return min(self.plan.steps, self.first + steps - self.batch % steps) if steps else self.plan.steps

    @property
    def left(self) -> int:
        """How many steps its loop makes after it."""
        steps = self.plan.recipe.steps
        return -(self.batch + self.stop - self.first) % steps if steps else 0

    def following(self) -> Stretch:
        batch = self.batch + self.stop - self.first if self.plan.recipe.steps else 0
        if self.stop < self.plan.steps:
            return Stretch(self.plan, self.stop, batch)
        return Stretch(self.plan.following(), 0, batch)

    def is_like(self, other: Stretch) -> bool:
        """Whether both make the same batches, given that they are of one loader."""
        own, others = (
            (
                each.first,
                each.batch,
                plan.recipe.version,
                plan.epoch,
                plan.legs[:-1],
                plan.batching,
                plan.rank,
            )
            for each, plan in ((self, self.plan), (other, other.plan))
        )
        return own == others


class _Mark(NamedTuple):
    """A batch of the endless run whose place is known."""

    batch: int
    epoch: int
    legs: tuple[Leg, ...]


class EndlessRun:
    """Finds a batch in the passes, by counting on from the nearest one whose place is known.

    From a restored position on, it counts from there, so that no row is lost if the batching has changed.
    """

    def __init__(self, saved: Position | None = None) -> None:
        self._saved = saved
        self._latest: _Mark | None = None

    def stretch_at(self, batch: int, recipe: Recipe, batching: Batching, rank: int) -> Stretch:
        mark = self._mark_before(batch, recipe, batching, rank)
        plan = plan_for(recipe, mark.epoch, mark.legs, rank)
        step = mark.legs[-1].done + batch - mark.batch
        while step >= plan.steps:
            step, passes = step - plan.steps, 0
            if len(plan.legs) == 1 and not recipe.steps_vary:
                passes, step = divmod(step, plan.steps)
            plan = plan_for(recipe, plan.epoch + 1 + passes, (Leg(batching),), rank)
        self.note(stretch := Stretch(plan, step, batch))
        return stretch

    def note(self, stretch: Stretch) -> None:
        """Keeps a stretch's place, which spares the next search the passes before it."""
        plan = stretch.plan
        self._latest = _Mark(stretch.batch, plan.epoch, (*plan.legs[:-1], Leg(plan.batching, stretch.first)))

    def _mark_before(self, batch: int, recipe: Recipe, batching: Batching, rank: int) -> _Mark:
        assert recipe.steps
        if self._saved and batch < self._saved.epoch * recipe.steps + self._saved.done:
            # `set_epoch` has gone back to before the checkpoint.
            self._saved = self._latest = None
        saved, latest = self._saved, self._latest
        if latest and latest.batch <= batch and latest.legs[-1].batching == batching:
            return latest
        if not saved:
            return _Mark(0, 0, (Leg(batching),))
        resumed_at = saved.epoch * recipe.steps + saved.done
        if saved.ends_its_pass(recipe, rank):
            return _Mark(resumed_at, saved.of_pass + 1, (Leg(batching),))
        return _Mark(resumed_at, saved.of_pass, saved.continued(batching))
