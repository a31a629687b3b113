"""Decides which of a pipeline's work on images waits until the batch is on its device. It needs no torch."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from stoker.core.errors import ConfigError, quoted
from stoker.device.encoded import DeviceImage
from stoker.graph.chain import Numbered, Step
from stoker.graph.node import Node
from stoker.graph.subset import Subset
from stoker.graph.union import Union
from stoker.graph.zipped import Zip
from stoker.image.conversion import Conversion, widened
from stoker.image.map_image import MapImage
from stoker.protocols.transform import Context, Transform, is_wanted
from stoker.table.columns import Columns, get_column, overlaps, with_column
from stoker.transforms.names import Rename, Select

#: The name that a column has in the batch: `_UNUSED` if it is not there, and None if a step reads it first.
_Fate = Callable[[str], str | None]
_UNUSED = ""


@dataclass(frozen=True)
class Left:
    """What is left to do to a column of images."""

    conversion: Conversion | None
    #: The device that is to decode it, if it is still encoded.
    decoder: str | None = None


def leave_to_device(node: Node, converts: bool, collates: bool) -> tuple[Node, dict[str, Left]]:
    """The tree without that work, and the work by the column's dotted name in the batch."""
    return _rewritten(node, lambda name: None if collates else name, converts)


def _rewritten(node: Node, fate: _Fate, converts: bool) -> tuple[Node, dict[str, Left]]:
    fates = [fate] * len(node.children)
    if isinstance(node, Step):
        fates = [partial(_before, node.step, fate)]
    elif isinstance(node, Zip):
        fates = [partial(_inside, key, fate) for key in node.keys]
    elif not isinstance(node, Subset | Numbered | Union):
        # Any other node, such as a cache, may keep or look at the rows.
        return node, {}
    parts = [_rewritten(child, own, converts) for child, own in zip(node.children, fates, strict=True)]
    left = {name: work for _, part in parts for name, work in part.items()}
    if isinstance(node, Union):
        # The parts' rows share a batch, so the same must be left to do to all of them.
        mixed = {name for name, work in left.items() if any(part.get(name) != work for _, part in parts)}
        if mixed:
            return _rewritten(node, lambda name: None if fate(name) in mixed else fate(name), converts)
    node = copy.copy(node)
    node.children = tuple(child for child, _ in parts)
    if isinstance(node, Step) and isinstance(step := node.step, MapImage):
        name = fate(step.output)
        if isinstance(step, DeviceImage) and name != _UNUSED:
            if name is None:
                raise ConfigError(
                    f"{step.name} has device={quoted([step.device])}, so column {quoted([step.output])} has "
                    "no pixels before its batch is there. No later step, function or collate_fn can read it, "
                    "and all parts of a concat or mix need the same device, ToFloat and Normalize. Move "
                    "such steps before map_image, or leave out its `device`."
                )
            node.step, left[name] = step.undecoded(), Left(step.conversion, step.device)
        elif name and converts and (split := step.without_conversion()):
            node.step, left[name] = _Levels(split[0]), Left(split[1])
    return node, left


def _inside(key: str, fate: _Fate, name: str) -> str | None:
    return fate(f"{key}.{name}")


def _before(step: Transform, fate: _Fate, name: str) -> str | None:
    """The fate of a column that is about to enter `step`."""
    if isinstance(step, Select):
        return fate(name) if is_wanted(name, step.names) else _UNUSED
    if isinstance(step, Rename):
        return fate(step.renamed(name))
    if step.writes is None or is_wanted(name, step.needs(frozenset(step.writes))):
        return None
    return _UNUSED if any(overlaps(name, written) for written in step.writes) else fate(name)


class _Levels(MapImage):
    """A step whose conversion is left out. Pixels that came as floats go on the scale of levels too."""

    def __init__(self, plain: MapImage) -> None:
        vars(self).update(vars(plain))

    def __call__(self, columns: Columns, context: Context) -> Columns:
        columns = super().__call__(columns, context)
        images = get_column(columns, self.output, self.name)
        if isinstance(images, np.ndarray) and images.dtype == np.uint8:
            return columns
        levels = _as_levels(images) if isinstance(images, np.ndarray) else list(map(_as_levels, images))
        return with_column(columns, self.output, levels)


def _as_levels(pixels: Any) -> Any:
    return pixels if pixels.dtype == np.uint8 else widened(pixels) * np.float32(255)
