"""Boxes, key points, masks and further images stay on the pixels that they belong to."""

import io
import os
import random

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFilter, ImageOps
from torchvision import transforms, tv_tensors
from torchvision.ops import box_convert
from torchvision.transforms import v2

import stoker
from stoker import ConfigError, DataError, image
from tests.image.samples import attempt, encoded, exif_with, scene

HEIGHT, WIDTH = 60, 80
#: Each is painted in a channel of its own.
BOXES = np.array([[6, 8, 30, 28], [40, 5, 74, 33], [22, 36, 58, 56]], np.float32)
MASKS = np.zeros((3, HEIGHT, WIDTH), np.uint8)
for plane, (left, top, right, bottom) in zip(MASKS, BOXES.astype(int), strict=True):
    plane[top:bottom, left:right] = 1
PAINTED = np.ascontiguousarray(MASKS.transpose(1, 2, 0) * 255)
MIDDLES = np.column_stack([(BOXES[:, :2] + BOXES[:, 2:]) / 2, [2, 2, 2]]).astype(np.float32)
ROW = {
    "image": encoded(PAINTED, "PNG"),
    "boxes": BOXES,
    "channel": np.arange(3),
    "masks": MASKS,
    "points": MIDDLES,
}
EVERYTHING = {"boxes": "boxes", "keypoints": "points", "per_box": ["channel", "masks", "points"]}


def step_of(*steps, **options):
    return stoker.from_dataset([{}]).map_image(*steps, **options)._node.step


def rows_of(row, *steps, count=1, **options):
    made, lost = attempt(step_of(*steps, **options), {name: [value] * count for name, value in row.items()})
    if lost:
        raise next(iter(lost.values()))
    return [dict(zip(made, values, strict=True)) for values in zip(*made.values(), strict=True)]


def bounds(plane):
    ys, xs = np.nonzero(plane)
    return np.array([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1])


def assert_on_their_pixels(row, tight=True):
    painted = row["image"] > 127
    assert len(row["boxes"]) == len(row["channel"]) == len(row["masks"]) == len(row["points"])
    for channel in set(range(3)) - set(row["channel"].tolist()):
        assert (
            not painted[channel].any() or min(np.diff(bounds(painted[channel]).reshape(2, 2), axis=0)[0]) <= 2
        )
    for box, channel, mask, (x, y, seen) in zip(*map(row.get, list(ROW)[1:]), strict=True):
        for plane in (painted[channel], mask):
            if plane.any():
                outside = (bounds(plane) - box) * (-1, -1, 1, 1)
                assert (np.abs(outside) if tight else outside).max() <= 2
            else:
                assert not tight or min(box[2:] - box[:2]) <= 2
        assert (
            not seen
            or painted[channel, max(int(y) - 2, 0) : int(y) + 3, max(int(x) - 2, 0) : int(x) + 3].any()
        )


STRAIGHT = [
    image.RandomHorizontalFlip(),
    image.RandomVerticalFlip(),
    image.RandomCrop(44, pad_if_needed=True),
    image.RandomCrop((50, 64), padding=9, pad_if_needed=True),
    image.CenterCrop((41, 90)),
    image.Pad((3, -4, 7, 2)),
    image.Resize((50, 47)),
    image.RandomResizedCrop(48, (0.6, 1)),
    image.ScaleJitter(70, (0.6, 1.1)),
    image.RandomShortestSize([40, 56], 80),
    image.Letterbox((64, 56), 0),
    image.RandomApply([image.Pad(5), lambda picture: picture]),
    v2.RandomChoice([v2.RandomHorizontalFlip(1), v2.Pad(4)]),
]
TURNING = [
    image.RandomRotation(60),
    image.RandomRotation(40, expand=True),
    image.RandomAffine(20, (0.2, 0.2), (0.7, 1), 15),
]


@given(st.lists(st.sampled_from(STRAIGHT), max_size=4))
def test_painted_rectangles_stay_within_two_pixels_of_their_boxes(steps):
    for row in rows_of(ROW, *steps, count=4, **EVERYTHING):
        assert_on_their_pixels(row)


@given(st.lists(st.sampled_from(STRAIGHT + TURNING * 3), max_size=3))
def test_boxes_hold_their_rectangles_through_turns(steps):
    for row in rows_of(ROW, *steps, count=4, **EVERYTHING):
        assert_on_their_pixels(row, tight=False)


