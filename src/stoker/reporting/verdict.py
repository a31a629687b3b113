"""Names the bottleneck, and works out what removing it would gain.

Storage is blamed only for time that the loop lost, so a slow store that keeps up costs nothing. Start-up is
left out, unless the first window takes longer to read than the epoch takes to train on. The gain is an
estimate from this epoch's times with the advised step's work taken away, and never exceeds what the training
step allows.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from stoker.reporting.costs import Costs, StepCost
from stoker.runtime.stats import EARLY_STEPS

Bottleneck = Literal["storage", "decode", "transform", "training"]

#: The first batches are start-up, during which workers begin and steps make their first calls.
LEAST_STEPS = EARLY_STEPS + 1
#: A loop that waits less than this share of its time has little to gain from a faster loader.
TOLERABLE_WAIT = 0.1
#: Reads run far ahead of the steps, so the loop hardly ever waits for one unless they cannot keep up. Even
#: then much of its waiting is for the steps, which get their rows late and in bursts.
_STARVED = 0.3
_QUICKEST_STEP = 1e-3
#: A start-up that is shorter than this is not worth advice, however short the epoch.
_LEAST_START_UP = 0.01
#: A larger gain would bring out some limit that this epoch has not shown.
MOST_GAIN = 20.0


@dataclass(frozen=True)
class Verdict:
    bottleneck: Bottleneck
    #: The step that holds the most of it. For "training", the loader's dearest step.
    culprit: StepCost


def verdict_on(costs: Costs) -> Verdict:
    loop = costs.loop
    # A short epoch may have been made ahead whole, and then even an empty loop does not wait.
    is_empty = (
        loop.own_seconds < _QUICKEST_STEP * costs.batches
        and costs.work > loop.own_seconds * costs.workers / 2
    )
    if loop.waited <= TOLERABLE_WAIT * loop.seconds and not is_empty:
        return Verdict("training", max(costs.steps, key=lambda cost: cost.work))
    work = {cost.stage: sum(c.work for c in costs.steps if c.stage == cost.stage) for cost in costs.steps}
    stage = max(work, key=work.__getitem__)
    # On a crowded machine the steps can fill most of the wait although they are the lesser cost.
    if costs.stall > _STARVED * loop.waited or costs.as_work(costs.stall) > work[stage]:
        return Verdict("storage", max(costs.steps, key=lambda cost: cost.stall))
    return Verdict(stage, max((c for c in costs.steps if c.stage == stage), key=lambda cost: cost.work))


def start_up_matters(costs: Costs) -> bool:
    """Tells whether the loop lost much of its time to start-up, and more than to all later waits."""
    loop = costs.loop
    return loop.start_up > max(TOLERABLE_WAIT * (loop.seconds + loop.start_up), loop.waited, _LEAST_START_UP)


def gain_without_stalls(costs: Costs) -> float:
    return _gain(costs, max(costs.loop.seconds - costs.stall, costs.work / costs.as_work(1)))


def gain_with_work(costs: Costs, work: float) -> float:
    """Returns how many times faster the loop would run if the loader had only `work` to do."""
    return _gain(costs, costs.loop.seconds * work / max(costs.work, 1e-9))


def _gain(costs: Costs, loader_seconds: float) -> float:
    return min(max(costs.loop.seconds / max(loader_seconds, costs.loop.own_seconds, 1e-9), 1.0), MOST_GAIN)
