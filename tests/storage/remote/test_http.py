import base64
import shutil
import ssl
import subprocess
import sys
import threading
import time
import traceback
from email.utils import formatdate
from urllib.parse import unquote

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker import ConfigError, DataError
from stoker.storage import StorageOptions, list_files, open_file, release
from stoker.storage.addresses import key_of
from stoker.storage.remote.in_flight import InFlight
from stoker.storage.remote.spans import requests_for, without
from tests.storage.faulty_http import FaultyServer
from tests.storage.trees import make_tree, noise

# obstore fetches plain URLs, and urllib3 those with a query.
either_client = pytest.mark.parametrize("query", ["", "?X-Amz-Signature=s3cret"])


@either_client
def test_ranges_are_right_merged_and_fetch_little_else(server, query):
    data = noise(server.root / "f", 12_000_000)
    file = open_file(server.url("f") + query, StorageOptions())
    rng = np.random.default_rng(0)
    for count, longest in [(1, 1), (200, 50_000), (3, 2_000_000)]:
        starts, lengths = rng.integers(0, 9_000_000, count), rng.integers(1, longest + 1, count)
        server.take_count()
        expected = b"".join(data[at : at + length] for at, length in zip(starts, lengths, strict=True))
        assert file.read_ranges(starts, lengths).tobytes() == expected
        assert server.take_count() <= 1.05 * len(expected)
    server.requests.clear()
    file.read_ranges(np.arange(100) * 51_000, np.full(100, 50_000))
    assert file.read() == data
    assert len(server.requests) == 1 + 2


spans = st.lists(st.tuples(st.integers(0, 60), st.integers(1, 9)).map(lambda pair: (pair[0], sum(pair))))


@given(st.sets(st.integers(0, 60)), spans)
def test_what_is_requested_covers_what_is_wanted_and_not_held(edges, held):
    def points(some):
        return {at for start, end in some for at in range(start, end)}

    wanted = list(zip(sorted(edges)[::2], sorted(edges)[1::2], strict=False))
    lacking = list(without(wanted, held))
    assert points(lacking) == points(wanted) - points(held)
    assert points(requests_for(lacking)) >= points(lacking)


@either_client
@pytest.mark.parametrize("fault", ["reset", "short", "429", "503", "500", "stall", "stall-body"])
def test_a_passing_fault_is_retried(server, query, fault):
    data = noise(server.root / "f", 3_000_000)
    listing = list_files(server.url("f") + query, StorageOptions({"read_timeout": 0.15}))
    file = listing.file(0)
    server.fail("f", fault)
    assert file.read(5) == data[5:]
    server.fail("f", fault)
    array, faults = listing.read(np.array([0]))
    assert (array.to_pylist() == [data], faults, len(server.faults["f"])) == (True, {}, 0)


@either_client
@pytest.mark.parametrize(
    ("fault", "kind", "tries"),
    [
        ("403", PermissionError, 1),
        ("404", FileNotFoundError, 1),
        ("400", DataError, 1),
        ("503", DataError, 3),
        ("reset", DataError, 3),
    ],
)
def test_a_lasting_fault_names_the_file_and_no_credentials(server, query, fault, kind, tries):
    noise(server.root / "f", 10)
    url = server.url("f").replace("//", "//me:s3cret@") + query
    listing = list_files(url, StorageOptions({"max_retries": 2, "headers": {"X-Key": "s3cret"}}))
    file = listing.file(0)
    server.requests.clear()
    server.fail("f", *[fault] * 9)
    with pytest.raises(kind, match=server.url("f")) as caught:
        file.read()
    assert len(server.requests) == tries
    assert server.requests[0].headers["x-key"] == "s3cret"
    assert base64.b64decode(server.requests[0].headers["authorization"].split()[1]) == b"me:s3cret"
    error = caught.value
    shown = [
        traceback.format_exception(error),
        error.__context__,
        listing,
        file,
        file.cache_key,
        listing.names(),
    ]
    assert "s3cret" not in repr(shown)


