"""Where a rank stands in a stream, and how the positions of all ranks become those of other ranks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stoker.core.errors import ConfigError
from stoker.core.keys import derive
from stoker.plan.lanes import Lanes
from stoker.plan.shares import Share, deal, whole_pass
from stoker.streams.program import Part, Tree

#: A default window is small enough for a quick start and a mix of many parts. For large rows it grows towards
#: some thousands of them, unless steps run before the shuffle, whose results may be larger still.
_WINDOW_BYTES, _MOST_WINDOW_BYTES, _WINDOW_ROWS = 16 << 20, 128 << 20, 4096
#: The rows of a default window where their size is not known.
_UNKNOWN_ROWS = 1024


class PartPosition(NamedTuple):
    """Where a rank stands in one part's inputs."""

    pass_number: int = 0
    #: What is left of the rank's shares of that pass and of the next ones. Later passes are dealt afresh.
    shares: tuple[Share, ...] = ()


class JoinPosition(NamedTuple):
    """Where a rank stands in a concat or a mix. Of two positions, the smaller is the earlier."""

    #: The pass of a concat. It stays 0 for a mix, whose parts each count their own passes.
    pass_number: int
    #: For a concat, the index of the part that is being read. For a mix, the number of rows drawn so far.
    reached: int


class StreamPosition(NamedTuple):
    """Where a rank stands in a whole stream, with an entry for each of its `Tree`'s parts and joins."""

    parts: tuple[PartPosition, ...]
    joins: tuple[JoinPosition, ...]

    @staticmethod
    def at_start(tree: Tree, pass_number: int = 0) -> StreamPosition:
        joins = tuple(JoinPosition(0 if join.interleave else pass_number, 0) for join in tree.joins)
        return StreamPosition((PartPosition(pass_number),) * len(tree.parts), joins)


@dataclass(frozen=True)
class StreamOrder:
    """All that decides which rows of a pass a rank gets, and in which order."""

    seed: int
    shuffle: bool
    shuffle_window: int | None
    rank: int
    world_size: int
    #: Whether the ranks pass their shares on in each pass, so that none keeps running ahead of the others.
    rotates: bool

    @property
    def steps_key(self) -> int:
        return derive(self.seed, "stream")

    def key(self, part: int, pass_number: int) -> int:
        return derive(self.seed, "stream", part, pass_number)

    def window(self, part: Part) -> int:
        """Returns the size of a window, in the unit of the inputs' offsets."""
        inputs, rows = part.inputs, float(self.shuffle_window or _UNKNOWN_ROWS)
        if inputs.row_bytes and not self.shuffle_window:
            most = _WINDOW_BYTES if part.on_blocks or part.on_window else _MOST_WINDOW_BYTES
            rows = min(max(_WINDOW_ROWS * inputs.row_bytes, _WINDOW_BYTES), most) / inputs.row_bytes
        return max(round(rows * inputs.row_size), 1)

    def lanes(self, part: Part, index: int, pass_number: int) -> Lanes:
        key, inputs = derive(self.key(index, pass_number), "tracks") if self.shuffle else None, part.inputs
        return Lanes(inputs.sizes, inputs.seeks, self.window(part), key, starts_small=not self.shuffle_window)

    def fresh_shares(self, lanes: Lanes, pass_number: int) -> list[Share]:
        """Returns each rank's share of a whole pass."""
        shares, turn = deal(lanes, whole_pass(lanes), self.world_size), pass_number % self.world_size
        return shares[turn:] + shares[:turn] if self.rotates else shares


def dealt_again(
    tree: Tree, old: StreamOrder, positions: Sequence[StreamPosition], new: StreamOrder
) -> StreamPosition:
    """Returns a rank's position under `new`, given those of all the ranks under `old`."""
    parts = []
    for index, part in enumerate(tree.parts):
        ranks = [position.parts[index] for position in positions]
        if not part.inputs.is_shared:
            if old.world_size != new.world_size:
                raise ConfigError(
                    f"{part.inputs.name} cannot resume on {new.world_size} rank(s), since it was saved on "
                    f"{old.world_size}. Use as many, or read the data with stoker.stream()."
                )
            parts.append(ranks[new.rank])
            continue
        first, shares = min(rank.pass_number for rank in ranks), []
        # Ranks may be in different passes. Of each, whatever any of them has yet to read is dealt out.
        for number in range(first, max(rank.pass_number + len(rank.shares) for rank in ranks)):
            lanes = new.lanes(part, index, number)
            unread = [
                stretch
                for rank, fresh in zip(ranks, old.fresh_shares(lanes, number), strict=True)
                if (ahead := number - rank.pass_number) >= 0
                for stretch in (rank.shares[ahead] if ahead < len(rank.shares) else fresh)
            ]
            shares.append(deal(lanes, unread, new.world_size)[new.rank])
        parts.append(PartPosition(first, tuple(shares)))
    # A join goes on from the rank that is furthest behind, so that it passes over no part with rows left.
    joins = zip(*(position.joins for position in positions), strict=True)
    return StreamPosition(tuple(parts), tuple(min(of_ranks) for of_ranks in joins))
