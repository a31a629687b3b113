"""Puts a loader's pipeline, settings and executor together."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from stoker.core.errors import ConfigError
from stoker.engine.budget import check_window
from stoker.engine.engine import Engine
from stoker.executors.choose import choose_executor
from stoker.executors.cores import share_of_cores
from stoker.graph.chain import Step
from stoker.graph.node import Node
from stoker.graph.pipeline import Pipeline
from stoker.loading.last_step import Collate, Settle
from stoker.loading.measures import Measured, OneGroup, warn_of_later_functions
from stoker.loading.options import Options
from stoker.plan.epoch import Recipe
from stoker.protocols.transform import Transform
from stoker.runtime.resources import RunSettings
from stoker.table.columns import BFLOAT16
from stoker.table.finish import Uncollated


def assemble(node: Node, recipe: Recipe, options: Options, world_size: int) -> Engine:
    if options.group_by is not None and isinstance(recipe.groups, Measured) and recipe.groups.may_change:
        node = Step(node, OneGroup(options.group_by))
    if options.max_tokens and options.bucket_by is not None:
        warn_of_later_functions(node, options.bucket_by)
    pipeline = Pipeline.of(Step(node, last_step(options)))
    if recipe.shuffle:
        held = recipe.shuffle_window or recipe.layout.short_window()
        check_window(pipeline, min(held, -(-recipe.layout.rows // world_size)), options.memory)
    return engine_for(pipeline, options)


def last_step(options: Options) -> Transform:
    return Collate(options.collate_fn, tensors=options.output == "torch") if options.collate_fn else Settle()


def engine_for(pipeline: Pipeline, options: Options) -> Engine:
    deliver: tuple[Any, Any] = _as_numpy, np.asarray
    if options.output == "torch":
        from stoker.table import to_torch

        deliver = to_torch.to_tensors, to_torch.from_numpy
    workers = share_of_cores() if options.num_workers is None else options.num_workers
    skip, timeout = options.on_error == "skip", options.timeout or None
    # Rows that a cluster has sent in blocks need not go back to it just to be batched.
    on_ray = options.executor == "ray" and (pipeline.reads or not pipeline.only_batches)
    remote = on_ray or options.executor == "processes"
    settings = RunSettings(options.memory, workers, skip, options.refill, timeout, *deliver, remote)
    asked, user_code = options.num_workers is not None, pipeline.user_code
    make_executor = partial(choose_executor, options.executor, pipeline.program, user_code, workers, asked)
    return Engine(pipeline, settings, make_executor)


def _as_numpy(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _as_numpy(member) for name, member in value.items()}
    if isinstance(value, np.ndarray) and value.dtype == BFLOAT16:
        raise ConfigError('NumPy has no bfloat16. Use dtype="float16" or "float32", or output="torch".')
    if isinstance(value, Uncollated):
        from stoker.table.to_torch import collate_to_numpy

        return collate_to_numpy(value)
    return value
