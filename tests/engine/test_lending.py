"""In stored order, batches are views of what was read."""

import lance
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stoker
from stoker.fetch import gather, span, window
from stoker.sources.tables import lance as lance_source

ROWS = 3001
TABLE = pa.table(
    {
        "n": np.arange(ROWS),
        "flag": np.arange(ROWS) % 3 == 0,
        "gappy": [None if n % 500 == 7 else n / 2 for n in range(ROWS)],
        "text": [None if n % 11 == 0 else "é" * (n % 4) for n in range(ROWS)],
        "list": [[n, -n] for n in range(ROWS)],
        "struct": [{"a": n} for n in range(ROWS)],
        "vector": pa.FixedSizeListArray.from_arrays(np.arange(ROWS * 256, dtype=np.float32), 256),
    }
)


@pytest.fixture
def views(monkeypatch):
    """Small pieces are lent too. The list gains an entry for each loan."""
    taken, view = [], gather.Pieces.view
    monkeypatch.setattr(window, "_LEAST_VIEWED_BYTES", 0)
    monkeypatch.setattr(lance_source, "_BLOCK_BYTES", 50_000)
    monkeypatch.setattr(gather.Pieces, "view", lambda *given: taken.append(given[2]) or view(*given))
    return taken


@pytest.fixture(params=["parquet", "lance"])
def stored(request, tmp_path, views):
    if request.param == "lance":
        lance.write_dataset(TABLE, tmp_path, max_rows_per_file=1100)
        return stoker.read_lance(tmp_path)
    pq.write_table(TABLE, tmp_path / "rows.parquet", row_group_size=700)
    return stoker.read_parquet(tmp_path)


def check_and_spoil(batch):
    expected = TABLE.take(batch["n"]).to_pydict()
    assert batch["text"] == expected["text"]
    assert batch["struct"]["a"].tolist() == expected["n"]
    np.testing.assert_array_equal(batch["gappy"], np.array(expected["gappy"], float))
    for name in ("flag", "list", "vector"):
        assert batch[name].tolist() == expected[name]
    for name in ("n", "flag", "gappy", "list", "vector"):
        batch[name][...] = 0
    return expected["n"]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("world_size", [1, 3])
def test_lent_batches_hold_the_stored_rows_and_may_be_changed(stored, views, workers, world_size):
    options = {"output": "numpy", "num_workers": workers, "world_size": world_size}
    loaders = [stoker.Loader(stored, 100, rank=rank, **options) for rank in range(world_size)]
    for _ in range(2):
        seen = [n for loader in loaders for batch in loader for n in check_and_spoil(batch)]
        assert sorted(set(seen)) == list(range(ROWS))
        assert len(seen) == ROWS + sum(loader.report().repeated for loader in loaders)
    assert views


def test_a_stand_in_is_not_a_row_that_the_loop_has_changed(stored, views):
    dropping = stored.map(lambda row: None if row["n"] % 9 == 0 else row).select("n", "vector")
    for batch in stoker.Loader(dropping, 100, refill=True, output="numpy", num_workers=0):
        assert (batch["vector"][:, 0] == batch["n"] * 256).all()
        batch["vector"][...] = -1
    assert not views


def test_keeping_one_column_does_not_keep_the_others(tmp_path):
    columns = {f"x{number}": np.zeros(100_000) for number in range(40)}
    with pq.ParquetWriter(tmp_path / "rows.parquet", pa.table(columns).schema) as writer:
        for _ in range(4):
            writer.write_table(pa.table(columns))
    loader = stoker.Loader(stoker.read_parquet(tmp_path), 1000, output="numpy", num_workers=0)
    owners = {}
    for batch in loader:
        owner = batch["x0"]
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        owners[id(owner)] = owner
    assert sum(owner.nbytes for owner in owners.values()) < 1.1 * 8 * 400_000


def test_a_batch_that_runs_on_into_the_next_span_has_the_right_rows(tmp_path, monkeypatch):
    tail, tails = span.Span.tail, []
    monkeypatch.setattr(span.Span, "tail", lambda *given: tails.append(1) or tail(*given))
    pq.write_table(TABLE, tmp_path / "rows.parquet", row_group_size=700)
    loader = stoker.Loader(stoker.read_parquet(tmp_path), 64, output="numpy", memory="8MiB", num_workers=2)
    assert [n for batch in loader for n in check_and_spoil(batch)] == list(range(ROWS))
    assert tails
