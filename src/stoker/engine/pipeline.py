"""A dataset made ready to run: bound, measured, and ended by the step that turns columns into a batch's."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from stoker.graph.chain import Leaf
from stoker.graph.node import Binder, Node, Routes
from stoker.graph.work import Program
from stoker.plan.epoch import Draw
from stoker.protocols.transform import Context, Names, Transform, Wanted
from stoker.table.columns import Column, Columns
from stoker.table.finish import settle


class Settle(Transform):
    name = "batching"
    takes_foreign_rows = True

    def __call__(self, columns: Columns, context: Context) -> Columns:
        rest = {name: column for name, column in columns.items() if not _is_ready(column)}
        return context.survivors(columns | settle("", rest, context.fail)) if rest else columns

    def names_after(self, before: Names) -> Names:
        return before

    def needs(self, wanted: Wanted) -> Wanted:
        return wanted


def _is_ready(column: Column) -> bool:
    """Most columns of a wide table are, and are spared the checks of `settle`."""
    if type(column) is not np.ndarray:
        return False
    return column.dtype.kind in "biuf" and column.dtype.isnative and column.flags.carray


@dataclass(frozen=True)
class Pipeline:
    root: Node
    nodes: list[Node]
    program: Program
    #: The stored bytes of a row, as far as metadata tells: those held in windows, and those read by tasks.
    held_row_bytes: float
    direct_row_bytes: float
    reads: bool
    user_code: bool
    whole_batches: bool
    #: Whether it has no step but `Settle`.
    only_batches: bool

    @staticmethod
    def of(node: Node, wanted: Wanted = None, frozen_by: str | None = None) -> Pipeline:
        count = len(node)
        binder = Binder()
        root = node.bind(binder, wanted, frozen_by)
        routes: Routes = {}
        sample = np.linspace(0, count - 1, min(count, 509)).astype(np.int64)
        if count:
            root.route(sample, np.arange(len(sample)), Draw(), routes)
        row_bytes = {True: 0.0, False: 0.0}
        for number, picks in routes.items():
            share = len(picks.values) / len(sample)
            row_bytes[False] += share * binder.nodes[number].read_bytes()
            if isinstance(leaf := binder.nodes[number], Leaf) and leaf.columns:
                row_bytes[leaf.is_held] += share * leaf.source.bytes_per_row(leaf.columns)
        steps = [placed.step for placed in binder.program.steps.values()]
        pads = accumulate((step.pads_to_batch for step in steps), max)
        return Pipeline(
            root,
            binder.nodes,
            binder.program,
            row_bytes[True],
            row_bytes[False],
            any(bound.reads for bound in binder.nodes),
            any(step.user_code for step in steps),
            any(placed.by_batch for placed in binder.program.steps.values())
            or any(
                step.whole_batches or (step.user_code and padded)
                for step, padded in zip(steps, pads, strict=True)
            ),
            all(isinstance(step, Settle) for step in steps),
        )

    def step_name(self, number: int) -> str:
        placed = self.program.steps.get(number)
        return placed.step.name if placed else self.nodes[number].describe()

    def release(self) -> None:
        for node in self.nodes:
            node.release()
