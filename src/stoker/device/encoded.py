"""The host's half of `map_image(device=...)`: checks each JPEG and draws its crop. It needs no torch.

A bad row must fail here, where the loader can name it, skip it or replace it. So only a file that is sure to
decode is left to the device, and the usual decoder takes every other.
"""

from __future__ import annotations

import copy
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from stoker.core.errors import ConfigError, quoted
from stoker.core.keys import KeyParts, Keys
from stoker.image.decode import CHANNELS, Decoder
from stoker.image.fused import Fused
from stoker.image.geometry import Crop, Move, Resample, Size
from stoker.image.labels import Labels
from stoker.image.map_image import MapImage
from stoker.image.pixels import Array, require_within
from stoker.image.primitives import leaves
from stoker.image.steps import Geometric
from stoker.protocols.transform import Context
from stoker.table.columns import Columns, with_column
from stoker.table.dense import uneven_error
from stoker.table.finish import Format

#: In coded data, 0xFF is followed by 0 or by a restart's number. Anything else ends the scan.
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7]")
_START, _END = b"\xff\xd8", b"\xff\xd9"
_SEQUENTIAL_FRAMES, _SCAN, _METADATA, _ADOBE = (0xC0, 0xC1), 0xDA, 0xE1, 0xEE
#: Besides those: Huffman and quantisation tables, the restart interval, comments and applications' data.
_USUAL_MARKERS = frozenset({*_SEQUENTIAL_FRAMES, _SCAN, 0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0)})
#: libjpeg's limit.
_LONGEST_SIDE = 65_500


@dataclass(frozen=True)
class EncodedJpeg:
    """A JPEG, and what turns it into the row's result."""

    data: bytes
    #: Its size as stored, and the EXIF orientation to undo before the moves.
    size: Size
    orientation: int
    moves: list[Move]
    shape: tuple[int, ...]
    #: For doing it on the host after all.
    stage: Fused
    key: Keys

    @property
    def nbytes(self) -> int:
        return len(self.data)


class Undecoded(list[EncodedJpeg | Array]):
    """A batch's images, all of one final shape. An array is a row that the host has finished."""


@dataclass(frozen=True)
class _ForDevice(Format):
    def finish(self, name: str, column: Any) -> Undecoded:
        for index, row in enumerate(column):
            if row.shape != column[0].shape:
                raise uneven_error(name, column[0].shape, row.shape, index)
        return Undecoded(column)


class DeviceImage(MapImage):
    """An ordinary `MapImage`, as `dataset[i]` needs, until a loader asks for its `undecoded` form."""

    def __init__(self, step: MapImage, device: Any) -> None:
        vars(self).update(vars(step))
        self.device = str(f"cuda:{device}" if type(device) is int else device)
        if not re.fullmatch(r"(cpu|cuda)(:\d+)?", self.device):
            raise ConfigError(
                f'{self.name}: JPEGs can be decoded on "cuda" or "cpu", not on {quoted([self.device])}. To '
                "have batches delivered there, pass `device` to the Loader."
            )
        steps = leaves(self._first.split()[0].steps)
        if len(self.stages) > 1 or self.views or not all(isinstance(step, Geometric) for step in steps):
            raise ConfigError(
                f"{self.name}: with `device`, the steps must crop, resize, pad or flip, with ToFloat, "
                "Normalize and RandomErasing last. Apply the others to the batch, or pass `device` to the "
                "Loader instead."
            )
        if len(self.columns) > 1:
            raise ConfigError(
                f"{self.name}: `device` decodes one column. Pass `device` to the Loader instead."
            )
        self._decodes = True

    def undecoded(self) -> tuple[DeviceImage, Fused]:
        """Returns the step that leaves JPEGs as they are, and a stage with what follows their moves."""
        step, (kept, left) = copy.copy(self), self._first.split()
        step._use((kept,), ())
        step._decodes = step._one_call = False
        return step, left

    def __call__(self, columns: Columns, context: Context) -> Columns:
        if self._decodes:
            return super().__call__(columns, context)
        columns, [rows] = self._results(columns, context)
        context.formats[self.output] = _ForDevice()
        return context.survivors(with_column(columns, self.output, rows))

    def _one(
        self, value: Any, labels: Labels | None, key: Keys, seconds: Any, empty: Any = np.empty
    ) -> list[Any]:
        stage = self._first
        data: Any = value.get("bytes") if isinstance(value, Mapping) else value
        header = None if self._decodes else _header_of(data, stage.decoder)
        if header is None:
            made = super()._one(value, labels, key, seconds, empty)
            if made[0].dtype != np.uint8 and not self._decodes:
                raise ConfigError(f"{self.name}: the column holds floats, not JPEGs. Leave out `device`.")
            return made
        size, orientation = header
        upright = shape = size[::-1] if orientation > 4 else size
        [moves] = self.geometry([upright], key)
        for move in moves:
            if isinstance(move, Crop | Resample):
                shape = (move.height, move.width)
                require_within(*shape, stage.decoder.max_pixels, "a step would make the image")
        if labels:
            labels.follow(stage, key)
        return [
            EncodedJpeg(data, size, orientation, moves, (CHANNELS[stage.decoder.mode], *shape), stage, key)
        ]

    def key_parts(self) -> KeyParts:
        return "DeviceImage", {**super().key_parts()[1], "device": self.device, "_decodes": self._decodes}


