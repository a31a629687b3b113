"""The transform behind `Dataset.map_video`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from stoker.core.errors import ConfigError, DataError, quoted
from stoker.core.keys import KeyParts, derive, keys_for, uniform
from stoker.image.map_image import MapImage
from stoker.image.pixels import Array
from stoker.media.clips import Clip, decode_clip
from stoker.protocols.transform import Context
from stoker.transforms.recordings import MapRecordings, Place

_PLACES = ("random", "center", "uniform")
_MOST_FRAMES = 100_000
#: Frames go to the steps once they take this much, since each call costs some time under the GIL.
_MOST_WAITING_BYTES = 8 << 20


class MapVideo(MapRecordings):
    kind = "video"

    def __init__(
        self,
        steps: Sequence[Any],
        column: str = "video",
        frames: int = 16,
        stride: int = 1,
        fps: float | None = None,
        clip: str = "random",
        start: str | None = None,
    ) -> None:
        try:
            #: Applies the steps to each frame, as a row of its own with the clip's draws.
            self.images = MapImage(steps, column if isinstance(column, str) else "video")
        except ConfigError as error:
            raise ConfigError(str(error).replace("map_image", "map_video")) from None
        self.images.name = self.images.name.replace("map_image", "map_video", 1)
        super().__init__(self.images.name, column, start=start)
        self._check(frames, stride, fps, clip, start)
        self.clip = Clip(int(frames), int(stride), None if fps is None else float(fps), clip)
        self.user_code = self.images.user_code
        self.random = self.images.random or (clip == "random" and start is None)

    def _check(self, frames: Any, stride: Any, fps: Any, clip: Any, start: Any) -> None:
        for name, value in (("frames", frames), ("stride", stride)):
            if not isinstance(value, Integral) or not 1 <= int(value) <= _MOST_FRAMES:
                raise ConfigError(
                    f"{self.name}: {name} must be a whole number from 1 to {_MOST_FRAMES:,}, not {value!r}."
                )
        if fps is not None and not (isinstance(fps, Real) and 0 < float(fps) < math.inf):
            raise ConfigError(f"{self.name}: fps must be a positive number or None, not {fps!r}.")
        if not isinstance(clip, str) or clip not in _PLACES:
            raise ConfigError(f"{self.name}: clip must be one of {quoted(_PLACES)}, not {clip!r}.")
        if clip == "uniform" and (stride != 1 or fps is not None):
            raise ConfigError(f'{self.name}: clip="uniform" spaces the frames. Leave out stride and fps.')
        if clip != "random" and start is not None:
            raise ConfigError(f"{self.name}: start and clip both say where the clip lies. Leave one out.")
        if self.images.bucket:
            raise ConfigError(f"{self.name}: AspectBuckets is for images. Use a resize and a crop.")
        if self.images.views:
            raise ConfigError(f"{self.name}: Views is for images. Join several map_video with stoker.zip.")

    def decode(self, value: Any, times: dict[str, float], context: Context, row: int, place: Place) -> None:
        maker = _ClipMaker(self, context, row, place)
        draw = uniform(keys_for(derive(context.key, "clip"), context.ids[row : row + 1]), 1)[0, 0]
        start = times.get("start", 0.0) if self.times else None
        decode_clip(self.file_in(value), self.clip, maker.take, float(draw), start)
        maker.flush()

    def key_parts(self) -> KeyParts:
        settings = {"column": self.column, "clip": vars(self.clip), "times": self.times}
        return "MapVideo", {**settings, "images": self.images}


class _ClipMaker:
    """Applies the steps to one row's frames, a few at a time, so that few are held at their full size."""

    def __init__(self, step: MapVideo, context: Context, row: int, place: Place) -> None:
        self._step, self._context, self._row, self._place = step, context, row, place
        self._waiting: list[tuple[list[int], Array]] = []
        self._clip: Array | None = None

    def take(self, places: list[int], pixels: Array) -> None:
        self._waiting.append((places, pixels.transpose(2, 0, 1)))
        if len(self._waiting) * pixels.nbytes >= _MOST_WAITING_BYTES:
            self.flush()

    def flush(self) -> None:
        if not self._waiting:
            return
        (places, frames), self._waiting = zip(*self._waiting, strict=True), []
        first, count = places[0][0], len(places)
        is_run = list(places) == [[at] for at in range(first, first + count)]

        def allocate(name: str, rows: int, shape: tuple[int, ...], dtype: Any) -> Array:
            clip = self._clip_of(shape, dtype)
            return clip[first : first + count] if is_run else np.empty((count, *shape), dtype)

        # Each frame is a row with the clip's own id, and so with the same draws.
        ids = self._context.ids[[self._row] * count]
        context = replace(
            self._context, ids=ids, allocator=allocate, on_row=self._on_frame, formats={}, lost={}
        )
        made: Any = self._step.images({self._step.column: list(frames)}, context)[self._step.column]
        if context.lost:
            raise next(filter(None, context.lost.values()))
        if isinstance(made, list) or not np.may_share_memory(made, self._clip_of(made.shape[1:], made.dtype)):
            for own, frame in zip(places, made, strict=True):
                self._clip_of(frame.shape, frame.dtype)[own] = frame

    def _on_frame(self, *frame: object) -> None:
        """A worker seeds the global generators whenever it is told the row."""
        if self._context.on_row:
            self._context.on_row(self._context, self._row)

    def _clip_of(self, shape: tuple[int, ...], dtype: Any) -> Array:
        if self._clip is None:
            self._clip = self._place((self._step.clip.frames, *shape), dtype)
        if (self._clip.shape[1:], self._clip.dtype) != (shape, dtype):
            raise DataError(
                "the frames of its clip came out in different sizes. End the steps with a resize."
            )
        return self._clip
