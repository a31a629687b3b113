"""Sounds come out as their libraries decode them, whatever is read of them."""

import io
import re
import tarfile
import wave

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker import ConfigError, DataError, audio
from stoker.audio import steps
from stoker.caching.node import key_of
from tests.doubts import with_doubts
from tests.media.recordings import encoded, heard, noise, write_sound, write_video
from tests.storage.faulty_http import FaultyServer

soundfile, soxr = pytest.importorskip("soundfile"), pytest.importorskip("soxr")

MODEL = "openai/whisper-tiny"
SPEECH = ["2412-153948-0000.flac", "2412-153948-0001.flac", "LJ002-0020.wav", "common_voice_en_651325.mp3"]


def one(data, *steps, **options):
    return stoker.from_table({"audio": [data]}).map_audio(*steps, **options)[0]["audio"]


def plainly(path):
    """Returns a file's samples at 16 kHz, without Stoker."""
    samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
    return samples.mean(axis=1) if rate == 16000 else soxr.resample(samples.mean(axis=1), rate, 16000)


@pytest.fixture
def words(tmp_path):
    """Twelve recordings in two classes, of 1 to 12 seconds, in an order that is not that of their lengths."""
    for number in range(12):
        path = tmp_path / "words" / ["no", "yes"][number % 2] / f"{number:02d}.{['wav', 'flac'][number // 6]}"
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, noise(number * 5 % 12 + 1, 8000, seed=number), 8000)
    return tmp_path / "words"


def test_a_folder_has_labels_durations_and_padded_batches(words):
    data = stoker.read_audio(words)
    assert (data.columns, data.classes) == (["audio", "path", "label", "duration"], ["no", "yes"])
    for batch in stoker.Loader(data.map_audio(sample_rate=8000).pad("audio"), 5, shuffle=True):
        assert batch["audio"].dtype == torch.float32
        for row, path in enumerate(batch["path"]):
            expected = soundfile.read(words / path, dtype="float32")[0]
            assert batch["audio_length"][row] == len(expected) == batch["duration"][row] * 8000
            assert np.array_equal(batch["audio"][row, : len(expected)], expected)
            assert data.classes[batch["label"][row]] == path.split("/")[0]


def test_read_gives_the_rows_states_and_cache_keys_of_read_files(words):
    (words / "no" / "00.txt").write_text("No.")
    (words / "no" / "broken.wav").write_bytes(b"RIFF")
    data, files = stoker.read(words), stoker.read_files(words)
    assert key_of(data._node) == key_of(files._node)
    assert data.rename({"bytes": "audio"}).columns == ["audio", "path", "label"]
    saved, resumed = (stoker.Loader(rows, 7, shuffle=True, output="numpy") for rows in (files, data))
    next(batches := iter(saved))
    resumed.load_state_dict(saved.state_dict())
    [batch] = resumed
    np.testing.assert_equal(batch, next(batches))
    assert batch["bytes"] == [(words / path).read_bytes() for path in batch["path"]]


def test_map_audio_takes_what_read_gives(words):
    def chosen(data):
        return data.filter(lambda row: row["label"] == 1).split(0.5, 0.5)[0]

    data, sounds = stoker.read(words), stoker.read_audio(words)
    for opened, expected in (
        (data, sounds),
        (chosen(data), chosen(sounds)),
        (data.select("bytes", "label"), sounds.select("audio", "label")),
        (stoker.read(words, columns=["bytes"]), sounds.select("audio")),
        (stoker.read(words, columns=["audio", "duration"]), sounds.select("audio", "duration")),
    ):
        [batch], [same] = (stoker.Loader(one.map_audio(audio.Trim(1)), 12) for one in (opened, expected))
        np.testing.assert_equal(*({k: np.asarray(v) for k, v in one.items()} for one in (batch, same)))