def _header_of(data: Any, decoder: Decoder) -> tuple[Size, int] | None:
    """The size and orientation of a whole JPEG of one scan, in grey or YCbCr. None for anything else.

    Pillow's own reading of a header would cost half of what decoding a photo on the host does.
    """
    if not isinstance(data, bytes) or not data.startswith(_START) or decoder.mode == "RGBA":
        return None
    try:
        segments, scan = _segments(data)
        [frame] = (segment for segment in segments if segment[1] in _SEQUENTIAL_FRAMES)
        height, width, components, first = struct.unpack_from(">HHBB", frame, 5)
        end = _MARKER.search(data, scan)
        adobe = [segment[15] for segment in segments if segment[1] == _ADOBE and segment[4:9] == b"Adobe"]
        if (
            (end is None or end[0] != _END)
            or not (components == 1 or (components == 3 and adobe in ([], [1]) and first != ord("R")))
            or not (0 < height * width <= decoder.max_pixels and max(height, width) <= _LONGEST_SIDE)
        ):
            return None
        # Damage inside a scan is no error to a decoder, but bad tables are. One blank pixel tries them.
        pixel = frame[:5] + b"\0\1\0\1" + frame[9:]
        tables = (pixel if each is frame else each for each in segments if each[1] != _METADATA)
        Image.frombytes("L", (1, 1), b"".join([_START, *tables, _END]), "jpeg", "L", "")
        orientation = _orientation([each[4:] for each in segments if each[1] == _METADATA and decoder.exif])
    except Exception:
        return None
    return ((height, width), orientation) if orientation and orientation in range(1, 9) else None


def _segments(data: bytes) -> tuple[list[bytes], int]:
    """The segments up to the first scan's header, each with its marker, and where the coded data begins."""
    segments: list[bytes] = []
    at = len(_START)
    while not segments or segments[-1][1] != _SCAN:
        escape, marker, length = struct.unpack_from(">BBH", data, at)
        if escape != 0xFF or marker not in _USUAL_MARKERS or length < 2:
            raise ValueError("an unusual header")
        segments.append(data[at : at + 2 + length])
        at += 2 + length
    return segments, at


def _orientation(metadata: list[bytes]) -> int | None:
    """None where only XMP tells it, which is left to the host."""
    exif = Image.Exif()
    if stored := next((each for each in metadata if each.startswith(b"Exif\0\0")), None):
        exif.load(stored)
    in_xmp = any(b"tiff:Orientation" in each for each in metadata)
    return exif.get(ExifTags.Base.Orientation, None if in_xmp else 1)
