"""A cached row is the freshly computed one, types included."""

import collections
import datetime
import decimal
import io
import pathlib
import uuid

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image

import stoker
from stoker import image
from stoker.caching import forms
from stoker.fetch import gather
from stoker.table.python_rows import PythonRows
from stoker.table.table import Table
from tests.caching.checks import assert_same, epoch, numbers

Point = collections.namedtuple("Point", "x y")


def picture(n, mode="RGB"):
    pixels = np.random.default_rng(n).integers(0, 256, (5 + n % 3, 6, 3), np.uint8)
    return Image.fromarray(pixels).convert(mode)


VALUES = {
    "int": lambda n: n * 2**40,
    "float": lambda n: n / 3,
    "bool": lambda n: n % 2 == 0,
    "int or float": lambda n: n if n < 14 else n / 3,
    "float or None": lambda n: None if n % 4 == 0 or n > 13 else n / 3,
    "None": lambda n: None,
    "huge int": lambda n: 2**70 + n,
    "text": lambda n: None if n == 3 else "é\0" * n,
    "surrogate": lambda n: f"\udc80{n}",
    "bytes": lambda n: bytes(n),
    "array": lambda n: np.full((2, 3), n, np.float16),
    "array or None": lambda n: None if n % 5 == 0 else np.full(3, n, np.float32),
    "varying array": lambda n: np.arange(n, dtype=np.int16),
    "varying matrix": lambda n: np.full((n, 3), n, np.float64),
    "transposed": lambda n: (np.arange(6).reshape(2, 3) + n).T,
    "big-endian": lambda n: np.full(2, n, ">i4"),
    "numpy scalar": lambda n: np.uint8(n),
    "no axes": lambda n: np.array(n / 7),
    "text array": lambda n: np.array(["a" * n, "b"]),
    "ints": lambda n: list(range(n)),
    "wide ints": lambda n: [n, 2 ** (20 + n)],
    "floats": lambda n: [n / 3, 0.1],
    "nested lists": lambda n: [[n, 1], [2, 3]],
    "texts": lambda n: ["a"] * (n % 3),
    "tuple": lambda n: (n, n + 1),
    "tensor": lambda n: torch.full((2,), n),
    "bfloat16": lambda n: torch.full((2,), n / 3, dtype=torch.bfloat16),
    "dict": lambda n: {"a": n / 3, "b": {"c": np.full(2, n), "d": str(n)}},
    "dict or None": lambda n: {"a": 1.5, "b": str(n)} if n else None,
    "picture": picture,
    "palette": lambda n: picture(n, "P"),
    "others": lambda n: [
        "text",
        datetime.datetime(2020, 1, 1 + n, tzinfo=datetime.timezone.utc),
        datetime.date(2020, 1, 2),
        datetime.timedelta(seconds=n),
        decimal.Decimal("1.10"),
        uuid.UUID(int=n),
        pathlib.Path("a/b"),
        {1: {2}, (3, 4): 1j},
        Point(n, float("nan")),
    ],
}


def outcome(dataset, batch_size, **options):
    try:
        return epoch(dataset, batch_size, shuffle=True, **options)
    except (stoker.DataError, stoker.ConfigError) as error:
        return str(error)


@pytest.mark.parametrize("kind", VALUES)
def test_a_cache_is_invisible_to_what_follows_it(kind):
    make = VALUES[kind]
    plain = numbers(20).map(lambda row: {"n": row["n"], "value": make(row["n"])})
    cached = plain.cache(key=kind)
    epoch(cached.take(np.arange(0, 20, 3)).select("n"), 2)
    seen = []
    for _ in ("partly filled", "full"):
        seen.clear()
        epoch(cached.map(lambda row: seen.append(row) or {}))
        assert_same(seen, [{"n": n, "value": make(n)} for n in range(20)])
    for follow in (lambda d: d, lambda d: d.pad("value"), lambda d: d.ragged("value")):
        for batch_size in (2, 6):
            assert_same(outcome(follow(cached), batch_size), outcome(follow(plain), batch_size))


