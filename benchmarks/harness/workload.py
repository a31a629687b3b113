"""What a benchmark is made of."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

Batch = Mapping[str, Any]

#: Not the folder for temporary files, which may be in memory: cold runs need a disk.
WORK = Path.home() / ".cache" / "stoker-benchmarks"
#: The default budget, and what a loader may hold beside it.
MOST_MEGABYTES = (1 << 30) / 1e6 + 150


class Unavailable(Exception):
    """This machine lacks something that a benchmark needs. The benchmark is skipped, with the reason."""


@dataclass(frozen=True)
class Settings:
    work: Path
    cores: int
    photos: Path | None = None
    molecules: Path | None = None
    #: Multiplies the rows of all data.
    scale: float = 1.0
    runs: int = 5
    #: The length of a peer's run.
    seconds: float = 2.0
    videos: Path | None = None
    speech: Path | None = None
    coco: Path | None = None

    def rows(self, usual: int, least: int = 1) -> int:
        return max(round(usual * self.scale), least)


@dataclass(frozen=True)
class Data:
    path: Path
    rows: int
    #: Says what the data is, and whether it was generated.
    label: str
    cores: int
    url: str = ""


@dataclass(frozen=True)
class Epochs:
    """Makes a function's batches iterable again and again, as a loader's are."""

    one: Callable[[], Iterable[Batch]]

    def __iter__(self) -> Iterator[Batch]:
        return iter(self.one())


@dataclass(frozen=True)
class Contender:
    name: str
    #: Opens the data. Each loop over the result is an epoch.
    open: Callable[[Data], Iterable[Batch]]
    #: Imported before the clock starts.
    imports: tuple[str, ...] = ("stoker",)
    #: "stoker", "peer", or "limit": a part of the job alone, with no output to check.
    role: str = "stoker"
    #: It reads one of this many equal shares.
    shares: int = 1
    #: Installs packages that conflict with ours, and returns their folder.
    environment: Callable[[Settings], Path] | None = None


def peer(name: str, open: Callable[[Data], Iterable[Batch]], *imports: str) -> Contender:
    return Contender(name, open, imports, "peer")


def limit(name: str, open: Callable[[Data], Iterable[Batch]], *imports: str) -> Contender:
    return Contender(name, open, imports, "limit")


@dataclass(frozen=True)
class Target:
    """`contender` must reach `ratio` times the rate of the fastest of `against`."""

    ratio: float
    against: tuple[str, ...]
    contender: str = "Stoker"
    #: A stretch goal, not a requirement.
    aim: bool = False


@dataclass(frozen=True)
class Check:
    """How outputs are compared: `values` of rows that have the same `key`, in the first epoch."""

    #: The column that identifies a row, and whose length is the batch's.
    key: str
    #: A few numbers for each row of a batch.
    values: Callable[[Batch], np.ndarray]
    #: Raises `Disagreement`, given two contenders' values for the same keys.
    compare: Callable[[np.ndarray, np.ndarray], None]
    #: Every how many batches `values` is taken. It must cost less than making them.
    every: int = 1
    #: The fewest batches to look at, however slow a peer is.
    batches: int = 1
    #: Whether no key may come twice in an epoch.
    unique: bool = True
    #: The share by which an epoch's rows may differ from the data's.
    slack: float = 0.0


@dataclass(frozen=True)
class Workload:
    name: str
    job: str
    data: Callable[[Settings], Data]
    #: The first is the one whose output the others must agree with.
    contenders: tuple[Contender, ...]
    check: Check
    targets: tuple[Target, ...] = ()
    unit: str = "rows"
    units_per_row: int = 1
    #: The seconds within which Stoker's first batch must come, and whether opening is a scan, timed apart.
    first_batch: float = 1.0
    scans: bool = False
    #: Multiplies the length of a peer's run, where batches are slow.
    stretch: float = 1.0
    #: Every run opens the data anew and starts with none of it in the page cache.
    cold: bool = False
    around: Callable[[Data], AbstractContextManager[Data]] = nullcontext


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    unit: str
    most: float | None = None


@dataclass(frozen=True)
class Study:
    name: str
    job: str
    measure: Callable[[Settings], list[Figure]]
