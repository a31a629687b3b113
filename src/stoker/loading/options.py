"""The arguments of a `Loader`, checked."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from stoker.core.errors import ConfigError, quoted
from stoker.core.names import one_name
from stoker.core.sizes import parse_bytes
from stoker.executors.choose import NAMES

#: Pairs of options that contradict each other.
_EXCLUSIVE = (
    ("weights", "fixed_shares"),
    ("weights", "bucket_by"),
    ("order", "weights"),
    ("order", "shuffle"),
    ("order", "fixed_shares"),
)


@dataclass(frozen=True, eq=False)
class Options:
    batch_size: int
    shuffle: bool
    drop_last: bool
    seed: int
    shuffle_window: int | None
    fixed_shares: bool
    weights: Any
    bucket_by: str | None
    max_tokens: float | None
    group_by: str | None
    order: Callable[[int], Any] | None
    steps: int | None
    equal_steps: bool
    on_error: str
    max_error_rate: float
    refill: bool
    memory: int
    num_workers: int | None
    executor: str
    collate_fn: Callable[[list[Any]], Any] | None
    output: str
    device: Any
    rank: int | None
    world_size: int | None
    timeout: float | None
    progress: bool

    def checked(self) -> Options:
        """These options with plain Python types, or a ConfigError."""
        _one_of("on_error", self.on_error, "raise", "skip")
        _one_of("output", self.output, "torch", "numpy")
        _one_of("executor", self.executor, *NAMES)
        if not (isinstance(self.max_error_rate, numbers.Real) and 0 <= self.max_error_rate <= 1):
            raise ConfigError(f"max_error_rate={self.max_error_rate!r} must be a share from 0 to 1.")
        if self.timeout is not None and not (isinstance(self.timeout, numbers.Real) and self.timeout >= 0):
            raise ConfigError(f"timeout={self.timeout!r} must be a number of seconds, or None.")
        if self.collate_fn is not None and not callable(self.collate_fn):
            raise ConfigError(f"collate_fn={self.collate_fn!r} must be a function of a list of rows.")
        if self.device is not None and self.output == "numpy":
            raise ConfigError('Only tensors can be on a device. Leave out `device`, or output="numpy".')
        self._check_batches()
        counts = {"shuffle_window": 1, "num_workers": 0, "rank": 0, "world_size": 1, "steps": 1}
        given = {name: getattr(self, name) for name in counts if getattr(self, name) is not None}
        numbers_: dict[str, Any] = {name: whole_number(name, n, counts[name]) for name, n in given.items()}
        if (self.rank is None) != (self.world_size is None) and self.world_size != 1:
            raise ConfigError("Pass both `rank` and `world_size`, or neither to have them found.")
        if self.rank is not None and self.world_size is not None and self.rank >= self.world_size:
            raise ConfigError(f"rank={self.rank} must be below world_size={self.world_size}, from 0.")
        return replace(
            self,
            batch_size=whole_number("batch_size", self.batch_size, least=1),
            seed=whole_number("seed", self.seed),
            shuffle=bool(self.shuffle) or self.weights is not None,
            drop_last=bool(self.drop_last),
            fixed_shares=bool(self.fixed_shares),
            equal_steps=bool(self.equal_steps),
            max_tokens=None if self.max_tokens is None else float(self.max_tokens),
            memory=parse_bytes(self.memory, "memory"),
            **numbers_,
        )

    def uses(self, name: str) -> bool:
        value = getattr(self, name)
        return bool(value) if name in ("shuffle", "fixed_shares", "refill") else value is not None

    def _check_batches(self) -> None:
        """Checks the options that say which rows go into which batch."""
        if self.group_by is not None and not isinstance(self.group_by, str):
            raise ConfigError(
                f"group_by={self.group_by!r} must be the name of one column. To group by several, put their "
                "values into one with .map()."
            )
        if self.bucket_by is not None:
            one_name("bucket_by=", self.bucket_by)
        if self.order is not None and not callable(self.order):
            raise ConfigError(
                "`order` must be a function from an epoch's number to its row numbers. For the same rows in "
                "every epoch, pass order=lambda epoch: rows."
            )
        if (most := self.max_tokens) is not None:
            if isinstance(most, bool) or not (isinstance(most, numbers.Real) and 0 < float(most) < math.inf):
                raise ConfigError(f"max_tokens={most!r} must be a number above 0.")
            if self.bucket_by is None:
                raise ConfigError("`max_tokens` needs `bucket_by`, the column that gives each row's length.")
        for one, other in _EXCLUSIVE:
            if self.uses(one) and self.uses(other):
                raise ConfigError(f"`{one}` cannot be combined with `{other}`. Leave one of them out.")
        if not self.equal_steps and self.refill:
            raise ConfigError("equal_steps=False lets no row stand in for another. Leave out `refill`.")
        if not self.equal_steps and self.steps is not None:
            raise ConfigError("`steps` gives every rank the same steps. Leave it out, or `equal_steps`.")


def whole_number(name: str, value: Any, least: int | None = None) -> int:
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_whole or (least is not None and value < least):
        limit = "" if least is None else f" from {least}"
        raise ConfigError(f"{name}={value!r} must be a whole number{limit}.")
    return int(value)


def _one_of(name: str, value: object, *allowed: str) -> None:
    if value not in allowed:
        raise ConfigError(f"{name}={value!r} must be one of {quoted(allowed)}.")
