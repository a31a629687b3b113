"""A shortage of descriptors is waited out or raised, and never passes for a bad row or a damaged file."""

import contextlib
import gzip
import os
import resource
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stoker
from stoker.core.errors import is_shortage
from stoker.storage import StorageOptions, list_files, local, plain_reads, shortages
from tests.sources.reading import source_of
from tests.sources.shards.writers import tar_bytes
from tests.storage.faulty_http import FaultyServer

VALUES = [f"{row:04}" * 2000 for row in range(400)]
TABLE = pa.table({"value": VALUES})


@contextlib.contextmanager
def no_descriptors():
    """Yields a function that ends the shortage early."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    # Descriptor 0 is taken. With a limit of 0, a server's `poll` would fail too.
    resource.setrlimit(resource.RLIMIT_NOFILE, (1, limits[1]))
    try:
        yield lambda: resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def opened(kind, folder):
    if kind.endswith("files"):
        for row, value in enumerate(VALUES[:20]):
            (folder / f"{row:02}").write_text(value)
        return source_of(stoker.read_files, folder)
    if kind == "parquet":
        pq.write_table(TABLE, folder / "a.parquet")
    elif kind == "lance":
        pytest.importorskip("lance").write_dataset(TABLE, folder)
    elif kind == "tar":
        (folder / "a.tar").write_bytes(tar_bytes({f"{row}.txt": VALUES[row].encode() for row in range(20)}))
    else:
        (folder / "a.csv.gz").write_bytes(gzip.compress("\n".join(["value", *VALUES]).encode(), 1))
    return source_of(getattr(stoker, f"read_{kind}"), folder)


@pytest.mark.parametrize("kind", ["files", "python files", "parquet", "tar", "csv", "lance"])
def test_a_read_waits_for_descriptors_and_raises_if_none_come(tmp_path, monkeypatch, kind):
    if kind == "python files":
        monkeypatch.setattr(local, "kernel", plain_reads)
    source = opened(kind, tmp_path)

    def read():
        stored = source.read(0, np.arange(20), source.schema.names)
        assert not stored.faults
        return {name: column.to_pylist() for name, column in stored.columns.items()}

    expected, pauses = read(), []
    source.release()
    monkeypatch.setattr(time, "sleep", pauses.append)
    with no_descriptors(), pytest.raises((OSError, stoker.DataError), match="Too many open") as raised:
        read()
    assert is_shortage(raised.value)
    assert "damaged" not in str(raised.value)
    assert pauses == shortages._PAUSES
    with no_descriptors() as relieve:
        monkeypatch.setattr(time, "sleep", lambda seconds: relieve())
        assert read() == expected


def test_a_missing_file_stays_a_bad_row_during_a_shortage(tmp_path, monkeypatch):
    source = opened("files", tmp_path)
    os.unlink(tmp_path / "03")
    with no_descriptors() as relieve:
        monkeypatch.setattr(time, "sleep", lambda seconds: relieve())
        stored = source.read(0, np.array([4, 3, 2]), source.schema.names[:1])
    assert {at: type(error) for at, error in stored.faults.items()} == {1: FileNotFoundError}
    assert next(iter(stored.columns.values())).to_pylist() == [VALUES[4].encode(), b"", VALUES[2].encode()]


@pytest.mark.parametrize("query", ["", "?a=1"])
def test_a_request_without_a_socket_is_a_shortage_and_no_bad_row(tmp_path, monkeypatch, query):
    (tmp_path / "a").write_text("a")
    with FaultyServer(tmp_path) as server:
        listing = list_files(server.url("a") + query, StorageOptions())
        assert listing.read(np.array([0]))[0].to_pylist() == [b"a"]
        listing.release()
        monkeypatch.setattr(shortages, "_PAUSES", [0.001])
        with no_descriptors(), pytest.raises(OSError, match="Too many open") as raised:
            listing.read(np.array([0]))
    assert is_shortage(raised.value)
