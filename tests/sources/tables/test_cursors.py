"""Open decoders of all sources stay within a share of the run's memory."""

import gc
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

import stoker
from stoker.core.buffers import BufferPool, read_buffers
from stoker.core.cursors import OpenCursors
from stoker.sources.tables import arrow
from tests.sources.reading import source_of

ROWS = 4000
MEMORY = 160 << 20


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.setattr(read_buffers, "pool", BufferPool(0, MEMORY))
    return read_buffers.pool


def held():
    gc.collect()
    return pa.total_allocated_bytes() + tracemalloc.get_traced_memory()[0]


def test_cursors_left_in_many_sources_share_one_limit(tmp_path, monkeypatch, pool):
    monkeypatch.setattr(arrow, "_MOST_AT_ONCE", 1000)
    values = np.random.default_rng(0).integers(0, 4, (ROWS, 2000), np.uint8)
    table = pa.table({"x": [row.tobytes() for row in values]})
    pq.write_table(table, tmp_path / "pages.parquet")
    pq.write_table(table, tmp_path / "one-page.parquet", use_dictionary=False, data_page_size=1 << 30)
    feather.write_feather(table, tmp_path / "a.arrow", compression="zstd")
    np.savez_compressed(tmp_path / "a.npz", x=values[:1000])
    readers = {".parquet": stoker.read_parquet, ".arrow": stoker.read_arrow, ".npz": stoker.read_numpy}
    for path in tmp_path.iterdir():
        sources = [source_of(readers[path.suffix], path) for _ in range(90 if path.suffix == ".npz" else 25)]
        tracemalloc.start()
        try:
            before = held()
            for source in sources:
                source.read(0, np.arange(5), ["x"])
            assert MEMORY / 40 < held() - before < MEMORY / 5 * 1.1, path.name
            # Both a cursor that was closed and one that is still open go on with the right rows.
            for source in (sources[0], sources[-1]):
                found = source.read(0, np.array([700]), ["x"]).columns["x"][0]
                assert bytes(found.as_py() if path.suffix != ".npz" else found) == values[700].tobytes()
            del found
            pool.cursors.clear()
            assert held() - before < 1 << 20
        finally:
            tracemalloc.stop()


def test_the_least_recently_used_cursor_goes_first_and_the_newest_always_stays():
    cursors, owner = OpenCursors(500 << 20), object()
    for name in "abc":
        cursors.keep(owner, name, 10, name, 40 << 20)
    assert [cursors.take(owner, "a", 10), cursors.take(owner, "b", 9)] == [None, None]
    assert [cursors.take(object(), "b", 10), cursors.take(owner, "b", 10)] == [None, "b"]
    cursors.keep(owner, "huge", 0, "huge", 1 << 30)
    assert cursors.nbytes == 1 << 30
    cursors.close()
    cursors.keep(owner, "late", 0, "late", 1)
    assert cursors.nbytes == 0


def test_a_row_group_of_unusually_large_rows_is_read_in_parts(tmp_path, fetched):
    rng = np.random.default_rng(0)
    table = pa.table({"x": [rng.bytes(40_000 if 100 <= row < 200 else 1) for row in range(10_000)]})
    pq.write_table(table, tmp_path / "a.parquet", 100, use_dictionary=False, write_batch_size=5)
    source = source_of(stoker.read_parquet, tmp_path)
    fetched.clear()
    assert source.read(1, np.arange(3), ["x"]).columns["x"].to_pylist() == table["x"][100:103].to_pylist()
    assert sum(fetched) < 2_000_000
    source.release()
