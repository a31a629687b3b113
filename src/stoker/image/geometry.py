"""Draws what the steps do to one row, from its size and its key alone.

The result is a list of moves, each with all its parameters settled. Images, masks and anything else that must
follow the pixels apply the same list. The kernel makes the same choices natively, and a test holds the two
together. This module serves the other decoders, and words the errors.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from stoker.core.errors import DataError
from stoker.image.primitives import Adjust, Affine, Amount, Blur, Choice, Erase, Primitive
from stoker.image.steps import (
    AspectBuckets,
    CenterCrop,
    Letterbox,
    Pad,
    ProcessorCrop,
    RandomCrop,
    RandomFlip,
    RandomResizedCrop,
    RandomShortestSize,
    RandomVerticalFlip,
    Resize,
    ScaleJitter,
)

Size = tuple[int, int]
#: How far apart the draws of two steps begin in a row's stream, unless both are steps of the first release.
DRAW_SPACING = 1 << 32
#: A rectangle that does not fit is drawn again, up to ten times in all, as in torchvision.
_ATTEMPTS = range(1, 11)
_64_BITS = (1 << 64) - 1


@dataclass(frozen=True)
class Crop:
    """Keeps a rectangle. Where that reaches past the image, it is padded."""

    top: int
    left: int
    height: int
    width: int
    padding_mode: str = "constant"
    fill: tuple[int, ...] = (0,)
    #: What `fill` is divided by for an image of floats.
    fill_scale: int = 1


@dataclass(frozen=True)
class Resample:
    height: int
    width: int
    interpolation: str


@dataclass(frozen=True)
class Flip:
    #: -2 swaps top and bottom, -1 left and right.
    axis: int


@dataclass(frozen=True)
class Warp:
    """The point (x, y) of the result comes from (ax + by + c, dx + ey + f). A pixel's middle is at a half."""

    height: int
    width: int
    matrix: tuple[float, float, float, float, float, float]
    interpolation: str
    fill: tuple[int, ...]


@dataclass(frozen=True)
class Retouch:
    """Changes the levels, and leaves every pixel in its place."""

    step: Adjust | Blur
    amount: float


@dataclass(frozen=True)
class Patch:
    """Erases a rectangle. `key` gives its noise."""

    step: Erase
    rows: slice
    columns: slice
    key: int


Move = Crop | Resample | Flip | Warp | Retouch | Patch


@dataclass(frozen=True)
class _Draws:
    """The stream of `stoker.core.keys.uniform`, one number at a time."""

    key: int
    first: int

    def bits(self, index: int) -> int:
        x = (self.key + (self.first + index + 1) * 0x9E3779B97F4A7C15) & _64_BITS
        x = ((x ^ x >> 30) * 0xBF58476D1CE4E5B9) & _64_BITS
        x = ((x ^ x >> 27) * 0x94D049BB133111EB) & _64_BITS
        return x ^ x >> 31

    def __getitem__(self, index: int) -> float:
        return (self.bits(index) >> 11) * 2.0**-53


def spaced_draws() -> Iterator[int]:
    """Yields where the draws of each step of a `Choice`'s option begin."""
    return itertools.count(0, DRAW_SPACING)


def moves_for(steps: Sequence[Primitive], first_draws: Iterable[int], size: Size, key: int) -> list[Move]:
    """The moves for an upright image of (height, width). Raises DataError where a step cannot apply."""
    moves: list[Move] = []
    for step, first in zip(steps, first_draws, strict=False):
        moves += _moves_of(step, size_after(moves, size), _Draws(key, first))
    return moves


def size_after(moves: Sequence[Move], size: Size) -> Size:
    sized = (move for move in reversed(moves) if isinstance(move, Crop | Resample | Warp))
    return next(((move.height, move.width) for move in sized), size)


def fixed_size(steps: Sequence[Primitive], size: Size | None = None) -> Size | None:
    """The size of every result, where the steps settle it."""
    for step in steps:
        if isinstance(step, Choice):
            sizes = {fixed_size(option, size) for option in step.options}
            sizes |= {size} if step.count != 1 else set()
            size = sizes.pop() if len(sizes) == 1 else None
        elif isinstance(step, Resize | CenterCrop | RandomCrop | RandomResizedCrop | Letterbox):
            size = (step.size[0], step.size[1]) if len(step.size) == 2 else None
        elif isinstance(step, AspectBuckets):
            size = step.sizes[0] if len(step.sizes) == 1 else None
        elif isinstance(step, Pad | ScaleJitter | RandomShortestSize) or getattr(step, "expand", False):
            size = None
    return size


