"""Subsets and combinations, against plain lists."""

import pickle
import random

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker import image
from tests.layouts import Numbered, block_layouts, dataset_of, loader, numbered, rows


@st.composite
def compositions(draw, depth=3):
    """A dataset, and the list of its x."""
    kind = draw(st.sampled_from(["first", "indices", "concat", "zip", "filter"])) if depth else "source"
    if kind == "source":
        blocks, first = draw(block_layouts), 1000 * draw(st.integers(0, 9))
        return numbered(blocks, direct=draw(st.booleans()), first=first), list(
            range(first, first + sum(blocks))
        )
    data, values = draw(compositions(depth - 1))
    if kind == "first":
        count = draw(st.integers(1, 60))
        return data.take(count), values[:count]
    if kind == "indices":
        indices = draw(st.lists(st.integers(-len(values), len(values) - 1), min_size=1, max_size=30))
        return data.take(indices), [values[index] for index in indices]
    if kind == "filter":
        return data.filter(pc.field("x") <= values[-1]), [value for value in values if value <= values[-1]]
    other, others = draw(compositions(depth - 1))
    if kind == "concat":
        return stoker.concat([data, other]), values + others
    count = min(len(values), len(others))
    both = stoker.zip({"a": data.take(count), "b": other.take(count)})
    return both.rename({"a.x": "x", "a.text": "text"}).select("x", "text"), values[:count]


@given(compositions(), st.integers(1, 9), st.integers(1, 30))
def test_compositions_give_what_lists_do(composition, batch_size, window):
    data, values = composition
    assert len(data) == len(values)
    assert data[-1] == {"x": values[-1], "text": str(values[-1])}
    assert rows(loader(data, batch_size)) == values
    shuffled = list(loader(data.with_row_index(), batch_size, shuffle=True, shuffle_window=window))
    assert sorted(zip(rows(shuffled, "row"), rows(shuffled), strict=True)) == list(enumerate(values))
    assert all(batch["text"] == list(map(str, batch["x"])) for batch in shuffled)


def test_the_parts_of_a_split_are_disjoint_and_complete():
    parts = [rows(loader(part, 50)) for part in numbered([101]).split(0.7, 0.2, 0.1)]
    assert list(map(len, parts)) == [71, 20, 10]
    assert sorted(row for part in parts for row in part) == list(range(101))
    assert parts[2] != rows(loader(numbered([101]).split(0.7, 0.2, 0.1, seed=1)[2], 50))


def test_methods_read_nothing_and_loaders_only_the_columns_in_use():
    source = Numbered([10, 10])
    data = (
        dataset_of(source).filter(pc.field("x") > 14).take(3).split(1.0)[0].rename({"text": "t"}).select("t")
    )
    assert (data.columns, "not counted" in repr(data), source.reads) == (["t"], True, [])
    assert len(data) == 3
    assert {columns for _, _, columns in source.reads} == {("x",)}
    source.reads.clear()
    assert list(loader(data, 5)) == [{"t": ["15", "16", "17"]}]
    assert source.reads == [(1, 3, ("text",))]


def test_a_filter_runs_once_with_the_steps_before_it_only(tmp_path):
    def even(row):
        with open(tmp_path / "calls", "a") as file:
            file.write(".")
        return row["y"] % 2 == 0

    data = numbered([20]).map(lambda row: None if row["x"] == 4 else {"y": row["x"]}).filter(even)
    broken = data.map(lambda row: 1 / 0)
    assert len(broken) == 9
    assert rows(loader(data, 4), "y") == [0, 2, 6, 8, 10, 12, 14, 16, 18]
    assert len((tmp_path / "calls").read_text()) == 19


def test_a_row_that_a_filter_cannot_judge_is_left_to_the_loaders_on_error():
    source = Numbered([10], bad=[3])
    data = dataset_of(source).filter(pc.field("x") > 5)
    assert len(data) == 5
    source.bad.clear()
    with pytest.raises(stoker.DataError, match="row 3: OSError: unreadable"):
        list(loader(data, 4))
    assert rows(loader(data, 4, on_error="skip")) == [6, 7, 8, 9]


