"""Warns of a learning-rate schedule that Accelerate runs too fast.

On N processes, a prepared scheduler takes N steps for each of the optimizer's. Scripts size it by the length
of torch's loader before `prepare` divides that by N, but the length of a `Loader` is divided already.
"""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from stoker.core.errors import warn

#: A schedule that is only a function is tried at the ends of so many epochs.
_MOST_EPOCHS = 1000
#: The prepared schedulers at each loader's first loop. Looking for them takes a pass over all objects.
_schedulers: weakref.WeakKeyDictionary[Any, weakref.WeakSet[Any]] = weakref.WeakKeyDictionary()


class ScheduleWatch:
    """Checks a scheduler once in a loop, after its first step there shows that the loop trains."""

    def __init__(self, loader: Any, world_size: int) -> None:
        self._loader, self._processes = loader, _accelerate_processes() if world_size > 1 else 1
        if self._processes > 1 and loader not in _schedulers:
            _schedulers[loader] = weakref.WeakSet(_prepared_schedulers())
        found = _schedulers.get(loader, ())
        #: The schedulers that have not yet stepped in this loop, and where each stood at its start.
        self.waiting = {prepared: prepared.scheduler.last_epoch for prepared in found}

    def check(self) -> None:
        for prepared, start in list(self.waiting.items()):
            if prepared.scheduler.last_epoch == start:
                continue
            del self.waiting[prepared]
            batches, accumulation = len(self._loader), prepared.gradient_state.num_steps
            total, epochs = _whole_epochs(prepared.scheduler, batches, accumulation)
            # Two epochs on two processes look like one epoch that was sized rightly, until they run out.
            if epochs and (epochs % self._processes or start + self._processes > total):
                warn(
                    f"the learning-rate schedule has {total:,} steps, which is {epochs} epoch(s) of "
                    f"len(loader), but Accelerate runs a prepared scheduler {self._processes} times as fast "
                    f"on {self._processes} processes, so it ends early. Multiply its steps by "
                    "accelerator.num_processes."
                )


def _accelerate_processes() -> int:
    state: Any = sys.modules.get("accelerate.state")
    return state.AcceleratorState().num_processes if state and state.is_initialized() else 1


def _prepared_schedulers() -> Iterator[Any]:
    """An accelerator hands a loader nothing, so its schedulers are found as instances of their class."""
    kind = sys.modules["accelerate.scheduler"].AcceleratedScheduler
    for found in gc.get_referrers(kind):
        runs_faster = type(found) is kind and found.step_with_optimizer and not found.split_batches
        if runs_faster and hasattr(found.scheduler, "last_epoch"):
            yield found


def _whole_epochs(scheduler: Any, batches: int, accumulation: int) -> tuple[int, int]:
    """The schedule's steps and the epochs that they make, or zeros if they are no whole number of epochs."""
    for epochs in range(1, _MOST_EPOCHS):
        for total in {epochs * -(-batches // accumulation), epochs * batches // accumulation}:
            if total > 1 and _ends_at(scheduler, total):
                return total, epochs
    return 0, 0


def _ends_at(scheduler: Any, step: int) -> bool:
    if parts := getattr(scheduler, "_schedulers", None):
        return _ends_at(parts[-1], step - getattr(scheduler, "_milestones", [0])[-1])
    if factors := getattr(scheduler, "lr_lambdas", None):
        # Transformers' schedules are partial functions. Any other ends where its factor becomes 0.
        stated = getattr(factors[0], "keywords", {}).get("num_training_steps")
        try:
            return step == stated if stated else factors[0](step) <= 0 < factors[0](step - 1)
        except Exception:  # A user's function need not be defined past its end.
            return False
    decays = hasattr(scheduler, "power") or getattr(scheduler, "end_factor", 1) < 1
    names = ("total_steps", "T_max", *(["total_iters"] if decays else []))
    return any(getattr(scheduler, name, None) == step for name in names)
