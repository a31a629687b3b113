"""`ToFloat` and `Normalize`, alone or in a chain, as one multiplication and one addition for each channel."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.core.errors import ConfigError
from stoker.core.keys import KeyParts, key_parts
from stoker.image.steps import Normalize, ToFloat
from stoker.table.columns import BFLOAT16


@dataclass(frozen=True)
class Conversion:
    """An 8-bit level becomes `level * scale + shift`, in float32, and is then rounded to `dtype`.

    `scale` and `shift` have one entry for each channel, or one for all.
    """

    scale: tuple[float, ...] = (1 / 255,)
    shift: tuple[float, ...] = (0.0,)
    dtype: str = "float32"

    def then(self, step: ToFloat | Normalize) -> Conversion:
        if isinstance(step, ToFloat):
            return Conversion(self.scale, self.shift, step.dtype)
        channels = max(map(len, (self.scale, step.mean, step.std)))
        scale, shift, mean, std = (
            _per_channel(values, channels) for values in (self.scale, self.shift, step.mean, step.std)
        )
        return Conversion(tuple((scale / std).tolist()), tuple(((shift - mean) / std).tolist()), step.dtype)

    def for_channels(self, channels: int) -> Conversion:
        scale, shift = (tuple(_per_channel(values, channels).tolist()) for values in (self.scale, self.shift))
        return Conversion(scale, shift, self.dtype)

    @property
    def array_dtype(self) -> np.dtype[Any]:
        return BFLOAT16 if self.dtype == "bfloat16" else np.dtype(self.dtype)

    def apply(self, pixels: NDArray[Any]) -> NDArray[Any]:
        """Converts CHW levels, or floats on the 0-1 scale."""
        scale = _per_channel(self.scale, len(pixels)) * (1 if pixels.dtype == np.uint8 else 255)
        values = widened(pixels) * scale.astype(np.float32)[:, None, None]
        values += _per_channel(self.shift, len(pixels)).astype(np.float32)[:, None, None]
        return narrowed(values, self.array_dtype)

    def key_parts(self) -> KeyParts:
        return key_parts("Conversion", self, "scale", "shift", "dtype")


def _per_channel(values: tuple[float, ...], channels: int) -> NDArray[np.float64]:
    if len(values) not in (1, channels):
        raise ConfigError(
            f"Normalize: mean and std have {len(values)} values, but the image's channels number {channels}. "
            "Give one value for each channel, as in Normalize(mean=[0.5], std=[0.5]) for a grey image."
        )
    return np.resize(np.array(values), channels)


def widened(values: NDArray[Any]) -> NDArray[np.float32]:
    if values.dtype == BFLOAT16:
        return (values.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32, copy=False)


def narrowed(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    if dtype != BFLOAT16:
        return values.astype(dtype, copy=False)
    bits = values.view(np.uint32)
    # To the nearest, and halves to the even one, as torch rounds.
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16).view(BFLOAT16)
