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
from stoker.image.fused import Fused
from stoker.image.map_image import MapImage
from stoker.protocols.transform import Context, Transform, is_wanted
from stoker.table.columns import Column, Columns, dotted, get_column, overlaps, with_column
from stoker.table.tuples import numbered
from stoker.transforms.names import Rename, Select

#: The nodes above one that may rename or read its columns, as the nearest one's rule and the others. A rule
#: gives a column's next name: `_UNUSED` if the column ends there, and None if it is read.
_Above = tuple[Callable[[str], str | None], "_Above"] | None
_UNUSED = ""
LEVELS, KEYS = "levels", "keys"


@dataclass(frozen=True)
class Left:
    """What is left to do to a column of images."""

    conversion: Conversion | None
    #: The device that is to decode it, if it is still encoded.
    decoder: str | None = None
    #: The stage whose erasures follow the conversion. The column is then a dict of `LEVELS` and `KEYS`.
    erasing: Fused | None = None

    @staticmethod
    def of(stage: Fused, decoder: str | None = None) -> Left:
        return Left(stage.conversion, decoder, stage if stage.erasing else None)


def leave_to_device(node: Node, converts: bool, collates: bool) -> tuple[Node, dict[str, Left]]:
    """The tree without that work, and the work by the column's dotted name in the batch."""
    on_host: set[str] = set()
    above = (lambda name: None if collates or name in on_host else name, None)
    while True:
        root, left, mixed = _rewritten(node, above, converts)
        if not mixed:
            return root, left
        on_host.update(mixed)


def _rewritten(root: Node, above: _Above, converts: bool) -> tuple[Node, dict[str, Left], set[str]]:
    """Also returns the columns for which the parts of a concat or mix, which share a batch, differ."""
    visits, stack = [], [(root, above)]
    while stack:
        node, above = stack.pop()
        visits.append((node, above, len(below := _below(node, above))))
        stack += below
    done: list[tuple[Node, dict[str, dict[str, Left]]]] = []
    mixed: set[str] = set()
    for node, above, count in reversed(visits):
        parts = [done.pop() for _ in range(count)][::-1]
        left = {name: work for _, part in parts for name, work in part.items()}
        if isinstance(node, Union):
            mixed |= {name for name, work in left.items() if any(part.get(name) != work for _, part in parts)}
        if parts:
            node = copy.copy(node)
            node.children = tuple(child for child, _ in parts)
        if isinstance(node, Step) and isinstance(step := node.step, MapImage):
            name = _name_in_batch(step.output, above)
            node.step, work = _split(step, name, converts)
            left |= {name: work} if name and work else {}
        done.append((node, left))
    [(root, left)] = done
    return root, {name: each for work in left.values() for name, each in work.items()}, mixed


def _below(node: Node, above: _Above) -> list[tuple[Node, _Above]]:
    if isinstance(node, Step):
        return [(node.child, (partial(_before, node.step), above))]
    if isinstance(node, Zip):
        return [
            (child, (partial(dotted, key), above))
            for key, child in zip(node.keys, node.children, strict=True)
        ]
    # Any other node, such as a cache, may keep or look at the rows.
    return [(child, above) for child in node.children] if isinstance(node, Subset | Numbered | Union) else []


def _name_in_batch(name: str | None, above: _Above) -> str | None:
    while name and above:
        rule, above = above
        name = rule(name)
    return name


def _split(step: MapImage, name: str | None, converts: bool) -> tuple[MapImage, dict[str, Left]]:
    """Returns the host's part of a step, and the device's. A view is named by its column and number."""
    if isinstance(step, DeviceImage) and name != _UNUSED:
        if name is None:
            raise ConfigError(
                f"{step.name} has device={quoted([step.device])}, so column {quoted([step.output])} has "
                "no pixels before its batch is there. No later step, function or collate_fn can read it, "
                "and all parts of a concat or mix need the same device, ToFloat and Normalize. Move "
                "such steps before map_image, or leave out its `device`."
            )
        plain, stage = step.undecoded()
        return _Levels(plain, [stage]), {name: Left.of(stage, step.device)}
    if not (name and converts and (split := step.without_conversion())):
        return step, {}
    names = [f"{name}.{n}" for n in range(len(step.views))] or [name]
    return _Levels(*split), {own: Left.of(stage) for own, stage in zip(names, split[1], strict=True) if stage}


def _before(step: Transform, name: str) -> str | None:
    """The rule for a column that is about to enter `step`."""
    if isinstance(step, Select):
        return name if is_wanted(name, step.names) else _UNUSED
    if isinstance(step, Rename):
        return step.renamed(name)
    if step.writes is None or is_wanted(name, step.needs(frozenset(step.writes))):
        return None
    return _UNUSED if any(overlaps(name, written) for written in step.writes) else name


class _Levels(MapImage):
    """A step that leaves its conversions to the device, along with the keys that erasing needs there."""

    def __init__(self, plain: MapImage, left: list[Fused | None]) -> None:
        vars(self).update(vars(plain))
        self._plain, self._left = plain, left

    def __call__(self, columns: Columns, context: Context) -> Columns:
        columns = self._plain(columns, context)
        images: Any = get_column(columns, self.output, self.name)
        if self.views:
            views = zip(images.values(), self._left, strict=True)
            images = numbered(_for_device(view, left, context) for view, left in views)
        else:
            images = _for_device(images, self._left[0], context)
        return with_column(columns, self.output, images)


def _for_device(images: Any, left: Fused | None, context: Context) -> Column:
    if left is None or left.conversion is None:
        return images
    # Pixels that came as floats go on the scale of levels too.
    images = list(map(_as_levels, images)) if isinstance(images, list) else _as_levels(images)
    return {LEVELS: images, KEYS: context.keys()[context.kept()].view(np.int64)} if left.erasing else images


def _as_levels(image: Any) -> Any:
    is_floats = isinstance(image, np.ndarray) and image.dtype != np.uint8
    return widened(image) * np.float32(255) if is_floats else image
