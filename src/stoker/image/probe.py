"""Tries an unknown step on a test pattern, to see whether it moves pixels away from their labels.

A rare move, or one of a pixel or two, can escape the trial, and so does a function that fails on the pattern.
"""

from __future__ import annotations

import contextlib
import functools
import time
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
#: A slow function gets fewer tries, since the user is waiting.
_SECONDS = 5.0
#: A function that changes the size may do so only to large images, or crop only odd ones.
_OTHER_SIZES = ((191, 127), (2048, 2560))
#: A function that pads to a square must also be seen with an odd number of rows or columns to add.
_PADDED_SIZES = ((191, 128), (128, 191), *_OTHER_SIZES)
#: About the side of the pattern's blots, which must outlast a blur.
_BLOT = 12
#: A pattern whose sides are longer than this is an enlargement of the usual one.
_LARGEST = 1024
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


def moves_pattern(
    function: Function, form: str | None, channels: int, *, if_unseeded: bool = False, lenient: bool = False
) -> bool | None:
    """Whether the function was seen to move pixels, other than by resizing. None if it fails on the pattern.

    `form` is what it will be given, if that is known. With `if_unseeded`, a move counts only if it differs
    between two calls that start from the same state of the global generators and of `stoker.rng()`. With
    `lenient`, it counts only if it leads further than the function blurs.
    """
    forms: tuple[Form, ...] = {None: (to_pil, _floats, to_tensor, _array), "pil": (to_pil,)}.get(
        form, (_floats, to_tensor)
    )
    moves = None
    for each in forms:
        with contextlib.suppress(Exception):
            result = functools.partial(_result, function, each, channels)
            moves = any(_trials(result, unseeded=if_unseeded, lenient=lenient))
            if moves or form is not None:
                break
    return moves


def only_resizes(function: Function, channels: int) -> bool:
    """Whether a function of a PIL image was seen to change sizes, and each time to keep the whole picture."""
    result, seen = functools.partial(_result, function, to_pil, channels), False
    with contextlib.suppress(Exception):
        for size, seed in (*((_SIZE, seed) for seed in _seeds()), *((size, 0) for size in _OTHER_SIZES)):
            if (made := result(size, seed)).shape[-2:] != size:
                if _is_displaced(made, size):
                    return False
                seen = True
        return seen
    return False


