import datetime

import numpy as np
import pyarrow as pa
import pytest

from stoker.core.errors import ConfigError, DataError
from stoker.sources.tables.arrays import contents, pick
from stoker.sources.tables.schemas import conform, plain_type, unify
from tests.sources.tables.reading import every_type, values_of


def unified(a, b, columns=None):
    return unify([("one", pa.schema(a)), ("two", pa.schema(b))], columns, "reader")


@pytest.mark.parametrize(
    ("a", "b", "wider", "value"),
    [
        (pa.int32(), pa.int64(), pa.int64(), 5),
        (pa.uint8(), pa.int8(), pa.int16(), 5),
        (pa.float32(), pa.float64(), pa.float64(), 0.5),
        (pa.null(), pa.bool_(), pa.bool_(), None),
        (pa.string(), pa.dictionary(pa.int8(), pa.string()), pa.large_string(), "a"),
        (pa.list_(pa.int8(), 2), pa.list_(pa.int32()), pa.large_list(pa.int32()), [1, 2]),
        (pa.list_(pa.null()), pa.list_(pa.string()), pa.large_list(pa.large_string()), []),
        (pa.decimal128(5, 2), pa.decimal128(6, 0), pa.decimal128(8, 2), 12),
        (pa.timestamp("s"), pa.timestamp("us"), pa.timestamp("us"), datetime.datetime(2020, 1, 2)),
        (
            pa.struct({"a": pa.int8(), "b": pa.int64()}),
            pa.struct({"b": pa.int8(), "a": pa.int16()}),
            pa.struct({"a": pa.int16(), "b": pa.int64()}),
            {"a": 1, "b": 2},
        ),
    ],
)
def test_a_safe_widening_changes_no_value(a, b, wider, value):
    assert unified({"x": a}, {"x": b}).types == [wider]
    for kind in (a, b):
        array = conform(pa.array([value, None], kind), wider)
        assert (array.type, array.to_pylist()) == (wider, [value, None])


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (pa.int64(), pa.float64()),
        (pa.uint64(), pa.int8()),
        (pa.bool_(), pa.int8()),
        (pa.string(), pa.binary()),
        (pa.list_(pa.int8(), 2), pa.list_(pa.int8(), 3)),
        (pa.timestamp("s"), pa.timestamp("s", "UTC")),
        (pa.struct({"a": pa.int8()}), pa.struct({"b": pa.int8()})),
    ],
)
def test_any_other_difference_is_refused_naming_both_files(a, b):
    with pytest.raises(DataError, match=r'"x" is .* in one but .* in two'):
        unified({"x": a}, {"x": b})


def test_only_the_columns_asked_for_must_agree():
    a, b = {"x": pa.int8(), "y": pa.int8()}, {"x": pa.int8()}
    for pair, message in (
        ((a, b), 'two has no column "y", which one has'),
        ((b, a), "one has no .* two has"),
    ):
        with pytest.raises(DataError, match=message):
            unified(*pair)
        assert unified(*pair, ["x"]).names == ["x"]
    with pytest.raises(ConfigError, match='no column "z"'):
        unified(a, a, ["z"])


def test_slices_of_every_type_keep_their_values():
    for column in every_type().columns:
        sliced = column.chunk(0)[13:101]
        plain = conform(sliced, plain_type(sliced.type))
        assert values_of(plain) == values_of(sliced)
        rebuilt = pa.concat_arrays([plain[:5], plain[5:]])
        assert [part.tobytes() for part in contents(plain)] == [part.tobytes() for part in contents(rebuilt)]


def test_a_few_rows_do_not_keep_their_block_alive():
    assert pick(pa.array(range(10_000)), np.arange(10, 20)).get_total_buffer_size() < 200
    assert pick(np.arange(10_000), np.arange(10, 20)).base is None
