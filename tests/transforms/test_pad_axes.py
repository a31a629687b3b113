import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker import ConfigError


def batch_of(dataset):
    [batch] = stoker.Loader(dataset, len(dataset), output="numpy", num_workers=0)
    return batch


@given(
    st.lists(st.tuples(*[st.integers(1, 4)] * 3), min_size=1, max_size=4),
    st.sampled_from([0, -1, (0,), (1, 2), (-1, 0), (0, 1, 2)]),
    st.sampled_from([None, 2, "each"]),
    st.sampled_from(["left", "right"]),
)
def test_padding_equals_numpys(shapes, axis, length, side):
    axes = [one % 3 for one in np.atleast_1d(axis).tolist()]
    shapes = [[size if at in axes else 2 for at, size in enumerate(shape)] for shape in shapes]
    rows = [np.arange(np.prod(shape)).reshape(shape) for shape in shapes]
    if length == "each":
        length = (3, 1, 5)[: len(axes)] if isinstance(axis, tuple) else 3
    full = np.max(shapes, 0)
    full[axes] = length or full[axes]
    batch = batch_of(stoker.from_table({"x": rows}).pad("x", length, -7, axis, side))
    for row, padded, lengths in zip(rows, batch["x"], batch["x_length"], strict=True):
        cut = row[tuple(map(slice, full))]
        borders = [(gap, 0) if side == "left" else (0, gap) for gap in full - cut.shape]
        np.testing.assert_array_equal(padded, np.pad(cut, borders, constant_values=-7))
        assert lengths.tolist() == (
            [cut.shape[at] for at in axes] if isinstance(axis, tuple) else cut.shape[axis]
        )


def test_a_list_of_columns_is_padded_each_by_itself():
    data = stoker.from_table({"a": [[1, 2], None], "b": [[3], [4, 5, 6]]})
    batch = batch_of(data.pad(["a", "b"], side="left"))
    assert {name: rows.tolist() for name, rows in batch.items()} == {
        "a": [[1, 2], [0, 0]],
        "b": [[0, 0, 3], [4, 5, 6]],
        "a_length": [2, 0],
        "b_length": [1, 3],
    }
    assert batch_of(data.ragged(["a", "b"]))["b"].offsets.tolist() == [0, 1, 4]


def test_each_side_has_a_cache_of_its_own():
    data = stoker.from_table({"a": [[1], [2, 3]]})
    assert [data.pad("a", 2, side=side).cache()[0]["a"].tolist() for side in ("right", "left")] == [
        [1, 0],
        [0, 1],
    ]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"column": []}, "a list of names"),
        ({"column": ["a", "c"]}, 'no column "c"'),
        ({"axis": (1, 1)}, "different"),
        ({"axis": (0, 1), "length": (1, 2, 3)}, "one for each axis"),
        ({"length": (1, 2)}, "one for each axis"),
        ({"side": "both"}, '"left"'),
    ],
)
def test_padding_that_cannot_work_is_refused_at_once(options, cause):
    with pytest.raises(ConfigError, match=cause):
        stoker.from_table({"a": [[1]]}).pad(**{"column": "a"} | options)
