"""Whether a loader works with a device. One that does not loads none of the code for it."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from stoker.core.errors import ConfigError
from stoker.graph.chain import Step
from stoker.graph.node import Node
from stoker.loading.options import Options

if TYPE_CHECKING:
    from stoker.device.mover import Mover
    from stoker.device.plan import Left


class Placement(NamedTuple):
    #: What the engine runs, and by column what that leaves to the device.
    node: Node
    left: dict[str, Left]


def placement_of(node: Node, options: Options) -> Placement:
    decodes = any(isinstance(each, Step) and hasattr(each.step, "device") for each in node.walk())
    if options.device is None and not decodes:
        return Placement(node, {})
    from stoker.device.plan import leave_to_device

    placement = Placement(*leave_to_device(node, options.device is not None, options.collate_fn is not None))
    if placement.left and options.output == "numpy":
        raise ConfigError('map_image(device=...) gives tensors. Leave out its `device`, or output="numpy".')
    return placement


def mover_for(placement: Placement, options: Options) -> Mover | None:
    """Asked for in each loop: by then a rank has chosen its GPU, and any fork lies behind."""
    if options.device is None and not placement.left:
        return None
    from stoker.device.mover import Mover

    return Mover(options.device, placement.left)
