"""How rows fall into tasks is a matter of timing, so it must not show in a batch."""

import io

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import stoker
from tests.layouts import loader, numbered
from tests.tasks import tasks_of


def exactly(value):
    if isinstance(value, dict):
        return {name: exactly(member) for name, member in value.items()}
    if isinstance(value, list | tuple):
        return list(map(exactly, value))
    return (value.dtype.name, repr(value.tolist())) if isinstance(value, np.ndarray) else value


def under_any_tasks(data, batch_size, **options):
    """The batches, which must be the same from a task for each row, for each batch, and for many."""
    results = []
    for batches, tasks in [(1, batch_size), (1, 1), (100, 1)]:
        with (
            tasks_of(batches, tasks),
            loader(data, batch_size, num_workers=1, executor="threads", **options) as each,
        ):
            results.append(list(each))
    assert exactly(results[0]) == exactly(results[1]) == exactly(results[2])
    return results[0]


def returning(values):
    return numbered([len(values)]).map(lambda row: {"x": values[row["x"]]})


def column(data, batch_size, name="x", **options):
    return [exactly(batch[name]) for batch in under_any_tasks(data, batch_size, **options)]


NUMBERS = [1, 2**63, 0.1, True, np.int16(3), np.float32(2), np.float64(0.1), np.uint64(5), np.array(7)]


@given(st.lists(st.sampled_from(NUMBERS), min_size=4, max_size=8))
def test_a_batch_of_mixed_numbers_has_a_type_of_its_own(values):
    delivered = [batch["x"] for batch in under_any_tasks(returning(values), 2)]
    for batch, at in zip(delivered, range(0, len(values), 2), strict=True):
        assert np.allclose(batch.astype(float), list(map(float, values[at : at + 2])))


def test_64_bit_hashes_never_become_floats():
    big = 2**63 + 1
    assert column(returning([1, big]), 2) == [("uint64", f"[1, {big}]")]
    assert column(returning([[1, 2], [3, big]]), 2) == [("uint64", f"[[1, 2], [3, {big}]]")]


def test_an_empty_list_does_not_turn_padded_tokens_into_floats():
    assert column(returning([[], [7], None]).pad("x", 2), 3) == [("int64", "[[0, 0], [7, 0], [0, 0]]")]
    frames = returning([None, np.ones((1, 2), np.float16)]).pad("x", 1)
    assert column(frames, 2) == [("float16", "[[[0.0, 0.0]], [[1.0, 1.0]]]")]


def test_one_axis_is_padded_to_the_batch_and_another_to_a_length():
    data = returning([np.ones((1, 1), int), np.ones((2, 3), int)]).pad("x").pad("x", 2, axis=1)
    assert column(data, 2) == [("int64", "[[[1, 0], [0, 0]], [[1, 1], [1, 1]]]")]


@pytest.mark.parametrize("merge", [False, True])
def test_a_sparse_float_column_stays_one_through_a_function(merge):
    stored = stoker.from_table({"x": pa.array([None, None, 1.5, None], pa.float32())})
    data = stored.map(lambda row: {"y": 1} if merge else row, merge=merge)
    assert column(data, 2) == [("float32", "[nan, nan]"), ("float32", "[1.5, nan]")]
    assert column(data.fill_null(0), 2) == [("float32", "[0.0, 0.0]"), ("float32", "[1.5, 0.0]")]


def test_a_merged_column_with_nulls_keeps_its_type():
    data = stoker.from_table({"x": pa.array([None, 1], pa.int8())}).map(lambda row: {"y": 1}, merge=True)
    assert column(data.fill_null({"x": -1}), 2) == [("int8", "[-1, 1]")]


def test_a_value_changed_in_place_is_not_forced_into_the_stored_type():
    def scale(row):
        row["x"] *= 300
        row["y"] /= 2
        return {}

    stored = stoker.from_table({"x": np.ones(1, np.uint8), "y": np.ones(1, np.uint8)})
    assert stored.map(scale, merge=True)[0] == {"x": 300, "y": 0.5}


def test_one_value_fills_only_a_functions_columns_of_its_kind():
    assert column(returning(["a", None]).fill_null(0), 2) == [["a", None]]
    assert column(returning(["a", None, None, None]).fill_null("?"), 2) == [["a", "?"], ["?", "?"]]


