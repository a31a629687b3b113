"""What pandas, Polars, Lance, WebDataset and pyarrow write, against what they read."""

import datetime
import decimal
import json
from pathlib import Path

import lance
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import torch
import webdataset
from lance.arrow import bfloat16_array

import stoker
from stoker.sources.tables import arrow, arrow_messages
from tests.doubts import with_doubts
from tests.sources.conventions.rows import column_of, opened, rows_of
from tests.sources.conventions.write_samples import plain
from tests.sources.reading import source_of

TIME = datetime.datetime(2024, 3, 14, 1, 2, 3)


@pytest.mark.parametrize("kind", ["parquet", "feather"])
def test_an_unnamed_index_is_no_column_in_whichever_files_store_it(tmp_path, kind):
    frame = pd.DataFrame({"a": range(10)})
    write = pq.write_table if kind == "parquet" else pa.feather.write_feather
    write(pa.Table.from_pandas(frame), tmp_path / f"0.{kind}")
    write(pa.Table.from_pandas(frame.iloc[[1, 2, 7]]), filtered := tmp_path / f"1.{kind}")
    assert rows_of(opened(stoker.read, tmp_path)) == [{"a": a} for a in [*range(10), 1, 2, 7]]
    assert opened(stoker.read, filtered).columns == ["a"]
    assert column_of(stoker.read(filtered, columns=["__index_level_0__"]), "__index_level_0__") == [1, 2, 7]


def test_a_named_index_is_a_column_even_where_pandas_noted_only_its_range(tmp_path):
    for number, index in enumerate([pd.RangeIndex(5, 11, 2, name="id"), pd.RangeIndex(3, 0, -1, name="id")]):
        pd.DataFrame({"a": [7, 8, 9]}, index).to_parquet(tmp_path / f"{number}.parquet")
    theirs = pd.concat(map(pd.read_parquet, sorted(tmp_path.iterdir()))).reset_index()
    assert rows_of(opened(stoker.read, tmp_path)) == theirs[["a", "id"]].to_dict("records")
    assert column_of(stoker.read(tmp_path, columns=["id"]), "id") == [5, 7, 9, 3, 2, 1]


def test_a_named_index_may_be_a_range_in_one_file_and_stored_in_another(tmp_path):
    frame = pd.DataFrame({"a": range(5)}).rename_axis("id")
    frame.to_parquet(tmp_path / "0.parquet")
    frame.iloc[[0, 1, 4]].to_parquet(tmp_path / "1.parquet")
    assert column_of(opened(stoker.read, tmp_path), "id") == [0, 1, 2, 3, 4, 0, 1, 4]


def test_each_pandas_type_has_its_values(tmp_path):
    frame = pd.DataFrame(
        {
            "nullable": pd.array([1, None], "Int16"),
            "flag": pd.array([True, None], "boolean"),
            "text": pd.array(["a", None], "string"),
            "category": pd.Categorical(["b", "a"]),
            "time": pd.array([TIME, None], "datetime64[us]"),
            "span": pd.array([datetime.timedelta(seconds=2), None], "timedelta64[s]"),
            "month": pd.period_range("1970-02", periods=2, freq="M"),
            "interval": pd.interval_range(0, 2),
            "array": [np.arange(2), np.arange(3)],
        }
    )
    first = [1, True, "a", "b", plain(TIME), 2, 1, {"left": 0, "right": 1}, [0, 1]]
    second = [None, None, None, "a", None, None, 2, {"left": 1, "right": 2}, [0, 1, 2]]
    frame.to_parquet(tmp_path / "a.parquet")
    for data in (opened(stoker.from_table, frame), opened(stoker.read, tmp_path)):
        assert [list(row.values()) for row in rows_of(data)] == [first, second]
    assert column_of(stoker.from_table({"x": pd.Series(pd.arrays.SparseArray([0, 3]))}), "x") == [0, 3]


