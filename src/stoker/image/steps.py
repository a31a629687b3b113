"""The public steps. They only describe: `geometry` and `conversion` say what they come to."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from stoker.core.keys import KeyParts, key_parts
from stoker.image import arguments


def _settle(step: object, **values: object) -> None:
    for name, value in values.items():
        object.__setattr__(step, name, value)


def _require_antialias(step: object, antialias: object) -> None:
    if antialias is not True and antialias is not None:
        raise arguments.refusal(step, "antialias", antialias, "True, as it always is for a PIL image")


@dataclass(frozen=True, init=False)
class Resize:
    """Resizes to `size`: (height, width), or one number for the shorter side.

    With one number, `max_size` caps the longer side; with `size=None` it sets the longer side.
    `interpolation` is "bilinear", "bicubic" (both antialiased) or "nearest".
    """

    size: tuple[int, ...]
    interpolation: str
    max_size: int | None
    _draws: ClassVar[int] = 0

    def __init__(
        self,
        size: int | Sequence[int] | None,
        interpolation: Any = "bilinear",
        max_size: int | None = None,
        antialias: bool | None = True,
    ) -> None:
        _require_antialias(self, antialias)
        sides = () if size is None and max_size else arguments.whole_numbers(self, "size", size, (1, 2))
        if max_size is not None:
            if len(sides) == 2:
                raise arguments.refusal(self, "max_size", max_size, "None where size gives both sides")
            [max_size] = arguments.whole_numbers(self, "max_size", max_size, (1,), least=sum(sides) + 1)
        _settle(self, size=sides, interpolation=arguments.filter_name(self, interpolation), max_size=max_size)

    def key_parts(self) -> KeyParts:
        return key_parts("Resize", self, "size", "interpolation", "max_size")


@dataclass(frozen=True, init=False)
class CenterCrop:
    """Keeps the middle: (height, width), or one number for a square. A smaller image is padded with zeros."""

    size: tuple[int, int]
    _draws: ClassVar[int] = 0

    def __init__(self, size: int | Sequence[int]) -> None:
        _settle(self, size=arguments.height_and_width(self, size))

    def key_parts(self) -> KeyParts:
        return "CenterCrop", {"size": self.size}


@dataclass(frozen=True, init=False)
class RandomCrop:
    """Keeps a random part: (height, width), or one number for a square.

    `padding` is added first: one number, (sides, top and bottom) or (left, top, right, bottom). An image that
    is still too small is an error, unless `pad_if_needed`. `padding_mode` is "constant" (with `fill`, a level
    or one for each channel), "edge", "reflect" or "symmetric".
    """

    size: tuple[int, int]
    padding: tuple[int, int, int, int]
    pad_if_needed: bool
    fill: tuple[int, ...]
    padding_mode: str
    _draws: ClassVar[int] = 2

    def __init__(
        self,
        size: int | Sequence[int],
        padding: int | Sequence[int] | None = None,
        pad_if_needed: bool = False,
        fill: int | Sequence[int] = 0,
        padding_mode: str = "constant",
    ) -> None:
        sides = arguments.whole_numbers(
            self, "padding", 0 if padding is None else padding, (1, 2, 4), least=0
        )
        modes = ("constant", "edge", "reflect", "symmetric")
        _settle(
            self,
            size=arguments.height_and_width(self, size),
            padding=(sides * 4)[:4],
            pad_if_needed=bool(pad_if_needed),
            fill=arguments.whole_numbers(self, "fill", fill, (1, 3, 4), least=0, most=255),
            padding_mode=arguments.one_of(self, "padding_mode", padding_mode, modes),
        )


@dataclass(frozen=True, init=False)
class RandomResizedCrop:
    """Resizes a random part to `size`. `scale` bounds its share of the area, `ratio` its aspect ratio."""

    size: tuple[int, int]
    scale: tuple[float, float]
    ratio: tuple[float, float]
    interpolation: str
    #: Two for the place, and two for each of ten attempts at a shape that fits.
    _draws: ClassVar[int] = 22

    def __init__(
        self,
        size: int | Sequence[int],
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        interpolation: Any = "bilinear",
        antialias: bool | None = True,
    ) -> None:
        _require_antialias(self, antialias)
        _settle(
            self,
            size=arguments.height_and_width(self, size),
            scale=arguments.bounds(self, "scale", scale, may_be_zero=True),
            ratio=arguments.bounds(self, "ratio", ratio, may_be_zero=False),
            interpolation=arguments.filter_name(self, interpolation),
        )


@dataclass(frozen=True)
class RandomFlip:
    p: float = 0.5
    _draws: ClassVar[int] = 1

    def __post_init__(self) -> None:
        p = arguments.finite_numbers(self, "p", self.p)
        if len(p) != 1 or not 0 <= p[0] <= 1:
            raise arguments.refusal(self, "p", self.p, "a probability from 0 to 1")
        _settle(self, p=p[0])


class RandomHorizontalFlip(RandomFlip):
    """Swaps left and right, with probability `p`."""


class RandomVerticalFlip(RandomFlip):
    """Swaps top and bottom, with probability `p`."""


@dataclass(frozen=True, init=False)
class ToFloat:
    """Scales levels to 0-1, as "float32", "float16" or "bfloat16"."""

    dtype: str

    def __init__(self, dtype: Any = "float32") -> None:
        _settle(self, dtype=arguments.float_name(self, dtype))


@dataclass(frozen=True, init=False)
class Normalize:
    """Gives `(x - mean) / std` for each channel, as "float32", "float16" or "bfloat16".

    `mean` and `std`, ImageNet's by default, are on the 0-1 scale, to which integer levels are brought first.
    """

    mean: tuple[float, ...]
    std: tuple[float, ...]
    dtype: str

    def __init__(
        self,
        mean: float | Sequence[float] = (0.485, 0.456, 0.406),
        std: float | Sequence[float] = (0.229, 0.224, 0.225),
        dtype: Any = "float32",
    ) -> None:
        _settle(
            self,
            mean=arguments.finite_numbers(self, "mean", mean),
            std=arguments.finite_numbers(self, "std", std),
            dtype=arguments.float_name(self, dtype),
        )
        if 0 in self.std:
            raise arguments.refusal(self, "std", std, "other than zero")


Geometric = Resize | CenterCrop | RandomCrop | RandomResizedCrop | RandomFlip