def test_missing_arrays_can_be_filled_and_stacked():
    data = returning([None, [1.0, 2.0]])
    assert column(data.fill_null({"x": [3.0, 4.0]}), 2) == [("float32", "[[3.0, 4.0], [1.0, 2.0]]")]
    assert column(data.fill_null({"x": 0}), 2) == [("float32", "[[0.0, 0.0], [1.0, 2.0]]")]
    assert column(data.stack("s", ["x"]), 2, "s") == [("float32", "[[nan, nan], [1.0, 2.0]]")]


def test_steps_after_a_function_settle_types_for_each_batch():
    stacked = returning([1, 2, 0.5, 1]).stack("s", ["x"])
    assert column(stacked, 2, "s") == [("int64", "[[1], [2]]"), ("float32", "[[0.5], [1.0]]")]
    tags = returning([None, ["a"]]).encode({"x": ["b", "a"]}).pad("x")
    assert column(tags, 2) == [("int64", "[[0], [1]]")]


def test_lists_of_text_are_encoded_even_if_some_are_empty():
    data = returning([["b"], [], ["a", "b"]])
    assert column(data.encode({"x": data.unique("x")}).pad("x"), 3) == [("int64", "[[1, 0], [0, 0], [0, 1]]")]
    words = returning([np.array(["a"]), np.array(["b", "cd"])])
    assert column(words, 2) == [[["a"], ["b", "cd"]]]


def test_a_function_after_a_mix_gets_what_each_parts_function_returned():
    parts = [returning([[1, 2]] * 4), returning([[3, 4]] * 4).map(dict)]
    ended = stoker.mix(parts, [1, 1]).map(lambda row: {"x": row["x"] + [0]})
    assert column(ended, 4) == [("int64", "[[1, 2, 0], [3, 4, 0], [1, 2, 0], [3, 4, 0]]")] * 2
    beside_stored = stoker.concat([returning([[1]] * 3), stoker.from_table({"x": [[2]]})])
    kinds = beside_stored.map(lambda row: {"x": type(row["x"]).__name__})
    assert column(kinds, 2) == [["list", "list"], ["list", "ndarray"]]


def test_a_torch_style_dataset_among_others_follows_their_rules():
    stored = stoker.from_table({"x": np.ones((1, 2), np.float32)})
    data = stoker.concat([stoker.from_dataset([{"x": [0.5, 2.0]}] * 3), stored])
    assert column(data, 2) == [
        ("float32", "[[0.5, 2.0], [0.5, 2.0]]"),
        ("float32", "[[0.5, 2.0], [1.0, 1.0]]"),
    ]
    with pytest.raises(stoker.ConfigError, match="dicts, not tuple"):
        list(loader(stoker.concat([stoker.from_dataset([(1, 2)]), stored]), 2))


def test_each_batch_keeps_the_type_that_map_batches_gave_it():
    data = numbered([4]).map_batches(lambda batch: {"x": batch["x"] / 2 if batch["x"][0] else batch["x"]})
    assert column(data, 2) == [("int64", "[0, 1]"), ("float64", "[1.0, 1.5]")]


def test_a_bad_row_takes_no_neighbour_with_it():
    file = io.BytesIO()
    Image.effect_noise((32, 32), 50).save(file, "PNG")
    whole = file.getvalue()
    files = stoker.from_table({"x": range(4), "png": [whole, whole[:200], whole, whole]})
    pictures = files.map(lambda row: {"x": row["x"], "image": Image.open(io.BytesIO(row["png"]))})
    text = pa.array([[b"a"], [b"\xff"], [b"c"], [b"d"]]).view(pa.list_(pa.string()))
    nested = [[[1]], [[1], [2, 3]], [[1]], [[1]]]
    for data in (
        pictures,
        pictures.pad("image"),
        stoker.from_table({"x": range(4), "text": text}).map(dict),
        stoker.from_table({"x": range(4), "nested": nested}).pad("nested", axis=1),
    ):
        assert column(data, 2, on_error="skip") == [("int64", "[0]"), ("int64", "[2, 3]")]
        with pytest.raises(stoker.DataError, match="row 1: "):
            list(loader(data, 4))
