import os
import pickle
from dataclasses import replace

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from stoker import DataError
from stoker.storage import StorageOptions, list_files, local, open_file
from tests.storage.trees import make_tree, noise

pytestmark = pytest.mark.usefixtures("kernel")


def evict(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.mark.parametrize("cold", [False, True])
def test_ranges_come_end_to_end_in_the_order_asked_for(tmp_path, cold):
    data = noise(tmp_path / "f", 3_000_000)
    file = pickle.loads(pickle.dumps(open_file(tmp_path / "f", StorageOptions())))
    rng = np.random.default_rng(0)
    for count, longest, ordered in [(0, 9, True), (5, 900_000, False), (3000, 900, True), (3000, 3, False)]:
        starts, lengths = rng.integers(0, 2_000_000, count), rng.integers(0, longest, count)
        if ordered:
            starts = np.cumsum(lengths + rng.integers(0, 3, count) * 100) - lengths
        if cold:
            evict(tmp_path / "f")
        expected = b"".join(data[at : at + length] for at, length in zip(starts, lengths, strict=True))
        assert file.read_ranges(starts, lengths).tobytes() == expected
    assert (file.read(-4), file.read(2_999_998, 9), file.read(4_000_000)) == (data[-4:], data[-2:], b"")


@pytest.mark.parametrize(("start", "length"), [(-1, 1), (5, -1), (5, 6), (11, 0), (2**62, 2**62)])
def test_a_range_outside_the_file_is_refused_before_allocating(tmp_path, start, length):
    noise(tmp_path / "f", 10)
    with pytest.raises(DataError, match="cut short or damaged"):
        open_file(tmp_path / "f", StorageOptions()).read_ranges([start], [length])


@pytest.mark.parametrize("size", [0, 100, 200])
def test_a_changed_file_is_noticed_and_a_chmod_is_not(tmp_path, size):
    data = noise(tmp_path / "f", 100)
    os.utime(tmp_path / "f", (1, 1))
    file = open_file(tmp_path / "f", StorageOptions())
    os.chmod(tmp_path / "f", 0o600)
    assert file.read() == data
    noise(tmp_path / "f", size, seed=1)
    with pytest.raises(DataError, match=f"{tmp_path}/f: the file changed"):
        file.read(0, 10)


def test_a_file_replaced_by_one_of_equal_size_and_time_is_noticed(tmp_path, monkeypatch):
    data = noise(tmp_path / "f", 100)
    os.utime(tmp_path / "f", (1, 1))
    file = pickle.loads(pickle.dumps(open_file(tmp_path / "f", StorageOptions())))
    # A driver that renumbers its files leaves their times alone.
    assert replace(file, inode=file.inode._replace(number=file.inode.number + 1)).read() == data
    while os.stat(tmp_path / "f").st_ctime_ns == int(file.version.partition(":")[2]):
        other = noise(tmp_path / "new", 100, seed=1)
        os.utime(tmp_path / "new", (1, 1))
        os.link(tmp_path / "f", tmp_path / os.urandom(4).hex())
        os.replace(tmp_path / "new", tmp_path / "f")
    with pytest.raises(DataError, match=f"{tmp_path}/f: the file changed"):
        file.read()
    # A worker on another machine may have a copy of its own at the same path.
    monkeypatch.setattr(local, "_MACHINE", "another")
    assert file.read() == other


def test_file_objects_serve_pyarrow_and_hold_nothing_open(tmp_path):
    table = pa.table({"a": np.arange(50_000)})
    pq.write_table(table, tmp_path / "f", row_group_size=9000)
    file = open_file(tmp_path / "f", StorageOptions())
    before = psutil.Process().num_fds()
    readers = [file.open(), file.open([(4, 90_000), (100, 5), (200_000, 99)]), file.stream()]
    assert all(pq.ParquetFile(reader).read() == table for reader in readers)
    assert psutil.Process().num_fds() == before


@pytest.mark.parametrize("cold", [False, True])
def test_whole_files_come_in_the_order_asked_for(tmp_path, cold):
    data = [noise(tmp_path / f"{at:02}", at * 9001, at) for at in range(40)]
    rows = np.random.default_rng(0).integers(0, 40, 100)
    for path in tmp_path.iterdir() if cold else ():
        evict(path)
    array, faults = list_files(tmp_path, StorageOptions()).read(rows)
    assert (array.type, faults) == (pa.large_binary(), {})
    assert array.to_pylist() == [data[row] for row in rows]


def test_a_bad_file_fails_its_own_row_and_never_hangs(tmp_path):
    listing = list_files(make_tree(tmp_path, "a folder gone huge pipe z"), StorageOptions())
    for name in ("folder", "gone", "pipe"):
        (tmp_path / name).unlink()
    (tmp_path / "folder").mkdir()
    os.mkfifo(tmp_path / "pipe")
    os.truncate(tmp_path / "huge", 3 << 30)
    array, faults = listing.read(np.arange(6))
    assert array.to_pylist() == [b"a", b"", b"", b"", b"", b"z"]
    assert [type(faults[at]) for at in sorted(faults)] == [
        IsADirectoryError,
        FileNotFoundError,
        DataError,
        DataError,
    ]
    assert "2 GiB" in str(faults[3])
    with pytest.raises(DataError, match="pipe: it is a pipe"):
        open_file(tmp_path / "pipe", StorageOptions())
