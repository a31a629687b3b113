"""`stoker.zip`: rows side by side."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np

from stoker.core.errors import ConfigError, quoted
from stoker.core.keys import Ints, digest
from stoker.graph.node import Branch, Node
from stoker.graph.task import Op, Task, Workplace
from stoker.plan.layout import Layout, drawn, side_by_side
from stoker.plan.passes import Draw, draw_in_passes
from stoker.protocols.transform import Wanted
from stoker.table.columns import Columns
from stoker.table.finish import WHOLE, Formats
from stoker.table.table import Table, concat


class Zip(Node):
    def __init__(self, parts: dict[str, Node], aligned: bool) -> None:
        super().__init__(*parts.values())
        self.keys, self.aligned, self.foreign = tuple(parts), aligned, False
        self.redraws = self.redraws or not aligned
        names = tuple(f"{key}.{name}" for key, part in parts.items() for name in part.names or ())
        self.names = None if any(part.names is None for part in parts.values()) else names
        self.types = {f"{key}.{n}": kind for key, part in parts.items() for n, kind in part.types.items()}
        classes = {tuple(part.classes) for part in parts.values() if part.classes is not None}
        self.classes = list(classes.pop()) if len(classes) == 1 else None
        self._check_now()

    def _describe(self, *children: str) -> str:
        parts = ", ".join(f"{quoted([key])}: {text}" for key, text in zip(self.keys, children, strict=True))
        return f"zip({{{parts}}}{'' if self.aligned else ', aligned=False'})"

    def _layout(self) -> Layout:
        lengths = [len(child) for child in self.children]
        if self.aligned and min(lengths) != max(lengths):
            sizes = ", ".join(f"{quoted([key])} has {n:,}" for key, n in zip(self.keys, lengths, strict=True))
            raise ConfigError(
                f"zip: aligned parts must be equally long, but {sizes} rows. "
                "If their rows need not match, pass aligned=False."
            )
        layout = side_by_side([child.layout() for child in self.children])
        return layout if self.aligned else drawn(min(lengths), layout.row_bytes, direct=layout.direct)

    def _fingerprint(self) -> str:
        return digest("zip", self.aligned, *(child.fingerprint() for child in self.children))

    def key_parts(self) -> tuple[str, object]:
        return "Zip", self.keys

    def lanes(self, rows: Ints, draw: Draw) -> Ints | None:
        return None if self.aligned else np.zeros_like(rows)

    def needs(self, wanted: Wanted) -> list[Wanted]:
        return [_inside(key, wanted) for key in self.keys]

    def bind(self, wanted: Wanted) -> Op:
        return SideBySide(self.keys)

    def branches(self, rows: Ints, draw: Draw) -> Iterator[Branch]:
        for part, child in enumerate(self.children):
            if self.aligned or draw.key is None:
                yield Branch(child, slice(None), rows, draw)
                continue
            inner = draw.of_part(draw.epoch, "zip", part)
            places = draw_in_passes(child.layout(), inner, rows, None, len(self))
            yield Branch(child, slice(None), places, inner.for_any_ranks(len(self)))

    def origins(self, column: str | None) -> list[tuple[Node, str | None]]:
        for key, child in zip(self.keys, self.children, strict=True):
            if column and column.startswith(f"{key}."):
                return [(child, column[len(key) + 1 :])]
        return super().origins(None)


@dataclass
class SideBySide(Op):
    """Makes a struct of each part. A row is lost if any part has lost it."""

    keys: tuple[str, ...]

    def run(self, task: Task, worker: Workplace) -> list[Table]:
        parts = [concat(task.tables.get(node, []), strict=task.strict) for node in self.inputs]
        slots = parts[0].slots
        if task.failures or task.dropped:
            slots = reduce(np.intersect1d, (part.slots for part in parts))
            parts = [part.take(part.slots.searchsorted(slots)) for part in parts]
        columns, formats = Columns(), Formats()
        for key, part in zip(self.keys, parts if len(slots) else (), strict=False):
            inner, own = part.to_columns(strict=task.strict)
            columns |= {key: inner.get(WHOLE, inner)} if inner else {}
            formats |= {key if name == WHOLE else f"{key}.{name}": form for name, form in own.items()}
        return [Table(columns, slots, formats)]


def _inside(key: str, wanted: Wanted) -> Wanted:
    if wanted is None or key in wanted:
        return None
    return frozenset(name[len(key) + 1 :] for name in wanted if name.startswith(f"{key}."))
