import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image

from stoker import ConfigError, DataError, image
from stoker.core.rng import rng
from stoker.image.map_image import MapImage
from stoker.protocols.transform import Context
from tests.image.samples import attempt, chw, distance, encoded, error_of, exif_with, mapped, scene

EITHER_WAY = pytest.mark.usefixtures("with_and_without_kernel")
PIXELS = np.stack([scene(40, 56, seed) for seed in range(6)])
PLANES = np.ascontiguousarray(PIXELS.transpose(0, 3, 1, 2))
FILES = [encoded(pixels, "PNG") for pixels in PIXELS]
AUGMENT = [image.RandomResizedCrop(24), image.RandomHorizontalFlip()]
FORMS = {
    "binary": lambda: pa.array(FILES),
    "Hugging Face struct": lambda: pa.array([{"bytes": data, "path": "x"} for data in FILES]),
    "dict of columns": lambda: {"bytes": FILES, "path": ["x"] * 6},
    "list of dicts": lambda: [{"bytes": data, "path": None} for data in FILES],
    "dictionary": lambda: pa.array(FILES).dictionary_encode(),
    "byte arrays": lambda: [np.frombuffer(data, np.uint8) for data in FILES],
    "objects": lambda: np.array(FILES, object),
    "NCHW": lambda: PLANES,
    "NHWC": lambda: PIXELS,
    "Fortran order": lambda: np.asfortranarray(PIXELS),
    "backwards": lambda: PLANES[:, ::-1, ::-1].copy()[:, ::-1, ::-1],
    "int64": lambda: PIXELS.astype(np.int64),
    "RGBA": lambda: np.pad(PIXELS, [(0, 0), (0, 0), (0, 0), (0, 1)]),
    "Arrow tensors": lambda: pa.FixedShapeTensorArray.from_numpy_ndarray(PIXELS),
    "nested lists": lambda: pa.array(PIXELS.tolist()),
    "PIL images": lambda: [Image.fromarray(pixels) for pixels in PIXELS],
    "tensors": lambda: list(torch.from_numpy(PLANES)),
}


@EITHER_WAY
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_column_gives_the_same_pixels(form):
    np.testing.assert_array_equal(mapped(FORMS[form]()), PLANES)
    np.testing.assert_array_equal(mapped(FORMS[form](), *AUGMENT), mapped(FILES, *AUGMENT))


@EITHER_WAY
def test_grey_pixels_are_repeated_and_floats_are_not_rescaled():
    np.testing.assert_array_equal(mapped(PLANES[:, 0]), PLANES[:, [0, 0, 0]])
    steps = [image.CenterCrop(20), image.Normalize()]
    assert distance(mapped(PLANES / np.float32(255), *steps), mapped(PLANES, *steps)) < 1e-5
    assert mapped(PLANES / np.float32(255), image.CenterCrop(20)).dtype == np.float32


def test_the_draws_are_the_same_without_the_kernel(request):
    steps = [*AUGMENT, image.RandomCrop(24, 4), image.RandomVerticalFlip()]
    with_kernel = mapped(FILES * 5, *steps, key=3)
    request.getfixturevalue("without_kernel")
    assert distance(mapped(FILES * 5, *steps, key=3), with_kernel) <= 2
    assert distance(mapped(FILES * 5, *steps, key=4), with_kernel) > 100


def test_a_rows_result_depends_on_neither_its_task_nor_its_thread():
    step, files = pickle.loads(pickle.dumps(MapImage(AUGMENT))), [encoded(pixels) for pixels in PIXELS] * 30
    with ThreadPoolExecutor(4) as pool:
        alone = pool.map(
            lambda row: step({"image": [files[row]]}, Context(np.array([row]))), range(len(files))
        )
    np.testing.assert_array_equal(np.concatenate([each["image"] for each in alone]), mapped(files, *AUGMENT))


@EITHER_WAY
def test_the_result_is_written_into_the_batch_and_never_aliases_the_input():
    batch = np.zeros((6, 3, 40, 56), np.uint8)
    context = Context(np.arange(6), allocator=lambda *_: batch)
    assert MapImage([])({"image": PLANES}, context)["image"] is batch
    np.testing.assert_array_equal(batch, PLANES)
    assert not np.shares_memory(mapped([PLANES[0], PLANES[1, :, :9]])[0], PLANES)


