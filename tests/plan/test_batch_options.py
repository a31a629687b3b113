"""`group_by`, `max_tokens`, `order`, `steps` and `equal_steps`: their batches and their resumes."""

import json
import pickle
import threading
from collections import Counter
from itertools import chain, islice, pairwise

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stoker
from stoker.protocols.source import Stored
from tests.layouts import Numbered, batches, block_layouts, dataset_of, loader, numbered, ranks, rows


def group_of(x):
    return x * x % 7


def length_of(x):
    return x * 5 % 13


class Labelled(Numbered):
    """Each row also has a group `g` and a length `n`."""

    def __init__(self, blocks, **options):
        super().__init__(blocks, **options)
        self.schema = pa.schema(dict.fromkeys("xgn", pa.int64()))

    def read(self, block, rows, columns):
        stored = super().read(block, rows, ["x"])
        x = stored.columns["x"].to_numpy()
        values = {"x": x, "g": group_of(x), "n": length_of(x)}
        return Stored({name: pa.array(values[name]) for name in columns}, stored.faults)


def labelled(blocks, **options):
    return dataset_of(Labelled(blocks, **options))


def own_order(count, total):
    return lambda epoch: np.random.default_rng(epoch).integers(0, count, total)


TOKENS = {"bucket_by": "n", "max_tokens": 20}
CUTS = [{"group_by": "g"}, {"group_by": "g", "bucket_by": "n"}, TOKENS, {"group_by": "g", **TOKENS}]


@st.composite
def cases(draw, cuts=(*CUTS, {}, {}, {"bucket_by": "n"})):
    """A dataset and options, and the rows of its first epoch in some order."""
    blocks = draw(block_layouts.filter(lambda blocks: sum(blocks) < 70))
    data, count = labelled(blocks, direct=draw(st.booleans())), sum(blocks)
    options = {"shuffle": draw(st.booleans()), "shuffle_window": draw(st.none() | st.integers(1, 40))}
    cut, kind = (
        draw(st.sampled_from(cuts)),
        draw(st.sampled_from(["plain", "plain", "mix", "order", "weights"])),
    )
    if kind == "mix":
        data = stoker.mix([data, labelled([7, 5], first=1000)], [2, 1], draw(st.integers(1, 50)))
    elif kind == "order":
        options |= {"shuffle": False, "order": own_order(count, draw(st.integers(1, 50)))}
    elif kind == "weights" and "bucket_by" not in cut:
        options["weights"] = np.arange(count) % 3 + 0.5
    return data, options | cut, Counter(rows(loader(data, 8, **options)))


def check_batch(batch, batch_size, options):
    assert 1 <= len(batch) <= batch_size
    if "group_by" in options:
        assert len(set(map(group_of, batch))) == 1
    if "max_tokens" in options:
        assert len(batch) == 1 or len(batch) * max(map(length_of, batch)) <= options["max_tokens"]


def through_json(state):
    return json.loads(json.dumps(state))


def flat(nested):
    return list(chain.from_iterable(nested))


@given(cases(), st.integers(1, 5), st.integers(1, 6), st.booleans())
@settings(max_examples=45)
def test_ranks_get_every_row_once_in_batches_that_keep_the_rules(case, world_size, batch_size, equal):
    data, options, expected = case
    loaders = ranks(data, batch_size, world_size, equal_steps=equal, **options)
    lengths = [len(each) for each in loaders]
    shares = [batches(each) for each in loaders]
    assert lengths == list(map(len, shares))
    assert max(lengths) - min(lengths) <= (not equal)
    for batch in flat(shares):
        check_batch(batch, batch_size, options)
    seen = Counter(flat(flat(shares)))
    assert not expected - seen
    repeated = max(sum(lengths) - expected.total(), 0) if equal else 0
    assert (seen - expected).total() == repeated == sum(each.report().repeated for each in loaders)
    assert len({json.dumps(each.state_dict()) for each in loaders}) == 1