def test_the_fallback_moves_labels_alike(request):
    steps = [image.AspectBuckets([(48, 48), (40, 70)]), *STRAIGHT[:5], TURNING[0]]
    native = rows_of(ROW, *steps, count=6, mask_fill=9, **EVERYTHING)
    request.getfixturevalue("without_kernel")
    for ours, theirs in zip(native, rows_of(ROW, *steps, count=6, mask_fill=9, **EVERYTHING), strict=True):
        np.testing.assert_array_equal(ours["boxes"], theirs["boxes"])
        np.testing.assert_array_equal(ours["points"], theirs["points"])
        assert (ours["masks"] != theirs["masks"]).sum() < 10


#: With it, torchvision resizes a PIL image as Stoker does a mask.
NEAREST = v2.InterpolationMode.NEAREST


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        *[(each, each) for each in (v2.RandomHorizontalFlip(1), v2.RandomVerticalFlip(1), v2.CenterCrop(37))],
        *[(each, each) for each in (v2.CenterCrop((72, 50)), v2.Pad((1, 2, 3, 4)), v2.Pad(-9))],
        *[
            (each, each)
            for each in (v2.RandomRotation((25, 25)), v2.RandomAffine((9, 9), None, (0.8, 0.8), (7, 7)))
        ],
        (image.Resize((33, 111)), v2.Resize((33, 111), NEAREST)),
        (image.ScaleJitter((90, 90), (1.3, 1.3)), v2.ScaleJitter((90, 90), (1.3, 1.3), NEAREST)),
        (image.RandomShortestSize(45), v2.RandomShortestSize(45, None, NEAREST)),
    ],
)
@pytest.mark.parametrize("box_format", ["xyxy", "xywh", "cxcywh"])
def test_labels_equal_torchvisions(ours, theirs, box_format):
    boxes, size = box_convert(torch.tensor(BOXES), "xyxy", box_format), {"canvas_size": (HEIGHT, WIDTH)}
    [row] = rows_of(ROW | {"boxes": boxes.numpy()}, ours, box_format=box_format, **EVERYTHING)
    boxes, masks, points = theirs(
        tv_tensors.BoundingBoxes(boxes, format=box_format, **size),
        tv_tensors.Mask(MASKS),
        tv_tensors.KeyPoints(MIDDLES[:, :2], **size),
    )
    assert (row["boxes"].dtype, row["masks"].dtype, row["points"].dtype) == ("f4", "u1", "f4")
    np.testing.assert_allclose(row["boxes"], boxes, atol=1e-3)
    np.testing.assert_allclose(row["points"][:, :2], points, atol=1e-3)
    if ours is not theirs:
        masks = np.stack([theirs(Image.fromarray(mask)) for mask in MASKS])
    assert (row["masks"] != np.asarray(masks)).sum() <= 3 * hasattr(ours, "degrees")


@pytest.mark.parametrize("size", [(33, 111), (47, 50), (125, 160)])
def test_resized_masks_equal_torchvisions_nearest_exact_except_at_ties(size):
    numbered = np.arange(HEIGHT * WIDTH, dtype=np.int32).reshape(1, HEIGHT, WIDTH)
    step = v2.Resize(size, v2.InterpolationMode.NEAREST_EXACT)
    [row] = rows_of(ROW | {"masks": numbered}, image.Resize(size), masks="masks", per_box="masks")
    # A tie is a new pixel whose middle lies exactly between two old ones.
    rows, columns = (
        (2 * np.arange(new) + 1) * old % (2 * new) > 0 for old, new in zip((HEIGHT, WIDTH), size, strict=True)
    )
    assert (row["masks"] == step(tv_tensors.Mask(numbered)).numpy())[0, rows][:, columns].all()


@pytest.mark.parametrize("size", [(61, 81), (63, 83), (65, 77), (57, 87)])
def test_boxes_stay_exactly_on_their_pixels_when_a_centre_crop_pads_unevenly(size):
    [row] = rows_of(ROW, image.CenterCrop(size), **EVERYTHING)
    np.testing.assert_array_equal(row["image"], v2.CenterCrop(size)(torch.tensor(MASKS * 255)))
    assert row["boxes"].tolist() == [bounds(plane).tolist() for plane in row["image"]]