@EITHER_WAY
def test_rows_of_different_sizes_come_as_a_list():
    files = [FILES[0], b"junk", encoded(scene(80, 20), "BMP"), encoded(scene(20, 20))]
    columns, lost = attempt(MapImage([image.Resize(10)]), {"image": files})
    assert [pixels.shape for pixels in columns["image"]] == [(3, 10, 14), (3, 40, 10), (3, 10, 10)]
    assert list(lost) == [1]


@EITHER_WAY
def test_a_crop_larger_than_the_image_is_refused_but_center_crop_pads():
    assert "40 high and 56 wide, too small" in str(error_of(FILES[0], image.RandomCrop(41)))
    expected = np.pad(PLANES, [(0, 0), (0, 0), (1, 2), (0, 0)])[..., 6:-7]
    np.testing.assert_array_equal(mapped(FILES, image.CenterCrop(43)), expected)


def test_output_keeps_the_input_and_names_may_be_dotted():
    step = MapImage([], column="a.image", output="a.view")
    columns, _ = attempt(step, {"a": {"image": FILES}})
    assert columns["a"]["image"] is FILES
    np.testing.assert_array_equal(columns["a"]["view"], PLANES)
    assert step.names_after(("a",)) == ("a",)
    assert MapImage([], output="view").names_after(("image",)) == ("image", "view")
    assert MapImage([], output="view", masks="m").needs(frozenset({"view", "y"})) == {"image", "m", "y"}
    with pytest.raises(ConfigError, match='Did you mean "images"'):
        MapImage([]).names_after(("images",))


def test_a_function_gets_a_pil_image_and_its_own_draws_and_fails_only_its_row():
    def paint(picture):
        if picture.getpixel((0, 0)) == tuple(PIXELS[2, 0, 0]):
            raise KeyError("this one")
        return Image.new("RGB", picture.size, tuple(rng().integers(256, size=3)))

    (first, lost), (again, _) = (
        attempt(MapImage([paint, image.CenterCrop(1)]), {"image": FILES}) for _ in "ab"
    )
    assert list(lost) == [2]
    assert isinstance(lost[2], KeyError)
    assert len(np.unique(first["image"], axis=0)) == 5
    np.testing.assert_array_equal(first["image"], again["image"])
    with pytest.raises(ConfigError, match="returned NoneType"):
        mapped(FILES, lambda picture: None)


def test_a_function_between_steps_does_not_change_their_draws():
    steps = [image.RandomHorizontalFlip(), image.RandomCrop(9), image.RandomHorizontalFlip()]
    np.testing.assert_array_equal(mapped(FILES, steps[0], np.asarray, *steps[1:]), mapped(FILES, *steps))


def test_the_conversion_can_be_left_to_a_device():
    plain, [left] = MapImage([*AUGMENT, image.ToFloat(), image.Normalize()]).without_conversion()
    conversion = left.conversion
    levels = attempt(plain, {"image": FILES})[0]["image"]
    assert levels.dtype == np.uint8
    converted = levels * np.reshape(conversion.scale, (3, 1, 1)) + np.reshape(conversion.shift, (3, 1, 1))
    assert distance(converted, mapped(FILES, *AUGMENT, image.Normalize())) < 1e-5
    assert MapImage(AUGMENT).without_conversion() is None
    assert MapImage([image.ToFloat(), abs, image.Normalize()]).without_conversion() is None


def palette_mask(labels):
    mask = Image.fromarray(labels)
    mask.putpalette(np.random.default_rng(0).bytes(768))
    return encoded(mask, "PNG")


@EITHER_WAY
@pytest.mark.parametrize("between", [[], [lambda picture: picture]])
def test_masks_get_the_images_crops_and_flips_and_keep_their_numbers(between):
    labels = PIXELS[0, ..., 0]
    wide = labels.astype(np.uint16) * 200
    stored = {
        "palette": palette_mask(labels),
        "grey as RGB": encoded(Image.fromarray(labels).convert("RGB"), "PNG"),
        "16 bits": encoded(wide, "PNG"),
        "negative": -wide.astype(np.int32),
    }
    columns = {name: [value] * 8 for name, value in {"image": FILES[0], **stored}.items()}

    def steps(how, fill):
        crop = image.RandomCrop(30, padding=6, fill=fill)
        return [image.RandomHorizontalFlip(), image.RandomResizedCrop(33, interpolation=how), *between, crop]

    result, lost = attempt(MapImage([*steps("bicubic", 77), image.Normalize()], masks=list(stored)), columns)
    expected = mapped([FILES[0]] * 8, *steps("nearest", 0))[:, 0].astype(np.int64)
    assert not lost
    for name, factor in zip(stored, (1, 1, 200, -200), strict=True):
        assert result[name].dtype == np.int64
        np.testing.assert_array_equal(result[name], expected * factor)
    np.testing.assert_array_equal(
        result["image"], mapped([FILES[0]] * 8, *steps("bicubic", 77), image.Normalize())
    )


