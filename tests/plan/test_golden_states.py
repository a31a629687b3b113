"""A checkpoint must outlive an upgrade. The golden files hold states and the rows that follow them."""

import json
from pathlib import Path

import numpy as np
import pytest

import stoker
from tests.layouts import loader, numbered, rows
from tests.plan import large_orders

GOLDEN = Path(__file__).parent / "golden" / "states-v1.json"
LARGE = {n: json.loads(GOLDEN.with_name(f"large-v{n}.json").read_text()) for n in (1, 2)}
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


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    large_orders.write(folder := tmp_path_factory.mktemp("large"))
    return large_orders.cases(folder)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", LARGE[1])
def test_a_state_of_a_large_shuffle_finishes_its_epoch_in_the_order_of_its_version(large, name, version):
    golden, resumed = LARGE[version][name], large_orders.loader_of(*large[name])
    assert golden["state"]["version"] == version
    assert LARGE[1][name]["rest"] != LARGE[2][name]["rest"]
    resumed.load_state_dict(golden["state"])
    first = next(iter(resumed))
    again = large_orders.loader_of(*large[name])
    again.load_state_dict(json.loads(json.dumps(resumed.state_dict())))
    assert large_orders.digest([first, *again]) == golden["rest"]


@pytest.mark.parametrize("workers", [0, 2])
def test_the_epoch_after_one_of_version_1_has_the_current_order(large, workers):
    data, options = large["stripes"]
    old, new = (stoker.Loader(data, 1000, shuffle=True, num_workers=workers, **options) for _ in range(2))
    old.load_state_dict(LARGE[1]["stripes"]["state"])
    assert sum(len(batch["x"]) for batch in old) == len(data) - 3000
    new.set_epoch(2)
    assert large_orders.digest(old) == large_orders.digest(new)
    assert old.state_dict() == new.state_dict()
