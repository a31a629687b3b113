import os
import time
from pathlib import Path

import numpy as np
import pytest

from stoker.storage import File, StorageOptions, cached_index, open_file, parallel_map

GOLDEN = Path(__file__).with_name("index-1.golden")


def index_of(file, builds, version=1, *settings):
    def build():
        builds.append(file)
        return {"ends": np.array([[1, 2]], "<i8"), "schema": b"\0\n", "names": ["é", None]}

    index = cached_index("test", version, file, build, *settings)
    assert (index["ends"].tolist(), index["schema"], index["names"]) == ([[1, 2]], b"\0\n", ["é", None])


def test_an_index_is_built_once_for_each_version_of_file_format_and_settings(tmp_path, cache_home):
    path, builds = tmp_path / "f", []
    path.write_text("a")
    os.utime(path, (1, 1))
    for arguments in [(1,), (1,), (2,), (2, ";"), (2, ";")]:
        index_of(open_file(path, StorageOptions()), builds, *arguments)
    assert len(builds) == 3
    # The same size and modification time, as `cp -p` can leave.
    time.sleep(0.02)
    path.write_text("b")
    os.utime(path, (1, 1))
    index_of(open_file(path, StorageOptions()), builds)
    assert (len(builds), len(os.listdir(cache_home / "indexes"))) == (4, 3)


def test_the_stored_form_is_fixed_and_any_damage_to_it_is_a_rebuild(cache_home):
    file, builds = File("f", "/data/f", 1, "1:1"), []
    index_of(file, builds)
    (path,) = (cache_home / "indexes").iterdir()
    stored = GOLDEN.read_bytes()
    assert path.read_bytes() == stored
    for at in range(0, len(stored), 7):
        for damaged in (stored[:at], stored[:at] + b"\xee" + stored[at + 1 :]):
            path.write_bytes(damaged)
            builds.clear()
            index_of(file, builds)
            assert builds


def test_racing_writers_leave_one_whole_index(cache_home):
    parallel_map(lambda _: index_of(File("f", "/data/f", 1, "1:1"), []), range(64))
    assert [path.read_bytes() for path in (cache_home / "indexes").iterdir()] == [GOLDEN.read_bytes()]


def test_an_unwritable_cache_is_a_warning(cache_home):
    (cache_home / "indexes").write_text("not a folder")
    with pytest.warns(RuntimeWarning, match="STOKER_CACHE_DIR"):
        index_of(File("f", "/data/f", 1, "1:1"), [])
