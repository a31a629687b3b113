import pickle
import time

import numpy as np
import pyarrow as pa
import pytest
import torch

import stoker
from tests.sources.epochs import check_shuffles_shards_and_resumes, epoch
from tests.sources.reading import source_of


class Squares:
    schema = pa.schema({"n": pa.int64(), "square": pa.list_(pa.float32(), 2), "text": pa.string()})
    blocks = (40, 0, 25, 40)
    fingerprint = "squares"

    def __init__(self, **attributes):
        self.asked = []
        vars(self).update(attributes)

    def read(self, block, rows, columns):
        assert (np.diff(rows) > 0).all()
        assert 0 <= rows[0] <= rows[-1] < self.blocks[block]
        self.asked.append(columns)
        n = rows + sum(self.blocks[:block])
        return {"n": n, "square": np.stack([n, n * n], 1), "text": [f"row {one}" for one in n]}


def returning(kind, values):
    read = lambda block, rows, columns: {"x": values}  # noqa: E731
    return stoker.from_source(Squares(schema=pa.schema({"x": kind}), blocks=[2], row_bytes=8, read=read))


@pytest.mark.parametrize("random_access", [False, True])
def test_a_source_shuffles_shards_and_resumes(random_access):
    data = stoker.from_source(Squares(random_access=random_access))
    check_shuffles_shards_and_resumes(data, "n", list(range(105)), shuffle_window=40)
    rows = epoch(data.take([70, 3, 3, 104]))
    assert rows["square"] == [[n, n * n] for n in (70, 3, 3, 104)]
    assert rows["text"] == ["row 70", "row 3", "row 3", "row 104"]


def test_only_the_columns_in_use_are_asked_for():
    squares = Squares(row_bytes=40)
    epoch(stoker.from_source(squares).select("n"))
    assert set(map(tuple, squares.asked)) == {("n",)}


def test_a_source_is_read_by_one_thread_at_a_time_and_may_reuse_its_memory():
    buffer = np.empty(10, np.int64)

    def read(block, rows, columns):
        buffer[: len(rows)] = rows + 10 * block
        time.sleep(0.001)
        return {"n": buffer[: len(rows)]}

    data = stoker.from_source(Squares(schema=pa.schema({"n": pa.int64()}), blocks=[10] * 30, read=read))
    assert sorted(epoch(data, shuffle=True)["n"]) == list(range(300))


def test_a_source_can_be_sent_to_another_process():
    source = pickle.loads(pickle.dumps(source_of(stoker.from_source, Squares())))
    assert source.read(2, np.array([1]), ["n"]).columns["n"].to_pylist() == [41]


@pytest.mark.parametrize(
    ("kind", "values", "expected"),
    [
        (pa.int8(), np.array([1, 2], ">i4"), [1, 2]),
        (pa.int64(), torch.tensor([1, 2]), [1, 2]),
        (pa.float32(), [0.5, 1], [0.5, 1.0]),
        (pa.timestamp("s"), np.array([1, 2], "M8[s]"), [1, 2]),
        (pa.fixed_shape_tensor(pa.uint8(), (1, 2)), np.ones((2, 1, 2), np.uint8), [[[1, 1]]] * 2),
        (pa.list_(pa.list_(pa.int64(), 2), 1), [np.array([[1, 2]])] * 2, [[[1, 2]]] * 2),
        (pa.list_(pa.int64()), np.array([[1], [2]]), [[1], [2]]),
        (pa.list_(pa.int64()), [np.array([1]), [2]], [[1], [2]]),
        (pa.binary(), [b"a", None], [b"a", None]),
        (pa.string(), np.array(["a", "bc"]), ["a", "bc"]),
        (pa.string(), pa.chunked_array([["a"], ["b"]]).dictionary_encode(), ["a", "b"]),
        (pa.struct({"a": pa.int8()}), {"a": np.arange(2)}, [{"a": 0}, {"a": 1}]),
        (pa.null(), [{1}, "a"], [{1}, "a"]),
    ],
)
def test_read_may_return_any_kind_of_array(kind, values, expected):
    assert epoch(returning(kind, values))["x"] == expected


@pytest.mark.parametrize(
    ("kind", "values", "problem"),
    [
        (pa.int64(), np.arange(3), "asked for 2 rows and returned 3"),
        (pa.int64(), [1.5, 2], "is not int64"),
        (pa.int64(), np.array([1.5, 2]), "is not int64"),
        (pa.uint8(), np.array([1, 256]), "is not uint8"),
        (pa.int64(), pa.array(["1", "2"]), "it is string"),
        (pa.int64(), np.zeros((2, 2), int), "is not int64"),
        (pa.string(), np.arange(2), "it is int64"),
        (pa.string(), "ab", "it is a str"),
        (pa.fixed_shape_tensor(pa.uint8(), (1, 2)), np.ones((2, 2, 1), np.uint8), r"shape \(2, 1\)"),
        (pa.list_(pa.int64(), 2), [[1, 2], [3]], "is not fixed_size_list"),
    ],
)
def test_what_read_returns_is_checked(kind, values, problem):
    with pytest.raises(stoker.DataError, match=rf"(?s)from_source\(Squares\), block 0, row 0.*{problem}"):
        epoch(returning(kind, values))


@pytest.mark.parametrize(
    ("attributes", "problem"),
    [
        ({"schema": {"x": int}}, "pyarrow schema"),
        ({"blocks": 5}, "number of rows in each block"),
        ({"blocks": [1, -1]}, "number of rows in each block"),
        ({"blocks": [1.5]}, "number of rows in each block"),
        ({"blocks": range(10**12)}, "limit of 10,000,000 blocks"),
        ({"blocks": [2**50]}, "limit of .* rows"),
        ({"fingerprint": None}, "must be text"),
        ({"row_bytes": -1}, "above 0"),
        ({"read": lambda *_: [1]}, "Return a dict"),
        ({"read": lambda *_: {}}, 'no column "text"'),
    ],
)
def test_an_unfit_object_is_refused_at_once(attributes, problem):
    with pytest.raises(stoker.StokerError, match=problem):
        stoker.from_source(Squares(**attributes))


def test_an_object_that_lacks_attributes_is_told_which():
    with pytest.raises(stoker.ConfigError, match='no "schema", "blocks", "fingerprint", "read"'):
        stoker.from_source(object())


@pytest.mark.parametrize(("random_access", "lost"), [(True, {60}), (False, set(range(40, 65)))])
def test_an_exception_loses_only_the_rows_that_it_must(random_access, lost):
    class Broken(Squares):
        def read(self, block, rows, columns):
            if block == 2 and 20 in rows:
                raise ValueError("a bad record")
            return super().read(block, rows, columns)

    data = stoker.from_source(Broken(random_access=random_access))
    rows = epoch(data, shuffle=True, on_error="skip", max_error_rate=1)
    assert sorted(rows["n"]) == sorted(set(range(105)) - lost)
    assert rows["text"] == [f"row {n}" for n in rows["n"]]


def test_a_checkpoint_is_refused_once_the_fingerprint_changes():
    state = stoker.Loader(stoker.from_source(Squares()), 5).state_dict()
    with pytest.raises(stoker.ConfigError, match="other data"):
        stoker.Loader(stoker.from_source(Squares(fingerprint="new")), 5).load_state_dict(state)
