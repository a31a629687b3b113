"""A block source tells, from its metadata, where its rows are larger or smaller than the mean."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tfrecord import TFRecordWriter

import stoker
from tests.sources.reading import source_of
from tests.sources.shards.writers import recordio_bytes, tar_bytes, tfrecord_bytes

SIZES = [200, 200, 20_000, 2000]


def parts():
    rng = np.random.default_rng(0)
    return [[rng.bytes(size // 2).hex() for _ in range(50)] for size in SIZES]


def table_of(values):
    return pa.table({"id": np.arange(len(values)), "value": values})


def write_arrow(values, path):
    with pa.ipc.new_file(path, table_of(values).schema) as writer:
        writer.write_table(table_of(values), max_chunksize=20)


def write_tar(values, path):
    path.write_bytes(tar_bytes({f"{at}.txt": value.encode() for at, value in enumerate(values)}))


def write_tfrecord(values, path):
    examples = (TFRecordWriter.serialize_tf_example({"value": (value.encode(), "byte")}) for value in values)
    path.write_bytes(tfrecord_bytes(examples))


FORMATS = {
    "parquet": lambda values, path: pq.write_table(table_of(values), path, row_group_size=20),
    "arrow": write_arrow,
    "tar": write_tar,
    "tfrecord": write_tfrecord,
    "recordio": lambda values, path: path.write_bytes(recordio_bytes((1, one.encode()) for one in values)),
    "csv": lambda values, path: path.write_text("\n".join(["value", *values, ""])),
    "jsonl": lambda values, path: path.write_text("\n".join(json.dumps({"value": one}) for one in values)),
}


def assert_sizes_follow_the_values(source):
    expected = np.repeat(SIZES, 50)[np.cumsum(source.blocks) - 1]
    np.testing.assert_allclose(source.block_row_bytes() * source.row_bytes, expected, rtol=0.1, atol=300)


@pytest.mark.parametrize("name", FORMATS)
def test_the_size_of_a_row_in_each_block_is_known_without_reading(tmp_path, name):
    paths = [tmp_path / f"{at}.data" for at in range(len(SIZES))]
    for values, path in zip(parts(), paths, strict=True):
        FORMATS[name](values, path)
    source = source_of(getattr(stoker, f"read_{name}"), paths)
    for path in paths:
        path.unlink()
    assert_sizes_follow_the_values(source)


def test_lance_tells_the_size_of_a_row_in_each_fragment(tmp_path):
    lance = pytest.importorskip("lance")
    lance.write_dataset(table_of([one for part in parts() for one in part]), tmp_path, max_rows_per_file=50)
    assert_sizes_follow_the_values(source_of(stoker.read_lance, tmp_path))
    assert source_of(stoker.read_lance, tmp_path, columns=["id"]).block_row_bytes() is None


def test_columns_that_are_not_read_do_not_count(tmp_path):
    for at, values in enumerate(parts()):
        pq.write_table(table_of(values).append_column("tag", [["x" * 9] * 50]), tmp_path / f"{at}.parquet")
        members = {f"{row}.txt": value.encode() for row, value in enumerate(values)}
        (tmp_path / f"{at}.tar").write_bytes(
            tar_bytes(sorted((members | {f"{row}.cls": b"1" for row in range(50)}).items()))
        )
    assert source_of(stoker.read_parquet, tmp_path, columns=["id"]).block_row_bytes() is None
    for reader, column in [(stoker.read_parquet, "tag"), (stoker.read_tar, "cls")]:
        np.testing.assert_allclose(source_of(reader, tmp_path, columns=[column]).block_row_bytes(), 1)