def test_each_polars_type_has_its_values(tmp_path):
    frame = pl.DataFrame(
        [
            pl.Series("enum", ["low", "high"], pl.Enum(["low", "high"])),
            pl.Series("category", ["b", None], pl.Categorical),
            pl.Series("matrix", np.arange(8).reshape(2, 2, 2)),
            pl.Series("lists", [["a"], []], pl.List(pl.Categorical)),
            pl.Series("struct", [{"a": 1, "b": "x"}, {"a": 2, "b": None}]),
            pl.Series("price", [decimal.Decimal("1.25"), None], pl.Decimal(9, 2)),
            pl.Series("time", [TIME, None], pl.Datetime("us")),
            pl.Series("day", [TIME.date(), None]),
            pl.Series("bytes", [b"\0", None]),
            pl.Series("null", [None, None]),
        ]
    )
    frame.write_parquet(tmp_path / "a.parquet")
    frame.write_ipc(tmp_path / "a.arrow", compression="zstd")
    for data in (opened(stoker.from_table, frame), *(opened(stoker.read, one) for one in tmp_path.iterdir())):
        assert rows_of(data) == plain(frame.to_dicts())
    assert stoker.from_table(pl.DataFrame(pl.Series("x", [{1}], pl.Object)))[0] == {"x": {1}}
    with pytest.raises(stoker.ConfigError, match="128-bit"):
        stoker.from_table(pl.DataFrame(pl.Series("x", [1], pl.Int128)))


IDS = [2**62 + 1, 2**62 + 3]


def test_whole_decimals_that_floats_would_round_are_warned_of_and_can_be_kept(tmp_path):
    pq.write_table(pa.table({"id": pa.array(IDS).cast(pa.decimal128(38, 0))}), path := tmp_path / "a.parquet")
    _, (doubt,) = with_doubts(stoker.read, path)
    assert 'types={"id": "int64"}' in doubt
    assert column_of(opened(stoker.read, path, types={"id": "int64"}), "id") == IDS
    assert column_of(opened(stoker.read, path, types={"id": "string"}), "id") == list(map(str, IDS))
    assert column_of(opened(stoker.read, path, types={"id": "float64"}), "id") == list(map(float, IDS))


def test_a_large_decimal_far_into_the_data_is_warned_of_when_it_is_read():
    data = opened(stoker.from_table, {"id": pa.array([*range(100), *IDS]).cast(pa.decimal128(38, 0))})
    _, (doubt,) = with_doubts(lambda: list(stoker.Loader(data, 1)))
    assert str(IDS[0]) in doubt


def test_types_refuses_what_cannot_work_and_fails_the_rows_that_do_not_fit():
    table = {"n": [1, 300], "lists": [[1], [2, 3]]}
    data = stoker.from_table(table, types={"n": "uint8", "lists": "float32"})
    assert data[0]["lists"].dtype == np.float32
    with pytest.raises(stoker.DataError, match='holds "300", which is not uint8'):
        data[1]
    for types, words in [({"m": "int8"}, "no column"), ({"n": "huge"}, "unknown type"), (["n"], "dict")]:
        with pytest.raises(stoker.ConfigError, match=words):
            stoker.from_table(table, types=types)


def write_partitions(folder, kind):
    for number, code in enumerate(["01234", "10001"]):
        (path := folder / f"zip={code}" / "month=03" / f"part.{kind}").parent.mkdir(parents=True)
        if kind in ("parquet", "arrow"):
            (pq.write_table if kind == "parquet" else pa.feather.write_feather)(
                pa.table({"x": [number]}), path
            )
        elif kind == "npz":
            np.savez(path, x=[number])
        else:
            path.write_text(f"x,y\n{number},1\n" if kind == "csv" else f'{{"x": {number}}}\n')


@pytest.mark.parametrize("kind", ["parquet", "arrow", "npz", "csv", "jsonl"])
def test_partition_folders_are_columns_in_any_format_and_codes_may_keep_their_zeros(tmp_path, kind):
    write_partitions(tmp_path, kind)
    data, (doubt,) = with_doubts(stoker.read, tmp_path)
    assert rows_of(data.select("x", "zip", "month")) == [
        {"x": 0, "zip": 1234, "month": 3},
        {"x": 1, "zip": 10001, "month": 3},
    ]
    assert 'types={"zip": "string"}' in doubt
    assert column_of(opened(stoker.read, tmp_path, types={"zip": "string"}), "zip") == ["01234", "10001"]
    assert column_of(opened(stoker.read, tmp_path, types={"zip": "int64"}), "zip") == [1234, 10001]
    assert rows_of(opened(stoker.read, tmp_path, columns=["month"])) == [{"month": 3}] * 2
    assert opened(stoker.read, tmp_path, columns=["x"]).columns == ["x"]


