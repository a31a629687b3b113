"""Rewrites any step that the kernel can run as primitives, or says why it cannot."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from stoker.core.errors import ConfigError
from stoker.image import augmentations, from_timm, policies, presets, released, steps
from stoker.image.arguments import listed
from stoker.image.augmentations import Augmentation
from stoker.image.counterparts import (
    Needs,
    ToForm,
    UntranslatableError,
    flattened,
    is_albumentations,
    library_of,
    torchvision_name,
)
from stoker.image.policies import RandomApply, Strongest
from stoker.image.primitives import Adjust, Amount, Choice, Erase, Primitive, leaves, rewritten, step_with
from stoker.image.steps import Geometric, Normalize, ToFloat

#: torchvision's transforms whose attributes are the arguments of the built-in step of the same name.
_SAME_ARGUMENTS = {
    "ColorJitter": (augmentations, "brightness", "contrast", "saturation", "hue"),
    "GaussianBlur": (augmentations, "kernel_size", "sigma"),
    "Pad": (steps, "padding", "fill", "padding_mode"),
    "RandAugment": (policies, "num_ops", "magnitude", "num_magnitude_bins", "interpolation", "fill"),
    "RandomAffine": (
        augmentations,
        "degrees",
        "translate",
        "scale",
        "shear",
        "interpolation",
        "fill",
        "center",
    ),
    "RandomGrayscale": (augmentations, "p"),
    "RandomRotation": (augmentations, "degrees", "interpolation", "expand", "center", "fill"),
    "RandomShortestSize": (steps, "min_size", "max_size", "interpolation"),
    "RandomSolarize": (augmentations, "threshold", "p"),
    "ScaleJitter": (steps, "target_size", "scale_range", "interpolation"),
    "TrivialAugmentWide": (policies, "num_magnitude_bins", "interpolation", "fill"),
}
#: Those that apply one operation with probability `p`: the operation, and the attribute with its amount.
_ONE_OPERATION = {
    "RandomAdjustSharpness": ("sharpness", "sharpness_factor"),
    "RandomAutocontrast": ("autocontrast", None),
    "RandomEqualize": ("equalize", None),
    "RandomInvert": ("solarize", None),
    "RandomPosterize": ("posterize", "bits"),
}
#: The type under which a dict of fills has the image's, by the image's form.
_FILL_KEYS = {"pil": "PIL.Image", "tv_image": "torchvision.Image", "tensor": "torch.Tensor"}
#: AutoAugment's magnitudes run from 0 to this.
_STRONGEST_MAGNITUDE = 9


@dataclass(frozen=True)
class Input:
    """What is known of a step's input before any image is seen. After a foreign step, both are None."""

    form: str | None = "pil"
    dtype: str | None = "uint8"


@dataclass(frozen=True)
class Translation:
    steps: tuple[Primitive | ToFloat | Normalize | ToForm, ...]
    needs: Needs = Needs.PIXELS
    #: Whether the steps stand for a whole pipeline, and take any input as if the user had listed them.
    unfolded: bool = False


def translated(step: Any, given: Input) -> Translation:
    """Raises UntranslatableError for a step that must run as it is written."""
    if isinstance(step, Geometric | ToFloat | Normalize):
        return Translation((step,))
    if isinstance(step, Augmentation):
        return Translation(step._primitives())
    if isinstance(step, RandomApply):
        primitives, needs = _inside(step, step.transforms, given)
        return Translation((Choice.maybe(step.p, *primitives),), needs)
    try:
        translation = _foreign(step, given)
    except ConfigError as error:
        raise UntranslatableError(f"The kernel lacks one of its arguments. {error}") from None
    except (AttributeError, LookupError):
        raise UntranslatableError(
            "It comes from a release of its library that Stoker does not know."
        ) from None
    if translation.needs == Needs.PIL and given.form not in ("pil", None):
        raise UntranslatableError(
            "On a tensor it differs from the kernel's. Put it before the conversion to one."
        )
    return translation


def _foreign(step: Any, given: Input) -> Translation:
    library, name = library_of(step), type(step).__name__
    if (unfolded := presets.steps_of(step)) is not None:
        return Translation(tuple(unfolded), unfolded=True)
    if library == "timm" and (made := from_timm.steps_of(step)):
        return Translation(made, Needs.PIXELS if name == "RandomErasing" else Needs.PIL)
    if library == "torchvision" and (translation := _torchvision(step, name, given)):
        return translation
    if is_albumentations(step):
        raise UntranslatableError(
            "Albumentations runs as written. Crops, resizes and flips are quicker as steps of stoker.image."
        )
    if library:
        raise UntranslatableError(
            "The kernel has no counterpart of it. Use a step of stoker.image, if one does the same."
        )
    parent = next((kind for kind in type(step).__mro__ if kind.__module__.startswith("torchvision.")), None)
    if parent and parent.__name__ not in ("Lambda", "Transform"):
        raise UntranslatableError(f"It is a subclass, which may do anything. Use {parent.__name__} itself.")
    raise UntranslatableError("It is your own code. Use a step of stoker.image, if one does the same.")


