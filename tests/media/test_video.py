"""Clips hold exactly the frames that decoding from the start gives."""

import re
import struct
import tarfile
import zipfile
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import stoker
from stoker import ConfigError, DataError, image
from stoker.reporting import report_on
from stoker.runtime.stats import Stats, Total
from tests.media.recordings import av, decoded, noise, numbers_of, pictures, write_sound, write_video
from tests.storage.faulty_http import FaultyServer

#: Slow at first and quick at the end, so that no average rate predicts a frame's time.
VARIABLE = np.cumsum([0, *np.random.default_rng(0).integers(1, 6, 29), *[1] * 30])
TIMINGS = {"even": np.arange(60), "variable": VARIABLE, "late": np.arange(60) + 95}
CODECS = [
    ("libx264", "mp4"),
    ("libx264", "mkv"),
    ("libvpx-vp9", "webm"),
    ("libsvtav1", "mp4"),
    ("mpeg4", "mp4"),
]


def clips(path, copies=1, starts=None, **options):
    table = {"video": [path.read_bytes()] * (len(starts) if starts else copies)} | (
        {"at": starts} if starts else {}
    )
    data = stoker.from_table(table).map_video(start="at" if starts else None, **options)
    [batch] = stoker.Loader(data, len(data), output="numpy", num_workers=0)
    return batch["video"]


@pytest.fixture
def only_by_seeking(monkeypatch):
    """Decoding from the start would hide a fault in seeking."""
    monkeypatch.setattr("stoker.media.clips._count_to", lambda *_: pytest.fail("It decoded from the start."))


def check_clips(path, *, counted=True, timed=True):
    """`counted` says that the frames' numbers are known, and not estimated from a variable rate."""
    whole, times = decoded(path)
    last = len(whole) - 1

    def numbers(**options):
        return [numbers_of(clip, whole) for clip in clips(path, **options)]

    for run in numbers(copies=16, frames=5, stride=3):
        assert run == list(range(run[0], run[0] + 13, 3))
    if counted:
        assert numbers(frames=4, stride=2, clip="center") == [[(last - 6) // 2 + 2 * n for n in range(4)]]
        assert numbers(frames=7, clip="uniform") == [np.rint(np.linspace(0, last, 7)).tolist()]
        assert {run[0] for run in numbers(copies=12, frames=2, stride=last - 1)} == {0, 1}
    assert numbers(frames=2, clip="uniform") == [[0, last]]
    assert numbers(frames=3, stride=last - 9) == [[0, last - 9, last]]
    if timed:
        firsts = [0, 1, 11, 12, 13, 23, 35, last - 2, last]
        expected = [[min(first + 2 * n, last) for n in range(3)] for first in firsts]
        assert numbers(starts=times[firsts].tolist(), frames=3, stride=2) == expected
        shown = np.searchsorted(times, 0.35 + np.arange(9) / 4 + 0.0015) - 1
        assert numbers(starts=[0.35], frames=9, fps=4) == [shown.tolist()]
        for run in numbers(copies=4, frames=4, fps=10, stride=2) if counted else ():
            assert run == (np.searchsorted(times, times[run[0]] + np.arange(4) / 5 + 0.0015) - 1).tolist()


@pytest.mark.parametrize("timing", TIMINGS)
@pytest.mark.parametrize(("codec", "suffix"), CODECS)
def test_clips_are_exact_for_each_codec_and_timing(tmp_path, only_by_seeking, codec, suffix, timing):
    path = write_video(tmp_path / f"a.{suffix}", 60, codec, TIMINGS[timing])
    with av.open(str(path)) as container:
        stamps = [packet.pts for packet in container.demux() if packet.size]
    assert (stamps != sorted(stamps)) == (codec in ("libx264", "mpeg4")), "it has B-frames"
    assert (min(stamps) > 0) == (timing == "late")
    check_clips(path)


@pytest.mark.parametrize("timing", TIMINGS)
def test_clips_are_exact_where_a_large_file_has_no_count_of_frames(
    tmp_path, monkeypatch, only_by_seeking, timing
):
    monkeypatch.setattr("stoker.media.clips._COUNTED_BYTES", 0)
    path = write_video(tmp_path / "a.mkv", 60, ticks=TIMINGS[timing], rate=Fraction(30000, 1001))
    check_clips(path, counted=timing != "variable")


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("open.mp4", {"options": {"x264-params": "keyint=12:bframes=3:b-adapt=0:scenecut=0:open-gop=1"}}),
        ("trimmed.mp4", {"ticks": np.arange(60) - 5}),
        ("fragments.mp4", {"muxer": {"movflags": "frag_keyframe+empty_moov"}}),
        ("hevc.mp4", {"codec": "libx265"}),
        ("live.webm", {"codec": "libvpx-vp9", "muxer": {"live": "1"}}),
        ("a.m2ts", {}),
        ("a.avi", {"codec": "mpeg4", "options": {"bf": "0"}}),
    ],
)
def test_clips_are_exact_in_other_layouts(tmp_path, only_by_seeking, name, written):
    check_clips(write_video(tmp_path / name, **written))


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("refresh.mp4", {"options": {"x264-params": "keyint=12:intra-refresh=1"}}),
        ("h264.avi", {}),
        ("xvid.avi", {"codec": "mpeg4"}),
        ("raw.h264", {}),
        ("a.mpg", {"codec": "mpeg2video", "options": {"bf": "2"}}),
    ],
)
def test_clips_are_exact_where_seeking_is_not(tmp_path, name, written):
    check_clips(write_video(tmp_path / name, **written), timed=False)