def test_map_audio_leaves_out_the_files_that_are_no_sounds(words):
    (words / "no" / "00.txt").write_text("No.")
    with pytest.raises(ConfigError, match="Open the folder with read_audio"):
        with_doubts(stoker.read(words).take(3).map_audio)
    data, [doubt] = with_doubts(stoker.read(words).map_audio)
    assert len(data) == 12
    assert 'recordings alone, pass columns=, as in columns=["audio", "path"]' in doubt
    write_video(words / "no" / "a.mp4", 2)
    assert stoker.read(words).columns == ["bytes", "path", "label"]


def test_a_metadata_table_adds_its_columns(tmp_path):
    for name in "ab":
        soundfile.write(tmp_path / f"{name}.wav", noise(0.5), 16000)
    (tmp_path / "metadata.csv").write_text("file_name,text,duration\nb.wav,two,9\na.wav,one,9\n")
    rows = list(stoker.read_audio(tmp_path).drop("audio"))
    assert [tuple(row.values()) for row in rows] == [("a.wav", 0.5, "one", 9), ("b.wav", 0.5, "two", 9)]
    (tmp_path / "metadata.csv").write_text("file_name,at\nb.wav,0.25\na.wav,0.125\n")
    assert [len(row["audio"]) for row in stoker.read(tmp_path).map_audio(start="at")] == [6000, 4000]


def test_bucketing_by_duration_reads_headers_and_groups_like_lengths(words, tmp_path):
    data = stoker.read_audio(words).map_audio().pad("audio")
    batches = [sorted(batch["duration"].tolist()) for batch in stoker.Loader(data, 4, bucket_by="duration")]
    assert sorted(batches) == [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 11, 12]]

    soundfile.write(tmp_path / "long.wav", np.zeros(16000 * 120), 16000)
    with FaultyServer(tmp_path) as server:
        remote = stoker.read_audio([server.url("long.wav")])
        server.take_count()
        assert remote.select("path")[0] == {"path": "long.wav"}
        assert server.take_count() == 0
        assert remote.map_audio().unique("duration") == [120]
        assert server.take_count() < 300_000


def test_public_files_decode_as_libsndfile_decodes_them(public_data):
    data = stoker.read_audio(public_data / "audio").map_audio()
    assert len(data) == 7
    for row in data:
        expected = plainly(public_data / "audio" / row["path"])
        assert row["audio"].shape == expected.shape, row["path"]
        assert np.abs(row["audio"] - expected).max() < 1e-4, row["path"]
        assert row["duration"] == pytest.approx(len(expected) / 16000, abs=0.01)


def test_channels_come_first_or_are_averaged():
    samples = (noise(0.1, channels=3) * 32768).astype("<i2")
    with wave.open(file := io.BytesIO(), "wb") as out:
        out.setparams((3, 2, 16000, 0, "NONE", ""))
        out.writeframes(samples.tobytes())
    assert np.array_equal(one(file.getvalue(), mono=False), samples.T / 32768)
    assert np.allclose(one(file.getvalue()), samples.mean(axis=1) / 32768, atol=1e-7)
    spectra = one(file.getvalue(), audio.Trim(0.2), audio.LogMel(), mono=False)
    assert np.array_equal(spectra[2], one(encoded(samples[:, 2]), audio.Trim(0.2), audio.LogMel()))


@given(
    st.sampled_from([("WAV", 8000), ("FLAC", 16000), ("FLAC", 44100), ("WAV", 22051), ("OGG", 48000)]),
    st.integers(0, 15000),
    st.integers(1, 17000),
)
def test_a_segment_is_that_stretch_of_the_whole_recording_resampled(kind, start, count):
    file = encoded(noise(1.5, kind[1]), kind[1], kind[0])
    table = stoker.from_table({"audio": [file], "from": [start / 16000], "for": [count / 16000]})
    segment = table.map_audio(start="from", duration="for")[0]["audio"]
    expected = plainly(io.BytesIO(file))[start : start + count]
    assert segment.shape == expected.shape
    assert np.abs(segment - expected).max() < 1e-5


