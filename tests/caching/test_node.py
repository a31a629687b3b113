import os
import shutil
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stoker
from stoker import image
from stoker.caching import journal
from stoker.caching.catalog import clear_caches, list_caches
from stoker.graph.pipeline import Pipeline
from stoker.sources.tables.parquet import ParquetSource
from tests.caching.checks import assert_same, column, epoch, noted, numbers

COUNT = 200
SQUARES = [n * n for n in range(COUNT) if n % 10]


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"


@pytest.fixture
def stored(tmp_path):
    pq.write_table(pa.table({"n": np.arange(COUNT)}), tmp_path / "n.parquet", row_group_size=16)
    return stoker.read(tmp_path / "n.parquet")


@pytest.fixture
def plain(stored, log):
    def square(row):
        with open(log, "a") as file:
            file.write(f"{row['n']}\n")
        return {"square": row["n"] ** 2, "copies": np.full(5, row["n"])} if row["n"] % 10 else None

    return stored.map(square)


@pytest.mark.parametrize("options", [{"num_workers": 0}, {"executor": "threads"}, {"executor": "processes"}])
def test_a_function_runs_once_a_row_and_the_order_is_that_without_a_cache(plain, log, options):
    order = {"shuffle": True, "shuffle_window": 64}
    with stoker.Loader(plain, 8, num_workers=0, **order) as loader:
        expected = [list(loader) for _ in range(3)]
    noted(log)
    with stoker.Loader(plain.cache(), 8, **{"num_workers": 2, **order, **options}) as loader:
        assert_same([list(loader) for _ in range(3)], expected)
    assert_same(epoch(plain.cache(), 8, **order), expected[0])
    assert noted(log) == list(range(COUNT))


def test_a_full_cache_reads_no_source_and_starts_no_process(plain, monkeypatch):
    epoch(plain.cache())
    monkeypatch.setattr(ParquetSource, "read", lambda *arguments: pytest.fail("the source was read"))
    before = psutil.Process().children()
    with stoker.Loader(plain.cache(), 8, num_workers=2) as loader:
        assert column(loader, "square") == SQUARES
        assert psutil.Process().children() == before


def test_ranks_share_what_each_has_computed(plain, log, monkeypatch):
    for seed in (0, 1):
        rows = []
        for rank in (0, 1):
            monkeypatch.setattr(journal.platform, "node", lambda rank=rank: f"machine {rank}")
            rows += column(
                epoch(plain.cache(), 25, shuffle=True, seed=seed, rank=rank, world_size=2), "square"
            )
        assert sorted(rows) == SQUARES
    assert noted(log) == list(range(COUNT))


