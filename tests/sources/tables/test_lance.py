import pickle
import shutil

import numpy as np
import pyarrow as pa
import pytest

import stoker
from stoker.core.errors import ConfigError, DataError
from stoker.sources.tables import lance as source_module
from tests.sources.tables.reading import LOCAL, check_source, read_rows, table_values

lance = pytest.importorskip("lance")


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(source_module, "_BLOCK_BYTES", 40_000)


def opened(path, columns=None, version=None):
    return source_module.open_lance(path, version, columns, LOCAL)


def rows(start, stop):
    values = np.random.default_rng(start).random((stop - start, 64), np.float32)
    return pa.table(
        {
            "n": range(start, stop),
            "text": [None if number % 5 == 0 else str(number) for number in range(start, stop)],
            "vector": pa.FixedSizeListArray.from_arrays(values.ravel(), 64),
            "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(-values.reshape(-1, 8, 8)),
        }
    )


def expected(dataset):
    return table_values(dataset.to_table(with_row_id=True))


@pytest.mark.parametrize("stable", [False, True])
@pytest.mark.parametrize("version", ["2.0", "stable"])
def test_exactly_the_live_rows_are_read(tmp_path, version, stable):
    dataset = lance.write_dataset(
        rows(0, 500),
        tmp_path,
        max_rows_per_file=150,
        data_storage_version=version,
        enable_stable_row_ids=stable,
    )
    dataset.delete("(n < 100 and n % 3 = 0) or (n >= 150 and n < 300)")
    dataset.add_columns({"twice": "n * 2"})
    dataset.update({"text": "'changed'"}, "n = 460")
    dataset.drop_columns(["n"])
    source = opened(tmp_path, [*dataset.schema.names, "_rowid"])
    assert source.schema.field("_rowid").type == pa.int64()
    check_source(source, expected(dataset))
    check_source(pickle.loads(pickle.dumps(source)), expected(dataset))
    assert read_rows(source, columns=["_rowid"])["_rowid"] == expected(dataset)["_rowid"]
    assert "_rowid" not in opened(tmp_path).schema.names


@pytest.mark.parametrize("version", ["2.0", "stable"])
def test_plain_vectors_are_read_from_their_pages(tmp_path, fetched, version):
    lance.write_dataset(rows(0, 200), tmp_path, data_storage_version=version)
    assert read_rows(opened(tmp_path, ["vector"])) == table_values(rows(0, 200).select(["vector"]))
    assert sum(fetched) == 200 * 64 * 4


def test_vectors_with_nulls_and_replaced_columns_are_right(tmp_path):
    vectors = pa.array([[1.0] * 64, None, [None] * 64], pa.list_(pa.float32(), 64))
    dataset = lance.write_dataset(rows(0, 3).set_column(2, "vector", vectors), tmp_path)
    check_source(opened(tmp_path), table_values(dataset.to_table()))
    dataset.drop_columns(["vector"])
    dataset.merge(rows(0, 3).select(["n", "vector"]), "n")
    dataset.alter_columns({"path": "vector", "name": "renamed"})
    check_source(opened(tmp_path), table_values(dataset.to_table()))


def test_the_version_is_pinned_when_opened(tmp_path):
    lance.write_dataset(rows(0, 100), tmp_path).tags.create("first", 1)
    source = opened(tmp_path)
    lance.write_dataset(rows(100, 150), tmp_path, mode="append").delete("n < 10")
    source.release()
    for pinned in (source, opened(tmp_path, version=1), opened(tmp_path, version="first")):
        assert read_rows(pinned)["n"] == list(range(100))
        assert pinned.fingerprint == source.fingerprint
    assert read_rows(opened(tmp_path))["n"] == list(range(10, 150))
    assert opened(tmp_path).fingerprint != source.fingerprint
    with pytest.raises(ConfigError, match="The latest is 3"):
        opened(tmp_path, version=9)


def test_a_copy_has_the_same_fingerprint(tmp_path):
    lance.write_dataset(rows(0, 10), tmp_path / "a")
    a, b = opened(tmp_path / "a"), opened(shutil.copytree(tmp_path / "a", tmp_path / "b"))
    assert (a.fingerprint, a.row_bytes) == (b.fingerprint, b.row_bytes)
    assert a.cache_key() != b.cache_key()


def test_blobs_and_bfloat16_come_as_their_values(tmp_path):
    from lance.arrow import bfloat16_array

    half = pa.FixedSizeListArray.from_arrays(bfloat16_array([1.0, -2.0]), 2)
    schema = pa.schema(
        [pa.field("blob", pa.large_binary(), metadata={"lance-encoding:blob": "true"}), ("half", half.type)]
    )
    lance.write_dataset(pa.table([[b"content"], half], schema=schema), tmp_path, data_storage_version="2.1")
    (batch,) = stoker.Loader(stoker.read_lance(tmp_path), 1)
    assert batch["blob"] == [b"content"]
    assert (str(batch["half"].dtype), batch["half"].tolist()) == ("torch.bfloat16", [[1.0, -2.0]])


def test_missing_and_damaged_data_is_named(tmp_path):
    with pytest.raises(FileNotFoundError):
        opened(tmp_path / "none")
    with pytest.raises(DataError, match="Lance dataset"):
        opened(tmp_path)
    lance.write_dataset(rows(0, 100), tmp_path)
    [file] = (tmp_path / "data").iterdir()
    file.write_bytes(file.read_bytes()[:-200])
    with pytest.raises(DataError, match="fragment 0"):
        read_rows(opened(tmp_path))
