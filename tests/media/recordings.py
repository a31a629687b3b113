"""Writes small videos and sounds, and decodes them plainly to compare with."""

import io
from fractions import Fraction

import numpy as np
import pytest

av = pytest.importorskip("av")

_OPTIONS = {
    "libx264": {"x264-params": "keyint=12:bframes=3:b-adapt=0:scenecut=0", "preset": "veryfast"},
    "libx265": {"x265-params": "keyint=12:log-level=none:pools=none", "preset": "ultrafast"},
    "libvpx-vp9": {"g": "12", "cpu-used": "8", "auto-alt-ref": "1", "lag-in-frames": "8"},
    "libsvtav1": {"g": "16", "preset": "10", "svtav1-params": "lp=1"},
    "mpeg4": {"g": "12", "bf": "2"},
}


def pictures(count, size=(64, 96)):
    """A texture that drifts, so that no two frames are alike and each is predicted from others."""
    coarse = np.random.default_rng(0).integers(
        0, 256, (size[0] // 4, (size[1] + count) // 4 + 1, 3), np.uint8
    )
    texture = coarse.repeat(4, 0).repeat(4, 1)
    return [np.ascontiguousarray(texture[:, at : at + size[1]]) for at in range(count)]


def write_video(
    path, frames=60, codec="libx264", ticks=None, options=None, prepare=None, muxer=None, rate=30
):
    """`ticks` has each frame's time in frames of the nominal rate. `prepare` may change the stream."""
    frames = pictures(frames) if isinstance(frames, int) else frames
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", container_options=muxer) as container:
        stream = container.add_stream(codec, rate, _OPTIONS.get(codec, {}) | (options or {}))
        (stream.height, stream.width), stream.thread_count = frames[0].shape[:2], 1
        if prepare:
            prepare(stream)
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24" if pixels.ndim == 3 else "gray")
            frame = frame.reformat(format=stream.pix_fmt or "yuv420p", threads=1)
            frame.pts, frame.time_base = int(number if ticks is None else ticks[number]), 1 / Fraction(rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def decoded(path):
    """Returns all frames as TCHW, and their times from the first."""
    with av.open(str(path)) as container:
        container.streams.video[0].thread_count = 1
        frames = list(container.decode(video=0))
        converter = av.video.reformatter.VideoReformatter()
        pixels = [converter.reformat(frame, format="rgb24", threads=1).to_ndarray() for frame in frames]
    times = np.array([frame.time or 0 for frame in frames])
    return np.stack(pixels).transpose(0, 3, 1, 2), times - times[0]


def numbers_of(clip, whole):
    """Returns which frame of the whole each frame of a clip is, and fails for one that is none exactly."""
    numbers = {frame.tobytes(): number for number, frame in enumerate(whole)}
    assert len(numbers) == len(whole)
    return [numbers[np.asarray(frame).tobytes()] for frame in clip]


def noise(seconds, rate=16000, channels=1, seed=0):
    samples = np.random.default_rng(seed).normal(0, 0.1, (round(seconds * rate), channels))
    return samples.astype(np.float32).squeeze()


def encoded(samples, rate=16000, format="WAV", subtype=None):
    out = io.BytesIO()
    pytest.importorskip("soundfile").write(out, samples, rate, subtype, format=format)
    return out.getvalue()


def write_sound(path, samples, rate, codec, options=None, muxer=None):
    """Encodes mono samples with FFmpeg."""
    with av.open(str(path), "w", container_options=muxer) as container:
        stream = container.add_stream(codec, rate, options, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode()])
    return path


def heard(path):
    """Returns all samples of a file's first channel, as FFmpeg decodes them from the start."""
    with av.open(str(path)) as container:
        return np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)])
