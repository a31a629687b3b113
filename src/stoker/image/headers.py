"""The size and the EXIF orientation of images, without decoding them."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from PIL import Image

from stoker.image import kernel
from stoker.image.decode import CHANNELS, Decoder, opened, orientation_of
from stoker.image.geometry import Size
from stoker.storage import File
from stoker.table.columns import Column

#: Nearly every JPEG's header ends within this many bytes, its thumbnail included.
_HEAD_BYTES = 64 << 10
#: The places where Pillow finds a PNG's orientation. Some writers put them after the pixels.
_PNG_ORIENTATION = re.compile(rb"eXIf|profile type exif|XML:com\.adobe\.xmp")


class Header(NamedTuple):
    #: The (height, width) of the pixels as they are stored.
    stored: Size
    #: The EXIF orientation that will be undone, from 1 to 8.
    orientation: int = 1

    @property
    def upright(self) -> Size:
        return self.stored[::-1] if self.orientation > 4 else self.stored


def known_headers(images: Column, count: int, decoder: Decoder) -> list[Header | None]:
    """Returns the header of each row that the kernel can read, and None for the others."""
    if kernel.native is None:
        return [None] * count
    rows = kernel.images_of(images, CHANNELS[decoder.mode]).headers().tolist()
    return [Header((h, w), turn if decoder.exif else 1) if h and w else None for h, w, turn in rows]


def header_of(value: Any, decoder: Decoder) -> Header:
    """Returns any image's header through Pillow, or raises the error that decoding it would."""
    if isinstance(file := value, File):
        head = file.read(0, _HEAD_BYTES)
        if len(head) == file.size:
            return header_of(head, decoder)
        tail = file.read(-_HEAD_BYTES) if head.startswith(b"\x89PNG") and decoder.exif else b""
        return _parsed(head + tail, decoder) or header_of(file.read(), decoder)
    data = value.get("bytes") if isinstance(value, Mapping) else value
    if isinstance(data, bytes) and (header := _parsed(data, decoder)):
        return header
    stored = replace(decoder, exif=False).stored(value)
    if isinstance(stored, Image.Image):
        return Header(stored.size[::-1], orientation_of(stored) if decoder.exif else 1)
    _, height, width = decoder.pixels(value).shape
    return Header((height, width))


def _parsed(data: bytes, decoder: Decoder) -> Header | None:
    """Returns None unless the start of the file is sure to tell what decoding it would."""
    with contextlib.suppress(Exception):
        image = opened(data)
        if image.format in ("JPEG", "MPO", "WEBP"):
            return Header(image.size[::-1], orientation_of(image) if decoder.exif else 1)
        if image.format == "PNG" and not (decoder.exif and _PNG_ORIENTATION.search(data)):
            return Header(image.size[::-1])
    return None
