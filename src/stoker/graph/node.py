"""The Node protocol, and what nodes are given while they are bound, routed and loaded.

A dataset's tree is first *bound*: copied, numbered, and narrowed to the columns in use. Some thousands of
planned rows at a time are then *routed* down to the sources. A task *loads* its part of those into `Work`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from stoker.core.keys import Ints
from stoker.graph.work import Program, Work
from stoker.plan.epoch import Draw
from stoker.plan.layout import Layout
from stoker.protocols.transform import Names, Types, Wanted

T = TypeVar("T")
N = TypeVar("N", bound="Node")


class Lazy(Generic[T]):
    """A value that is computed when first needed, and shared by all copies of a node."""

    def __init__(self, compute: Callable[[], T]) -> None:
        self._compute = compute
        self._value: list[T] = []

    def get(self) -> T:
        if not self._value:
            self._value = [self._compute()]
        return self._value[0]

    @property
    def known(self) -> bool:
        return bool(self._value)


@dataclass(frozen=True)
class Route:
    """What routing noted at one node: a value for each position that reached it."""

    positions: Ints
    values: Ints


Routes = dict[int, Route]


class Feed(Protocol):
    """A task's view of the routed rows. A slot is one of the task's rows."""

    def values(self, node: Node, slots: Ints) -> Ints:
        """What `node` noted for these rows."""

    def held(self, node: Node, slots: Ints) -> Work:
        """These rows of a source whose blocks were read ahead."""

    def now(self, work: Work) -> Work:
        """Runs `work` on this I/O thread, unless workers do their own reading."""


@dataclass
class Binder:
    program: Program = field(default_factory=Program)
    nodes: list[Node] = field(default_factory=list)
    #: Counts the steps that may draw random numbers.
    places: int = 0

    def add(self, node: N, **changes: Any) -> N:
        """A numbered copy of `node`, which keeps what that has already worked out."""
        bound = object.__new__(type(node))
        vars(bound).update(vars(node), number=len(self.nodes), **changes)
        self.nodes.append(bound)
        return bound


class Node(ABC):
    children: tuple[Node, ...] = ()
    #: Its index among the nodes of a bound tree.
    number: int = -1
    #: Whether loading it waits for storage.
    reads: bool = False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def describe(self) -> str:
        """The calls that made it."""

    @abstractmethod
    def layout(self) -> Layout: ...

    @abstractmethod
    def fingerprint(self) -> str:
        """Names the stored rows and their numbering, but not the steps, which may change at a resume."""

    @abstractmethod
    def key_parts(self) -> tuple[str, object]:
        """Returns the name and the settings that `cache()` hashes of this node. They are a stored format."""

    @abstractmethod
    def names(self) -> Names: ...

    @abstractmethod
    def types(self) -> Types: ...

    @abstractmethod
    def classes(self) -> Sequence[str] | None: ...

    @abstractmethod
    def bind(self, binder: Binder, wanted: Wanted, frozen_by: str | None) -> Node: ...

    @abstractmethod
    def route(self, rows: Ints, positions: Ints, draw: Draw, routes: Routes) -> None:
        """Sends its rows, which stand at ascending `positions` of the plan, down to the sources."""

    @abstractmethod
    def load(self, slots: Ints, feed: Feed) -> Work: ...

    def length_is_known(self) -> bool:
        """Whether `len` answers without reading."""
        return all(child.length_is_known() for child in self.children)

    def redraws(self) -> bool:
        """Whether a row number stands for other stored rows in other epochs."""
        return any(child.redraws() for child in self.children)

    def lanes(self) -> Callable[[Ints, Draw], Ints] | None:
        """See `Recipe.lanes`."""
        return None

    def is_foreign(self) -> bool:
        """Whether its rows are a torch-style dataset's items. See `Items.foreign`."""
        return False

    def is_filling(self) -> bool:
        """Whether tasks under way change what later ones must do, so that epochs should not overlap."""
        return False

    def read_bytes(self) -> float:
        """The size of a row that it reads itself, and not through a source."""
        return 0.0

    def release(self) -> None:  # noqa: B027
        """Closes what a run has left open."""

    def walk(self) -> Iterator[Node]:
        for child in self.children:
            yield from child.walk()
        yield self

    def places(self, column: str | None, routes: Callable[[Node], int | None]) -> Iterator[str]:
        """Where a row is stored, given what each node noted for it."""
        for child in self.children:
            yield from child.places(column, routes)


class Wrapper(Node):
    """A node with one child, which it is like in whatever it does not override."""

    def __init__(self, child: Node) -> None:
        self.children = (child,)

    @property
    def child(self) -> Node:
        return self.children[0]

    def __len__(self) -> int:
        return len(self.child)

    def layout(self) -> Layout:
        return self.child.layout()

    def fingerprint(self) -> str:
        return self.child.fingerprint()

    def names(self) -> Names:
        return self.child.names()

    def types(self) -> Types:
        return self.child.types()

    def classes(self) -> Sequence[str] | None:
        return self.child.classes()

    def lanes(self) -> Callable[[Ints, Draw], Ints] | None:
        return self.child.lanes()

    def is_foreign(self) -> bool:
        return self.child.is_foreign()

    def bind(self, binder: Binder, wanted: Wanted, frozen_by: str | None) -> Node:
        return binder.add(self, children=(self.child.bind(binder, wanted, frozen_by),))

    def route(self, rows: Ints, positions: Ints, draw: Draw, routes: Routes) -> None:
        self.child.route(rows, positions, draw, routes)

    def load(self, slots: Ints, feed: Feed) -> Work:
        return self.child.load(slots, feed)
