"""Tells which changes a pipeline allows, so that no advice names one that would be refused or do nothing."""

from __future__ import annotations

import re

import pyarrow as pa

from stoker.caching.node import Cache
from stoker.core.errors import ConfigError
from stoker.graph.chain import Leaf, Step
from stoker.graph.node import Node
from stoker.image import counterparts, primitives
from stoker.image.fused import Fused
from stoker.image.map_image import MapImage
from stoker.image.stages import Foreign, name_of
from stoker.image.steps import RandomResizedCrop
from stoker.reporting.setup import Setup
from stoker.sources.streamed.files import FileInputs
from stoker.streams.nodes import InputNode
from stoker.table.flat import is_list, is_numeric
from stoker.transforms.names import Select
from stoker.transforms.stack import Stack

#: So few columns are an input, a target and an id, of which none can be spared or joined.
_FEW_COLUMNS = 3
#: The ratio of 256 to 224, which leaves random crops some room.
_ROOM_FOR_CROPS = 8 / 7
#: The names that Stoker, torchvision, timm and Albumentations give the steps that set an image's size.
_SETS_THE_SIZE = re.compile("crop|resize|letterbox|scalejitter|size$|aspectbuckets", re.IGNORECASE)


def can_be_cached(node: Node, setup: Setup) -> bool:
    """Tells whether `.cache()` may be put right after `node`."""
    if setup.is_stream or node is setup.pipeline.root:
        return False
    try:
        # With a key, the objects that functions have captured are not hashed. Nothing is written.
        Cache(node, None, "any")
    except (ConfigError, NotImplementedError):
        return False
    return True


def has_columns_to_spare(node: Node | None, setup: Setup) -> bool:
    """Tells whether a reader reads all of its many columns, although no step has asked for them by name."""
    if isinstance(node, Leaf):
        read, stored = node.columns, node.source.schema.names
    elif isinstance(node, InputNode) and isinstance(node.inputs, FileInputs):
        read, stored = node.columns, list(node.names or ())
    else:
        return False
    asked = {name for step in setup.steps if isinstance(step, Stack) for name in step.columns}
    asked |= {name for step in setup.steps if isinstance(step, Select) for name in step.names}
    return len(read) == len(stored) and len(set(read) - asked) > _FEW_COLUMNS


def has_columns_to_stack(setup: Setup) -> bool:
    """Tells whether batches are known to have many columns of single numbers."""
    last = setup.pipeline.root.child
    kinds = [last.types.get(name, pa.null()) for name in last.names or ()]
    return sum(is_numeric(kind) and not is_list(kind) for kind in kinds) > _FEW_COLUMNS


def caches_floats_of_images(cache: Node) -> bool:
    steps = (node.step for node in cache.walk() if isinstance(node, Step))
    return any(isinstance(step, MapImage) and step.without_conversion() for step in steps)


def later_resize(step: MapImage, name: str) -> str | None:
    """Returns the crop or resize that the Python step `name` could be put after, to get smaller images."""
    stages = (stage for each in (step.stages, *step.views) for stage in each)
    functions = [s.function for s in stages if isinstance(s, Foreign) and name_of(s.function) == name]
    names = [each.name for each in step.placements]
    if name not in names or _SETS_THE_SIZE.search(name) or any(map(counterparts.moves_pixels, functions)):
        return None
    own, *later = step.placements[names.index(name) :]
    return next((one.name for one in later if one.view == own.view and _SETS_THE_SIZE.search(one.name)), None)


def how_to_decode_once(step: MapImage) -> str | None:
    """Says how the images of a `map_image` with random steps can be cached, if they can at a small size."""
    first = step.stages[0]
    assert isinstance(first, Fused)
    if not first.steps or first.gates or step.outputs != step.columns:
        return None
    options = _options_of(step, first)
    if isinstance(crop := first.steps[0], RandomResizedCrop):
        side = round(max(crop.size) * _ROOM_FOR_CROPS)
        return f"put .map_image(image.Resize({side}){options}).cache() before it"
    if primitives.is_random(first.steps[0]):
        return None
    return f"split it before its first random step, as in .map_image(...{options}).cache().map_image(...)"


def _options_of(step: MapImage, first: Fused) -> str:
    """Returns the arguments that an earlier `map_image` needs, to decode alike and to move the labels too."""
    labels = step.labels
    values_and_defaults = {
        "column": (list(step.columns) if len(step.columns) > 1 else step.column, "image"),
        "masks": (list(labels.masks), []),
        "boxes": (labels.boxes, None),
        "box_format": (labels.box_format, "xyxy"),
        "per_box": (list(labels.per_box), []),
        "keypoints": (labels.keypoints, None),
        "mode": (first.decoder.mode, "RGB"),
        "exif": (first.decoder.exif, True),
    }
    changed = {name: value for name, (value, default) in values_and_defaults.items() if value != default}
    return "".join(f", {name}={value!r}" for name, value in changed.items())
