"""A stream's promises: each row once, in a fixed order, from any checkpoint and on any ranks."""

import copy
import gc
import json
import pickle
import threading
from collections import Counter
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stoker
from tests.streams.corpora import corpus, jsonl, loader, ranks, saved, tokens_of, values

ROWS = 150


@pytest.fixture(scope="module")
def streams(tmp_path_factory):
    """Each has the ids from 0 to `ROWS` once."""
    home = tmp_path_factory.mktemp("streams")
    pq.write_table(pa.table({"id": range(ROWS)}), home / "table.parquet", row_group_size=40)
    low, high = corpus(home / "low", [30, 20]), corpus(home / "high", [100], ".jsonl.gz", first=50)
    every = {
        "one compressed file": stoker.stream(corpus(home / "one", [ROWS], ".jsonl.zst")),
        "one plain file": stoker.stream(corpus(home / "plain", [ROWS])),
        "uneven files": stoker.stream(corpus(home / "uneven", [60, 0, 1, 2, 40, *[3] * 9, 20], ".jsonl.gz")),
        "parquet": stoker.stream(home / "table.parquet"),
        "dataset": stoker.from_table({"id": list(range(ROWS))}).stream(),
        "concat": stoker.concat([stoker.stream(low), stoker.stream(high)]),
        "take": stoker.stream(corpus(home / "longer", [100, 100])).take(ROWS),
    }
    return {name: stream.select("id") for name, stream in every.items()}


KINDS = st.sampled_from(
    ["one compressed file", "one plain file", "uneven files", "parquet", "dataset", "concat", "take"]
)
ORDERS = st.fixed_dictionaries({"shuffle": st.booleans(), "shuffle_window": st.sampled_from([None, 4, 30])})


def test_a_pass_is_the_stored_rows_in_full_batches(streams):
    for stream in streams.values():
        for window in (None, 7):
            batches = list(loader(stream, 16, shuffle_window=window, num_workers=2))
            assert values(batches) == list(range(ROWS))
            assert [len(batch["id"]) for batch in batches] == [16] * 9 + [6]
        assert values(loader(stream, 16, drop_last=True)) == list(range(144))
        assert [row["id"] for row in stream] == list(range(ROWS))


@given(
    KINDS, ORDERS, st.lists(st.tuples(st.integers(1, 6), st.integers(1, 9), st.integers(0, 4)), max_size=3)
)
def test_the_rest_of_a_pass_comes_once_after_any_changes_of_ranks(streams, kind, order, legs):
    seen, states = [], None
    for world_size, batch_size, steps in [*legs, (3, 8, None)]:
        job = ranks(streams[kind], batch_size, world_size, **order)
        for rank in job:
            if states:
                rank.load_state_dict(states)
                rank.set_epoch(0)
            seen += values(islice(rank, steps))
        states = list(map(saved, job))
    assert sorted(seen) == list(range(ROWS))


@settings(max_examples=15)
@given(KINDS, ORDERS, st.integers(1, 5), st.integers(1, 5), st.integers(0, 25))
def test_ranks_in_different_passes_lose_no_row_of_either(streams, kind, order, before, after, steps):
    job = ranks(streams[kind], 5, before, steps=25, **order)
    seen = [row for rank in job for row in values(islice(rank, steps))]
    states = list(map(saved, job))
    # Passes are finished one by one, up to the last that any rank may have begun.
    parts = [part for state in states for part in state["ranks"][0]["parts"]]
    first, last = (extreme(part["pass"] for part in parts) for extreme in (min, max))
    for rank in ranks(streams[kind], 7, after, **order):
        rank.load_state_dict(states)
        seen += [row for _ in range(first, last + 1) for row in values(rank)]
    assert Counter(seen) == dict.fromkeys(range(ROWS), last + 1)


def _children(row):
    for turn in range(row["id"] % 4):
        yield {"id": row["id"], "tokens": [int(stoker.rng().integers(1, 1000))] * (turn + 1)}


