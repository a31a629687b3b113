"""`image.Compose`: the steps of `map_image` as a function of one image."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from PIL import Image

from stoker.core.buffers import BufferPool
from stoker.core.errors import ConfigError, DataError, printable
from stoker.image.counterparts import StepList
from stoker.image.explain import explain_steps
from stoker.image.map_image import MapImage
from stoker.image.pixels import to_tensor
from stoker.table.tensors import is_tensor

#: Only `stoker.Loader` can skip a row, and a `Compose` is usually run by another loader.
_LOADERS_REMEDY = re.compile(', or pass the loader on_error="skip"')
#: What a `Decoder` takes, but for tensors.
_IMAGES = (bytes, bytearray, memoryview, Image.Image, np.ndarray, list, Mapping)
#: A loader frees a batch's images together, and malloc would then return their pages to the system, only to
#: fault them in again for the next batch. This keeps about one batch of them, up to the limit.
_results = BufferPool(0)
_results.most_bytes = 192 << 20


class Compose(StepList):
    """Applies image steps to one image, in any dataset and any loader.

    Call it with a path, a file's bytes or a PIL image. It returns a CHW tensor, or a tuple of them after
    `Views`. A path or bytes is fastest, because then only the crop is decoded. Files are turned upright by
    their EXIF orientation, as in `map_image`, and a PIL image is not. Every image is converted to RGB, a
    grey or RGBA PIL image too.

    Its draws follow torch's generator, so `torch.manual_seed` repeats them and each worker has its own.
    Inside `map_image` it stands for its steps.

    Args:
        steps: Whatever `map_image` takes: steps of `stoker.image`, foreign transforms and functions.
    """

    def __init__(self, steps: Iterable[Any]) -> None:
        self._steps = tuple(steps) if isinstance(steps, Iterable) and not callable(steps) else (steps,)
        try:
            self._for_files, self._for_pixels = MapImage(self._steps), MapImage(self._steps, exif=False)
        except ConfigError as error:
            raise ConfigError(str(error).replace("map_image", "Compose", 1)) from None

    def __call__(self, image: str | os.PathLike[str] | bytes | Image.Image) -> Any:
        place = ""
        if isinstance(image, str | os.PathLike):
            place = f"{printable(os.fsdecode(image))}: "
            with open(image, "rb", buffering=0) as file:
                image = file.read()
        elif not (isinstance(image, _IMAGES) or is_tensor(image)):
            remedy = " For an open file, pass file.read()." if hasattr(image, "read") else ""
            raise DataError(
                f"Compose takes a path, a file's bytes or a PIL image, not {type(image).__name__}.{remedy}"
            )
        try:
            return apply(self._for_pixels if isinstance(image, Image.Image) else self._for_files, image)
        except DataError as error:
            raise DataError(place + _LOADERS_REMEDY.sub("", str(error))) from error.__cause__

    def explain(self) -> str:
        """Returns a line for each step: whether it runs on the kernel and, if not, why."""
        return "\n".join(["Compose:", *explain_steps(self._for_files)])

    def __repr__(self) -> str:
        return f"Compose({list(self._steps)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._steps,)


def draw_key() -> int:
    """Returns a key for Stoker's draws, taken from torch's global generator."""
    # Imported late, as `to_tensor` is, so that importing `stoker.image` does not load torch.
    import torch

    return int(torch.empty((), dtype=torch.int64, device="cpu").random_())


def apply(step: MapImage, image: Any) -> Any:
    """Returns the step's result for one image as a tensor, or raises that image's error."""
    made = step.run_one(image, draw_key() if step.random or step.user_code else 0, _results.empty)
    return tuple(map(to_tensor, made)) if isinstance(made, tuple) else to_tensor(made)
