"""Images that hold more than Pillow's 8-bit modes do: deeper samples, more bands or more pages.

`ToFloat` and `Normalize` keep every level of a 16-bit image when only geometric steps come before them. Its
samples are scaled to 8 bits after a colour step, a `fill` other than 0 (`Letterbox` apart) or another
library's step, in `Views`, with `mode="RGBA"`, for a grey PNG with alpha, and when the loader has a `device`.
A `cache()` of such images that holds only 8 bits must be deleted to get the other levels.
"""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from stoker.core.errors import warn
from stoker.image.pixels import Array

#: Samples that stay below this use at most 32 of the 256 levels.
_DARK = 1 << 13
_DEEP_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
#: The weights of Pillow's own conversion to grey.
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_SAMPLES_PER_PIXEL, _EXTRA_SAMPLES = 277, 338


def _raw_mode(tile: Any) -> Any:
    return tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args


def is_deep_colour(image: Any) -> bool:
    """Whether an image that is not yet loaded has 16-bit colours, of which Pillow keeps the high bytes."""
    modes = (str(_raw_mode(tile)) for tile in image.tile)
    return image.format in ("PNG", "TIFF") and any(map(_DEEP_COLOUR.fullmatch, modes))


def choose_low_bytes(image: Any) -> None:
    """Makes a deep colour image load its samples' low bytes, by telling Pillow the opposite byte order."""

    def swapped(tile: Any) -> Any:
        mode = _DEEP_COLOUR.sub(lambda match: match[1] + _OTHER_ORDER[match[2]], _raw_mode(tile))
        return tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode)

    image.tile = list(map(swapped, image.tile))


def as_floats(samples: Array, channels: int) -> Array:
    """CHW 16-bit samples on the 0-1 scale. A second or fourth channel is alpha, and is dropped."""
    planes = samples[: 1 if len(samples) < 3 else 3].astype(np.float32) / np.float32(65535)
    if len(planes) == channels:
        return planes
    return planes.repeat(3, axis=0) if channels == 3 else np.tensordot(_LUMA, planes, 1)[None]


def warn_if_dark(largest_sample: int) -> None:
    if 0 < largest_sample < _DARK:
        warn(
            "a 16-bit image uses only the lowest eighth of its range, so at 8 bits it is nearly black. To "
            "keep every level, end map_image's steps with stoker.image.ToFloat or Normalize, use only its "
            "geometric steps with a fill of 0 before that, and give the Loader no device."
        )


def warn_of_dropped_bands(image: Any, reopen: Callable[[], Image.Image]) -> None:
    """Warns if a TIFF has bands or pages that Pillow leaves out. Alpha and smaller previews are none."""
    extra = image.tag_v2.get(_EXTRA_SAMPLES, ())
    alphas = sum(kind in (1, 2) for kind in (extra if isinstance(extra, tuple) else [extra]))
    kept = len([band for band in image.getbands() if band not in "AaX"])
    has_more = image.tag_v2.get(_SAMPLES_PER_PIXEL, 1) - alphas > kept
    if image.is_animated:
        # A second page that cannot be read is no reason to lose the first.
        with contextlib.suppress(Exception):
            (other := reopen()).seek(1)
            has_more |= other.size == image.size
    if has_more:
        warn(
            "a TIFF has more bands or pages than map_image reads, which is the first page's grey or RGB. To "
            "keep them all, decode it in map() with tifffile."
        )
