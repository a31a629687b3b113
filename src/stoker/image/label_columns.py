"""The columns that move with an image. It checks a row's values, and gives them back in their own form."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np

from stoker.core.errors import ConfigError, DataError, quoted, warn
from stoker.image.decode import Decoder, whole_numbers
from stoker.image.geometry import Size
from stoker.image.headers import Header, header_of
from stoker.image.labels import Labels
from stoker.image.pixels import Array
from stoker.table.columns import Columns, find_column
from stoker.table.values import as_array, python_values

_CENTRED = [[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]]
#: For each format, the matrix that takes its boxes to corners. YOLO's are shares of the image's sides.
TO_CORNERS = {
    "xyxy": np.eye(4),
    "xywh": np.eye(4) + np.eye(4, k=2),
    "cxcywh": np.array(_CENTRED),
    "yolo": np.array(_CENTRED),
}
_FROM_CORNERS = {name: np.linalg.inv(matrix) for name, matrix in TO_CORNERS.items()}
#: A box of exactly one pixel must not be lost to the rounding of float32.
_LEAST_SIDE = 1 - 1e-3
_IF_UPRIGHT = "If they were drawn on the upright image, turn it first with a .map_image() that has no steps."

#: A row's stored values, by column.
Values = dict[str, Any]


@dataclass(frozen=True)
class LabelColumns:
    masks: tuple[str, ...] = ()
    boxes: str | None = None
    box_format: str = "xyxy"
    per_box: tuple[str, ...] = ()
    keypoints: str | None = None
    mask_fill: int = 0
    #: The columns that their reader knows to have an entry for each box, the boxes among them.
    noted: tuple[str, ...] = ()
    #: The columns that their reader knows to lie on the pixels, each with the option that moves it.
    placed: tuple[tuple[str, str], ...] = ()

    def check(self, asker: str, images: Sequence[str]) -> None:
        if not isinstance(self.box_format, str) or self.box_format not in TO_CORNERS:
            raise ConfigError(
                f"{asker}: box_format must be one of {quoted(TO_CORNERS)}, not {quoted([self.box_format])}."
            )
        if not isinstance(self.mask_fill, Integral) or not -(2**63) <= self.mask_fill < 2**63:
            raise ConfigError(f"{asker}: mask_fill must be a whole number, not {self.mask_fill!r}.")
        moving = [*self.masks, *(name for name in (self.boxes, self.keypoints) if name is not None)]
        if not all(isinstance(name, str) for name in (*moving, *self.per_box)):
            raise ConfigError(
                f"{asker}: boxes and keypoints each take one column's name, and masks and per_box several."
            )
        if len(set(moving)) < len(moving) or set(images) & set(self.names):
            raise ConfigError(
                f"{asker}: masks, boxes and keypoints must name other columns than the image's, each once."
            )
        if self.boxes is None and (set(self.per_box) - set(self.masks) or self.box_format != "xyxy"):
            raise ConfigError(f"{asker}: per_box and box_format need boxes=, the column of the boxes.")

    @cached_property
    def names(self) -> tuple[str, ...]:
        names = (*self.masks, self.boxes, self.keypoints, *self._with_boxes)
        return tuple(dict.fromkeys(name for name in names if name is not None))

    @cached_property
    def _with_boxes(self) -> tuple[str, ...]:
        """The columns whose entries are dropped with their boxes."""
        names = (*self.per_box, *self.noted) if self.boxes in self.noted else self.per_box
        return tuple(name for name in dict.fromkeys(names) if name != self.boxes)

    @cached_property
    def named(self) -> tuple[str, ...]:
        """Those of `names` that the user has given. A function may have removed the others."""
        given = (*self.masks, self.boxes, self.keypoints, *self.per_box)
        return tuple(name for name in self.names if name in given)

    @cached_property
    def _keypoints(self) -> str | None:
        """The key points that the user has named, or else those that belong to the boxes."""
        own = (name for name, option in self.placed if option == "keypoints" and name in self._with_boxes)
        return self.keypoints or next(own, None)

    def warn_of_others(self, asker: str, columns: Columns) -> None:
        """Warns of labels that are among the columns, but will stay where they are."""
        for name, option in self.placed:
            column = None if name in self.names else find_column(columns, name)
            if column is not None and any(map(_count, python_values(column))):
                warn(
                    f"{asker} moves the pixels, but not {quoted([name])}. Pass {option}={quoted([name])}, or "
                    "leave that column out with .select() or .drop()."
                )

    def _in_step(self, values: Values, boxes: int) -> frozenset[str]:
        """Returns the columns that have an entry for each of a row's boxes. Those of `per_box` must."""
        counts = {name: _count(values[name]) for name in self._with_boxes if name in values}
        for name in self.per_box:
            if counts.get(name, boxes) != boxes:
                raise DataError(
                    f"per_box column {quoted([name])} holds {_form(values[name])}, but the row has {boxes} "
                    f"box{'es' * (boxes != 1)}. It must be a list with an entry for each."
                )
        return frozenset(name for name, count in counts.items() if count == boxes)

    @cached_property
    def are_on_stored_pixels(self) -> bool:
        """Whether they turn with the image's EXIF orientation. Masks alone belong to the upright image."""
        return bool(self.boxes or self.keypoints or self.per_box or set(self.masks) & set(self.noted))

    def read(self, values: Values, header: Header, decoder: Decoder) -> Labels:
        """Returns a row's labels on its upright image. Objects' masks become one array in `values`."""
        if not self.are_on_stored_pixels:
            header = Header(header.upright)
        values |= {name: _stacked(values[name], header, decoder) for name in self.per_box}
        labels = Labels(header.stored, int(self.mask_fill))
        if self.boxes:
            labels.boxes = self._corners(values[self.boxes], header)
            labels.kept = np.arange(len(labels.boxes))
            labels.per_box = self._in_step(values, len(labels.boxes))
        if self._keypoints in values:
            points = self._points(values)
            labels.points = points[..., :2].reshape(-1, 2)
            labels.inside = np.ones(len(labels.points), bool)
        upright: dict[str, Array] = {}
        for name in values:
            if (stack := self._stack(name, values[name], header)) is not None:
                labels.masks[name] = stack
            elif name in self.masks:
                mask, turns = _mask(name, values[name], header, decoder)
                (labels.masks if turns else upright)[name] = mask[None]
        labels.clip()
        labels.turn_upright(header.orientation)
        labels.masks |= upright
        return labels

    def finished(self, values: Values, labels: Labels, header: Header) -> list[Any]:
        """Returns the row's new value for each of `values`."""
        labels.drop_boxes_under(_LEAST_SIDE)
        made: Values = {}
        for name, planes in labels.masks.items():
            is_stack = self._is_stack(name, values[name], header)
            made[name] = np.array(planes, order="C") if is_stack else planes[0].astype(np.int64)
        if self.boxes and labels.boxes is not None:
            boxes = labels.boxes / (labels.size[::-1] * 2) if self.box_format == "yolo" else labels.boxes
            made[self.boxes] = (boxes @ _FROM_CORNERS[self.box_format]).astype(np.float32)
        if self._keypoints and labels.points is not None:
            points = self._points(values).astype(np.float32)
            points[..., :2] = labels.points.reshape(*points.shape[:-1], 2)
            points[..., 2:] *= labels.inside.reshape(*points.shape[:-1], 1)
            made[self._keypoints] = points
        for name in labels.per_box:
            entries = made.get(name, values[name])
            if name in labels.masks or entries is None:
                made[name] = entries
            elif not isinstance(entries, np.ndarray):
                made[name] = [entries[at] for at in labels.kept.tolist()]
            else:
                # A column that the user has not named is not padded either, and a batch can hold lists.
                is_plain = entries.ndim == 1 and name not in self.per_box
                made[name] = entries[labels.kept].tolist() if is_plain else entries[labels.kept]
        return [made.get(name, value) for name, value in values.items()]

    def _corners(self, value: Any, header: Header) -> Array:
        boxes, place = _numbers(value), f"boxes {quoted([self.boxes])}"
        if boxes is None or (boxes.size and (boxes.ndim not in (1, 2) or boxes.shape[-1] != 4)):
            raise DataError(f"{place} must be N x 4 numbers, not {_form(value)}. Reshape them with map().")
        if not boxes.size:
            return np.zeros((0, 4))
        if not np.isfinite(boxes).all():
            raise DataError(f"{place} hold a null, NaN or infinity. Remove such boxes with map().")
        (height, width), corners = header.stored, boxes.reshape(-1, 4) @ TO_CORNERS[self.box_format]
        if self.box_format == "yolo":
            if boxes.max() > 2:
                raise DataError(
                    f'{place} hold {boxes.max():g}, but box_format="yolo" takes shares of the image\'s '
                    'sides, from 0 to 1. For pixels, pass "cxcywh".'
                )
            corners *= (width, height) * 2
        elif 0 < boxes.max() < 1:
            warn(
                f"{place} are all under 1 in some rows, and so are dropped as smaller than a pixel. If they "
                'are shares of the image\'s sides, pass box_format="yolo", or scale them with map().'
            )
        if (corners[:, 2:] < corners[:, :2]).any():
            warn(
                f'{place} hold boxes of negative width or height, read as box_format="{self.box_format}". '
                "They are dropped. If they are in another format, pass that."
            )
        if header.orientation > 1 and (self.box_format == "yolo" or _fit_only_upright(corners, header)):
            warn(
                f"{place} are taken to be drawn on the stored pixels, and are turned with images that have "
                f"an EXIF orientation. {_IF_UPRIGHT}"
            )
        return corners

    def _points(self, values: Values) -> Array:
        points = _numbers(value := values[str(self._keypoints)])
        if points is not None and points.shape == (0,):
            return np.zeros((0, 2))
        if points is None or points.shape[-1:] not in ((2,), (3,)):
            raise DataError(
                f"keypoints {quoted([self._keypoints])} must be numbers whose last axis is (x, y) or (x, y, "
                f"visibility), not {_form(value)}. Reshape them with map()."
            )
        return points

    def _is_stack(self, name: str, value: Any, header: Header) -> bool:
        """Whether a value is a mask for each of several objects, rather than one mask in 1 to 4 channels."""
        if name in self.masks and (name in self.per_box or (name in self.noted and np.ndim(value) == 3)):
            return True
        is_array = isinstance(value, np.ndarray) and value.ndim == 3
        if not is_array or name == self._keypoints or value.shape[1:] not in (header.stored, header.upright):
            return False
        if name not in self.masks or len(value) not in (1, 2, 3, 4):
            return True
        return len(value) > 1 and value.max() <= 1 and (len(value) == 2 or (value != value[0]).any())

    def _stack(self, name: str, value: Any, header: Header) -> Array | None:
        if not self._is_stack(name, value, header):
            return None
        stack, place = as_array([] if value is None else value), f"masks {quoted([name])}"
        if isinstance(stack, np.ndarray) and stack.shape == (0,):
            return np.zeros((0, *header.stored), np.uint8)
        if not isinstance(stack, np.ndarray) or stack.shape[1:] != header.stored:
            turned = np.shape(stack)[1:] == header.upright if isinstance(stack, np.ndarray) else False
            fix = _IF_UPRIGHT if turned else "Give each object a mask of the image's size."
            height, width = header.stored
            raise DataError(f"{place} must be N x {height} x {width} numbers, not {_form(stack)}. {fix}")
        try:
            return stack.view(np.uint8) if stack.dtype == bool else whole_numbers(stack)
        except DataError as error:
            raise DataError(f"{place}: {error}") from None


