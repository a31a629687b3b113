"""CHW arrays: to and from PIL images and tensors, and cropped, resampled and warped without the kernel."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from PIL import Image

from stoker.core.errors import ConfigError, DataError
from stoker.image.arguments import FILTERS
from stoker.image.conversion import narrowed, widened
from stoker.image.geometry import Crop, Resample, Warp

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


def borrowed(image: Image.Image, mode: str) -> Array:
    """Returns an image's CHW pixels in a mode. They may be the image's own, so use them before it changes."""
    image = image if image.mode == mode else image.convert(mode)
    # Only Arrow's interface gives them without a copy: if they lie in one block.
    if mode == "RGB" and image.width * image.height and not image.readonly:
        with contextlib.suppress(ValueError):
            words = pa.Array._import_from_c_capsule(*image.__arrow_c_array__()).buffers()[-1]
            return np.frombuffer(words, np.uint8).reshape(image.height, image.width, 4).transpose(2, 0, 1)[:3]
    return from_pil(image)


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


def fill_for(fill: tuple[Any, ...], channels: int) -> tuple[Any, ...]:
    if len(fill) not in (1, channels):
        raise ConfigError(
            f"map_image: the fill {fill} has {len(fill)} values, but the image's channels number {channels}. "
            "Give one value, or one for each channel."
        )
    return (fill * channels)[:channels]


def require_within(height: int, width: int, max_pixels: int, subject: str) -> None:
    if height * width > max_pixels:
        raise DataError(
            f"{subject} {height:,} by {width:,} pixels, more than the limit of {max_pixels:,}. "
            "If that is meant, pass map_image a larger max_pixels."
        )


def cropped(pixels: Array, crop: Crop) -> Array:
    _, height, width = pixels.shape
    if 0 <= crop.top <= height - crop.height and 0 <= crop.left <= width - crop.width:
        return pixels[:, crop.top : crop.top + crop.height, crop.left : crop.left + crop.width]
    rows = padded_positions(height, crop.top, crop.height, crop.padding_mode)
    columns = padded_positions(width, crop.left, crop.width, crop.padding_mode)
    result = pixels[:, rows[:, None], columns]
    if crop.padding_mode == "constant":
        scale = 1 if pixels.dtype.kind in "biu" else crop.fill_scale
        fill = narrowed(np.array(fill_for(crop.fill, len(pixels)), np.float32) / scale, pixels.dtype)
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


def resampled(pixels: Array, move: Resample) -> Array:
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
    return resize(pixels) if pixels.dtype == np.uint8 else by_plane(pixels, lambda _, plane: resize(plane))


def warped(pixels: Array, move: Warp) -> Array:
    def warp(planes: Array, fill: Any) -> Array:
        size, how = (move.width, move.height), FILTERS[move.interpolation]
        return from_pil(
            to_pil(planes).transform(size, Image.Transform.AFFINE, move.matrix, how, fillcolor=fill)
        )

    fill = fill_for(move.fill, len(pixels))
    if pixels.dtype == np.uint8:
        return warp(pixels, fill)
    return by_plane(pixels, lambda channel, plane: warp(plane, fill[channel]))


def by_plane(pixels: Array, change: Callable[[int, Array], Array]) -> Array:
    """Applies a function to each channel's number and its 1HW floats, and returns the type that came in."""
    planes = np.concatenate([change(channel, plane[None]) for channel, plane in enumerate(widened(pixels))])
    if pixels.dtype.kind in "iu":
        limits = np.iinfo(pixels.dtype)
        planes = np.rint(planes).clip(limits.min, limits.max)
    return narrowed(planes, pixels.dtype)
