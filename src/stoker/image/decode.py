"""An image column's values to pixels, through Pillow. It has the last word on what the kernel declines."""

from __future__ import annotations

import io
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from stoker.core.errors import DataError, is_shortage, printable, warn
from stoker.core.keys import KeyParts, key_parts
from stoker.image import depth
from stoker.image.failures import REPLACE, failure_of, unrecognised
from stoker.image.pixels import (
    Array,
    borrowed,
    channels_first,
    from_pil,
    require_within,
    to_pil,
)
from stoker.table.columns import BFLOAT16
from stoker.table.tensors import from_tensor, is_tensor

CHANNELS = {"L": 1, "RGB": 3, "RGBA": 4}
#: Pillow hands these to another program or to the operating system's drawing code. Data is never run.
_NEVER_OPENED = ("EPS", "WMF")
_MOST_SCANS = 1000
_EXIF_ORIENTATION = 0x0112
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Decoder:
    mode: str
    exif: bool
    max_pixels: int
    #: Whether 16-bit samples become floats, and not levels. It follows from the steps, so it is in no key.
    deep: bool = False

    def pixels(self, value: Any) -> Array:
        """Upright CHW levels in this mode. Floats stay floats."""
        stored = self.stored(value)
        if (samples := _deep_samples(stored)) is not None:
            if self.deep:
                return depth.as_floats(channels_first(samples, CHANNELS[self.mode]), CHANNELS[self.mode])
            depth.warn_if_dark(int(samples.max(initial=0)))
            # Pillow's own conversion would clip these.
            stored = samples
        if isinstance(stored, np.ndarray):
            stored = as_levels(channels_first(stored, CHANNELS[self.mode]))
            if stored.dtype != np.uint8 and self.mode == "RGB" and len(stored) in (1, 4):
                return stored[:3] if len(stored) == 4 else stored.repeat(3, axis=0)
            if stored.dtype != np.uint8 or len(stored) == CHANNELS[self.mode]:
                return stored
            stored = to_pil(stored)
        elif stored.mode in ("I", "F"):
            _require_levels(np.asarray(stored))
        elif isinstance(stored.info.get("transparency"), bytes):
            stored = stored.convert("RGBA")  # Pillow warns if a palette's alpha is dropped at once
        return borrowed(stored, self.mode)

    def labels(self, value: Any) -> Array:
        """A mask's upright HW numbers. For a palette image those are its indices."""
        stored = self.stored(value)
        if getattr(stored, "format", None) in ("JPEG", "MPO"):
            warn(
                "a mask was saved as JPEG, which has changed its numbers near every edge. Save masks as PNG, "
                "or decode these in map() and round them to their classes."
            )
        array = channels_first(stored, 1) if isinstance(stored, np.ndarray) else None
        planes = np.atleast_3d(np.asarray(stored)).transpose(2, 0, 1) if array is None else array
        # A second or fourth channel is alpha.
        if len(planes) >= 3 and (planes[1:3] != planes[0]).any():
            raise DataError(
                "it has colours, not class numbers. Save masks as grey or palette images, or turn the "
                "colours into numbers with map() first."
            )
        return whole_numbers(planes[0])

    def stored(self, value: Any) -> Image.Image | Array:
        """Returns an upright PIL image in its own mode, or the array that the column holds."""
        if isinstance(value, Mapping) and "bytes" in value:
            value = value.get("path") if value["bytes"] is None else value["bytes"]
        if isinstance(value, bytes | bytearray | memoryview):
            return self._decoded(bytes(value))
        if isinstance(value, Image.Image):
            return self._upright(value)
        if is_tensor(value) or isinstance(value, np.ndarray | list):
            array = from_tensor(value) if is_tensor(value) else np.asarray(value)
            return self._decoded(array.tobytes()) if array.ndim == 1 and array.dtype == np.uint8 else array
        if value is None:
            raise DataError('the image is null. Filter such rows out, or pass the loader on_error="skip".')
        if isinstance(value, str):
            raise DataError(
                f'the column holds text ("{printable(value[:80])}"), not an image. If that names a file, '
                'read it first, as in .load_files("image", "{path}").'
            )
        raise DataError(f"the column holds a {type(value).__name__}, not an image's bytes or pixels.")

    def _decoded(self, data: bytes) -> Image.Image | Array:
        try:
            image = opened(data)
            require_within(image.height, image.width, self.max_pixels, "the header claims")
            if image.info.get("progressive") and data.count(b"\xff\xda") > _MOST_SCANS + len(data) // 10_000:
                raise DataError(
                    f"the JPEG has more than {_MOST_SCANS:,} scans, which no encoder writes. {REPLACE}"
                )
            is_deep_colour = depth.is_deep_colour(image)
            image.load()
            if is_deep_colour and self.deep:
                depth.choose_low_bytes(low := opened(data))
                low.load()
        except Exception as error:
            if isinstance(error, DataError) or is_shortage(error):
                raise
            raise failure_of(data, error) from error
        if image.format == "TIFF":
            depth.warn_of_dropped_bands(image, lambda: opened(data))
        if is_deep_colour and self.deep:
            return from_pil(self._upright(image)).astype(np.uint16) << 8 | from_pil(self._upright(low))
        if is_deep_colour:
            depth.warn_if_dark(int(np.asarray(image)[..., :3].max()) << 8 | 255)
        return self._upright(image)

    def _upright(self, image: Image.Image) -> Image.Image:
        if (turn := _UPRIGHT.get(orientation_of(image) if self.exif else 1)) is None:
            return image
        upright = image.transpose(turn)
        upright.format = image.format
        return upright

    def key_parts(self) -> KeyParts:
        return key_parts("Decoder", self, "mode", "exif", "max_pixels")


