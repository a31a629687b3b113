"""A method that takes columns' names works with any collection of them, or refuses it at once."""

import numpy as np
import pytest

import stoker

TABLE = {"a": [[1], [2, 3]], "b": [[4], [5, 6]], "x": [1, 2], "y": [3, 4]}
BOTH = ["a", "b"]


def batch_of(data):
    with stoker.Loader(data, 2, output="numpy", num_workers=0) as loader:
        return {name: column.tolist() for name, column in next(iter(loader)).items()}


@pytest.mark.parametrize("collection", [list, tuple, set, np.array, dict.fromkeys, iter])
@pytest.mark.parametrize("as_stream", [False, True])
def test_any_collection_names_several_columns(collection, as_stream):
    data = stoker.from_table(TABLE)
    data = data.stream() if as_stream else data
    lists, numbers = data.select(collection(BOTH)), data.drop(collection(BOTH))
    assert batch_of(lists.pad(collection(BOTH))) == {
        "a": [[1, 0], [2, 3]],
        "b": [[4, 0], [5, 6]],
        "a_length": [1, 2],
        "b_length": [1, 2],
    }
    assert batch_of(numbers.stack("s", collection(["x", "y"]))) == {"s": [[1, 3], [2, 4]]}
    packed = batch_of(lists.pack_tokens(collection(BOTH), 3, method="concat"))
    assert (packed["a"], packed["b"]) == ([[1, 2, 3]], [[4, 5, 6]])
    assert data.select(collection(BOTH), "x").columns == ["a", "b", "x"]


@pytest.mark.parametrize(
    "call",
    [
        lambda data: data.select([BOTH]),
        lambda data: data.drop(),
        lambda data: data.pad([]),
        lambda data: data.pad({"a": 128}),
        lambda data: data.select({"a": "renamed"}),
        lambda data: data.ragged([BOTH]),
        lambda data: data.stack(BOTH, ["x"]),
        lambda data: data.stack("s", [BOTH]),
        lambda data: data.encode({("x", "y"): [1, 2]}),
        lambda data: data.fill_null({("x", "y"): 0}),
        lambda data: data.map_image(column=[BOTH]),
        lambda data: data.pack_tokens([BOTH], 4),
        lambda data: data.unique(BOTH),
        lambda data: data.with_row_index(BOTH),
        lambda data: data.show(columns=[BOTH]),
        lambda data: stoker.Loader(data, 2, bucket_by=BOTH),
    ],
)
def test_what_is_no_name_is_refused_at_once_even_where_the_columns_are_unknown(call):
    with pytest.raises(stoker.ConfigError, match=r"takes (the name of one column|a column's name)"):
        call(stoker.from_table(TABLE).map(dict))


def test_fill_null_refuses_columns_in_place_of_a_value():
    with pytest.raises(stoker.ConfigError, match=r'fill_null\(\{"x": 0\}\)'):
        stoker.from_table(TABLE).fill_null(["x", "y"])
