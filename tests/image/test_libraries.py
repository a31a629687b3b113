"""torchvision's presets, timm's pipelines and Hugging Face's processors against the objects themselves."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import models
from torchvision import transforms as v1

import stoker
from stoker import ConfigError
from stoker.image.map_image import MapImage
from tests.image.samples import as_array, assert_same_distribution, chw, mapped, mean_distance, scene

timm, transformers = pytest.importorskip("timm.data"), pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("one_torch_thread")
PICTURES = [Image.fromarray(scene(*size)) for size in ((75, 102), (93, 60))]
#: One level after the usual normalisation.
LEVEL = 1 / 255 / 0.224


def assert_agree(step, expected, *, native=True):
    assert MapImage([step]).native == native, step
    for picture in PICTURES:
        assert mean_distance(mapped([picture], step)[0], expected(picture)) <= LEVEL / 2, step


@pytest.mark.parametrize(
    "weights",
    [
        models.ResNet50_Weights.IMAGENET1K_V2,
        models.EfficientNet_B0_Weights.DEFAULT,
        models.segmentation.FCN_ResNet50_Weights.DEFAULT,
        models.detection.FCOS_ResNet50_FPN_Weights.DEFAULT,
    ],
    ids=str,
)
def test_a_preset_runs_on_the_kernel_and_can_be_cached(weights, tmp_path):
    preset = weights.transforms()
    assert_agree(preset, lambda picture: preset(picture).numpy())
    dataset = stoker.from_table({"image": [np.asarray(PICTURES[0])]}).map_image(preset)
    np.testing.assert_array_equal(dataset.cache(tmp_path)[0]["image"], dataset[0]["image"])


@pytest.mark.parametrize("backend", ["", "Pil"])
def test_processors_give_their_pixel_values(backend, tmp_path):
    padded = {"size": {"shortest_edge": 30}, "crop_size": {"height": 35, "width": 33}}
    for family, settings, native in [
        ("ViT", {"size": {"height": 30, "width": 50}}, True),
        ("ViT", {"do_rescale": False, "image_mean": [100] * 3, "image_std": [50] * 3}, True),
        ("ViT", {"do_normalize": False, "rescale_factor": 1 / 127.5, "do_resize": False}, True),
        ("CLIP", {"size": {"shortest_edge": 40}, "crop_size": {"height": 37, "width": 37}}, True),
        ("CLIP", padded, True),
        ("ConvNext", {"size": {"shortest_edge": 41}}, True),
        ("ConvNext", {"size": {"shortest_edge": 384}}, True),
        *((family, {}, True) for family in ("Beit", "MobileNetV2", "Segformer", "Siglip")),
        ("Segformer", {**padded, "size": {"height": 40, "width": 50}, "do_center_crop": True}, True),
        *([] if backend else [("DINOv3ViT", {}, True)]),
        ("ViT", {"resample": Image.LANCZOS}, False),
        ("ViT", {"size": {"max_height": 40, "max_width": 50}}, False),
        ("MobileViT", {}, False),
    ]:
        processor = getattr(transformers, f"{family}ImageProcessor{backend}")(**settings)
        assert_agree(processor, lambda x, it=processor: np.asarray(it(x)["pixel_values"][0]), native=native)
    dataset = stoker.from_table({"image": [np.asarray(PICTURES[0])]})
    for size in (8, 9):
        processor = getattr(transformers, f"ViTImageProcessor{backend}")(size=size)
        assert dataset.map_image(processor).cache(tmp_path)[0]["image"].shape == (3, size, size)


def test_a_processor_that_returns_more_than_pixels_is_sent_to_map():
    with pytest.raises(ConfigError, match=r"use map\(\)"):
        mapped(PICTURES, transformers.DetrImageProcessor(size={"height": 9, "width": 9}))


@pytest.mark.parametrize(
    "options",
    [{}, {"crop_mode": "squash"}, {"use_prefetcher": True}, {"is_training": True, "no_aug": True}],
    ids=str,
)
def test_timms_fixed_pipelines_agree(options):
    transform = timm.create_transform(48, interpolation="bicubic", **options)
    assert MapImage([transform]).native
    for picture in PICTURES:
        expected = transform(picture).numpy()
        assert mean_distance(mapped([picture], transform)[0], expected) <= (
            0.5 if expected.dtype == np.uint8 else LEVEL / 2
        )


@pytest.mark.parametrize("how", [Image.BILINEAR, Image.BICUBIC])
def test_each_of_timms_operations_has_its_outcomes_and_no_others(with_and_without_kernel, how):
    random.seed(0)
    picture = PICTURES[0].point(lambda level: 20 + 0.8 * level)
    settings = {"interpolation": how, "translate_const": 21, "img_mean": (124, 116, 104)}
    for name in set(timm.auto_augment.NAME_TO_OP) - {"GaussianBlurRand"}:
        step = timm.auto_augment.RandAugment([timm.auto_augment.AugmentOp(name, 1, 7, settings)], 1)
        assert MapImage([step]).native, name
        theirs = [chw(step(picture)) for _ in range(14)]
        results = mapped([picture] * 14, step)
        distances = np.array([[mean_distance(a, b) for a in results] for b in theirs])
        assert max(distances.min(0).max(), distances.min(1).max()) < 1, name


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "re_mode": "pixel"},
        {"auto_augment": "rand-m7-n3-mstd101-p0.9", "re_prob": 0.9, "re_mode": "rand", "re_count": 3},
        {"auto_augment": "3a", "scale": (0.9, 1)},
        {"auto_augment": "original", "scale": (0.9, 1)},
    ],
    ids=str,
)
def test_timms_training_pipelines_keep_their_distribution(options):
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    transform, picture = timm.create_transform(24, is_training=True, **options), PICTURES[0].resize((40, 30))
    assert MapImage([transform]).native
    expected = [as_array(transform(picture)) for _ in range(600)]
    assert_same_distribution(mapped([np.asarray(picture)] * 600, transform), expected, slack=LEVEL)


def test_a_step_of_timms_without_a_counterpart_costs_that_step_only():
    transform = timm.create_transform(24, is_training=True, auto_augment="augmix-m5-w2-d2", re_prob=1)
    assert [each.name for each in MapImage([transform]).placements if each.reason] == ["AugMixAugment"]
    assert mapped(PICTURES, transform).shape == (2, 3, 24, 24)


@pytest.mark.parametrize("mode", [None, "RGB", "L"])
def test_a_compose_for_arrays_may_begin_with_to_pil_image(mode):
    pixels = scene(20, 30)[..., 0] if mode == "L" else scene(20, 30)
    compose = v1.Compose([v1.ToPILImage(mode), v1.CenterCrop(9), v1.ToTensor(), torch.FloatTensor])
    assert mean_distance(mapped([pixels], compose)[0], compose(pixels).numpy()) < 1e-6
