import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stoker
from stoker.sources.tables.arrow import open_arrow
from stoker.sources.tables.npy import open_numpy
from stoker.sources.tables.parquet import open_parquet
from stoker.sources.tables.sizes import SIZES_VERSION
from tests.sources.tables.reading import GOLDEN, LOCAL, check_source, read_rows, table_values

pytest.importorskip("obstore")


def test_an_indexed_parquet_epoch_fetches_only_its_columns(server):
    random = np.random.default_rng(0)
    table = pa.table({name: random.random(12_000) for name in "abcd"} | {"t": list(map(str, range(12_000)))})
    pq.write_table(table, server.root / "a.parquet", row_group_size=4000)
    metadata = pq.read_metadata(server.root / "a.parquet")
    needed = sum(metadata.row_group(n).column(c).total_compressed_size for n in range(3) for c in (0, 1, 4))
    local = open_parquet(server.root / "a.parquet", ["a", "b", "t"], LOCAL)
    open_parquet(server.url("a.parquet"), ["a", "b", "t"], LOCAL)
    server.take_count()
    source = open_parquet(server.url("a.parquet"), ["a", "b", "t"], LOCAL)
    server.requests.clear()
    assert read_rows(source) == table_values(table.select(["a", "b", "t"]))
    assert server.take_count() <= 1.1 * needed
    assert len(server.requests) <= 6
    assert (source.fingerprint, source.row_bytes) == (local.fingerprint, local.row_bytes)
    source.release()


def test_the_cached_row_sizes_keep_their_format(server, cache_home):
    pq.write_table(pa.table({"b": ["four"], "a": ["xy"], "n": [1]}), server.root / "a.parquet")
    open_parquet(server.url("a.parquet"), None, LOCAL).release()
    [index] = cache_home.glob("indexes/row-sizes-*")
    values = json.loads(index.read_bytes().splitlines()[2])["values"]
    assert {"version": SIZES_VERSION, **values} == json.loads((GOLDEN / "row-sizes.json").read_text())


def test_large_arrow_rows_take_a_request_each(server):
    random = np.random.default_rng(0)
    table = pa.table({"data": [random.bytes(30_000) for _ in range(60)], "n": range(60)})
    for number in range(2):
        with pa.ipc.new_stream(server.root / f"{number}.arrow", table.schema) as writer:
            writer.write_table(table.slice(30 * number, 30), 10)
    source = open_arrow(server.url("{0..1}.arrow"), None, None, LOCAL)
    check_source(source, table_values(table))
    server.take_count()
    server.requests.clear()
    read_rows(source, [55, 2, 29])
    assert (server.take_count(), len(server.requests)) == (90_000, 3)
    source.release()


def test_numpy_files_are_read_by_ranges(server):
    values = np.arange(600).reshape(200, 3)
    np.savez_compressed(server.root / "a.npz", x=values)
    np.savez(server.root / "b.npz", x=-values)
    source = open_numpy([server.url("a.npz"), server.url("b.npz")], None, LOCAL)
    check_source(source, {"x": np.concatenate([values, -values]).tolist()})
    source.release()


def test_a_remote_table_names_images_beside_it_but_no_local_files(server):
    (server.root / "a b.jpg").write_bytes(b"image")
    paths = ["a b.jpg", server.url("a b.jpg"), str(server.root / "a b.jpg")]
    pq.write_table(
        pa.table({"image": [{"bytes": None, "path": path} for path in paths]}), server.root / "a.parquet"
    )
    source = open_parquet(server.url("a.parquet"), None, LOCAL)
    stored = source.read(0, np.arange(3), ["image"])
    assert stored.columns["image"].to_pylist() == [b"image", b"image", None]
    assert "may not name local files" in str(stored.faults[2])
    source.release()


def test_lance_reads_through_its_own_store_and_shows_no_secret(s3):
    lance = pytest.importorskip("lance")
    options = s3.options | {"allow_http": True, "region": "us-east-1"}
    table = pa.table({"n": range(50), "text": list(map(str, range(50)))})
    lance.write_dataset(table, "s3://data/tables/a.lance", storage_options=options | {"allow_http": "true"})
    dataset = stoker.read_lance("s3://data/tables/a.lance", storage_options=options)
    with stoker.Loader(dataset, 50, output="numpy") as loader:
        [batch] = loader
    assert {"n": batch["n"].tolist(), "text": batch["text"]} == table.to_pydict()
    assert options["secret_access_key"] not in repr(dataset)
    with pytest.raises(FileNotFoundError, match=r"none\.lance"):
        stoker.read_lance("s3://data/tables/none.lance", storage_options=options)
