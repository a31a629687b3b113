"""A Parquet table of a hundred columns, delivered as a tensor per column."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.data.folder import made
from benchmarks.data.packages import petastorm_packages
from benchmarks.harness.agreement import as_array, equal
from benchmarks.harness.workload import (
    Batch,
    Check,
    Contender,
    Data,
    Epochs,
    Settings,
    Target,
    Workload,
    limit,
    peer,
)

BATCH, GROUP = 1024, 50_000
RANK = "Stoker, one rank of four"


def table(settings: Settings) -> Data:
    rows = settings.rows(2_000_000, 4 * GROUP)
    label = f"{rows:,} generated rows in groups of {GROUP:,}: 60 float32, 38 int64, 2 lists of 16 floats"
    return Data(made(settings, "wide", _write, rows), rows, label, settings.cores)


def _write(folder: Path, rows: int) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def group(start):
        rng, size = np.random.default_rng(start), min(GROUP, rows - start)
        columns = {f"f{index}": rng.standard_normal(size, np.float32) for index in range(60)}
        columns["id"] = np.arange(start, start + size)
        columns |= {f"i{index}": rng.integers(0, 1000, size) for index in range(37)}
        for name in ("a0", "a1"):
            offsets = np.arange(size + 1, dtype=np.int32) * 16
            columns[name] = pa.ListArray.from_arrays(offsets, rng.standard_normal(size * 16, np.float32))
        return pa.table(columns)

    with pq.ParquetWriter(folder / "wide.parquet", group(0).schema) as writer:
        for start in range(0, rows, GROUP):
            writer.write_table(group(start))


def stoker_table(data: Data, shuffle: bool = True, **ranks):
    import stoker

    return stoker.Loader(stoker.read(data.path), BATCH, shuffle=shuffle, **ranks)


def sketch(data: Data, shuffle: bool):
    """Reads a row group, permutes it, converts each column once, and slices."""
    import pyarrow as pa
    import pyarrow.parquet as pq
    import torch

    file, rng = pq.ParquetFile(data.path / "wide.parquet"), np.random.default_rng(0)

    def tensor(column):
        array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        if pa.types.is_list(array.type):
            return torch.from_numpy(array.flatten().to_numpy().reshape(len(array), -1))
        return torch.from_numpy(array.to_numpy())

    def epoch():
        for index in rng.permutation(file.num_row_groups) if shuffle else range(file.num_row_groups):
            group = file.read_row_group(index)
            if shuffle:
                group = group.take(rng.permutation(len(group)))
            tensors = {name: tensor(group[name]) for name in group.column_names}
            for start in range(0, len(group), BATCH):
                yield {name: column[start : start + BATCH] for name, column in tensors.items()}

    return Epochs(epoch)


def petastorm(data: Data, shuffle: bool):
    from petastorm import make_batch_reader
    from petastorm.pytorch import BatchedDataLoader

    def epoch():
        reader = make_batch_reader(
            data.path.as_uri(), workers_count=data.cores, shuffle_row_groups=shuffle, results_queue_size=4
        )
        with BatchedDataLoader(reader, BATCH, shuffling_queue_capacity=GROUP if shuffle else 0) as loader:
            yield from loader

    return Epochs(epoch)


def pyarrow_alone(data: Data):
    """A row group for each core at a time, which is faster than pyarrow's own threads over columns."""
    import pyarrow.parquet as pq

    path, pool = data.path / "wide.parquet", ThreadPoolExecutor(data.cores)
    metadata = pq.read_metadata(path)

    def decode(index):
        with pq.ParquetFile(path, metadata=metadata) as file:
            return {"id": range(len(file.read_row_group(index, use_threads=False)))}

    return Epochs(lambda: pool.map(decode, range(metadata.num_row_groups)))


def _checksums(batch: Batch) -> np.ndarray:
    """The bits of all of a row's values, weighted by their place."""
    arrays = [as_array(batch[name]) for name in sorted(batch)]
    cells = np.column_stack([a.view(np.int32) if a.dtype == np.float32 else a for a in arrays])
    return cells @ np.arange(1, cells.shape[1] + 1)


def _contenders(shuffle: bool) -> tuple[Contender, ...]:
    open_petastorm = partial(petastorm, shuffle=shuffle)
    return (
        Contender("Stoker", partial(stoker_table, shuffle=shuffle)),
        Contender(RANK, partial(stoker_table, shuffle=shuffle, rank=0, world_size=4), shares=4),
        peer("hand-written loop", partial(sketch, shuffle=shuffle), "pyarrow.parquet", "pandas"),
        Contender("Petastorm", open_petastorm, ("petastorm.pytorch",), "peer", 1, petastorm_packages),
    )


_CHECK = Check("id", _checksums, equal, every=5)
_DECODING = "pyarrow's decoding alone"

WORKLOADS = (
    Workload(
        "wide",
        "Parquet of 100 columns; a tensor per column; batch 1,024; in order",
        table,
        _contenders(shuffle=False),
        _CHECK,
        (Target(1.3, ("hand-written loop",)), Target(0.8, ("Stoker",), RANK)),
    ),
    Workload(
        "wide-shuffled",
        "`wide`, shuffled. The hand-written loop shuffles only within one row group",
        table,
        (*_contenders(shuffle=True), limit(_DECODING, pyarrow_alone)),
        _CHECK,
        (
            Target(1.3, ("hand-written loop",)),
            Target(12, ("Petastorm",)),
            Target(0.8, ("Stoker",), RANK),
            Target(0.65, (_DECODING,), aim=True),
        ),
    ),
)
