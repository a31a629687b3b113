"""Images made on the spot, and a way to run `MapImage` without an engine."""

import io

import numpy as np
from PIL import Image

from stoker.image.map_image import MapImage
from stoker.protocols.transform import Context


def scene(height, width, seed=0):
    """HWC pixels with smooth areas, grain and saturated edges."""
    rng = np.random.default_rng(seed)
    coarse = rng.integers(0, 256, (height // 24 + 2, width // 24 + 2, 3), np.uint8)
    smooth = np.asarray(Image.fromarray(coarse).resize((width, height), Image.BICUBIC))
    pixels = (smooth + rng.normal(0, 6, smooth.shape)).clip(0, 255).astype(np.uint8)
    pixels[height // 3 : height // 2, width // 4 : width // 2] = (255, 0, 255)
    return pixels


def encoded(image, format="JPEG", **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, format, **options)
    return file.getvalue()


def opened(data, mode="RGB"):
    return Image.open(io.BytesIO(data)).convert(mode)


def chw(image):
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def exif_with(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def attempt(step, columns, key=0):
    """The resulting columns, and the errors by row."""
    rows = next(iter(columns.values()))
    while isinstance(rows, dict):
        rows = next(iter(rows.values()))
    context = Context(np.arange(len(rows)), key)
    return step(columns, context), context.lost


def mapped(column, *steps, key=0, **options):
    columns, lost = attempt(MapImage(steps, **options), {"image": column}, key)
    assert not lost
    return columns["image"]


def error_of(value, *steps, **options):
    return attempt(MapImage(steps, **options), {"image": [value]})[1][0]


def distance(a, b):
    assert a.shape == b.shape
    return np.abs(a.astype(np.float64) - b).max()


def decibels(a, b):
    return 10 * np.log10(255**2 / max(np.mean((a.astype(np.float64) - b) ** 2), 1e-9))


def as_array(result):
    return chw(result) if isinstance(result, Image.Image) else result.numpy()


def mean_distance(a, b):
    assert (a.shape, a.dtype) == (b.shape, b.dtype)
    return np.abs(a.astype(np.float64) - b).mean()


def largest_gap(a, b):
    """The Kolmogorov-Smirnov statistic."""
    points = np.union1d(a, b)
    return np.abs(np.subtract(*(np.searchsorted(np.sort(x), points, "right") / len(x) for x in (a, b)))).max()


def assert_same_distribution(ours, theirs, slack):
    """Compares two samples of CHW images by their sizes, colours, contrast, sharpness and a few pixels.

    `slack` is how far apart two values may be and still count as equal.
    """

    def traits(pixels):
        pixels = pixels.astype(np.float32)
        _, height, width = pixels.shape
        spots = pixels[0, [0, height // 5, height // 2, -1], [0, -1 - width // 5, width // 3, width // 2]]
        edges = [np.abs(np.diff(pixels, axis=axis)).mean() for axis in (1, 2)]
        halves = pixels[:, : height // 2].mean(), pixels[:, :, : width // 2].mean()
        return (
            height * slack * 2,
            width * slack * 2,
            *pixels.mean((1, 2)),
            pixels.std(),
            *edges,
            *halves,
            *spots,
        )

    limit = 2.3 * np.sqrt(1 / len(ours) + 1 / len(theirs))  # p = 0.00005 for each trait
    both = (np.sort([traits(pixels) for pixels in sample], axis=0).T for sample in (ours, theirs))
    for trait, pair in enumerate(zip(*both, strict=True)):
        for a, b in (pair, pair[::-1]):
            excess = np.arange(1, len(a) + 1) / len(a) - np.searchsorted(b, a + slack, "right") / len(b)
            assert excess.max() < limit, f"trait {trait}"
