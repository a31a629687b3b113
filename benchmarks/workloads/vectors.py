"""Embeddings in a Lance dataset."""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.data.folder import made
from benchmarks.harness.agreement import as_array, equal
from benchmarks.harness.page_cache import files_in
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
from benchmarks.workloads.wide import BATCH, RANK

WIDTH = 128
_LOOP = "frombuffer loop"


def dataset(settings: Settings) -> Data:
    rows = settings.rows(4_000_000, 100_000)
    label = f"{rows:,} generated vectors of {WIDTH} float32"
    return Data(made(settings, "vectors", _write, rows), rows, label, settings.cores)


def _write(folder: Path, rows: int) -> None:
    import lance
    import pyarrow as pa

    rng, schema = np.random.default_rng(0), pa.schema({"vector": pa.list_(pa.float32(), WIDTH)})
    sizes = (min(1 << 16, rows - start) for start in range(0, rows, 1 << 16))
    columns = (pa.FixedSizeListArray.from_arrays(rng.random(n * WIDTH, np.float32), WIDTH) for n in sizes)
    lance.write_dataset((pa.record_batch([column], schema) for column in columns), str(folder), schema)


def stoker_vectors(data: Data, shuffle: bool = True, **ranks):
    import stoker

    vectors = stoker.read_lance(data.path, columns=["vector", "_rowid"])
    return stoker.Loader(vectors, BATCH, shuffle=shuffle, **ranks)


def lance_loader(data: Data):
    from lance.torch.data import LanceDataset

    return LanceDataset(str(data.path), BATCH, columns=["vector"], with_row_id=True)


def frombuffer_loop(data: Data):
    import lance
    import torch

    vectors = lance.dataset(data.path)

    def view(array, dtype):
        buffer, offset = memoryview(array.buffers()[1]), array.offset * dtype.itemsize
        return torch.frombuffer(buffer, dtype=dtype, count=len(array), offset=offset)

    def epoch():
        for rows in vectors.to_batches(columns=["vector"], with_row_id=True, batch_size=BATCH):
            values = view(rows["vector"].flatten(), torch.float32)
            yield {"vector": values.view(-1, WIDTH), "_rowid": view(rows["_rowid"], torch.int64)}

    return Epochs(epoch)


def files_alone(data: Data):
    """Reads the data files into one reused buffer, on one core."""
    files, buffer = files_in(data.path / "data"), bytearray(2048 * WIDTH * 4)

    def epoch():
        for file in files:
            with open(file, "rb", buffering=0) as stream:
                while size := os.readv(stream.fileno(), [buffer]):
                    yield {"_rowid": range(size // (WIDTH * 4))}

    return Epochs(epoch)


def _checksums(batch: Batch) -> np.ndarray:
    return as_array(batch["vector"]).view(np.int32).sum(axis=1, dtype=np.int32)


def _contenders(shuffle: bool) -> tuple[Contender, ...]:
    imports = ("stoker", "lance")
    return (
        Contender("Stoker", partial(stoker_vectors, shuffle=shuffle), imports),
        Contender(RANK, partial(stoker_vectors, shuffle=shuffle, rank=0, world_size=4), imports, shares=4),
        peer(_LOOP, frombuffer_loop, "lance"),
    )


_CHECK = Check("_rowid", _checksums, equal, every=4)

WORKLOADS = (
    Workload(
        "vectors",
        "Lance; vectors with `_rowid`; batch 1,024; in order",
        dataset,
        (
            *_contenders(shuffle=False),
            peer("Lance's torch loader", lance_loader, "lance.torch.data"),
            limit("reading the files, on one core", files_alone),
        ),
        _CHECK,
        (Target(5, (_LOOP,)), Target(0.8, ("Stoker",), RANK)),
    ),
    Workload(
        "vectors-shuffled",
        "`vectors`, shuffled. The `frombuffer` loop still reads in order",
        dataset,
        _contenders(shuffle=True),
        _CHECK,
        (Target(1.5, (_LOOP,)), Target(0.8, ("Stoker",), RANK)),
    ),
)