@pytest.mark.parametrize(
    ("name", "codec", "options", "muxer"),
    [
        ("a.mp3", "libmp3lame", {"compression_level": "9"}, None),
        (
            "unstated.mp3",
            "libmp3lame",
            {"compression_level": "9", "abr": "1", "b": "24k"},
            {"write_xing": "0"},
        ),
        ("a.m4a", "aac", {"aac_coder": "fast", "aac_pns": "0"}, None),
        ("a.mka", "libmp3lame", {"compression_level": "9"}, None),
    ],
)
def test_segments_of_long_compressed_files_are_exact(tmp_path, monkeypatch, name, codec, options, muxer):
    monkeypatch.setattr("stoker.media.sounds._SHORT_SECONDS", 1)
    samples = noise(6) * np.linspace(0, 1, 96000, dtype=np.float32) ** 4
    whole = heard(path := write_sound(tmp_path / name, samples, 16000, codec, options, muxer))
    rows = {"audio": [path.read_bytes()] * 4, "at": [0, 0.5, 3.21, 5.5], "for": [1, 1, 1, None]}
    segments = stoker.from_table(pa.table(rows)).map_audio(start="at", duration="for")
    for row, part in zip(segments, [(0, 16000), (8000, 24000), (51360, 67360), (88000, None)], strict=True):
        assert row["audio"].shape == whole[slice(*part)].shape
        assert np.abs(row["audio"] - whole[slice(*part)]).max() < 1e-5


def test_a_segment_outside_its_recording_is_a_bad_row():
    rows = {"audio": [encoded(noise(1))] * 5, "at": [0.5, 0.5, 1.0, -1.0, 0.5], "for": [0.6, 2, 1, 1, 0]}
    data = stoker.from_table(rows).map_audio(start="at", duration="for")
    assert len(data[0]["audio"]) == 8000
    for row in range(1, 5):
        with pytest.raises(DataError, match="Mend the row"):
            data[row]


def test_segments_fetch_little_of_a_long_recording(tmp_path):
    soundfile.write(tmp_path / "long.wav", samples := noise(120), 16000, "FLOAT")
    with tarfile.open(tmp_path / "shard.tar", "w") as shard:
        shard.add(tmp_path / "long.wav", "long.wav")
        (tmp_path / "long.at.cls").write_text("100")
        shard.add(tmp_path / "long.at.cls", "long.at.cls")
    with FaultyServer(tmp_path) as server:
        shard = stoker.read_tar(server.url("shard.tar"), columns={"audio": "wav", "at": "at.cls"})
        manifest = stoker.from_table({"name": ["long"], "at": [100]})
        for data in (shard, manifest.load_files("audio", server.url() + "{name}.wav")):
            server.take_count()
            assert np.array_equal(
                data.map_audio(audio.Trim(1), start="at")[0]["audio"], samples[1600000:1616000]
            )
            assert server.take_count() < 600_000


def test_crops_keep_their_stretch_and_pad_with_zeros():
    ramp = np.arange(1, 21, dtype=np.float32) / 32
    file = encoded(ramp, 10, subtype="FLOAT")
    for before in ([], [np.copy]):
        assert np.array_equal(one(file, *before, audio.Trim(0.5), sample_rate=10), ramp[:5])
        assert np.array_equal(one(file, *before, audio.CenterCrop(0.5), sample_rate=10), ramp[7:12])
        for crop in (audio.Trim, audio.CenterCrop, audio.RandomCrop):
            assert np.array_equal(one(file, *before, crop(2.3), sample_rate=10), [*ramp, 0, 0, 0])

    data = stoker.from_table({"audio": [file] * 200}).map_audio(audio.RandomCrop(1.7), sample_rate=10)
    loader = stoker.Loader(data, 200, output="numpy")
    [first], [second], [alone] = loader, loader, stoker.Loader(data, 200, output="numpy", num_workers=0)
    starts = (first["audio"][:, 0] * 32 - 1).astype(int)
    assert np.array_equal(first["audio"], ramp[starts[:, None] + np.arange(17)])
    assert np.bincount(starts).tolist() == pytest.approx([50] * 4, abs=20)
    assert np.array_equal(first["audio"], alone["audio"])
    assert not np.array_equal(first["audio"], second["audio"])
    with pytest.raises(ConfigError, match="random step"):
        data.cache()


