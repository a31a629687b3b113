"""Turns normalised tensors and masks back into 8-bit pictures."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stoker.graph.chain import Step
from stoker.graph.node import Node
from stoker.graph.zipped import Zip
from stoker.image.conversion import Conversion, widened
from stoker.image.counterparts import flattened, torchvision_name
from stoker.image.fused import Fused
from stoker.image.map_image import MapImage
from stoker.image.pixels import Array
from stoker.image.steps import Normalize
from stoker.transforms.functions import GetItems
from stoker.transforms.names import Rename

#: What a function of the user's own has most likely done: scale to 0-1, nothing, or one of two usual norms.
_GUESSES = (
    Conversion(),
    Conversion().then(Normalize(0.5, 0.5)),
    Conversion().then(Normalize()),
    Conversion((1.0,)),
)


@dataclass(frozen=True)
class ImageOrigin:
    """Records the conversion by which an image step made a column, so that it can be undone."""

    column: str
    #: None for labels.
    conversion: Conversion | None
    #: For boxes their format, for key points "keypoints", and for images and masks nothing.
    role: str = ""


def origins_of(node: Node) -> list[ImageOrigin]:
    """Returns the origin of each image column, under its final name where renames can be followed."""
    if isinstance(node, Zip):
        parts = zip(node.keys, node.children, strict=True)
        return [replace(one, column=f"{key}.{one.column}") for key, part in parts for one in origins_of(part)]
    before = [origin for child in node.children for origin in origins_of(child)]
    step = node.step if isinstance(node, Step) else None
    if isinstance(step, Rename):
        return [replace(one, column=step.names.get(one.column, one.column)) for one in before]
    if isinstance(step, GetItems):
        dataset = step.dataset
        # torch's Subset keeps the dataset that has the transform.
        while not hasattr(dataset, "transform") and hasattr(dataset, "dataset"):
            dataset = dataset.dataset
        conversion = _after(None, flattened([getattr(dataset, "transform", None)]))
        return [ImageOrigin("", conversion)] if conversion else []
    step = getattr(step, "images", step)  # what `map_video` does to each frame
    if not isinstance(step, MapImage):
        return before
    conversion = next((one.conversion for one in before if one.column == step.column), None)
    for stage in step.stages:
        if not isinstance(stage, Fused):
            conversion = _after(conversion, [stage.function])
        elif stage.conversion:
            conversion = _chained(conversion or Conversion(), stage.conversion)
    made = [ImageOrigin(output, conversion) for output in step.outputs if conversion]
    made += [ImageOrigin(mask, None) for mask in step.masks]
    roles = {step.labels.boxes: step.labels.box_format, step.labels.keypoints: "keypoints"}
    made += [ImageOrigin(column, None, role) for column, role in roles.items() if column]
    return [*(one for one in before if one.column not in (*step.outputs, *step.masks, *roles)), *made]


def _after(conversion: Conversion | None, functions: Iterable[Any]) -> Conversion | None:
    for function in functions:
        if torchvision_name(function) == "Normalize":
            conversion = (conversion or Conversion()).then(Normalize(function.mean, function.std))
    return conversion


def _chained(first: Conversion, second: Conversion) -> Conversion:
    """Returns the one conversion that equals `first` and then `second`, which expects floats from 0 to 1."""
    factor = 255 * np.array(second.scale)
    return Conversion(tuple(factor * first.scale), tuple(factor * first.shift + second.shift))


def levels_of(pixels: Array, column: str, origins: list[ImageOrigin]) -> Array:
    """Converts CHW floats to uint8. If their origin is unknown, their range is stretched to 0 to 255."""
    values = np.nan_to_num(widened(pixels), posinf=0, neginf=0)
    made = [one for one in origins if one.conversion]
    # A user's function may have renamed the column, and the parts of a concat may differ.
    known = [
        one.conversion for one in [one for one in made if one.column == column] or made if one.conversion
    ]
    # Noise and erased patches put some of a known conversion's values out of range.
    for candidates, least in ((known, 0.5), (_GUESSES, 0.995)):
        fitting = [one for one in candidates if {len(one.scale), len(one.shift)} <= {1, len(values)}]
        undone = [_undone(values, one) for one in fitting]
        in_range = [round(float(np.mean((levels > -2) & (levels < 257))), 2) for levels in undone]
        if undone and max(in_range) >= least:
            return _rounded(undone[int(np.argmax(in_range))])
    return _rounded((values - values.min()) * (255 / max(float(np.ptp(values)), 1e-30)))


def _undone(values: Array, conversion: Conversion) -> Array:
    scale, shift = (np.array(one, np.float32)[:, None, None] for one in (conversion.scale, conversion.shift))
    return (values - shift) / scale


def _rounded(levels: Array) -> Array:
    return np.rint(np.clip(levels, 0, 255)).astype(np.uint8)


def colours_of(mask: Array) -> Array:
    """Colours an HW mask as a CHW picture. Class 0 is black, 255 is white, and near numbers differ most."""
    hue = (mask.astype(np.float64) * 0.618034 % 1)[None]
    colours = 150 + 105 * np.cos(2 * np.pi * (hue - np.arange(3)[:, None, None] / 3))
    return _rounded(np.where(mask == 0, 0, np.where((mask == 255) | (mask < 0), 255, colours)))
