import json
from pathlib import Path

import pytest

from tests.released.pipelines import BATCHES, digests
from tests.tasks import TASK_SIZES, tasks_of

GOLDEN = json.loads((Path(__file__).parent / "golden" / "batches-1.json").read_text())


@pytest.mark.parametrize("name", GOLDEN)
def test_a_released_pipeline_gives_its_batches_and_draws_under_any_task_size(name, tmp_path):
    data, options = BATCHES[name](tmp_path)
    assert digests(data, num_workers=0, **options) == GOLDEN[name]
    for sizes in TASK_SIZES:
        with tasks_of(*sizes):
            assert digests(data, num_workers=2, executor="threads", **options) == GOLDEN[name], sizes
