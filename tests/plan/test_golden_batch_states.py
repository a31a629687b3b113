"""The golden file holds states with the options that say what goes in a batch, and their next batches."""

import json
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pytest

import stoker
from tests.layouts import batches, loader
from tests.plan.test_batch_options import TOKENS, labelled

GOLDEN = Path(__file__).parent / "golden" / "states-v2-batches.json"
BLOCKS = [9, 0, 14, 3, 11, 8, 20, 6, 13, 5]
WINDOWS = {"shuffle": True, "shuffle_window": 25}


def _order(epoch):
    return (np.arange(100) * 7 + epoch) % 89


CASES = {
    "groups": (labelled(BLOCKS), {"group_by": "g", **WINDOWS}),
    "direct groups": (labelled(BLOCKS, direct=True), {"group_by": "g", "shuffle": True, "drop_last": True}),
    "sorted groups": (labelled(BLOCKS), {"group_by": "g", "bucket_by": "n", **WINDOWS}),
    "mixed groups": (
        stoker.mix([labelled(BLOCKS), labelled([30], first=100)], [2, 1]),
        {"group_by": "g", **WINDOWS},
    ),
    "refilled groups": (
        labelled(BLOCKS, bad=range(0, 89, 9)),
        {"group_by": "g", "refill": True, "on_error": "skip"},
    ),
    "tokens": (labelled(BLOCKS), {**TOKENS, **WINDOWS}),
    "order": (labelled(BLOCKS), {"order": _order}),
    "order in groups": (labelled(BLOCKS), {"order": _order, "group_by": "g"}),
    "steps": (labelled(BLOCKS), {"steps": 20, **WINDOWS}),
    "steps of tokens": (labelled(BLOCKS), {"steps": 20, **TOKENS, **WINDOWS}),
    "unequal steps": (labelled(BLOCKS), {"equal_steps": False, **WINDOWS}),
}


def state_of(name):
    data, options = CASES[name]
    saved = loader(data, 3, rank=0, world_size=3, **options)
    saved.set_epoch(2)
    batches(islice(saved, 3))
    return saved.state_dict()


def batches_after(name, state):
    data, options = CASES[name]
    resumed = loader(data, 4, rank=1, world_size=2, **options)
    resumed.load_state_dict(state)
    return batches(islice(chain(resumed, resumed), 14))


@pytest.mark.parametrize("name", CASES)
def test_a_stored_state_resumes_with_the_same_batches(name):
    golden = json.loads(GOLDEN.read_text())[name]
    assert state_of(name) == golden["state"]
    assert batches_after(name, golden["state"]) == golden["batches"]
