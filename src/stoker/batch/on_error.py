"""Decides what a failed row does to the loop."""

from __future__ import annotations

import math

from stoker.batch.batcher import Delivery
from stoker.core.errors import DataError
from stoker.engine.group import Epoch
from stoker.engine.stats import MOST_ERRORS


def account_for_faults(delivery: Delivery, epoch: Epoch, most_rate: float | None) -> None:
    """Raises the step's error, or with a `most_rate` counts its failed rows as skipped."""
    if delivery.faults and most_rate is None:
        raise delivery.faults[0].error()
    stats, plan = epoch.stats, epoch.plan
    stats.skipped += len(delivery.faults)
    stats.errors += [fault.record for fault in delivery.faults[: MOST_ERRORS - len(stats.errors)]]
    if delivery.faults and most_rate is not None and most_rate < 1:
        # Bad rows may lie together, so only a full shuffle makes the rows so far a fair sample of the share.
        seen = stats.rows + stats.skipped
        rows = min(max(seen, 200), plan.end) if plan.shuffles_fully else plan.end
        expected = most_rate * rows
        chance = 4 * math.sqrt(expected * (1 - most_rate)) + 4 if most_rate else 0
        if stats.skipped > expected + chance or stats.skipped == plan.recipe.layout.rows:
            raise DataError(
                f"{stats.skipped:,} of the first {seen:,} rows have failed, which is clearly more than "
                f"max_error_rate={most_rate:g} of this rank's {plan.end:,}. Fix the cause, or raise "
                f"max_error_rate. The first was {stats.errors[0]}"
            ) from delivery.faults[0].cause
    if delivery.error is not None:
        raise delivery.error
