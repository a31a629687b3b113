"""The public steps that crop, resize, pad, flip and convert.

They only hold their arguments. `geometry` and `conversion` work out what they do to an image.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from stoker.core.keys import KeyParts, key_parts
from stoker.image import arguments


class Step:
    """The base of all public steps, which are frozen dataclasses."""

    def _settle(self, **values: object) -> None:
        vars(self).update(values)

    def key_parts(self) -> KeyParts:
        # The names and the order of the fields are therefore part of the keys of users' caches.
        names = (field.name for field in fields(self))  # type: ignore[arg-type]
        return key_parts(type(self).__qualname__, self, *names)


def _require_antialias(step: object, antialias: object) -> None:
    if antialias is not True and antialias is not None:
        raise arguments.refusal(step, "antialias", antialias, "True, as it always is for a PIL image")


@dataclass(frozen=True, init=False)
class Resize(Step):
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
        self._settle(size=sides, interpolation=arguments.filter_name(self, interpolation), max_size=max_size)


@dataclass(frozen=True, init=False)
class CenterCrop(Step):
    """Keeps the middle: (height, width), or one number for a square. A smaller image is padded with zeros."""

    size: tuple[int, int]
    _draws: ClassVar[int] = 0

    def __init__(self, size: int | Sequence[int]) -> None:
        self._settle(size=arguments.height_and_width(self, size))


@dataclass(frozen=True, init=False)
class ProcessorCrop(CenterCrop):
    """A `CenterCrop` whose corner is rounded down, as in Hugging Face's image processors."""

    #: Whether the odd pixel of a small image's padding goes before the image or after it.
    pads_before: bool

    def __init__(self, size: int | Sequence[int], *, pads_before: bool) -> None:
        super().__init__(size)
        self._settle(pads_before=pads_before)


@dataclass(frozen=True, init=False)
class RandomCrop(Step):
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
        self._settle(
            size=arguments.height_and_width(self, size),
            padding=(sides * 4)[:4],
            pad_if_needed=bool(pad_if_needed),
            fill=arguments.whole_numbers(self, "fill", fill, (1, 3, 4), least=0, most=255),
            padding_mode=arguments.one_of(self, "padding_mode", padding_mode, arguments.BORDERS),
        )


@dataclass(frozen=True, init=False)
class RandomResizedCrop(Step):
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
        self._settle(
            size=arguments.height_and_width(self, size),
            scale=arguments.bounds(self, "scale", scale, may_be_zero=True),
            ratio=arguments.bounds(self, "ratio", ratio, may_be_zero=False),
            interpolation=arguments.filter_name(self, interpolation),
        )


@dataclass(frozen=True)
class RandomFlip(Step):
    p: float = 0.5
    _draws: ClassVar[int] = 1

    def __post_init__(self) -> None:
        self._settle(p=arguments.probability(self, self.p))


class RandomHorizontalFlip(RandomFlip):
    """Swaps left and right, with probability `p`."""


class RandomVerticalFlip(RandomFlip):
    """Swaps top and bottom, with probability `p`."""


@dataclass(frozen=True, init=False)
class Pad(Step):
    """Adds a border: one number, (sides, top and bottom) or (left, top, right, bottom).

    Negative numbers crop. `padding_mode` is "constant" (with `fill`, a level or one for each channel),
    "edge", "reflect" or "symmetric".
    """

    padding: tuple[int, int, int, int]
    fill: tuple[int, ...]
    padding_mode: str
    _draws: ClassVar[int] = 0

    def __init__(
        self, padding: int | Sequence[int], fill: int | Sequence[int] = 0, padding_mode: str = "constant"
    ) -> None:
        sides = arguments.whole_numbers(self, "padding", padding, (1, 2, 4), least=-arguments.LONGEST_SIDE)
        self._settle(
            padding=(sides * 4)[:4],
            fill=arguments.fill_levels(self, fill),
            padding_mode=arguments.one_of(self, "padding_mode", padding_mode, arguments.BORDERS),
        )


