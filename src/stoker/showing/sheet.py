"""Lays tiles out in a grid, or as a table where they have no pictures."""

from __future__ import annotations

import math
from collections.abc import Sequence

from PIL import Image, ImageDraw

from stoker.showing.text import end_of, font_of, wrapped
from stoker.showing.tiles import Tile

_GAP, _INNER_GAP, _LINE = 10, 2, 16
_PAPER, _WELL, _INK, _FAINT, _ALARM = "#ffffff", "#ececec", "#111111", "#707070", "#b3261e"
#: The most pixels across a column of a table.
_WIDEST_CELL = 640


def draw_sheet(tiles: Sequence[Tile], size: int) -> Image.Image:
    pictures = [picture for tile in tiles for picture in tile.pictures]
    well = (max(picture.width for picture in pictures), max(picture.height for picture in pictures))
    well = (max(well[0], size // 2), max(well[1], size // 2))
    width = max(len(tile.pictures) for tile in tiles) * (well[0] + _INNER_GAP) - _INNER_GAP
    large, small = font_of(13), font_of(11)
    labels = [wrapped(tile.label, large, width) for tile in tiles]
    heights = [well[1] + 3 + _LINE * (1 + len(lines)) for lines in labels]
    across = _across(len(tiles), width * len(tiles) / sum(heights))
    tops = [_GAP]
    for first in range(0, len(tiles), across):
        tops.append(tops[-1] + max(heights[first : first + across]) + _GAP)
    sheet = Image.new("RGB", (_GAP + across * (width + _GAP), tops[-1]), _PAPER)
    draw = ImageDraw.Draw(sheet)

    for index, (tile, lines) in enumerate(zip(tiles, labels, strict=True)):
        left, top = _GAP + index % across * (width + _GAP), tops[index // across]
        for place, picture in enumerate(tile.pictures):
            x = left + place * (well[0] + _INNER_GAP)
            draw.rectangle((x, top, x + well[0] - 1, top + well[1] - 1), _WELL)
            sheet.paste(picture, (x + (well[0] - picture.width) // 2, top + (well[1] - picture.height) // 2))
        if not tile.pictures:
            draw.rectangle((left, top, left + width - 1, top + well[1] - 1), _WELL, _ALARM)
            cause = wrapped(tile.error.partition(". ")[0] or "no image", small, width - 10)
            for number, line in enumerate(cause[: well[1] // _LINE - 1]):
                draw.text((left + 6, top + 6 + number * _LINE), line, _ALARM, small)
        for number, line in enumerate(lines):
            draw.text((left, top + well[1] + 3 + number * _LINE), line, _INK, large)
        draw.text((left, top + heights[index] - _LINE + 1), end_of(tile.name, small, width), _FAINT, small)
    return sheet


def draw_table(tiles: Sequence[Tile]) -> Image.Image:
    """Draws a line of the columns' names, and one for each tile. A bad row has its cause there."""
    font, names = font_of(13), list(dict.fromkeys(name for tile in tiles for name in tile.cells))
    texts = [["", *names], *([tile.name, *(tile.cells.get(name, "") for name in names)] for tile in tiles)]
    rows = [[wrapped(text, font, _WIDEST_CELL) for text in row] for row in texts]
    lefts = [_GAP]
    for column in zip(*rows, strict=True):
        widest = max((font.getlength(line) for cell in column for line in cell), default=0)
        lefts.append(lefts[-1] + math.ceil(widest) + 2 * _GAP)
    for row, tile in zip(rows[1:], tiles, strict=True):
        if tile.error:
            row[1] = wrapped(tile.error, font, lefts[-1] - lefts[1])
    heights = [_LINE * max(map(len, row)) + _GAP for row in rows]
    sheet = Image.new("RGB", (lefts[-1], sum(heights)), _PAPER)
    draw, top = ImageDraw.Draw(sheet), 0
    for row, height, own in zip(rows, heights, (None, *tiles), strict=True):
        draw.rectangle((0, top, sheet.width, top + (0 if own else height)), _WELL)
        for left, cell in zip(lefts, row, strict=False):
            ink = _FAINT if left == _GAP else _ALARM if own and own.error else _INK
            for number, line in enumerate(cell):
                draw.text((left, top + _GAP // 2 + number * _LINE), line, ink, font)
        top += height
    return sheet


def _across(count: int, aspect: float) -> int:
    """Returns the number of tiles in a row: for about a screen's shape, with a full last row if possible."""
    ideal = min(max(math.sqrt(1.3 * count / aspect), 1), count)
    near = range(max(math.floor(ideal) - 1, 1), min(math.ceil(ideal) + 1, count) + 1)
    return min(near, key=lambda across: (count % across > 0, abs(across - ideal)))
