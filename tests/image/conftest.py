import pytest

from stoker.image import fused, kernel


@pytest.fixture
def without_kernel(monkeypatch):
    monkeypatch.setattr(kernel, "native", None)
    monkeypatch.setattr(kernel, "warn_if_slow", lambda: None)
    fused._program.cache_clear()
    yield
    fused._program.cache_clear()


@pytest.fixture(params=["kernel", "Pillow"])
def with_and_without_kernel(request):
    if request.param == "Pillow":
        request.getfixturevalue("without_kernel")
