"""Checks the arguments of image steps, and brings each of torchvision's spellings to one form."""

from __future__ import annotations

import math
from numbers import Integral, Real
from typing import Any

from stoker.core.errors import ConfigError, printable, quoted

LONGEST_SIDE = 1 << 24
#: Pillow's numbers for the filters, which torchvision accepts too.
FILTERS = {"nearest": 0, "bilinear": 2, "bicubic": 3}


def refusal(step: object, name: str, value: object, expected: str) -> ConfigError:
    return ConfigError(f"{type(step).__name__}: {name} must be {expected}, not {printable(repr(value))}.")


def _listed(value: Any) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, list | tuple) else [value]


def whole_numbers(
    step: object, name: str, value: Any, counts: tuple[int, ...], least: int = 1, most: int = LONGEST_SIDE
) -> tuple[int, ...]:
    items = _listed(value)
    if len(items) not in counts or not all(
        isinstance(n, Integral) and least <= int(n) <= most for n in items
    ):
        several = f", or a sequence of {' or '.join(map(str, counts[1:]))}" if counts[1:] else ""
        raise refusal(step, name, value, f"a whole number from {least} to {most:,}{several}")
    return tuple(map(int, items))


def height_and_width(step: object, size: Any) -> tuple[int, int]:
    sides = whole_numbers(step, "size", size, (1, 2))
    return sides[0], sides[-1]


def finite_numbers(step: object, name: str, value: Any) -> tuple[float, ...]:
    items = _listed(value)
    if not items or not all(isinstance(x, Real) and math.isfinite(x) for x in items):
        raise refusal(step, name, value, "finite numbers")
    return tuple(map(float, items))


def bounds(step: object, name: str, value: Any, may_be_zero: bool) -> tuple[float, float]:
    pair = finite_numbers(step, name, value)
    if len(pair) != 2 or pair[0] > pair[1] or pair[0] < 0 or (pair[0] == 0 and not may_be_zero):
        raise refusal(step, name, value, "a pair of positive numbers, (lowest, highest)")
    return pair[0], pair[1]


def one_of(step: object, name: str, value: Any, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise refusal(step, name, value, f"one of {quoted(choices)}")
    return value


def filter_name(step: object, interpolation: Any) -> str:
    """From a name, an `InterpolationMode` or Pillow's constant."""
    value = getattr(interpolation, "value", interpolation)
    name = next((name for name, number in FILTERS.items() if value == number), value)
    return one_of(step, "interpolation", name, tuple(FILTERS))


def float_name(step: object, dtype: Any) -> str:
    """From a name, or torch's or NumPy's type."""
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    return one_of(step, "dtype", name, ("float32", "float16", "bfloat16"))
