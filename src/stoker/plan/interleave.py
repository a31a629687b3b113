"""The interleave of a mix: which part each position draws from, by arithmetic alone."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from stoker.core.keys import Ints


class Interleave:
    """Each part takes its share of the positions that the parts before it left, as evenly as can be."""

    def __init__(self, weights: Sequence[float]) -> None:
        self.weights = [weight / sum(weights) for weight in weights]
        self._shares = [
            Fraction(weight / sum(weights[part:]) if weight else 0).limit_denominator(1 << 22)
            for part, weight in enumerate(weights)
        ]

    def counts(self, length: int) -> list[int]:
        """How many of the first `length` positions each part gets."""
        counts = []
        for share in self._shares:
            counts.append((2 * length * share.numerator + share.denominator) // (2 * share.denominator))
            length -= counts[-1]
        return counts

    def locate(self, positions: Ints) -> tuple[Ints, Ints]:
        """The part of each position, and how many positions that part had before it."""
        parts, draws = np.empty_like(positions), np.empty_like(positions)
        open_ = np.arange(len(positions))
        for part, share in enumerate(self._shares):
            # Whole periods are counted apart, or the products of a long mix would overflow.
            periods, within = np.divmod(positions, share.denominator)
            scaled = 2 * share.numerator * within + share.denominator
            before = scaled // (2 * share.denominator)
            mine = (scaled + 2 * share.numerator) // (2 * share.denominator) > before
            before += periods * share.numerator
            parts[open_[mine]], draws[open_[mine]] = part, before[mine]
            open_, positions = open_[~mine], (positions - before)[~mine]
        return parts, draws

    def length_until_one_is_used(self, sizes: Sequence[int]) -> int:
        """The length at which some part has given all its rows, and none has repeated one."""
        used = [(part, size) for part, size in enumerate(sizes) if self.weights[part]]
        ideal = round(min(size / self.weights[part] for part, size in used))

        def first_with_excess(excess: int) -> int:
            def reached(length: int) -> bool:
                counts = self.counts(length)
                return any(counts[part] >= size + excess for part, size in used)

            return bisect_left(range(sum(sizes) + 2), True, key=reached)

        return min(max(ideal, first_with_excess(0)), first_with_excess(1) - 1)
