"""Runs one workload: starts each contender, checks its first epoch, then times them all in turns."""

from __future__ import annotations

import math
import statistics
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field
from typing import Any

from benchmarks.harness import agreement, page_cache, turns
from benchmarks.harness.memory import Peak
from benchmarks.harness.process import Failure, Process
from benchmarks.harness.workload import Contender, Data, Settings, Unavailable, Workload


@dataclass
class Outcome:
    name: str
    role: str
    #: Of each run: units a second, and units for each second of CPU time.
    rates: list[float] = field(default_factory=list)
    cpu_rates: list[float] = field(default_factory=list)
    opened: float | None = None
    first_batch: float | None = None
    megabytes: float | None = None
    #: The keys on which it was compared with the first contender.
    compared: int | None = None
    skipped: str | None = None
    failed: str | None = None


class Lane:
    """One contender in a race."""

    def __init__(self, contender: Contender, workload: Workload, data: Data, settings: Settings) -> None:
        self.outcome = Outcome(contender.name, contender.role)
        self.record: agreement.Record | None = None
        self._contender, self._workload, self._data, self._settings = contender, workload, data, settings
        self._seconds = settings.seconds * workload.stretch
        # Stoker works far ahead, so only whole epochs are sure to hold the work that belongs to them.
        self._most = math.inf if contender.role == "stoker" else self._seconds

    def start(self, stack: ExitStack, reference: agreement.Record | None) -> None:
        contender, check, settings = self._contender, self._workload.check, self._settings
        packages = contender.environment(settings) if contender.environment else None
        process = self._process = stack.enter_context(closing(Process(settings.work, packages)))
        is_limit = contender.role == "limit"
        process.turn(turns.load, () if is_limit else ("torch",))
        self._peak = Peak(process)
        process.turn(turns.load, contender.imports)
        times = process.turn(turns.start, contender, self._data, check.key)
        if is_limit:
            process.turn(turns.first_epoch, self._most / 2, None, process.folder)
            return
        self.outcome.opened, self.outcome.first_batch = times
        process.turn(turns.first_epoch, self._most / 2, check, process.folder, watch=self._peak.sample)
        self._peak.sample()
        self.record = agreement.Record.read(process.folder)
        whole = self._data.rows / contender.shares if contender.role == "stoker" else None
        agreement.check_epoch(self.record, check, whole)
        if reference:
            self.outcome.compared = agreement.check_against(self.record, reference, check)

    def run(self) -> None:
        workload, process, data = self._workload, self._process, self._data
        before = process.cpu_seconds()
        if workload.cold:
            rows, seconds = process.turn(
                turns.cold_run, self._contender, data, workload.check.key, self._most
            )
        else:
            rows, seconds = process.turn(turns.timed_run, self._seconds / 2, self._most, data.cores)
        units = rows * workload.units_per_row
        self.outcome.rates.append(units / seconds)
        self.outcome.cpu_rates.append(units / max(process.cpu_seconds() - before, 0.01))
        if self._contender.role != "limit":
            self._peak.sample_later()
            self.outcome.megabytes = self._peak.megabytes

    def attempt(self, action: Any, *args: Any) -> None:
        """A contender that cannot go on leaves the race with its reason, and with no rate."""
        if self.outcome.skipped or self.outcome.failed:
            return
        try:
            action(*args)
        except Unavailable as reason:
            self.outcome = Outcome(self.outcome.name, self.outcome.role, skipped=str(reason))
        except (Failure, agreement.Disagreement) as error:
            self.outcome = Outcome(self.outcome.name, self.outcome.role, failed=str(error))


def race(workload: Workload, settings: Settings) -> dict[str, Any]:
    stored = workload.data(settings)
    page_cache.warm(stored.path)
    with ExitStack() as stack:
        data = stack.enter_context(workload.around(stored))
        lanes = [Lane(contender, workload, data, settings) for contender in workload.contenders]
        for lane in lanes:
            lane.attempt(lane.start, stack, lanes[0].record)
        for _ in range(settings.runs):
            for lane in lanes:
                lane.attempt(lane.run)
    outcomes = [lane.outcome for lane in lanes]
    return {
        "data": data.label,
        "unit": workload.unit,
        "first_batch": workload.first_batch,
        "scans": workload.scans,
        "contenders": [asdict(outcome) for outcome in outcomes],
        "targets": _judged(workload, outcomes),
    }


def _judged(workload: Workload, outcomes: list[Outcome]) -> list[dict[str, Any]]:
    rates = {outcome.name: statistics.median(outcome.rates) for outcome in outcomes if outcome.rates}
    judged = []
    for target in workload.targets:
        measured = all(name in rates for name in (target.contender, *target.against))
        fastest = max(target.against, key=lambda name: rates.get(name, math.inf))
        reached = rates[target.contender] / rates[fastest] if measured else None
        judged.append({**asdict(target), "against": fastest, "reached": reached})
    return judged
