"""`loader.report()`."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from stoker.reporting.costs import Costs, costs_of
from stoker.reporting.mixing import mixing_warning
from stoker.reporting.setup import Setup
from stoker.reporting.trace import Timeline
from stoker.reporting.verdict import LEAST_STEPS, Bottleneck, verdict_on
from stoker.reporting.wording import text_of
from stoker.runtime.stats import RowError, Stats

STALLED = "waiting for storage"
_TOO_SHORT = (
    "None yet: so few batches are mostly start-up. Ask for the report on a loop of at least "
    f"{LEAST_STEPS} batches."
)


@dataclass(frozen=True, repr=False)
class Report:
    """Where an epoch's time went, what limited it, and what to do about that. Print it.

    On a GPU, a step returns before its kernels have run, so `wait_fraction` can overstate what a faster
    loader would gain. Decoding of remote Lance data counts as storage. Only Linux says how long a thread
    stood in line for a core, so elsewhere block reads on a crowded machine lean towards "storage".

    Attributes:
        rows: The rows delivered on this rank.
        seconds: From the request for the first batch until the loop last got one or came back for more.
        wait_fraction: The share of `seconds` that the loop spent waiting for a batch, the first included.
        first_batch_seconds: The wait for the first batch. It is start-up, and left out of `bottleneck`.
        bottleneck: "storage", "decode", "transform" or "training". None for fewer than four batches.
        stages: The seconds spent in each step, over all threads and workers. A repeated name gets " #2".
        work_per_row: The seconds of one core that each step took for a row. Unlike `stages` it counts a
            read's waiting only as far as that held the loop up, under "waiting for storage".
        expected_gain: How many times faster the loop should get by following `advice`, if that can be told.
        peak_bytes: The most that was charged to `memory`.
        repeated: The rows delivered again, or as stand-ins, to fill batches.
        skipped: The rows that `on_error="skip"` dropped.
        errors: The first thousand of those, each with its `place` and `cause`.
    """

    epoch: int = 0
    rows: int = 0
    seconds: float = 0.0
    rows_per_second: float = 0.0
    wait_fraction: float = 0.0
    first_batch_seconds: float = 0.0
    bottleneck: Bottleneck | None = None
    stages: dict[str, float] = field(default_factory=dict)
    work_per_row: dict[str, float] = field(default_factory=dict)
    advice: str = "No batch has been delivered yet. Ask for the report during or after a loop."
    expected_gain: float | None = None
    warnings: list[str] = field(default_factory=list)
    peak_bytes: int = 0
    repeated: int = 0
    skipped: int = 0
    errors: list[RowError] = field(default_factory=list)
    _timeline: Timeline = field(default_factory=Timeline, compare=False)

    def __repr__(self) -> str:
        return text_of(self)

    def to_dict(self) -> dict[str, Any]:
        """Returns the attributes as a dict that `json.dumps` accepts."""
        values = {one.name: getattr(self, one.name) for one in fields(self) if not one.name.startswith("_")}
        return {**values, "errors": [asdict(error) for error in self.errors]}

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes a timeline of the epoch's last 20,000 tasks and waits, as JSON that Perfetto opens."""
        with open(path, "w", encoding="ascii") as file:
            json.dump(self._timeline.to_json(), file)


def report_on(live: Stats, setup: Setup | None) -> Report:
    # Imported late, since it knows every kind of step, and `import stoker` should not load them all.
    from stoker.reporting.advice import Advice, advice_on

    stats = live.snapshot()
    counts: dict[str, Any] = {
        name: getattr(stats, name)
        for name in ("epoch", "rows", "peak_bytes", "repeated", "skipped", "errors")
    }
    if setup is None or not stats.steps:
        return Report(**counts)
    seconds = max(stats.latest - stats.started, 1e-9)
    costs = costs_of(stats, setup)
    verdict = verdict_on(costs) if stats.steps >= LEAST_STEPS else None
    advice = advice_on(verdict, costs, setup) if verdict else Advice(_TOO_SHORT)
    warning = setup.plan and mixing_warning(stats.labels, setup.plan.recipe)
    if stats.overlong:
        warning = (
            f'pack_tokens has left out {stats.overlong:,} documents that exceed a row, for overlong="drop".'
        )
    names = tuple(
        (cost.node.number, cost.name) for cost in costs.steps if cost.node is not None and not cost.is_inner
    )
    return Report(
        **counts,
        seconds=seconds,
        rows_per_second=stats.rows / seconds,
        wait_fraction=min(stats.waited / seconds, 1.0),
        first_batch_seconds=stats.first_wait,
        bottleneck=verdict.bottleneck if verdict else None,
        stages={cost.name: cost.seconds for cost in costs.steps},
        work_per_row=_work_per_row(costs),
        advice=str(advice),
        expected_gain=advice.gain,
        warnings=[warning] if warning else [],
        _timeline=Timeline(tuple(stats.events), tuple(stats.waits), names),
    )


def _work_per_row(costs: Costs) -> dict[str, float]:
    work = {cost.name: cost.work for cost in costs.steps}
    if (stalled := costs.as_work(costs.stall)) > 0.005 * costs.work:
        work = {STALLED: stalled, **work}
    return {name: seconds / costs.rows for name, seconds in work.items()}
