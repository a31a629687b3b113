"""What happened in one epoch, as it is counted. `stoker.reporting` says what it means."""

from __future__ import annotations

import copy
import resource
import threading
import time
from collections import deque
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from stoker.core.clock import Timing
from stoker.executors.priority import scheduled_seconds
from stoker.table.columns import Columns

MOST_ERRORS = 1000
#: A trace keeps an epoch's latest events, so that a long epoch takes no more memory than a short one.
MOST_EVENTS = 20_000
#: A shorter wait is the cost of handing over a batch that was ready.
NOTABLE_WAIT = 2e-4
EARLY_STEPS = 3
LABEL_COLUMNS = ("label", "labels", "cls", "class", "target")
_MOST_WINDOWS, _LABELS_IN_A_WINDOW = 32, 512

_this_thread = threading.local()


@dataclass(frozen=True)
class RowError:
    """A row that was skipped."""

    place: str
    cause: str

    def __str__(self) -> str:
        # Where a whole file is at fault, the cause names it already.
        is_named = self.cause.startswith(tuple(self.place + mark for mark in ":, "))
        return self.cause if is_named else f"{self.place}: {self.cause}"


@dataclass
class Total:
    """The timings of one step or source, added up."""

    name: str
    stage: str
    node: int
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    #: Of block reads: the time in which the thread could have run, but other threads had the cores.
    queued_seconds: float = 0.0
    rows: int = 0
    #: The wall and CPU seconds of each foreign function inside the step.
    inner: dict[str, tuple[float, float]] = field(default_factory=dict)
    #: Each thread's first turn, which may have imported or set up things.
    firsts: dict[int, Timing] = field(default_factory=dict)


def _disk_bytes() -> int:
    """What this process has read from disks, as against from the page cache."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock * 512


@dataclass(eq=False)
class Stats:
    epoch: int = 0
    workers: int = 1
    #: When the loop asked for its first batch, and when it last got one or came back for more.
    started: float = 0.0
    latest: float = 0.0
    #: The seconds that the loop waited, and the part of them in which the batch's rows were not read yet.
    waited: float = 0.0
    waited_for_reads: float = 0.0
    #: The same two, up to the first batch.
    first_wait: float = 0.0
    first_wait_for_reads: float = 0.0
    #: And up to batch number `EARLY_STEPS`, by when the workers have got ahead if they can.
    early_wait: float = 0.0
    early_wait_for_reads: float = 0.0
    steps: int = 0
    rows: int = 0
    repeated: int = 0
    skipped: int = 0
    #: The documents that `pack_tokens` has left out of a stream's windows for their length.
    overlong: int = 0
    peak_bytes: int = 0
    #: The rows that have been made, some of them ahead of the loop, and their size.
    made_rows: int = 0
    made_bytes: int = 0
    #: Of a stream: the rows of the windows that have been made for this rank.
    window_rows: int = 0
    disk_bytes: int = 0
    errors: list[RowError] = field(default_factory=list)
    totals: dict[tuple[int, str], Total] = field(default_factory=dict)
    events: deque[Timing] = field(default_factory=lambda: deque(maxlen=MOST_EVENTS))
    #: When each of the loop's notable waits began, and how long it was.
    waits: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=MOST_EVENTS))
    #: The first labels of the first windows.
    labels: dict[int, list[Any]] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)
    disk_bytes_before: int = field(default_factory=_disk_bytes)

    @property
    def used_share(self) -> float:
        """About how much of what a stream has made has reached the loop."""
        return min((self.rows + 1) / (self.window_rows + 1), 1)

    def add(self, timings: list[Timing]) -> None:
        with self.lock:
            self.events.extend(timings)
            for timing in timings:
                total = self._total(timing)
                total.seconds += timing.seconds
                total.cpu_seconds += timing.cpu_seconds
                total.rows += timing.rows
                if timing.rows:
                    total.firsts.setdefault(timing.thread, timing)
                for name, (wall, cpu) in timing.inner:
                    before = total.inner.get(name, (0.0, 0.0))
                    total.inner[name] = (before[0] + wall, before[1] + cpu)
                # Anything quicker has not waited for a disk.
                if timing.stage == "storage" and timing.seconds - timing.cpu_seconds > NOTABLE_WAIT:
                    self.disk_bytes = _disk_bytes() - self.disk_bytes_before

    def add_block(self, timings: list[Timing]) -> None:
        """Called on the thread that read the block, whose timing comes first."""
        self.add(timings)
        read = timings[0]
        idle = read.seconds - read.cpu_seconds
        if idle > 1e-3 and read.thread == threading.get_native_id():
            queued = min(_queued_since_last_asked(), idle)
            with self.lock:
                self._total(read).queued_seconds += queued

    def _total(self, timing: Timing) -> Total:
        key = (timing.node, timing.name)
        return self.totals.get(key) or self.totals.setdefault(key, Total(timing.name, timing.stage, key[0]))

    def add_step(self, asked: float) -> None:
        """Counts a batch that is about to reach the loop, which asked for it at that time."""
        self.steps += 1
        self.latest = time.perf_counter()
        self.waited += (waited := self.latest - asked)
        if waited > NOTABLE_WAIT or self.steps == 1:
            self.add_wait(asked, waited)

    def add_wait(self, start: float, seconds: float) -> None:
        self.waits.append((start, seconds))
        if self.steps <= EARLY_STEPS:
            self.early_wait, self.early_wait_for_reads = self.waited, self.waited_for_reads
        if self.steps == 1:
            self.first_wait, self.first_wait_for_reads = self.waited, self.waited_for_reads

    def add_labels(self, window: int, columns: Columns, rows: int) -> None:
        """The first `rows` of `columns` are from that window."""
        wanted = min(_LABELS_IN_A_WINDOW - len(self.labels.get(window, ())), rows)
        if wanted <= 0 or (window not in self.labels and len(self.labels) >= _MOST_WINDOWS):
            return
        column = next((columns[name] for name in LABEL_COLUMNS if name in columns), None)
        if isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype.kind in "biuf":
            labels = column[:wanted].tolist()
        elif isinstance(column, list):
            labels = [label for label in column[:wanted] if isinstance(label, str | int)]
        else:
            return
        with self.lock:
            self.labels.setdefault(window, []).extend(labels)

    def snapshot(self) -> Stats:
        """A copy that the workers no longer change."""
        with self.lock:
            totals = {k: replace(t, inner={**t.inner}, firsts={**t.firsts}) for k, t in self.totals.items()}
            lists = {name: getattr(self, name).copy() for name in ("errors", "events", "waits")}
            return replace(self, totals=totals, labels=copy.deepcopy(self.labels), **lists)


def _queued_since_last_asked() -> float:
    """How long this thread has stood in line for a core, which would otherwise pass for slow storage."""
    _, total = scheduled_seconds() or (0.0, 0.0)
    before, _this_thread.queued = getattr(_this_thread, "queued", 0.0), total
    return total - before
