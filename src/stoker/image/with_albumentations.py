"""Runs an Albumentations pipeline as a step, on a row's pixels and labels.

It needs no `bbox_params`. Where it has them, their filters apply, while `box_format` and `per_box` take the
place of their `format` and `label_fields`. Key points are never removed, and masks are padded with the
transform's own `fill_mask`. Albumentations is trusted to move the labels.
"""

from __future__ import annotations

import copy
import importlib
import random
import threading
from typing import Any

import numpy as np

from stoker.core.keys import Keys, derive
from stoker.image.labels import Labels
from stoker.image.pixels import Array
from stoker.table.tensors import from_tensor, is_tensor


class Albumentations:
    """The user's object is never changed. Its transforms hold generators, so each thread has its own copy."""

    def __init__(self, step: Any, first_draw: int) -> None:
        self._step, self._first_draw = step, first_draw
        self._local = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return Albumentations, (self._step, self._first_draw)

    def __call__(self, pixels: Array, labels: Labels | None, key: Keys) -> tuple[Array, str | None]:
        """Returns the new CHW pixels and their form for later steps, and moves the labels."""
        image = np.array(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0), order="C")
        given = {"image": image, **(_targets(labels) if labels else {})}
        pipeline = self._pipeline(tuple(given))
        # Its own `set_random_seed` gives every transform the same seed, so they would all draw alike.
        seed = derive(int(key[0]), self._first_draw)
        pipeline.set_random_state(np.random.default_rng(seed), random.Random(seed))
        made = pipeline(**given)
        image = made["image"]
        pixels = from_tensor(image) if is_tensor(image) else np.atleast_3d(image).transpose(2, 0, 1)
        if labels:
            _take_back(labels, made, (pixels.shape[1], pixels.shape[2]))
        return pixels, "tensor" if is_tensor(image) else None

    def _pipeline(self, targets: tuple[str, ...]) -> Any:
        pipelines = vars(self._local)
        if (name := " ".join(targets)) not in pipelines:
            pipelines[name] = _for_targets(copy.deepcopy(self._step), targets)
        return pipelines[name]


def _for_targets(step: Any, targets: tuple[str, ...]) -> Any:
    """Returns a `Compose` of the same transforms and filters, which takes labels as `_targets` gives them."""
    library = importlib.import_module("albumentations")
    is_compose = type(step).__call__ is library.Compose.__call__
    boxes, points = None, None
    if "bboxes" in targets:
        own = getattr(step, "processors", {}).get("bboxes")
        boxes = own.params if own else library.BboxParams("albumentations")
        boxes.format, boxes.label_fields = "albumentations", None
    if "keypoints" in targets:
        points = library.KeypointParams("xy", remove_invisible=False)
    return library.Compose(
        step.transforms if is_compose else [step],
        boxes,
        points,
        {name: "mask" for name in targets if name.startswith("mask_")},
        p=step.p if is_compose else 1.0,
    )


def _mask_target(number: int) -> str:
    """Transforms that look at a mask, such as `CropNonEmptyMaskIfExists`, know only the first name."""
    return f"mask_{number}" if number else "mask"


def _targets(labels: Labels) -> dict[str, Array]:
    """Each box and point carries its index, since Albumentations drops some and mirrors others."""
    height, width = labels.size
    targets = {}
    for number, planes in enumerate(labels.masks.values()):
        if len(planes):
            # OpenCV has no 64-bit integers.
            mask = planes[0] if len(planes) == 1 else planes.transpose(1, 2, 0)
            targets[_mask_target(number)] = np.array(mask, "u1" if mask.dtype == "u1" else "i4", order="C")
    if labels.boxes is not None:
        shares = (labels.boxes / ((width, height) * 2)).clip(0, 1)
        targets["bboxes"] = np.column_stack([shares, np.arange(len(shares))]).astype(np.float32)
    if labels.points is not None:
        known = np.flatnonzero(np.isfinite(labels.points).all(1))
        targets["keypoints"] = np.column_stack([labels.points[known], known]).astype(np.float32)
    return targets


def _take_back(labels: Labels, made: dict[str, Any], size: tuple[int, int]) -> None:
    labels.size = size
    masks = {}
    for number, (name, planes) in enumerate(labels.masks.items()):
        mask = np.asarray(made[_mask_target(number)]) if len(planes) else np.zeros((*size, 0))
        # `ToTensorV2` may have put the channels first already.
        is_last = mask.shape[:2] == size and mask.shape[2:] in ((), (len(planes),))
        masks[name] = (np.atleast_3d(mask).transpose(2, 0, 1) if is_last else mask).astype(planes.dtype)
    labels.masks = masks
    if labels.boxes is not None:
        boxes = np.asarray(made["bboxes"], np.float64).reshape(-1, 5)
        labels.keep(boxes[:, 4].astype(np.int64))
        labels.boxes = boxes[:, :4] * (size[::-1] * 2)
    if labels.points is not None:
        moved = np.asarray(made["keypoints"], np.float64).reshape(-1, 3)
        # Where a mirrored border has made copies of a point, one inside the image is written last.
        is_inside: Any = ((moved[:, :2] >= 0) & (moved[:, :2] < size[::-1])).all(1)
        moved = moved[::-1][np.argsort(is_inside[::-1], kind="stable")]
        labels.points, returned = labels.points.copy(), moved[:, 2].astype(np.int64)
        labels.points[returned] = moved[:, :2]
        labels.inside = labels.inside & np.isin(np.arange(len(labels.points)), returned)
    labels.clip()
