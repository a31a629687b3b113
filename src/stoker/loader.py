"""`stoker.Loader`."""

from __future__ import annotations

import copy
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, cast

from numpy.typing import ArrayLike

from stoker.batch.on_error import skip_or_raise
from stoker.core.errors import ConfigError, warn
from stoker.dataset import Dataset, node_of
from stoker.device.placement import Placement, placement_of
from stoker.distributed.accelerate_loop import AccumulationLoop, refuse_skipping
from stoker.distributed.accelerate_schedule import ScheduleWatch
from stoker.distributed.agreement import compare_with_other_ranks, warn_if_alone
from stoker.distributed.lightning_count import announced_epoch
from stoker.distributed.neighbours import neighbours
from stoker.distributed.ranks import find_rank, process_group
from stoker.distributed.sampler import Sampler
from stoker.engine.engine import Engine
from stoker.engine.run import Run
from stoker.engine.scan import scanning_on
from stoker.loading.assemble import assemble
from stoker.loading.options import Options, whole_number
from stoker.loading.progress import Loop, Progress
from stoker.loading.recipe import identity_of, recipe_for
from stoker.loading.sorted_data import poor_shuffle
from stoker.loading.stream_loops import StreamLoops
from stoker.loading.view import LoaderView
from stoker.plan import state as states
from stoker.plan.batches import Batching
from stoker.plan.cut_plan import plan_for
from stoker.plan.epoch import Leg, Recipe
from stoker.reporting import Report, Setup, report_on
from stoker.reporting.progress import ProgressBar
from stoker.runtime.stats import Stats
from stoker.streaming import Stream


