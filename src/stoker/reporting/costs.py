"""What each step cost the loop, in seconds of one core.

Wall time alone misleads. Reads overlap, so theirs says nothing of what the loop lost; and on a crowded
machine, or beside a function that holds the GIL, any step's includes time in which it merely stood in line.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from typing import Literal, cast

from stoker.graph.chain import Leaf, Step
from stoker.graph.node import Node
from stoker.reporting.setup import Setup, medium_of, reads_blocks
from stoker.runtime.stats import EARLY_STEPS, Stats, Total

Stage = Literal["storage", "decode", "transform"]

BATCHING = "batching"
#: Less than this from disks in an epoch is imports and logs: the data came from the page cache.
_LEAST_DISK_BYTES = 1 << 20
#: Steps that take longer than this many times their CPU time were waiting for the GIL, not for a core.
_MOST_CROWDING = 4.0


@dataclass(frozen=True)
class StepCost:
    """The time taken by one step, one source, or one user's function inside `map_image`."""

    name: str
    stage: Stage
    node: Node | None
    #: As measured, over all threads and workers.
    seconds: float
    cpu_seconds: float
    #: The work that went into the rows that the loop has had.
    work: float
    #: How long the loop stood still because this step's storage had not answered.
    stall: float = 0.0
    is_inner: bool = False

    @property
    def is_users(self) -> bool:
        return self.is_inner or _is_function(self.node)


@dataclass(frozen=True)
class LoopTimes:
    """The loop's times without its start-up, which is what every later epoch will take."""

    seconds: float
    waited: float
    waited_for_reads: float
    #: The wait that was left out as start-up, and the part of it in which the first rows were being read.
    start_up: float = 0.0
    start_up_reads: float = 0.0

    @property
    def own_seconds(self) -> float:
        return max(self.seconds - self.waited, 0.0)


@dataclass(frozen=True)
class Costs:
    loop: LoopTimes
    steps: tuple[StepCost, ...]
    batches: int
    rows: int
    row_bytes: float
    workers: int
    #: How many times longer than its CPU time the work took.
    crowding: float

    @property
    def work(self) -> float:
        return sum(cost.work for cost in self.steps)

    @property
    def stall(self) -> float:
        return sum(cost.stall for cost in self.steps)

    def as_work(self, seconds: float) -> float:
        """Converts seconds of the loop into the core-seconds that all the workers have in that time."""
        return seconds * self.workers / self.crowding


def steady_loop(stats: Stats, setup: Setup) -> LoopTimes:
    """Returns the loop's times without the wait for the first batches, since later epochs start ahead."""
    seconds = stats.latest - stats.started
    if stats.steps < 3:
        return LoopTimes(seconds, stats.waited, min(stats.waited_for_reads, stats.waited))
    start_up, filling = stats.first_wait, stats.first_wait_for_reads
    if stats.steps >= 4 * EARLY_STEPS:
        start_up, filling = stats.early_wait, stats.early_wait_for_reads
    seconds, waited = seconds - start_up, stats.waited - start_up
    for_reads = min(stats.waited_for_reads - filling, waited)
    # But a first window that takes longer to read than an epoch to consume is waited for every time.
    filling = min(filling, start_up)
    again = max(filling * stats.steps / setup.plan.steps - seconds, 0) if setup.plan else 0.0
    return LoopTimes(seconds + again, waited + again, for_reads + again, start_up - again, filling - again)


def costs_of(stats: Stats, setup: Setup) -> Costs:
    loop = steady_loop(stats, setup)
    measured = sorted(stats.totals.values(), key=lambda total: (total.node < 0, total.node))
    totals = list(map(_warmed_up, measured))
    ours = [_own_seconds(t) for t in totals if t.stage != "storage" and not _is_function(setup.node(t.node))]
    wall, cpu = (sum(times[clock] for times in ours) for clock in (0, 1))
    crowding = min(max(wall / cpu, 1), _MOST_CROWDING) if cpu else 1.0
    rows = max(
        stats.rows + stats.skipped,
        min(stats.steps * setup.options.batch_size, setup.plan.end if setup.plan else 0),
    )
    costs = Costs(
        loop, (), stats.steps, rows, stats.made_bytes / max(stats.made_rows, 1), stats.workers, crowding
    )

    ahead = [total for total in totals if _is_read_ahead(total, setup)]
    reading = sum(total.seconds for total in ahead)
    steps: list[StepCost] = []
    for total, real in zip(totals, measured, strict=True):
        node = setup.node(total.node)
        # Some of the work was for rows that the loop has not reached.
        reached = min(rows / max(total.rows, 1), 1) if setup.plan else stats.used_share
        if total in ahead:
            waited = loop.waited_for_reads * total.seconds / reading if reading else 0.0
            parts = [_reading(total, node, reached, waited, stats.disk_bytes, costs)]
        else:
            parts = _making(total, node, reached, crowding)
        steps += (
            parts
            if total is real
            else [replace(parts[0], seconds=real.seconds, cpu_seconds=real.cpu_seconds)]
        )
    return replace(costs, steps=_told_apart(steps))


