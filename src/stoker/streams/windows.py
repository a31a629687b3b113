"""Makes the windows of one part of a stream: reads blocks, runs the steps that make rows, and shuffles."""

from __future__ import annotations

import itertools
import time
from bisect import bisect_right
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from stoker.batch.on_error import LocatedFailure
from stoker.core.buffers import Outgrown
from stoker.core.clock import Timing, timed
from stoker.core.errors import ConfigError, warn
from stoker.core.keys import Ints, derive, digest
from stoker.core.sizes import format_bytes
from stoker.engine.budget import ADMITTED
from stoker.executors.threads import finished, start
from stoker.graph.task import Failure
from stoker.plan.lanes import Lanes, Track
from stoker.plan.permutation import shuffled
from stoker.plan.shares import Portion, Share, Unread, portion_of
from stoker.protocols.inputs import Block, Parsed, Reader
from stoker.runtime.resources import ThreadMonitor
from stoker.streams.job import Result, StreamJob, checksum_of, ids_of
from stoker.streams.program import Part
from stoker.streams.work import StreamWork
from stoker.table.table import Table, concat

PARSING = "parsing"
_NONE = np.zeros(0, np.int64)


@dataclass(frozen=True)
class Places:
    """Says where each of a window's rows is stored, or the row that it was made from."""

    #: The first input row of each block, what names the rows of each, and each row's input row.
    starts: list[int]
    of_blocks: list[Callable[[int], str]]
    origins: Ints
    is_packed: bool

    def of_input(self, row: int) -> str:
        block = bisect_right(self.starts, row) - 1
        return self.of_blocks[block](row - self.starts[block])

    def __call__(self, row: int) -> str:
        place = self.of_input(int(self.origins[row]))
        return f"a packed row of the window that starts at {place}" if self.is_packed else place


@dataclass(eq=False)
class StreamWindow:
    #: Its row i is row `order[i]` of the table. `ids` and `places` go by its own rows.
    table: Table
    order: Ints
    ids: Ints
    places: Places
    #: Those of its rows that this rank has yet to deliver.
    rows: range
    #: What is left of the share while it is open, but for the row that has been reached.
    share: Share
    #: The failures that are this rank's to report, each with the row before which it lies as its position.
    failures: list[LocatedFailure]
    input_rows: int
    loaded_at: float


class _Reading(NamedTuple):
    """A window whose blocks have been read."""

    lane: int
    portion: Portion
    share: Share
    #: Each block's file, and the block.
    blocks: list[tuple[int, Block]]
    #: The failures that have ended files.
    damage: list[LocatedFailure]


