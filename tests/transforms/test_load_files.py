import numpy as np
import pytest

import stoker
from stoker import ConfigError, DataError
from tests.storage.faulty_http import FaultyServer
from tests.storage.trees import make_tree


def loaded(table, template, **options):
    dataset = stoker.from_table(table).load_files("data", template).select("data")
    with stoker.Loader(dataset, 16, output="numpy", **options) as loader:
        return [data.decode() for batch in loader for data in batch["data"]]


@pytest.mark.parametrize("ids", [[7, 12], np.array([7, 12], np.uint8), [7.0, 12.0]])
def test_columns_fill_the_template_with_their_formats(tmp_path, monkeypatch, ids):
    monkeypatch.chdir(make_tree(tmp_path, "a/007.x b/012.x"))
    assert loaded({"id": ids, "the kind": ["a", "b"]}, "{the kind}/{id:03d}.x") == ["a/007.x", "b/012.x"]


def test_rows_may_name_paths_and_urls(tmp_path):
    names = ["a #1?.x", "b.x"]
    with FaultyServer(make_tree(tmp_path, names)) as server:
        assert loaded({"name": names}, server.url("{name}")) == names
        places = [server.url(names[0]), str(tmp_path / "b.x"), (tmp_path / names[0]).as_uri()]
        assert loaded({"place": places}, "{place}") == [*names, names[0]]


@pytest.mark.parametrize(
    ("bad", "cause"),
    [("gone", "gone: there is no such file"), (None, '"id" is null'), ("a\0b", "no such file")],
)
def test_a_bad_row_names_its_file_and_fails_alone(tmp_path, bad, cause):
    table, template = {"id": ["a"] * 30 + [bad, "b"]}, f"{make_tree(tmp_path, 'a b')}/{{id}}"
    with pytest.raises(DataError, match=cause):
        loaded(table, template)
    assert loaded(table, template, on_error="skip") == ["a"] * 30 + ["b"]


def test_links_to_many_hosts_are_read_and_a_malformed_one_is_a_bad_row(tmp_path):
    with FaultyServer(make_tree(tmp_path, "a")) as server:
        # Each login counts as a host of its own.
        urls = [server.url("a").replace("//", f"//user{at}:pw@") for at in range(40)]
        malformed = ["htp://127.0.0.1/a", "http://127.0.0.1:port/a"]
        assert (
            loaded({"url": [malformed[1], *urls, *malformed]}, "{url}", on_error="skip", max_error_rate=0.5)
            == ["a"] * 40
        )


@pytest.mark.parametrize("template", ["a.jpg", "{}.jpg", "{id.jpg", "{idd}.jpg", "{id:99999999d}", None])
def test_a_bad_template_is_refused_at_once(template):
    with pytest.raises(ConfigError, match="load_files"):
        stoker.from_table({"id": [1]}).load_files("data", template)


def test_stem_is_the_path_without_its_suffix_unless_a_column_has_that_name(tmp_path):
    template = f"{make_tree(tmp_path, 'v1.0/a.b.txt v1.0/c.txt')}/{{stem}}.txt"
    assert loaded({"path": ["v1.0/a.b.jpg", "v1.0/c"]}, template) == ["v1.0/a.b.txt", "v1.0/c.txt"]
    assert loaded({"path": ["v1.0/a.b.jpg"], "stem": ["v1.0/c"]}, template) == ["v1.0/c.txt"]
    after_a_function = stoker.from_table({"n": [1]}).map(lambda row: {"path": "v1.0/c.png"})
    assert after_a_function.load_files("data", template)[0]["data"] == b"v1.0/c.txt"


def test_an_absent_file_may_be_none_but_an_unreadable_one_is_still_an_error(tmp_path):
    make_tree(tmp_path, "a.x folder.x/b").joinpath("empty.x").touch()
    data = stoker.from_table({"id": ["a", "gone", None, "empty"]})
    with FaultyServer(tmp_path) as server:
        for template in (f"{tmp_path}/{{id}}.x", server.url("{id}.x")):
            [batch] = stoker.Loader(data.load_files("data", template, missing="none"), 4)
            assert batch["data"] == [b"a.x", None, None, b""]
    with pytest.raises(DataError, match=r"folder\.x"):
        stoker.from_table({"id": ["folder"]}).load_files("data", f"{tmp_path}/{{id}}.x", missing="none")[0]
    with pytest.warns(RuntimeWarning, match="every row gets None"):
        data.load_files("data", f"{tmp_path}/typo/{{id}}.x", missing="none")
    with pytest.raises(ConfigError, match='"none"'):
        data.load_files("data", "{id}", missing="skip")
