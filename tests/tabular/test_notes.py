"""What a writer says of a column holds in later steps."""

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow.compute as pc
from tfrecord import TFRecordWriter

import stoker


def in_each_form(frame, folder):
    frame.to_parquet(folder / "a.parquet")
    frame.to_feather(folder / "a.feather")
    return [stoker.from_table(frame), stoker.read(folder / "a.parquet"), stoker.read(folder / "a.feather")]


def test_ordered_categories_are_sorted_as_their_writer_sorts_them(tmp_path):
    values, order = ["high", "low", "medium", None], ["low", "unused", "medium", "high"]
    frame = pd.DataFrame({"level": pd.Categorical(values, order, True), "any": pd.Categorical(values, order)})
    for data in in_each_form(frame, tmp_path):
        assert data.rename({"level": "x"}).unique("x") == frame["level"].dropna().sort_values().tolist()
        assert data.unique("any") == ["high", "low", "medium"]
        assert data.encode({"level": order}, unknown=-1).unique("level") == [-1, 0, 2, 3]
    enum = pl.Series("level", values, pl.Enum(order))
    assert stoker.from_table(enum.to_frame()).unique("level") == enum.drop_nulls().sort().to_list()


def test_pandas_nan_is_filled_and_filtered_as_pandas_does(tmp_path):
    frame = pd.DataFrame({"x": np.array([1.5, np.nan, 3], np.float32), "y": [np.nan, 1, 2]})
    for data in in_each_form(frame, tmp_path):
        assert list(data.fill_null(0)) == frame.fillna(0).to_dict("records")
        assert [row["z"] for row in data.rename({"x": "z"}).fill_null({"z": 7})] == [1.5, 7, 3]
        assert [row["x"] for row in data.filter(pc.field("x").is_valid())] == [1.5, 3]
        assert [row["y"] for row in data.filter(pc.field("x").is_null())] == [1]
    data = stoker.from_table(frame)
    assert len(data.filter(pc.field("x").is_nan())) == 1
    assert data.map(lambda row: {"y": row["y"]}).fill_null(0)[0] == {"y": 0}
    assert np.isnan(data[1]["x"])
    assert np.isnan(stoker.from_table({"x": frame["x"].to_numpy()}).fill_null(0)[1]["x"])


def test_classes_follow_their_column_among_several():
    fine, coarse = ["oak", "rose", "elm"], ["tree", "flower"]
    features = datasets.Features(
        fine=datasets.ClassLabel(names=fine), coarse=datasets.ClassLabel(names=coarse)
    )
    data = stoker.from_table(datasets.Dataset.from_dict({"fine": [2, -1], "coarse": [0, 1]}, features))
    assert data.classes == data.drop("coarse").classes == fine
    assert data.select("coarse").classes == data.rename({"coarse": "label"}).classes == coarse
    assert data[1]["fine"] == -1


def test_a_feature_with_one_value_in_every_record_is_padded_as_in_any_other_file(tmp_path):
    writer = TFRecordWriter(str(tmp_path / "a.tfrecord"))
    for row in ({"tags": (4, "int")}, {"other": (0, "int")}, {"tags": (5, "int")}):
        writer.write(row)
    writer.close()
    data = stoker.read(tmp_path).select("tags")
    (batch,) = stoker.Loader(data.pad("tags", 2), 3)
    assert (batch["tags"].tolist(), batch["tags_length"].tolist()) == ([[4, 0], [0, 0], [5, 0]], [1, 0, 1])
    (batch,) = stoker.Loader(data.ragged("tags"), 3)
    assert batch["tags"].offsets.tolist() == [0, 1, 1, 2]
