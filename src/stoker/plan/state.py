"""A loader's position, and the dict that a checkpoint keeps of it.

The fingerprints in a state hold no path and no modification time, since data gets copied. A resume under
another world size or batch size deals the unread ends of the old shares out again, and the state gains one
entry for each such change.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from stoker.core.errors import ConfigError
from stoker.core.keys import digest
from stoker.plan.batches import Batching
from stoker.plan.cut_plan import plan_for
from stoker.plan.epoch import VERSION, EpochPlan, Leg, Recipe, rows_left

#: What a state holds only if an option is in use, and the name of that option.
_OPTIONAL = {"group_by": "group_by", "steps": "steps", "by_tokens": "max_tokens", "order_rows": "order"}


@dataclass(frozen=True)
class Position:
    #: The number of the loop.
    epoch: int
    #: The stretches of the pass that have been run. Empty at its start.
    legs: tuple[Leg, ...] = ()
    #: An epoch that was saved by an earlier release is finished in that release's order.
    version: int = VERSION
    #: With `steps`: how far the pass's number is ahead of the loop's, and the steps that the loop has made.
    passes_ahead: int = 0
    done: int = 0
    #: With `order`: a digest of the rows that it gave for the pass, from the pass's start until its end.
    order: str | None = None

    @property
    def of_pass(self) -> int:
        return self.epoch + self.passes_ahead

    def continued(self, batching: Batching) -> tuple[Leg, ...]:
        """The legs with which the pass goes on under `batching`."""
        if self.legs and self.legs[-1].batching == batching:
            return self.legs
        return (*self.legs, Leg(batching))

    def plan(self, recipe: Recipe, rank: int) -> EpochPlan:
        """Returns the plan of its last leg. `rank` may be one of another world size."""
        return plan_for(recipe, self.of_pass, self.legs, rank % self.legs[-1].batching.world_size)

    def ends_its_pass(self, recipe: Recipe, rank: int) -> bool:
        if recipe.order:
            # Counting the pass's steps might take its rows, which the function need not give again.
            return self.order is None and any(leg.done for leg in self.legs)
        return bool(self.legs) and self.legs[-1].done >= self.plan(recipe, rank).job_steps


def save(position: Position, identity: Mapping[str, Any], recipe: Recipe) -> dict[str, Any]:
    """`identity` holds whatever must be equal for the position to mean the same rows."""
    legs = [{**_settings(leg.batching), "steps": leg.done} for leg in position.legs if leg.done]
    state = {"version": position.version, **identity, "epoch": position.epoch, "progress": legs}
    if recipe.steps:
        state |= {"pass": position.of_pass, "steps_done": position.done}
    if recipe.order:
        state["own_order"] = position.order
    return state


def _settings(batching: Batching) -> dict[str, Any]:
    defaults = {"equal_steps": True, "max_tokens": None}
    return {name: value for name, value in vars(batching).items() if (name, value) not in defaults.items()}


def restore(
    state: Mapping[str, Any], identity_in: Callable[[int], Mapping[str, Any]], recipe: Recipe, rank: int
) -> Position:
    """`identity_in` gives the loader's identity under a version of the order."""
    if not isinstance(state, Mapping) or not isinstance(state.get("version"), int):
        raise ConfigError("This is not a loader's state. Pass the dict that Loader.state_dict() returned.")
    if state["version"] > VERSION:
        raise ConfigError(
            f"The state has version {state['version']}, and this Stoker reads up to {VERSION}. Upgrade it."
        )
    identity = identity_in(version := max(state["version"], 1))
    try:
        for name in _OPTIONAL:
            if state.get(name) != identity.get(name):
                raise ConfigError(_mismatch(name, state.get(name), identity.get(name)))
        for name, value in identity.items():
            # The first release did not write "order", so its states are taken at their word.
            if (state.get(name, value) if name == "order" else state[name]) != value:
                raise ConfigError(_mismatch(name, state[name], value))
        position = Position(_count(state["epoch"], 0), _legs(state["progress"], recipe), version)
        if recipe.steps:
            ahead, done = _count(state["pass"], 0) - position.epoch, _count(state["steps_done"], 0)
            if done > recipe.steps:
                raise TypeError(f"step {done} is past the loop's end")
            position = replace(position, passes_ahead=ahead, done=done)
        if recipe.order:
            position = replace(position, order=state["own_order"])
    except (KeyError, TypeError) as error:
        raise _damaged(repr(error)) from error
    if recipe.order:
        _check_order(position, recipe, rank)
        if position.ends_its_pass(recipe, rank):
            return position
    if recipe.cuts and position.legs and position.legs[-1].done > position.plan(recipe, rank).job_steps:
        raise _damaged(f"step {position.legs[-1].done} is past the epoch's end")
    return position


def _damaged(cause: str) -> ConfigError:
    return ConfigError(f"The loader's state is damaged ({cause}). Load an earlier checkpoint.")


def _legs(progress: Any, recipe: Recipe) -> tuple[Leg, ...]:
    legs, left = list[Leg](), recipe.total
    for leg in progress:
        sizes = _count(leg["world_size"], 1), _count(leg["batch_size"], 1)
        batching = Batching(*sizes, leg["drop_last"], leg.get("equal_steps", True), leg.get("max_tokens"))
        legs.append(Leg(batching, _count(leg["steps"], 1)))
        if not recipe.cuts:
            if leg["steps"] > batching.steps(left):
                raise TypeError(f"step {leg['steps']} is past the epoch's end")
            left = rows_left(left, (legs[-1],))
    return tuple(legs)


def _check_order(position: Position, recipe: Recipe, rank: int) -> None:
    """The user's function is asked again, since what it depends on may just have been restored too."""
    assert recipe.order is not None
    recipe.order.forget()
    if not position.legs or position.ends_its_pass(recipe, rank):
        return
    if digest(recipe.order(position.of_pass)) != position.order:
        raise ConfigError(
            f"order({position.of_pass}) returns other rows than when the state was saved. Seed it by the "
            "epoch, restore whatever it depends on first, or start a new epoch with set_epoch() instead."
        )


def _count(value: object, least: int) -> int:
    if not isinstance(value, int) or value < least:
        raise TypeError(f"{value!r} is not a count")
    return value


def _mismatch(name: str, saved: object, current: object) -> str:
    anew = "or start a new epoch with set_epoch() instead of loading the state"
    if name == "rows":
        return f"The state is from other data: it had {saved} rows, and this has {current}. Use that, {anew}."
    if name == "data":
        return f"The state is from other data, or another subset of it. Use the same data, {anew}."
    if name in ("by_tokens", "order_rows") and None in (saved, current):
        option, was = _OPTIONAL[name], "without" if saved is None else "with"
        return f"The state was saved {was} `{option}`, unlike this loader. Match it, {anew}."
    if name == "order_rows":
        return f"The state's `order` had {saved} rows in an epoch, and this has {current}. Match it, {anew}."
    if name == "order":
        cause = (
            "the reader's columns=, the values under bucket_by or group_by, or the way that a part of a mix "
            "is stored, have changed"
        )
        return f"The state's epoch had another order: {cause}. Undo that, {anew}."
    return f"The state was saved with {name}={saved!r}, but this loader has {current!r}. Match it, {anew}."
