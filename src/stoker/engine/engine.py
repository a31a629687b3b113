"""The engine's one entry. Loaders, scans, `dataset[i]` and `stoker.DataLoader` all go through it."""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Callable
from concurrent.futures import Future
from functools import cached_property
from typing import Protocol

import numpy as np
import pyarrow as pa

from stoker.batch.batcher import make_batches
from stoker.batch.deliver import Delivery
from stoker.batch.group import Epoch, Group
from stoker.core.keys import Ints
from stoker.engine.budget import Sizer
from stoker.engine.run import Run
from stoker.executors.threads import start
from stoker.graph.pipeline import Pipeline
from stoker.plan.batches import Batching
from stoker.plan.endless import Stretch
from stoker.plan.epoch import EpochPlan, Leg, Recipe
from stoker.protocols.executor import Executor
from stoker.runtime.resources import Resources, RunSettings
from stoker.runtime.stats import Stats


class Closeable(Protocol):
    def close(self) -> None: ...


class Engine:
    """Runs a pipeline: through a plan with `run`, or on rows of the caller's choice with `submit`.

    A stream has no plan of its rows. Its run takes `resources`, and is handed to `begin`.

    It does not refer to its loader, so that dropping the loader can close it.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        settings: RunSettings,
        make_executor: Callable[[], Executor | None] = lambda: None,
    ) -> None:
        self.pipeline, self._settings, self._make_executor = pipeline, settings, make_executor
        self._runs: set[Closeable] = set()
        #: The run, if any, that has finished an epoch and reads on into the next.
        self._spare: list[Run] = []
        self._pid = os.getpid()

    @cached_property
    def _executor(self) -> Executor | None:
        return self._make_executor()

    def run(self, stretch: Stretch, stats: Stats | None = None, *, reads_on: bool = False) -> Run:
        """Returns a run through the stretch, to `keep` or `discard`. With `reads_on`, later ones follow.

        `stats` are those of a loop that began with an earlier stretch.
        """
        self.begin(run := self._run_for(stretch, stats, reads_on))
        return run

    def resources(self) -> Resources:
        """Returns threads and buffers for a run."""
        return Resources(self.pipeline, self._settings, self._executor)

    def begin(self, run: Closeable) -> None:
        """Begins a loop through a run, which from then on is closed with the engine at the latest."""
        self._runs.add(run)
        try:
            if self._executor:
                self._executor.begin_loop(has_work=self.pipeline.will_run_user_code())
        except BaseException:
            self.discard(run)
            raise

    def _run_for(self, stretch: Stretch, stats: Stats | None, reads_on: bool) -> Run:
        with contextlib.suppress(IndexError):
            ahead = (spare := self._spare.pop()).epoch
            if ahead.stretch.is_like(stretch) and (ahead.stats is stats if stats else not ahead.stats.steps):
                return spare
            self.discard(spare)
        resources = self.resources()
        epoch = Epoch(stretch, stats or Stats(stretch.loop, resources.workers))
        return Run(resources, epoch, reads_on, self._on_idle)

    def keep(self, run: Run) -> None:
        """Keeps a run that has finished an epoch for a while, in case the next loop wants the next one."""
        if self._settings.workers and not self._spare:
            self._spare.append(run)
        else:
            self.discard(run)

    def _on_idle(self, run: Run) -> None:
        """A loader that nobody loops over gives back what it has read ahead."""
        with contextlib.suppress(ValueError):
            self._spare.remove(run)
            self.discard(run)
            # Arrow's allocator and glibc's both keep what has been freed until they are asked.
            pa.default_memory_pool().release_unused()
            if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
                trim(0)

    def discard(self, run: Closeable) -> None:
        run.close()
        self._runs.discard(run)
        if not self._runs and os.getpid() == self._pid and (executor := vars(self).get("_executor")):
            executor.rest()

    @cached_property
    def _on_request(self) -> Sizer:
        return Sizer(self.resources(), 1)

    def submit(
        self, rows: Ints, ids: Ints, epoch: Epoch | None = None, least_pieces: int = 1
    ) -> Future[Delivery]:
        """Starts to make some rows as one batch. `ids` and `epoch` fix the draws. Slots index `rows`."""
        sizer = self._on_request
        pieces = sizer.tasks_in_a_batch(len(rows), least_pieces)
        group = Group(sizer.resources, epoch or self.epoch(0, 0), 0, np.array([0, len(rows)]), [], pieces)
        group.turn.set_result(None)

        async def make() -> Delivery:
            group.spans = [await group.read_span(0, rows, ids)]
            [delivery] = await make_batches(group)
            sizer.learn(group)
            return delivery

        return start(make())

    def epoch(self, seed: int, number: int) -> Epoch:
        """Returns an epoch for `submit`."""
        recipe = Recipe(self.pipeline.root.layout(), seed)
        epoch = Epoch(Stretch(EpochPlan(recipe, number, (Leg(Batching(1, 1, drop_last=False)),), 0)), Stats())
        epoch.begun.set_result(None)
        return epoch

    def batches_to_submit(self, rows: int) -> int:
        """Returns how many batches of this size keep every core busy, as far as the budget allows."""
        sizer = self._on_request
        fitting = self._settings.memory / 2 / (rows * sizer.row_bytes)
        return int(min(-(-sizer.depth // sizer.tasks_in_a_batch(rows)), fitting + 1))

    def close(self) -> None:
        """Stops all threads and workers. The next `run` or `submit` starts them again."""
        if os.getpid() != self._pid:
            return
        self._spare.clear()
        for run in self._runs.copy():
            self.discard(run)
        if sizer := vars(self).pop("_on_request", None):
            sizer.resources.close()
        if executor := vars(self).pop("_executor", None):
            executor.close()
