"""Large arrays from recycled memory, because fresh pages cost more than filling them does."""

from __future__ import annotations

import contextlib
import math
import mmap
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from stoker.core.cursors import OpenCursors

#: Below this size malloc recycles memory well by itself.
_SMALLEST = 1 << 16
#: Makes an array of a shape and a type: `numpy.empty`, or `BufferPool.empty`.
Empty = Callable[[tuple[int, ...], DTypeLike], NDArray[Any]]


class BufferPool:
    """Hands out arrays whose memory comes back once the last view or tensor of it is gone, never before.

    It takes no lock, since memory comes back from finalizers, which may run in the middle of any code.
    """

    def __init__(self, most_idle_bytes: int, memory: int | None = None) -> None:
        #: The budget of the run that owns this pool.
        self.memory = most_idle_bytes if memory is None else memory
        #: The decoders that sources keep open for that run, within a share of its memory.
        self.cursors = OpenCursors(self.memory)
        #: Idle memory is kept up to the first. More is kept while it and what is lent fit in the second, and
        #: are not much more than was ever lent at once.
        self.most_idle_bytes, self.most_bytes = most_idle_bytes, 0
        self._lent = self._most_lent = self._spare = 0
        self._is_closed = False
        self._idle: dict[int, list[mmap.mmap]] = {}
        self._loans: dict[int, tuple[weakref.ref[Any], mmap.mmap]] = {}

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        dtype = np.dtype(dtype)
        size = math.prod(shape) * dtype.itemsize
        if size < _SMALLEST or dtype.hasobject:
            return np.empty(shape, dtype)
        memory = self._take(size)
        self._lent += len(memory)
        self._most_lent = max(self._most_lent, self._lent)
        # NumPy points every view at this array, so it lives exactly as long as any of them.
        lease: NDArray[Any] = np.ndarray(shape, dtype, memory)
        watch = weakref.ref(lease, self._give_back)
        self._loans[id(watch)] = (watch, memory)
        return lease

    def close(self) -> None:
        """Frees the idle memory and closes the cursors. Memory that comes back later is freed at once."""
        self._is_closed = True
        self._trim(0)
        self.cursors.close()

    def _take(self, size: int) -> mmap.mmap:
        grain = 1 << (size.bit_length() - 4)
        size = -(-size // grain) * grain
        for fitting in range(size, 2 * size, grain):
            if self._idle.get(fitting) and (memory := self._pop(fitting)):
                return memory
        self._trim(self._room() - size)
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        return memory

    def _pop(self, size: int) -> mmap.mmap | None:
        try:
            memory = self._idle[size].pop()
        except LookupError:
            return None
        self._spare -= size
        return memory

    def _give_back(self, watch: weakref.ref[Any]) -> None:
        _, memory = self._loans.pop(id(watch))
        size = len(memory)
        self._lent -= size
        if size <= (room := self._room()):
            if self._spare + size > room:
                self._trim(room - size)
            self._spare += size
            self._idle.setdefault(size, []).append(memory)

    def _room(self) -> int:
        if self._is_closed:
            return 0
        return max(self.most_idle_bytes, min(self.most_bytes, self._most_lent * 9 // 8) - self._lent)

    def _trim(self, limit: int) -> None:
        for size in list(self._idle):
            while self._spare > limit and self._pop(size):
                pass


class Outgrown(BaseException):
    """A task needs more memory than its allowance. It is started again once the budget has room for that."""

    def __init__(self, size: int, row_bytes: float) -> None:
        super().__init__(size, row_bytes)
        self.size, self.row_bytes = size, row_bytes


@dataclass
class Allowance:
    """Counts the memory that a task takes. It is a context manager around the task's work on a thread."""

    most: float = math.inf
    taken: int = 0

    def take(self, nbytes: int, row_bytes: float = 0.0) -> None:
        """Announces memory that is about to be used. `row_bytes` is the size of one row, if that is known."""
        self.taken += nbytes
        if self.taken > self.most:
            raise Outgrown(self.taken, row_bytes)

    def __enter__(self) -> None:
        read_buffers.allowances = (*read_buffers.allowances, self)

    def __exit__(self, *exception: object) -> None:
        read_buffers.allowances = read_buffers.allowances[:-1]


class _ThreadsBuffers(threading.local):
    """The pool of the run that this thread is working for, and the allowance of its task."""

    pool = BufferPool(0)
    allowances: tuple[Allowance, ...] = (Allowance(),)

    @property
    def reserve(self) -> Callable[..., None]:
        """The task's `Allowance.take`, for memory from another allocator. Any thread may be handed it."""
        return self.allowances[-1].take

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        self.allowances[-1].take(math.prod(shape) * np.dtype(dtype).itemsize)
        return self.pool.empty(shape, dtype)


Buffers = BufferPool | _ThreadsBuffers
#: Sources and steps take their large arrays from here, so that the budget knows of them.
read_buffers = _ThreadsBuffers()
