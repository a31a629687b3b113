"""The colour, geometry and policy steps against torchvision: their pixels, and how their draws are spread."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision import transforms as v1
from torchvision.transforms import v2

from stoker import ConfigError, image
from stoker.image.map_image import MapImage
from tests.image.samples import as_array, assert_same_distribution, attempt, chw, mapped, mean_distance, scene

PICTURE = Image.fromarray((scene(75, 100) * 0.8 + 20).astype(np.uint8))
SMALL = PICTURE.resize((26, 20))
NEAREST, BILINEAR, BICUBIC = map(v1.InterpolationMode, ("nearest", "bilinear", "bicubic"))
GREEN = (10, 200, 30)
pytestmark = pytest.mark.usefixtures("one_torch_thread")


def distinct(images):
    return list({pixels.tobytes(): pixels for pixels in images}.values())


def ours(name, arguments):
    return getattr(image, name)(**arguments)


#: Steps whose ranges hold one value each, and how many levels they may be off on average.
FIXED = [
    *(
        ("ColorJitter", {name: (x, x)}, 0.1)
        for name in ("brightness", "contrast", "saturation")
        for x in (0, 0.6, 1.7, 20)
    ),
    *(("ColorJitter", {"hue": (x, x)}, 0.7) for x in (-0.5, -0.07, 0.2)),
    ("RandomGrayscale", {"p": 1}, 0),
    ("RandomSolarize", {"threshold": 100, "p": 1}, 0),
    ("GaussianBlur", {"kernel_size": 23, "sigma": 1.3}, 0.3),
    ("GaussianBlur", {"kernel_size": (3, 9), "sigma": 4.0}, 0.3),
    ("GaussianBlur", {"kernel_size": 5, "sigma": 0.1}, 0),
    *(
        ("RandomRotation", {"degrees": (x, x), "interpolation": how, "expand": expand}, 0.5)
        for x, expand in ((90, True), (-33, False), (140, True))
        for how in (NEAREST, BILINEAR, BICUBIC)
    ),
    ("RandomRotation", {"degrees": (20, 20), "center": [10, 30], "fill": 77}, 0.5),
    *(
        (
            "RandomAffine",
            {"degrees": (25, 25), "scale": (x, x), "shear": (9, 9, -20, -20), "interpolation": how},
            0.5,
        )
        for x in (0.6, 1.4)
        for how in (NEAREST, BILINEAR, BICUBIC)
    ),
    ("RandomAffine", {"degrees": (-8, -8), "center": [0, 70], "fill": 255}, 0.5),
    ("Pad", {"padding": (1, 2, 3, 4), "fill": 9}, 0),
    ("Pad", {"padding": (-5, 2)}, 0),
    *(("Pad", {"padding": (7, 3), "padding_mode": mode}, 0) for mode in ("edge", "reflect", "symmetric")),
    ("ScaleJitter", {"target_size": (60, 90), "scale_range": (1.3, 1.3)}, 0.5),
    ("RandomShortestSize", {"min_size": 50}, 0.5),
    ("RandomShortestSize", {"min_size": [90], "max_size": 110, "interpolation": BICUBIC}, 0.5),
]


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_each_operation_gives_torchvisions_pixels(with_and_without_kernel, mode):
    picture = PICTURE.convert(mode)
    for name, arguments, tolerance in FIXED:
        theirs = getattr(v2, name)(**arguments)
        for step in (ours(name, arguments), theirs):
            assert MapImage([step]).native
            [result] = mapped([picture], step, mode=mode)
            assert mean_distance(result, chw(theirs(picture))) <= tolerance, step


@pytest.mark.parametrize("tv", [v1, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("form", ["PIL", "levels", "floats"])
def test_translated_operations_agree_on_pictures_and_on_tensors(tv, form):
    lead = {
        "PIL": [],
        "levels": [tv.PILToTensor()],
        "floats": [tv.PILToTensor(), tv.ConvertImageDtype(torch.float32)],
    }[form]
    top = 1 if form == "floats" else 255
    steps = [
        getattr(tv, name)(**arguments)
        for name, arguments, _ in FIXED
        if hasattr(tv, name)
        and "threshold" not in arguments
        and (form == "PIL" or arguments.get("interpolation") != BICUBIC)
    ]
    steps += [tv.RandomSolarize(0.4 * top, 1), tv.RandomInvert(1), tv.RandomAutocontrast(1), tv.Grayscale(3)]
    steps += [tv.RandomAdjustSharpness(x, 1) for x in (0, 1.9)]
    steps += [tv.RandomEqualize(1), tv.RandomPosterize(3, 1)] if form != "floats" or tv is v2 else []
    for step in steps:
        [result] = mapped([PICTURE], *lead, step)
        assert mean_distance(result, as_array(tv.Compose([*lead, step])(PICTURE))) <= 1.5 * top / 255, step
        assert form != "PIL" or MapImage([step]).native


RANDOM = [
    ("ColorJitter", {"brightness": 0.9, "contrast": 0.9, "saturation": (0, 2), "hue": 0.3}),
    ("RandomGrayscale", {"p": 0.3}),
    ("RandomSolarize", {"threshold": 128, "p": 0.7}),
    ("GaussianBlur", {"kernel_size": 7}),
    ("RandomErasing", {"p": 0.8, "scale": (0.1, 0.7), "ratio": (0.3, 1.2), "value": GREEN}),
    ("RandomRotation", {"degrees": (-10, 70), "expand": True}),
    (
        "RandomAffine",
        {"degrees": 20, "translate": (0.4, 0.1), "scale": (0.5, 1.2), "shear": (0, 30, -9, 0), "fill": GREEN},
    ),
    ("ScaleJitter", {"target_size": (20, 30), "scale_range": (0.3, 2)}),
    ("RandomShortestSize", {"min_size": (8, 9, 30), "max_size": 33}),
    ("RandAugment", {"num_ops": 3, "magnitude": 20, "interpolation": BILINEAR}),
    ("TrivialAugmentWide", {"fill": GREEN}),
]


@pytest.mark.parametrize(("name", "arguments"), RANDOM, ids=[name for name, _ in RANDOM])
def test_random_steps_have_torchvisions_distribution(name, arguments):
    torch.manual_seed(0)
    theirs, given = (
        getattr(v2, name)(**arguments),
        v2.functional.to_image(SMALL) if name == "RandomErasing" else SMALL,
    )
    expected = [as_array(theirs(given)) for _ in range(700)]
    assert_same_distribution(mapped([np.asarray(SMALL)] * 700, ours(name, arguments)), expected, slack=1)


@pytest.mark.parametrize(
    "steps",
    [
        [v1.AutoAugment(v1.AutoAugmentPolicy.SVHN)],
        [v2.AutoAugment()],
        [v2.RandomChoice([v2.Grayscale(3), v2.RandomInvert(1), v2.CenterCrop(9)], [1, 3, 6])],
        [v1.RandomOrder([v1.RandomInvert(1), v1.Pad(4)]), v1.RandomApply([v1.CenterCrop(7)], 0.2)],
        [v1.ToTensor(), v1.Normalize([0.5], [0.004]), v1.RandomErasing(0.9, (0.3, 0.6), value="random")],
    ],
    ids=["AutoAugment v1", "AutoAugment v2", "RandomChoice", "RandomOrder", "noise"],
)
def test_translated_choices_have_torchvisions_distribution(steps):
    torch.manual_seed(0)
    assert MapImage(steps).native
    expected = [as_array(v1.Compose(steps)(SMALL)) for _ in range(600)]
    slack = 0.1 if expected[0].dtype == np.float32 else 1
    assert_same_distribution(mapped([np.asarray(SMALL)] * 600, *steps), expected, slack)


@pytest.mark.parametrize("tv", [v1, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("magnitude", [0, 9, 30])
def test_rand_augment_has_torchvisions_outcomes_and_no_others(tv, magnitude):
    torch.manual_seed(0)
    step = tv.RandAugment(1, magnitude, interpolation=BILINEAR)
    theirs = distinct(chw(step(PICTURE)) for _ in range(200))
    results = distinct(mapped([np.asarray(PICTURE)] * 200, step))
    distances = np.array([[mean_distance(a, b) for a in results] for b in theirs])
    assert distances.min(0).max() < 0.6
    assert distances.min(1).max() < 0.6


def test_a_letterbox_fits_the_image_and_pads_evenly(with_and_without_kernel):
    expected = Image.new("RGB", (50, 64), (114,) * 3)
    expected.paste(PICTURE.resize((50, 38), Image.BILINEAR), (0, 13))
    assert mean_distance(mapped([PICTURE], image.Letterbox((64, 50)))[0], chw(expected)) < 0.3


def test_masks_follow_every_move_and_no_change_of_colour(with_and_without_kernel):
    labels = np.random.default_rng(0).integers(1, 200, (20, 26), np.uint8)
    moves = [image.Pad(3), image.RandomAffine(30, (0.1, 0.1)), image.ScaleJitter(30, (1, 2), "nearest")]
    steps = [*moves, image.RandomApply([image.RandomRotation(50, expand=True)]), image.RandomSolarize(0, 1)]
    made, lost = attempt(
        MapImage(steps, masks=["mask"], mode="L"), {"image": [labels] * 9, "mask": [labels] * 9}
    )
    assert not lost
    for pixels, mask in zip(made["image"], made["mask"], strict=True):
        np.testing.assert_array_equal(255 - pixels[0], mask)


def test_random_apply_takes_functions_and_leaves_the_other_steps_on_the_kernel():
    steps = [image.RandomApply([ImageOps.invert, image.Pad(1)], 0.25), image.RandomGrayscale(1)]
    assert [each.name for each in MapImage(steps).placements if each.reason] == ["invert"]
    outcomes = [
        (pixels.shape, pixels[0, 1, 1]) for pixels in mapped([np.zeros((5, 5, 3), np.uint8)] * 400, *steps)
    ]
    assert set(outcomes) == {((3, 5, 5), 0), ((3, 7, 7), 255)}
    assert 70 < outcomes.count(((3, 7, 7), 255)) < 130


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: image.ColorJitter(hue=0.6), "hue must be"),
        (lambda: image.ColorJitter((2, 1)), "brightness must be"),
        (lambda: image.GaussianBlur(4), "kernel_size must be odd"),
        (lambda: image.RandomErasing(value="noise"), '"random"'),
        (lambda: image.RandomAffine(5, translate=(8, 8)), "from 0 to 1"),
        (lambda: image.RandomRotation(float("nan")), "finite"),
        (lambda: image.RandAugment(2, 31), "magnitude must be a whole number from 0 to 30"),
        (lambda: MapImage([image.Normalize(), image.ColorJitter(0.1)]), "before Normalize"),
        (lambda: MapImage([image.RandomApply([image.Normalize()])]), "only some rows"),
        (lambda: MapImage([image.RandAugment]), "is a class"),
    ],
)
def test_arguments_and_orders_that_make_no_sense_are_refused_at_once(make, message):
    with pytest.raises(ConfigError, match=message):
        make()