def _warmed_up(total: Total) -> Total:
    """Returns a step's times without each thread's slow first call, if enough other calls were timed."""
    firsts = total.firsts.values()
    rest = total.rows - sum(first.rows for first in firsts)
    if total.stage == "storage" or total.inner or 4 * rest <= total.rows:
        return total
    wall = total.seconds - sum(first.seconds for first in firsts)
    cpu = total.cpu_seconds - sum(first.cpu_seconds for first in firsts)
    return replace(total, seconds=wall * total.rows / rest, cpu_seconds=cpu * total.rows / rest)


def _is_function(node: Node | None) -> bool:
    return isinstance(node, Step) and node.step.user_code and node.step.stage == "transform"


def _is_read_ahead(total: Total, setup: Setup) -> bool:
    """Tells whether a step ran on the I/O threads, where its waiting holds up no worker."""
    node = setup.node(total.node)
    if total.stage != "storage" or reads_blocks(node):
        return total.stage == "storage"
    return setup.options.executor != "ray" and (node is None or node.reads)


def _reading(
    total: Total, node: Node | None, reached: float, waited: float, disk: int, costs: Costs
) -> StepCost:
    """Returns the cost of a source or step that reads. `waited` is how long the loop waited for it."""
    medium = medium_of(node, total.name)
    stage: Stage = "decode" if reads_blocks(node) else "transform" if medium == "memory" else "storage"
    if medium == "memory" or (medium == "disk" and disk < _LEAST_DISK_BYTES):
        blocked = 0.0
    elif reads_blocks(node):
        blocked = max(1 - (total.cpu_seconds + total.queued_seconds) / max(total.seconds, 1e-9), 0)
    else:
        blocked = 1.0
    work = total.cpu_seconds * reached
    if reads_blocks(node):
        # Lance decodes on threads of its own, whose time shows only in how long the loop waited for them.
        work = max(work, costs.as_work(waited * (1 - blocked)))
    return StepCost(total.name, stage, node, total.seconds, total.cpu_seconds, work, waited * blocked)


def _own_seconds(total: Total) -> tuple[float, float]:
    """Returns a step's wall time and CPU time, less those of the users' functions inside it."""
    wall, cpu = (sum(times[clock] for times in total.inner.values()) for clock in (0, 1))
    return max(total.seconds - wall, 0), max(total.cpu_seconds - cpu, 0)


def _making(total: Total, node: Node | None, reached: float, crowding: float) -> list[StepCost]:
    def cost(name: str, stage: Stage, wall: float, cpu: float, inner: bool) -> StepCost:
        # A function that sleeps or fetches keeps a worker as surely as one that computes.
        may_wait = inner or stage == "storage" or _is_function(node)
        work = max(cpu, wall / crowding) if may_wait else cpu
        return StepCost(name, stage, node, wall, cpu, work * reached, is_inner=inner)

    step = total.name.partition("(")[0]
    return [
        cost(total.name, cast(Stage, total.stage), *_own_seconds(total), inner=False),
        *(cost(f"{name} in {step}", "transform", *times, inner=True) for name, times in total.inner.items()),
    ]


def _told_apart(steps: list[StepCost]) -> tuple[StepCost, ...]:
    """Merges the engine's own work into one step, and numbers repeated names with "#2", "#3" and so on."""
    chores = [cost for cost in steps if cost.name == BATCHING and not isinstance(cost.node, Leaf)]
    seen: Counter[str] = Counter()
    named = []
    for cost in steps:
        if cost not in chores:
            seen[cost.name] += 1
            named.append(replace(cost, name=f"{cost.name} #{n}") if (n := seen[cost.name]) > 1 else cost)
    sums = (sum(getattr(cost, field) for cost in chores) for field in ("seconds", "cpu_seconds", "work"))
    return (*named, StepCost(BATCHING, "transform", None, next(sums), next(sums), next(sums)))
