"""Reads stretches of a sound: with libsndfile where it is exact, and otherwise with FFmpeg."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from stoker.core.buffers import read_buffers
from stoker.core.errors import DataError, printable
from stoker.core.fork_gate import fork_gate
from stoker.media.files import Media, checked_seconds, damaged, reading

Samples = NDArray[np.float32]

#: The most values that one read may give, which is 1 GiB: 4.6 hours at 16 kHz.
MOST_VALUES = 1 << 28
_HIGHEST_RATE = 10_000_000
#: MP3 is not among these, since libsndfile guesses its length and stops reading there.
_FOR_LIBSNDFILE = (b"RIFF", b"RIFX", b"RF64", b"riff", b"fLaC", b"OggS", b"FORM", b"NIST", b".snd", b"caff")
_UNKNOWN_LENGTH = 2**63 - 1
#: libsndfile reads what is left of a file that is cut short, and mentions that only in its log.
_SHORT_DATA = re.compile(
    r"^ *(?:data|SSND|Data Size|riff|Riff size) *: (\d+) \(should be (\d+)\)", re.MULTILINE
)
#: The sizes that FFmpeg, arecord and SoX put in a header that they write to a pipe.
_PLACEHOLDERS = (0xFFFFFFFF, 0x7FFFFFFF, 0x80000000, *range(0x7FFFF000 - 64, 0x7FFFF001))
_SPHERE_LENGTH = re.compile(rb"NIST_1A.*?\nsample_count -i (\d+)", re.DOTALL)
_MP3_COUNT = re.compile(rb"(Xing|Info)\0\0\0[\1\3\5\7\x09\x0b\x0d\x0f]|VBRI")
#: Encoders differ in whether their count has the padding, and the frame that holds the count.
_MP3_SLACK_SECONDS = 0.2
#: FFmpeg decodes a sound up to this long whole, which tells its exact length.
_SHORT_SECONDS = 30
#: soxr's filter reaches fewer samples than this, at the lower of the two rates.
_FILTER_REACH = 256


@dataclass(frozen=True)
class Sound:
    rate: int
    #: The number of samples in each channel.
    length: int
    #: Returns the samples from a start to a stop, shaped (samples, channels).
    read: Callable[[int, int], Samples]

    def __post_init__(self) -> None:
        if not 0 < self.rate <= _HIGHEST_RATE:
            raise damaged(f"it claims {self.rate:,} samples a second")
        if not checked_seconds(self.length / self.rate):
            raise damaged("it holds no samples")

    @staticmethod
    def of(samples: Samples, rate: int) -> Sound:
        return Sound(rate, len(samples), lambda start, stop: samples[start:stop])

    def length_at(self, rate: int) -> int:
        return (2 * self.length * rate + self.rate) // (2 * self.rate)

    def resampled(self, start: int, stop: int, rate: int, *, mono: bool) -> Samples:
        """Returns a stretch of the sound at another rate, as resampling all of it would give."""
        if rate == self.rate:
            return _mixed(self.read(start, stop), mono)
        # The two rates have a sample at the same instant once in each period, so the read begins at one.
        common = math.gcd(rate, self.rate)
        given, made = self.rate // common, rate // common
        reach = _FILTER_REACH * max(rate // self.rate + 1, 1)
        first, last = max(start - reach, 0) // made, -(-(stop + reach) // made)
        samples = _mixed(self.read(first * given, min(last * given, self.length)), mono)
        _refuse_too_many((stop - start) * samples.shape[1])
        return soxr.resample(samples, self.rate, rate)[start - first * made : stop - first * made]


def _mixed(samples: Samples, mono: bool) -> Samples:
    if not mono or samples.shape[1] == 1:
        return samples
    # NumPy's own mean is ten times slower along so short an axis.
    return (sum(samples.T[1:], samples.T[0]) / np.float32(samples.shape[1]))[:, None]


def _refuse_too_many(values: int) -> None:
    if values > MOST_VALUES:
        raise DataError(
            f"the sound would take {4 * values / 2**30:,.1f} GiB once decoded, and the limit is 1 GiB. If "
            "it is that long, read a part of it with a crop, or with start= and duration=."
        )


@contextlib.contextmanager
def open_sound(media: Media) -> Iterator[Sound]:
    with _by_libsndfile(media) as sound:
        if sound:
            yield sound
            return
    from stoker.media.containers import header_seconds, open_track

    with open_track(media, "audio") as stream:
        sound = _by_ffmpeg(stream)
        if stream.container.format.name == "mp3":
            _refuse_cut_mp3(media, sound.length / sound.rate, header_seconds(stream) or 0)
        yield sound


def seconds_of(media: Media) -> float:
    """Returns a sound's duration from its header."""
    with _by_libsndfile(media) as sound:
        if sound:
            return sound.length / sound.rate
    from stoker.media import containers

    return containers.seconds_of(media, "audio")


