"""`Dataset.explain`: a line for each source and step of a dataset, in the order in which they run."""

from __future__ import annotations

from stoker.graph.chain import Step
from stoker.graph.node import Node
from stoker.image.explain import explain_steps
from stoker.image.map_image import MapImage


def explain(node: Node) -> str:
    """Returns the lines of a node's inputs and then its own. Inputs that read alike are listed once."""
    inputs = dict.fromkeys(explain(child) for child in node.children)
    return "\n".join([*inputs, *_lines(node)])


def _lines(node: Node) -> list[str]:
    if not isinstance(node, Step):
        return [] if node.children else [node.describe()]
    step = getattr(node.step, "images", node.step)  # what `map_video` does to each frame
    if isinstance(step, MapImage):
        device = f", decoding JPEGs on {step.device}" if hasattr(step, "device") else ""
        return [f"{step.name.partition('(')[0]} of {step.column}{device}:", *explain_steps(step)]
    if step.user_code:
        return [f"{step.name}  Python: It is your own code, so it runs as written."]
    return [f"{step.name}  built in"]
