"""The public steps that choose among other steps."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from stoker.image import arguments
from stoker.image.augmentations import Augmentation
from stoker.image.primitives import Adjust, Affine, Amount, Choice, Primitive
from stoker.image.steps import Step

#: The operations of RandAugment and TrivialAugmentWide, by torchvision's names.
_OPERATIONS = (
    "Identity", "ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate", "Brightness", "Color", "Contrast",
    "Sharpness", "Posterize", "Solarize", "AutoContrast", "Equalize",
)  # fmt: skip
ENHANCEMENTS = {
    "Brightness": "brightness",
    "Color": "saturation",
    "Contrast": "contrast",
    "Sharpness": "sharpness",
}
#: Far more than any recipe uses. They bound the time that a row and a step's description can take.
_MOST_OPERATIONS, _MOST_BINS = 1000, 10_000


def shear(name: str, slopes: Iterable[float], interpolation: str, fill: tuple[int, ...]) -> Affine:
    """Returns "ShearX" or "ShearY" as the policies have it: by a slope, and about the top left corner."""
    angles = Amount.among(math.degrees(math.atan(slope)) for slope in slopes)
    along_x, along_y = (angles, Amount()) if name == "ShearX" else (Amount(), angles)
    return Affine(interpolation, fill, shear_x=along_x, shear_y=along_y, center=(0.0, 0.0))


def both_ways(values: Iterable[float]) -> list[float]:
    return [sign * value for value in values for sign in (1, -1)]


@dataclass(frozen=True)
class Strongest:
    """How far each of a policy's operations goes at the highest magnitude."""

    slope: float = 0.3
    shift: float = 150 / 331
    #: Whether the shift is a share of the image's side rather than pixels.
    relative: bool = True
    degrees: float = 30.0
    factor: float = 0.9
    dropped_bits: int = 4

    def operation(
        self, name: str, strengths: Sequence[float], interpolation: str, fill: tuple[int, ...]
    ) -> tuple[Primitive, ...]:
        """Returns one of torchvision's operations, at any of `strengths` from 0 to 1."""
        signed = both_ways(strengths)
        step: Primitive
        if name in ("ShearX", "ShearY"):
            step = shear(name, (self.slope * x for x in signed), interpolation, fill)
        elif name in ("TranslateX", "TranslateY"):
            shifts = Amount.among(self.shift * x for x in signed)
            x, y = (shifts, Amount()) if name == "TranslateX" else (Amount(), shifts)
            step = Affine(
                interpolation, fill, shift_x=x, shift_y=y, relative=self.relative, rounding="toward_zero"
            )
        elif name == "Rotate":
            step = Affine(interpolation, fill, Amount.among(self.degrees * x for x in signed))
        elif name in ENHANCEMENTS:
            step = Adjust(ENHANCEMENTS[name], Amount.among(1 + self.factor * x for x in signed))
        elif name == "Posterize":
            step = Adjust("posterize", Amount.among(8 - round(self.dropped_bits * x) for x in strengths))
        elif name == "Solarize":
            step = Adjust("solarize", Amount.among(round(255 * (1 - x), 6) for x in strengths))
        elif name == "Invert":
            step = Adjust("solarize", Amount.among([0]))
        elif name == "Identity":
            return ()
        else:
            step = Adjust({"AutoContrast": "autocontrast", "Equalize": "equalize"}[name])
        return (step,)


@dataclass(frozen=True, init=False)
class RandAugment(Augmentation):
    """Applies `num_ops` operations, each one of torchvision's fourteen, at one strength.

    `magnitude` is that strength, from 0 to `num_magnitude_bins - 1`. Shears, shifts and turns resample with
    `interpolation`, and put `fill` where they leave no image.
    """

    num_ops: int
    magnitude: int
    num_magnitude_bins: int
    interpolation: str
    fill: tuple[int, ...]

    def __init__(
        self,
        num_ops: int = 2,
        magnitude: int = 9,
        num_magnitude_bins: int = 31,
        interpolation: Any = "nearest",
        fill: int | Sequence[int] | None = None,
    ) -> None:
        bins = arguments.whole_number(self, "num_magnitude_bins", num_magnitude_bins, 2, _MOST_BINS)
        self._settle(
            num_ops=arguments.whole_number(self, "num_ops", num_ops, 0, _MOST_OPERATIONS),
            magnitude=arguments.whole_number(self, "magnitude", magnitude, 0, bins - 1),
            num_magnitude_bins=bins,
            interpolation=arguments.filter_name(self, interpolation),
            fill=arguments.fill_levels(self, fill),
        )

    def _primitives(self) -> tuple[Primitive, ...]:
        strength = [self.magnitude / (self.num_magnitude_bins - 1)]
        options = (
            Strongest().operation(name, strength, self.interpolation, self.fill) for name in _OPERATIONS
        )
        return (Choice.among(options, self.num_ops),)


@dataclass(frozen=True, init=False)
class TrivialAugmentWide(Augmentation):
    """Applies one of torchvision's fourteen operations, at one of `num_magnitude_bins` strengths."""

    num_magnitude_bins: int
    interpolation: str
    fill: tuple[int, ...]

    def __init__(
        self,
        num_magnitude_bins: int = 31,
        interpolation: Any = "nearest",
        fill: int | Sequence[int] | None = None,
    ) -> None:
        self._settle(
            num_magnitude_bins=arguments.whole_number(
                self, "num_magnitude_bins", num_magnitude_bins, 2, _MOST_BINS
            ),
            interpolation=arguments.filter_name(self, interpolation),
            fill=arguments.fill_levels(self, fill),
        )

    def _primitives(self) -> tuple[Primitive, ...]:
        wide = Strongest(slope=0.99, shift=32.0, relative=False, degrees=135.0, factor=0.99, dropped_bits=6)
        strengths = [n / (self.num_magnitude_bins - 1) for n in range(self.num_magnitude_bins)]
        return (
            Choice.among(
                wide.operation(name, strengths, self.interpolation, self.fill) for name in _OPERATIONS
            ),
        )


@dataclass(frozen=True, init=False)
class RandomApply(Step):
    """Applies a list of steps with probability `p`. They may be foreign transforms and functions too."""

    transforms: tuple[Any, ...]
    p: float

    def __init__(self, transforms: Iterable[Any], p: float = 0.5) -> None:
        if not isinstance(transforms, Iterable) or isinstance(transforms, str):
            transforms = [transforms]
        self._settle(transforms=tuple(transforms), p=arguments.probability(self, p))