@pytest.mark.parametrize("native", [True, False])
def test_stored_columns_come_back_as_they_were(tmp_path, monkeypatch, native):
    if not native:
        monkeypatch.setattr(gather, "Gatherer", None)
        monkeypatch.setattr("stoker.caching.journal.crc32c", None)
    n = range(30)
    table = pa.table(
        {
            "small": pa.array(n, pa.int8()),
            "double": [None if i % 4 == 0 else i / 3 for i in n],
            "flag": [i % 3 == 0 for i in n],
            "time": pa.array(n, pa.timestamp("ms")),
            "money": pa.array([decimal.Decimal(i) / 4 for i in n]),
            "text": [None if i == 7 else "x" * i for i in n],
            "fixed": pa.array([[i, 1] for i in n], pa.list_(pa.float32(), 2)),
            "tokens": pa.array([list(range(i % 5)) for i in n], pa.list_(pa.uint16())),
            "words": [["a", None] * (i % 3) for i in n],
            "struct": [{"a": i, "b": {"c": str(i)}} for i in n],
            "boxes": [[{"x": i}] * (i % 2) for i in n],
            "nothing": pa.nulls(30),
        }
    )
    pq.write_table(table, tmp_path / "t.parquet", row_group_size=8)
    stored = stoker.read(tmp_path / "t.parquet")
    for plain in (stored, stored.map(lambda row: {"half": row["small"] / 2}, merge=True)):
        cached = plain.cache()
        epoch(cached.take(11).select("flag"), 3)
        for _ in range(2):
            assert_same(outcome(cached.pad("tokens"), 7), outcome(plain.pad("tokens"), 7))
        assert_same([cached[i] for i in (0, 7, 29)], [plain[i] for i in (0, 7, 29)])
        assert_same(epoch(cached.select("struct.b", "fixed")), epoch(plain.select("struct.b", "fixed")))


class Samples:
    def __init__(self, make):
        self.make = make

    def __len__(self):
        return 12

    def __getitem__(self, n):
        return self.make(n)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: (torch.full((2, 2), n / 2), n),
        lambda n: Point(np.full(2, n), str(n)),
        lambda n: {"x": n / 3, "y": [n, n]},
        lambda n: torch.tensor(n),
    ],
)
def test_a_torch_style_dataset_keeps_its_batch_structure(make):
    cached = stoker.from_dataset(Samples(make)).cache()
    expected = list(torch.utils.data.DataLoader(Samples(make), 5))
    epoch(cached.take([1, 8]))
    for _ in range(2):
        assert_same(epoch(cached, 5), expected)


def test_decoded_pixels_of_varying_shape_feed_random_crops(tmp_path):
    for n in range(9):
        picture(n).resize((40 + 5 * (n % 4), 30 + n)).save(tmp_path / f"{n}.png")
    plain = stoker.read(tmp_path).map_image(image.Resize(16))
    crop = (image.RandomResizedCrop(8), image.RandomHorizontalFlip())
    expected = epoch(plain.map_image(*crop), 4, shuffle=True)
    cached = plain.cache().map_image(*crop)
    for _ in range(2):
        assert_same(epoch(cached, 4, shuffle=True, num_workers=2), expected)


def test_an_opened_image_keeps_its_orientation_and_a_broken_one_is_not_kept():
    exif = Image.Exif()
    exif[0x0112] = 6
    file = io.BytesIO()
    picture(0).resize((64, 48)).save(file, "JPEG", exif=exif)
    files = [file.getvalue(), file.getvalue()[:-200], file.getvalue()]
    plain = stoker.from_table({"b": files}).map(lambda row: {"image": Image.open(io.BytesIO(row["b"]))})
    expected = epoch(plain.take([0, 2]).map_image())
    assert expected[0]["image"].shape == (2, 3, 64, 48)
    with pytest.warns(RuntimeWarning, match="cannot keep a row"):
        epoch(plain.cache().map(lambda row: {}))
    assert_same(epoch(plain.cache().take([0, 2]).map_image()), expected)
    assert [info.kept for info in stoker.caching.catalog.list_caches()] == [2]


def test_what_only_a_pickle_could_hold_is_refused():
    with pytest.raises(stoker.ConfigError, match=r'column "a\.b" holds a object.*pickle'):
        epoch(numbers(3).map(lambda row: {"a": {"b": object()}}).cache())


leaves = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(max_size=3),
    st.binary(max_size=3),
    st.lists(st.integers(-5, 2**40), max_size=3),
    arrays.arrays(
        st.sampled_from(["u1", "f4", "?", "c8"]), arrays.array_shapes(min_dims=0, min_side=0, max_side=2)
    ),
)
trees = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, max_size=2) | st.tuples(inner) | st.dictionaries(st.sampled_from("ab"), inner)
    ),
    max_leaves=4,
)


@given(st.lists(st.fixed_dictionaries({"a": trees, "b": leaves}), min_size=1, max_size=3))
def test_any_rows_survive_encoding(rows):
    slots = np.arange(len(rows))
    form, data, offsets = forms.encode(Table(PythonRows(rows), slots))
    assert_same(forms.Encoded(form, data, offsets[:-1], slots).exactly(None).data.rows, rows)
