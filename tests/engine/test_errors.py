"""Promises 3 and 6: dropped rows, and errors."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from tests.layouts import Numbered, batches, block_layouts, dataset_of, loader, numbered, ranks, rows

workers = pytest.mark.parametrize("num_workers", [0, 2])


@workers
@pytest.mark.parametrize("direct", [False, True])
def test_an_error_comes_in_order_with_its_place_and_cause(direct, num_workers):
    seen = []
    each = loader(numbered([100] * 5, direct=direct, bad=[333, 420]), 10, num_workers=num_workers)
    with pytest.raises(stoker.DataError, match="numbered, row 333: OSError: unreadable") as caught:
        seen.extend(row for batch in each for row in batch["x"])
    assert seen == list(range(330))
    assert isinstance(caught.value.__cause__, OSError)
    assert each.state_dict()["progress"][0]["steps"] == 33


@given(block_layouts, st.sets(st.integers(0, 60)), st.booleans(), st.integers(1, 9), st.sampled_from([0, 2]))
def test_skipped_rows_are_counted_and_the_others_arrive(blocks, bad, shuffle, batch_size, num_workers):
    options = {"shuffle": shuffle, "shuffle_window": 20, "on_error": "skip", "max_error_rate": 1}
    with loader(
        numbered(blocks, bad=bad, row_bytes=1 << 20), batch_size, num_workers=num_workers, **options
    ) as each:
        delivered = list(each)
    bad = {row for row in bad if row < sum(blocks)}
    assert sorted(rows(delivered)) == sorted(set(range(sum(blocks))) - bad)
    assert all(batch["text"] == list(map(str, batch["x"])) != [] for batch in delivered)
    assert each.report().skipped == len(bad)
    assert {error.place for error in each.report().errors} == {f"numbered, row {row}" for row in bad}


def test_an_unreadable_block_fails_just_its_rows():
    class Broken(Numbered):
        def read(self, block, rows, columns):
            if block == 1:
                raise OSError("the disk is gone")
            return super().read(block, rows, columns)

    each = loader(dataset_of(Broken([500, 5, 500])), 16, shuffle=True, on_error="skip")
    assert sorted(rows(each)) == [*range(500), *range(505, 1005)]
    assert each.report().skipped == 5


def test_too_many_failures_stop_the_loop_but_a_cluster_of_a_few_does_not():
    assert len(rows(loader(numbered([5000], bad=range(200)), 50, on_error="skip"))) == 4800
    each = loader(numbered([10**6], direct=True, bad=range(0, 10**6, 4)), 50, shuffle=True, on_error="skip")
    with pytest.raises(stoker.DataError, match=r"max_error_rate=0\.05.*unreadable"):
        list(each)
    assert each.report().rows < 500
    with pytest.raises(stoker.DataError, match="max_error_rate"):
        list(loader(numbered([3], bad=range(3)), 2, on_error="skip"))


def test_the_report_lists_only_the_first_thousand_errors():
    each = loader(numbered([3000], bad=range(1500)), 500, on_error="skip", max_error_rate=1)
    list(each)
    assert (each.report().skipped, len(each.report().errors)) == (1500, 1000)


def test_an_empty_batch_is_omitted_on_one_rank_and_gets_a_stand_in_on_several():
    data = numbered([24]).map(lambda row: None if row["x"] < 12 else row)
    assert batches(loader(data, 4)) == [[12, 13, 14, 15], [16, 17, 18, 19], [20, 21, 22, 23]]
    emptied, whole = ranks(data, 4, 2)
    assert [len(batch) for batch in batches(emptied)] == [1, 1, 1]
    assert emptied.report().repeated == 3
    assert rows(whole) == list(range(12, 24))


@given(block_layouts, st.booleans(), st.booleans(), st.integers(2, 6), st.booleans())
def test_refill_fills_every_batch_the_same_way_everywhere(blocks, direct, shuffle, batch_size, whole):
    data = numbered(blocks, direct=direct).map(lambda row: None if row["x"] % 3 == 1 else {"x": row["x"]})
    if whole:
        data = data.map_batches(lambda batch: {"size": np.full(len(batch["x"]), len(batch["x"]))}, merge=True)
    options = {"shuffle": shuffle, "shuffle_window": 15, "refill": True, "executor": "threads"}
    each, count = loader(data, batch_size, **options), sum(blocks)
    delivered, states = zip(*((batch, each.state_dict()) for batch in each), strict=True)
    seen = batches(delivered)
    assert list(map(len, seen)) == [min(batch_size, count - at) for at in range(0, count, batch_size)]
    assert set(rows(delivered)) == {row for row in range(count) if row % 3 != 1}
    assert each.report().repeated == len(range(1, count, 3))
    assert not whole or all(np.all(batch["size"] == len(batch["x"])) for batch in delivered)
    with loader(data, batch_size, num_workers=2, memory="12KiB", **options) as threaded:
        assert batches(threaded) == seen
        if len(seen) > 1:
            threaded.load_state_dict(states[len(seen) // 2 - 1])
            assert batches(threaded) == seen[len(seen) // 2 :]


def test_refill_gives_up_when_no_row_survives():
    with pytest.raises(stoker.DataError, match="No row can stand in"):
        list(loader(numbered([30]).map(lambda row: None), 4, refill=True))


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0},
        {"batch_size": 2.5},
        {"on_error": "ignore"},
        {"output": "jax"},
        {"executor": "gpu"},
        {"memory": "plenty"},
        {"num_workers": -1},
        {"rank": 2, "world_size": 2},
        {"rank": 1},
        {"shuffle_window": 0},
        {"max_error_rate": 5},
        {"seed": None},
        {"timeout": -1},
    ],
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        stoker.Loader(numbered([5]), **{"batch_size": 2, **options})


def test_no_rows_and_no_dataset_are_refused():
    with pytest.raises(stoker.ConfigError, match="has no rows"):
        stoker.Loader(numbered([5]).take(0), 2)
    with pytest.raises(stoker.ConfigError, match="from_dataset"):
        stoker.Loader([1, 2, 3], 2)
