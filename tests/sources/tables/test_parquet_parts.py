"""Any rows of a large row group come out as pyarrow reads them, from little more than their own pages."""

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from stoker.core.buffers import BufferPool, read_buffers
from stoker.core.errors import DataError
from stoker.sources.tables import native, parquet, parquet_parts
from tests.sources.tables.reading import GOLDEN, LOCAL, every_type, read_rows, table_values

ROWS = 3000


@pytest.fixture(autouse=True, params=["native", "pyarrow"])
def small_limits(request, monkeypatch):
    if request.param == "pyarrow":
        monkeypatch.setattr(native, "kernel", None)
    elif native.kernel is None:
        pytest.skip("the Parquet kernel was not built")
    monkeypatch.setattr(parquet, "_SMALL_BYTES", 1)
    monkeypatch.setattr(parquet, "_MOST_AT_ONCE", 200_000)
    monkeypatch.setattr(parquet_parts, "_GAP", 8)
    monkeypatch.setattr(read_buffers, "pool", BufferPool(0))


def table_of(rows=ROWS):
    random = np.random.default_rng(0)
    lists = [list(range(n, n + random.integers(1, 40))) for n in range(rows)]
    return pa.table(
        {
            "float": random.random(rows, "f4"),
            "few": random.integers(0, 5, rows),
            "late_nulls": [None if n > rows // 2 and n % 7 == 0 else n for n in range(rows)],
            "text": [None if n % 11 == 0 else str(n) * (n % 9) for n in range(rows)],
            "list": lists,
            "holes": [None if n % 13 == 0 else own[: n % 4] for n, own in enumerate(lists)],
            "vector": pa.FixedSizeListArray.from_arrays(random.random(rows * 6), 6),
            "nested": [[own[:2], [], own[2:4]][: n % 4] for n, own in enumerate(lists)],
            "struct": [{"a": n, "b": str(n) * 9} for n in range(rows)],
        }
    )


def check_stripes(path, rounds=5):
    """Reads several stripes of each row group at once, from front to back, and then scattered rows."""
    source, expected = parquet.open_parquet(path, None, LOCAL), table_values(pq.ParquetFile(path).read())
    count, random = int(source.blocks.sum()), np.random.default_rng(1)
    turn = (np.arange(count) + count // 7) % max(count // 3, 1) * rounds // max(count // 3, 1)
    reads = [np.flatnonzero(turn == n) for n in range(rounds)]
    reads += [np.flatnonzero(random.random(count) < share) for share in (0.02, 0.3)]
    for rows in filter(len, reads):
        found = read_rows(source, rows.tolist())
        assert found == {name: [values[row] for row in rows] for name, values in expected.items()}, path.name


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dictionary_pagesize_limit": 2000, "write_page_checksum": True},
        {"compression": "none", "use_dictionary": False},
        {"compression": "zstd", "data_page_version": "2.0", "write_page_index": True},
        {"compression": "gzip"},
        {"compression": "lz4"},
        {"compression": "brotli", "use_dictionary": False, "column_encoding": {"few": "DELTA_BINARY_PACKED"}},
    ],
    ids=str,
)
def test_parts_equal_the_whole_however_pyarrow_wrote_them(tmp_path, options):
    pq.write_table(table_of(), tmp_path / "a.parquet", data_page_size=1500, write_batch_size=50, **options)
    check_stripes(tmp_path / "a.parquet")


def test_parts_equal_the_whole_as_polars_wrote_them(tmp_path):
    pl.from_arrow(table_of()).write_parquet(tmp_path / "a.parquet", data_page_size=1500)
    check_stripes(tmp_path / "a.parquet")


def test_pages_that_start_inside_a_row_are_not_entered():
    """pyarrow 12 wrote this file. Until later versions, it ended a page of lists after any value."""
    check_stripes(GOLDEN / "pages-inside-rows.parquet")


def test_every_type_can_be_read_in_parts(tmp_path):
    table = every_type().drop_columns(["runs", "sparse", "dense", "list_view", "vector", "lists", "view"])
    pq.write_table(table, tmp_path / "a.parquet", data_page_size=1, write_batch_size=7)
    check_stripes(tmp_path / "a.parquet")


def test_the_public_files_can_be_read_in_parts(public_data):
    for path in (public_data / "parquet").glob("*.parquet"):
        if path.name not in ("incorrect_map_schema.parquet", "int96_from_spark.parquet"):
            check_stripes(path, 2)


def test_a_column_of_huge_pages_is_streamed_beside_the_others(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_parts, "MOST_PAGE_BYTES", 4000)
    pq.write_table(table_of(), tmp_path / "a.parquet", data_page_size=20_000, write_batch_size=500)
    check_stripes(tmp_path / "a.parquet")
    assert not parquet.open_parquet(tmp_path, None, LOCAL).grain().seeks


def test_stripes_read_each_page_about_once(tmp_path, fetched):
    random = np.random.default_rng(0)
    vectors = pa.FixedSizeListArray.from_arrays(random.random(60_000 * 4), 4)
    table = pa.table({"x": random.random(60_000), "vector": vectors})
    pq.write_table(table, tmp_path / "a.parquet", data_page_size=20_000, use_dictionary=False)
    source = parquet.open_parquet(tmp_path, None, LOCAL)
    fetched.clear()
    for turn in range(40):
        source.read(0, np.flatnonzero(np.arange(60_000) % 20_000 // 500 == turn), ["x", "vector"])
    # Without the kernel, a page of lists is read once more, to count its rows.
    assert sum(fetched) < (1.3 if native.kernel else 2.3) * (tmp_path / "a.parquet").stat().st_size


@pytest.mark.parametrize("compression", ["snappy", "zstd"])
def test_the_grain_is_the_same_with_and_without_the_kernel(tmp_path, monkeypatch, compression):
    options = {"data_page_size": 3000, "dictionary_pagesize_limit": 9000, "compression": compression}
    pq.write_table(table_of(), tmp_path / "a.parquet", write_batch_size=50, **options)
    monkeypatch.setattr(parquet_parts, "_LEAST_RUN_BYTES", 1)
    grain = parquet.open_parquet(tmp_path, None, LOCAL).grain()
    monkeypatch.setattr(native, "kernel", None)
    assert parquet.open_parquet(tmp_path, None, LOCAL).grain() == grain
    assert 10 < grain.piece < ROWS / 4


def test_damage_in_any_place_is_a_data_error_or_gives_rows(tmp_path):
    path, random, errors = tmp_path / "a.parquet", np.random.default_rng(0), 0
    pq.write_table(table_of(200), path, data_page_size=100, write_batch_size=10)
    good = path.read_bytes()
    data_end = len(good) - pq.read_metadata(path).serialized_size - 8
    for _ in range(60):
        at = random.integers(4, data_end - 20)
        path.write_bytes(good[:at] + random.bytes(20) + good[at + 20 :])
        try:
            source = parquet.open_parquet(path, None, LOCAL)
            source.grain()
            columns = source.read(0, np.arange(120, 200), source.schema.names).columns
            assert {len(column) for column in columns.values()} == {80}
        except DataError as error:
            errors += "a.parquet" in str(error)
    assert errors > 20
