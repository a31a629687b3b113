"""A ZIP archive gives what the folder that it unpacks to gives."""

import io
import pickle
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stoker
from stoker import DataError
from stoker.storage import StorageOptions, list_files, zips
from tests.doubts import with_doubts
from tests.sources.reading import mutations, rows_of
from tests.sources.shards.writers import tar_bytes
from tests.storage.trees import make_tree

PHOTOS = {
    name: name.encode() * 9
    for name in (
        "train/cat/1.jpg",
        "train/dog/é #2?.jpg",
        "train/dog/3.png",
        "val [1]/cat/4.jpg",
        "val [1]/dog/5.jpg",
    )
}
JUNK = {"train/empty/": b"", "__MACOSX/train/._1.jpg": b"x", "train/.DS_Store": b"x", "README.md": b"x"}


def zipped(path, members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def unpacked(path):
    with zipfile.ZipFile(path) as archive:
        archive.extractall(path.with_suffix(""))
    return path.with_suffix("")


def summary(path, **options):
    data, doubts = with_doubts(stoker.read, path, **options)
    state = stoker.Loader(data, 1).state_dict()
    return list(pickle.loads(pickle.dumps(data))), data.classes, len(doubts), state


@pytest.mark.parametrize(
    "method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]
)
@pytest.mark.parametrize("inner", ["/train", "/train/", "/val [1]", "/train/*/*.jpg", "/train/cat/1.jpg", ""])
def test_rows_classes_and_checkpoints_are_those_of_the_folder(tmp_path, method, inner):
    path = zipped(tmp_path / "a.ZIP", {**PHOTOS, **JUNK}, method)
    options = {} if inner else {"classes": False}
    assert summary(f"{path}{inner}", **options) == summary(f"{unpacked(path)}{inner}", **options)


@pytest.mark.parametrize("query", ["", "?X-Amz-Signature=a/b"])
def test_a_remote_archive_is_read_by_ranges(server, query):
    noise = np.random.default_rng(0).bytes(3_000_000)
    path = zipped(server.root / "a.zip", {**PHOTOS, **JUNK, "large.bin": noise})
    assert summary(f"{server.url('a.zip')}/train{query}") == summary(unpacked(path) / "train")
    assert server.take_count() < 1_000_000


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_tables_and_shards_inside_are_shuffled_as_outside(tmp_path, method):
    table, parquet = pa.table({"n": np.arange(400_000)}), io.BytesIO()
    pq.write_table(table, parquet, row_group_size=50_000, compression="none")
    members = {
        "parquet/0.parquet": parquet.getvalue(),
        "text/n.csv": "n\n" + "".join(f"{n}\n" for n in range(400_000)),
        "tar/0.tar": tar_bytes([(f"{n}.cls", b"%d" % n) for n in range(50)]),
    }
    path = zipped(tmp_path / "a.zip", members, method)

    def order(root, inner, column):
        with stoker.Loader(stoker.read(f"{root}/{inner}"), 100_000, shuffle=True, output="numpy") as loader:
            return np.concatenate([batch[column] for batch in loader]).tolist()

    for inner, column in [("parquet", "n"), ("text", "n"), ("tar", "cls")]:
        assert order(path, inner, column) == order(unpacked(path), inner, column)


def test_archives_mix_with_files_in_lists_globs_and_templates(tmp_path):
    for n in (1, 2):
        zipped(tmp_path / f"{n}.zip", {"t.csv": f"n\n{n}\n", "x.jpg": str(n)})
    make_tree(tmp_path, "3.zip/x.jpg")
    assert [row["n"] for row in stoker.read_csv(tmp_path / "[12].zip")] == [1, 2]
    assert len(stoker.read_files(tmp_path / "[12].zip")) == 2
    expected = [b"2", b"3.zip/x.jpg", b"1"]
    listed = stoker.read_images([tmp_path / f"{n}.zip" for n in (2, 3, 1)], classes=False)
    assert [row["image"] for row in listed] == expected
    named = stoker.from_table({"n": [2, 3, 1]})
    assert [row["x"] for row in named.load_files("x", tmp_path / "{n}.zip/x.jpg")] == expected
    with pytest.raises(DataError, match=r"2\.zip/y\.jpg: there is no such file"):
        named.load_files("x", tmp_path / "{n}.zip/y.jpg")[0]
    with pytest.raises(FileNotFoundError, match="nothing"):
        stoker.read(tmp_path / "1.zip/nothing")


def test_names_as_other_tools_write_them(tmp_path):
    path = zipped(tmp_path / "a.zip", {"./a/1.jpg": "1", "b\\2.jpg": "2", "b/XX.jpg": "3"})
    path.write_bytes(b"#!/bin/sh\n" + path.read_bytes().replace(b"XX", "é".encode()))
    found = [(row["path"], row["image"]) for row in stoker.read(path)]
    assert found == [("a/1.jpg", b"1"), ("b/2.jpg", b"2"), ("b/é.jpg", b"3")]


def test_numpy_arrays_under_the_suffix_are_still_columns(tmp_path):
    with open(tmp_path / "a.zip", "wb") as file:
        np.savez(file, x=[1, 2], y=[3, 4])
    assert stoker.read(tmp_path / "a.zip")[1] == {"x": 2, "y": 4}


@pytest.mark.parametrize(
    ("offset", "value", "cause"), [(8, 1, "encrypted"), (10, 9, "method 9"), (16, 7, "damaged")]
)
def test_a_member_that_cannot_be_read_fails_alone(tmp_path, offset, value, cause):
    path = zipped(tmp_path / "a.zip", {"1.jpg": "one", "2.jpg": "two"})
    data = bytearray(path.read_bytes())
    data[data.index(b"PK\x01\x02") + offset] = value
    path.write_bytes(data)
    (place, message), good = rows_of(stoker.read_images, path)
    assert (place, cause in message, good["image"]) == (f"{path}/1.jpg", True, b"two")


def test_damage_gives_a_refusal_a_bad_row_or_the_right_bytes(tmp_path):
    path = zipped(tmp_path / "a.zip", PHOTOS)
    for changed in mutations(path.read_bytes(), 0, 150):
        path.write_bytes(changed)
        try:
            listing = list_files(path, StorageOptions())
        except DataError:
            continue
        data, faults = listing.read(np.arange(len(listing)))
        assert {one for at, one in enumerate(data.to_pylist()) if at not in faults} <= {*PHOTOS.values()}


def test_an_archive_that_is_cut_short_too_large_or_replaced_is_refused(tmp_path, monkeypatch):
    path = zipped(tmp_path / "a.zip", PHOTOS)
    data = stoker.read(path / "train")
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(DataError, match="changed"):
        data[0]
    with pytest.raises(DataError, match=r"a\.zip is not a whole ZIP archive"):
        stoker.read(path)
    monkeypatch.setattr(zips, "LARGEST_DIRECTORY", 100)
    with pytest.raises(DataError, match="limit"):
        stoker.read(zipped(path, PHOTOS))
