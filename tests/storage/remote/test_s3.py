import base64
import itertools
import json
import shutil
import time
import traceback
from datetime import datetime, timedelta, timezone
from pathlib import Path
from urllib.parse import parse_qs

import numpy as np
import pytest

import stoker
from stoker import ConfigError, DataError
from stoker.storage import StorageOptions, list_files, open_file
from tests.storage.s3_server import KEY, SECRET, serve_bucket
from tests.storage.trees import make_tree


@pytest.fixture(scope="module", params=["seaweedfs", "moto"])
def s3(request, s3, tmp_path_factory):
    """Every test here runs against both servers."""
    if s3.checks_signatures == (request.param == "seaweedfs"):
        yield s3
    elif request.param == "seaweedfs":
        pytest.skip("SeaweedFS's `weed` is not on the PATH")
    else:
        with serve_bucket(tmp_path_factory.mktemp("moto"), seaweed=False) as bucket:
            yield bucket


@pytest.fixture
def gateway(s3, server):
    """The options for reaching the bucket through `server`, which can then spoil its replies."""
    server.answers = s3.relay
    return {**s3.options, "endpoint": server.url().rstrip("/")}


#: With a header of the user's, a bucket is listed through urllib3 and not through obstore.
either_client = pytest.mark.parametrize(
    "client", [{}, {"headers": {"x-api-key": "a", "x-amz-meta-job": "b"}}]
)


def upload(s3, prefix, names):
    s3.put({f"{prefix}/{name}": name.encode() for name in names})


def test_an_archive_and_a_folder_named_like_one_are_both_folders(s3, tmp_path):
    path = shutil.make_archive(tmp_path / "a", "zip", make_tree(tmp_path / "tree", "cat/1.jpg dog/2.jpg"))
    s3.put({"zips/archive.zip": Path(path).read_bytes()})
    upload(s3, "zips/folder.zip", ["cat/1.jpg", "dog/2.jpg"])
    for name in ("archive.zip", "folder.zip", "arch*.zip"):
        data = stoker.read_images(f"s3://data/zips/{name}", storage_options=s3.options)
        assert list(data) == list(stoker.read_images(tmp_path / "tree"))


@either_client
def test_a_bucket_lists_and_reads_as_a_disk_does(s3, tmp_path, client):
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
        there = list_files(f"s3://data/tree/{path}", StorageOptions(s3.options | client))
        here = list_files(f"{tmp_path}/{path}", StorageOptions())
        assert there.names() == here.names(), path
        rows = np.arange(len(here))
        assert there.read(rows) == here.read(rows)
        assert [file.read(1) for file in there.files()] == [file.read(1) for file in here.files()]
    for path in ["data/tre", "data/tree/*.z", "data/tree/none.x", "no-bucket/a"]:
        with pytest.raises(FileNotFoundError, match="s3://"):
            list_files(f"s3://{path}", StorageOptions(s3.options | client))


def test_a_long_listing_has_every_key_and_goes_on_after_failures(s3, server, gateway):
    names = [f"big/{at:04}" for at in range(1005)] + ["small/1", "top"]
    upload(s3, "many", names)
    assert list_files("s3://data/many", StorageOptions(s3.options)).names() == names

    # Every second page fails, so a listing that started again would never end.
    pages = itertools.count()
    server.answers = lambda request: (
        (503, {}, b"") if request.query and next(pages) % 2 else s3.relay(request)
    )
    for options in map(StorageOptions, (gateway, gateway | {"headers": {"x-api-key": "a"}})):
        assert list_files("s3://data/many", options).names() == names
        assert list_files("s3://data/many/big", options).names() == [name[4:] for name in names[:-2]]


@pytest.mark.parametrize(
    ("page", "message"),
    [
        ("<html>Sign in</html>", "not a whole listing"),
        ("<ListBucketResult><Contents>", "not a whole listing"),
        ("<ListBucketResult><IsTruncated>true</IsTruncated></ListBucketResult>", "not a whole listing"),
        (
            "<ListBucketResult><CommonPrefixes><Prefix>a/../</Prefix></CommonPrefixes></ListBucketResult>",
            "Rename",
        ),
    ],
)
def test_a_listing_that_cannot_be_used_is_an_error(server, page, message):
    server.answers = lambda request: (200, {}, page.encode())
    options = {"key": KEY, "secret": SECRET, "token": "a", "endpoint": server.url().rstrip("/")}
    with pytest.raises(DataError, match=message):
        list_files("s3://data/a/", StorageOptions(options))


