"""`stoker.concat` and `stoker.mix`: each row comes from one of several parts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from stoker.core.errors import ConfigError, quoted
from stoker.core.keys import Ints, digest
from stoker.core.ranges import bounds_of
from stoker.graph.node import Branch, Node
from stoker.graph.task import Op, Task, Workplace
from stoker.plan.interleave import Interleave
from stoker.plan.layout import Layout, drawn, one_after_another
from stoker.plan.passes import Draw, draw_in_passes
from stoker.protocols.transform import Wanted
from stoker.table.table import Table


def _by_part(parts: Ints) -> Iterator[tuple[int, Ints]]:
    order = np.argsort(parts, kind="stable")
    for indices in np.split(order, np.flatnonzero(np.diff(parts[order])) + 1):
        yield int(parts[indices[0]]), indices


class Union(Node):
    def __init__(self, call: str, parts: Sequence[Node]) -> None:
        super().__init__(*parts)
        named = [(index, names) for index, part in enumerate(parts) if (names := part.names) is not None]
        for index, names in named[1:]:
            if set(names) != set(named[0][1]):
                raise ConfigError(
                    f"{call}: part {named[0][0]} has the columns {quoted(named[0][1])}, but part {index} has "
                    f"{quoted(names)}. Make them agree with .select() and .rename()."
                )
        labelled = [list(classes) for part in parts if _has_labels(part) and (classes := part.classes)]
        longest = max(labelled, key=len, default=[])
        for classes in labelled:
            if classes != longest[: len(classes)]:
                raise ConfigError(
                    f"{call}: the parts number their classes differently ({quoted(longest, 4)} against "
                    f"{quoted(classes, 4)}). Open them all with the same classes=[...]."
                )
        self.classes, self.names = longest or None, self.names if len(named) == len(parts) else None
        self.types = {n: kind for n, kind in self.types.items() if all(p.types.get(n) == kind for p in parts)}

    def bind(self, wanted: Wanted) -> Op:
        return Collect([child.foreign and not self.foreign for child in self.children])


@dataclass
class Collect(Op):
    """Hands on the parts' tables side by side. They are merged once a step needs that."""

    #: Which parts are torch-style datasets among other data. Their dicts become columns like the others'.
    converts: list[bool]

    def run(self, task: Task, worker: Workplace) -> list[Table]:
        asker = "A concat or mix of from_dataset() with other data"
        return [
            Table(table.named_columns(asker, strict=task.strict), table.slots) if converts else table
            for node, converts in zip(self.inputs, self.converts, strict=True)
            for table in task.tables.get(node, ())
        ]


def _has_labels(node: Node) -> bool:
    return "label" in (node.names or ())


def _epochs(draw: Draw, indices: Ints) -> int | Ints:
    return draw.epoch if isinstance(draw.epoch, int) else draw.epoch[indices]


class Concat(Union):
    def __init__(self, parts: Sequence[Node]) -> None:
        super().__init__("concat", parts)

    def _describe(self, *children: str) -> str:
        return f"concat([{', '.join(children)}])"

    def _layout(self) -> Layout:
        self._known["bounds"] = bounds_of(np.array([len(child) for child in self.children]))
        return one_after_another([child.layout() for child in self.children])

    def _fingerprint(self) -> str:
        return digest("concat", *(child.fingerprint() for child in self.children))

    def key_parts(self) -> tuple[str, object]:
        return "Concat", None

    def lanes(self, rows: Ints, draw: Draw) -> None:
        return None

    def branches(self, rows: Ints, draw: Draw) -> Iterator[Branch]:
        bounds = self._known["bounds"]
        for part, indices in _by_part(np.searchsorted(bounds, rows, side="right") - 1):
            inner = draw.of_part(_epochs(draw, indices), "concat", part)
            yield Branch(self.children[part], indices, rows[indices] - bounds[part], inner)


class Mix(Union):
    """A part's draws run on from epoch to epoch, through one shuffled pass over its rows after another."""

    def __init__(self, parts: Sequence[Node], weights: Sequence[float], length: int | None) -> None:
        super().__init__("mix", parts)
        self._interleave, self._asked, self.redraws = Interleave(weights), length, True
        self._check_now()

    def _describe(self, *children: str) -> str:
        return f"mix([{', '.join(children)}], [{', '.join(f'{w:.3g}' for w in self._interleave.weights)}])"

    def _layout(self) -> Layout:
        parts = list(zip((child.layout() for child in self.children), self._interleave.weights, strict=True))
        for part, (layout, weight) in enumerate(parts):
            if weight and not layout.rows:
                raise ConfigError(f"mix: part {part} has no rows. Leave it out, or give it the weight 0.")
        length = self._asked or self._interleave.length_until_one_is_used(list(map(len, self.children)))
        row_bytes = sum(layout.row_bytes * weight for layout, weight in parts if not layout.direct)
        return drawn(length, row_bytes, direct=all(layout.direct for layout, _ in parts))

    def _fingerprint(self) -> str:
        return digest("mix", self._interleave.weights, len(self), *(c.fingerprint() for c in self.children))

    def key_parts(self) -> tuple[str, object]:
        return "Mix", None

    def drawn_parts(self) -> list[Node]:
        return [part for part, weight in zip(self.children, self._interleave.weights, strict=True) if weight]

    @property
    def weights(self) -> list[float]:
        return self._interleave.weights

    def _draws(self, rows: Ints, draw: Draw) -> Iterator[tuple[int, Ints, Ints, Ints, Ints]]:
        """Yields for each part in use its index, and which of `rows` it gives.

        With them come those rows' passes, their places in the passes, and their places in the epoch.
        """
        parts, before = self._interleave.locate(rows)
        counts = self._interleave.counts(len(self))
        for part, indices in _by_part(parts):
            ever = _epochs(draw, indices) * counts[part] + (in_epoch := before[indices])
            yield part, indices, *np.divmod(ever, len(self.children[part])), in_epoch

    def lanes(self, rows: Ints, draw: Draw) -> Ints:
        lanes = np.empty_like(rows)
        for part, indices, passes, *_ in self._draws(rows, draw):
            lanes[indices] = passes * len(self.children) + part
        return lanes

    def branches(self, rows: Ints, draw: Draw) -> Iterator[Branch]:
        counts = self._interleave.counts(len(self))
        for part, indices, passes, places, in_epoch in self._draws(rows, draw):
            child, inner = self.children[part], draw.of_part(passes, "mix", part, self.weights[part])
            if draw.key is not None and not has_lanes(child):
                places = draw_in_passes(child.layout(), inner, places, places - in_epoch, counts[part])
            yield Branch(child, indices, places, inner.for_any_ranks(counts[part]))


def has_lanes(node: Node) -> bool:
    """Whether it draws and shuffles its own rows, as a mix does. See `Node.lanes`."""
    return node.lanes(np.zeros(1, np.int64), Draw()) is not None


def shuffled_parts(root: Node) -> Iterator[tuple[Node, float]]:
    """Yields each subtree of blocks that is shuffled as one, with the share of a batch that it gives."""
    stack = [(root, 1.0)]
    while stack:
        node, share = stack.pop()
        if has_lanes(node):
            weights = node.weights if isinstance(node, Mix) else [1] * len(node.children)
            stack += [(part, share * w) for part, w in zip(node.children, weights, strict=True) if w]
        elif not node.layout().direct:
            yield node, share
