"""CHW arrays: to and from PIL images and tensors, and moved without the kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from stoker.core.errors import ConfigError, DataError
from stoker.image.arguments import FILTERS
from stoker.image.conversion import narrowed, widened
from stoker.image.geometry import Crop, Flip, Move, Resample

Array = NDArray[Any]


def to_tensor(pixels: Array) -> Any:
    # Imported late: a worker loads torch only if some step is to be given a tensor.
    from stoker.table import to_torch

    return to_torch.to_tensor(pixels)


def from_pil(image: Image.Image) -> Array:
    """A view in CHW order. Palettes and single bits become levels."""
    if image.mode in ("P", "1"):
        image = image.convert("RGB" if image.mode == "P" else "L")
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def to_pil(pixels: Array) -> Image.Image:
    planes = [Image.fromarray(plane) for plane in pixels]
    return planes[0] if len(planes) == 1 else Image.merge(("LA", "RGB", "RGBA")[len(planes) - 2], planes)


def channels_first(array: Array, channels: int) -> Array:
    """HW, CHW or HWC as CHW. Where the shape could be either, `channels` decides, and then CHW wins."""
    if array.ndim == 2 and array.size:
        return array[None]
    if array.ndim == 3 and array.size:
        for counts in ((channels,), (1, 3, 4), (2,)):
            if array.shape[0] in counts:
                return array
            if array.shape[2] in counts:
                return array.transpose(2, 0, 1)
    raise DataError(
        f"an array of shape {array.shape} is no image. Pixels are HW, CHW or HWC, with 1 to 4 channels."
    )


def fill_for(fill: tuple[int, ...], channels: int) -> tuple[int, ...]:
    if len(fill) not in (1, channels):
        raise ConfigError(
            f"RandomCrop: fill has {len(fill)} values, but the image's channels number {channels}."
        )
    return (fill * channels)[:channels]


def require_within(height: int, width: int, max_pixels: int, subject: str) -> None:
    if height * width > max_pixels:
        raise DataError(
            f"{subject} {height:,} by {width:,} pixels, more than the limit of {max_pixels:,}. "
            "If that is meant, pass map_image a larger max_pixels."
        )


def moved(pixels: Array, moves: Sequence[Move], max_pixels: int) -> Array:
    for move in moves:
        if isinstance(move, Flip):
            pixels = np.flip(pixels, move.axis)
        else:
            require_within(move.height, move.width, max_pixels, "a step would make the image")
            pixels = _cropped(pixels, move) if isinstance(move, Crop) else _resampled(pixels, move)
    return pixels


def _cropped(pixels: Array, crop: Crop) -> Array:
    _, height, width = pixels.shape
    if 0 <= crop.top <= height - crop.height and 0 <= crop.left <= width - crop.width:
        return pixels[:, crop.top : crop.top + crop.height, crop.left : crop.left + crop.width]
    rows = padded_positions(height, crop.top, crop.height, crop.padding_mode)
    columns = padded_positions(width, crop.left, crop.width, crop.padding_mode)
    result = pixels[:, rows[:, None], columns]
    if crop.padding_mode == "constant":
        fill = narrowed(np.array(fill_for(crop.fill, len(pixels)), np.float32), pixels.dtype)
        result[:, (rows[:, None] < 0) | (columns < 0)] = fill[:, None]
    return result


def padded_positions(length: int, start: int, count: int, mode: Any) -> Array:
    """Where each of `count` positions from `start` takes its pixel from; -1 for a constant."""
    # Not `np.pad`: NumPy 1.26 mirrors wrongly where the padding is wider than the image.
    positions = np.arange(start, start + count)
    if mode == "constant":
        return np.where((positions >= 0) & (positions < length), positions, -1)
    if mode == "edge" or length == 1:
        return positions.clip(0, length - 1)
    repeats_edge = int(mode == "symmetric")
    period = 2 * (length - 1 + repeats_edge)
    positions %= period
    return np.where(positions < length, positions, period - repeats_edge - positions)


def _resampled(pixels: Array, move: Resample) -> Array:
    def resize(planes: Array) -> Array:
        image = to_pil(planes)
        if move.interpolation == "bicubic" and image.height - move.height > max(
            2 * (image.width - move.width), 0
        ):
            # The order shows where the cubic is clipped. This is the kernel's order, and Pillow 13's.
            image = image.resize((image.width, move.height), FILTERS["bicubic"])
        return from_pil(image.resize((move.width, move.height), FILTERS[move.interpolation]))

    if pixels.shape[1:] == (move.height, move.width):
        return pixels
    if pixels.dtype == np.uint8:
        return resize(pixels)
    return narrowed(np.concatenate([resize(plane[None]) for plane in widened(pixels)]), pixels.dtype)
