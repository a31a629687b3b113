"""Takes one image through stages, handing it back and forth between built-in and foreign steps."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from stoker.core.errors import ConfigError
from stoker.core.keys import Keys, uniform
from stoker.image.counterparts import Needs, is_processor
from stoker.image.decode import as_levels
from stoker.image.effects import moved
from stoker.image.fused import Fused
from stoker.image.geometry import Patch, Resample, Retouch, Size, Warp
from stoker.image.labels import Labels, SizeChange
from stoker.image.pixels import Array, channels_first, from_pil, to_pil, to_tensor
from stoker.image.primitives import moves_pixels
from stoker.image.stages import Stage, moves_labels, name_of
from stoker.table.columns import BFLOAT16
from stoker.table.tensors import from_tensor, is_tensor

#: The wall and CPU time spent in each foreign function, by name.
Seconds = dict[str, tuple[float, float]]


@dataclass
class Row:
    """One image on its way through the stages, and the labels that follow it."""

    #: Names the `map_image` in errors.
    name: str
    #: How many channels to expect of an array whose axes could be in either order.
    channels: int
    key: Keys
    seconds: Seconds
    #: CHW pixels, or whatever a foreign step returned.
    value: Any = None
    #: What the pixels stand for: "pil", "tensor" or "tv_image". None if `value` is a foreign step's.
    form: str | None = None
    labels: Labels | None = None
    #: How the functions are known to change the image's size, if its labels can follow that.
    size_change: SizeChange | None = None

    def take(self, pixels: Array, form: str | None) -> None:
        """Goes on with the result of built-in steps. Floats are always a tensor."""
        self.value = pixels
        self.form = "tensor" if form in (None, "pil") and pixels.dtype != np.uint8 else form or "pil"

    def run(self, stages: Sequence[Stage]) -> None:
        for stage in stages:
            if any(uniform(self.key, 1, first)[0, 0] >= chance for first, chance in stage.gates):
                continue
            if self.labels and moves_labels(stage) and (size := self._size()) != self.labels.size:
                if not self.size_change:
                    raise self._size_error()
                self.labels.catch_up(
                    size, self.size_change, stage if isinstance(stage, Fused) else None, self.key
                )
            if isinstance(stage, Fused):
                self._apply(stage)
                if self.labels:
                    self.labels.follow(stage, self.key)
            elif stage.albumentations:
                pixels = self.value if self.form else self._as_pixels()
                with self._timing(stage.function):
                    self.take(*stage.albumentations(pixels, self.labels, self.key))
            else:
                self._call(stage.function)
        if self.labels and self._size() != self.labels.size:
            raise self._size_error()

    def _size_error(self) -> ConfigError:
        return ConfigError(
            f"{self.name}: a function changed the image's size, which its masks, boxes and key points cannot "
            "follow. Resize and crop with the steps of stoker.image."
        )

    def _size(self) -> Size:
        shape = self.value.size[::-1] if isinstance(self.value, Image.Image) else self.result().shape
        return shape[-2], shape[-1]

    @contextlib.contextmanager
    def _timing(self, function: Any) -> Iterator[None]:
        wall, cpu = self.seconds.get(name := name_of(function), (0.0, 0.0))
        wall, cpu = wall - time.perf_counter(), cpu - time.thread_time()
        yield
        self.seconds[name] = (wall + time.perf_counter(), cpu + time.thread_time())

    def result(self) -> Array:
        """Returns CHW pixels, or a foreign step's tensor of any shape, such as stacked crops."""
        if self.form:
            return self.value
        return from_tensor(self.value) if is_tensor(self.value) else self._as_pixels()

    def _call(self, function: Callable[[Any], Any]) -> None:
        value = self.value
        if self.form:
            value = to_pil(value) if self.form == "pil" else to_tensor(value)
        if self.form == "tv_image":
            from torchvision import tv_tensors

            value = value.as_subclass(tv_tensors.Image)
        with self._timing(function):
            self.value, self.form = function(value), None
        # A processor returns a batch of one. With any other field it is refused, so that none is lost.
        if is_processor(function) and list(self.value) == ["pixel_values"]:
            self.value = self.value["pixel_values"][0]

    def _apply(self, stage: Fused) -> None:
        if stage.parts and not stage.steps and not stage.form and not stage.conversion and not self.form:
            return  # only ToPureTensor
        pixels, form = self._known()
        if pixels is not None and _meets(pixels, form, stage.needs):
            stays = form == "tv_image" and stage.form == "tensor" and stage.conversion
            self.take(stage.apply(pixels, self.key), form if stays else stage.form or form)
        elif stage.parts:
            for part in stage.parts:
                self._apply(part)
        elif stage.original and not (self.labels and moves_pixels(stage.steps)):
            self._call(stage.original.get())
        elif pixels is not None:
            self.take(stage.apply(pixels, self.key), stage.form or form)
        elif stage.conversion:
            self._convert(stage)
        elif stage.steps:
            self._move(stage)

    def _known(self) -> tuple[Array | None, str | None]:
        """Returns the value's pixels and form, if built-in steps know what its channels mean."""
        value = self.value
        if self.form:
            return value, self.form
        if isinstance(value, Image.Image):
            return (from_pil(value) if value.mode in ("L", "LA", "RGB", "RGBA") else None), "pil"
        if isinstance(value, np.ndarray) and value.ndim in (2, 3):
            return as_levels(channels_first(value, self.channels)), "pil"
        if is_tensor(value) and value.ndim == 3:
            pixels = from_tensor(value)
            tv_image = getattr(sys.modules.get("torchvision.tv_tensors"), "Image", ())
            if pixels.dtype.kind == "f" or pixels.dtype == BFLOAT16 or _meets(pixels, None, Needs.LEVELS):
                return pixels, "tv_image" if isinstance(value, tv_image) else "tensor"
        return None, None

    def _as_pixels(self) -> Array:
        value = self.value
        if isinstance(value, Image.Image):
            return from_pil(value)
        if is_tensor(value) or isinstance(value, np.ndarray):
            array = from_tensor(value) if is_tensor(value) else value
            return array if is_tensor(value) and array.ndim >= 3 else channels_first(array, self.channels)
        raise ConfigError(
            f"{self.name}: a step returned {type(value).__name__}. It must return a PIL image, a tensor or "
            "an array. For anything else, or to drop rows, use map()."
        )

    def _convert(self, part: Fused) -> None:
        """Applies `ToFloat` or `Normalize` to any image, or to a stack of them."""
        pixels = as_levels(self._as_pixels())
        images = [part.apply(image, self.key) for image in pixels.reshape(-1, *pixels.shape[-3:])]
        self.value = to_tensor(np.stack(images).reshape(pixels.shape))

    def _move(self, part: Fused) -> None:
        """Applies a geometric step to each channel alike, and keeps the image's mode or the tensor's type."""
        value, picture = self.value, isinstance(self.value, Image.Image)
        pixels = np.atleast_3d(np.asarray(value)).transpose(2, 0, 1) if picture else self._as_pixels()
        moves, _ = part.moves((pixels.shape[-2], pixels.shape[-1]), int(self.key[0]))
        if any(isinstance(move, Retouch | Patch) for move in moves):
            what = (
                f"a PIL image of mode {value.mode}" if picture else f"{pixels.dtype} of shape {pixels.shape}"
            )
            raise ConfigError(
                f"{self.name}: a step returned {what}, but the built-in step after it needs a grey or RGB "
                "image. Return one, or put the built-in step first."
            )
        if picture and value.mode in ("P", "1"):
            moves = [
                replace(m, interpolation="nearest") if isinstance(m, Resample | Warp) else m for m in moves
            ]
        planes = pixels.reshape(-1, 1, *pixels.shape[-2:])
        result = np.concatenate([moved(plane, moves, part.decoder.max_pixels) for plane in planes])
        if not picture:
            self.value = to_tensor(result.reshape(*pixels.shape[:-2], *result.shape[1:]))
        elif value.mode == "1":
            self.value = Image.fromarray(result[0])
        else:
            self.value = Image.frombytes(value.mode, result.shape[:0:-1], result.transpose(1, 2, 0).tobytes())
            if value.mode == "P":
                self.value.putpalette(value.getpalette())


def _meets(pixels: Array, form: str | None, needs: Needs) -> bool:
    levels = pixels.dtype == np.uint8 and len(pixels) in (1, 3)
    return needs == Needs.PIXELS or (levels and (needs == Needs.LEVELS or form == "pil"))
