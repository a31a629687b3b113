import pytest

from stoker.storage import File


@pytest.fixture
def fetched(monkeypatch):
    """The bytes of each call that reads from a file."""
    sizes = []
    read_ranges = File.read_ranges

    def counted(file, *arguments):
        data = read_ranges(file, *arguments)
        sizes.append(len(data))
        return data

    monkeypatch.setattr(File, "read_ranges", counted)
    return sizes
