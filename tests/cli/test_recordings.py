"""The commands know sounds and videos."""

import tarfile

import numpy as np
import pytest

import stoker
from tests.media.recordings import encoded, noise, write_video


@pytest.fixture
def sounds(tmp_path):
    """A low tone and a high one."""
    for name, pitch in {"low/a.wav": 300, "high/b.flac": 5000}.items():
        (path := tmp_path / "sounds" / name).parent.mkdir(parents=True)
        tone = np.sin(np.arange(48000) * 2 * np.pi * pitch / 16000) / 2 + noise(3) / 100
        path.write_bytes(encoded(tone, format=path.suffix[1:].upper()))
    return tmp_path / "sounds"


@pytest.fixture
def videos(tmp_path):
    """Each brightens from frame to frame."""
    for name in ("day/a.mp4", "night/b.mkv"):
        write_video(tmp_path / "videos" / name, [np.full((48, 64, 3), 6 * n, np.uint8) for n in range(37)])
    return tmp_path / "videos"


def packed(folder):
    with tarfile.open(path := folder.with_suffix(".tar"), "w") as shard:
        for file in sorted(folder.glob("*/*")):
            shard.add(file, file.name)
    return path


def test_check_finds_damage_that_a_crop_or_a_clip_passes_by(stoker_command, sounds, videos):
    for folder in (sounds, videos):
        assert stoker_command("check", folder).status == 0
    flac, mp4 = encoded(noise(3), format="FLAC"), write_video(videos / "day/c.mp4", 30).read_bytes()
    (sounds / "low/c.flac").write_bytes(flac[:40000] + bytes(500) + flac[40500:])
    (videos / "day/c.mp4").write_bytes(mp4[:5500] + b"\xff" * 600 + mp4[6100:])
    assert len(list(stoker.read(sounds).map_audio(stoker.audio.Trim(0.5)))) == 3
    assert len(list(stoker.read(videos).take([1]).with_row_index().map_video(frames=2, start="row"))) == 1
    for folder, column in ((sounds, "audio"), (videos, "video")):
        found, in_shard = (stoker_command("check", path, "--json") for path in (folder, packed(folder)))
        assert (found.status, found.json["rows"], found.json["decoded"]) == (1, 3, [column])
        [error], [same] = found.json["errors"], in_shard.json["errors"]
        assert "/c." in error["place"]
        assert 'sample "c"' in same["place"]
        assert "damaged" in error["cause"]
