"""Streams in real jobs of several ranks."""

import importlib.util
import json

import pytest

from tests.streams.corpora import corpus, tokens_of


def test_a_job_killed_on_3_ranks_and_resumed_on_2_and_5_has_every_token_once(launcher, tmp_path):
    corpus(tmp_path / "many", [100] * 30, ".jsonl.zst")
    corpus(tmp_path / "one", [3000], ".jsonl.zst")
    reports = []
    for leg, ranks in (("first", 3), ("second", 2), ("last", 5)):
        output = launcher.run("streams.py", tmp_path, leg, ranks=ranks, imports=[], fails=leg != "last")
        assert ("SIGKILL" in output) == (leg != "last")
        reports += (
            own := [json.loads((tmp_path / f"{leg}-{rank}.json").read_text()) for rank in range(ranks)]
        )
        assert all(report["state of one"] == own[0]["state of one"] for report in own)
    for name in ("many", "one"):
        assert all(report[name] for report in reports)
        tokens = [
            token for report in reports for batch in report[name] for row in batch for token in row if token
        ]
        assert sorted(tokens) == [token for number in range(3000) for token in tokens_of(number)]
    assert "call state_dict() on all of them" in reports[-5]["alone"]


@pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("lightning", "transformers", "accelerate"))),
    reason="needs Lightning, Transformers and Accelerate",
)
def test_frameworks_resume_a_stream_with_the_batches_of_an_unbroken_run(launcher, tmp_path):
    corpus(tmp_path / "corpus", [70, 80], ".jsonl.gz")
    imports = ["lightning", "transformers.trainer"]
    reports = launcher.results("stream_frameworks.py", tmp_path, ranks=2, imports=imports)
    for name, steps, saved_at in (("trainer", 12, [4]), ("accelerate", 9, [4]), ("lightning", 12, [6, 8])):
        for unbroken, *resumed in (report[name] for report in reports):
            assert len(unbroken) == steps
            assert resumed == [unbroken[step:] for step in saved_at]
        rows = [row for report in reports for batch in report[name][0] for row in batch]
        assert len(set(rows)) == len(rows) == steps * 8
    assert sorted(reports[0]["predicted"]) == [row for row in range(150) if row < 47 or row % 9 == 0]
