import errno
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from stoker import ConfigError
from stoker.storage import StorageOptions, cached_index, list_files
from tests.storage.trees import noise

ROW, ROWS = 40_000, 160
SIZE = ROW * ROWS
#: Small gaps between rows are fetched too.
ALL = pytest.approx(1.02, abs=0.025)


class Data:
    """A dataset of ROWS rows: in one shard, or each in a file of its own."""

    def __init__(self, server, kind, name="data", seed=0):
        self.server, self.kind = server, kind
        self.bytes = noise(server.root / name, SIZE, seed)
        self.path = server.url(name)
        if kind == "files":
            for row in range(ROWS):
                (server.root / f"{name}-{row}").write_bytes(self.bytes[row * ROW :][:ROW])
            self.path += f"-{{0..{ROWS - 1}}}"

    def open(self, size, folder=None):
        self.listing = list_files(self.path, StorageOptions(None, folder, size))
        self.file = self.listing.file(0)
        return self

    def epoch(self, seed, rows=range(ROWS)):
        """Reads rows in the seed's order and groups, and returns the share that was fetched."""
        self.server.take_count()
        for some in np.array_split(np.random.default_rng(seed).permutation(rows), 3 + seed % 5):
            if self.kind == "files":
                got = b"".join(self.listing.read(some)[0].to_pylist())
            else:
                got = self.file.read_ranges(some * ROW, np.full(len(some), ROW)).tobytes()
            assert got == b"".join(self.bytes[row * ROW : (row + 1) * ROW] for row in some)
        return self.server.take_count() / (len(rows) * ROW)


@pytest.fixture(params=["shard", "files"])
def data(request, server):
    return Data(server, request.param)


def entries(folder):
    return [path for path in Path(folder).glob("**/stoker-1/*/**/*") if path.is_file()]


def held(folder):
    return sum(path.stat().st_size for path in entries(folder))


def test_nothing_is_cached_unasked(data, cache_home):
    assert [data.open(None).epoch(seed) for seed in (0, 1)] == [ALL, ALL]
    assert not entries(cache_home)


def test_with_a_cache_that_fits_later_epochs_and_runs_fetch_no_data(data, tmp_path):
    assert data.open(None, tmp_path / "cache").epoch(0) == ALL
    data.server.requests.clear()
    assert (data.epoch(1), data.server.requests) == (0, [])
    assert data.open(None, tmp_path / "cache").epoch(2) == 0


def test_half_the_cache_gives_half_the_hits_in_every_epoch_and_run(data, cache_home):
    data.open(SIZE // 2).epoch(0)
    shares = [data.epoch(seed) for seed in range(1, 6)] + [data.open(SIZE // 2).epoch(7)]
    assert max(shares) <= 0.55
    assert held(cache_home) <= SIZE // 2


def test_a_rank_with_a_fixed_eighth_needs_an_eighth_even_after_a_scan(server):
    data = Data(server, "shard").open(SIZE * 11 // 80)
    cached_index("test", 1, data.file, lambda: {"size": len(data.file.stream().read())})
    share = range(100, 120)
    assert data.epoch(0, share) <= 1
    assert data.epoch(1, share) == 0


def test_an_unused_dataset_makes_way_and_one_in_use_does_not(data, cache_home):
    size = SIZE * 11 // 10
    data.open(size).epoch(0)
    beside = Data(data.server, data.kind, "beside", 1).open(size)
    data.epoch(1)
    beside.epoch(0)
    assert data.epoch(2) == 0
    beside.open(size).epoch(1)
    assert beside.epoch(2) == 0
    assert held(cache_home) <= size


def test_a_former_share_makes_way_in_the_end(data):
    data.open(SIZE * 11 // 40).epoch(0, range(40))
    data.open(SIZE * 11 // 40)
    assert [data.epoch(seed, range(40, 80)) for seed in range(6)][-1] == 0


@pytest.mark.parametrize("versions", [True, False])
def test_a_file_that_changed_is_fetched_again_and_replaces_its_entries(data, cache_home, versions):
    data.server.etags = data.server.dates = versions
    data.open("1GB").epoch(0)
    time.sleep(0.02)
    changed = Data(data.server, data.kind, seed=1).open("1GB")
    assert (changed.epoch(0), changed.epoch(1)) == (ALL, 0)
    assert held(cache_home) < 1.1 * SIZE


def test_a_damaged_entry_is_never_read(data, cache_home):
    data.open("1GB").epoch(0)
    for at, path in enumerate(entries(cache_home)):
        stored = path.read_bytes()
        path.write_bytes([b"", stored[:-1], stored[:-9] + bytes(9)][at % 3])
    assert (data.epoch(1), data.epoch(2)) == (ALL, 0)


def test_a_cache_that_cannot_be_made_is_a_warning(data, tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(RuntimeWarning, match="cannot be written") as warned:
        assert data.open("1GB", tmp_path / "file/cache").epoch(0) == ALL
    assert len(warned) == 1


def test_a_full_disk_is_a_warning_and_what_was_cached_still_serves(data, monkeypatch):
    data.open("1GB").epoch(0, range(80))

    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "replace", full)
    with pytest.warns(RuntimeWarning, match="No space"):
        assert 2 * data.epoch(1) == ALL


def test_processes_share_one_bound_and_may_be_killed(server, cache_home):
    data = Data(server, "shard")
    script = f"""
import numpy
from stoker.storage import StorageOptions, list_files
while True:
    file = list_files({data.path!r}, StorageOptions(cache_size={SIZE // 2})).file(0)
    for row in numpy.random.default_rng().permutation({ROWS}):
        file.read(row * {ROW}, {ROW})
"""
    writers = [subprocess.Popen([sys.executable, "-c", script]) for _ in range(2)]
    try:
        for enough in (20, 250):
            while len(server.requests) < enough and writers[-1].poll() is None:
                time.sleep(0.001)
            with writers.pop() as writer:
                writer.kill()
            assert writer.returncode == -9
    finally:
        for writer in writers:
            writer.kill()
    data.open(SIZE // 2).epoch(0)
    assert data.epoch(1) <= 0.55
    assert held(cache_home) <= SIZE // 2


def test_the_stored_form_is_fixed(server, cache_home):
    (server.root / "f").write_bytes(b"contents")
    os.utime(server.root / "f", (1, 1))
    listing = list_files(server.url("f"), StorageOptions(cache_size="1MiB"))
    listing.file(0).read(2, 4)
    stored = entries(cache_home)[0]
    golden = Path(__file__).with_name("extent-1.golden")
    assert (stored.name, stored.read_bytes()) == ("2-6", golden.read_bytes())


@pytest.mark.parametrize(
    "options", [{"cache_size": "big"}, {"cache_size": -1}, {"cache_dir": 3}, {"storage_options": "a"}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        StorageOptions(**options)
