"""The few kinds of step that the kernel knows. Every public or translated step is rewritten as these.

A policy such as RandAugment is thus described once, as a `Choice` among other primitives, and neither the
kernel nor the Pillow fallback knows of it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from stoker.image.steps import Geometric


@dataclass(frozen=True)
class Amount:
    """A random number: one of `values` with equal chances, or anything between two if `continuous`."""

    values: tuple[float, ...] = (0.0,)
    continuous: bool = False

    @staticmethod
    def between(low: float, high: float) -> Amount:
        return Amount((low, high), continuous=True)

    @staticmethod
    def among(values: Iterable[float]) -> Amount:
        return Amount(tuple(map(float, values)))

    def at(self, draw: float) -> float:
        if self.continuous:
            return self.values[0] + (self.values[1] - self.values[0]) * draw
        return self.values[int(draw * len(self.values))]


@dataclass(frozen=True)
class Adjust:
    """A colour operation, as Pillow does it.

    For "brightness", "contrast", "saturation" and "sharpness" the amount is a factor, and 1 changes nothing.
    For "hue" and "exact_hue" it is a share of the colour circle; the first works on 8-bit hues. For
    "posterize" it is the bits to keep, for "solarize" the lowest level to invert, for "solarize_add" what to
    add to levels under 128, and for "channels" their new number. "autocontrast" and "equalize" have none.
    """

    operation: str
    amount: Amount = Amount()
    #: Whether fractions of a level are rounded, to stand in for floats. Pillow cuts them off.
    rounds: bool = False
    #: Whether the amount is on the image's own scale, which is 0 to 1 for floats.
    on_own_scale: bool = False


@dataclass(frozen=True)
class Blur:
    """A Gaussian blur with at most `size` (height, width) taps. The amount is its sigma."""

    size: tuple[int, int]
    amount: Amount
    padding_mode: str = "reflect"


@dataclass(frozen=True)
class Affine:
    """Shears, turns clockwise and zooms about `center` (x, y), and then shifts. Angles are in degrees."""

    interpolation: str
    fill: tuple[int, ...]
    angle: Amount = Amount()
    zoom: Amount = Amount((1.0,))
    shift_x: Amount = Amount()
    shift_y: Amount = Amount()
    shear_x: Amount = Amount()
    shear_y: Amount = Amount()
    #: Whether the shifts are shares of the image's sides rather than pixels.
    relative: bool = False
    #: How a shift becomes whole pixels: "none", "nearest" or "toward_zero".
    rounding: str = "none"
    center: tuple[float, ...] | None = None
    #: Whether the result grows to hold all of the image.
    expand: bool = False


@dataclass(frozen=True)
class Erase:
    """Overwrites a random rectangle with `mean + std * noise`. Both have one entry, or one a channel."""

    scale: tuple[float, float]
    ratio: tuple[float, float]
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (0.0,)
    #: Whether each pixel has noise of its own, rather than each channel.
    per_pixel: bool = False


@dataclass(frozen=True)
class Choice:
    """Picks an option by its weight and applies it, `count` times. Only with `repeats` can one recur."""

    options: tuple[tuple[Primitive, ...], ...]
    weights: tuple[float, ...]
    count: int = 1
    repeats: bool = True

    @staticmethod
    def among(options: Iterable[Sequence[Primitive]], count: int = 1, *, repeats: bool = True) -> Choice:
        listed = tuple(map(tuple, options))
        return Choice(listed, (1.0,) * len(listed), count, repeats)

    @staticmethod
    def maybe(p: float, *steps: Primitive) -> Choice:
        return Choice((steps, ()), (p, 1 - p))


Primitive = Geometric | Adjust | Blur | Affine | Erase | Choice


def leaves(steps: Iterable[Primitive]) -> Iterator[Any]:
    """Yields every step that may be applied, looking inside each `Choice`."""
    for step in steps:
        if isinstance(step, Choice):
            for option in step.options:
                yield from leaves(option)
        else:
            yield step


def rewritten(steps: Iterable[Primitive], change: Callable[[Any], Primitive]) -> tuple[Primitive, ...]:
    """Returns the steps with `change` applied to each of their leaves."""
    return tuple(
        replace(step, options=tuple(rewritten(option, change) for option in step.options))
        if isinstance(step, Choice)
        else change(step)
        for step in steps
    )


def is_random(step: Primitive) -> bool:
    return bool(step._draws) if isinstance(step, Geometric) else not isinstance(step, Adjust)


def moves_pixels(steps: Iterable[Primitive]) -> bool:
    return any(isinstance(step, Geometric | Affine) for step in leaves(steps))


def step_with(step: Any, **values: object) -> Any:
    """Like `dataclasses.replace`, for steps whose constructors take other spellings than their fields."""
    changed = object.__new__(type(step))
    vars(changed).update(vars(step), **values)
    return changed


def channels_after(steps: Iterable[Primitive], channels: int | None) -> int | None:
    """Returns the result's number of channels, or None where that depends on the draws."""
    for step in steps:
        if isinstance(step, Choice):
            counts = {channels_after(option, channels) for option in step.options}
            counts |= {channels} if step.count != 1 else set()
            channels = counts.pop() if len(counts) == 1 else None
        elif isinstance(step, Adjust) and step.operation == "channels":
            channels = int(step.amount.values[0])
    return channels
