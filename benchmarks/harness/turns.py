"""A contender's process, from inside: the calls that make up its turns."""

from __future__ import annotations

import gc
import importlib
import itertools
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path

from benchmarks.harness.agreement import Recorder
from benchmarks.harness.page_cache import evict
from benchmarks.harness.workload import Batch, Check, Contender, Data, Unavailable

clock = time.perf_counter


class Stream:
    """A loader's epochs back to back. A run takes up where the last one stopped."""

    def __init__(self, loader: Iterable[Batch], key: str) -> None:
        self._loader, self._key = loader, key
        self._epoch: Iterator[Batch] | None = None

    def start(self) -> None:
        """Waits for the first batch, and leaves it to the next run."""
        epoch = iter(self._loader)
        self._epoch = itertools.chain(iter([next(epoch)]), epoch)

    def run(
        self, least: float, most: float, multiple: int, see: Callable[[Batch], None] | None = None
    ) -> tuple[int, float]:
        """Rows and seconds, up to the first end of an epoch after `least` seconds or a batch after `most`.

        Workers finish their batches at about the same time, so a cut falls on a `multiple` of batches.
        """
        rows, batches, key, started = 0, 0, self._key, clock()
        while True:
            self._epoch = self._epoch or iter(self._loader)
            for batch in self._epoch:
                rows += len(batch[key])
                batches += 1
                if see:
                    see(batch)
                if batches % multiple == 0 and clock() - started > most:
                    return rows, clock() - started
            self._epoch = None
            if rows and clock() - started >= least:
                return rows, clock() - started


_stream: Stream | None = None


def load(modules: tuple[str, ...]) -> None:
    for module in modules:
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            raise Unavailable(f"{error.name} is not installed") from None
    gc.collect()


def start(contender: Contender, data: Data, key: str) -> tuple[float, float]:
    """The seconds until the data is open, and until the first batch."""
    global _stream
    started = clock()
    _stream = Stream(contender.open(data), key)
    opened = clock()
    _stream.start()
    return opened - started, clock() - started


def first_epoch(most: float, check: Check | None, folder: Path) -> int:
    assert _stream
    if check is None:
        return _stream.run(0, most, 1)[0]
    with Recorder(check, folder) as recorder:
        return _stream.run(0, most, check.batches, recorder.see)[0]


def timed_run(least: float, most: float, multiple: int) -> tuple[int, float]:
    assert _stream
    return _stream.run(least, most, multiple)


def cold_run(contender: Contender, data: Data, key: str, most: float) -> tuple[int, float]:
    """Starts a new loader, because the last one may hold what it read ahead while the data was cached."""
    global _stream
    _stream = None
    gc.collect()
    _stream = Stream(contender.open(data), key)
    evict(data.path)
    return _stream.run(0, most, data.cores)


def serve(pipe: Connection) -> None:
    os.setpgid(0, 0)
    while True:
        function, args = pipe.recv()
        try:
            pipe.send(("done", function(*args)))
        except Unavailable as reason:
            pipe.send(("unavailable", str(reason)))
        except Exception:
            pipe.send(("failed", traceback.format_exc()))
        # Threads and workers would otherwise go on preparing batches for the next run, off the clock.
        os.killpg(0, signal.SIGSTOP)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
