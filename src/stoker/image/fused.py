"""A run of built-in steps, applied together: by the kernel where it can, and in Python where it cannot."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from stoker.core.errors import ConfigError
from stoker.core.keys import KeyParts, Keys, key_parts
from stoker.image import kernel
from stoker.image.conversion import Conversion
from stoker.image.decode import CHANNELS, Decoder
from stoker.image.geometry import Size, draws_for, fixed_size, moves_for
from stoker.image.pixels import Array, moved
from stoker.image.steps import Geometric, RandomCrop, RandomResizedCrop, Resize
from stoker.table.columns import ARROW, Column

if TYPE_CHECKING:
    from stoker._image import Program

#: (shape of a row, dtype) to an array with that for every row.
Allocate = Callable[[tuple[int, ...], np.dtype[Any]], Array]
Fail = Callable[[int, BaseException], None]


@dataclass(frozen=True)
class Fused:
    decoder: Decoder
    steps: tuple[Geometric, ...] = ()
    #: How many of a row's random numbers earlier steps have taken.
    first_draw: int = 0
    conversion: Conversion | None = None
    #: Whether a foreign step that follows gets a tensor rather than a PIL image.
    to_tensor: bool = False

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.conversion.array_dtype if self.conversion else np.dtype(np.uint8)

    def run(self, column: Column, keys: Keys, allocate: Allocate, fail: Fail) -> Array | list[Any]:
        """A whole task: one array, or a list where the rows' shapes differ. Failed rows hold anything."""
        channels = CHANNELS[self.decoder.mode]
        result: Array | list[Any] = [None] * len(keys)
        declined: list[int] | range = range(len(keys))
        if program := _program(self, channels):
            images = kernel.images_of(column, channels)
            size = fixed_size(self.steps)
            sizes = [size] if size else list(map(tuple, program.measure(images, keys).tolist()))
            if len(set(sizes)) == 1 and sizes[0][0]:
                result = allocate((channels, *sizes[0]), self.dtype)
                declined = program.run(images, keys, [result])
            else:
                outs = [np.empty((1, channels, *size), self.dtype) for size in sizes]
                declined = program.run(images, keys, outs)
                result = [out[0] for out in outs]
        for row in declined:
            try:
                pixels = self.apply(self.decoder.pixels(value_at(column, row)), keys[row : row + 1])
            except ConfigError:
                raise
            except Exception as error:
                fail(row, error)
                continue
            if isinstance(result, np.ndarray) and (result.shape[1:], result.dtype) != (
                pixels.shape,
                pixels.dtype,
            ):
                result = list(result)
            result[row] = pixels
        return result

    def run_one(self, value: Any, key: Keys) -> Array:
        result = self._natively(value, CHANNELS[self.decoder.mode], key)
        return self.apply(self.decoder.pixels(value), key) if result is None else result

    def skim(self, files: Column, keys: Keys) -> None:
        program = _program(self, 3)
        if program is None or program.skim(kernel.images_of(files, 3), keys):
            raise ConfigError(
                "Skimming takes a kernel built with libjpeg-turbo, and JPEG files that it accepts."
            )

    def upright_size(self, value: Any, key: Keys) -> Size | None:
        """The size before any step, if the kernel can read it from the header."""
        channels = CHANNELS[self.decoder.mode]
        if program := _program(Fused(self.decoder), channels):
            [(height, width)] = program.measure(kernel.images_of([value], channels), key).tolist()
            return (height, width) if height else None
        return None

    def apply(self, pixels: Array, key: Keys) -> Array:
        """The steps, on one row's CHW pixels."""
        if pixels.dtype == np.uint8:
            if pixels.strides[2] != 1 and pixels.strides[::2] != (1, len(pixels)):
                pixels = np.ascontiguousarray(pixels)
            if (result := self._natively(pixels, len(pixels), key)) is not None:
                return result
        [draws] = draws_for(self.steps, key, self.first_draw)
        moves = moves_for(self.steps, (pixels.shape[1], pixels.shape[2]), draws)
        pixels = moved(pixels, moves, self.decoder.max_pixels)
        return np.ascontiguousarray(self.conversion.apply(pixels)) if self.conversion else pixels.copy()

    def apply_to_mask(self, labels: Array, key: Keys) -> Array:
        """The same crops and flips, on HW numbers."""
        nearest = _for_masks(self)
        if labels.dtype == np.uint8:
            return nearest.apply(labels[None], key)[0]
        # Nearest resampling only copies, so wider numbers can go through it a byte at a time.
        planes = np.ascontiguousarray(labels, "<i8")[..., None].view(np.uint8)
        used = 8 if labels.min() < 0 else max(int(labels.max()).bit_length() + 7, 8) // 8
        parts = (
            nearest.apply(planes[None, ..., at], key)[0].astype(np.int64) << 8 * at for at in range(used)
        )
        return functools.reduce(np.bitwise_or, parts)

    def _natively(self, value: Any, channels: int, key: Keys) -> Array | None:
        if program := _program(self, channels):
            images = kernel.images_of([value], channels)
            size = fixed_size(self.steps) or program.measure(images, key)[0].tolist()
            out = np.empty((1, channels, *size), self.dtype)
            if not program.run(images, key, [out]):
                return out[0]
        return None

    def key_parts(self) -> KeyParts:
        return key_parts("Fused", self, "decoder", "steps", "first_draw", "conversion", "to_tensor")


def value_at(column: Any, row: int) -> Any:
    return column[row].as_py() if isinstance(column, ARROW) else column[row]


@functools.lru_cache(256)
def _program(fused: Fused, channels: int) -> Program | None:
    # Pillow weighs colours by alpha when it resamples, which the kernel does not.
    if kernel.native is None or channels not in (1, 3):
        return None
    decoder = fused.decoder
    return kernel.program_for(
        fused.steps, fused.first_draw, fused.conversion, channels, decoder.exif, decoder.max_pixels
    )


@functools.lru_cache(256)
def _for_masks(fused: Fused) -> Fused:
    def for_mask(step: Geometric) -> Geometric:
        if isinstance(step, Resize):
            return Resize(step.size or None, "nearest", step.max_size)
        if isinstance(step, RandomResizedCrop):
            return replace(step, interpolation="nearest")
        return replace(step, fill=(0,)) if isinstance(step, RandomCrop) else step

    return Fused(fused.decoder, tuple(map(for_mask, fused.steps)), fused.first_draw)
