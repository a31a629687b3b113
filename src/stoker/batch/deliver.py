"""Cuts a finished task's table into the batches that the loop gets."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from stoker.batch.group import Group
from stoker.batch.on_error import LocatedFailure
from stoker.batch.wide import wide_batches
from stoker.core.clock import Timing, timed
from stoker.graph.task import Failure, Task
from stoker.runtime.resources import Resources, RunSettings
from stoker.table.columns import Columns, take_rows
from stoker.table.dense import BatchError
from stoker.table.finish import WHOLE, Collated, Formats, finish
from stoker.table.table import Table, concat

#: The tensors of a batch with more columns than this are made only just before the loop takes it.
_MOST_EAGER_COLUMNS = 16
#: Says where a failed row is stored.
Locate = Callable[[Failure], LocatedFailure]


class Delivery(NamedTuple):
    """The outcome of one step of the plan. The loop omits it if it has no rows."""

    batch: Any
    rows: int
    failures: Sequence[LocatedFailure] = ()
    repeated: int = 0
    #: What ends the loop here, whatever `on_error` is.
    error: BaseException | None = None


def deliveries(group: Group, task: Task) -> list[Delivery]:
    """Returns a delivery for each batch. Outside a loader there is one: a table, with positions as slots."""
    settings, failures = group.resources.settings, group.located(task.failures)
    table = concat(task.tables.get(group.resources.pipeline.program.output, []))
    group.cost.output_bytes += table.nbytes
    if settings.deliver is None:
        return [Delivery(replace(table, slots=group.positions[table.slots]), len(table), failures)]
    timings, (columns, formats) = list[Timing](), table.to_columns()
    _note_labels(group, table, columns)
    with timed(timings, "batching", "transform", len(table)):
        table = Table(columns, table.slots, formats)
        result = cut_into_batches(table, task.edges, group.resources, lambda one: group.located([one])[0])
    group.epoch.stats.add(timings)
    group.cost.seconds.append(timings[0].seconds)
    for batch, own in groupby(failures, lambda f: bisect_right(task.edges, f.position - group.bounds[0]) - 1):
        result[batch] = result[batch]._replace(failures=list(own))
    return result


def cut_into_batches(table: Table, edges: list[int], resources: Resources, locate: Locate) -> list[Delivery]:
    """Returns a delivery of the rows between each two slots of `edges`."""
    bounds, (columns, formats) = table.slots.searchsorted(edges).tolist(), table.to_columns()
    slices = list(map(slice, bounds, bounds[1:]))
    try:
        made = iter(_batches(columns, formats, [s for s in slices if s.stop > s.start], resources.settings))
        return [Delivery(next(made) if s.stop > s.start else None, s.stop - s.start) for s in slices]
    except Exception:
        return [_carefully(table.take(rows), resources, locate) for rows in slices]


def _note_labels(group: Group, table: Table, columns: Columns) -> None:
    """Keeps some labels for the report, which warns when windows are too small to mix sorted data."""
    plan, first = group.epoch.plan, int(group.bounds[0])
    if plan.recipe.shuffle and not (plan.shuffles_fully or plan.recipe.lengths or plan.recipe.cuts):
        start, stop = plan.window_at(first)
        group.epoch.stats.add_labels(start, columns, int(table.slots.searchsorted(stop - first)))


def _carefully(batch: Table, resources: Resources, locate: Locate) -> Delivery:
    """Returns one batch or its error, so that the batches before a bad one still arrive."""
    try:
        [made] = _batches(*batch.to_columns(), [slice(None)], resources.settings) if batch else [None]
        return Delivery(made, len(batch))
    except BatchError as error:
        failure = Failure(int(batch.slots[error.index]), resources.pipeline.root.number, error)
        return Delivery(None, 0, error=locate(failure).error())
    except Exception as error:
        return Delivery(None, 0, error=error)


def _batches(columns: Columns, formats: Formats, slices: list[slice], settings: RunSettings) -> list[Any]:
    if WHOLE in columns:
        return _column(WHOLE, columns[WHOLE], formats, slices, settings)
    if not columns:
        return [{} for _ in slices]
    plain = {name: column for name, column in columns.items() if _is_plain(column) and name not in formats}
    if len(plain) > _MOST_EAGER_COLUMNS:
        order = dict.fromkeys(columns)
        others = _batches({n: c for n, c in columns.items() if n not in plain}, formats, slices, settings)
        others = [order | other if other else order for other in others]
        return wide_batches(others, plain, slices, settings.deliver_array)
    names, values = list(columns), [_column(*named, formats, slices, settings) for named in columns.items()]
    return [dict(zip(names, batch, strict=True)) for batch in zip(*values, strict=True)]


def _is_plain(column: object) -> bool:
    return isinstance(column, np.ndarray) and column.dtype.kind in "biufc"


def _column(
    name: str, column: Any, formats: Formats, slices: list[slice], settings: RunSettings
) -> list[Any]:
    if _is_plain(column) and name not in formats:
        return list(map(settings.deliver_array, map(column.__getitem__, slices)))
    batches = [finish(name, take_rows(column, rows), formats) for rows in slices]
    assert settings.deliver is not None
    return batches if isinstance(formats.get(name), Collated) else list(map(settings.deliver, batches))
