"""Rewrites a dataset so that a pass over the column of `AspectBuckets` reads only the images' headers."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from stoker.core.keys import Ints
from stoker.graph.chain import Leaf, Numbered, Step
from stoker.graph.node import Node
from stoker.graph.subset import Subset
from stoker.graph.union import Union
from stoker.image.buckets import BUCKET
from stoker.image.headers import Unread
from stoker.image.map_image import MapImage
from stoker.protocols.source import Source, Stored
from stoker.protocols.transform import Context, Transform, is_wanted
from stoker.sources.folder import FolderSource
from stoker.table.columns import Columns, with_column
from stoker.transforms.load_files import LoadFiles
from stoker.transforms.names import Select

#: These choose and number rows, and look at no column.
_ROUTES = (Subset, Union, Numbered)


def from_headers(node: Node, column: str) -> Node:
    """Returns a node with the same rows, to scan for `column` in place of `node`.

    If `column` is the `bucket` of an `AspectBuckets`, the result has only that column. It decodes no image
    and runs none of the later steps, which are taken to keep a row's bucket. Of files in a folder or from
    `load_files`, it reads the first bytes alone. For any other column, `node` itself is returned.
    """
    if column != BUCKET or (node.names is not None and BUCKET not in node.names):
        return node
    node.layout()  # so that filters run on the rows as they are
    cheap: dict[int, Node] = {}
    for each in node.walk():
        step = each.step if isinstance(each, Step) else None
        if isinstance(step, MapImage) and step.bucket:
            adding = Step(_unread(each.child, step.column), replace(step.bucket, stage="storage"))
            cheap[id(each)] = Step(adding, Select((BUCKET,)))
        elif each.children and all(id(child) in cheap for child in each.children):
            if isinstance(each, _ROUTES):
                cheap[id(each)] = _over(each, [cheap[id(child)] for child in each.children])
            elif each.freezes or (step and step.renamed(BUCKET) == BUCKET and not _writes(step, BUCKET)):
                cheap[id(each)] = cheap[id(each.child)]
    return cheap.get(id(node), node)


def _unread(node: Node, column: str) -> Node:
    """Returns `node` with references in place of the files in `column`, where no other step reads them."""
    made: dict[int, Node] = {}
    for each in node.walk():
        step = each.step if isinstance(each, Step) else None
        if isinstance(each, Leaf) and isinstance(each.source, FolderSource) and each.source.content == column:
            made[id(each)] = Leaf(_UnreadFolder(each.source))
        elif isinstance(step, LoadFiles) and _writes(step, column):
            made[id(each)] = Step(each.child, _UnreadFiles(step))
        elif isinstance(each, _ROUTES) or (step and _passes_on(step, column)):
            made[id(each)] = _over(each, [made.get(id(child), child) for child in each.children])
    return made.get(id(node), node)


def _writes(step: Transform, column: str) -> bool:
    return is_wanted(column, step.writes or ())


def _passes_on(step: Transform, column: str) -> bool:
    if isinstance(step, Select):
        return True
    return not _writes(step, column) and not is_wanted(column, step.needs(frozenset(step.writes or ())))


def _over(node: Node, children: list[Node]) -> Node:
    node = copy.copy(node)
    node.children = tuple(children)
    return node


class _UnreadFolder(Source):
    direct = True

    def __init__(self, folder: FolderSource) -> None:
        vars(self).update(vars(folder))
        self._folder = folder

    def read(self, block: int, rows: Ints, columns: Sequence[str]) -> Stored:
        folder = self._folder
        others = folder.read(block, rows, [name for name in columns if name != folder.content])
        files = [Unread(partial(folder.file, row)) for row in rows.tolist()]
        return Stored({**others.columns, folder.content: files}, others.faults)

    def place(self, row: int) -> str:
        return self._folder.place(row)

    def cache_key(self) -> str:
        return self._folder.cache_key()

    def release(self) -> None:
        self._folder.release()


class _UnreadFiles(LoadFiles):
    def __init__(self, step: LoadFiles) -> None:
        vars(self).update(vars(step))

    def __call__(self, columns: Columns, context: Context) -> Columns:
        files = [Unread(partial(self.file, address)) for address in self.addresses(columns, context)]
        return context.survivors(with_column(columns, self._output, files))
