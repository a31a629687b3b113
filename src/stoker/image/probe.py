"""Tries an unknown step on a test pattern, to see whether it moves pixels away from their labels."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from PIL import Image

from stoker.core.draws import seeded
from stoker.core.keys import derive
from stoker.core.rng import RowScope
from stoker.image.conversion import widened
from stoker.image.geometry import Size
from stoker.image.pixels import Array, channels_first, from_pil, to_pil, to_tensor
from stoker.protocols.transform import Context
from stoker.table.tensors import from_tensor, is_tensor

_SIZE = (128, 160)
#: A step that moves one image in ten is caught 999 times in 1,000.
_TRIES = 64
#: About the side of the pattern's blots, which must outlast a blur.
_BLOT = 12
#: The pattern has moved if it matches less in its place than this share of its best match anywhere.
_MATCH = 0.9
#: A ninth of the pattern does not correlate this well by chance.
_SURE = 0.6

Function = Callable[[Any], Any]
#: Turns CHW levels into what a function is given.
Form = Callable[[Array], Any]


def _floats(levels: Array) -> Any:
    return to_tensor(levels / np.float32(255))


def _array(levels: Array) -> Array:
    return np.ascontiguousarray(levels.transpose(1, 2, 0))


def moves_pattern(function: Function, form: str | None, channels: int, *, if_unseeded: bool = False) -> bool:
    """Whether the function was seen to move pixels. One that fails on the pattern is given the benefit.

    `form` is what it will be given, if that is known. With `if_unseeded`, a move counts only if it differs
    between two calls that start from the same state of the global generators and of `stoker.rng()`.
    """
    forms: tuple[Form, ...] = {None: (to_pil, _floats, to_tensor, _array), "pil": (to_pil,)}.get(
        form, (_floats, to_tensor)
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for each in forms:
            with contextlib.suppress(Exception):
                if any(_trials(function, each, channels, if_unseeded=if_unseeded)):
                    return True
                if form is not None:
                    break
    return False


def _trials(function: Function, form: Form, channels: int, *, if_unseeded: bool) -> Iterator[bool]:
    def result(size: Size, seed: int) -> Array:
        given = form(_pattern(size)[:channels].copy())
        with seeded(key := derive(seed)), RowScope(Context(np.zeros(1, np.int64), key)):
            made = function(given)
        if isinstance(made, Image.Image):
            return from_pil(made)
        return from_tensor(made) if is_tensor(made) else channels_first(made, channels)

    # A step that resizes to the size that the images already have is tried at that size.
    last = result(_SIZE, 0)
    size = last.shape[-2], last.shape[-1]
    for seed in range(_TRIES):
        made = result(size, seed)
        if if_unseeded and np.array_equal(made, result(size, seed)):
            continue
        if not seed or if_unseeded or not np.array_equal(made, last):
            yield made.shape[-2:] != size or _is_displaced(made.reshape(-1, *size), size)
        last = made


@functools.lru_cache(4)
def _pattern(size: Size) -> Array:
    """Irregular blots of two colours, which stay apart under any usual change of colour."""
    # Blots on a lattice would match their mirror image too well.
    frequencies = np.hypot(np.fft.fftfreq(size[0])[:, None], np.fft.rfftfreq(size[1]))
    noise = np.fft.rfft2(np.random.default_rng(0).standard_normal(size))
    blots = np.fft.irfft2(noise * np.exp(-((frequencies * _BLOT) ** 2)), size) > 0
    dark, light = np.array([[20, 50, 80, 255], [170, 150, 140, 255]], np.uint8)[..., None, None]
    return np.where(blots, light, dark)


def _is_displaced(made: Array, size: Size) -> bool:
    """Whether CHW pixels that were made of the pattern show it elsewhere, or nowhere."""
    planes = np.nan_to_num(widened(made))
    ours, theirs = planes[planes.std((1, 2)).argmax()], widened(_pattern(size)[0])
    if min(size) < 2 * _BLOT or ours.min() == ours.max():
        return False
    here, best = _match(ours, theirs)
    is_noise = np.diff(ours).std() > ours.std()
    if here < _MATCH * best and not is_noise:
        # A step that finds edges keeps nothing else.
        here, best = _match(ours, np.hypot(*np.gradient(theirs)))
        return here < _MATCH * best
    # A slight turn or zoom leaves the middle in place, and shifts each corner another way.
    matches = map(_match, _cells(ours), _cells(theirs))
    return sum(here < _MATCH * best and best > _SURE for here, best in matches) > 2


def _match(ours: Array, theirs: Array) -> tuple[float, float]:
    """Returns how well two planes correlate within a pixel of their places, and at the best of all shifts."""
    a, b = (np.fft.rfft2((plane - plane.mean()) / (plane.std() or 1)) for plane in (ours, theirs))
    by_shift = np.abs(np.fft.irfft2(a * b.conj(), ours.shape)) / ours.size
    return by_shift[np.ix_([-1, 0, 1], [-1, 0, 1])].max(), by_shift.max()


def _cells(plane: Array) -> list[Array]:
    return [part for band in np.array_split(plane, 3) for part in np.array_split(band, 3, axis=1)]