def _moves_of(step: Primitive, size: Size, draws: _Draws) -> Sequence[Move]:
    match step:
        case Resize():
            return [Resample(*_resized(step, size), step.interpolation)]
        case ProcessorCrop():
            whole = math.floor if step.pads_before else math.trunc
            top, left = whole((size[0] - step.size[0]) / 2), whole((size[1] - step.size[1]) / 2)
            return [Crop(top, left, *step.size, fill=getattr(step, "fill", (0,)))]
        case CenterCrop():
            top, left = _centred(size[0], step.size[0]), _centred(size[1], step.size[1])
            return [Crop(top, left, *step.size, fill=getattr(step, "fill", (0,)))]  # a mask's has one
        case RandomCrop():
            return [_random_crop(step, size, draws)]
        case RandomResizedCrop():
            return [_random_rectangle(step, size, draws), Resample(*step.size, step.interpolation)]
        case RandomFlip():
            return [Flip(-2 if isinstance(step, RandomVerticalFlip) else -1)] if draws[0] < step.p else []
        case Pad():
            return _padded(step, size)
        case ScaleJitter():
            fit = min(step.target_size[1] / size[0], step.target_size[0] / size[1])
            # In single precision, as torchvision does, which decides whether an exact fit loses a pixel.
            zoom = np.float32(fit) * np.float32(Amount.between(*step.scale_range).at(draws[0]))
            return [_scaled(size, zoom, step.interpolation)]
        case RandomShortestSize():
            factor = Amount.among(step.min_size).at(draws[0]) / min(size)
            return [_scaled(size, min(factor, (step.max_size or math.inf) / max(size)), step.interpolation)]
        case Letterbox():
            return _letterboxed(step, size)
        case AspectBuckets():
            return _covered(step, size, draws)
        case Affine():
            return [_warp(step, size, draws)]
        case Adjust() | Blur():
            return [Retouch(step, step.amount.at(draws[0]))]
        case Erase():
            return _erased(step, size, draws)
        case Choice():
            return _chosen(step, size, draws)


def _chosen(step: Choice, size: Size, draws: _Draws) -> list[Move]:
    moves: list[Move] = []
    weights = list(step.weights)
    for turn in range(step.count):
        # Not `sum`, which since Python 3.12 rounds otherwise than the kernel does.
        *_, total = itertools.accumulate(weights)
        rest, chosen = draws[2 * turn] * total, 0
        for index, weight in enumerate(weights):
            chosen = index if weight > 0 and rest >= 0 else chosen
            rest -= weight
        if not step.repeats:
            weights[chosen] = 0
        moves += moves_for(
            step.options[chosen], spaced_draws(), size_after(moves, size), draws.bits(2 * turn + 1)
        )
    return moves


def _resized(step: Resize, size: Size) -> Size:
    if len(step.size) == 2:
        return step.size[0], step.size[1]
    shorter, longer = sorted(size)
    if step.size:
        shorter, longer = step.size[0], step.size[0] * longer // shorter
    if step.max_size and (longer > step.max_size or not step.size):
        shorter, longer = step.max_size * shorter // longer, step.max_size
    if not shorter:
        raise DataError(
            f"the image is {size[0]} high and {size[1]} wide, so Resize with max_size={step.max_size} leaves "
            "nothing of its shorter side. Give Resize both sides."
        )
    return (longer, shorter) if size[1] <= size[0] else (shorter, longer)


