"""A record is one row's bytes: a head of fixed size, the 32-bit size of each body, and the bodies."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.core.buffers import read_buffers
from stoker.core.keys import Ints
from stoker.core.ranges import bounds_of
from stoker.fetch.gather import take_ranges
from stoker.table.flat import Flat

Bytes = NDArray[np.uint8]


def bytes_of(values: NDArray[Any]) -> Bytes:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8)


@dataclass
class Draft:
    """The records of some rows, while their columns are added."""

    count: int
    width: int = 0
    heads: list[Bytes] = field(default_factory=list)
    bodies: list[tuple[Bytes, Ints]] = field(default_factory=list)

    def head(self, values: NDArray[Any]) -> int:
        """Adds a value of fixed size for each row, and tells where in the head it starts."""
        self.heads.append(bytes_of(values).reshape(self.count, values.nbytes // self.count))
        self.width += self.heads[-1].shape[1]
        return self.width - self.heads[-1].shape[1]

    def body(self, data: Bytes, offsets: Ints) -> int:
        """Adds some bytes for each row, and tells which body they are."""
        self.bodies.append((data, offsets))
        return len(self.bodies) - 1

    def body_of(self, rows: list[bytes]) -> int:
        sizes = np.fromiter(map(len, rows), np.int64, len(rows))
        return self.body(np.frombuffer(b"".join(rows), np.uint8), bounds_of(sizes))

    def records(self) -> tuple[Bytes, Ints]:
        """All records end to end, and their offsets."""
        sizes = [np.diff(offsets).astype("<u4")[:, None].view(np.uint8) for _, offsets in self.bodies]
        heads = np.concatenate([np.zeros((self.count, 0), np.uint8), *self.heads, *sizes], axis=1)
        parts = [Flat(heads.reshape(-1), np.arange(self.count + 1) * heads.shape[1])]
        parts += [Flat(*body) for body in self.bodies]
        rows, part = np.divmod(np.arange(self.count * len(parts)), len(parts))
        data, offsets = take_ranges(parts, part, rows, read_buffers.pool)
        return data, offsets[:: len(parts)]


@dataclass
class Records:
    """Records of one form that start at ascending `starts`. What it returns is writable and its own."""

    data: Bytes
    starts: Ints
    width: int
    bodies: int

    def __len__(self) -> int:
        return len(self.starts)

    def head(self, at: int, dtype: Any, shape: tuple[int, ...] = ()) -> NDArray[Any]:
        values = np.empty((len(self), *shape), dtype)
        size = values.nbytes // len(self)
        bytes_of(values).reshape(len(self), size)[:] = self._heads[:, at : at + size]
        return values

    def body(self, number: int) -> tuple[Bytes, Ints]:
        return self._cut(self._ends[:, number] - self._sizes[:, number], self._ends[:, number])

    def each_body(self, number: int) -> list[memoryview]:
        view, ends = self.data.data, self._ends[:, number]
        spans = map(slice, (ends - self._sizes[:, number]).tolist(), ends.tolist())
        return list(map(view.__getitem__, spans))

    @cached_property
    def _heads(self) -> Bytes:
        size = self.width + 4 * self.bodies
        return self._cut(self.starts, self.starts + size)[0].reshape(len(self), size)

    @cached_property
    def _sizes(self) -> Ints:
        return self.head(self.width, "<u4", (self.bodies,)).astype(np.int64)

    @cached_property
    def _ends(self) -> Ints:
        return self.starts[:, None] + self._heads.shape[1] + np.cumsum(self._sizes, axis=1)

    def _cut(self, starts: Ints, ends: Ints) -> tuple[Bytes, Ints]:
        # Seen as a column, the wanted ranges and the gaps between them take turns.
        offsets = np.concatenate([[0], np.column_stack([starts, ends]).reshape(-1), [len(self.data)]])
        wanted = np.arange(len(starts)) * 2 + 1
        return take_ranges([Flat(self.data, offsets)], np.zeros_like(wanted), wanted, read_buffers.pool)