class WindowMaker:
    """Serves one pass over one part."""

    def __init__(
        self,
        work: StreamWork,
        part: Part,
        lanes: Lanes,
        keys: tuple[int, int],
        open_file: Callable[..., Reader],
    ) -> None:
        """`keys` are that of all the stream's steps, and that of this pass over this part."""
        self._work, self._part, self._lanes, self._open_file = work, part, lanes, open_file
        self._steps_key, self._key = keys
        #: The most memory that a window has taken to make, and how many tasks the last one was.
        self.most_bytes = self.tasks = 0

    def windows(self, share: Share) -> Iterator[Future[StreamWindow]]:
        """Reads the share's windows in turn, and leaves the rest of their making to other threads."""
        for index, stretch in enumerate(share):
            for lane, unread in stretch.by_lane():
                tracks = self._lanes.tracks[lane]
                readers = every = {track: self._open_file(track.file, unread.bookmark) for track in tracks}
                for number in itertools.count(unread.window):
                    pieces = self._lanes.pieces(lane, number)
                    if not (readers := {track: readers[track] for track in pieces if track in readers}):
                        break
                    if portion := portion_of(self._lanes, lane, number, unread):
                        own = unread if number == unread.window else Unread(unread.start, unread.stop, number)
                        reading = _Reading(lane, portion, (own, *share[index + 1 :]), [], [])
                        yield start(self._make(self._read(reading, readers, pieces)))
                        readers = {track: reader for track, reader in readers.items() if reader.has_more}
                for reader in every.values():
                    reader.close()

    def _read(
        self, reading: _Reading, readers: dict[Track, Reader], pieces: dict[Track, tuple[int, int]]
    ) -> _Reading:
        work, inputs, node = self._work, self._part.inputs, self._part.node

        async def read(track: Track, reader: Reader) -> tuple[list[Block], list[LocatedFailure]]:
            blocks, damage, timings = list[Block](), [], list[Timing]()
            if len(readers) > 1:
                await work.resources.blocks
            try:
                with (
                    ThreadMonitor(work.resources) as monitor,
                    timed(timings, inputs.name, "storage", 0, node.number),
                ):
                    monitor.enter(node.number, None)
                    for block in reader.read(*pieces[track]):
                        blocks.append(block)
            except Exception as error:
                if isinstance(error, ConfigError) or (place := inputs.location(track.file)) is None:
                    raise
                reader.has_more, damage = False, [LocatedFailure.of(node, 0, place, error)]
            # The time of a `take` is that of the steps before it, which count it themselves.
            work.stats.add([] if self._part.inner else timings)
            return blocks, damage

        for track, future in [(track, start(read(track, reader))) for track, reader in readers.items()]:
            blocks, damage = work.result_of(future)
            reading.blocks.extend((track.file, block) for block in blocks)
            reading.damage.extend(damage)
        own = reading.share[0]._replace(bookmark=next(iter(readers.values())).bookmark)
        return reading._replace(share=(own, *reading.share[1:]))

    async def _block(self, file: int, block: Block, sizes: list[int]) -> tuple[Parsed, Result]:
        work, part, timings = self._work, self._part, list[Timing]()
        await work.for_blocks
        self._check_size(sum(sizes))
        with ThreadMonitor(work.resources), timed(timings, PARSING, "decode", 0, part.node.number):
            parsed = block()
        work.stats.add(timings)
        ids = ids_of(derive(self._key, "file", file), parsed.numbers)
        # The thread waits even for a worker process, which keeps the workers' queue short too.
        result = work.result_of(start(self._run(parsed.table, ids, part.on_blocks, is_checked=True)))
        result.failures.extend(Failure(at, part.node.number, why) for at, why in parsed.faults.items())
        sizes.append(sum(table.nbytes for table in result.tables))
        return parsed._replace(table=Table({}, _NONE)), result

    async def _run(self, table: Table, ids: Ints, ops: range, *, is_checked: bool) -> Result:
        most, is_packed = ADMITTED * self._work.resources.settings.memory, is_checked and self._part.on_window
        job = StreamJob(
            [table], ids, self._steps_key, ops, is_checked=is_checked, makes_arrays=bool(is_packed)
        )
        try:
            return await self._work.run(replace(job, most_bytes=most / 2))
        except Outgrown:
            raise self._too_large() from None

    async def _make(self, reading: _Reading) -> StreamWindow:
        loaded_at, sizes, part = time.perf_counter(), list[int](), self._part
        making = [start(self._block(file, block, sizes)) for file, block in reading.blocks]
        reading.blocks.clear()
        blocks = [await finished(making.pop(0)) for _ in range(len(making))]
        await self._work.resources.cpu
        self._check_size(sum(sizes))
        self.most_bytes, self.tasks = max(self.most_bytes, 3 * sum(sizes)), len(blocks)
        starts = [0, *itertools.accumulate(len(parsed.numbers) for parsed, _ in blocks)]
        places = Places(starts, [parsed.place for parsed, _ in blocks], _NONE, bool(part.on_window))
        checksums = [result.checksum for _, result in blocks]
        rows = _joined([result for _, result in blocks], starts)
        del blocks
        if part.on_window and rows.tables:
            made = await self._run(rows.tables.pop(), rows.ids, part.on_window, is_checked=False)
            failures = [*rows.failures, *(f._replace(slot=int(rows.origins[f.slot])) for f in made.failures)]
            rows = _joined([made._replace(origins=rows.origins[made.origins], failures=failures)], [0])
            self._work.stats.overlong += 0 if reading.portion.start or reading.share[0].row else made.left_out
            checksums.append(checksum_of([table.take(slice(1)) for table in rows.tables]))
        return self._window(reading, rows, places, digest(checksums)[:16], loaded_at)

    def _window(
        self, reading: _Reading, rows: Result, places: Places, mark: str, loaded_at: float
    ) -> StreamWindow:
        count, (saved, *later), portion = len(rows.ids), reading.share, reading.portion
        if saved.row and (saved.rows, saved.digest) != (count, mark):
            self._report_change(saved.rows, count)
        is_shuffled, key = self._lanes.is_shuffled, derive(self._key, reading.lane, saved.window)
        order = shuffled(count, key) if is_shuffled else np.arange(count)
        first, stop = portion.rows(count)
        failures, nodes = [], self._work.resources.pipeline.nodes
        for failure in sorted(rows.failures, key=lambda failure: failure.slot):
            row = 0 if is_shuffled or self._part.on_window else int(rows.origins.searchsorted(failure.slot))
            # Of the ranks that share the window, it is reported by the one that has the row before it.
            if row >= saved.row and (first < row <= stop if row else not portion.start):
                place = places.of_input(failure.slot)
                failures.append(LocatedFailure.of(nodes[failure.node], row, place, failure.error))
        # Every rank that runs into a file's damage reports it, since no other may ever read so far.
        failures += [replace(damage, position=0 if is_shuffled else stop) for damage in reading.damage]
        window = StreamWindow(
            concat(rows.tables),
            order,
            rows.ids[order],
            replace(places, origins=rows.origins[order]),
            range(max(first, saved.row), stop),
            (saved._replace(rows=count, digest=mark), *later),
            failures,
            places.starts[-1],
            loaded_at,
        )
        self._work.stats.window_rows += len(window.rows)
        self._work.charge(window, window.table.nbytes)
        return window

    def _report_change(self, before: int, now: int) -> None:
        """Refuses a resume whose open window has changed. An iterable promises less, and gets a warning."""
        change = "other rows" + ("" if before == now else f" ({now:,}, where it gave {before:,})")
        cause = (
            f"{self._part.inputs.name}: a window that was open when the state was saved now gives {change}"
        )
        if self._part.inputs.is_shared:
            raise ConfigError(
                f"{cause}, so some would be lost or repeated. Use the same data and steps, and draw from "
                "stoker.rng() only. Or start anew, without the state."
            )
        warn(
            f"{cause}, so some may be lost or repeated. If the object shuffles in a buffer, as Hugging "
            "Face's .shuffle() does, leave that out and pass the loader shuffle=True."
        )

    def _check_size(self, size: int) -> None:
        # Its blocks are still there while they are put together.
        if 2 * size > ADMITTED * self._work.resources.settings.memory:
            raise self._too_large()

    def _too_large(self) -> ConfigError:
        rows, memory = self._lanes.window / self._part.inputs.row_size, self._work.resources.settings.memory
        return ConfigError(
            f"{self._part.inputs.name}: what a window of about {rows:,.0f} input rows gives does not fit "
            f"memory={format_bytes(memory)}. Raise it, or take fewer rows at a time, as with "
            f"shuffle_window={max(int(rows / 16), 1)}."
        )


def _joined(results: list[Result], starts: list[int]) -> Result:
    """Puts the rows of several jobs end to end, with no gaps. `starts` is added to each job's own slots."""
    tables, ids, origins, failures, count = [], [_NONE], [_NONE], [], 0
    for result, first in zip(results, starts, strict=False):
        failures += [failure._replace(slot=first + failure.slot) for failure in result.failures]
        for table in filter(len, result.tables):
            tables.append(replace(table, slots=count + np.arange(len(table))))
            ids.append(result.ids[table.slots])
            origins.append(first + result.origins[table.slots])
            count += len(table)
    whole = [concat(tables)] if tables else []
    return Result(whole, np.concatenate(ids), np.concatenate(origins), failures, [])
