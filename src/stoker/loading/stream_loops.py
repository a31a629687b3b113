"""A loader's loops over a stream: which one comes next, where it starts, and what the state says of it."""

from __future__ import annotations

import os
import time
import weakref
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from stoker.batch.on_error import count_as_skipped
from stoker.core.errors import ConfigError, warn
from stoker.core.keys import digest
from stoker.device.placement import Placement
from stoker.distributed.accelerate_loop import AccumulationLoop
from stoker.distributed.agreement import compare_with_other_ranks, from_all_ranks
from stoker.distributed.ranks import find_rank
from stoker.engine.engine import Engine
from stoker.loading.assemble import engine_for, last_step
from stoker.loading.options import Options
from stoker.runtime.stats import Stats
from stoker.streams import state as states
from stoker.streams.cursors import CursorOptions
from stoker.streams.position import StreamOrder, StreamPosition, dealt_again
from stoker.streams.program import StreamProgram, compile_stream
from stoker.streams.run import BatchOptions, StreamBatch, StreamRun
from stoker.streams.state import StreamProgress

#: These options need every row's value, or a row's number, before the first batch.
_NOT_FOR_STREAMS = ("weights", "bucket_by", "group_by", "order", "fixed_shares")
#: A loop inside another that takes up to this many batches is a look at the data, and leaves no trace.
_MOST_PEEKED = 16


@dataclass(eq=False)
class _Loop:
    start: StreamProgress
    reached: StreamProgress
    stats: Stats = field(default_factory=Stats)
    is_open: bool = True

    def __reduce__(self) -> tuple[Any, ...]:
        return _Loop, (self.start, self.reached)


@dataclass(eq=False)
class _OpenRun:
    """A run and where it stands. An endless one stays open between loops, to spare finding its place."""

    run: StreamRun
    steps: Iterator[StreamBatch]
    mover: Any
    position: StreamPosition
    order: StreamOrder


