"""The batcher: has a group's rows made, puts pieces and stand-ins together, and cuts the result into batches.

Whatever the size of tasks, a batch holds what the program would give if it ran on that batch's rows alone.
"""

from __future__ import annotations

import contextlib
import time
from itertools import pairwise

import numpy as np

from stoker.batch.deliver import Delivery, deliveries
from stoker.batch.group import Group
from stoker.batch.stand_ins import StandIns
from stoker.core.errors import ConfigError, DataError
from stoker.executors.threads import finished, start
from stoker.graph.task import Task, joined
from stoker.runtime.resources import SharedBatch, ThreadMonitor
from stoker.table.columns import NeedsBatch


async def make_batches(group: Group) -> list[Delivery]:
    """Returns a delivery for each of the group's steps. It runs on whichever thread its tasks leave it on."""
    for span in group.spans:
        await finished(span.ready)
    group.cost.loaded_at = time.perf_counter()
    plan, settings, edges = group.epoch.plan, group.resources.settings, group.bounds - group.bounds[0]
    least = plan.batching.batch_size if settings.refill else int(plan.keeps_steps)
    tasks = await _in_pieces(group, least) if group.pieces > 1 else None
    tasks = tasks or await _whole(group, edges.tolist(), least)
    tasks = [batch for task in tasks for batch in (task.by_batch() if task.is_short() else [task])]
    short = (task for task in tasks if task.is_short() and (settings.skip or not task.failures))
    refills = {id(task): start(_refilled(group, task)) for task in short}
    result = []
    for task in tasks:
        result += [await finished(refills[id(task)])] if id(task) in refills else deliveries(group, task)
    if group.bounds[-1] > plan.share and id(tasks[-1]) not in refills:
        result[-1] = result[-1]._replace(repeated=result[-1].rows)
    return result


async def _whole(group: Group, edges: list[int], least: int) -> list[Task]:
    end = len(group.resources.pipeline.program.ops)
    return await group.make(edges, end, ThreadMonitor(group.resources), least_rows=least)


async def _in_pieces(group: Group, least: int) -> list[Task] | None:
    """Makes one batch with several workers. Returns None if its rows differ too much to be made apart."""
    resources, rows = group.resources, len(group.positions)
    shared, stop = SharedBatch(rows), resources.pipeline.program.batch_start
    pieces = [
        start(group.make(list(edges), stop, ThreadMonitor(resources, shared, slice(*edges)), is_piece=True))
        for edges in pairwise(rows * piece // group.pieces for piece in range(group.pieces + 1))
    ]
    # A piece may also lack a column that only other rows of its batch have, which is a ConfigError.
    with contextlib.suppress(NeedsBatch, ConfigError):
        return [await _finish(group, [(await finished(piece))[0] for piece in pieces], least)]
    resources.splits = False
    return None


async def _finish(group: Group, pieces: list[Task], least: int) -> Task:
    """Joins tasks that have stopped before the batch steps, and runs those."""
    task, end = joined(pieces), len(group.resources.pipeline.program.ops)
    task.least_rows = least
    return (await group.run(task, end, ThreadMonitor(group.resources), is_on_cpu=True))[0]


async def _refilled(group: Group, task: Task) -> Delivery:
    """Returns the batch of a task that has too few rows, made up with stand-ins."""
    stand_ins, program = StandIns(group, task), group.resources.pipeline.program
    group, own = stand_ins.group, task.edges[-1]
    failures = group.located(task.failures)
    try:
        if task.next_op < len(program.ops):
            task.forms = set()
            found = await stand_ins.find(task.alive(), program.batch_start)
            task = await _finish(group, [task, *found], 0)
            failures = group.located([failure for failure in task.failures if failure.slot < own])
        if len(slots := task.alive()) < stand_ins.wanted:
            # A batch step has lost rows. It may have changed the others in place, so all are made again.
            found = await stand_ins.find(slots, len(program.ops))
            slots = np.concatenate([slots, *(each.alive() for each in found)])
            group.positions = group.positions[slots]
            [task] = await _whole(group, [0, len(slots)], 0)
            if task.failures:
                raise group.located(task.failures)[0].error()
            if not task.tables:
                raise DataError(
                    "A function dropped a whole batch once it had its stand-ins, which would leave a step "
                    "out. Drop single rows with .map() or .filter() instead."
                )
        task.failures = []
        return deliveries(group, task)[0]._replace(failures=failures, repeated=int((slots >= own).sum()))
    except Exception as error:
        return Delivery(None, 0, failures, error=error)
