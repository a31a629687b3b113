"""Large arrays from recycled memory, because fresh pages cost more than filling them does."""

from __future__ import annotations

import contextlib
import math
import mmap
import weakref
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

#: Below this size malloc recycles memory well by itself.
_SMALLEST = 1 << 17


class BufferPool:
    """Hands out arrays whose memory comes back once the last view or tensor of it is gone, never before.

    It takes no lock, since memory comes back from finalizers, which may run in the middle of any code.
    """

    def __init__(self, most_idle_bytes: int) -> None:
        self.most_idle_bytes = most_idle_bytes
        self._idle: dict[int, deque[mmap.mmap]] = {}

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        dtype = np.dtype(dtype)
        size = math.prod(shape) * dtype.itemsize
        if size < _SMALLEST or dtype.hasobject:
            return np.empty(shape, dtype)
        memory = self._take(size)
        # NumPy points every view at this array, so it lives exactly as long as any of them.
        lease = np.frombuffer(memory, np.uint8)
        weakref.finalize(lease, self._give_back, memory).atexit = False
        return lease[:size].view(dtype).reshape(shape)

    def clear(self) -> None:
        self._idle = {}

    def _take(self, size: int) -> mmap.mmap:
        grain = 1 << (size.bit_length() - 4)
        size = -(-size // grain) * grain
        for fitting in range(size, size + 3 * grain, grain):
            with contextlib.suppress(KeyError, IndexError):
                return self._idle[fitting].pop()
        self._trim(self.most_idle_bytes - size)
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        return memory

    def _give_back(self, memory: mmap.mmap) -> None:
        if len(memory) <= self.most_idle_bytes:
            self._trim(self.most_idle_bytes - len(memory))
            self._idle.setdefault(len(memory), deque()).append(memory)

    def _trim(self, limit: int) -> None:
        stacks = list(self._idle.items())
        idle = sum(size * len(stack) for size, stack in stacks)
        for size, stack in stacks:
            with contextlib.suppress(IndexError):
                while idle > limit:
                    stack.popleft()
                    idle -= size


#: For sources, whose bytes live only until a task has used them. Loaders clear it when they close.
read_buffers = BufferPool(32 << 20)
