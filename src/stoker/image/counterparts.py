"""What is known of foreign transforms, by their exact class and without importing their libraries."""

from __future__ import annotations

import contextlib
import enum
import pickle
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

#: Those that give the same result every time. Any other is taken to be random.
_DETERMINISTIC = frozenset({
    "CenterCrop", "ConvertImageDtype", "FiveCrop", "Grayscale", "Identity", "ImageClassification",
    "LinearTransformation", "Normalize", "ObjectDetection", "Pad", "PILToTensor", "Resize", "RGB",
    "SemanticSegmentation", "TenCrop", "ToDtype", "ToImage", "ToPILImage", "ToPureTensor", "ToTensor",
})  # fmt: skip
#: Those that leave every pixel in its place, so that a mask still fits.
_IN_PLACE = frozenset({
    "ColorJitter", "ConvertImageDtype", "GaussianBlur", "GaussianNoise", "Grayscale", "Identity", "JPEG",
    "LinearTransformation", "Normalize", "PILToTensor", "RandomAdjustSharpness", "RandomAutocontrast",
    "RandomChannelPermutation", "RandomEqualize", "RandomErasing", "RandomGrayscale", "RandomInvert",
    "RandomPhotometricDistort", "RandomPosterize", "RandomSolarize", "RGB", "ToDtype", "ToImage",
    "ToPILImage", "ToPureTensor", "ToTensor",
})  # fmt: skip
_MAKING_FLOATS = frozenset({
    "ConvertImageDtype", "ImageClassification", "LinearTransformation", "Normalize", "ObjectDetection",
    "SemanticSegmentation", "ToDtype", "ToTensor",
})  # fmt: skip
_TIMM_IN_PLACE = frozenset({"MaybePILToTensor", "MaybeToTensor", "RandomErasing", "ToNumpy", "ToTensor"})
#: Users make subclasses of these that keep only the colour operations, or only set the size.
_WORTH_TRYING = frozenset({
    "_AutoAugmentBase", "AugMix", "AutoAugment", "CenterCrop", "RandAugment", "Resize", "TrivialAugmentWide",
})  # fmt: skip
_CONTAINERS = frozenset({"Compose", "RandomApply", "RandomChoice", "RandomOrder"})


class UntranslatableError(Exception):
    """Its text says why a step runs as it is written, and what would put it on the kernel."""


@dataclass(frozen=True)
class ToForm:
    """Changes no pixel, only what a later foreign step is given: "pil", "tensor" or "tv_image"."""

    form: str
    #: Whether torchvision's own kind of tensor stays one.
    keeps_tv_image: bool = False


class Needs(enum.IntEnum):
    """What a transform must be given for its translation to have the same result. Later ones are stricter."""

    #: Floats, or a PIL image with alpha, or any of the following.
    PIXELS = 0
    #: A uint8 tensor of one or three channels, or the following.
    LEVELS = 1
    #: A grey or RGB PIL image.
    PIL = 2


class Original:
    """Holds a foreign step. It is unpickled only when asked for, which spares a worker its library."""

    def __init__(self, step: Any, pickled: bytes | None = None) -> None:
        self._step, self._pickled = step, pickled

    def get(self) -> Any:
        if self._step is None and self._pickled:
            self._step = pickle.loads(self._pickled)
        return self._step

    def __reduce__(self) -> tuple[Any, ...]:
        # Only a library's own transform is sure to come back from plain pickling.
        if self._pickled is None and library_of(self._step):
            with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):
                self._pickled = pickle.dumps(self._step)
        return Original, (None, self._pickled) if self._pickled else (self._step,)


class StepList:
    """The base of `image.Compose`, which the modules that it is built from cannot import."""

    _steps: tuple[Any, ...]


def torchvision_name(step: object) -> str | None:
    """None for anything else, a subclass included, and for `Lambda`, which is the user's own function."""
    kind = type(step)
    known = kind.__module__.startswith("torchvision.transforms.") and kind.__name__ != "Lambda"
    return kind.__name__ if known else None


def library_of(step: object) -> str | None:
    """Returns "torchvision" or "timm" for an instance of exactly one of their transforms' classes."""
    if type(step).__module__.startswith("timm.data."):
        return "timm"
    return "torchvision" if torchvision_name(step) else None


def is_processor(step: object) -> bool:
    """Whether it is one of Hugging Face's image processors, or a subclass."""
    return any(
        kind.__name__ == "BaseImageProcessor" and kind.__module__.startswith("transformers.")
        for kind in type(step).__mro__
    )


def is_albumentations(step: object) -> bool:
    return any(
        kind.__name__ in ("BaseCompose", "BasicTransform") and kind.__module__.startswith("albumentations.")
        for kind in type(step).__mro__
    )


def flattened(given: Iterable[Any]) -> Iterator[Any]:
    for step in given:
        if isinstance(step, list | tuple):
            yield from flattened(step)
        elif isinstance(step, StepList):
            yield from flattened(step._steps)
        elif torchvision_name(step) == "Compose":
            yield from flattened(step.transforms)
        elif is_processor(step) and type(step).__name__ == "TimmWrapperImageProcessor":
            yield from flattened([step.val_transforms])
        elif torchvision_name(step) != "Identity":
            yield step


def is_random(step: object) -> bool:
    """A user's own function counts as random only once it calls `stoker.rng()`."""
    for kind in type(step).__mro__:
        if kind.__module__.startswith("torchvision.transforms.") and kind.__name__ != "Transform":
            return kind.__name__ not in _DETERMINISTIC and kind.__name__ != "Lambda"
    return is_albumentations(step)


def moves_pixels(step: Any) -> bool | None:
    """Returns None where only trying it can tell. Most subclasses of steps that move pixels count as such."""
    name = torchvision_name(step)
    if name in _CONTAINERS:
        answers = set(map(moves_pixels, step.transforms))
        return True in answers or (None if None in answers else False)
    if library_of(step) == "timm":
        name = type(step).__name__
        return False if name in _TIMM_IN_PLACE else name.startswith("Random") or None
    if name is not None:
        return name not in _IN_PLACE
    parents = (kind.__name__ for kind in type(step).__mro__ if kind.__module__.startswith("torchvision.tr"))
    unsure = {*_IN_PLACE, *_CONTAINERS, *_WORTH_TRYING, "Lambda", "Transform", "_RandomApplyTransform"}
    moves = next(parents, "Transform") not in unsure and getattr(step, "p", None) != 0
    return is_processor(step) or moves or None


def only_tidies_boxes(step: Any) -> bool:
    """Whether it is one of torchvision's steps that clip and drop boxes just as `map_image` does anyway."""
    name = torchvision_name(step)
    drops_alike = name == "SanitizeBoundingBoxes" and max(step.min_size, step.min_area) <= 1
    return drops_alike or name == "ClampBoundingBoxes"


def keeps_levels(step: Any) -> bool:
    """Whether uint8 input is sure to give uint8 output."""
    name = torchvision_name(step)
    if name in _CONTAINERS:
        return all(map(keeps_levels, step.transforms))
    return name is not None and name not in _MAKING_FLOATS
