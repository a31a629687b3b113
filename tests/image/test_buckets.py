import math
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

import stoker
from stoker import ConfigError, image
from stoker.image.decode import Decoder
from stoker.image.map_image import MapImage
from stoker.image_headers import from_headers
from stoker.queries import numbers_of
from stoker.storage import File, local
from tests.image.samples import attempt, chw, distance, encoded, exif_with, scene

SIZES = [(32, 32), (24, 40), (40, 24), (16, 64)]
STEP = image.AspectBuckets(SIZES)


def nearest(height, width):
    return int(np.argmin([abs(math.log(height / width * w / h)) for h, w in SIZES]))


def test_an_image_covers_the_nearest_shape_and_is_cropped_to_it(with_and_without_kernel):
    shapes = np.random.default_rng(0).integers(8, 120, (40, 2)).tolist()
    pictures = [Image.fromarray(scene(*shape)) for shape in shapes]
    step = MapImage([image.AspectBuckets(SIZES, crop="center")])
    made, lost = attempt(step, {"image": [encoded(picture, "PNG") for picture in pictures]})
    assert not lost
    assert not step.random
    assert made["bucket"].tolist() == [nearest(*shape) for shape in shapes]
    for picture, pixels, bucket in zip(pictures, made["image"], made["bucket"], strict=True):
        height, width = SIZES[bucket]
        scale = max(height / picture.height, width / picture.width)
        large = picture.resize([round(side * scale) for side in picture.size], Image.BILINEAR)
        left, top = round((large.width - width) / 2), round((large.height - height) / 2)
        assert distance(pixels, chw(large.crop((left, top, left + width, top + height)))) <= 2


def test_a_random_crop_reaches_every_place_and_masks_follow(with_and_without_kernel):
    ramp = np.tile(np.arange(36, dtype=np.uint8), (32, 1))
    step = MapImage([STEP], masks=["mask"], mode="L")
    made, _ = attempt(step, {"image": [ramp] * 60, "mask": [ramp] * 60})
    assert set(made["image"][:, 0, 0, 0]) == {0, 1, 2, 3, 4}
    np.testing.assert_array_equal(made["image"][:, 0], made["mask"])


def test_among_sizes_of_one_shape_the_nearest_in_area_wins(with_and_without_kernel):
    step = MapImage([image.AspectBuckets([(16, 16), (64, 64)])])
    made, _ = attempt(step, {"image": [scene(20, 22), scene(50, 55)]})
    assert made["bucket"].tolist() == [0, 1]
    assert [pixels.shape[1] for pixels in made["image"]] == [16, 64]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("shapes"), np.random.default_rng(0)
    for at, suffix in enumerate(["jpg", "png", "webp", "bmp", "tiff"] * 4):
        pixels = rng.integers(0, 256, (*rng.integers(100, 500, 2), 3), np.uint8)
        options = {} if suffix == "bmp" else {"exif": exif_with(1 + at % 8)}
        Image.fromarray(pixels).save(root / f"{at:02}.{suffix}", **options)
    wide = rng.integers(0, 256, (200, 500, 3), np.uint8)
    (root / "20.jpg").write_bytes(encoded(wide, icc_profile=bytes(100_000), exif=exif_with(6)))
    # ImageMagick writes a PNG's EXIF after its pixels.
    chunk, plain = b"eXIf" + exif_with(6).tobytes()[6:], encoded(wide, "PNG")
    chunk = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    (root / "21.png").write_bytes(plain[:-12] + chunk + plain[-12:])
    return root


def test_headers_give_the_buckets_that_rows_get(folder, tmp_path, with_and_without_kernel):
    paths = sorted(folder.iterdir())
    expected = [nearest(*ImageOps.exif_transpose(Image.open(path)).size[::-1]) for path in paths]
    named = stoker.from_table({"name": [path.name for path in paths]}).load_files(
        "image", f"{folder}/{{name}}"
    )
    stored = stoker.from_table({"image": [path.read_bytes() for path in paths]})
    stoker.pack(stored, tmp_path / "shards", shuffle=False)
    packed = stoker.read(tmp_path / "shards").rename({"image": "a"}).rename({"a": "image"})
    for data in (stoker.read_images(folder).select("image"), named, stored, packed):
        data = data.map_image(STEP)
        assert [(row["bucket"], row["image"].shape[1:]) for row in data] == [(n, SIZES[n]) for n in expected]
        joined = stoker.concat([data.take([3, 1]), data.map(lambda row: 1 / 0)])
        scanned = numbers_of(from_headers(joined._node, "bucket"), "bucket", "test")
        assert scanned.tolist() == [expected[3], expected[1], *expected]
        assert data.unique("bucket") == sorted(set(expected))


@pytest.mark.parametrize("by_name", [False, True])
def test_the_scan_reads_only_the_start_of_a_file(tmp_path, monkeypatch, by_name):
    noise = np.random.default_rng(0).integers(0, 256, (500, 900, 3), np.uint8)
    (tmp_path / "a.jpg").write_bytes(encoded(noise, quality=95))
    (tmp_path / "b.jpg").write_bytes(b"not an image")
    data = stoker.from_table({"id": ["a", "b", "c"]}).load_files("image", f"{tmp_path}/{{id}}.jpg")
    data = (data if by_name else stoker.read_images(tmp_path)).with_row_index().map_image(STEP)
    lengths, read_into = [], File.read_into
    monkeypatch.setattr(File, "read_into", lambda *given: (lengths.append(len(given[3])), read_into(*given)))
    monkeypatch.delattr(local, "read_files")
    monkeypatch.delattr(Decoder, "pixels")
    assert numbers_of(from_headers(data._node, "bucket"), "bucket", "test")[0] == 1
    assert 0 < sum(lengths) < 70_000
    assert from_headers(data._node, "row") is data._node


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: image.AspectBuckets([]), "pairs"),
        (lambda: image.AspectBuckets((512, 512)), "pairs"),
        (lambda: image.AspectBuckets([(0, 8)]), "whole number"),
        (lambda: image.AspectBuckets(SIZES, crop="top"), '"center"'),
        (lambda: MapImage([image.RandomCrop(9), STEP]), "Put it first"),
        (lambda: MapImage([abs, STEP]), "Put it first"),
        (lambda: MapImage([STEP, STEP]), "once"),
        (lambda: MapImage([image.RandomApply([STEP])]), "every row"),
        (lambda: MapImage([image.Views([STEP])]), "Views"),
    ],
)
def test_buckets_that_no_header_could_tell_are_refused(make, cause):
    with pytest.raises(ConfigError, match=cause):
        make()
