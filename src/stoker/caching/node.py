"""The node behind `Dataset.cache`."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np

from stoker.caching.catalog import description_of
from stoker.caching.hashing import Hasher
from stoker.caching.index import Index
from stoker.caching.journal import FORMAT, Writer
from stoker.caching.work import NAME, UseCache, table_of
from stoker.core.clock import Timing, timed
from stoker.core.errors import ConfigError, printable
from stoker.core.keys import Ints, digest
from stoker.graph.chain import Step, refuse_random
from stoker.graph.node import ROW, Mask, Node, RowsMoved
from stoker.graph.task import Op, Task
from stoker.protocols.transform import Transform, Wanted
from stoker.storage import cache_home, display, is_remote
from stoker.table.table import Table
from stoker.transforms.lengths import MakeRagged


class Cache(Node):
    """Answers the rows that it holds by itself, and sends the others on to its child."""

    freezes, loads, reads = NAME, True, True
    #: `bind` sets it.
    _index: Index

    def __init__(self, child: Node, path: str | os.PathLike[str] | None, key: str | int | None) -> None:
        super().__init__(child)
        refuse_random(child, NAME)
        for step in _steps(child):
            if step.batch == "pads" or isinstance(step, MakeRagged):
                raise ConfigError(
                    f"{NAME} keeps single rows, but what {step.name} gives depends on the whole batch. "
                    f"Move it after {NAME}."
                )
        if not isinstance(key, str | int | None):
            raise ConfigError(f'{NAME}: key must be text, such as "v1", not {type(key).__name__}.')
        self._home, self.key = _home(path), key
        #: A bound copy's children are narrowed to the columns in use, so the key is made from the original.
        self._unbound = self
        #: By the code and the plain values that the steps had when each was opened.
        self._indexes: dict[str, Index] = {}
        _steps_key(child, deep=key is None)

    def _describe(self, *children: str) -> str:
        return f"{children[0]}.{NAME}"

    def _open(self) -> Index:
        """A function may fill a list or a table of its own as it runs, so captured objects are hashed once.

        Code and constants are looked at for every loader, since a notebook may have redefined them.
        """
        code = _steps_key(self.child, deep=False)
        if code not in self._indexes:
            folder = self._home / digest(FORMAT, self.key, key_of(self.child, deep=self.key is None))
            writer = Writer(folder, description_of(self.child.describe(), len(self), self.key))
            self._indexes.clear()
            self._indexes[code] = Index(writer, len(self))
        self._indexes[code].refresh()
        return self._indexes[code]

    def needs(self, wanted: Wanted) -> list[Wanted]:
        # Every column is kept, whatever this pipeline uses, since the next may use others.
        return [None]

    def bind(self, wanted: Wanted) -> Op:
        self._index = self._unbound._open()
        return UseCache(self._index.writer, wanted)

    def is_filling(self) -> bool:
        return not self._index.is_full

    def read_bytes(self) -> float:
        return self._index.row_bytes

    def answers(self, rows: Ints) -> Mask:
        self._index.refresh()
        return self._index.holds(rows)

    def load(self, task: Task, rows: Ints, slots: Ints, answered: Mask, timings: list[Timing]) -> None:
        with timed(timings, NAME, "storage", int(answered.sum()), self.number):
            if not answered.all():
                # Another rank, or an earlier draw of the same row, may have got there since.
                self._index.refresh()
            records, missing = self._index.read(rows, slots)
        if (missing & answered).any():
            raise RowsMoved
        if (late := ~missing & ~answered).any():
            task.forget(slots[late], range(self.first, self.number))
        if sum(len(part.slots) for part in records) + missing.sum() < len(slots):
            kept = np.concatenate([slots[missing], *(part.slots for part in records)])
            task.dropped += np.setdiff1d(slots, kept).tolist()
        task.keep(self.number, [Table({ROW: rows[missing]}, slots[missing]), *map(table_of, records)])

    def key_parts(self) -> tuple[str, object]:
        return "Cache", self.key


def _steps(node: Node) -> list[Transform]:
    return [other.step for other in node.walk() if isinstance(other, Step)]


def key_of(node: Node, deep: bool = True) -> str:
    """Changes whenever its rows may have."""
    return digest(_steps_key(node, deep), [_facts(other) for other in node.walk()])


def _steps_key(node: Node, deep: bool) -> str:
    # A cache among the steps has been given its own answer to what cannot be hashed.
    keyed = [other for other in node.walk() if isinstance(other, Cache) and other.key is not None]
    vouched = {id(step) for cache in keyed for step in _steps(cache)}
    return digest([Hasher(deep and id(step) not in vouched).step(step) for step in _steps(node)])


def _facts(node: Node) -> tuple[object, ...]:
    """What a node adds to the key, apart from a step."""
    name, settings = node.key_parts()
    # The fingerprint covers the rows that a subset has chosen.
    return name, len(node.children), node.fingerprint(), settings


def _home(path: str | os.PathLike[str] | None) -> Path:
    if path is None:
        return cache_home("rows")
    if not isinstance(path, str | os.PathLike):
        raise ConfigError(f"{NAME}: path must be a folder, not {type(path).__name__}.")
    text = os.fspath(path)
    if is_remote(text):
        raise ConfigError(f"{NAME}: {printable(display(text))} is a URL. Pass a folder on a disk.")
    home = Path(text.removeprefix("file://")).expanduser().absolute()
    if os.path.isfile(home):
        raise ConfigError(f"{NAME}: {printable(home)} is a file. Pass a folder, which need not exist yet.")
    return home
