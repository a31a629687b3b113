"""Files that Spark, Ray Data and TensorFlow wrote, against what their own readers gave."""

import json
import pickle
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tfrecord import TFRecordWriter

import stoker
from stoker.sources.conventions.tensors import SparkVectors
from stoker.sources.shards import example
from tests.doubts import with_doubts
from tests.sources.conventions.rows import column_of, opened, rows_of

WRITTEN = Path(__file__).parent / "written"


def expected(writer):
    return json.loads((WRITTEN / writer / "expected.json").read_text())


def test_sparks_rows_are_what_spark_reads():
    times = dict.fromkeys(["time", "until"], "timestamp[us]")
    assert rows_of(opened(stoker.read, WRITTEN / "spark/parquet", types=times)) == expected("spark")


def test_a_time_that_nanoseconds_cannot_hold_fails_its_row_and_names_the_unit():
    data = opened(stoker.read, WRITTEN / "spark/parquet").select("until")
    assert data[0]["until"] == expected("spark")[0]["until"] * 1000
    with pytest.raises(stoker.DataError, match=r'types=\{"until": "timestamp\[us\]"\}'):
        data[1]


def test_dense_and_sparse_vectors_make_one_tensor():
    data = stoker.read(WRITTEN / "spark/parquet", columns=["vector"], types={"vector": "float32"})
    (batch,) = stoker.Loader(data.take(3), 3, output="numpy")
    assert batch["vector"].dtype == np.float32
    assert batch["vector"].tolist() == [row["vector"] for row in expected("spark")[:3]]


def test_stored_gives_the_members_of_a_vector():
    data = stoker.read(WRITTEN / "spark/parquet", types={"vector": "stored"})
    assert data.select("vector.size", "vector.indices")[1]["vector"]["size"] == 3


@given(st.lists(st.tuples(st.booleans(), st.lists(st.sampled_from([0.0, 0.0, 1.5, -2.0]))), min_size=1))
def test_any_mixture_of_dense_and_sparse_vectors_is_made_dense(vectors):
    def stored(is_sparse, values):
        at = np.flatnonzero(values).tolist()
        sparse = {"type": 0, "size": len(values), "indices": at, "values": [values[i] for i in at]}
        return sparse if is_sparse else {"type": 1, "values": values}

    table = pa.table({"v": pa.array([stored(*one) for one in vectors], SparkVectors.MEMBERS)})
    assert column_of(stoker.from_table(table), "v") == [values for _, values in vectors]


@pytest.mark.parametrize(
    "vector",
    [
        {"size": 2, "indices": [2], "values": [1.0]},
        {"size": 2, "indices": [-1], "values": [1.0]},
        {"size": 2, "indices": [0, 1], "values": [1.0]},
        {"size": 2**31 - 1, "indices": [], "values": []},
    ],
)
def test_an_unsound_vector_fails_its_row_alone(vector):
    vectors = pa.array([{"type": 0, **vector}, {"type": 1, "values": [4.0, 5.0]}], SparkVectors.MEMBERS)
    data = stoker.from_table({"v": vectors})
    with pytest.raises(stoker.DataError, match="Spark vector"):
        data[0]
    (batch,) = stoker.Loader(data, 2, on_error="skip")
    assert batch["v"].tolist() == [[4, 5]]


def test_rays_tensors_have_their_shapes():
    assert rows_of(opened(stoker.read, WRITTEN / "ray/parquet")) == expected("ray")


@pytest.mark.parametrize("metadata", [b"[2, 3]", pickle.dumps((2, 3))])
def test_a_shape_is_read_as_each_version_of_ray_wrote_it(metadata):
    field = pa.field("x", pa.large_list(pa.int64()))
    marks = {"ARROW:extension:name": "ray.data.arrow_tensor_v2", "ARROW:extension:metadata": metadata}
    data = stoker.from_table(pa.table([[range(6), range(5)]], pa.schema([field.with_metadata(marks)])))
    assert data[0]["x"].tolist() == [[0, 1, 2], [3, 4, 5]]
    with pytest.raises(stoker.DataError, match=r"lacks its shape \(2, 3\)"):
        data[1]


def test_objects_that_ray_pickled_stay_bytes():
    field = pa.field(
        "x", pa.large_binary(), metadata={"ARROW:extension:name": "ray.data.arrow_pickled_object"}
    )
    table = pa.table([[pickle.dumps({1})]], pa.schema([field]))
    data, (doubt,) = with_doubts(stoker.from_table, table)
    assert "Ray pickled" in doubt
    assert data[0] == opened(stoker.from_table, table, types={"x": "stored"})[0] == {"x": pickle.dumps({1})}


def test_tensorflow_datasets_rows_are_what_it_reads():
    data = opened(stoker.read, WRITTEN / "tensorflow/pets/1.0.0")
    assert rows_of(data) == expected("tensorflow")
    assert data.classes == ["cat", "dog"]
    assert data[2]["flag"] is True


@pytest.mark.parametrize("kernel", [True, False])
def test_a_sequence_example_gives_a_list_of_steps(tmp_path, monkeypatch, kernel):
    if not kernel:
        monkeypatch.setattr(example, "_native", lambda: None)
    rows = [
        {"id": 1, "frames": [[1.0, 2.0], [3.0, 4.0]], "words": [[7], [8, 9]], "names": ["a", "b"]},
        {"id": 2, "frames": [[5.0, 6.0]], "words": [], "names": ["c"]},
    ]
    writer = TFRecordWriter(str(tmp_path / "a.tfrecord"))
    for row in rows:
        steps = {"frames": (row["frames"], "float"), "words": (row["words"], "int")}
        writer.write(
            {"id": (row["id"], "int")}, steps | {"names": ([n.encode() for n in row["names"]], "byte")}
        )
    writer.close()
    assert rows_of(opened(stoker.read, tmp_path)) == rows


def write_tags(path, rows):
    writer = TFRecordWriter(str(path))
    for tags in rows:
        writer.write({"tags": (tags, "int")})
    writer.close()
    return path


def test_a_feature_that_is_a_list_in_one_split_and_a_scalar_in_the_other_is_warned_of(tmp_path):
    train = write_tags(tmp_path / "train-00000-of-00008.tfrecord", [[1], [2, 3]])
    test = write_tags(tmp_path / "test-00000-of-00001.tfrecord", [[4], [5]])
    opened(stoker.read, train)
    _, (doubt,) = with_doubts(stoker.read, test)
    assert '"tags" is int64 here' in doubt
    assert column_of(opened(stoker.read, test, types={"tags": "list"}), "tags") == [[4], [5]]
