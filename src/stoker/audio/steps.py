"""Crops and the log-mel spectrogram."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from stoker.core.native import native_module
from stoker.image.arguments import finite_numbers, refusal, whole_number

Floats = NDArray[np.float32]

native = native_module("mel")

#: NumPy transforms so many frames at once, which bounds its memory.
_FRAMES_AT_ONCE = 256


@dataclass(frozen=True)
class SoundCrop:
    """A step that keeps `seconds` of a sound, and adds zeros to the end of a shorter one."""

    seconds: float

    def __post_init__(self) -> None:
        seconds = finite_numbers(self, "seconds", self.seconds)
        if len(seconds) != 1 or seconds[0] <= 0:
            raise refusal(self, "seconds", self.seconds, "a positive number")
        object.__setattr__(self, "seconds", seconds[0])

    def size(self, rate: int) -> int:
        return max(round(self.seconds * rate), 1)

    def start(self, spare: int, draw: float) -> int:
        """Returns how many of the `spare` samples are left out before the crop."""
        raise NotImplementedError


class RandomCrop(SoundCrop):
    """Keeps `seconds` from a random place, which is drawn anew in each epoch. A shorter sound gets zeros."""

    def start(self, spare: int, draw: float) -> int:
        return int(draw * (spare + 1))


class CenterCrop(SoundCrop):
    """Keeps the middle `seconds`. A shorter sound gets zeros at its end."""

    def start(self, spare: int, draw: float) -> int:
        return spare // 2


class Trim(SoundCrop):
    """Keeps the first `seconds`. A shorter sound gets zeros at its end."""

    def start(self, spare: int, draw: float) -> int:
        return 0


@dataclass(frozen=True)
class LogMel:
    """Whisper's log-mel spectrogram, as mels x frames, with a frame for every `hop` samples.

    It takes the power of Hann windows of `n_fft` samples through Slaney's filters. Its logarithm is raised to
    at least 80 dB below the loudest value, and scaled to lie between about -1 and 1.
    """

    n_mels: int = 80
    n_fft: int = 400
    hop: int = 160

    def __post_init__(self) -> None:
        for name, least, most in (("n_mels", 1, 1024), ("n_fft", 2, 1 << 16), ("hop", 1, 1 << 16)):
            object.__setattr__(self, name, whole_number(self, name, getattr(self, name), least, most))

    def apply(self, samples: Floats, rate: int, out: Floats) -> None:
        """Writes the spectrogram of one channel into `out`."""
        if not out.size:
            return
        window, weights = _filters(self.n_mels, self.n_fft, rate)
        if native is None or not native.log_mel(samples, window, self.hop, weights, out):
            _log_mel(samples, window, self.hop, weights, out)


def _log_mel(samples: Floats, window: Floats, hop: int, weights: Floats, out: Floats) -> None:
    """Does what the kernel does. Frames are centred on their samples, and the sound's ends are mirrored."""
    frames = sliding_window_view(np.pad(samples, len(window) // 2, "reflect"), len(window))
    frames = frames[::hop][: out.shape[1]]
    for some in (slice(first, first + _FRAMES_AT_ONCE) for first in range(0, len(frames), _FRAMES_AT_ONCE)):
        spectrum = np.fft.rfft(frames[some] * window.astype(np.float64))
        # A matrix product would start BLAS's threads, which spin on the cores that other rows need.
        out[:, some] = np.einsum(
            "mb,fb->mf", weights, (spectrum.real**2 + spectrum.imag**2).astype(np.float32)
        )
    out[...] = np.log10(np.maximum(out, max(out.max(initial=0) * 1e-8, 1e-10))) / 4 + 1


@functools.lru_cache(16)
def _filters(n_mels: int, n_fft: int, rate: int) -> tuple[Floats, Floats]:
    """Returns the window, and each mel's weights of the frequencies."""
    # Slaney's scale is linear up to 1,000 Hz, which is 15 mels, and logarithmic above.
    step, top = np.log(6.4) / 27, rate / 2
    mels = np.linspace(0, 15 + np.log(top / 1000) / step if top > 1000 else top * 0.015, n_mels + 2)
    edges = np.where(mels > 15, 1000 * np.exp(step * (mels - 15)), mels / 0.015)[:, None]
    low, peak, high, hertz = edges[:-2], edges[1:-1], edges[2:], np.fft.rfftfreq(n_fft, 1 / rate)
    triangles = np.maximum(np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)), 0)
    return np.hanning(n_fft + 1)[:-1].astype(np.float32), (triangles * 2 / (high - low)).astype(np.float32)