class Loader:
    """Delivers a dataset or a stream in batches. Each `for` loop over it is the next epoch.

    Args:
        batch_size: The rows in a batch of one rank.
        shuffle: A new order in each epoch, fixed by `seed`.
        drop_last: Leave out the rows that do not fill a batch on every rank.
        seed: The same on all ranks. `torch.manual_seed` does not set it.
        shuffle_window: The rows mixed at a time in block formats. By default, about 256 MiB of them.
        fixed_shares: A rank keeps the same rows in every epoch, so that its machine can cache them.
        weights: A column, an array or "balanced" (by `label`). An epoch is `len(dataset)` draws with
            replacement, in random order.
        bucket_by: A list column or a column of lengths. Rows of like length share a batch.
        max_tokens: With `bucket_by`, a batch has as many rows as keep rows x the longest within this.
        group_by: A column, such as a shape or a task, of which every batch holds one value.
        order: A function from an epoch's number to its row numbers, which are dealt to the ranks in turn.
        steps: The batches in each loop, taken from an endless run of passes over the data.
        equal_steps: If False, ranks may make different numbers of steps, and no row repeats: for inference.
        on_error: "raise", or "skip" to drop bad rows and list them in the report.
        max_error_rate: With "skip", stop once clearly more than this share of a rank's rows has failed.
        refill: Replace dropped rows by other rows, so that every batch is full.
        memory: The budget for rows and batches in flight, in bytes or as in "512MiB".
        num_workers: By default this process's share of the cores. 0 runs everything in the caller.
        executor: Where steps run. "auto" is threads, and worker processes for users' functions.
        collate_fn: Gets a batch's list of rows, arrays as tensors. The loop gets its result.
        output: "torch" for tensors or "numpy" for arrays.
        device: Where tensors are delivered, a batch ahead. Images cross as uint8 and are converted there.
        rank, world_size: By default from torch.distributed, else torchrun's variables, else one rank.
        timeout: The seconds to wait for a batch before raising `WorkerError`.
        progress: Show a progress bar on standard error.
    """

    def __init__(
        self,
        dataset: Dataset | Stream,
        batch_size: int,
        *,
        shuffle: bool = False,
        drop_last: bool = False,
        seed: int = 0,
        shuffle_window: int | None = None,
        fixed_shares: bool = False,
        weights: str | ArrayLike | None = None,
        bucket_by: str | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        max_error_rate: float = 0.05,
        refill: bool = False,
        memory: int | str = "1GiB",
        num_workers: int | None = None,
        executor: Literal["auto", "threads", "processes", "ray"] = "auto",
        collate_fn: Callable[[list[Any]], Any] | None = None,
        output: Literal["torch", "numpy"] = "torch",
        device: Any = None,
        rank: int | None = None,
        world_size: int | None = None,
        timeout: float | None = None,
        progress: bool = False,
        max_tokens: float | None = None,
        group_by: str | None = None,
        order: Callable[[int], ArrayLike | Iterable[int]] | None = None,
        steps: int | None = None,
        equal_steps: bool = True,
    ) -> None:
        given = {name: value for name, value in locals().items() if name not in ("self", "dataset")}
        self._options = Options(**given).checked()
        self._dataset = dataset
        self._node = dataset._node if isinstance(dataset, Stream) else node_of(dataset, "Loader")
        #: A stream has no plan of its rows, and so has loops and a state of another kind.
        self._stream = StreamLoops(self._placement, self._options) if isinstance(dataset, Stream) else None
        self._progress = Progress()
        #: With `steps`: the pass and the step at which the last loop ended, and the pass's counts by then.
        self._counted: dict[tuple[int, int], tuple[int, int]] = {}
        self._has_judged_shuffle = False
        #: The steps of a whole epoch, by rank and batching, where it takes a plan of all rows to count them.
        self._lengths: dict[tuple[int, Batching], int] = {}
        #: What a state must agree on, by the version of the order.
        self._identities: dict[int, dict[str, Any]] = {}
        if self._node.length_is_known():
            self._engine  # noqa: B018  (refuses bad settings now rather than in the first loop)
            if self._recipe.cuts and self._options.drop_last:
                recipe, rank, batching = self._planning()
                plan_for(recipe, 0, (Leg(batching),), rank).steps  # noqa: B018

    @property
    def dataset(self) -> Dataset | Stream:
        """The dataset that it was given."""
        return self._dataset

    @property
    def batch_size(self) -> int:
        """The rows in a full batch of one rank."""
        return self._options.batch_size

    @property
    def sampler(self) -> Sampler:
        """For the `set_epoch` that Lightning and scripts written for DistributedSampler call."""
        refuse_skipping(sys._getframe(1))
        return Sampler(self._announce_epoch, self.batch_size)

    #: Lightning reads this wherever there is a `sampler`.
    batch_sampler = sampler

    def __repr__(self) -> str:
        return (
            f"Loader({self._node.describe()}, batch_size={self.batch_size}, shuffle={self._options.shuffle})"
        )

    def __len__(self) -> int:
        """The steps of a whole loop: of the current or next one, where loops differ."""
        if self._stream:
            if self._options.steps is None:
                raise TypeError("A stream has no length. Pass the loader `steps`, the batches in a loop.")
            return self._options.steps
        recipe, rank, batching = self._planning()
        if recipe.steps:
            return recipe.steps
        if not recipe.cuts:
            return plan_for(recipe, 0, (Leg(batching),), rank).steps
        if recipe.steps_vary or (rank, batching) not in self._lengths:
            loop = self._progress.reached
            loop = loop if loop and loop.is_open else self._progress.next_loop(recipe, rank, batching)
            self._lengths[rank, batching] = plan_for(recipe, loop.number, (Leg(batching),), rank).steps
        return self._lengths[rank, batching]

    def __iter__(self) -> Iterator[Any]:
        # A generator takes its epoch at the first `next`, so frameworks may call `iter` as a probe.
        return self._loop_over_stream(self._stream) if self._stream else self._loop_over_dataset()

    def _loop_over_stream(self, loops: StreamLoops) -> Iterator[Any]:
        options, (number, done, *_), bar = self._options, loops.next_loop(), None
        schedules = ScheduleWatch(self, loops.order.world_size if options.steps else 1)
        with ExitStack() as stack:
            if options.progress:
                bar = stack.enter_context(closing(ProgressBar(f"epoch {number}", options.steps, done)))
            for step, batch in enumerate(stack.enter_context(closing(loops.batches())), done + 1):
                if bar:
                    bar.update(step, LoaderView(self).stats.rows)
                yield batch
                if schedules.waiting:
                    schedules.check()

    def _loop_over_dataset(self) -> Iterator[Any]:
        asked, progress = time.perf_counter(), self._progress
        loop = progress.begin(*self._planning())
        claim = self._claim(loop)
        if claim:
            compare_with_other_ranks(claim)
        if not loop.steps_left:
            loop.finish()
            return
        options, plan, clock = self._options, loop.stretch.plan, time.perf_counter
        engine, mover = self._engine_for_loop(plan.batching), self._placement.mover()
        most_rate = options.max_error_rate if options.on_error == "skip" else None
        run = self._start(engine, loop, None)
        stats = loop.stats = run.epoch.stats
        progress.open(loop)
        loop.setup, stats.started = Setup(engine.pipeline, options, plan), asked
        step, stop, total = loop.step, loop.stretch.stop, options.steps or plan.steps
        bar = (
            ProgressBar(f"epoch {loop.number}", total, total - loop.steps_left) if options.progress else None
        )
        schedules = ScheduleWatch(self, plan.batching.world_size)
        accumulation = AccumulationLoop()
        offset = self._counted.get((plan.epoch, step), (0, 0))
        try:
            while True:
                for delivery in run.one_ahead(mover.send, mover.receive) if mover else run.deliveries():
                    if delivery.failures:
                        skip_or_raise(delivery.failures, stats, plan, most_rate, offset)
                    if delivery.error:
                        raise delivery.error
                    loop.step = step = step + 1
                    stats.rows += delivery.rows
                    stats.repeated += delivery.repeated
                    if step == stop:
                        # Frameworks stop at `len`, without asking for more.
                        engine.keep(run)
                        self._counted = {
                            (plan.epoch, step): (stats.rows + offset[0], stats.skipped + offset[1])
                        }
                        if not loop.steps_left:
                            accumulation.end_of_dataloader = True
                            progress.undo_peeks(loop)
                            if claim:
                                warn_if_alone(claim)
                    if bar:
                        bar.update(total - loop.steps_left, stats.rows)
                    if delivery.rows:
                        stats.add_step(asked)
                        yield delivery.batch
                        if progress.reported is not loop:
                            progress.go_on(loop)
                        loop.peeked = 0
                        if schedules.waiting:
                            schedules.check()
                        stats.latest = asked = clock()
                if not loop.steps_left:
                    loop.finish()
                    return
                progress.enter_next_pass(loop)
                run, plan = self._start(engine, loop, stats), loop.stretch.plan
                step, stop, offset = 0, loop.stretch.stop, (-stats.rows, -stats.skipped)
        finally:
            accumulation.close()
            if step < stop:
                engine.discard(run)
            if bar:
                bar.close()
            progress.close(loop)

    @staticmethod
    def _start(engine: Engine, loop: Loop, stats: Stats | None) -> Run:
        plan = loop.stretch.plan
        if plan.recipe.order:
            plan.given_rows  # noqa: B018  (the user's function runs on the user's thread)
        return engine.run(loop.stretch, stats, reads_on=True)

    def _engine_for_loop(self, batching: Batching) -> Engine:
        if "_engine" in vars(self) and self._engine_is_for != (os.getpid(), neighbours()):
            # Ranks have been forked or have started since the loader was made.
            vars(self).pop("_engine").close()
        if not self._has_judged_shuffle:
            self._has_judged_shuffle, sizes = True, (batching.world_size, batching.batch_size)
            if warning := poor_shuffle(self._engine.pipeline.root, self._recipe, *sizes):
                warn(warning)
        return self._engine

    def _claim(self, loop: Loop) -> dict[str, Any] | None:
        """What the other ranks must agree on, if there are any to ask."""
        options, plan = self._options, loop.stretch.plan
        if options.world_size is not None or not process_group():
            return None
        names = ("batch_size", "drop_last", "equal_steps", "max_tokens", "group_by", "steps")
        claim = {name: getattr(options, name) for name in names} | self.state_dict()
        claim["own_order"] = plan.given_digest if plan.recipe.order and loop.steps_left else None
        if not options.equal_steps:
            # Such ranks need not keep in step, so each may go on from a state of its own.
            claim["progress"] = claim["progress"][: len(plan.legs) - 1]
        return claim

    def _announce_epoch(self, epoch: int) -> None:
        self.set_epoch(announced_epoch(LoaderView(self), epoch))

    def set_epoch(self, epoch: int) -> None:
        """Makes the next loop that epoch. After a restore, the saved epoch's number keeps the position.

        That loop is empty if the saved epoch was complete.
        """
        (self._stream or self._progress).set_epoch(whole_number("epoch", epoch, least=0))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch delivered: a small JSON-able dict, equal on all ranks.

        For a stream, every rank of a process group must call it. Without a group it is this rank's part.
        """
        if self._stream:
            return self._stream.state_dict(self._stream.progress())
        position = self._progress.position(self._planning, by_steps=self._options.steps is not None)
        return states.save(position, self._identity(position.version), self._recipe)

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Makes the next loop finish the saved epoch, under any world size and batch size.

        For a stream it also takes the list of all ranks' parts.

        A state of version 1 finishes its epoch in the order that it was saved with, and later epochs have the
        current order. A part of a shuffled `mix` that was half-way through its rows then goes on in the new
        order, so in that one pass some of its rows may come twice and others not at all.

        Change the columns with `select`. Changing a reader's `columns` or `types` can change a shuffle's
        order, and the state is then refused.
        """
        if self._stream:
            return self._stream.load_state_dict(state)
        rank = self._planning()[1] if self._recipe.cuts else 0
        self._progress.restore(states.restore(cast(Any, state), self._identity, self._recipe, rank))

    def report(self) -> Report:
        """Where the time of the current or last epoch went, and which rows were skipped."""
        if self._stream and self._stream.reported:
            return report_on(
                self._stream.reported.stats, Setup(self._stream.program.pipeline, self._options, None)
            )
        loop = self._progress.reported
        return report_on(loop.stats, loop.setup) if loop else report_on(Stats(), None)

    def close(self) -> None:
        """Stops all threads and workers. Dropping the loader does too. A later loop starts them again."""
        if self._stream:
            self._stream.close()
        if "_engine" in vars(self):
            self._engine.close()

    def __enter__(self) -> Loader:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "_engine"}
        return state | {"_progress": self._progress.copy(), "_stream": copy.copy(self._stream)}

    def _planning(self) -> tuple[Recipe, int, Batching]:
        """Returns the recipe, with this process's rank and batching as they are now."""
        options, recipe = self._options, self._recipe
        rank, world_size = (
            find_rank() if options.world_size is None else (options.rank or 0, options.world_size)
        )
        batching = Batching(
            world_size, options.batch_size, options.drop_last, options.equal_steps, options.max_tokens
        )
        if not recipe.cuts and not batching.steps(rows := recipe.total):
            raise ConfigError(
                f"The dataset's {rows:,} rows do not fill one batch of {options.batch_size} on each of "
                f"{world_size} rank(s), so drop_last drops them all. Lower batch_size, or unset drop_last."
            )
        return recipe, rank, batching

    @cached_property
    def _recipe(self) -> Recipe:
        with scanning_on(self._options.executor, self._options.num_workers):
            return recipe_for(self._node, self._options)

    @cached_property
    def _placement(self) -> Placement:
        options = self._options
        collates, tensors = options.collate_fn is not None, options.output == "torch"
        return placement_of(self._node, options.device, collates=collates, tensors=tensors)

    def _identity(self, version: int) -> dict[str, Any]:
        if version not in self._identities:
            recipe = replace(self._recipe, version=version)
            self._identities[version] = identity_of(self._node, recipe, self._options)
        return self._identities[version]

    @cached_property
    def _engine(self) -> Engine:
        engine = assemble(self._placement.node, self._recipe, self._options, self._planning()[2].world_size)
        self._engine_is_for = (os.getpid(), neighbours())
        weakref.finalize(self, engine.close)
        return engine
