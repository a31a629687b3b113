"""Embeds each row exactly once, on any number of ranks, and writes one Parquet file for each rank.

    torchrun --nproc-per-node 2 examples/embeddings.py /tmp/embeddings

It also runs with plain `python`. The ranks never wait for each other, so they need no process group.
"""

import os
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import stoker

WIDTH = 4
SCHEMA = pa.schema({"row": pa.int64(), "embedding": pa.list_(pa.float32(), WIDTH)})


def embed(data, model, path):
    # Without equal steps, no row repeats or stands in to keep the ranks together.
    loader = stoker.Loader(data.with_row_index(), 100, equal_steps=False)
    with pq.ParquetWriter(path, SCHEMA) as writer, torch.inference_mode():
        for batch in loader:
            vectors = pa.FixedSizeListArray.from_arrays(model(batch["x"]).numpy().ravel(), WIDTH)
            writer.write_table(pa.table([batch["row"].numpy(), vectors], schema=SCHEMA))
    print(f"{path}: {loader.report().rows} rows in {len(loader)} steps")


if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "embeddings")
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    features = stoker.from_table({"x": np.random.default_rng(0).normal(size=(1001, 16)).astype(np.float32)})
    embed(features, torch.nn.Linear(16, WIDTH), folder / f"part-{os.environ.get('RANK', 0)}.parquet")
