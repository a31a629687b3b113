"""Documents of tokens in Parquet, packed into rows of one length."""

from __future__ import annotations

from itertools import chain, pairwise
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
    peer,
)
from benchmarks.workloads.photo_jobs import torch_loader

LENGTH, BATCH, VOCABULARY, FILES = 2048, 32, 50_000, 16
#: Each token of a document is this far from the last, so that any stretch of a row can be checked.
_STRIDE = 7919


def _lengths(documents: int) -> np.ndarray:
    return np.random.default_rng(0).lognormal(6, 1, documents).astype(np.int64) + 1


def corpus(settings: Settings) -> Data:
    documents = settings.rows(160_000, 8000)
    tokens = int(_lengths(documents).sum())
    label = f"{documents:,} generated documents of log-normal length, {tokens / 1e6:.0f}M tokens"
    return Data(made(settings, "tokens", _write, documents), tokens // LENGTH, label, settings.cores)


def _write(folder: Path, documents: int) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    for index, lengths in enumerate(np.array_split(_lengths(documents), FILES)):
        starts = np.repeat(np.random.default_rng(index).integers(0, VOCABULARY, len(lengths)), lengths)
        tokens = ((starts + np.arange(len(starts)) * _STRIDE) % VOCABULARY + 1).astype(np.int32)
        column = pa.ListArray.from_arrays(np.append(0, np.cumsum(lengths)).astype(np.int32), tokens)
        pq.write_table(pa.table({"tokens": column}), folder / f"part-{index:02}.parquet", row_group_size=2000)


def _keyed(loader) -> Epochs:
    """Packers fill rows differently, so all rows share one key and are compared by their means."""
    zeros = np.zeros(BATCH, np.int64)
    return Epochs(lambda: ({**batch, "key": zeros[: len(batch["tokens"])]} for batch in loader))


def stoker_packed(data: Data):
    import stoker

    loader = stoker.Loader(stoker.read(data.path).pack_tokens("tokens", LENGTH), BATCH, shuffle=True)
    len(loader)
    return _keyed(loader)


def _concatenate_and_chunk(documents: dict) -> dict:
    tokens = list(chain.from_iterable(documents["tokens"]))
    return {"tokens": [tokens[at : at + LENGTH] for at in range(0, len(tokens) - LENGTH + 1, LENGTH)]}


def _stacked(rows: list[dict]) -> Batch:
    import torch

    return {"tokens": torch.from_numpy(np.array([row["tokens"] for row in rows], np.int32))}


def datasets_streaming(data: Data):
    import datasets

    stream = datasets.IterableDataset.from_parquet(files_in(data.path))
    stream = stream.map(_concatenate_and_chunk, batched=True).shuffle(seed=0, buffer_size=256)
    return _keyed(torch_loader(stream, BATCH, data, collate_fn=_stacked))


def grain_packing(data: Data):
    """A process for each core, each fed NumPy views, which is faster than Grain's own Parquet reader."""
    import grain
    import pyarrow.parquet as pq
    from torch.utils.data import IterableDataset, get_worker_info

    def batches(file):
        column = pq.read_table(file, use_threads=False)["tokens"].combine_chunks()
        offsets = column.offsets.to_numpy()
        # Grain refuses a document that is longer than a row.
        cuts = np.concatenate([np.arange(*bounds, LENGTH) for bounds in pairwise(offsets)])
        pieces = [{"tokens": piece} for piece in np.split(column.values.to_numpy(), cuts[1:])]
        source = grain.MapDataset.source(pieces).shuffle(0).to_iter_dataset(grain.ReadOptions(0, 0))
        bins = grain.experimental.FirstFitPackIterDataset(
            source, length_struct={"tokens": LENGTH}, num_packing_bins=256
        )
        return bins.batch(BATCH)

    class Share(IterableDataset):
        def __iter__(self):
            for file in files_in(data.path)[get_worker_info().id :: data.cores]:
                yield from batches(file)

    return _keyed(torch_loader(Share(), None, data, multiprocessing_context="fork"))


def _shares(batch: Batch) -> np.ndarray:
    """The share of a row that is not padding, and the share of its tokens that follow on the last."""
    tokens = as_array(batch["tokens"])
    filled = (tokens > 0).sum(axis=1)
    following = (np.diff(tokens) % VOCABULARY == _STRIDE).sum(axis=1)
    return np.column_stack([filled / LENGTH, following / np.maximum(filled, 1)])


def _as_full(ours: np.ndarray, theirs: np.ndarray) -> None:
    equal(ours[:, :1], theirs[:, :1], tolerance=0.08)
    equal(ours[:, 1:], theirs[:, 1:], tolerance=0.005)


WORKLOADS = (
    Workload(
        "tokens",
        "Parquet lists of tokens, packed to rows of 2,048; batch 32; shuffled",
        corpus,
        (
            Contender("Stoker", stoker_packed),
            peer("datasets, streaming", datasets_streaming, "datasets"),
            peer("Grain", grain_packing, "grain", "pyarrow.dataset"),
        ),
        Check("key", _shares, _as_full, every=8, unique=False, slack=0.02),
        (Target(10, ("datasets, streaming", "Grain")),),
        scans=True,
        stretch=1.5,
    ),
)
