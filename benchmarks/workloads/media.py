"""Clips of videos, and spectrograms of speech, against the usual torch `Dataset` that decodes them."""

from __future__ import annotations

import random
import shutil
from fractions import Fraction
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.data.folder import made
from benchmarks.harness.agreement import alike, as_array
from benchmarks.harness.workload import Batch, Check, Contender, Data, Settings, Target, Workload, peer
from benchmarks.workloads.photo_jobs import stoker_steps, tensor_transform, torch_loader

FRAMES, STRIDE, CLIP_BATCH = 16, 4, 4
SPAN = (FRAMES - 1) * STRIDE + 1
RATE, SECONDS, SPEECH_BATCH = 16000, 10, 16
#: Files are dealt into so many class folders, which tell the harness what to compare.
_CLASSES = 12


def _folder(kind: str, settings: Settings) -> Data:
    given, pattern, rows = {
        "videos": (settings.videos, "*.mp4", settings.rows(120, 24)),
        "FLAC files": (settings.speech, "*.flac", settings.rows(1200, 96)),
    }[kind]
    originals = sorted(given.rglob(pattern))[:_CLASSES] if given else []
    label = f"{rows:,} {kind}, from {len(originals)} real ones" if originals else f"{rows:,} generated {kind}"
    return Data(
        made(settings, pattern[2:], _write, originals, pattern[1:], rows) / "all", rows, label, settings.cores
    )


def _write(folder: Path, originals: list[Path], suffix: str, rows: int) -> None:
    """Each class holds copies of one file."""
    if not originals:
        originals = [folder / f"{seed}{suffix}" for seed in range(3)]
        for seed, path in enumerate(originals):
            (_generate_video if suffix == ".mp4" else _generate_speech)(path, np.random.default_rng(seed))
    for row in range(rows):
        label = row % _CLASSES
        (own := folder / "all" / f"kind {chr(ord('a') + label)}").mkdir(parents=True, exist_ok=True)
        shutil.copyfile(originals[label % len(originals)], own / f"{row}{suffix}")


def _generate_video(path: Path, rng: np.random.Generator) -> None:
    """Ten seconds of a pan across blotches, at 456 x 256, encoded with x264's defaults."""
    import av
    from PIL import Image

    blotches = (rng.random((32, 96, 3)) * rng.uniform(60, 255, 3)).astype(np.uint8)
    scene = np.asarray(Image.fromarray(blotches).resize((768, 256), Image.Resampling.BICUBIC))
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 30, width=456, height=256)
        for number in range(300):
            frame = av.VideoFrame.from_ndarray(scene[:, number : number + 456].copy(), "rgb24")
            frame.pts, frame.time_base = number, Fraction(1, 30)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def _generate_speech(path: Path, rng: np.random.Generator) -> None:
    """Twelve seconds of coloured noise that swells and fades."""
    import soundfile

    hiss = np.convolve(
        rng.normal(0, rng.uniform(0.001, 0.03), 12 * RATE), np.hanning(rng.integers(4, 16)), "same"
    )
    soundfile.write(path, hiss * (1.1 + np.sin(np.arange(len(hiss)) / 900)), RATE)


class Files:
    """The files of class folders, each decoded by a function of its path."""

    def __init__(self, data: Data, column: str, decode) -> None:
        folders = sorted(data.path.iterdir())
        self._files = [
            (str(file), label) for label, one in enumerate(folders) for file in sorted(one.iterdir())
        ]
        self._column, self._decode = column, decode

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int):
        path, label = self._files[index]
        return {self._column: self._decode(path), "label": label}


def _by_pyav(transform, path: str):
    """Seeks to the key frame before the clip, and converts only the frames that it keeps."""
    import av
    import torch

    with av.open(path) as container:
        stream, frames = container.streams.video[0], []
        stream.thread_count = 1
        period, first = 1 / (stream.average_rate * stream.time_base), random.randint(0, stream.frames - SPAN)
        container.seek(stream.start_time + int(first * period), stream=stream)
        converter = av.video.reformatter.VideoReformatter()
        for frame in container.decode(stream):
            if round((frame.pts - stream.start_time) / period) >= first + STRIDE * len(frames):
                frames.append(converter.reformat(frame, format="rgb24", threads=1).to_ndarray())
                if len(frames) == FRAMES:
                    break
    return transform(torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2))


