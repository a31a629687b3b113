"""Decides what becomes of a job whose worker has died."""

from __future__ import annotations

from collections import Counter

from stoker.core.errors import WorkerError
from stoker.protocols.executor import Job

#: How often a job may lose its worker with no row to blame. Ray may offer jobs to a dead node for a while.
_MOST_DEATHS = 4


class DeathCounter:
    """Counts one job's deaths. A row is blamed only for its second, since one may have had another cause."""

    def __init__(self, worker: str = "worker process") -> None:
        self._worker = worker
        self._deaths: Counter[tuple[int, int]] = Counter()
        #: The slots of the rows that have been blamed.
        self.slots: set[int] = set()

    def after_death(self, job: Job, step: int, slot: int, how: str) -> Job:
        """Returns the job to run next, given where the worker was. A slot of -1 means at no row."""
        self._deaths[step, slot] += 1
        count = self._deaths[step, slot]
        if slot >= 0 and count == 2:
            self.slots.add(slot)
            error = WorkerError(
                f"this row killed its {self._worker} twice ({how}). "
                'Pass on_error="skip" to go on without it, or num_workers=0 to debug it.'
            )
            return job.without(step, slot, error)
        if count == _MOST_DEATHS:
            raise WorkerError(
                f"{count} worker processes died on one task ({how}). Debug it with num_workers=0."
            )
        return job
