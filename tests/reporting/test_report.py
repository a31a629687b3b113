import itertools
import json
import pickle
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stoker
from benchmarks import diagnosis
from stoker import image

QUICK = {"output": "numpy", "executor": "threads"}


@pytest.fixture(scope="module")
def known(tmp_path_factory):
    folder = tmp_path_factory.mktemp("known")
    diagnosis.write_data(folder, 144)
    with diagnosis.slow_store(folder) as url:
        yield folder, {case.name: case for case in diagnosis.cases(folder, url)}


def report_of(dataset, batch_size=8, **options):
    with stoker.Loader(dataset, batch_size, **QUICK | options) as loader:
        for _ in loader:
            pass
        return loader.report()


def numbers(count):
    return stoker.from_table({"n": np.arange(count)})


def nap(value):
    time.sleep(0.004)
    return value


@pytest.mark.parametrize(
    "name",
    [
        "files from a slow store",
        "JPEGs",
        "a Python function",
        "a slow training step",
        "Parquet from a slow store",
        "compressed Parquet",
    ],
)
def test_a_known_limit_is_named_and_the_wait_agrees_with_a_stopwatch(known, name):
    case = known[1][name]
    [timed] = diagnosis.epochs(case.dataset(), case, 1, executor="threads", num_workers=2)
    assert timed.report.bottleneck == case.bottleneck, timed.report
    assert timed.report.rows == len(case.dataset())
    # A thread can lose its core between the two clocks.
    assert timed.report.wait_fraction == pytest.approx(
        timed.waited / timed.seconds, abs=0.03 + 0.05 / timed.seconds
    )


def test_a_function_inside_map_image_is_not_called_decoding(known):
    photos = stoker.read(known[0] / "photos").take(32)

    def dawdle(picture):
        time.sleep(0.03)
        return picture

    report = report_of(photos.map_image(image.Resize((16, 16)), dawdle), 4)
    assert report.bottleneck == "transform"
    assert report.stages["dawdle in map_image"] >= 32 * 0.03


def test_steps_of_one_name_are_told_apart():
    def step(row):
        return nap(row) if "seen" in row else {"seen": True}

    report = report_of(numbers(40).map(step).map(step))
    assert list(report.stages)[1:] == ["map(step)", "map(step) #2", "batching"]
    assert report.stages["map(step) #2"] >= 40 * 0.004
    assert max(report.work_per_row, key=report.work_per_row.get) == "map(step) #2"


def test_a_slow_first_call_is_start_up():
    calls = itertools.count()

    def sets_up(row):
        time.sleep(0 if next(calls) else 0.5)
        return row

    report = report_of(numbers(40).map(sets_up).map(nap), 2, num_workers=0)
    assert report.stages["map(sets_up)"] >= 0.5
    assert report.work_per_row["map(sets_up)"] < report.work_per_row["map(nap)"]


def test_the_times_of_worker_processes_reach_the_report():
    report = report_of(numbers(40).map(nap), executor="processes", num_workers=1)
    assert report.bottleneck == "transform"
    assert report.stages["map(nap)"] >= 40 * 0.004


def test_skipped_rows_are_counted_and_listed_as_text(tmp_path):
    for name in ("[bold]a\x1b[2J.jpg", *(f"{number}.jpg" for number in range(1100))):
        (tmp_path / name).touch()
    files = stoker.read_images(tmp_path).map_image(image.Resize((4, 4)))
    report = report_of(files.take(range(1100, -1, -1)), 64, on_error="skip", max_error_rate=1)
    assert (report.rows, report.skipped, len(report.errors)) == (0, 1101, 1000)
    assert "empty" in report.errors[0].cause
    assert r"[bold]a\x1b[2J.jpg" in str(report)
    assert "\x1b" not in str(report)


def test_it_prints_in_80_columns_ending_in_advice_and_converts_to_json():
    dataset = numbers(64).rename({"n": "n" * 100})
    for _ in range(12):
        dataset = dataset.map(dict)
    report = report_of(dataset)
    lines = [line for line in str(report).splitlines() if "n" * 100 not in line]
    assert max(map(len, lines)) < 80
    assert len(lines) < 20
    assert " ".join(str(report).split()).endswith(f"Advice: {report.advice}")
    values = json.loads(json.dumps(report.to_dict()))
    assert (values["rows"], values["stages"]) == (64, report.stages)
    assert values["rows_per_second"] == pytest.approx(64 / report.seconds)
    assert pickle.loads(pickle.dumps(report)) == report


def test_it_covers_the_current_epoch_and_does_not_change_afterwards():
    with stoker.Loader(numbers(100), 10, **QUICK) as loader:
        assert (loader.report().rows, loader.report().bottleneck) == (0, None)
        assert "No batch" in str(loader.report())
        list(loader)
        reports = [loader.report() for _ in loader]
    assert [(report.epoch, report.rows) for report in reports] == [(1, rows) for rows in range(10, 101, 10)]


def test_the_trace_has_every_step_on_a_named_thread_at_no_negative_time(tmp_path):
    with stoker.Loader(numbers(24).map(nap).map(nap), 4, **QUICK) as loader:
        list(loader)
        list(loader)
        report = loader.report()
    report.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    assert {span["name"] for span in spans} == {*report.stages, "waiting for a batch"}
    assert {span["tid"] for span in spans} == {e["tid"] for e in events if e["name"] == "thread_name"}
    assert min(span["ts"] for span in spans) == 0
    naps = [span for span in spans if span["name"] == "map(nap) #2"]
    assert sum(span["args"]["rows"] for span in naps) == 24
    assert sum(span["dur"] for span in naps) == pytest.approx(report.stages["map(nap) #2"] * 1e6)


@pytest.mark.parametrize("classes", [2, 10, 1000])
def test_it_warns_of_sorted_data_until_the_window_is_as_advised(tmp_path, classes):
    def warnings(labels, window):
        pq.write_table(pa.table({"label": labels}), tmp_path / "t.parquet", row_group_size=2000)
        return report_of(stoker.read(tmp_path), 250, shuffle=True, shuffle_window=window).warnings

    labels = np.arange(40_000) * classes // 40_000
    [warning] = warnings(labels, 2000)
    advised = int(warning.partition("shuffle_window=")[2].split()[0])
    assert warnings(labels, advised) == []
    assert warnings(np.random.default_rng(0).permutation(labels), 2000) == []
