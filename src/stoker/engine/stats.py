"""What happened in one epoch, as it is counted. `report.py` says what it means."""

from __future__ import annotations

import threading
from collections import deque
from dataclasses import dataclass, field

from stoker.graph.work import Timing

MOST_ERRORS = 1000
#: A trace keeps an epoch's latest events, so that a long epoch takes no more memory than a short one.
MOST_EVENTS = 20_000


@dataclass(frozen=True)
class RowError:
    """A row that was skipped."""

    place: str
    cause: str

    def __str__(self) -> str:
        return f"{self.place}: {self.cause}"


@dataclass
class Total:
    stage: str
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    rows: int = 0


@dataclass(eq=False)
class Stats:
    epoch: int = 0
    workers: int = 1
    #: When the loop asked for its first batch, and when it last got one or came back for more.
    started: float = 0.0
    latest: float = 0.0
    #: The seconds that the loop spent waiting, and the part of them in which the batch's rows were not read yet.
    waited: float = 0.0
    waited_for_reads: float = 0.0
    steps: int = 0
    rows: int = 0
    repeated: int = 0
    skipped: int = 0
    peak_bytes: int = 0
    errors: list[RowError] = field(default_factory=list)
    totals: dict[str, Total] = field(default_factory=dict)
    events: deque[Timing] = field(default_factory=lambda: deque(maxlen=MOST_EVENTS))
    lock: threading.Lock = field(default_factory=threading.Lock)

    def add(self, timings: list[Timing]) -> None:
        with self.lock:
            self.events.extend(timings)
            for timing in timings:
                total = self.totals.get(timing.name) or self.totals.setdefault(
                    timing.name, Total(timing.stage)
                )
                total.seconds += timing.seconds
                total.cpu_seconds += timing.cpu_seconds
                total.rows += timing.rows
