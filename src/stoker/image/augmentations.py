"""The public steps that change colours, warp and erase. Each says which primitives it stands for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from stoker.image import arguments
from stoker.image.primitives import Adjust, Affine, Amount, Blur, Choice, Erase, Primitive
from stoker.image.steps import Step

Range = tuple[float, float]
#: More taps than this would each weigh less than the kernel's fixed point can hold.
_MOST_TAPS = 4095


class Augmentation(Step):
    def _primitives(self) -> tuple[Primitive, ...]:
        raise NotImplementedError


@dataclass(frozen=True, init=False)
class ColorJitter(Augmentation):
    """Changes brightness, contrast, saturation and hue by random amounts, in a random order.

    Each is a pair (lowest, highest), or one number for the reach on either side of no change. The first three
    are factors. `hue` is a share of the colour circle, from -0.5 to 0.5.
    """

    brightness: Range | None
    contrast: Range | None
    saturation: Range | None
    hue: Range | None

    def __init__(
        self,
        brightness: float | Sequence[float] | None = None,
        contrast: float | Sequence[float] | None = None,
        saturation: float | Sequence[float] | None = None,
        hue: float | Sequence[float] | None = None,
    ) -> None:
        for name, value in {"brightness": brightness, "contrast": contrast, "saturation": saturation}.items():
            factors = arguments.around(self, name, 0 if value is None else value, middle=1, least=0)
            self._settle(**{name: None if factors == (1, 1) else factors})
        turns = arguments.around(self, "hue", 0 if hue is None else hue, least=-0.5, most=0.5)
        self._settle(hue=None if turns == (0, 0) else turns)

    def _primitives(self) -> tuple[Primitive, ...]:
        changes = [[Adjust(name, Amount.between(*ends))] for name, ends in vars(self).items() if ends]
        return (Choice.among(changes, len(changes), repeats=False),)


@dataclass(frozen=True)
class RandomGrayscale(Augmentation):
    """Turns the image grey with probability `p`. It keeps its number of channels."""

    p: float = 0.1

    def __post_init__(self) -> None:
        self._settle(p=arguments.probability(self, self.p))

    def _primitives(self) -> tuple[Primitive, ...]:
        return (Choice.maybe(self.p, Adjust("saturation", Amount.among([0]))),)


@dataclass(frozen=True, init=False)
class GaussianBlur(Augmentation):
    """Blurs with a random `sigma`, in pixels. `kernel_size` is one odd number, or (width, height)."""

    kernel_size: tuple[int, int]
    sigma: Range

    def __init__(self, kernel_size: int | Sequence[int], sigma: float | Sequence[float] = (0.1, 2.0)) -> None:
        sides = arguments.whole_numbers(self, "kernel_size", kernel_size, (1, 2), most=_MOST_TAPS)
        if not all(side % 2 for side in sides):
            raise arguments.refusal(self, "kernel_size", kernel_size, "odd")
        ends = arguments.listed(sigma)
        self._settle(
            kernel_size=(sides[0], sides[-1]),
            sigma=arguments.bounds(self, "sigma", ends * 2 if len(ends) == 1 else sigma, may_be_zero=False),
        )

    def _primitives(self) -> tuple[Primitive, ...]:
        return (Blur(self.kernel_size[::-1], Amount.between(*self.sigma)),)


@dataclass(frozen=True)
class RandomSolarize(Augmentation):
    """Inverts the levels from `threshold` up, with probability `p`. After `ToFloat` that is from 0 to 1."""

    threshold: float
    p: float = 0.5

    def __post_init__(self) -> None:
        threshold, *others = arguments.finite_numbers(self, "threshold", self.threshold)
        if others:
            raise arguments.refusal(self, "threshold", self.threshold, "one number")
        self._settle(threshold=threshold, p=arguments.probability(self, self.p))

    def _primitives(self) -> tuple[Primitive, ...]:
        return (Choice.maybe(self.p, Adjust("solarize", Amount.among([self.threshold]), on_own_scale=True)),)


@dataclass(frozen=True, init=False)
class RandomErasing(Augmentation):
    """Overwrites a random rectangle with probability `p`. It usually comes last, after `Normalize`.

    `scale` bounds the rectangle's share of the area, and `ratio` its height over its width. `value` is a
    number, one for each channel, or "random" for noise from the standard normal distribution. `inplace` makes
    no difference.
    """

    p: float
    scale: Range
    ratio: Range
    value: tuple[float, ...] | str

    def __init__(
        self,
        p: float = 0.5,
        scale: Sequence[float] = (0.02, 0.33),
        ratio: Sequence[float] = (0.3, 3.3),
        value: float | Sequence[float] | str = 0.0,
        inplace: bool = False,
    ) -> None:
        self._settle(
            p=arguments.probability(self, p),
            scale=arguments.bounds(self, "scale", scale, may_be_zero=True),
            ratio=arguments.bounds(self, "ratio", ratio, may_be_zero=False),
            value=arguments.one_of(self, "value", value, ("random",))
            if isinstance(value, str)
            else arguments.finite_numbers(self, "value", value),
        )
        if self.scale[1] > 1:
            raise arguments.refusal(self, "scale", scale, "shares of the area, from 0 to 1")

    def _primitives(self) -> tuple[Primitive, ...]:
        if isinstance(self.value, str):
            return (Choice.maybe(self.p, Erase(self.scale, self.ratio, std=(1.0,), per_pixel=True)),)
        return (Choice.maybe(self.p, Erase(self.scale, self.ratio, self.value)),)


@dataclass(frozen=True, init=False)
class RandomRotation(Augmentation):
    """Turns the image anticlockwise by a random angle: (lowest, highest), or up to `degrees` either way.

    It turns about `center` (x, y), by default the middle. With `expand`, the result grows to hold all of the
    image. What lies outside the image gets `fill`, a level or one for each channel.
    """

    degrees: Range
    interpolation: str
    expand: bool
    center: tuple[float, ...] | None
    fill: tuple[int, ...]

    def __init__(
        self,
        degrees: float | Sequence[float],
        interpolation: Any = "nearest",
        expand: bool = False,
        center: Sequence[float] | None = None,
        fill: int | Sequence[int] | None = 0,
    ) -> None:
        self._settle(
            degrees=arguments.around(self, "degrees", degrees),
            interpolation=arguments.filter_name(self, interpolation),
            expand=bool(expand),
            center=arguments.point(self, "center", center),
            fill=arguments.fill_levels(self, fill),
        )

    def _primitives(self) -> tuple[Primitive, ...]:
        angle = Amount.between(-self.degrees[0], -self.degrees[1])
        return (Affine(self.interpolation, self.fill, angle, center=self.center, expand=self.expand),)


@dataclass(frozen=True, init=False)
class RandomAffine(Augmentation):
    """Shears, turns clockwise, zooms and shifts the image by random amounts, and keeps its size.

    `degrees` is (lowest, highest), or one number for either way. So is `shear`, along x; four numbers add a
    range along y. `translate` holds the largest shifts, as shares of (width, height). `scale` bounds the
    zoom. `center` (x, y) stays in place but for the shift. What lies outside the image gets `fill`.
    """

    degrees: Range
    translate: tuple[float, ...]
    scale: Range
    shear: tuple[float, ...]
    interpolation: str
    fill: tuple[int, ...]
    center: tuple[float, ...] | None

    def __init__(
        self,
        degrees: float | Sequence[float],
        translate: Sequence[float] | None = None,
        scale: Sequence[float] | None = None,
        shear: float | Sequence[float] | None = None,
        interpolation: Any = "nearest",
        fill: int | Sequence[int] | None = 0,
        center: Sequence[float] | None = None,
    ) -> None:
        shares = arguments.point(self, "translate", translate) or (0.0, 0.0)
        if not all(0 <= share <= 1 for share in shares):
            raise arguments.refusal(
                self, "translate", translate, "shares of the width and height, from 0 to 1"
            )
        slants = arguments.listed(0 if shear is None else shear)
        along_x, along_y = (slants[:2], slants[2:]) if len(slants) == 4 else (slants, 0)
        self._settle(
            degrees=arguments.around(self, "degrees", degrees),
            translate=shares,
            scale=arguments.bounds(self, "scale", (1, 1) if scale is None else scale, may_be_zero=False),
            shear=arguments.around(self, "shear", along_x) + arguments.around(self, "shear", along_y),
            interpolation=arguments.filter_name(self, interpolation),
            fill=arguments.fill_levels(self, fill),
            center=arguments.point(self, "center", center),
        )

    def _primitives(self) -> tuple[Primitive, ...]:
        x, y = self.translate
        affine = Affine(
            self.interpolation,
            self.fill,
            angle=Amount.between(*self.degrees),
            zoom=Amount.between(*self.scale),
            shift_x=Amount.between(-x, x),
            shift_y=Amount.between(-y, y),
            shear_x=Amount.between(*self.shear[:2]),
            shear_y=Amount.between(*self.shear[2:]),
            relative=True,
            rounding="nearest",
            center=self.center,
        )
        return (affine,)
