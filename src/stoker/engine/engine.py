"""What a loader owns between epochs: its executor, and the run that has read on into the next epoch."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial

from stoker.engine.group import Epoch
from stoker.engine.pipeline import Pipeline
from stoker.engine.resources import Settings
from stoker.engine.run import Run
from stoker.engine.stats import Stats
from stoker.plan.epoch import EpochPlan, Leg
from stoker.protocols.executor import Executor


class Engine:
    """It does not refer to the loader, so that dropping the loader can close it."""

    def __init__(
        self, pipeline: Pipeline, settings: Settings, make_executor: Callable[[], Executor | None]
    ) -> None:
        self.pipeline, self._settings, self._make_executor = pipeline, settings, make_executor
        self._executor: Executor | None = None
        self._has_executor = False
        self._runs: set[Run] = set()
        self._spare: Run | None = None
        self._pid = os.getpid()

    def run_for(self, plan: EpochPlan, first_step: int) -> Run:
        spare, self._spare = self._spare, None
        if spare is not None:
            ahead = spare.epoch.plan
            if (ahead.epoch, ahead.legs, ahead.rank) == (plan.epoch, plan.legs, plan.rank):
                return spare
            self.discard(spare)
        if not self._has_executor:
            self._executor, self._has_executor = self._make_executor(), True
        workers = self._executor.workers if self._executor else max(self._settings.workers, 1)
        first = Epoch(plan, first_step, Stats(plan.epoch, workers))
        run = Run(self.pipeline, self._settings, self._executor, first, partial(_following, workers))
        self._runs.add(run)
        return run

    def keep(self, run: Run) -> None:
        """Keeps a run that has finished an epoch, in case the next loop wants the next one."""
        if self._spare is not None:
            self.discard(self._spare)
        self._spare = run

    def discard(self, run: Run) -> None:
        self._runs.discard(run)
        run.close()

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        executor, self._executor, self._has_executor, self._spare = self._executor, None, False, None
        for run in self._runs.copy():
            self.discard(run)
        if executor:
            executor.close()


def _following(workers: int, epoch: Epoch) -> Epoch:
    plan = epoch.plan
    following = EpochPlan(plan.recipe, plan.epoch + 1, (Leg(plan.batching),), plan.rank)
    return Epoch(following, 0, Stats(following.epoch, workers))
