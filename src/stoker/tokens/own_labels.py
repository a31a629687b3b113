"""Warns when `style="transformers"` would put labels of its own in the place of the documents' labels."""

from __future__ import annotations

from collections.abc import Sequence

from stoker.core.errors import quoted, warn
from stoker.core.keys import KeyParts
from stoker.graph.chain import Step
from stoker.graph.node import Node
from stoker.protocols.transform import Context, Names, Transform, Types, Wanted
from stoker.table.python_rows import PythonRows
from stoker.table.table import Table
from stoker.tokens.options import LABELS, NAME, PackOptions


def watched_for_labels(node: Node, options: PackOptions) -> Node:
    """Warns at once if the columns are known. After a function only the rows tell, so it adds a step."""
    if not options.style or LABELS in options.columns:
        return node
    if node.names is None:
        return Step(node, _NoticeLabels(options))
    if LABELS in node.names:
        _warn(options.columns)
    return node


def _warn(columns: Sequence[str]) -> None:
    warn(
        f'{NAME} leaves out the column "labels" and makes new ones, so every token will be trained on. '
        f'To keep yours, pack [{quoted(columns)}, "labels"]. Otherwise .drop("labels") first.'
    )


class _NoticeLabels(Transform):
    def __init__(self, options: PackOptions) -> None:
        self.name, self._columns = options.name, options.columns

    def apply(self, table: Table, context: Context) -> list[Table]:
        rows = table.data.rows if isinstance(table.data, PythonRows) else [table.data]
        if any(isinstance(row, dict) and LABELS in row for row in rows):
            _warn(self._columns)
        return [table]

    def names_after(self, before: Names) -> Names:
        return before

    def types_after(self, before: Types) -> Types:
        return before

    def needs(self, wanted: Wanted) -> Wanted:
        return None if wanted is None else wanted | {LABELS}

    def key_parts(self) -> KeyParts:
        return "NoticeLabels", {}
