"""What the first release made of a list of steps. Users' draws, checkpoints and caches depend on it.

A step that ran on the kernel then takes its draws from the start of a row's stream, in order. Every other
step took none, so now that it runs on the kernel it draws further along. Nothing here may change.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from stoker.core.errors import ConfigError
from stoker.core.keys import KeyParts, key_parts
from stoker.image import steps
from stoker.image.conversion import Conversion
from stoker.image.counterparts import Original, ToForm, torchvision_name
from stoker.image.decode import Decoder
from stoker.image.steps import (
    CenterCrop,
    Normalize,
    RandomCrop,
    RandomFlip,
    RandomResizedCrop,
    Resize,
    ToFloat,
)

ReleasedGeometric = Resize | CenterCrop | RandomCrop | RandomResizedCrop | RandomFlip


def counterpart(step: Any, surely_pil: bool, dtype: str | None) -> Any:
    """Returns the built-in step for one of the transforms that the release translated, or else None.

    `dtype` is that of its input, where known. An argument that only torchvision has raises a ConfigError.
    """
    name = torchvision_name(step)
    if name in ("Resize", "RandomResizedCrop"):
        resize: Resize | RandomResizedCrop = (
            Resize(step.size, step.interpolation, step.max_size)
            if name == "Resize"
            else RandomResizedCrop(step.size, step.scale, step.ratio, step.interpolation)
        )
        # On tensors, antialiasing is optional and "nearest" picks other pixels.
        return resize if surely_pil or (step.antialias and resize.interpolation != "nearest") else None
    if name == "CenterCrop":
        return CenterCrop(step.size)
    if name == "RandomCrop":
        padding = step.padding
        if padding and ".v2." in type(step).__module__:
            left, right, top, bottom = padding
            padding = (left, top, right, bottom)
        return RandomCrop(step.size, padding, step.pad_if_needed, step.fill, step.padding_mode)
    if name in ("RandomHorizontalFlip", "RandomVerticalFlip"):
        return getattr(steps, name)(step.p)
    if name in ("ToImage", "PILToTensor"):
        return ToForm("tv_image" if name == "ToImage" else "tensor")
    if name == "ToTensor":
        return ToFloat()
    if name == "ToDtype" and str(step.dtype) == "torch.uint8" and dtype == "uint8":
        return ToForm("tensor", keeps_tv_image=True)
    if name == "ConvertImageDtype" or (name == "ToDtype" and step.scale):
        return ToFloat(step.dtype)
    if name == "Normalize" and dtype:
        return Normalize(step.mean, step.std, "float32" if dtype == "uint8" else dtype)
    return None


def as_released(given: Sequence[Any]) -> Iterator[Any]:
    """Yields the built-in step that the release ran for each given one, or else that step's `Original`."""
    surely_pil = True
    dtype: str | None = "uint8"
    for each in given:
        if torchvision_name(each) == "ToPureTensor":
            yield None  # it was left out
            continue
        try:
            built_in = isinstance(each, ReleasedGeometric | ToFloat | Normalize)
            step = each if built_in else counterpart(each, surely_pil, dtype)
        except ConfigError:
            step = None
        yield step or Original(each)
        surely_pil = surely_pil and isinstance(step, ReleasedGeometric)
        dtype = step.dtype if isinstance(step, ToFloat | Normalize) else dtype if step else None


def commutes(step: object, conversion: Conversion | None) -> bool:
    """Whether a step gives the same result when it is moved ahead of the conversion."""
    if conversion is None or isinstance(step, ToFloat | Normalize | ToForm | RandomFlip):
        return True
    zero_stays_zero = not any(conversion.shift)
    if isinstance(step, CenterCrop):
        return zero_stays_zero
    if isinstance(step, RandomCrop):
        fills = step.padding_mode == "constant" and (any(step.padding) or step.pad_if_needed)
        return not fills or (zero_stays_zero and not any(step.fill))
    # On floats the cubic's overshoot is not clipped.
    return getattr(step, "interpolation", None) != "bicubic"


@dataclass
class _FusedKey:
    decoder: Decoder
    first_draw: int = 0
    steps: tuple[Any, ...] = field(default_factory=tuple)
    conversion: Conversion | None = None
    to_tensor: bool = False

    def key_parts(self) -> KeyParts:
        return key_parts("Fused", self, "decoder", "steps", "first_draw", "conversion", "to_tensor")


@dataclass(frozen=True)
class _ForeignKey:
    function: Any

    def key_parts(self) -> KeyParts:
        return "Foreign", {"function": self.function}


def stages_for_key(released: Sequence[Any], decoder: Decoder) -> tuple[object, ...]:
    """Groups what `as_released` gave as the release did, for the key of a cache."""
    stages: list[Any] = [_FusedKey(decoder)]
    for step in filter(None, released):
        if isinstance(step, Original):
            stages.append(_ForeignKey(step.get()))
            continue
        if not (isinstance(stages[-1], _FusedKey) and commutes(step, stages[-1].conversion)):
            stages.append(_FusedKey(decoder))  # its first draw is 0, since nothing random can be cached
        last = stages[-1]
        if isinstance(step, ReleasedGeometric):
            last.steps += (step,)
        else:
            last.to_tensor = True
        if isinstance(step, ToFloat | Normalize):
            last.conversion = (last.conversion or Conversion()).then(step)
    return tuple(stages)
