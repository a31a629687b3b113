"""The transform behind `Dataset.map_image`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from stoker.core.errors import ConfigError, DataError, quoted
from stoker.core.keys import KeyParts, Keys, key_parts
from stoker.core.rng import RowScope
from stoker.image import kernel, primitives
from stoker.image.buckets import BUCKET, AddBucket, buckets_among
from stoker.image.counterparts import Original, flattened, is_random, keeps_levels, moves_pixels
from stoker.image.decode import CHANNELS, Decoder
from stoker.image.fused import Fused, KernelCall, rows_of, value_at
from stoker.image.geometry import Move, Size, fixed_size
from stoker.image.pixels import Array
from stoker.image.released import as_released, stages_for_key
from stoker.image.row import Row, Seconds
from stoker.image.stages import Foreign, Stage, name_of, stages_for
from stoker.protocols.transform import Context, Names, Transform, Wanted, is_wanted
from stoker.table.columns import (
    Column,
    Columns,
    get_column,
    overlaps,
    require_column,
    with_column,
)
from stoker.table.tuples import AsTuple, numbered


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
        given = list(flattened(steps))
        self.name = f"map_image({', '.join(map(name_of, given))})"
        self.column = column
        self.output = output or column
        self.masks = (masks,) if isinstance(masks, str) else tuple(masks or ())
        self.writes = (self.output, *self.masks)
        decoder = Decoder(mode, bool(exif), int(min(max_pixels, 1 << 48)))
        self._released = tuple(as_released(given))
        stages, views, self.placements = stages_for(given, self._released, decoder)
        self._use(stages, views)

        every = [stage for each in (stages, *views) for stage in each]
        buckets = buckets_among(self.name, every)
        #: Adds the column of an `AspectBuckets`, if there is one.
        self.bucket = (
            AddBucket(name=self.name, column=column, step=buckets, decoder=decoder) if buckets else None
        )
        self.writes += (BUCKET,) if buckets else ()
        foreign = [stage.function for stage in every if isinstance(stage, Foreign)]
        built_in = [step for stage in every if isinstance(stage, Fused) for step in stage.steps]
        #: Whether every step has a counterpart.
        self.native = not foreign
        self.user_code = bool(foreign)
        self.random = (
            any(map(primitives.is_random, built_in))
            or any(map(is_random, foreign))
            or any(stage.gates for stage in every)
        )
        self.keeps_its_number = any(isinstance(step, Original) for step in self._released)
        self._check(foreign)
        kernel.warn_if_slow()

    def _use(self, stages: tuple[Stage, ...], views: tuple[tuple[Stage, ...], ...]) -> None:
        #: The stages before any `Views`, and those of each view. Each list begins with a fused stage.
        self.stages, self.views = stages, views
        first = self._first
        #: Decodes the files that the kernel declines.
        self._decoder = replace(first.decoder, deep=first.keeps_depth)
        #: Whether one call of the kernel can make the first stage of every view from the file.
        self._views_at_once = bool(views) and len(stages) == 1 and not first.conversion
        self._call = KernelCall(tuple(map(_head, views)), first) if self._views_at_once else first.alone
        #: Whether that call is all there is to do.
        self._one_call = not self.masks and (
            self._views_at_once and all(len(view) == 1 for view in views) if views else len(stages) == 1
        )

    def _check(self, foreign: list[Any]) -> None:
        if len(set(self.writes or ())) <= len(self.masks) or self.column in self.masks:
            raise ConfigError(f"{self.name}: masks must name other columns than the image's, each once.")
        if self.masks and self.views:
            raise ConfigError(
                f"{self.name}: masks cannot follow Views. Call map_image once for each view, with `output`, "
                "on copies of the masks."
            )
        if self.masks and (moving := [name_of(step) for step in foreign if moves_pixels(step)]):
            raise ConfigError(
                f"{self.name}: {quoted(moving)} would move the image's pixels but not the masks'. Use "
                "the steps of stoker.image, or transform image and masks together in map()."
            )
        shared = self._call.shared.steps if self._call.shared else ()
        for stage in self._call.outputs:
            steps, decoder = (*shared, *stage.steps), stage.decoder
            if (size := fixed_size(steps)) and size[0] * size[1] > decoder.max_pixels:
                raise ConfigError(f"{self.name}: a result of {size} has more pixels than max_pixels allows.")
            if stage.conversion and (channels := primitives.channels_after(steps, CHANNELS[decoder.mode])):
                stage.conversion.for_channels(channels)

    @property
    def _first(self) -> Fused:
        return _head(self.stages)

    def names_after(self, before: Names) -> Names:
        for name in (self.column, *self.masks):
            require_column(before, name, self.name)
        if before is not None and not any(overlaps(self.output, name) for name in before):
            before = (*before, self.output)
        return self.bucket.names_after(before) if self.bucket else before

    def needs(self, wanted: Wanted) -> Wanted:
        return None if wanted is None else wanted - {*(self.writes or ())} | {self.column, *self.masks}

    def narrowed(self, wanted: Wanted) -> Transform:
        if self.bucket is None or any(is_wanted(name, wanted) for name in (self.output, *self.masks)):
            return self
        return replace(self.bucket, keeps_its_number=self.random or self.user_code or self.keeps_its_number)

    def with_decoder(self, change: Callable[[Decoder], Decoder]) -> MapImage:
        """Returns a copy that decodes with what `change` makes of this step's decoder."""
        decoder = change(self._first.decoder)
        stages, *views = (
            tuple(stage.with_decoder(decoder) if isinstance(stage, Fused) else stage for stage in each)
            for each in (self.stages, *self.views)
        )
        step = copy.copy(self)
        step._use(stages, tuple(views))
        return step

    def without_conversion(self) -> tuple[MapImage, list[Fused | None]] | None:
        """Returns this step ending at uint8, and for the image or each view a stage with what is left to do.

        That stage converts, and may erase. It is None for a view that does not end by converting levels, and
        so is the result where nothing does.
        """
        before = self.stages if self.views else ()
        splits = [_split_conversion(before, each) for each in self.views or [self.stages]]
        if not any(left for _, left in splits):
            return None
        plain, kept = copy.copy(self), tuple(stages for stages, _ in splits)
        plain._use(*((self.stages, kept) if self.views else (kept[0], ())))
        return plain, [left for _, left in splits]

    def geometry(self, sizes: Sequence[Size], keys: Keys) -> list[list[Move]]:
        """For another decoder: each row's moves, from its upright (height, width) and `context.keys()`."""
        if len(self.stages) > 1 or self.views:
            raise ConfigError(f"{self.name}: these steps do not reduce to one list of moves.")
        moves = map(self._first.moves, sizes, keys.tolist())
        return [before + after for before, after in moves]

    def skim(self, files: Column, keys: Keys) -> None:
        """For benchmarks: only libjpeg-turbo's Huffman decoding, down to each crop's last row."""
        self._call.skim(rows_of(files), keys)

    def run_one(self, value: Any, key: int) -> Array | tuple[Array, ...]:
        """Returns the CHW result for one image, or a tuple after `Views`. A bad image raises its error."""
        if self.user_code:
            with RowScope(Context(np.zeros(1, np.int64), key)):
                made = self._one(value, [], np.array([key], np.uint64), {})
        else:
            made = self._one(value, [], np.array([key], np.uint64), {})
        made = [np.require(pixels, requirements=["C", "W"]) for pixels in made] if self.user_code else made
        return tuple(made) if self.views else made[0]

    def __call__(self, columns: Columns, context: Context) -> Columns:
        images, *masks = self._inputs(columns, context)
        columns = self.bucket.added_to(columns, context) if self.bucket else columns
        names = [f"{self.output}.{n}" for n in range(len(self.views))] or [self.output, *self.masks]
        results: list[Any] = [[None] * len(context) for _ in names]
        rows: Sequence[int] = range(len(context))
        if self._one_call:
            results, rows = self._call.run(
                images, context.keys(), lambda number, *form: context.allocate(names[number], *form)
            )
        if rows:
            self._row_by_row(images, masks, context, rows, results)
        made = [_gathered(result, name, context) for name, result in zip(names, results, strict=True)]
        if self.views:
            context.formats[self.output] = AsTuple()
            return context.survivors(with_column(columns, self.output, numbered(made)))
        for name, column in zip(names, made, strict=True):
            columns = with_column(columns, name, column)
            context.formats.pop(name, None)
        return context.survivors(columns)

    def _inputs(self, columns: Columns, context: Context) -> list[Column]:
        """Returns the column of images, and those of masks."""
        names = (self.column, *self.masks)
        if finished := [name for name in names if name in context.formats]:
            raise ConfigError(
                f"{self.name}: it must come before Views, pad() and ragged() of {quoted(finished)}."
            )
        return [rows_of(get_column(columns, name, self.name)) for name in names]

    def _row_by_row(
        self, images: Column, masks: list[Column], context: Context, rows: Sequence[int], results: list[Any]
    ) -> None:
        """Fills in some rows of `results`, one at a time, so that only one image is ever at its full size."""
        keys = context.keys()
        with RowScope(context) as scope:
            for row in rows:
                scope.move_to(row)
                try:
                    values = [value_at(mask, row) for mask in masks]
                    made = self._one(
                        value_at(images, row), values, keys[row : row + 1], context.inner_seconds
                    )
                except Exception as error:
                    context.fail(row, error)
                    continue
                for number, (result, array) in enumerate(zip(results, made, strict=True)):
                    if isinstance(result, np.ndarray) and (result.shape[1:], result.dtype) != (
                        array.shape,
                        array.dtype,
                    ):
                        results[number] = list(result)
                    results[number][row] = array

    def _one(self, value: Any, masks: list[Any], key: Keys, seconds: Seconds) -> list[Array]:
        """Returns one row's image and masks, or its views."""
        first = self._first
        channels = CHANNELS[first.decoder.mode]
        if masks:
            size = first.upright_size(value, key)
            if size is None:
                value = self._decoder.pixels(value)
                size = value.shape[1:]
            masks = [self._labels(name, mask, size) for name, mask in zip(self.masks, masks, strict=True)]
        row = Row(self.name, channels, key, seconds, masks=masks)
        # The kernel makes the first stage straight from the file if it can, and else from Pillow's pixels.
        heads = None if isinstance(value, Image.Image) else self._call.run_one(value, channels, key)
        if heads is None:
            row.take(self._decoder.pixels(value), "pil")
            heads = self._call.run_on_pixels(row.value, key)
        if heads is None:
            row.run(self.stages)
        elif not self._views_at_once:
            row.take(heads[0], first.form)
            row.masks = [first.apply_to_mask(mask, key) for mask in masks]
            row.run(self.stages[1:])
        if self.views:
            return [
                self._view(copy.copy(row), n, heads if self._views_at_once else None)
                for n in range(len(self.views))
            ]
        pixels = row.result()
        if any(mask.shape != pixels.shape[-2:] for mask in row.masks):
            raise ConfigError(
                f"{self.name}: a function changed the image's size, which its masks cannot follow."
            )
        return [pixels, *(mask.astype(np.int64, copy=False) for mask in row.masks)]

    def _view(self, row: Row, number: int, heads: list[Array] | None) -> Array:
        stages = self.views[number]
        if heads:
            shared, own = self._first.form, _head(stages).form
            row.take(heads[number], shared if shared == "tv_image" and own == "tensor" else own or shared)
        row.run(stages[1:] if heads else stages)
        return row.result()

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

    def key_parts(self) -> KeyParts:
        # The key is the one that the release gave these steps, when fewer of them ran on the kernel.
        name, settings = key_parts("MapImage", self, "column", "output", "masks", "writes")
        return name, {
            **settings,
            "stages": stages_for_key(self._released, self._first.decoder),
            "native": not self.keeps_its_number,
            "user_code": self.keeps_its_number,
            "random": self.random,
        }


def _head(stages: tuple[Stage, ...]) -> Fused:
    assert isinstance(stages[0], Fused)
    return stages[0]


def _split_conversion(
    before: tuple[Stage, ...], stages: tuple[Stage, ...]
) -> tuple[tuple[Stage, ...], Fused | None]:
    """Returns the stages without their last conversion and what follows it, and those as a stage."""
    *others, last = stages
    levels_reach_it = all(
        keeps_levels(stage.function) if isinstance(stage, Foreign) else stage.conversion is None
        for stage in (*before, *others)
    )
    if not isinstance(last, Fused) or last.conversion is None or last.gates or not levels_reach_it:
        return stages, None
    kept, left = last.split()
    return (*others, kept), left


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