@either_client
@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificate")
def test_https_checks_the_certificate(tmp_path, query):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    request = (
        "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=test "
        "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    )
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    secure = FaultyServer(make_tree(tmp_path, "f"))
    secure.socket = context.wrap_socket(secure.socket, server_side=True)
    with secure:
        url = secure.url("f").replace("http", "https") + query
        with pytest.raises(DataError, match="not trusted"):
            open_file(url, StorageOptions())
        assert open_file(url, StorageOptions({"root_certificate": certificate.read_text()})).read() == b"f"


def test_a_server_that_is_not_there_is_reported(server):
    url = server.url("f")
    server.__exit__()
    with pytest.raises(DataError, match="refused, on the last of 4 tries"):
        open_file(url, StorageOptions())


@either_client
@pytest.mark.parametrize(
    "lacks", ["ranges", "etags", "etags dates", "lengths", "heads", "ranges lengths heads"]
)
@pytest.mark.filterwarnings("ignore:.*ignores Range")
def test_a_poor_server_gives_the_right_bytes(server, query, lacks):
    data = noise(server.root / "f", 2_000_000)
    noise(server.root / "empty", 0)
    for feature in lacks.split():
        setattr(server, feature, False)
    listing = list_files([server.url("f") + query, server.url("empty") + query], StorageOptions())
    file, empty = listing.files()
    assert (file.size, empty.size, file.read(7, 9)) == (len(data), 0, data[7:16])
    server.take_count()
    assert file.read_ranges([1_500_000, 3], [5, 5]).tobytes() == data[1_500_000:][:5] + data[3:8]
    assert server.take_count() <= 10
    assert listing.read(np.array([1, 0]))[0].to_pylist() == [b"", data]


@either_client
def test_a_changed_file_is_noticed(server, query):
    noise(server.root / "f", 100)
    file = open_file(server.url("f") + query, StorageOptions())
    time.sleep(0.02)
    noise(server.root / "f", 100, seed=1)
    with pytest.raises(DataError, match="/f: the file changed"):
        file.read(0, 5)


def test_the_files_of_one_read_go_together_with_one_request_each(server):
    names = [f"{at}.x" for at in range(60)] + ["a b/é[1]#?%20+.x", "gone.x"]
    make_tree(server.root, names[:-1])
    server.delay = 0.05
    listing = list_files([server.url(name) for name in names], StorageOptions())
    array, faults = listing.read(np.arange(62))
    assert listing.names() == names
    assert array.to_pylist() == [name.encode() for name in names[:-1]] + [b""]
    assert (list(faults), type(faults[61])) == ([61], FileNotFoundError)
    assert [request.method for request in server.requests] == ["GET"] * 62
    assert server.most_at_once >= 8
    release(listing.options)
    for thread in threading.enumerate():
        if thread.name == "stoker-fetch":
            thread.join(10)
            assert not thread.is_alive()


def test_requests_in_flight_follow_the_latency_and_back_off_when_asked():
    pool, limits = InFlight(), []
    for latency in (0.001, 0.02, 0.2):
        for _ in range(1000):
            pool.note_reply(latency)
        limits.append(pool.limit)
    assert limits[0] < 20 < 60 < limits[1] < 100
    assert limits[2] >= limits[1]
    for _ in range(50):
        pool.note_throttling()
    assert pool.limit == 4


def test_requests_go_on_with_the_threads_that_the_system_allows(monkeypatch):
    pool, started, start = InFlight(), [], threading.Thread.start

    def start_three(thread):
        if len(started) == 3:
            raise RuntimeError("can't start new thread")
        started.append(start(thread))

    monkeypatch.setattr(threading.Thread, "start", start_three)
    for _ in range(3):
        assert pool.map(lambda n: time.sleep(0.001) or n, range(50)) == list(range(50))
    pool.release()


def test_an_interruption_while_threads_start_withdraws_the_requests(monkeypatch):
    pool, started, start, served = InFlight(), [], threading.Thread.start, []

    def interrupt_the_second(thread):
        started.append(thread)
        if len(started) == 2:
            raise KeyboardInterrupt
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", interrupt_the_second)
    with pytest.raises(KeyboardInterrupt):
        pool.map(lambda n: time.sleep(0.05) or served.append(n), range(100))
    pool.map(time.sleep, [0.1, 0.1])
    assert len(served) < 100
    pool.release()


def test_a_list_may_mix_disks_and_servers(server):
    make_tree(server.root, "a b")
    listing = list_files([server.url("a"), server.root / "b", server.url("c")], StorageOptions())
    array, faults = listing.read(np.array([1, 2, 0]))
    assert (array.to_pylist(), list(faults)) == ([b"b", b"", b"a"], [1])


@pytest.mark.parametrize(
    "signature",
    [
        "X-Amz-Algorithm=A&X-Amz-Credential={0}&X-Amz-Date={0}&X-Amz-Signature={0}",
        "X-Goog-Algorithm=A&X-Goog-Date={0}&X-Goog-Signature={0}",
        "AWSAccessKeyId={0}&Expires={0}&Signature={0}&x-amz-security-token={0}",
        "GoogleAccessId={0}&Expires={0}&Signature={0}",
        "Policy={0}&Signature={0}&Key-Pair-Id={0}",
        "sv=2024&sr=b&sp=r&se={0}&sig={0}",
    ],
)
def test_a_cache_key_survives_a_new_signature_but_not_another_query(signature):
    keys = [key_of(f"https://127.0.0.1/get?id={id}&{signature.format(n)}") for id, n in ("1a", "1b", "2a")]
    assert keys[0] == keys[1] == key_of("https://127.0.0.1/get?id=1") != keys[2]


@pytest.mark.parametrize("name", ["sr", "si", "sig", "sp", "expires", "policy", "X-Amz-Signature=s&sr"])
def test_urls_that_differ_in_a_parameter_outside_a_signature_are_cached_apart(server, name):
    server.answers = lambda request: (200, {"ETag": '"same"'}, request.query[-1].encode())
    listing = list_files([f"{server.url('get')}?{name}={n}" for n in "ab"], StorageOptions(cache_size="1MB"))
    assert [listing.read(np.array([row]))[0].to_pylist() for row in (0, 1, 0)] == [[b"a"], [b"b"], [b"a"]]


def read_both_ways(url, **options):
    """The file as a row and in ranges, which must agree."""
    listing = list_files(url, StorageOptions(options))
    (whole,), faults = listing.read(np.array([0]))
    assert not faults
    file = list_files(url, StorageOptions(options)).file(0)
    assert file.read(0, 1) + file.read(1) == whole.as_py()
    return whole.as_py()


@either_client
@pytest.mark.parametrize(
    "headers",
    [{"Content-Disposition": 'attachment; filename="é.x"'}, {"Last-Modified": "2024-01-02 03:04"}],
    ids=["disposition", "date"],
)
def test_odd_headers_do_not_matter(server, query, headers):
    make_tree(server.root, "file")
    server.headers = headers
    assert read_both_ways(server.url("file") + query) == b"file"


@either_client
def test_a_head_that_claims_an_empty_file_is_not_believed(server, query):
    make_tree(server.root, "file")
    server.answers = lambda request: (200, {}, b"") if request.method == "HEAD" else None
    assert read_both_ways(server.url("file") + query) == b"file"


@either_client
@pytest.mark.parametrize("name", ["a%2Bb", "a+b", "k%3Dv", "a%2Cb%40c", "a%20b"])
def test_a_path_and_the_user_agent_arrive_as_they_were_written(server, query, name):
    make_tree(server.root, [unquote(name)])
    read_both_ways(server.url() + name + query, user_agent="mine/1")
    sent = {(request.target, request.headers["user-agent"]) for request in server.requests}
    assert sent == {(f"/{name}{query}", "mine/1")}


@either_client
def test_authorization_follows_a_redirect_within_its_server(server, query):
    make_tree(server.root, "file")
    server.answers = lambda request: (302, {"Location": "file?v=2"}, b"") if request.name == "old" else None
    server.allows = lambda request: request.headers.get("authorization") == "Bearer t"
    assert read_both_ways(server.url("old") + query, headers={"Authorization": "Bearer t"}) == b"file"


@pytest.mark.parametrize("location", ["file:///data/f", "/loop"])
def test_a_redirect_to_a_disk_or_in_a_circle_is_refused(server, location):
    server.answers = lambda request: (302, {"Location": location}, b"")
    with pytest.raises(DataError, match="the server redirects"):
        open_file(server.url("loop"), StorageOptions())


def test_the_target_of_a_redirect_is_reused_until_it_expires(server):
    data = noise(server.root / "f", 4_000_000)
    with FaultyServer(server.root) as cdn:
        ticket = "1"
        server.answers = lambda request: (302, {"Location": f"{cdn.url('f')}?ticket={ticket}"}, b"")
        cdn.allows = lambda request: request.query == f"ticket={ticket}"
        file = open_file(server.url("f"), StorageOptions())
        for ticket in "12":
            server.requests.clear()
            assert [file.read(at, 9) for at in range(0, 3_000_000, 99_000)] == [
                data[at : at + 9] for at in range(0, 3_000_000, 99_000)
            ]
            assert len(server.requests) == (ticket == "2")


@either_client
@pytest.mark.parametrize("told", [{"Retry-After": "1"}, {"RateLimit": '"resolvers";r=0;t=1'}])
def test_a_server_that_asks_for_a_pause_gets_it(server, query, told):
    make_tree(server.root, "file")
    listing = list_files(server.url("file") + query, StorageOptions({"max_retries": 2}))
    until = time.monotonic() + 0.9
    server.answers = lambda request: (429, dict(told), b"") if time.monotonic() < until else None
    with pytest.warns(RuntimeWarning, match="pauses for 1 s"):
        assert listing.read(np.array([0]))[0].to_pylist() == [b"file"]


def test_a_pause_of_hours_is_refused_at_once(server):
    later = formatdate(time.time() + 7200, usegmt=True)
    server.answers = lambda request: (429, {"Retry-After": later}, b"")
    with pytest.raises(DataError, match="a pause of 120 minutes"):
        open_file(server.url("f"), StorageOptions())


@either_client
def test_a_proxy_gets_the_whole_url_and_its_own_login(server, query):
    with FaultyServer(server.root) as proxy:
        proxy.answers = lambda request: (200, {}, b"x")
        url, login = server.url("f") + query, proxy.url().replace("//", "//me:pw@")
        array, _ = list_files(url, StorageOptions({"proxy_url": login})).read(np.array([0]))
        (request,) = proxy.requests
    assert (array.to_pylist(), request.target, server.requests) == ([b"x"], url, [])
    assert request.headers["proxy-authorization"] == f"Basic {base64.b64encode(b'me:pw').decode()}"


@pytest.mark.parametrize("path", ["photos/", "photos/*.jpg"])
def test_http_cannot_list(server, path):
    with pytest.raises(ConfigError, match="cannot list"):
        list_files(server.url() + path, StorageOptions())


def test_without_obstore_the_error_names_the_extra(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore.store", None)
    with pytest.raises(ConfigError, match=r"stoker\[cloud\]"):
        open_file(server.url("f"), StorageOptions())


def test_the_interpreter_exits_cleanly_while_replies_arrive(server):
    make_tree(server.root, "f")
    server.delay = 0.005
    script = f"""
import threading, time, numpy
from stoker.storage import StorageOptions, list_files
listing = list_files({server.url("f")!r}, StorageOptions())
listing.read(numpy.zeros(2, int))
threading.Thread(target=listing.read, args=(numpy.zeros(9999, int),), daemon=True).start()
time.sleep(0.1)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")
