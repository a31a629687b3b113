"""Follows what writers say of their columns through a pipeline, for the steps that depend on it."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from stoker.core.keys import KeyParts
from stoker.graph.chain import Leaf, Step
from stoker.graph.node import Node
from stoker.graph.zipped import Zip
from stoker.protocols.notes import ColumnNotes
from stoker.protocols.transform import Context, Types
from stoker.sources.numbers import Numbers
from stoker.table.columns import Column, Columns, find_column, with_column
from stoker.table.flat import Flat, flatten, unpacked, validity
from stoker.table.values import as_arrow
from stoker.transforms.each_column import EachColumn


def notes_of(node: Node) -> Mapping[str, ColumnNotes]:
    """Returns the notes by the columns' present names. A user's function is taken to keep its columns."""
    return node._work_out("notes", _notes)


def _notes(node: Node) -> Mapping[str, ColumnNotes]:
    if isinstance(node, Leaf):
        notes, source = dict(node.source.notes), node.source
        if source.classes and ("label" in source.schema.names or isinstance(source, Numbers)):
            unnamed = not any(one.classes for one in notes.values())
            notes |= {"label": ColumnNotes(source.classes)} if unnamed else {}
        return notes
    if isinstance(node, Zip):
        parts = zip(node.keys, node.children, strict=True)
        return {f"{key}.{name}": one for key, part in parts for name, one in notes_of(part).items()}
    notes = {name: one for child in reversed(node.children) for name, one in notes_of(child).items()}
    if not isinstance(node, Step):
        return notes
    replaced = set(node.step.writes or ()) - node.types.keys()
    return {
        new: one for name, one in notes.items() if (new := node.step.renamed(name)) and new not in replaced
    }


def class_names(node: Node) -> dict[str, list[str]]:
    """Returns the names that each column of labels numbers."""
    return {name: list(one.classes) for name, one in notes_of(node).items() if one.classes}


def with_own_classes(node: Node) -> Node:
    """Of several columns of labels, gives a new node the classes of `label`, or else of one that it kept."""
    named = class_names(node)
    if "label" in named:
        node.classes = named["label"]
    elif named and node.classes is not None and list(node.classes) not in named.values():
        node.classes = next(iter(named.values()))
    return node


def per_box_columns(node: Node, boxes: object) -> tuple[str, ...]:
    """Returns the columns that are known to have an entry for each of `boxes`, or for any boxes if None."""
    part = str(boxes).rpartition(".")[0]
    noted = (name for name, one in notes_of(node).items() if one.per_box)
    return tuple(name for name in noted if boxes is None or name.rpartition(".")[0] == part)


def placed_columns(node: Node, image: object) -> tuple[tuple[str, str], ...]:
    """Returns the columns that are known to lie on the pixels of `image`, each with its `moved_by`."""
    part = str(image).rpartition(".")[0]
    notes = notes_of(node).items()
    return tuple(
        (name, one.moved_by) for name, one in notes if one.moved_by and name.rpartition(".")[0] == part
    )


def in_category_order(node: Node, column: str, values: list[Any]) -> list[Any]:
    """Puts the sorted values of an ordered categorical in its own order, ahead of any others."""
    read = notes_of(node).get(column, ColumnNotes()).categories
    ranks = {value: rank for rank, value in enumerate(read())} if read else {}
    return sorted(values, key=lambda value: ranks.get(value, len(ranks))) if ranks else values


def before_filling(node: Node, values: Any) -> Node:
    """Turns pandas' NaN into null in the columns that `fill_null(values)` will fill with a number."""
    fills = values if isinstance(values, Mapping) else dict.fromkeys(notes_of(node), values)
    return _nans_as_nulls(node, (name for name, value in fills.items() if isinstance(value, numbers.Real)))


def before_filtering(node: Node, expression: Any) -> Node:
    """Turns pandas' NaN into null in the columns of which an expression asks whether they are null."""
    text = str(expression)
    asked = (n for n in notes_of(node) if f"is_valid({n})" in text or f"is_null({n}," in text)
    return _nans_as_nulls(node, (name for name in asked if f"is_nan({name})" not in text))


def _nans_as_nulls(node: Node, names: Iterable[str]) -> Node:
    notes = notes_of(node)
    chosen = [name for name in names if name in notes and notes[name].nan_is_null]
    return Step(node, NanAsNull(chosen)) if chosen else node


def before_padding(node: Node, column: str) -> Node:
    """Makes lists of a feature that is a scalar only because every record happens to have one value."""
    notes = notes_of(node).get(column)
    is_scalar = column in node.types and not pa.types.is_nested(node.types[column]) if notes else False
    return Step(node, AsLists(column)) if notes and notes.holds_lists_of_one and is_scalar else node


class NanAsNull(EachColumn):
    def __init__(self, names: Sequence[str]) -> None:
        super().__init__("nan_as_null", dict.fromkeys(names))

    def __call__(self, columns: Columns, context: Context) -> Columns:
        # A user's function may have dropped or changed a column since it was noted.
        for name in self.arguments:
            column = unpacked(found) if (found := find_column(columns, name)) is not None else None
            flat = Flat(column) if isinstance(column, np.ndarray) else None
            flat = flatten(column) if isinstance(column, pa.Array) else flat
            if flat and flat.offsets is None and flat.values.ndim == 1 and flat.values.dtype.kind == "f":
                valid = ~np.isnan(flat.values) & (True if flat.valid is None else flat.valid)
                columns = with_column(columns, name, replace(flat, valid=valid).arrow())
        return columns

    def types_after(self, before: Types) -> Types:
        return before

    def key_parts(self) -> KeyParts:
        return "NanAsNull", {"writes": self.writes}


class AsLists(EachColumn):
    def __init__(self, name: str) -> None:
        super().__init__("as_lists", {name: None})

    def change(self, name: str, column: Column, argument: Any, context: Context) -> Column:
        array = as_arrow(column)
        present = np.ones(len(array), bool) if (valid := validity(array)) is None else valid
        return pa.LargeListArray.from_arrays(
            Flat(np.append(0, np.cumsum(present))).arrow(), array.drop_null()
        )

    def key_parts(self) -> KeyParts:
        return "AsLists", {"writes": self.writes}
