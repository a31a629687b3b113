import os
import traceback

import numpy as np
import pytest

from stoker import ConfigError, DataError
from stoker.storage import StorageOptions, list_files, open_file
from tests.storage.s3_server import KEY, SECRET
from tests.storage.trees import make_tree


@pytest.fixture(autouse=True)
def no_real_account(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("AWS_", "AZURE_", "GOOGLE_")) and name != "AWS_EC2_METADATA_DISABLED":
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))


def upload(s3, prefix, names):
    s3.put({f"{prefix}/{name}": name.encode() for name in names})


def test_a_bucket_lists_and_reads_as_a_disk_does(s3, tmp_path):
    names = [
        "a/1.x",
        "a/2.y",
        "a-b/é +%41.x",
        "p[1]/1.x",
        "p1/2.x",
        "a/deep/3.x",
        "_SUCCESS",
        ".h/1.x",
        "s0.x",
        "s1.x",
    ]
    upload(s3, "tree", names)
    upload(s3, "tree2", ["other.x"])
    s3.client.put_object(Bucket="data", Key="tree/a/", Body=b"")
    make_tree(tmp_path, names)
    for path in ["", "a", "a/", "a/1.x", "*/*.x", "**/*.x", "p[1]", "p[1]/*.x", "p[01]", "s{0..1}.x", "s?.x"]:
        there = list_files(f"s3://data/tree/{path}", StorageOptions(s3.options))
        here = list_files(f"{tmp_path}/{path}", StorageOptions())
        assert there.names() == here.names(), path
        rows = np.arange(len(here))
        assert there.read(rows) == here.read(rows)
        assert [file.read(1) for file in there.files()] == [file.read(1) for file in here.files()]
    for path in ["data/tre", "data/tree/*.z", "data/tree/none.x", "no-bucket/a"]:
        with pytest.raises(FileNotFoundError, match="s3://"):
            list_files(f"s3://{path}", StorageOptions(s3.options))


def test_a_listing_of_over_a_thousand_keys_has_every_key(s3):
    names = [f"big/{at:04}" for at in range(1005)] + ["small/1", "top"]
    upload(s3, "many", names)
    assert list_files("s3://data/many", StorageOptions(s3.options)).names() == names


def test_a_file_that_changes_after_the_listing_is_noticed(s3):
    upload(s3, "changing", ["a", "b"])
    listing = list_files("s3://data/changing", StorageOptions(s3.options))
    cached = list_files("s3://data/changing", StorageOptions(s3.options, cache_size="1MB"))
    cached.read(np.arange(2))
    s3.put({"changing/b": b"c"})
    assert "changed" in str(listing.read(np.arange(2))[1][1])
    with pytest.raises(DataError, match="s3://data/changing/b: the file changed"):
        listing.file(1).read()
    reopened = list_files("s3://data/changing", StorageOptions(s3.options, cache_size="1MB"))
    assert reopened.read(np.arange(2))[0].to_pylist() == [b"a", b"c"]


def test_credentials_come_from_the_usual_places(s3, monkeypatch, tmp_path):
    def ready(options, url="s3://data/ready"):
        return open_file(url, StorageOptions(options)).read() == b"ready"

    endpoint = {"endpoint_url": s3.endpoint}
    with pytest.raises(ConfigError, match="No AWS credentials"):
        ready(endpoint)
    assert ready({"key": KEY, "secret": SECRET, "client_kwargs": endpoint})
    assert ready(
        {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET, "allow_http": "true", **endpoint}
    )
    assert ready(endpoint, f"s3://{KEY}:{SECRET}@data/ready")
    assert ready(None, s3.client.generate_presigned_url("get_object", {"Bucket": "data", "Key": "ready"}))
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/credentials").write_text(
        f"[work]\naws_access_key_id={KEY}\naws_secret_access_key={SECRET}"
    )
    assert ready({"profile": "work", **endpoint})
    for name, value in {
        "ACCESS_KEY_ID": KEY,
        "SECRET_ACCESS_KEY": SECRET,
        "ENDPOINT_URL": s3.endpoint,
    }.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    assert ready(None)


def test_wrong_credentials_are_refused_and_not_shown(s3):
    if not s3.checks_signatures:
        pytest.skip("moto accepts any credentials; SeaweedFS checks them")
    with pytest.raises(PermissionError, match="s3://data/tree") as caught:
        list_files("s3://data/tree", StorageOptions({**s3.options, "secret_access_key": "wrong"}))
    assert KEY not in "".join(traceback.format_exception(caught.value))


def test_an_unknown_option_is_named_without_its_value(s3):
    with pytest.raises(ConfigError, match="secrit") as caught:
        open_file("s3://data/ready", StorageOptions({**s3.options, "secrit": SECRET}))
    assert SECRET not in str(caught.value)


def test_google_and_azure_urls_reach_their_endpoints(server):
    """Neither service is here; both fetch an object by a plain GET."""
    make_tree(server.root, "bucket/a.x")
    endpoint = server.url().rstrip("/")
    for url, options in [
        ("gs://bucket/a.x", {"base_url": endpoint, "anon": True}),
        ("az://bucket/a.x", {"endpoint": endpoint, "account_name": "test", "anon": True}),
    ]:
        assert open_file(url, StorageOptions(options)).read(7) == b"a.x"