def only_pads(function: Function, channels: int) -> bool:
    """Whether a function of a PIL image was seen to add a border, and each time an even one."""
    result, seen = functools.partial(_result, function, to_pil, channels), False
    with contextlib.suppress(Exception):
        for size, seed in (*((_SIZE, seed) for seed in _seeds()), *((size, 0) for size in _PADDED_SIZES)):
            made = result(size, seed)
            top, left = ((after - before) // 2 for after, before in zip(made.shape[-2:], size, strict=True))
            middle = made[:, top : top + size[0], left : left + size[1]]
            if min(top, left) < 0 or not np.array_equal(middle, _pattern(size)[:channels]):
                return False
            seen |= made.shape[-2:] != size
        return seen
    return False


def _seeds() -> Iterator[int]:
    deadline = time.monotonic() + _SECONDS
    return (seed for seed in range(_TRIES) if not seed or time.monotonic() < deadline)


def _result(function: Function, form: Form, channels: int, size: Size, seed: int) -> Array:
    given = form(_pattern(size)[:channels].copy())
    with seeded(key := derive(seed)), RowScope(Context(np.zeros(1, np.int64), key)):
        made = function(given)
    if isinstance(made, Image.Image):
        return from_pil(made)
    return from_tensor(made) if is_tensor(made) else channels_first(made, channels)


def _trials(result: Callable[[Size, int], Array], *, unseeded: bool, lenient: bool) -> Iterator[bool]:
    # A step that crops to the size that the images already have is harmless, and is tried at that size.
    last = result(_SIZE, 0)
    size = (last.shape[-2], last.shape[-1]) if _is_displaced(last, _SIZE) or unseeded else _SIZE
    for seed in _seeds():
        made = result(size, seed)
        if unseeded and np.array_equal(made, result(size, seed)):
            continue
        if not seed or unseeded or not np.array_equal(made, last):
            yield (unseeded and made.shape[-2:] != size) or _is_displaced(made, size, lenient=lenient)
        last = made


@functools.lru_cache(4)
def _pattern(size: Size) -> Array:
    """Irregular blots of two colours, which stay apart under any usual change of colour."""
    if min(size) > _LARGEST:
        return _resized(_pattern(_judged_at(size)), size, Image.Resampling.NEAREST)
    # Blots on a lattice would match their mirror image too well.
    frequencies = np.hypot(np.fft.fftfreq(size[0])[:, None], np.fft.rfftfreq(size[1]))
    noise = np.fft.rfft2(np.random.default_rng(0).standard_normal(size))
    blots = np.fft.irfft2(noise * np.exp(-((frequencies * _BLOT) ** 2)), size) > 0
    dark, light = np.array([[20, 50, 80, 255], [170, 150, 140, 255]], np.uint8)[..., None, None]
    return np.where(blots, light, dark)


def _judged_at(size: Size) -> Size:
    return _SIZE if min(size) > _LARGEST else size


def _resized(planes: Array, size: Size, how: Image.Resampling = Image.Resampling.BILINEAR) -> Array:
    return np.stack([np.asarray(Image.fromarray(plane).resize(size[::-1], how)) for plane in planes])


def _is_displaced(made: Array, size: Size, *, lenient: bool = False) -> bool:
    """Whether pixels that were made of the pattern of that size show it elsewhere, or nowhere."""
    planes = np.nan_to_num(widened(made)).astype(np.float32).reshape(-1, *made.shape[-2:])
    planes, size = planes[[planes.std((1, 2)).argmax()]], _judged_at(size)
    [ours], theirs = _resized(planes, size), _pattern(size)[0].astype(np.float32)
    if min(size) < 2 * _BLOT or ours.min() == ours.max():
        return False
    smear = _smear(ours, theirs) if made.shape[-2:] == size else 1
    if smear > 1 and not lenient:
        # A lopsided blur, such as that of motion, shifts all of the pattern alike.
        near = np.arange(-smear, smear + 1)
        shift = divmod(_by_shift(ours, theirs)[np.ix_(near, near)].argmax(), len(near))
        theirs = np.roll(theirs, tuple(near[list(shift)]), (0, 1))
    match = functools.partial(_match, reach=smear if lenient else 1)
    here, best = match(ours, theirs)
    is_noise = np.diff(ours).std() > ours.std()
    if here < _MATCH * best and not is_noise:
        # A step that finds edges keeps nothing else.
        here, best = match(ours, np.hypot(*np.gradient(theirs)))
        return here < _MATCH * best
    # A slight turn or zoom leaves the middle in place, and shifts each corner another way.
    matches = map(match, _cells(ours), _cells(theirs))
    return sum(here < _MATCH * best and best > _SURE for here, best in matches) > 2


def _smear(ours: Array, theirs: Array) -> int:
    """Returns over how many pixels the pattern's edges have been blurred."""

    def sharpness(plane: Array, axis: int) -> float:
        return float(np.square(np.diff(plane, axis=axis)).mean() / np.ptp(plane) ** 2) + 1e-9

    return int(np.clip(max(sharpness(theirs, axis) / sharpness(ours, axis) for axis in (0, 1)), 1, _BLOT))


def _match(ours: Array, theirs: Array, reach: int) -> tuple[float, float]:
    """Returns how well two planes correlate within `reach` pixels of their places, and at the best shift."""
    by_shift = _by_shift(ours, theirs)
    near = (np.arange(-reach, reach + 1) % side for side in ours.shape)
    return by_shift[np.ix_(*near)].max(), by_shift.max()


def _by_shift(ours: Array, theirs: Array) -> Array:
    a, b = (np.fft.rfft2((plane - plane.mean()) / (plane.std() or 1)) for plane in (ours, theirs))
    return np.abs(np.fft.irfft2(a * b.conj(), ours.shape)) / ours.size


def _cells(plane: Array) -> list[Array]:
    return [part for band in np.array_split(plane, 3) for part in np.array_split(band, 3, axis=1)]
