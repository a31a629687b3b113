"""Describes the rows that failed, and decides what they do to the loop."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from stoker.core.errors import DataError, WorkerError, describe, is_outage, is_shortage
from stoker.graph.chain import Step
from stoker.graph.node import Node
from stoker.plan.epoch import EpochPlan
from stoker.protocols.transform import Transform
from stoker.runtime.stats import MOST_ERRORS, RowError, Stats


@dataclass(frozen=True)
class LocatedFailure:
    """A task's `Failure`, with the row's position in the plan and the place where it is stored."""

    position: int
    record: RowError
    cause: BaseException
    #: The step that it failed in, unless it could not be read.
    step: Transform | None

    @staticmethod
    def of(node: Node, position: int, place: str, error: BaseException) -> LocatedFailure:
        step, cause = node.step if isinstance(node, Step) else None, describe(error)
        if step and not isinstance(error, DataError | WorkerError):
            cause = f"{step.name} raised {cause}"
        if is_shortage(error):
            cause += "\nThis is no fault of the row, so it is not skipped. Free memory or raise `ulimit -n`."
        elif is_outage(error):
            cause += "\nNo other file can be read there either, so this row is not skipped. Resume later."
        return LocatedFailure(position, RowError(place, cause), error, step)

    def error(self) -> Exception:
        error = (WorkerError if isinstance(self.cause, WorkerError) else DataError)(str(self.record))
        error.__cause__ = self.cause
        return error


def refuse_shortages(failures: Sequence[LocatedFailure]) -> None:
    """Raises a failure that says nothing of its row, since the process ran short or the store is out."""
    for failure in failures:
        if is_shortage(failure.cause) or is_outage(failure.cause):
            raise failure.error()


def count_as_skipped(failures: Sequence[LocatedFailure], stats: Stats) -> None:
    refuse_shortages(failures)
    stats.skipped += len(failures)
    stats.errors += [failure.record for failure in failures[: MOST_ERRORS - len(stats.errors)]]


def skip_or_raise(
    failures: Sequence[LocatedFailure],
    stats: Stats,
    plan: EpochPlan,
    most_rate: float | None,
    offset: tuple[int, int],
) -> None:
    """Raises a batch's first failure, or with a `most_rate` counts its failed rows as skipped.

    The rate is that of a pass. `offset` turns the loop's counts of rows and of skipped rows into the pass's.
    """
    if most_rate is None:
        raise failures[0].error()
    count_as_skipped(failures, stats)
    skipped = stats.skipped + offset[1]
    # Bad rows may lie together, so only a full shuffle makes the rows so far a fair sample of the share.
    seen = stats.rows + offset[0] + skipped
    expected = most_rate * (min(max(seen, 200), plan.end) if plan.shuffles_fully else plan.end)
    chance = 4 * math.sqrt(expected * (1 - most_rate)) + 4 if most_rate else 0
    if most_rate < 1 and (skipped > expected + chance or skipped == plan.recipe.total):
        raise DataError(
            f"{skipped:,} of the first {seen:,} rows have failed, which is clearly more than "
            f"max_error_rate={most_rate:g} of this rank's {plan.end:,}. Fix the cause, or raise "
            f"max_error_rate. The first was {stats.errors[0]}"
        ) from failures[0].cause
