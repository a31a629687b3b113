import gzip
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

import stoker
from stoker import ConfigError, DataError, image
from tests.storage.faulty_http import FaultyServer

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")


def document():
    square = [[2, 2, 8, 2, 8, 8, 2, 8]]
    return {
        "images": [{"id": 9 - n, "file_name": f"a b/{n}.png", "height": 10, "width": 20} for n in range(3)],
        "annotations": [
            {"id": 1, "image_id": 7, "category_id": 3, "bbox": [2, 2, 6, 6], "segmentation": square},
            {"id": 2, "image_id": 9, "category_id": 1, "bbox": [2, 2, 6, 6], "segmentation": square},
            {
                "id": 3,
                "image_id": 7,
                "category_id": 1,
                "bbox": [15, 0, 5, 10],
                "iscrowd": 1,
                "segmentation": {"size": [10, 20], "counts": [150, 50]},
            },
        ],
        "categories": [{"id": 3, "name": "dog"}, {"id": 1, "name": "cat"}],
    }


@pytest.fixture
def written(tmp_path):
    (tmp_path / "images" / "a b").mkdir(parents=True)
    for number in range(3):
        Image.new("RGB", (20, 10), (number, 0, 0)).save(tmp_path / "images" / "a b" / f"{number}.png")

    def write(content):
        (tmp_path / "a.json").write_text(content if isinstance(content, str) else json.dumps(content))
        return tmp_path / "a.json", tmp_path / "images"

    return write


@pytest.mark.parametrize("name", ["instances", "person_keypoints", "captions"])
def test_the_sample_reads_as_in_pycocotools(public_data, name):
    file, folder = public_data / f"coco/annotations/{name}_train2017.json", public_data / "coco/train2017"
    theirs = pytest.importorskip("pycocotools.coco").COCO()
    # pycocotools cannot index captions beside the categories that the sample's file has.
    theirs.dataset = {k: v for k, v in json.loads(file.read_text()).items() if k != "categories"}
    theirs.createIndex()
    data = stoker.read_coco(file, folder, masks=name == "instances")
    assert [row["image_id"] for row in data.select("image_id")] == list(theirs.imgs)
    for row in data:
        own = theirs.imgToAnns[row["image_id"]]
        assert row["image"] == (folder / theirs.imgs[row["image_id"]]["file_name"]).read_bytes()
        if name == "captions":
            assert row["captions"] == [one["caption"] for one in own]
            continue
        boxes = np.array([one["bbox"] for one in own]).reshape(-1, 4)
        np.testing.assert_array_equal(
            row["boxes"], np.float32(np.c_[boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])
        )
        assert row["labels"].tolist() == [one["category_id"] for one in own]
        assert row["iscrowd"].tolist() == [one["iscrowd"] for one in own]
        if name == "instances":
            assert all(np.array_equal(a, theirs.annToMask(b)) for a, b in zip(row["masks"], own, strict=True))
        else:
            assert row["keypoints"].reshape(-1, 51).tolist() == [one["keypoints"] for one in own]


def test_the_samples_labels_move_as_in_torchvision(public_data):
    pytest.importorskip("pycocotools")
    coco = public_data / "coco"
    data = stoker.read_coco(
        coco / "annotations/instances_train2017.json", coco / "train2017", masks=True
    ).take(5)
    exact = v2.InterpolationMode.NEAREST_EXACT
    first = [v2.RandomHorizontalFlip(1), v2.CenterCrop(300), v2.Pad(10)]
    ours = data.map_image(*first, image.Resize(640), boxes="boxes")
    theirs = v2.Compose([*first, v2.Resize(640, exact), v2.SanitizeBoundingBoxes()])
    for row, made in zip(data, ours, strict=True):
        boxes = tv_tensors.BoundingBoxes(row["boxes"], format="XYXY", canvas_size=row["masks"].shape[1:])
        given = {
            "boxes": boxes,
            "masks": tv_tensors.Mask(row["masks"]),
            "labels": torch.tensor(row["labels"]),
        }
        _, moved = theirs(tv_tensors.Image(torch.zeros(1, *boxes.canvas_size)), given)
        for name, expected in moved.items():
            np.testing.assert_allclose(made[name], expected, atol=1e-3 * (name == "boxes"))


def test_every_column_of_the_boxes_stays_in_step_and_fits_a_batch(written):
    pytest.importorskip("pycocotools")
    data = stoker.read_coco(*written(document()), masks=True)
    assert data.classes == ["N/A", "cat", "N/A", "dog"]
    assert data.columns == ["image", "path", "image_id", "boxes", "labels", "iscrowd", "masks"]
    data = data.map_image(image.Resize(10), boxes="boxes").cache()
    cropped = data.map_image(image.Pad((-10, 0, 0, 0)), boxes="boxes", per_box=["labels"])
    [batch] = stoker.Loader(cropped.pad(["boxes", "masks"]).pad("labels", value=-1), 3)
    assert (batch["labels"].tolist(), batch["iscrowd"]) == ([[-1], [-1], [1]], [[], [], [1]])
    assert batch["boxes"][2].tolist() == [[5, 0, 10, 10]]
    assert batch["masks"][2, 0].tolist() == [[0] * 5 + [1] * 5] * 10