def test_yolo_boxes_are_shares_of_the_new_size():
    [row] = rows_of(
        ROW | {"boxes": [[0.25, 0.5, 0.5, 0.2]]}, image.Pad((0, 0, 80, 0)), boxes="boxes", box_format="yolo"
    )
    np.testing.assert_allclose(row["boxes"], [[0.125, 0.5, 0.25, 0.2]], 1e-6)


def test_a_box_under_a_pixel_goes_with_its_entries_and_a_point_outside_stays_hidden():
    row = ROW | {"names": ["a", "b", "c"], "boxes": BOXES + np.float32([0, 0, 0.5, 0])}
    steps = image.Pad((-30, 0, 0, -35)), image.Pad(40)
    [made] = rows_of(row, *steps, boxes="boxes", per_box=["names", "masks"], keypoints="points")
    assert made["names"] == ["b"]
    assert made["boxes"].tolist() == [[50, 45, 84.5, 65]]
    assert bounds(made["masks"][0]).tolist() == [50, 45, 84, 65]
    assert made["points"].tolist() == [[28, 58, 0], [67, 59, 2], [50, 86, 0]]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_labels_turn_with_the_exif_orientation(orientation, kind):
    file = encoded(PAINTED, kind, exif=exif_with(orientation), quality=100, subsampling=0)
    [row] = rows_of(ROW | {"image": file, "mask": MASKS[0]}, image.Pad(2), masks="mask", **EVERYTHING)
    assert row["image"].shape[1] == 4 + (WIDTH if orientation > 4 else HEIGHT)
    assert_on_their_pixels(row)
    np.testing.assert_array_equal(row["mask"], row["masks"][0])


def test_boxes_that_fit_only_the_upright_image_get_a_warning_whose_fix_works():
    file = encoded(np.rot90(PAINTED), "PNG", exif=exif_with(6))
    with pytest.warns(RuntimeWarning, match="drawn on the upright image"):
        rows_of(ROW | {"image": file}, boxes="boxes")
    [upright] = rows_of(ROW | {"image": file})
    assert_on_their_pixels(rows_of(upright, image.RandomHorizontalFlip(1), **EVERYTHING)[0])


@pytest.mark.parametrize("device", [None, "cpu"])
def test_arrow_lists_nulls_and_bad_rows_go_through_a_loader(device):
    file, boxes = encoded(PAINTED), BOXES.tolist()
    objects = [{"bbox": boxes[:n], "name": list("abc")[:n], "id": [7, 8, 9][:n]} for n in (3, 0, 1, 2)]
    objects.append({"bbox": None, "name": None, "id": None})
    table = pa.table({"image": [file, file, file, b"broken", file], "objects": objects})
    data = stoker.from_table(table).map_image(
        image.RandomHorizontalFlip(1),
        boxes="objects.bbox",
        per_box=["objects.name", "objects.id"],
        device=device,
    )
    padded = data.pad("objects.bbox").pad("objects.id", value=-1)
    [batch] = stoker.Loader(padded, 5, on_error="skip", max_error_rate=1, device=device)
    assert batch["objects"]["id"].tolist() == [[7, 8, 9], [-1, -1, -1], [7, -1, -1], [-1, -1, -1]]
    assert batch["objects"]["name"] == [["a", "b", "c"], [], ["a"], None]
    assert batch["objects"]["bbox"][2].tolist() == [[50, 8, 74, 28], [0] * 4, [0] * 4]
    assert batch["image"][2, 0, 18, 62] > 200


@pytest.mark.parametrize("count", [0, 2, 3, 6])
def test_a_stack_of_masks_needs_no_boxes(count):
    stack = np.tile(MASKS, (2, 1, 1))[:count].astype(bool)
    [row] = rows_of(ROW | {"masks": stack}, image.RandomVerticalFlip(1), masks="masks")
    np.testing.assert_array_equal(row["masks"], stack[:, ::-1])


@pytest.mark.parametrize(
    "masks",
    [
        MASKS[:, None],
        list(map(Image.fromarray, MASKS)),
        [encoded(mask, "PNG") for mask in MASKS],
        [{"bytes": encoded(mask, "PNG"), "path": None} for mask in MASKS],
    ],
)
def test_masks_of_objects_move_in_any_form_and_other_entries_stay(masks):
    others = {"names": [b"a", b"b", b"c"], "facts": [{"a": 1}] * 3, "crops": [encoded(PAINTED[:9])] * 3}
    row, per_box = ROW | others | {"masks": masks}, ["masks", *others]
    [made] = rows_of(row, image.RandomHorizontalFlip(1), boxes="boxes", per_box=per_box)
    np.testing.assert_array_equal(made["masks"], MASKS[..., ::-1])
    assert {name: made[name] for name in others} == others


