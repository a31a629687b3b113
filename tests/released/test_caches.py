"""`golden/caches-1.zip` holds a cache of each pipeline, as the first release left it."""

import json
import sys
import zipfile
from pathlib import Path

import pytest

from stoker.caching import hashing
from stoker.caching.node import key_of
from tests.released.pipelines import CACHES, digests, numbers

GOLDEN = Path(__file__).parent / "golden"
BATCHES = json.loads((GOLDEN / "caches-1.json").read_text())


def at_the_recorded_version(module, library=hashing._library):
    """A library's version is part of a key, so the caches were recorded with a made-up one."""
    return (module, "1") if module.startswith(("numpy", "pyarrow")) else library(module)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.suffix in (".rows", ".journal")}


@pytest.mark.parametrize("name", BATCHES)
def test_a_released_cache_is_found_under_its_key_and_read_whole(name, tmp_path, monkeypatch):
    if name.startswith("function") and sys.version_info[:2] != (3, 11):
        pytest.skip("its key holds the bytecode of Python 3.11")
    monkeypatch.setattr(hashing, "_library", at_the_recorded_version)
    with zipfile.ZipFile(GOLDEN / "caches-1.zip") as archive:
        archive.extractall(tmp_path)
    before = contents(tmp_path)
    assert digests(CACHES[name]().cache(tmp_path), 1, num_workers=0) == BATCHES[name]
    assert contents(tmp_path) == before


def test_the_key_of_load_files_is_the_released_one(monkeypatch):
    monkeypatch.chdir("/")
    assert (
        key_of(numbers().load_files("image", "train/{id:03d}.jpg")._node)
        == "ad8ea496947d38ff40b997b2ceea32bc"
    )
