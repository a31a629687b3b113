"""Folders that may not be classes, and labels that lie beside the images."""

import json
import re

import pandas as pd
import pytest
from PIL import Image

import stoker
from stoker.sources import folder_metadata
from tests.doubts import with_doubts, without_doubt
from tests.storage.trees import make_tree


def in_each(folders, names="a.jpg"):
    return [f"{folder}/{name}" for folder in map(str, folders) for name in names.split()]


@pytest.mark.parametrize("read", [stoker.read, stoker.read_files])
@pytest.mark.parametrize(
    ("tree", "mention"),
    [
        (in_each(["PetImages/cat", "PetImages/dog"]), "every label is 0"),
        (in_each(["images", "masks"]), "parts of a sample"),
        (in_each(["JPEGImages", "other"]), "parts of a sample"),
        (in_each(["noisy", "clean"], "barn.png lake.png town.png"), "same names"),
        (in_each(["trainA", "trainB", "testA"]), "splits"),
        (in_each(["fold1", "fold2"]), "splits"),
        (in_each(["query", "gallery"]), "splits"),
        (in_each(["2019/cat", "2019/dog", "later/cat", "later/dog"]), 'same folders "cat", "dog"'),
        (in_each(["00000", "00001"]), "shards"),
        (in_each(["part-0", "part-1"]), "shards"),
        (in_each(f"{n:02x}" for n in range(32)), "shards"),
        (in_each(range(12)), r'"10" has the label 2.*range\(12\)'),
        (in_each([0, 1, 3]), '"3" has the label 2'),
    ],
    ids=lambda value: str(value)[:24],
)
def test_folders_that_may_not_be_classes_keep_their_labels_and_raise_one_doubt(tmp_path, read, tree, mention):
    data, [doubt] = with_doubts(read, make_tree(tmp_path, tree))
    assert re.search(f"{mention}.*classes=False", doubt)
    assert list(data.classes) == sorted({name.partition("/")[0] for name in tree})
    assert len(without_doubt(read, tmp_path, classes=False)) == len(tree)
    assert len(without_doubt(read, tmp_path, classes=data.classes)) == len(tree)


@pytest.mark.parametrize(
    "tree",
    [
        in_each(["cat", "dog"], "0.jpg 1.jpg 2.jpg"),
        in_each(["mask", "no_mask"]),
        in_each(["bus", "train"]),
        in_each(range(10)),
        in_each(range(1, 6)),
        in_each(f"{n:02}" for n in range(12)),
        in_each(["n01440764/images", "n01443537/images"]),
        in_each(["run/clip1", "run/clip2", "walk/clip1", "walk/clip2"]),
        [*in_each(["cat", "dog"]), "notes.txt", "cat/settings.json"],
    ],
    ids=lambda tree: tree[0],
)
def test_ordinary_class_folders_raise_no_doubt(tmp_path, tree):
    assert without_doubt(stoker.read, make_tree(tmp_path, tree)).classes


@pytest.mark.parametrize(
    ("name", "content", "call"),
    [
        ("labels.csv", "id,label\n1,cat\n", "read_csv.*load_files"),
        ("b.txt", "a caption", r"load_files.*\{stem\}\.txt"),
        ("b.jpg.json", "{}", r"load_files.*\{stem\}\.json"),
        ("labels/b.txt", "0 0.5 0.5 0.1 0.1", "load_files"),
        ("Annotations/a.xml", "<annotation/>", "load_files"),
        ("_annotations.coco.json", '{"info": {}, "images": []}', "COCO"),
        ("list.txt", "a.jpg 0\nb.jpg 1\n", "read_csv"),
        ("metadata.csv", "image,label\na.jpg,cat\n", 'no column "file_name"'),
        ("metadata.csv", "file_name,text\na.jpg,one\na.jpg,two\n", 'several rows for "a.jpg"'),
        ("metadata.csv", "file_name,text\nx.jpg,one\n", "none of the images"),
        ("metadata.jsonl", '{"file_name": "a.jpg"}\n{"file_na\n', "line 2"),
        ("metadata.parquet", "no Parquet", "not read"),
    ],
)
def test_labels_that_are_not_read_are_named(tmp_path, name, content, call):
    (make_tree(tmp_path, ["a.jpg", "b.jpg", name]) / name).write_text(content)
    data, [doubt] = with_doubts(stoker.read_images, tmp_path)
    assert re.search(f"{re.escape(name)}: .*{call}.*columns=", doubt)
    assert list(data) == list(without_doubt(stoker.read_images, tmp_path, columns=["image", "path"]))
    assert len(without_doubt(stoker.read, tmp_path / "*.jpg")) == 2