@pytest.mark.parametrize("fill", [255, -100, 1000])
@pytest.mark.parametrize(
    "step", [image.Pad(9, 50), image.CenterCrop(99), image.Letterbox(80), image.RandomRotation((45, 45))]
)
def test_padding_and_turns_put_mask_fill_into_masks(step, fill, with_and_without_kernel):
    row = ROW | {"mask": np.full((HEIGHT, WIDTH), 3, np.uint8)}
    [made] = rows_of(row, step, masks="mask", mask_fill=fill)
    assert (made["mask"][0, 0], set(made["mask"].flat)) == (fill, {3, fill})


@pytest.mark.parametrize(
    "fill", [{tv_tensors.Image: (9, 8, 7), tv_tensors.Mask: 255}, {tv_tensors.Image: 9, "others": 200}]
)
def test_torchvisions_dict_of_fills_is_honoured(fill):
    steps = v2.Compose(
        [v2.ToImage(), v2.RandomApply([v2.Pad(3, fill)], 1), v2.RandomRotation((90, 90), fill=fill)]
    )
    [row] = rows_of(ROW | {"mask": MASKS[0]}, steps, masks="mask")
    pixels, mask = steps(Image.fromarray(PAINTED), tv_tensors.Mask(MASKS[0]))
    np.testing.assert_array_equal(row["image"], pixels)
    np.testing.assert_array_equal(row["mask"], mask)


def test_torchvisions_steps_that_tidy_boxes_are_taken():
    steps = [v2.RandomCrop(30), v2.ClampBoundingBoxes(), v2.SanitizeBoundingBoxes()]
    for row in rows_of(ROW, v2.Compose(steps), count=5, **EVERYTHING):
        assert_on_their_pixels(row)


def test_timms_policies_move_labels():
    create = pytest.importorskip("timm.data.auto_augment").rand_augment_transform
    steps = create("rand-m9-n2", {"img_mean": (0, 0, 0)}, ["Rotate", "ShearX", "TranslateXRel"])
    rows = rows_of(ROW, steps, count=8, **EVERYTHING)
    assert any((row["masks"][0] != MASKS[0]).any() for row in rows)
    for row in rows:
        assert_on_their_pixels(row, tight=False)


class RareFlip(transforms.RandomHorizontalFlip):
    pass


@pytest.mark.parametrize(
    "steps",
    [
        [RareFlip(0.001)],
        [ImageOps.mirror],
        [lambda picture: ImageOps.flip(picture) if random.random() < 0.1 else picture],
        [lambda picture: picture.rotate(stoker.rng().uniform(-6, 6))],
        [lambda picture: picture.crop((9, 9, 50, 50)).resize((WIDTH, HEIGHT))],
        [lambda picture: picture.transpose(Image.TRANSPOSE)],
        [lambda picture: ImageOps.mirror(picture.filter(ImageFilter.BoxBlur(3)))],
        [image.ToFloat(), lambda pixels: pixels.roll(3, -1)],
        [np.array, lambda pixels: pixels[::-1]],
        [transforms.RandomChoice([transforms.Lambda(ImageOps.mirror), transforms.Grayscale(3)])],
    ],
)
def test_a_step_that_is_seen_to_move_pixels_is_refused_beside_labels(steps):
    step_of(*steps)
    with pytest.raises(ConfigError, match="but not the masks, boxes or key points"):
        step_of(*steps, boxes="boxes")


def cut_out(picture):
    x, y = random.randrange(picture.width), random.randrange(picture.height)
    ImageDraw.Draw(picture).rectangle((x - 40, y - 40, x + 40, y + 40), "white")
    return picture


