"""The transform behind `Dataset.map_image`."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple, replace
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from stoker.core.buffers import Empty
from stoker.core.draws import generators_restored
from stoker.core.errors import ConfigError, DataError, quoted
from stoker.core.keys import KeyParts, Keys, key_parts
from stoker.core.rng import RowScope
from stoker.image import counterparts, kernel, primitives
from stoker.image.buckets import BUCKET, AddBucket, buckets_among
from stoker.image.counterparts import (
    Original,
    flattened,
    is_random,
    keeps_levels,
    only_tidies_boxes,
)
from stoker.image.decode import CHANNELS, Decoder
from stoker.image.fused import Fused, KernelCall, rows_of, value_at
from stoker.image.geometry import Move, Size, fixed_size
from stoker.image.headers import Header, header_of, known_headers
from stoker.image.label_columns import LabelColumns, Values
from stoker.image.labels import Labels
from stoker.image.pixels import Array
from stoker.image.released import as_released, stages_for_key
from stoker.image.row import Row, Seconds
from stoker.image.stages import Foreign, Stage, moves_labels, name_of, stages_for
from stoker.image.unknown_steps import check_beside_labels, check_for_pairs
from stoker.protocols.transform import Context, Names, Transform, Types, Wanted, is_wanted
from stoker.table.columns import (
    ARROW,
    Column,
    Columns,
    find_column,
    get_column,
    overlaps,
    require_column,
    with_column,
)
from stoker.table.flat import is_list
from stoker.table.tuples import AsTuple, numbered
from stoker.table.values import as_array, python_values

_NO_LABELS = LabelColumns()


class MapImage(Transform):
    stage = "decode"
    column: str

    def __init__(
        self,
        steps: Sequence[Any],
        column: str | Sequence[str] = "image",
        output: str | Sequence[str] | None = None,
        masks: Sequence[str] = (),
        exif: bool = True,
        mode: str = "RGB",
        max_pixels: int = 250_000_000,
        labels: LabelColumns = _NO_LABELS,
    ) -> None:
        """`labels` names what moves with the image, besides `masks`."""
        if mode not in tuple(CHANNELS):
            raise ConfigError(f"map_image: mode must be one of {quoted(CHANNELS)}, not {quoted([mode])}.")
        if not isinstance(max_pixels, int | float) or not max_pixels >= 1:
            raise ConfigError(f"map_image: max_pixels must be a positive number, not {max_pixels!r}.")
        given = [step for step in flattened(steps) if not (labels.boxes and only_tidies_boxes(step))]
        self.name = f"map_image({', '.join(map(name_of, given))})"
        #: The columns of images, which share each row's draws, and those that their results go to.
        self.columns, self.outputs = _image_columns(column, output)
        self.column, self.output = self.columns[0], self.outputs[0]
        self.masks = column_names(masks)
        self.labels = replace(labels, masks=self.masks)
        self.labels.check(self.name, (*self.columns, *self.outputs))
        self.writes = (*self.outputs, *self.labels.names)
        decoder = Decoder(mode, bool(exif), int(min(max_pixels, 1 << 48)))
        self._released = tuple(as_released(given))
        stages, views, self.placements = stages_for(given, self._released, decoder)
        self._use(stages, views)

        every = [stage for each in (stages, *views) for stage in each]
        buckets = buckets_among(self.name, every)
        #: Adds the column of an `AspectBuckets`, if there is one.
        self.bucket = (
            AddBucket(name=self.name, column=self.column, step=buckets, decoder=decoder) if buckets else None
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
        self._moves_pixels = any(map(moves_labels, every)) or any(map(counterparts.moves_pixels, foreign))
        self._check()
        channels = CHANNELS[mode]
        self._size_change = check_beside_labels(self.name, stages, channels) if self.labels.names else None
        if len(self.columns) > 1:
            check_for_pairs(self.name, stages, channels)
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
        #: Whether that call is all there is to do to the pixels.
        self._one_call = (
            self._views_at_once and all(len(view) == 1 for view in views) if views else len(stages) == 1
        )

    def _check(self) -> None:
        if self.views and (self.labels.names or len(self.columns) > 1):
            raise ConfigError(
                f"{self.name}: boxes, key points, other images and masks cannot follow Views. Call map_image "
                "once for each view, with `output`, on copies of those columns."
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
        for name in (*self.columns, *self.labels.named):
            require_column(before, name, self.name)
        if before is not None:
            before += tuple(new for new in self.outputs if not any(overlaps(new, name) for name in before))
        return self.bucket.names_after(before) if self.bucket else before

    def types_after(self, before: Types) -> Types:
        # What their reader has noted of these columns lasts as long as their types do.
        noted = (*self.labels.noted, *dict(self.labels.placed))
        return super().types_after(before) | {name: before[name] for name in noted if name in before}

    def needs(self, wanted: Wanted) -> Wanted:
        reads = {*self.columns, *self.labels.names}
        return None if wanted is None else wanted - {*(self.writes or ())} | reads

    def narrowed(self, wanted: Wanted) -> Transform:
        if not self.bucket or any(is_wanted(name, wanted) for name in (*self.outputs, *self.labels.names)):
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
        so is the result where nothing does, or where there are several columns of images.
        """
        before = self.stages if self.views else ()
        splits = [_split_conversion(before, each) for each in self.views or [self.stages]]
        if len(self.columns) > 1 or not any(left for _, left in splits):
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

    def run_one(self, value: Any, key: int, empty: Empty = np.empty) -> Array | tuple[Array, ...]:
        """Returns the CHW result for one image, or a tuple after `Views`. A bad image raises its error."""
        if self.user_code:
            with RowScope(Context(np.zeros(1, np.int64), key)):
                made = self._one(value, None, np.array([key], np.uint64), {}, empty)
        else:
            made = self._one(value, None, np.array([key], np.uint64), {}, empty)
        made = [np.require(pixels, requirements=["C", "W"]) for pixels in made] if self.user_code else made
        return tuple(made) if self.views else made[0]

    def __call__(self, columns: Columns, context: Context) -> Columns:
        columns, results = self._results(columns, context)
        made = [_gathered(result, name, context) for name, result in zip(self._made, results, strict=True)]
        if self.views:
            context.formats[self.output] = AsTuple()
            return context.survivors(with_column(columns, self.output, numbered(made)))
        for name, column in zip(self.outputs, made, strict=True):
            columns = with_column(columns, name, column)
            context.formats.pop(name, None)
        return context.survivors(columns)

    @property
    def _made(self) -> Sequence[str]:
        """The name of each image that a row gives."""
        return [f"{self.output}.{n}" for n in range(len(self.views))] or self.outputs

    def _results(self, columns: Columns, context: Context) -> tuple[Columns, list[Any]]:
        """Returns the columns with their labels moved, and the rows of each new image: an array or a list."""
        named = self.labels.named
        present = [
            name for name in self.labels.names if name in named or find_column(columns, name) is not None
        ]
        if finished := [name for name in (*self.columns, *present) if name in context.formats]:
            raise ConfigError(
                f"{self.name}: it must come before Views, pad() and ragged() of {quoted(finished)}."
            )
        if self._moves_pixels and self.columns == self.outputs:
            self.labels.warn_of_others(self.name, columns)
        images = [rows_of(get_column(columns, name, self.name)) for name in self.columns]
        stored = {name: self._label_rows(columns, name) for name in present}
        columns = self.bucket.added_to(columns, context) if self.bucket else columns
        keys, count = context.keys(), len(context)
        results: list[Any] = [[None] * count for _ in self._made]
        moved: list[Sequence[Any]] = [[None] * len(stored)] * count
        left: Sequence[int] = range(count)
        if self._one_call:
            results, left = self._on_kernel(images, keys, context)
        if self._one_call and (stored or len(images) > 1):
            headers = zip(*(known_headers(each, count, self._decoder) for each in images), strict=True)
            for row, own in enumerate(headers):
                try:
                    if row not in left:
                        moved[row] = self._moved(_row_of(stored, row), own, keys[row : row + 1])
                except Exception as error:
                    context.fail(row, error)
        if left:
            self._row_by_row(images, stored, context, left, results, moved)
        for name, rows in zip(stored, zip(*moved, strict=True), strict=True):
            is_one_mask = name in self.masks and any(row is not None and row.ndim == 2 for row in rows)
            column = _gathered(list(rows), name, context) if is_one_mask else list(rows)
            columns = with_column(columns, name, column)
        return columns, results

    def _label_rows(self, columns: Columns, name: str) -> Column:
        column = get_column(columns, name, self.name)
        if name in self.masks and not (isinstance(column, ARROW) and is_list(column.type)):
            return rows_of(column)
        return [as_array(row) if isinstance(row, list) and row else row for row in python_values(column)]

    def _on_kernel(self, images: list[Column], keys: Keys, context: Context) -> tuple[list[Any], list[int]]:
        """Returns the rows of each new image, and the numbers of the rows that the kernel has declined."""

        def allocate(first: int, number: int, *form: Any) -> Array:
            return context.allocate(self._made[first + number], *form)

        made = [self._call.run(column, keys, partial(allocate, at)) for at, column in enumerate(images)]
        return [rows for own, _ in made for rows in own], sorted({row for _, rows in made for row in rows})

    def _moved(self, values: Values, headers: Sequence[Any], key: Keys) -> list[Any]:
        """Returns the labels of a row whose pixels one call of the kernel has made."""
        header = self._common(headers)
        labels = self.labels.read(values, header, self._decoder)
        labels.follow(self._first, key)
        return self.labels.finished(values, labels, header)

    def _common(self, headers: Sequence[Header]) -> Header:
        for name, header in zip(self.columns[1:], headers[1:], strict=True):
            if header.upright != headers[0].upright:
                raise DataError(
                    f"{quoted([name])} has (height, width) {header.upright} and {quoted([self.column])} "
                    f"{headers[0].upright}, so one draw would not move them alike. Bring each to one size "
                    "first, with a map_image of its own."
                )
        return headers[0]

    def _row_by_row(
        self,
        images: list[Column],
        stored: Columns,
        context: Context,
        rows: Sequence[int],
        results: list[Any],
        moved: list[Sequence[Any]],
    ) -> None:
        """Fills in some rows of `results` and `moved`. Only one row is ever at its full size."""
        keys = context.keys()
        with RowScope(context) as scope:
            for row in rows:
                scope.move_to(row)
                try:
                    values = [value_at(column, row) for column in images]
                    made, moved[row] = self._row(values, _row_of(stored, row), keys[row : row + 1], scope)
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

    def _row(
        self, images: list[Any], values: Values, key: Keys, scope: RowScope
    ) -> tuple[list[Any], list[Any]]:
        """Returns one row's images, and its labels."""
        seconds = scope.context.inner_seconds
        if not values and len(images) == 1:
            return self._one(images[0], None, key, seconds), []
        (*others, last), headers = zip(*map(self._measured, images), strict=True)
        header, made = self._common(headers), []
        labels = self.labels.read(values, header, self._decoder)
        for image in others:
            # Foreign steps must draw the same again. Some of Albumentations' also go by the labels.
            with generators_restored() if self.user_code else contextlib.nullcontext():
                made += self._one(image, copy.copy(labels) if values else None, key, seconds)
            scope.rewind()
        made += self._one(last, labels if values else None, key, seconds)
        return made, self.labels.finished(values, labels, header)

    def _measured(self, image: Any) -> tuple[Any, Header]:
        """Returns an image and its header. One that the kernel cannot read is decoded now."""
        if header := known_headers([image], 1, self._decoder)[0]:
            return image, header
        pixels = self._decoder.pixels(image)
        turn = header_of(image, self._decoder).orientation if self.labels.are_on_stored_pixels else 1
        _, height, width = pixels.shape
        return pixels, Header((width, height) if turn > 4 else (height, width), turn)

    def _one(
        self, value: Any, labels: Labels | None, key: Keys, seconds: Seconds, empty: Empty = np.empty
    ) -> list[Array]:
        """Returns one image's result, or its views. The labels follow it."""
        first = self._first
        channels = CHANNELS[first.decoder.mode]
        row = Row(self.name, channels, key, seconds, labels=labels, size_change=self._size_change)
        # The kernel makes the first stage straight from the file if it can, and else from Pillow's pixels.
        heads = None if isinstance(value, Image.Image) else self._call.run_one(value, channels, key, empty)
        if heads is None:
            row.take(self._decoder.pixels(value), "pil")
            heads = self._call.run_on_pixels(row.value, key, empty)
        if heads is None:
            row.run(self.stages)
        elif not self._views_at_once:
            row.take(heads[0], first.form)
            if labels:
                labels.follow(first, key)
            row.run(self.stages[1:])
        if self.views:
            return [
                self._view(copy.copy(row), n, heads if self._views_at_once else None)
                for n in range(len(self.views))
            ]
        return [row.result()]

    def _view(self, row: Row, number: int, heads: list[Array] | None) -> Array:
        stages = self.views[number]
        if heads:
            shared, own = self._first.form, _head(stages).form
            row.take(heads[number], shared if shared == "tv_image" and own == "tensor" else own or shared)
        row.run(stages[1:] if heads else stages)
        return row.result()

    def key_parts(self) -> KeyParts:
        # The key is the one that the release gave these steps, when fewer of them ran on the kernel.
        name, settings = key_parts("MapImage", self, "column", "output", "masks", "writes")
        if len(self.columns) > 1 or self.labels != LabelColumns(self.masks):
            settings |= {"columns": self.columns, "labels": astuple(self.labels)}
        return name, {
            **settings,
            "stages": stages_for_key(self._released, self._first.decoder),
            "native": not self.keeps_its_number,
            "user_code": self.keeps_its_number,
            "random": self.random,
        }


def column_names(given: Any) -> tuple[Any, ...]:
    """Takes one name, several or None. What is no name is left for the caller to refuse."""
    if isinstance(given, str) or not isinstance(given, Iterable | None):
        return (given,)
    return tuple(given or ())


def _image_columns(column: Any, output: Any) -> tuple[tuple[str, ...], tuple[str, ...]]:
    columns, outputs = column_names(column), column_names(output or column)
    for option, names, given in (("column", columns, column), ("output", outputs, output)):
        if not names or not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
            raise ConfigError(
                f"map_image: {option} must be a column's name, or a list of different ones, not {given!r}."
            )
    if len(outputs) != len(columns):
        raise ConfigError(f"map_image: output must have a name for each of {quoted(columns)}.")
    return columns, outputs


def _row_of(columns: Columns, row: int) -> Values:
    return {name: value_at(column, row) for name, column in columns.items()}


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
