import pickle

import numpy as np
import pyarrow as pa
import pytest

from stoker.core.errors import ConfigError
from stoker.sources.tables import memory
from stoker.table.columns import BFLOAT16
from tests.sources.tables.reading import check_source, every_type, read_rows, table_values


def opened(table, columns=None):
    return memory.MemorySource(table, columns)


@pytest.mark.parametrize("joined", [0, 1 << 20])
def test_sliced_and_chunked_columns_of_every_type_keep_their_values(monkeypatch, joined):
    monkeypatch.setattr(memory, "_MOST_JOINED", joined)
    table = pa.concat_tables([every_type(60, seed).slice(7 * seed, 40) for seed in range(3)])
    check_source(opened(table), table_values(table))
    check_source(pickle.loads(pickle.dumps(opened(table))), table_values(table))


def test_a_read_does_not_join_the_chunks():
    chunk = pa.array([bytes([number]) * 10_000 for number in range(100)])
    pool = pa.proxy_memory_pool(previous := pa.default_memory_pool())
    source = opened(pa.table({"data": pa.chunked_array([chunk] * 3000)}))
    pa.set_memory_pool(pool)
    try:
        assert read_rows(source, [299_999, 5]) == {"data": [b"c" * 10_000, b"\5" * 10_000]}
    finally:
        pa.set_memory_pool(previous)
    assert pool.max_memory() < 1 << 20


def test_a_dict_takes_arrays_tensors_and_lists():
    torch = pytest.importorskip("torch")
    grid = np.arange(12, dtype=">i2").reshape(3, 2, 2)
    odd = [1, "two", {3}]
    source = opened(
        {
            "grid": grid,
            "tensor": torch.ones(3, 2, requires_grad=True),
            "rows": list(torch.arange(6).reshape(3, 2)),
            "ragged": [np.arange(size) for size in (1, 0, 2)],
            "text": np.array(["a", "bc", ""]),
            "gaps": [1, None, 2**60 + 1],
            "masked": np.ma.array([1, 2, 3], mask=[0, 1, 0]),
            "times": np.array([1, "NaT", 3], "datetime64[s]"),
            "odd": odd,
            "nested": {"a": range(3), "b": ("x", "y", "z")},
        }
    )
    expected = {
        "grid": grid.tolist(),
        "tensor": [[1.0, 1.0]] * 3,
        "rows": [[0, 1], [2, 3], [4, 5]],
        "ragged": [[0], [], [0, 1]],
        "text": ["a", "bc", ""],
        "gaps": [1, None, 2**60 + 1],
        "masked": [1, None, 3],
        "times": [1, None, 3],
        "odd": odd,
        "nested": [{"a": 0, "b": "x"}, {"a": 1, "b": "y"}, {"a": 2, "b": "z"}],
    }
    check_source(source, expected)
    assert source.read(0, np.array([0]), ["grid"]).columns["grid"].dtype == np.int16
    half = opened({"x": torch.tensor([1.0, -2.0], dtype=torch.bfloat16)}).read(0, np.array([1]), ["x"])
    assert (half.columns["x"].dtype, half.columns["x"].view(np.uint16).tolist()) == (BFLOAT16, [0xC000])


def test_pandas_keeps_its_integers_with_nulls_and_its_named_index():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(
        {
            "n": pandas.array([2**60 + 1, None, 3], "Int64"),
            "kind": pandas.Categorical(["b", "a", None]),
            "text": pandas.Series(["x", np.nan, "z"], dtype=object),
            "str": ["x", None, "z"],
            7: np.array([1, 2, 3], np.uint8),
            "vector": list(np.eye(3, dtype=np.float32)),
        }
    ).set_index(pandas.Index([10, 20, 30], name="id"))
    assert read_rows(opened(frame.iloc[1:])) == {
        "n": [None, 3],
        "kind": ["a", None],
        "text": [None, "z"],
        "str": [None, "z"],
        "7": [2, 3],
        "vector": [[0, 1, 0], [0, 0, 1]],
        "id": [20, 30],
    }
    assert read_rows(opened(frame.reset_index(drop=True), ["n"]), [0]) == {"n": [2**60 + 1]}


def test_polars_frames_are_read_and_lazy_ones_refused():
    polars = pytest.importorskip("polars")
    frame = polars.DataFrame({"a": [1, None, 3], "b": ["x", "y" * 30, None], "c": [["p"], [], None]})
    check_source(opened(frame), frame.to_dict(as_series=False))
    with pytest.raises(ConfigError, match="collect"):
        opened(frame.lazy())


def test_a_hugging_face_dataset_keeps_its_selection_and_order():
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(
        n=datasets.Value("int32"),
        image=datasets.Image(),
        label=datasets.ClassLabel(names=["a", "b"]),
        grid=datasets.Array2D((1, 2), "int8"),
    )
    columns = {
        "n": range(50),
        "image": [{"bytes": b"%d" % number, "path": None} for number in range(50)],
        "label": [0, 1] * 25,
        "grid": [[[number, 0]] for number in range(50)],
    }
    dataset = datasets.Dataset.from_dict(columns, features).shuffle(seed=1).select(range(5, 30))
    source, order = opened(dataset), list(dataset["n"])
    assert source.classes == ["a", "b"]
    check_source(
        source,
        {
            "n": order,
            "image": [b"%d" % number for number in order],
            "label": [number % 2 for number in order],
            "grid": [[[number, 0]] for number in order],
        },
    )
    assert source.fingerprint != opened(dataset.shuffle(seed=2)).fingerprint
    with pytest.raises(ConfigError, match='"train"'):
        opened(datasets.DatasetDict(train=dataset))


def test_the_fingerprint_ignores_chunks_and_the_cache_key_sees_every_value():
    numbers = np.arange(100_000)
    table = pa.table({"n": numbers})
    source = opened(table)
    assert source.fingerprint == opened(pa.concat_tables([table[:7], table[7:]])).fingerprint
    assert source.fingerprint != opened(pa.table({"n": numbers[::-1]})).fingerprint
    changed = numbers.copy()
    changed[54_321] = 0
    assert source.cache_key() == opened(table).cache_key() != opened(pa.table({"n": changed})).cache_key()


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"a": [1], "b": [1, 2]}, '"a" has 1 rows but "b" has 2'),
        ({"a": 5}, "has no rows"),
        ({"a": "text"}, "has no rows"),
        ({}, "no columns"),
        ([{"a": 1}], "from_dataset"),
    ],
)
def test_what_is_no_table_is_refused(table, message):
    with pytest.raises(ConfigError, match=message):
        opened(table)
