"""What the geometric steps do to one row, from its size and its key alone.

The kernel makes the same choices natively. This serves other decoders, and words the errors.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from stoker.core.errors import DataError
from stoker.core.keys import Keys, uniform
from stoker.image.steps import (
    CenterCrop,
    Geometric,
    RandomCrop,
    RandomFlip,
    RandomResizedCrop,
    RandomVerticalFlip,
    Resize,
)

Size = tuple[int, int]


@dataclass(frozen=True)
class Crop:
    """Keeps a rectangle. Where that reaches past the image, it is padded."""

    top: int
    left: int
    height: int
    width: int
    padding_mode: str = "constant"
    fill: tuple[int, ...] = (0,)


@dataclass(frozen=True)
class Resample:
    height: int
    width: int
    interpolation: str


@dataclass(frozen=True)
class Flip:
    #: -2 swaps top and bottom, -1 left and right.
    axis: int


Move = Crop | Resample | Flip


def draws_for(steps: Sequence[Geometric], keys: Keys, first: int = 0) -> list[list[float]]:
    """Each row's random numbers. `first` counts those that earlier steps of the same `map_image` took."""
    return uniform(keys, sum(step._draws for step in steps), first).tolist()


def moves_for(steps: Sequence[Geometric], size: Size, draws: Sequence[float]) -> list[Move]:
    """The moves for an upright image of (height, width). Raises DataError where a step cannot apply."""
    moves: list[Move] = []
    for step in steps:
        for move in _moves_of(step, size, draws):
            moves.append(move)
            size = size if isinstance(move, Flip) else (move.height, move.width)
        draws = draws[step._draws :]
    return moves


def fixed_size(steps: Sequence[Geometric]) -> Size | None:
    """The size of every result, where the steps settle it."""
    size = None
    for step in steps:
        if not isinstance(step, RandomFlip):
            known = len(step.size) == 2
            size = (step.size[0], step.size[1]) if known else None
    return size


def _moves_of(step: Geometric, size: Size, draws: Sequence[float]) -> list[Move]:
    if isinstance(step, Resize):
        return [Resample(*_resized(step, size), step.interpolation)]
    if isinstance(step, CenterCrop):
        return [Crop(_centred(size[0], step.size[0]), _centred(size[1], step.size[1]), *step.size)]
    if isinstance(step, RandomCrop):
        return [_random_crop(step, size, draws)]
    if isinstance(step, RandomResizedCrop):
        return [_random_rectangle(step, size, draws), Resample(*step.size, step.interpolation)]
    return [Flip(-2 if isinstance(step, RandomVerticalFlip) else -1)] if draws[0] < step.p else []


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


def _random_crop(step: RandomCrop, size: Size, draws: Sequence[float]) -> Crop:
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


def _random_rectangle(step: RandomResizedCrop, size: Size, draws: Sequence[float]) -> Crop:
    height, width = size
    low, high = map(math.log, step.ratio)
    for at in range(2, step._draws, 2):
        area = height * width * (step.scale[0] + (step.scale[1] - step.scale[0]) * draws[at])
        ratio = math.exp(low + (high - low) * draws[at + 1])
        h, w = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < h <= height and 0 < w <= width:
            return Crop(int(draws[0] * (height - h + 1)), int(draws[1] * (width - w + 1)), h, w)
    h = min(max(round(width / step.ratio[0]), 1), height)
    w = min(max(round(height * step.ratio[1]), 1), width)
    return Crop((height - h) // 2, (width - w) // 2, h, w)
