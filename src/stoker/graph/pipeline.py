"""Compiles a dataset's tree, once, into the flat program that every task runs."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from stoker.core.keys import Ints
from stoker.graph.chain import Apply, Leaf, Step
from stoker.graph.node import Node, route
from stoker.graph.task import Op, Program
from stoker.plan.passes import Draw
from stoker.protocols.transform import Wanted

#: The parts of a program, in order: reading sources, what else an I/O thread runs, row steps and batch steps.
_SOURCES, _READS, _ROWS, _BATCH = range(4)


@dataclass(frozen=True)
class Pipeline:
    #: Copies of the tree's nodes, narrowed to the columns in use, by number. The root is the last.
    nodes: list[Node]
    program: Program
    #: The stored bytes of a row, as far as metadata tells: those held in windows, and those read by tasks.
    held_row_bytes: float
    direct_row_bytes: float
    reads: bool
    user_code: bool
    #: Whether several workers may share a batch: it takes costly work, and none of that needs it whole.
    splits: bool
    #: Whether stored rows go into batches as they are.
    only_batches: bool

    @property
    def root(self) -> Node:
        return self.nodes[-1]

    @staticmethod
    def of(node: Node, wanted: Wanted = None, frozen_by: str | None = None) -> Pipeline:
        sample = np.linspace(0, len(node) - 1, min(len(node), 509)).astype(np.int64)
        nodes, compiled = _bind(node, wanted, frozen_by)
        held = direct = 0.0
        for number, reached in route(nodes[-1], sample, 0, Draw()).items():
            each, share = nodes[number], len(reached.rows) / max(len(sample), 1)
            direct += share * each.read_bytes()
            if isinstance(each, Leaf) and each.is_held:
                held += share * each.source.bytes_per_row(each.columns)
        ops = [one.op for one in sorted(compiled, key=lambda one: one.part) if one.op]
        starts = [sum(one.part < part for one in compiled if one.op) for part in (_ROWS, _BATCH)]
        sources = {each.number: each.source for each in nodes if isinstance(each, Leaf)}
        return Pipeline(
            nodes,
            Program(ops, starts[0], starts[1], compiled[-1].output, sources),
            held,
            direct,
            reads=any(each.reads for each in nodes),
            user_code=any(op.user_code for op in ops),
            splits={one.part < _BATCH for one in compiled if one.is_costly} == {True},
            only_batches=all(op.step.name == "batching" for op in ops if isinstance(op, Apply)),
        )

    @staticmethod
    def in_order(node: Node) -> Pipeline:
        """Compiles a stream, whose ops stay in the order of its nodes. Its tasks are told which to run."""
        nodes, compiled = _bind(node, None, None)
        ops = [one.op for one in compiled if one.op]
        program, user_code = (
            Program(ops, len(ops), len(ops), compiled[-1].output, {}),
            any(op.user_code for op in ops),
        )
        return Pipeline(
            nodes, program, 0.0, 0.0, reads=True, user_code=user_code, splits=False, only_batches=False
        )

    def will_run_user_code(self) -> bool:
        """Whether a user's function is outside every cache that is full."""
        full = [range(n.first, n.number) for n in self.nodes if n.freezes and not n.is_filling()]
        return any(op.user_code and not any(op.number in each for each in full) for op in self.program.ops)

    def step_name(self, number: int) -> str:
        node = self.nodes[number]
        return node.step.name if isinstance(node, Step) else node.describe()

    def places(self, rows: Ints, numbers: list[int], draw: Draw) -> Iterator[str]:
        """Says for each row of the root where it is stored, as far as it concerns the node of that number."""
        routes = route(self.root, rows, 0, draw, to_sources=True)
        for position, failed in enumerate(map(self.nodes.__getitem__, numbers)):
            places, stack = list[str](), [(failed, failed.step.column if isinstance(failed, Step) else None)]
            while stack:
                node, column = stack.pop()
                stack += reversed(node.origins(column))
                if isinstance(node, Leaf) and (reached := routes.get(node.number)):
                    at = slice(*reached.positions.searchsorted([position, position + 1]))
                    places += map(node.source.place, reached.rows[at].tolist())
            yield " and ".join(dict.fromkeys(places)) or f"row {rows[position]}"

    def release(self) -> None:
        """Closes what reads have left open."""
        for source in self.program.sources.values():
            source.release()


