"""Lays tiles out in a grid."""

from __future__ import annotations

import contextlib
import math
import textwrap
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

from stoker.core.errors import printable
from stoker.showing.tiles import Tile

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

_GAP, _INNER_GAP, _LINE = 10, 2, 16
_PAPER, _WELL, _INK, _FAINT, _ALARM = "#ffffff", "#ececec", "#111111", "#707070", "#b3261e"
#: Pillow's own font has few letters beyond ASCII.
_FONTS = ("DejaVuSans.ttf", "Arial Unicode.ttf", "NotoSans-Regular.ttf", "arial.ttf")


def draw_sheet(tiles: Sequence[Tile], size: int) -> Image.Image:
    pictures = [picture for tile in tiles for picture in tile.pictures]
    well = (max(picture.width for picture in pictures), max(picture.height for picture in pictures))
    well = (max(well[0], size // 2), max(well[1], size // 2))
    width = max(len(tile.pictures) for tile in tiles) * (well[0] + _INNER_GAP) - _INNER_GAP
    labelled = any(tile.label for tile in tiles)
    height = well[1] + 3 + _LINE * (1 + labelled)
    across = _across(len(tiles), width / height)
    down = math.ceil(len(tiles) / across)
    sheet = Image.new("RGB", (_GAP + across * (width + _GAP), _GAP + down * (height + _GAP)), _PAPER)
    draw, large, small = ImageDraw.Draw(sheet), _font(13), _font(11)

    for index, tile in enumerate(tiles):
        left, top = _GAP + index % across * (width + _GAP), _GAP + index // across * (height + _GAP)
        for place, picture in enumerate(tile.pictures):
            x = left + place * (well[0] + _INNER_GAP)
            draw.rectangle((x, top, x + well[0] - 1, top + well[1] - 1), _WELL)
            sheet.paste(picture, (x + (well[0] - picture.width) // 2, top + (well[1] - picture.height) // 2))
        if not tile.pictures:
            draw.rectangle((left, top, left + width - 1, top + well[1] - 1), _WELL, _ALARM)
            cause = printable(tile.error.partition(". ")[0] or "no image")
            for number, line in enumerate(textwrap.wrap(cause, max(width // 7, 1))[: well[1] // _LINE - 1]):
                draw.text((left + 6, top + 6 + number * _LINE), _fit(line, small, width - 10), _ALARM, small)
        draw.text((left, top + well[1] + 3), _fit(tile.label, large, width), _INK, large)
        draw.text((left, top + height - _LINE + 1), _fit(tile.name, small, width, end=True), _FAINT, small)
    return sheet


def _across(count: int, aspect: float) -> int:
    """Returns the number of tiles in a row: for about a screen's shape, with a full last row if possible."""
    ideal = min(max(math.sqrt(1.3 * count / aspect), 1), count)
    near = range(max(math.floor(ideal) - 1, 1), min(math.ceil(ideal) + 1, count) + 1)
    return min(near, key=lambda across: (count % across > 0, abs(across - ideal)))


def _font(size: int) -> Font:
    for name in _FONTS:
        with contextlib.suppress(OSError, ImportError):
            return ImageFont.truetype(name, size)
    return ImageFont.load_default(size)


def _fit(text: str, font: Font, width: int, end: bool = False) -> str:
    """Returns as much of the start of `text` as fits in `width`, or of its end if `end` is set."""
    text = printable(text[-width:] if end else text[:width])
    shown = text
    while text and font.getlength(shown) > width:
        text = text[1:] if end else text[:-1]
        shown = f"...{text}" if end else f"{text}..."
    return shown
