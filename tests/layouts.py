"""Datasets with any block layout, and ways to read what a loader gives."""

import numpy as np
import pyarrow as pa
from hypothesis import strategies as st

import stoker
from stoker.dataset import dataset_of
from stoker.protocols.source import Source, Stored


class Numbered(Source):
    """Column x counts up from `first`. It logs its reads, and checks that they keep to the protocol."""

    def __init__(self, blocks, direct=False, first=0, bad=(), row_bytes=16):
        self.blocks = np.array([sum(blocks)] if direct else blocks, np.int64)
        self.direct, self.first, self.bad, self.row_bytes = direct, first, set(bad), row_bytes
        self.name, self.fingerprint = "numbered", f"{first}+{sum(blocks)}"
        self.schema = pa.schema({"x": pa.int64(), "text": pa.string()})
        self.reads = []

    def read(self, block, rows, columns):
        assert len(rows)
        assert 0 <= rows.min() <= rows.max() < self.blocks[block]
        assert self.direct or np.all(np.diff(rows) > 0)
        self.reads.append((block, len(rows), tuple(columns)))
        x = self.first + self.blocks[:block].sum() + rows
        stored = {"x": pa.array(x), "text": pa.array(list(map(str, x)))}
        faults = {at: OSError("unreadable") for at, value in enumerate(x.tolist()) if value in self.bad}
        return Stored({name: stored[name] for name in columns}, faults)

    def place(self, row):
        return f"numbered, row {row}"

    def cache_key(self):
        return self.fingerprint


def numbered(blocks, **options):
    return dataset_of(Numbered(blocks, **options))


block_layouts = st.lists(st.integers(0, 25), min_size=1, max_size=12).filter(sum)


def loader(dataset, batch_size, **options):
    return stoker.Loader(dataset, batch_size, **{"output": "numpy", "num_workers": 0, **options})


def batches(source, column="x"):
    return [batch[column].tolist() for batch in source]


def rows(source, column="x"):
    return [row for batch in batches(source, column) for row in batch]


def ranks(dataset, batch_size, world_size, **options):
    return [loader(dataset, batch_size, rank=r, world_size=world_size, **options) for r in range(world_size)]