def describe(path, rows):
    frame = pd.DataFrame(rows).convert_dtypes()
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        (frame.to_csv if path.suffix == ".csv" else frame.to_parquet)(path, index=False)


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_metadata_gives_the_columns_that_hugging_face_gives(tmp_path, suffix):
    datasets = pytest.importorskip("datasets")
    folder = make_tree(tmp_path / "data", "images/")
    rows = [{"file_name": f"images/{n}.png", "text": f"photo, {n}", "label": n * n} for n in (2, 0, 1)]
    for row in rows:
        Image.new("L", (2, 2)).save(folder / row["file_name"])
    describe(folder / f"metadata.{suffix}", rows)
    theirs = datasets.load_dataset("imagefolder", data_dir=folder, cache_dir=tmp_path / "hub")["train"]
    ours = without_doubt(stoker.read, folder)
    assert ours.classes is None
    assert {(str(folder / row["path"]), row["text"], row["label"]) for row in ours} == {
        (row["image"].filename, row["text"], row["label"]) for row in theirs
    }


def test_each_class_folder_may_have_metadata_and_keeps_its_label_and_checkpoints(tmp_path):
    make_tree(tmp_path, "cat/1.jpg dog/1.jpg")
    state = stoker.Loader(stoker.read(tmp_path), 1).state_dict()
    for name in ("cat", "dog"):
        describe(
            tmp_path / name / "metadata.jsonl", [{"file_name": "./1.jpg", "label": name, "v": {name: 1}}]
        )
    with stoker.Loader(without_doubt(stoker.read, tmp_path), 2, output="numpy") as loader:
        loader.load_state_dict(state)
        [batch] = loader
    assert (batch["label"].tolist(), batch["metadata_label"]) == ([0, 1], ["cat", "dog"])
    assert batch["v"] == [{"cat": 1}, {"dog": 1}]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_metadata_that_no_tensor_can_hold_does_not_stop_a_loop(tmp_path, suffix):
    make_tree(tmp_path, "a.jpg b.jpg")
    columns = {"year": [None, 1999], "tags": [[1], [2, 3]], "objects": [{"ids": [1, 2]}, {"ids": [3]}]}
    rows = [
        {"file_name": f"{name}.jpg"} | {k: v[at] for k, v in columns.items()} for at, name in enumerate("ab")
    ]
    describe(tmp_path / f"metadata.{suffix}", rows)
    data = stoker.read_images(tmp_path)
    [batch] = stoker.Loader(data, 2, output="numpy")
    assert {name: batch[name] for name in columns} == columns
    [batch] = stoker.Loader(data.pad("tags"), 2, output="numpy")
    assert batch["tags"].tolist() == [[1, 0], [2, 3]]


def test_images_and_rows_without_a_partner_are_named(tmp_path):
    make_tree(tmp_path, "a.jpg b.jpg")
    describe(tmp_path / "metadata.csv", [{"file_name": f"{name}.jpg", "text": name} for name in "cb"])
    data, [no_row, no_image] = with_doubts(stoker.read, tmp_path)
    assert ('"a.jpg"' in no_row, '"c.jpg"' in no_image) == (True, True)
    assert [row["text"] for row in data] == [None, "b"]


def test_a_cache_is_filled_anew_when_the_metadata_changes(tmp_path):
    folder = make_tree(tmp_path / "data", "a.jpg b.jpg")
    for text in ("old", "newer"):
        describe(folder / "metadata.csv", [{"file_name": f"{name}.jpg", "text": text} for name in "ab"])
        assert [row["text"] for row in stoker.read(folder).cache(tmp_path / "cache")] == [text] * 2


def test_metadata_past_the_limit_is_not_read(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_metadata, "LARGEST", 8)
    describe(make_tree(tmp_path, "a.jpg b.jpg") / "metadata.csv", [{"file_name": "a.jpg", "text": "x"}])
    assert "limit" in with_doubts(stoker.read, tmp_path)[1][0]