def test_compressed_feather_of_arrow_0_17_is_decompressed_whatever_index_was_cached(monkeypatch):
    path = Path(pa.__file__).parent / "tests/data/feather/v0.17.0.version.2-compression.lz4.feather"
    monkeypatch.setattr(arrow, "_CACHED_FROM", 0)
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(arrow_messages, "_early_codec", lambda message: arrow_messages.NONE)
        earlier_release.setattr(arrow, "may_miss_compression", lambda index: False)
        assert rows_of(stoker.read(path)) != pa.feather.read_table(path).to_pylist()
    assert rows_of(opened(stoker.read, path)) == pa.feather.read_table(path).to_pylist()


def test_arrows_variable_shape_tensors_have_their_shapes():
    kind = pa.struct({"data": pa.list_(pa.int64()), "shape": pa.list_(pa.int32(), 2)})
    metadata = json.dumps({"permutation": [1, 0]})
    marks = {"ARROW:extension:name": "arrow.variable_shape_tensor", "ARROW:extension:metadata": metadata}
    values = [{"data": range(6), "shape": [2, 3]}, None]
    table = pa.table([values], pa.schema([pa.field("x", kind, metadata=marks)]))
    assert column_of(stoker.from_table(table), "x") == [np.arange(6).reshape(2, 3).T.tolist(), None]


def test_lances_bfloat16_has_its_values_wherever_it_stands(tmp_path):
    numbers = bfloat16_array([1.5, -2.0, 0.25, 8.0])
    table = pa.table({"one": numbers[:2], "vector": pa.FixedSizeListArray.from_arrays(numbers, 2)})
    lance.write_dataset(table.select(["vector"]), tmp_path / "a.lance")
    pq.write_table(table, tmp_path / "a.parquet")
    for data in (
        stoker.from_table(table),
        stoker.read(tmp_path / "a.lance"),
        stoker.read(tmp_path / "a.parquet"),
    ):
        (batch,) = stoker.Loader(data, 2)
        assert batch["vector"].dtype == torch.bfloat16
        assert batch["vector"].tolist() == [[1.5, -2.0], [0.25, 8.0]]
        assert "one" not in batch or batch["one"].tolist() == [1.5, -2.0]


def test_an_open_lance_dataset_is_read_at_its_own_version(tmp_path):
    first = lance.write_dataset(pa.table({"x": [1, 2]}), tmp_path)
    second = lance.write_dataset(pa.table({"x": [3]}), tmp_path, mode="append")
    assert column_of(stoker.read_lance(first), "x") == [1, 2]
    assert column_of(stoker.read_lance(second), "x") == [1, 2, 3]
    assert column_of(stoker.read_lance(second, version=1), "x") == [1, 2]
    with pytest.raises(stoker.ConfigError, match="default filter"):
        stoker.read_lance(lance.dataset(tmp_path, default_scan_options={"filter": "x > 1"}))
    with pytest.raises(stoker.ConfigError, match="from_table"):
        stoker.read_lance(lance.write_dataset(pa.table({"x": [1]}), "memory://a"))


def test_tar_members_are_what_webdataset_decodes(tmp_path):
    members = {"cls": 3, "cls2": 4, "text": "é", "transcript": "b", "json": {"a": 1}, "jsn": ["x"], "id": 7}
    with webdataset.TarWriter(path := str(tmp_path / "a.tar")) as writer:
        writer.write({"__key__": "k", **members, "npy": np.eye(2)})
    (theirs,) = webdataset.WebDataset(path, shardshuffle=False).decode()
    data, (doubt,) = with_doubts(stoker.read, path)
    assert data[0]["id"] == b"7"
    assert 'types={"id": "int64"}' in doubt
    (ours,) = rows_of(opened(stoker.read, path, types={"id": "int64"}))
    assert ours == {name: plain(theirs[name]) for name in ["__key__", "npy", *members]}
    assert stoker.read(path, types={"text": "stored", "id": "stored"})[0]["text"] == "é".encode()


def test_columns_that_need_no_conversion_are_read_without_a_wrapper(tmp_path):
    vectors = pa.FixedSizeListArray.from_arrays(pa.array(np.zeros(8, np.float32)), 4)
    table = pa.table({"id": [1, 2], "score": [0.5, 1.5], "tokens": [[1], []], "vector": vectors})
    pq.write_table(table, tmp_path / "a.parquet")
    lance.write_dataset(table, tmp_path / "a.lance")
    sources = [source_of(stoker.read, tmp_path / name) for name in ("a.parquet", "a.lance")]
    assert [type(source).__name__ for source in sources] == ["ParquetSource", "LanceSource"]
