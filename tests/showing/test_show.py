import io

import numpy as np
import pytest
from PIL import Image, ImageDraw

import stoker
from stoker import image
from stoker.showing import show as showing

SIDE = 40


@pytest.fixture
def pixels():
    return np.random.default_rng(0).integers(40, 200, (6, SIDE, SIDE, 3), np.uint8)


@pytest.fixture
def folder(tmp_path, pixels):
    for number, picture in enumerate(pixels):
        (home := tmp_path / "data" / ("cat" if number < 3 else "dog [b]")).mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(home / f"{number}.png")
    return tmp_path / "data"


@pytest.fixture
def tiles_of(monkeypatch):
    """The tiles that a dataset's sheet is drawn from."""
    drawn, draw = [], showing.draw_sheet
    monkeypatch.setattr(showing, "draw_sheet", lambda tiles, size: drawn.append(tiles) or draw(tiles, size))

    def tiles_of(dataset, **options):
        dataset.show(**{"shuffle": False, "size": SIDE, **options})
        return drawn[-1]

    return tiles_of


def error_of(tiles, pixels, place=0):
    return np.abs(np.array([tile.pictures[place] for tile in tiles], int) - pixels).max()


@pytest.mark.parametrize(
    "steps",
    [
        (),
        (image.ToFloat(),),
        (image.Normalize(),),
        (image.Normalize(0.5, 2.0, dtype="bfloat16"),),
        (image.Normalize((0.1, 0.7, 0.3), (0.9, 0.1, 3.0), dtype="float16"),),
    ],
)
def test_the_pictures_are_the_users_with_normalize_undone(folder, pixels, tiles_of, steps):
    dataset = stoker.read(folder).map_image(image.RandomHorizontalFlip(1.0), *steps).rename({"image": "x"})
    assert error_of(tiles_of(dataset), pixels[:, :, ::-1]) <= 1


def test_torchvisions_normalize_is_undone_too(folder, pixels, tiles_of):
    from torchvision import datasets, transforms

    steps = [transforms.ToTensor(), lambda tensor: tensor, transforms.Normalize([0.3, 0.2, 0.6], [2, 0.4, 1])]
    assert error_of(tiles_of(stoker.read(folder).map_image(*steps)), pixels) <= 1
    tiles = tiles_of(stoker.from_dataset(datasets.ImageFolder(folder, transforms.Compose(steps))))
    assert error_of(tiles, pixels) <= 1
    assert [tile.label for tile in tiles] == ["cat"] * 3 + ["dog [b]"] * 3


def test_each_part_of_a_zip_has_its_own_normalize_undone(folder, pixels, tiles_of):
    parts = {
        name: stoker.read(folder).map_image(image.Normalize(0.5, std)) for name, std in (("a", 1), ("b", 3))
    }
    tiles = tiles_of(stoker.zip(parts))
    assert error_of(tiles, pixels, 0) <= 1
    assert error_of(tiles, pixels, 1) <= 1


def test_a_mask_gets_a_colour_for_each_class(pixels, tiles_of):
    masks = pixels[..., 0] % 5
    dataset = stoker.from_table({"image": pixels, "parts": masks}).map_image(masks=["parts"])
    colours = np.asarray(tiles_of(dataset)[0].pictures[1]).reshape(-1, 3)
    assert len(np.unique(colours, axis=0)) == len(np.unique(np.c_[colours, masks[0].ravel()], axis=0)) == 5


def test_random_rows_keep_their_own_labels_and_follow_the_seed(folder, pixels, tiles_of):
    dataset = stoker.read(folder)
    names = [[tile.name for tile in tiles_of(dataset, shuffle=True, rows=4, seed=seed)] for seed in (1, 1, 2)]
    assert names[0] == names[1] != names[2]
    for tile in tiles_of(dataset, shuffle=True):
        label, _, file = tile.name.partition("/")
        assert tile.label == label
        assert error_of([tile], pixels[int(file[0])]) == 0


