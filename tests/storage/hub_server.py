"""A Hub on loopback. It answers the requests of the Hub's API that reading a dataset takes."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

import pytest

PAGE = 3
#: As on the Hub, a larger file is in LFS, and is served by another host under a signed URL.
LARGEST_IN_GIT = 400


class Server(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self, answer):
        super().__init__(("127.0.0.1", 0), Handler)
        self.answer, self.requests = answer, []
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *_):
        """Clients close connections whose replies they do not need."""


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        self.server.requests.append((self.path, self.headers.get("Authorization")))
        status, headers, body = self.server.answer(
            urlsplit(self.path + ("?" + sent if sent else "")), self.headers
        )
        if not isinstance(body, bytes):
            headers, body = {**headers, "Content-Type": "application/json"}, json.dumps(body).encode()
        elif status == 200 and (span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            part = body[int(span[1]) : int(span[2]) + 1]
            shown = f"bytes {span[1]}-{int(span[1]) + len(part) - 1}/{len(body)}"
            status, headers, body = 206 if part else 416, {**headers, "Content-Range": shown}, part
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


def error(status, code):
    return status, {"X-Error-Code": code}, {"error": code}


class Hub:
    """It has one dataset, "org/name-1.0"."""

    path = "hf://datasets/org/name-1.0"

    def __init__(self):
        self.commits, self.revisions, self.blobs = {}, {}, {}
        #: If it is set, the dataset is private.
        self.token = None
        #: Replies that the next requests get, whatever they ask for.
        self.failures = []
        self.api, self.cdn = Server(self._answer), Server(lambda url, _: (200, {}, self.blobs[url.path[1:]]))

    def commit(self, files, revision="main"):
        """`files` is a folder, or the bytes of each path."""
        if not isinstance(files, dict):
            files = {
                str(one.relative_to(files)): one.read_bytes() for one in files.rglob("*") if one.is_file()
            }
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.commits[commit] = files
        self.revisions |= {revision: commit, commit: commit}
        return commit

    def _answer(self, url, headers):
        if self.failures:
            return self.failures.pop(0)
        match = re.fullmatch(
            r"(?:/api)?/datasets/org/name-1\.0/(revision|tree|paths-info|resolve)/([^/]+)/?(.*)", url.path
        )
        if not match or (self.token and headers.get("Authorization") != f"Bearer {self.token}"):
            return error(401, "RepoNotFound")
        if not (commit := self.revisions.get(unquote(match[2]))):
            return error(404, "RevisionNotFound")
        files, path = self.commits[commit], unquote(match[3])
        if match[1] == "revision":
            return 200, {}, {"id": "org/name-1.0", "sha": commit}
        if match[1] == "paths-info":
            asked = [name for name in parse_qs(url.query)["paths"] if name in files]
            return (
                200,
                {},
                [{"type": "file", "path": n, "size": len(files[n]), "oid": "0" * 40} for n in asked],
            )
        if match[1] == "tree":
            return self._tree(url, files, path)
        if path not in files:
            return error(404, "EntryNotFound")
        digest, told = hashlib.sha256(files[path]).hexdigest(), {"X-Repo-Commit": commit}
        if len(files[path]) <= LARGEST_IN_GIT:
            return 200, {**told, "ETag": f'"{digest[:40]}"'}, files[path]
        self.blobs[digest] = files[path]
        told |= {"X-Linked-Etag": f'"{digest}"', "X-Linked-Size": len(files[path])}
        return 302, {**told, "Location": f"{self.cdn.url}/{digest}?Expires=9&Signature=s&Key-Pair-Id=k"}, b""

    def _tree(self, url, files, folder):
        query, prefix = parse_qs(url.query), f"{folder}/" if folder else ""
        entries = {}
        for name in sorted(name for name in files if name.startswith(prefix)):
            for end in (found.start() for found in re.finditer("/", name) if found.start() > len(prefix)):
                entries[name[:end]] = {"type": "directory", "size": 0}
            entries[name] = {"type": "file", "size": len(files[name])}
        if not entries:
            return error(404, "EntryNotFound")
        deep = query.get("recursive", [""])[0].lower() in ("true", "1")
        listed = [
            {**e, "path": n, "oid": "0" * 40}
            for n, e in entries.items()
            if deep or "/" not in n[len(prefix) :]
        ]
        at = int(query.get("cursor", [0])[0]) + PAGE
        following = f'<{self.api.url}{url.path}?recursive={quote(str(deep))}&cursor={at}>; rel="next"'
        return 200, {"Link": following} if at < len(listed) else {}, listed[at - PAGE : at]


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    constants = pytest.importorskip("huggingface_hub.constants")
    hub, home = Hub(), tmp_path_factory.mktemp("hf")
    monkeypatch.setenv("HF_ENDPOINT", hub.api.url)
    monkeypatch.setenv("HF_HOME", str(home))
    monkeypatch.delenv("HF_TOKEN", raising=False)
    # The library has read these from the environment already.
    monkeypatch.setattr(constants, "ENDPOINT", hub.api.url)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(home / "token"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    yield hub
    for server in (hub.api, hub.cdn):
        server.shutdown()
        server.server_close()
