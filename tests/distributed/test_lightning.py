"""Lightning and Fabric with a plain Loader, alone and on two ranks that Lightning starts itself."""

import importlib.util

import numpy as np
import pytest

import stoker

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("lightning"), reason="Lightning is not installed"
)


@pytest.fixture(scope="module", params=[1, 2], ids=["alone", "ddp"])
def ranks(request, launcher, tmp_path_factory):
    reports = launcher.results("lightning_runs.py", tmp_path_factory.mktemp("lightning"), request.param)
    assert len(reports) == request.param
    return reports


def every_row(ranks):
    return list(range(15 * len(ranks) + 1))


def plain_loop(ranks, rank, epochs):
    dataset = stoker.from_table({"row": np.array(every_row(ranks))})
    loader = stoker.Loader(dataset, 4, shuffle=True, output="numpy", rank=rank, world_size=len(ranks))
    return [[batch["row"].tolist() for batch in loader] for _ in range(epochs)]


def test_fit_gets_a_plain_loops_batches_from_a_loader_made_before_the_ranks(ranks):
    for rank, results in enumerate(ranks):
        expected = [[n, batch] for n, epoch in enumerate(plain_loop(ranks, rank, 3)) for batch in epoch]
        assert results["early"]["trained"] == expected


def test_ranks_divide_the_cores(ranks):
    assert [results["workers"] for results in ranks] == [6 // len(ranks)] * len(ranks)


@pytest.mark.parametrize(
    ("saved_at", "checkpoints"),
    [("steps", 5), ("steps alone", 2), ("validation's end", 1), ("epoch's end", 1), ("epoch's end alone", 1)],
)
def test_a_resume_gives_the_batches_and_weights_of_an_unbroken_run(ranks, saved_at, checkpoints):
    for results in ranks:
        runs = results["resumes"][saved_at]
        assert len(runs["from"]) == checkpoints
        for step, run in runs["from"].items():
            assert run["trained"] == runs["whole"]["trained"][int(step) :], step
            assert run["weights"] == runs["whole"]["weights"]


def test_a_resume_with_more_or_fewer_steps_in_an_epoch_loses_no_row_and_no_validation(ranks):
    assert len(ranks[0]["resized"]) == 10
    for runs in zip(*(results["resized"] for results in ranks), strict=True):
        step = runs[0]["step"]
        batches = [batch for results in ranks for batch in results["early"]["trained"][:step]]
        batches += [batch for run in runs for batch in run["trained"]]
        for epoch in (0, 1):
            assert sorted(row for at, rows in batches if at == epoch for row in rows) == every_row(ranks)
        # Those of a resume with the old size, less that of its third epoch.
        same_size = [results["resumes"][runs[0]["saved_at"]]["from"][str(step)] for results in ranks]
        validated = [row for run in runs for row in run["validated"]] + every_row(ranks)
        assert sorted(validated) == sorted(row for run in same_size for row in run["validated"])


def test_a_resize_is_refused_where_lightning_has_moved_its_count(ranks):
    for results in ranks:
        same_size, resized = results["moved"]
        assert same_size == 11
        assert "Resume with the sizes that it was saved with" in resized


def test_the_standard_script_has_torchs_rows_and_learning_rates_through_a_resume(ranks):
    for results in ranks:
        with_torch, with_stoker = results["standard"]
        assert with_stoker == with_torch
        assert [rows for rows, _ in with_torch] == [4, 4, 4, 2] * 2


def test_the_shorter_of_two_loaders_never_repeats_a_pass(ranks):
    for rank, results in enumerate(ranks):
        dataset = stoker.from_table({"row": np.array(every_row(ranks))})
        loader = stoker.Loader(dataset, 8, shuffle=True, output="numpy", rank=rank, world_size=len(ranks))
        passes = [batch["row"].tolist() for _ in range(6) for batch in loader]
        assert results["pairs"]["whole"]["short"] == passes[:5] + passes[6:11]


def test_two_loaders_of_unequal_length_resume_from_every_step(ranks):
    for results in ranks:
        whole = results["pairs"]["whole"]
        assert len(results["pairs"]["from"]) == 10
        for step, run in results["pairs"]["from"]:
            assert run == {name: batches[step:] for name, batches in whole.items()}, step


def test_a_limit_on_an_unshuffled_loader_overfits_the_same_batches(ranks):
    for results in ranks:
        batches = [batch for _, batch in results["overfit"]]
        assert batches == batches[:2] * 3


def test_validate_and_predict_see_each_row_once(ranks):
    assert [row for results in ranks for row in results["validated"]] == every_row(ranks)
    assert [row for results in ranks for batch in results["predicted"] for row in batch] == every_row(ranks)


def test_fabric_shards_saves_and_restores_a_loader(ranks):
    for rank, results in enumerate(ranks):
        epochs = plain_loop(ranks, rank, 2)
        assert results["fabric"] == {"epochs": epochs, "resumed": epochs[1][1:]}


def test_the_dataloader_stand_in_behaves_as_torchs(ranks):
    for results in ranks:
        with_torch, with_stoker = results["stand_in"]
        assert with_stoker == with_torch


@pytest.mark.parametrize("option", ["group_by", "order", "steps"])
def test_batch_options_give_a_plain_loops_batches_and_resume(ranks, option):
    seen = []
    for results in ranks:
        plain, whole, resumed, resized = results["options"]["runs"][option]
        assert whole == plain
        assert resumed == whole[3:]
        assert option != "steps" or len(resized) == 5
        seen.append(whole[:3] + resized)
    in_order = [row for step in zip(*seen, strict=True) for _, batch in step for row in batch]
    assert sorted(in_order[: len(every_row(ranks))]) == every_row(ranks)


def test_options_that_lightning_cannot_count_are_refused_and_unequal_steps_predict(ranks):
    for results in ranks:
        assert "Pass the loader `steps`" in results["options"]["varying"]
        assert len(ranks) == 1 or "cannot train on several ranks" in results["options"]["unequal"]
    predicted = [row for results in ranks for batch in results["options"]["predicted"] for row in batch]
    assert predicted == every_row(ranks)