@pytest.mark.filterwarnings("ignore:.*give no rows")
@either_client
def test_classes_without_images_keep_their_numbers_as_on_a_disk(s3, tmp_path, client):
    names = ["a/1.jpg", "b/notes.txt", "c/.keep", "e/2.jpg", ".hidden/3.jpg"]
    upload(s3, "classes", names)
    make_tree(tmp_path / "classes", names)
    for empty in ("d", "d.1"):
        s3.client.put_object(Bucket="data", Key=f"classes/{empty}/", Body=b"")
        (tmp_path / "classes" / empty).mkdir()
    there = stoker.read_images("s3://data/classes", storage_options=s3.options | client)
    here = stoker.read_images(tmp_path / "classes")
    assert list(there.classes) == list(here.classes) == ["a", "b", "c", "d", "d.1", "e"]
    assert [there[0]["label"], there[1]["label"]] == [0, 5]


def test_an_empty_key_is_a_folder_if_keys_lie_under_it(s3, server, gateway):
    upload(s3, "marked", ["a.x"])
    s3.client.put_object(Bucket="data", Key="nothing.x", Body=b"")
    server.answers = lambda request: (200, {}, b"") if request.name == "data/marked" else s3.relay(request)
    assert list_files("s3://data/marked", StorageOptions(gateway)).names() == ["a.x"]
    assert list_files("s3://data/nothing.x", StorageOptions(gateway)).file(0).size == 0


@pytest.mark.parametrize("oddity", ["no length", "disposition", "date", "empty head"])
def test_a_gateways_odd_replies_give_the_file(s3, server, gateway, oddity):
    upload(s3, "odd", ["é +%41.x"])
    extra = {"disposition": {"Content-Disposition": "inline; é"}, "date": {"Last-Modified": "yesterday"}}

    def answer(request):
        status, headers, body = s3.relay(request)
        if oddity == "empty head" and request.method == "HEAD":
            headers["Content-Length"] = 0
        return status, {**headers, **extra.get(oddity, {})}, body

    server.answers, server.lengths = answer, oddity != "no length"
    assert open_file("s3://data/odd/é +%41.x", StorageOptions(gateway)).read(3) == b"+%41.x"
    listing = list_files("s3://data/odd", StorageOptions(gateway))
    assert listing.read(np.array([0]))[0].to_pylist() == ["é +%41.x".encode()]


@pytest.mark.parametrize(
    ("status", "code"), [(301, "PermanentRedirect"), (400, "AuthorizationHeaderMalformed")]
)
def test_a_bucket_in_another_region_is_found(s3, server, gateway, status, code):
    refusal = status, {"x-amz-bucket-region": "ap-south-1"}, f"<Error><Code>{code}</Code></Error>".encode()
    server.answers = lambda request: (
        s3.relay(request) if "/ap-south-1/" in request.headers.get("authorization", "") else refusal
    )
    assert open_file("s3://data/ready", StorageOptions(gateway)).read() == b"ready"
    assert "ready" in list_files("s3://data/read*", StorageOptions(gateway)).names()


def test_the_endpoint_is_chosen_as_by_boto3(s3, server, monkeypatch, tmp_path):
    def ready(**options):
        return open_file("s3://data/ready", StorageOptions({"key": KEY, "secret": SECRET, **options})).read()

    wrong = server.url().rstrip("/")
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/config").write_text(
        f"[default]\nservices = own\nendpoint_url = {wrong}\n"
        f"[services own]\ns3 =\n  endpoint_url = {s3.endpoint}\n"
    )
    assert ready() == b"ready"
    monkeypatch.setenv("AWS_ENDPOINT_URL", wrong)
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", s3.endpoint)
    assert ready() == b"ready"
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", wrong)
    assert ready(endpoint_url=s3.endpoint) == b"ready"
    assert ready(endpoint_url=s3.endpoint.removeprefix("http://"), use_ssl=False) == b"ready"
    assert not server.requests


def test_the_requester_pays_if_told_to(server, gateway):
    open_file("s3://data/ready", StorageOptions({**gateway, "requester_pays": True}))
    assert server.requests[0].headers["x-amz-request-payer"] == "requester"


