import contextlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from stoker.core.errors import DataError
from stoker.sources.tables import native
from stoker.sources.tables.parquet import open_parquet
from stoker.sources.tables.parquet_groups import RowGroup
from tests.sources.tables.reading import LOCAL, read_rows, table_values

pytestmark = pytest.mark.skipif(native.kernel is None, reason="the Parquet kernel was not built")


def numbers(random, count):
    columns = {}
    for dtype in ("i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8", "M8[us]", "M8[D]"):
        distinct = random.integers(-(2**15), 2**15, 2 ** random.integers(0, 13)).astype(dtype)
        values = np.repeat(random.choice(distinct, count), random.choice([1, 1, 30], count))[:count]
        columns[dtype] = pa.array(values, mask=random.random(count) < random.choice([0, 0.01, 0.5, 1]))
    offsets = np.cumsum([0, *random.integers(1, random.choice([2, 5, 40]), count)])
    columns["lists"] = pa.ListArray.from_arrays(offsets, random.integers(0, 50_000, offsets[-1]))
    columns["tensor"] = pa.FixedShapeTensorArray.from_numpy_ndarray(random.random((count, 2, 3), np.float32))
    table = pa.table(columns).append_column(pa.field("required", pa.int64(), False), [np.arange(count)])
    return table


def write(path, table, random):
    options = {
        "compression": ["snappy", "none"],
        "use_dictionary": [True, True, False],
        "data_page_version": ["1.0", "2.0"],
        "data_page_size": [100, 5000, 1 << 20],
        "dictionary_pagesize_limit": [500, 1 << 20],
        "write_batch_size": [13, 1024],
        "write_page_checksum": [True, False, False],
    }
    pq.write_table(table, path, **{key: some[random.integers(len(some))] for key, some in options.items()})
    return path


@pytest.mark.parametrize("seed", range(20))
def test_the_kernel_alone_reads_what_pyarrow_wrote(tmp_path, monkeypatch, seed):
    monkeypatch.delattr(RowGroup, "_decode_in_pyarrow")
    random = np.random.default_rng(seed)
    table = numbers(random, int(random.choice([1, 9, 700, 5000])))
    source = open_parquet(write(tmp_path / "a.parquet", table, random), None, LOCAL)
    for name, column in source.read(0, np.arange(len(table)), table.schema.names).columns.items():
        assert pa.chunked_array([column]).cast(table[name].type) == table[name], name


def test_what_the_kernel_declines_is_read_by_pyarrow(tmp_path):
    table = pa.table(
        {"empty": [[1], []], "null": [[1], None], "hole": [[None], [2]], "delta": [1, 2], "z": [1, 2]}
    )
    options = {"column_encoding": {"delta": "DELTA_BINARY_PACKED"}, "compression": {"z": "zstd"}}
    pq.write_table(table, tmp_path / "a.parquet", use_dictionary=False, **options)
    assert read_rows(open_parquet(tmp_path, None, LOCAL)) == table_values(table)


@pytest.mark.parametrize("seed", range(4))
def test_damaged_pages_fail_or_read_as_in_pyarrow(tmp_path, seed):
    random = np.random.default_rng(seed)
    path = write(tmp_path / "a.parquet", numbers(random, 60).select(["i4", "f8", "lists"]), random)
    data, failures = path.read_bytes(), 0
    pages = len(data) - pq.read_metadata(path).serialized_size - 8
    for _ in range(60):
        damaged = bytearray(data)
        damaged[random.integers(4, pages)] = random.integers(256)
        path.write_bytes(damaged)
        try:
            found = read_rows(open_parquet(path, None, LOCAL))
        except DataError:
            failures += 1
            continue
        # The kernel does not look at a page's statistics, so it reads some that pyarrow refuses.
        with contextlib.suppress(OSError, pa.ArrowException):
            assert found == table_values(pq.ParquetFile(path).read())
    assert failures
