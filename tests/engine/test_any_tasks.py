"""A batch's values, columns and types follow from its own rows, whatever tasks and workers have made it."""

from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

import stoker
from tests.core.test_task_boundaries import exactly
from tests.layouts import loader, numbered
from tests.tasks import TASK_SIZES, tasks_of

ROWS = 12
#: What a function may return under the name "y". "absent" leaves the key out, and the last two lose the row.
RESULTS = {
    "int": lambda x: x,
    "float": lambda x: x / 4,
    "bool": lambda x: x % 2 == 0,
    "int16": lambda x: np.int16(x),
    "none": lambda x: None,
    "text": str,
    "ints": lambda x: list(range(x % 3)),
    "floats": lambda x: np.full(x % 3 + 1, x / 2),
    "struct": lambda x: {"a": x} if x % 2 else {"b": x / 2},
}
KINDS = [*RESULTS, "absent", "dropped", "raises"]
STEPS = {
    "nothing": lambda data: data,
    "map": lambda data: data.map(dict),
    "merge": lambda data: data.map(lambda row: {"z": row["x"] / 2} if row["x"] % 3 else {}, merge=True),
    "draw": lambda data: data.map(lambda row: {"z": stoker.rng().random()}, merge=True),
    "fill_null": lambda data: data.fill_null(0),
    "pad": lambda data: data.pad("y"),
    "pad to length": lambda data: data.pad("y", 2),
    "ragged": lambda data: data.ragged("y"),
    "stack": lambda data: data.stack("s", ["y"]),
    "map_batches": lambda data: data.map_batches(lambda b: {"sum": b["x"] * 0 + b["x"].sum()}, merge=True),
}
COMBINATIONS = {
    "alone": lambda data, other: data,
    "concat": lambda data, other: stoker.concat([data.take(5), other]),
    "mix": lambda data, other: stoker.mix([data, other], [2, 1]),
    "zip": lambda data, other: stoker.zip({"a": data, "b": other}),
}


@dataclass(frozen=True)
class Returns:
    kinds: tuple

    def __call__(self, row):
        x, kind = row["x"], self.kinds[row["x"]]
        if kind == "raises":
            raise ValueError("bad row")
        return None if kind == "dropped" else {"x": x} | ({} if kind == "absent" else {"y": RESULTS[kind](x)})


@st.composite
def datasets(draw, steps=tuple(STEPS), combinations=tuple(COMBINATIONS)):
    def part():
        usual, rare = draw(st.sampled_from(list(RESULTS))), draw(st.sampled_from(KINDS))
        kinds = draw(st.lists(st.sampled_from([usual, usual, usual, rare]), min_size=ROWS, max_size=ROWS))
        data = numbered([5, ROWS - 5], direct=draw(st.booleans())).map(Returns(tuple(kinds)))
        for step in draw(st.lists(st.sampled_from(steps), max_size=2)):
            data = STEPS[step](data)
        return data

    return COMBINATIONS[draw(st.sampled_from(combinations))](part(), part())


options = st.fixed_dictionaries(
    {
        "shuffle": st.booleans(),
        "refill": st.booleans(),
        "on_error": st.sampled_from(["skip", "skip", "raise"]),
    }
)


def outcome(data, batch_size, **options):
    """The batches up to the first error, and its message."""
    seen = []
    try:
        with loader(data, batch_size, max_error_rate=1, **options) as each:
            seen.extend(map(exactly, each))
    except stoker.DataError as error:
        return [*seen, str(error)]
    except stoker.ConfigError:
        # A pipeline that cannot work is refused by the first task that shows it, maybe some steps early.
        reject()
    return seen


@settings(max_examples=150)
@given(datasets(), st.integers(1, 5), options)
def test_batches_are_the_same_for_any_task_sizes(data, batch_size, options):
    expected = outcome(data, batch_size, **options)
    for sizes in TASK_SIZES:
        with tasks_of(*sizes):
            assert outcome(data, batch_size, num_workers=2, executor="threads", **options) == expected


@settings(max_examples=8)
@given(datasets(), st.integers(2, 5), options, st.sampled_from(TASK_SIZES))
def test_batches_are_the_same_in_worker_processes(data, batch_size, options, sizes):
    expected = outcome(data, batch_size, **options)
    with tasks_of(*sizes):
        assert outcome(data, batch_size, num_workers=2, executor="processes", **options) == expected


@settings(max_examples=100)
@given(datasets([step for step in STEPS if step != "draw"], ["alone", "concat", "zip"]), st.integers(2, 5))
def test_a_batch_is_what_its_rows_give_when_they_are_the_whole_dataset(data, batch_size):
    expected = []
    for start in range(0, len(data), batch_size):
        rows = np.arange(start, min(start + batch_size, len(data)))
        expected += outcome(data.take(rows), batch_size, on_error="skip")
    if all(isinstance(batch, dict) for batch in expected):
        with tasks_of(100, 1):
            assert outcome(data, batch_size, num_workers=1, executor="threads", on_error="skip") == expected


@pytest.mark.parametrize("executor", ["threads", "processes"])
def test_a_key_that_few_rows_have_is_only_in_their_batches(executor):
    data = numbered([300]).map(lambda row: row | ({"rare": 0.5} if row["x"] % 100 == 7 else {}))
    with loader(data, 10, num_workers=2, executor=executor) as each:
        assert [step for step, batch in enumerate(each) if "rare" in batch] == [0, 10, 20]
