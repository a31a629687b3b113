"""Promises 1, 2 and 4, over random layouts, through the public loader."""

import json
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stoker
from tests.layouts import Numbered, batches, block_layouts, dataset_of, loader, numbered, ranks, rows

orders = st.fixed_dictionaries(
    {
        "shuffle": st.booleans(),
        "shuffle_window": st.none() | st.integers(1, 40),
        "fixed_shares": st.booleans(),
        "seed": st.integers(0, 3),
    }
)


@st.composite
def cases(draw):
    """A dataset, and options: every way there is to plan an epoch."""
    blocks, direct, options = draw(block_layouts), draw(st.booleans()), draw(orders)
    data, count = numbered(blocks, direct=direct), sum(blocks)
    other = numbered(draw(block_layouts), first=1000)
    kind = draw(
        st.sampled_from(["plain", "take", "concat", "mix", "zip", "weights", "buckets", "mix buckets"])
    )
    if kind in ("mix", "zip", "weights", "mix buckets"):
        options["fixed_shares"] = False
    if kind == "take":
        data = data.take(draw(st.lists(st.integers(0, count - 1), min_size=1, max_size=40, unique=True)))
    elif kind == "concat":
        data = stoker.concat([data, other])
    elif kind.startswith("mix"):
        data = stoker.mix([data, other], [2, 1], draw(st.none() | st.integers(1, 60)))
    elif kind == "zip":
        data = stoker.zip({"a": data, "b": other}, aligned=False).rename({"b.x": "x"})
    elif kind == "weights":
        options["weights"] = np.arange(count) % 3 + 0.5
    if kind.endswith("buckets"):
        options["bucket_by"] = "text"
    return data, options