def _eventful(tmp_path):
    web = stoker.stream(corpus(tmp_path / "web", [25, 30, 5], ".jsonl.zst")).flat_map(_children)
    code = stoker.stream(corpus(tmp_path / "code", [14], first=500)).filter(lambda row: row["id"] % 3)
    parts = [part.pack_tokens("tokens", 12) for part in (web, code)]
    noisy = stoker.mix(parts, [3, 1]).map(lambda row: {"noise": stoker.rng().random()}, merge=True)
    return noisy.select("tokens", "noise")


def _listed(batches):
    return [{name: column.tolist() for name, column in batch.items()} for batch in batches]


@pytest.mark.filterwarnings("ignore:stoker. a loop over a mix of streams")
@pytest.mark.parametrize("options", [{"steps": 7, "rank": 1, "world_size": 2}, {}], ids=["steps", "passes"])
def test_a_resume_at_every_step_gives_the_batches_of_an_unbroken_run(tmp_path, options):
    def new(**more):
        return loader(_eventful(tmp_path), 3, shuffle=True, shuffle_window=16, **options, **more)

    unbroken, batches, states = new(), [], []
    for number in range(3):
        for batch in unbroken:
            batches += _listed([batch])
            states.append((number, saved(unbroken)))
    assert len(batches) > 10
    for step, (number, state) in enumerate(states):
        (resumed := new(num_workers=step % 2, executor="threads")).load_state_dict(state)
        resumed.set_epoch(number)
        assert _listed(batch for _ in range(number, 3) for batch in resumed) == batches[step + 1 :]


def test_order_and_draws_do_not_depend_on_workers(tmp_path):
    stream, options = _eventful(tmp_path), {"shuffle": True, "shuffle_window": 16, "steps": 30}
    expected = _listed(loader(stream, 4, **options))
    for executor in ("threads", "processes"):
        assert _listed(loader(stream, 4, num_workers=2, executor=executor, **options)) == expected
    assert _listed(loader(stream, 4, seed=1, **options)) != expected
    # Later passes draw anew.
    assert len(set(noise := [value for batch in expected for value in batch["noise"]])) == len(noise)