def test_a_cache_tells_steps_apart_and_functions_run_in_workers(words):
    for seconds in (1, 2):
        cached = stoker.read(words).map_audio(audio.Trim(seconds), sample_rate=8000).cache()
        [plain] = stoker.Loader(cached, 12)
        assert plain["audio"].shape == (12, 8000 * seconds)
    [doubled] = stoker.Loader(
        stoker.read(words).map_audio(lambda x: 2 * x, audio.Trim(2), sample_rate=8000), 12
    )
    assert torch.equal(doubled["audio"], 2 * plain["audio"])


def test_hugging_faces_audio_columns_are_decoded(tmp_path):
    soundfile.write(tmp_path / "a.wav", samples := noise(0.5), 16000, "FLOAT")
    structs = [{"bytes": (tmp_path / "a.wav").read_bytes(), "path": "x"}, {"bytes": None, "path": "a.wav"}]
    arrays = [{"array": samples.tolist(), "sampling_rate": 16000, "path": None}] * 2
    table = pa.table({"audio": structs, "decoded": arrays, "at": [0.25, 0.25]})
    features = '{"info": {"features": {"audio": {"_type": "Audio", "sampling_rate": 16000}}}}'
    pq.write_table(table.replace_schema_metadata({"huggingface": features}), tmp_path / "a.parquet")
    data = stoker.read(tmp_path / "a.parquet")
    for start, expected in ((None, samples), ("at", samples[4000:])):
        [batch] = stoker.Loader(data.map_audio(start=start).map_audio(column="decoded", start=start), 2)
        assert np.array_equal(batch["audio"], [expected] * 2)
        assert np.array_equal(batch["decoded"], [expected] * 2)


