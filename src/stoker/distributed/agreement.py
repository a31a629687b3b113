"""Checks that all ranks run the same plan, and raises an error if they do not.

Ranks meet in the process group's key-value store. A collective would hang where only some ranks run a loop,
and would fall out of step with the model's own. Loops are matched by the calls that led to them, so one that
a single rank runs, to look at a batch, is compared with nothing and shifts no other.

The first time that a program reaches a loop, a rank waits a few seconds for the others, and all of them
raise. After that, the rank that comes later raises. Nothing is compared without a process group, or with an
explicit `rank` and `world_size`.
"""

from __future__ import annotations

import contextlib
import inspect
import json
import os
import socket
import time
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from stoker.core.cores import affinity
from stoker.core.errors import ConfigError, warn
from stoker.core.keys import digest
from stoker.distributed.neighbours import note_affinities
from stoker.distributed.ranks import process_group

#: How long a rank waits for the others, once for each loop in the program. A later rank is still compared,
#: but then it alone raises.
_PATIENCE = 3.0
#: How long it waits for the others' parts of a stream's state.
_STATE_PATIENCE = 50.0
_SAME_DATA = "Every rank must see the same files, and take the same subset of them"
_SAME_PLACE = (
    "Call load_state_dict() with the same state on every rank. If only some ranks have looked at a batch, "
    "call set_epoch() on all"
)
_FIXES = {
    **dict.fromkeys(("rows", "data"), _SAME_DATA),
    **dict.fromkeys(("epoch", "progress", "pass", "steps_done"), _SAME_PLACE),
    **dict.fromkeys(("order_rows", "own_order"), "`order` must return the whole job's rows on every rank"),
}
_NAMES = {
    "rows": "the number of rows",
    "data": "the data's fingerprint",
    "progress": "the restored position",
    "order_rows": "the length of `order`",
    "own_order": "the fingerprint of `order`",
}


def _store_of(distributed: Any) -> Any:
    """Returns the process group's key-value store. Older releases of torch have no public way to it."""
    try:
        public = getattr(distributed.group.WORLD, "get_group_store", lambda: None)()
        return public or distributed.distributed_c10d._get_default_store()
    except AttributeError as error:
        raise ConfigError(
            "This release of torch does not keep its process group's store where Stoker looks for it, so the "
            "ranks' loaders cannot be compared. Upgrade Stoker, or pass rank= and world_size= to go without."
        ) from error


class _StoreConnection:
    """This rank's connection to the store in which the ranks of one process group compare their loaders."""

    def __init__(self, distributed: Any) -> None:
        self._rank, self._world_size = distributed.get_rank(), distributed.get_world_size()
        store = _store_of(distributed)
        # torchrun's store outlives the ranks that it restarts, and so does what they wrote.
        job = f"stoker/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{self._world_size}"
        attempt = store.add(f"{job}/attempts/{self._rank}", 1)
        self._store = distributed.PrefixStore(f"{job}/{attempt}", store)
        self._machine = f"machines/{socket.gethostname()}"
        place = self._store.add(self._machine, 1) - 1
        self._store.set(f"{self._machine}/{place}", json.dumps(list(affinity())))
        #: How often this rank has come to each loop, and how many loops have begun with each claim.
        self._visits: Counter[str] = Counter()
        self._firsts: Counter[str] = Counter()
        self._exchanges: Counter[str] = Counter()

    def compare(self, claim: Mapping[str, Any]) -> None:
        store, place = self._store, _place_in_program()
        visit = self._visits[place]
        self._visits[place] += 1
        key = f"{place}/{visit}"
        if not visit:
            self._firsts[_data_key(claim)] += 1
            store.add(_data_key(claim), 1)
        own = json.dumps([self._rank, claim])
        first = json.loads(store.compare_set(f"{key}/first", "", own))
        if difference := _difference(*first, *json.loads(own)):
            store.set(f"{key}/refused", difference)
        arrived = store.add(f"{key}/arrived", 1)
        if not visit:
            if self._wait_for_all(key):
                note_affinities(self._affinities())
            if not difference and store.check([f"{key}/refused"]):
                difference = store.get(f"{key}/refused").decode()
        elif arrived == self._world_size:
            for name in ("first", "arrived"):
                store.delete_key(f"{key}/{name}")
        if difference:
            raise ConfigError(difference)

    def _affinities(self) -> list[frozenset[int]]:
        keys = (f"{self._machine}/{place}" for place in range(self._store.add(self._machine, 0)))
        return [frozenset(json.loads(self._store.get(key))) for key in keys]

    def _wait_for_all(self, key: str) -> bool:
        return _wait_until(lambda: self._store.add(f"{key}/arrived", 0) >= self._world_size, _PATIENCE)

    def exchange(self, name: str, own: Any) -> list[Any]:
        store, turn = self._store, self._exchanges[name]
        keys = [f"states/{name}/{turn}/{rank}" for rank in range(self._world_size)]
        store.set(keys[self._rank], json.dumps(own))
        if not _wait_until(lambda: store.check(keys), _STATE_PATIENCE):
            store.delete_key(keys[self._rank])
            raise ConfigError(
                f"Rank {self._rank} has waited {_STATE_PATIENCE:g} s in state_dict(), but some ranks have "
                "not called it. Each has its own place in a stream, so call state_dict() on all of them, and "
                "then save it on one."
            )
        self._exchanges[name] += 1
        values = list(map(json.loads, store.multi_get(keys)))
        if store.add(done := f"states/{name}/{turn}/done", 1) == self._world_size:
            for key in keys:
                store.delete_key(key)
            store.add(done, 1)
        elif not self._rank:
            # It may serve the store, and end as soon as it returns.
            _wait_until(lambda: store.add(done, 0) > self._world_size, _STATE_PATIENCE)
        return values

    def warn_if_alone(self, claim: Mapping[str, Any]) -> None:
        key = _data_key(claim)
        if self._store.add(key, 0) == self._firsts[key] > 0:
            warn(
                f"rank {self._rank} has had its share of an epoch, 1/{self._world_size} of the rows, but no "
                "other rank has begun on this data. For all rows on one rank, pass rank=0, world_size=1."
            )


