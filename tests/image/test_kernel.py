"""The kernel against Pillow. These run again under AddressSanitizer, so they do without torch."""

import io
import shutil
import subprocess
import warnings
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image, ImageOps

from stoker import image
from stoker.core.errors import ConfigError, DataError
from stoker.core.keys import keys_for
from stoker.image import kernel
from stoker.image.conversion import Conversion
from stoker.image.effects import moved
from stoker.image.geometry import Resample
from stoker.image.map_image import MapImage
from tests.image.samples import (
    attempt,
    chw,
    decibels,
    distance,
    encoded,
    exif_with,
    mapped,
    mean_distance,
    opened,
    scene,
)

pytestmark = pytest.mark.skipif(
    kernel.native is None or not kernel.native.JPEG_LIBRARY,
    reason="the kernel was not built with libjpeg-turbo",
)
LIMIT = 10**7
JPEGS = {
    "4:4:4": {"subsampling": 0, "quality": 100},
    "4:2:2": {"subsampling": 1, "quality": 30},
    "4:2:0": {"subsampling": 2, "quality": 90},
    "own tables": {"subsampling": 0, "quality": 97, "optimize": True},
    "short intervals": {"subsampling": 2, "restart_marker_blocks": 2},
    "long intervals": {"subsampling": 0, "restart_marker_rows": 2},
    "progressive": {"subsampling": 2, "progressive": True},
    "progressive intervals": {"progressive": True, "restart_marker_blocks": 3},
    "RGB": {"keep_rgb": True, "subsampling": 0},
}


def natively(values, steps, channels=3, conversion=None, instructions=None, index_bytes=1 << 40):
    """Each row's result, or None where it was declined: nothing falls back to Pillow here."""
    stage = replace(stage_of(steps), conversion=conversion) if conversion else stage_of(steps)
    program = stage.alone.compiled(channels, instructions or kernel.native.INSTRUCTIONS[0])
    program.limit_index(index_bytes)
    images, keys = kernel.images_of(values, channels), keys_for(1, np.arange(len(values)))
    outs = [np.empty((1, channels, *size), stage.dtype) for size in program.measure(images, keys)[0]]
    declined = program.run(images, keys, [outs])
    return [None if row in declined else out[0] for row, out in enumerate(outs)]


def stage_of(steps):
    [stage] = MapImage(steps, max_pixels=LIMIT).stages
    return stage


def moves_of(steps, size, row):
    return MapImage(steps).geometry([size], keys_for(1, np.array([row])))[0]


def random_steps(rng, most=4):
    def size():
        return rng.integers(1, 80, 2).tolist()

    def step():
        how = str(rng.choice(["nearest", "bilinear", "bicubic"]))
        border = str(rng.choice(["constant", "edge", "reflect", "symmetric"]))
        return [
            image.Resize(size(), how),
            image.Resize(int(rng.integers(1, 50)), how, max_size=60),
            image.CenterCrop(size()),
            image.RandomCrop(size(), rng.integers(0, 9, 4).tolist(), True, (9, 99, 199), border),
            image.RandomCrop(int(rng.integers(1, 20)), padding=10),
            image.RandomResizedCrop(size(), interpolation=how),
            image.RandomHorizontalFlip(),
            image.RandomVerticalFlip(),
        ][rng.integers(8)]

    return [step() for _ in range(rng.integers(0, most + 1))]


def random_effect(rng):
    """A step that works on the resampled image. Its arguments reach the ends of their ranges."""
    how, fill = str(rng.choice(["nearest", "bilinear", "bicubic"])), int(rng.integers(256))
    return [
        image.ColorJitter(**{str(rng.choice(["brightness", "contrast", "saturation"])): 2}),
        image.ColorJitter(hue=0.5),
        image.RandomGrayscale(0.8),
        image.GaussianBlur((2 * rng.integers(0, 40, 2) + 1).tolist(), (0.01, 9)),
        image.RandomErasing(1, (0, 1), value="random"),
        image.RandomAffine(180, (1, 1), (0.05, 9), (-80, 80, -80, 80), how, fill),
        image.RandomAffine(9, (0.2, 0.2), interpolation=how),
        image.RandomRotation(180, how, expand=True, fill=fill),
        image.TrivialAugmentWide(interpolation=how, fill=fill),
        image.RandAugment(1, 15, interpolation=how),
        image.Pad(rng.integers(0, 99, 4).tolist(), fill, "symmetric"),
        image.Letterbox(rng.integers(1, 80, 2).tolist()),
    ][rng.integers(12)]