def test_errors_are_not_kept_and_name_the_stored_row(stored, tmp_path):
    flag = tmp_path / "broken"
    flag.touch()
    cached = stored.map(lambda row: {"n": row["n"] // (not flag.exists() or row["n"] != 40)}).cache()
    assert column(epoch(cached, on_error="skip"), "n") == [n for n in range(COUNT) if n != 40]
    with pytest.raises(stoker.DataError, match=r"n\.parquet, row 40.*ZeroDivisionError"):
        epoch(cached)
    flag.unlink()
    assert column(epoch(cached), "n") == list(range(COUNT))
    with pytest.raises(stoker.DataError, match=r"n\.parquet, row 77"):
        epoch(cached.map(lambda row: {"n": 1 // (row["n"] - 77)}))


def test_it_works_inside_other_datasets(plain, log):
    def build(part):
        first, second = part.split(0.5, 0.5)
        mixed = stoker.mix([first, second.filter(lambda row: row["square"] % 2)], [3, 1])
        return stoker.zip({"a": mixed.with_row_index(), "b": stoker.concat([part, part])}, aligned=False)

    expected = epoch(build(plain), shuffle=True, refill=True)
    noted(log)
    for _ in range(2):
        assert_same(epoch(build(plain.cache().cache()), shuffle=True, refill=True), expected)
        first_time = noted(log)
    assert first_time == []


def test_rows_of_map_batches_are_kept(stored, log):
    def double(batch):
        log.write_text("1")
        return {"n": batch["n"] * 2}

    for calls in ([1], []):
        assert column(epoch(stored.map_batches(double).cache()), "n") == list(range(0, 2 * COUNT, 2))
        assert noted(log) == calls


def test_the_budget_knows_the_size_of_a_cached_row():
    cached = numbers(10).map(lambda row: {"x": np.zeros(50_000, np.uint8)}).cache()
    epoch(cached)
    assert Pipeline.of(cached._node).direct_row_bytes == pytest.approx(50_000, rel=0.01)


def as_ragged(batch):
    return {"x": stoker.Ragged(batch["n"], np.arange(len(batch["n"]) + 1))}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda d: d.map_image(image.RandomCrop(2), column="n").cache(), "random step"),
        (lambda d: epoch(d.map(lambda row: {"x": stoker.rng().random()}).cache()), r"rng\(\).*cache\(\)"),
        (lambda d: stoker.mix([d, d], [1, 1]).cache(), "on the parts"),
        (lambda d: d.pad("n").cache(), "whole batch"),
        (lambda d: d.ragged("n").cache(), "whole batch"),
        (lambda d: epoch(d.map_batches(as_ragged).cache()), "a batch at a time"),
        (lambda d: d.cache("s3://bucket/cache"), "URL"),
        (lambda d: d.cache(__file__), "is a file"),
        (lambda d: d.cache(key=[1]), "key must be text"),
    ],
)
def test_what_cannot_be_cached_is_refused(build, message):
    with pytest.raises(stoker.ConfigError, match=message):
        build(numbers(4))


def flip_bytes(path):
    data = bytearray(path.read_bytes())
    data[::97] = bytes(byte ^ 0x10 for byte in data[::97])
    path.write_bytes(data)


def swap_halves(path):
    data = path.read_bytes()
    path.write_bytes(data[len(data) // 2 :] + data[: len(data) // 2])


HARMS = {
    "deleted": Path.unlink,
    "cut short": lambda path: os.truncate(path, path.stat().st_size // 2 + 1),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "flipped": flip_bytes,
    "swapped": swap_halves,
}


@pytest.mark.filterwarnings("ignore:stoker.*deleted or damaged")
@pytest.mark.parametrize("files", ["*.rows", "*.journal", "*.form", "*"])
@pytest.mark.parametrize("harm", HARMS)
def test_damage_in_mid_run_gives_the_right_rows_and_heals(plain, log, harm, files):
    expected = epoch(plain.cache(), 16, shuffle=True)
    with stoker.Loader(plain.cache(), 16, shuffle=True, num_workers=0) as loader:
        batches = iter(loader)
        first = next(batches)
        for path in list_caches()[0].path.glob(files):
            HARMS[harm](path)
        assert_same([first, *batches], expected)
    assert_same(epoch(plain.cache(), 16, shuffle=True), expected)
    noted(log)
    assert_same(epoch(plain.cache(), 16, shuffle=True), expected)
    assert noted(log) == []


def test_a_cache_that_is_cleared_and_filled_in_another_order_under_a_reader(plain):
    epoch(plain.cache())
    with stoker.Loader(plain.cache(), 16, num_workers=0) as loader:
        batches = iter(loader)
        first = next(batches)
        clear_caches()
        epoch(plain.cache(), shuffle=True)
        with pytest.warns(RuntimeWarning, match="deleted or damaged"):
            assert column([first, *batches], "square") == SQUARES


def test_a_folder_that_cannot_be_written_costs_one_warning(plain, tmp_path):
    (tmp_path / "file").touch()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert column(epoch(plain.cache(tmp_path / "file" / "below")), "square") == SQUARES
    assert ["cannot write" in str(warning.message) for warning in caught] == [True]


def test_a_nearly_full_disk_is_left_alone(plain, monkeypatch):
    epoch(plain.cache().take(50))
    usage = shutil.disk_usage("/")._replace(total=1 << 40, free=1 << 20)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.warns(RuntimeWarning, match="nearly full"):
        assert column(epoch(plain.cache()), "square") == SQUARES
    assert list_caches()[0].kept == 50


FILLER = """
import os, resource, sys
import numpy as np
import stoker

seed, most_bytes = map(int, sys.argv[1:])
resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes))
rows = stoker.from_table({"n": np.arange(3000)})
rows = rows.map(lambda row: {"n": row["n"], "x": np.full(row["n"] % 900, row["n"])}).cache().ragged("x")
seen = []
for batch in stoker.Loader(rows, 20, shuffle=True, seed=seed, num_workers=0, output="numpy"):
    assert np.array_equal(batch["x"].values, np.repeat(batch["n"], batch["n"] % 900))
    seen += batch["n"].tolist()
    print(flush=True)
assert sorted(seen) == list(range(3000))
"""


def filler(seed, most_bytes=1 << 40):
    command = [sys.executable, "-c", FILLER, str(seed), str(most_bytes)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_fillers_that_race_are_killed_or_run_out_of_room_leave_a_sound_cache():
    cramped = filler(0, 1_000_003)
    assert "cannot write" in cramped.communicate()[1]
    assert cramped.returncode == 0
    assert 0 < list_caches()[0].kept < 3000
    victim, *others = (filler(seed) for seed in (1, 2, 3))
    for _ in range(10):
        victim.stdout.readline()
    victim.send_signal(signal.SIGKILL)
    victim.communicate()
    assert [(other.communicate()[1], other.returncode) for other in others] == [("", 0)] * 2
    [before] = list_caches()
    reader = filler(4)
    assert (reader.communicate()[1], reader.returncode) == ("", 0)
    assert before.kept == 3000
    assert list_caches() == [before]


def test_caches_are_listed_and_cleared_and_nothing_else_is(plain, tmp_path):
    home = tmp_path / "caches"
    epoch(plain.cache(home).take(30))
    epoch(numbers(5).cache(home))
    stranger = home / ("0" * 32)
    stranger.mkdir()
    (stranger / "thesis.tex").touch()
    (stranger / "a.journal").touch()
    small, large = sorted(list_caches(home), key=lambda info: info.rows)
    assert (small.kept, large.rows, large.kept) == (5, COUNT, 30)
    assert large.dataset.endswith(".map(square)")
    assert large.size == sum(path.stat().st_size for path in large.path.iterdir())
    with pytest.raises(stoker.ConfigError, match="names no caches"):
        clear_caches(home, ["xyz"])
    assert clear_caches(home, [large.path.name[:8]]) == [large]
    assert clear_caches(home) == [small]
    assert list(home.iterdir()) == [stranger]
