"""Divides a pass over a stream among any number of ranks, without counting its rows or asking another rank.

Every row of the pass has a point on a line, on which each lane is `LANE` long. A lane's length is cut into
slots, which its windows take in turn, and a window's rows are spread evenly over its slot. A rank's share is
some stretches of the line. So ranks get whole lanes where there are many, take turns at the windows of a lane
that they share, and divide the rows of a window whose slot they share.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from stoker.plan.lanes import Lanes

LANE = 1 << 32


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
        return -(-self.start * count // self.whole), -(-self.stop * count // self.whole)


def _slots(lanes: Lanes, lane: int) -> int:
    """Returns a power of two that gives each slot several windows, even in a lane that ends early."""
    return 1 << min(max(lanes.expected_windows(lane).bit_length() - 3, 0), 16)


def portion_of(lanes: Lanes, lane: int, window: int, unread: Unread) -> Portion | None:
    """Returns how much of a window lies in a stretch of the line, or None if nothing does."""
    slots = _slots(lanes, lane)
    # With its bits reversed, the windows of neighbouring slots lie evenly all along the lane.
    slot, width = int(f"{window % slots:0{slots.bit_length() - 1}b}"[::-1], 2), LANE // slots
    start, stop = (min(max(edge - lane * LANE - slot * width, 0), width) for edge in unread[:2])
    return Portion(start, stop, width) if start < stop else None


def whole_pass(lanes: Lanes) -> Share:
    return (Unread(0, len(lanes) * LANE),)


def deal(lanes: Lanes, unread: Sequence[Unread], world_size: int) -> list[Share]:
    """Cuts some stretches into a share of about equal size for each rank."""
    stretches = [each for one in sorted(unread, key=lambda one: one.start) for each in _weighed(lanes, one)]
    total, before = sum(weight for _, weight in stretches), 0
    shares: list[list[Unread]] = [[] for _ in range(world_size)]
    for stretch, weight in stretches:
        start, low, high = (
            stretch.start,
            _size_before(lanes, stretch.start),
            _size_before(lanes, stretch.stop),
        )
        for rank in range(before * world_size // total, world_size):
            wanted = total * (rank + 1) // world_size - before
            stop = stretch.stop
            if wanted < weight:
                stop = _cut(
                    lanes, stretch, low + max(wanted, 0) * (high - low) // weight, total // world_size
                )
            if start < stop:
                shares[rank].append(stretch._replace(start=start, stop=stop))
                start = stop
            if start == stretch.stop:
                break
        before += weight
    return list(map(tuple, shares))


def _size_before(lanes: Lanes, point: int) -> int:
    """Returns the expected size of all that lies before a point, times `LANE`."""
    lane, within = divmod(point, LANE)
    return lanes.before[lane] * LANE + (within and within * lanes.sizes[lane])


def _weighed(lanes: Lanes, unread: Unread) -> Iterator[tuple[Unread, int]]:
    """Yields a stretch with its expected size. A lane that has been begun comes apart from the rest."""
    lane = unread.start // LANE
    if unread.window or unread.row:
        begun, windows = (
            unread._replace(stop=min(unread.stop, (lane + 1) * LANE)),
            lanes.expected_windows(lane),
        )
        size = _size_before(lanes, begun.stop) - _size_before(lanes, begun.start)
        yield begun, max(size * max(windows - unread.window, 1) // windows, 1)
        unread = Unread(begun.stop, unread.stop)
    if unread.start < unread.stop:
        yield unread, _size_before(lanes, unread.stop) - _size_before(lanes, unread.start)


def _cut(lanes: Lanes, stretch: Unread, size: int, share: int) -> int:
    """Returns the point of a stretch that has about `size` before it."""
    lane = bisect_right(lanes.before, size // LANE) - 1
    point = lane * LANE + (size - lanes.before[lane] * LANE) // lanes.sizes[lane]
    # A sliver of a long lane would make its rank decompress many windows for each that it uses.
    near = min(share // lanes.sizes[lane], LANE) // 8 if _slots(lanes, lane) > 1 else 0
    edges = max(lane * LANE, stretch.start), min((lane + 1) * LANE, stretch.stop)
    return next((edge for edge in edges if abs(edge - point) < near), point)
