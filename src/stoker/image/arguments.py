"""Checks the arguments of image steps, and brings each of torchvision's spellings to one form."""

from __future__ import annotations

import math
from numbers import Integral, Real
from typing import Any

from stoker.core.errors import ConfigError, printable, quoted

LONGEST_SIDE = 1 << 24
#: Pillow's numbers for the filters, which torchvision accepts too.
FILTERS = {"nearest": 0, "bilinear": 2, "bicubic": 3}
BORDERS = ("constant", "edge", "reflect", "symmetric")


def refusal(step: object, name: str, value: object, expected: str) -> ConfigError:
    return ConfigError(f"{type(step).__name__}: {name} must be {expected}, not {printable(repr(value))}.")


def listed(value: Any) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, list | tuple | range) else [value]


def whole_numbers(
    step: object, name: str, value: Any, counts: tuple[int, ...], least: int = 1, most: int = LONGEST_SIDE
) -> tuple[int, ...]:
    items = listed(value)
    if len(items) not in counts or not all(
        isinstance(n, Integral) and least <= int(n) <= most for n in items
    ):
        several = f", or a sequence of {' or '.join(map(str, counts[1:]))}" if counts[1:] else ""
        raise refusal(step, name, value, f"a whole number from {least} to {most:,}{several}")
    return tuple(map(int, items))


def whole_number(step: object, name: str, value: Any, least: int = 1, most: int = LONGEST_SIDE) -> int:
    return whole_numbers(step, name, value, (1,), least, most)[0]


def height_and_width(step: object, size: Any, name: str = "size") -> tuple[int, int]:
    sides = whole_numbers(step, name, size, (1, 2))
    return sides[0], sides[-1]


def fill_levels(step: object, fill: Any) -> tuple[int, ...]:
    """Takes None for 0, and floats that are whole numbers."""
    levels = [
        int(x) if isinstance(x, float) and x.is_integer() else x for x in listed(0 if fill is None else fill)
    ]
    return whole_numbers(
        step, "fill", levels[0] if len(levels) == 1 else levels, (1, 3, 4), least=0, most=255
    )


def probability(step: object, p: Any) -> float:
    values = finite_numbers(step, "p", p)
    if len(values) != 1 or not 0 <= values[0] <= 1:
        raise refusal(step, "p", p, "a probability from 0 to 1")
    return values[0]


def around(
    step: object, name: str, value: Any, middle: float = 0, least: float = -math.inf, most: float = math.inf
) -> tuple[float, float]:
    """Returns (lowest, highest), from such a pair or from a reach on either side of `middle`."""
    pair = finite_numbers(step, name, value)
    if len(pair) == 1 and pair[0] >= 0:
        pair = (max(middle - pair[0], least), middle + pair[0])
    if len(pair) != 2 or not least <= pair[0] <= pair[1] <= most:
        limits = "" if least == -math.inf else f" of at least {least:g}"
        limits += "" if most == math.inf else f" and at most {most:g}"
        raise refusal(
            step, name, value, f"a number that is not negative, or a pair (lowest, highest){limits}"
        )
    return pair[0], pair[1]


def point(step: object, name: str, value: Any) -> tuple[float, ...] | None:
    if value is not None and len(value := finite_numbers(step, name, value)) != 2:
        raise refusal(step, name, value, "a pair of numbers, (x, y)")
    return value


def finite_numbers(step: object, name: str, value: Any) -> tuple[float, ...]:
    items = listed(value)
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
