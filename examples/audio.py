"""Classifies audio clips of varying length: `read_files`, a `map` that decodes, and `pad`.

python examples/audio.py                 # on tones that it writes itself
python examples/audio.py path/to/clips   # a folder of 16-bit WAV files for each class
"""

import io
import sys
import tempfile
import wave
from pathlib import Path

import numpy as np
import torch
from torch import nn

import stoker

RATE, FRAME = 8000, 128


def decode(row: dict) -> dict:
    """A file's bytes as mono samples at RATE. An exception here makes a bad row, which the loader names."""
    with wave.open(io.BytesIO(row["bytes"])) as clip:
        if clip.getsampwidth() != 2:
            raise ValueError(f"it has {8 * clip.getsampwidth()}-bit samples, not 16-bit ones")
        samples = np.frombuffer(clip.readframes(clip.getnframes()), np.int16)
        mono = samples.reshape(-1, clip.getnchannels()).mean(axis=1) / 32768
        audio = np.interp(np.arange(0, len(mono), clip.getframerate() / RATE), np.arange(len(mono)), mono)
    if len(audio) < FRAME:
        raise ValueError("it is shorter than one frame")
    return {"audio": audio.astype(np.float32), "label": row["label"]}


def vary_loudness(row: dict) -> dict:
    return {"audio": row["audio"] * np.float32(stoker.rng().uniform(0.5, 1.5))}


def mean_spectrum(audio: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    """The mean over each clip's own frames, so that the padding counts for nothing."""
    frames = torch.fft.rfft(audio.unfold(1, FRAME, FRAME)).abs().log1p()
    own = torch.arange(frames.shape[1]) < (lengths // FRAME)[:, None]
    return (frames * own[..., None]).sum(1) / own.sum(1, keepdim=True)


def write_tones(folder: Path) -> Path:
    rng = np.random.default_rng(0)
    for name, pitch in {"low": 220, "middle": 660, "high": 1760}.items():
        (folder / name).mkdir()
        for index in range(40):
            time = np.arange(rng.integers(RATE // 4, 2 * RATE)) / RATE
            tone = np.sin(2 * np.pi * pitch * rng.uniform(0.9, 1.1) * time) + rng.normal(0, 0.2, len(time))
            with wave.open(str(folder / name / f"{index}.wav"), "wb") as clip:
                clip.setparams((1, 2, RATE, 0, "NONE", ""))
                clip.writeframes((tone * 10_000).astype(np.int16).tobytes())
    return folder


def train(folder: Path) -> None:
    files = stoker.read_files(folder)
    # pad() fills each batch up to its longest clip, and adds the column "audio_length".
    clips = files.map(decode).map(vary_loudness, merge=True).pad("audio")
    model = nn.Linear(FRAME // 2 + 1, len(files.classes))
    optimiser = torch.optim.SGD(model.parameters(), lr=0.2)
    with stoker.Loader(clips, 16, shuffle=True, on_error="skip") as loader:
        for epoch in range(3):
            right = 0
            for batch in loader:
                scores = model(mean_spectrum(batch["audio"], batch["audio_length"]))
                optimiser.zero_grad()
                nn.functional.cross_entropy(scores, batch["label"]).backward()
                optimiser.step()
                right += int((scores.argmax(1) == batch["label"]).sum())
            print(f"epoch {epoch}: accuracy {right / loader.report().rows:.0%}")
        print(loader.report())


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        train(Path(sys.argv[1]) if len(sys.argv) > 1 else write_tones(Path(scratch)))