def _stacked(value: Any, header: Header, decoder: Decoder) -> Any:
    """Makes N x H x W of masks that come as a file or a grey image each. Other values stay as they are."""
    sizes = (header.stored, header.upright)
    if isinstance(value, np.ndarray):
        return value[:, 0] if value.shape[1:2] == (1,) and value.shape[2:] in sizes else value
    if isinstance(value, list) and value and isinstance(value[0], bytes | Mapping):
        with contextlib.suppress(DataError):
            if all(header_of(entry, decoder).stored in sizes for entry in value):
                return as_array([decoder.labels(entry) for entry in value])
    return value


def _numbers(value: Any) -> Array | None:
    """A null is an empty list."""
    try:
        return np.asarray([] if value is None else value, np.float64)
    except (ValueError, TypeError):
        return None


def _count(value: Any) -> int | None:
    """Returns the length of a list. A null is an empty one."""
    is_list = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim)
    return len(value) if is_list else 0 if value is None else None


def _form(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"an array of shape {value.shape}"
    return f"a list of {len(value)}" if isinstance(value, list | tuple) else f"a {type(value).__name__}"


def _fit_only_upright(corners: Array, header: Header) -> bool:
    def fit(size: Size) -> bool:
        return bool((corners[:, 2:] <= (size[1] + 2, size[0] + 2)).all())

    return fit(header.upright) and not fit(header.stored)


def _mask(name: str, value: Any, header: Header, decoder: Decoder) -> tuple[Array, bool]:
    """Returns one mask, and whether it must turn with its image. One with its own orientation has turned."""
    try:
        mask = decoder.labels(value)
        turns = header.orientation == 1 or header_of(value, decoder).orientation == 1
    except DataError as error:
        raise DataError(f"mask {quoted([name])}: {error}") from error.__cause__
    if mask.shape != (size := header.stored if turns else header.upright):
        fix = "They must be equal."
        if decoder.exif and mask.shape == size[::-1]:
            unturned = "If it was drawn before the EXIF rotation, pass exif=False."
            fix = _IF_UPRIGHT if header.orientation > 4 else unturned
        raise DataError(f"mask {quoted([name])} has (height, width) {mask.shape}, its image {size}. {fix}")
    return mask, turns
