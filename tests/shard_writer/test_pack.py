import io
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import webdataset
from PIL import Image

import stoker
from stoker import image
from stoker.shard_writer import pack
from stoker.sources.shards import tar
from tests.sources.reading import rows_of, source_of
from tests.storage.faulty_http import server  # noqa: F401

GOLDEN = Path(__file__).parent / "golden-1"


def rows(dataset):
    with stoker.Loader(dataset, 16, collate_fn=list, output="numpy", num_workers=0) as loader:
        return [row for batch in loader for row in batch]


def by_path(found):
    return sorted(found, key=lambda row: row["path"])


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def numbers(count=20):
    return stoker.from_table({"n": np.arange(count)})


@pytest.fixture
def photos(tmp_path):
    rng = np.random.default_rng(0)
    for n in range(24):
        folder = tmp_path / "photos" / ("cat", "dög", "emu")[n // 8]
        folder.mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 256, (20 + n, 30, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"v1.{n}.{'png' if n % 5 == 0 else 'jpg'}")
    return stoker.read(tmp_path / "photos")


@pytest.fixture
def no_scan(monkeypatch):
    monkeypatch.setattr(tar, "index_tar", None)


@pytest.mark.usefixtures("no_scan")
def test_a_moved_pack_has_the_same_rows_columns_and_classes_and_needs_no_scan(photos, tmp_path):
    result = pack(photos, tmp_path / "out", shard_size="20KiB")
    packed = stoker.read(shutil.copytree(tmp_path / "out", tmp_path / "moved", copy_function=shutil.copy))
    assert (list(packed.columns), list(packed.classes)) == (list(photos.columns), list(photos.classes))
    assert by_path(rows(packed)) == by_path(rows(photos))
    assert rows(packed) != rows(photos)
    sizes = [path.stat().st_size for path in result.path.glob("*.tar")]
    assert (result.rows, result.shards, result.size) == (24, len(sizes), sum(sizes))
    assert len(sizes) > 1
    assert max(sizes) <= 20 << 10
    with stoker.Loader(packed.map_image(image.Resize((8, 8))), 24, shuffle=True, output="numpy") as loader:
        (batch,) = loader
    assert batch["image"].shape == (24, 3, 8, 8)
    assert np.bincount(batch["label"]).tolist() == [8, 8, 8]


@pytest.mark.usefixtures("no_scan")
def test_an_uploaded_pack_needs_no_scan(photos, server):  # noqa: F811
    pytest.importorskip("obstore")
    last = pack(photos, server.root, shard_size="40KiB").shards - 1
    packed = stoker.read_tar(server.url(f"shard-{{000000..{last:06d}}}.tar"))
    assert list(packed.classes) == list(photos.classes)
    assert by_path(rows(packed)) == by_path(rows(photos))


def test_webdataset_reads_a_pack_in_its_usual_way(photos, tmp_path):
    pack(photos, tmp_path / "out", shuffle=False)
    samples = webdataset.WebDataset(str(tmp_path / "out/shard-000000.tar"), shardshuffle=False)
    found = list(samples.decode("pil").to_tuple("jpg;png", "cls", "path.txt"))
    for (picture, label, path), row in zip(found, rows(photos), strict=True):
        assert (label, path) == (row["label"], row["path"])
        np.testing.assert_array_equal(picture, Image.open(io.BytesIO(row["image"])))


def test_every_kind_of_column_keeps_its_name_type_and_values(tmp_path):
    table = {
        "Small": pa.array([1, None, 3], pa.uint8()),
        "small": pa.array([2**64 - 1, 0, 1], pa.uint64()),
        "a/b c": pa.array([0.1, float("-inf"), 3], pa.float32()),
        "half": pa.array(np.array([0.1, 2, 3], np.float16)),
        "double": [0.1, 1e300, None],
        "flag": [True, False, None],
        "jpg": ["text", "", None],
        "image": [b"\xff\xd8\xff", b"", None],
        "ragged": pa.array([[1], [], [2, 3]], pa.list_(pa.int16())),
        "words": [["a"], [], ["b", "é"]],
        "box": [{"x": 1, "name": "p"}, {"x": 2, "name": "q"}, {"x": 3, "name": "r"}],
        "nothing": [None] * 3,
    }
    dataset = stoker.from_table(pa.table(table))
    pack(dataset, tmp_path, shuffle=False)
    np.testing.assert_equal(rows(stoker.read(tmp_path)), rows(dataset))
    schema = source_of(stoker.read_tar, tmp_path).schema
    assert schema.names == list(table)
    assert list(map(str, schema.types[:6])) == ["uint8", "uint64", "float", "halffloat", "double", "bool"]


def test_shards_can_be_packed_again_in_place_with_the_same_members(photos, tmp_path):
    pack(photos, tmp_path / "out", shard_size="20KiB")
    (tmp_path / "out/stoker.json").unlink()
    plain = stoker.read_tar(tmp_path / "out")
    before = rows(plain)
    pack(plain, tmp_path / "out", shuffle=False, overwrite=True)
    assert rows(stoker.read(tmp_path / "out")) == before
    assert sorted(files(tmp_path / "out")) == ["shard-000000.idx", "shard-000000.tar", "stoker.json"]


def test_max_side_shrinks_only_larger_images_and_turns_them_upright(tmp_path):
    def encoded(size, kind, **options):
        out = io.BytesIO()
        Image.new("RGB", size, (200, 30, 30)).save(out, kind, **options)
        return out.getvalue()

    exif = Image.Exif()
    exif[0x0112] = 6
    stored = [encoded((32, 9), "JPEG"), encoded((400, 100), "JPEG", exif=exif), encoded((64, 16), "PNG")]
    dataset = stoker.from_table(pa.table({"image": [*stored, b"broken"], "score": [0.1] * 4}))
    with pytest.raises(stoker.DataError, match="row 3"):
        pack(dataset, tmp_path / "out", max_side=32)
    assert not (tmp_path / "out").exists()
    assert pack(dataset, tmp_path / "out", max_side=32, shuffle=False, on_error="skip").skipped == 1
    small, turned, lossless = rows(stoker.read(tmp_path / "out"))
    assert small == {"image": stored[0], "score": 0.1}
    turned, lossless = (Image.open(io.BytesIO(row["image"])) for row in (turned, lossless))
    assert (turned.format, turned.size, dict(turned.getexif())) == ("JPEG", (8, 32), {})
    assert (lossless.format, lossless.size, lossless.getpixel((3, 3))) == ("PNG", (32, 8), (200, 30, 30))


def test_nothing_is_overwritten_unasked_and_only_a_pack_when_asked(tmp_path):
    pack(numbers(), tmp_path, shard_size=4096)
    (tmp_path / "notes.md").write_text("mine")
    before = files(tmp_path)
    with pytest.raises(stoker.ConfigError, match="overwrite=True"):
        pack(numbers(3), tmp_path)
    assert files(tmp_path) == before
    pack(numbers(3), tmp_path, overwrite=True)
    assert sorted(files(tmp_path)) == ["notes.md", "shard-000000.idx", "shard-000000.tar", "stoker.json"]


def test_a_pack_holds_every_row_under_torchrun_too_and_shows_progress(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert pack(numbers(), tmp_path, progress=True).rows == 20
    assert "20/20" in capsys.readouterr().err


KILLED = """
import os, sys, numpy as np, stoker
from stoker.shard_writer import pack
replace, fsync = os.replace, os.fsync
def dying(real, calls):
    def call(*args):
        calls.pop() or os.kill(os.getpid(), 9)
        return real(*args)
    return call
setattr(os, sys.argv[2], dying(getattr(os, sys.argv[2]), [0, 1, 1, 1, 1]))
pack(stoker.from_table({"n": np.arange(20)}), sys.argv[1], shard_size=4096)
"""


def kill_a_pack(folder, during):
    assert subprocess.run([sys.executable, "-c", KILLED, folder, during]).returncode == -signal.SIGKILL


def test_a_pack_killed_while_writing_leaves_no_shard_and_can_be_run_again(tmp_path):
    kill_a_pack(tmp_path, "fsync")
    assert os.listdir(tmp_path) == [".stoker-packing"]
    assert not list(tmp_path.rglob("*.tar"))
    with pytest.raises(stoker.StokerError):
        stoker.read(tmp_path)
    assert pack(numbers(), tmp_path).rows == len(stoker.read(tmp_path)) == 20
    assert len(os.listdir(tmp_path)) == 3


def test_a_pack_killed_while_its_shards_appear_is_refused(tmp_path):
    kill_a_pack(tmp_path, "replace")
    with pytest.raises(stoker.DataError, match="interrupted"):
        stoker.read(tmp_path)


def test_a_missing_or_swapped_shard_is_noticed_and_a_bad_index_is_built_again(tmp_path):
    pack(numbers(6), tmp_path, shard_size=4096, shuffle=False)
    first, second = sorted(tmp_path.glob("*.tar"))
    first.with_suffix(".idx").write_bytes(b"damaged")
    assert [row["n"] for row in rows_of(stoker.read_tar, tmp_path)] == list(range(6))
    second.write_bytes(first.read_bytes())
    with pytest.raises(stoker.DataError, match="does not match its index"):
        rows_of(stoker.read_tar, tmp_path)
    second.unlink()
    with pytest.raises(stoker.DataError, match=r"lacks .shard-000001\.tar"):
        stoker.read(tmp_path)
    assert len(stoker.read(tmp_path / "shard-*.tar")) == 3


@pytest.mark.parametrize(
    ("dataset", "options", "mention"),
    [
        (numbers, {"dst": "s3://bucket/shards"}, "local folder"),
        (numbers, {"max_side": 32}, "Rename"),
        (numbers, {"shard_size": "big"}, "shard_size"),
        (lambda: stoker.zip({"a": stoker.from_table({"b": [b"x"]})}), {}, 'column "a" cannot be stored'),
        (lambda: "photos/", {}, "stoker.read"),
    ],
)
def test_what_cannot_be_packed_is_refused_and_leaves_nothing(tmp_path, dataset, options, mention):
    with pytest.raises(stoker.ConfigError, match=mention):
        pack(dataset(), **{"dst": tmp_path / "out", **options})
    assert not os.listdir(tmp_path)


def golden_table():
    return stoker.from_table(
        pa.table({"image": [b"\xff\xd8\xffa", None], "label": [1, 0], "w": pa.array([0.5, 2], pa.float32())})
    )


@pytest.mark.usefixtures("no_scan")
def test_format_1_is_still_written_and_read(tmp_path):
    assert rows(stoker.read(GOLDEN)) == rows(golden_table())
    pack(golden_table(), tmp_path, shuffle=False)
    assert files(tmp_path)["shard-000000.tar"] == files(GOLDEN)["shard-000000.tar"]
    # The zip headers of an .idx, and so its checksum, depend on the version of Python.
    np.testing.assert_equal(*(dict(np.load(folder / "shard-000000.idx")) for folder in (tmp_path, GOLDEN)))
    written, golden = (json.loads(files(folder)["stoker.json"]) for folder in (tmp_path, GOLDEN))
    written["shards"]["shard-000000.tar"]["index_checksum"] = golden["shards"]["shard-000000.tar"][
        "index_checksum"
    ]
    assert written == golden

    (tmp_path / "stoker.json").write_text(json.dumps({**golden, "version": 2}))
    with pytest.raises(stoker.DataError, match="Upgrade Stoker"):
        stoker.read(tmp_path)


@pytest.mark.parametrize(
    "name", ["out.parquet", "out.tar", "s-%05d.tar.gz", "out.JSONL.zst", "o.lance", "o.pt"]
)
def test_the_name_of_a_file_is_refused_unless_it_is_meant_as_a_folder(tmp_path, name):
    data = stoker.from_table({"n": [1, 2]})
    with pytest.raises(stoker.ConfigError, match=r"writes a folder of tar shards.*Name a folder"):
        pack(data, tmp_path / name)
    assert not list(tmp_path.iterdir())
    assert pack(data, f"{tmp_path / name}/").rows == 2
    assert pack(data, tmp_path / name, overwrite=True).rows == pack(data, tmp_path / "v1.2").rows == 2
