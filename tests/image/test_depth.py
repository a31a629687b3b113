"""Sound files that hold more than Pillow's 8-bit modes, beside the samples that were written into them."""

import io
import json
import tarfile

import numpy as np
import pytest
import tifffile
from PIL import Image, PngImagePlugin

from stoker import image
from stoker.image.map_image import MapImage
from tests.image.samples import attempt, distance, encoded, error_of, exif_with, mapped

pytestmark = pytest.mark.filterwarnings("error:stoker")

COLOUR = np.random.default_rng(0).integers(0, 4096, (6, 8, 3)).astype(np.uint16)
GREY = COLOUR[..., 0]


def tiff(samples, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, samples, **options)
    return file.getvalue()


DEEP = {
    "grey PNG": (encoded(GREY, "PNG"), GREY),
    "turned PNG": (encoded(GREY, "PNG", exif=exif_with(3)), GREY[::-1, ::-1]),
    "grey TIFF": (tiff(GREY, byteorder=">"), GREY),
    "colour TIFF": (tiff(COLOUR, photometric="rgb"), COLOUR),
    "big-endian": (tiff(COLOUR, photometric="rgb", byteorder=">", rowsperstrip=2), COLOUR),
    "compressed": (tiff(COLOUR, photometric="rgb", compression="zlib", predictor=True), COLOUR),
    "array": (COLOUR, COLOUR),
}


@pytest.mark.parametrize("kind", DEEP)
def test_floats_keep_every_level_of_16_bits(kind):
    data, samples = DEEP[kind]
    expected = np.broadcast_to(np.atleast_3d(samples), (6, 8, 3)).transpose(2, 0, 1) / 65535
    assert distance(mapped([data], image.ToFloat())[0], expected) < 1e-7
    steps = image.RandomHorizontalFlip(1), image.CenterCrop((4, 6)), image.Normalize([0.5], [0.25])
    assert distance(mapped([data], *steps)[0], (expected[:, 1:5, 6:0:-1] - 0.5) / 0.25) < 1e-6
    grey = np.tensordot([0.299, 0.587, 0.114], expected, 1)[None]
    assert distance(mapped([data], image.ToFloat(), mode="L")[0], grey) < 1e-7


def test_deep_samples_are_resized_and_padded_as_floats_with_their_mask():
    step = MapImage(
        [image.Resize((12, 16)), image.Letterbox((14, 16), fill=255), image.ToFloat()],
        masks=["mask"],
        mode="L",
    )
    columns, lost = attempt(step, {"image": [DEEP["grey PNG"][0]], "mask": [np.ones((6, 8), np.uint8)]})
    resized = Image.fromarray(GREY.astype(np.float32) / 65535).resize((16, 12), Image.BILINEAR)
    assert not lost
    assert distance(columns["image"][0, 0], np.pad(resized, [(1, 1), (0, 0)], constant_values=1)) < 1e-6
    assert columns["mask"][0, 1:-1].all()


def test_pngsuite_keeps_its_16_bit_samples(public_data):
    paths = [path for path in (public_data / "png").glob("*16.png") if "4a" not in path.name]
    assert len(paths) > 15
    with tarfile.open(public_data / "png" / "expected-rgba.tar.gz") as archive:
        references = {path: json.load(archive.extractfile(f"{path.stem}.json")) for path in paths}
    for path, reference in references.items():
        [result] = mapped([path.read_bytes()], image.ToFloat())
        expected = np.reshape(reference, (*result.shape[1:], 4)).transpose(2, 0, 1)[:3]
        assert distance(result * 65535, expected) < 0.01, path.name


@pytest.mark.parametrize("kind", DEEP)
def test_levels_that_come_out_nearly_black_are_warned_of(kind):
    with pytest.warns(RuntimeWarning, match="nearly black.*ToFloat"):
        assert mapped([DEEP[kind][0]])[0].max() <= 16


@pytest.mark.parametrize("step", [image.Pad(1, fill=255), image.ColorJitter(0.1)], ids=str)
def test_steps_that_count_in_levels_get_levels_and_a_warning(step):
    with pytest.warns(RuntimeWarning, match="nearly black"):
        levels = mapped([COLOUR], step, image.ToFloat())[0] * 255
    assert levels.max() < 255.01
    assert distance(levels, np.rint(levels)) < 1e-4


def test_samples_that_fill_their_range_become_levels_without_a_warning():
    assert distance(mapped([encoded(GREY * 16, "PNG")], mode="L")[0], GREY[None] * 16 / 257) <= 0.5


@pytest.mark.parametrize(
    "data",
    [
        tiff(np.zeros((5, 8, 8), np.uint8), photometric="minisblack"),
        tiff(np.zeros((8, 8, 4), np.uint8), photometric="rgb", extrasamples=["unspecified"]),
    ],
    ids=["pages", "infrared"],
)
def test_bands_that_are_left_out_are_warned_of(data):
    with pytest.warns(RuntimeWarning, match="bands or pages.*tifffile"):
        mapped([data])


def test_alpha_and_previews_are_no_bands():
    picture = Image.new("RGBA", (8, 8), (1, 2, 3, 255))
    data = encoded(picture, "TIFF", save_all=True, append_images=[picture.resize((4, 4))])
    assert mapped([data])[0][:, 0, 0].tolist() == [1, 2, 3]


def with_long_text():
    info = PngImagePlugin.PngInfo()
    info.add_text("note", "x" * 2_000_000, zip=True)
    return encoded(Image.new("L", (2, 2)), "PNG", pnginfo=info)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (tiff(np.zeros((4, 4, 5), np.uint16), photometric="minisblack", planarconfig="contig"), "tifffile"),
        (tiff(np.zeros((4, 4, 3), np.float32), photometric="rgb"), "tifffile"),
        (tiff(np.zeros((4, 4, 13), np.uint8), photometric="minisblack", planarconfig="contig"), "tifffile"),
        (with_long_text(), "PngImagePlugin"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(64), "HEIC"),
        (bytes(128) + b"DICM" + bytes(64), "DICOM"),
        (b'<?xml version="1.0"?>\n<svg/>', "SVG"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_sound_file_that_pillow_cannot_read_is_not_called_damaged(data, cause):
    message = str(error_of(data))
    assert cause in message
    assert "damaged" not in message
    assert "remove" not in message