@contextlib.contextmanager
def _by_libsndfile(media: Media) -> Iterator[Sound | None]:
    """Gives None for a file that is left to FFmpeg."""
    with reading(media) as (reader, head, _), contextlib.ExitStack() as stack:
        file = _opened(media, reader) if head.startswith(_FOR_LIBSNDFILE) else None
        if file is None or stack.enter_context(file).frames == _UNKNOWN_LENGTH or "MPEG" in file.subtype:
            yield None
            return
        _refuse_cut_short(file, head)

        def read(start: int, stop: int) -> Samples:
            _refuse_too_many((stop - start) * file.channels)
            try:
                if file.format == "FLAC" and stop < file.frames:
                    # This fails in a file that is cut short, wherever the crop lies.
                    file.seek(file.frames - 1)
                if file.seekable() and file.tell() != start:
                    file.seek(start)
                samples = file.read(out=read_buffers.pool.empty((stop - start, file.channels), np.float32))
            except soundfile.LibsndfileError as error:
                raise damaged(printable(error.error_string).rstrip(".")) from error
            if len(samples) < stop - start:
                raise damaged(f"it has {start + len(samples):,} of its {file.frames:,} samples")
            return samples

        sound = Sound(file.samplerate, file.frames, read)
        if not file.seekable():
            # Telephone codecs such as GSM can be decoded only from their start, and only once.
            whole = functools.cache(lambda: read(0, file.frames))
            sound = replace(sound, read=lambda start, stop: whole()[start:stop])
        yield sound


def _opened(media: Media, reader: Any) -> Any:
    if isinstance(media, bytes) and hasattr(os, "memfd_create"):
        # libsndfile reads a descriptor without the GIL, which a file object takes for every few kilobytes.
        with open(os.memfd_create("sound"), "wb") as copy:
            copy.write(media)
            copy.seek(0)
            # It gets one of its own, since some releases close it on failure even when told not to.
            reader = os.dup(copy.fileno())
    # soundfile holds a lock of its own while it opens a file, which a fork must not copy.
    fork_gate.enter()
    try:
        return soundfile.SoundFile(reader)
    except soundfile.LibsndfileError:
        return None
    finally:
        fork_gate.leave()


def _refuse_cut_short(file: Any, head: bytes) -> None:
    log = file.extra_info
    for claimed, found in (map(int, pair) for pair in _SHORT_DATA.findall(log)):
        if claimed > found and claimed not in _PLACEHOLDERS:
            raise damaged(f"it has {found:,} of its {claimed:,} bytes of samples")
    if (sphere := _SPHERE_LENGTH.match(head)) and int(sphere[1]) > file.frames:
        raise damaged(f"it has {file.frames:,} of its {int(sphere[1]):,} samples")
    if "Junk after the last page" in log:
        raise damaged("it ends inside a page")


def _by_ffmpeg(stream: Any) -> Sound:
    from stoker.media.containers import header_seconds

    rate, seconds = stream.codec_context.sample_rate, header_seconds(stream) or 0
    # Other containers round their timestamps or seek by guessing, so a place in them has to be counted.
    seeks = stream.container.format.name.startswith(("mov,", "mp3")) and 1 / stream.time_base >= rate
    if seeks and seconds > _SHORT_SECONDS:
        length = max((end for end, _ in _pieces(stream, int(seconds * rate))), default=0)
        return Sound(rate, length, lambda start, stop: _joined(_pieces(stream, start), start, stop))
    return Sound.of(_joined(_pieces(stream, None), 0, math.inf), rate)


def _refuse_cut_mp3(media: Media, found: float, claimed: float) -> None:
    """Takes seconds. Those that are `claimed` are FFmpeg's guess, unless the first frame counts the rest."""
    if found < claimed - _MP3_SLACK_SECONDS:
        with reading(media) as (reader, head, _):
            if head.startswith(b"ID3"):
                reader.seek(10 + sum(byte << 7 * place for place, byte in enumerate(head[9:5:-1])))
            if _MP3_COUNT.search(reader.read(4096)):
                raise damaged(f"it has {found:,.1f} of its {claimed:,.1f} seconds")


def _pieces(stream: Any, start: int | None) -> Iterator[tuple[int, Samples]]:
    """Decodes from some way before a sample, or all of a fresh stream. Each piece comes with its end."""
    import av

    from stoker.media.containers import is_mp4

    rate, origin = stream.codec_context.sample_rate, stream.start_time or 0
    if start is not None:
        # A decoder needs the packets before the first wanted one. A second of them is plenty.
        goal = origin + int((start / rate - 1) / stream.time_base)
        stream.container.seek(goal if is_mp4(stream) else max(goal, 0), stream=stream)
    converter, end = av.AudioResampler("flt"), 0 if start is None else None
    for frame in stream.container.decode(stream):
        if frame.sample_rate != rate:
            raise damaged(f"its rate changes from {rate:,} to {frame.sample_rate:,} samples a second")
        if end is None:
            end = round((frame.pts - origin) * stream.time_base * rate)
        for converted in converter.resample(frame):
            end += converted.samples
            yield end, converted.to_ndarray().reshape(converted.samples, -1)


def _joined(pieces: Iterator[tuple[int, Samples]], start: int, stop: float) -> Samples:
    kept, end = [], 0
    for end, samples in pieces:
        if end > start:
            begin = end - len(samples)
            kept.append(samples[max(start - begin, 0) : int(min(stop, end)) - begin])
            _refuse_too_many((end - start) * samples.shape[1])
        if end >= stop:
            break
    if not kept or (stop < math.inf and sum(map(len, kept)) != stop - start):
        raise damaged("samples are missing")
    return np.concatenate(kept)
