import pytest

from stoker.storage import local, plain_reads
from tests.storage.faulty_http import server
from tests.storage.s3_server import s3

__all__ = ["s3", "server"]


@pytest.fixture(params=["native", "python"])
def kernel(request, monkeypatch):
    chosen = plain_reads if request.param == "python" else pytest.importorskip("stoker._files")
    monkeypatch.setattr(local, "kernel", chosen)


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr("stoker.storage.remote.retries._FIRST_PAUSE", 0.002)
