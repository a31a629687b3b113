import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stoker
from tests.layouts import Numbered, batches, dataset_of, loader, ranks, rows


@pytest.fixture(scope="module")
def sorted_by_class(tmp_path_factory):
    path = tmp_path_factory.mktemp("sorted") / "classes.parquet"
    pq.write_table(pa.table({"label": np.repeat(np.arange(10), 20_000)}), path, row_group_size=500)
    return path


@pytest.mark.parametrize("world_size", [1, 3, 4, 8])
@pytest.mark.parametrize(("groups", "most"), [(16, 5), (64, 1.5)])
def test_windows_mix_a_sorted_file(sorted_by_class, world_size, groups, most):
    options = {"shuffle": True, "shuffle_window": 500 * groups, "drop_last": True}
    loaders = ranks(stoker.read_parquet(sorted_by_class), 256, world_size, **options)
    counts = [np.bincount(batch["label"], minlength=10) for each in loaders for batch in each]
    assert np.var(counts, axis=0).mean() <= most * 256 * 0.1 * 0.9


def test_other_blocks_share_a_window_in_other_epochs():
    each = loader(dataset_of(Numbered([10] * 200)), 100, shuffle=True, shuffle_window=100)
    first, second = ({frozenset(row // 10 for row in batch) for batch in batches(each)} for _ in range(2))
    assert len(first) == 20
    assert not first & second


def test_a_block_larger_than_a_window_is_read_in_consecutive_pieces():
    source = Numbered([1000, 1000], row_bytes=1_000_000)
    seen = rows(loader(dataset_of(source), 32, shuffle=True, shuffle_window=100))
    assert sorted(seen) == list(range(2000))
    assert max(count for _, count, _ in source.reads) == 100
    windows = np.sort(np.reshape(seen, (2, 10, 100)))
    assert np.all(np.diff(windows.reshape(2, -1)) == 1)


def test_a_subset_in_random_order_still_reads_each_block_once():
    source = Numbered([50] * 40, row_bytes=100_000)
    chosen = np.random.default_rng(0).permutation(2000)[:1500]
    seen = rows(loader(dataset_of(source).take(chosen), 32, shuffle=True, shuffle_window=200))
    assert sorted(seen) == sorted(chosen)
    assert len(source.reads) == 40