@given(
    cases(), st.integers(1, 3), st.integers(2, 6), st.sampled_from([{}, {"equal_steps": False}, {"steps": 4}])
)
@settings(max_examples=15)
def test_a_resume_at_every_step_gives_the_batches_of_an_unbroken_run(case, world_size, batch_size, extra):
    data, options, _ = case
    options = {"rank": world_size - 1, "world_size": world_size, **options, **extra}
    whole, made, states = loader(data, batch_size, **options), [], []
    for epoch in range(3 if "steps" in extra else 2):
        states.append((len(made), whole.state_dict()))
        for batch in whole:
            made.append((epoch, batch["x"].tolist()))
            states.append((len(made), whole.state_dict()))
    resumed = loader(data, batch_size, **options)
    for done, state in states[:16]:
        resumed.load_state_dict(through_json(state))
        rest = []
        for later in range(state["epoch"], epoch + 1):
            resumed.set_epoch(later)
            rest += [(later, batch) for batch in batches(resumed)]
        assert rest == made[done:]


@given(cases(), st.lists(st.tuples(st.integers(1, 4), st.integers(1, 5), st.integers(0, 3), st.booleans())))
@settings(max_examples=30)
def test_resumes_under_other_sizes_give_the_remaining_rows_once(case, legs):
    data, options, expected = case
    state, seen, repeated = None, Counter(), 0
    for world_size, batch_size, steps, equal in [*legs[:3], (2, 3, None, True)]:
        changed = options | ({"max_tokens": 6 * batch_size} if "max_tokens" in options else {})
        loaders = ranks(data, batch_size, world_size, equal_steps=equal, **changed)
        for each in loaders:
            if state:
                each.load_state_dict(state)
            each.set_epoch(0)
        shares = [batches(islice(each, steps)) for each in loaders]
        assert not equal or len(set(map(len, shares))) == 1
        for batch in flat(shares):
            check_batch(batch, batch_size, changed)
        seen.update(flat(flat(shares)))
        repeated += sum(each.report().repeated for each in loaders)
        state = through_json(loaders[0].state_dict())
    assert not expected - seen
    assert (seen - expected).total() == repeated


@given(cases(), st.integers(1, 12), st.integers(1, 3), st.sampled_from([0, 2]))
@settings(max_examples=15)
def test_loops_of_steps_are_slices_of_one_epoch_after_another(case, steps, world_size, workers):
    data, options, _ = case
    options = {"rank": 0, "world_size": world_size, **options}
    plain, endless = loader(data, 4, **options), []
    while len(endless) < 4 * steps:
        endless += batches(plain)
    with loader(data, 4, steps=steps, num_workers=workers, memory="64KiB", **options) as stepped:
        assert len(stepped) == steps
        assert flat(batches(stepped) for _ in range(3)) == endless[: 3 * steps]
        for loop in (1, 3, 0):
            stepped.set_epoch(loop)
            assert batches(stepped) == endless[loop * steps : (loop + 1) * steps]
            report = stepped.report()
            assert (report.epoch, report.rows) == (
                loop,
                len(flat(endless[loop * steps : (loop + 1) * steps])),
            )


@pytest.mark.parametrize("options", [{}, *CUTS])
@pytest.mark.parametrize("saved_at", [2, 5, 7])
def test_steps_go_on_through_the_passes_after_a_resume_on_other_ranks(options, saved_at):
    data, options = labelled([30, 25, 35]), {"shuffle": True, "shuffle_window": 40, "steps": 5, **options}
    before = ranks(data, 4, 2, **options)
    seen = flat(flat(batches(islice(chain(each, each), saved_at)) for each in before))
    state, after = before[0].state_dict(), ranks(data, 3, 3, **options)
    for each in after:
        each.load_state_dict(state)
    steps = []
    for loop in range(state["epoch"], 8):
        for each in after:
            each.set_epoch(loop)
        steps += zip(*map(batches, after), strict=True)
    assert len(steps) == 8 * 5 - saved_at
    for step in steps:
        seen += flat(step)
    assert sorted(seen[:90]) == sorted(seen[90:180]) == list(range(90))


def test_steps_read_a_window_once_across_loops_and_a_far_loop_is_found_by_arithmetic():
    source = Numbered([50] * 8)
    with loader(dataset_of(source), 10, shuffle=True, steps=3, num_workers=2) as stepped:
        assert len(set(flat(rows(stepped) for _ in range(5)))) == 150
        assert len(source.reads) == 8
        stepped.set_epoch(40 * 10**12)
        plain = loader(dataset_of(source), 10, shuffle=True)
        plain.set_epoch(3 * 10**12)
        assert batches(stepped) == batches(islice(plain, 3))


