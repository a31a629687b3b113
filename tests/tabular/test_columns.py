"""`drop`, a code for each column in `encode`, and the integers that `stack` rounds."""

import numpy as np
import pytest

import stoker
from tests.doubts import with_doubts, without_doubt

ROW = {"a": 1, "b": "x", "s": {"m": 2, "n": 3}}
DATA = stoker.from_table({name: [value] for name, value in ROW.items()})


@pytest.mark.parametrize("data", [DATA, DATA.map(dict)])
def test_drop_is_the_opposite_of_select(data):
    assert data.drop("b")[0] == data.select("a", "s")[0]
    assert data.drop(["a", "s.m"])[0] == {"b": "x", "s": {"n": 3}}
    assert data.drop("s.m", "s.n")[0] == {"a": 1, "b": "x"}
    assert data.drop("a").select("b")[0] == {"b": "x"}
    assert data.drop("a").rename({"b": "a"}).drop("s")[0] == {"a": "x"}
    with pytest.raises(stoker.ConfigError, match='no column "c"'):
        data.drop("c")[0]
    with pytest.raises(stoker.ConfigError, match='no column "a"'):
        data.drop("a").select("a")[0]


def test_a_dropped_column_is_not_made():
    data = DATA.encode({"b": ["never"]}).drop("b")
    assert (data.columns, data[0]) == (["a", "s"], {"a": 1, "s": ROW["s"]})
    both = stoker.zip({"x": DATA, "y": DATA}).drop("x", "y.s")
    assert (both.columns, both[0]) == (["y.a", "y.b"], {"y": {"a": 1, "b": "x"}})


@pytest.mark.parametrize("names", [(), (1,), ("a", "b", "s")])
def test_drop_refuses_what_makes_no_sense(names):
    with pytest.raises(stoker.ConfigError, match="drop"):
        DATA.drop(*names)


def test_each_column_may_have_its_own_code_for_unknown_values():
    values = {"a": [7, 8], "b": ["y"]}
    assert DATA.encode(values, unknown={"a": 2, "b": 1}).drop("s")[0] == {"a": 2, "b": 1}
    with pytest.raises(stoker.DataError, match='"b" holds'):
        DATA.encode(values, unknown={"a": 2})[0]
    with pytest.raises(stoker.ConfigError, match='unknown= names "c"'):
        DATA.encode(values, unknown={"c": 2})
    assert [DATA.encode({"a": []}, unknown={"a": n}).cache()[0]["a"] for n in (4, 5)] == [4, 5]


def test_stack_warns_once_of_integers_that_it_rounds():
    def stacked(ids, **options):
        data = stoker.from_table({"id": ids, "score": np.zeros(len(ids))}).stack(
            "x", ["id", "score"], **options
        )
        return [batch["x"][0, 0].item() for batch in stoker.Loader(data, 1)]

    ids = [1, -(2**24) - 1, 2**24 + 3]
    _, (doubt,) = with_doubts(stacked, ids)
    assert '"id" holds integers such as' in doubt
    assert without_doubt(stacked, ids, dtype="float64") == ids
    assert without_doubt(stacked, ids, dtype="float32") != ids
    assert without_doubt(stacked, [2**24, 2**40]) == [2**24, 2**40]