def test_a_shuffle_draws_on_many_places_and_differs_by_pass(tmp_path):
    for name, counts in (("many", [500] * 8), ("one", [4000])):
        shuffled = loader(
            stoker.stream(corpus(tmp_path / name, counts), columns=["id"]),
            200,
            shuffle=True,
            shuffle_window=400,
        )
        first, second = values(shuffled), values(shuffled)
        assert sorted(first) == sorted(second) == list(range(4000))
        assert first != second
        assert len({row // 500 for row in first[:200]}) >= 7


def test_eight_ranks_each_parse_their_own_part_of_one_compressed_file(tmp_path):
    stream, calls = stoker.stream(corpus(tmp_path, [4000], ".jsonl.zst")), []
    counted = stream.flat_map(lambda row: calls.append(1) or [{"id": row["id"]}])
    shares = [values(rank) for rank in ranks(counted, 50, 8, shuffle_window=40)]
    assert sorted(row for share in shares for row in share) == list(range(4000))
    assert len(calls) < 4400
    assert max(map(len, shares)) < 1.3 * min(map(len, shares))


def test_ranks_make_their_steps_even_where_they_outnumber_the_rows(tmp_path):
    for rank in ranks(stoker.stream(corpus(tmp_path, [2])).select("id"), 2, 5, steps=3):
        assert len(values(rank)) == 6
    with pytest.raises(stoker.DataError, match="no row"):
        list(loader(stoker.stream(tmp_path).filter(lambda row: False), 2, steps=1))


def test_loops_of_steps_are_stretches_of_one_endless_run(streams):
    stream = streams["uneven files"]
    endless, looped = (
        values(loader(stream, 8, shuffle=True, steps=60)),
        loader(stream, 8, shuffle=True, steps=20, num_workers=2),
    )
    assert len(looped) == 20
    assert [sorted(endless[at : at + ROWS]) for at in (0, ROWS)] == [list(range(ROWS))] * 2
    assert values(looped) + values(looped) + values(looped) == endless
    looped.set_epoch(0)
    assert values(islice(looped, 3)) == endless[:24]
    assert values(looped) == endless[24:184]
    (jumping := loader(stream, 8, shuffle=True, steps=20)).set_epoch(2)
    with pytest.warns(RuntimeWarning, match="load_state_dict"):
        assert values(jumping) == endless[320:]


def test_a_look_inside_a_loop_leaves_its_state_alone(streams):
    looping, seen = loader(streams["parquet"], 10, shuffle=True), []
    for batch in islice(looping, 5):
        seen += values([batch])
        next(iter(looping))
    for resumed in (copy.copy(looping), pickle.loads(pickle.dumps(looping))):
        resumed.load_state_dict(saved(resumed))
        assert sorted(seen + values(resumed)) == list(range(ROWS))


def test_ranks_that_start_after_a_look_or_a_restore_get_their_shares(streams, monkeypatch):
    looked, restored = (loader(streams["parquet"], 10, steps=14) for _ in range(2))
    next(iter(looked))
    restored.load_state_dict(saved(looked))
    monkeypatch.setenv("WORLD_SIZE", "2")
    for before in (looked, restored):
        seen = []
        for rank in "01":
            monkeypatch.setenv("RANK", rank)
            seen += values(islice(copy.copy(before), 6))
        assert len(set(seen) - set(range(10))) == 120


def test_a_mix_keeps_its_proportions_and_resumes_with_other_weights(tmp_path):
    parts = [
        stoker.stream(corpus(tmp_path / "a", [300])),
        stoker.read(corpus(tmp_path / "b", [20], first=1000)),
    ]

    def mixed(weights, state=None, **options):
        made = loader(stoker.mix(parts, weights).select("id"), 8, shuffle=True, shuffle_window=32, **options)
        if state:
            made.load_state_dict(state)
        return made

    assert 20 * 4 <= len(values(mixed([3, 1]))) < 21 * 4
    seen, state = [], None
    for weights, large in (([3, 1], 60), ([1, 0], 80), ([1, 1], 40)):
        rows = values(islice(run := mixed(weights, state, steps=1000), 10))
        assert sum(row < 1000 for row in rows) == large
        seen, state = seen + rows, saved(run)
    large, small = [row for row in seen if row < 1000], [row for row in seen if row >= 1000]
    assert large == values(mixed([1, 0]))[:180]
    assert [sorted(small[at : at + 20]) for at in (0, 20, 40)] == [list(range(1000, 1020))] * 3


def test_a_resume_makes_only_the_open_window_again(tmp_path):
    calls = []
    stream = stoker.stream(corpus(tmp_path, [2000], ".jsonl.gz")).flat_map(
        lambda row: calls.append(1) or [{"id": row["id"]}]
    )
    list(islice(first := loader(stream, 10, shuffle_window=50), 150))
    (resumed := loader(stream, 10, shuffle_window=50)).load_state_dict(saved(first))
    calls.clear()
    assert values(islice(resumed, 1)) == list(range(1500, 1510))
    assert len(calls) <= 110
    assert len(json.dumps(saved(first))) < 600


def test_a_state_that_would_give_other_rows_is_refused(tmp_path):
    path = jsonl(tmp_path / "a.jsonl", ({"id": n, "text": "abc"} for n in range(40)))
    job = ranks(stoker.stream(path), 4, 2)
    for rank in job:
        next(iter(rank))
    states = list(map(saved, job))

    def resume(state, stream=None, **options):
        resumed = loader(stream or stoker.stream(path), 4, **options)
        resumed.load_state_dict(state)
        return list(resumed)

    for state, options, cause in [
        (states[0], {}, "list of all"),
        (states[0], {"rank": 1, "world_size": 2, "equal_steps": False}, "part of rank 1"),
        (states, {"seed": 1}, "seed=0"),
        (states, {"stream": stoker.stream(path).flat_map(lambda row: [row, row])}, "other rows"),
        ({**states[0], "stream_version": 2}, {}, "Upgrade"),
        ({**states[0], "ranks": [{"rank": 0}]}, {}, "damaged"),
        (stoker.Loader(stoker.read(path), 4).state_dict(), {}, "not the state of a stream"),
    ]:
        with pytest.raises(stoker.ConfigError, match=cause):
            resume(state, **options)
    path.write_text(path.read_text().replace('17, "text": "abc"', '17, "text": "abd"'))
    with pytest.raises(stoker.ConfigError, match="other rows"):
        resume(states)
    path.write_text(path.read_text() + "\n")
    with pytest.raises(stoker.ConfigError, match="other data"):
        resume(states)


def golden_job(folder, world_size):
    """Plain files, whose sizes do not depend on a compressor's release."""
    many, one = (
        stoker.stream(corpus(folder / "many", [40, 3, 3, 90, 25])),
        stoker.stream(corpus(folder / "one", [400], first=200)),
    )
    rows = stoker.mix([many, stoker.concat([one, many.take(9)])], [1, 2]).pack_tokens("tokens", 16)
    drawn = rows.map(lambda row: {"id": int(row["tokens"][0]), "draw": int(stoker.rng().integers(1000))})
    return ranks(drawn, 4, world_size, shuffle=True, shuffle_window=24, seed=7, steps=40)


def test_a_state_of_the_first_version_still_resumes(tmp_path):
    golden = json.loads((Path(__file__).parent / "golden" / "state-1.json").read_text())
    job = golden_job(tmp_path, 3)
    for rank in job:
        list(islice(rank, 25))
    assert list(map(saved, job)) == golden["states"]
    for world_size, expected in golden["next batches"].items():
        for rank, batches in zip(golden_job(tmp_path, int(world_size)), expected, strict=True):
            rank.load_state_dict(golden["states"])
            assert _listed(rank) == batches


def test_what_needs_a_length_is_refused(streams):
    stream = streams["parquet"]
    with pytest.raises(TypeError, match="steps"):
        len(loader(stream, 4))
    with pytest.raises(stoker.ConfigError, match=r"`steps`.*equal_steps=False"):
        loader(stream, 4, rank=0, world_size=2)
    for option in ({"bucket_by": "id"}, {"group_by": "id"}, {"weights": "id"}, {"fixed_shares": True}):
        with pytest.raises(stoker.ConfigError, match=next(iter(option))):
            loader(stream, 4, **option)
    for call in (
        lambda: stoker.zip({"a": stream}),
        lambda: stoker.mix([stream], [1], 5),
        lambda: stream.take([1]),
    ):
        with pytest.raises(stoker.ConfigError):
            call()
    with pytest.raises(AttributeError, match=r"stoker\.read"):
        stream.split(0.5, 0.5)


def test_no_thread_outlives_a_loader(streams):
    before = set(threading.enumerate())
    for stream in streams.values():
        list(loader(stream, 4, steps=50, num_workers=2, shuffle_window=8))
        next(iter(loader(stream, 4, num_workers=2, shuffle_window=8)))
    gc.collect()
    for thread in set(threading.enumerate()) - before:
        thread.join(5)
        assert not thread.is_alive(), thread.name


def test_every_token_is_packed_once_on_any_ranks(tmp_path):
    stream = stoker.stream(corpus(tmp_path, [90, 50, 60], ".jsonl.zst"))
    expected = [token for number in range(200) for token in tokens_of(number)]
    for method in ("best_fit", "concat"):
        job = ranks(stream.pack_tokens("tokens", 8, method=method), 4, 3, shuffle=True, shuffle_window=50)
        assert (
            sorted(token for rank in job for row in values(rank, "tokens") for token in row if token)
            == expected
        )