def whole_numbers(mask: Array) -> Array:
    """Returns uint8 as it is, and any other numbers as int64."""
    if mask.dtype.kind not in "biu" and (mask.dtype.kind != "f" or (mask % 1).any()):
        raise DataError(f"it holds {mask.dtype} values that are not whole numbers.")
    return mask if mask.dtype == np.uint8 else mask.astype(np.int64)


def orientation_of(image: Image.Image) -> int:
    """Returns the EXIF orientation, from 1 to 8. Broken metadata is no reason to lose good pixels."""
    try:
        orientation = image.getexif().get(_EXIF_ORIENTATION, 1)
        return int(orientation) if orientation in _UPRIGHT else 1
    except (SyntaxError, ValueError, TypeError, OSError, struct.error):
        return 1


def _deep_samples(stored: Image.Image | Array) -> Array | None:
    """The samples of a 16-bit image, as HW, CHW or HWC. None for any other."""
    if isinstance(stored, np.ndarray):
        return stored if stored.dtype == np.uint16 else None
    is_deep = stored.mode.startswith("I;16") or (stored.mode == "I" and stored.format in ("PNG", "PPM"))
    return np.asarray(stored).astype(np.uint16) if is_deep else None


def _require_levels(samples: Array) -> None:
    """Nothing tells the scale of 32-bit samples, and Pillow would clip them to all black or all white."""
    low, high = samples.min(), samples.max()
    if not 0 <= low <= high <= 255 or (samples.dtype.kind == "f" and 0 < high <= 1):
        raise DataError(
            f"the image has {samples.dtype} samples from {low:g} to {high:g}, and not levels from 0 to 255. "
            "Decode it in map(), and return its pixels as floats from 0 to 1."
        )


def opened(data: bytes) -> Image.Image:
    """As `Image.open`, less its limit on size: that is a global setting, which `max_pixels` replaces."""
    failure = None
    for register in (Image.preinit, Image.init):
        register()
        for name, (factory, accepts) in list(Image.OPEN.items()):
            try:
                if name not in _NEVER_OPENED and (not accepts or accepts(data[:16]) is True):
                    return factory(io.BytesIO(data), "")
            except (SyntaxError, IndexError, TypeError, struct.error) as error:
                failure = failure or (error if accepts and len(data) >= 16 else None)
    raise failure or unrecognised(data)


def as_levels(array: Array) -> Array:
    """Integers as uint8. Floats stay as they are."""
    if array.dtype == np.uint8 or array.dtype.kind == "f" or array.dtype == BFLOAT16:
        return array
    if array.dtype == np.uint16:
        return ((array.astype(np.uint32) + 128) // 257).astype(np.uint8)
    if array.dtype == bool:
        return array * np.uint8(255)
    if array.dtype.kind in "iu" and array.min() >= 0 and array.max() <= 255:
        return array.astype(np.uint8)
    raise DataError(
        f"the pixels are {array.dtype}, and not levels from 0 to 255. Scale them with map() first."
    )
