import pytest

from stoker.image import kernel


@pytest.fixture
def without_kernel(monkeypatch):
    monkeypatch.setattr(kernel, "native", None)
    monkeypatch.setattr(kernel, "warn_if_slow", lambda: None)


@pytest.fixture(params=["kernel", "Pillow"])
def with_and_without_kernel(request):
    if request.param == "Pillow":
        request.getfixturevalue("without_kernel")


@pytest.fixture
def one_torch_thread():
    """On tiny images, torch's threads spend far longer waiting for each other than working."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
