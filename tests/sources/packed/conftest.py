import pytest

from stoker.sources.packed import shards


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(shards, "BLOCK_BYTES", 4096)
