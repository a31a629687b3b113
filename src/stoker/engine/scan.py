"""Runs a dataset outside any loader: over all of its rows once, or for a few of them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from functools import partial

import numpy as np

from stoker.batch.deliver import Delivery
from stoker.batch.on_error import refuse_shortages
from stoker.core.buffers import BufferPool
from stoker.core.keys import Ints
from stoker.engine.engine import Engine
from stoker.executors.choose import choose_executor
from stoker.executors.cores import share_of_cores
from stoker.graph.chain import Step
from stoker.graph.node import Node
from stoker.graph.pipeline import Pipeline
from stoker.plan.batches import Batching
from stoker.plan.endless import Stretch
from stoker.plan.epoch import EpochPlan, Leg, Recipe
from stoker.protocols.transform import Wanted
from stoker.runtime.resources import RunSettings

_SCAN_MEMORY = 512 << 20
_workers: ContextVar[tuple[str, int | None]] = ContextVar("workers", default=("auto", None))


@contextmanager
def scanning_on(executor: str, workers: int | None) -> Iterator[None]:
    """The scans that a loader sets off run where its own steps do, though never on a cluster."""
    name = "threads" if executor == "threads" else "auto"
    token = _workers.set((name, None if executor == "ray" else workers))
    try:
        yield
    finally:
        _workers.reset(token)


def scan(node: Node, wanted: Wanted, frozen_by: str | None = None) -> Iterator[Delivery]:
    """Yields every row in order, in tables whose slots are row numbers. They are made in parallel."""
    if not len(node):
        return
    pipeline = Pipeline.of(node, wanted, frozen_by)
    heavy = any(node.step.is_costly for node in pipeline.nodes if isinstance(node, Step))
    row_bytes = pipeline.held_row_bytes + pipeline.direct_row_bytes + 1
    batching = Batching(1, int(np.clip((2 << 20) / row_bytes, 1, 64 if heavy else 8192)), drop_last=False)
    name, cores = _workers.get()
    cores = share_of_cores() if cores is None else cores
    make_executor = partial(choose_executor, name, pipeline.program, pipeline.user_code, cores)
    with closing(Engine(pipeline, RunSettings(_SCAN_MEMORY, cores), make_executor)) as engine:
        plan = EpochPlan(Recipe(node.layout()), 0, (Leg(batching),), 0)
        for delivery in engine.run(Stretch(plan)).deliveries():
            refuse_shortages(delivery.failures)
            yield delivery


def evaluate(pipeline: Pipeline, rows: Ints, buffers: BufferPool | None = None) -> Delivery:
    """Makes some rows in the caller, as epoch 0 with seed 0 would. The slots are indices into `rows`."""
    with closing(Engine(pipeline, RunSettings(_SCAN_MEMORY, 0, buffers=buffers))) as engine:
        return engine.submit(rows, rows).result()
