"""Parts a forked process's files, sockets and pipes from its parent's, and notices when they are missed.

Files are opened again. Sockets, pipes and epoll instances are replaced, but for standard streams and
`multiprocessing` queues. A function may hide the failure of a replaced one, so the replacements show reads
and writes and are checked after every task.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
import stat
import sys
from collections.abc import Iterator
from typing import Any


class Descriptors:
    """Parts this process's descriptors from its parent's, but for `own`, the standard streams and queues.

    Their numbers stay in use, because inherited objects still refer to them.
    """

    def __init__(self, own: int) -> None:
        self._files: list[int] = []
        #: The address that each socket was connected to.
        self._peers: dict[int, Any] = {}
        connections: list[int] = []
        pairs: list[int] = []
        found = dict(_open_descriptors())
        shared = {found[descriptor][1] for descriptor in _shared() if descriptor in found}
        with open(os.devnull, "rb") as nothing:
            for descriptor, (mode, target) in found.items():
                if descriptor == own or (descriptor and target in shared):
                    continue
                if not descriptor or target == "anon_inode:[eventpoll]":
                    # Events that are registered with a shared epoll would reach the parent's runtime.
                    os.dup2(nothing.fileno(), descriptor, os.get_inheritable(descriptor))
                elif stat.S_ISSOCK(mode):
                    self._peers[descriptor] = _peer_of(descriptor)
                    (pairs if self._peers[descriptor] == "" else connections).append(descriptor)
                elif stat.S_ISFIFO(mode):
                    connections.append(descriptor)
                elif stat.S_ISREG(mode):
                    self._files.append(descriptor)
        # A socket pair must look idle: Lance's new runtime listens for signals on the old one's.
        self._stand_ins = [_StandIn(connections, idle=False), _StandIn(pairs, idle=True)]
        self._reopen_files()

    def renew(self) -> None:
        """Gives a new worker its own position in each readable file, and its own stand-ins."""
        self._reopen_files()
        self._stand_ins = [each.renewed() for each in self._stand_ins]

    def _reopen_files(self) -> None:
        for descriptor in self._files:
            with contextlib.suppress(OSError):
                _reopen(descriptor)

    def were_used(self) -> bool:
        """Whether something has tried to use one of the parent's sockets or pipes."""
        return any(each.was_used() for each in self._stand_ins)

    def have_reconnected(self) -> bool:
        """Whether connections were closed, and each was opened anew. If so, their use is forgotten."""
        closed = [self._peers.get(descriptor) for each in self._stand_ins for descriptor in each.closed()]
        peers = [_peer_of(descriptor) for descriptor, (mode, _) in _open_descriptors() if stat.S_ISSOCK(mode)]
        if not closed or not all(peer and peer in peers for peer in closed):
            return False
        self._stand_ins = [each.renewed() for each in self._stand_ins]
        return True


class _StandIn:
    """Puts one end of a new socket pair in the place of all `descriptors`.

    Two workers on one connection would get each other's replies, and a pipe's reader would wait for their
    copies to close. Unless it is `idle`, the stand-in looks closed by its peer, so HTTP clients connect
    again. One byte comes before that end, whose absence shows that something has read.
    """

    def __init__(self, descriptors: list[int], *, idle: bool) -> None:
        self._descriptors, self._idle = descriptors, idle
        self._near, self._far = socket.socketpair()
        self._near.setblocking(False)
        self._far.setblocking(False)
        if not idle:
            self._far.send(b"\0")
            self._far.shutdown(socket.SHUT_WR)
        for descriptor in descriptors:
            os.dup2(self._near.fileno(), descriptor, inheritable=False)

    def was_used(self) -> bool:
        return bool(self._descriptors) and (_has_data(self._far) or not (self._idle or _has_data(self._near)))

    def closed(self) -> set[int]:
        """Returns the descriptors that their owners have closed, and whose numbers may have been reused."""
        closed = set(self._descriptors)
        for descriptor in self._descriptors:
            with contextlib.suppress(OSError):
                if os.path.sameopenfile(descriptor, self._near.fileno()):
                    closed.remove(descriptor)
        return closed

    def renewed(self) -> _StandIn:
        with self._near, self._far:
            return _StandIn(sorted(set(self._descriptors) - self.closed()), idle=self._idle)


def _has_data(end: socket.socket) -> bool:
    try:
        return bool(end.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
    except OSError:
        return False


def _open_descriptors() -> Iterator[tuple[int, tuple[int, str]]]:
    """Yields each descriptor with its mode and what it refers to."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            yield descriptor, (os.fstat(descriptor).st_mode, os.readlink(f"/proc/self/fd/{descriptor}"))


def _peer_of(descriptor: int) -> Any:
    """Returns "" for an end of a socket pair, and None for a socket that is not connected."""
    # With a default timeout, looking at a socket would make the parent's copy non-blocking.
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(None)
    try:
        with socket.socket(fileno=os.dup(descriptor)) as end:
            return end.getpeername()
    except OSError:
        return None
    finally:
        socket.setdefaulttimeout(timeout)


def _reopen(descriptor: int) -> None:
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    # The writers of a log must share one position, or they would overwrite each other.
    if flags & os.O_ACCMODE != os.O_WRONLY:
        fresh = os.open(f"/proc/self/fd/{descriptor}", flags & (os.O_ACCMODE | os.O_APPEND | os.O_DIRECT))
        try:
            os.lseek(fresh, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(fresh, descriptor, os.get_inheritable(descriptor))
        finally:
            os.close(fresh)


def _shared() -> list[Any]:
    """Returns the descriptors that are meant to be used by several processes at once."""
    shared: list[Any] = [1, 2]
    ends = [sys.stdout, sys.stderr]
    if util := sys.modules.get("multiprocessing.util"):
        ends += [getattr(queue, "_writer", None) for queue in util._afterfork_registry.values()]
    if tracker := sys.modules.get("multiprocessing.resource_tracker"):
        shared.append(tracker._resource_tracker._fd)
    for end in ends:
        with contextlib.suppress(AttributeError, OSError, ValueError):
            shared.append(end.fileno())
    return shared
