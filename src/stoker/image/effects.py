"""Applies a row's moves without the kernel, through Pillow and NumPy."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from stoker.core.errors import ConfigError
from stoker.core.keys import keys_for
from stoker.image.conversion import narrowed, widened
from stoker.image.geometry import Crop, Flip, Move, Patch, Resample, Retouch, Warp
from stoker.image.pixels import (
    Array,
    by_plane,
    cropped,
    fill_for,
    from_pil,
    padded_positions,
    require_within,
    resampled,
    to_pil,
    warped,
)
from stoker.image.primitives import Adjust, Blur, Erase

_ENHANCERS = {
    "brightness": ImageEnhance.Brightness,
    "contrast": ImageEnhance.Contrast,
    "saturation": ImageEnhance.Color,
    "sharpness": ImageEnhance.Sharpness,
}
#: Noise is drawn from this many evenly spaced quantiles of the normal distribution, which reach 3.7 sigma.
_QUANTILES = 4096


def moved(pixels: Array, moves: Sequence[Move], max_pixels: int) -> Array:
    """Returns CHW pixels of any type after the moves. The result may be a view of them."""
    for move in moves:
        if isinstance(move, Crop | Resample | Warp):
            require_within(move.height, move.width, max_pixels, "a step would make the image")
        match move:
            case Flip():
                pixels = np.flip(pixels, move.axis)
            case Crop():
                pixels = cropped(pixels, move)
            case Resample():
                pixels = resampled(pixels, move)
            case Warp():
                pixels = warped(pixels, move)
            case Retouch(step=Blur() as blur):
                pixels = _blurred(pixels, blur, move.amount)
            case Retouch(step=Adjust() as adjust):
                pixels = _adjusted(pixels, adjust, move.amount)
            case Patch():
                pixels = pixels.copy()
                pixels[:, move.rows, move.columns] = filling_of(move, len(pixels), pixels.dtype)
    return pixels


def _adjusted(pixels: Array, step: Adjust, amount: float) -> Array:
    if pixels.dtype != np.uint8:
        levels = np.rint(widened(pixels).clip(0, 1) * 255).astype(np.uint8)
        levels = _adjusted(levels, step, amount * 255 if step.on_own_scale else amount)
        return narrowed(levels / np.float32(255), pixels.dtype)
    if len(pixels) > 4:
        raise ConfigError(f"map_image: colour steps need a grey or colour image, not {len(pixels)} channels.")
    colours, alpha = np.split(pixels, [1 if len(pixels) < 3 else 3])
    result = from_pil(_in_pillow(to_pil(colours), step.operation, amount))
    return result if step.operation == "channels" else np.concatenate([result, alpha])


def _in_pillow(image: Image.Image, operation: str, amount: float) -> Image.Image:
    if operation in _ENHANCERS:
        return _ENHANCERS[operation](image).enhance(amount)
    if operation in ("autocontrast", "equalize"):
        return getattr(ImageOps, operation)(image)
    if operation == "channels":
        return image.convert("L" if amount == 1 else "RGB")
    levels, bands = np.arange(256), len(image.getbands())
    if operation in ("hue", "exact_hue"):
        table = np.concatenate([(levels + int(amount * 255)) % 256, levels, levels])
        return image.convert("HSV").point(table.tolist()).convert("RGB") if bands == 3 else image
    if operation == "posterize":
        table = levels & 0xFF00 >> min(max(int(amount), 0), 8)
    elif operation == "solarize":
        table = np.where(levels < amount, levels, 255 - levels)
    else:
        table = np.where(levels < 128, (levels + amount).clip(0, 255), levels).astype(int)
    return image.point(table.tolist() * bands)


def _blurred(pixels: Array, step: Blur, sigma: float) -> Array:
    def blur(_: int, plane: Array) -> Array:
        for axis, size in zip((1, 2), step.size, strict=True):
            radius, length = min(size // 2, math.ceil(3.5 * sigma - 0.5)), plane.shape[axis]
            weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
            padded = plane.take(
                padded_positions(length, -radius, length + 2 * radius, step.padding_mode), axis
            )
            windows = np.lib.stride_tricks.sliding_window_view(padded, len(weights), axis)
            plane = np.einsum("...k,k", windows, (weights / weights.sum()).astype(np.float32))
        return plane

    return by_plane(pixels, blur)


@functools.lru_cache(64)
def palette_of(step: Erase, channels: int, dtype: np.dtype[Any]) -> Array:
    """Returns, for each channel, the values from which an erased pixel's is drawn."""
    quantile = statistics.NormalDist().inv_cdf
    noise = [quantile((n + 0.5) / _QUANTILES) for n in range(_QUANTILES)] if any(step.std) else [0.0]
    mean, std = (np.array(fill_for(values, channels))[:, None] for values in (step.mean, step.std))
    values = (mean + std * noise).astype(np.float32)
    # Torch casts floats to levels in the same way, so that -1 becomes 255.
    return values.astype(np.int64).astype(dtype) if dtype.kind in "iu" else narrowed(values, dtype)


def filling_of(patch: Patch, channels: int, dtype: np.dtype[Any]) -> Array:
    """Returns the values that the kernel gives an erased rectangle: CHW, or one for each channel."""
    palette = palette_of(patch.step, channels, dtype)
    sides = [part.stop - part.start if patch.step.per_pixel else 1 for part in (patch.rows, patch.columns)]
    count = channels * sides[0] * sides[1]
    # Each draw gives four entries.
    picks = keys_for(patch.key, np.arange(1, count // 4 + 2)).astype("<u8", copy=False).view("<u2")[:count]
    entries = (picks.astype(np.uint32) * palette.shape[1] >> 16).reshape(channels, *sides)
    return np.stack([values.take(own) for values, own in zip(palette, entries, strict=True)])
