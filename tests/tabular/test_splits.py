"""Stratified and grouped splits."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker

FRACTIONS = st.sampled_from([(0.8, 0.2), (0.5, 0.5), (0.7, 0.15, 0.15), (0.29, 0, 0.71), (0.2,) * 5, (1.0,)])


def rows_of(part):
    return [
        i for batch in stoker.Loader(part.select("i"), 10_000, output="numpy") for i in batch["i"].tolist()
    ]


def split(columns, *fractions, **options):
    count = len(next(iter(columns.values())))
    data = stoker.from_table({"i": np.arange(count), **columns})
    parts = [rows_of(part) if len(part) else [] for part in data.split(*fractions, **options)]
    assert sorted(row for part in parts for row in part) == list(range(count))
    assert all(part == sorted(part) for part in parts)
    return parts


@given(st.lists(st.sampled_from([*"aaaabbcdefg", None]), max_size=120), FRACTIONS, st.integers(0, 9))
def test_each_part_has_its_share_of_each_value_to_within_a_row(labels, fractions, seed):
    parts = split({"label": pa.array(labels, pa.string())}, *fractions, stratify="label", seed=seed)
    for part, fraction in zip(parts, fractions, strict=True):
        counts = Counter(labels[row] for row in part)
        assert all(abs(counts[value] - fraction * total) < 1 for value, total in Counter(labels).items())
        assert abs(len(part) - fraction * len(labels)) < 1.5


def test_values_that_come_once_are_shared_out_too():
    assert list(map(len, split({"label": np.arange(100)}, 0.8, 0.1, 0.1, stratify="label"))) == [80, 10, 10]


@given(st.lists(st.integers(0, 12), max_size=120), FRACTIONS, st.sampled_from([None, "label"]))
def test_a_group_stays_whole_and_no_part_is_empty_without_need(groups, fractions, stratify):
    columns = {"g": np.array(groups), "label": np.arange(len(groups)) % 3}
    parts = split(columns, *fractions, group="g", stratify=stratify)
    assert sum(len({groups[row] for row in part}) for part in parts) == len(set(groups))
    if len(set(groups)) >= len(fractions):
        assert list(map(bool, parts)) == list(map(bool, fractions))


def test_the_shares_of_a_grouped_split_count_rows():
    groups = np.repeat(np.arange(200), np.random.default_rng(0).integers(1, 30, 200))
    _, test = split({"g": groups}, 0.8, 0.2, group="g")
    assert abs(len(test) - 0.2 * len(groups)) <= 15


def test_groups_can_be_stratified():
    random = np.random.default_rng(0)
    groups = random.integers(0, 200, 3000)
    labels = (random.random(3000) < np.where(groups < 20, 0.8, 0.01)).astype(np.int64)
    for seed in range(3):
        _, test = split({"g": groups, "label": labels}, 0.8, 0.2, group="g", stratify="label", seed=seed)
        assert np.abs(np.bincount(labels[test]) / np.bincount(labels) - 0.2).max() < 0.02


@pytest.mark.parametrize("options", [{"stratify": "a"}, {"group": "b"}, {"stratify": "a", "group": "b"}])
def test_a_split_follows_from_its_seed_and_not_from_how_the_rows_are_stored(tmp_path, options):
    columns = {"a": np.arange(300) % 4, "b": np.arange(300) * 7 % 60}
    pq.write_table(pa.table({"i": range(300), **columns}), tmp_path / "a.parquet", 17)
    stored = list(map(rows_of, stoker.read(tmp_path).split(0.7, 0.3, **options)))
    assert stored == split(columns, 0.7, 0.3, **options) != split(columns, 0.7, 0.3, seed=1, **options)


def test_the_rows_of_a_split_never_change():
    columns = {"a": np.arange(20) % 2, "b": np.arange(20) // 2}
    assert split(columns, 0.8, 0.2, stratify="a")[1] == [1, 8, 12, 13]
    assert split(columns, 0.8, 0.2, group="b")[1] == [2, 3, 10, 11]
    assert split(columns, 0.8, 0.2, stratify="a", group="b")[1] == [6, 7, 16, 17]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"stratify": "b"}, 'no column "b"'),
        ({"group": [1, 2]}, "name of one column"),
        ({"stratify": "a", "group": "a"}, "either"),
        ({"stratify": "lists"}, "one lists a row"),
    ],
)
def test_what_makes_no_sense_is_refused(options, words):
    with pytest.raises(stoker.ConfigError, match=words):
        len(stoker.from_table({"a": [1, 2], "lists": [[1], []]}).split(0.5, 0.5, **options)[0])