def _wait_until(condition: Callable[[], bool], patience: float) -> bool:
    # The store's own `wait` logs errors when it runs out of time, which here is no error.
    started = time.monotonic()
    while not condition():
        waited = time.monotonic() - started
        if waited > patience:
            return False
        time.sleep(min(0.002 + waited / 10, 0.3))
    return True


_meetings: weakref.WeakKeyDictionary[Any, _StoreConnection] = weakref.WeakKeyDictionary()


def _meeting() -> _StoreConnection | None:
    distributed = process_group()
    if distributed is None or distributed.get_world_size() == 1 or distributed.get_backend() == "fake":
        return None
    if distributed.group.WORLD not in _meetings:
        _meetings[distributed.group.WORLD] = _StoreConnection(distributed)
    return _meetings[distributed.group.WORLD]


def compare_with_other_ranks(claim: Mapping[str, Any]) -> None:
    """Raises if another rank begins this loop with another `claim`, a dict of JSON values."""
    # The store raises RuntimeError once the rank that serves it has finished.
    with contextlib.suppress(RuntimeError):
        if meeting := _meeting():
            meeting.compare(claim)


def from_all_ranks(name: str, own: Any) -> list[Any]:
    """Returns the JSON value that each rank gives under a name, or just its own without a process group."""
    meeting = _meeting()
    try:
        return meeting.exchange(name, own) if meeting else [own]
    except RuntimeError as error:
        raise ConfigError(
            "The other ranks cannot be reached for their part of the state. Call state_dict() on all ranks."
        ) from error


def warn_if_alone(claim: Mapping[str, Any]) -> None:
    """Warns, at the end of a loop, if no other rank has begun a loop over the same data."""
    with contextlib.suppress(RuntimeError):
        if meeting := _meeting():
            meeting.warn_if_alone(claim)


def _data_key(claim: Mapping[str, Any]) -> str:
    return f"data/{claim['data']}"


def _place_in_program() -> str:
    """Hashes the calls that led to this loop, so that ranks can tell whether they are in the same one.

    It uses only names and line numbers, and knows no framework. Generators are left out, because one rank
    alone may wrap its loader in a progress bar.
    """
    calls, frame = [], inspect.currentframe()
    while frame is not None:
        code = frame.f_code
        if not code.co_flags & inspect.CO_GENERATOR and frame.f_globals.get("__name__") != "runpy":
            calls.append((code.co_name, frame.f_lineno))
        frame = frame.f_back
    return digest(calls)


def _difference(other: int, theirs: Mapping[str, Any], rank: int, ours: Mapping[str, Any]) -> str | None:
    for name, value in ours.items():
        if theirs.get(name) != value:
            (low, at_low), (high, at_high) = sorted({other: theirs.get(name), rank: value}.items())
            return (
                f"The ranks' loaders differ, so rows would be lost or repeated: {_NAMES.get(name, name)} is "
                f"{at_low!r} on rank {low} and {at_high!r} on rank {high}. "
                f"{_FIXES.get(name, f'Pass the same `{name}` on every rank')}. "
                "If each rank is meant to have data of its own, pass rank=0, world_size=1."
            )
    return None
