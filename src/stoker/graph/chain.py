"""The nodes of a plain pipeline: a source, steps, and a row index."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import pyarrow as pa

from stoker.core.errors import ConfigError, quoted
from stoker.core.keys import Ints
from stoker.graph.node import Binder, Feed, Node, Route, Routes, Wrapper
from stoker.graph.work import Added, Applied, BoundStep, Loaded, Read, Rows, Work, applied_to_parts
from stoker.plan.epoch import Draw
from stoker.plan.layout import Layout
from stoker.protocols.items import RowTransform
from stoker.protocols.source import Source
from stoker.protocols.transform import Names, Transform, Types, Wanted, is_wanted


class Leaf(Node):
    def __init__(self, source: Source) -> None:
        self.source = source
        #: The columns to read.
        self.columns = tuple(source.schema.names)
        self._layout = Layout(source.blocks, source.row_bytes, source.direct)

    def __len__(self) -> int:
        return self._layout.rows

    def describe(self) -> str:
        return self.source.name

    def layout(self) -> Layout:
        return self._layout

    def fingerprint(self) -> str:
        return self.source.fingerprint

    def names(self) -> Names:
        return tuple(self.source.schema.names)

    def types(self) -> Types:
        return {field.name: field.type for field in self.source.schema if not pa.types.is_null(field.type)}

    def classes(self) -> Sequence[str] | None:
        return self.source.classes

    @property
    def is_held(self) -> bool:
        """Whether its blocks are read ahead of the tasks and held for them."""
        return bool(self.columns) and not self.source.direct

    def bind(self, binder: Binder, wanted: Wanted, frozen_by: str | None) -> Node:
        columns = tuple(name for name in self.columns if is_wanted(name, wanted))
        leaf = binder.add(self, columns=columns, reads=bool(columns) and self.source.direct)
        binder.program.sources[leaf.number] = self.source
        return leaf

    def route(self, rows: Ints, positions: Ints, draw: Draw, routes: Routes) -> None:
        routes[self.number] = Route(positions, rows)

    def load(self, slots: Ints, feed: Feed) -> Work:
        if self.is_held:
            return feed.held(self, slots)
        if not self.columns:
            return Loaded(Rows({}, slots))
        return feed.now(Read(self.number, feed.values(self, slots), self.columns, slots))

    def release(self) -> None:
        self.source.release()

    def places(self, column: str | None, routes: Callable[[Node], int | None]) -> Iterator[str]:
        if (row := routes(self)) is not None:
            yield self.source.place(row)

    def key_parts(self) -> tuple[str, object]:
        types = [(field.name, str(field.type)) for field in self.source.schema]
        return "Leaf", (self.source.cache_key(), types)


class Step(Wrapper):
    #: Whether it can run on each part of a concat or mix by itself. Set when it is bound.
    _by_part = False

    def __init__(self, child: Node, step: Transform) -> None:
        super().__init__(child)
        self.step = step
        self._names = step.names_after(child.names())

    def describe(self) -> str:
        return f"{self.child.describe()}.{self.step.name}"

    def names(self) -> Names:
        return self._names

    def types(self) -> Types:
        return self.step.types_after(self.child.types())

    def is_foreign(self) -> bool:
        return isinstance(self.step, RowTransform) and (self.step.makes_foreign_rows or super().is_foreign())

    def bind(self, binder: Binder, wanted: Wanted, frozen_by: str | None) -> Node:
        step = self.step.narrowed(wanted)
        unused = step.writes is not None and not any(is_wanted(name, wanted) for name in step.writes)
        child = self.child.bind(binder, wanted if unused else step.needs(wanted), frozen_by)
        place = binder.places
        binder.places += step.random or step.user_code
        if unused:
            return child
        light = not any(_is_heavy(node) for node in child.walk())
        node = binder.add(self, children=(child,), step=step, reads=light and step.stage == "storage")
        before = [each.step for each in self.child.walk() if isinstance(each, Step)]
        node._by_part = isinstance(step, RowTransform) and not any(each.pads_to_batch for each in before)
        untyped = any(each.user_code and each.writes is None for each in before)
        binder.program.steps[node.number] = BoundStep(step, place, frozen_by, step.follows_types and untyped)
        return node

    def load(self, slots: Ints, feed: Feed) -> Work:
        work = self.child.load(slots, feed)
        work = applied_to_parts(self.number, work) if self._by_part else Applied(self.number, (work,))
        return feed.now(work) if self.reads else work

    def key_parts(self) -> tuple[str, object]:
        return "Step", None


def _is_heavy(node: Node) -> bool:
    return isinstance(node, Step) and (node.step.user_code or node.step.stage == "decode")


def refuse_random(node: Node, asker: str) -> None:
    """`asker` keeps what it sees of a row for all epochs."""
    if node.redraws():
        raise ConfigError(
            f"{asker} cannot follow a mix or an unaligned zip, whose rows change from epoch to epoch. "
            "Call it on the parts."
        )
    for other in node.walk():
        if isinstance(other, Step) and other.step.random:
            raise ConfigError(
                f"{asker} cannot follow the random step {other.step.name}, since it would keep one epoch's "
                f"draws for good. Move the random step after {asker}."
            )


class Numbered(Wrapper):
    def __init__(self, child: Node, name: str) -> None:
        super().__init__(child)
        if not isinstance(name, str) or not name or name in (child.names() or ()):
            raise ConfigError(
                f"with_row_index: {quoted([name])} cannot name a new column. Pass another name."
            )
        self.name = name

    def describe(self) -> str:
        return f"{self.child.describe()}.with_row_index({quoted([self.name])})"

    def names(self) -> Names:
        before = self.child.names()
        return None if before is None else (*before, self.name)

    def types(self) -> Types:
        return {**self.child.types(), self.name: pa.int64()}

    def is_foreign(self) -> bool:
        return False

    def bind(self, binder: Binder, wanted: Wanted, frozen_by: str | None) -> Node:
        if is_wanted(self.name, wanted):
            return super().bind(binder, wanted, frozen_by)
        return self.child.bind(binder, wanted, frozen_by)

    def route(self, rows: Ints, positions: Ints, draw: Draw, routes: Routes) -> None:
        routes[self.number] = Route(positions, rows)
        super().route(rows, positions, draw, routes)

    def load(self, slots: Ints, feed: Feed) -> Work:
        return Added(self.name, feed.values(self, slots), slots, (self.child.load(slots, feed),))

    def key_parts(self) -> tuple[str, object]:
        return "Numbered", self.name
