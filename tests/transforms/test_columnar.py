from datetime import date
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker.fetch import gather
from tests.layouts import loader


def only_batch(data, **options):
    (batch,) = loader(data, 100, **options)
    return batch


def table(**columns):
    return stoker.from_table(pa.table(columns))


@pytest.mark.parametrize("native", [True, False])
def test_a_shuffled_window_keeps_every_type_of_column_in_step(tmp_path, monkeypatch, native):
    if not native:
        monkeypatch.setattr(gather, "Gatherer", None)
    numbers = range(600)
    stored = pa.table(
        {
            "x": numbers,
            "flag": [n % 3 == 0 for n in numbers],
            "half": np.arange(600, dtype=np.float16),
            "gappy": [None if n > 300 and n % 5 == 0 else float(n) for n in numbers],
            "text": [None if n % 7 == 0 else "é" * (n % 4) for n in numbers],
            "kind": pa.array([f"k{n // 40}" for n in numbers]).dictionary_encode(),
            "day": pa.array(numbers, pa.int32()).cast(pa.date32()),
            "price": [Decimal(n) / 100 for n in numbers],
            "pair": pa.array([[n, -n] for n in numbers], pa.list_(pa.int16(), 2)),
            "tokens": [[n] * (n % 3) for n in numbers],
            "words": [[str(n)] * (n % 3) for n in numbers],
            "point": [{"a": n, "b": str(n)} for n in numbers],
        }
    )
    pq.write_table(stored, tmp_path / "all.parquet", row_group_size=50)
    data = stoker.read(tmp_path / "all.parquet").ragged("tokens")
    for batch in loader(data, 37, shuffle=True, shuffle_window=200, memory="400KiB", num_workers=2):
        expected = stored.take(batch["x"]).to_pydict()
        for name in ("text", "kind", "words"):
            assert batch[name] == expected[name]
        for name, dtype in {
            "flag": bool,
            "half": np.float16,
            "gappy": float,
            "price": float,
            "pair": "i2",
        }.items():
            np.testing.assert_array_equal(batch[name], np.array(expected[name], dtype), strict=True)
        np.testing.assert_array_equal(batch["day"], batch["x"], strict=True)
        tokens = np.split(batch["tokens"].values, batch["tokens"].offsets[1:-1])
        assert [part.tolist() for part in tokens] == expected["tokens"]
        assert batch["point"]["b"] == list(map(str, batch["point"]["a"])) == list(map(str, batch["x"]))


def test_a_null_integer_is_an_error_never_a_float():
    data = table(age=[2**60 + 1, None, 3])
    with pytest.raises(stoker.DataError, match=r'row 1: column "age" is int64 and holds a null'):
        only_batch(data)
    assert only_batch(data, on_error="skip")["age"].tolist() == [2**60 + 1, 3]
    assert only_batch(data.fill_null({"age": -1}))["age"].tolist() == [2**60 + 1, -1, 3]
    assert only_batch(data.filter(pc.field("age").is_valid()))["age"].tolist() == [2**60 + 1, 3]


def test_one_fill_value_reaches_the_columns_of_its_kind():
    fixed = pa.array([None, [1, None]], pa.list_(pa.int8(), 2))
    data = table(n=[None, 1], flag=[None, True], text=[None, "a"], day=[None, date(1970, 1, 3)], fixed=fixed)
    batch = only_batch(data.fill_null(0))
    assert batch.pop("text") == [None, "a"]
    assert {name: column.tolist() for name, column in batch.items()} == {
        "n": [0, 1],
        "flag": [False, True],
        "day": [0, 2],
        "fixed": [[0, 0], [1, 0]],
    }
    assert only_batch(data.select("text").fill_null("?")) == {"text": ["?", "a"]}
    with pytest.raises(stoker.ConfigError, match=r"int64, which cannot hold 0\.5"):
        only_batch(data.fill_null({"n": 0.5}))


def test_stack_lays_columns_side_by_side():
    data = table(
        a=[1, 2], b=[True, False], c=[0.5, None], pair=pa.array([[3, 4], [5, 6]], pa.list_(pa.int8(), 2))
    )
    batch = only_batch(data.stack("ints", ["pair", "b"]).stack("floats", ["c", "a"]))
    np.testing.assert_array_equal(batch["ints"], np.array([[3, 4, 1], [5, 6, 0]]), strict=True)
    np.testing.assert_array_equal(batch["floats"], np.array([[0.5, 1], [np.nan, 2]], np.float32), strict=True)
    assert list(batch) == ["ints", "floats"]


@pytest.mark.parametrize(
    ("values", "dtype", "message"),
    [
        ([1, None], None, "row 1.*holds a null"),
        ([1, 300], "uint8", "row 1.*holds 300"),
        (["a", "b"], None, "encode"),
    ],
)
def test_stack_never_changes_a_value_in_silence(values, dtype, message):
    with pytest.raises(stoker.StokerError, match=message):
        only_batch(table(a=values).stack("all", ["a"], dtype))


