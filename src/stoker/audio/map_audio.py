"""The transform behind `Dataset.map_audio`."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from stoker.audio.steps import Floats, LogMel, RandomCrop, SoundCrop
from stoker.core.errors import ConfigError, DataError, printable
from stoker.core.keys import KeyParts, key_parts, keys_for, uniform
from stoker.image.stages import name_of
from stoker.media.sounds import MOST_VALUES, Sound, open_sound
from stoker.protocols.transform import Context
from stoker.table.values import as_array
from stoker.transforms.recordings import MapRecordings, Place

_HIGHEST_RATE = 1_000_000
#: A segment may end this far past its recording, since manifests round and count codecs' padding.
_OVERRUN_SECONDS = 0.5


class MapAudio(MapRecordings):
    kind = "audio"
    rate: int
    mono: bool

    def __init__(
        self,
        steps: Sequence[Any],
        column: str = "audio",
        sample_rate: int = 16000,
        *,
        mono: bool = True,
        start: str | None = None,
        duration: str | None = None,
    ) -> None:
        self.steps = tuple(
            one for step in steps for one in (step if isinstance(step, list | tuple) else [step])
        )
        name = f"map_audio({', '.join(map(name_of, self.steps))})"
        super().__init__(name, column, start=start, duration=duration)
        if not isinstance(sample_rate, Integral) or not 1 < sample_rate <= _HIGHEST_RATE:
            raise ConfigError(
                f"{name}: sample_rate must be a whole number such as 16000, not {sample_rate!r}."
            )
        self.rate, self.mono = int(sample_rate), bool(mono)
        for number, step in enumerate(self.steps):
            self._check(step, self.steps[:number])
        self.user_code = any(map(callable, self.steps))
        self.random = any(isinstance(step, RandomCrop) for step in self.steps)
        self.alike = any(isinstance(step, SoundCrop) for step in self.steps)

    def _check(self, step: Any, before: Sequence[Any]) -> None:
        if isinstance(step, SoundCrop | LogMel):
            if any(isinstance(one, LogMel) for one in before):
                raise ConfigError(f"{self.name}: {name_of(step)} works on samples. Put it before LogMel.")
            if isinstance(step, SoundCrop) and step.size(self.rate) > MOST_VALUES:
                raise ConfigError(f"{self.name}: {step.seconds:g} seconds are over 1 GiB. Are they samples?")
        elif isinstance(step, type):
            raise ConfigError(
                f"map_audio: {name_of(step)} is a class. Pass an instance: {name_of(step)}(...)."
            )
        elif not callable(step) or type(step).__module__.startswith("stoker."):
            hint = f' To name the column, pass column="{printable(step)}".' if isinstance(step, str) else ""
            raise ConfigError(
                f"map_audio: a step is one of stoker.audio's or a function of an array, not "
                f"{printable(repr(step))}.{hint}"
            )

    def decode(self, value: Any, times: dict[str, float], context: Context, row: int, place: Place) -> None:
        draws = uniform(keys_for(context.key, context.ids[row : row + 1]), len(self.steps))[0].tolist()
        steps = list(zip(self.steps, draws, strict=True))
        with self._opened(value) as sound:
            start, stop = self._segment(sound, times)
            size = stop - start
            # Only what a first crop keeps is decoded.
            if steps and isinstance(steps[0][0], SoundCrop):
                crop, draw = steps.pop(0)
                size = crop.size(self.rate)
                start += crop.start(max(stop - start - size, 0), draw)
            samples = sound.resampled(start, min(stop, start + size), self.rate, mono=self.mono).T
        samples = _padded(samples[0] if self.mono else samples, size)
        for number, (step, draw) in enumerate(steps, 1):
            if isinstance(step, SoundCrop):
                size = step.size(self.rate)
                samples = _padded(samples[..., step.start(max(samples.shape[-1] - size, 0), draw) :], size)
            elif isinstance(step, LogMel):
                shape = (*samples.shape[:-1], step.n_mels, samples.shape[-1] // step.hop)
                out = (place if number == len(steps) else np.empty)(shape, np.float32)
                for channel in np.ndindex(samples.shape[:-1]):
                    step.apply(samples[channel].astype(np.float32, copy=False), self.rate, out[channel])
                if number == len(steps):
                    return
                samples = out
            else:
                samples = self._returned(step, step(np.require(samples, requirements=["C", "W"])))
        place(samples.shape, samples.dtype)[...] = samples

    def _opened(self, value: Any) -> contextlib.AbstractContextManager[Sound]:
        """Besides files, it takes what Hugging Face decodes them to: an array with its channels first."""
        if isinstance(value, Mapping) and value.get("array") is not None and value.get("sampling_rate"):
            samples = np.atleast_2d(np.array(value["array"], np.float32)).T
            return contextlib.nullcontext(Sound.of(samples, int(value["sampling_rate"])))
        return open_sound(self.file_in(value))

    def _segment(self, sound: Sound, times: dict[str, float]) -> tuple[int, int]:
        length, start = sound.length_at(self.rate), round(times.get("start", 0) * self.rate)
        stop = start + round(times["duration"] * self.rate) if "duration" in times else length
        if start >= min(stop, length) or stop > length + _OVERRUN_SECONDS * self.rate:
            raise DataError(
                f"the segment from {start / self.rate:g} to {stop / self.rate:g} seconds is empty, or not "
                f"within the recording's {length / self.rate:g}. Mend the row."
            )
        return start, min(stop, length)

    def _returned(self, step: Any, result: Any) -> Any:
        if not isinstance(array := as_array(result), np.ndarray) or not array.ndim:
            raise ConfigError(
                f"{self.name}: {name_of(step)} returned {type(result).__name__}. It must return an array or "
                "a tensor. For anything else, or to drop rows, use map()."
            )
        return array.astype(np.float32) if array.dtype == np.float64 else array

    def key_parts(self) -> KeyParts:
        return key_parts("MapAudio", self, "column", "steps", "rate", "mono", "times")


def _padded(samples: Floats, size: int) -> Floats:
    """Returns the first `size` samples, with zeros for those that are missing."""
    if samples.shape[-1] >= size:
        return samples[..., :size]
    padded = np.zeros((*samples.shape[:-1], size), samples.dtype)
    padded[..., : samples.shape[-1]] = samples
    return padded