def test_a_break_a_peek_or_a_copy_keeps_loops_of_steps_in_their_places():
    stepped = loader(numbered([10]), 2, steps=3)
    assert batches(islice(stepped, 1)) == [[0, 1]]
    made = []
    for batch in stepped:
        made.append(batch["x"].tolist())
        next(iter(stepped))
    assert made == [[6, 7], [8, 9], [0, 1]]
    assert batches(pickle.loads(pickle.dumps(stepped))) == batches(stepped) == [[2, 3], [4, 5], [6, 7]]


def test_a_loop_of_steps_keeps_its_length_when_whole_batches_are_dropped():
    data = numbered([12]).map(lambda row: row if row["x"] >= 4 else None)
    assert len(batches(loader(data, 2, steps=9))) == 9


def test_the_error_rate_under_steps_is_that_of_a_pass():
    few = loader(numbered([100], bad=range(4)), 10, steps=300, on_error="skip")
    assert len(rows(few)) == 30 * 96
    many = loader(numbered([1000], bad=range(0, 1000, 2)), 10, steps=2, on_error="skip")
    with pytest.raises(stoker.DataError, match="max_error_rate"):
        flat(rows(many) for _ in range(50))


def test_a_function_under_steps_sees_what_the_script_sets_between_loops():
    scale = [1]
    data = numbered([100]).map(lambda row: {"x": row["x"] * scale[0]})
    with loader(data, 5, steps=2, num_workers=2, executor="threads") as stepped:
        assert rows(stepped) == list(range(10))
        scale[0] = -1
        assert rows(stepped) == list(range(-10, -20, -1))


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize("sorts", [{}, {"bucket_by": "n"}])
def test_a_group_has_one_short_batch_however_many_windows_there_are(direct, sorts):
    data = labelled([25] * 40, direct=direct)
    grouped = loader(data, 16, shuffle=True, shuffle_window=100, group_by="g", **sorts)
    first, second = batches(grouped), batches(grouped)
    assert first != second
    for group, count in Counter(map(group_of, range(1000))).items():
        sizes = sorted(len(batch) for batch in first if group_of(batch[0]) == group)
        assert sizes == [count % 16] + [16] * (count // 16)
    changes = sum(group_of(a[0]) != group_of(b[0]) for a, b in pairwise(first))
    assert changes > len(first) / 2


def test_drop_last_leaves_only_full_batches_of_one_group():
    shares = [batches(each) for each in ranks(labelled([100]), 8, 3, group_by="g", drop_last=True)]
    full = sum(count // 8 for count in Counter(map(group_of, range(100))).values())
    assert np.array(shares).shape == (3, full // 3, 8)
    with pytest.raises(stoker.ConfigError, match="drop_last"):
        loader(labelled([100]), 30, group_by="g", drop_last=True)


def test_groups_may_be_text_nulls_floats_or_shapes():
    columns = {
        "text": ["a", None, "b", "a", None, "b"],
        "ratio": [1.0, 1.5, np.nan, 1.0, 1.5, np.nan],
        "shape": [[2, 3], [3, 2], [2], [2, 3], [3, 2], [2]],
    }
    for name, values in columns.items():
        data = stoker.from_table({name: values, "x": np.arange(6)})
        assert batches(loader(data, 4, group_by=name)) == [[0, 3], [1, 4], [2, 5]]


def test_rows_of_different_shapes_stack_once_they_are_grouped():
    data = labelled([200]).map(lambda row: {"g": row["g"], "x": np.full((row["g"] + 1, 2), row["x"])})
    with loader(data, 8, shuffle=True, group_by="g", num_workers=2, executor="threads") as grouped:
        made = list(grouped)
    assert all(batch["x"].shape[1] == batch["g"][0] + 1 for batch in made)
    assert sorted(flat(batch["x"][:, 0, 0] for batch in made)) == list(range(200))


@pytest.mark.parametrize("collate_fn", [None, len])
@pytest.mark.parametrize("drops", [False, True])
def test_a_function_that_regroups_rows_at_random_stops_the_loop(drops, collate_fn):
    def change(row):
        heads = stoker.rng().random() < 0.5
        return ({"task": row["g"]} if heads else None) if drops else {"task": heads}

    grouped = loader(labelled([100]).map(change), 8, seed=1, group_by="task", collate_fn=collate_fn)
    with pytest.raises(stoker.ConfigError, match='several values of "task"'):
        list(grouped)


def test_a_mix_is_grouped_by_its_source_or_by_what_a_later_step_makes():
    parts = [stoker.from_table({"source": [name] * 40, "x": np.arange(40)}) for name in ("web", "code")]
    mixed = stoker.mix(parts, [3, 1], 32)
    made = [batch["source"] for batch in loader(mixed, 8, shuffle=True, group_by="source")]
    assert sorted(made) == [["code"] * 8] + [["web"] * 8] * 3
    odd = mixed.map(lambda row: {"odd": row["x"] % 2})
    assert all(len(set(batch)) == 1 for batch in batches(loader(odd, 4, shuffle=True, group_by="odd"), "odd"))


@pytest.mark.parametrize("options", CUTS)
@pytest.mark.parametrize("refill", [False, True])
def test_stand_ins_keep_a_batch_within_its_group_and_its_budget(options, refill):
    source = Labelled([40, 40, 40])
    data = dataset_of(source)
    options = {"shuffle": True, "shuffle_window": 40, "on_error": "skip", "max_error_rate": 1, **options}
    loaders = ranks(data, 4, 2, refill=refill, **options)
    planned = [batches(each) for each in ranks(data, 4, 2, **options)]
    source.bad = {x for x in range(120) if x % 3 == 0 or group_of(x) == 2}
    for each, plan in zip(loaders, planned, strict=True):
        for batch, intended in zip(batches(each), plan, strict=True):
            check_batch(batch, 4, options)
            good = [x for x in intended if x not in source.bad]
            assert batch[: len(good)] == good
            is_full = refill and (good or "max_tokens" not in options)
            assert len(batch) == (len(intended) if is_full else max(len(good), 1))


def test_a_budget_of_tokens_is_nearly_filled_and_len_follows_the_loops():
    lengths = np.ceil(np.random.default_rng(0).lognormal(4, 1, 30_000)).astype(int)
    budgeted = loader(stoker.from_table({"x": lengths}), 64, shuffle=True, bucket_by="x", max_tokens=1000)
    counts = []
    for _ in range(4):
        steps, made = len(budgeted), []
        for batch in budgeted:
            made.append(batch["x"])
            assert len(made) % 500 or len(budgeted) == steps
        assert len(made) == steps
        counts.append(steps)
    assert len(set(counts)) > 1
    assert any(batch.max() > 1000 for batch in made)
    assert np.mean([len(batch) == np.clip(1000 // batch.max(), 1, 64) for batch in made]) > 0.99
    assert lengths.sum() / sum(len(batch) * batch.max() for batch in made) > 0.97
    longest = np.log([batch.max() for batch in made])
    assert abs(np.corrcoef(longest[:-1], longest[1:])[0, 1]) < 0.1


def test_a_budget_may_be_in_seconds():
    data = stoker.from_table({"x": [0.5, 2.5, 0.5, 1.25, 0.0, 1.25, 9.0]})
    made = batches(loader(data, 8, bucket_by="x", max_tokens=2.5))
    assert made == [[0.0, 0.5, 0.5], [1.25, 1.25], [2.5], [9.0]]


def test_an_order_is_dealt_in_turn_and_a_resume_on_other_ranks_keeps_it():
    order, data = own_order(30, 48), numbered([10, 20])
    before = ranks(data, 4, 3, order=order)
    for epoch in range(2):
        assert [rows(each) for each in before] == [order(epoch)[rank::3].tolist() for rank in range(3)]
    next(iter(before[0]))
    for rank, each in enumerate(ranks(data, 5, 2, order=order)):
        each.load_state_dict(before[0].state_dict())
        assert rows(each) == order(2)[12:][rank::2].tolist()


def test_repeats_in_an_order_get_draws_and_memory_of_their_own():
    data = numbered([4]).map(lambda row: {"x": stoker.rng().random()})
    assert len(set(rows(loader(data, 3, order=lambda epoch: [2, 2, 2, 1, 1, 1])))) == 6
    first, second = loader(numbered([4]), 4, order=lambda epoch: iter([0, 1, 2, 3] * 2))
    first["x"][:] = 9
    assert second["x"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("options", [{}, {"group_by": "g"}, {"steps": 3}])
def test_an_order_is_asked_for_once_when_its_loop_begins_and_on_the_callers_thread(options):
    asked = []

    def order(epoch):
        asked.append((epoch, threading.current_thread()))
        return [1] * 6

    with loader(labelled([8]), 2, order=order, num_workers=2, **options) as ordered:
        for epoch in range(3):
            assert rows(ordered) == [1] * 6
            ordered.state_dict()
            assert asked == [(each, threading.current_thread()) for each in range(epoch + 1)]


@pytest.mark.parametrize("options", [{}, {"steps": 4}, {"group_by": "g"}, TOKENS])
def test_an_order_that_has_changed_is_refused_in_mid_epoch_only(options):
    saved = loader(labelled([8]), 2, order=lambda epoch: range(8), **options)
    states = [saved.state_dict() for _ in saved]
    other, fresh = (loader(labelled([8]), 2, order=lambda epoch: [7] * 8, **options) for _ in range(2))
    with pytest.raises(stoker.ConfigError, match=r"order\(0\) returns other rows"):
        other.load_state_dict(states[0])
    other.load_state_dict(states[-1])
    assert batches(other) == batches(fresh)
    assert other.state_dict()["epoch"] == 1


def sampler(count):
    """Like one of torch's, it gives another permutation at each call, whatever the epoch."""
    rng = np.random.default_rng(0)
    return lambda epoch: rng.permutation(count)


def test_an_epoch_that_is_run_again_is_grouped_by_what_its_order_gives_then():
    grouped = loader(labelled([24]), 4, order=sampler(24), group_by="g")
    for epoch in (0, 1, 0, 1):
        grouped.set_epoch(epoch)
        made = batches(grouped)
        assert all(len(set(map(group_of, batch))) == 1 for batch in made)
        assert sorted(chain(*made)) == list(range(24))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("options", [{}, {"group_by": "g"}, TOKENS])
def test_a_peek_loses_no_row_of_a_pass_that_goes_on_in_the_next_loop(options, workers):
    seen = []
    with loader(labelled([24]), 4, order=sampler(24), steps=4, num_workers=workers, **options) as ordered:
        while len(seen) < 72:
            for batch in ordered:
                seen += batch["x"].tolist()
                next(iter(ordered))
    for start in (0, 24, 48):
        assert sorted(seen[start : start + 24]) == list(range(24))


@pytest.mark.parametrize("steps", [None, 3])
def test_groups_that_drop_last_would_all_drop_are_refused_at_once(steps):
    with pytest.raises(stoker.ConfigError, match="one batch of a single group"):
        loader(labelled([24]), 2, group_by="x", drop_last=True, steps=steps)


def test_a_budget_of_tokens_warns_of_a_function_that_follows_a_mix(recwarn):
    def longer(row):
        return {**row, "n": row["n"] + 5}

    parts = [labelled([12]), labelled([9], first=100)]
    for batch in loader(stoker.mix([part.map(longer) for part in parts], [1, 1]), 8, **TOKENS):
        assert len(batch["n"]) * batch["n"].max() <= TOKENS["max_tokens"]
    assert not any("before the mix" in str(each.message) for each in recwarn)
    with pytest.warns(RuntimeWarning, match=r"before the mix, so batches exceed it if map\(.*longer"):
        loader(stoker.mix(parts, [1, 1]).map(longer), 8, **TOKENS)


def test_lengths_that_a_function_hands_on_padded_get_a_warning_whose_advice_works(recwarn):
    padded = stoker.from_table(pa.table({"x": [[1], [1] * 9] * 8})).pad("x")
    data = padded.map_batches(lambda batch: batch)
    for each, column in ((padded, "x"), (data, "x_length")):
        made = loader(each, 8, bucket_by=column, max_tokens=36)
        assert sorted(batch["x"].shape for batch in made) == [(4, 9), (4, 9), (8, 1)]
    assert not any("already padded" in str(each.message) for each in recwarn)
    with pytest.warns(RuntimeWarning, match='already padded.*bucket_by="x_length"'):
        len(loader(data, 8, bucket_by="x", max_tokens=36))


def test_unequal_steps_use_no_stand_in_and_let_each_rank_resume_its_own_state():
    data = numbered([21]).map(lambda row: row if row["x"] >= 4 else None)
    assert rows(chain(*ranks(data, 2, 4, equal_steps=False))) == list(range(4, 21))
    loaders, seen = ranks(numbered([21]), 2, 2, equal_steps=False), []
    for each, resumed, steps in zip(
        loaders, ranks(numbered([21]), 2, 2, equal_steps=False), (1, 5), strict=True
    ):
        seen += rows(islice(each, steps))
        resumed.load_state_dict(each.state_dict())
        seen += rows(resumed)
    assert seen == list(range(21))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_by": "nothing"}, 'no column "nothing"'),
        ({"group_by": ["g", "n"]}, "one column"),
        ({"max_tokens": 10}, "needs `bucket_by`"),
        ({"max_tokens": 0, "bucket_by": "n"}, "above 0"),
        ({"max_tokens": "4k", "bucket_by": "n"}, "above 0"),
        ({"steps": 0}, "whole number from 1"),
        ({"steps": 3, "equal_steps": False}, "same steps"),
        ({"refill": True, "equal_steps": False}, "`refill`"),
        ({"order": [0, 1]}, "must be a function"),
        ({"order": lambda epoch: [0], "shuffle": True}, "`shuffle`"),
        ({"order": lambda epoch: [0], "weights": "g"}, "`weights`"),
        ({"order": lambda epoch: None}, "returned a NoneType"),
        ({"order": lambda epoch: []}, "one or more"),
        ({"order": lambda epoch: [[0, 1], [2]]}, "flat list"),
        ({"order": lambda epoch: [0.0]}, "float64"),
        ({"order": lambda epoch: np.ones(10, bool)}, "flatnonzero"),
        ({"order": lambda epoch: [0, 10]}, "row number 10"),
        ({"order": lambda epoch: [-1]}, "row number -1"),
    ],
)
def test_options_that_make_no_sense_are_refused_at_once(options, message):
    with pytest.raises(stoker.ConfigError, match=message):
        loader(labelled([10]), 2, **options)


def test_an_order_of_another_length_is_refused():
    growing = loader(numbered([10]), 2, order=lambda epoch: range(4 + epoch))
    rows(growing)
    with pytest.raises(stoker.ConfigError, match=r"order\(1\) returned 5 row numbers"):
        rows(growing)


@pytest.mark.parametrize(
    ("one", "other", "message"),
    [
        ({"group_by": "g"}, {}, "group_by"),
        ({"group_by": "g"}, {"group_by": "n"}, "group_by"),
        (TOKENS, {"bucket_by": "n"}, "max_tokens"),
        ({"steps": 3}, {}, "steps"),
        ({"steps": 3}, {"steps": 4}, "steps"),
        ({"order": own_order(10, 8)}, {}, "order"),
        ({"order": own_order(10, 8)}, {"order": own_order(10, 9)}, "order"),
    ],
)
def test_a_state_with_other_options_is_refused(one, other, message):
    for saving, loading in ((one, other), (other, one)):
        state = loader(labelled([10]), 2, **saving).state_dict()
        with pytest.raises(stoker.ConfigError, match=message):
            loader(labelled([10]), 2, **loading).load_state_dict(state)


def test_a_state_with_other_groups_or_past_the_end_is_refused():
    saved, other = (
        loader(stoker.from_table({"g": g}), 2, group_by="g") for g in ([0, 0, 1, 1], [0, 1, 0, 1])
    )
    next(iter(saved))
    with pytest.raises(stoker.ConfigError, match=r"other data|group_by"):
        other.load_state_dict(state := saved.state_dict())
    state["progress"][0]["steps"] = 3
    with pytest.raises(stoker.ConfigError, match="damaged"):
        saved.load_state_dict(state)
