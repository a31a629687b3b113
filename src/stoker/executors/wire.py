"""Sends pickles over a socket. Large arrays go from one process's memory into the other's batch buffers.

That is two copies, as a reused shared-memory segment also needs, and it leaves nothing in `/dev/shm` to size
or to clean up.
"""

from __future__ import annotations

import socket
import struct
from typing import Any

import numpy as np

from stoker.core.buffers import BufferPool
from stoker.executors.pickling import Pickled


def send(channel: socket.socket, pickled: Pickled) -> None:
    sizes = [len(pickled.data), *map(len, pickled.buffers)]
    channel.sendall(struct.pack(f"<{len(sizes) + 1}q", len(sizes), *sizes) + pickled.data)
    for buffer in pickled.buffers:
        channel.sendall(buffer)


def receive(channel: socket.socket, buffers: BufferPool) -> Pickled:
    """Raises EOFError if the other side has gone."""
    (count,) = struct.unpack("<q", _fill(channel, bytearray(8)))
    first, *others = struct.unpack(f"<{count}q", _fill(channel, bytearray(8 * count)))
    data = _fill(channel, bytearray(first))
    return Pickled(data, [_fill(channel, buffers.empty((size,), np.uint8)) for size in others])


def _fill(channel: socket.socket, buffer: Any) -> Any:
    view = memoryview(buffer)
    while len(view):
        count = channel.recv_into(view, min(len(view), 1 << 30), socket.MSG_WAITALL)
        if not count:
            raise EOFError
        view = view[count:]
    return buffer
