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
from stoker.reporting import Setup, advice, costs, report_on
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
    (folder := tmp_path / "photos").mkdir()
    for number in range(ROWS):
        Image.new("RGB", (8, 8)).save(folder / f"{number}.png")
    return stoker.read(folder)


@pytest.fixture
def judge(monkeypatch):
    """The report of a ten-second epoch on four workers. `times` has (wall, CPU, queued) for each node."""

    def judge(dataset, times, medium="disk", options=(), inner=None, **counts):
        for module in (costs, advice):
            monkeypatch.setattr(module, "medium_of", lambda node, name: medium)
        with stoker.Loader(dataset, 10, output="numpy", num_workers=0) as loader:
            next(iter(loader))
            if isinstance(dataset, stoker.Stream):
                setup = Setup(loader._stream.program.pipeline, loader._options, None)
            else:
                setup = loader._progress.reported.setup
        settings = dataclasses.replace(setup.options, **{"num_workers": None, **dict(options)})
        stats = Stats(**{"workers": 4, "latest": 10.0, "waited": 9.0, "steps": 10, "rows": ROWS, **counts})
        for number, seconds in enumerate(times):
            step = getattr(setup.pipeline.nodes[number], "step", None)
            name, stage = setup.pipeline.step_name(number), step.stage if step else "storage"
            stats.totals[number, name] = Total(name, stage, number, *seconds, rows=ROWS)
        if inner:
            stats.totals[number, name].inner = {inner: seconds[:2]}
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
    assert report.advice.startswith("Start-up is the cost: the first batches took 6.0 s")
    assert "not your problem" not in report.advice
    assert "not your problem" in judge(table, [(0.1, 0.1, 0)], waited=0.6, first_wait=0.5).advice


def test_a_smaller_window_is_advised_only_for_a_slow_start_that_has_a_window(judge, table, photos):
    waits = dict.fromkeys(["waited", "waited_for_reads", "first_wait", "first_wait_for_reads"], 4.0)
    for dataset, shuffle, advised in ((table, True, True), (table, False, False), (photos, True, False)):
        text = judge(dataset, [(4, 0.1, 0)], options={"shuffle": shuffle}, **waits).advice
        assert "mostly to read their rows" in text
        assert ("shuffle_window" in text) == advised


def test_a_run_of_a_few_batches_gets_its_figures_but_no_verdict(judge, photos):
    report = judge(photos.map_image(), [(0, 0, 0), (30, 30, 0)], steps=2)
    assert (report.bottleneck, report.expected_gain) == (None, None)
    assert "100 rows in 10 s" in str(report)
    assert "Bottleneck" not in str(report)
    assert "at least 4 batches" in report.advice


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


def test_the_advised_resize_moves_the_labels_too(judge, photos):
    labelled = photos.map(lambda row: {"boxes": np.array([[0.0, 0, 4, 4]])}, merge=True)
    cropped = labelled.map_image(image.RandomResizedCrop(14), boxes="boxes", mode="L")
    report = judge(cropped.pad("boxes"), [(0, 0, 0), (0, 0, 0), (30, 30, 0)])
    [calls] = re.findall(r"put (\..*)\.cache\(\) before it", report.advice)
    row = eval(f"labelled{calls}", {"labelled": labelled, "image": image})[0]
    assert (row["image"].shape, row["boxes"].tolist()) == ((1, 16, 16), [[0, 0, 8, 8]])


def test_a_split_is_advised_only_where_a_step_comes_before_the_first_random_one(judge, photos):
    times, flip = [(0, 0, 0), (30, 30, 0)], image.RandomHorizontalFlip()
    assert "split it" in judge(photos.map_image(image.Resize((4, 4)), flip), times).advice
    assert "cache" not in judge(photos.map_image(flip), times).advice


def test_no_cache_is_advised_after_padding(judge):
    lists = stoker.from_table({"ids": [[1], [2, 3]] * 50})
    assert ".cache()" not in judge(lists.pad("ids").map(dict), [(0, 0, 0), (0, 0, 0), (30, 30, 0)]).advice


def test_a_python_step_is_sent_after_a_resize_only_if_one_follows_and_it_is_none_itself(judge, photos):
    from torchvision.transforms import v2

    def tint(picture):
        return picture

    def my_crop(picture):
        return picture.crop((0, 0, 4, 4))

    def advised(name, *steps):
        text = judge(photos.map_image(*steps), [(0, 0, 0), (30, 30, 0)], inner=name).advice
        assert text.startswith(f"{name} in map_image")
        return re.findall(r"after (\w+)", text)

    resize = image.Resize((4, 4))
    assert advised("tint", tint, resize) == ["Resize"]
    assert advised("tint", resize, tint) == advised("tint", tint) == []
    assert advised("my_crop", my_crop, resize) == []
    assert advised("RandomPerspective", v2.RandomPerspective(), resize) == []


def test_stacking_and_selecting_are_advised_only_for_columns_that_allow_it(judge, table):
    stacked = table.stack("x", list("abcde"))
    words = stoker.from_table({name: ["w"] * ROWS for name in "abcde"})
    for dataset, advised in ((table, True), (stacked, False), (words, False)):
        idle = [(0, 0, 0)] * len(list(dataset._node.walk()))
        text = judge(dataset, [*idle, (30, 30, 0)]).advice
        assert "Raise batch_size" in text
        assert (".stack()" in text) == advised
    assert ".select()" in judge(table, [(30, 30, 0)]).advice
    assert ".select()" not in judge(stacked, [(30, 30, 0)]).advice


def test_a_stream_gets_no_advice_that_needs_a_dataset(judge, table, photos, tmp_path):
    rows, idle, busy = stoker.stream(tmp_path / "t.parquet"), (0, 0, 0), (30, 30, 0)
    counts = {"window_rows": ROWS}
    pictures = photos.stream().map_image(image.Resize((4, 4)))
    for stream in (rows.map(dict), rows.stack("x", ["a", "b"]), pictures):
        assert ".cache()" not in judge(stream, [idle, busy], **counts).advice
    assert "raise num_workers" in judge(rows.map(dict), [idle, (36, 1, 0)], **counts).advice
    assert ".select()" in judge(rows, [busy], **counts).advice
    assert "without .stream()" in judge(table.stream(), [busy], **counts).advice
    own = stoker.from_iterable(lambda: ({"n": n} for n in range(ROWS)))
    waiting = judge(own, [(9, 0.1, 0)], "mount", waited_for_reads=8.0, **counts)
    assert "move its work into a .map()" in waiting.advice


def test_the_advice_fits_the_source_and_the_settings(judge, photos, table):
    starved = {"waited_for_reads": 8.0, "disk_bytes": 1 << 30}
    assert "stoker pack" in judge(photos, [(90, 1, 0)], **starved).advice
    assert "cache_dir" not in judge(photos, [(90, 1, 0)], **starved).advice
    assert "cache_dir" in judge(table, [(90, 1, 0)], "remote", **starved).advice
    busy = [(0, 0, 0), (9, 9, 0)]
    assert "num_workers=0" in judge(table.map(dict), busy, options={"num_workers": 0}, workers=1).advice
    one_worker = judge(table.map(dict), busy, options={"num_workers": 1}, workers=1)
    assert one_worker.expected_gain == pytest.approx(4)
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
