"""`stoker.zip`: rows side by side."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from stoker.core.errors import ConfigError, quoted
from stoker.core.keys import Ints, derive, digest
from stoker.graph.node import Binder, Feed, Node, Routes
from stoker.graph.work import Work, Zipped
from stoker.plan.epoch import Draw
from stoker.plan.layout import Layout, side_by_side
from stoker.plan.windows import draw_in_passes
from stoker.protocols.transform import Names, Types, Wanted


class Zip(Node):
    def __init__(self, parts: dict[str, Node], aligned: bool) -> None:
        self.keys, self.children, self.aligned = tuple(parts), tuple(parts.values()), aligned
        if self.length_is_known():
            len(self)

    def _parts(self) -> Iterator[tuple[str, Node]]:
        return zip(self.keys, self.children, strict=True)

    def __len__(self) -> int:
        lengths = [len(child) for child in self.children]
        if self.aligned and min(lengths) != max(lengths):
            sizes = ", ".join(f"{quoted([key])} has {len(child):,}" for key, child in self._parts())
            raise ConfigError(
                f"zip: aligned parts must be equally long, but {sizes} rows. "
                "If their rows need not match, pass aligned=False."
            )
        return min(lengths)

    def describe(self) -> str:
        parts = ", ".join(f"{quoted([key])}: {child.describe()}" for key, child in self._parts())
        return f"zip({{{parts}}}{'' if self.aligned else ', aligned=False'})"

    def layout(self) -> Layout:
        layout = side_by_side([child.layout() for child in self.children])
        own = Layout(np.array([len(self)]), layout.row_bytes, layout.direct)
        return layout if self.aligned else own

    def fingerprint(self) -> str:
        return digest("zip", self.aligned, *(child.fingerprint() for child in self.children))

    def names(self) -> Names:
        parts = [(key, child.names()) for key, child in self._parts()]
        if any(names is None for _, names in parts):
            return None
        return tuple(f"{key}.{name}" for key, names in parts for name in names or ())

    def types(self) -> Types:
        return {f"{key}.{name}": kind for key, child in self._parts() for name, kind in child.types().items()}

    def classes(self) -> Sequence[str] | None:
        known = {tuple(classes) for child in self.children if (classes := child.classes()) is not None}
        return list(known.pop()) if len(known) == 1 else None

    def redraws(self) -> bool:
        return not self.aligned or super().redraws()

    def lanes(self) -> Callable[[Ints, Draw], Ints] | None:
        return None if self.aligned else _one_lane

    def bind(self, binder: Binder, wanted: Wanted, frozen_by: str | None) -> Node:
        children = tuple(child.bind(binder, _inside(key, wanted), frozen_by) for key, child in self._parts())
        return binder.add(self, children=children)

    def route(self, rows: Ints, positions: Ints, draw: Draw, routes: Routes) -> None:
        for part, child in enumerate(self.children):
            if self.aligned or draw.key is None:
                child.route(rows, positions, draw, routes)
                continue
            key, passes = derive(draw.key, "zip", part), np.broadcast_to(draw.epoch, rows.shape)
            drawn = draw_in_passes(child.layout(), draw.window, key, passes, rows)
            child.route(drawn, positions, replace(draw, key=key), routes)

    def load(self, slots: Ints, feed: Feed) -> Work:
        return Zipped(self.keys, tuple(child.load(slots, feed) for child in self.children))

    def places(self, column: str | None, routes: Callable[[Node], int | None]) -> Iterator[str]:
        for key, child in self._parts():
            if column and column.startswith(f"{key}."):
                return child.places(column[len(key) + 1 :], routes)
        return super().places(None, routes)

    def key_parts(self) -> tuple[str, object]:
        return "Zip", self.keys


def _one_lane(rows: Ints, draw: Draw) -> Ints:
    return np.zeros_like(rows)


def _inside(key: str, wanted: Wanted) -> Wanted:
    if wanted is None or key in wanted:
        return None
    return frozenset(name[len(key) + 1 :] for name in wanted if name.startswith(f"{key}."))
