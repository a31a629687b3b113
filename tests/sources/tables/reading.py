"""Reading a source as the engine does, and tables to read."""

import decimal
import math
from pathlib import Path

import numpy as np
import pyarrow as pa

from stoker.storage import StorageOptions

LOCAL = StorageOptions()
GOLDEN = Path(__file__).parent / "golden"


def values_of(column):
    if isinstance(column, dict):
        return [
            dict(zip(column, row, strict=True)) for row in zip(*map(values_of, column.values()), strict=True)
        ]
    if isinstance(column, list):
        return column
    if isinstance(column, np.ndarray):
        return comparable(column.tolist())
    column.validate()
    if pa.types.is_union(column.type) and column.type.mode == "sparse":
        column = column.take(np.arange(len(column)))  # old pyarrow misreads a slice of one
    if pa.types.is_struct(column.type) and not column.null_count:
        return values_of(dict(zip(column.type.names, column.flatten(), strict=True)))
    if pa.types.is_temporal(column.type) and not pa.types.is_interval(column.type):
        column = column.cast(pa.int32() if column.type.bit_width == 32 else pa.int64())
    return comparable(column.to_pylist())


def comparable(value):
    """NaN is not equal to itself."""
    if isinstance(value, list | tuple):
        return type(value)(map(comparable, value))
    if isinstance(value, dict):
        return {key: comparable(inner) for key, inner in value.items()}
    return "NaN" if isinstance(value, float) and math.isnan(value) else value


def table_values(table):
    return {name: values_of(table.column(name)) for name in table.schema.names}


def read_rows(source, rows=None, columns=None):
    """Rows counted over all blocks. They must ascend, unless the source is direct."""
    starts = np.cumsum([0, *source.blocks])
    rows = np.arange(starts[-1]) if rows is None else np.asarray(rows, np.int64)
    found = {name: [] for name in columns or source.schema.names}
    for block in range(len(source.blocks)):
        own = rows[(rows >= starts[block]) & (rows < starts[block + 1])] - starts[block]
        if len(own):
            stored = source.read(block, own, list(found))
            assert not stored.faults
            assert list(stored.columns) == list(found)
            for name, column in stored.columns.items():
                found[name] += values_of(column)
    return found


def check_source(source, expected, seed=0):
    """All rows, then random subsets and ranges of them, equal `expected`."""
    assert read_rows(source) == expected
    count, random = int(source.blocks.sum()), np.random.default_rng(seed)
    assert count == len(next(iter(expected.values())))
    for _ in range(3 if count else 0):
        low, high = sorted(random.integers(0, count, 2))
        scattered = random.integers(0, count, random.integers(1, min(count, 500) + 1))
        for rows in (np.arange(low, high + 1), scattered if source.direct else np.unique(scattered)):
            assert read_rows(source, rows) == {
                name: [values[row] for row in rows] for name, values in expected.items()
            }


def every_type(count=150, seed=0):
    """A column of each of Arrow's layouts, with nulls at every level."""
    random = np.random.default_rng(seed)

    def some(make):
        return [None if random.random() < 0.2 else make() for _ in range(count)]

    def number():
        return int(random.integers(0, 100))

    def text():
        return "é" * int(random.integers(0, 12)) + str(number())

    def several(make):
        return lambda: [make() if random.random() < 0.8 else None for _ in range(random.integers(0, 4))]

    codes = random.integers(0, 2, count).astype(np.int8)
    ranks = np.where(codes, np.cumsum(codes), np.cumsum(1 - codes)).astype(np.int32) - 1
    members = [pa.array(some(number)), pa.array(some(text))]
    return pa.table(
        {
            "null": pa.nulls(count),
            "bool": some(lambda: number() > 50),
            "uint8": pa.array(some(number), pa.uint8()),
            "huge": some(lambda: 2**62 + number()),
            "half": random.random(count).astype(np.float16),
            "time": pa.array(some(number), pa.timestamp("ms", "UTC")),
            "decimal": pa.array(some(lambda: decimal.Decimal(number()) / 4), pa.decimal128(9, 2)),
            "text": some(text),
            "view": pa.array(some(text), pa.string_view()),
            "bytes": pa.array(some(lambda: random.bytes(number())), pa.large_binary()),
            "fixed": pa.array(some(lambda: random.bytes(3)), pa.binary(3)),
            "lists": pa.array(some(several(several(text))), pa.list_(pa.large_list(pa.string_view()))),
            "list_view": pa.array(some(several(number)), pa.list_view(pa.int16())),
            "vector": pa.array(some(lambda: [number(), None, number()]), pa.list_(pa.int32(), 3)),
            "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(random.random((count, 2, 3))),
            "struct": some(lambda: {"a": number(), "b": several(lambda: number() > 50)()}),
            "map": pa.array(some(lambda: [(text(), number())]), pa.map_(pa.string(), pa.int8())),
            "category": pa.array(some(text)).dictionary_encode(),
            "runs": pa.RunEndEncodedArray.from_arrays([1, count // 2 + 1, count + 1], ["a", None, "b"])[
                :count
            ],
            "sparse": pa.UnionArray.from_sparse(pa.array(codes), members),
            "dense": pa.UnionArray.from_dense(pa.array(codes), pa.array(ranks), members),
        }
    )
