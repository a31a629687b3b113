import gzip

import numpy as np
import pytest

import stoker
from tests.storage.faulty_http import FaultyServer


def read_all(dataset):
    with stoker.Loader(dataset, 4096, output="numpy", num_workers=0) as loader:
        return sum(len(batch["a"]) for batch in loader)


def kinds(stoker_command, *arguments):
    return sorted(
        cache["kind"] for cache in stoker_command("cache", "list", "--json", *arguments).json["caches"]
    )


@pytest.fixture
def remote(tmp_path):
    (tmp_path / "t.csv").write_text("a\n1\n2\n")
    with FaultyServer(tmp_path) as server:
        yield server


def test_clear_deletes_every_kind_and_nothing_of_anybody_elses(stoker_command, cache_home, remote, tmp_path):
    (tmp_path / "big.csv.gz").write_bytes(gzip.compress(b"a\n" + (b"x" * 999 + b"\n") * 20_000, 1))
    read_all(stoker.read(tmp_path / "big.csv.gz"))
    read_all(stoker.read(remote.url("t.csv"), cache_size="1MiB").cache())
    assert kinds(stoker_command) == ["indexes", "remote", "rows", "unpacked"]
    others = [
        cache_home / part / "notes.txt" for part in ("", "rows", "indexes", "unpacked", "remote/stoker-1")
    ]
    for other in others:
        other.write_text("mine")
    (tmp_path / "kept").mkdir()
    (tmp_path / "kept" / "file").touch()
    (cache_home / "remote" / "stoker-1" / ("a" * 16)).symlink_to(tmp_path / "kept")

    listed = stoker_command("cache", "list", "--json").json["bytes"]
    assert stoker_command("cache", "clear", "--json").json["bytes"] == listed
    left = {path for path in cache_home.rglob("*") if path.is_file() and path.stat().st_size}
    assert left == set(others)
    assert (tmp_path / "kept" / "file").exists()
    assert "Nothing is cached" in stoker_command("cache", "list").out


def test_a_folder_of_the_users_choice_is_cleared_and_fills_again(stoker_command, remote, tmp_path):
    dataset = stoker.read(remote.url("t.csv"), cache_dir=tmp_path / "own")
    for _ in range(2):
        assert read_all(dataset) == 2
        assert kinds(stoker_command, "--dir", tmp_path / "own") == ["remote"]
        stoker_command("cache", "clear", "--dir", tmp_path / "own")
        assert kinds(stoker_command, "--dir", tmp_path / "own") == []
    assert kinds(stoker_command) == ["indexes"]


def test_caches_are_chosen_by_id_or_kind_and_a_wrong_name_deletes_nothing(stoker_command):
    for count in (3, 4):
        read_all(stoker.from_table({"a": np.arange(count)}).cache())
    first, second = stoker_command("cache", "list", "--json").json["caches"]
    assert first["id"][:8] in stoker_command("cache", "list").out
    for wrong in ("row", ""):
        assert stoker_command("cache", "clear", first["id"], wrong).status == 1
    stoker_command("cache", "clear", "indexes", first["id"][:8])
    assert stoker_command("cache", "list", "--json").json["caches"] == [second]
