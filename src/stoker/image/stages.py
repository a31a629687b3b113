"""Groups the steps of a `map_image` into stages: runs of built-in steps, and foreign steps between them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from stoker.core.errors import ConfigError, printable
from stoker.core.keys import KeyParts
from stoker.image.conversion import Conversion
from stoker.image.counterparts import ToLevels, counterpart
from stoker.image.decode import Decoder
from stoker.image.fused import Fused
from stoker.image.steps import CenterCrop, Geometric, Normalize, RandomCrop, RandomFlip, ToFloat


@dataclass(frozen=True)
class Foreign:
    """A step without a counterpart. It runs as it is, on one row at a time."""

    function: Callable[[Any], Any]

    def key_parts(self) -> KeyParts:
        return "Foreign", {"function": self.function}


Stage = Fused | Foreign


def name_of(step: object) -> str:
    return printable(getattr(step, "__name__", type(step).__name__))


def stages_for(steps: Sequence[Any], decoder: Decoder) -> tuple[Stage, ...]:
    """The first stage is always fused, since it decodes."""
    stages: list[Stage] = [Fused(decoder)]
    draws, surely_pil = 0, True
    dtype: str | None = "uint8"
    for given in steps:
        step = (
            given
            if isinstance(given, Geometric | ToFloat | Normalize)
            else counterpart(given, surely_pil, dtype)
        )
        if step is None:
            stages.append(Foreign(_callable(given)))
            surely_pil, dtype = False, None
            continue
        last = stages[-1]
        if isinstance(last, Fused) and _joins(step, last.conversion):
            stages.pop()
        else:
            last = Fused(decoder, first_draw=draws)
        if isinstance(step, Geometric):
            last = replace(last, steps=(*last.steps, step))
            draws += step._draws
        else:
            last, surely_pil = replace(last, to_tensor=True), False
        if isinstance(step, ToFloat | Normalize):
            last, dtype = replace(last, conversion=(last.conversion or Conversion()).then(step)), step.dtype
        stages.append(last)
    return tuple(stages)


def _joins(step: object, conversion: Conversion | None) -> bool:
    """Whether a step gives the same result when it is moved ahead of the conversion."""
    if conversion is None or isinstance(step, ToFloat | Normalize | ToLevels | RandomFlip):
        return True
    zero_stays_zero = not any(conversion.shift)
    if isinstance(step, CenterCrop):
        return zero_stays_zero
    if isinstance(step, RandomCrop):
        fills = step.padding_mode == "constant" and (any(step.padding) or step.pad_if_needed)
        return not fills or (zero_stays_zero and not any(step.fill))
    # On floats the cubic's overshoot is not clipped.
    return getattr(step, "interpolation", None) != "bicubic"


def _callable(step: Any) -> Callable[[Any], Any]:
    if isinstance(step, type):
        raise ConfigError(f"map_image: {name_of(step)} is a class. Pass an instance: {name_of(step)}(...).")
    if not callable(step):
        hint = f' To name the column, pass column="{printable(step)}".' if isinstance(step, str) else ""
        raise ConfigError(
            "map_image: a step is one of stoker.image's, a torchvision transform or a function of a PIL "
            f"image, not {printable(repr(step))}.{hint}"
        )
    return step
