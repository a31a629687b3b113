"""A checkpoint must outlive an upgrade. The golden file holds states of version 1 and their next rows."""

import json
from pathlib import Path

import numpy as np
import pytest

import stoker
from tests.layouts import loader, numbered, rows

GOLDEN = Path(__file__).parent / "golden" / "states-v1.json"
BLOCKS = [9, 0, 14, 3, 11, 8, 20, 6, 13, 5]
WINDOWS = {"shuffle": True, "shuffle_window": 25}


def _drawn(row):
    return {"x": int(stoker.rng().bit_generator.random_raw() % 1000)}


CASES = {
    "in order": (numbered(BLOCKS), {}),
    "full shuffle": (numbered(BLOCKS, direct=True), {"shuffle": True, "seed": 7}),
    "large shuffle": (numbered([100_003], direct=True), {"shuffle": True}),
    "windows": (numbered(BLOCKS), WINDOWS),
    "default window": (numbered(BLOCKS, row_bytes=10_000_000), {"shuffle": True}),
    "fixed shares": (numbered(BLOCKS), {"shuffle": True, "fixed_shares": True}),
    "fixed direct shares": (numbered(BLOCKS, direct=True), {"shuffle": True, "fixed_shares": True}),
    "split": (numbered(BLOCKS).split(0.8, 0.2, seed=3)[0], WINDOWS),
    "concat": (stoker.concat([numbered(BLOCKS), numbered([9], direct=True)]), WINDOWS),
    "mix": (stoker.mix([numbered(BLOCKS), numbered([30], first=100)], [0.7, 0.3]), WINDOWS),
    "zip": (
        stoker.zip({"a": numbered([70]), "b": numbered(BLOCKS)}, aligned=False).rename({"b.x": "x"}),
        WINDOWS,
    ),
    "weights": (numbered(BLOCKS), {"weights": np.arange(89.0), "shuffle_window": 25}),
    "buckets": (numbered(BLOCKS), {"shuffle": True, "bucket_by": "x"}),
    "rng": (numbered(BLOCKS).map(_drawn), {}),
    "refill": (numbered(BLOCKS).map(lambda row: row if row["x"] % 4 else None), {"refill": True}),
}


def rows_after(name, state):
    data, options = CASES[name]
    resumed = loader(data, 4, rank=1, world_size=2, memory="4GiB", **options)
    resumed.load_state_dict(state)
    return rows(batch for batch, _ in zip(resumed, range(8), strict=False))


@pytest.mark.parametrize("name", CASES)
def test_a_stored_state_resumes_with_the_same_rows(name):
    golden = json.loads(GOLDEN.read_text())[name]
    assert rows_after(name, golden["state"]) == golden["rows"]
