"""Shuffles of real files whose order differs between versions 1 and 2 of the state. Never change one."""

import hashlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import stoker


def write(folder):
    """The pages are laid out by rows, so that they do not follow a writer's defaults."""
    table = pa.table({"x": np.arange(1_200_000)})
    options = {"use_dictionary": False, "data_page_size": 1, "write_batch_size": 10_000}
    pq.write_table(table, folder / "large.parquet", 400_000, **options)
    np.save(folder / "x.npy", np.arange(1_200_000))


def cases(folder):
    large = stoker.read_parquet(folder / "large.parquet")
    array = stoker.read_numpy(folder / "x.npy").rename({"array": "x"})
    small = stoker.from_table({"x": -np.arange(20_000)})
    windows = {"shuffle_window": 200_000}
    return {
        "fits a window": (large, {}),
        "stripes": (large, windows),
        "ranges": (array, windows),
        "fixed shares": (large.take(100_000), {"fixed_shares": True}),
        "mix": (stoker.mix([large, array], [2, 1], length=500_000), windows),
        "short mix": (stoker.mix([large, small], [1, 1]), windows),
        "zip": (stoker.zip({"a": large, "b": small}, aligned=False).rename({"a.x": "x"}), windows),
    }


def loader_of(data, options, world_size=2):
    place = {"rank": 1, "world_size": world_size}
    return stoker.Loader(data, 1000, shuffle=True, output="numpy", num_workers=0, **place, **options)


def digest(batches):
    return hashlib.sha256(np.concatenate([batch["x"] for batch in batches]).tobytes()).hexdigest()[:16]


def recorded(folder):
    """Returns what a golden file holds: a state early in epoch 1, and a digest of the rest of that epoch."""
    write(folder)
    found = {}
    for name, (data, options) in cases(folder).items():
        first, resumed = loader_of(data, options, 3), loader_of(data, options)
        first.set_epoch(1)
        next(iter(first))
        resumed.load_state_dict(state := first.state_dict())
        found[name] = {"state": state, "rest": digest(resumed)}
    return found
