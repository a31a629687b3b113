"""Forces the size of the engine's tasks, which otherwise follows timing."""

from contextlib import contextmanager

import pytest

from stoker.engine.budget import Sizer

#: As (batches in a task, tasks in a batch): a task for every few rows, for each batch, and for many batches.
TASK_SIZES = [(1, 3), (1, 1), (100, 1)]


@contextmanager
def tasks_of(batches, tasks):
    def tasks_in_a_batch(sizer, rows, least=1):
        return min(tasks, rows) if sizer.resources.splits else 1

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Sizer, "batches_in_a_group", lambda sizer: batches)
        patch.setattr(Sizer, "tasks_in_a_batch", tasks_in_a_batch)
        yield