def test_columns_stay_in_step_after_a_function_that_drops_or_changes_some(written):
    pytest.importorskip("pycocotools")
    data = stoker.read_coco(*written(document()), masks=True)
    crop = image.Pad((-10, 0, 0, 0))
    row = data.map(lambda row: {"labels": 5}, merge=True).map_image(crop, boxes="boxes")[2]
    assert (row["labels"], list(row["iscrowd"]), row["masks"].shape) == (5, [1], (1, 10, 10))
    merged = data.map(
        lambda row: {"image": row["image"], "boxes": row["boxes"], "masks": row["masks"].max(0)}
    )
    assert merged.map_image(crop, boxes="boxes", masks="masks")[2]["masks"].shape == (10, 10)


def test_masks_alone_keep_their_first_axis_whatever_their_number(written):
    pytest.importorskip("pycocotools")
    data = stoker.read_coco(*written(document()), masks=True).drop("boxes")
    data = data.map_image(image.Resize(5), masks=["masks"])
    assert [row["masks"].shape for row in data] == [(1, 5, 10), (0, 5, 10), (2, 5, 10)]


def with_keypoints():
    content = document()
    for annotation in content["annotations"]:
        annotation["keypoints"] = [3, 4, 2]
    return content


@pytest.mark.parametrize("options", [{}, {"per_box": ["keypoints"]}])
def test_key_points_move_with_their_boxes_unless_a_function_has_dropped_them(written, options):
    data, flip = stoker.read_coco(*written(with_keypoints())), image.RandomHorizontalFlip(1)
    assert data.map_image(flip, boxes="boxes", **options)[0]["keypoints"].tolist() == [[[16, 4, 2]]]
    without = data.map(lambda row: {"image": row["image"], "boxes": row["boxes"]})
    assert without.map_image(flip, boxes="boxes")[0]["boxes"].tolist() == [[12, 2, 18, 8]]


@pytest.mark.parametrize("options", [{}, {"keypoints": "keypoints"}])
def test_labels_that_would_stay_behind_get_a_warning(written, options, recwarn):
    data, flip = stoker.read_coco(*written(with_keypoints())), image.RandomHorizontalFlip(1)
    data.map_image(image.Normalize(), **options)[0]
    data.map_image(flip, **options).select("image", "labels")[0]
    assert not recwarn
    data.map_image(**options).map_image(flip, **options)[0]
    assert 'but not "boxes". Pass boxes="boxes"' in str(recwarn[0].message)


def test_the_files_may_be_packed_or_on_a_server(written, tmp_path):
    file, folder = written(document())
    expected = [(row["image"], row["labels"].tolist()) for row in stoker.read_coco(file, folder)]
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(file.read_bytes()))
    archive = shutil.make_archive(tmp_path / "packed", "zip", tmp_path, "images")
    with FaultyServer(tmp_path) as server:
        for places in ((tmp_path / "a.json.gz", f"{archive}/images"), map(server.url, ("a.json", "images"))):
            assert [(row["image"], row["labels"].tolist()) for row in stoker.read_coco(*places)] == expected


def test_text_ids_and_a_file_without_annotations_are_read(written):
    [row] = stoker.read_coco(*written({"images": [{"id": "x1", "file_name": "a b\\0.png"}]}))
    assert (row["image_id"], row["boxes"].shape) == ("x1", (0, 4))


def changed(part, index, **values):
    content = document()
    content[part][index] = {k: v for k, v in (content[part][index] | values).items() if v is not None}
    return content


@pytest.mark.parametrize(
    ("content", "error", "cause"),
    [
        ('{"images": [', DataError, "not a whole JSON document"),
        ([{"image_id": 1, "score": 0.5}], ConfigError, "read_json"),
        (changed("images", 0, id=8), DataError, "several images have the id 8"),
        (changed("images", 0, file_name=None), DataError, 'no "file_name"'),
        (changed("annotations", 1, bbox=[1, 2]), DataError, "annotation 2 of image 9"),
        (changed("annotations", 1, category_id="cat"), DataError, "not of the type"),
    ],
)
def test_a_file_that_is_not_cocos_is_refused_by_name(written, content, error, cause):
    with pytest.raises(error, match=f"a.json: .*{cause}"):
        stoker.read_coco(*written(content))


def test_a_wrong_folder_and_stray_annotations_are_named(written):
    file, folder = written(changed("annotations", 0, image_id=99))
    with pytest.raises(FileNotFoundError, match=r'elsewhere.*the folder that holds "a b/0.png"'):
        stoker.read_coco(file, folder / "elsewhere")
    with pytest.raises(ConfigError, match="its second the folder"):
        stoker.read_coco(folder, file)
    with pytest.warns(RuntimeWarning, match="1 annotation"):
        stoker.read_coco(file, folder)


@pytest.mark.parametrize(
    "outline",
    [{"size": [9, 9], "counts": [81]}, {"size": [10, 20], "counts": [999]}, [[0, 0, 1e12, 0, 5, 5]], [1]],
)
def test_a_bad_segmentation_fails_only_its_row(written, outline):
    pytest.importorskip("pycocotools")
    data = stoker.read_coco(*written(changed("annotations", 1, segmentation=outline)), masks=True)
    assert data[2]["masks"].shape == (2, 10, 20)
    with pytest.raises(DataError, match=r"0\.png.*segmentation cannot be drawn"):
        data[0]
