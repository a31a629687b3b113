"""The plan of a simulated source, far larger than any that could be made here."""

from __future__ import annotations

import tracemalloc
from collections.abc import Callable

import numpy as np

from benchmarks.harness.process import apart
from benchmarks.harness.turns import clock
from benchmarks.harness.workload import Figure, Settings, Study

BATCH, ROW_BYTES = 256, 512.0


def _recipe(blocks: int, *, whole: bool = False):
    """Blocks of 10,000 rows on average, and uneven. Unless `whole`, a read may start at any row."""
    from stoker.plan.epoch import Recipe
    from stoker.plan.layout import Layout
    from stoker.protocols.source import Grain

    change = np.random.default_rng(0).integers(0, 5000, blocks // 2)
    sizes = 10_000 + np.concatenate([change, -change])
    grain = Grain(int(sizes.max()) if whole else 1)
    return Recipe(Layout(sizes, ROW_BYTES, False, grains=(lambda: grain,)), shuffle=True)


def _first_batch(blocks: int, history: tuple[tuple[int, float], ...], world_size: int) -> None:
    """`history` holds each earlier world size, and the share of the epoch that was done under it."""
    from stoker.plan.batches import Batching
    from stoker.plan.epoch import EpochPlan, Leg

    recipe = _recipe(blocks)
    legs = [
        Leg(Batching(n, BATCH, False), int(recipe.layout.rows * share / n / BATCH)) for n, share in history
    ]
    plan = EpochPlan(recipe, 0, (*legs, Leg(Batching(world_size, BATCH, False))), world_size // 3)
    if len(np.unique(plan.ids(*plan.bounds(0, 1)))) != BATCH:
        raise AssertionError("the plan's first batch is not full")


def _cost(name: str, call: Callable[[], None]) -> list[Figure]:
    started = clock()
    call()
    seconds = clock() - started
    # Tracing slows the call, so it is made again.
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return [Figure(f"{name}: time", seconds, "s", 2), Figure(f"{name}: memory", peak / 1e6, "MB", 200)]


def _amplification(blocks: int, world_size: int) -> float:
    """Counts a block's rows in full for every window of every rank that has any of them."""
    from stoker.plan.batches import Batching
    from stoker.plan.epoch import EpochPlan, Leg

    recipe, read = _recipe(blocks, whole=True), 0
    for rank in range(world_size):
        plan = EpochPlan(recipe, 0, (Leg(Batching(world_size, BATCH, False)),), rank)
        stop = 0
        while stop < plan.end:
            start, stop = plan.window_at(stop)
            touched = np.unique(np.searchsorted(recipe.layout.bounds, plan.ids(start, stop), "right") - 1)
            read += int(recipe.layout.blocks[touched].sum())
    return read / recipe.layout.rows


def _figures(blocks: int) -> list[Figure]:
    _recipe(2)
    history = ((1024, 0.3), (512, 0.3), (2048, 0.3))
    return [
        *_cost("A rank of 1,024 plans its epoch", lambda: _first_batch(blocks, (), 1024)),
        *_cost(
            "It resumes at 90% on 768, after two earlier changes", lambda: _first_batch(blocks, history, 768)
        ),
        Figure(
            "Rows that 8 ranks read for each row of 400 blocks that are read whole",
            _amplification(400, 8),
            "x",
            1.1,
        ),
    ]


def measure(settings: Settings) -> list[Figure]:
    return apart(settings.work, _figures, settings.rows(1_000_000, 1000))


STUDY = Study("plan", "Planning 10 billion rows in a million blocks, up to a rank's first batch", measure)
