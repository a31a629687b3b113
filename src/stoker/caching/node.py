"""The node behind `Dataset.cache`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from stoker.caching.catalog import description_of
from stoker.caching.hashing import Hasher
from stoker.caching.index import Index
from stoker.caching.journal import FORMAT, Writer
from stoker.caching.work import NAME, Keeping, Kept
from stoker.core.buffers import read_buffers
from stoker.core.errors import ConfigError, printable
from stoker.core.keys import Ints, digest
from stoker.fetch.gather import columns_of
from stoker.fetch.window import WindowBuffer
from stoker.graph.chain import Leaf, Numbered, Step, refuse_random
from stoker.graph.node import Binder, Feed, Node, Route, Routes, Wrapper
from stoker.graph.work import Failure, Loaded, Rows, Timing, Work, read_rows, timed
from stoker.graph.zipped import Zip
from stoker.plan.epoch import Draw
from stoker.protocols.items import RowTransform
from stoker.protocols.transform import Transform, Wanted
from stoker.storage import cache_home, display, is_remote
from stoker.transforms.lengths import MakeRagged


class Cache(Wrapper):
    """It notes a row's number if it sent the row on to its child, and else the number's complement."""

    reads = True
    # These belong to a bound copy.
    _index: Index
    _wanted: Wanted
    _tree: list[Node]

    def __init__(self, child: Node, path: str | os.PathLike[str] | None, key: str | int | None) -> None:
        super().__init__(child)
        refuse_random(child, NAME)
        for step in _steps(child):
            if step.pads_to_batch or isinstance(step, MakeRagged):
                raise ConfigError(
                    f"{NAME} keeps single rows, but what {step.name} gives depends on the whole batch. "
                    f"Move it after {NAME}."
                )
        if not isinstance(key, str | int | None):
            raise ConfigError(f'{NAME}: key must be text, such as "v1", not {type(key).__name__}.')
        self._home, self.key = _home(path), key
        #: By the code and the plain values that the steps had when each was opened.
        self._indexes: dict[str, Index] = {}
        _steps_key(child, deep=key is None)

    def describe(self) -> str:
        return f"{self.child.describe()}.{NAME}"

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

    def bind(self, binder: Binder, wanted: Wanted, frozen_by: str | None) -> Node:
        # Every column is kept, whatever this pipeline uses, since the next may use others.
        child = self.child.bind(binder, None, NAME)
        return binder.add(self, children=(child,), _index=self._open(), _wanted=wanted, _tree=binder.nodes)

    def is_filling(self) -> bool:
        return not self._index.is_full

    def read_bytes(self) -> float:
        return self._index.row_bytes

    def route(self, rows: Ints, positions: Ints, draw: Draw, routes: Routes) -> None:
        self._index.refresh()
        held = self._index.holds(rows)
        routes[self.number] = Route(positions, np.where(held, ~rows, rows))
        if not held.all():
            self.child.route(rows[~held], positions[~held], Draw(), routes)

    def load(self, slots: Ints, feed: Feed) -> Work:
        noted = feed.values(self, slots)
        routed, rows = noted >= 0, np.maximum(noted, ~noted)
        timings: list[Timing] = []
        with timed(timings, NAME, "storage", int((~routed).sum()), self.number):
            if routed.any():
                # Another rank, or an earlier draw of the same row, may have got there since.
                self._index.refresh()
            records, missing = self._index.read(rows, slots)
        parts = []
        if (planned := missing & routed).any():
            parts.append(self._compute(rows[planned], slots[planned], feed))
        if (lost := missing & ~routed).any():
            routes: Routes = {}
            self.child.route(rows[lost], slots[lost], Draw(), routes)
            parts.append(self._compute(rows[lost], slots[lost], _LateFeed(routes, feed)))
        return Kept(tuple(records), self._wanted, self._feeds_function, timings[0], tuple(parts))

    def _compute(self, rows: Ints, slots: Ints, feed: Feed) -> Work:
        work = self.child.load(slots, feed)
        return Keeping(self.number, self._index.writer, rows, slots, (work,)) if self._is_writable else work

    @cached_property
    def _is_writable(self) -> bool:
        return self._index.writer.is_writable()

    @cached_property
    def _feeds_function(self) -> bool:
        """Whether the first thing to touch its rows takes them as Python objects."""
        node: Node = self
        for other in self._tree[self.number :]:
            if any(child is node for child in other.children):
                if isinstance(other, Cache) or (
                    isinstance(other, Step) and isinstance(other.step, RowTransform)
                ):
                    return True
                if isinstance(other, Step | Numbered | Zip):
                    return False
                node = other
        return False

    def places(self, column: str | None, routes: Callable[[Node], int | None]) -> Iterator[str]:
        if (noted := routes(self)) is not None:
            below: Routes = {}
            self.child.route(np.array([max(noted, ~noted)]), np.array([0]), Draw(), below)
            values = {number: int(picks.values[0]) for number, picks in below.items()}
            yield from self.child.places(column, lambda node: values.get(node.number))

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


@dataclass(frozen=True)
class _LateFeed:
    """Feeds rows that were lost after they had been routed, and whose blocks nobody has read ahead."""

    routes: Routes
    feed: Feed

    def values(self, node: Node, slots: Ints) -> Ints:
        picks = self.routes[node.number]
        return picks.values[np.searchsorted(picks.positions, slots)]

    def held(self, node: Node, slots: Ints) -> Work:
        assert isinstance(node, Leaf)
        held = WindowBuffer(node, self.values(node, slots))
        for read in held.reads:
            held.put(read, read_rows(node.source, read.block, read.rows, node.columns), 0, read_buffers.pool)
        held.seal()
        piece, faults = held.take(np.arange(len(slots)), read_buffers.pool)
        failures = tuple(Failure(int(slots[at]), node.number, error) for at, error in faults.items())
        return Loaded(Rows(columns_of(piece), np.delete(slots, list(faults))), failures)

    def now(self, work: Work) -> Work:
        return self.feed.now(work)
