"""Sorted data in large blocks is shuffled well, alone or as a part, and each row still comes once."""

import re
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stoker
from stoker.dataset import dataset_of
from stoker.plan import layout
from stoker.protocols.source import Grain, Stored
from tests.layouts import Numbered, loader, ranks, rows


class Enterable(Numbered):
    def __init__(self, blocks, grain=Grain(1), **options):  # noqa: B008
        super().__init__(blocks, **options)
        self._grain = grain

    def grain(self):
        return self._grain

    def read(self, block, rows, columns):
        self.reads.append((block, rows))
        return Stored({"x": self.first + self.blocks[:block].sum() + rows})


def striped(blocks, *grain, **options):
    return dataset_of(Enterable(blocks, Grain(*grain or [1]), **options)).select("x")


grains = st.tuples(st.integers(1, 20), st.sampled_from([0, 30]), st.booleans())
large_blocks = st.lists(st.integers(0, 300), min_size=1, max_size=8).filter(lambda blocks: sum(blocks) > 20)
quick = settings(max_examples=40, deadline=None, derandomize=True)


def spread(loaders, total, column=lambda batch: batch["x"]):
    """The variance of a batch's counts of 10 sorted classes, as a multiple of a perfect shuffle's."""
    batches = (x[x < total] for each in loaders for x in map(column, each))
    counts = np.array([np.bincount(x * 10 // total, minlength=10) for x in batches])
    sizes = counts.sum(axis=1, keepdims=True)
    return ((counts - sizes / 10) ** 2 / (sizes * 0.09)).mean()


@quick
@given(large_blocks, grains, st.integers(1, 200), st.integers(1, 5), st.integers(1, 4), st.booleans())
def test_every_row_comes_once_through_a_change_of_ranks(blocks, grain, window, before, after, fixed):
    data, options = (
        striped(blocks, *grain),
        {"shuffle": True, "shuffle_window": window, "fixed_shares": fixed},
    )
    first, seen = ranks(data, 3, before, **options), []
    for each in first:
        seen += next(iter(each))["x"].tolist()
    for each in ranks(data, 2, after, **options):
        each.load_state_dict(first[0].state_dict())
        seen += rows(each)
    assert sorted(seen) == list(range(sum(blocks)))


@quick
@given(large_blocks, grains, st.integers(2, 200), st.integers(5, 60), st.randoms())
def test_a_part_of_a_mix_gives_each_row_once_in_a_pass_whatever_the_ranks(
    blocks, grain, window, half, random
):
    count = sum(blocks)
    data = stoker.mix([striped(blocks, *grain), striped([7], first=10_000)], [1, 1], length=2 * half)
    seen = []
    for epoch in range(min(-(-count // half), 12)):
        for each in ranks(data, 50, random.randint(1, 3), shuffle=True, shuffle_window=window):
            each.set_epoch(epoch)
            seen += [row for row in rows(each) if row < 10_000]
    assert len(set(seen)) == min(len(seen), count)


@pytest.mark.parametrize("world_size", [1, 7, 32])
@pytest.mark.parametrize("kind", ["alone", "fixed", "mix", "short mix", "zip", "aligned", "concat", "split"])
def test_large_sorted_blocks_are_mixed_as_well_as_small_ones(kind, world_size):
    total, other = 200_000, {"first": 10**6}
    part = striped([21_000] * 9 + [11_000], 50)
    data = {
        "mix": lambda: stoker.mix([part, striped([total], 50, **other)], [1, 1]),
        "short mix": lambda: stoker.mix([part, striped([20_000], 50, **other)], [1, 1]),
        "zip": lambda: stoker.zip({"a": part, "b": striped([100] * 400, 100)}, aligned=False),
        "aligned": lambda: stoker.zip({"a": part, "b": striped([100] * 2000, 100)}),
        "concat": lambda: stoker.concat([striped([20_000], 50, first=n * 20_000) for n in range(10)]),
        "split": lambda: part.split(0.8, 0.2)[0],
    }.get(kind, lambda: part)()
    options = {"shuffle": True, "shuffle_window": 20_000, "drop_last": True, "fixed_shares": kind == "fixed"}
    loaders = ranks(data, 500, world_size, **options)[:8]
    assert spread(loaders, total, lambda batch: batch.get("a", batch)["x"]) < 1.5


@pytest.mark.parametrize("block", [50, 20_000])
def test_a_mix_whose_windows_and_epochs_do_not_end_with_its_passes_is_still_mixed(block):
    part = striped([block] * (100_000 // block), 50)
    data = stoker.mix([part, striped([9], first=10**6)], [1, 1], length=140_000)
    each = loader(data, 500, shuffle=True, shuffle_window=30_000)
    assert spread([each] * 3, 100_000) < 1.5


@pytest.mark.parametrize("world_size", [1, 2])
def test_small_files_that_each_end_in_a_short_block_are_mixed(world_size):
    loaders = ranks(striped([470, 30] * 400, 470), 500, world_size, shuffle=True, shuffle_window=50_000)
    assert spread(loaders, 200_000) < 1.5


def test_blocks_that_cannot_be_entered_are_each_read_from_front_to_back():
    source = Enterable([5000] * 10, Grain(50, seeks=False))
    each = loader(dataset_of(source).select("x"), 100, shuffle=True, shuffle_window=2000)
    assert spread([each], 50_000) < 1.5
    for block in range(10):
        assert np.concatenate([r for b, r in source.reads if b == block]).tolist() == list(range(5000))


def test_an_unaligned_zip_reaches_every_row_of_its_longer_part():
    data = stoker.zip({"a": striped([100] * 40, 10), "b": striped([400])}, aligned=False)
    each = loader(data, 400, shuffle=True, shuffle_window=50)
    assert len({row for _ in range(120) for batch in each for row in batch["a"]["x"].tolist()}) > 3990


def test_data_that_fits_a_windows_bytes_is_one_window_and_a_small_budget_keeps_the_order(monkeypatch):
    monkeypatch.setattr(layout, "SHORT_WINDOW_ROWS", 1000)
    monkeypatch.setattr("stoker.engine.scheduler.SHORT_WINDOW_ROWS", 1000)
    source = Enterable([5000] * 4, Grain(5000))
    data = dataset_of(source).select("x")
    order = rows(loader(data, 100, shuffle=True))
    assert order == rows(loader(dataset_of(Numbered([20_000], direct=True)), 100, shuffle=True))
    source.reads.clear()
    assert rows(loader(data, 100, shuffle=True, memory="200KiB")) == order
    assert max(len(some) for _, some in source.reads) < 400


def test_a_state_is_refused_where_blocks_are_now_cut_otherwise():
    options = {"shuffle": True, "shuffle_window": 2000}
    state = loader(striped([5000] * 4, 50), 10, **options).state_dict()
    with pytest.raises(stoker.ConfigError, match="columns="):
        loader(striped([5000] * 4, 100), 10, **options).load_state_dict(state)
    # Small blocks are read whole, so the same change is harmless to them.
    first, second = (
        loader(striped([40] * 500, piece), 10, rank=0, world_size=50, **options) for piece in (1, 9)
    )
    second.load_state_dict(first.state_dict())
    assert rows(first) == rows(second)


def test_the_rows_of_an_epoch_of_a_nested_mix_do_not_follow_the_ranks():
    inner = stoker.mix([striped([3000] * 3, 10), striped([9000], 10, first=10_000)], [1, 1])
    data = stoker.mix([inner, striped([2500], first=20_000)], [1, 1])
    epochs = (ranks(data, 100, size, shuffle=True, shuffle_window=2000) for size in (1, 4))
    alone, together = (sorted(row for each in loaders for row in rows(each)) for loaders in epochs)
    assert alone == together


def said(data, loops=1, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        each = loader(data, 256, shuffle=True, **options)
        for _ in range(loops):
            next(iter(each))
    return [str(one.message) for one in caught]


def written(path, labels, **options):
    pq.write_table(pa.table({"id": np.arange(len(labels)), "label": labels}), path, 4200, **options)
    return stoker.read_parquet(path)


SORTED = np.arange(80_000) // 8000


@pytest.mark.parametrize("world_size", [1, 4])
@pytest.mark.parametrize("labels", [SORTED, SORTED[::-1] / 2, SORTED.astype(str)], ids=["up", "down", "text"])
def test_a_window_too_small_for_sorted_data_gets_one_warning_whose_advice_works(tmp_path, labels, world_size):
    data, place = written(tmp_path / "a.parquet", labels), {"rank": world_size - 1, "world_size": world_size}
    [warning] = said(data, 2, shuffle_window=9000, **place)
    assert 'a.parquet") is sorted by "label"' in warning
    window, memory = re.search(r'shuffle_window=(\d+) and at least memory="(\w+)"', warning).groups()
    advised = {"shuffle_window": int(window), "memory": memory, **place}
    assert not said(data, **advised)
    assert spread([loader(data, 256, shuffle=True, **advised)], 80_000, lambda batch: batch["id"]) < 2.5


def test_row_groups_that_end_where_classes_do_are_warned_of(tmp_path):
    assert len(said(written(tmp_path / "a.parquet", np.arange(84_000) // 2100), shuffle_window=9000)) == 1


def test_sorted_parts_and_partitions_are_warned_of(tmp_path):
    data = written(tmp_path / "a.parquet", SORTED)
    parts = [written(tmp_path / f"{n}.parquet", np.full(4000, n)) for n in range(10)]
    pq.write_to_dataset(pa.table({"id": SORTED * 0, "label": SORTED}), tmp_path / "folders", ["label"])
    for each in (
        stoker.mix([data, parts[0]], [1, 1]),
        stoker.concat(parts),
        stoker.read(tmp_path / "folders"),
    ):
        assert len(said(each, shuffle_window=9000)) == 1


def test_data_that_is_not_sorted_by_a_column_in_use_gets_no_warning(tmp_path):
    random = np.random.default_rng(0)
    rare, counts = random.random(80_000) < 1e-4, random.poisson(3, 80_000)
    for labels in (random.permutation(SORTED), rare, counts, SORTED * 0, np.sort(random.random(80_000))):
        assert not said(written(tmp_path / "a.parquet", labels), shuffle_window=9000)
    assert not said(written(tmp_path / "b.parquet", SORTED).select("id"), shuffle_window=9000)
    assert not said(written(tmp_path / "c.parquet", SORTED))
