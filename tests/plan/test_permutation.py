import numpy as np
import pytest

from stoker.core.keys import derive, keys_for
from stoker.plan.permutation import permute, shuffled


@pytest.mark.parametrize("count", sorted({2**k + d for k in range(18) for d in (-1, 0, 1)} - {0}))
def test_a_keyed_permutation_is_a_bijection(count):
    assert np.array_equal(np.sort(permute(np.arange(count), count, derive(count))), np.arange(count))
    assert np.array_equal(np.sort(shuffled(count, derive(count))), np.arange(count))


def test_a_permutation_of_ten_billion_needs_no_table():
    rows = permute(np.arange(10**10 - 50_000, 10**10), 10**10, derive(1))
    assert len(np.unique(rows)) == 50_000
    assert np.bincount(rows // 10**9, minlength=10).min() > 4700


@pytest.mark.parametrize("count", [3, 7, 16, 40])
def test_every_row_is_as_likely_at_every_position(count):
    trials = 400 * count
    keys = np.repeat(keys_for(5, np.arange(trials)), count)
    positions = np.tile(np.arange(count), trials)
    counts = np.bincount(positions * count + permute(positions, count, keys), minlength=count**2)
    freedom = (count - 1) ** 2
    assert ((counts - 400) ** 2 / 400).sum() < freedom + 8 * np.sqrt(2 * freedom) + 2 * count


def test_neighbours_in_a_permutation_are_unrelated():
    rows = permute(np.arange(100_000), 100_000, derive(0, 0))
    for lag in (1, 2, 256, 512):
        assert abs(np.corrcoef(rows[:-lag], rows[lag:])[0, 1]) < 0.015


def test_seed_and_epoch_are_hashed_together():
    assert len({derive(seed, epoch) for seed in range(20) for epoch in range(20)}) == 400
