"""Finds a row's boxes, key points and objects' masks, and draws them on its picture."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from stoker.core.errors import printable
from stoker.image.geometry import Size
from stoker.image.label_columns import TO_CORNERS
from stoker.image.labels import Labels
from stoker.image.pixels import Array
from stoker.showing.levels import ImageOrigin, colours_of
from stoker.showing.text import font_of
from stoker.table.values import as_array

BOX_NAMES = re.compile(r"(.*[._/])?(bounding_?|b)?box(es|s)?", re.IGNORECASE)
POINT_NAMES = re.compile(r"(.*[._/])?(key_?points|landmarks)", re.IGNORECASE)
_CLASS_NAMES = ("labels", "label", "category", "categories", "category_id", "classes", "names")
#: How much of an object's colour its mask lays over the picture.
_TINT = 0.45


@dataclass
class Marks:
    labels: Labels
    #: What each box or mask shows: a class's number, or a name.
    kinds: list[Any] = field(default_factory=list)


def is_stack(column: str, value: Any, origins: Sequence[ImageOrigin]) -> bool:
    """Whether a value is a mask for each object, which could also pass for an image's channels."""
    if not isinstance(value, np.ndarray) or value.ndim != 3 or value.dtype.kind not in "biu":
        return False
    return ImageOrigin(column, None) in origins or column.endswith("masks")


def marks_of(values: dict[str, Any], image: str, size: Size, origins: Sequence[ImageOrigin]) -> Marks:
    """Returns the labels of one image: those that `map_image` has moved, or else those with usual names."""
    part, marks = image[: image.rfind(".") + 1], Marks(Labels(size))
    roles = {one.column: one.role for one in origins if one.role and one.column in values}
    labels, own = marks.labels, {name: value for name, value in values.items() if name.startswith(part)}
    for column, value in sorted(own.items(), key=lambda item: item[0] not in roles):
        role, value = roles.get(column), as_array(value) if isinstance(value, list) else value
        if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf":
            continue
        if is_stack(column, value, origins) and value.shape[1:] == size:
            labels.masks[column] = value
        elif role == "keypoints" or POINT_NAMES.fullmatch(column):
            if labels.points is None and value.shape[-1:] in ((2,), (3,)):
                points = value.reshape(-1, value.shape[-1])
                labels.points = points[points[:, 2:].all(1) & points.any(1), :2]
        elif (role or BOX_NAMES.fullmatch(column)) and labels.boxes is None and value.shape[-1:] == (4,):
            boxes = value.reshape(-1, 4)
            box_format = role or likely_format(column, boxes)
            labels.boxes = boxes @ TO_CORNERS[box_format] * (size[::-1] * 2 if box_format == "yolo" else 1)
    count = len(labels.boxes) if labels.boxes is not None else -1
    named = (value for name in _CLASS_NAMES for column, value in own.items() if column.split(".")[-1] == name)
    kinds = next(
        (value for value in named if isinstance(value, list | np.ndarray) and 0 < len(value) <= count), []
    )
    marks.kinds = kinds.tolist() if isinstance(kinds, np.ndarray) else kinds
    return marks


def likely_format(column: str, boxes: Array) -> str:
    """Guesses the format of boxes that no step has been told of. `bbox` is COCO's name for "xywh"."""
    if 0 < boxes.max(initial=0) <= 1:
        return "yolo"
    return "xywh" if column.endswith("bbox") or (boxes[:, 2:] < boxes[:, :2]).any() else "xyxy"


def with_marks(picture: Image.Image, marks: Marks, classes: Sequence[str] | None) -> Image.Image:
    """Returns a copy of an RGB picture, which may have been scaled, with the marks on it."""
    labels, picture = marks.labels, picture.copy()
    scale = np.divide(picture.size, labels.size[::-1])
    for stack in labels.masks.values():
        # Beside ones, 255 is a `mask_fill`.
        for number, mask in enumerate(stack == 1 if (stack == 1).any() else stack > 0):
            cover = Image.fromarray(mask * np.uint8(255 * _TINT))
            picture.paste(_colour(marks, number), mask=cover.resize(picture.size, Image.Resampling.BILINEAR))
    draw, font = ImageDraw.Draw(picture), font_of(10)
    for number, box in enumerate(() if labels.boxes is None else labels.boxes):
        if not (np.isfinite(box).all() and (box[2:] > box[:2]).all()):
            continue  # padding
        left, top, right, bottom = np.rint(box * np.tile(scale, 2)).clip(-1, max(picture.size) + 1).tolist()
        draw.rectangle((left, top, max(right - 1, left), max(bottom - 1, top)), None, _colour(marks, number))
        if number < len(marks.kinds):
            kind = marks.kinds[number]
            name = classes[kind] if classes and isinstance(kind, int) and 0 <= kind < len(classes) else kind
            # A name that is wider than its box would hide the neighbours.
            if font.getlength(text := printable(name)) <= right - left + 8:
                draw.text(
                    (left + 2, top), text, _colour(marks, number), font, stroke_width=1, stroke_fill="black"
                )
    for x, y in () if labels.points is None else (labels.points * scale).tolist():
        if 0 <= x <= picture.width and 0 <= y <= picture.height:
            draw.ellipse((x - 2, y - 2, x + 2, y + 2), "yellow", "black")
    return picture


def _colour(marks: Marks, number: int) -> tuple[int, ...]:
    """Objects of one class share a colour."""
    kind = marks.kinds[number] if number < len(marks.kinds) else number
    shade = kind if isinstance(kind, int) else sum(str(kind).encode(errors="replace"))
    return tuple(colours_of(np.array([[shade % 253 + 1]])).ravel().tolist())
