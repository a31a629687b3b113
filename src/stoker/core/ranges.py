"""Consecutive pieces and ranges of row numbers, as arrays."""

from __future__ import annotations

import numpy as np

from stoker.core.keys import Ints


def bounds_of(sizes: Ints) -> Ints:
    """Returns where each of several consecutive pieces starts, followed by where the last one ends."""
    bounds = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=bounds[1:])
    return bounds


def index_of(numbers: Ints, start: int = 0) -> Ints | slice:
    """Returns `numbers - start` as an index. Consecutive numbers give a slice, which copies nothing."""
    if len(numbers) and numbers[-1] - numbers[0] == len(numbers) - 1 and (numbers[1:] > numbers[:-1]).all():
        return slice(first := int(numbers[0]) - start, first + len(numbers))
    return numbers - start


def expand(starts: Ints, sizes: Ints) -> Ints:
    """Returns the numbers in several ranges, one range after another."""
    bounds = bounds_of(sizes)
    return np.arange(bounds[-1]) + np.repeat(starts - bounds[:-1], sizes)