@pytest.mark.parametrize(
    "steps",
    [
        [lambda picture: ImageOps.solarize(ImageOps.invert(picture), random.randrange(256))],
        [lambda picture: picture.filter(ImageFilter.GaussianBlur(random.uniform(0, 5)))],
        [lambda picture: picture.convert("L").filter(ImageFilter.FIND_EDGES)],
        [lambda picture: picture.resize((WIDTH // 4, HEIGHT // 4)).resize((WIDTH, HEIGHT))],
        [cut_out],
        [image.Normalize(), lambda pixels: pixels + torch.randn_like(pixels) * 0.5],
    ],
)
def test_a_step_that_leaves_pixels_in_place_is_taken_and_draws_nothing_early(steps, one_torch_thread):
    before = random.getstate(), torch.get_rng_state().tolist()
    step_of(*steps, boxes="boxes")
    assert (random.getstate(), torch.get_rng_state().tolist()) == before
    np.testing.assert_array_equal(rows_of(ROW, *steps, boxes="boxes")[0]["boxes"], BOXES)


def halved(picture):
    return picture.resize((picture.width // 2, picture.height // 2))


def thumbnail(picture):
    picture.thumbnail((300, 300))
    return picture


def as_file(picture):
    return encoded(np.asarray(picture), "PNG")


def smeared(picture):
    """A motion blur whose line starts at the pixel, as Albumentations' may."""
    pixels = np.pad(np.asarray(picture), ((0, 0), (0, 6), (0, 0)), "edge")
    return np.mean([pixels[:, at : at + picture.width] for at in range(7)], 0).astype(np.uint8)


class OwnResize(transforms.Resize):
    pass


class ColourOnly(transforms.RandAugment):
    def _augmentation_space(self, bins, size):
        return {"Brightness": (torch.linspace(0, 0.9, bins), True)}


@pytest.mark.parametrize(
    "harmless",
    [
        [halved],
        [thumbnail],
        [OwnResize(100)],
        [ColourOnly()],
        [RareFlip(0)],
        [smeared],
        [as_file, lambda file: Image.open(io.BytesIO(file))],
        [lambda picture: ImageOps.expand(picture, 9), lambda picture: ImageOps.crop(picture, 9)],
        [np.array, torch.from_numpy, lambda pixels: pixels.permute(2, 0, 1)],
        [np.array, lambda pixels: np.asarray(pixels)[..., ::-1].copy()],
    ],
)
def test_harmless_functions_leave_masks_as_they_are_without_them(harmless):
    pixels = scene(331, 403)
    row, last = (
        {"image": pixels, "mask": pixels[..., 0]},
        (image.RandomHorizontalFlip(1), image.Resize((48, 56))),
    )
    [made], [plain] = rows_of(row, *harmless, *last, masks="mask"), rows_of(row, *last, masks="mask")
    np.testing.assert_array_equal(made["mask"], plain["mask"])


@pytest.mark.parametrize(
    "padding",
    [
        lambda picture: ImageOps.expand(picture, 9),
        lambda picture: v2.functional.center_crop(picture, [max(picture.size) + 3] * 2),
    ],
)
def test_labels_follow_a_function_that_adds_an_even_border(padding):
    for last in (image.CenterCrop(70), image.RandomCrop(44)):
        for row in rows_of(ROW, padding, last, count=3, **EVERYTHING):
            assert_on_their_pixels(row)


def test_a_function_that_pads_one_side_is_refused_beside_labels():
    with pytest.raises(ConfigError, match="would move the image's pixels"):
        rows_of(
            ROW, lambda picture: ImageOps.expand(picture, (40, 0, 0, 0)), image.CenterCrop(9), masks="mask"
        )


def test_labels_follow_a_function_that_resizes_into_a_crop():
    for row in rows_of(
        ROW, lambda picture: picture.resize((50, 50)), image.RandomCrop(30), count=9, **EVERYTHING
    ):
        assert_on_their_pixels(row)


@pytest.mark.parametrize(
    "steps",
    [
        [halved],
        [lambda picture: picture.crop((0, 0, 50, 50)), image.Resize((20, 20))],
        [
            lambda picture: picture.crop((0, 0, picture.width // 32 * 32, picture.height)),
            image.Resize((9, 9)),
        ],
    ],
)
def test_a_change_of_size_that_labels_cannot_follow_is_refused(steps):
    with pytest.raises(ConfigError, match="changed the image's size"):
        rows_of(ROW, *steps, boxes="boxes")


@pytest.mark.parametrize("options", [{"masks": "mask"}, {"column": ["a", "b"]}])
def test_trial_calls_leave_no_trace(options, tmp_path, capfd):
    generator, calls = np.random.default_rng(0), []
    with open(tmp_path / "log", "w") as log:

        def noting(picture):
            calls.append(generator.random())
            print("called", flush=True)
            print("called", file=log, flush=True)
            picture.save(tmp_path / "seen.png")
            return picture

        step_of(noting, image.Pad(1), **options)
    assert (calls, generator.random()) == ([], np.random.default_rng(0).random())
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("log", b"")]
    assert not capfd.readouterr().out


def test_a_small_move_under_a_strong_blur_gets_a_warning():
    with pytest.warns(RuntimeWarning, match="blurs a test pattern and shifts"):
        step_of(lambda picture: picture.filter(ImageFilter.BoxBlur(3)).rotate(6), masks="mask")


def test_a_function_that_ends_its_trial_gets_a_warning():
    with pytest.warns(RuntimeWarning, match="could not be tried"):
        step_of(lambda picture: os._exit(1), masks="mask")


def test_a_mask_saved_as_jpeg_gets_a_warning():
    with pytest.warns(RuntimeWarning, match="saved as JPEG"):
        rows_of(ROW | {"mask": encoded(MASKS[0] * 255)}, masks="mask")


@pytest.mark.parametrize(
    "foreign",
    [
        [],
        [transforms.RandomPerspective(p=1)],
        [lambda picture: picture.rotate(stoker.rng().uniform(0, 90) + random.random())],
    ],
)
def test_the_images_of_a_row_share_one_draw(foreign, with_and_without_kernel):
    pixels = scene(HEIGHT, WIDTH)
    row = {"a": encoded(pixels, "PNG"), "b": encoded(pixels, "BMP"), "c": pixels}
    steps = [
        image.RandomResizedCrop(24),
        *foreign,
        image.RandAugment(),
        image.Normalize(),
        image.RandomErasing(),
    ]
    for columns in (["a", "c"], ["a", "b", "c"]):
        rows = rows_of(row, *steps, count=4, column=columns, output=[name.upper() for name in columns])
        assert len({made["A"].tobytes() for made in rows}) == 4
        for made in rows:
            assert all(np.array_equal(made[name.upper()], made["A"]) for name in columns)


def test_paired_images_take_labels_and_a_device_and_have_a_cache_of_their_own():
    data = stoker.from_table({name: [value] * 2 for name, value in (ROW | {"other": ROW["image"]}).items()})
    paired = data.map_image(image.CenterCrop(50), image.ToFloat(), column=["image", "other"], **EVERYTHING)
    [batch] = stoker.Loader(paired, 2, device="cpu")
    assert batch["image"].equal(batch["other"])
    assert_on_their_pixels(
        {name: rows[1].numpy() for name, rows in batch.items()} | {"image": batch["image"][1].numpy() * 255}
    )
    firsts = [
        data.map_image(image.Pad(1), boxes="boxes", box_format=name).cache()[0]["boxes"][1].tolist()
        for name in ("xyxy", "xywh")
    ]
    assert firsts == [[41, 6, 75, 34], [41, 6, 40, 33]]


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        ({"boxes": np.ones((3, 5))}, {}, r"N x 4 numbers, not an array of shape \(3, 5\)"),
        ({"boxes": [[1, 2, 3, 4], [1]]}, {}, "N x 4"),
        ({"boxes": BOXES * np.nan}, {}, "NaN"),
        ({}, {"box_format": "yolo"}, 'pass "cxcywh"'),
        ({"channel": [1, 2]}, {}, '"channel" holds .* but the row has 3 boxes'),
        ({"channel": 1}, {}, "an entry for each"),
        ({"points": np.ones((3, 51))}, {}, "last axis"),
        ({"masks": MASKS[:, :9]}, {"masks": "masks"}, "N x 60 x 80"),
        ({"other": PAINTED[:9]}, {"column": ["image", "other"]}, "one draw would not move them alike"),
    ],
)
def test_labels_that_do_not_fit_fail_their_row(change, options, cause):
    with pytest.raises(DataError, match=cause):
        rows_of(ROW | change, **EVERYTHING | options)


@pytest.mark.parametrize(("boxes", "cause"), [(BOXES / 100, "yolo"), ([[30, 30, 9, 9]], "negative width")])
def test_boxes_that_seem_to_be_in_another_format_get_a_warning(boxes, cause):
    with pytest.warns(RuntimeWarning, match=cause):
        assert rows_of(ROW | {"boxes": boxes}, boxes="boxes")[0]["boxes"].shape == (0, 4)


@pytest.mark.parametrize(
    ("steps", "options", "cause"),
    [
        ([], {"boxes": "b", "box_format": "coco"}, '"xywh"'),
        ([], {"per_box": "labels"}, "need boxes="),
        ([], {"boxes": ["a", "b"]}, "one column's name"),
        ([], {"boxes": "b", "keypoints": "b"}, "each once"),
        ([], {"masks": "m", "mask_fill": 0.5}, "whole number"),
        ([], {"column": []}, "given none"),
        ([], {"column": ["a", "a"]}, "different ones"),
        ([], {"column": ["a", "b"], "output": "c"}, "a name for each"),
        ([], {"column": ["a", "b"], "device": "cpu"}, "one column"),
        ([image.Views([])], {"boxes": "b"}, "cannot follow Views"),
        (
            [lambda picture: picture.rotate(random.SystemRandom().uniform(0, 90))],
            {"column": ["a", "b"]},
            "its own",
        ),
    ],
)
def test_options_that_cannot_work_are_refused_at_once(steps, options, cause):
    with pytest.raises(ConfigError, match=cause):
        step_of(*steps, **options)


class TestAlbumentations:
    @pytest.fixture
    def library(self):
        return pytest.importorskip("albumentations")

    def test_it_runs_as_written_between_built_in_steps(self, library):
        from albumentations.pytorch import ToTensorV2

        pipeline = library.Compose(
            [library.Rotate((9, 9), p=1), library.Normalize(), ToTensorV2(transpose_mask=True)]
        )
        [row] = rows_of(ROW, image.Pad(2), pipeline, image.RandomVerticalFlip(1), masks="masks")
        masks = np.pad(MASKS.transpose(1, 2, 0), ((2, 2), (2, 2), (0, 0)))
        expected = pipeline(image=masks * 255, mask=masks)
        np.testing.assert_array_equal(row["image"], expected["image"].flip(1))
        np.testing.assert_array_equal(row["masks"], expected["mask"].flip(1))

    @pytest.mark.parametrize("declared", [False, True])
    def test_it_moves_every_label_and_paired_image(self, library, declared):
        steps = [
            library.HorizontalFlip(),
            library.Transpose(),
            library.RandomCrop(30, 40),
            library.Resize(40, 44),
        ]
        own = library.BboxParams("coco", label_fields=["class_labels"]) if declared else None
        row = ROW | {"mask": MASKS[1].astype(np.int64) * 300, "other": PAINTED}
        options = {"masks": "mask", "column": ["image", "other"], **EVERYTHING}
        rows = rows_of(row, library.Compose(steps, own), image.Pad(1), count=30, **options)
        assert {len(made["boxes"]) for made in rows} >= {2, 3}
        assert not declared or own.format == "coco"
        for made in rows:
            assert_on_their_pixels(made)
            np.testing.assert_array_equal(made["image"], made["other"])
            assert np.abs(made["mask"] / 300 - made["image"][1] / 255).mean() < 0.06

    def test_its_own_filter_of_boxes_holds_and_a_row_may_have_none(self, library):
        pipeline = library.Compose([library.NoOp()], library.BboxParams("pascal_voc", min_area=600))
        assert rows_of(ROW, pipeline, **EVERYTHING)[0]["channel"].tolist() == [1, 2]
        empty = {name: value if name == "image" else value[:0] for name, value in ROW.items()}
        [row] = rows_of(empty, library.Resize(9, 7), **EVERYTHING)
        assert [row[name].shape for name in ("boxes", "masks", "points")] == [(0, 4), (0, 9, 7), (0, 3)]

    def test_each_row_and_transform_has_draws_of_its_own_on_any_worker(self, library):
        flips = library.Compose([library.HorizontalFlip(), library.VerticalFlip()], seed=1)
        data = stoker.from_table({"image": np.tile(np.arange(4, dtype="u1").reshape(2, 2), (64, 1, 1))})
        data = data.map_image(flips, mode="L")

        def corners(**options):
            with stoker.Loader(data, 16, **options) as loader:
                return [corner for batch in loader for corner in batch["image"][:, 0, 0, 0].tolist()]

        alone = corners(num_workers=0)
        assert set(alone) == {0, 1, 2, 3}
        assert (
            alone
            == corners(num_workers=2)
            == corners(num_workers=2, executor="threads")
            != corners(seed=1, num_workers=0)
        )
        with pytest.raises(ConfigError, match="random step"):
            data.cache()