@pytest.mark.parametrize("credentials", ["keys", "provider", "variables"])
def test_an_object_under_a_customers_key_is_read_with_signed_headers(
    s3, server, gateway, monkeypatch, credentials
):
    if not s3.checks_signatures:
        pytest.skip("moto checks neither signatures nor customers' keys")
    key, name = b"k" * 32, "sealed/é +%41~.x"
    s3.client.put_object(
        Bucket="data", Key=name, Body=b"plain", SSECustomerAlgorithm="AES256", SSECustomerKey=key
    )
    given = {
        "access_key_id": KEY,
        "secret_access_key": SECRET,
        "server_side_encryption": "sse-c",
        "sse_customer_key_base64": base64.b64encode(key).decode(),
    }
    if credentials == "provider":
        keys = {one: given.pop(one) for one in ("access_key_id", "secret_access_key")}
        given["credential_provider"] = lambda: {**keys, "token": None, "expires_at": None}
    elif credentials == "variables":
        for one in list(given):
            monkeypatch.setenv(f"AWS_{one.upper()}", given.pop(one))
    headers = {"X-Amz-Meta-Job": "a  b", "X-Api-Key": "c"}
    options = StorageOptions({**given, "endpoint": gateway["endpoint"], "headers": headers})
    assert open_file(f"s3://data/{name}", options).read() == b"plain"
    for request in server.requests:
        own = sorted(header for header in request.headers if header.startswith("x-amz-"))
        assert len(own) == 4
        assert f"X-Amz-SignedHeaders={'%3B'.join(['host', *own])}&" in request.query


def test_headers_are_signed_beside_a_token_as_botocore_signs_them(server):
    from botocore.auth import S3SigV4QueryAuth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    make_tree(server.root, "data/f")
    token, headers = "a+b/c=", {"x-amz-expected-bucket-owner": "1"}
    options = {"key": KEY, "secret": SECRET, "token": token, "headers": headers, "requester_pays": True}
    open_file("s3://data/f", StorageOptions({**options, "endpoint": server.url().rstrip("/")}))
    unsigned, _, signature = server.requests[0].target.partition("&X-Amz-Signature=")
    query = parse_qs(server.requests[0].query)
    assert query["X-Amz-Security-Token"] == [token]
    request = AWSRequest("GET", server.url().rstrip("/") + unsigned, headers)
    request.context["timestamp"] = query["X-Amz-Date"][0]
    signer = S3SigV4QueryAuth(Credentials(KEY, SECRET, token), "s3", "us-east-1")
    statement = signer.string_to_sign(request, signer.canonical_request(request))
    assert signature == signer.signature(statement, request)


EXPIRED = 400, {}, b"<Error><Code>ExpiredToken</Code></Error>"


@pytest.mark.parametrize("through", ["file", "program"])
def test_expired_credentials_are_fetched_again(s3, server, gateway, tmp_path, through):
    def sign_in(key):
        (tmp_path / "keys").write_text(
            json.dumps({"Version": 1, "AccessKeyId": key, "SecretAccessKey": SECRET})
        )
        lines = {
            "file": f"aws_access_key_id={key}\naws_secret_access_key={SECRET}",
            "program": f"credential_process=cat {tmp_path}/keys",
        }
        (tmp_path / ".aws").mkdir(exist_ok=True)
        (tmp_path / ".aws/credentials").write_text(f"[default]\n{lines[through]}")

    sign_in("old")
    make_tree(server.root, "data/ready")
    (server.root / "data/ready").write_bytes(b"12345")
    server.answers, server.etags, server.dates = lambda request: None, False, False
    file = open_file("s3://data/ready", StorageOptions({"endpoint": gateway["endpoint"], "max_retries": 2}))
    server.answers = lambda request: EXPIRED
    with pytest.raises(PermissionError, match="ExpiredToken"):
        file.read()
    sign_in(KEY)
    server.answers = lambda request: s3.relay(request) if KEY in repr(request) else EXPIRED
    assert file.read() == b"ready"


def test_a_refresh_of_the_machines_role_may_fail_for_a_while(server):
    """`server` plays both the service that hands out the role's keys and the store."""
    make_tree(server.root, "data/f")
    failures = []
    # obstore asks again for keys that end within five minutes.
    ends = (datetime.now(timezone.utc) + timedelta(minutes=1)).strftime("%Y-%m-%dT%H:%M:%SZ")
    keys = json.dumps({"AccessKeyId": "a", "SecretAccessKey": "b", "Token": "c", "Expiration": ends})

    def answer(request):
        if request.name.startswith("latest/"):
            return (
                failures.pop()
                if failures
                else (200, {}, (keys if "/role" in request.name else "role").encode())
            )
        return None

    server.answers, url = answer, server.url().rstrip("/")
    file = open_file("s3://data/f", StorageOptions({"endpoint": url, "metadata_endpoint": url}))
    failures += ["reset", (503, {}, b""), (401, {}, b"")]
    time.sleep(0.2)
    assert (file.read(), failures) == (b"data/f", [])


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