@given(block_layouts, st.booleans(), orders, st.integers(1, 9), st.integers(1, 7))
@settings(max_examples=150)
def test_ranks_see_every_row_once_and_finish_together(blocks, direct, options, world_size, batch_size):
    count = sum(blocks)
    loaders = ranks(numbered(blocks, direct=direct), batch_size, world_size, **options)
    steps = -(-count // (world_size * batch_size))
    shares = [batches(each) for each in loaders]
    assert [len(each) for each in loaders] == [len(share) for share in shares] == [steps] * world_size
    assert all(1 <= len(batch) <= batch_size for share in shares for batch in share)
    assert all(len(batch) == batch_size for share in shares for batch in share[:-2])
    seen = [row for share in shares for batch in share for row in batch]
    assert set(seen) == set(range(count))
    assert len(seen) == max(count, steps * world_size)
    assert sum(each.report().repeated for each in loaders) == len(seen) - count
    if not options["shuffle"] and len(seen) == count:
        assert seen == list(range(count))


@given(block_layouts, orders, st.integers(1, 4), st.integers(1, 5))
def test_drop_last_gives_only_full_batches(blocks, options, world_size, batch_size):
    steps = sum(blocks) // (world_size * batch_size)
    if not steps:
        with pytest.raises(stoker.ConfigError, match="drop_last"):
            ranks(numbered(blocks), batch_size, world_size, drop_last=True)
        return
    shares = [
        batches(each) for each in ranks(numbered(blocks), batch_size, world_size, drop_last=True, **options)
    ]
    assert np.array(shares).shape == (world_size, steps, batch_size)
    assert len(np.unique(shares)) == world_size * steps * batch_size


@given(cases(), st.integers(1, 9), st.integers(1, 3), st.sampled_from(["20KiB", "1GiB"]))
def test_workers_and_memory_never_change_the_order(case, batch_size, workers, memory):
    data, options = case
    plain = loader(data, batch_size, **options)
    with loader(data, batch_size, num_workers=workers, memory=memory, **options) as threaded:
        for _ in range(3):
            assert batches(threaded) == batches(plain)


@given(cases(), st.integers(1, 3), st.integers(3, 9))
@settings(max_examples=60)
def test_a_checkpoint_at_any_step_gives_the_unbroken_run(case, world_size, batch_size):
    data, options = case
    options |= {"rank": world_size - 1, "world_size": world_size}
    unbroken, seen, states = loader(data, batch_size, **options), [], []
    states.append(unbroken.state_dict())
    for _ in range(3):
        for batch in unbroken:
            seen.append(batch["x"].tolist())
            states.append(json.loads(json.dumps(unbroken.state_dict())))
    steps = len(unbroken)
    for done, state in enumerate(states[: 2 * steps + 1]):
        resumed = loader(data, batch_size, **options)
        resumed.load_state_dict(state)
        assert resumed.state_dict() == state
        assert batches(resumed) == seen[done : (done // steps + 1) * steps]
        assert len(resumed) == steps


@given(
    cases(),
    st.lists(st.tuples(st.integers(1, 4), st.integers(2, 5), st.integers(0, 4)), min_size=2, max_size=4),
)
@settings(max_examples=120)
def test_an_epoch_resumed_on_other_sizes_gives_each_draw_once(case, legs):
    data, options = case
    data = data.with_row_index("draw")
    state, seen, repeated, planned = None, Counter(), 0, None
    for index, (world_size, batch_size, steps) in enumerate(legs):
        loaders = ranks(data, batch_size, world_size, **options)
        if steps or index == len(legs) - 1:
            planned = planned or Counter(rows(loader(data, 1000, **options), "draw"))
        for each in loaders:
            if state:
                each.load_state_dict(state)
            each.set_epoch(0)
            taken = batches(islice(each, None if index == len(legs) - 1 else steps), "draw")
            seen.update(row for batch in taken for row in batch)
            repeated += each.report().repeated
        state = loaders[0].state_dict()
        assert all(each.state_dict() == state for each in loaders)
    assert not planned - seen
    assert (seen - planned).total() == repeated


def test_each_loop_is_the_next_epoch_also_after_a_break():
    data = numbered([50], direct=True)
    reference = loader(data, 5, shuffle=True)
    epochs = [rows(reference) for _ in range(4)]
    assert len({tuple(epoch) for epoch in epochs}) == 4
    with loader(data, 5, shuffle=True, num_workers=2) as broken:
        iter(broken)
        assert rows(islice(broken, 3)) == epochs[0][:15]
        assert rows(islice(broken, len(broken))) == epochs[1]
        assert rows(broken) == epochs[2]
        probe = iter(broken)
        broken.set_epoch(1)
        assert rows(probe) == epochs[1]


def test_set_epoch_keeps_a_restored_position_only_for_its_own_epoch():
    data = numbered([50], direct=True)
    first = loader(data, 5, shuffle=True)
    epochs = [rows(first) for _ in range(3)]
    first.set_epoch(1)
    list(islice(first, 4))
    for epoch, expected in [(1, epochs[1][20:]), (2, epochs[2])]:
        resumed = loader(data, 5, shuffle=True)
        resumed.load_state_dict(first.state_dict())
        resumed.set_epoch(epoch)
        assert rows(resumed) == expected


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (numbered([21]), {}, "had 20 rows"),
        (numbered([20], first=1), {}, "other data"),
        (numbered([20]).take(range(19, -1, -1)), {}, "other data"),
        (numbered([20]), {"seed": 1}, "seed=0"),
        (numbered([20]), {"shuffle_window": 5}, "shuffle_window=20"),
    ],
)
def test_state_from_other_data_or_another_order_is_refused(data, options, message):
    state = loader(numbered([20]), 4, shuffle=True).state_dict()
    with pytest.raises(stoker.ConfigError, match=message):
        loader(data, 4, shuffle=True, **options).load_state_dict(state)


@pytest.mark.parametrize(
    "damage",
    [
        {"version": 3},
        {"version": None},
        {"epoch": -1},
        {"progress": [{}]},
        {"progress": [{"world_size": 1, "batch_size": 4, "drop_last": False, "steps": 6}]},
    ],
)
def test_a_damaged_state_is_refused(damage):
    each = loader(numbered([20]), 4)
    with pytest.raises(stoker.ConfigError, match="state"):
        each.load_state_dict(each.state_dict() | damage)


@pytest.mark.parametrize("direct", [False, True])
def test_fixed_shares_keep_a_ranks_rows_and_reorder_them(direct):
    for each in ranks(numbered([10] * 30, direct=direct), 8, 4, shuffle=True, fixed_shares=True):
        first, second = rows(each), rows(each)
        assert first != second
        assert sorted(first) == sorted(second)


def test_ranks_read_little_more_than_their_shares():
    source = Numbered([100] * 400)
    for each in ranks(dataset_of(source), 64, 7, shuffle=True, shuffle_window=1600):
        list(each)
    assert 400 <= len(source.reads) <= 406


def test_a_resume_reads_again_only_the_open_window():
    source = Numbered([100] * 100, row_bytes=50_000)
    first, resumed = (loader(dataset_of(source), 50, shuffle=True, shuffle_window=1000) for _ in range(2))
    list(islice(first, 170))
    resumed.load_state_dict(first.state_dict())
    source.reads.clear()
    assert len(rows(resumed)) == 1500
    assert len(source.reads) == 20
