"""`stoker.concat` and `stoker.mix`: each row comes from one of several parts."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from stoker.core.errors import ConfigError, quoted
from stoker.core.keys import Ints, derive, digest
from stoker.core.ranges import bounds_of
from stoker.graph.node import Binder, Feed, Lazy, Node, Route, Routes
from stoker.graph.work import AsColumns, Merged, Work
from stoker.plan.epoch import Draw
from stoker.plan.interleave import Interleave
from stoker.plan.layout import Layout, one_after_another
from stoker.plan.windows import draw_in_passes
from stoker.protocols.transform import Names, Types, Wanted


def _by_part(parts: Ints) -> Iterator[tuple[int, Ints]]:
    order = np.argsort(parts, kind="stable")
    for indices in np.split(order, np.flatnonzero(np.diff(parts[order])) + 1):
        yield int(parts[indices[0]]), indices


class Union(Node):
    def __init__(self, call: str, parts: Sequence[Node]) -> None:
        self.children = tuple(parts)
        named = [(index, names) for index, part in enumerate(parts) if (names := part.names()) is not None]
        for index, names in named[1:]:
            if set(names) != set(named[0][1]):
                raise ConfigError(
                    f"{call}: part {named[0][0]} has the columns {quoted(named[0][1])}, but part {index} has "
                    f"{quoted(names)}. Make them agree with .select() and .rename()."
                )
        labelled = [list(classes) for part in parts if _has_labels(part) and (classes := part.classes())]
        longest = max(labelled, key=len, default=[])
        for classes in labelled:
            if classes != longest[: len(classes)]:
                raise ConfigError(
                    f"{call}: the parts number their classes differently ({quoted(longest, 4)} against "
                    f"{quoted(classes, 4)}). Open them all with the same classes=[...]."
                )
        self._classes = longest or None
        self._foreign = [part.is_foreign() for part in parts]

    def is_foreign(self) -> bool:
        return all(self._foreign)

    def names(self) -> Names:
        names = [child.names() for child in self.children]
        return None if None in names else names[0]

    def types(self) -> Types:
        first, *others = (child.types() for child in self.children)
        return {name: kind for name, kind in first.items() if all(o.get(name) == kind for o in others)}

    def classes(self) -> Sequence[str] | None:
        return self._classes

    def bind(self, binder: Binder, wanted: Wanted, frozen_by: str | None) -> Node:
        return binder.add(self, children=tuple(c.bind(binder, wanted, frozen_by) for c in self.children))

    @abstractmethod
    def branches(self, rows: Ints, draw: Draw) -> Iterator[tuple[int, Ints, Ints, Draw]]:
        """For each part in use: its index, which of `rows` it gives, its numbers for them, and its draw."""

    def route(self, rows: Ints, positions: Ints, draw: Draw, routes: Routes) -> None:
        parts = np.empty_like(rows)
        for part, indices, part_rows, part_draw in self.branches(rows, draw):
            parts[indices] = part
            self.children[part].route(part_rows, positions[indices], part_draw, routes)
        routes[self.number] = Route(positions, parts)

    def load(self, slots: Ints, feed: Feed) -> Work:
        parts = _by_part(feed.values(self, slots))
        return Merged(tuple(self._load_part(part, slots[indices], feed) for part, indices in parts))

    def _load_part(self, part: int, slots: Ints, feed: Feed) -> Work:
        work = self.children[part].load(slots, feed)
        return AsColumns((work,)) if self._foreign[part] and not self.is_foreign() else work


def _has_labels(node: Node) -> bool:
    return "label" in (node.names() or ())


def _epochs(draw: Draw, indices: Ints) -> int | Ints:
    return draw.epoch if isinstance(draw.epoch, int) else draw.epoch[indices]


class Concat(Union):
    def __init__(self, parts: Sequence[Node]) -> None:
        super().__init__("concat", parts)
        self._bounds = Lazy(self._measure)

    def _measure(self) -> Ints:
        return bounds_of(np.array([len(child) for child in self.children]))

    def __len__(self) -> int:
        return int(self._bounds.get()[-1])

    def describe(self) -> str:
        return f"concat([{', '.join(child.describe() for child in self.children)}])"

    def layout(self) -> Layout:
        return one_after_another([child.layout() for child in self.children])

    def fingerprint(self) -> str:
        return digest("concat", *(child.fingerprint() for child in self.children))

    def branches(self, rows: Ints, draw: Draw) -> Iterator[tuple[int, Ints, Ints, Draw]]:
        bounds = self._bounds.get()
        for part, indices in _by_part(np.searchsorted(bounds, rows, side="right") - 1):
            key = None if draw.key is None else derive(draw.key, "concat", part)
            yield part, indices, rows[indices] - bounds[part], Draw(_epochs(draw, indices), key, draw.window)

    def key_parts(self) -> tuple[str, object]:
        return "Concat", None


class Mix(Union):
    """A part's draws run on from epoch to epoch, through one shuffled pass over its rows after another."""

    def __init__(self, parts: Sequence[Node], weights: Sequence[float], length: int | None) -> None:
        super().__init__("mix", parts)
        self._interleave, self._asked = Interleave(weights), length
        self._length = Lazy(self._measure)
        if self.length_is_known():
            len(self)

    def _measure(self) -> int:
        sizes = [len(child) for child in self.children]
        for part, (size, weight) in enumerate(zip(sizes, self._interleave.weights, strict=True)):
            if weight and not size:
                raise ConfigError(f"mix: part {part} has no rows. Leave it out, or give it the weight 0.")
        return self._asked or self._interleave.length_until_one_is_used(sizes)

    def __len__(self) -> int:
        return self._length.get()

    def describe(self) -> str:
        weights = ", ".join(f"{weight:.3g}" for weight in self._interleave.weights)
        return f"mix([{', '.join(child.describe() for child in self.children)}], [{weights}])"

    def layout(self) -> Layout:
        parts = list(zip((child.layout() for child in self.children), self._interleave.weights, strict=True))
        row_bytes = sum(layout.row_bytes * weight for layout, weight in parts if not layout.direct)
        return Layout(np.array([len(self)]), row_bytes, all(layout.direct for layout, _ in parts))

    def fingerprint(self) -> str:
        parts = (child.fingerprint() for child in self.children)
        return digest("mix", self._interleave.weights, len(self), *parts)

    def redraws(self) -> bool:
        return True

    def drawn_parts(self) -> list[Node]:
        return [part for part, weight in zip(self.children, self._interleave.weights, strict=True) if weight]

    def _draws(self, rows: Ints, draw: Draw) -> Iterator[tuple[int, Ints, Ints, Ints]]:
        """For each part in use: its index, which of `rows` it gives, their passes, and where in those."""
        parts, before = self._interleave.locate(rows)
        counts = self._interleave.counts(len(self))
        for part, indices in _by_part(parts):
            drawn = _epochs(draw, indices) * counts[part] + before[indices]
            yield part, indices, *np.divmod(drawn, len(self.children[part]))

    def lanes(self) -> Callable[[Ints, Draw], Ints] | None:
        return self._lanes

    def _lanes(self, rows: Ints, draw: Draw) -> Ints:
        lanes = np.empty_like(rows)
        for part, indices, passes, _ in self._draws(rows, draw):
            lanes[indices] = passes * len(self.children) + part
        return lanes

    def branches(self, rows: Ints, draw: Draw) -> Iterator[tuple[int, Ints, Ints, Draw]]:
        for part, indices, passes, places in self._draws(rows, draw):
            child, inner = self.children[part], replace(draw, epoch=passes)
            if draw.key is not None:
                key, window = derive(draw.key, "mix", part), int(draw.window * self._interleave.weights[part])
                inner = Draw(passes, key, max(window, 1))
                if child.lanes() is None:
                    places = draw_in_passes(child.layout(), inner.window, key, passes, places)
            yield part, indices, places, inner

    def key_parts(self) -> tuple[str, object]:
        return "Mix", None
