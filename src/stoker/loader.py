"""`stoker.Loader`."""

from __future__ import annotations

import copy
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from numpy.typing import ArrayLike

from stoker.batch.on_error import skip_or_raise
from stoker.core.errors import ConfigError, warn
from stoker.dataset import Dataset, node_of
from stoker.device.placement import Placement, placement_of
from stoker.distributed.accelerate_loop import AccumulationLoop, refuse_skipping
from stoker.distributed.accelerate_schedule import ScheduleWatch
from stoker.distributed.agreement import compare_with_other_ranks, warn_if_alone
from stoker.distributed.lightning_count import fit_of, recount
from stoker.distributed.neighbours import neighbours
from stoker.distributed.ranks import find_rank, process_group
from stoker.distributed.sampler import Sampler
from stoker.engine.engine import Engine
from stoker.engine.scan import scanning_on
from stoker.loading.assemble import assemble
from stoker.loading.options import Options, whole_number
from stoker.loading.recipe import identity_of, recipe_for
from stoker.loading.sorted_data import poor_shuffle
from stoker.plan import state as states
from stoker.plan.batches import Batching
from stoker.plan.epoch import EpochPlan, Leg, Recipe, rows_left
from stoker.plan.state import Position
from stoker.reporting import Report, Setup, report_on
from stoker.reporting.progress import ProgressBar
from stoker.runtime.stats import NOTABLE_WAIT, Stats

#: Loops that take up to this many batches, while another is under way, are taken for a look at the data.
_MOST_PEEKED = 16


@dataclass(eq=False)
class _Loop:
    """How far one loop over a loader has got."""

    plan: EpochPlan
    step: int
    stats: Stats = field(default_factory=Stats)
    setup: Setup | None = None
    is_open: bool = False
    #: The open loop that it has interrupted, and how many batches peeks have taken since its own last one.
    outer: _Loop | None = None
    peeked: int = 0
    #: The loop, and that one's step, which the state followed when this loop last went on without it.
    rival: tuple[_Loop, int] | None = None

    @property
    def is_peek(self) -> bool:
        if self.outer is None or self.step == self.plan.steps:
            return False
        return self.outer.is_open and self.outer.peeked + self.stats.steps <= _MOST_PEEKED

    def __reduce__(self) -> tuple[Any, ...]:
        return _Loop, (self.plan, self.step)