def assert_crops_are_exact(data):
    whole = chw(opened(data))
    for size in [(1, 1), (7, 40), (33, 2), (50, 50), whole.shape[1:]]:
        steps = [image.RandomCrop(size)]
        for row, result in enumerate(natively([data] * 25, steps)):
            np.testing.assert_array_equal(result, moved(whole, moves_of(steps, whole.shape[1:], row), LIMIT))


@pytest.mark.parametrize("kind", JPEGS)
def test_a_decoded_rectangle_is_exactly_that_part_of_pillows_image(kind):
    assert_crops_are_exact(encoded(scene(171, 139), **JPEGS[kind]))
    assert_crops_are_exact(encoded(scene(64, 80)[..., 0], **{**JPEGS[kind], "keep_rgb": False}))


def test_noise_with_full_blocks_and_long_codes_decodes_exactly():
    noise = np.random.default_rng(0).integers(0, 2, (128, 160, 3), np.uint8) * 255
    assert_crops_are_exact(encoded(noise, quality=100, subsampling=0))
    assert_crops_are_exact(encoded(noise[:80, :80], quality=100, subsampling=0, optimize=True))


@pytest.mark.parametrize("kind", ["4:4:4", "4:2:2", "4:2:0", "own tables", "grey"])
def test_marks_from_earlier_crops_change_no_pixel_even_among_damaged_twins(kind):
    rng, picture = np.random.default_rng(len(kind)), scene(330, 410)
    clean = encoded(picture[..., 0]) if kind == "grey" else encoded(picture, **JPEGS[kind])
    twins = [bytearray(clean) for _ in range(5)]
    for twin in twins:
        twin[rng.integers(700, len(clean) - 99)] ^= 1 << rng.integers(8)
    files = [clean, *map(bytes, twins)] * 8
    for steps in ([image.RandomCrop((40, 70))], [image.RandomResizedCrop(8, (0.02, 0.6))]):
        for marked, plain in zip(natively(files, steps), natively(files, steps, index_bytes=0), strict=True):
            np.testing.assert_array_equal(marked, plain)


def written_by_cjpeg(*options):
    if not shutil.which("cjpeg"):
        pytest.skip("cjpeg is not installed")
    source = encoded(scene(120, 150), "PPM")
    return subprocess.run(["cjpeg", *options], input=source, capture_output=True, check=True).stdout


@pytest.mark.parametrize(
    ("sampling", "scans"),
    [
        ("3x2", None),
        ("1x3", None),
        ("2x2", "0,1,2: 0 0 0 0; 0: 1 5 0 0;"),
        ("1x1", "0,1,2: 0 0 0 0; 0: 1 63 0 2; 1: 1 63 0 0; 2: 1 63 0 0;"),
    ],
)
def test_jpegs_whose_crops_would_differ_are_left_to_pillow(sampling, scans, tmp_path):
    (script := tmp_path / "scans").write_text(scans or "0,1,2;")
    data = written_by_cjpeg("-sample", sampling, "-scans", script)
    assert natively([data], []) == [None]
    assert distance(mapped([data], image.CenterCrop(30))[0], chw(opened(data))[:, 45:75, 60:90]) == 0


@pytest.mark.parametrize("sampling", ["4x1", "1x2", "4x2", "2x2,2x1,1x1", "1x1,2x2,2x2"])
def test_rare_subsamplings_decode_exactly(sampling):
    data = written_by_cjpeg("-sample", sampling)
    assert_crops_are_exact(data)
    [small] = natively([data], [image.Resize((7, 9))])
    assert decibels(small, chw(opened(data).resize((9, 7), Image.BILINEAR))) >= 40


