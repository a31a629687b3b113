"""One row's masks, boxes and key points, which follow each move of its pixels."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from stoker.core.errors import DataError
from stoker.core.keys import Ints, Keys
from stoker.image.decode import Decoder
from stoker.image.fused import Fused
from stoker.image.geometry import Crop, Flip, Move, Resample, Size, Warp, size_after
from stoker.image.masks import holds_fills, moved_masks
from stoker.image.pixels import Array
from stoker.image.steps import Pad, Resize

#: The axes that each EXIF orientation flips. From 5 on, rows and columns have been swapped before that.
_FLIPPED = {2: (-1,), 3: (-1, -2), 4: (-2,), 6: (-1,), 7: (-1, -2), 8: (-2,)}
_CORNERS = [[0, 1], [2, 1], [2, 3], [0, 3]]
#: How a user's function changes an image's size: by resizing it, or by an even border around it.
SizeChange = Literal["resize", "pad"]


@dataclass
class Labels:
    """Its methods replace arrays and never write into them, so a shallow copy may go its own way.

    As in torchvision, a box's edges lie between pixels, and a flip takes a point's x to `width - 1 - x`.
    """

    #: The present (height, width) of the image.
    size: Size
    mask_fill: int = 0
    #: By column, NHW numbers. A single mask has an N of 1.
    masks: dict[str, Array] = field(default_factory=dict)
    #: The columns, of masks or not, that have an entry for each box.
    per_box: frozenset[str] = frozenset()
    #: N x 4 as (left, top, right, bottom), and which of the row's stored boxes each is.
    boxes: Array | None = None
    kept: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    #: K x 2 as (x, y), and whether each has stayed inside the image.
    points: Array | None = None
    inside: Array = field(default_factory=lambda: np.zeros(0, bool))

    def turn_upright(self, orientation: int) -> None:
        if orientation > 4:
            self.size = self.size[::-1]
            self.masks = {name: planes.swapaxes(1, 2) for name, planes in self.masks.items()}
            self.boxes = None if self.boxes is None else self.boxes[:, [1, 0, 3, 2]]
            self.points = None if self.points is None else self.points[:, ::-1]
        for axis in _FLIPPED.get(orientation, ()):
            self.masks = {name: np.flip(planes, axis) for name, planes in self.masks.items()}
            self._move(Flip(axis))

    def follow(self, stage: Fused, key: Keys) -> None:
        """Does to the labels what a stage does to the pixels of the row with that key."""
        if self.masks and not holds_fills(stage, self.mask_fill):
            self.masks = {name: planes.astype(np.int64, copy=False) for name, planes in self.masks.items()}
        if not (moves := _moves(stage, self.size, key)):
            return
        for move in moves:
            self._move(move)
        self.masks = {
            name: moved_masks(planes, stage, key, self.mask_fill)
            if len(planes)
            else np.zeros((0, *self.size), planes.dtype)
            for name, planes in self.masks.items()
        }

    def catch_up(self, size: Size, change: SizeChange, stage: Fused | None, key: Keys) -> None:
        """Brings the labels to the size that a function has given the image, before `stage` moves both."""
        decoder = Decoder("L", exif=False, max_pixels=size[0] * size[1])
        if change == "pad":
            rows, columns = size[0] - self.size[0], size[1] - self.size[1]
            border = Pad((columns // 2, rows // 2, columns - columns // 2, rows - rows // 2))
            self.follow(Fused(decoder, (border,), (0,)), key)
            return
        # Where the stage brings both to one size anyway, masks are spared a second resampling.
        with contextlib.suppress(DataError):
            own = _moves(stage, self.size, key) if stage else []
            first = next((move for move in own if not isinstance(move, Flip)), None)
            if stage and isinstance(first, Resample) and own == _moves(stage, size, key):
                return
        self.follow(Fused(decoder, (Resize(size),), (0,)), key)

    def _move(self, move: Move) -> None:
        (height, width), boxes, points = self.size, self.boxes, self.points
        self.size = size_after([move], self.size)
        match move:
            case Flip(axis=-1):
                self.boxes = (
                    None if boxes is None else boxes[:, [2, 1, 0, 3]] * (-1, 1, -1, 1) + (width, 0) * 2
                )
                self.points = None if points is None else points * (-1, 1) + (width - 1, 0)
            case Flip():
                self.boxes = (
                    None if boxes is None else boxes[:, [0, 3, 2, 1]] * (1, -1, 1, -1) + (0, height) * 2
                )
                self.points = None if points is None else points * (1, -1) + (0, height - 1)
            case Resample():
                self.boxes = None if boxes is None else boxes * (self.size[::-1] * 2) / ((width, height) * 2)
                self.points = None if points is None else points * self.size[::-1] / (width, height)
            case Crop():
                self.boxes = None if boxes is None else boxes - (move.left, move.top) * 2
                self.points = None if points is None else points - (move.left, move.top)
                self.clip()
            case Warp():
                if boxes is not None:
                    corners = _warped(boxes[:, _CORNERS], move)
                    self.boxes = np.hstack([corners.min(1), corners.max(1)])
                self.points = None if points is None else _warped(points, move)
                self.clip()

    def clip(self) -> None:
        """Cuts the labels to the image. What has left it stays out, whatever padding or turn comes later."""
        sides = self.size[::-1]
        if self.points is not None:
            # A flip can put a point of the outermost pixel just below 0.
            self.inside = self.inside & ((self.points > -1) & (self.points < sides)).all(1)
        if self.boxes is not None:
            self.boxes = np.minimum(np.maximum(self.boxes, 0), sides * 2)
            self.drop_boxes_under(1e-9)

    def drop_boxes_under(self, side: float) -> None:
        if self.boxes is not None and not (large := self.boxes[:, 2:] - self.boxes[:, :2] >= side).all():
            self.keep(np.flatnonzero(large.all(1)))

    def keep(self, boxes: Ints) -> None:
        """Keeps the boxes at these indices, with their masks."""
        assert self.boxes is not None
        self.boxes, self.kept = self.boxes[boxes], self.kept[boxes]
        self.masks = {
            name: planes[boxes] if name in self.per_box else planes for name, planes in self.masks.items()
        }


def _moves(stage: Fused, size: Size, key: Keys) -> list[Move]:
    moves, _ = stage.moves(size, int(key[0]))
    return [move for move in moves if isinstance(move, Crop | Resample | Flip | Warp)]


def _warped(points: Array, warp: Warp) -> Array:
    """A warp's matrix leads from its result back to its input, so points go by the inverse."""
    a, b, c, d, e, f = warp.matrix
    x, y = points[..., 0] - c, points[..., 1] - f
    return np.stack([e * x - b * y, a * y - d * x], -1) / (a * e - b * d)
