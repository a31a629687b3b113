"""The splits that follow a column: `split(stratify=...)` and `split(group=...)`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from stoker.core.errors import ConfigError, quoted
from stoker.core.keys import Ints, derive
from stoker.core.ranges import bounds_of
from stoker.graph.node import Node
from stoker.graph.subset import Choice, Subset
from stoker.plan.permutation import shuffled
from stoker.queries import value_codes
from stoker.table.columns import require_column

Shares = NDArray[np.float64]


def split_by(
    node: Node, fractions: Sequence[float], seed: int, stratify: str | None, group: str | None
) -> list[Node]:
    columns = {"stratify": stratify, "group": group}
    given = {option: name for option, name in columns.items() if name is not None}
    for option, name in given.items():
        if not isinstance(name, str):
            raise ConfigError(f'split(): {option}= takes the name of one column, as in {option}="label".')
        require_column(node.names, name, f"split({option}=)")
    if stratify == group:
        raise ConfigError(
            f"split(): the values of {quoted([group])} cannot both be shared out and stay whole. Pass either "
            "stratify= or group=."
        )
    arguments = [*map(repr, fractions), *(f"{option}={quoted([name])}" for option, name in given.items())]
    division = _Division(node, np.array(fractions) / sum(fractions), seed, stratify, group)
    return [
        Subset(
            node,
            f"split({', '.join(arguments)})[{part}]",
            partial(division.choose, part),
            scans=True,
            scattered=group is None and 0 < fractions[part] < 1,
        )
        for part in range(len(fractions))
    ]


@dataclass(frozen=True)
class _Division:
    """All parts of a split share it, so that its columns are read once."""

    node: Node
    shares: Shares
    seed: int
    stratify: str | None
    group: str | None

    def choose(self, part: int) -> Choice:
        return Choice(np.flatnonzero(self._parts == part))

    @cached_property
    def _parts(self) -> NDArray[np.integer]:
        """The part that each row goes to."""
        if not len(self.node):
            return np.zeros(0, np.int64)
        if self.group is None:
            values = self._codes("stratify")
            parts = _stratified(values, self.shares, shuffled(len(values), derive(self.seed, "split")))
        elif self.stratify is None:
            groups = self._codes("group")
            parts = _grouped(np.bincount(groups), self.shares)[groups]
        else:
            groups = self._codes("group")
            parts = _stratified_groups(groups, self._codes("stratify"), self.shares)[groups]
        return parts.astype(np.min_scalar_type(len(self.shares)))

    def _codes(self, option: str) -> Ints:
        """Numbers a column's values from 0, in a random order."""
        codes = value_codes(self.node, getattr(self, option), f"split({option}=)")
        codes -= codes.min()
        return shuffled(int(codes.max()) + 1, derive(self.seed, "split", option))[codes]


def _stratified(values: Ints, shares: Shares, order: Ints) -> Ints:
    """Gives each part its share of each value's rows, rounded up or down so that the totals stay right."""
    exact = np.round(np.bincount(values)[:, None] * shares, 6)
    counts = exact.astype(np.int64)
    owed = np.zeros(len(shares))
    for value in np.flatnonzero((exact != counts).any(axis=1)).tolist():
        rest = exact[value] - counts[value]
        owed += rest
        lucky = np.argsort(np.where(rest > 0, -owed, np.inf), kind="stable")[: round(rest.sum())]
        counts[value, lucky] += 1
        owed[lucky] -= 1
    parts = np.empty_like(values)
    by_value = order[np.argsort(values[order], kind="stable")]
    parts[by_value] = np.repeat(np.tile(np.arange(len(shares)), len(counts)), counts.ravel())
    return parts


def _grouped(sizes: Ints, shares: Shares) -> Ints:
    """Cuts the groups, in their random order, where the rows before the cut come nearest to the shares."""
    used = np.flatnonzero(shares)
    middles = np.cumsum(sizes) - sizes / 2
    cuts = np.searchsorted(middles, np.cumsum(shares[used])[:-1] * sizes.sum())
    if len(sizes) >= len(used):
        # No part stays empty while there are enough groups.
        before = np.arange(1, len(used))
        cuts = np.maximum.accumulate(np.clip(cuts - before, 0, len(sizes) - len(used))) + before
    return np.repeat(used, np.diff(cuts, prepend=0, append=len(sizes)))


def _stratified_groups(groups: Ints, values: Ints, shares: Shares) -> Ints:
    """Gives each group, the largest first, to the part that is shortest of its values."""
    totals, sizes = np.bincount(values), np.bincount(groups)
    pairs, counts = np.unique(groups * len(totals) + values, return_counts=True)
    bounds = bounds_of(np.bincount(pairs // len(totals))).tolist()
    own_values = pairs % len(totals)
    weights = counts / totals[own_values]
    #: For each value and part: how much of the value the part lacks, of the rows dealt so far.
    owed = np.zeros((len(totals), len(shares)))
    parts, empty = np.empty_like(sizes), shares > 0
    # Sizes count only by their magnitude, so that the seed still decides among similar groups.
    order = np.argsort(-np.frexp(sizes)[1], kind="stable").tolist()
    for left, group in zip(range(len(order), 0, -1), order, strict=True):
        own = slice(bounds[group], bounds[group + 1])
        owed[own_values[own]] += weights[own, None] * shares
        allowed = empty if left <= empty.sum() else shares > 0
        part = parts[group] = np.where(
            allowed, (weights[own, None] * owed[own_values[own]]).sum(0), -np.inf
        ).argmax()
        owed[own_values[own], part] -= weights[own]
        empty[part] = False
    return parts
