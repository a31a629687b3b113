"""Large arrays from recycled memory, because fresh pages cost more than filling them does."""

from __future__ import annotations

import contextlib
import math
import mmap
import threading
import weakref
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from stoker.core.cursors import OpenCursors

#: Below this size malloc recycles memory well by itself.
_SMALLEST = 1 << 16


class BufferPool:
    """Hands out arrays whose memory comes back once the last view or tensor of it is gone, never before.

    It takes no lock, since memory comes back from finalizers, which may run in the middle of any code.
    """

    def __init__(self, most_idle_bytes: int, memory: int | None = None) -> None:
        #: The decoders that sources keep open for the run that owns this pool, within a share of its memory.
        self.cursors = OpenCursors(most_idle_bytes if memory is None else memory)
        #: Idle memory is kept up to the first. More is kept while it and what is lent fit in the second, and
        #: are not much more than was ever lent at once.
        self.most_idle_bytes, self.most_bytes = most_idle_bytes, 0
        self._lent = self._most_lent = self._spare = 0
        self._idle: dict[int, list[mmap.mmap]] = {}
        self._loans: dict[int, tuple[weakref.ref[Any], mmap.mmap]] = {}

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        dtype = np.dtype(dtype)
        size = math.prod(shape) * dtype.itemsize
        if size < _SMALLEST or dtype.hasobject:
            return np.empty(shape, dtype)
        memory = self._take(size)
        self._lent += len(memory)
        if self._lent > self._most_lent:
            self._most_lent = self._lent
        # NumPy points every view at this array, so it lives exactly as long as any of them.
        lease: NDArray[Any] = np.ndarray(shape, dtype, memory)
        watch = weakref.ref(lease, self._give_back)
        self._loans[id(watch)] = (watch, memory)
        return lease

    def close(self) -> None:
        """From now on it keeps nothing."""
        self.most_idle_bytes = self.most_bytes = 0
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
        return max(self.most_idle_bytes, min(self.most_bytes, self._most_lent * 9 // 8) - self._lent)

    def _trim(self, limit: int) -> None:
        for size in list(self._idle):
            while self._spare > limit and self._pop(size):
                pass


class _ThreadsPool(threading.local):
    """The pool of the run that this thread is working for, so that reads count in its budget."""

    pool = BufferPool(0)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        return self.pool.empty(shape, dtype)

    def reserve(self, nbytes: int) -> None:
        """Announces memory that a read is about to take from another allocator, such as pyarrow's."""


#: For sources.
read_buffers = _ThreadsPool()
