"""The lengths and groups by which rows are put into batches. They are read once, before the first batch."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

from stoker.core.errors import ConfigError, quoted, warn
from stoker.core.keys import Ints
from stoker.graph.chain import Step
from stoker.graph.node import Node
from stoker.graph.zipped import Zip
from stoker.image_headers import from_headers
from stoker.plan.passes import Draw
from stoker.protocols.transform import Context, Transform
from stoker.queries import as_counts, coded_groups, group_codes, lengths_of
from stoker.table.columns import get_column, overlaps
from stoker.table.python_rows import PythonRows
from stoker.table.table import Table


@dataclass(frozen=True)
class Measured:
    """A number for each row. A mix draws other rows in each epoch, so its parts are measured instead."""

    root: Node
    parts: dict[Node, NDArray[Any]]
    #: Whether the values came through a user's function, which might give others when it runs again.
    may_change: bool = False

    def __call__(self, rows: Ints, draw: Draw) -> NDArray[Any]:
        values = np.empty(len(rows), np.result_type(*{each.dtype for each in self.parts.values()}))
        stack = [(self.root, np.arange(len(rows)), rows, draw)]
        while stack:
            node, places, rows, inner = stack.pop()
            if node in self.parts:
                values[places] = self.parts[node][rows]
            else:
                stack += [(b.child, places[b.indices], b.rows, b.draw) for b in node.branches(rows, inner)]
        return in_version(values, draw.version)


def in_version(values: NDArray[Any], version: int) -> NDArray[Any]:
    """Version 1 cut floats to whole numbers, and an epoch that it saved must end in its order."""
    return as_counts(values) if version == 1 else values


def measure_lengths(root: Node, column: str) -> Measured:
    parts, stack = {}, [root]
    while stack:
        if not (node := stack.pop()).redraws:
            warn_of_functions(node, "bucket_by", column)
            _warn_of_padding(node, column)
            parts[node] = lengths_of(node, column)
        elif isinstance(node, Zip) or column not in (node.child.names or [column]):
            raise ConfigError(f"bucket_by: {quoted([column])} must exist before any mix or unaligned zip.")
        else:
            stack += node.children
    return Measured(root, parts)


def measure_groups(root: Node, column: str) -> Measured:
    """The steps that follow a mix are run on each of its parts, since they may make or change the column."""
    parts: dict[Node, NDArray[Any]] = {}
    codes: dict[Any, int] = {}
    stack: list[tuple[Node, tuple[Transform, ...]]] = [(root, ())]
    seen: dict[Node, tuple[Transform, ...]] = {}
    may_change = False
    while stack:
        node, later = stack.pop()
        if isinstance(node, Zip) and node.redraws:
            raise ConfigError(
                "`group_by` cannot be combined with an unaligned zip, which pairs other rows in each epoch. "
                "Use one loader for each of its parts."
            )
        if node.redraws:
            later = (node.step, *later) if isinstance(node, Step) else later
            stack += [(child, later) for child in node.children]
        elif node not in seen:
            whole, seen[node] = node, later
            for step in later:
                whole = Step(whole, step)
            cheap = from_headers(whole, column)
            warn_of_functions(cheap, "group_by", column)
            parts[node] = group_codes(cheap, column, codes)
            steps = [each.step for each in cheap.walk(lambda n: bool(n.freezes)) if isinstance(each, Step)]
            may_change |= any(step.user_code and step.writes is None for step in steps)
        elif seen[node] != later:
            raise ConfigError(
                f"group_by: {node.describe()} is in two mixes that are followed by different steps. Apply "
                "those steps before the mixes."
            )
    return Measured(root, parts, may_change)


class OneGroup(Transform):
    """Stops the loop if a batch holds several values of the column that it was grouped by."""

    name, batch = "group_by", "given"

    def __init__(self, column: str) -> None:
        self._column = column

    def apply(self, table: Table, context: Context) -> list[Table]:
        data, name = table.data, self._column
        if isinstance(data, PythonRows):
            data = replace(
                data, rows=[{k: v for k, v in row.items() if overlaps(str(k), name)} for row in data.rows]
            )
        column = get_column(Table(data, table.slots).named_columns(self.name), name, self.name)
        if coded_groups(name, column, {}).max() > 1:
            raise ConfigError(
                f"group_by: a batch holds several values of {quoted([name])}. A function now gives other "
                "values, or keeps other rows, than when the column was read. Make it do the same to a row "
                "in every epoch, or put .cache() after it."
            )
        return [table]


def _may_change_any_column(node: Node) -> TypeGuard[Step]:
    return isinstance(node, Step) and node.step.user_code and node.step.writes is None


def _warn_of_padding(root: Node, column: str) -> None:
    """A function hands on rows with their padding, and nothing after it can tell their own lengths."""
    for node in root.walk():
        if _may_change_any_column(node):
            earlier = (each.step for each in node.walk() if isinstance(each, Step))
            if any(step.batch == "pads" and step.column == column for step in earlier):
                warn(
                    f"`bucket_by` finds column {quoted([column])} already padded, since {node.step.name} "
                    f"follows its pad(), so it cannot tell short rows from long ones. Pass "
                    f"bucket_by={quoted([column + '_length'])} instead."
                )
                return


def warn_of_later_functions(root: Node, column: str) -> None:
    """Warns of a function that may lengthen rows that were measured in the parts of a mix."""
    for node in root.walk():
        if node.redraws and _may_change_any_column(node):
            warn(
                f"`max_tokens` counts column {quoted([column])} as it is before the mix, so batches exceed "
                f"it if {node.step.name} makes rows longer. Apply that to each part of the mix instead."
            )
            return


def warn_of_functions(node: Node, option: str, column: str) -> None:
    """Warns when a stored column can only be had by running a function on all rows first."""
    function = None
    while node.children and node.names is None and not node.freezes:
        if _may_change_any_column(node):
            if not getattr(node.step, "merge", False):
                return
            function = node.step.name
        node = node.child
    if function and column in (node.names or ()):
        warn(
            f"`{option}` needs column {quoted([column])} of every row before the first batch, and {function} "
            "may change it, so that runs on the whole dataset first and again in each epoch. Put "
            ".cache() after it, so that it runs only once."
        )
