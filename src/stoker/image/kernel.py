"""The way to the native kernel, where it was built.

To build without the JPEG kernel on purpose, pass pip `-C cmake.define.STOKER_JPEG=OFF`.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from stoker.core.errors import warn
from stoker.core.native import native_module
from stoker.image.conversion import Conversion
from stoker.image.effects import palette_of
from stoker.image.geometry import spaced_draws
from stoker.image.pixels import fill_for
from stoker.image.primitives import Amount, Choice, Erase, Primitive, channels_after
from stoker.image.steps import AspectBuckets, RandomShortestSize, Resize, ScaleJitter
from stoker.table.columns import ARROW, Column

if TYPE_CHECKING:
    from stoker._image import Chain, Images

native = native_module("image")

_MOST_CHANNELS = 4
#: The bytes of one offset or view, by Arrow type.
_ENTRY_BYTES = {pa.binary().id: 4, pa.large_binary().id: 8, pa.binary_view().id: 16}
_INSTALL = (
    "install a C++ compiler and libjpeg-turbo's headers (Debian: apt install g++ libjpeg-dev; Ubuntu: "
    "libjpeg-turbo8-dev; Fedora: libjpeg-turbo-devel; macOS: brew install jpeg-turbo), then reinstall "
    "Stoker with pip's --force-reinstall --no-cache-dir --no-deps"
)


def describe() -> str:
    """One line on how images are decoded here."""
    if native is None:
        return f"not built, so images go through Pillow. For full speed, {_INSTALL}."
    parts = ", ".join(filter(None, [native.INSTRUCTIONS[0], native.JPEG_LIBRARY, native.PNG_LIBRARY]))
    if native.JPEG_LIBRARY:
        return f"built ({parts})"
    return f"built without libjpeg-turbo ({parts}), so JPEG goes through Pillow. For full speed, {_INSTALL}."


@functools.cache
def warn_if_slow() -> None:
    if native is None or not native.JPEG_LIBRARY:
        warn(f"the image kernel was {describe()}")


def chain_for(
    steps: Sequence[Primitive],
    first_draws: Sequence[int],
    erasing: int,
    conversion: Conversion | None,
    channels: int,
) -> Chain:
    """Describes steps to the kernel. The last `erasing` of them follow the conversion."""
    cut, final = len(steps) - erasing, channels_after(steps, channels)
    assert final is not None
    chain = native.Chain(
        _described(steps[:cut], first_draws, channels, np.dtype(np.uint8)),
        _described(steps[cut:], first_draws[cut:], final, conversion.array_dtype) if conversion else [],
        final,
    )
    if conversion and conversion.dtype == "float32":
        conversion = conversion.for_channels(final)
        chain.convert_to_float32(_four(conversion.scale), _four(conversion.shift))
    elif conversion:
        levels = np.tile(np.arange(256, dtype=np.uint8), (final, 1, 1))
        chain.convert_by_table(conversion.apply(levels).view(np.uint16).ravel().tolist())
    return chain


def images_of(column: Column, channels: int) -> Images:
    """The kernel's view of a list, an array or Arrow's bytes. Nothing is copied."""
    images = native.Images(channels)
    if isinstance(column, list):
        images.add_objects(column)
    elif isinstance(column, np.ndarray):
        images.add_array(column)
    else:
        for chunk in getattr(column, "chunks", [column]):
            if len(chunk):
                images.add_arrow(chunk.buffers(), chunk.offset, len(chunk), _ENTRY_BYTES[chunk.type.id])
    return images


def is_arrow_bytes(column: Column) -> bool:
    return isinstance(column, ARROW) and column.type.id in _ENTRY_BYTES


def _four(values: tuple[Any, ...]) -> tuple[Any, ...]:
    return values + (0,) * (_MOST_CHANNELS - len(values))


def _described(
    steps: Sequence[Primitive], first_draws: Iterable[int], channels: Any, dtype: np.dtype[Any]
) -> list[dict[str, Any]]:
    described = []
    for step, first in zip(steps, first_draws, strict=False):
        described.append({**_fields(step, channels, dtype), "first_draw": first})
        channels = channels_after([step], channels)
    return described


def _fields(step: Primitive, channels: int, dtype: np.dtype[Any]) -> dict[str, Any]:
    fields = {name: value for name, value in vars(step).items() if value is not None}
    size = fields.pop("size", ())
    names = ("short_side",) if isinstance(step, Resize) and len(size) == 1 else ("height", "width")
    if "fill" in fields:
        fields["fill"] = _four(fill_for(fields["fill"], channels))
    match step:
        case ScaleJitter():
            size, fields["scale"] = step.target_size[::-1], step.scale_range
        case RandomShortestSize():
            fields["amount"] = Amount.among(step.min_size)
        case AspectBuckets():
            fields["centered"] = step.crop == "center"
        case Erase():
            fields["palette"] = palette_of(step, channels, dtype)
        case Choice():
            fields["options"] = [
                _described(option, spaced_draws(), channels, dtype) for option in step.options
            ]
    kind = next(
        kind for kind in type(step).__mro__ if kind.__module__ in (Resize.__module__, Erase.__module__)
    )
    return {"kind": kind.__name__, **dict(zip(names, size, strict=False)), **fields}