@pytest.mark.parametrize(
    ("mels", "fft", "hop", "rate"), [(128, 400, 160, 16000), (41, 1024, 255, 22050), (40, 154, 80, 8000)]
)
def test_log_mel_is_whispers_with_other_settings_too(mels, fft, hop, rate):
    extractor = pytest.importorskip("transformers").WhisperFeatureExtractor(mels, rate, hop, 1, fft)
    if rate != 16000:
        from transformers.audio_utils import mel_filter_bank

        extractor.mel_filters = mel_filter_bank(fft // 2 + 1, mels, 0, rate / 2, rate, "slaney", "slaney")
    for samples in (noise(0.7, rate), np.sin(np.arange(rate, dtype=np.float32) / 3), np.zeros(9, np.float32)):
        file = encoded(samples, rate, subtype="FLOAT")
        ours = one(file, audio.Trim(1), audio.LogMel(mels, fft, hop), sample_rate=rate)
        assert np.abs(ours - extractor(samples, sampling_rate=rate).input_features[0]).max() < 0.002


@given(st.sampled_from([2, 9, 30, 64, 77, 375, 400]), st.integers(1, 200), st.integers(1, 3000))
def test_the_kernel_and_numpy_give_the_spectrum_of_torchs_stft(size, hop, length):
    samples, window = np.atleast_1d(noise(length, 1)), np.hanning(size + 1)[:-1].astype(np.float32)
    padded = torch.from_numpy(np.pad(samples, size // 2, "reflect"))
    spectrum = torch.stft(
        padded, size, hop, window=torch.from_numpy(window), center=False, return_complex=True
    )
    weights = np.triu(np.random.default_rng(0).random((5, size // 2 + 1), np.float32))
    expected = weights @ spectrum.abs().square().numpy()[:, : length // hop]
    for log_mel in (steps._log_mel, *([steps.native.log_mel] if steps.native and size != 77 else [])):
        log_mel(samples, window, hop, weights, out := np.empty_like(expected))
        least = max(expected.max(initial=0) * 1e-8, 1e-10)
        assert np.allclose(out, np.log10(np.maximum(expected, least)) / 4 + 1, 0, 1e-4)


@pytest.fixture(scope="module")
def whispers_features(public_data):
    """Of the public speech: Stoker's features, and those of Whisper's own extractor."""
    extractor = pytest.importorskip("transformers").WhisperFeatureExtractor()
    paths = [public_data / "audio" / name for name in SPEECH]
    [batch] = stoker.Loader(stoker.read_audio(paths).map_audio(audio.Trim(30), audio.LogMel()), 4)
    assert batch["path"] == SPEECH
    return batch["audio"], extractor(list(map(plainly, paths)), sampling_rate=16000, return_tensors="pt")


def test_log_mel_is_within_0_002_of_whispers_extractor(whispers_features):
    ours, theirs = whispers_features
    assert ours.shape == (4, 80, 3000)
    assert (ours - theirs.input_features).abs().max() < 0.002


def test_whisper_gives_the_same_transcripts_as_through_its_own_processor(whispers_features, public_data):
    transformers, hub = pytest.importorskip("transformers"), pytest.importorskip("huggingface_hub")
    if not isinstance(weights := hub.try_to_load_from_cache(MODEL, "model.safetensors"), str):
        pytest.skip(f"the model is not downloaded: .ci/run has the `hf download {MODEL}` that fetches it")
    folder = weights.removesuffix("model.safetensors")
    processor = transformers.WhisperProcessor.from_pretrained(folder)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder).eval()
    sounds = [plainly(public_data / "audio" / name) for name in SPEECH]
    own = processor(sounds, sampling_rate=16000, return_tensors="pt").input_features
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        tokens = model.generate(torch.cat([whispers_features[0], own]), language="en", max_new_tokens=60)
    finally:
        torch.set_num_threads(threads)
    texts = processor.batch_decode(tokens, skip_special_tokens=True)
    assert texts[:4] == texts[4:]
    assert len(set(texts)) == 4
    assert "native country" in texts[0]


def flac_claiming(samples):
    """The low 36 bits of the eight bytes at 18 are a FLAC file's length."""
    file = encoded(noise(1), format="FLAC")
    return (
        file[:18] + (int.from_bytes(file[18:26], "big") >> 36 << 36 | samples).to_bytes(8, "big") + file[26:]
    )


def test_files_that_were_written_to_a_pipe_are_whole():
    file = encoded(noise(1))
    assert len(one(file[:4] + b"\xff" * 4 + file[8:40] + b"\xff" * 4 + file[44:])) == 16000
    assert np.array_equal(one(flac_claiming(0)), one(flac_claiming(16000)))


@pytest.mark.parametrize("seconds", [4, 40])
def test_a_cut_mp3_is_noticed_whichever_encoder_counted_its_frames(tmp_path, seconds):
    file = write_sound(tmp_path / "a.mp3", noise(seconds, 8000), 8000, "libmp3lame").read_bytes()
    start = file.index(b"Info")
    # FFmpeg gives a file a start only if it knows the encoder's name.
    file = file[:start] + re.sub(b"Lav[fc]|LAME", b"Else", file[start:], count=1)
    assert len(one(file)) >= 16000 * seconds
    with pytest.raises(DataError, match=f"of its {seconds}.. seconds"):
        one(file[: len(file) // 2], audio.Trim(1))


@pytest.mark.parametrize(("format", "subtype"), [("WAV", "GSM610"), ("AU", "G721_32")])
def test_telephone_codecs_are_read_although_they_cannot_seek(format, subtype):
    file = encoded(noise(2), 16000, format, subtype)
    whole = soundfile.read(io.BytesIO(file), dtype="float32")[0]
    assert np.array_equal(one(file), whole)
    assert np.array_equal(one(file, audio.CenterCrop(1)), whole[(len(whole) - 16000) // 2 :][:16000])


def test_a_length_that_ffmpeg_guesses_is_not_relied_on(tmp_path):
    """A silent start has a low bit rate, which makes the file seem far longer."""
    samples = np.concatenate([np.zeros(8 * 16000, np.float32), noise(8)])
    aac = write_sound(tmp_path / "a.aac", samples, 16000, "aac")
    assert stoker.read_audio(aac)[0]["duration"] == pytest.approx(len(heard(aac)) / 16000)
    varying = {"flags": "+qscale", "global_quality": "236"}
    mp3 = write_sound(tmp_path / "a.mp3", samples, 16000, "libmp3lame", varying, {"write_xing": "0"})
    assert stoker.read_audio(mp3)[0]["duration"] > 30
    assert np.allclose(one(mp3.read_bytes()), heard(mp3), atol=1e-4)


def test_bad_files_are_errors_or_are_skipped_and_counted(tmp_path):
    formats = {"wav": "WAV", "flac": "FLAC", "ogg": "OGG", "aiff": "AIFF", "sph": "NIST", "mp3": "MP3"}
    whole = {suffix: encoded(noise(4), format=format) for suffix, format in formats.items()}
    whole["m4a"] = write_sound(tmp_path / "a.m4a", noise(4), 16000, "aac", None, {"movflags": "faststart"})
    whole["m4a"] = whole["m4a"].read_bytes()
    bad = {f"cut.{suffix}": (file[: len(file) * 3 // 4], "cut short") for suffix, file in whole.items()}
    bad |= {
        "mute.m4a": (write_video(tmp_path / "a.mp4", 2).read_bytes(), "no audio track"),
        "weeks.flac": (flac_claiming(2**36 - 1), "claims to last 1,193 hours"),
        "hours.flac": (flac_claiming(2**27), "cut short"),
        "fast.wav": (
            whole["wav"][:24] + (2**30).to_bytes(4, "little") + whole["wav"][28:],
            "samples a second",
        ),
        "none.wav": (encoded(np.zeros(0)), "no samples"),
        "empty.wav": (b"", "is empty"),
        "page.mp3": (b"<html>Not found</html>", "HTML page"),
        "text.wav": (b"Nothing but words. " * 99, "no audio format"),
    }
    (folder := tmp_path / "mixed").mkdir()
    (folder / "good.wav").write_bytes(whole["wav"])
    for name, (file, cause) in bad.items():
        (folder / name).write_bytes(file)
        for crop in ([], [audio.Trim(0.5)]):
            with pytest.raises(DataError, match=f"{re.escape(name)}.*{cause}"):
                stoker.read_audio(folder / name, columns=["audio"]).map_audio(*crop)[0]
    data = stoker.read(folder).map_audio(audio.RandomCrop(1))
    loader = stoker.Loader(data, 4, on_error="skip", max_error_rate=1)
    assert [path for batch in loader for path in batch["path"]] == ["good.wav"]
    assert loader.report().skipped == len(bad)


def test_a_sound_too_long_to_hold_can_still_be_cropped():
    slow = encoded(noise(20000, 1), 1)
    with pytest.raises(DataError, match=r"would take 1\.2 GiB"):
        one(slow)
    assert one(slow, audio.CenterCrop(1)).shape == (16000,)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda data: data.map_audio(audio.LogMel(), audio.Trim(1)), "before LogMel"),
        (lambda data: data.map_audio(audio.LogMel), "is a class"),
        (lambda data: data.map_audio(stoker.image.RandomCrop(4)), "one of stoker.audio's"),
        (lambda data: data.map_audio(audio.Trim(0)), "a positive number"),
        (lambda data: data.map_audio(audio.Trim(160000)), "Are they samples"),
        (lambda data: data.map_audio(sample_rate=16.0), "whole number"),
        (lambda data: data.map_audio(start=1.5), "a column's name"),
        (lambda data: data.map_audio(duration="length"), 'no column "length"'),
        (lambda data: data.map_audio(start="path")[0], "not numbers of seconds"),
        (lambda data: data.map_audio(column="path")[0], "load_files"),
        (lambda data: data.map_audio().map_audio()[0], "holds an array"),
        (lambda data: data.map_audio(lambda samples: None)[0], "returned NoneType"),
    ],
)
def test_what_cannot_work_is_refused(call, message):
    with pytest.raises(ConfigError, match=message):
        call(stoker.from_table({"audio": [encoded(noise(0.1))], "path": ["a.wav"]}))