def test_unique_and_encode_number_values():
    data = table(
        city=["Rome", "Oslo", None, "Rome"], tags=[["b"], [], ["a", "b"], None], n=[3.0, np.nan, 1.0, 3.0]
    )
    assert (data.unique("city"), data.unique("tags"), data.unique("n")) == (
        ["Oslo", "Rome"],
        ["a", "b"],
        [1, 3],
    )
    batch = only_batch(
        data.encode({"city": ["Oslo", "Rome"], "tags": ["a", "b"]}, unknown=9).pad("tags", value=-1)
    )
    assert batch["city"].tolist() == [1, 0, 9, 1]
    assert batch["tags"].tolist() == [[1, -1], [-1, -1], [0, 1], [-1, -1]]
    with pytest.raises(stoker.DataError, match=r"row 1: column \"city\" holds 'Oslo'.*unknown="):
        only_batch(data.select("city").encode({"city": ["Rome"]}))


@given(
    st.lists(st.lists(st.integers(0, 99), max_size=6), min_size=1, max_size=40),
    st.booleans(),
    st.integers(1, 5),
)
def test_pad_and_ragged_give_what_a_loop_does(lists, by_function, length):
    data = table(x=pa.array(lists, pa.list_(pa.int64())))
    if by_function:
        data = data.map(lambda row: {"x": row["x"].tolist()})
    loaders = (loader(each, 3) for each in (data.pad("x", value=-1), data.pad("x", length), data.ragged("x")))
    for step, (longest, fixed, ragged) in enumerate(zip(*loaders, strict=True)):
        rows = lists[3 * step : 3 * step + 3]
        assert longest["x"].tolist() == [row + [-1] * (max(map(len, rows)) - len(row)) for row in rows]
        assert longest["x_length"].tolist() == np.diff(ragged["x"].offsets).tolist() == list(map(len, rows))
        assert fixed["x"].tolist() == [(row + [0] * length)[:length] for row in rows]
        assert fixed["x_length"].tolist() == [min(len(row), length) for row in rows]
        assert ragged["x"].values.tolist() == [item for row in rows for item in row]


def test_pad_takes_any_axis_and_later_functions_see_the_padding():
    clips = table(n=[2, 4, 1]).map(lambda row: {"x": np.ones((2, row["n"]), np.float16)})
    batch = only_batch(
        clips.pad("x", axis=-1).map_batches(lambda batch: {"mask": batch["x"] > 0}, merge=True)
    )
    assert (batch["x"].shape, batch["x"].dtype, batch["x_length"].tolist()) == (
        (3, 2, 4),
        np.float16,
        [2, 4, 1],
    )
    assert batch["mask"].sum(axis=(1, 2)).tolist() == [4, 8, 2]
    assert only_batch(clips.pad("x", axis=1).map(lambda row: {"n": row["x"].shape[1]}))["n"].tolist() == [
        4,
        4,
        4,
    ]
    with pytest.raises(stoker.DataError, match="only axis 0 may differ"):
        only_batch(clips.pad("x"))


def test_uneven_rows_name_pad_and_ragged_after_the_even_batches_have_come():
    loop = iter(loader(table(x=[[1], [2], [3, 4], [5, 6], [7], [8, 9]]), 2))
    assert [next(loop)["x"].shape for _ in range(2)] == [(2, 1), (2, 2)]
    with pytest.raises(stoker.DataError, match=r'row 5: (.|\n)*\.pad\("x"\) or \.ragged\("x"\)'):
        next(loop)


def test_a_column_without_a_name_is_one_like_any_other():
    batch = only_batch(table(**{"": [1], "a": [2]}).map(dict))
    assert {name: column.tolist() for name, column in batch.items()} == {"": [1], "a": [2]}


def test_ragged_lasts_through_a_function_that_adds_columns():
    batch = only_batch(table(x=[[1], [2, 3]]).ragged("x").map(lambda row: {"n": len(row["x"])}, merge=True))
    assert [part.tolist() for part in (*batch["x"], batch["n"])] == [[1, 2, 3], [0, 1, 3], [1, 2]]


def test_a_name_that_an_unused_stack_frees_can_be_taken():
    data = table(a=[1], b=[2]).map(dict).stack("s", ["a"]).rename({"b": "a"}).select("a")
    assert data[0] == {"a": 2}


def test_decimals_are_filled_with_plain_numbers():
    assert only_batch(table(x=[Decimal("1.10"), None]).fill_null(0))["x"].tolist() == [1.1, 0]


@pytest.mark.parametrize(
    ("values", "kind"),
    [([0.1, 0.3], "float32"), ([0.1, 0.3], "float16"), ([date(2020, 1, 1), date(2021, 1, 1)], "date32")],
)
def test_values_are_encoded_as_users_write_them(values, kind):
    data = table(x=pa.array(values).cast(kind))
    assert only_batch(data.encode({"x": values[::-1]}))["x"].tolist() == [1, 0]
    assert only_batch(data.encode({"x": data.unique("x")}))["x"].tolist() == [0, 1]


def test_a_filter_on_text_takes_rows_that_are_all_none():
    data = table(x=[1]).map(lambda row: {"s": None}).filter(pc.utf8_length(pc.field("s")) > 0)
    with pytest.raises(stoker.ConfigError, match="has no rows"):
        len(loader(data, 1))


def test_the_parts_of_a_concat_give_columns_in_one_order():
    data = stoker.concat([table(a=[1], b=[2]), table(b=[2], a=[1])])
    assert [list(batch) for batch in loader(data, 1)] == [["a", "b"]] * 2
