"""Promise 5, and that batches belong to the caller."""

import gc
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stoker
from stoker.core.buffers import BufferPool
from stoker.core.sizes import parse_bytes
from tests.layouts import Numbered, dataset_of, loader
from tests.tasks import tasks_of


@pytest.fixture(scope="module")
def vectors(tmp_path_factory):
    path = tmp_path_factory.mktemp("vectors") / "vectors.parquet"
    values = pa.array(np.repeat(np.arange(20_000, dtype=np.float32), 256))
    table = pa.table({"x": np.arange(20_000), "v": pa.FixedSizeListArray.from_arrays(values, 256)})
    pq.write_table(table, path, row_group_size=250)
    return stoker.read_parquet(path)


@pytest.mark.parametrize("window", [None, 1000, 2800])
def test_the_budget_holds_under_a_slow_consumer(vectors, window):
    options = {"shuffle": bool(window), "shuffle_window": window, "memory": "4MiB", "num_workers": 2}
    with loader(vectors, 96, **options) as each:
        seen = []
        for step, batch in enumerate(each):
            time.sleep(0.1 if step % 100 == 5 else 0)
            assert np.all(batch["v"] == batch["x"][:, None])
            seen += batch["x"].tolist()
    assert sorted(seen) == list(range(20_000))
    assert 1 << 18 < each.report().peak_bytes <= 4 << 20


def test_reading_stops_ahead_of_a_stalled_loop():
    source = Numbered([1000] * 2000)
    with loader(dataset_of(source), 100, memory="2MiB", num_workers=2) as each:
        loop = iter(each)
        next(loop)
        time.sleep(0.3)
        assert len(source.reads) < 40


def test_reading_runs_on_into_the_next_epoch_but_functions_do_not():
    source, calls = Numbered([40]), []
    data = dataset_of(source).map(lambda row: calls.append(1) or row)
    with loader(data, 10, num_workers=2, executor="threads") as each:
        list(each)
        deadline = time.monotonic() + 20
        while len(source.reads) < 2 and time.monotonic() < deadline:
            time.sleep(0.01)
        time.sleep(0.2)
        assert (len(source.reads), len(calls)) == (2, 40)


def test_a_budget_too_small_for_the_window_is_refused_with_one_that_works(vectors):
    with pytest.raises(stoker.ConfigError, match="shuffle_window=") as caught:
        loader(vectors, 32, shuffle=True, memory="4MiB")
    needed = str(caught.value).split('"')[1]
    with loader(vectors, 32, shuffle=True, memory=needed, num_workers=2) as each:
        list(each)
    assert each.report().peak_bytes <= parse_bytes(needed, "memory")


def test_an_oversized_batch_is_made_with_a_warning():
    data = stoker.from_table({"x": np.ones((12, 100_000), np.float32)})
    with pytest.warns(RuntimeWarning, match="more than memory"):
        assert len(list(loader(data, 4, memory="1MiB", num_workers=2))) == 3


@pytest.mark.parametrize("shuffle", [False, True])
def test_batches_that_are_kept_or_changed_harm_no_other(vectors, shuffle):
    stored = np.repeat(np.arange(3000, dtype=np.float32), 256).reshape(-1, 256)
    for data in (vectors.take(3000), stoker.from_table({"x": np.arange(3000), "v": stored})):
        kept = []
        with stoker.Loader(data, 200, shuffle=shuffle, num_workers=2) as each:
            for _ in range(3):
                for step, batch in enumerate(each):
                    assert (batch["v"] == batch["x"][:, None]).all()
                    kept.append(batch) if step % 2 else batch["v"].fill_(-1)
        assert all((batch["v"] == batch["x"][:, None]).all() for batch in kept)


def test_a_buffer_is_reused_only_when_its_last_view_is_gone():
    pool = BufferPool(1 << 24)
    first = pool.empty((512, 512), np.float32)
    address, view = first.ctypes.data, first[100:200, ::2].T
    del first
    gc.collect()
    other = pool.empty((512, 512), np.float32)
    assert other.ctypes.data != address
    del view
    assert pool.empty((512, 512), np.float32).ctypes.data == address


@pytest.mark.parametrize(
    ("text", "size"),
    [("1GiB", 2**30), ("512 mib", 2**29), ("1.5GB", 1_500_000_000), (4096, 4096), ("10", 10)],
)
def test_sizes_are_read_as_people_write_them(text, size):
    assert parse_bytes(text, "memory") == size


@pytest.mark.parametrize("pause", [0, 0.001])
def test_wide_batches_keep_their_columns_in_order_for_quick_and_slow_loops(pause):
    stored = {f"c{n}": np.arange(400) * n for n in range(40)}
    stored = {"first": list(map(str, range(400))), **stored, "lists": [[n, n] for n in range(400)]}
    with stoker.Loader(stoker.from_table(stored), 8, shuffle=True, num_workers=2) as each:
        kept = [batch for batch in each if not time.sleep(pause)]
    assert sorted(row for batch in kept for row in batch["c1"].tolist()) == list(range(400))
    for batch in kept:
        assert list(batch) == list(stored)
        assert batch["first"] == list(map(str, batch["lists"][:, 1].tolist()))
        assert all(batch[f"c{n}"].equal(batch["c1"] * n) for n in range(40))


@pytest.mark.timeout(60)
def test_batches_that_start_again_do_not_keep_an_earlier_one_from_its_turn(tmp_path):
    sizes = [10] * 960 + [1 << 16] * 96
    for number, size in enumerate(sizes):
        (tmp_path / f"{number:04}.bin").write_bytes(bytes(size))
    with tasks_of(16, 1), loader(stoker.read_files(tmp_path), 2, memory="32MiB", num_workers=2) as each:
        seen = []
        for batch in each:
            # Reads run far ahead of a slow loop, so the large rows give up while earlier ones still wait.
            time.sleep(0.001)
            seen += map(len, batch["bytes"])
    assert seen == sizes
