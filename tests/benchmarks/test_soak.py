import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.soak import jobs, ranks
from benchmarks.soak.sources import ROWS


def test_a_short_soak_passes():
    command = [sys.executable, "-m", "benchmarks.soak", "--epochs", "3", "--starts", "8", "--rounds", "1"]
    command += ["--only", "group_by and max_tokens|stream with flat_map"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "3 epochs" in done.stdout
    assert "failed reads" in done.stdout
    assert "8 starts of workers" in done.stdout
    assert "batches of streams" in done.stdout


@pytest.mark.parametrize("name", ["max_tokens", "steps and max_tokens"])
@pytest.mark.parametrize("fault", [lambda x: [] if x == 7 else [x], lambda x: [x, x] if x == 7 else [x]])
def test_the_soak_notices_a_lost_or_repeated_row(tmp_path, monkeypatch, name, fault):
    monkeypatch.setattr(ranks, "KILL_CHANCE", 0)
    monkeypatch.setattr(ranks, "BREAK_CHANCE", 0)
    [job] = [job for job in jobs.batching_jobs(tmp_path) if job.name == name]
    faulty = replace(
        job,
        options=job.options | {"num_workers": 0},
        items_of=lambda batch: [item for x in job.items_of(batch) for item in fault(x)],
    )
    training = ranks.Training(faulty, 0, Counter())
    with pytest.raises(SystemExit, match=r"\{7: 1\}"):
        list(map(training.loop, range(ROWS // 17)))
