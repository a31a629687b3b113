"""The dict that a checkpoint keeps of a stream's loader. It is a stored format."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from stoker.core.errors import ConfigError
from stoker.plan.shares import Unread
from stoker.streams.position import JoinPosition, PartPosition, StreamOrder, StreamPosition, dealt_again
from stoker.streams.program import Tree

VERSION = 1
_ANEW = "or start anew without the state"


class StreamProgress(NamedTuple):
    """How far one rank has got."""

    loop: int
    #: The batches that the loop has had, and whether those were all.
    steps_done: int
    has_ended: bool
    position: StreamPosition


def identity_of(tree: Tree, order: StreamOrder) -> dict[str, Any]:
    """Returns what must be equal for a position to mean the same rows. A mix's weights are no part of it."""
    return {
        "seed": order.seed,
        "shuffle": order.shuffle,
        "shuffle_window": order.shuffle_window,
        "data": [f"{part.inputs.fingerprint}/{order.window(part)}" for part in tree.parts],
        "joins": [f"{'mix' if join.interleave else 'concat'} of {len(join.children)}" for join in tree.joins],
    }


def save(progress: StreamProgress, tree: Tree, order: StreamOrder, steps: int | None) -> dict[str, Any]:
    """Returns one rank's part of the state."""
    parts = [
        {"pass": part.pass_number, "unread": [list(map(_written, share)) for share in part.shares]}
        for part in progress.position.parts
    ]
    own: dict[str, Any] = {"rank": order.rank, "loop": progress.loop, "steps_done": progress.steps_done}
    own |= {"ended": progress.has_ended, "parts": parts, "joins": list(map(list, progress.position.joins))}
    job = {
        "stream_version": VERSION,
        **identity_of(tree, order),
        "steps": steps,
        "world_size": order.world_size,
    }
    return {**job, "ranks": [own]}


def _written(unread: Unread) -> dict[str, Any]:
    defaults = Unread._field_defaults
    return {name: value for name, value in unread._asdict().items() if (name, value) not in defaults.items()}


def merged(states: Any) -> dict[str, Any]:
    """Returns the state that holds the ranks of one state, or of a list of them."""
    states = [states] if isinstance(states, Mapping) or not isinstance(states, Sequence) else states
    for state in states or [None]:
        if not isinstance(state, Mapping) or not isinstance(state.get("stream_version"), int):
            raise ConfigError(
                "This is not the state of a stream's loader. Pass the dict that its state_dict() returned, "
                "or a list of those of all ranks."
            )
        if state["stream_version"] > VERSION:
            raise ConfigError(
                f"The state has version {state['stream_version']}, and this Stoker reads up to {VERSION}. "
                "Upgrade it."
            )
        if {**state, "ranks": None} != {**states[0], "ranks": None}:
            raise ConfigError("The states are from different jobs. Pass the parts of one checkpoint.")
    ranks = {rank["rank"]: rank for state in states for rank in state["ranks"]}
    places = {(rank["loop"], rank["steps_done"]) for state in states for rank in state["ranks"]}
    if states[0]["steps"] and len(places) > 1:
        raise ConfigError(
            f"The ranks' states are from different steps, given as (loop, step): {sorted(places)}. Call "
            "state_dict() on every rank after the same batch."
        )
    return {**states[0], "ranks": [ranks[rank] for rank in sorted(ranks)]}


def restore(states: Any, tree: Tree, order: StreamOrder, steps: int | None) -> tuple[StreamProgress, bool]:
    """Returns this rank's progress, and whether the loop had ended on all ranks."""
    try:
        state = merged(states)
        _check_identity(state, identity_of(tree, order))
        ranks = {rank["rank"]: _progress(rank, tree) for rank in state["ranks"]}
        old = replace(order, world_size=_count(state["world_size"]), rotates=state["steps"] is not None)
    except (KeyError, TypeError, ValueError) as error:
        if isinstance(error, ConfigError):
            raise
        raise ConfigError(
            f"The loader's state is damaged ({error!r}). Load an earlier checkpoint."
        ) from error
    is_same = old.world_size == order.world_size and (old.rotates == order.rotates or old.world_size == 1)
    if lacking := [
        rank for rank in ([order.rank] if is_same else range(old.world_size)) if rank not in ranks
    ]:
        raise ConfigError(
            f"The state lacks the part of rank {lacking[0]} of {old.world_size}, which rank {order.rank} of "
            f"{order.world_size} needs. Without a process group each rank saves its own part: pass "
            "load_state_dict() the list of all of them."
        )
    has_ended = all(rank.has_ended for rank in ranks.values())
    if is_same:
        own = ranks[order.rank]
    else:
        position = dealt_again(tree, old, [ranks[rank].position for rank in range(old.world_size)], order)
        own = StreamProgress(*min(rank[:2] for rank in ranks.values()), has_ended, position)
    if state["steps"] == steps:
        return own, has_ended
    if not state["steps"] and has_ended:
        return StreamProgress(own.loop + 1, 0, False, own.position), False
    # Under other `steps` the rows go on all the same, and so does the loop if it has steps left.
    done = own.steps_done if state["steps"] and steps and own.steps_done < steps else 0
    return StreamProgress(own.loop, done, False, own.position), False


def _check_identity(state: Mapping[str, Any], identity: Mapping[str, Any]) -> None:
    for name, value in identity.items():
        if state[name] == value:
            continue
        if name in ("data", "joins"):
            raise ConfigError(
                "The state is from other data: files have been added, removed, renamed or changed, or the "
                f"parts or windows differ. Use the same data, with the weight 0 for a part to pause, {_ANEW}."
            )
        raise ConfigError(
            f"The state was saved with {name}={state[name]!r}, but this loader has {value!r}. "
            f"Match it, {_ANEW}."
        )


def _progress(rank: Mapping[str, Any], tree: Tree) -> StreamProgress:
    parts = tuple(
        PartPosition(_count(part["pass"]), tuple(tuple(map(_unread, share)) for share in part["unread"]))
        for part, _ in zip(rank["parts"], tree.parts, strict=True)
    )
    saved = zip(rank["joins"], tree.joins, strict=True)
    joins = tuple(JoinPosition(_count(number), _count(reached)) for (number, reached), _ in saved)
    return StreamProgress(
        _count(rank["loop"]), _count(rank["steps_done"]), bool(rank["ended"]), StreamPosition(parts, joins)
    )


def _unread(saved: Mapping[str, Any]) -> Unread:
    unread = Unread(**saved)
    start, stop, *_ = map(_count, unread[:5])
    if start >= stop:
        raise ValueError(f"{saved} is no stretch")
    return unread


def _count(value: object) -> int:
    if not isinstance(value, int) or value < 0:
        raise TypeError(f"{value!r} is not a count")
    return value
