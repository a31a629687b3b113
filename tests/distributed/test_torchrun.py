"""Real torchrun jobs on gloo: 3 ranks, killed and restarted, then killed and resumed on 2, and again on 4."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

ROWS = 203
BAD = {1, 2, 8, 9, 10, 11}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchrun")
    for seed, name in enumerate(["table", "copy-0", "copy-1"]):
        table = pa.table({"row": np.arange(ROWS), "x": np.random.default_rng(seed).random(ROWS, np.float32)})
        pq.write_table(table, folder / f"{name}.parquet", row_group_size=10)
    return folder


def job(launcher, folder, name, **options):
    (folder / name).mkdir()
    return launcher.results("training.py", folder / name, name, imports=["torch._dynamo"], **options)


@pytest.fixture(scope="module")
def three(launcher, folder):
    reports = job(launcher, folder, "restart", ranks=3, restarts=1, fails=True)
    assert len(reports) == 6
    return [
        first | {"resumed": second["weights"]} for first, second in zip(*[iter(reports)] * 2, strict=True)
    ]


@pytest.fixture(scope="module")
def two(launcher, folder, three):
    reports = job(launcher, folder, "shrink", ranks=2, fails=True)
    assert len(reports) == 2
    return reports


@pytest.mark.parametrize("ranks", ["two", "three"])
def test_ranks_finish_together_with_each_good_row_once_when_one_has_all_bad_rows(request, ranks):
    first, *others = everyone = [rank["skipping"] for rank in request.getfixturevalue(ranks)]
    assert {len(rank["batches"]) for rank in everyone} == {first["steps"]}
    assert (first["skipped"], first["repeated"]) == (len(BAD), 1)
    assert {(rank["skipped"], rank["repeated"]) for rank in others} == {(0, 0)}
    (stand_in,) = first["batches"].pop(2)
    assert stand_in not in BAD
    rows = [row for rank in everyone for batch in rank["batches"] for row in batch]
    assert rows == [row for row in range(ROWS) if row not in BAD]


def test_a_restart_after_kill_9_ends_with_the_weights_of_an_unbroken_run(three):
    for rank in three:
        assert rank["resumed"] == rank["weights"] == three[0]["weights"]
    assert all(np.isfinite(float.fromhex(weight)) for weight in three[0]["weights"])


def test_an_epoch_killed_on_3_ranks_and_on_2_and_finished_on_4_has_every_row_once(launcher, folder, two):
    job(launcher, folder, "grow", ranks=4)
    journal = [json.loads(line) for line in (folder / "journal").read_text().splitlines()]
    assert [(step, len(batches)) for step, batches in journal[:15]] == [
        *((step, 3) for step in range(1, 8)),
        *((step, 2) for step in range(7, 15)),
    ]
    assert {len(batches) for _, batches in journal[15:]} == {4}
    # A step after the last checkpoint is done again, and its later entry is the one that counts.
    rows = [row for batches in dict(journal).values() for batch in batches for row in batch]
    assert sorted(rows) == list(range(ROWS))


@pytest.mark.parametrize(
    ("what", "words"),
    [
        ("files", "must see the same files"),
        ("rows", "the number of rows is 100 on rank 0 and 101 on rank 1"),
        ("seed", "seed is 0 on rank 0 and 1 on rank 1"),
        ("batch_size", "batch_size is 4 on rank 0 and 5 on rank 1"),
        ("state", "load_state_dict() with the same state"),
    ],
)
def test_ranks_that_disagree_are_all_refused(two, what, words):
    for rank in two:
        assert rank["refused"][what].startswith("ConfigError")
        assert words in rank["refused"][what]


def test_a_rank_that_comes_late_is_still_compared(two):
    assert any("seed is 0 on rank 0" in (rank["refused"]["late"] or "") for rank in two)


def test_explicit_ranks_are_not_compared(two):
    assert [rank["refused"]["explicit"] for rank in two] == [None, None]


def test_a_look_at_one_batch_on_one_rank_is_refused_only_if_it_leaves_that_rank_an_epoch_ahead(two):
    assert any("epoch is 1 on rank 0 and 0 on rank 1" in (rank["refused"]["look"] or "") for rank in two)
    assert sorted(row for rank in two for batch in rank["after_look"] for row in batch) == list(range(ROWS))


def test_a_loader_that_one_rank_alone_uses_finishes_and_says_that_it_gave_only_a_share(two):
    (warning,) = two[0]["alone"]
    assert "rank=0, world_size=1" in warning