def test_a_predicates_own_error_is_raised_at_once():
    with pytest.raises(stoker.DataError, match=r"row 0: filter\(lambda.*KeyError: 'z'"):
        len(numbered([5]).filter(lambda row: row["z"]))


def changes_its_row(row):
    return row.pop("x") % 3 and not row.clear()


def filtered(data, predicates, *, one_by_one):
    """Returns the dataset after each filter. Asking each for its length makes it take a pass by itself."""
    stages = []
    for predicate in predicates:
        stages.append(data := data.filter(predicate))
        if one_by_one:
            len(data)
    return stages


@pytest.mark.parametrize("workers", [0, 2])
def test_filters_that_follow_each_other_share_a_pass_and_choose_as_they_would_alone(workers):
    # The second would divide by zero in a row that the first rejects.
    predicates = [changes_its_row, lambda row: 2 // (row["x"] % 3) == 2, lambda row: len(row["text"]) > 1]
    source = Numbered([40, 0, 160], bad=[3, 77])
    shared = filtered(dataset_of(source), predicates, one_by_one=False)
    len(loader(shared[-1].map(dict), 4, num_workers=workers))
    assert sum(count for _, count, _ in source.reads) == 200
    alone = filtered(dataset_of(source), predicates, one_by_one=True)
    expected = [x for x in range(200) if x not in (3, 77)]
    for ours, theirs, predicate in zip(shared, alone, predicates, strict=True):
        expected = [x for x in expected if predicate({"x": x, "text": str(x)})]
        first, second = (loader(data, 4, on_error="skip", max_error_rate=1) for data in (ours, theirs))
        assert rows(first) == rows(second) == expected
        assert len(first.report().errors) == 2
        assert first.report().errors == second.report().errors
        assert first.state_dict() == second.state_dict()


def test_filters_that_share_a_pass_do_not_count_rows_that_a_map_has_dropped():
    data = numbered([60]).map(lambda row: row if row["x"] % 5 else None).with_row_index().select("row")
    chosen = data.filter(lambda row: row["row"] % 2).filter(lambda row: row["row"] % 3)
    expected = [x for x in range(60) if x % 5 and x % 2 and x % 3]
    assert len(chosen) == len(expected)
    assert [chosen[at]["row"] for at in range(len(chosen))] == expected


def test_a_later_filters_error_names_it_and_its_row_and_spares_the_filter_before():
    def divide(row):
        return 1 / (row["x"] % 7)

    first = numbered([20]).filter(lambda row: row["x"] > 7)
    with pytest.raises(stoker.DataError, match=r"row 14: filter\(divide\) raised ZeroDivisionError"):
        len(first.filter(divide))
    assert len(first) == 12


def test_filters_that_could_tell_a_shared_pass_get_their_own():
    def chosen(data, *predicates, **options):
        made = (filtered(data, predicates, one_by_one=way)[-1] for way in (False, True))
        ours, theirs = (rows(loader(each, 50, **options)) for each in made)
        return ours, theirs

    ours, theirs = chosen(
        numbered([99]), lambda row: row["x"] % 2, lambda _: random.random() < 0.5, num_workers=1
    )
    assert ours == theirs
    seen = set()
    ours, _ = chosen(numbered([5]), lambda row: not seen.add(row["x"]), lambda row: row["x"] + 1 in seen)
    assert ours == [0, 1, 2, 3]
    arrays = stoker.from_table({"x": np.arange(3), "pair": np.ones((3, 2))})
    ours, _ = chosen(arrays, lambda row: not row["pair"].fill(0), lambda row: row["pair"].all())
    assert ours == [0, 1, 2]


def test_a_filter_is_refused_after_anything_random():
    pictures = stoker.from_table({"image": np.zeros((2, 3, 8, 8), np.uint8)})
    with pytest.raises(stoker.ConfigError, match="random step"):
        pictures.map_image(image.RandomHorizontalFlip()).filter(bool)
    with pytest.raises(stoker.ConfigError, match=r"stoker\.rng\(\) was called"):
        len(numbered([5]).map(lambda row: {"x": stoker.rng().random()}).filter(bool))


def test_zip_nests_its_parts_and_steps_reach_them_by_dotted_names():
    both = stoker.zip({"a": numbered([2, 2]), "b": numbered([4], first=10, direct=True)})
    assert both.columns == ["a.x", "a.text", "b.x", "b.text"]
    assert both.select("a.x", "b")[1] == {"a": {"x": 1}, "b": {"x": 11, "text": "11"}}
    summed = both.map(lambda row: {"x": row["a.x"] + row["b"]["x"]}, merge=True)
    (batch,) = loader(summed, 4, shuffle=True)
    assert np.array_equal(batch["x"], 2 * batch["a"]["x"] + 10)
    assert batch["b"]["text"] == list(map(str, batch["b"]["x"]))


def test_zip_loses_a_row_that_either_part_loses():
    left = numbered([6]).map(lambda row: None if row["x"] == 1 else row)
    each = loader(stoker.zip({"a": left, "b": numbered([6], bad=[4])}), 6, on_error="skip")
    (batch,) = each
    assert batch["a"]["x"].tolist() == batch["b"]["x"].tolist() == [0, 2, 3, 5]
    assert each.report().skipped == 1


@pytest.mark.parametrize("direct", [False, True])
def test_an_unaligned_zip_draws_from_all_of_each_part(direct):
    parts = {"a": numbered([10] * 3, direct=direct), "b": numbered([10] * 9, direct=direct)}
    each = loader(stoker.zip(parts, aligned=False), 30, shuffle=True, shuffle_window=20)
    epochs = [batch for _ in range(30) for batch in each]
    assert all(
        sorted(batch["a"]["x"]) == list(range(30)) and len(set(batch["b"]["x"])) == 30 for batch in epochs
    )
    assert len({row for batch in epochs for row in batch["b"]["x"]}) == 90
    assert (
        len({(b - a) % 10 for batch in epochs for a, b in zip(batch["a"]["x"], batch["b"]["x"], strict=True)})
        == 10
    )


def test_zipped_parts_share_no_draws():
    drawn = numbered([8]).map(lambda row: {"x": stoker.rng().integers(2**60)})
    (batch,) = loader(stoker.zip({"a": drawn, "b": drawn}), 8)
    assert len({*batch["a"]["x"], *batch["b"]["x"]}) == 16


def test_concat_widens_a_column_for_every_batch():
    narrow, wide = (stoker.from_table({"x": pa.array([1, 2], kind)}) for kind in ("int8", "int32"))
    assert [batch["x"].dtype for batch in loader(stoker.concat([narrow, wide]), 1)] == [np.int32] * 4


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda data: data.select("tex"), 'Did you mean "text"'),
        (lambda data: data.rename({"x": "text"}), "two columns"),
        (lambda data: data.with_row_index("x"), "new column"),
        (lambda data: data.take([5]), "no row 5"),
        (lambda data: data.take([True, False]), "flatnonzero"),
        (lambda data: data.split(0.5, 0.2), "add up to 1"),
        (lambda data: data.filter(pc.field("y") > 1), 'columns are "x", "text"'),
        (lambda data: data.filter("x > 1"), "needs a function"),
        (lambda data: stoker.zip({"a": data, "b": data.take(2)}), "aligned=False"),
        (lambda data: stoker.concat([data, data.select("x")]), "part 1 has"),
        (lambda data: stoker.concat([data, data.rename({"x": "text", "text": "x"})]), "in one part and"),
        (lambda data: stoker.mix([data, data], [1]), "a weight for each"),
        (lambda data: stoker.mix([data], [1]).split(1), "Split its parts"),
    ],
)
def test_a_mistake_is_refused_where_it_is_made(build, message):
    with pytest.raises(stoker.ConfigError, match=message):
        build(numbered([5]))


