"""Divides a pass over a stream among any number of ranks, without counting its rows or asking another rank.

The pass is laid out on a line of whole numbers, on which lane n takes the points from n x `LANE` up to
(n + 1) x `LANE`. Every row has a point, and a rank's share is some stretches of the line:

    |------------- lane 0 -------------|------------- lane 1 -------------|
    |     slot 0     |      slot 1     |     slot 0     |      slot 1     |
    | windows 0, 2.. | windows 1, 3..  | windows 0, 2.. | windows 1, 3..  |
    |------- rank 0 -------|------- rank 1 -------|------- rank 2 --------|

A lane is cut into equal slots, which its windows take in turn, and a window's rows are spread evenly over its
slot. So where lanes are many, a rank gets whole lanes. Ranks that share a lane take turns at its windows, and
ranks that share a slot divide the rows of each of its windows.

Lanes differ in size, so the line is not cut at equal distances, but at equal expected sizes. All sizes here
are multiplied by `LANE`, which keeps the arithmetic in whole numbers and so equal on every machine.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from stoker.plan.lanes import Lanes

#: The number of points in a lane.
LANE = 1 << 32
#: A slot is to have at least 2 ** 2 of a lane's expected windows, so that it has some even if the lane ends
#: early. A lane has at most 2 ** 16 slots, which leaves each enough points to divide a window's rows finely.
_WINDOWS_IN_A_SLOT_BITS, _MOST_SLOT_BITS = 2, 16
#: A cut moves to the edge of its lane if that changes a share by less than one part in so many.
_SLIVER = 8


class Unread(NamedTuple):
    """A stretch of the line. In its first lane, all that comes before `row` of `window` has been used."""

    start: int
    stop: int
    window: int = 0
    row: int = 0
    #: Of a window that is open: its number of rows, their digest, and its reader's bookmark.
    rows: int = 0
    digest: str = ""
    bookmark: Any = None

    def by_lane(self) -> Iterator[tuple[int, Unread]]:
        """Yields each of its lanes, with all that is left of the stretch from that lane on."""
        first = self.start // LANE
        yield first, self
        for lane in range(first + 1, -(-self.stop // LANE)):
            yield lane, Unread(lane * LANE, self.stop)


#: What a rank has yet to read of one pass.
Share = tuple[Unread, ...]


class Portion(NamedTuple):
    """The part of a window's slot that a rank has: from `start` to `stop`, of `whole`."""

    start: int
    stop: int
    whole: int

    def rows(self, count: int) -> tuple[int, int]:
        """Returns the first of the rank's rows in a window of `count` rows, and the one after its last."""
        return -(-self.start * count // self.whole), -(-self.stop * count // self.whole)


def _slot_bits(lanes: Lanes, lane: int) -> int:
    """Returns n for a lane of 2 ** n slots."""
    window_bits = lanes.expected_windows(lane).bit_length() - 1
    return min(max(window_bits - _WINDOWS_IN_A_SLOT_BITS, 0), _MOST_SLOT_BITS)


def _slot_of(window: int, bits: int) -> int:
    """Reverses the window's last bits, so that any run of slots has windows from all along the lane."""
    return int(f"{window % (1 << bits):0{bits}b}"[::-1], 2)


def portion_of(lanes: Lanes, lane: int, window: int, unread: Unread) -> Portion | None:
    """Returns how much of a window lies in a stretch of the line, or None if nothing does."""
    bits = _slot_bits(lanes, lane)
    width = LANE >> bits
    slot_start = lane * LANE + _slot_of(window, bits) * width
    start, stop = (min(max(edge - slot_start, 0), width) for edge in (unread.start, unread.stop))
    return Portion(start, stop, width) if start < stop else None


def whole_pass(lanes: Lanes) -> Share:
    return (Unread(0, len(lanes) * LANE),)


def deal(lanes: Lanes, unread: Sequence[Unread], world_size: int) -> list[Share]:
    """Cuts some stretches into a share of about equal size for each rank."""
    in_order = sorted(unread, key=lambda one: one.start)
    stretches = [each for one in in_order for each in _with_sizes_left(lanes, one)]
    total, dealt = sum(size for _, size in stretches), 0
    share_size = total // world_size
    shares: list[list[Unread]] = [[] for _ in range(world_size)]
    for stretch, size in stretches:
        # The stretch goes to the first rank that has room, and what does not fit goes on to the next ones.
        start = stretch.start
        for rank in range(dealt * world_size // total, world_size):
            # How much of the stretch, from its start, this rank and the earlier ones have room for.
            room = total * (rank + 1) // world_size - dealt
            stop = stretch.stop if room >= size else _cut(lanes, stretch, max(room, 0), size, share_size)
            if start < stop:
                shares[rank].append(stretch._replace(start=start, stop=stop))
                start = stop
            if start == stretch.stop:
                break
        dealt += size
    return list(map(tuple, shares))


def _size_before(lanes: Lanes, point: int) -> int:
    """Returns the expected size of all that lies before a point."""
    lane, within = divmod(point, LANE)
    # The end of the line lies in no lane.
    return lanes.before[lane] * LANE + (within * lanes.sizes[lane] if within else 0)


def _size_of(lanes: Lanes, stretch: Unread) -> int:
    return _size_before(lanes, stretch.stop) - _size_before(lanes, stretch.start)


def _with_sizes_left(lanes: Lanes, unread: Unread) -> Iterator[tuple[Unread, int]]:
    """Yields a stretch with the expected size of its unread rows.

    If its first lane has been begun, that comes as a stretch of its own, since only a part of it is left.
    """
    if unread.window or unread.row:
        lane = unread.start // LANE
        begun = unread._replace(stop=min(unread.stop, (lane + 1) * LANE))
        windows = lanes.expected_windows(lane)
        windows_left = max(windows - unread.window, 1)
        yield begun, max(_size_of(lanes, begun) * windows_left // windows, 1)
        unread = Unread(begun.stop, unread.stop)
    if unread.start < unread.stop:
        yield unread, _size_of(lanes, unread)


def _cut(lanes: Lanes, stretch: Unread, part: int, whole: int, share_size: int) -> int:
    """Returns the point that has about `part` / `whole` of the stretch's size before it."""
    size = _size_before(lanes, stretch.start) + part * _size_of(lanes, stretch) // whole
    lane = bisect_right(lanes.before, size // LANE) - 1
    point = lane * LANE + (size - lanes.before[lane] * LANE) // lanes.sizes[lane]
    # A sliver of a long lane would make its rank decompress many windows for each that it uses.
    near = min(share_size // lanes.sizes[lane], LANE) // _SLIVER if _slot_bits(lanes, lane) else 0
    edges = max(lane * LANE, stretch.start), min((lane + 1) * LANE, stretch.stop)
    return next((edge for edge in edges if abs(edge - point) < near), point)
