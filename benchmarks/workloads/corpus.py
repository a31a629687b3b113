"""Compressed text to shuffled rows of tokens, with nothing prepared beforehand."""

from __future__ import annotations

import json
import os
import sys
from functools import partial
from itertools import chain

import numpy as np

from benchmarks.data import sources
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
from benchmarks.workloads.photo_jobs import torch_loader

LENGTH, BATCH, EOS = 2048, 32, 50256
#: Without gigatoken an epoch would take most of a minute, so that contender reads one of this many shares.
_SHARES = 4
_ALONE, _WITHOUT = "tokenizers alone", "Stoker, without gigatoken"


def corpus(settings: Settings) -> Data:
    folder, counts = sources.corpus(settings)
    label = (
        f"{counts['documents']:,} distinct source files of the installed packages, "
        f"{counts['bytes'] / 1e6:.0f} MB, {counts['tokens'] / 1e6:.0f}M tokens"
    )
    return Data(folder, counts["tokens"] // LENGTH, label, settings.cores)


def _files(data: Data) -> list[str]:
    return sorted(map(str, data.path.glob("*.zst")))


def _keyed(batches):
    """Contenders cut rows in different places, so all rows share one key and are compared by their means."""
    return ({**batch, "key": np.zeros(len(batch["input_ids"]), np.int64)} for batch in batches)


def packed_rows(files, tokenizer):
    import stoker

    documents = stoker.stream(files).tokenize(tokenizer, eos=EOS)
    return documents.pack_tokens("input_ids", LENGTH, method="concat", style="transformers")


def stoker_stream(data: Data, shares: int = 1):
    import stoker

    rows = packed_rows(_files(data)[::shares], sources.gpt2(data.path))
    loader = stoker.Loader(rows, BATCH, shuffle=True)
    accelerator = rows._node.child.child.step._accelerator

    def batches():
        # A long run never meets a text twice, so gigatoken must not remember the words of the last epoch.
        accelerator._idle.clear()
        return _keyed(loader)

    return Epochs(batches)


def stoker_without_gigatoken(data: Data):
    sys.modules["gigatoken"] = None
    return stoker_stream(data, _SHARES)


def tokenizers_alone(data: Data):
    """Texts that are already in memory, on all cores, with the ids left inside the library."""
    import pyarrow as pa

    tokenizer, texts = sources.gpt2(data.path), []
    for file in _files(data)[::_SHARES]:
        texts += [json.loads(line)["text"] for line in pa.input_stream(file).read().splitlines()]

    def batches():
        tokens = 0
        for first in range(0, len(texts), 128):
            encoded = tokenizer.encode_batch_fast(texts[first : first + 128], add_special_tokens=False)
            rows, tokens = divmod(tokens + sum(map(len, encoded)) + len(encoded), LENGTH)
            yield {"key": range(rows)}

    return Epochs(batches)


def datasets_streaming(data: Data):
    import datasets
    import torch

    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    tokenizer = sources.gpt2(data.path)

    def rows(documents: dict) -> dict:
        ids = chain.from_iterable([*one.ids, EOS] for one in tokenizer.encode_batch_fast(documents["text"]))
        tokens = np.fromiter(ids, np.int64)
        return {"input_ids": list(tokens[: len(tokens) // LENGTH * LENGTH].reshape(-1, LENGTH))}

    def stacked(rows: list[dict]) -> Batch:
        return {"input_ids": torch.from_numpy(np.stack([row["input_ids"] for row in rows]))}

    stream = datasets.IterableDataset.from_json(_files(data))
    stream = stream.map(rows, batched=True, batch_size=64, remove_columns=["text"])
    stream = stream.shuffle(seed=0, buffer_size=128)
    loader = torch_loader(stream, BATCH, data, collate_fn=stacked, multiprocessing_context="fork")
    return Epochs(lambda: _keyed(loader))


def zephon_pipeline(data: Data):
    from transformers import PreTrainedTokenizerFast
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import MixtureSpec, StaticMixtureWorkSource

    tokenizer = PreTrainedTokenizerFast(tokenizer_object=sources.gpt2(data.path), eos_token="<|endoftext|>")
    dataset = Dataset.from_path("text", str(data.path))

    def batches():
        source = StaticMixtureWorkSource(
            [dataset], MixtureSpec({"text": 1.0}), 1024, shuffle_within_shard=True
        )
        tokens = Pipeline(source).tokenize(
            tokenizer, field="text", add_attention_mask=False, special_tokens="eos", parallelism=data.cores
        )
        for batch in tokens.pack_flat(LENGTH, algorithm="wrap").batch(BATCH):
            yield {"input_ids": batch.to_training()["input_ids"]}

    return Epochs(lambda: _keyed(batches()))


def _shares(batch: Batch) -> np.ndarray:
    """The shares of a row that are line ends, and that are whole words or parts of words."""
    tokens = as_array(batch["input_ids"])
    return np.column_stack([(tokens == 198).mean(axis=1), (tokens > 255).mean(axis=1)])


WORKLOADS = (
    Workload(
        "corpus",
        "`.jsonl.zst` to rows of 2,048 GPT-2 tokens; batch 32; shuffled",
        corpus,
        (
            Contender("Stoker", stoker_stream, ("stoker", "tokenizers", "gigatoken", "awkward")),
            Contender(_WITHOUT, stoker_without_gigatoken, ("stoker", "tokenizers"), shares=_SHARES),
            limit(_ALONE, tokenizers_alone, "tokenizers"),
            peer("datasets, streaming", datasets_streaming, "datasets", "tokenizers", "zstandard"),
            peer("Zephon", zephon_pipeline, "zephon", "transformers"),
        ),
        Check("key", _shares, partial(equal, tolerance=0.03), every=4, batches=24, unique=False, slack=0.05),
        (Target(10, (_ALONE,)), Target(0.9, (_ALONE,), _WITHOUT)),
        unit="tokens",
        units_per_row=LENGTH,
        first_batch=3.0,
        stretch=2.0,
    ),
)
