"""A cache would keep one epoch's draws, so a step that draws before it gets a warning."""

import random
import time

import numpy as np
import pytest
import torch

import stoker
from tests.caching.checks import epoch, numbers

PLACES = pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "executor": "threads"}], ids=str
)
DRAWS = {
    "random": lambda: random.random(),
    "numpy": lambda: np.random.rand(),
    "torch": lambda: torch.rand(()),
}


@PLACES
@pytest.mark.parametrize("library", DRAWS)
def test_a_step_that_draws_before_a_cache_gets_a_warning(library, options):
    draw = DRAWS[library]

    def noisy(row):
        return {"x": draw()}

    data = numbers(200).map(lambda row: row).map(noisy).cache(key="v1")
    with pytest.warns(
        RuntimeWarning, match=rf"map\(noisy\) draws random numbers from {library}.*after cache"
    ):
        epoch(data, 50, **options)


@pytest.mark.filterwarnings("error:stoker")
@pytest.mark.parametrize("batch_size", [1, 4])
def test_a_torch_dataset_that_draws_gets_the_warning_even_where_warnings_are_errors(batch_size):
    class Noisy:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return torch.randn(2)

    with pytest.raises(RuntimeWarning, match=r"Noisy.__getitem__ draws"):
        epoch(stoker.from_dataset(Noisy()).cache(), batch_size, num_workers=1, on_error="skip")


@PLACES
@pytest.mark.filterwarnings("error:stoker")
def test_draws_after_the_cache_in_the_loop_or_for_a_models_first_weights_get_no_warning(options):
    class Embed:
        model = None

        def __call__(self, row):
            self.model = self.model or torch.nn.Linear(2, 2)
            time.sleep(0.002)
            return {"x": np.random.default_rng(row["n"]).random()}

    data = numbers(40).map(Embed()).cache().map(lambda row: {"x": row["x"] + random.random()})
    with stoker.Loader(data, 2, **{"num_workers": 0, **options}) as loader:
        for _ in loader:
            for _ in range(5):
                np.random.rand()
                time.sleep(0.001)