def _centred(have: int, want: int) -> int:
    return -((want - have) // 2) if want > have else round((have - want) / 2)


def _random_crop(step: RandomCrop, size: Size, draws: _Draws) -> Crop:
    corner = []
    for axis in (0, 1):
        before, after = step.padding[1 - axis :: 2]
        slack = size[axis] + before + after - step.size[axis]
        if slack < 0 and not step.pad_if_needed:
            raise DataError(
                f"the image is {size[0]} high and {size[1]} wide, too small for a RandomCrop of {step.size}. "
                f"Put image.Resize({max(step.size)}) before it, or pass pad_if_needed=True."
            )
        corner.append(int(draws[axis] * (abs(slack) + 1)) - before + min(slack, 0))
    return Crop(corner[0], corner[1], *step.size, step.padding_mode, step.fill)


def _random_rectangle(step: RandomResizedCrop, size: Size, draws: _Draws) -> Crop:
    height, width = size
    for area, ratio in _shapes(step, size, draws):
        h, w = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < h <= height and 0 < w <= width:
            return Crop(int(draws[0] * (height - h + 1)), int(draws[1] * (width - w + 1)), h, w)
    h = min(max(round(width / step.ratio[0]), 1), height)
    w = min(max(round(height * step.ratio[1]), 1), width)
    return Crop((height - h) // 2, (width - w) // 2, h, w)


def _shapes(step: RandomResizedCrop | Erase, size: Size, draws: _Draws) -> Iterator[tuple[float, float]]:
    """Yields the area and the aspect ratio of each attempt at a rectangle."""
    low, high = map(math.log, step.ratio)
    for attempt in _ATTEMPTS:
        share = step.scale[0] + (step.scale[1] - step.scale[0]) * draws[2 * attempt]
        yield size[0] * size[1] * share, math.exp(low + (high - low) * draws[2 * attempt + 1])


def _erased(step: Erase, size: Size, draws: _Draws) -> list[Patch]:
    for area, ratio in _shapes(step, size, draws):
        h, w = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if h < size[0] and w < size[1]:
            top, left = int(draws[0] * (size[0] - h + 1)), int(draws[1] * (size[1] - w + 1))
            return [Patch(step, slice(top, top + h), slice(left, left + w), draws.bits(22))]
    return []


def _padded(step: Pad, size: Size) -> list[Crop]:
    """Negative padding crops. That comes first, so that nothing is reflected from what it cuts off."""
    crops, (height, width) = [], size
    for pick in (min, max):
        left, top, right, bottom = sides = [pick(side, 0) for side in step.padding]
        height, width = height + top + bottom, width + left + right
        if min(height, width) < 1:
            raise DataError(
                f"the image is {size[0]} high and {size[1]} wide, so Pad({step.padding}) leaves nothing."
            )
        if any(sides):
            crops.append(Crop(-top, -left, height, width, step.padding_mode, step.fill))
    return crops


def _scaled(size: Size, factor: float | np.float32, interpolation: str) -> Resample:
    height, width = (max(int(type(factor)(side) * factor), 1) for side in size)
    return Resample(height, width, interpolation)


def _letterboxed(step: Letterbox, size: Size) -> list[Move]:
    height, width = step.size
    fit = min(height / size[0], width / size[1])
    h, w = (max(round(side * fit), 1) for side in size)
    border = Crop(-((height - h) // 2), -((width - w) // 2), height, width, fill=step.fill, fill_scale=255)
    return [Resample(h, w, step.interpolation), border]


def nearest_bucket(step: AspectBuckets, size: Size) -> int:
    """Returns the index of the size that is nearest in shape, and among those in area."""
    height, width = size
    # Quotients rather than logarithms, so that the kernel comes to the very same numbers.
    distances = [(_apart(height * w, width * h), _apart(height * width, h * w)) for h, w in step.sizes]
    return distances.index(min(distances))


def _apart(a: int, b: int) -> float:
    return a / b if a > b else b / a


def _covered(step: AspectBuckets, size: Size, draws: _Draws) -> list[Move]:
    height, width = step.sizes[nearest_bucket(step, size)]
    cover = max(height / size[0], width / size[1])
    h, w = max(round(size[0] * cover), height), max(round(size[1] * cover), width)
    top, left = (
        round(slack / 2) if step.crop == "center" else int(draws[axis] * (slack + 1))
        for axis, slack in enumerate((h - height, w - width))
    )
    return [Resample(h, w, step.interpolation), Crop(top, left, height, width)]


def _warp(step: Affine, size: Size, draws: _Draws) -> Warp:
    def shift(amount: Amount, draw: float, side: int) -> float:
        pixels = amount.at(draw) * (side if step.relative else 1)
        return {"none": pixels, "nearest": round(pixels), "toward_zero": int(pixels)}[step.rounding]

    height, width = size
    angle, zoom = math.radians(step.angle.at(draws[0])), step.zoom.at(draws[1])
    shift_x, shift_y = shift(step.shift_x, draws[2], width), shift(step.shift_y, draws[3], height)
    slant_x = math.tan(math.radians(step.shear_x.at(draws[4])))
    slant_y = math.tan(math.radians(step.shear_y.at(draws[5])))
    # Rounded, so that a quarter turn is exact.
    cos, sin = round(math.cos(angle) * 1e15) / 1e15, round(math.sin(angle) * 1e15) / 1e15
    # Undoes the turn, then the vertical shear, then the horizontal one.
    d, e = slant_y * cos - sin, slant_y * sin + cos
    a, b, d, e = (cos + slant_x * d) / zoom, (sin + slant_x * e) / zoom, d / zoom, e / zoom
    x, y = step.center or (width / 2, height / 2)
    c, f = x - a * (x + shift_x) - b * (y + shift_y), y - d * (x + shift_x) - e * (y + shift_y)
    h, w = size
    if step.expand:
        # A quarter turn needs no room for half pixels.
        left, top = (0.0, 0.0) if a * b == 0 and not step.center else (c, f)
        w, h = _extent(left, a * width, b * height), _extent(top, d * width, e * height)
        c -= a * (w - width) / 2 + b * (h - height) / 2
        f -= d * (w - width) / 2 + e * (h - height) / 2
    return Warp(h, w, (a, b, c, d, e, f), step.interpolation, step.fill)


def _extent(origin: float, p: float, q: float) -> int:
    """How many pixels it takes to cover a parallelogram along one axis."""
    return math.ceil(origin + max(p, 0) + max(q, 0)) - math.floor(origin + min(p, 0) + min(q, 0))
