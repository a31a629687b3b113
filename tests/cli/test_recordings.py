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


@pytest.mark.parametrize("in_shard", [False, True], ids=["folder", "shard"])
def test_inspect_prints_code_that_decodes_them(stoker_command, sounds, videos, in_shard):
    for folder, column, suffixes, shape in (
        (sounds, "audio", "wav;flac", (2, 48000)),
        (videos, "video", "mp4;mkv", (2, 16, 3, 224, 224)),
    ):
        arguments = (packed(folder), "--columns", f"{column}={suffixes}") if in_shard else (folder,)
        exec(stoker_command("inspect", *arguments, "--json").json["snippet"], names := {})
        assert names["batch"][column].shape == shape
        assert f"a {column.replace('audio', 'sound')} of " in stoker_command("inspect", *arguments).out


def pictures_in(data, monkeypatch):
    """Returns each tile of a contact sheet, as its pictures' grey levels or as its error."""
    tiles = []
    monkeypatch.setattr("stoker.showing.show.draw_sheet", lambda drawn, size: tiles.extend(drawn))
    data.show(shuffle=False)
    return [tile.error or [np.asarray(one.convert("L")) for one in tile.pictures] for tile in tiles]


def test_show_draws_a_spectrogram_with_low_tones_at_the_bottom(stoker_command, sounds, tmp_path, monkeypatch):
    assert stoker_command("show", sounds, "-o", tmp_path / "grid.png").status == 0
    data = stoker.read_audio(sounds)
    for rows in (
        stoker.read(sounds),
        data,
        data.rename({"audio": "file"}),
        data.map_audio(mono=False).rename({"audio": "samples"}),
        data.map_audio(stoker.audio.Trim(2), stoker.audio.LogMel()),
    ):
        [high], [low] = pictures_in(rows, monkeypatch)
        # 5,000 Hz is 85% of the way up the mel scale, and 300 Hz is 10%.
        assert [1 - one.mean(axis=1).argmax() / len(one) for one in (high, low)] == pytest.approx(
            [0.85, 0.1], abs=0.04
        )


def test_show_draws_a_strip_of_frames(stoker_command, videos, tmp_path, monkeypatch):
    assert stoker_command("show", videos, "-o", tmp_path / "grid.png").status == 0
    data = stoker.read_videos(videos).drop("duration")
    steps = stoker.image.Resize(32), stoker.image.Normalize(0.2, 0.1)
    for rows in (data, stoker.read(videos), data.map_video(*steps, frames=37)):
        for strip in pictures_in(rows, monkeypatch):
            assert [frame.mean() for frame in strip] == pytest.approx([0, 72, 144, 216], abs=4)
    assert "map_video of video:\n  Resize     kernel" in rows.explain()
    (videos / "night/c.mp4").write_bytes(b"")
    assert "is empty" in pictures_in(stoker.read_videos(videos).drop("duration"), monkeypatch)[2]
