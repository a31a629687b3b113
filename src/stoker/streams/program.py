"""Compiles a stream's tree into one program, and says which of its ops run on what.

Steps that follow a mix or a concat are moved into each of its parts, so that every part is a plain chain and
its windows depend on no other. Only the last steps that need a whole batch stay behind.
"""

from __future__ import annotations

import copy
from dataclasses import dataclass, field

import numpy as np

from stoker.core.keys import digest
from stoker.graph.chain import Step
from stoker.graph.node import Node
from stoker.graph.pipeline import Pipeline
from stoker.protocols.inputs import Inputs, Reader, Visit
from stoker.protocols.transform import Transform
from stoker.streams.nodes import InputNode, Joined, Taken
from stoker.streams.steps import Filter, Regroup, step_of


@dataclass(frozen=True)
class Part:
    """Some inputs and their chain of steps, as ranges of the program's ops."""

    node: InputNode | Taken
    inputs: Inputs
    #: The ops that run on each block; then on the whole window; and then, after the shuffle, on any rows.
    on_blocks: range
    on_window: range
    on_rows: range
    #: For `take`: the stream whose first rows are the inputs.
    inner: Tree | None = None


@dataclass
class Tree:
    """A stream's parts, mixes and concats, each in the order in which a state lists them."""

    root: Node
    parts: list[Part] = field(default_factory=list)
    joins: list[Joined] = field(default_factory=list)


@dataclass(frozen=True)
class StreamProgram:
    pipeline: Pipeline
    tree: Tree
    on_batches: range


def compile_stream(node: Node, last: Transform | None, screen: Transform | None) -> StreamProgram:
    """`last` ends every batch. `screen` finds the rows that it would fail, while others can take their place.

    Without `last` there are no batches, and all steps go into the parts.
    """
    if last is None:
        pipeline = Pipeline.in_order(_distributed(node, []))
        return StreamProgram(pipeline, _tree(pipeline, pipeline.root), range(0))
    as_written = Pipeline.in_order(Step(node, last))
    by_batch = {op.number for op in as_written.program.ops if op.by_batch}
    bound, own, rest = as_written.root.child, node, node
    while isinstance(own, Step) and not isinstance(own.step, Regroup | Filter):
        if bound.number in by_batch or own.step.batch == "pads":
            rest = own.child
        bound, own = bound.child, own.child
    tail = [step.step for step in _chain(node, rest)]
    node = _distributed(rest, [screen] if screen and not tail else [])
    for step in (*tail, last):
        node = Step(node, step)
    pipeline = Pipeline.in_order(node)
    top = pipeline.nodes[-len(tail) - 2]
    return StreamProgram(pipeline, _tree(pipeline, top), _ops(pipeline, top, pipeline.root))


def _chain(node: Node, base: Node | None = None) -> list[Step]:
    """Returns the steps that lead to `node`, in order, from `base` or the nearest node that is no step."""
    steps = []
    while isinstance(node, Step) and node is not base:
        steps.append(node)
        node = node.child
    return steps[::-1]


def base_of(node: Node) -> Node:
    """Returns the nearest node at or beneath `node` that is no step."""
    return steps[0].child if (steps := _chain(node)) else node


def with_steps_of(node: Node, base: Node) -> Node:
    """Returns the last steps of `node` on top of another base, whose columns are the same."""
    for step in _chain(node):
        (step := copy.copy(step)).children = (base,)
        step.redraws, step._known, base = True, {}, step
    return base


def _distributed(node: Node, later: list[Transform]) -> Node:
    steps, base = [*(step.step for step in _chain(node)), *later], copy.copy(base_of(node))
    is_joined = isinstance(base, Joined)
    base.children = tuple(_distributed(child, steps if is_joined else []) for child in base.children)
    for step in () if is_joined else steps:
        base = Step(base, step)
    return base


def _ops(pipeline: Pipeline, after: Node, last: Node) -> range:
    numbers = np.array([op.number for op in pipeline.program.ops])
    return range(*numbers.searchsorted([after.number, last.number], "right").tolist())


def _tree(pipeline: Pipeline, root: Node) -> Tree:
    tree, stack = Tree(root), [root]
    while stack:
        if isinstance(node := stack.pop(), Joined):
            tree.joins.append(node)
            stack += reversed(node.children)
        else:
            tree.parts.append(_part(pipeline, node))
    return tree


def _part(pipeline: Pipeline, node: Node) -> Part:
    base = base_of(node)
    assert isinstance(base, InputNode | Taken)
    ops = _ops(pipeline, base, node)
    regroups = {at: step for at in ops if isinstance(step := step_of(pipeline.program.ops[at]), Regroup)}
    shuffle = max(regroups, default=ops.start - 1) + 1
    window = min((at for at, step in regroups.items() if step.takes_a_window), default=shuffle)
    ranges = range(ops.start, window), range(window, shuffle), range(shuffle, ops.stop)
    if isinstance(base, InputNode):
        return Part(base, base.inputs, *ranges)
    inner = _tree(pipeline, base.child)
    return Part(base, _FirstRows(base, inner), *ranges, inner)


class _FirstRows(Inputs):
    """Describes the rows of a `take`. It takes a running stream to read them, so `cursors` does that."""

    row_size, row_bytes, seeks = 1.0, None, np.zeros(1, bool)

    def __init__(self, node: Taken, inner: Tree) -> None:
        self.name, self.sizes = node.describe(), np.array([node.count])
        weights = [join.interleave and join.interleave.weights for join in inner.joins]
        self.fingerprint = digest(node.count, weights, [part.inputs.fingerprint for part in inner.parts])
        self.divides_itself = any(part.inputs.divides_itself for part in inner.parts)
        self.is_shared = not self.divides_itself

    def open(self, file: int, visit: Visit) -> Reader:
        raise NotImplementedError
