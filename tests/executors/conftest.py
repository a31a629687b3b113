import pytest

from stoker.executors import processes


@pytest.fixture
def interpreters(monkeypatch):
    """Workers are fresh interpreters, as on macOS."""
    monkeypatch.setattr(processes, "CAN_FORK", False)


@pytest.fixture(params=["forks", "interpreters"])
def either_kind(request):
    if request.param == "interpreters":
        request.getfixturevalue("interpreters")
    elif not processes.CAN_FORK:
        pytest.skip("workers are not forked here")