class Loader:
    """Delivers a dataset in batches. Each `for` loop over it is the next epoch.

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
        dataset: Dataset,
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
    ) -> None:
        given = {name: value for name, value in locals().items() if name not in ("self", "dataset")}
        self._options = Options(**given).checked()
        self._dataset = dataset
        self._node = node_of(dataset, "Loader")
        #: Where the next loop starts.
        self._upcoming = Position(0)
        #: The loop that the state follows, and the one that the report follows.
        self._reached: _Loop | None = None
        self._reported: _Loop | None = None
        #: Set by `load_state_dict` until the next loop, and whether `set_epoch` has confirmed its epoch.
        self._restored = self._confirmed = False
        self._has_judged_shuffle = False
        #: What a state must agree on, by the version of the order.
        self._identities: dict[int, dict[str, Any]] = {}
        if self._node.length_is_known():
            self._engine  # noqa: B018  (refuses bad settings now rather than in the first loop)

    @property
    def dataset(self) -> Dataset:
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
        """The steps of a whole epoch, which are the same on every rank."""
        return self._batching()[1].steps(self._recipe.layout.rows)

    def __iter__(self) -> Iterator[Any]:
        # A generator takes its epoch at the first `next`, so frameworks may call `iter` as a probe.
        asked = time.perf_counter()
        plan, step = self._begin_epoch()
        loop = self._reached
        assert loop is not None
        claim = self._claim()
        if claim:
            compare_with_other_ranks(claim)
        if step == plan.steps:
            return
        if "_engine" in vars(self) and self._engine_is_for != (os.getpid(), neighbours()):
            # Ranks have been forked or have started since the loader was made.
            vars(self).pop("_engine").close()
        options, engine, clock = self._options, self._engine, time.perf_counter
        most_rate = options.max_error_rate if options.on_error == "skip" else None
        if not self._has_judged_shuffle:
            self._has_judged_shuffle, sizes = True, (plan.batching.world_size, options.batch_size)
            if warning := poor_shuffle(engine.pipeline.root, self._recipe, *sizes):
                warn(warning)
        mover = self._placement.mover()
        run = engine.run(plan, step, reads_on=True)
        stats = loop.stats = run.epoch.stats
        loop.outer = self._reported if self._reported and self._reported.is_open else None
        self._reported, loop.setup, loop.is_open = loop, Setup(engine.pipeline, options, plan), True
        stats.started = asked
        bar = ProgressBar(f"epoch {plan.epoch}", plan.steps, step) if options.progress else None
        schedules = ScheduleWatch(self, plan.batching.world_size)
        accumulation = AccumulationLoop()
        try:
            for delivery in run.one_ahead(mover.send, mover.receive) if mover else run.deliveries():
                if delivery.failures:
                    skip_or_raise(delivery.failures, stats, plan, most_rate)
                if delivery.error:
                    raise delivery.error
                loop.step = step = step + 1
                if step == plan.steps:
                    accumulation.end_of_dataloader = True
                    # Frameworks stop at `len`, without asking for more.
                    engine.keep(run)
                    self._undo_peeks(loop)
                    if claim:
                        warn_if_alone(claim)
                stats.rows += delivery.rows
                stats.repeated += delivery.repeated
                if bar:
                    bar.update(step, stats.rows)
                if delivery.rows:
                    stats.steps += 1
                    stats.latest = clock()
                    stats.waited += (waited := stats.latest - asked)
                    if waited > NOTABLE_WAIT or stats.steps == 1:
                        stats.add_wait(asked, waited)
                    yield delivery.batch
                    if self._reported is not loop:
                        self._go_on(loop)
                    loop.peeked = 0
                    if schedules.waiting:
                        schedules.check()
                    stats.latest = asked = clock()
        finally:
            accumulation.close()
            if step < plan.steps:
                engine.discard(run)
            if bar:
                bar.close()
            if self._reported is loop and loop.outer and loop.is_peek:
                loop.outer.peeked += stats.steps
                self._follow(loop.outer)
            else:
                self._undo_peeks(loop)
            loop.is_open, loop.outer, loop.rival = False, None, None

    def _go_on(self, loop: _Loop) -> None:
        """Follows an interrupted loop again: at once after a peek, and else from its second batch in a row.

        An iterator that is kept for a sample now and then so never takes the state from the training loop.
        """
        other = self._reported
        assert other is not None
        if other.outer is loop and other.is_peek:
            self._follow(loop)
            return
        if loop.rival == (other, other.step):
            self._follow(loop)
        loop.rival = other, other.step

    def _follow(self, loop: _Loop) -> None:
        """Makes the state and the report those of `loop`. After `set_epoch`, the state follows no loop."""
        self._reported, self._reached = loop, self._reached and loop

    def _undo_peeks(self, loop: _Loop) -> None:
        """Gives back the epochs that peeks have taken, so that ranks agree even if just one has peeked."""
        if self._reached is loop and loop.rival is None:
            self._upcoming = Position(loop.plan.epoch + 1)

    def _begin_epoch(self) -> tuple[EpochPlan, int]:
        (rank, batching), position = self._batching(), self._upcoming
        recipe, legs = replace(self._recipe, version=position.version), position.continued(batching)
        plan = EpochPlan(recipe, position.epoch, legs, rank)
        complete = position.is_complete(recipe.layout.rows) or (position.legs and not plan.steps)
        if complete and not self._confirmed:
            plan, complete = plan.following(), False
        self._upcoming, self._restored, self._confirmed = Position(plan.epoch + 1), False, False
        reached = EpochPlan(recipe, plan.epoch, position.legs, 0) if complete else plan
        self._reached = _Loop(reached, reached.legs[-1].done)
        return plan, plan.steps if complete else plan.legs[-1].done

    def _claim(self) -> dict[str, Any] | None:
        """What the other ranks must agree on, if there are any to ask."""
        options = self._options
        if options.world_size is not None or not process_group():
            return None
        return {"batch_size": options.batch_size, "drop_last": options.drop_last, **self.state_dict()}

    def _announce_epoch(self, epoch: int) -> None:
        fit = fit_of(self)
        if fit.forgotten_state:
            self.load_state_dict(fit.forgotten_state)
        if fit.passes > 1:
            epoch = self._upcoming.epoch if self._restored and fit.is_mid_epoch else epoch * fit.passes
        legs = self._upcoming.legs if self._restored else ()
        if legs and legs[-1].batching != (batching := self._batching()[1]):
            left = batching.steps(rows_left(self._recipe.layout.rows, legs))
            recount(self, len(self) - left if epoch == self._upcoming.epoch else None)
        self.set_epoch(epoch)

    def set_epoch(self, epoch: int) -> None:
        """Makes the next loop that epoch. After a restore, the saved epoch's number keeps the position."""
        epoch = whole_number("epoch", epoch, least=0)
        self._confirmed = self._restored and epoch == self._upcoming.epoch
        if not self._confirmed:
            self._upcoming, self._reached, self._restored = Position(epoch), None, False

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch delivered: a small JSON-able dict, equal on all ranks."""
        position = self._upcoming
        if self._reached:
            plan, step = self._reached.plan, self._reached.step
            position = Position(plan.epoch, (*plan.legs[:-1], Leg(plan.batching, step)), plan.recipe.version)
        return states.save(position, self._identity(position.version))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next loop finish the saved epoch, under any world size and batch size."""
        self._upcoming = states.restore(state, self._identity)
        self._reached, self._restored, self._confirmed = None, True, False

    def report(self) -> Report:
        """Where the time of the current or last epoch went, and which rows were skipped."""
        loop = self._reported
        return report_on(loop.stats, loop.setup) if loop else report_on(Stats(), None)

    def close(self) -> None:
        """Stops all threads and workers. Dropping the loader does too. A later loop starts them again."""
        if "_engine" in vars(self):
            self._engine.close()

    def __enter__(self) -> Loader:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "_engine"}
        return state | {"_reported": None}

    def _batching(self) -> tuple[int, Batching]:
        options = self._options
        rank, world_size = (
            find_rank() if options.world_size is None else (options.rank or 0, options.world_size)
        )
        batching = Batching(world_size, options.batch_size, options.drop_last)
        if not batching.steps(rows := self._recipe.layout.rows):
            raise ConfigError(
                f"The dataset's {rows:,} rows do not fill one batch of {options.batch_size} on each of "
                f"{world_size} rank(s), so drop_last drops them all. Lower batch_size, or unset drop_last."
            )
        return rank, batching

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
        engine = assemble(self._placement.node, self._recipe, self._options, self._batching()[1].world_size)
        self._engine_is_for = (os.getpid(), neighbours())
        weakref.finalize(self, engine.close)
        return engine


@dataclass(frozen=True)
class LoaderView:
    """What a framework's adapter may ask of a loader, beyond its public methods."""

    loader: Loader

    @property
    def options(self) -> Options:
        return self.loader._options

    @property
    def rank(self) -> int:
        return self.loader._batching()[0]

    @property
    def stats(self) -> Stats:
        """The counts of the current or last loop."""
        return self.loader._reported.stats if self.loader._reported else Stats()

    def next_loop(self) -> tuple[int, int]:
        """Returns the epoch that the next loop will be, and the number of its steps."""
        plan, step = copy.copy(self.loader)._begin_epoch()
        return plan.epoch, plan.steps - step
