"""Mixing, weighting and bucketing."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from tests.layouts import Numbered, batches, dataset_of, loader, numbered, ranks, rows

PART = 100_000


@given(st.lists(st.floats(0.02, 1), min_size=1, max_size=6), st.booleans(), st.booleans())
def test_every_thousand_rows_of_a_mix_keep_its_proportions(weights, shuffle, direct):
    parts = [numbered([90] * 10, direct=direct, first=PART * part) for part in range(len(weights))]
    mixed = stoker.mix(parts, weights, length=4000).select("x")
    seen = np.array(rows(loader(mixed, 500, shuffle=shuffle, shuffle_window=700))) // PART
    for part, weight in enumerate(weights):
        counts = np.convolve(seen == part, np.ones(1000), "valid")
        assert np.abs(counts - 1000 * weight / sum(weights)).max() <= (
            2 if len(weights) <= 3 else len(weights)
        )


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("direct", [False, True])
def test_a_part_of_a_mix_carries_on_and_repeats_only_when_used_up(shuffle, direct):
    mixed = stoker.mix(
        [numbered([7] * 10, direct=direct, first=PART), numbered([6] * 5, direct=direct)], [1, 1]
    )
    assert len(mixed) == 60
    each = loader(mixed, 8, shuffle=shuffle, shuffle_window=24)
    seen = np.array([rows(each) for _ in range(7)]).ravel()
    small, large = seen[seen < PART].reshape(7, 30), seen[seen >= PART].reshape(3, 70) - PART
    assert np.all(np.sort(small) == np.arange(30))
    assert np.all(np.sort(large) == np.arange(70))
    assert len({tuple(each_pass) for each_pass in large}) == (3 if shuffle else 1)


def test_parts_of_a_mix_keep_their_own_steps():
    doubled = numbered([10]).map(lambda row: {"x": 2 * row["x"]})
    mixed = stoker.mix([doubled, stoker.from_table({"x": -np.arange(1, 6)})], [2, 1])
    assert rows(loader(mixed, 4)) == [0, -1, 2, 4, -2, 6, 8, -3, 10, 12, -4, 14, 16, -5, 18]


def test_a_shuffled_mix_reads_blocks_about_once():
    sources = [Numbered([100] * 100, first=PART * part, row_bytes=10_000) for part in range(2)]
    list(loader(stoker.mix(list(map(dataset_of, sources)), [1, 1]), 100, shuffle=True, shuffle_window=2100))
    assert all(100 <= len(source.reads) <= 112 for source in sources)


@pytest.mark.parametrize("direct", [False, True])
def test_weights_draw_rows_in_proportion(direct):
    weights = np.tile([0.0, 1, 3], 2000)
    source = Numbered([100] * 60, direct=direct, row_bytes=10_000)
    each = loader(dataset_of(source), 100, weights=weights, shuffle_window=1000)
    first = np.array(rows(each))
    assert len(first) == 6000
    assert np.bincount(first % 3) / 6000 == pytest.approx([0, 0.25, 0.75], abs=0.02)
    assert direct or len(source.reads) <= 66
    assert sorted(first) != sorted(rows(each))


def test_balanced_weights_draw_every_class_equally_in_every_part_of_the_epoch(tmp_path):
    labels = np.repeat([0, 1, 2], [19_000, 800, 200])
    pq.write_table(
        pa.table({"label": labels, "w": 1.0 * (labels == 1)}), tmp_path / "a.parquet", row_group_size=200
    )
    data = stoker.read(tmp_path / "a.parquet")
    seen = np.reshape(rows(loader(data, 100, weights="balanced", shuffle_window=4000), "label"), (5, -1))
    for part in seen:
        assert np.bincount(part) / 4000 == pytest.approx([1 / 3] * 3, abs=0.1)
    assert set(rows(loader(data, 100, weights="w"), "label")) == {1}


def test_two_draws_of_a_row_get_other_random_numbers():
    data = stoker.from_table({"x": np.arange(20)}).map(lambda row: {"x": stoker.rng().integers(2**60)})
    assert len(set(rows(loader(data, 5, weights=np.eye(20)[3])))) == 20


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1, 2]}, "one for each of 3 rows"),
        ({"weights": [1, -1, 1]}, "row 1 has -1"),
        ({"weights": [0, 0, 0]}, "all 0"),
        ({"weights": "text"}, "must hold numbers"),
        ({"weights": "balanced"}, 'no column "label"'),
        ({"weights": "x", "bucket_by": "x"}, "cannot be combined"),
    ],
)
def test_bad_weights_are_refused(options, message):
    with pytest.raises(stoker.ConfigError, match=message):
        loader(numbered([3]), 2, **options)


def test_weights_on_a_mix_are_refused():
    with pytest.raises(stoker.ConfigError, match="cannot be combined with a mix"):
        loader(stoker.mix([numbered([3])], [1]), 2, weights="x")


def test_buckets_leave_little_padding_and_give_ranks_like_lengths():
    lengths = np.ceil(np.random.default_rng(0).lognormal(5, 1, 100_000)).astype(int)
    data = stoker.from_table({"n": lengths}).with_row_index()
    shares = [list(each) for each in ranks(data, 32, 2, shuffle=True, bucket_by="n")]
    assert sorted(row for share in shares for batch in share for row in batch["row"]) == list(range(100_000))
    padded = sum(batch["n"].max() * len(batch["n"]) for share in shares for batch in share)
    assert 1 - lengths.sum() / padded < 0.10
    longest = np.log([[batch["n"].max() for batch in share] for share in shares])
    assert np.corrcoef(longest)[0, 1] > 0.98
    assert abs(np.corrcoef(longest[0, :-1], longest[0, 1:])[0, 1]) < 0.1


@pytest.mark.parametrize("kind", [np.float16, np.float32, np.float64])
def test_buckets_sort_floats_by_value(kind):
    ratios = (
        np.random.default_rng(0).permutation(np.repeat([-0.5, 0.56, 0.75, 1.0, 1.33, 1.78], 8)).astype(kind)
    )
    data = stoker.from_table({"x": ratios})
    assert rows(loader(data, 8, bucket_by="x")) == sorted(ratios.tolist())
    assert all(len(set(batch)) == 1 for batch in batches(loader(data, 8, shuffle=True, bucket_by="x")))


def test_an_epoch_of_version_1_ends_with_its_floats_cut_to_whole_numbers():
    ratios = [1.9, 0.5, 1.1, 0.2, 1.5, 2.5]
    resumed = loader(stoker.from_table({"x": ratios}), 2, bucket_by="x")
    state = resumed.state_dict() | {"version": 1}
    del state["order"]
    resumed.load_state_dict(state)
    assert rows(resumed) == sorted(ratios, key=int)
    assert rows(resumed) == sorted(ratios)


def test_buckets_measure_a_list_column():
    sizes = np.random.default_rng(0).permutation(np.repeat([1, 5, 9], 8))
    data = stoker.from_table({"tokens": [[7] * size for size in sizes]})
    shapes = [batch["tokens"].shape for batch in loader(data, 8, shuffle=True, bucket_by="tokens")]
    assert sorted(shapes) == [(8, 1), (8, 5), (8, 9)]
