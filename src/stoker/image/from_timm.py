"""Translates the transforms that timm's `create_transform` puts together."""

from __future__ import annotations

import math
import statistics
from typing import Any

from stoker.image import arguments
from stoker.image.counterparts import ToForm
from stoker.image.policies import ENHANCEMENTS, both_ways, shear
from stoker.image.primitives import Adjust, Affine, Amount, Blur, Choice, Erase, Primitive
from stoker.image.steps import RandomResizedCrop, ToFloat

#: The magnitude at which an operation has its full strength.
_FULL_MAGNITUDE = 10
#: A random magnitude is drawn from this many evenly spaced quantiles of its distribution.
_QUANTILES = 256
#: Pillow's blur has no limit on its taps.
_ANY_SIZE = (255, 255)


def steps_of(step: Any) -> tuple[Any, ...] | None:
    """Returns what one of timm's transforms does to a PIL image, or None where the kernel lacks it."""
    match type(step).__name__:
        case "RandomResizedCropAndInterpolation":
            crops = [
                RandomResizedCrop(step.size, step.scale, step.ratio, how)
                for how in _filters(step, step.interpolation)
            ]
            return (_any_of(crops),)
        case "RandAugment":
            options = tuple((_operation(op),) for op in step.ops)
            if step.choice_weights is None:
                return (Choice.among(options, step.num_layers),)
            return (Choice(options, tuple(map(float, step.choice_weights)), step.num_layers, repeats=False),)
        case "AutoAugment":
            return (Choice.among([_operation(op) for op in policy] for policy in step.policy),)
        case "RandomErasing":
            counts = range(step.min_count, step.max_count + 1)
            return (Choice.maybe(step.probability, Choice.among([_erase(step, n)] * n for n in counts)),)
        case "MaybeToTensor":
            return (ToFloat(),)
        case "MaybePILToTensor":
            return (ToForm("tensor"),)
    return None


def _filters(step: object, given: Any) -> list[str]:
    return [arguments.filter_name(step, each) for each in arguments.listed(given)]


def _any_of(steps: list[Any]) -> Primitive:
    return steps[0] if len(steps) == 1 else Choice.among([step] for step in steps)


def _erase(step: Any, count: int) -> Erase:
    low, high = map(math.exp, step.log_aspect_ratio)
    scale = (step.min_area / max(count, 1), step.max_area / max(count, 1))
    return Erase(
        scale, (low, high), std=(float(step.per_pixel or step.rand_color),), per_pixel=step.per_pixel
    )


def _strengths(op: Any) -> list[float]:
    """Returns equally likely strengths of an `AugmentOp`, where 1 is the full one."""
    shares = [(n + 0.5) / _QUANTILES for n in range(_QUANTILES)]
    if op.magnitude_std == math.inf:
        magnitudes = [op.magnitude * share for share in shares]
    elif op.magnitude_std > 0:
        magnitudes = list(map(statistics.NormalDist(op.magnitude, op.magnitude_std).inv_cdf, shares))
    else:
        magnitudes = [op.magnitude]
    most = op.magnitude_max or _FULL_MAGNITUDE
    return [min(max(magnitude, 0), most) / _FULL_MAGNITUDE for magnitude in magnitudes]


def _operation(op: Any) -> Primitive:
    # An operation that was added or replaced in timm's tables keeps a name, but may do anything.
    functions = [getattr(each, "func", each) for each in (op.aug_fn, op.level_fn or op.aug_fn, type(op))]
    if not all(function.__module__.startswith("timm.") for function in functions):
        raise arguments.refusal(op, "its function", op.aug_fn, "one of timm's")
    strengths = _strengths(op)
    if op.name.startswith(("Rotate", "Shear", "Translate")):
        fill = arguments.fill_levels(op, op.kwargs["fillcolor"])
        step = _any_of([_warp(op, strengths, how, fill) for how in _filters(op, op.kwargs["resample"])])
    else:
        step = _retouch(op.name, strengths)
    return Choice.maybe(min(op.prob, 1.0), step)


def _warp(op: Any, strengths: list[float], interpolation: str, fill: tuple[int, ...]) -> Affine:
    signed = both_ways(strengths)
    if op.name == "Rotate":
        return Affine(interpolation, fill, Amount.among(30 * x for x in signed))
    if op.name in ("ShearX", "ShearY"):
        return shear(op.name, (0.3 * x for x in signed), interpolation, fill)
    relative = op.name.endswith("Rel")
    reach = op.hparams.get("translate_pct", 0.45) if relative else op.hparams["translate_const"]
    shifts = Amount.among(reach * x for x in signed)
    x, y = {"TranslateX": (shifts, Amount()), "TranslateY": (Amount(), shifts)}[op.name.removesuffix("Rel")]
    return Affine(interpolation, fill, shift_x=x, shift_y=y, relative=relative)


def _retouch(name: str, strengths: list[float]) -> Primitive:
    if name in ENHANCEMENTS:
        return Adjust(ENHANCEMENTS[name], Amount.among(0.1 + 1.8 * x for x in strengths))
    if (plain := name.removesuffix("Increasing")) in ENHANCEMENTS:
        return Adjust(ENHANCEMENTS[plain], Amount.among(max(1 + 0.9 * x, 0.1) for x in both_ways(strengths)))
    if name == "GaussianBlur":
        return Blur(_ANY_SIZE, Amount.among(0.1 + 1.9 * min(x, 1) for x in strengths), "edge")
    if name == "GaussianBlurRand":
        return _any_of(
            [Blur(_ANY_SIZE, Amount.between(0.1, max(2 * min(x, 1), 0.01)), "edge") for x in strengths]
        )
    operation, amount = {
        "AutoContrast": ("autocontrast", lambda x: 0),
        "Equalize": ("equalize", lambda x: 0),
        "Invert": ("solarize", lambda x: 0),
        "Desaturate": ("saturation", lambda x: 0.5 - 0.5 * min(x, 1)),
        "Posterize": ("posterize", lambda x: int(4 * x)),
        "PosterizeIncreasing": ("posterize", lambda x: 4 - int(4 * x)),
        "PosterizeOriginal": ("posterize", lambda x: 4 + int(4 * x)),
        "Solarize": ("solarize", lambda x: min(int(256 * x), 256)),
        "SolarizeIncreasing": ("solarize", lambda x: 256 - min(int(256 * x), 256)),
        "SolarizeAdd": ("solarize_add", lambda x: min(int(110 * x), 128)),
    }[name]
    return Adjust(operation, Amount.among(map(amount, strengths)))