class StreamLoops:
    def __init__(self, placement: Placement, options: Options) -> None:
        for name in filter(options.uses, _NOT_FOR_STREAMS):
            raise ConfigError(
                f"`{name}` needs a dataset's rows counted, and a stream's are not. Leave it out, or open the "
                "data with stoker.read()."
            )
        self._placement, self._options = placement, options
        #: The loop that the state follows, and the one that the report follows.
        self._loop: _Loop | None = None
        self.reported: _Loop | None = None
        #: Where the next loop starts, if `set_epoch` or a state has said so.
        self._upcoming: StreamProgress | None = None
        #: Of a restored state, until the next loop: whether its loop had ended on all ranks.
        self._had_ended: bool | None = None
        #: The loop that `set_epoch` has asked for, if that lies beyond `_upcoming`.
        self._target = 0
        self._paused: _OpenRun | None = None
        #: The order that its positions are in, and the state that `_upcoming` was restored from.
        self._order, self._state = self.order, None
        self._check_ranks()

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in ("_engine", "program")}
        loop = self._loop and _Loop(self._loop.start, self._loop.reached, is_open=False)
        return state | {"_paused": None, "reported": None, "_loop": loop}

    @cached_property
    def program(self) -> StreamProgram:
        options = self._options
        screen = last_step(options) if options.on_error == "skip" and not options.collate_fn else None
        return compile_stream(self._placement.node, last_step(options), screen)

    @cached_property
    def _engine(self) -> Engine:
        engine, self._pid = engine_for(self.program.pipeline, self._options), os.getpid()
        weakref.finalize(self, engine.close)
        return engine

    @property
    def order(self) -> StreamOrder:
        """With this process's rank as it is now."""
        options = self._options
        ranks = find_rank() if options.world_size is None else (options.rank or 0, options.world_size)
        return StreamOrder(
            options.seed, options.shuffle, options.shuffle_window, *ranks, options.steps is not None
        )

    def _check_ranks(self) -> None:
        if self.order.world_size > 1 and self._options.equal_steps and self._options.steps is None:
            raise ConfigError(
                "The ranks' shares of a stream differ in length, so one would wait for the others for ever. "
                "For training pass `steps`, the batches in a loop. For inference pass equal_steps=False."
            )

    def _follow_ranks(self) -> None:
        """Ranks may start after a look at a batch, or after a state was loaded. Each then needs its share."""
        old, new = self._order, self.order
        if old == new:
            return
        if self._had_ended is not None:
            self._upcoming, had_ended = states.restore(
                self._state, self.program.tree, new, self._options.steps
            )
            self._had_ended &= had_ended
        elif self._loop or self._upcoming:
            if old.world_size > 1:
                raise ConfigError(
                    f"This loader began as rank {old.rank} of {old.world_size}, and is now {new.rank} of "
                    f"{new.world_size}. Make a new one, and load the state of all the old ranks into it."
                )

            def moved(one: StreamProgress) -> StreamProgress:
                return one._replace(position=dealt_again(self.program.tree, old, [one.position], new))

            self._upcoming = self._upcoming and moved(self._upcoming)
            self._loop = self._loop and _Loop(
                moved(self._loop.start), moved(self._loop.reached), is_open=False
            )
        self._order = new

    @property
    def restored_loop(self) -> int | None:
        return None if self._had_ended is None or not self._upcoming else self._upcoming.loop

    def next_loop(self) -> StreamProgress:
        """Returns where the next loop starts, before any loops that `set_epoch` has asked to pass over."""
        self._follow_ranks()
        tree = self.program.tree
        if upcoming := self._upcoming:
            following = StreamProgress(upcoming.loop + 1, 0, False, upcoming.position)
            return following if self._had_ended else upcoming
        if not self._loop:
            return StreamProgress(0, 0, False, StreamPosition.at_start(tree))
        number, position = self._loop.reached.loop + 1, self._loop.reached.position
        # After a `break`, the rest of a pass is left out. Where a loop is no pass, the rows simply go on.
        is_left = self._loops_are_passes and not self._loop.reached.has_ended
        return StreamProgress(
            number, 0, False, StreamPosition.at_start(tree, number) if is_left else position
        )

    @property
    def _loops_are_passes(self) -> bool:
        return self._options.steps is None and not any(join.interleave for join in self.program.tree.joins)

    def set_epoch(self, number: int) -> None:
        self._target = 0
        if number == self.restored_loop:
            self._had_ended = False
            return
        if number != (start := self.next_loop()).loop:
            if self._loops_are_passes:
                start = StreamProgress(number, 0, False, StreamPosition.at_start(self.program.tree, number))
            elif number == start.loop + 1 and start.steps_done:
                # The state was saved in a loop that was then left with `break`.
                start = StreamProgress(number, 0, False, start.position)
            else:
                first = StreamProgress(0, 0, False, StreamPosition.at_start(self.program.tree))
                known = [start, *([self._loop.start] if self._loop else []), first]
                start = next(one for one in known if one[:2] <= (number, 0))
        self._upcoming, self._had_ended, self._target = start, None, number

    def progress(self) -> StreamProgress:
        """Returns how far this rank has got."""
        self._pass_over_loops()
        return self._upcoming or (self._loop.reached if self._loop else self.next_loop())

    def state_dict(self, progress: StreamProgress) -> dict[str, Any]:
        state = states.save(progress, self.program.tree, self.order, self._options.steps)
        if self._options.world_size is not None:
            return state
        ranks = from_all_ranks(digest(state["data"], state["seed"]), state["ranks"][0])
        return states.merged({**state, "ranks": ranks})

    def load_state_dict(self, state: Any) -> None:
        self._upcoming, self._had_ended = states.restore(
            state, self.program.tree, self.order, self._options.steps
        )
        self._loop, self._target, self._order, self._state = None, 0, self.order, state

    def _pass_over_loops(self) -> None:
        """Nobody knows where a later loop starts without making the batches before it."""
        if self._target > (number := self.next_loop().loop):
            warn(
                f"set_epoch({self._target}) on a stream has to make and discard the batches of the "
                f"{self._target - number} loop(s) before. To resume at once, use load_state_dict()."
            )
            target, self._target = self._target, 0
            for _ in range(number, target):
                for _ in self._batches(self._begin()):
                    pass
            self._upcoming = self.next_loop()

    def _begin(self) -> _Loop:
        start = self.next_loop()
        self._upcoming = self._had_ended = None
        self._loop = self.reported = _Loop(start, start, Stats(start.loop))
        return self._loop

    def batches(self) -> Generator[Any, None, None]:
        """The next loop."""
        self._check_ranks()
        self._pass_over_loops()
        options, outer = self._options, self._loop if self._loop and self._loop.is_open else None
        loop = self._begin()
        if options.world_size is None:
            identity = states.identity_of(self.program.tree, self.order)
            place = {"progress": list(loop.start[:2])} if options.steps else {}
            compare_with_other_ranks(
                {"steps": options.steps, **identity, "data": digest(identity["data"]), **place}
            )
        try:
            for batch in self._batches(loop):
                yield batch
                if self._loop is not loop and self._loop and self._loop.stats.steps <= _MOST_PEEKED:
                    self._loop = self.reported = loop
        finally:
            if (
                outer
                and self._loop is loop
                and not loop.reached.has_ended
                and loop.stats.steps <= _MOST_PEEKED
            ):
                self._loop = self.reported = outer

    def _batches(self, loop: _Loop) -> Iterator[Any]:
        asked, stats, most = time.perf_counter(), loop.stats, self._options.steps
        if loop.start.has_ended:
            loop.is_open = False
            return
        going, accumulation = self._run_from(loop.start.position, stats), AccumulationLoop()
        stats.started, engine = asked, self._engine
        try:
            while not loop.reached.has_ended:
                delivery, position, is_last = next(going.steps)
                if delivery.failures:
                    self._skip_or_raise(delivery.failures, stats)
                if delivery.error:
                    raise delivery.error
                done = loop.reached.steps_done + bool(delivery.rows)
                loop.reached = StreamProgress(loop.start.loop, done, is_last or done == most, position)
                if loop.reached.has_ended:
                    # Frameworks stop at `len`, without asking for more.
                    accumulation.end_of_dataloader, going.position, loop.is_open = True, position, False
                    if most:
                        self._pause(going)
                    else:
                        engine.discard(going.run)
                if delivery.rows:
                    batch = going.mover.receive(delivery.batch) if going.mover else delivery.batch
                    stats.rows += delivery.rows
                    stats.add_step(asked)
                    yield batch
                    stats.latest = asked = time.perf_counter()
        finally:
            accumulation.close()
            loop.is_open = False
            if not loop.reached.has_ended:
                engine.discard(going.run)

    def _skip_or_raise(self, failures: Any, stats: Stats) -> None:
        if self._options.on_error != "skip":
            raise failures[0].error()
        count_as_skipped(failures, stats)

    def _pause(self, going: _OpenRun | None) -> None:
        before, self._paused = self._paused, going
        if before:
            self._engine.discard(before.run)

    def _run_from(self, position: StreamPosition, stats: Stats) -> _OpenRun:
        options, order = self._options, self.order
        if "_engine" in vars(self) and self._pid != os.getpid():
            # Ranks have been forked since the last loop.
            del self._engine
            self._paused = None
        going = self._paused
        if going and (going.position, going.order) == (position, order):
            self._paused = None
        else:
            self._pause(None)
            rate = options.max_error_rate if options.on_error == "skip" else None
            cutting = BatchOptions(
                options.batch_size, options.drop_last, is_endless=options.steps is not None
            )
            policy = CursorOptions(order, options.executor, rate)
            run = StreamRun(self._engine.resources(), self.program, policy, cutting, position)
            mover = self._placement.mover()
            going = _OpenRun(run, run.steps(mover.send if mover else None), mover, position, order)
        going.run.work.stats, stats.workers = stats, going.run.work.resources.workers
        self._engine.begin(going.run)
        return going

    def close(self) -> None:
        if "_engine" in vars(self):
            self._paused = None
            self._engine.close()
