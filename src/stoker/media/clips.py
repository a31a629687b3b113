"""Chooses a clip's frames, and decodes as little of the video as gives exactly those.

Frames are numbered as decoding from the start gives them. Where timestamps can be relied on, a clip is found
by seeking to the key frame before it. Anywhere else, and whenever seeking does not give the expected frames,
the video is decoded from its start.
"""

from __future__ import annotations

import bisect
import contextlib
import itertools
import math
import os
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import av
import numpy as np
from av.sidedata.sidedata import SideDataContainer
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from stoker.core.cores import allowed_cores
from stoker.core.errors import DataError
from stoker.media.containers import header_seconds, is_mp4, open_track, packets_of
from stoker.media.files import Media, checked_seconds, damaged

#: Is given a frame's places in the clip, and its upright RGB pixels as HWC. A place may be given again.
Take = Callable[[list[int], NDArray[np.uint8]], None]

#: In these containers every packet has the time at which its frame is shown.
_TIMED = ("mov,", "matroska", "mpegts", "flv", "ivf")
#: No codec stores more than this many frames ahead of one that is shown before them.
_MOST_REORDERED = 16
#: The first key frame is looked for among so many packets.
_MOST_BEFORE_A_KEY = 600
#: A file without an index of frames has them counted if it is this small, and else estimated from its rate.
_COUNTED_BYTES = 1 << 20
#: Matroska rounds times to milliseconds. Less is allowed for where frames are as close as that.
_ROUNDING_SECONDS = 0.0015
#: Frames that are further apart than this are sought separately, even without an index of key frames.
_FAR_SECONDS = 30
#: A decoder would otherwise paint over damage.
_STRICT = {"err_detect": "explode"}

_converters = threading.local()
#: Many threads may be fetching clips from a store. Only so many decode at once, which bounds their memory.
_decoders = threading.Semaphore(allowed_cores())
os.register_at_fork(after_in_child=lambda: globals().update(_decoders=threading.Semaphore(allowed_cores())))


@dataclass(frozen=True)
class Clip:
    """The arguments of `map_video` that choose frames."""

    frames: int
    stride: int = 1
    fps: float | None = None
    place: str = "center"


class _Inexact(Exception):
    """Seeking has not given what decoding from the start would."""


def decode_clip(media: Media, clip: Clip, take: Take, draw: float = 0.5, start: float | None = None) -> None:
    """`draw` is from 0 to 1 and places a random clip. `start` is in seconds from the first frame."""
    with open_track(media, "video") as stream:
        track = _Track(stream)
        numbers, times = _chosen(track, clip, draw if clip.place == "random" else 0.5, start)
        if track.seeks:
            with contextlib.suppress(_Inexact, av.InvalidDataError, av.error.PermissionError):
                if times:
                    return _seek_times(track, times, _Pixels(take))
                return _seek_run(track, numbers, draw, start, _Pixels(take))
    with open_track(media, "video") as stream:
        _count_to(stream, numbers, _Pixels(take))


def decode_all(media: Media) -> None:
    """Raises the error of a video that is damaged anywhere."""
    with open_track(media, "video") as stream:
        _count_to(stream, [2**62], lambda places, frame: None)


