"""The Node protocol. A dataset is a tree of nodes, and each node maps its row numbers to its children's."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from stoker.core.clock import Timing
from stoker.core.keys import Ints
from stoker.graph.task import Op, Task
from stoker.plan.layout import Layout
from stoker.plan.passes import Draw
from stoker.protocols.transform import Names, Types, Wanted
from stoker.table.table import Table

T = TypeVar("T")
Mask = NDArray[np.bool_]
#: The only column of a table that holds row numbers, for an op to read or to add.
ROW = "row"


class RowsMoved(Exception):
    """`Node.load` no longer has rows that the node had said it `answers`, so they must be routed again."""


class Branch(NamedTuple):
    """Some of a node's rows, as one of its children numbers them."""

    child: Node
    #: Which of the node's rows they are.
    indices: Ints | slice
    rows: Ints
    draw: Draw


class Node(ABC):
    """No pass over a tree is recursive, since one that is built in a loop may be thousands of nodes deep."""

    #: The names and the stored types of its columns, as far as they are known, and what `label` numbers.
    names: Names
    types: Types
    classes: Sequence[str] | None
    #: Whether its rows are a torch-style dataset's items. See `PythonRows.foreign`.
    foreign = False
    #: Whether its length takes a pass over the data, and the call, such as "cache()", that keeps its rows.
    scans = False
    freezes: str | None = None
    # `bind` sets the rest, on a copy. The nodes of its subtree are numbered from `first` to `number`.
    first = number = -1
    #: Whether it has something to `load` into a task, and whether making its rows waits for storage.
    loads = reads = False

    def __init__(self, *children: Node) -> None:
        """A node starts out like its first child."""
        self.children = children
        #: Whether a row number stands for other stored rows in other epochs.
        self.redraws: bool = any(child.redraws for child in children)
        #: What has been worked out when it was first needed. All copies of the node share it.
        self._known: dict[str, Any] = {}
        if children:
            self.names, self.types, self.classes = children[0].names, children[0].types, children[0].classes
            self.foreign = all(child.foreign for child in children)

    @property
    def child(self) -> Node:
        return self.children[0]

    def __len__(self) -> int:
        return self.layout().rows

    def layout(self) -> Layout:
        if "layout" not in self._known:
            for node in self.walk(lambda node: "layout" in node._known):
                node._before_layout()
        return self._work_out("layout", lambda node: node._layout())

    def fingerprint(self) -> str:
        """Names the stored rows and their numbering, but not the steps, which may change at a resume."""
        return self._work_out("fingerprint", lambda node: node._fingerprint())

    def describe(self) -> str:
        """Returns the calls that made it."""
        texts: list[str] = []
        for node in self.walk():
            first = len(texts) - len(node.children)
            texts[first:] = [node._describe(*texts[first:])]
        return texts[0]

    def length_is_known(self) -> bool:
        """Whether `len` answers without reading."""
        return not any(node.scans for node in self.walk(lambda node: "layout" in node._known))

    def walk(self, skip: Callable[[Node], bool] = lambda node: False) -> Iterator[Node]:
        """Yields the nodes of the tree, each after its children, without the subtrees to `skip`."""
        nodes, stack = [], [self]
        while stack:
            if not skip(node := stack.pop()):
                nodes.append(node)
                stack += node.children
        return reversed(nodes)

    def _work_out(self, fact: str, compute: Callable[[Node], T]) -> T:
        if fact not in self._known:
            for node in self.walk(lambda node: fact in node._known):
                if fact not in node._known:
                    node._known[fact] = compute(node)
        return self._known[fact]

    def _check_now(self) -> None:
        """Refuses bad arguments when the node is made, unless that would take a pass over the data."""
        if self.length_is_known():
            self.layout()

    def _before_layout(self) -> None:  # noqa: B027
        """Is called on all nodes that are about to be laid out, children first, so they may share work."""

    def _layout(self) -> Layout:
        return self.child.layout()

    def _fingerprint(self) -> str:
        return self.child.fingerprint()

    @abstractmethod
    def _describe(self, *children: str) -> str: ...

    @abstractmethod
    def key_parts(self) -> tuple[str, object]:
        """Returns the name and the settings that `cache()` hashes of this node. They are a stored format."""

    def needs(self, wanted: Wanted) -> list[Wanted]:
        """Returns the columns of each child that it takes to produce `wanted`."""
        return [wanted] * len(self.children)

    def bind(self, wanted: Wanted) -> Op | None:
        """Narrows a copy of the node to the columns in use. Returns the op that makes its rows, if any."""
        return None

    def branches(self, rows: Ints, draw: Draw) -> Iterator[Branch]:
        """Says which rows of which children some of its rows are made of."""
        return (Branch(child, slice(None), rows, draw) for child in self.children)

    def answers(self, rows: Ints) -> Mask | None:
        """Says which rows it will `load` by itself, so that its children need not make them."""
        return None

    def load(self, task: Task, rows: Ints, slots: Ints, answered: Mask, timings: list[Timing]) -> None:
        """Gives a task what this node's op needs for the rows at `slots`."""
        task.keep(self.number, [Table({ROW: rows}, slots)])

    def lanes(self, rows: Ints, draw: Draw) -> Ints | None:
        """Of a node that draws its own rows: a number for each, equal for those that may trade places."""
        if not self.redraws or len(self.children) > 1:
            return None
        [(child, _, rows, draw)] = self.branches(rows, draw)
        return child.lanes(rows, draw)

    def origins(self, column: str | None) -> list[tuple[Node, str | None]]:
        """Returns the children that a column may come from, with its name there."""
        return [(child, column) for child in self.children]

    def is_filling(self) -> bool:
        """Whether tasks under way change what later ones must do, so that epochs should not overlap."""
        return False

    def read_bytes(self) -> float:
        """Returns the size of a row that tasks read here, as far as metadata tells."""
        return 0.0


class Route(NamedTuple):
    """The rows that reached one node, and their ascending positions in the plan."""

    positions: Ints
    rows: Ints
    answered: Mask | None = None


def route(root: Node, rows: Ints, start: int, draw: Draw, *, to_sources: bool = False) -> dict[int, Route]:
    """Sends the rows from position `start` down a bound tree. Returns what reached each node that loads.

    With `to_sources`, even the rows that a node answers itself go on down, to learn where they are stored.
    """
    routes, stack = {}, [(root, rows, np.arange(start, start + len(rows)), draw)]
    while stack:
        node, rows, positions, draw = stack.pop()
        answered = None if to_sources else node.answers(rows)
        if node.loads:
            routes[node.number] = Route(positions, rows, answered)
        if answered is not None:
            rows, positions, draw = rows[~answered], positions[~answered], Draw()
        if len(rows):
            stack += [(b.child, b.rows, positions[b.indices], b.draw) for b in node.branches(rows, draw)]
    return dict(reversed(routes.items()))
