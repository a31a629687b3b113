"""The table readers as a user meets them: through `stoker.Loader`."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stoker
from tests.sources.tables.reading import comparable, every_type


class NoTensorError(Exception):
    pass


def batches(dataset, size, **options):
    with stoker.Loader(dataset, size, output="numpy", **options) as loader:
        return list(loader)


def numeric_leaf(kind):
    kind = getattr(kind, "storage_type", kind)
    if hasattr(kind, "value_type"):
        return numeric_leaf(kind.value_type)
    tests = (pa.types.is_primitive, pa.types.is_decimal)
    return kind if any(test(kind) for test in tests) and "interval" not in str(kind) else None


def numbers(scalar):
    if isinstance(scalar, pa.ExtensionScalar | pa.DictionaryScalar) and scalar.is_valid:
        return numbers(scalar.value)
    if not scalar.is_valid:
        return None
    if isinstance(scalar, pa.ListScalar):
        return [numbers(item) for item in scalar.values]
    if pa.types.is_temporal(scalar.type):
        return scalar.value
    return float(scalar.as_py()) if pa.types.is_decimal(scalar.type) else scalar.as_py()


def stacked(values, floating):
    """Nested lists of one shape. In floats, a null takes the shape of its neighbours."""
    if None in values and not floating:
        raise NoTensorError
    lists = [value for value in values if isinstance(value, list)]
    if not lists:
        return [float("nan") if value is None else value for value in values]
    if len(set(map(len, lists))) > 1:
        raise NoTensorError
    size = len(lists[0])
    items = stacked([item for value in values for item in value or [None] * size], floating)
    return [items[row * size : (row + 1) * size] for row in range(len(values))]


def as_documented(column):
    """What the table of docs/formats.md makes of a column, by pyarrow's scalars alone."""
    if pa.types.is_dictionary(column.type):
        return as_documented(column.dictionary_decode())
    if pa.types.is_struct(column.type):
        return dict(zip(column.type.names, map(as_documented, column.flatten()), strict=True))
    leaf = numeric_leaf(column.type)
    if leaf is None:
        return column.to_pylist()
    return stacked(
        [numbers(scalar) for scalar in column], pa.types.is_floating(leaf) or pa.types.is_decimal(leaf)
    )


def plain(delivered):
    if isinstance(delivered, dict):
        return {name: plain(member) for name, member in delivered.items()}
    return delivered.tolist() if isinstance(delivered, np.ndarray) else delivered


def check_batches(dataset, table):
    table, expected = table[:300], {}
    dataset = dataset.take(len(table))
    for name in table.schema.names:
        try:
            expected[name] = as_documented(table[name].combine_chunks())
        except NoTensorError:
            with pytest.raises(stoker.DataError, match=f'column "{name}'):
                batches(dataset.select(name), len(table), num_workers=0)
    if expected:
        [batch] = batches(dataset.select(*expected), len(table), num_workers=0)
        for name, values in expected.items():
            assert comparable(plain(batch[name])) == comparable(values), name


def test_every_type_is_delivered_as_documented():
    table = every_type().drop_columns("tensor")
    check_batches(stoker.from_table(table), table)


@pytest.mark.parametrize("folder", ["parquet", "arrow"])
def test_each_public_file_gives_pyarrows_values_or_a_refusal(public_data, folder, subtests):
    readers = {".parquet": pq.ParquetFile, ".stream": pa.ipc.open_stream, ".arrow_file": pa.ipc.open_file}
    for path in sorted((public_data / folder).iterdir()):
        if path.suffix not in readers:
            continue
        with subtests.test(path.name):
            if any(word in path.name for word in ("incorrect_map", "duplicate_fieldnames", "union")):
                with pytest.raises(stoker.DataError, match=path.name):
                    stoker.read(path)
                continue
            reader, dataset = readers[path.suffix](path), stoker.read(path)
            table = reader.read() if folder == "parquet" else reader.read_all()
            assert len(dataset) == len(table)
            # pyarrow has no Python values for the two older kinds of interval.
            for field in table.schema:
                if str(field.type) in ("month_interval", "day_time_interval"):
                    table = table.drop_columns(field.name)
                    with pytest.raises(stoker.DataError, match=f'"{field.name}".*{field.type}'):
                        batches(dataset.select(field.name), 1)
            if len(table):
                check_batches(dataset, table)


@pytest.fixture(params=["parquet", "arrow", "lance", "numpy", "memory"])
def numbered(request, tmp_path):
    """6,000 rows, whose vectors repeat their number."""
    ids = np.arange(6000)
    vectors = np.repeat(ids.astype(np.float32), 64).reshape(-1, 64)
    table = pa.table({"id": ids, "vector": pa.FixedSizeListArray.from_arrays(vectors.ravel(), 64)})
    if request.param == "parquet":
        pq.write_table(table, tmp_path / "a.parquet", row_group_size=700)
    elif request.param == "arrow":
        options = pa.ipc.IpcWriteOptions(compression="lz4")
        with pa.ipc.new_file(tmp_path / "a.arrow", table.schema, options=options) as writer:
            writer.write_table(table, 700)
    elif request.param == "lance":
        pytest.importorskip("lance").write_dataset(table, tmp_path, max_rows_per_file=700)
    elif request.param == "numpy":
        np.savez_compressed(tmp_path / "a.npz", id=ids, vector=vectors)
    return stoker.from_table(table) if request.param == "memory" else stoker.read(tmp_path)


def test_shuffled_ranks_see_every_row_once(numbered):
    options = {"shuffle": True, "shuffle_window": 900, "world_size": 3}
    found = [batch for rank in range(3) for batch in batches(numbered, 128, rank=rank, **options)]
    assert sorted(np.concatenate([batch["id"] for batch in found])) == list(range(6000))
    assert all((batch["vector"] == batch["id"][:, None]).all() for batch in found)
    assert found[0]["vector"].dtype == np.float32


def test_an_append_during_an_epoch_is_not_seen(tmp_path):
    lance = pytest.importorskip("lance")
    lance.write_dataset(pa.table({"n": range(1000)}), tmp_path, max_rows_per_file=100)
    seen = []
    with stoker.Loader(stoker.read_lance(tmp_path, columns=["n", "_rowid"]), 250, num_workers=0) as loader:
        for batch in loader:
            lance.write_dataset(pa.table({"n": [-1]}), tmp_path, mode="append").delete("n % 2 = 1")
            seen += zip(batch["n"].tolist(), batch["_rowid"].tolist(), strict=True)
    assert seen == [(n, n // 100 << 32 | n % 100) for n in range(1000)]


def test_a_damaged_row_group_alone_is_skipped(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"n": range(3000), "text": ["x"] * 3000}), path, row_group_size=100)
    data, start = (
        bytearray(path.read_bytes()),
        pq.read_metadata(path).row_group(29).column(1).data_page_offset,
    )
    data[start : start + 9] = b"\xff" * 9
    path.write_bytes(data)
    found = batches(stoker.read_parquet(path), 500, on_error="skip")
    assert np.concatenate([batch["n"] for batch in found]).tolist() == list(range(2900))
    with pytest.raises(stoker.DataError, match=r"a\.parquet, row group 29"):
        batches(stoker.read_parquet(path), 500)
