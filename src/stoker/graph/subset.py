"""Some of a node's rows: what `take`, `split` and `filter` make."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from stoker.core.errors import ConfigError
from stoker.core.keys import Ints, derive, digest
from stoker.graph.node import Feed, Lazy, Node, Route, Routes, Wrapper
from stoker.graph.work import Failure, Loaded, Merged, Rows, Work
from stoker.plan.epoch import Draw
from stoker.plan.layout import Layout
from stoker.plan.permutation import shuffled


@dataclass(frozen=True)
class Choice:
    #: The child's rows, or a count of its first ones.
    rows: Ints | int
    #: Rows that a filter could not judge because they are bad. They stay, and fail in every epoch, so that
    #: the loader's `on_error` decides about them.
    errors: dict[int, BaseException] = field(default_factory=dict)


class Subset(Wrapper):
    def __init__(self, child: Node, name: str, choose: Callable[[], Choice], *, scans: bool = False) -> None:
        super().__init__(child)
        self._name, self._scans = name, scans
        self._choice = Lazy(choose)
        self._layout = Lazy(self._make_layout)
        if self.length_is_known():
            self._choice.get()

    def __len__(self) -> int:
        rows = self._choice.get().rows
        return rows if isinstance(rows, int) else len(rows)

    def length_is_known(self) -> bool:
        return self._choice.known or (not self._scans and super().length_is_known())

    def describe(self) -> str:
        return f"{self.child.describe()}.{self._name}"

    def layout(self) -> Layout:
        return self._layout.get()

    def _make_layout(self) -> Layout:
        whole, rows = self.child.layout(), self._choice.get().rows
        if isinstance(rows, int) and whole.listing is None:
            return replace(whole, blocks=np.diff(np.minimum(whole.bounds, rows)))
        return whole.subset(np.arange(rows) if isinstance(rows, int) else rows)

    def fingerprint(self) -> str:
        return digest(self.child.fingerprint(), self._choice.get().rows)

    def child_rows(self, rows: Ints) -> Ints:
        chosen = self._choice.get().rows
        return rows if isinstance(chosen, int) else chosen[rows]

    def lanes(self) -> Callable[[Ints, Draw], Ints] | None:
        inner = self.child.lanes()
        return None if inner is None else partial(self._lanes, inner)

    def _lanes(self, inner: Callable[[Ints, Draw], Ints], rows: Ints, draw: Draw) -> Ints:
        return inner(self.child_rows(rows), draw)

    def route(self, rows: Ints, positions: Ints, draw: Draw, routes: Routes) -> None:
        rows = self.child_rows(rows)
        if self._choice.get().errors:
            routes[self.number] = Route(positions, rows)
        self.child.route(rows, positions, draw, routes)

    def load(self, slots: Ints, feed: Feed) -> Work:
        errors = self._choice.get().errors
        if not errors:
            return self.child.load(slots, feed)
        rows = feed.values(self, slots)
        bad = np.fromiter(map(errors.__contains__, rows.tolist()), bool, len(rows))
        pairs = zip(slots[bad].tolist(), rows[bad].tolist(), strict=True)
        failed = Loaded(
            Rows({}, slots[:0]), tuple(Failure(at, self.number, errors[row]) for at, row in pairs)
        )
        return failed if bad.all() else Merged((self.child.load(slots[~bad], feed), failed))

    def key_parts(self) -> tuple[str, object]:
        return "Subset", None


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


def split(child: Node, fractions: tuple[float, ...], seed: int) -> list[Subset]:
    call = f"split({', '.join(map(repr, fractions))})"
    if not fractions or not all(isinstance(f, int | float | np.number) and f >= 0 for f in fractions):
        raise ConfigError(f"{call}: pass the share of each part, as in split(0.9, 0.1).")
    if abs(sum(fractions) - 1) > 1e-6:
        raise ConfigError(f"{call}: the shares must add up to 1, as in split(0.9, 0.1).")
    if not isinstance(seed, int | np.integer):
        raise ConfigError(f"{call}: seed={seed!r} must be a whole number.")
    if child.redraws():
        raise ConfigError("The rows of a mix or an unaligned zip change by epoch. Split its parts instead.")
    edges = [0.0, *np.cumsum(fractions[:-1]).tolist(), 1.0]
    return [
        Subset(child, f"{call}[{part}]", partial(_part, child, edges[part], edges[part + 1], seed))
        for part in range(len(fractions))
    ]


def _part(child: Node, start: float, stop: float, seed: int) -> Choice:
    count = len(child)
    return Choice(np.sort(shuffled(count, derive(seed, "split"))[round(start * count) : round(stop * count)]))
