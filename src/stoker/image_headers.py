"""Rewrites a dataset so that a pass over the column of `AspectBuckets` reads only the images' headers."""

from __future__ import annotations

import copy
from dataclasses import replace

from stoker.graph.chain import Numbered, Step
from stoker.graph.node import Node
from stoker.graph.subset import Subset
from stoker.graph.union import Union
from stoker.image.buckets import BUCKET
from stoker.image.map_image import MapImage
from stoker.protocols.transform import Transform, is_wanted
from stoker.references import referring
from stoker.transforms.names import Select

#: These choose and number rows, and look at no column.
_ROUTES = (Subset, Union, Numbered)


def from_headers(node: Node, column: str) -> Node:
    """Returns a node with the same rows, to scan for `column` in place of `node`.

    If `column` is the `bucket` of an `AspectBuckets`, the result has only that column. It decodes no image
    and runs none of the later steps, which are taken to keep a row's bucket. Of files in a folder, in a plain
    tar or from `load_files`, it reads the first bytes alone. For any other column, `node` itself is returned.
    """
    if column != BUCKET or (node.names is not None and BUCKET not in node.names):
        return node
    node.layout()  # so that filters run on the rows as they are
    cheap: dict[int, Node] = {}
    for each in node.walk():
        step = each.step if isinstance(each, Step) else None
        if isinstance(step, MapImage) and step.bucket:
            adding = replace(step.bucket)
            cheap[id(each)] = Step(Step(referring(each.child, adding), adding), Select((BUCKET,)))
        elif each.children and all(id(child) in cheap for child in each.children):
            if isinstance(each, _ROUTES):
                cheap[id(each)] = made = copy.copy(each)
                made.children = tuple(cheap[id(child)] for child in each.children)
            elif each.freezes or (step and step.renamed(BUCKET) == BUCKET and not _writes(step, BUCKET)):
                cheap[id(each)] = cheap[id(each.child)]
    return cheap.get(id(node), node)


def _writes(step: Transform, column: str) -> bool:
    return is_wanted(column, step.writes or ())
