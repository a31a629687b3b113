"""Pictures of sounds and videos: a spectrogram, and a strip of frames."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from stoker.audio import LogMel
from stoker.core.errors import ConfigError, DataError
from stoker.core.extras import require_extra
from stoker.graph.chain import Step
from stoker.graph.node import Node
from stoker.image.pixels import Array
from stoker.media.files import kind_of
from stoker.storage import File
from stoker.transforms.names import Rename
from stoker.transforms.recordings import MapRecordings

#: Bytes under these names are meant to be such a file, so if they are not, that is worth showing.
RECORDING_NAMES = ("audio", "video")
_STRIP_FRAMES, _RATE, _MOST_SECONDS = 4, 16000, 30
#: A decoded sound with more rows than this is a spectrogram, and not channels of samples.
_MOST_CHANNELS = 8
#: From silence to the loudest.
_COLOURS = np.array([(0, 0, 4), (80, 18, 123), (182, 54, 121), (251, 136, 97), (252, 253, 191)])


def decoded_kinds(node: Node) -> dict[str, str]:
    """Returns "audio" or "video" for each column that a step has decoded as such, by its last name."""
    kinds: dict[str, str] = {}
    for step in (each.step for each in node.walk() if isinstance(each, Step)):
        if isinstance(step, MapRecordings):
            kinds[step.column.rpartition(".")[2]] = step.kind
        elif isinstance(step, Rename):
            kinds |= {new: kinds[old] for old, new in step.names.items() if old in kinds}
    return kinds


def frames_of(column: str, value: Any, kinds: Mapping[str, str]) -> list[Array] | None:
    """Returns the CHW pictures that stand for a sound or a video, or None for any other value."""
    name = column.rpartition(".")[2]
    if isinstance(value, bytes | File):
        kind = name if name in RECORDING_NAMES else "video" if isinstance(value, File) else kind_of(value)
        if kind is None:
            return None
        try:
            require_extra("show()", kind)
        except ConfigError as error:
            raise DataError(str(error)) from None  # so that the row's other pictures are still drawn
        return _strip(value) if kind == "video" else [_spectrogram(_start_of(value))]
    if not isinstance(value, np.ndarray) or not value.size:
        return None
    if kinds.get(name) == "video" and value.ndim == 4:
        return list(value[np.linspace(0, len(value) - 1, min(len(value), _STRIP_FRAMES)).round().astype(int)])
    if kinds.get(name) == "audio" and value.dtype.kind == "f":
        while value.ndim > 2 or (value.ndim == 2 and len(value) <= _MOST_CHANNELS):
            value = value[0]
        return [_spectrogram(value)]
    return None


def _strip(video: bytes | File) -> list[Array]:
    from stoker.media.clips import Clip, decode_clip

    frames: dict[int, Array] = {}

    def take(places: list[int], pixels: Array) -> None:
        frames.update(dict.fromkeys(places, pixels.transpose(2, 0, 1).copy()))

    decode_clip(video, Clip(_STRIP_FRAMES, place="uniform"), take)
    return [frames[place] for place in range(_STRIP_FRAMES)]


def _start_of(file: bytes | File) -> Array:
    from stoker.media.sounds import open_sound

    with open_sound(file) as sound:
        return sound.resampled(0, min(sound.length_at(_RATE), _MOST_SECONDS * _RATE), _RATE, mono=True)[:, 0]


def _spectrogram(sound: Array) -> Array:
    """Draws samples or mels x frames, with time going right and low tones at the bottom."""
    levels = np.nan_to_num(sound.astype(np.float32), posinf=0, neginf=0)
    if levels.ndim == 1:
        step = LogMel(hop=min(max(len(levels) // 400, 1), 160))
        samples, levels = levels, np.zeros((step.n_mels, max(len(levels) // step.hop, 1)), np.float32)
        step.apply(np.pad(samples, (0, 1)), _RATE, levels)
    levels = np.asarray(Image.fromarray(levels[::-1].copy()).resize((640, 320), Image.Resampling.BILINEAR))
    places = (levels - levels.min()) * ((len(_COLOURS) - 1) / max(float(np.ptp(levels)), 1e-6))
    return np.stack([np.interp(places, range(len(_COLOURS)), each) for each in _COLOURS.T]).astype(np.uint8)
