"""Finds the pictures and the label in a row."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from stoker.core.errors import DataError, missing_column
from stoker.image.decode import Decoder, as_levels
from stoker.image.headers import Header, header_of
from stoker.image.pixels import Array, channels_first, to_pil
from stoker.runtime.stats import LABEL_COLUMNS
from stoker.showing.levels import ImageOrigin, colours_of, levels_of
from stoker.showing.marks import POINT_NAMES, is_stack, marks_of, with_marks
from stoker.showing.recordings import RECORDING_NAMES, frames_of
from stoker.table.columns import BFLOAT16
from stoker.table.tensors import from_tensor, is_tensor

_DECODER = Decoder("RGB", exif=True, max_pixels=250_000_000)
#: Bytes under these names are meant to be an image, so if they are not, that is worth showing.
IMAGE_NAMES = ("image", "img", "jpg", "jpeg", "png", "webp")
_CAPTIONS = (*LABEL_COLUMNS, "caption", "captions", "prompt", "txt", "text")
_NAMES = ("path", "__key__", "file_name", "id")
_MOST_PICTURES, _MOST_CELLS = 4, 12
#: A narrower array of numbers is boxes, points or features.
_LEAST_SIDE = 8


@dataclass(frozen=True)
class Tile:
    pictures: Sequence[Image.Image]
    label: str
    #: Which row it is.
    name: str
    #: Why there is no picture.
    error: str = ""
    #: Where there is no picture, each column's value as text.
    cells: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Tiler:
    origins: list[ImageOrigin]
    classes: Sequence[str] | None
    #: The columns to draw, or None for all that hold pictures.
    columns: Sequence[str] | None
    size: int
    #: Which columns a step has decoded as "audio" or "video".
    recordings: Mapping[str, str] = field(default_factory=dict)

    def tile(self, row: Any, number: int) -> Tile:
        values = dict(_leaves(row, ""))
        for column in self.columns or ():
            if column not in values:
                raise missing_column(column, values, "show()")
        name = str(_first(values, _NAMES) or f"row {number}")
        label = self._label(values, by_name=isinstance(row, Mapping))
        pictures: list[Image.Image] = []
        for column in self.columns or values:
            try:
                frames = frames_of(column, values[column], self.recordings)
                found = [self._picture(column, values | {column: one}) for one in frames or [values[column]]]
            except DataError as error:
                if self.columns or column.rpartition(".")[2] in (*IMAGE_NAMES, *RECORDING_NAMES):
                    return Tile((), label, name, str(error))
                continue
            if self.columns or len(pictures) < _MOST_PICTURES:
                pictures += filter(None, found)
        shown = () if pictures else self.columns or list(values)[:_MOST_CELLS]
        return Tile(pictures, label, name, cells={column: _as_text(values[column]) for column in shown})

    def _picture(self, column: str, values: dict[str, Any]) -> Image.Image | None:
        """Returns a column's picture with the row's labels on it, or None if it holds no picture."""
        value = values[column]
        if POINT_NAMES.fullmatch(column) or any(one.role and one.column == column for one in self.origins):
            return None
        if is_stack(column, value, self.origins):
            if not self.columns:
                return None  # it is drawn on its image
            value = (np.arange(1, len(value) + 1)[:, None, None] * (value > 0)).max(0, initial=0)
        if (pixels := self._pixels(column, value)) is None:
            return None
        picture = _fitted(to_pil(pixels).convert("RGB"), self.size)
        is_file = isinstance(value, bytes | Image.Image)
        header = header_of(value, _DECODER) if is_file else Header((pixels.shape[1], pixels.shape[2]))
        marks = marks_of(values, column, header.stored, self.origins)
        marks.labels.turn_upright(header.orientation)
        return with_marks(picture, marks, self.classes)

    def _label(self, values: dict[str, Any], by_name: bool) -> str:
        numbers = (value for value in values.values() if isinstance(value, int | str))
        texts = {
            name: _caption(value) for name, value in values.items() if name.rpartition(".")[2] in _CAPTIONS
        }
        label = _first(texts, _CAPTIONS) if by_name else next(numbers, None)
        caption = _first(texts, _CAPTIONS[len(LABEL_COLUMNS) :])
        return "\n".join(dict.fromkeys(filter(None, map(self._named, (label, caption)))))

    def _named(self, label: Any) -> str:
        if isinstance(label, int) and self.classes and 0 <= label < len(self.classes):
            return str(self.classes[label])
        return "" if label is None else f"{label:.4g}" if isinstance(label, float) else str(label)

    def _pixels(self, column: str, value: Any) -> Array | None:
        """Returns a value as an 8-bit CHW picture, or None if it is not a picture."""
        if isinstance(value, bytes | Image.Image):
            if "mask" in column or ImageOrigin(column, None) in self.origins:
                with contextlib.suppress(DataError):
                    return colours_of(_DECODER.labels(value))
            return _DECODER.pixels(value)
        if not isinstance(value, np.ndarray) or not (value.dtype.kind in "biuf" or value.dtype == BFLOAT16):
            return None
        if value.ndim == 4 and len(value):  # several crops or frames
            value = value[0]
        if value.ndim not in (2, 3) or sorted(value.shape)[-2] < (1 if self.columns else _LEAST_SIDE):
            return None
        is_mask = ImageOrigin(column, None) in self.origins or value.dtype.kind == "i" or "mask" in column
        if value.ndim == 2 and value.dtype.kind in "biu" and is_mask:
            return colours_of(value)
        if value.ndim == 3 and min(value.shape[0], value.shape[2]) > 4:
            return None
        pixels = channels_first(value, 3)
        if pixels.dtype.kind in "bu" or (
            pixels.dtype.kind == "i" and 0 <= pixels.min() <= pixels.max() <= 255
        ):
            return as_levels(pixels)
        return levels_of(pixels, column, self.origins)


def _leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Yields a row's values with their dotted names. The items of a tuple are named by their positions."""
    if is_tensor(value):
        value = from_tensor(value)
    if isinstance(value, np.ndarray | np.generic) and value.ndim == 0:
        value = value.item()
    if isinstance(value, Mapping | tuple) or (isinstance(value, list) and not name):
        for key, member in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(member, f"{name}.{key}" if name else str(key))
    else:
        yield name, value


def _caption(value: Any) -> Any:
    """Reads the bytes of a caption's file, and puts several captions under each other."""
    if isinstance(value, bytes):
        with contextlib.suppress(UnicodeDecodeError):
            return value.decode("utf-8-sig").strip()
    is_texts = isinstance(value, list) and all(isinstance(each, str) for each in value)
    return "\n".join(each.strip() for each in value) if is_texts else value


def _as_text(value: Any) -> str:
    if isinstance(value, np.ndarray):
        text = np.array2string(value, 1 << 20, 4, separator=", ", threshold=32, edgeitems=8)
        return text if value.ndim == 1 else f"{value.dtype} of shape {value.shape}"
    if isinstance(value := _caption(value), bytes):
        return f"{len(value):,} bytes"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _first(values: dict[str, Any], names: Sequence[str]) -> Any:
    found = (value for name in names for column, value in values.items() if column.rpartition(".")[2] == name)
    return next((value for value in found if isinstance(value, int | float | str)), None)


def _fitted(picture: Image.Image, size: int) -> Image.Image:
    """Scales a picture to fit a tile. Enlarging does not smooth, so it shows only what the model gets."""
    scale = size / max(picture.size)
    width, height = (max(round(side * scale), 1) for side in picture.size)
    return picture.resize(
        (width, height), Image.Resampling.NEAREST if scale >= 2 else Image.Resampling.BICUBIC
    )
