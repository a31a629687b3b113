"""Files as they come, with the kernel and without it."""

import io
import json
import struct
import tarfile
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

from stoker import DataError, image
from stoker.image.map_image import MapImage
from tests.image.samples import attempt, chw, distance, encoded, error_of, exif_with, mapped, opened, scene

pytestmark = pytest.mark.usefixtures("with_and_without_kernel")
PICTURE = Image.fromarray(scene(50, 70))
JPEG = encoded(PICTURE)


def ycck():
    """Adobe's marker ends with the colour transform, where 2 stands for YCCK."""
    data = bytearray(encoded(PICTURE.convert("CMYK")))
    data[data.index(b"Adobe") + 11] = 2
    return bytes(data)


FILES = {
    "grey": encoded(PICTURE.convert("L")),
    "CMYK": encoded(PICTURE.convert("CMYK")),
    "YCCK": ycck(),
    "progressive": encoded(PICTURE, progressive=True),
    "4:2:2": encoded(PICTURE, subsampling=1),
    "1 by 1": encoded(scene(1, 1)),
    "1 by 5,000": encoded(scene(1, 5000)),
    "5,000 by 1": encoded(scene(5000, 1)),
    "bytes after the end": JPEG + b"\0\xff\xd8 trailer",
    "stray bytes before the end": JPEG[:-2] + b"\0\0\0" + JPEG[-2:],
    "stray bytes between markers": JPEG[:20] + b"\0\0" + JPEG[20:],
    "broken EXIF": encoded(PICTURE, exif=b"Exif\0\0nonsense"),
    "two pictures": encoded(PICTURE, "MPO", save_all=True, append_images=[PICTURE.rotate(9)]),
    "palette": encoded(PICTURE.convert("P"), "PNG"),
    "RGBA": encoded(PICTURE.convert("RGBA").rotate(9), "PNG"),
    "one bit": encoded(PICTURE.convert("1"), "PNG"),
    **{format: encoded(PICTURE, format) for format in ("WEBP", "GIF", "BMP", "TIFF")},
}


@pytest.mark.parametrize("kind", FILES)
def test_every_kind_of_file_gives_what_pillow_converts_it_to(kind):
    data = FILES[kind]
    for mode in ("RGB", "L", "RGBA"):
        np.testing.assert_array_equal(mapped([data], mode=mode)[0], chw(opened(data, mode)))
        expected = chw(opened(data, mode).resize((31, 24), Image.BILINEAR))
        assert distance(mapped([data], image.Resize((24, 31)), mode=mode)[0], expected) <= 2


def test_all_of_pngsuite_has_its_reference_pixels(public_data):
    with tarfile.open(public_data / "png" / "expected-rgba.tar.gz") as archive:
        references = {
            member.name: archive.extractfile(member).read() for member in archive if member.isfile()
        }
    paths = sorted((public_data / "png").glob("*.png"))
    assert len(paths) > 150
    for path, result in zip(paths, mapped([path.read_bytes() for path in paths], exif=False), strict=True):
        reference = references.get(f"{path.stem}_to8.json") or references[f"{path.stem}.json"]
        expected = chw(np.reshape(json.loads(reference), (*result.shape[1:], 4)))[:3]
        if expected.max() > 255:
            expected = expected / 257
        assert distance(result, expected) <= path.stem.endswith("16"), path.name


def test_the_exif_examples_all_come_upright(public_data):
    files = [path.read_bytes() for path in sorted((public_data / "exif").glob("*.jpg"))]
    results = mapped(files, image.CenterCrop((300, 200)))
    assert len(results) == 8
    for data, result in zip(files, results, strict=True):
        upright = chw(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
        top, left = (upright.shape[1] - 300) // 2, (upright.shape[2] - 200) // 2
        np.testing.assert_array_equal(result, upright[:, top : top + 300, left : left + 200])


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_orientation_is_applied_unless_turned_off(format):
    for orientation in range(10):
        data = encoded(PICTURE, format, exif=exif_with(orientation))
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        np.testing.assert_array_equal(mapped([data])[0], chw(upright))
        np.testing.assert_array_equal(mapped([data], exif=False)[0], chw(opened(data)))


def test_an_orientation_in_xmp_counts_as_it_does_in_pillow():
    xmp = b'http://ns.adobe.com/xap/1.0/\0<x tiff:Orientation="6"/>'
    data = JPEG[:2] + b"\xff\xe1" + struct.pack(">H", len(xmp) + 2) + xmp + JPEG[2:]
    np.testing.assert_array_equal(
        mapped([data])[0], chw(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    )


@pytest.mark.parametrize("kind", ["grey", "4:2:2", "progressive", "CMYK", "palette", "RGBA", "WEBP"])
def test_a_truncated_file_fails_whichever_crop_is_drawn(kind):
    cut = FILES[kind][:-60]
    columns, lost = attempt(
        MapImage([image.RandomCrop(2)]), {"image": [cut] * 30 + [JPEG], "id": np.arange(31)}
    )
    assert list(lost) == list(range(30))
    assert all(isinstance(error, DataError) and "cut short" in str(error) for error in lost.values())
    assert columns["image"].shape == (1, 3, 2, 2)
    assert columns["id"].tolist() == [30]


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (b"", "is empty"),
        (b"\n<!DOCTYPE html><html>Not found</html>", "HTML page"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "no image format"),
        (JPEG[:100], "cut short"),
        (None, "null"),
        ("cats/1.jpg", "load_files"),
        (7, "int"),
        (np.zeros((9, 9, 9), np.uint8), "no image"),
        (np.full((9, 9), 300), "0 to 255"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_image_is_named(value, cause):
    for steps in ([], [image.Resize((4, 4))]):
        error = error_of(value, *steps)
        assert isinstance(error, DataError)
        assert cause in str(error)


def test_a_header_that_claims_too_much_is_refused_before_allocating():
    jpeg, png = bytearray(JPEG), bytearray(encoded(PICTURE, "PNG"))
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, 60_000, 60_000)
    struct.pack_into(">II", png, 16, 60_000, 60_000)
    struct.pack_into(">I", png, 29, zlib.crc32(png[12:29]))
    for data in (jpeg, png):
        assert "60,000 by 60,000 pixels, more than the limit of 250,000,000" in str(error_of(bytes(data)))
    assert "max_pixels" in str(error_of(JPEG, max_pixels=50 * 70 - 1))
    assert "a step would make" in str(error_of(FILES["1 by 5,000"], image.Resize(256)))


def test_max_pixels_replaces_pillows_own_limit(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert mapped([FILES["CMYK"]], max_pixels=50 * 70).shape == (1, 3, 50, 70)


def test_a_jpeg_with_endless_scans_is_refused():
    data = FILES["progressive"]
    assert "scans" in str(error_of(data[:-2] + data[data.rindex(b"\xff\xda") : -2] * 1500 + data[-2:]))


def test_a_png_with_text_or_a_wrong_checksum_gets_pillows_verdict():
    info = PngImagePlugin.PngInfo()
    info.add_text("Comment", "a cat")
    data = encoded(PICTURE, "PNG", pnginfo=info)
    np.testing.assert_array_equal(mapped([data])[0], chw(PICTURE))
    assert isinstance(error_of(data.replace(b"a cat", b"a dog")), DataError)
