"""A loader's position, and the dict that a checkpoint keeps of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from stoker.core.errors import ConfigError
from stoker.plan.batches import Batching
from stoker.plan.epoch import VERSION, Leg, rows_left


@dataclass(frozen=True)
class Position:
    epoch: int
    #: The stretches of the epoch that have been run. Empty at its start.
    legs: tuple[Leg, ...] = ()
    #: An epoch that was saved by an earlier release is finished in that release's order.
    version: int = VERSION

    def continued(self, batching: Batching) -> tuple[Leg, ...]:
        """The legs with which the epoch goes on under `batching`."""
        if self.legs and self.legs[-1].batching == batching:
            return self.legs
        return (*self.legs, Leg(batching))

    def is_complete(self, total: int) -> bool:
        if not self.legs:
            return False
        return self.legs[-1].done >= self.legs[-1].batching.steps(rows_left(total, self.legs[:-1]))


def save(position: Position, identity: Mapping[str, Any]) -> dict[str, Any]:
    """`identity` holds whatever must be equal for the position to mean the same rows."""
    legs = [{**vars(leg.batching), "steps": leg.done} for leg in position.legs if leg.done]
    return {"version": position.version, **identity, "epoch": position.epoch, "progress": legs}


def restore(state: Mapping[str, Any], identity_in: Callable[[int], Mapping[str, Any]]) -> Position:
    """`identity_in` gives the loader's identity under a version of the order."""
    if not isinstance(state, Mapping) or not isinstance(state.get("version"), int):
        raise ConfigError("This is not a loader's state. Pass the dict that Loader.state_dict() returned.")
    if state["version"] > VERSION:
        raise ConfigError(
            f"The state has version {state['version']}, and this Stoker reads up to {VERSION}. Upgrade it."
        )
    identity = identity_in(version := max(state["version"], 1))
    try:
        for name, value in identity.items():
            # The first release did not write "order", so its states are taken at their word.
            if (state.get(name, value) if name == "order" else state[name]) != value:
                raise ConfigError(_mismatch(name, state[name], value))
        legs, left = list[Leg](), identity["rows"]
        for leg in state["progress"]:
            batching = Batching(_count(leg["world_size"], 1), _count(leg["batch_size"], 1), leg["drop_last"])
            if _count(leg["steps"], 1) > batching.steps(left):
                raise TypeError(f"step {leg['steps']} is past the epoch's end")
            legs.append(Leg(batching, leg["steps"]))
            left = rows_left(left, (legs[-1],))
        return Position(_count(state["epoch"], 0), tuple(legs), version)
    except (KeyError, TypeError) as error:
        raise ConfigError(
            f"The loader's state is damaged ({error!r}). Load an earlier checkpoint."
        ) from error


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
    if name == "order":
        cause = "the lengths that bucket_by sorts by, or the way that a part of a mix is stored, have changed"
        return f"The state's epoch had another order: {cause}. Undo that, {anew}."
    return f"The state was saved with {name}={saved!r}, but this loader has {current!r}. Match it, {anew}."
