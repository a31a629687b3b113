import io
import pickle

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import functional, v2

from stoker import ConfigError, image
from stoker.core.keys import keys_for
from stoker.image.geometry import Crop, Flip
from stoker.image.map_image import MapImage
from tests.image.samples import as_array, chw, decibels, distance, encoded, largest_gap, mapped, opened, scene

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
PHOTO = encoded(scene(75, 101), quality=95)
BICUBIC, NEAREST = v1.InterpolationMode.BICUBIC, v1.InterpolationMode.NEAREST
EITHER = pytest.mark.parametrize("tv", [v1, v2], ids=["v1", "v2"])
pytestmark = pytest.mark.filterwarnings("ignore:The transform `ToTensor")


def replayed(picture, moves):
    for move in moves:
        if isinstance(move, Flip):
            picture = functional.hflip(picture) if move.axis == -1 else functional.vflip(picture)
        elif isinstance(move, Crop):
            picture = functional.crop(picture, move.top, move.left, move.height, move.width)
        else:
            picture = functional.resize(
                picture, [move.height, move.width], v1.InterpolationMode(move.interpolation)
            )
    return chw(picture)


@pytest.mark.parametrize(
    "steps",
    [
        [image.RandomResizedCrop(224), image.RandomHorizontalFlip()],
        [image.RandomResizedCrop(64, interpolation="bicubic")],
        [image.Resize(256), image.RandomCrop(128)],
    ],
)
def test_photos_are_within_two_levels_or_40_db_where_the_dct_shrinks(public_data, steps):
    files = [path.read_bytes() for path in sorted((public_data / "photos").glob("*.JPEG"))[::3]]
    pictures = [opened(data) for data in files]
    sizes = [picture.size[::-1] for picture in pictures]
    geometry = MapImage(steps).geometry(sizes, keys_for(0, np.arange(len(files))))
    for result, picture, moves in zip(mapped(files, *steps, exif=False), pictures, geometry, strict=True):
        expected = replayed(picture, moves)
        cropped = isinstance(moves[0], Crop)
        before = (moves[0].height, moves[0].width) if cropped else picture.size[::-1]
        if min(before[0] / moves[cropped].height, before[1] / moves[cropped].width) >= 4:
            assert decibels(result, expected) >= 40
        else:
            assert distance(result, expected) <= 2


@EITHER
def test_transforms_with_counterparts_are_fused_and_agree(tv):
    level = 1 / 255 / min(STD) + 1e-5
    for tolerance, steps in [
        (2, [tv.Resize(50), tv.CenterCrop(41)]),
        (2, [tv.Resize(90, BICUBIC, max_size=100), tv.RandomHorizontalFlip(1)]),
        (0, [tv.RandomVerticalFlip(1), tv.Resize((30, 222), NEAREST), tv.CenterCrop((37, 101))]),
        (0, [tv.RandomCrop((81, 105), padding=(1, 2, 3, 4), fill=(1, 2, 3))]),
        (0, [tv.RandomCrop((81, 105), padding=(2, 3), padding_mode="reflect"), tv.PILToTensor()]),
        (2, [tv.RandomResizedCrop(30, scale=(2, 2), ratio=(0.5, 1))]),
        (2, [tv.CenterCrop(90), tv.Resize(60), tv.Compose([tv.Resize(100)])]),
        (1e-6, [tv.ToTensor(), tv.CenterCrop(99)]),
        (1e-5, [tv.Grayscale(), tv.RandomHorizontalFlip(1), tv.ToTensor(), tv.Normalize([0.5], [0.2])]),
        (2 * level, [tv.ToTensor(), tv.Normalize(MEAN, STD), tv.Resize(40), tv.RandomHorizontalFlip(1)]),
        (1e-5, [tv.ToTensor(), tv.Normalize(MEAN, STD), tv.CenterCrop(99), tv.Resize(40, BICUBIC)]),
        (1e-3, [tv.PILToTensor(), tv.ConvertImageDtype(torch.float16)]),
        (1e-5, [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5], [0.5])]),
    ]:
        compose = tv.Compose(steps)
        expected = as_array(compose(opened(PHOTO)))
        [result] = mapped([PHOTO], compose)
        assert MapImage([compose]).native, steps
        assert result.dtype == expected.dtype
        assert distance(result, expected) <= tolerance, steps


