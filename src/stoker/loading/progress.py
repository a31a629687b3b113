"""Where a loader stands: which loop comes next, and which one its state and its report follow."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from stoker.plan.batches import Batching
from stoker.plan.cut_plan import plan_for
from stoker.plan.endless import EndlessRun, Stretch
from stoker.plan.epoch import Leg, Recipe
from stoker.plan.state import Position
from stoker.runtime.stats import Stats

#: Loops that take up to this many batches, while another is under way, are taken for a look at the data.
_MOST_PEEKED = 16


@dataclass(eq=False)
class Loop:
    """How far one loop over a loader has got."""

    stretch: Stretch
    #: The step of the stretch's plan that comes next.
    step: int
    #: For a loop that had already ended when its state was saved: that position.
    ended_at: Position | None = None
    stats: Stats = field(default_factory=Stats)
    #: What the report needs to know of it.
    setup: Any = None
    is_open: bool = False
    #: The open loop that it has interrupted, and how many batches peeks have taken since its own last one.
    outer: Loop | None = None
    peeked: int = 0
    #: The loop, and that one's steps left, which the state followed when this loop last went on without it.
    rival: tuple[Loop, int] | None = None

    @property
    def number(self) -> int:
        return self.ended_at.epoch if self.ended_at else self.stretch.loop

    @property
    def steps_left(self) -> int:
        return 0 if self.ended_at else max(self.stretch.stop - self.step, 0) + self.stretch.left

    @property
    def is_peek(self) -> bool:
        if self.outer is None or not self.steps_left:
            return False
        return self.outer.is_open and self.outer.peeked + self.stats.steps <= _MOST_PEEKED

    def position(self) -> Position:
        if self.ended_at:
            return self.ended_at
        plan = self.stretch.plan
        done = plan.recipe.steps - self.steps_left if plan.recipe.steps else 0
        legs = (*plan.legs[:-1], Leg(plan.batching, self.step))
        is_under_way = self.step < plan.job_steps if self.step else len(legs) > 1
        order = plan.given_digest if plan.recipe.order and is_under_way else None
        return Position(self.number, legs, plan.recipe.version, plan.epoch - self.number, done, order)

    def finish(self) -> None:
        """Counts the steps that only other ranks make, so that all ranks end with one state."""
        if not self.ended_at and not self.stretch.plan.batching.equal_steps:
            self.step = self.stretch.plan.job_steps

    def __reduce__(self) -> tuple[Any, ...]:
        return Loop, (self.stretch, self.step, self.ended_at)


@dataclass(eq=False)
class Progress:
    #: Where the next loop starts.
    upcoming: Position = field(default_factory=lambda: Position(0))
    #: The loop that the state follows, and the one that the report follows.
    reached: Loop | None = None
    reported: Loop | None = None
    #: Set by `restore` until the next loop, and whether `set_epoch` has confirmed its epoch.
    restored: bool = False
    confirmed: bool = False
    endless: EndlessRun = field(default_factory=EndlessRun)

    def copy(self) -> Progress:
        """Returns the position without the report, for a copy of the loader."""
        return replace(self, reported=None, endless=copy.copy(self.endless))

    def restore(self, position: Position) -> None:
        self.upcoming, self.reached, self.restored, self.confirmed = position, None, True, False
        self.endless = EndlessRun(position)

    def set_epoch(self, epoch: int) -> None:
        self.confirmed = self.restored and epoch == self.upcoming.epoch
        if not self.confirmed:
            self.upcoming, self.reached, self.restored = Position(epoch), None, False

    def position(self, planning: Callable[[], tuple[Recipe, int, Batching]], *, by_steps: bool) -> Position:
        """Returns the position after the last batch that was delivered."""
        if self.reached:
            return self.reached.position()
        return self.next_loop(*planning()).position() if by_steps and not self.restored else self.upcoming

    def next_loop(self, recipe: Recipe, rank: int, batching: Batching) -> Loop:
        """Returns the loop that `begin` would."""
        position = self.upcoming
        if recipe.steps:
            stretch = self.endless.stretch_at(
                position.epoch * recipe.steps + position.done, recipe, batching, rank
            )
            has_ended = position.done == recipe.steps
        else:
            recipe, legs = replace(recipe, version=position.version), position.continued(batching)
            stretch = Stretch(plan := plan_for(recipe, position.epoch, legs, rank), legs[-1].done)
            has_ended = bool(position.legs) and (position.ends_its_pass(recipe, rank) or not plan.job_steps)
            if has_ended and not self.confirmed:
                stretch = Stretch(plan.following())
        return Loop(stretch, stretch.first, position if has_ended and self.confirmed else None)

    def begin(self, recipe: Recipe, rank: int, batching: Batching) -> Loop:
        loop = self.reached = self.next_loop(recipe, rank, batching)
        self.upcoming, self.restored, self.confirmed = Position(loop.number + 1), False, False
        return loop

    def enter_next_pass(self, loop: Loop) -> None:
        loop.stretch, loop.step = loop.stretch.following(), 0
        self.endless.note(loop.stretch)

    def open(self, loop: Loop) -> None:
        loop.outer = self.reported if self.reported and self.reported.is_open else None
        self.reported, loop.is_open = loop, True

    def close(self, loop: Loop) -> None:
        if self.reported is loop and loop.outer and loop.is_peek:
            loop.outer.peeked += loop.stats.steps
            self._follow(loop.outer)
        else:
            self.undo_peeks(loop)
        loop.is_open, loop.outer, loop.rival = False, None, None

    def go_on(self, loop: Loop) -> None:
        """Follows an interrupted loop again: at once after a peek, and else from its second batch in a row.

        An iterator that is kept for a sample now and then so never takes the state from the training loop.
        """
        other = self.reported
        assert other is not None
        if other.outer is loop and other.is_peek:
            self._follow(loop)
            return
        if loop.rival == (other, other.steps_left):
            self._follow(loop)
        loop.rival = other, other.steps_left

    def undo_peeks(self, loop: Loop) -> None:
        """Gives back the epochs that peeks have taken, so that ranks agree even if just one has peeked."""
        if self.reached is loop and loop.rival is None:
            self.upcoming = Position(loop.number + 1)

    def _follow(self, loop: Loop) -> None:
        """Makes the state and the report those of `loop`. After `set_epoch`, the state follows no loop."""
        self.reported, self.reached = loop, self.reached and loop
        if self.reached:
            # The next loop may go on in this pass, whose place and rows the other loop has displaced.
            self.endless.note(loop.stretch)
            if order := (plan := loop.stretch.plan).recipe.order:
                order.remember(plan.epoch, plan.given_rows)
