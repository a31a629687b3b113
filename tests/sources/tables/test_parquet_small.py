"""Small row groups are read many at once, and must give what they give one at a time."""

import itertools

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stoker
from stoker.sources.tables import native
from stoker.sources.tables.parquet import ParquetSource, open_parquet
from tests.sources.tables.reading import LOCAL, every_type, read_rows, values_of
from tests.sources.tables.test_native import numbers, write


def write_parts(folder, files, rows=10):
    for number in range(files):
        ids = np.arange(number * rows, (number + 1) * rows)
        table = pa.table({"id": ids, "name": [f"item {n}" for n in ids]})
        pq.write_table(table, folder / f"{number:03}.parquet", compression="none")


@pytest.mark.parametrize("has_kernel", [True, False])
@pytest.mark.parametrize("kind", ["numbers", "every type"])
def test_row_groups_read_together_hold_what_each_holds_alone(tmp_path, monkeypatch, kind, has_kernel):
    random = np.random.default_rng(0)
    unwritable = ["runs", "sparse", "dense", "list_view", "view", "lists", "vector"]
    table = numbers(random, 150) if kind == "numbers" else every_type().drop_columns(unwritable)
    for number, start in enumerate(range(0, 150, 25)):
        (folder := tmp_path / f"part={number // 2}").mkdir(exist_ok=True)
        write(folder / f"{number}.parquet", table[start : start + 25], random)
    source = open_parquet(tmp_path, None, LOCAL)
    names, expected = source.schema.names, read_rows(source)
    assert source.joined_blocks(names, in_order=False).tolist() == [0, 6]
    monkeypatch.delattr(ParquetSource, "_read_block")
    monkeypatch.setattr(native, "kernel", native.kernel if has_kernel else None)
    for rows in (np.arange(150), np.array([30, 31, 49, 100, 149])):
        for some in (names, names[::-3], ["part"]):
            found = source.read(0, rows, some).columns
            assert {name: values_of(column) for name, column in found.items()} == {
                name: [expected[name][row] for row in rows] for name in some
            }


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"shuffle": True, "shuffle_window": 200}])
def test_a_loader_gets_every_row_of_small_files_whose_types_differ(tmp_path, options):
    write_parts(tmp_path, 80)
    odd = pq.read_table(path := tmp_path / "007.parquet")
    pq.write_table(odd.set_column(0, "id", odd["id"].cast(pa.int16())), path, row_group_size=3)
    batches = list(stoker.Loader(stoker.read_parquet(tmp_path), 64, **options))
    rows = [pair for batch in batches for pair in zip(batch["id"].tolist(), batch["name"], strict=True)]
    assert (sorted(rows) if options else rows) == [(n, f"item {n}") for n in range(800)]


@pytest.mark.parametrize("column", [0, 1])
@pytest.mark.parametrize("bad", [0, 4])
def test_a_damaged_small_file_costs_only_its_own_rows(tmp_path, bad, column):
    write_parts(tmp_path, 9)
    path = tmp_path / f"{bad:03}.parquet"
    data, start = path.read_bytes(), pq.read_metadata(path).row_group(0).column(column).data_page_offset
    path.write_bytes(data[:start] + b"\xff" * 20 + data[start + 20 :])
    source = open_parquet(tmp_path, None, LOCAL)
    stored = source.read(0, np.arange(90), ["id", "name"])
    assert sorted(stored.faults) == list(range(10 * bad, 10 * bad + 10))
    assert all(f"{path.name}, row group 0" in str(error) for error in stored.faults.values())
    rows = zip(values_of(stored.columns["id"]), values_of(stored.columns["name"]), strict=True)
    assert [row for at, row in enumerate(rows) if at // 10 != bad] == [
        (n, f"item {n}") for n in range(90) if n // 10 != bad
    ]


def test_damaged_lists_in_a_small_file_leave_those_of_its_neighbours_as_they_are(tmp_path):
    lists = [[str(n)] * (n % 3) for n in range(27)]
    for number in range(3):
        table = pa.table({"lists": lists[9 * number : 9 * number + 9]})
        pq.write_table(table, tmp_path / f"{number}.parquet", compression="none")
    data = (path := tmp_path / "1.parquet").read_bytes()
    pages_end = len(data) - pq.read_metadata(path).serialized_size - 8
    for at, change in itertools.product(range(pages_end - 30, pages_end), (1, 2, 4, 64)):
        path.write_bytes(data[:at] + bytes([data[at] ^ change]) + data[at + 1 :])
        found = open_parquet(tmp_path, None, LOCAL).read(0, np.arange(27), ["lists"]).columns["lists"]
        assert found[:9].to_pylist() + found[18:].to_pylist() == lists[:9] + lists[18:]