@pytest.mark.parametrize("kind", JPEGS)
def test_shrinking_in_the_dct_stays_above_40_db(kind):
    data = encoded(scene(601, 803), **JPEGS[kind])
    whole = chw(opened(data))
    for side in (24, 50, 100):
        steps = [image.RandomResizedCrop(side, scale=(0.3, 1)), image.RandomHorizontalFlip()]
        for row, result in enumerate(natively([data] * 3, steps)):
            assert decibels(result, moved(whole, moves_of(steps, (601, 803), row), LIMIT)) >= 40


def test_any_sequence_of_steps_gives_what_pillow_gives_one_step_at_a_time():
    rng = np.random.default_rng(0)
    for seed in range(400):
        pixels = scene(*rng.integers(1, 90, 2), seed)
        steps, planes = random_steps(rng), np.ascontiguousarray(chw(pixels))
        for row, result in enumerate(natively([pixels, planes, encoded(pixels, "PNG")], steps)):
            if row == 0 and len(pixels) == 3:
                continue  # reads as CHW
            try:
                moves = moves_of(steps, pixels.shape[:2], row)
            except DataError:
                assert result is None
                continue
            blends = sum(isinstance(move, Resample) and move.interpolation != "nearest" for move in moves)
            assert distance(result, moved(planes, moves, LIMIT)) <= 2 * bool(blends), steps


@pytest.mark.parametrize("channels", [1, 3])
def test_any_effect_on_any_size_gives_what_pillow_gives(channels):
    rng = np.random.default_rng(channels)
    for seed in range(500):
        size = rng.integers(1, rng.choice([6, 40, 150]), 2).tolist()
        planes = np.ascontiguousarray(chw(scene(*size, seed))[:channels])
        steps = [random_effect(rng), image.RandomHorizontalFlip()]
        for row, result in enumerate(natively([planes] * 2, steps, channels)):
            expected = moved(planes, moves_of(steps, size, row), LIMIT)
            assert mean_distance(result, expected) <= 1, (steps, size)


