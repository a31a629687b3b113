"""Rewrites a dataset so that `map_audio` and `map_video` find their column, and get references in it."""

from __future__ import annotations

import copy

from stoker.core.errors import ConfigError, DataError
from stoker.graph.chain import Leaf, Numbered, Step
from stoker.graph.node import Node
from stoker.graph.subset import Subset
from stoker.graph.union import Union
from stoker.protocols.transform import Context, Transform, is_wanted
from stoker.sources.folder import FolderSource
from stoker.sources.references import with_references
from stoker.storage import File, is_remote, parallel_map
from stoker.table.columns import Columns, with_column
from stoker.tabular.drop import Drop
from stoker.transforms.load_files import LoadFiles
from stoker.transforms.names import Rename, Select


def with_recordings(node: Node, column: str, kind: str) -> Node:
    """Returns `node`, with a column `kind` ("audio" or "video") in place of a folder's `bytes`.

    A folder that `read` has opened is opened again by that kind's reader, which adds the durations and a
    table's columns. After a step, which may have used the old columns, `bytes` is only renamed.
    """
    if column != kind or node.names is None or kind in node.names or "bytes" not in node.names:
        return node
    subsets, base = [], node
    while isinstance(base, Subset):
        subsets.append(base)
        base = base.child
    if not (isinstance(base, Leaf) and isinstance(base.source, FolderSource)) or not (
        reopen := base.source.as_recordings.get(kind)
    ):
        return Step(node, Rename({"bytes": kind}))
    made: Node = reopen()._node
    if subsets and made.fingerprint() != base.fingerprint():
        raise ConfigError(
            f"map_{kind}: {node.describe()} has chosen among all the folder's files, and some are not "
            f"recordings. Open the folder with {'read_audio' if kind == 'audio' else 'read_videos'}."
        )
    for subset in reversed(subsets):
        child, made = made, copy.copy(subset)
        made.children, made.names, made.types, made.classes = (
            (child,),
            child.names,
            child.types,
            child.classes,
        )
    return made


def referring(node: Node, step: Transform) -> Node:
    """Returns `node`, giving references to the step's column wherever nothing else looks at that column.

    If any are remote, the step mostly waits. It is then marked to run on the threads that read, which
    grow in number while cores are idle.
    """
    visits, stack = [], [(node, step.column)]
    while stack:
        visits.append(visit := stack.pop())
        if (name := _name_before(*visit)) is not None:
            stack += [(child, name) for child in visit[0].children]
    made, remote = list[Node](), False
    for old, column in reversed(visits):
        new = old
        if isinstance(old, Leaf) and (found := with_references(old.source, str(column))):
            new = Leaf(found[0])
            remote |= found[1]
        elif isinstance(old, Step) and isinstance(old.step, LoadFiles) and old.step.writes == (column,):
            new = Step(old.child, opening := _OpenFiles(old.step))
            remote |= opening.remote
        elif old.children and _name_before(old, column) is not None:
            new = copy.copy(old)
            new.children = tuple([made.pop() for _ in old.children][::-1])
        made.append(new)
    if remote and not step.user_code:
        step.stage = "storage"
    return made[0]


def _name_before(node: Node, column: str | None) -> str | None:
    """Returns a column's name in a node's children, or None unless the node only hands it on."""
    if not isinstance(node, Step):
        return column if isinstance(node, Subset | Numbered | Union) else None
    step = node.step
    if isinstance(step, Rename):
        return next((old for old, new in step.names.items() if new == column), column)
    leaves_alone = step.writes is not None and not is_wanted(str(column), step.writes)
    is_unseen = leaves_alone and not is_wanted(str(column), step.needs(frozenset()))
    return column if is_unseen or isinstance(step, Select | Drop) else None


class _OpenFiles(LoadFiles):
    """A `load_files` that gives references."""

    def __init__(self, step: LoadFiles) -> None:
        vars(self).update(vars(step))
        self.remote = is_remote(self._literals[0])

    def __call__(self, columns: Columns, context: Context) -> Columns:
        addresses = self.addresses(columns, context)

        def opened(row: int) -> File | None:
            try:
                return None if row in context.lost else self.file(addresses[row])
            except DataError as error:
                context.fail(row, error)
                return None

        files = parallel_map(opened, range(len(context)), 32 if any(map(is_remote, addresses)) else 1)
        context.formats.pop(self._output, None)
        return context.survivors(with_column(columns, self._output, files))