@pytest.mark.parametrize("decoded", [False, True])
def test_a_bad_row_shows_its_cause_and_a_dropped_one_makes_room(folder, tiles_of, decoded):
    (folder / "cat" / "1.png").write_bytes(b"")
    dataset = stoker.read(folder).map(lambda row: None if row["path"] == "cat/0.png" else row)
    tiles = tiles_of(dataset.map_image() if decoded else dataset, rows=3)
    assert [tile.name[-5:] for tile in tiles] == ["1.png", "2.png", "3.png"]
    assert ["empty" in tile.error for tile in tiles] == [True, False, False]


def test_the_sheet_is_saved_and_displays_in_a_notebook(folder, pixels, tmp_path):
    sheet = stoker.read(folder).show(tmp_path / "grid.png", shuffle=False, size=SIDE)
    for stored in (tmp_path / "grid.png", io.BytesIO(sheet._repr_png_())):
        with Image.open(stored) as saved:
            assert np.array_equal(np.asarray(saved)[10 : 10 + SIDE, 10 : 10 + SIDE], pixels[0])
    caption = np.asarray(sheet)[12 + SIDE : 28 + SIDE, 10 : 10 + SIDE]
    assert caption.min() < 100


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"path": 16}, "rows=16"),
        ({"path": "grid.txt"}, "no image format"),
        ({"rows": 0}, "from 1 to"),
        ({"rows": 1000, "size": 2000}, "too large"),
        ({"columns": "imgae"}, 'Did you mean "image"'),
        ({"columns": "path"}, "load_files"),
    ],
)
def test_what_cannot_be_drawn_is_refused(folder, arguments, words):
    with pytest.raises(stoker.ConfigError, match=words):
        stoker.read(folder).show(**arguments)


def drawn_on(tile):
    """Which pixels of a black picture have been drawn on."""
    [picture] = tile.pictures
    return np.asarray(picture).any(2)


@pytest.mark.parametrize(
    ("box", "box_format"),
    [([4, 8, 16, 30], "xyxy"), ([4, 8, 12, 22], "xywh"), ([0.25, 0.475, 0.3, 0.55], "yolo")],
)
def test_boxes_are_drawn_where_the_steps_have_put_them(tiles_of, box, box_format):
    data = stoker.from_table({"image": np.zeros((1, SIDE, SIDE, 3), np.uint8), "b": [[box]]})
    data = data.map_image(image.RandomHorizontalFlip(1), image.Normalize(), boxes="b", box_format=box_format)
    outline = np.zeros((SIDE, SIDE), bool)
    outline[8:30, 24:36], outline[9:29, 25:35] = True, False
    np.testing.assert_array_equal(drawn_on(tiles_of(data.pad("b", 3).rename({"b": "c"}))[0]), outline)


def test_stored_points_and_masks_are_drawn_on_their_image_and_not_beside_it(tiles_of):
    points, masks = np.zeros((1, 9, 17, 3), np.float32), np.zeros((1, 3, SIDE, SIDE), np.uint8)
    points[0, 0, :2], masks[0, 1, 30:, :10] = [(10, 5, 2), (30, 5, 0)], 1
    data = stoker.from_table({"image": np.zeros_like(masks), "keypoints": points, "masks": masks})
    drawn = drawn_on(tiles_of(data)[0])
    assert (drawn[5, 10], drawn[5, 30], drawn[30:, :10].all(), drawn[10:, 10:].any()) == (
        True,
        False,
        True,
        False,
    )


def test_a_caption_is_drawn_whole(pixels, monkeypatch):
    caption, lines = "A very long caption about nothing much, with-one-unbreakably-long-word " * 3, []
    monkeypatch.setattr(ImageDraw.ImageDraw, "text", lambda _, at, text, *rest: lines.append((at[1], text)))
    sheet = stoker.from_table({"image": pixels[:1], "caption": [caption.encode()]}).show()
    assert "".join(text for _, text in lines).replace(" ", "") == caption.replace(" ", "") + "row0"
    assert max(top for top, _ in lines) < sheet.height - 10


def test_rows_without_images_make_a_table(monkeypatch):
    texts = []
    monkeypatch.setattr(ImageDraw.ImageDraw, "text", lambda _, at, text, *rest: texts.append(text))
    stoker.from_table({"text": ["Fine", "Too\nlong"], "ids": [[1, 2], []]}).show(shuffle=False)
    assert texts == ["text", "ids", "row 0", "Fine", "[1, 2]", "row 1", "Too", "long", "[]"]
