"""`golden/caches-1.zip` holds a cache of each pipeline, as the first release left it."""

import json
import sys
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from tests.released.pipelines import CACHES, digests

GOLDEN = Path(__file__).parent / "golden"
BATCHES = json.loads((GOLDEN / "caches-1.json").read_text())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.suffix in (".rows", ".journal")}


@pytest.mark.parametrize("name", BATCHES)
def test_a_released_cache_is_found_under_its_key_and_read_whole(name, tmp_path, monkeypatch):
    if name.startswith("function") and sys.version_info[:2] != (3, 11):
        pytest.skip("its key holds the bytecode of Python 3.11")
    # A library's version is part of a key.
    for library in (np, pa):
        monkeypatch.setattr(library, "__version__", "1")
    with zipfile.ZipFile(GOLDEN / "caches-1.zip") as archive:
        archive.extractall(tmp_path)
    before = contents(tmp_path)
    assert digests(CACHES[name]().cache(tmp_path), 1, num_workers=0) == BATCHES[name]
    assert contents(tmp_path) == before