@dataclass
class _Compiled:
    """A bound node, its op if it has one, and what follows from all that lies beneath it."""

    node: Node
    op: Op | None
    children: list[_Compiled]
    part: int = _SOURCES
    is_costly: bool = False
    #: Whether the subtree holds a user's function that may return any column, costly work, or padding.
    traits: set[str] = field(default_factory=set)
    #: The number under which a task holds this node's rows.
    output: int = -1


def _bind(root: Node, wanted: Wanted, frozen_by: str | None) -> tuple[list[Node], list[_Compiled]]:
    # First the columns in use are passed down the tree. Then nodes are copied and numbered, children first.
    visits, stack = [], [(root, wanted, frozen_by)]
    while stack:
        visits.append(visit := stack.pop())
        node, wanted, frozen_by = visit
        needs = zip(node.children, node.needs(wanted), strict=True)
        stack += [(child, need, node.freezes or frozen_by) for child, need in needs]
    compiled: list[_Compiled] = []
    waiting: list[_Compiled] = []
    place = 0
    for node, wanted, frozen_by in reversed(visits):
        children = [waiting.pop() for _ in node.children][::-1]
        node = copy.copy(node)
        node.number, node.children = len(compiled), tuple(child.node for child in children)
        node.first = node.child.first if children else node.number
        waiting.append(one := _Compiled(node, node.bind(wanted), children))
        compiled.append(one)
        _classify(one)
        if isinstance(one.op, Apply):
            one.op.place, one.op.frozen_by = place, frozen_by
        # An unused step keeps its place too, so that selecting other columns changes no draw.
        place += isinstance(node, Step) and (
            node.step.random or node.step.user_code or node.step.keeps_its_number
        )
    _move_ops(compiled)
    return [one.node for one in compiled], compiled


def _classify(one: _Compiled) -> None:
    """Works out an op's flags from its step and those beneath it, and the first part it can run in."""
    node, op = one.node, one.op
    one.traits = traits = set().union(*(child.traits for child in one.children))
    one.part = max([child.part for child in one.children] + [_ROWS if one.children else _SOURCES])
    one.output = one.children[0].output if one.children and op is None else node.number
    if op is None:
        return
    op.number, op.inputs = node.number, tuple(child.output for child in one.children)
    op.untyped, one.is_costly = "function" in traits, node.reads
    if isinstance(op, Apply):
        step = op.step
        sees_padding = op.user_code and "padding" in traits
        op.by_batch = step.batch == "given" or (step.batch == "types" and op.untyped) or sees_padding
        one.part = _BATCH if op.by_batch else one.part
        one.is_costly = step.is_costly
        node.reads = step.stage == "storage" and "costly" not in traits
        traits |= {"function"} if step.user_code and step.writes is None else set()
        traits |= {"costly"} if step.user_code or step.stage == "decode" else set()
        traits |= {"padding"} if step.batch == "pads" else set()


def _move_ops(compiled: list[_Compiled]) -> None:
    """Moves what leads to a read ahead of it, and cheap work after the last costly step to the batch."""
    feeds_read, feeds_costly = set(), set()
    for one in reversed(compiled):
        number, children = one.node.number, [child.node.number for child in one.children]
        if number in feeds_read or (one.node.reads and isinstance(one.op, Apply)):
            one.part = min(one.part, _READS)
            feeds_read.update(children)
        if number in feeds_costly or (one.is_costly and one.part < _BATCH):
            feeds_costly.update(children)
        elif one.children:
            one.part = _BATCH
