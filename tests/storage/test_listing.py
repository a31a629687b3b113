import glob
import os
import pickle

import pytest

from stoker import ConfigError
from stoker.storage import StorageOptions, call_name, list_files, with_suffix
from tests.storage.trees import make_tree


def names(path, keep=None):
    return list_files(path, StorageOptions(), keep).names()


def test_files_come_in_sorted_order_of_their_relative_path(tmp_path):
    files = ["b/2", "a/z/1", "a-b/1", "a/10", "a/9", "B/1", "é/1", "top"]
    assert names(make_tree(tmp_path, files)) == sorted(files)


def test_a_list_keeps_its_own_order_and_names_files_from_their_common_folder(tmp_path):
    make_tree(tmp_path, "d/ab/2 d/ab/1 d/ac/1")
    assert names([tmp_path / "d/ac/1", str(tmp_path / "d/ab")]) == ["ac/1", "ab/1", "ab/2"]
    assert names(tmp_path / "d/ab/2") == ["2"]


def test_what_tools_leave_behind_is_ignored(tmp_path):
    junk = (
        "a/._x.jpg .DS_Store __MACOSX/a/x.jpg .ipynb_checkpoints/x.jpg a/Thumbs.db _SUCCESS _metadata p.crc"
    )
    make_tree(tmp_path, f"{junk} _temporary/0/p a/_DSC1.jpg _background_/x.jpg")
    assert names(tmp_path) == names(tmp_path / "**") == ["_background_/x.jpg", "a/_DSC1.jpg"]


@pytest.mark.parametrize("pattern", ["*.x", "*/*.x", "**/*.x", "?/[12].x", "**/b/**/*.x", "[!a]*/*.x"])
def test_a_glob_matches_what_pythons_does(tmp_path, pattern):
    make_tree(tmp_path, "1.x a/1.x a/3.x a/1.y b/2.x a/b/c/1.x cc/1.x .h/1.x")
    assert names(tmp_path / pattern) == sorted(glob.glob(pattern, root_dir=tmp_path, recursive=True))


def test_a_name_with_brackets_or_braces_wins_over_a_pattern(tmp_path):
    make_tree(tmp_path, "p[1]/a.x p1/b.x s{0..1}.x s0.x s1.x")
    assert names(tmp_path / "p[1]") == names(tmp_path / "p[1]/*.x") == ["a.x"]
    assert names(tmp_path / "s{0..1}.x") == ["s{0..1}.x"]


def test_braces_expand_as_in_a_shell(tmp_path):
    make_tree(tmp_path, "s-08 s-09 s-10 t9 t10")
    assert names(tmp_path / "s-{08..10}") == ["s-08", "s-09", "s-10"]
    assert names(tmp_path / "{t10,t9}") == names(tmp_path / "t{10..9}") == ["t10", "t9"]
    with pytest.raises(FileNotFoundError, match="s-11"):
        names(tmp_path / "s-{08..11}")
    with pytest.raises(ConfigError, match="at most"):
        names(tmp_path / "{0..99999999999}")


def test_the_filter_spares_what_the_user_chose(tmp_path):
    make_tree(tmp_path, "a.CSV b.txt")
    keep = with_suffix(".csv")
    assert names(tmp_path, keep) == names(tmp_path / "*", keep) == ["a.CSV"]
    assert names(tmp_path / "*.txt", keep) == names(tmp_path / "b.txt", keep) == ["b.txt"]


def test_file_urls_the_home_folder_and_relative_paths_work(tmp_path, monkeypatch):
    make_tree(tmp_path, ["a b/x"])
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert names((tmp_path / "a b").as_uri()) == names("~/a b") == ["x"]
    listing = list_files("a b", StorageOptions())
    monkeypatch.chdir("/")
    assert pickle.loads(pickle.dumps(listing)).file(0).read() == b"a b/x"


@pytest.mark.parametrize("path", ["nothing", "*.y", "a/x/deeper", "nothing/*.x"])
def test_a_missing_path_is_a_file_not_found_error(tmp_path, path):
    with pytest.raises(FileNotFoundError, match=str(tmp_path)):
        names(make_tree(tmp_path, "a/x") / path)


@pytest.mark.parametrize("path", [None, 3, b"a", "", [], [None], "ftp://127.0.0.1/a"])
def test_what_is_no_path_is_refused(path):
    with pytest.raises(ConfigError):
        names(path)


def test_links_are_followed_once(tmp_path):
    root = make_tree(tmp_path, "root/b/1 other/2 lone") / "root"
    for link, target in {
        "a": "b",
        "b/loop": "..",
        "b/up": "../..",
        "c": "../other",
        "d": "../other",
        "b/3": "../../lone",
    }.items():
        os.symlink(target, root / link)
    os.mkfifo(root / "b/pipe")
    assert names(root) == ["b/1", "b/3", "c/2"]


def test_a_call_is_named_without_credentials_or_control_characters():
    urls = ["https://me:pw@127.0.0.1/a\x1b?sig=s", "b"]
    assert call_name("read", urls) == 'read(["https://127.0.0.1/a\\x1b", and 1 more])'
    assert call_name("read", "http://me:p/w?#@127.0.0.1:1/a") == 'read("http://127.0.0.1:1/a")'
    assert call_name("read", "http://127.0.0.1:1/a@2x.png") == 'read("http://127.0.0.1:1/a@2x.png")'
    assert call_name("read", "s3://id:se/cret@data/a@b") == 'read("s3://data/a@b")'
