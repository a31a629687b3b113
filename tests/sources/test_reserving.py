"""A direct source announces the memory for its rows before it fills it, and can be stopped at that point."""

import gc
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import feather

import stoker
from stoker.core.buffers import Allowance, Outgrown, read_buffers
from stoker.storage import local, plain_reads
from tests.sources.reading import source_of
from tests.storage.faulty_http import server

__all__ = ["server"]

LARGE = 2 << 20
#: Six large rows follow the small ones.
VALUES = [bytes([row]) * (9000 if row < 58 else LARGE) for row in range(64)]
ROWS = np.arange(58, 64)


def opened(kind, server, cache):
    column = pa.array(VALUES)
    if "dictionary" in kind:
        column = column.dictionary_encode()
    elif "lists" in kind:
        column = pa.array([np.frombuffer(value, np.int32) for value in VALUES])
    elif "structs" in kind:
        column = pa.StructArray.from_arrays([column], ["data"])
    if "table" in kind:
        return source_of(stoker.from_table, pa.table({"value": column}))
    if "arrow" in kind:
        feather.write_feather(pa.table({"value": column}), server.root / "a.arrow", "uncompressed")
        return source_of(stoker.read_arrow, server.url("a.arrow") if "remote" in kind else server.root)
    for row, value in enumerate(VALUES):
        (server.root / f"{row:02}.bin").write_bytes(value)
    server.lengths = "unsized" not in kind
    path = server.url("") + "{00..63}.bin" if "remote" in kind else server.root
    return source_of(stoker.read_files, path, **({"cache_dir": cache} if "cached" in kind else {}))


@pytest.mark.parametrize(
    "kind",
    [
        *("files", "python files", "remote files", "remote unsized files", "remote cached files"),
        *("arrow", "remote arrow", "arrow dictionary"),
        *("table", "table dictionary", "table lists", "table structs"),
    ],
)
def test_a_read_that_outgrows_its_allowance_is_stopped_and_leaves_nothing(
    server, tmp_path, monkeypatch, kind
):
    if "python" in kind:
        monkeypatch.setattr(local, "kernel", plain_reads)
    source = opened(kind, server, tmp_path / "cache")
    assert source.direct
    columns, allowance = source.schema.names[:1], Allowance()
    source.read(0, ROWS, columns)
    # tracemalloc does not see the pool's memory.
    monkeypatch.setattr(read_buffers.pool, "empty", np.empty)
    with allowance:
        assert not source.read(0, ROWS, columns).faults
    assert 6 * LARGE <= allowance.taken < 13 * LARGE

    gc.disable()
    tracemalloc.start()
    try:
        before = pa.total_allocated_bytes()
        with pytest.raises(Outgrown), Allowance(1.5 * LARGE):
            source.read(0, ROWS, columns)
        # The server runs in this process, so only what the reader allocated is counted.
        held = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(False, "*faulty_http*")])
        assert sum(trace.size for trace in held.traces) + pa.total_allocated_bytes() - before < LARGE / 2
    finally:
        tracemalloc.stop()
        gc.enable()
        source.release()