@EITHER_WAY
@pytest.mark.parametrize(
    ("picture", "mask", "cause"),
    [
        (FILES[0], FILES[1], "colours"),
        (FILES[0], np.zeros((20, 28), np.uint8), "must be equal"),
        (encoded(PIXELS[0], exif=exif_with(6)), np.zeros((40, 56), np.uint8), "exif=False"),
        (FILES[0], np.full((40, 56), 0.5), "whole numbers"),
        (FILES[0], b"", "empty"),
    ],
    ids=range(5),
)
def test_a_mask_that_does_not_fit_fails_its_row(picture, mask, cause):
    [error] = attempt(MapImage(AUGMENT, masks=["m"]), {"image": [picture], "m": [mask]})[1].values()
    assert isinstance(error, DataError)
    assert str(error).startswith('mask "m"')
    assert cause in str(error)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: image.Resize(0), "Resize: size"),
        (lambda: image.Resize(22.5), "Resize: size"),
        (lambda: image.Resize(None), "Resize: size"),
        (lambda: image.Resize(9, max_size=9), "max_size"),
        (lambda: image.Resize((9, 9), max_size=99), "max_size"),
        (lambda: image.Resize(9, "lanczos"), '"bicubic"'),
        (lambda: image.Resize(9, antialias=False), "antialias"),
        (lambda: image.CenterCrop((1, 2, 3)), "CenterCrop: size"),
        (lambda: image.RandomCrop(9, padding=-1), "padding"),
        (lambda: image.RandomCrop(9, fill=256), "fill"),
        (lambda: image.RandomResizedCrop(9, scale=(1, 0.5)), "scale"),
        (lambda: image.RandomResizedCrop(9, ratio=(0, 1)), "ratio"),
        (lambda: image.RandomVerticalFlip(2), "RandomVerticalFlip: p"),
        (lambda: image.Normalize(std=0), "std"),
        (lambda: image.ToFloat("int8"), "dtype"),
        (lambda: MapImage([image.Normalize()], mode="L"), "grey image"),
        (lambda: MapImage([image.ToFloat]), "instance"),
        (lambda: MapImage(["jpg"]), 'column="jpg"'),
        (lambda: MapImage([], mode="BGR"), "mode"),
        (lambda: MapImage([], masks=["image"]), "masks"),
        (lambda: MapImage([image.Resize((99_999, 99_999))]), "max_pixels"),
    ],
)
def test_arguments_that_cannot_work_are_refused_at_once(make, cause):
    with pytest.raises(ConfigError, match=cause):
        make()


def test_without_the_module_it_works_and_says_once_what_to_install():
    script = (
        "import sys; sys.modules['stoker._image'] = None\n"
        "import numpy as np; from stoker import image; from tests.image.samples import mapped\n"
        "for side in 2, 3: print(mapped(np.zeros((1, 9, 9), 'u1'), image.Resize(side)).shape)\n"
        "assert 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-W", "always", "-c", script], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["(1, 3, 2, 2)", "(1, 3, 3, 3)"]
    assert done.stderr.count("libjpeg-turbo's headers") == 1
    assert done.returncode == 0


def test_grey_mode_takes_one_mean():
    [result] = mapped(FILES[:1], image.Normalize(0.5, 0.5), mode="L")
    assert distance(result, chw(Image.fromarray(PIXELS[0]).convert("L")) / 127.5 - 1) < 1e-6


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.float32])
def test_a_built_in_step_gives_a_tensor_of_two_axes_its_channel_axis(dtype):
    result = mapped(FILES, lambda x: torch.tensor(np.array(x)[..., 0], dtype=dtype), image.CenterCrop(8))
    assert result.shape == (6, 1, 8, 8)
    np.testing.assert_array_equal(result, PLANES[:, :1, 16:24, 24:32])
