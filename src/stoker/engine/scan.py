"""Runs a dataset outside any loader: over all of its rows once, or for a few of them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from stoker.core.buffers import BufferPool
from stoker.core.keys import Ints
from stoker.engine.group import Epoch, Group, Outcome
from stoker.engine.pipeline import Pipeline
from stoker.engine.resources import Resources, Settings
from stoker.engine.run import Run
from stoker.engine.stats import Stats
from stoker.executors.choose import choose_executor
from stoker.executors.cores import share_of_cores
from stoker.executors.threads import start
from stoker.fetch.blocks import BlockReader
from stoker.fetch.span import Span
from stoker.graph.node import Node
from stoker.plan.batches import Batching
from stoker.plan.epoch import EpochPlan, Leg, Recipe
from stoker.protocols.transform import Wanted

_SCAN_MEMORY = 512 << 20
_engine: ContextVar[tuple[str, int | None]] = ContextVar("engine", default=("auto", None))


@contextmanager
def scanning_on(executor: str, workers: int | None) -> Iterator[None]:
    """The scans that a loader sets off run where its own steps do, though never on a cluster."""
    token = _engine.set(
        ("auto", None) if executor == "ray" else ("threads" if executor == "threads" else "auto", workers)
    )
    try:
        yield
    finally:
        _engine.reset(token)


def _plan(node: Node, batch_size: int) -> EpochPlan:
    return EpochPlan(Recipe(node.layout()), 0, (Leg(Batching(1, batch_size, False)),), 0)


def scan(node: Node, wanted: Wanted, frozen_by: str | None = None) -> Iterator[Outcome]:
    """Every row in order, a few thousand at a time, made in parallel. Slots are row numbers."""
    if not len(node):
        return
    pipeline = Pipeline.of(node, wanted, frozen_by)
    heavy = pipeline.user_code or any(p.step.stage != "transform" for p in pipeline.program.steps.values())
    row_bytes = pipeline.held_row_bytes + pipeline.direct_row_bytes + 1
    batch_size = int(np.clip((2 << 20) / row_bytes, 1, 64 if heavy else 8192))
    name, cores = _engine.get()
    cores = share_of_cores() if cores is None else cores
    executor = choose_executor(name, pipeline.program, pipeline.user_code, cores)
    run = Run(pipeline, Settings(_SCAN_MEMORY, cores), executor, Epoch(_plan(node, batch_size), 0, Stats()))
    try:
        for delivery in run.deliveries():
            yield Outcome(delivery.batch, list(delivery.faults))
    finally:
        run.close()
        if executor:
            executor.close()


def evaluate(pipeline: Pipeline, rows: Ints, buffers: BufferPool | None = None) -> Outcome:
    """Some rows as one batch of epoch 0 with seed 0, made in the caller. Slots are indices into `rows`."""
    resources = Resources(pipeline, Settings(_SCAN_MEMORY, 0), None)
    resources.buffers = buffers or BufferPool(0)
    epoch = Epoch(_plan(pipeline.root, len(rows)), 0, Stats())
    span = Span.routed(pipeline, 0, rows, rows, epoch.plan.draw)
    BlockReader(resources).read(span, epoch.stats)
    group = Group(resources, epoch, 0, np.array([0, len(rows)]), [span], 1, 0)
    group.turn.set_result(None)
    group.epoch_turn.set_result(None)
    return start(group.make()).result()