def _torchvision(step: Any, name: str, given: Input) -> Translation | None:
    if isinstance(getattr(step, "fill", None), dict):
        return _with_fills(step, name, given)
    if name == "ToDtype" and isinstance(step.dtype, dict):
        raise UntranslatableError(
            "Its dtype is a dict. Pass one dtype, as in ToDtype(torch.float32, scale=True)."
        )
    if built_in := released.counterpart(step, surely_pil=False, dtype=given.dtype):
        return Translation((built_in,))
    if built_in := released.counterpart(step, surely_pil=True, dtype=given.dtype):
        return Translation((built_in,), Needs.PIXELS if given.form == "pil" else Needs.PIL)
    if name == "Normalize":
        raise UntranslatableError("It is given the result of a Python step. Put that step before ToTensor.")
    if name == "ToPureTensor":
        return Translation((ToForm("tensor"),) if given.form == "tv_image" else ())
    if name == "ToPILImage" and step.mode is None and given.dtype == "uint8":
        return Translation((ToForm("pil"),), Needs.LEVELS)
    if name == "ToPILImage" and step.mode in ("L", "RGB") and given == Input():
        # It was written for the stored arrays, which have been decoded to an image already.
        return Translation((Adjust("channels", Amount.among([len(step.mode)])), ToForm("pil")), Needs.LEVELS)
    if name in ("RandomApply", "RandomChoice", "RandomOrder"):
        return _container(step, name, given)
    if (primitives := _torchvision_primitives(step, name)) is None:
        return None
    # On tensors, torchvision need not antialias, finds other nearest pixels, and expands by other amounts.
    resizes = name in ("ScaleJitter", "RandomShortestSize")
    if getattr(step, "expand", False) or (
        resizes and (not step.antialias or primitives[0].interpolation == "nearest")
    ):
        return Translation(primitives, Needs.PIL)
    erases = all(isinstance(leaf, Erase) for leaf in leaves(primitives))
    return Translation(primitives, Needs.PIXELS if erases else Needs.LEVELS)


def _with_fills(step: Any, name: str, given: Input) -> Translation | None:
    """Translates a transform whose `fill` is a dict by the type of input. Its steps get a `mask_fill`."""
    fills = {
        kind if isinstance(kind, str) else f"{kind.__module__.partition('.')[0]}.{kind.__name__}": value
        for kind, value in step.fill.items()
    }
    own = _FILL_KEYS.get(given.form or "pil")
    plain = copy.copy(step)
    plain.fill = (
        next((fills[kind] for kind in (own, "others", *_FILL_KEYS.values()) if kind in fills), 0) or 0
    )
    translation = _torchvision(plain, name, given)
    if translation is None or (fill := fills.get("torchvision.Mask", fills.get("others"))) is None:
        return translation
    if len(numbers := set(listed(fill))) != 1 or (number := numbers.pop()) % 1:
        raise UntranslatableError("Its fill for masks is not one whole number.")
    primitives: Any = translation.steps
    return Translation(
        rewritten(primitives, lambda leaf: step_with(leaf, mask_fill=int(number))),
        max(translation.needs, Needs.LEVELS),
    )


def _torchvision_primitives(step: Any, name: str) -> tuple[Any, ...] | None:
    if name in _SAME_ARGUMENTS:
        module, *attributes = _SAME_ARGUMENTS[name]
        built_in = getattr(module, name)(*(getattr(step, str(attribute)) for attribute in attributes))
        return translated(built_in, Input()).steps
    if name in _ONE_OPERATION:
        operation, attribute = _ONE_OPERATION[name]
        return (
            Choice.maybe(
                step.p, Adjust(operation, Amount.among([getattr(step, attribute) if attribute else 0]))
            ),
        )
    if name == "RandomErasing":
        value = "random" if step.value is None else step.value
        return augmentations.RandomErasing(step.p, step.scale, step.ratio, value)._primitives()
    if name == "RGB" or (name == "Grayscale" and step.num_output_channels in (1, 3)):
        counts = [3] if name == "RGB" else sorted({1, step.num_output_channels})
        return tuple(Adjust("channels", Amount.among([count])) for count in counts)
    if name == "AutoAugment":
        like = policies.RandAugment(interpolation=step.interpolation, fill=step.fill)

        def maybe(operation: str, p: float, magnitude: int | None) -> Choice:
            strengths = [(magnitude or 0) / _STRONGEST_MAGNITUDE]
            return Choice.maybe(
                p, *Strongest().operation(operation, strengths, like.interpolation, like.fill)
            )

        chosen = step.policies if hasattr(step, "policies") else step._policies
        return (Choice.among([maybe(*each) for each in policy] for policy in chosen),)
    return None


def _container(step: Any, name: str, given: Input) -> Translation:
    if name == "RandomApply":
        return translated(RandomApply(step.transforms, step.p), given)
    inner = [_inside(step, [each], given) for each in step.transforms]
    options, needs = tuple(primitives for primitives, _ in inner), max(needs for _, needs in inner)
    if name == "RandomOrder":
        return Translation((Choice.among(options, len(options), repeats=False),), needs)
    weights = tuple(map(float, step.p or [1] * len(options)))
    if len(weights) != len(options) or not (min(weights) >= 0 and 0 < sum(weights) < float("inf")):
        raise UntranslatableError("Its p is not a weight for each transform.")
    return Translation((Choice(options, weights),), needs)


def _inside(container: Any, inner: Iterable[Any], given: Input) -> tuple[tuple[Any, ...], Needs]:
    """Translates the steps that a container holds, which must all become primitives."""
    primitives: list[Any] = []
    needs = Needs.PIXELS
    for step in flattened(inner):
        name = getattr(step, "__name__", type(step).__name__)
        try:
            translation = translated(step, given)
        except UntranslatableError as error:
            fix = (
                " In image.RandomApply, only that step would."
                if torchvision_name(container) == "RandomApply"
                else ""
            )
            raise UntranslatableError(f"It holds {name}, which runs in Python. {error}{fix}") from None
        if not all(isinstance(each, Primitive) for each in translation.steps):
            raise UntranslatableError(
                f"It holds {name}, which changes the image's type. Move that out of it."
            )
        primitives += translation.steps
        needs = max(needs, translation.needs)
    return tuple(primitives), needs
