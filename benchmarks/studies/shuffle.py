"""How well each format's sorted files are mixed, beside the streaming shuffles of other loaders."""

from __future__ import annotations

import contextlib
import io
import itertools
import os
import tarfile
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from benchmarks.data.packages import petastorm_packages
from benchmarks.harness.process import Process, apart
from benchmarks.harness.workload import Figure, Settings, Study

BATCH, CLASSES, BUFFER, PEER_BATCHES = 1000, 10, 1 << 20, 1000
WORLD_SIZES = (1, 32)


def _table(rows: int):
    import pyarrow as pa

    random = np.random.default_rng(0)
    features = {f"f{n}": random.random(rows, np.float32) for n in range(20)}
    return pa.table({**features, "label": np.arange(rows) * CLASSES // rows})


def _parquet(folder: Path, rows: int, group: int | None) -> None:
    import pyarrow.parquet as pq

    pq.write_table(_table(rows), folder / "a.parquet", group)


def _arrow(folder: Path, rows: int, compression: str, batch: int | None) -> None:
    from pyarrow import feather

    feather.write_feather(_table(rows), folder / "a.arrow", compression, chunksize=batch)


def _lance(folder: Path, rows: int, fragment: int) -> None:
    import lance

    lance.write_dataset(_table(rows), folder, max_rows_per_file=fragment)


def _csv(folder: Path, rows: int, files: int) -> None:
    from pyarrow import csv

    table = _table(rows)
    for file in range(files):
        csv.write_csv(table.slice(rows * file // files, -(-rows // files)), folder / f"{file:03}.csv")


def _tar(folder: Path, rows: int, files: int) -> None:
    for file in range(files):
        with tarfile.open(folder / f"{file:03}.tar", "w", format=tarfile.USTAR_FORMAT) as shard:
            for row in range(rows * file // files, rows * (file + 1) // files):
                for suffix, data in (("bin", bytes(8000)), ("cls", b"%d" % (row * CLASSES // rows))):
                    member = tarfile.TarInfo(f"{row:07}.{suffix}")
                    member.size = len(data)
                    shard.addfile(member, io.BytesIO(data))


#: Each kind of data: its usual rows, and what writes them.
DATA: dict[str, tuple[int, Callable[..., None]]] = {
    "Parquet, pyarrow's default row groups": (10_000_000, partial(_parquet, group=None)),
    "Parquet, row groups of 10,000": (10_000_000, partial(_parquet, group=10_000)),
    "Arrow, one uncompressed batch": (5_000_000, partial(_arrow, compression="uncompressed", batch=10**8)),
    "Arrow, LZ4 in batches of 10,000": (5_000_000, partial(_arrow, compression="lz4", batch=10_000)),
    "Arrow, LZ4 in pyarrow's default batches": (5_000_000, partial(_arrow, compression="lz4", batch=None)),
    "Lance, one fragment": (5_000_000, partial(_lance, fragment=10**8)),
    "Lance, fragments of 20,000": (5_000_000, partial(_lance, fragment=20_000)),
    "CSV, one file": (4_000_000, partial(_csv, files=1)),
    "CSV, 400 files": (4_000_000, partial(_csv, files=400)),
    "tar, one shard": (100_000, partial(_tar, files=1)),
    "tar, 400 shards": (100_000, partial(_tar, files=400)),
}


def _variance(batches: Iterable) -> float:
    labels = (np.asarray(batch) for batch in batches)
    counts = np.array([np.bincount(one, minlength=CLASSES) for one in labels if len(one) == BATCH])
    if not len(counts):
        raise AssertionError("the loader gave no full batch")
    return float(((counts - BATCH / CLASSES) ** 2).mean() / (BATCH / CLASSES * (1 - 1 / CLASSES)))


def _stoker(folder: Path) -> list[float]:
    import stoker

    data = stoker.read(folder)
    # The order follows from all the columns of the data, and leaving some out only saves time.
    data = data.select(label := "label" if "label" in data.columns else "cls")

    def labels(world_size):
        for rank in range(0, world_size, 8):
            loader = stoker.Loader(
                data, BATCH, shuffle=True, output="numpy", rank=rank, world_size=world_size
            )
            yield from (batch[label] for batch in loader)

    return [_variance(labels(world_size)) for world_size in WORLD_SIZES]


def _datasets(folder: Path) -> list[float]:
    from datasets import load_dataset
    from datasets.distributed import split_dataset_by_node

    files = str(folder / "a.parquet")
    stream = load_dataset("parquet", data_files=files, split="train", streaming=True, columns=["label"])
    stream = stream.reshard().shuffle(seed=0, buffer_size=BUFFER, max_buffer_input_shards=64)
    shares = (split_dataset_by_node(stream, 0, size) if size > 1 else stream for size in WORLD_SIZES)
    return [_variance(b["label"] for b in itertools.islice(one.iter(BATCH), PEER_BATCHES)) for one in shares]


def _petastorm(folder: Path) -> list[float]:
    """It gives each rank whole row groups, so it refuses more ranks than there are of those."""
    import pyarrow.parquet as pq
    from petastorm import make_batch_reader
    from petastorm.pytorch import BatchedDataLoader

    found, groups = [], pq.read_metadata(folder / "a.parquet").num_row_groups
    for size in (size for size in WORLD_SIZES if size <= groups):
        reader = make_batch_reader(folder.as_uri(), ["label"], seed=1, cur_shard=0, shard_count=size)
        with BatchedDataLoader(reader, BATCH, shuffling_queue_capacity=BUFFER) as loader:
            found.append(_variance(batch["label"] for batch in itertools.islice(loader, PEER_BATCHES)))
    return found


def _times_read(folder: Path, rows: int) -> list[float]:
    """Returns how often a mix of 50 files, each of one row group, reads them: in order, and shuffled."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    import stoker

    values = np.random.default_rng(0).random(rows * 256, np.float32)
    pq.write_table(pa.table({"x": pa.FixedSizeListArray.from_arrays(values, 256)}), folder / "0.parquet")
    for file in range(1, 50):
        os.link(folder / "0.parquet", folder / f"{file}.parquet")
    data, found = stoker.mix([stoker.read(path) for path in folder.iterdir()], [1] * 50), []
    for shuffle in (False, True):
        before = psutil.Process().io_counters().read_chars
        with stoker.Loader(data, BATCH, shuffle=shuffle, output="numpy") as loader:
            sum(1 for _ in loader)
        found.append(
            (psutil.Process().io_counters().read_chars - before) / 50 / (folder / "0.parquet").stat().st_size
        )
    return found


def measure(settings: Settings) -> list[Figure]:
    figures = []

    def add(name: str, loader: str, variances: list[float], most: float | None = None) -> None:
        for size, variance in zip(WORLD_SIZES, variances, strict=False):
            ranks = "1 rank" if size == 1 else f"{size} ranks"
            figures.append(Figure(f"{name}: {loader}, {ranks}", variance, "x", most if size == 1 else None))

    for name, (rows, write) in DATA.items():
        with tempfile.TemporaryDirectory(dir=settings.work) as scratch:
            apart(settings.work, write, folder := Path(scratch), settings.rows(rows, 64_000))
            is_parquet = name.startswith("Parquet")
            add(name, "Stoker", apart(settings.work, _stoker, folder), 1.5 if is_parquet else None)
            if is_parquet:
                add(name, "datasets", apart(settings.work, _datasets, folder))
                with contextlib.closing(Process(settings.work, petastorm_packages(settings))) as process:
                    add(name, "Petastorm", process.turn(_petastorm, folder))
    with tempfile.TemporaryDirectory(dir=settings.work) as scratch:
        times = apart(settings.work, _times_read, Path(scratch), settings.rows(32_768))
    for order, value in zip(("in order", "shuffled"), times, strict=True):
        figures.append(Figure(f"Bytes that a mix of 50 row groups of 32 MiB reads, {order}", value, "x", 1.5))
    return figures


STUDY = Study(
    "shuffle",
    "Data sorted into 10 classes; the variance of class counts at batch 1,000, against a perfect shuffle's",
    measure,
)
