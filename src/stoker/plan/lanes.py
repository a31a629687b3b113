"""The plan of one pass over a stream's files: which of their stretches make up each window.

A *track* is a file, or a stretch of one that can be entered in the middle. A *lane* is a few tracks that are
read side by side: its window number j takes the j-th piece of each. Nobody knows where a compressed file
ends, so nobody knows how many windows a lane has. Checkpoints depend on all of this arithmetic.
"""

from __future__ import annotations

from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.core.keys import Ints
from stoker.plan.permutation import shuffled

#: An offset beyond the end of any file.
END = 1 << 62
#: How many large tracks a shuffled window draws on. Each may hold a decompressor open.
_WIDTH = 8
#: A file that can be entered anywhere is cut into tracks of about this many windows' size.
_TRACK_WINDOWS = 16
#: The most tracks of one file, and of one lane. A window has to open all of a lane's small files.
_MOST_TRACKS = 256


class Track(NamedTuple):
    file: int
    start: int
    stop: int
    #: The expected distance from its start to its end.
    size: int


class Lanes:
    def __init__(
        self, sizes: Ints, seeks: NDArray[np.bool_], window: int, key: int | None, *, starts_small: bool
    ) -> None:
        """`key` shuffles the tracks. With `starts_small`, a long lane's first window is a small one."""
        self.window, self.is_shuffled = window, key is not None
        self._small, self._starts_small = window // _WIDTH, starts_small
        tracks = []
        for file, (size, is_cut) in enumerate(zip(sizes.tolist(), seeks.tolist(), strict=True)):
            count = self._tracks_in(size, len(sizes)) if is_cut and key is not None else 1
            starts = [size * track // count for track in range(count)]
            stops = [*starts[1:], END]
            tracks += [
                Track(file, a, b, max(min(b, size) - a, 1)) for a, b in zip(starts, stops, strict=True)
            ]
        if key is not None:
            tracks = [tracks[index] for index in shuffled(len(tracks), key).tolist()]
        self.tracks = self._grouped(tracks, 1 if key is None else _WIDTH)
        #: The expected size of each lane, and of all the lanes before it.
        self.sizes = [sum(track.size for track in lane) for lane in self.tracks]
        self.before = [0, *accumulate(self.sizes)]

    def _tracks_in(self, size: int, files: int) -> int:
        to_fill_a_lane = min(size // max(self._small, 1), -(-_WIDTH // files))
        return max(to_fill_a_lane, min(size // (_TRACK_WINDOWS * self.window), _MOST_TRACKS), 1)

    def _grouped(self, tracks: list[Track], width: int) -> list[list[Track]]:
        lanes: list[list[Track]] = [[]]
        large = small_size = 0
        for track in tracks:
            if large == width or 2 * small_size >= self.window or len(lanes[-1]) == _MOST_TRACKS:
                lanes.append([])
                large = small_size = 0
            lanes[-1].append(track)
            large += track.size > self._small
            small_size += track.size * (track.size <= self._small)
        return lanes

    def __len__(self) -> int:
        return len(self.tracks)

    def expected_windows(self, lane: int) -> int:
        return -(-self.sizes[lane] // self.window)

    def pieces(self, lane: int, number: int) -> dict[Track, tuple[int, int]]:
        """Returns the offsets between which a window reads each track. Small ones lie whole in the first."""
        large = sum(track.size for track in self.tracks[lane] if track.size > self._small)
        head_start = self.window - self._small if self._starts_small and large > self.window else 0
        edges = [max(edge * self.window - head_start, 0) for edge in (number, number + 1)]
        pieces = {}
        for track in self.tracks[lane]:
            if track.size > self._small:
                start, stop = (track.start + edge * track.size // large for edge in edges)
                if start < track.stop:
                    pieces[track] = start, min(stop, track.stop)
            elif not number:
                pieces[track] = track.start, track.stop
        return pieces
