"""Stoker beside a simulated accelerator that asks for 70% of the loader's top rate."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import median

from benchmarks.harness.page_cache import warm
from benchmarks.harness.process import apart
from benchmarks.harness.turns import Stream, clock, load
from benchmarks.harness.workload import Contender, Data, Figure, Settings, Study
from benchmarks.workloads import functions, photos, wide

DEMAND = 0.7
#: The share of a step that is Python launching kernels, and the seconds from one such burst to the next.
BUSY, PERIOD = 0.1, 0.002


def _work(loops: int) -> None:
    total = 0
    for number in range(loops):
        total += number


@dataclass(frozen=True)
class Step:
    """Fixed amounts of work and sleep, so that it takes longer when it must wait for the GIL or a core."""

    bursts: int
    loops: int
    sleep: float

    def __call__(self) -> None:
        for _ in range(self.bursts):
            _work(self.loops)
            time.sleep(self.sleep)

    @staticmethod
    def lasting(seconds: float) -> Step:
        bursts = max(round(seconds / PERIOD), 1)
        loop = _mean_seconds(lambda: _work(10_000), 0.05) / 10_000
        step = Step(bursts, int(seconds * BUSY / bursts / loop), seconds * (1 - BUSY) / bursts)
        # Sleeps overshoot.
        excess = (_mean_seconds(step, 0.3) - seconds) / bursts
        return Step(bursts, step.loops, max(step.sleep - excess, 0))


def _mean_seconds(call: Callable[[], None], seconds: float) -> float:
    calls, started = 0, clock()
    while clock() - started < seconds:
        call()
        calls += 1
    return (clock() - started) / calls


def _train(batches: Iterator, step: Step, seconds: float) -> tuple[float, float]:
    """The share of the time spent waiting, and the mean seconds of a step."""
    waited, steps, started = 0.0, 0, clock()
    while (asked := clock()) - started < seconds:
        next(batches)
        waited += clock() - asked
        step()
        steps += 1
    total = clock() - started
    return waited / total, (total - waited) / steps


def beside(contender: Contender, data: Data, key: str, settings: Settings) -> tuple[float, float, float]:
    load(("torch", *contender.imports))
    warm(data.path)
    with contender.open(data) as loader:
        stream = Stream(loader, key)
        stream.start()
        stream.run(0, settings.seconds / 2, 1)
        rows, seconds = stream.run(settings.seconds, settings.seconds * 1.5, 1)
        del stream
    batch_seconds = loader.batch_size * seconds / rows
    step = Step.lasting(batch_seconds / DEMAND)
    alone = _mean_seconds(step, settings.seconds / 2)
    with loader:
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        next(batches)
        _train(batches, step, settings.seconds / 2)
        waits, steps = zip(
            *(_train(batches, step, settings.seconds) for _ in range(settings.runs)), strict=True
        )
    return batch_seconds / alone, median(waits), median(steps) / alone - 1


def measure(settings: Settings) -> list[Figure]:
    figures = []
    for workload in (photos.WORKLOADS[0], wide.WORKLOADS[1], functions.WORKLOADS[0]):
        job = (workload.contenders[0], workload.data(settings), workload.check.key, settings)
        demand, waited, slowed = apart(settings.work, beside, *job)
        figures += [
            Figure(f"{workload.name}: the share of the top rate asked for", 100 * demand, "%"),
            Figure(f"{workload.name}: the loop waits", 100 * waited, "%", 2),
            Figure(f"{workload.name}: the step slows by", 100 * slowed, "%", 5),
        ]
    return figures


STUDY = Study(
    "training", "Beside a simulated accelerator that asks for 70% of the loader's top rate", measure
)