class Darker(v1.CenterCrop):
    def forward(self, picture):
        return super().forward(picture).point(lambda level: level // 2)


@EITHER
def test_other_transforms_run_as_they_are_in_the_order_written(tv):
    for steps in [
        [tv.CenterCrop(60), ImageOps.grayscale, tv.Pad(2), tv.ToTensor(), tv.Normalize([0.5], [0.2])],
        [tv.CenterCrop(9), tv.RandomApply([ImageOps.invert], 1), tv.RandomHorizontalFlip(1)],
        [tv.Resize(40, v1.InterpolationMode.LANCZOS), tv.Pad(3)],
        [tv.PILToTensor(), tv.Resize(40, NEAREST), tv.Resize(20, antialias=False)],
        [tv.ToTensor(), tv.Lambda(lambda x: 1 - x), tv.Normalize(MEAN, STD), tv.RandomVerticalFlip(1)],
        [tv.PILToTensor(), tv.ToPILImage(), tv.CenterCrop(9), lambda picture: picture.rotate(90)],
        [v2.ToImage(), v2.ToDtype(torch.float32), v2.Normalize([128], [64])],
        [v1.FiveCrop(20), lambda crops: torch.stack([functional.to_tensor(crop) for crop in crops])],
        [Darker(30)],
    ]:
        expected = as_array(tv.Compose(steps)(opened(PHOTO)))
        [result] = mapped([PHOTO], *steps)
        assert MapImage(steps).user_code
        assert not MapImage(steps).native
        assert result.dtype == expected.dtype
        assert distance(result, expected) <= 1e-5, steps


@pytest.mark.parametrize("library", [v2, image], ids=["torchvision", "stoker"])
@pytest.mark.parametrize(
    "lead",
    [
        *([lambda picture, mode=mode: picture.convert(mode)] for mode in ("HSV", "YCbCr", "P", "CMYK", "1")),
        *([v2.PILToTensor(), lambda x, n=n: x.repeat(2, 1, 1)[:n]] for n in (2, 4, 5)),
        [v2.PILToTensor(), lambda x: x.long() * 1000],
        [v2.PILToTensor(), lambda x: x > 99],
    ],
    ids=["HSV", "YCbCr", "P", "CMYK", "1", "2 channels", "4 channels", "5 channels", "int64", "bool"],
)
def test_moves_after_a_function_keep_whatever_it_returned(lead, library):
    def levels(value):
        return v2.functional.pil_to_tensor(value.convert("RGB")) if isinstance(value, Image.Image) else value

    def steps(tv):
        return [
            *lead,
            tv.CenterCrop(40),
            tv.RandomHorizontalFlip(1),
            *([tv.Resize(20)] if resizes else []),
            levels,
        ]

    for resizes in (False, True):
        if resizes and getattr(v2.Compose(lead)(opened(PHOTO)), "dtype", None) == torch.bool:
            continue  # torchvision cannot
        expected, [result] = v2.Compose(steps(v2))(opened(PHOTO)).numpy(), mapped([PHOTO], *steps(library))
        assert result.dtype == expected.dtype
        assert distance(result, expected) <= 2 * resizes


def test_a_step_with_a_dict_argument_gets_torchvisions_own_image():
    steps = [v2.ToImage(), v2.ToDtype({tv_tensors.Image: torch.float32, "others": None}, scale=True)]
    assert distance(mapped([PHOTO], *steps)[0], v2.Compose(steps)(opened(PHOTO)).numpy()) < 1e-6


def test_bfloat16_has_torchs_bits_and_reaches_foreign_steps_as_a_tensor():
    expected = torch.from_numpy(mapped([PHOTO], image.Normalize())).bfloat16().view(torch.int16).numpy()
    for after in ([], [lambda x: x if x.dtype == torch.bfloat16 else None]):
        result = mapped([PHOTO], image.Normalize(dtype=torch.bfloat16), *after)
        np.testing.assert_array_equal(result.view(np.int16), expected)


@EITHER
def test_randomness_is_declared_truthfully(tv):
    for step in (tv.RandAugment(), tv.ColorJitter(0.1), tv.RandomCrop(5), tv.RandomApply([tv.Grayscale()])):
        assert MapImage([tv.Resize(9), step]).random
    assert not MapImage([tv.Resize(9), tv.Grayscale(), tv.Lambda(abs), abs, Darker(3), tv.ToTensor()]).random


@EITHER
def test_masks_are_refused_beside_a_transform_that_would_leave_them_behind(tv):
    MapImage([tv.ColorJitter(0.1), tv.RandomApply([tv.GaussianBlur(3)])], masks=["mask"])
    for step in (tv.RandomPerspective(), tv.AugMix(), tv.RandomApply([tv.ElasticTransform()])):
        with pytest.raises(ConfigError, match="but not the masks"):
            MapImage([step], masks=["mask"])


def test_a_fused_compose_needs_no_torch_to_unpickle():
    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            assert not module.startswith("torch")
            return super().find_class(module, name)

    step = MapImage([v2.Compose([v2.RandomResizedCrop(8), v2.RandAugment(), v2.ToImage()])])
    unpickled = Unpickler(io.BytesIO(pickle.dumps(step))).load()
    np.testing.assert_array_equal(unpickled.run_one(PHOTO, 5), step.run_one(PHOTO, 5))


@pytest.mark.parametrize("size", [(375, 500), (40, 400), (9, 9)])
def test_random_resized_crops_follow_torchvisions_distribution(size):
    torch.manual_seed(0)
    picture, count = Image.new("L", size[::-1]), 2000
    theirs = np.array(
        [v1.RandomResizedCrop.get_params(picture, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(count)]
    )
    geometry = MapImage([image.RandomResizedCrop(8)]).geometry([size] * count, keys_for(0, np.arange(count)))
    ours = np.array([(crop.top, crop.left, crop.height, crop.width) for crop, _ in geometry])
    for measure in (*np.eye(4), (0, 0, 1, -1), (1, 0, 1, 0)):
        assert largest_gap(ours @ measure, theirs @ measure) < 0.06  # p = 0.002


def test_random_crops_and_flips_give_torchvisions_outcomes_equally_often():
    torch.manual_seed(0)
    pixels = np.arange(1, 9, dtype=np.uint8).reshape(2, 4)
    compose = v2.Compose([v2.RandomCrop(4, (1, 0), pad_if_needed=True), v2.RandomHorizontalFlip(0.25)])
    theirs = np.array([np.asarray(compose(Image.fromarray(pixels))) for _ in range(2000)])
    ours = mapped([pixels] * 2000, compose, mode="L")[:, 0]
    (a, a_counts), (b, b_counts) = (np.unique(x, axis=0, return_counts=True) for x in (ours, theirs))
    np.testing.assert_array_equal(a, b)
    assert (np.abs(a_counts - b_counts) < 4 * np.sqrt(a_counts + b_counts)).all()