def _by_torchcodec(transform, path: str):
    from torchcodec.decoders import VideoDecoder

    decoder = VideoDecoder(path, num_ffmpeg_threads=1, seek_mode="approximate")
    first = random.randint(0, len(decoder) - SPAN)
    return transform(decoder.get_frames_in_range(first, first + SPAN, STRIDE).data)


def clips_by(decode, data: Data):
    files = Files(data, "video", partial(decode, tensor_transform("augment")))
    return torch_loader(files, CLIP_BATCH, data, shuffle=True)


def stoker_clips(data: Data):
    import stoker

    videos = stoker.read_videos(data.path, columns=["video", "label"])
    clips = videos.map_video(*stoker_steps("augment"), frames=FRAMES, stride=STRIDE)
    return stoker.Loader(clips, CLIP_BATCH, shuffle=True)


def _by_soundfile(window, filters, power, path: str):
    """Reads only the crop, and then does what Whisper's `log_mel_spectrogram` does."""
    import soundfile
    import torch

    with soundfile.SoundFile(path) as file:
        file.seek(random.randint(0, max(file.frames - SECONDS * RATE, 0)))
        samples = torch.from_numpy(file.read(SECONDS * RATE, "float32", fill_value=0))
    spectrum = torch.stft(samples, 400, 160, window=window, return_complex=True)[..., :-1]
    levels = (filters @ power(spectrum)).clamp_(min=1e-10).log10_()
    return levels.clamp_(min=levels.max() - 8).add_(4).div_(4)


def _as_whisper_does(spectrum):
    return spectrum.abs() ** 2


def _without_a_root(spectrum):
    return spectrum.real**2 + spectrum.imag**2


def speech_by(power, data: Data):
    import torch
    from transformers.audio_utils import mel_filter_bank

    filters = torch.from_numpy(
        mel_filter_bank(201, 80, 0, 8000, RATE, "slaney", "slaney").T.astype("f4", "C")
    )
    files = Files(data, "audio", partial(_by_soundfile, torch.hann_window(400), filters, power))
    return torch_loader(files, SPEECH_BATCH, data, shuffle=True)


def stoker_speech(data: Data):
    import stoker
    from stoker import audio

    sounds = stoker.read_audio(data.path, columns=["audio", "label"])
    return stoker.Loader(
        sounds.map_audio(audio.RandomCrop(SECONDS), audio.LogMel()), SPEECH_BATCH, shuffle=True
    )


def _clip_traits(batch: Batch) -> np.ndarray:
    """Each clip's mean colour, and its contrast."""
    lines = as_array(batch["video"][:, ::5, :, ::28])
    return np.column_stack([lines.mean(axis=(1, 3, 4)), lines.std(axis=(1, 2, 3, 4))])


def _band_levels(batch: Batch) -> np.ndarray:
    return as_array(batch["audio"][:, ::16, ::4]).mean(axis=2)


_PYAV, _TORCHCODEC, _SOUNDFILE, _TUNED = (
    f"DataLoader, {name}" for name in ("PyAV", "torchcodec", "soundfile", "soundfile, tuned")
)
_SOUND_IMPORTS = ("soundfile", "transformers.audio_utils")
WORKLOADS = (
    Workload(
        "clips",
        "H.264; 16 frames, 4 apart, from a random start; random resized crop to 224, flip, normalise",
        partial(_folder, "videos"),
        (
            Contender("Stoker", stoker_clips, ("stoker", "av")),
            peer(_PYAV, partial(clips_by, _by_pyav), "av", "torchvision"),
            peer(_TORCHCODEC, partial(clips_by, _by_torchcodec), "torchcodec", "torchvision"),
        ),
        Check("label", _clip_traits, alike, unique=False, batches=24),
        (Target(2, (_PYAV,)), Target(1, (_TORCHCODEC,))),
        unit="clips",
    ),
    Workload(
        "speech",
        "FLAC; a random 10 seconds; Whisper's log-mel; batch 16",
        partial(_folder, "FLAC files"),
        (
            Contender("Stoker", stoker_speech, ("stoker", "soundfile", "soxr")),
            peer(_SOUNDFILE, partial(speech_by, _as_whisper_does), *_SOUND_IMPORTS),
            peer(_TUNED, partial(speech_by, _without_a_root), *_SOUND_IMPORTS),
        ),
        Check("label", _band_levels, alike, unique=False, batches=8),
        (Target(1.4, (_SOUNDFILE,)), Target(1.4, (_TUNED,))),
        unit="clips",
    ),
)