@dataclass(frozen=True, init=False)
class ScaleJitter(Step):
    """Resizes to fit `target_size`, times a random factor from `scale_range`. It keeps the aspect ratio.

    As in torchvision, the first number of `target_size` bounds the width and the second the height.
    """

    target_size: tuple[int, int]
    scale_range: tuple[float, float]
    interpolation: str
    _draws: ClassVar[int] = 1

    def __init__(
        self,
        target_size: int | Sequence[int],
        scale_range: Sequence[float] = (0.1, 2.0),
        interpolation: Any = "bilinear",
        antialias: bool | None = True,
    ) -> None:
        _require_antialias(self, antialias)
        self._settle(
            target_size=arguments.height_and_width(self, target_size, "target_size"),
            scale_range=arguments.bounds(self, "scale_range", scale_range, may_be_zero=False),
            interpolation=arguments.filter_name(self, interpolation),
        )


@dataclass(frozen=True, init=False)
class RandomShortestSize(Step):
    """Resizes the shorter side to one of `min_size`, or less where the longer would exceed `max_size`."""

    min_size: tuple[int, ...]
    max_size: int | None
    interpolation: str
    _draws: ClassVar[int] = 1

    def __init__(
        self,
        min_size: int | Sequence[int],
        max_size: int | None = None,
        interpolation: Any = "bilinear",
        antialias: bool | None = True,
    ) -> None:
        _require_antialias(self, antialias)
        sides = arguments.listed(min_size) or [min_size]
        self._settle(
            min_size=tuple(arguments.whole_number(self, "min_size", side) for side in sides),
            max_size=None if max_size is None else arguments.whole_number(self, "max_size", max_size),
            interpolation=arguments.filter_name(self, interpolation),
        )


@dataclass(frozen=True, init=False)
class Letterbox(Step):
    """Resizes to fit `size`, keeping the aspect ratio, and pads both sides evenly with the level `fill`."""

    size: tuple[int, int]
    fill: tuple[int, ...]
    interpolation: str
    _draws: ClassVar[int] = 0

    def __init__(self, size: int | Sequence[int], fill: int | Sequence[int] = 114) -> None:
        self._settle(
            size=arguments.height_and_width(self, size),
            fill=arguments.fill_levels(self, fill),
            interpolation="bilinear",
        )


@dataclass(frozen=True, init=False)
class AspectBuckets(Step):
    """Resizes to cover whichever of `sizes`, each (height, width), is nearest in shape, and crops to it.

    Among sizes of one shape it takes the nearest in area. `crop` is "random" or "center". `map_image` adds
    the int64 column `bucket`, the index of that size, so that `Loader(group_by="bucket")` makes batches of
    one shape. No step that changes the size may come before it.

    A loader needs every row's bucket before its first batch. For that it scans the node that
    `stoker.image_headers.from_headers(node, "bucket")` returns, which reads only the images' headers.
    """

    sizes: tuple[tuple[int, int], ...]
    crop: str
    interpolation: str

    def __init__(self, sizes: Sequence[Sequence[int]], crop: str = "random") -> None:
        pairs = list(map(arguments.listed, arguments.listed(sizes)))
        if not pairs or any(len(pair) != 2 for pair in pairs):
            raise arguments.refusal(self, "sizes", sizes, "a list of pairs, (height, width)")
        self._settle(
            sizes=tuple(arguments.height_and_width(self, pair, "each of sizes") for pair in pairs),
            crop=arguments.one_of(self, "crop", crop, ("random", "center")),
            interpolation="bilinear",
        )

    @property
    def _draws(self) -> int:
        return 2 if self.crop == "random" else 0


@dataclass(frozen=True, init=False)
class ToFloat(Step):
    """Scales levels to 0-1, as "float32", "float16" or "bfloat16"."""

    dtype: str

    def __init__(self, dtype: Any = "float32") -> None:
        self._settle(dtype=arguments.float_name(self, dtype))


@dataclass(frozen=True, init=False)
class Normalize(Step):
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
        self._settle(
            mean=arguments.finite_numbers(self, "mean", mean),
            std=arguments.finite_numbers(self, "std", std),
            dtype=arguments.float_name(self, dtype),
        )
        if 0 in self.std:
            raise arguments.refusal(self, "std", std, "other than zero")


Geometric = (
    Resize
    | CenterCrop
    | RandomCrop
    | RandomResizedCrop
    | RandomFlip
    | Pad
    | ScaleJitter
    | RandomShortestSize
    | Letterbox
    | AspectBuckets
)
