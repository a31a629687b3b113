"""`stoker.DataLoader` against torch's, on datasets that run as written."""

import inspect
import pickle
import subprocess
import sys
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch.utils import data

import stoker

Pair = namedtuple("Pair", "x name")
ROWS = {
    "tuples": [(torch.full((2,), i), i, float(i)) for i in range(11)],
    "named tuples": [Pair(np.float32(i), str(i)) for i in range(11)],
    "dicts": [{"x": np.arange(3) + i, "more": {"text": f"row {i}"}} for i in range(11)],
    "strings": [f"row {i}" for i in range(11)],
}


class Batched(data.Dataset):
    def __len__(self):
        return 9

    def __getitems__(self, indices):
        worker = data.get_worker_info()
        return [(i, len(indices), worker.id, worker.dataset.mark, torch.rand(())) for i in indices]


def mark_worker(worker):
    data.get_worker_info().dataset.mark = 10 + worker


def two_epochs(kind, dataset, **options):
    torch.manual_seed(3)
    loader = kind(dataset, **options)
    return repr([len(loader), list(loader), list(loader), torch.rand(())])


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 4, "shuffle": True},
        {"batch_size": 4, "drop_last": True, "collate_fn": tuple},
        {"batch_size": None, "sampler": [3, 1, 1]},
        {"batch_sampler": [[0], [5, 2, 7]]},
    ],
)
def test_batches_are_exactly_torchs(rows, options):
    ours, theirs = (two_epochs(kind, ROWS[rows], **options) for kind in (stoker.DataLoader, data.DataLoader))
    assert ours == theirs


def test_workers_have_torchs_info_seeds_and_batched_fetching():
    options = {"batch_size": 4, "shuffle": True, "num_workers": 2, "worker_init_fn": mark_worker}
    ours, theirs = (two_epochs(kind, Batched(), **options) for kind in (stoker.DataLoader, data.DataLoader))
    assert ours == theirs


def test_it_takes_all_of_torchs_arguments_in_torchs_order():
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(kind.__init__).parameters.values()]
        for kind in (stoker.DataLoader, data.DataLoader)
    )
    assert ours[: len(theirs)] == theirs
    assert isinstance(stoker.DataLoader[int]([1]), data.DataLoader)


def test_it_can_be_pickled_while_its_workers_persist():
    loader = stoker.DataLoader(range(5), 2, num_workers=1, persistent_workers=True, native=False)
    batches = [batch.tolist() for batch in loader]
    twin = pickle.loads(pickle.dumps(loader))
    assert [batch.tolist() for batch in twin] == batches == [[0, 1], [2, 3], [4]]
    assert twin.native is False


class Stream(data.IterableDataset):
    def __len__(self):
        return 7

    def __iter__(self):
        worker = data.get_worker_info()
        rows = range(worker.id, 7, worker.num_workers) if worker else range(7)
        return ((row, torch.rand(())) for row in rows)


@pytest.mark.parametrize(
    "options", [{"batch_size": None}, {"batch_size": 2, "num_workers": 2, "drop_last": True}]
)
def test_an_iterable_dataset_gives_exactly_torchs_batches(options):
    assert two_epochs(stoker.DataLoader, Stream(), **options) == two_epochs(
        data.DataLoader, Stream(), **options
    )
    with pytest.raises(ValueError, match="IterableDataset: expected unspecified shuffle"):
        stoker.DataLoader(Stream(), shuffle=True)


def test_a_stoker_dataset_is_refused_with_the_way_forward():
    with pytest.raises(stoker.ConfigError, match=r"Use stoker\.Loader"):
        stoker.DataLoader(stoker.from_table({"a": [1]}))


def test_importing_stoker_does_not_import_torch():
    code = (
        "import stoker, sys; print('torch' in sys.modules, 'DataLoader' in dir(stoker), hasattr(stoker, 'x'))"
    )
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert printed.split() == ["False", "True", "False"]
