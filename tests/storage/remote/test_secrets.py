"""Plants a secret in each kind of option, and searches for it wherever it must not be."""

import base64
import json
import traceback
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stoker
from tests.storage.faulty_http import FaultyServer
from tests.storage.hub_server import hub
from tests.storage.trees import make_tree

__all__ = ["hub"]

SECRET = "p1antedSecret000"
FORMS = (SECRET, base64.b64encode(f"me:{SECRET}".encode()).decode())
KEYS = {"key": "id", "secret": "other"}
API_KEY = {"headers": {"X-Api-Key": SECRET}}
SSE_C = {"server_side_encryption": "sse-c", "sse_customer_key_base64": f"{SECRET * 2}AAAAAAAAAAA="}


def provider():
    return {"access_key_id": "id", "secret_access_key": "other", "token": SECRET, "expires_at": None}


#: A URL, options and variables. {server} is the server's host and port.
PLANTED = {
    "login": (f"http://me:{SECRET}@{{server}}/data/t.parquet", {}, {}),
    "query": (f"http://{{server}}/data/t.parquet?token={SECRET}", {}, {}),
    "authorization": ("http://{server}/data/t.parquet", {"headers": {"Authorization": SECRET}}, {}),
    "header": ("http://{server}/data/t.parquet", {"headers": {"X-Api-Key": SECRET}}, {}),
    "s3 header": ("s3://data/t.parquet", {**KEYS, "headers": {"X-Api-Key": SECRET}}, {}),
    "amz header": ("http://{server}/data/t.parquet", {"headers": {"x-amz-security-token": SECRET}}, {}),
    "s3 amz header": ("s3://data/t.parquet", {**KEYS, "headers": {"x-amz-meta-key": SECRET}}, {}),
    "s3 customer key": ("s3://data/t.parquet", {**KEYS, **SSE_C}, {}),
    "s3 provider": ("s3://data/t.parquet", {"credential_provider": provider}, {}),
    "s3 program": ("s3://data/t.parquet", {"profile": "program"}, {}),
    "s3 profile": ("s3://data/t.parquet", {"profile": "fixed"}, {}),
    "s3 login": (f"s3://{SECRET}:{SECRET}@data/t.parquet", {}, {}),
    "s3 keys": ("s3://data/t.parquet", {"key": SECRET, "secret": SECRET}, {}),
    "s3 token": ("s3://data/t.parquet", {**KEYS, "token": SECRET}, {}),
    "s3 variables": (
        "s3://data/t.parquet",
        {},
        {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_SESSION_TOKEN": SECRET},
    ),
    "google token": ("gs://data/t.parquet", {"token": SECRET}, {}),
    "azure key": ("az://data/t.parquet", {"account_name": "test", "account_key": SECRET}, {}),
    "azure signature": ("az://data/t.parquet", {"account_name": "test", "sas_key": f"sig={SECRET}"}, {}),
    "azure header": ("az://data/t.parquet", {"account_name": "test", "account_key": "YWJj", **API_KEY}, {}),
    "google header": ("gs://data/t.parquet", {"token": "other", **API_KEY}, {}),
}


@pytest.fixture
def planted(server, monkeypatch, tmp_path):
    keys = {"Version": 1, "AccessKeyId": "id", "SecretAccessKey": "other", "SessionToken": SECRET}
    (tmp_path / ".aws").mkdir()
    (tmp_path / "keys").write_text(json.dumps(keys))
    (tmp_path / ".aws/credentials").write_text(
        f"[program]\ncredential_process=cat {tmp_path}/keys\n"
        f"[fixed]\naws_access_key_id=profiles-id\naws_secret_access_key={SECRET}\n"
    )
    (server.root / "data").mkdir()
    pq.write_table(pa.table({"row": range(8)}), server.root / "data/t.parquet")

    def plant(kind):
        url, options, variables = PLANTED[kind]
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        if not url.startswith("http"):
            name = "endpoint" if url.startswith("az") else "endpoint_url"
            options = {**options, name: server.url().rstrip("/")}
        return url.format(server=server.url()[7:-1]), {**options, "max_retries": 0}

    return plant


def assert_no_secret_in(*things):
    for form in FORMS:
        assert form not in repr(things)


def echo(request):
    """Refuses a request and quotes it, as S3 does with a wrong signature."""
    return 403, {}, f"<Error><Code>Denied</Code><Request>{request}</Request></Error>".encode()


@pytest.mark.parametrize("kind", PLANTED)
def test_no_secret_is_in_a_message_a_state_or_a_cache(server, planted, kind, cache_home):
    url, options = planted(kind)
    dataset = stoker.read_parquet(url, storage_options=options, cache_size="1MB")
    with stoker.Loader(dataset.cache(), 8, output="numpy") as loader:
        assert [batch["row"].tolist() for batch in loader] == [list(range(8))]
        shown = [dataset, loader, loader.state_dict(), str(loader.report())]
    stored = [(path, path.is_file() and path.read_bytes()) for path in Path(cache_home).rglob("*")]
    assert stored

    uncached = stoker.read_parquet(url, storage_options=options)
    server.answers = echo
    for action in (lambda: uncached[0], lambda: stoker.read(url, storage_options=options)):
        with pytest.raises((PermissionError, stoker.DataError)) as caught:
            action()
        shown.append(traceback.format_exception(caught.value))
    assert_no_secret_in(shown, stored)


@pytest.mark.parametrize("kind", PLANTED)
def test_no_secret_follows_a_redirect_to_another_server(server, planted, kind):
    url, options = planted(kind)
    with FaultyServer(server.root) as other:
        server.answers = lambda request: (307, {"Location": other.url("data/t.parquet")}, b"")
        if kind in ("azure header", "google header"):
            # Only obstore can sign these requests.
            assert_refused(server, other, lambda: stoker.read_parquet(url, storage_options=options))
            return
        assert stoker.read_parquet(url, storage_options=options)[3] == {"row": 3}
        assert len(stoker.read_files(url, storage_options=options)[0]["path"])
    assert other.requests
    assert_no_secret_in(other.requests)


def redirecting(server, other, wanted=lambda request: True):
    """Has `server` send the wanted requests to `other`, and answer the rest as it did."""
    answer = server.answers
    server.answers = lambda request: (
        (307, {"Location": other.url(request.name)}, b"") if wanted(request) else answer(request)
    )


def assert_refused(server, other, read):
    with pytest.raises(stoker.ConfigError, match=f"redirects to {other.url()[:-1]},") as caught:
        read()
    assert SECRET in repr(server.requests)
    assert not other.requests
    assert_no_secret_in(traceback.format_exception(caught.value))


#: The kinds of secret that obstore and Lance would take along.
UNGUARDED = [
    *("s3 header", "s3 amz header", "s3 provider", "s3 program", "s3 token", "s3 variables"),
    *("azure signature", "azure header", "google header"),
]


@pytest.mark.parametrize("kind", UNGUARDED)
def test_a_listing_that_would_take_a_secret_to_another_server_is_refused(server, planted, kind):
    url, options = planted(kind)
    with FaultyServer(server.root) as other:
        redirecting(server, other, lambda request: "list" in request.query)
        assert_refused(server, other, lambda: stoker.read(url.replace("t.", "*."), storage_options=options))


def test_a_listing_that_is_redirected_after_its_first_page_is_refused(server, planted):
    url, options = planted("s3 token")
    page = b"<ListBucketResult><NextContinuationToken>2</NextContinuationToken></ListBucketResult>"
    server.answers = lambda request: (200, {}, page)
    with FaultyServer(server.root) as other:
        redirecting(server, other, lambda request: "continuation-token=2" in request.query)
        assert_refused(server, other, lambda: stoker.read(url.replace("t.", "*."), storage_options=options))


@pytest.mark.parametrize(("path", "extra"), [("", {}), ("t.parquet", SSE_C)])
def test_a_roles_token_does_not_follow_a_redirect(server, planted, path, extra):
    """`server` plays both the service that hands out the role's keys and the store."""
    keys = {"AccessKeyId": "a", "SecretAccessKey": "b", "Token": SECRET, "Expiration": "2999-01-01T00:00:00Z"}
    server.answers = lambda request: (
        200,
        {},
        (json.dumps(keys) if "/role" in request.name else "role").encode(),
    )
    options = {"endpoint": server.url()[:-1], "metadata_endpoint": server.url()[:-1], **extra}
    with FaultyServer(server.root) as other:
        redirecting(server, other, lambda request: request.name.startswith("data"))
        assert_refused(server, other, lambda: stoker.read_files(f"s3://data/{path}", storage_options=options))


def test_headers_do_not_follow_a_mirror_of_the_hub_to_another_server(server, hub, monkeypatch):
    hub.commit({"a": b"a"})
    assert len(stoker.read_files(hub.path, storage_options=API_KEY)) == 1
    monkeypatch.setenv("HF_ENDPOINT", server.url())
    with FaultyServer(server.root) as other:
        redirecting(server, other)
        assert_refused(server, other, lambda: stoker.read_files(hub.path, storage_options=API_KEY))


@pytest.mark.parametrize("kind", ["s3 token", "s3 variables", "s3 header", "azure signature"])
def test_lance_is_refused_an_endpoint_that_redirects(server, planted, kind):
    pytest.importorskip("lance")
    url, options = planted(kind)
    options |= {f"headers.{name}": value for name, value in options.pop("headers", {}).items()}
    with FaultyServer(server.root) as other:
        redirecting(server, other)
        assert_refused(server, other, lambda: stoker.read_lance(url, storage_options=options))


def test_lance_reads_with_a_secret_unless_its_files_are_redirected(server, s3):
    lance = pytest.importorskip("lance")
    url, options = "s3://data/guarded.lance", {**s3.options, "region": "us-east-1", "allow_http": "true"}
    lance.write_dataset(pa.table({"row": range(8)}), url, storage_options=options)
    options |= {"endpoint": server.url()[:-1], "headers.x-api-key": SECRET, "client_max_retries": 0}
    server.answers = s3.relay
    assert stoker.read_lance(url, storage_options=options)[3] == {"row": 3}
    for suffix in (".manifest", ".lance"):
        with FaultyServer(server.root) as other:
            server.answers = s3.relay
            redirecting(server, other, lambda request, suffix=suffix: request.name.endswith(suffix))
            assert_refused(server, other, lambda: stoker.read_lance(url, storage_options=options))


@pytest.mark.parametrize("kind", ["s3 login", "s3 keys", "s3 token", "s3 variables", "s3 profile"])
def test_lances_errors_hold_no_secret(server, planted, kind):
    pytest.importorskip("lance")
    url, options = planted(kind)
    server.answers = echo
    with pytest.raises(stoker.DataError, match=r"403 \(Denied\).*Check the credentials") as caught:
        stoker.read_lance(url, storage_options={**options, "region": "us-east-1"})
    assert_no_secret_in(traceback.format_exception(caught.value))


def test_a_token_from_the_environment_is_not_sent_beside_explicit_keys(server, monkeypatch):
    make_tree(server.root, "data/f")
    monkeypatch.setenv("AWS_SESSION_TOKEN", SECRET)
    options = {**KEYS, "endpoint_url": server.url().rstrip("/"), "region": "us-east-1"}
    assert stoker.read_files("s3://data/f", storage_options=options)[0]["path"] == "f"
    assert_no_secret_in(server.requests)
    pytest.importorskip("lance")
    with pytest.raises(FileNotFoundError):
        stoker.read_lance("s3://data/none", storage_options=options)
    assert "lance" in server.requests[-1].headers["user-agent"]
    assert_no_secret_in(server.requests)


def test_lance_uses_the_named_profile_or_refuses_it(server, planted):
    pytest.importorskip("lance")
    url, options = planted("s3 variables")
    options["region"] = "us-east-1"
    for refused in ({"profile": "program"}, {"credential_provider": provider}, {"profile": "absent"}):
        with pytest.raises(stoker.ConfigError, match="profile"):
            stoker.read_lance(url, storage_options=options | refused)
    assert not server.requests
    with pytest.raises(FileNotFoundError):
        stoker.read_lance(url, storage_options={**options, "profile": "fixed"})
    assert all("Credential=profiles-id/" in request.headers["authorization"] for request in server.requests)
    assert server.requests
    assert_no_secret_in(server.requests)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *(("s3 token", name) for name in ("key", "secret", "token", "region")),
        *(("s3 variables", name) for name in PLANTED["s3 variables"][2]),
        ("s3 keys", "AWS_REGION"),
        ("s3 customer key", "sse_customer_key_base64"),
        ("google token", "token"),
        ("header", "user_agent"),
    ],
)
def test_a_credential_that_ends_in_a_line_break_is_refused_and_not_shown(planted, monkeypatch, kind, name):
    url, options = planted(kind)
    if name.isupper():
        monkeypatch.setenv(name, f"{SECRET}\n")
    else:
        options[name] = f"{SECRET}\n"
    readers = [stoker.read_parquet, *([stoker.read_lance] if kind in ("s3 token", "s3 variables") else [])]
    for read in readers:
        with pytest.raises(stoker.ConfigError, match="line break") as caught:
            read(url, storage_options=options)
        assert_no_secret_in(traceback.format_exception(caught.value))
