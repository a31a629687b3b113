"""Some of a node's rows: what `take`, `split` and `filter` make."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from stoker.core.clock import Timing
from stoker.core.errors import ConfigError
from stoker.core.keys import Ints, derive, digest
from stoker.graph.node import Branch, Mask, Node
from stoker.graph.task import Failure, Task
from stoker.plan.layout import Layout
from stoker.plan.passes import Draw
from stoker.plan.permutation import shuffled
from stoker.protocols.transform import Wanted


@dataclass(frozen=True)
class Choice:
    #: The child's rows, or a count of its first ones.
    rows: Ints | int
    #: Rows that a filter could not judge because they are bad. They stay, and fail in every epoch, so that
    #: the loader's `on_error` decides about them.
    errors: dict[int, BaseException] = field(default_factory=dict)


class Subset(Node):
    def __init__(
        self,
        child: Node,
        name: str,
        choose: Callable[[], Choice],
        *,
        scans: bool = False,
        scattered: bool = False,
    ) -> None:
        super().__init__(child)
        #: Whether its rows are picked one by one at random, so that neighbours are parted.
        self.scattered = scattered
        self._name, self._choose, self.scans = name, choose, scans
        self._check_now()

    @property
    def _choice(self) -> Choice:
        self.layout()
        return self._known["choice"]

    def _layout(self) -> Layout:
        choice = self._known["choice"] = self._known.get("choice") or self._choose()
        whole, rows = self.child.layout(), choice.rows
        if isinstance(rows, int) and whole.listing is None:
            return replace(whole, blocks=np.diff(np.minimum(whole.bounds, rows)))
        return whole.subset(np.arange(rows) if isinstance(rows, int) else rows)

    def _describe(self, *children: str) -> str:
        return f"{children[0]}.{self._name}"

    def _fingerprint(self) -> str:
        return digest(self.child.fingerprint(), self._choice.rows)

    def key_parts(self) -> tuple[str, object]:
        return "Subset", None

    def bind(self, wanted: Wanted) -> None:
        self.loads = bool(self._choice.errors)

    def _child_rows(self, rows: Ints) -> Ints:
        return rows if isinstance(chosen := self._choice.rows, int) else chosen[rows]

    def branches(self, rows: Ints, draw: Draw) -> Iterator[Branch]:
        yield Branch(self.child, slice(None), self._child_rows(rows), draw)

    def answers(self, rows: Ints) -> Mask | None:
        return np.isin(self._child_rows(rows), list(self._choice.errors)) if self.loads else None

    def load(self, task: Task, rows: Ints, slots: Ints, answered: Mask, timings: list[Timing]) -> None:
        bad = zip(slots[answered].tolist(), self._child_rows(rows[answered]).tolist(), strict=True)
        task.failures += [Failure(slot, self.number, self._choice.errors[row]) for slot, row in bad]


def take(child: Node, which: object) -> Subset:
    if isinstance(which, int | np.integer) and not isinstance(which, bool):
        if which < 0:
            raise ConfigError(f"take({which}): the number of rows cannot be negative.")
        return Subset(child, f"take({which})", partial(_first, child, int(which)))
    rows = np.array(which)
    if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
        hint = " For a mask, pass numpy.flatnonzero(mask)." if rows.dtype == bool else ""
        raise ConfigError(f"take() needs a number of rows, or a list of row numbers.{hint}")
    return Subset(child, f"take([{len(rows):,} rows])", partial(_listed, child, rows.astype(np.int64)))


def _first(child: Node, count: int) -> Choice:
    return Choice(min(count, len(child)))


def _listed(child: Node, rows: Ints) -> Choice:
    count = len(child)
    outside = rows[(rows >= count) | (rows < -count)]
    if len(outside):
        raise ConfigError(f"take(): there is no row {outside[0]}, since the dataset has {count:,} rows.")
    return Choice(np.where(rows < 0, rows + count, rows))


def check_split(child: Node, fractions: tuple[float, ...], seed: int) -> None:
    call = f"split({', '.join(map(repr, fractions))})"
    if not fractions or not all(isinstance(f, int | float | np.number) and f >= 0 for f in fractions):
        raise ConfigError(f"{call}: pass the share of each part, as in split(0.9, 0.1).")
    if abs(sum(fractions) - 1) > 1e-6:
        raise ConfigError(f"{call}: the shares must add up to 1, as in split(0.9, 0.1).")
    if not isinstance(seed, int | np.integer):
        raise ConfigError(f"{call}: seed={seed!r} must be a whole number.")
    if child.redraws:
        raise ConfigError("The rows of a mix or an unaligned zip change by epoch. Split its parts instead.")


def split(child: Node, fractions: tuple[float, ...], seed: int) -> list[Subset]:
    call = f"split({', '.join(map(repr, fractions))})"
    edges = [0.0, *np.cumsum(fractions[:-1]).tolist(), 1.0]
    return [
        Subset(
            child,
            f"{call}[{part}]",
            partial(_part, child, edges[part], edges[part + 1], seed),
            scattered=0 < fractions[part] < 1,
        )
        for part in range(len(fractions))
    ]


def _part(child: Node, start: float, stop: float, seed: int) -> Choice:
    count = len(child)
    return Choice(np.sort(shuffled(count, derive(seed, "split"))[round(start * count) : round(stop * count)]))