def test_clips_of_public_videos_are_exact(public_data, only_by_seeking):
    data = stoker.read_videos(public_data / "video", classes=False).map_video(
        frames=3, stride=5, clip="center"
    )
    assert len(data) == 7
    for row in data.filter(lambda row: row["path"] in ("bunny.mp4", "milk.mkv", "clips/a.mp4")):
        with av.open(str(public_data / "video" / row["path"])) as container:
            frames = list(container.decode(video=0))
            expected = [
                frame.to_ndarray(format="rgb24") for frame in frames[(len(frames) - 11) // 2 :: 5][:3]
            ]
        assert np.array_equal(row["video"], np.transpose(expected, (0, 3, 1, 2)))
        assert row["duration"] == pytest.approx(frames[-1].time - frames[0].time, abs=0.1)


def test_random_clips_are_even_and_short_videos_repeat_their_last_frame(tmp_path):
    whole, _ = decoded(path := write_video(tmp_path / "a.mp4", 8))
    firsts = [numbers_of(clip, whole)[0] for clip in clips(path, 120, frames=3, stride=2)]
    assert np.bincount(firsts).tolist() == pytest.approx([30] * 4, abs=15)
    for options in ({}, {"clip": "center"}, {"clip": "uniform"}, {"fps": 30}):
        assert numbers_of(clips(path, frames=10, **options)[0], whole) == [*range(8), 7, 7]
    with pytest.raises(DataError, match=r"starts at 2 seconds, but the video lasts 0\.26"):
        clips(path, starts=[2])


@pytest.mark.parametrize(
    ("degrees", "mirrored"), [(90, False), (180, False), (-90, False), (0, True), (90, True)]
)
def test_rotated_video_is_upright(tmp_path, degrees, mirrored):
    stored, _ = decoded(write_video(tmp_path / "plain.mp4", 3))
    path = write_video(tmp_path / "a.mp4", 3, prepare=lambda s: s.set_display_rotation(degrees, mirrored))
    # The angle counts anticlockwise, as NumPy's does, and the mirror follows it.
    upright = np.rot90(stored, degrees // 90, (2, 3))
    assert np.array_equal(clips(path, frames=3)[0], upright[..., ::-1] if mirrored else upright)


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize(("matrix", "red", "blue"), [(1, 0.2126, 0.0722), (6, 0.299, 0.114)])
@pytest.mark.parametrize(("codec", "suffix"), [("libx264", "mp4"), ("libvpx-vp9", "webm")])
def test_colours_follow_the_streams_own_matrix_and_range(tmp_path, codec, suffix, matrix, red, blue, full):
    colours = np.array(
        [[200, 30, 40], [20, 180, 60], [30, 60, 220], [12, 12, 12], [245, 245, 245], [0, 0, 0]]
    )
    luma = colours @ [red, 1 - red - blue, blue]
    chroma = (colours[:, [2, 0]].T - luma) / [[2 - 2 * blue], [2 - 2 * red]]
    luma, chroma = (luma, chroma + 128) if full else (luma * 219 / 255 + 16, chroma * 224 / 255 + 128)
    planes = [np.tile(luma.repeat(16), 16), *np.tile(chroma.repeat(8, axis=1), 8)]
    frame = av.VideoFrame.from_ndarray(
        np.concatenate(planes).round().astype(np.uint8).reshape(24, 96), "yuv420p"
    )
    with av.open(str(path := tmp_path / f"a.{suffix}"), "w") as container:
        stream = container.add_stream(codec, 30, {"qp": "1"} if codec == "libx264" else {"lossless": "1"})
        stream.height, stream.width = 16, 96
        stream.colorspace, stream.color_range = frame.colorspace, frame.color_range = matrix, 1 + full
        container.mux([*stream.encode(frame), *stream.encode()])
    assert np.abs(clips(path, frames=1)[0, 0, :, 8, 8::16].T - colours).max() <= 3


@pytest.fixture
def sports(tmp_path):
    for number, name in enumerate(["dive/a.mp4", "dive/b.mkv", "run/c.mp4", "run/d.mp4"]):
        write_video(tmp_path / "sports" / name, pictures(9 + number, (64, 96 + 16 * (number == 2))))
    return tmp_path / "sports"


def test_a_folder_gives_clips_labels_and_durations(sports):
    assert stoker.read(sports).map_video().columns == ["video", "path", "label", "duration"]
    assert stoker.read(sports)[1]["bytes"] == (sports / "dive/b.mkv").read_bytes()
    data = stoker.read_videos(sports)
    assert (data.columns, data.classes) == (["video", "path", "label", "duration"], ["dive", "run"])
    assert data[1]["video"].read() == (sports / "dive/b.mkv").read_bytes()
    steps = image.Resize((32, 40)), image.Normalize()
    [batch] = stoker.Loader(data.map_video(*steps, frames=2, clip="uniform"), 4)
    assert batch["label"].tolist() == [0, 0, 1, 1]
    assert batch["duration"].tolist() == pytest.approx(np.arange(9, 13) / 30, abs=0.001)
    for clip, path in zip(batch["video"], batch["path"], strict=True):
        ends = stoker.from_table({"image": decoded(sports / path)[0][[0, -1]]}).map_image(*steps)
        assert np.array_equal(clip, [row["image"] for row in ends])
    [padded] = stoker.Loader(data.map_video(frames=2, clip="uniform").pad("video", axis=3), 4)
    assert padded["video_length"].tolist() == [96, 96, 112, 96]
    assert np.array_equal(padded["video"][3, 0, :, :, :96], decoded(sports / "run/d.mp4")[0][0])


def shifted(picture):
    return picture.rotate(0, translate=(int(torch.randint(30, ())), int(stoker.rng().integers(30))))


@pytest.mark.parametrize("own", [[], [shifted]], ids=["built in", "a function"])
def test_all_frames_of_a_clip_get_the_same_draws(tmp_path, own):
    still = write_video(tmp_path / "a.mkv", pictures(1) * 4, "ffv1")
    steps = [
        image.RandomResizedCrop(32),
        image.ColorJitter(0.5),
        *own,
        image.Normalize(),
        image.RandomErasing(1),
    ]
    data = stoker.concat([stoker.read_videos(still)] * 6).map_video(*steps, frames=4)
    [batch], [again] = stoker.Loader(data, 6), stoker.Loader(data, 6, num_workers=1)
    assert batch["video"].shape == (6, 4, 3, 32, 32)
    assert (batch["video"] == batch["video"][:, :1]).all()
    assert len(batch["video"].unique(dim=0)) == 6
    assert torch.equal(batch["video"], again["video"])


def test_centre_clips_can_be_cached_and_videos_packed(sports, tmp_path):
    data = stoker.read_videos(sports)
    for frames in (2, 3):
        cached = data.map_video(image.Resize((8, 8)), frames=frames, clip="center").cache()
        [batch] = stoker.Loader(cached, 4)
        assert batch["video"].shape == (4, frames, 3, 8, 8)
    with pytest.raises(ConfigError, match="random step"):
        data.map_video().cache()
    stoker.pack(data, tmp_path / "packed")
    packed = stoker.read(tmp_path / "packed").map_video(image.Resize((8, 8)), frames=3, clip="center")
    assert {row["path"]: row["video"].tobytes() for row in packed} == {
        row["path"]: row["video"].tobytes() for row in cached
    }


@pytest.fixture(scope="module")
def heavy(tmp_path_factory):
    """A folder with one video of 5 MB in several wrappings, and that video's frames."""
    folder = tmp_path_factory.mktemp("heavy")
    frames = list(np.random.default_rng(0).integers(0, 256, (600, 64, 96, 3), np.uint8))
    for name in ("a.mp4", "a.mkv"):
        write_video(folder / name, frames, options={"qp": "1", "preset": "ultrafast"})
    with tarfile.open(folder / "shard.tar", "w") as shard:
        shard.add(folder / "a.mp4", "a.mp4")
    with zipfile.ZipFile(folder / "all.zip", "w") as archive:
        archive.write(folder / "a.mp4", "a.mp4")
    table = pa.table({"video": [{"bytes": None, "path": "a.mp4"}]})
    features = '{"info": {"features": {"video": {"_type": "Video"}}}}'
    pq.write_table(table.replace_schema_metadata({"huggingface": features}), folder / "a.parquet")
    return folder, decoded(folder / "a.mp4")[0]


@pytest.mark.parametrize(
    "opened",
    [
        lambda url: stoker.read_videos([url("a.mp4")]),
        lambda url: stoker.read_videos([url("a.mkv")]),
        lambda url: stoker.read_videos(url("all.zip")),
        lambda url: stoker.read_parquet(url("a.parquet")),
        lambda url: stoker.read_tar(url("shard.tar")).rename({"mp4": "video"}).with_row_index().take(1),
        lambda url: stoker.from_table({"id": ["a"]}).load_files("video", url() + "{id}.mp4"),
    ],
    ids=["mp4", "mkv", "zip", "Hugging Face", "tar", "load_files"],
)
def test_only_the_needed_bytes_are_fetched(heavy, opened):
    folder, whole = heavy
    with FaultyServer(folder) as server:
        data = opened(server.url).map_video(frames=4, stride=2, clip="center").select("video")
        server.take_count()
        [batch] = stoker.Loader(data, 1, num_workers=0)
        assert server.take_count() < (folder / "a.mp4").stat().st_size / 4
    assert numbers_of(batch["video"][0], whole) == [296, 298, 300, 302]


def test_references_into_shards_change_no_row_and_no_order(sports, tmp_path):
    for shard, names in enumerate([["dive/a.mp4", "run/c.mp4"], ["run/d.mp4", "dive/a.mp4"]]):
        with tarfile.open(tmp_path / f"{shard}.tar", "w") as tar:
            for number, name in enumerate(names * 3):
                tar.add(sports / name, f"{shard}-{number}.mp4")
    data = stoker.read_tar(tmp_path / "*.tar", columns={"video": "mp4", "whole": "mp4", "key": "__key__"})
    seen = []
    # The filter's own pass, and a function before the step, are given bytes.
    for rows in (
        data,
        data.map_batches(
            lambda batch: {
                "key": [k for k, v in zip(batch["key"], batch["video"], strict=True) if v[4:8] == b"ftyp"]
            },
            merge=True,
        ),
    ):
        rows = rows.filter(lambda row: row["video"][4:8] == b"ftyp")
        [batch] = stoker.Loader(
            rows.map_video(image.CenterCrop(16), frames=2, clip="center"), 12, shuffle=True
        )
        seen.append((batch["key"], batch["whole"], batch["video"].tolist()))
    assert seen[0] == seen[1]


def test_a_failing_store_is_not_taken_for_a_damaged_file(heavy):
    with FaultyServer(heavy[0]) as server:
        data = stoker.read_videos([server.url("a.mp4")], columns=["video"]).map_video(clip="center")
        server.allows = lambda request: not re.match("bytes=[1-9]", request.headers.get("range", ""))
        with pytest.raises(DataError, match="403") as raised:
            data[0]
    assert "damaged" not in str(raised.value)


@pytest.mark.parametrize("name", ["a.ts", "a.m2ts"])
def test_a_transport_stream_that_ends_inside_a_packet_is_cut(tmp_path, name):
    file = write_video(path := tmp_path / name, 30).read_bytes()
    assert numbers_of(clips(path, starts=[0], frames=2)[0], decoded(path)[0]) == [0, 1]
    path.write_bytes(file[:-1001])
    with pytest.raises(DataError, match="cut short"):
        clips(path, starts=[0], frames=2)


def test_the_advice_on_remote_clips_is_not_to_pack_them(heavy):
    with FaultyServer(heavy[0]) as server:
        data = stoker.read_videos([server.url("a.mp4")]).map_video(frames=2)
        with stoker.Loader(data, 1) as loader:
            list(loader)
            setup = loader._progress.reported.setup
    stats = Stats(workers=2, latest=10.0, waited=9.0, steps=10, rows=10, waited_for_reads=8.0)
    for number, advice in enumerate(['drop("duration")', "both fetches and decodes"]):
        name = setup.pipeline.step_name(number)
        stats.totals = {(number, name): Total(name, "storage", number, 30, 1, 0, rows=10)}
        assert advice in report_on(stats, setup).advice


def test_frames_a_millisecond_apart_are_told_apart(tmp_path):
    whole, times = decoded(path := write_video(tmp_path / "a.mp4", rate=960))
    found = clips(path, starts=times[[0, 31]].tolist(), frames=2)
    assert [numbers_of(clip, whole) for clip in found] == [[0, 1], [31, 32]]
    assert numbers_of(clips(path, frames=2, clip="uniform")[0], whole) == [0, 59]


@pytest.mark.parametrize("counted_bytes", [0, 1 << 20])
@pytest.mark.parametrize("name", ["cut.ts", "cut.mkv", "cut.mp4"])
def test_a_capture_that_begins_between_key_frames_counts_from_its_first_picture(
    tmp_path, monkeypatch, name, counted_bytes
):
    monkeypatch.setattr("stoker.media.clips._COUNTED_BYTES", counted_bytes)
    with av.open(write_video(tmp_path / "a.mp4")) as source, av.open(path := tmp_path / name, "w") as cut:
        stream = cut.add_stream_from_template(source.streams.video[0])
        for packet in list(source.demux())[5:-1]:
            packet.stream = stream
            cut.mux(packet)
    whole, times = decoded(path)
    found = clips(path, starts=times[[0, 20, 46]].tolist(), frames=2)
    assert [numbers_of(clip, whole) for clip in found] == [[0, 1], [20, 21], [46, 47]]
    assert numbers_of(clips(path, frames=2, clip="center")[0], whole) == [23, 24]


def test_bad_files_are_errors_or_are_skipped_and_counted(tmp_path):
    def written(name, **options):
        return write_video(tmp_path / name, 30, **options).read_bytes()

    mp4, avi = written("a.mp4"), written("a.avi", codec="mpeg4")
    whole = {"index-last.mp4": mp4, "index-first.mp4": written("b.mp4", muxer={"movflags": "faststart"})}
    whole |= {"a.mkv": written("a.mkv"), "a.avi": avi}
    bad = {name: (file[: len(file) * 3 // 4], "cut short") for name, file in whole.items()}
    jpegs = written("c.avi", codec="mjpeg", prepare=lambda stream: setattr(stream, "pix_fmt", "yuvj420p"))
    wide = jpegs.replace(b"\x08" + struct.pack(">HH", 64, 96), b"\x08" + struct.pack(">HH", 16000, 16000))
    bad |= {
        "sound.mp4": (write_sound(tmp_path / "a.m4a", noise(1), 16000, "aac").read_bytes(), "no video track"),
        "wide.mp4": (b"YUV4MPEG2 W16000 H16000 F30:1\nFRAME\n" + bytes(999), "damaged"),
        "wide.avi": (wide, "damaged"),
        "long.mkv": (written("d.mkv", ticks=np.arange(30) * 10**6), "claims to last 269 hours"),
        "spoiled.mp4": (mp4[:5500] + b"\xff" * 600 + mp4[6100:], "damaged"),
        "list.mp4": (b"ffconcat version 1.0\nfile good.mp4\n", "no video format"),
        "empty.mp4": (b"", "is empty"),
    }
    (folder := tmp_path / "mixed").mkdir()
    (folder / "good.mp4").write_bytes(mp4)
    for name, (file, cause) in bad.items():
        (folder / name).write_bytes(file)
        with pytest.raises(DataError, match=f"{re.escape(name)}.*{cause}"):
            stoker.read_videos(folder / name, columns=["video"]).map_video(frames=30)[0]
    loader = stoker.Loader(stoker.read(folder).map_video(frames=30), 4, on_error="skip", max_error_rate=1)
    assert [path for batch in loader for path in batch["path"]] == ["good.mp4"]
    assert loader.report().skipped == len(bad)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frames": 0}, "frames must be a whole number"),
        ({"stride": 1.5}, "stride must be a whole number"),
        ({"fps": 0}, "fps must be a positive"),
        ({"clip": "middle"}, "clip must be one of"),
        ({"clip": "uniform", "stride": 2}, "Leave out stride"),
        ({"clip": "center", "start": "at"}, "Leave one out"),
        ({"start": 3}, "a column's name"),
        ({"column": "mp4"}, 'no column "mp4"'),
        ({"steps": [image.Views([image.Resize(8)])]}, "Views is for images"),
        ({"steps": [image.Normalize]}, "map_video: Normalize is a class"),
    ],
)
def test_what_cannot_work_is_refused_at_once(options, message):
    data, options = stoker.from_table({"video": [b""], "at": [0]}), dict(options)
    with pytest.raises(ConfigError, match=message):
        data.map_video(*options.pop("steps", ()), **options)
