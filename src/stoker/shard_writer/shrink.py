"""Scales stored images down, for `max_side`."""

from __future__ import annotations

import io
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

IMAGE_COLUMNS = ("image", "jpg", "jpeg", "png", "webp")


@dataclass(frozen=True)
class Shrink:
    """Scales down the images of a row. It is passed to `Dataset.map(..., merge=True)`."""

    max_side: int

    def __call__(self, row: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self._shrunk(row[name]) for name in IMAGE_COLUMNS if name in row}

    def _shrunk(self, data: Any) -> Any:
        from PIL import Image, ImageOps

        if data is None:
            return None
        if not isinstance(data, bytes):
            raise TypeError("max_side takes images as they are stored. Pack the dataset before map_image.")
        with Image.open(io.BytesIO(data)) as stored:
            if max(stored.size) <= self.max_side:
                return data
            lossy = stored.format in ("JPEG", "MPO")
            # Decoding at a fraction of the size is quicker, and harmless while twice the result remains.
            stored.draft(None, self._fitted(stored.size, 2 * self.max_side))
            picture = ImageOps.exif_transpose(stored)
            assert picture is not None
            kind = "JPEG" if lossy else "WEBP" if stored.format == "WEBP" else "PNG"
        if picture.mode not in ("RGB", "RGBA", "L", "LA", "I;16"):
            picture = picture.convert("RGBA" if picture.has_transparency_data else "RGB")
        out = io.BytesIO()
        small = picture.resize(self._fitted(picture.size, self.max_side), Image.Resampling.BICUBIC)
        small.save(out, kind, quality=95)
        return out.getvalue()

    @staticmethod
    def _fitted(size: tuple[int, int], side: int) -> tuple[int, int]:
        width, height = (max(round(length * side / max(size)), 1) for length in size)
        return width, height
