"""Fonts, and text cut or wrapped to a width."""

from __future__ import annotations

import bisect
import contextlib
import functools

from PIL import ImageFont

from stoker.core.errors import printable

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

#: Pillow's own font has few letters beyond ASCII.
_FONTS = ("DejaVuSans.ttf", "Arial Unicode.ttf", "NotoSans-Regular.ttf", "arial.ttf")
#: No caption is this long. A whole document would make the sheet too tall to look at.
_MOST_LETTERS = 2000


@functools.cache
def font_of(size: int) -> Font:
    for name in _FONTS:
        with contextlib.suppress(OSError, ImportError):
            return ImageFont.truetype(name, size)
    return ImageFont.load_default(size)


def end_of(text: str, font: Font, width: int) -> str:
    """Returns as much of the end of `text` as fits in `width`."""
    shown = text = printable(text[-width:])
    while text and font.getlength(shown) > width:
        text = text[1:]
        shown = f"...{text}"
    return shown


def wrapped(text: str, font: Font, width: int) -> list[str]:
    """Returns lines that fit in `width`. They break at spaces, and elsewhere only where there is none."""
    if len(text) > _MOST_LETTERS:
        text = f"{text[:_MOST_LETTERS]}... ({len(text):,} characters)"
    lines = []
    for rest in map(printable, text.expandtabs(2).splitlines()):
        while rest:
            fits = max(_letters_within(rest, font, width), 1)
            if fits < len(rest) and (space := rest.rfind(" ", 1, fits + 1)) > 0:
                fits = space
            lines.append(rest[:fits])
            rest = rest[fits:].lstrip(" ")
    return lines


def _letters_within(text: str, font: Font, width: int) -> int:
    ends = range(1, min(len(text), width) + 1)
    return bisect.bisect(ends, float(width), key=lambda end: float(font.getlength(text[:end])))
