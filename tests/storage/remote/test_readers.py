"""Every format over HTTP and S3, through the public API, with the bytes counted."""

import io
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import stoker
from tests.storage.trees import make_tree

ROWS = 240


def write_tar(table, path):
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as archive:
        for row in table.to_pylist():
            for extension, value in row.items():
                data = str(value).encode()
                member = tarfile.TarInfo(f"{row['cls']}.{extension}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))


WRITERS = {
    "parquet": lambda table, path: pq.write_table(table, path, row_group_size=15, write_statistics=False),
    "arrow": lambda table, path: pyarrow.feather.write_feather(table, path, "uncompressed", chunksize=15),
    "csv": pyarrow.csv.write_csv,
    "tar": write_tar,
}


@pytest.fixture(params=WRITERS)
def shards(request, server):
    """The shards' name as a brace range, and their total size."""
    rng = np.random.default_rng(0)
    table = pa.table({"cls": range(ROWS), "txt": ["x" + rng.bytes(10_000).hex() for _ in range(ROWS)]})
    for at in range(8):
        WRITERS[request.param](table.slice(at * 30, 30), server.root / f"part-{at}.{request.param}")
    return f"part-{{0..7}}.{request.param}", sum(path.stat().st_size for path in server.root.iterdir())


def epoch(dataset, number=0, **options):
    """Stops at the last batch, and leaves the next epoch to a new loader."""
    with stoker.Loader(dataset, 16, shuffle=True, output="numpy", **options) as loader:
        loader.set_epoch(number)
        return [row for batch in loader for row in zip(batch["cls"].tolist(), batch["txt"], strict=True)]


def test_rows_and_order_are_those_of_the_local_copy_despite_faults(server, shards):
    name, _ = shards
    for path in server.root.iterdir():
        server.fail(path.name, "503", "short", None, "reset", "429")
    assert epoch(stoker.read(server.url(name))) == epoch(stoker.read(server.root / name))


def test_a_bucket_gives_the_rows_of_the_local_copy(server, s3, shards):
    prefix = shards[0].rpartition(".")[2]
    s3.put({f"{prefix}/{path.name}": path.read_bytes() for path in server.root.iterdir()})
    assert epoch(stoker.read(f"s3://data/{prefix}", storage_options=s3.options)) == epoch(
        stoker.read(server.root)
    )


def test_signed_urls_that_open_nothing_else_are_enough(server, shards):
    server.allows = lambda request: request.method == "GET" and request.query == f"sig={request.name}"
    urls = [f"{server.url(path.name)}?sig={path.name}" for path in sorted(server.root.iterdir())]
    assert epoch(stoker.read(urls)) == epoch(stoker.read(server.root))


def test_once_indexed_an_epoch_fetches_little_more_than_its_bytes(server, shards):
    name, size = shards
    stoker.read(server.url(name))
    server.take_count()
    assert len(epoch(stoker.read(server.url(name)), num_workers=0)) == ROWS
    assert 0.9 * size <= server.take_count() <= 1.1 * size


@pytest.mark.parametrize(("room", "most"), [(1.2, 0), (0.5, 0.6)])
def test_the_cache_spares_the_second_epoch(server, shards, room, most):
    name, size = shards
    dataset = stoker.read(server.url(name), cache_size=int(room * size))
    epoch(dataset, num_workers=0)
    server.take_count()
    assert len(epoch(dataset, 1, num_workers=0)) == ROWS
    assert server.take_count() <= most * size


def test_with_fixed_shares_a_rank_of_eight_needs_a_cache_of_about_an_eighth(server, shards):
    name, size = shards
    # Each file's few small reads of metadata take a 4 KiB block apiece, which shows in data as small as this.
    dataset = stoker.read(server.url(name), cache_size=size // 8 + 48 * 4096)
    rank = {"rank": 5, "world_size": 8, "fixed_shares": True, "num_workers": 0}
    # Data that fits one window is shared out row by row, so the window is made smaller than the data.
    rank["shuffle_window"] = ROWS // 8
    first = epoch(dataset, **rank)
    server.take_count()
    assert sorted(epoch(dataset, 1, **rank)) == sorted(first)
    assert server.take_count() == 0


def test_a_list_of_urls_is_a_class_folder_and_shows_no_credentials(server):
    names = [f"{kind}/{at:02}.jpg" for kind in ("cat", "dog") for at in range(20)]
    make_tree(server.root, names[:-1])
    dataset = stoker.read([server.url(name).replace("//", "//me:s3cret@") + "?sig=s3cret" for name in names])
    with stoker.Loader(dataset, 64, on_error="skip", output="numpy") as loader:
        (batch,) = loader
        shown = repr([dataset, loader.state_dict(), loader.report().errors, str(loader.report())])
    assert batch["path"] == [data.decode() for data in batch["image"]] == names[:-1]
    assert batch["label"].tolist() == [0] * 20 + [1] * 19
    assert server.url(names[-1]) in shown
    assert "s3cret" not in shown
    with pytest.raises(FileNotFoundError, match=r"none\.jpg"):
        stoker.read_images(server.url("none.jpg"))


@pytest.mark.parametrize("rows", [20, 1000])
@pytest.mark.parametrize("codec", ["zstd", "gzip"])
def test_opening_downloads_a_compressed_file_once(server, codec, rows):
    rng, path = np.random.default_rng(0), server.root / f"a.jsonl.{codec[:3].replace('i', '')}"
    texts = [f"x{rng.bytes(2000).hex()}" for _ in range(rows)]
    with pa.CompressedOutputStream(path, codec) as out:
        out.write("".join(f'{{"text": "{text}"}}\n' for text in texts).encode())
    dataset = stoker.read(server.url(path.name))
    assert len(dataset) == rows
    # Telling the format takes up to 4 KiB.
    assert server.take_count() <= path.stat().st_size + 5000
    assert [dataset[row]["text"] for row in (0, rows - 1)] == [texts[0], texts[-1]]
