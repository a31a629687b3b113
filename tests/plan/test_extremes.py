"""Datasets that are built in a loop, epochs that are resumed again and again, and vast mixes."""

import itertools

import numpy as np
import pytest

import stoker
from tests.layouts import loader, numbered, rows


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_concat_that_is_built_in_a_loop_gives_every_row(shuffle):
    data = numbered([2])
    for part in range(1, 1100):
        data = stoker.concat([data, numbered([2], first=2 * part)])
    with loader(data.select("x"), 500, shuffle=shuffle, num_workers=1) as each:
        assert sorted(rows(each)) == list(range(2200))
        assert each.state_dict()["rows"] == 2200


def test_a_thousand_steps_in_a_row():
    data = numbered([10])
    for _ in range(1100):
        data = data.take(10)
    assert rows(loader(data, 4)) == list(range(10))


def test_an_epoch_whose_batch_size_changed_a_thousand_times_gives_each_row_once():
    data = numbered([4000], direct=True)
    first = loader(data, 2, shuffle=True)
    whole = rows(loader(data, 500, shuffle=True))
    next(iter(first))
    state = first.state_dict()
    state["progress"] = [state["progress"][0] | {"batch_size": 2 + turn % 2} for turn in range(1100)]
    rest = loader(data, 500, shuffle=True)
    rest.load_state_dict(state)
    assert rows(rest) == whole[2750:]


@pytest.mark.timeout(60)
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_mix_of_ten_trillion_rows_starts_at_once(shuffle):
    data = stoker.mix([numbered([50]), numbered([50], first=100)], [3, 1], length=10**13)
    with loader(data, 100, shuffle=shuffle, num_workers=1) as each:
        assert len(each) == 10**11
        seen = np.array(rows(itertools.islice(each, 40)))
    assert 0.7 < np.mean(seen < 100) < 0.8


def capped(cap):
    return numbered([200]).map(lambda row: {"size": min(row["x"] * 37 % 101, cap)}, merge=True)


def test_a_resume_is_refused_once_the_lengths_to_bucket_by_have_changed():
    first = loader(capped(100), 10, shuffle=True, bucket_by="size")
    seen = rows(itertools.islice(first, 7))
    with pytest.raises(stoker.ConfigError, match="bucket_by"):
        loader(capped(50), 10, shuffle=True, bucket_by="size").load_state_dict(first.state_dict())
    same = loader(capped(100), 10, shuffle=True, bucket_by="size")
    same.load_state_dict(first.state_dict())
    assert sorted(seen + rows(same)) == list(range(200))


@pytest.mark.parametrize("option", ["bucket_by", "weights"])
def test_a_function_that_must_run_on_every_row_first_is_warned_of(option, recwarn):
    data = numbered([20]).map(lambda row: {"y": 1}, merge=True)
    loader(data.cache(), 4, **{option: "x"})
    assert not recwarn
    with pytest.warns(RuntimeWarning, match=r"runs on the whole dataset first.*\.cache\(\)"):
        loader(data, 4, **{option: "x"})
