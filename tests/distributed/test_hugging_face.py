"""Transformers' Trainer and Accelerate, on two ranks and alone."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs Transformers")
ROWS = list(range(37))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("two")


@pytest.fixture(scope="module")
def two(launcher, folder):
    return launcher.results("hugging_face.py", folder, ranks=2, imports=["transformers.trainer"])


@pytest.fixture(scope="module")
def one(launcher, tmp_path_factory, folder, two):
    return launcher.results("hugging_face.py", tmp_path_factory.mktemp("one"), folder / "whole/checkpoint-1")


@pytest.fixture(params=["one", "two"])
def ranks(request):
    reports = request.getfixturevalue(request.param)
    assert len(reports) == {"one": 1, "two": 2}[request.param]
    return reports


def flat(batches):
    return [row for batch in batches for row in batch]


def test_each_epoch_trains_on_every_row_once(ranks):
    steps = len(ranks[0]["whole"]["trained"]) // 2
    epochs = [flat(flat(rank["whole"]["trained"][at : at + steps]) for rank in ranks) for at in (0, steps)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == ROWS
    assert epochs[0] != epochs[1]


def test_a_resume_from_any_step_replays_nothing_and_ends_with_the_same_weights(ranks):
    for rank in ranks:
        whole = rank["whole"]
        batches, updates = len(whole["trained"]) // 2, whole["steps"][0] // 2
        assert len(rank["from"]) == 2 * updates - 1
        for step, run in rank["from"].items():
            epoch, update = divmod(int(step), updates)
            assert run["trained"] == whole["trained"][epoch * batches + 2 * update :]
            assert run["made"] == len(flat(run["trained"]))
            assert (run["weight"], run["steps"]) == (whole["weight"], whole["steps"])


def test_a_resume_on_another_world_size_finishes_the_epoch_and_the_run(one, two):
    before, run = flat(flat(rank["whole"]["trained"][:2]) for rank in two), one[0]["elastic"]
    rows = before + flat(run["trained"])
    assert sorted(rows[:37]) == sorted(rows[37:]) == ROWS
    # One step before, three for the other 21 rows, and five for the second epoch.
    assert run["steps"] == [9, 9]
    again = one[0]["elastic_again"]
    assert (again["trained"], again["weight"], again["steps"]) == (run["trained"][4:], run["weight"], [9, 9])


@pytest.mark.parametrize("run", ["evaluating", "dataset"])
def test_evaluating_on_the_training_loader_or_passing_a_dataset_trains_the_same(ranks, run):
    for rank in ranks:
        assert rank[run]["trained"] == rank["whole"]["trained"]


@pytest.mark.parametrize(
    "kind", ["uneven", "padded", "dataset", "apart", "unsharded", "dropped", "refilled", "unequal"]
)
def test_evaluation_counts_each_row_once_in_the_datasets_order(ranks, kind):
    rows = [row for row in ROWS if not (kind in ("dropped", "refilled") and 4 <= row < 9)]
    for rank in ranks:
        measured = rank["evaluated"][kind]
        assert (measured["rows"], measured["labels"]) == (rows, [2 * row for row in rows])
        if kind != "refilled":
            assert measured["loss"] == pytest.approx(np.square(rows).mean())


def test_predictions_and_metrics_by_batch_cover_each_row_once(ranks):
    assert [(rank["predicted"], rank["by_batch"]) for rank in ranks] == [(ROWS, ROWS)] * len(ranks)


def test_a_checkpoint_without_the_loaders_state_is_refused_unless_its_epoch_may_restart(one):
    assert "ignore_data_skip=True" in one[0]["foreign"]
    assert one[0]["restarted"]["trained"][:10] == one[0]["whole"]["trained"][:10]


def test_the_checkpoints_file_keeps_its_format(one):
    golden = json.loads((Path(__file__).parent / "trainer-state-1.json").read_text())
    # The loader's state inside it has a version of its own.
    assert one[0]["stored"] == golden | {"loader": golden["loader"] | {"version": 2}}


def test_columns_that_the_model_does_not_take_are_named(one):
    assert '"unused"' in one[0]["no_columns"]
    assert ".rename()" in one[0]["no_columns"]


def test_accelerate_passes_a_loader_through_and_restores_it(ranks):
    for rank in ranks:
        assert sorted(flat(rank["accelerate"]["whole"])) == ROWS
        assert rank["accelerate"]["resumed"] == rank["accelerate"]["whole"][2:]


@pytest.mark.parametrize("script", ["trainer", "split_batches", "accelerate", "accumulation"])
def test_the_standard_script_has_torchs_rows_and_learning_rates_through_a_resume(ranks, script):
    for rank in ranks:
        with_torch, with_stoker = rank["standard"][script]
        assert with_stoker == with_torch
        assert len({rate for _, rate in with_torch}) > 4
    epochs = 3 if script == "accumulation" else 2
    assert sum(rows for rank in ranks for rows, _ in rank["standard"][script][1]) == epochs * 32


def test_a_schedule_that_accelerate_runs_too_fast_is_warned_of_and_a_right_one_is_not(ranks):
    for rank in ranks:
        assert len(rank["schedules"]) == 12
        for name, warnings in rank["schedules"].items():
            assert bool(warnings) == (len(ranks) > 1 and "unscaled" in name), name
            assert all("accelerator.num_processes" in warning for warning in warnings)


def test_the_dataloader_stand_in_behaves_as_torchs(ranks):
    for rank in ranks:
        with_torch, with_stoker = rank["stand_in"]
        assert with_stoker == with_torch


def test_transformers_is_imported_on_demand_and_named_when_missing():
    code = "import sys; sys.modules['accelerate'] = None; import stoker; stoker.integrations.Trainer"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert 'pip install "stoker[transformers]"' in error.splitlines()[-1]


def test_accelerate_resumes_a_loop_of_steps_under_a_budget_of_tokens(ranks):
    for results in ranks:
        run = results["accelerate_steps"]
        assert len(run["whole"]) == 24
        assert run["resumed"] == run["whole"][2:]
        assert sorted(flat(run["whole"])[:37]) == ROWS


def test_training_on_unequal_steps_and_orders_that_differ_by_rank_are_refused(two):
    for results in two:
        assert "cannot train on several ranks" in results["unequal"]
        assert "`order` must return the whole job's rows" in results["own_orders"]