class _Track:
    """How many frames a video has and when each is shown, in the ticks of its time base."""

    def __init__(self, stream: Any) -> None:
        self.stream, self.second = stream, float(1 / stream.time_base)
        self._period = self.second / float(stream.average_rate or stream.guessed_rate or 25)
        self.rounding = min(_ROUNDING_SECONDS * self.second, max(0.4 * self._period, 0.5))
        name, entries = stream.container.format.name, stream.index_entries
        self.seeks = name.startswith(_TIMED) or (name == "avi" and not stream.codec_context.has_b_frames)
        self.origin = stream.start_time or 0
        self.time_of: Callable[[int], float]
        is_indexed = is_mp4(stream) and stream.frames == len(entries) > 0
        if is_indexed and entries[0].is_keyframe and not (entries[0].is_discard or entries[-1].is_discard):
            self.count, self.time_of = len(entries), self._from_index(entries)
        else:
            self.count, self.time_of = self._from_packets()
        if not self.count:
            raise damaged("it has no frames")
        checked_seconds((self.time_of(self.count - 1) - self.origin) / self.second)

    def _from_index(self, entries: Any) -> Callable[[int], float]:
        """The index has the times of decoding, which are those of showing a few frames late."""
        delay, last = max(entries.search_timestamp(self.origin, any_frame=True), 0), len(entries) - 1
        shift = self.origin - entries[delay].timestamp
        return lambda n: (
            entries[min(n + delay, last)].timestamp + shift + max(n + delay - last, 0) * self._period
        )

    def _from_packets(self) -> tuple[int, Callable[[int], float]]:
        """Reads the times of the last frames, or of all. Those before them are taken to be evenly spaced."""
        stream, times = self.stream, list[int]()
        packets, late = self._find_start()
        if late is not None:
            self.origin = max(self.origin, late)
        if self.seeks and stream.container.size > _COUNTED_BYTES and (seconds := header_seconds(stream)):
            with contextlib.suppress(_Inexact):
                times = self.window(self.origin + seconds * self.second, math.inf, 0, 0)[1]
            if times:
                before = max(round((times[0] - self.origin) / self._period), 0)
                period = (times[0] - self.origin) / max(before, 1)
                return before + len(
                    times
                ), lambda n: times[n - before] if n >= before else self.origin + n * period
            self._seek(self.origin - self.second)
            packets = packets_of(stream)
        found = [packet.pts for packet in packets if not packet.is_discard]
        self.seeks &= bool(found) and None not in found and len(set(found)) == len(found)
        if not self.seeks:
            return len(found), lambda n: self.origin + n * self._period
        times = sorted(time for time in found if late is None or time >= self.origin) or sorted(found)
        self.origin = times[0]
        return len(times), times.__getitem__

    def _find_start(self) -> tuple[Iterator[Any], int | None]:
        """Returns all packets, and the time of the first key frame if the video begins before that.

        A capture may begin so. Decoders show nothing until the key frame, except for that of MPEG-4.
        """
        packets, start = packets_of(self.stream), []
        if self.seeks and self.stream.codec_context.name != "mpeg4":
            for packet in itertools.islice(packets, _MOST_BEFORE_A_KEY):
                start.append(packet)
                if packet.is_keyframe:
                    break
        is_late = len(start) > 1 and start[-1].is_keyframe
        return itertools.chain(start, packets), start[-1].pts if is_late else None

    def number_at(self, time: float) -> int:
        """Returns the number of the frame that is being shown at a time."""
        return max(bisect.bisect_right(range(self.count), time + self.rounding, key=self.time_of) - 1, 0)

    def end(self) -> float:
        last = self.time_of(self.count - 1)
        return last + max(self._period, last - self.time_of(max(self.count - 2, 0)))

    def window(self, first: float, last: float, before: int, after: int) -> tuple[list[Any], list[int]]:
        """Returns packets from a key frame on, and the ascending times of the frames that they can give.

        Those are the frames from `first` to `last`, with so many more before and after. Where the video ends
        sooner, that many more are before.
        """
        back = before * self._period - self.rounding
        while True:
            goal = first - back
            self._seek(goal)
            packets, later = [], 0
            for packet in itertools.dropwhile(lambda one: not one.is_keyframe, packets_of(self.stream)):
                if packet.pts is None or packet.is_corrupt:
                    raise _Inexact
                packets.append(packet)
                if (later := later + (packet.pts > last + self.rounding)) > after + _MOST_REORDERED:
                    break
            times = sorted(one.pts for one in packets if one.pts >= packets[0].pts and not one.is_discard)
            reaches = (
                bisect.bisect_right(times, first + self.rounding) > before and len(times) > before + after
            )
            if reaches or (times and times[0] <= self.origin + self.rounding):
                return packets, times
            if goal < self.origin - self.second:
                raise _Inexact
            back = 2 * max(back, 0) + self.second / 2

    def _seek(self, time: float) -> None:
        try:
            self.stream.container.seek(math.floor(time), stream=self.stream)
        except av.error.PermissionError:  # which is FFmpeg's answer to a time before the first in the index
            self.stream.container.seek(self.origin, stream=self.stream, backward=False)

    def decode(self, packets: list[Any], wanted: dict[int, list[int]], give: Any) -> None:
        """Decodes the frames at the `wanted` times, each from its own key frame, and gives their places."""
        codec = self.stream.codec_context
        order = {packet.pts: index for index, packet in enumerate(packets)}
        keys = [packet.pts for packet in packets if packet.is_keyframe]
        # In H.264 no frame depends on one that is marked so. In HEVC, those of a higher layer may.
        skips = codec.name == "h264"
        # After a key frame that earlier frames lean on, its decoder reports the lack of what came before.
        is_open = any(one.is_keyframe and after.pts < one.pts for one, after in itertools.pairwise(packets))
        codec.options |= {} if skips and is_open else _STRICT
        for after, group in itertools.groupby(sorted(wanted), lambda time: bisect.bisect_right(keys, time)):
            key, own, seen = keys[after - 1], list(group), list[int]()
            run = packets[order[key] : max(map(order.__getitem__, own)) + 1]
            for packet in (*run, None):
                if skips and packet is not None:
                    codec.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
                for frame in codec.decode(packet):
                    if frame.pts is None or frame.is_corrupt or (frame.pts == key and not frame.key_frame):
                        raise _Inexact
                    seen.append(frame.pts)
                    if frame.pts in own:
                        give(wanted[frame.pts], frame)
            codec.flush_buffers()
            expected = own if skips else (one.pts for one in run if one.pts >= key and not one.is_discard)
            if len(order) < len(packets) or seen != sorted(set(seen)) or not set(seen).issuperset(expected):
                raise _Inexact


