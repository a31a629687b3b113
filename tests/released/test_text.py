"""`golden/text-1.json` has a state from the first release for each file, and the rows that came after it."""

import datetime
import json
from pathlib import Path

import pytest

import stoker
from stoker.storage import StorageOptions, cached_index, open_file
from tests.released.text_files import FILES, loader_of
from tests.sources.reading import rows_of

GOLDEN = json.loads((Path(__file__).parent / "golden/text-1.json").read_text())


@pytest.mark.filterwarnings("ignore:.*Windows-1252")
@pytest.mark.parametrize("name", FILES)
def test_a_released_checkpoint_resumes_with_the_same_rows(tmp_path, name):
    with loader_of(tmp_path, name) as loader:
        loader.load_state_dict(GOLDEN[name]["state"])
        assert [batch["id"].tolist() for batch in loader] == GOLDEN[name]["rest"]


def test_a_released_index_does_not_bring_back_its_reading(tmp_path):
    for name in ("dates.csv", "objects.jsonl"):
        (tmp_path / name).write_bytes(FILES[name])
    # The first release kept its indexes under these kinds, this version and these settings.
    for kind, name, settings in [("csv", "dates.csv", [None] * 4), ("jsonl", "objects.jsonl", [None])]:
        cached_index(kind, 1, open_file(tmp_path / name, StorageOptions()), lambda: {"old": 1}, *settings)
    assert rows_of(stoker.read, tmp_path / "dates.csv")[0]["day"] == datetime.date(2024, 3, 1)
    assert rows_of(stoker.read, tmp_path / "objects.jsonl")[0]["call"] == {"k0": "x"}
