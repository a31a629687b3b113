"""A run of built-in steps, applied together: by the kernel where it can, and in Python where it cannot."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from stoker.core.buffers import Empty, read_buffers
from stoker.core.errors import ConfigError, quoted
from stoker.core.keys import Keys
from stoker.image import kernel
from stoker.image.conversion import Conversion
from stoker.image.counterparts import Needs, Original
from stoker.image.decode import CHANNELS, Decoder
from stoker.image.effects import moved
from stoker.image.geometry import Move, Size, fixed_size, moves_for, size_after
from stoker.image.pixels import Array
from stoker.image.primitives import (
    Adjust,
    Choice,
    Erase,
    Primitive,
    channels_after,
    leaves,
)
from stoker.image.steps import Letterbox
from stoker.table.columns import ARROW, Column, members

if TYPE_CHECKING:
    from stoker._image import Chain, Images, Program

#: (output's number, shape of a row, dtype) to an array with that for every row.
Allocate = Callable[[int, tuple[int, ...], np.dtype[Any]], Array]
#: A stage inside a `RandomApply` runs only if, for each of these, that draw of the row is below that chance.
Gates = tuple[tuple[int, float], ...]
#: The share of the budget for the kernel's marks in JPEG files (native/image/scan_index.h). It comes out of
#: what admission leaves free. A photo of ImageNet's size takes about 2 kB.
_INDEX_SHARE = 1 / 16


@dataclass(frozen=True)
class Fused:
    decoder: Decoder
    steps: tuple[Primitive, ...] = ()
    #: Where each step's draws begin in a row's stream.
    first_draws: tuple[int, ...] = ()
    conversion: Conversion | None = None
    #: How many of the last steps erase after the conversion.
    erasing: int = 0
    #: What a foreign step that follows gets: "pil", "tensor" or "tv_image". None keeps the input's form.
    form: str | None = None
    #: What its input must be. Any other goes through `parts`, which hold one of the user's steps each.
    needs: Needs = Needs.PIXELS
    parts: tuple[Fused, ...] = ()
    #: The transform that a part stands for.
    original: Original | None = field(default=None, compare=False)
    gates: Gates = ()

    def __post_init__(self) -> None:
        assert len(self.steps) == len(self.first_draws)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.conversion.array_dtype if self.conversion else np.dtype(np.uint8)

    @property
    def keeps_depth(self) -> bool:
        """Whether 16-bit samples can go through as floats, since Stoker's own steps only move and convert."""
        is_own = all(part.original is None for part in self.parts)
        in_levels = any(map(_counts_in_levels, leaves(self.steps[: len(self.steps) - self.erasing])))
        return self.conversion is not None and is_own and not in_levels and self.decoder.mode != "RGBA"

    def moves(self, size: Size, key: int) -> tuple[list[Move], list[Move]]:
        """Returns one row's moves before the conversion, and those after it."""
        cut = len(self.steps) - self.erasing
        moves = moves_for(self.steps[:cut], self.first_draws, size, key)
        return moves, moves_for(self.steps[cut:], self.first_draws[cut:], size_after(moves, size), key)

    def apply(self, pixels: Array, key: Keys) -> Array:
        """Applies the steps to one row's CHW pixels."""
        if results := self.alone.run_on_pixels(pixels, key):
            return results[0]
        moves, patches = self.moves((pixels.shape[1], pixels.shape[2]), int(key[0]))
        pixels = moved(pixels, moves, self.decoder.max_pixels)
        pixels = np.ascontiguousarray(self.conversion.apply(pixels)) if self.conversion else pixels.copy()
        return moved(pixels, patches, self.decoder.max_pixels)

    def split(self) -> tuple[Fused, Fused]:
        """Returns a stage that ends at levels, and one that converts those and erases."""
        cut = len(self.steps) - self.erasing
        left = Fused(self.decoder, self.steps[cut:], self.first_draws[cut:], self.conversion, self.erasing)
        converting = [n for n, part in enumerate(self.parts) if part.conversion]
        parts = (
            part
            for n, part in enumerate(self.parts)
            if not (
                converting and n >= converting[0] and all(isinstance(s, Erase) for s in leaves(part.steps))
            )
        )
        steps, first_draws = self.steps[:cut], self.first_draws[:cut]
        return replace(
            self, steps=steps, first_draws=first_draws, conversion=None, erasing=0, parts=tuple(parts)
        ), left

    def with_decoder(self, decoder: Decoder) -> Fused:
        return replace(self, decoder=decoder, parts=tuple(part.with_decoder(decoder) for part in self.parts))

    @functools.cached_property
    def alone(self) -> KernelCall:
        return KernelCall((replace(self),))  # a copy, so that no cycle keeps the native program alive

    @functools.cached_property
    def for_masks(self) -> dict[tuple[int, int], Fused]:
        """Keeps the stages that `masks` has made of this one."""
        return {}


