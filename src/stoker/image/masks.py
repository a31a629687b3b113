"""Moves masks on the kernel, by the same draws as their image.

A resize takes the nearest pixel as Pillow's `NEAREST` does, which keeps a mask centred on its image.
torchvision's default for masks shifts them by half a pixel, and so differs along edges.
"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from stoker.core.keys import Keys
from stoker.image.fused import Fused
from stoker.image.pixels import Array
from stoker.image.primitives import Affine, Choice, Primitive, leaves, rewritten, step_with
from stoker.image.steps import Geometric

#: Takes the place of a step, so that the steps after it keep their draws.
_NOTHING = Choice((), (), 0)


def _fills(stage: Fused, fill: int) -> set[int]:
    return {fill, *(getattr(step, "mask_fill", fill) for step in leaves(stage.steps))}


def holds_fills(stage: Fused, fill: int) -> bool:
    """Whether uint8 holds all that the stage may pad masks with."""
    return all(0 <= each <= 255 for each in _fills(stage, fill))


def moved_masks(masks: Array, stage: Fused, key: Keys, fill: int) -> Array:
    """Moves NHW numbers, N being at least 1, as the stage moves pixels. They are uint8 or int64."""
    if masks.dtype == np.uint8:
        return _moved_bytes(masks, _for_byte(stage, fill, 0), key)
    # Nearest resampling only copies, so wider numbers can go through it a byte at a time.
    planes = np.ascontiguousarray(masks, "<i8")[..., None].view(np.uint8)
    fills = _fills(stage, fill)
    used = 8 if min(masks.min(), *fills) < 0 else max(int(max(masks.max(), *fills)).bit_length() + 7, 8) // 8
    parts = (
        _moved_bytes(planes[..., at], _for_byte(stage, fill, at), key).astype(np.int64) << 8 * at
        for at in range(used)
    )
    return functools.reduce(np.bitwise_or, parts)


def _moved_bytes(planes: Array, nearest: Fused, key: Keys) -> Array:
    [made], declined = nearest.alone.run(
        np.ascontiguousarray(planes),
        key.repeat(len(planes)),
        lambda _, shape, dtype: np.empty((len(planes), *shape), dtype),
    )
    return np.concatenate([nearest.apply(plane[None], key) for plane in planes]) if declined else made[:, 0]


def _for_byte(stage: Fused, fill: int, at: int) -> Fused:
    """Returns the stage that moves byte `at` of each number: by the nearest pixel, and in no other way."""

    def for_mask(step: Any) -> Primitive:
        if not isinstance(step, Geometric | Affine):
            return _NOTHING
        return step_with(
            step, interpolation="nearest", fill=(getattr(step, "mask_fill", fill) >> 8 * at & 255,)
        )

    if (fill, at) not in stage.for_masks:
        decoder = replace(stage.decoder, mode="L")
        stage.for_masks[fill, at] = Fused(decoder, rewritten(stage.steps, for_mask), stage.first_draws)
    return stage.for_masks[fill, at]
