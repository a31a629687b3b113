"""Thousands of Parquet files of a few rows each, as a job that writes often leaves them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.data.folder import made
from benchmarks.harness.page_cache import warm
from benchmarks.harness.process import Failure, apart
from benchmarks.harness.turns import clock, load
from benchmarks.harness.workload import Batch, Epochs, Figure, Settings, Study
from benchmarks.workloads.wide import BATCH

FILES, ROWS = 5_000, 100
#: Stoker may take this many times as long as the plain loop.
_MOST = 1.5


def _write(folder: Path, files: int) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    for number in range(files):
        rng, ids = np.random.default_rng(number), np.arange(number * ROWS, (number + 1) * ROWS)
        columns = {"id": ids, "label": rng.integers(0, 10, ROWS), "name": [f"item {n}" for n in ids]}
        columns |= {f"f{index}": rng.standard_normal(ROWS, np.float32) for index in range(8)}
        pq.write_table(pa.table(columns), folder / f"part-{number:05}.parquet")


def _stoker(folder: Path) -> Iterable[Batch]:
    import stoker

    return stoker.Loader(stoker.read_parquet(folder), BATCH)


def _plain_loop(folder: Path) -> Iterable[Batch]:
    """Each file is a batch. pyarrow's threads would only slow such small reads."""
    import pyarrow.parquet as pq
    import torch

    def epoch():
        for path in sorted(folder.glob("*.parquet")):
            table = pq.ParquetFile(path, pre_buffer=False).read(use_threads=False)
            yield {
                name: column.to_pylist() if name == "name" else torch.from_numpy(column.to_numpy())
                for name, column in zip(table.column_names, table.columns, strict=True)
            }

    return Epochs(epoch)


def _two_epochs(open_data: Callable[[Path], Iterable[Batch]], folder: Path) -> tuple[float, float, tuple]:
    """Returns the seconds of opening with the first epoch, those of the second, and what the rows held."""
    load(("torch", "pandas", "pyarrow.parquet", "stoker"))
    started = clock()
    batches = open_data(folder)
    kept = [(batch["id"], batch["f7"], batch["name"]) for batch in batches]
    first = clock() - started
    for _ in batches:
        pass
    later = clock() - started - first
    ids, values, names = zip(*kept, strict=True)
    numbers = (np.concatenate(column).tobytes() for column in (ids, values))
    return first, later, (*numbers, "".join(name for some in names for name in some))


def measure(settings: Settings) -> list[Figure]:
    folder = made(settings, "small-files", _write, settings.rows(FILES, 20))
    warm(folder)
    runs = [
        [apart(settings.work, _two_epochs, open_data, folder) for open_data in (_stoker, _plain_loop)]
        for _ in range(settings.runs)
    ]
    if any(ours[-1] != theirs[-1] for ours, theirs in runs):
        raise Failure("Stoker's rows differ from the plain loop's")
    figures = []
    for at, name in enumerate(("Opening and the first epoch", "A later epoch")):
        ours, theirs = (median(run[side][at] for run in runs) for side in (0, 1))
        figures += [
            Figure(f"{name}: Stoker", ours, "s"),
            Figure(f"{name}: a plain pyarrow loop", theirs, "s"),
            Figure(f"{name}: Stoker's time, against the loop's", ours / theirs, "x", _MOST),
        ]
    return figures


STUDY = Study(
    "small-files",
    f"{FILES:,} Parquet files of {ROWS} rows, with 10 columns of numbers and one of text",
    measure,
)