def _chosen(track: _Track, clip: Clip, draw: float, start: float | None) -> tuple[list[int], list[float]]:
    """Returns the numbers of a clip's frames, and their times too unless they are a run of even strides."""
    last, steps = track.count - 1, range(clip.frames)

    def first_of(latest: int) -> int:
        return latest // 2 if clip.place == "center" else int(draw * (latest + 1))

    if clip.place == "uniform":
        spread = np.linspace(0, max(last, clip.frames - 1), clip.frames) if clip.frames > 1 else [last // 2]
        numbers = np.minimum(np.rint(spread), last).astype(int).tolist()
        # The index only estimates when the last frame is shown.
        return numbers, [track.time_of(n) if n < last else track.end() - 2 * track.rounding for n in numbers]
    begin = None if start is None else track.origin + start * track.second
    if begin is not None and begin >= track.end():
        length = (track.end() - track.origin) / track.second
        raise DataError(
            f"the clip starts at {start:g} seconds, but the video lasts {length:g}. Mend the row."
        )
    if clip.fps is None:
        room = max(last - clip.stride * steps[-1], 0)
        first = first_of(room) if begin is None else track.number_at(begin)
        return [first + clip.stride * step for step in steps], []
    gap = clip.stride / clip.fps * track.second
    if begin is None:
        begin = track.time_of(first_of(track.number_at(track.time_of(last) - gap * steps[-1])))
    times = [min(begin + gap * step, track.end()) for step in steps]
    return list(map(track.number_at, times)), times


def _seek_run(track: _Track, numbers: list[int], draw: float, start: float | None, give: Any) -> None:
    span = numbers[-1] - numbers[0]
    if start is None:
        # Times may be estimates. Finding a late clip by a late frame of it lets the last frames be reached.
        before = min(int(draw * span), max(track.count - 3 - numbers[0], 0))
        time = track.time_of(numbers[0] + before)
    else:
        before, time = 0, track.origin + start * track.second
    packets, times = track.window(time, time, before, span - before)
    first = bisect.bisect_right(times, time + track.rounding) - 1 - before
    first = max(first if start is not None else min(first, len(times) - 1 - span), 0)
    chosen = [times[min(first + number - numbers[0], len(times) - 1)] for number in numbers]
    with _decoders:
        track.decode(packets, _places(chosen), give)


def _seek_times(track: _Track, wanted: list[float], give: Any) -> None:
    def stretch(place: int) -> tuple[int, float]:
        time = wanted[place] + track.rounding
        key = track.stream.index_entries.search_timestamp(math.floor(time))
        return key, time // (_FAR_SECONDS * track.second)

    for places in [list(group) for _, group in itertools.groupby(range(len(wanted)), stretch)]:
        packets, times = track.window(wanted[places[0]], wanted[places[-1]], 0, 0)
        chosen = [times[max(bisect.bisect_right(times, wanted[at] + track.rounding) - 1, 0)] for at in places]
        with _decoders:
            track.decode(packets, _places(chosen, places[0]), give)


def _count_to(stream: Any, numbers: list[int], give: Any) -> None:
    """Decodes from the start. The last frame stands in for those that the video lacks."""
    wanted, frame = _places(numbers), None
    stream.codec_context.options |= _STRICT
    for number, frame in enumerate(_frames_of(stream)):
        if number in wanted:
            give(wanted.pop(number), frame)
        if not wanted:
            return
    if frame is None:
        raise damaged("it has no frames")
    give([place for places in wanted.values() for place in places], frame)


def _frames_of(stream: Any) -> Iterator[Any]:
    for packet in itertools.chain(packets_of(stream), [None]):
        frames = stream.decode(packet)
        if (packet and packet.is_corrupt) or any(frame.is_corrupt for frame in frames):
            raise damaged("a frame is incomplete")
        yield from frames


def _places(frames: Sequence[int], first: int = 0) -> dict[int, list[int]]:
    places: dict[int, list[int]] = {}
    for place, frame in enumerate(frames, first):
        places.setdefault(frame, []).append(place)
    return places


class _Pixels:
    """Converts a clip's frames by their own matrix and range, at the size of the first, and turns them."""

    def __init__(self, take: Take) -> None:
        self._take = take
        self._size: tuple[int, int] | None = None
        self._turn = (1, 0, 0, 1)

    def __call__(self, places: list[int], frame: Any) -> None:
        if self._size is None:
            self._size = frame.width, frame.height
            # `frame.side_data` would make a cycle, which keeps the frame until the next garbage collection.
            if matrix := SideDataContainer(frame).get("DISPLAYMATRIX"):
                self._turn = struct.unpack_from("=ii4xii", bytes(matrix))
        if not hasattr(_converters, "own"):
            _converters.own = VideoReformatter()
        # With a fourth byte, a pixel is one number, and turning a frame is several times quicker.
        [plane] = _converters.own.reformat(frame, *self._size, "rgba", threads=1).planes
        pixels: Any = np.ndarray((*self._size[::-1], 4), np.uint8, plane, strides=(plane.line_size, 4, 1))
        a, b, c, d = self._turn
        if b or c or a < 0 or d < 0:
            words = pixels.view(np.uint32)[..., 0]
            words, down, across = (words.T, b, c) if abs(b) > abs(a) else (words, d, a)
            words = words[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1]
            pixels = np.ascontiguousarray(words)[..., None].view(np.uint8)
        self._take(places, pixels[..., :3])
