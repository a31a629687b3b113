import pytest

from stoker.sources.shards import common


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(common, "BLOCK_BYTES", 4096)
