"""Cuts a group's rows into the batches that the loop gets."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from stoker.batch.stand_ins import StandIns
from stoker.batch.wide import WideBatch
from stoker.engine.group import Fault, Group, Outcome
from stoker.engine.resources import Settings
from stoker.executors.threads import finished, start
from stoker.graph.work import Rows, Timing, timed
from stoker.table.columns import Column, Columns, take_rows
from stoker.table.dense import BatchError
from stoker.table.finish import WHOLE, Collated, finish

_MOST_EAGER_COLUMNS = 16


class Delivery(NamedTuple):
    """One step of the plan. It is omitted if it has no rows."""

    batch: Any
    rows: int
    faults: Sequence[Fault] = ()
    repeated: int = 0
    #: What ends the loop here, whatever `on_error` is.
    error: BaseException | None = None


async def deliveries(group: Group, outcome: Outcome) -> list[Delivery]:
    settings, plan, rows = group.resources.settings, group.epoch.plan, outcome.rows
    if settings.deliver is None:
        return [Delivery(rows, len(rows.slots), outcome.faults)]
    edges = rows.slots.searchsorted(group.bounds).tolist()
    planned = [end - begin for begin, end in pairwise(group.bounds.tolist())]
    faults: list[list[Fault]] = [[] for _ in planned]
    for fault in outcome.faults:
        faults[int(np.searchsorted(group.bounds, fault.position, side="right")) - 1].append(fault)

    refills = {}
    for batch, (begin, end) in enumerate(pairwise(edges)):
        # With several ranks even a batch that lost every row must be a step, or the others would hang.
        least = planned[batch] if settings.refill else int(plan.batching.world_size > 1)
        if end - begin < least and (settings.skip or not faults[batch]):
            own = rows.take(np.arange(begin, end))
            refills[batch] = (
                start(StandIns(group, batch).fill(own, least - (end - begin))),
                least - (end - begin),
            )

    _note_labels(group, rows)
    result = _cut(group, rows, edges)
    for batch, (refill, added) in refills.items():
        try:
            full = await finished(refill)
            result[batch] = _cut(group, full, [0, len(full.slots)], group.bounds[batch])[0]._replace(
                repeated=added
            )
        except Exception as error:
            result[batch] = Delivery(None, 0, error=error)
    if group.bounds[-1] > plan.share and not refills.get(len(planned) - 1):
        result[-1] = result[-1]._replace(repeated=result[-1].rows)
    return [each._replace(faults=own) if own else each for each, own in zip(result, faults, strict=True)]


def _note_labels(group: Group, rows: Rows) -> None:
    """For the report, which warns when windows are too small to mix sorted data."""
    plan = group.epoch.plan
    if (
        isinstance(rows.data, dict)
        and plan.recipe.shuffle
        and not (plan.shuffles_fully or plan.recipe.lengths)
    ):
        window = int(np.searchsorted(plan.cuts, group.bounds[0], side="right"))
        inside = int(np.searchsorted(rows.slots, plan.cuts[min(window, len(plan.cuts) - 1)]))
        group.epoch.stats.add_labels(window, rows.data, inside)


def _cut(group: Group, rows: Rows, edges: list[int], position: int | None = None) -> list[Delivery]:
    """`position` is the place to name in an error, for rows whose slots are not their positions."""
    settings, columns = group.resources.settings, rows.columns()
    slices = list(map(slice, edges, edges[1:]))
    timings: list[Timing] = []
    with timed(timings, "batching", "transform", len(rows.slots)):
        try:
            batches = _batches(columns, [rows for rows in slices if rows.stop > rows.start], settings)
            made = iter(batches)
            result = [Delivery(next(made) if s.stop > s.start else None, s.stop - s.start) for s in slices]
        except Exception:
            result = [_careful(group, rows, columns, each, position) for each in slices]
    group.epoch.stats.add(timings)
    group.seconds.append(timings[0].seconds)
    return result


def _careful(group: Group, rows: Rows, columns: Columns, batch: slice, position: int | None) -> Delivery:
    """One batch, or its error, so that the batches before a bad one still arrive."""
    if batch.start == batch.stop:
        return Delivery(None, 0)
    try:
        return Delivery(_batches(columns, [batch], group.resources.settings)[0], batch.stop - batch.start)
    except BatchError as error:
        at = int(rows.slots[batch.start + error.index] if position is None else position)
        return Delivery(
            None, 0, error=group.fault(group.spans, at, group.resources.pipeline.root.number, error).error()
        )
    except Exception as error:
        return Delivery(None, 0, error=error)


def _batches(columns: Columns, slices: list[slice], settings: Settings) -> list[Any]:
    if WHOLE in columns:
        return _column(WHOLE, columns[WHOLE], slices, settings)
    if not columns:
        return [{} for _ in slices]
    plain = {name: column for name, column in columns.items() if _is_plain(column)}
    if len(plain) > _MOST_EAGER_COLUMNS:
        order, names, arrays = dict.fromkeys(columns), list(plain), list(plain.values())
        others = _batches({n: c for n, c in columns.items() if n not in plain}, slices, settings)
        return [
            WideBatch(order | other if other else order, names, arrays, rows, settings.deliver_array)
            for other, rows in zip(others, slices, strict=True)
        ]
    names = list(columns)
    values = [_column(name, column, slices, settings) for name, column in columns.items()]
    return [dict(zip(names, batch, strict=True)) for batch in zip(*values, strict=True)]


def _is_plain(column: Column) -> bool:
    return isinstance(column, np.ndarray) and column.dtype.kind in "biufc"


def _column(name: str, column: Column, slices: list[slice], settings: Settings) -> list[Any]:
    if _is_plain(column):
        return list(map(settings.deliver_array, map(column.__getitem__, slices)))
    batches = [finish(name, take_rows(column, rows)) for rows in slices]
    assert settings.deliver is not None
    return batches if isinstance(column, Collated) else list(map(settings.deliver, batches))
