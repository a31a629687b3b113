"""Neither service is here. Both fetch an object by a plain GET, which shows what a request carries."""

import json

import pytest

from stoker.storage import StorageOptions, open_file
from tests.storage.trees import make_tree


@pytest.fixture
def fetch(server):
    """Reads `bucket/a.x`, and returns the last request."""
    make_tree(server.root, "bucket/a.x")

    def read(url, **options):
        name = "endpoint_url" if url.startswith("gs") else "endpoint"
        assert open_file(url, StorageOptions({name: server.url().rstrip("/"), **options})).read(7) == b"a.x"
        return server.requests[-1]

    return read


@pytest.fixture
def external_account(server, tmp_path, monkeypatch):
    """Workload identity federation, with `server` as the service that exchanges tokens."""
    (tmp_path / "subject").write_text("from-outside")
    account = {
        "type": "external_account",
        "audience": "//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/p/providers/q",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": server.url("exchange"),
        "credential_source": {"file": str(tmp_path / "subject")},
    }
    (tmp_path / "account.json").write_text(json.dumps(account))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "account.json"))
    token = json.dumps({"access_token": "exchanged", "expires_in": 3600}).encode()
    server.answers = lambda request: (200, {}, token) if b"from-outside" in request.body else None


@pytest.mark.usefixtures("external_account")
@pytest.mark.parametrize("options", [{"anon": True}, {"token": "anon"}])
def test_an_anonymous_read_from_google_sends_no_credentials(fetch, options):
    assert "authorization" not in fetch("gs://bucket/a.x", **options).headers


@pytest.mark.usefixtures("external_account")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_external_account_signs_in_to_google(fetch):
    pytest.importorskip("google.auth")
    headers = fetch("gs://bucket/a.x", requester_pays=True, project="mine").headers
    assert (headers["authorization"], headers["x-goog-user-project"]) == ("Bearer exchanged", "mine")


@pytest.mark.parametrize("scheme", ["az", "abfss"])
@pytest.mark.parametrize("account", ["test", "test.dfs.core.windows.net", "test.blob.core.chinacloudapi.cn"])
def test_an_azure_url_may_name_its_account(fetch, scheme, account):
    request = fetch(f"{scheme}://bucket@{account}/a.x", account_key="YWJj")
    assert request.headers["authorization"].startswith("SharedKey test:")


def test_azure_takes_a_connection_string_or_no_credentials(fetch):
    request = fetch("az://bucket/a.x", connection_string="AccountName=test;SharedAccessSignature=sv=1&sig=a")
    assert request.query == "sv=1&sig=a"
    assert "authorization" not in fetch("az://bucket/a.x", account_name="test", anon=True).headers


@pytest.mark.parametrize("given", [{"account_key": "YWJj"}, {"azure_storage_sas_key": "sv=1&sig=a"}])
def test_an_azure_token_from_the_environment_is_not_sent_beside_explicit_keys(fetch, monkeypatch, given):
    monkeypatch.setenv("AZURE_STORAGE_TOKEN", "ambient")
    assert "ambient" not in repr(fetch("az://bucket/a.x", account_name="test", **given))
