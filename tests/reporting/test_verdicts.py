"""The reasoning from counts to advice, on counts that no machine's noise can change."""

import dataclasses
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import stoker
from stoker import image
from stoker.plan.epoch import Recipe
from stoker.plan.layout import Layout
from stoker.reporting import advice, costs, report_on
from stoker.reporting.mixing import mixing_warning
from stoker.runtime.stats import Stats, Total

ROWS = 100


@pytest.fixture(autouse=True)
def four_cores(monkeypatch):
    monkeypatch.setattr(advice, "share_of_cores", lambda: 4)


@pytest.fixture
def table(tmp_path):
    pq.write_table(pa.table({name: np.arange(ROWS) for name in "abcde"}), tmp_path / "t.parquet")
    return stoker.read(tmp_path / "t.parquet")


@pytest.fixture
def photos(tmp_path):
    for number in range(ROWS):
        Image.new("RGB", (8, 8)).save(tmp_path / f"{number}.png")
    return stoker.read(tmp_path)


@pytest.fixture
def judge(monkeypatch):
    """The report of a ten-second epoch on four workers. `times` has (wall, CPU, queued) for each node."""

    def judge(dataset, times, medium="disk", options=(), **counts):
        for module in (costs, advice):
            monkeypatch.setattr(module, "medium_of", lambda node, name: medium)
        with stoker.Loader(dataset, 10, output="numpy", num_workers=0) as loader:
            next(iter(loader))
            setup = loader._progress.reported.setup
        settings = dataclasses.replace(setup.options, **{"num_workers": None, **dict(options)})
        stats = Stats(**{"workers": 4, "latest": 10.0, "waited": 9.0, "steps": 10, "rows": ROWS, **counts})
        for number, seconds in enumerate(times):
            step = getattr(setup.pipeline.nodes[number], "step", None)
            name, stage = setup.pipeline.step_name(number), step.stage if step else "storage"
            stats.totals[number, name] = Total(name, stage, number, *seconds, rows=ROWS)
        return report_on(stats, dataclasses.replace(setup, options=settings))

    return judge


@pytest.mark.parametrize(
    ("medium", "disk_bytes", "seconds", "bottleneck"),
    [
        pytest.param("remote", 0, (36, 2, 0), "storage", id="it waits"),
        pytest.param("remote", 0, (36, 34, 0), "decode", id="it burns CPU"),
        pytest.param("remote", 0, (36, 8, 26), "decode", id="it stands in line for a core"),
        pytest.param("disk", 0, (36, 0.1, 0), "decode", id="other threads decode from the page cache"),
        pytest.param("disk", 1 << 30, (36, 2, 0), "storage", id="a cold disk"),
        pytest.param("mount", 0, (36, 2, 0), "storage", id="a network file system"),
    ],
)
def test_a_block_read_is_storage_only_when_it_waits_for_storage(
    judge, table, medium, disk_bytes, seconds, bottleneck
):
    report = judge(table, [seconds, (1, 1, 0)], medium, waited_for_reads=8.0, disk_bytes=disk_bytes)
    assert report.bottleneck == bottleneck


def test_slow_reads_that_are_hidden_by_reading_ahead_are_not_blamed(judge, photos):
    report = judge(photos.map_image(), [(500, 2, 0), (36, 36, 0)], "remote", waited_for_reads=0.2)
    assert report.bottleneck == "decode"


def test_steps_that_are_slow_only_for_lack_of_a_core_do_not_hide_slow_storage(judge, photos):
    report = judge(photos.map_image(), [(500, 0.1, 0), (20, 1, 0)], "remote", waited_for_reads=2.0)
    assert report.bottleneck == "storage"


def test_the_wait_for_the_first_batch_is_start_up(judge, table):
    report = judge(table.map(dict), [(0.1, 0.1, 0), (1, 1, 0)], waited=6.1, first_wait=6.0)
    assert report.bottleneck == "training"
    assert report.wait_fraction == pytest.approx(0.61)
    assert "not your problem" in report.advice


def test_an_empty_loop_that_finds_its_epoch_made_ahead_is_not_the_limit(judge, table):
    assert judge(table, [(1, 1, 0)], latest=0.002, waited=0.0001).bottleneck == "decode"


def test_a_window_that_takes_longer_to_read_than_to_train_on_is_no_start_up(judge, table):
    waits = dict.fromkeys(["waited", "waited_for_reads", "first_wait", "first_wait_for_reads"], 8.0)
    report = judge(table, [(8, 0.1, 0)], "remote", **waits)
    assert report.bottleneck == "storage"
    assert report.expected_gain == pytest.approx(4, rel=0.1)


def test_the_gain_is_bounded_by_the_training_step_and_by_the_other_steps(judge, table):
    dataset, times = table.map(dict).map(dict), [(0, 0, 0), (30, 30, 0), (10, 10, 0)]
    assert judge(dataset, times).expected_gain == pytest.approx(4, rel=0.01)
    assert judge(dataset, times, waited=5.0).expected_gain == pytest.approx(2)


def test_a_cache_is_advised_only_where_it_is_allowed(judge, photos):
    times = [(0, 0, 0), (1, 1, 0), (30, 30, 0)]
    assert ".cache() after it" in judge(photos.map_image(image.Resize((4, 4))).map(dict), times).advice
    assert ".cache()" not in judge(photos.map_image(image.RandomCrop(4)).map(dict), times).advice


def test_the_advice_on_random_crops_is_code_that_runs(judge, photos):
    renamed = photos.rename({"image": "jpg"})
    crop = image.RandomResizedCrop(14)
    report = judge(renamed.map_image(crop, column="jpg"), [(0, 0, 0), (0, 0, 0), (30, 30, 0)])
    [calls] = re.findall(r"put (\..*\.cache\(\)) before it", report.advice)
    cached = eval(f"renamed{calls}", {"renamed": renamed, "image": image})
    assert cached[0]["jpg"].shape == (3, 16, 16)
    assert cached.map_image(crop, column="jpg")[0]["jpg"].shape == (3, 14, 14)


def test_the_advice_fits_the_source_and_the_settings(judge, photos, table):
    starved = {"waited_for_reads": 8.0, "disk_bytes": 1 << 30}
    assert "stoker pack" in judge(photos, [(90, 1, 0)], **starved).advice
    assert "cache_dir" not in judge(photos, [(90, 1, 0)], **starved).advice
    assert "cache_dir" in judge(table, [(90, 1, 0)], "remote", **starved).advice
    busy = [(0, 0, 0), (9, 9, 0)]
    assert "num_workers=0" in judge(table.map(dict), busy, options={"num_workers": 0}, workers=1).advice
    assert judge(table.map(dict), busy, workers=1).expected_gain == pytest.approx(4)
    assert "mostly waits" in judge(table.map(dict), [(0, 0, 0), (36, 1, 0)]).advice
    assert "fills the cache" in judge(table.map(dict).cache(), busy).advice


def test_well_mixed_labels_never_get_a_warning():
    recipe, rng = (
        Recipe(Layout(np.full(100, 1000), 100.0, False), shuffle_window=1000),
        np.random.default_rng(0),
    )
    for _ in range(150):
        classes, windows, rows = (
            rng.choice([1, 2, 10, 1000, 20_000]),
            rng.integers(1, 33),
            rng.choice([2, 8, 64, 512]),
        )
        shares = rng.dirichlet(np.full(classes, rng.choice([0.1, 10])))
        labels = dict(enumerate(rng.choice(classes, (windows, rows), p=shares).tolist()))
        assert mixing_warning(labels, recipe) is None