class KernelCall:
    """Has the kernel decode images once, apply `shared` if there is one, and make each of `outputs`."""

    def __init__(self, outputs: tuple[Fused, ...], shared: Fused | None = None) -> None:
        self.outputs = outputs
        self.shared = shared if shared and shared.steps else None
        before = self.shared.steps if self.shared else ()
        self._steps = [(*before, *output.steps) for output in outputs]
        self._sizes = list(map(fixed_size, self._steps))
        #: The native program and each output's channels, by the number of channels that are decoded.
        self._programs: dict[int, tuple[Program | None, list[Any]]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return KernelCall, (self.outputs, self.shared)

    def program(self, channels: int) -> Program | None:
        # Pillow weighs colours by alpha when it resamples, which the kernel does not.
        if kernel.native is None or channels not in (1, 3):
            return None
        if channels not in self._programs:
            counts = [channels_after(steps, channels) for steps in self._steps]
            self._programs[channels] = self.compiled(channels, kernel.native.INSTRUCTIONS[0]), counts
        return self._programs[channels][0]

    def compiled(self, channels: int, instructions: str) -> Program | None:
        """Returns a new native program, or None where the number of channels depends on the draws."""
        if any(_channels_vary(steps, channels) for steps in self._steps):
            return None
        between = channels_after(self.shared.steps, channels) if self.shared else channels
        shared, decoder = self.shared and _chain(self.shared, channels), self.outputs[0].decoder
        outputs = [_chain(output, between) for output in self.outputs]
        return kernel.native.Program(
            shared, outputs, channels, decoder.exif, decoder.max_pixels, instructions
        )

    def run(self, column: Column, keys: Keys, allocate: Allocate) -> tuple[list[Any], Any]:
        """Runs a whole task. Returns each output's rows, and the numbers of the rows that were declined.

        An output is one array, or a list where the rows' shapes differ. A declined row holds anything.
        """
        channels = CHANNELS[self.outputs[0].decoder.mode]
        if (program := self.program(channels)) is None:
            return [[None] * len(keys) for _ in self.outputs], range(len(keys))
        program.limit_index(int(_INDEX_SHARE * read_buffers.pool.memory))
        images = kernel.images_of(column, channels)
        results: list[Any] = []
        outs = []
        for number, (dtype, shapes) in enumerate(self._forms(program, images, keys, channels)):
            if len(set(shapes)) == 1 and shapes[0][1]:
                results.append(allocate(number, shapes[0], dtype))
                outs.append(results[-1:])
            else:
                outs.append([np.empty((1, *shape), dtype) for shape in shapes])
                results.append([out[0] for out in outs[-1]])
        return results, program.run(images, keys, outs)

    def run_one(self, value: Any, channels: int, key: Keys, empty: Empty = np.empty) -> list[Array] | None:
        """Returns each output for one row, or None where the kernel declines it."""
        if (program := self.program(channels)) is None:
            return None
        images = kernel.images_of([value], channels)
        outs = [[empty((1, *shape), dtype)] for dtype, [shape] in self._forms(program, images, key, channels)]
        return None if program.run(images, key, outs) else [out[0] for [out] in outs]

    def run_on_pixels(self, pixels: Array, key: Keys, empty: Empty = np.empty) -> list[Array] | None:
        if pixels.dtype != np.uint8:
            return None
        if pixels.strides[2] != 1 and (pixels.strides[0] != 1 or not len(pixels) <= pixels.strides[2] <= 4):
            pixels = np.ascontiguousarray(pixels)
        return self.run_one(pixels, len(pixels), key, empty)

    def skim(self, files: Column, keys: Keys) -> None:
        program = self.program(3)
        if program is None or program.skim(kernel.images_of(files, 3), keys):
            raise ConfigError(
                "Skimming takes a kernel built with libjpeg-turbo, and JPEG files that it accepts."
            )

    def _forms(
        self, program: Program, images: Images, keys: Keys, channels: int
    ) -> list[tuple[np.dtype[Any], list[tuple[int, ...]]]]:
        """Returns each output's type, and its shape for every row or one shape for all."""
        sizes: list[Any] = (
            [[size] for size in self._sizes] if all(self._sizes) else program.measure(images, keys).tolist()
        )
        return [
            (output.dtype, [(count, *size) for size in own])
            for output, count, own in zip(self.outputs, self._programs[channels][1], sizes, strict=True)
        ]


def _counts_in_levels(step: Any) -> bool:
    """Whether a step ahead of the conversion has a table or a colour that is meant for 8-bit levels."""
    fills = any(getattr(step, "fill", ())) and not isinstance(step, Letterbox)
    return fills or isinstance(step, Adjust | Erase)


def _chain(fused: Fused, channels: Any) -> Chain:
    return kernel.chain_for(fused.steps, fused.first_draws, fused.erasing, fused.conversion, channels)


def _channels_vary(steps: tuple[Primitive, ...], channels: int) -> bool:
    for index, step in enumerate(steps):
        now = channels_after(steps[:index], channels)
        if now is None or (isinstance(step, Choice) and any(_channels_vary(o, now) for o in step.options)):
            return True
    return channels_after(steps, channels) is None


def value_at(column: Any, row: int) -> Any:
    return column[row].as_py() if isinstance(column, ARROW) else column[row]


def rows_of(column: Column) -> Column:
    """An image column as a list, an array, or Arrow's bytes."""
    if (inner := members(column)) is not None and "bytes" in inner:
        column = inner["bytes"]
    if isinstance(column, list) or kernel.is_arrow_bytes(column):
        return column
    if isinstance(column, np.ndarray):
        return list(column) if column.dtype.hasobject else column
    if not isinstance(column, ARROW):
        raise ConfigError(
            f"map_image: the column holds {quoted(column)}, not images. Name one of those with column=."
        )
    if isinstance(column.type, pa.FixedShapeTensorType) and not column.null_count:
        whole = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
        return whole.to_numpy_ndarray()
    return column.to_pylist()