def test_views_read_their_own_parts_of_one_decoded_rectangle():
    rng = np.random.default_rng(0)
    for seed in range(60):
        data = encoded(scene(*rng.integers(20, 90, 2), seed), exif=exif_with(int(rng.integers(1, 9))))
        views = [[image.RandomCrop(int(rng.integers(1, 20)), 15), random_effect(rng)] for _ in range(3)]
        upright = chw(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
        step = MapImage([image.Views(*views)])
        for ours, from_pixels in zip(step.run_one(data, seed), step.run_one(upright, seed), strict=True):
            np.testing.assert_array_equal(ours, from_pixels)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_images_are_upright_before_any_step(orientation):
    rng = np.random.default_rng(orientation)
    for pixels in (scene(45, 70), scene(45, 70)[..., 0]):
        data = encoded(pixels, exif=exif_with(orientation))
        upright = chw(ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB"))
        for how in ("nearest", "bilinear", "bicubic"):
            steps = [image.RandomResizedCrop((37, 50), interpolation=how), image.RandomVerticalFlip()]
            steps.append(image.RandomCrop(30, rng.integers(0, 9, 4).tolist()))
            for row, result in enumerate(natively([data] * 4, steps)):
                expected = moved(upright, moves_of(steps, upright.shape[1:], row), LIMIT)
                assert distance(result, expected) <= (0 if how == "nearest" else 2)


def test_a_crop_of_a_resize_has_the_very_bytes_of_the_whole_resize():
    data = encoded(scene(150, 200))
    for side in (90, 333):
        [whole], crop = natively([data], [image.Resize(side)]), [image.RandomCrop(64)]
        for row, result in enumerate(natively([data] * 5, [image.Resize(side), *crop])):
            np.testing.assert_array_equal(result, moved(whole, moves_of(crop, whole.shape[1:], row), LIMIT))


def test_every_instruction_set_gives_the_same_bytes():
    if len(kernel.native.INSTRUCTIONS) < 2:
        pytest.skip("this processor has no vector instructions that the kernel uses")
    rng = np.random.default_rng(1)
    for seed in range(200):
        values, steps = [scene(*rng.integers(30, 150, 2), seed)], [*random_steps(rng, 2), random_effect(rng)]
        conversion = Conversion().then(image.Normalize()) if seed % 2 else None
        first, *others = (
            natively(values, steps, 3, conversion, name)[0] for name in kernel.native.INSTRUCTIONS
        )
        assert all(first.tobytes() == other.tobytes() for other in others)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_conversions_have_the_bytes_of_numpys(dtype):
    pixels, conversion = scene(20, 37), Conversion().then(image.Normalize(dtype=dtype))
    [result] = natively([pixels], [], conversion=conversion)
    assert result.tobytes() == conversion.apply(chw(pixels)).tobytes()


@pytest.mark.parametrize("stored", ["L", "LA", "P", "RGB", "RGBA"])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_common_pngs_decode_natively_and_exactly(stored, mode):
    if not kernel.native.PNG_LIBRARY:
        pytest.skip("the kernel was built without zlib")
    data = encoded(Image.fromarray(scene(190, 201)).convert(stored), "PNG")
    np.testing.assert_array_equal(natively([data], [], len(mode))[0], chw(opened(data, mode)))


@pytest.mark.parametrize("kind", [pa.binary(), pa.large_binary(), pa.binary_view()])
def test_arrow_offsets_chunks_and_nulls_are_respected(kind):
    files = [encoded(scene(9, 9, seed)) for seed in range(12)]
    files[4], files[7], files[9] = None, b"", b"short"
    array = pa.array(files, kind)
    results = natively(pa.chunked_array([array[3:6], array[:0], array[6:]]), [])
    for data, result in zip(files[3:], results, strict=True):
        assert result is None if len(data or b"") < 9 else distance(result, chw(opened(data))) == 0


def test_a_file_cut_anywhere_is_declined_even_if_its_thumbnail_is_whole():
    thumbnail = encoded(scene(8, 8))
    for options in ({}, {"progressive": True}):
        data = encoded(scene(40, 40), exif=exif_with(1).tobytes() + thumbnail, **options)
        *cut, whole = natively([data[:end] for end in range(len(data) + 1)], [image.CenterCrop(2)])
        assert whole is not None
        assert all(result is None for result in cut)


def damaged(data, rng):
    data = bytearray(data)
    for _ in range(rng.integers(1, 4)):
        at = int(rng.integers(min(len(data), 700) if rng.random() < 0.5 else len(data)))
        noise = [rng.bytes(1), b"\xff", b"\xff\xd1", b"\xff\xd9", b"", rng.bytes(20)][rng.integers(6)]
        data[at : at + int(rng.choice([len(noise), len(noise), 5]))] = noise
    return bytes(data)


@pytest.mark.parametrize("kind", [*JPEGS, "PNG"])
def test_corrupt_files_do_no_harm_and_fail_wherever_pillow_fails(kind):
    rng = np.random.default_rng(len(kind))
    options = {**JPEGS[kind], "exif": exif_with(6)} if kind in JPEGS else {"format": "PNG"}
    clean = encoded(scene(70, 90), **options)
    files = [damaged(clean, rng) for _ in range(150)]
    for steps in ([image.RandomResizedCrop(24)], [image.Resize((4, 4))], [image.RandomCrop(9, 3)]):
        natively(files, steps)
    with warnings.catch_warnings(record=True):
        _, lost = attempt(MapImage([], max_pixels=LIMIT // 10), {"image": files})
        assert all(isinstance(error, DataError) for error in lost.values())
        for row in set(range(len(files))) - set(lost):
            opened(files[row])
    assert lost


def test_skimming_refuses_files_that_it_would_not_measure():
    step, keys = MapImage([image.RandomCrop(8)]), keys_for(0, np.arange(1))
    step.skim([encoded(scene(40, 40))], keys)
    with pytest.raises(ConfigError, match="JPEG files"):
        step.skim([encoded(scene(40, 40), "PNG")], keys)
