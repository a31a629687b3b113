"""The files in `golden` were written by version 1. A change that fails here needs a new `VERSION`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

from stoker.caching import forms, journal
from stoker.caching.catalog import description_of, list_caches
from stoker.caching.index import Index
from stoker.caching.journal import Writer
from stoker.caching.objects import from_bytes
from stoker.table.python_rows import PythonRows
from stoker.table.table import Table
from stoker.table.values import python_values
from tests.caching.checks import assert_same

GOLDEN = Path(__file__).parent / "golden" / ("0123456789abcdef" * 2)
ITEMS = [
    {"n": 1, "x": np.eye(2, dtype="<f4"), "ids": [1, 2], "in": {"text": "é"}, "any": (b"\0", 0.5)},
    {
        "n": None,
        "x": np.ones((1, 3), "<f4"),
        "ids": [],
        "in": {"text": None},
        "any": Image.new("L", (2, 1), 7),
    },
]
COLUMNS = {"n": np.array([5, 6], "<i2"), "ids": pa.array([[1], None], pa.list_(pa.uint8()))}

pytestmark = pytest.mark.skipif(journal.crc32c is None, reason="it has the native module's checksums")


def write(folder):
    writer = Writer(folder, description_of("golden", 6, None))
    writer.add(
        np.array([4, 0]), *forms.encode(Table(PythonRows(ITEMS, {"n": np.dtype("<f8")}), np.arange(2)))
    )
    writer.add(np.array([1]), None, np.zeros(0, np.uint8), np.zeros(2, np.int64))
    writer.add(np.array([2, 3]), *forms.encode(Table(COLUMNS, np.arange(2))))


def read(folder):
    index = Index(Writer(folder, ""), 6)
    index.refresh()
    return index.read(np.array([4, 0, 1, 2, 3, 5]), np.arange(6))


def test_a_cache_of_version_1_is_read():
    parts, missing = read(GOLDEN)
    assert missing.tolist() == [False] * 5 + [True]
    items, columns = (part.exactly(None) for part in sorted(parts, key=lambda part: part.slots[0]))
    assert (items.slots.tolist(), columns.slots.tolist()) == ([0, 1], [3, 4])
    assert_same(items.data.rows, ITEMS)
    assert_same(python_values(columns.data), python_values(COLUMNS))
    assert [(info.dataset, info.rows, info.kept) for info in list_caches(GOLDEN.parent)] == [("golden", 6, 5)]


def test_the_same_rows_are_still_written_as_the_same_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(journal.platform, "node", lambda: "golden")
    write(tmp_path / GOLDEN.name)
    written, golden = (
        {p.name: p.read_bytes() for p in f.iterdir()} for f in (tmp_path / GOLDEN.name, GOLDEN)
    )
    assert written == golden
    assert journal.VERSION == 1


def test_files_from_another_cache_are_ignored(tmp_path):
    assert read(shutil.copytree(GOLDEN, tmp_path / ("f" * 32)))[1].all()


def test_stored_bytes_are_never_taken_for_pointers():
    tree = json.dumps(["array", "|O", [1], [0, 8]]).encode()
    with pytest.raises(ValueError, match="pointers"):
        from_bytes(memoryview(len(tree).to_bytes(4, "little") + tree + bytes(8)))
