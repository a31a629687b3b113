"""The disk cache's bound, and who makes way for whom.

Every epoch wants every byte once, so any entry of the dataset is as good as any other, and replacing one by
another only loses a hit: least-recently-used gets almost none. A full cache therefore keeps what it has, and
gives up only

- what a scan for an index brought and no epoch has used;
- other datasets that nobody has read since this one was opened, or for an hour;
- once twice the cache's size has been turned away, whatever has not been used since this dataset was opened.

An entry's modification time is the time of its last use, and so is that of a dataset's folder.
"""

from __future__ import annotations

import contextlib
import heapq
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from stoker.core.errors import printable, warn
from stoker.storage.atomic import AtomicFile

#: A path, a size, and what makes the contents.
Entry = tuple[str, int, Callable[[], list[Any]]]

_UNUSED = 0
_HOUR = 3600 * 10**9
_BLOCK = 4096
_MOST_VICTIMS = 50_000
_REST_AFTER_FAILURE = 60.0


class Evictor:
    """Writers take turns under a lock file, so the total in `used` is right. Readers take no lock."""

    def __init__(self, folder: Path, size: int | None, dataset: str, opened: int) -> None:
        self.own = f"{folder}/{dataset}"
        self.opened = opened
        self._folder = folder
        self._size = size
        self._turn = threading.Lock()
        self._used = 0
        self._victims: list[tuple[int, str]] = []
        self._refused = 0
        #: The next survey is due when this many bytes have been refused.
        self._survey_at = 0
        self._resume_at = 0.0

    def touch(self, path: str) -> None:
        now = time.time_ns()
        with contextlib.suppress(OSError):
            os.utime(path, ns=(now, now))

    def store(self, entries: list[Entry], scan: bool) -> None:
        """Keeps as many as there is room for. A failing disk is a warning."""
        with self._changing() as change:
            for path, size, pieces in entries if change else ():
                self._remove(path)
                if self._make_room(_on_disk(size), scan):
                    self._write(path, size, pieces(), _UNUSED if scan else time.time_ns())
            self.touch(self.own)

    def discard(self, path: str) -> None:
        """Removes an entry, or a folder of them."""
        with self._changing() as change:
            if change:
                for one in [one for one, _ in _entries(path)] or [path]:
                    self._remove(one)

    @contextlib.contextmanager
    def _changing(self) -> Iterator[bool]:
        with self._turn, contextlib.ExitStack() as stack:
            ready = False
            with self._tolerating():
                if time.monotonic() >= self._resume_at:
                    self._folder.mkdir(parents=True, exist_ok=True)
                    stack.enter_context(FileLock(self._folder / "lock").acquire(10, poll_interval=0.002))
                    self._open_ledger()
                    ready = True
            with self._tolerating():
                try:
                    yield ready
                finally:
                    if ready:
                        self._write_ledger(b"%d" % self._used)

    @contextlib.contextmanager
    def _tolerating(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._resume_at:
                cause = "another process keeps it locked" if isinstance(error, Timeout) else error.strerror
                warn(
                    f"The cache in {printable(self._folder.parent)} cannot be written ({cause}), so "
                    "what it lacks "
                    "is fetched in every epoch. Free some space, or choose another cache_dir."
                )
            self._resume_at = time.monotonic() + _REST_AFTER_FAILURE

    def _open_ledger(self) -> None:
        """The ledger is blank while a writer works, so after a killed one the total is counted afresh."""
        try:
            self._used = int((self._folder / "used").read_bytes())
        except (FileNotFoundError, ValueError):
            self._survey()
        self._write_ledger(b"")
        if self._size is None:
            self._size = (shutil.disk_usage(self._folder).free + self._used) // 2

    def _write_ledger(self, text: bytes) -> None:
        # In place: ext4 flushes a file that was truncated and written again.
        descriptor = os.open(self._folder / "used", os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            os.write(descriptor, text.ljust(20))
        finally:
            os.close(descriptor)

    def _write(self, path: str, size: int, pieces: list[Any], used: int) -> None:
        with AtomicFile(Path(path), sync=False, draft=self._folder / "draft") as file:
            file.out.writelines(pieces)
            file.finish()
            os.utime(file.draft, ns=(used, used))
            file.publish()
        self._used += _on_disk(size)

    def _remove(self, path: str, unless_used_after: int | None = None) -> None:
        with contextlib.suppress(FileNotFoundError, IsADirectoryError):
            status = os.stat(path)
            if unless_used_after is None or status.st_mtime_ns <= unless_used_after:
                os.unlink(path)
                self._used -= _on_disk(status.st_size)
                # The lock file keeps this from reaching the cache's own folder.
                with contextlib.suppress(OSError):
                    os.removedirs(os.path.dirname(path))

    def _make_room(self, size: int, scan: bool) -> bool:
        assert self._size is not None
        while self._used + size > self._size:
            if scan or size > self._size:
                return False
            if self._victims:
                used, path = self._victims.pop()
                self._remove(path, used)
            elif self._refused >= self._survey_at:
                self._survey()
                self._survey_at = self._refused + (0 if self._victims else self._size)
            else:
                self._refused += size
                return False
        return True

    def _survey(self) -> None:
        """Counts what the cache holds, and chooses what may go, oldest last."""
        self._used = 0
        starved = self._size is not None and self._refused >= 2 * self._size
        idle_before = max(self.opened, time.time_ns() - _HOUR)

        def candidates() -> Iterator[tuple[int, str]]:
            for dataset in [entry for entry in os.scandir(self._folder) if entry.is_dir()]:
                stale = dataset.path != self.own and dataset.stat().st_mtime_ns < idle_before
                for path, status in _entries(dataset.path):
                    self._used += _on_disk(status.st_size)
                    used = status.st_mtime_ns
                    if stale or used == _UNUSED or (starved and used < self.opened):
                        yield used, path

        self._victims = heapq.nsmallest(_MOST_VICTIMS, candidates())[::-1]


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK


def _entries(folder: str) -> Iterator[tuple[str, os.stat_result]]:
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                yield f"{parent}/{name}", os.lstat(f"{parent}/{name}")
