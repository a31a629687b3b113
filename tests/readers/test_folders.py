import os
import pickle
import shutil

import numpy as np
import pytest

import stoker
from stoker import ConfigError, DataError
from tests.storage.trees import make_tree


def rows_of(dataset, **options):
    with stoker.Loader(dataset, 1000, output="numpy", **options) as loader:
        return {name: list(column) for batch in loader for name, column in batch.items()}


def test_classes_and_labels_are_those_of_image_folder(tmp_path):
    from torchvision.datasets import ImageFolder

    names = ["b/1.JPG", "a/x/2.Jpeg", "a-b/é [1].png", "B/3.webp", "10/4.bmp", "9/5.tif", "a/README.md"]
    reference = ImageFolder(make_tree(tmp_path, names))
    dataset = stoker.read_images(tmp_path)
    rows = rows_of(dataset)
    assert list(dataset.classes) == reference.classes
    assert rows["path"] == sorted(names[:-1])
    assert rows["image"] == [path.encode() for path in rows["path"]]
    assert {
        (str(tmp_path / path), label) for path, label in zip(rows["path"], rows["label"], strict=True)
    } == set(reference.samples)
    assert rows["label"][0].dtype == np.int64


@pytest.mark.parametrize("read", [stoker.read_images, stoker.read_files, stoker.read])
@pytest.mark.filterwarnings("error")
def test_leftovers_are_neither_classes_nor_rows(tmp_path, read):
    junk = (
        ".ipynb_checkpoints/a.jpg __MACOSX/cat/a.jpg cat/._a.jpg .DS_Store cat/Thumbs.db README cat/README.md"
    )
    dataset = read(make_tree(tmp_path, f"cat/a.jpg dog/b.jpg {junk}"))
    assert (list(dataset.classes), rows_of(dataset)["path"]) == (["cat", "dog"], ["cat/a.jpg", "dog/b.jpg"])


def test_flat_folders_and_classes_false_have_no_labels(tmp_path):
    make_tree(tmp_path, "train/cat/a.jpg val/cat/b.jpg c.jpg")
    for dataset, count in [
        (stoker.read_images(tmp_path / "val/cat"), 1),
        (stoker.read_images(tmp_path, False), 3),
    ]:
        assert (list(dataset.columns), dataset.classes, len(dataset)) == (["image", "path"], None, count)


@pytest.mark.parametrize(
    "tree",
    ["train/a/1.jpg val/a/1.jpg", "Train/1.jpg Test/1.jpg", "seg_train/a/1.jpg seg_test/a/1.jpg more/1.jpg"],
)
def test_splits_are_not_taken_for_classes(tmp_path, tree):
    with pytest.raises(ConfigError, match=r'(?i)train".* splits.*classes='):
        stoker.read_images(make_tree(tmp_path, tree))


def test_a_train_is_also_a_vehicle(tmp_path):
    make_tree(tmp_path, "v/bus/red/1.jpg v/train/red/1.jpg w/test/1.jpg w/train/1.jpg")
    assert list(stoker.read_images(tmp_path / "v").classes) == ["bus", "train"]
    assert rows_of(stoker.read_images(tmp_path / "w", ["train", "test"]))["label"] == [1, 0]


def test_given_classes_fix_the_numbering(tmp_path):
    make_tree(tmp_path, "train/a/1.jpg train/b/1.jpg train/c/1.jpg val/c/1.jpg")
    val = stoker.read_images(tmp_path / "val", classes=stoker.read_images(tmp_path / "train").classes)
    assert (list(val.classes), val[0]["label"]) == (["a", "b", "c"], 2)
    for classes, cause in [
        (["a"], '"b", "c" are not among'),
        ("abc", "list"),
        (["a", "a"], "distinct"),
        (True, "list"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            stoker.read_images(tmp_path / "train", classes)


def test_an_empty_class_keeps_its_number(tmp_path):
    with pytest.warns(RuntimeWarning, match='"b" give no rows'):
        assert rows_of(stoker.read_images(make_tree(tmp_path, "a/1.jpg b/ c/1.jpg")))["label"] == [0, 2]


def test_files_beside_the_class_folders_are_not_dropped_in_silence(tmp_path):
    with pytest.warns(RuntimeWarning, match=r"labels\.csv.*left out"):
        dataset = stoker.read_files(make_tree(tmp_path, "a/1.wav labels.csv z/2.wav"))
    assert rows_of(dataset) == {
        "bytes": [b"a/1.wav", b"z/2.wav"],
        "path": ["a/1.wav", "z/2.wav"],
        "label": [0, 1],
    }
    with pytest.raises(ConfigError, match="classes=False"):
        stoker.read_files(make_tree(tmp_path, "3.wav 4.wav"))


def test_columns_are_chosen_and_checked(tmp_path):
    make_tree(tmp_path, "a/1.jpg")
    assert rows_of(stoker.read_images(tmp_path, columns=["label", "path"])) == {
        "label": [0],
        "path": ["a/1.jpg"],
    }
    with pytest.raises(ConfigError, match='Did you mean "label"'):
        stoker.read_images(tmp_path, columns=["labels"])


def test_a_folder_with_nothing_to_read_is_refused(tmp_path):
    make_tree(tmp_path, "README.md")
    for read in (stoker.read_images, stoker.read_files, stoker.read):
        with pytest.raises(ConfigError, match=str(tmp_path)):
            read(tmp_path)


def test_a_name_that_is_not_utf8_is_read(tmp_path):
    try:
        make_tree(tmp_path, [os.fsdecode(b"caf\xe9/\xe9.jpg")])
    except OSError:
        pytest.skip("this file system takes only UTF-8")
    dataset = pickle.loads(pickle.dumps(stoker.read_images(tmp_path)))
    assert dataset[0] == {"image": b"caf\xe9/\xe9.jpg", "path": "caf\\xe9/\\xe9.jpg", "label": 0}


def test_a_broken_link_is_a_bad_row(tmp_path):
    make_tree(tmp_path, [f"{at:02}.jpg" for at in range(40)])
    os.symlink("nowhere", tmp_path / "broken.jpg")
    dataset = stoker.read_images(tmp_path)
    with pytest.raises(DataError, match=r"broken\.jpg.*No such file"):
        rows_of(dataset)
    assert len(rows_of(dataset, on_error="skip")["path"]) == 40


def test_a_checkpoint_fits_a_copy_of_the_data_and_no_other(tmp_path):
    make_tree(tmp_path / "one", "a/1.jpg b/2.jpg")
    shutil.copytree(tmp_path / "one", tmp_path / "two", copy_function=shutil.copy)
    state = stoker.Loader(stoker.read_images(tmp_path / "one"), 1).state_dict()
    stoker.Loader(stoker.read_images(tmp_path / "two"), 1).load_state_dict(state)
    (tmp_path / "two/a/1.jpg").write_text("another photo")
    with pytest.raises(ConfigError):
        stoker.Loader(stoker.read_images(tmp_path / "two"), 1).load_state_dict(state)
