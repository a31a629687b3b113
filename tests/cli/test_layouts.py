"""The code that `inspect` prints for labelled images runs, and keeps the labels on their pixels."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.image.samples import encoded

MASK = np.zeros((32, 64), np.uint8)
MASK[8:24, 8:24] = 1
PHOTO = np.repeat(MASK[..., None] * 255, 3, 2)


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, np.ndarray):
            Image.fromarray(content).save(root / name)
        else:
            (root / name).write_text(content)


@pytest.fixture
def proposed(stoker_command):
    def run(path):
        facts, scope = stoker_command("inspect", path, "--json").json, {}
        exec(facts["snippet"].replace("shuffle=True", 'output="numpy", num_workers=0'), scope)
        return facts, scope["batch"]

    return run


def assert_boxed(pixels, box):
    ys, xs = np.nonzero(pixels[0] > 1.5)
    assert np.abs(box - [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]).max() < 4


@pytest.mark.parametrize(
    ("file", "folder", "asked"),
    [
        ("annotations/instances_train2017.json", "train2017", ""),
        ("annotations/instances_train2017.json", "images/train2017", "annotations/instances_train2017.json"),
        ("train/_annotations.coco.json", "train", ""),
        ("result.json", "data", ""),
    ],
)
def test_coco(proposed, stoker_command, tmp_path, file, folder, asked):
    document = {
        "images": [{"id": n, "file_name": f"{n}.png"} for n in range(2)],
        "annotations": [{"image_id": 1, "category_id": 5, "bbox": [8, 8, 16, 16]}],
    }
    photos = {f"{place}/{n}.png": PHOTO for n in range(2) for place in (folder, "val2017")}
    write(tmp_path / "set", {file: json.dumps(document), **photos})
    facts, batch = proposed(tmp_path / "set" / asked)
    assert (facts["format"], batch["labels"].tolist()) == ("coco", [[-1], [5]])
    assert "val2017" not in facts["snippet"]
    assert_boxed(batch["image"][1], batch["boxes"][1, 0])
    assert stoker_command("show", tmp_path / "set" / asked, "-o", tmp_path / "grid.png").status == 0


@pytest.mark.parametrize(
    ("images", "labels"), [("images/{}", "labels/{}"), ("{}/images", "{}/labels"), ("{}_data", "{}_data")]
)
def test_yolo(proposed, tmp_path, images, labels):
    for split, label in (("train", 3), ("val", 4)):
        write(tmp_path, {f"{images.format(split)}/{name}.png": PHOTO for name in "ab"})
        write(tmp_path, {f"{labels.format(split)}/b.txt": f"{label} 0.25 0.5 0.25 0.5\r\n\n"})
    facts, batch = proposed(tmp_path)
    assert (facts["format"], batch["labels"].tolist()) == ("yolo", [[-1], [3]])
    x, y, width, height = batch["boxes"][1, 0] * 640
    assert_boxed(batch["image"][1], np.array([x - width / 2, y - height / 2, x + width / 2, y + height / 2]))


@pytest.mark.parametrize(
    ("photo", "mask"),
    [
        ("images/{}.jpg", "masks/{}.png"),
        ("train/{}.jpg", "train_masks/{}_mask.png"),
        ("{}.png", "{}_mask.png"),
        ("JPEGImages/{}.jpg", "SegmentationClass/{}.png"),
    ],
)
def test_images_and_masks(proposed, tmp_path, photo, mask):
    write(
        tmp_path, {photo.format(name): PHOTO for name in "abc"} | {mask.format(name): MASK for name in "ac"}
    )
    _, batch = proposed(tmp_path)
    assert batch["mask"].shape == (2, 512, 512)
    assert ((batch["image"][:, 0] > 0) == batch["mask"]).mean() > 0.98


def test_masks_of_colours_move_as_images_and_captions_are_not_yolos(proposed, tmp_path):
    write(tmp_path / "a", {"images/1.png": PHOTO, "masks/1.png": PHOTO * np.uint8([1, 0, 0])})
    facts, batch = proposed(tmp_path / "a")
    assert "colours" in facts["notes"][0]
    np.testing.assert_array_equal(batch["image"][:, 0], batch["mask"][:, 0])
    write(tmp_path / "b", {"1.png": PHOTO, "2.png": PHOTO, "1.txt": "2 dogs on a beach"})
    with pytest.warns(RuntimeWarning, match="seems to describe"):
        assert proposed(tmp_path / "b")[0]["format"] == "images"


@pytest.mark.parametrize(
    "others",
    [
        {"objects": [{"bbox": [[8.0, 8, 16, 16]]}] * 2},
        {"xmin": [8, 8]},
        {"annotation": [encoded(MASK, "PNG")] * 2},
        {"target": [encoded(PHOTO, "PNG")] * 2},
    ],
)
def test_a_tables_images_are_not_moved_away_from_what_lies_beside_them(proposed, tmp_path, others):
    pq.write_table(pa.table({"image": [encoded(PHOTO, "PNG")] * 2, **others}), tmp_path / "t.parquet")
    facts, batch = proposed(tmp_path / "t.parquet")
    if "annotation" in others:
        assert ((batch["image"][:, 0] > 0) == batch["annotation"]).mean() > 0.95
    elif "target" in others:
        np.testing.assert_array_equal(batch["image"], batch["target"])
        assert "Random" not in facts["snippet"]
    else:
        np.testing.assert_array_equal(batch["image"][0, 0] > 0, MASK)
        assert "boxes=" in facts["notes"][0]
