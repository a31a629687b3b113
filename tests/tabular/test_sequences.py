"""`Dataset.sequences`, against a plain loop."""

import itertools

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import stoker
from tests.doubts import with_doubts, without_doubt


def plain_sequences(groups, length, stride):
    runs = [list(rows) for _, rows in itertools.groupby(range(len(groups)), groups.__getitem__)]
    return [run[at : at + length] for run in runs for at in range(0, len(run) - length + 1, stride)]


def loaded(data, column="i", batch_size=4, **options):
    options = {"output": "numpy", "num_workers": 0} | options
    return [list(row) for batch in stoker.Loader(data, batch_size, **options) for row in batch[column]]


def series(folder, rows=40, group=7):
    pq.write_table(pa.table({"i": range(rows), "g": np.arange(rows) // 25}), folder / "a.parquet", group)
    return stoker.read(folder / "a.parquet")


@pytest.mark.filterwarnings("ignore::stoker.core.doubts.DoubtWarning")
@given(
    groups=st.lists(st.tuples(st.sampled_from(["a", "b", None]), st.integers(1, 12)), max_size=5),
    length=st.integers(1, 6),
    stride=st.integers(1, 7),
    row_group=st.sampled_from([None, 1, 4, 100]),
    by=st.sampled_from([None, "g"]),
)
def test_every_sequence_comes_once(tmp_path_factory, groups, length, stride, row_group, by):
    groups = [value for value, count in groups for _ in range(count)]
    table = pa.table({"i": np.arange(len(groups)), "g": pa.array(groups, pa.string())})
    data = stoker.from_table(table)
    if row_group:
        pq.write_table(table, path := tmp_path_factory.mktemp("rows") / "a.parquet", row_group)
        data = stoker.read(path)
    data = data.sequences(length, stride, by)
    expected = plain_sequences(groups if by else [0] * len(groups), length, stride)
    assert len(data) == len(expected)
    if expected:
        assert loaded(data) == expected
        assert sorted(loaded(data, shuffle=True, shuffle_window=5)) == expected


@pytest.mark.parametrize(("rows", "width"), [(20_000, 1), (50, 3000)])
def test_narrow_and_wide_rows_in_memory_come_once(rows, width):
    data = stoker.from_table({"i": np.arange(rows), "x": np.zeros((rows, width))}).sequences(4, 3)
    assert sorted(loaded(data, batch_size=512, shuffle=True)) == plain_sequences([0] * rows, 4, 3)


def test_frames_are_decoded_into_clips(tmp_path):
    for number in range(5):
        Image.new("RGB", (64, 64), (number, 0, 0)).save(tmp_path / f"{number}.png")
    (batch,) = stoker.Loader(stoker.read(tmp_path).map_image().sequences(3, 2), 2)
    assert batch["image"].shape == (2, 3, 3, 64, 64)
    assert batch["image"][:, :, 0, 0, 0].tolist() == [[0, 1, 2], [2, 3, 4]]


def test_each_kind_of_column_gains_a_first_axis():
    images, objects = np.arange(24, dtype=np.uint8).reshape(4, 2, 3), [{1}, {2}, {3}, {4}]
    table = {
        "image": images,
        "score": pa.array([0.5, None, 1.5, 2.5]),
        "time": pa.array(range(4), pa.timestamp("s")),
        "text": list("abcd"),
        "object": objects,
        "inner": {"n": np.arange(4, dtype=np.int16)},
    }
    data = stoker.from_table(table).sequences(3)
    assert data.columns == list(table)
    (batch,) = stoker.Loader(data, 2, output="numpy")
    np.testing.assert_array_equal(batch["image"], np.stack([images[:3], images[1:]]), strict=True)
    np.testing.assert_array_equal(batch["score"], [[0.5, np.nan, 1.5], [np.nan, 1.5, 2.5]])
    assert batch["time"].tolist() == batch["inner"]["n"].tolist() == [[0, 1, 2], [1, 2, 3]]
    assert (batch["text"], batch["object"]) == ([list("abc"), list("bcd")], [objects[:3], objects[1:]])
    assert data.fill_null({"score": 0})[0]["score"].tolist() == [0.5, 0, 1.5]


def test_steps_work_before_and_after_it(tmp_path):
    rows = series(tmp_path).filter(pc.field("i") != 1).map(lambda row: {"half": row["i"] / 2}, merge=True)
    for data in (rows, rows.cache()):
        data = data.stack("x", ["i", "half"]).sequences(3, by="g")
        data = data.map(lambda row: {"past": row["x"][:2], "next": row["x"][2, 0]}).take(2)
        (batch,) = stoker.Loader(data, 2, num_workers=0)
        assert batch["past"].tolist() == [[[0, 0], [2, 1]], [[2, 1], [3, 1.5]]]
        assert batch["next"].tolist() == [3, 4]


def test_worker_processes_get_only_their_sequences(tmp_path):
    data = series(tmp_path).sequences(4).map(lambda row: {"i": row["i"][::3]})
    rows = loaded(data, shuffle=True, num_workers=1, executor="processes")
    assert sorted(rows) == [[start, start + 3] for start in range(37)]


def test_ranks_share_the_sequences_and_resume_at_every_step(tmp_path):
    data = series(tmp_path).sequences(3, by="g")
    options = {"shuffle": True, "shuffle_window": 12, "world_size": 2, "output": "numpy"}
    shares = [loaded(data, batch_size=3, rank=rank, **options) for rank in range(2)]
    assert sorted(shares[0] + shares[1]) == plain_sequences(np.arange(40) // 25, 3, 1)
    loader = stoker.Loader(data, 3, rank=0, **options)
    for step, state in enumerate([loader.state_dict() for _ in loader][:-1], 1):
        resumed = stoker.Loader(stoker.read(tmp_path).sequences(3, by="g"), 3, rank=0, **options)
        resumed.load_state_dict(state)
        assert [list(row) for batch in resumed for row in batch["i"]] == shares[0][3 * step :]
    with pytest.raises(stoker.StokerError):
        stoker.Loader(stoker.read(tmp_path).sequences(5), 3, rank=0, **options).load_state_dict(state)


def test_a_bad_or_dropped_row_takes_only_its_own_sequences(tmp_path):
    def check(row):
        if row["i"] == 5:
            raise ValueError("five")
        return None if row["i"] == 11 else row

    for by in (None, "g"):
        data = series(tmp_path, 14).map(check).sequences(3, by=by)
        assert [row[0] for row in loaded(data, on_error="skip")] == [0, 1, 2, 6, 7, 8]
        with pytest.raises(stoker.DataError, match=r"rows 3 to 5.*a\.parquet, row 5.*five"):
            loaded(data)


def test_unused_columns_are_not_made(tmp_path):
    data = series(tmp_path).encode({"g": ["never"]}).sequences(2)
    assert loaded(data.select("i"))[0] == [0, 1]
    assert loaded(data.with_row_index().sequences(2).select("row"), "row")[0] == [0, 1]


def test_a_cache_tells_sequences_apart(tmp_path):
    data = series(tmp_path)
    assert [loaded(data.sequences(2, stride).cache())[1] for stride in (1, 2, 1)] == [[1, 2], [2, 3], [1, 2]]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda data: data.sequences(0), "length=0"),
        (lambda data: data.sequences(2, 1.5), "stride=1.5"),
        (lambda data: data.sequences(2, by="h"), 'no column "h"'),
        (lambda data: data.sequences(2, by=["g"]), "one column"),
        (lambda data: data.pad("lists").sequences(2), "afterwards"),
        (lambda data: stoker.mix([data, data], [1, 1]).sequences(2), "on the parts"),
    ],
)
def test_what_makes_no_sense_is_refused_at_once(make, words):
    with pytest.raises(stoker.ConfigError, match=words):
        make(stoker.from_table({"g": [1, 1], "lists": [[1], []]}))


@pytest.mark.parametrize("options", [{}, {"stratify": "g"}])
def test_a_split_by_rows_is_warned_of(tmp_path, options):
    part = series(tmp_path).split(0.7, 0.3, **options)[0].select("i")
    [doubt] = with_doubts(lambda: loaded(part.sequences(4)))[1]
    assert "take(range(" in doubt
    assert "split(group=)" in doubt


def test_the_recommended_ways_to_hold_rows_out_leave_no_gaps(tmp_path):
    data = series(tmp_path)
    for part in (data.take(range(10, 40)), *data.split(0.5, 0.5, group="g")):
        assert (np.diff(without_doubt(lambda part=part: loaded(part.sequences(4, by="g")))) == 1).all()


@pytest.mark.parametrize(
    ("groups", "by", "count", "words"),
    [
        ("abab", "g", 0, 'row 2 goes back to an earlier value of "g"'),
        ("aabbaa", "g", 3, "row 4 goes back"),
        ("abc", "g", 0, 'the longest run of "g" has only 1'),
        ("a", None, 0, "the data has only 1"),
    ],
)
def test_unsorted_or_too_few_rows_are_warned_of(groups, by, count, words):
    data = stoker.from_table({"g": list(groups)})
    found, [doubt] = with_doubts(lambda: len(data.sequences(2, by=by)))
    assert found == count
    assert words in doubt
