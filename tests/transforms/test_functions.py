from collections import UserDict, namedtuple

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image

import stoker
from tests.layouts import batches, loader, numbered


def test_a_row_holds_python_scalars_and_writable_arrays():
    table = pa.table(
        {
            "n": pa.array([None, 2**60 + 1]),
            "when": pa.array([0, 86_400], pa.timestamp("s")),
            "list": [[1.5], [2.5, 3.5]],
            "kind": pa.array(["a", "b"]).dictionary_encode(),
            "point": [{"x": 1}, {"x": 2}],
        }
    )
    first, second = stoker.from_table(table)
    assert first["n"] is None
    assert second.pop("list").flags.writeable
    assert second == {"n": 2**60 + 1, "when": 86_400, "kind": "b", "point": {"x": 2}}


def test_what_a_function_returns_becomes_tensors():
    def make(row):
        return UserDict(
            int=1, float=0.5, flag=True, small=np.int16(3), floats=[0.5, 1], ints=[[1, 2]], words=["a", "b"],
            tensor=torch.ones(2, dtype=torch.float16), picture=Image.new("RGB", (5, 4)), inner={"float": 0.5},
            nothing=None,
        )  # fmt: skip

    (batch,) = stoker.Loader(numbered([3]).map(make), 3, num_workers=0)
    assert (batch.pop("words"), batch.pop("nothing")) == ([["a", "b"]] * 3, [None] * 3)
    assert batch.pop("inner")["float"].dtype == torch.float32
    assert {name: (tensor.dtype, *tensor.shape[1:]) for name, tensor in batch.items()} == {
        "int": (torch.int64,),
        "float": (torch.float32,),
        "flag": (torch.bool,),
        "small": (torch.int16,),
        "floats": (torch.float32, 2),
        "ints": (torch.int64, 1, 2),
        "tensor": (torch.float16, 2),
        "picture": (torch.uint8, 3, 4, 5),
    }


def test_float64_survives_a_function_and_merged_columns_keep_their_types():
    stored = {"wide": np.array([0.1]), "tiny": np.array([7], np.uint8), "half": np.array([1], np.float16)}
    data = stoker.from_table(stored).map(
        lambda row: {"wide": row["wide"] * 2, "new": row["wide"]}, merge=True
    )
    (batch,) = loader(data, 1)
    assert {name: column.dtype.name for name, column in batch.items()} == {
        "wide": "float64",
        "tiny": "uint8",
        "half": "float16",
        "new": "float32",
    }
    assert batch["wide"][0] == 0.2


def test_a_batchs_types_do_not_depend_on_tasks():
    values = [1, 2, 3, 0.5, None, 1.5, None, None] * 30
    data = numbered([240]).map(lambda row: {"x": values[row["x"]]})
    for workers in (0, 2):
        delivered = [batch["x"] for batch in loader(data, 2, num_workers=workers, executor="threads")]
        kinds = [getattr(column, "dtype", list) for column in delivered]
        assert kinds == [np.int64, np.float32, np.float32, list] * 30
        assert np.isnan(delivered[2][0])


def test_none_among_integers_names_the_row_and_the_fix():
    data = numbered([6]).map(lambda row: {"x": None if row["x"] == 4 else row["x"]})
    with pytest.raises(stoker.DataError, match=r'row 4: column "x" is int64(.|\n)*fill_null'):
        list(loader(data, 3))
    assert batches(loader(data.fill_null(-1), 3)) == [[0, 1, 2], [3, -1, 5]]


def test_neighbouring_functions_hand_rows_on_as_they_are():
    marker = object()
    data = numbered([2]).map(lambda row: {"x": [1, 2], "o": marker})
    assert data.map(lambda row: {"x": row == {"x": [1, 2], "o": marker}})[0] == {"x": True}
    assert data.columns is None


def test_map_batches_sees_exactly_the_rows_of_each_batch():
    def centre(batch):
        assert isinstance(batch["text"], list)
        return {"x": batch["x"] - batch["x"][0], "square": np.eye(len(batch["x"]))}

    data = numbered([500]).map(lambda row: None if row["x"] % 7 == 3 else row).map_batches(centre, merge=True)
    kept = [[x for x in range(at, at + 5) if x % 7 != 3] for at in range(0, 500, 5)]
    expected = [[x - batch[0] for x in batch] for batch in kept]
    delivered = list(loader(data, 5, num_workers=2, executor="threads"))
    assert batches(delivered) == expected
    assert all(batch["square"].shape == (len(batch["text"]),) * 2 for batch in delivered)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda data: data.map(lambda row: row["x"]), "returned int"),
        (lambda data: data.map_batches(lambda batch: {"x": batch["x"][:1]}), "one value for each"),
        (lambda data: data.map(dict).select("y"), 'no column "y"'),
    ],
)
def test_a_mistake_in_a_function_is_not_skipped(build, message):
    with pytest.raises(stoker.ConfigError, match=message):
        list(loader(build(numbered([4])), 2, on_error="skip"))


def test_rng_outside_a_function_is_refused():
    with pytest.raises(stoker.ConfigError, match="only inside"):
        stoker.rng()


def test_collate_fn_gets_rows_with_tensors_and_the_loop_its_result():
    data = stoker.from_table({"x": [[1], [2, 3], [4, 5, 6]], "n": [1, 2, 3]})
    each = stoker.Loader(
        data, 2, num_workers=0, collate_fn=lambda rows: (torch.cat([r["x"] for r in rows]), rows)
    )
    (first, _), (second, last_rows) = each
    assert (first.tolist(), second.tolist(), last_rows[0]["n"]) == ([1, 2, 3], [4, 5, 6], 3)


Pair = namedtuple("Pair", "a b")


@pytest.mark.parametrize(
    "item",
    [
        lambda i: (torch.full((2,), i), i * 0.5, str(i)),
        lambda i: Pair(np.arange(2) + i, [i, i]),
        lambda i: {"x": i * 0.5, "inner": {"y": [i, i]}},
        lambda i: i,
    ],
)
def test_a_torch_style_dataset_is_collated_as_torch_does(item):
    items = list(map(item, range(7)))
    ours = list(stoker.Loader(stoker.from_dataset(items), 3, num_workers=2, executor="threads"))
    assert repr(ours) == repr(list(torch.utils.data.DataLoader(items, 3)))


def test_a_torch_style_dataset_takes_steps():
    data = stoker.from_dataset([(i, str(i)) for i in range(5)])
    assert data[2] == (2, "2")
    named = data.filter(lambda item: item[0] > 1).map(lambda item: {"x": item[0]}).with_row_index()
    (batch,) = loader(named, 5)
    assert (batch["x"].tolist(), batch["row"].tolist()) == ([2, 3, 4], [0, 1, 2])


def test_an_iterable_dataset_is_refused_with_the_way_forward():
    class Stream(torch.utils.data.IterableDataset):
        def __len__(self):
            return 3

        def __iter__(self):
            return iter(range(3))

    with pytest.raises(stoker.ConfigError, match=r"__getitem__.*stoker\.read"):
        stoker.from_dataset(Stream())


@pytest.mark.parametrize(
    ("fails", "message"), [(lambda: 1 / 0, "ZeroDivision"), (lambda: None, "whole batch")]
)
def test_a_batch_that_is_lost_with_its_stand_ins_is_not_lost_in_silence(fails, message):
    data = numbered([8]).map(lambda row: None if row["x"] == 1 else row)
    data = data.map_batches(lambda batch: fails() if len(batch["x"]) == 4 else batch)
    with pytest.raises(stoker.DataError, match=message):
        list(loader(data, 4, refill=True))
