"""Notices datasets that do not fit together as `zip` and `concat` will join them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, pairwise

import numpy as np

from stoker.core.doubts import Doubt
from stoker.core.errors import quoted
from stoker.graph.chain import Leaf
from stoker.graph.node import Node
from stoker.plan.passes import Draw
from stoker.sources.file_rows import file_rows_of
from stoker.sources.folder import FolderSource
from stoker.table.values import python_values
from stoker.tabular.notes import class_names

_DIGITS = re.compile(r"[0-9]+")
_AS_THEY_ARE = "If the rows do match, pass aligned=True."


def class_doubts(asker: str, parts: Sequence[Node]) -> Iterator[Doubt]:
    """Finds the columns of labels that the parts number differently."""
    longest: dict[str, list[str]] = {}
    for name, classes in (pair for part in parts for pair in class_names(part).items()):
        short, longest[name] = sorted((classes, longest.get(name, [])), key=len)
        if short != longest[name][: len(short)]:
            assumed = (
                f"the parts number the classes of {quoted([name])} differently ({quoted(short, 4)} against "
                f"{quoted(longest[name], 4)}), and the numbers are kept as they are."
            )
            yield Doubt(asker, assumed, "Open them all with the same classes=[...].")
            return


@dataclass(frozen=True)
class _Files:
    """The files of one part of a zip, in the order of its rows."""

    names: Sequence[str]
    one_for_each_row: bool

    @cached_property
    def keys(self) -> list[str]:
        """The names without their extensions, and without the words that all of them start and end with."""
        stems = [os.path.splitext(name)[0] for name in self.names]
        start = _shared_start(stems)
        end = _shared_start([stem[start:][::-1] for stem in stems])
        return [stem[start : len(stem) - end] for stem in stems]

    @cached_property
    def numbers(self) -> list[tuple[int, ...]]:
        return [tuple(map(int, _DIGITS.findall(key))) for key in self.keys]

    def misplaced(self) -> tuple[str, str] | None:
        """Returns two neighbours that are in order as text, but not by their numbers."""
        for at, (first, second) in enumerate(pairwise(self.keys)):
            is_shorter = len(second) < len(first) and self.names[at] < self.names[at + 1]
            alike = is_shorter and _DIGITS.sub("", first) == _DIGITS.sub("", second)
            if alike and self.numbers[at] > self.numbers[at + 1]:
                return self.names[at], self.names[at + 1]
        return None


def _shared_start(texts: Sequence[str]) -> int:
    """Returns the length of what all texts start with, short of a number that it ends in."""
    return len(os.path.commonprefix(texts).rstrip("0123456789"))  # noqa: RUF071


def _files_of(node: Node) -> _Files | None:
    """Returns None unless the rows come from several files of one source."""
    chain = list(node.walk())
    leaf = chain[0]
    if not isinstance(leaf, Leaf) or node.redraws or any(len(one.children) > 1 for one in chain):
        return None
    file_rows = file_rows_of(leaf.source)
    if not isinstance(leaf.source, FolderSource):
        # Only a subset changes the layout, and one that reorders its rows has chosen their order.
        in_order = file_rows and len(file_rows.files) > 1 and node.layout().listing is None
        return _Files([file.name for file in file_rows.files], False) if file_rows and in_order else None
    rows = np.arange(len(node))
    for one in reversed(chain[1:]):
        [(_, _, rows, _)] = one.branches(rows, Draw())
    names = python_values(leaf.source.read(0, rows, ["path"]).columns["path"]) if len(rows) > 1 else None
    return _Files(names, True) if names else None


def order_doubts(parts: Mapping[str, Node]) -> Iterator[Doubt]:
    """Finds files that are in another order in one aligned part than in another. It yields at most one."""
    if not all(part.length_is_known() for part in parts.values()):
        return
    files = {key: _files_of(part) for key, part in parts.items()}
    for (a_key, a), (b_key, b) in combinations(files.items(), 2):
        if (
            a
            and b
            and (a.names == b.names or a.keys == b.keys or (all(a.numbers) and a.numbers == b.numbers))
        ):
            continue
        if (
            a
            and b
            and a.one_for_each_row
            and b.one_for_each_row
            and (at := _first_mismatch(a, b)) is not None
        ):
            assumed = (
                f"the files of {quoted([a_key])} and {quoted([b_key])} have matching names in different "
                f"orders, so row {at:,} pairs {quoted([a.names[at]])} with {quoted([b.names[at]])}."
            )
            remedy = f"Read one folder and add the other's files with .load_files(). {_AS_THEY_ARE}"
            yield Doubt("zip()", assumed, remedy)
            return
        for key, some in ((a_key, a), (b_key, b)):
            if some and (pair := some.misplaced()):
                assumed = (
                    f"the files of {quoted([key])} are numbered without padding, so {quoted(pair[:1])} is "
                    f"read before {quoted(pair[1:])}."
                )
                remedy = (
                    f'Name them in their order, in a list or as in "part.{{0..11}}.parquet". {_AS_THEY_ARE}'
                )
                yield Doubt("zip()", assumed, remedy)
                return


def _first_mismatch(a: _Files, b: _Files) -> int | None:
    """Returns the first row whose files differ, if most files of one part have a namesake in the other."""
    for own, other in ((a.keys, b.keys), (a.numbers, b.numbers)):
        if 2 * len(set(own) & set(other)) >= max(len(own), 3):
            return next((at for at, key in enumerate(own) if key != other[at]), None)
    return None