def test_a_zipped_part_stays_nested_when_its_columns_are_replaced():
    both = stoker.zip({"a": numbered([2]).select("x"), "b": numbered([2]).select("x")})
    assert both.rename({"a.x": "a.y"})[1] == {"a": {"y": 1}, "b": {"x": 1}}
    assert both.rename({"a.x": "a"})[1] == {"a": 1, "b": {"x": 1}}
    assert both.stack("a.all", ["a.x", "b.x"])[1]["a"]["all"].tolist() == [1, 1]
    assert both.map(lambda row: {"a.x": 0.5}, merge=True)[1] == {"a": {"x": 0.5}, "b": {"x": 1}}
    assert both.map_batches(lambda b: {"a.x": -b["a"]["x"]}, merge=True)[1] == {"a": {"x": -1}, "b": {"x": 1}}


@pytest.mark.parametrize("field", [("p.x",), ("p", "x")])
def test_an_expression_reaches_members_by_either_spelling(field):
    stored = stoker.from_table({"p": [{"x": 1, "y": 0}, {"x": 2, "y": 0}], "q": [0, 0]})
    for data in (stored, stored.map(dict), stoker.zip({"p": numbered([3])})):
        assert [row["p"]["x"] for row in data.filter(pc.field(*field) > 1)] == [2]


