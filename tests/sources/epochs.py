"""Checks the promises that hold for every dataset."""

import json

import numpy as np

import stoker


def epoch(data, batch_size=64, **options):
    """Returns each column of one epoch as a list of Python values."""
    with stoker.Loader(data, batch_size, output="numpy", **options) as loader:
        batches = list(loader)
    return {name: [row for batch in batches for row in _rows(batch[name])] for name in batches[0]}


def _rows(column):
    if isinstance(column, dict):
        return [dict(zip(column, row, strict=True)) for row in zip(*map(_rows, column.values()), strict=True)]
    return column.tolist() if isinstance(column, np.ndarray) else column


def check_shuffles_shards_and_resumes(data, key, expected, **options):
    """`expected` has the values of the column `key`, which are distinct, in stored order."""
    assert epoch(data)[key] == expected
    options |= {"shuffle": True, "output": "numpy"}
    shares = []
    for rank in range(3):
        with stoker.Loader(data, 7, rank=rank, world_size=3, **options) as loader:
            batches = iter(loader)
            share = _rows(next(batches)[key]) + _rows(next(batches)[key])
            state = json.loads(json.dumps(loader.state_dict()))
            rest = [row for batch in batches for row in _rows(batch[key])]
        with stoker.Loader(data, 7, rank=rank, world_size=3, **options) as resumed:
            resumed.load_state_dict(state)
            assert [row for batch in resumed for row in _rows(batch[key])] == rest
        shares += share + rest
    assert sorted(shares) == sorted(expected)
    assert shares != sorted(shares)
