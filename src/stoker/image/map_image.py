"""The transform behind `Dataset.map_image`."""

from __future__ import annotations

import copy
import functools
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

from stoker.core.errors import ConfigError, DataError, quoted
from stoker.core.keys import KeyParts, Keys, key_parts
from stoker.core.rng import RowScope
from stoker.image import kernel
from stoker.image.conversion import Conversion
from stoker.image.counterparts import flattened, is_random, keeps_levels, moves_pixels
from stoker.image.decode import CHANNELS, Decoder, as_levels
from stoker.image.fused import Fused, value_at
from stoker.image.geometry import Move, Size, draws_for, fixed_size, moves_for
from stoker.image.pixels import Array, channels_first, from_pil, to_pil, to_tensor
from stoker.image.stages import Foreign, name_of, stages_for
from stoker.protocols.transform import Context, Names, Transform, Wanted
from stoker.table.columns import (
    ARROW,
    Column,
    Columns,
    get_column,
    members,
    overlaps,
    require_column,
    with_column,
)
from stoker.table.tensors import from_tensor, is_tensor


class MapImage(Transform):
    stage = "decode"
    column: str

    def __init__(
        self,
        steps: Sequence[Any],
        column: str = "image",
        output: str | None = None,
        masks: Sequence[str] = (),
        exif: bool = True,
        mode: str = "RGB",
        max_pixels: int = 250_000_000,
    ) -> None:
        if mode not in tuple(CHANNELS):
            raise ConfigError(f"map_image: mode must be one of {quoted(CHANNELS)}, not {quoted([mode])}.")
        if not isinstance(max_pixels, int | float) or not max_pixels >= 1:
            raise ConfigError(f"map_image: max_pixels must be a positive number, not {max_pixels!r}.")
        if not isinstance(output, str | None):
            raise ConfigError(f"map_image: output must be a column's name, not {output!r}.")
        given = self.given = list(flattened(steps))
        self.name = f"map_image({', '.join(map(name_of, given))})"
        self.column = column
        self.output = output or column
        self.masks = (masks,) if isinstance(masks, str) else tuple(masks or ())
        self.writes = (self.output, *self.masks)
        self.stages = stages_for(given, Decoder(mode, bool(exif), int(min(max_pixels, 1 << 48))))

        foreign = [stage.function for stage in self.stages if isinstance(stage, Foreign)]
        built_in = [step for stage in self.stages if isinstance(stage, Fused) for step in stage.steps]
        #: Whether every step has a counterpart.
        self.native = not foreign
        self.user_code = bool(foreign)
        self.random = any(step._draws for step in built_in) or any(map(is_random, foreign))
        self._check(foreign)
        kernel.warn_if_slow()

    def _check(self, foreign: list[Any]) -> None:
        first = self._first
        if first.conversion:
            first.conversion.for_channels(CHANNELS[first.decoder.mode])
        if (size := fixed_size(first.steps)) and size[0] * size[1] > first.decoder.max_pixels:
            raise ConfigError(f"{self.name}: a result of {size} has more pixels than max_pixels allows.")
        if len(set(self.writes or ())) <= len(self.masks) or self.column in self.masks:
            raise ConfigError(f"{self.name}: masks must name other columns than the image's, each once.")
        if self.masks and (moving := [name_of(step) for step in foreign if moves_pixels(step)]):
            raise ConfigError(
                f"{self.name}: {quoted(moving)} would move the image's pixels but not the masks'. Use "
                "stoker.image's crops and flips, or transform image and masks together in map()."
            )

    @property
    def _first(self) -> Fused:
        assert isinstance(self.stages[0], Fused)
        return self.stages[0]

    def names_after(self, before: Names) -> Names:
        for name in (self.column, *self.masks):
            require_column(before, name, self.name)
        if before is None or any(overlaps(self.output, name) for name in before):
            return before
        return (*before, self.output)

    def needs(self, wanted: Wanted) -> Wanted:
        return None if wanted is None else wanted - {self.output} | {self.column, *self.masks}

    def without_conversion(self) -> tuple[MapImage, Conversion] | None:
        """This step ending at uint8, and what is left to do; None unless it ends by converting levels."""
        last = self.stages[-1]
        if not isinstance(last, Fused) or last.conversion is None or not self._levels_reach_last_stage():
            return None
        plain = copy.copy(self)
        plain.stages = (*self.stages[:-1], replace(last, conversion=None))
        return plain, last.conversion

    def _levels_reach_last_stage(self) -> bool:
        return all(
            keeps_levels(stage.function) if isinstance(stage, Foreign) else stage.conversion is None
            for stage in self.stages[:-1]
        )

    def geometry(self, sizes: Sequence[Size], keys: Keys) -> list[list[Move]]:
        """For another decoder: each row's moves, from its upright (height, width) and `context.keys()`."""
        if len(self.stages) > 1:
            raise ConfigError(
                f"{self.name}: these steps do not reduce to crops, resizes and flips of levels."
            )
        steps = self._first.steps
        return [
            moves_for(steps, size, draws) for size, draws in zip(sizes, draws_for(steps, keys), strict=True)
        ]

    def skim(self, files: Column, keys: Keys) -> None:
        """For benchmarks: only libjpeg-turbo's Huffman decoding, down to each crop's last row."""
        self._first.skim(_rows_of(files), keys)

    def __call__(self, columns: Columns, context: Context) -> Columns:
        images, *masks = (
            _rows_of(get_column(columns, name, self.name)) for name in (self.column, *self.masks)
        )
        results: Sequence[Any]
        if len(self.stages) == 1 and not masks:
            allocate = functools.partial(context.allocate, self.output)
            results = [self._first.run(images, context.keys(), allocate, context.fail)]
        else:
            results = self._row_by_row(images, masks, context)
        for name, result in zip((self.output, *self.masks), results, strict=True):
            columns = with_column(columns, name, _gathered(result, name, context))
        return context.survivors(columns)

    def _row_by_row(self, images: Column, masks: list[Column], context: Context) -> list[list[Any]]:
        """One image at a time, so that a task never holds more than one at its full size."""
        results: list[list[Any]] = [[None] * len(context) for _ in range(1 + len(masks))]
        keys = context.keys()
        with RowScope(context) as scope:
            for row in range(len(context)):
                scope.move_to(row)
                try:
                    values = [value_at(mask, row) for mask in masks]
                    made = self._one(
                        value_at(images, row), values, keys[row : row + 1], context.inner_seconds
                    )
                except ConfigError:
                    raise
                except Exception as error:
                    context.fail(row, error)
                    continue
                for result, array in zip(results, made, strict=True):
                    result[row] = array
        return results

    def _one(
        self, value: Any, masks: list[Any], key: Keys, seconds: dict[str, tuple[float, float]]
    ) -> list[Array]:
        first = self._first
        if masks:
            size = first.upright_size(value, key)
            if size is None:
                value = first.decoder.pixels(value)
                size = value.shape[1:]
            masks = [self._labels(name, mask, size) for name, mask in zip(self.masks, masks, strict=True)]
            masks = [first.apply_to_mask(mask, key) for mask in masks]
        value = first.run_one(value, key)
        ours, tensor = True, first.to_tensor or value.dtype != np.uint8
        for stage in self.stages[1:]:
            if isinstance(stage, Fused):
                value = stage.apply(value if ours else as_levels(self._pixels_from(value, image=True)), key)
                masks = [stage.apply_to_mask(mask, key) for mask in masks]
                ours, tensor = True, tensor or stage.to_tensor or value.dtype != np.uint8
            else:
                value = (to_tensor(value) if tensor else to_pil(value)) if ours else value
                wall, cpu = seconds.get(name := name_of(stage.function), (0.0, 0.0))
                wall, cpu = wall - time.perf_counter(), cpu - time.thread_time()
                value = stage.function(value)
                seconds[name] = (wall + time.perf_counter(), cpu + time.thread_time())
                ours, tensor = False, is_tensor(value)
        pixels = value if ours else self._pixels_from(value, image=False)
        if any(mask.shape != pixels.shape[-2:] for mask in masks):
            raise ConfigError(
                f"{self.name}: a function changed the image's size, which its masks cannot follow."
            )
        return [pixels, *(mask.astype(np.int64, copy=False) for mask in masks)]

    def _labels(self, name: str, value: Any, size: Size) -> Array:
        try:
            labels = self._first.decoder.labels(value)
        except DataError as error:
            raise DataError(f"mask {quoted([name])}: {error}") from error.__cause__
        if labels.shape != size:
            turned = self._first.decoder.exif and labels.shape == size[::-1]
            fix = (
                "If it was drawn before the EXIF rotation, pass exif=False."
                if turned
                else "They must be equal."
            )
            raise DataError(
                f"mask {quoted([name])} has (height, width) {labels.shape}, its image {size}. {fix}"
            )
        return labels

    def _pixels_from(self, value: Any, image: bool) -> Array:
        """What a foreign step returned. The last may return a tensor of any shape, such as stacked crops."""
        if isinstance(value, Image.Image):
            return from_pil(value)
        if is_tensor(value):
            array = from_tensor(value)
            if not image or array.ndim == 3:
                return array
            value = array
        if isinstance(value, np.ndarray):
            return channels_first(value, CHANNELS[self._first.decoder.mode])
        raise ConfigError(
            f"{self.name}: a step returned {type(value).__name__}. It must return a PIL image, a tensor or "
            "an array. For anything else, or to drop rows, use map()."
        )

    def key_parts(self) -> KeyParts:
        return key_parts(
            "MapImage", self, "column", "output", "masks", "writes", "stages", "native", "user_code", "random"
        )


def _rows_of(column: Column) -> Column:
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
            if isinstance(column, dict)
            else "map_image: it must come before pad() and ragged()."
        )
    if isinstance(column.type, pa.FixedShapeTensorType) and not column.null_count:
        whole = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
        return whole.to_numpy_ndarray()
    return column.to_pylist()


def _gathered(result: Array | list[Any], name: str, context: Context) -> Column:
    """A list of rows as one array, if they agree in shape and type."""
    if isinstance(result, np.ndarray):
        return result
    kept = {row: array for row, array in enumerate(result) if row not in context.lost}
    forms = {(array.shape, array.dtype) for array in kept.values()}
    if len(forms) != 1:
        return [
            np.require(kept[row], requirements=["C", "W"]) if row in kept else None
            for row in range(len(result))
        ]
    out = context.allocate(name, *forms.pop())
    for row, array in kept.items():
        out[row] = array
    return out