def test_an_expression_ignores_a_column_whose_name_is_part_of_another():
    data = numbered([3]).map(lambda row: {"mesh": object(), "mesh_id": row["x"]})
    assert len(data.filter(pc.field("mesh_id") > 0)) == 2


def test_unique_covers_every_epoch_of_a_mix():
    parts = [numbered([2]), numbered([5], first=10), numbered([1], first=99)]
    assert stoker.mix(parts, [1, 1, 0]).select("x").unique("x") == [0, 1, 10, 11, 12, 13, 14]
    with pytest.raises(stoker.ConfigError, match="on the parts"):
        stoker.zip({"a": parts[0], "b": parts[1]}, aligned=False).unique("b.x")


def test_a_loader_of_redrawn_rows_can_be_pickled():
    table = stoker.from_table({"x": range(6)})
    for data in (stoker.zip({"a": table}, aligned=False), stoker.mix([table], [1]).take(4)):
        each = loader(data, 3, shuffle=True)
        assert repr(list(pickle.loads(pickle.dumps(each)))) == repr(list(each))


def test_changing_a_row_or_a_batch_leaves_stored_objects_alone():
    def double(row):
        row["grid"] *= 2
        return row

    stored = {"grid": [np.ones((1, 1)), np.ones((2, 2))], "meta": [{"tags": [1]}, "none"]}
    each = loader(stoker.from_table(stored).map(double).select("grid", "meta"), 2, collate_fn=list)
    for _ in range(2):
        ((first, _),) = each
        assert (first["grid"].tolist(), first["meta"]) == ([[2.0]], {"tags": [1]})
        first["meta"]["tags"].clear()


@pytest.mark.parametrize("build", [lambda d: d.select("x"), lambda d: d.map(lambda item: {}, merge=True)])
def test_steps_on_columns_ask_for_dicts(build):
    with pytest.raises(stoker.ConfigError, match="dicts, not tuple"):
        build(stoker.from_dataset([(1, 2)]))[0]


@pytest.mark.parametrize("options", [{"num_workers": 0}, {"num_workers": 1, "executor": "threads"}])
def test_a_filter_that_a_loader_sets_off_runs_where_its_steps_do(options):
    seen = []
    assert len(loader(numbered([5]).filter(lambda row: not seen.append(row["x"])), 2, **options)) == 3
    assert sorted(seen) == [0, 1, 2, 3, 4]
