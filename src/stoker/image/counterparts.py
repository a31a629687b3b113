"""What is known of torchvision's transforms, by their exact class and without importing torchvision."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from stoker.core.errors import ConfigError
from stoker.image import steps

#: Those that give the same result every time. Any other is taken to be random.
_DETERMINISTIC = frozenset({
    "CenterCrop", "ConvertImageDtype", "FiveCrop", "Grayscale", "Identity", "LinearTransformation",
    "Normalize", "Pad", "PILToTensor", "Resize", "RGB", "TenCrop", "ToDtype", "ToImage", "ToPILImage",
    "ToPureTensor", "ToTensor",
})  # fmt: skip
#: Those that leave every pixel in its place, so that a mask still fits.
_IN_PLACE = frozenset({
    "ColorJitter", "ConvertImageDtype", "GaussianBlur", "GaussianNoise", "Grayscale", "Identity", "JPEG",
    "LinearTransformation", "Normalize", "PILToTensor", "RandomAdjustSharpness", "RandomAutocontrast",
    "RandomChannelPermutation", "RandomEqualize", "RandomErasing", "RandomGrayscale", "RandomInvert",
    "RandomPhotometricDistort", "RandomPosterize", "RandomSolarize", "RGB", "ToDtype", "ToImage",
    "ToPILImage", "ToPureTensor", "ToTensor",
})  # fmt: skip
_CONTAINERS = frozenset({"Compose", "RandomApply", "RandomChoice", "RandomOrder"})


@dataclass(frozen=True)
class ToLevels:
    """Turns a PIL image into a uint8 tensor."""


class StepList:
    """The base of `image.Compose`, which the modules that it is built from cannot import."""

    _steps: tuple[Any, ...]


def torchvision_name(step: object) -> str | None:
    """None for anything else, a subclass included, and for `Lambda`, which is the user's own function."""
    kind = type(step)
    known = kind.__module__.startswith("torchvision.transforms.") and kind.__name__ != "Lambda"
    return kind.__name__ if known else None


def flattened(given: Iterable[Any]) -> Iterator[Any]:
    for step in given:
        if isinstance(step, list | tuple):
            yield from flattened(step)
        elif isinstance(step, StepList):
            yield from flattened(step._steps)
        elif torchvision_name(step) == "Compose":
            yield from flattened(step.transforms)
        elif torchvision_name(step) not in ("Identity", "ToPureTensor"):
            yield step


def is_random(step: object) -> bool:
    """A user's own function counts as random only once it calls `stoker.rng()`."""
    for kind in type(step).__mro__:
        if kind.__module__.startswith("torchvision.transforms.") and kind.__name__ != "Transform":
            return kind.__name__ not in _DETERMINISTIC and kind.__name__ != "Lambda"
    return False


def moves_pixels(step: Any) -> bool:
    name = torchvision_name(step)
    if name in _CONTAINERS:
        return any(map(moves_pixels, step.transforms))
    return name is not None and name not in _IN_PLACE


def keeps_levels(step: Any) -> bool:
    """Whether uint8 input is sure to give uint8 output."""
    name = torchvision_name(step)
    if name in _CONTAINERS:
        return all(map(keeps_levels, step.transforms))
    return name not in (None, "ConvertImageDtype", "LinearTransformation", "Normalize", "ToDtype", "ToTensor")


def counterpart(step: Any, surely_pil: bool, dtype: str | None) -> object | None:
    """The built-in step that does the same, if any. `dtype` is that of its input, where known."""
    try:
        return _counterpart(step, surely_pil, dtype)
    except ConfigError:
        return None  # an argument that only torchvision has, such as Lanczos


def _counterpart(step: Any, surely_pil: bool, dtype: str | None) -> object | None:
    name = torchvision_name(step)
    if name in ("Resize", "RandomResizedCrop"):
        resize: steps.Resize | steps.RandomResizedCrop = (
            steps.Resize(step.size, step.interpolation, step.max_size)
            if name == "Resize"
            else steps.RandomResizedCrop(step.size, step.scale, step.ratio, step.interpolation)
        )
        # On tensors, antialiasing is optional and "nearest" picks other pixels.
        return resize if surely_pil or (step.antialias and resize.interpolation != "nearest") else None
    if name == "CenterCrop":
        return steps.CenterCrop(step.size)
    if name == "RandomCrop":
        padding = step.padding
        if padding and ".v2." in type(step).__module__:
            left, right, top, bottom = padding
            padding = (left, top, right, bottom)
        return steps.RandomCrop(step.size, padding, step.pad_if_needed, step.fill, step.padding_mode)
    if name in ("RandomHorizontalFlip", "RandomVerticalFlip"):
        return getattr(steps, name)(step.p)
    if name in ("ToImage", "PILToTensor"):
        return ToLevels()
    if name == "ToTensor":
        return steps.ToFloat()
    if name == "ToDtype" and str(step.dtype) == "torch.uint8" and dtype == "uint8":
        return ToLevels()
    if name == "ConvertImageDtype" or (name == "ToDtype" and step.scale):
        return steps.ToFloat(step.dtype)
    if name == "Normalize" and dtype:
        return steps.Normalize(step.mean, step.std, "float32" if dtype == "uint8" else dtype)
    return None
