"""Whether a loader works with a device. One that does not loads none of the code for it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from stoker.core.errors import ConfigError
from stoker.graph.chain import Step
from stoker.graph.node import Node

if TYPE_CHECKING:
    from stoker.device.mover import Mover
    from stoker.device.plan import Left


class Placement(NamedTuple):
    #: What the engine runs, and by column what that leaves to the device.
    node: Node
    left: dict[str, Left]
    device: Any

    def mover(self) -> Mover | None:
        """Each loop asks for a new one: by then a rank has chosen its GPU, and any fork lies behind."""
        if self.device is None and not self.left:
            return None
        from stoker.device.mover import Mover

        return Mover(self.device, self.left)


def placement_of(node: Node, device: Any, *, collates: bool, tensors: bool) -> Placement:
    decodes = any(isinstance(each, Step) and hasattr(each.step, "device") for each in node.walk())
    if device is None and not decodes:
        return Placement(node, {}, None)
    from stoker.device.plan import leave_to_device

    placement = Placement(*leave_to_device(node, device is not None, collates), device)
    if placement.left and not tensors:
        raise ConfigError('map_image(device=...) gives tensors. Leave out its `device`, or output="numpy".')
    return placement
