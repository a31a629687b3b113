"""An HTTP server on loopback that serves a folder, counts what it sends and fails on demand.

with FaultyServer(folder, delay=0.02) as server:
    server.fail("a.jpg", "reset", "503")   # the next two requests for it
    read(server.url("a.jpg"))
"""

import contextlib
import os
import re
import socket
import socketserver
import struct
import threading
import time
from collections import defaultdict, deque
from dataclasses import dataclass
from email.utils import formatdate
from pathlib import Path
from urllib.parse import quote, unquote

import pytest


@dataclass(frozen=True)
class Request:
    method: str
    name: str
    query: str
    headers: dict
    #: The path and the query, exactly as they were sent.
    target: str
    body: bytes


class FaultyServer(socketserver.ThreadingTCPServer):
    """A fault is a status code, "reset", "short" (half a body), "stall" (no reply) or "stall-body"."""

    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, root, delay=0.0):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.root = Path(root)
        self.delay = delay
        self.ranges = self.etags = self.dates = self.lengths = self.heads = True
        #: Given a Request, says whether it may pass.
        self.allows = lambda request: True
        #: Given a Request, returns a status, headers and a body, or "reset", or None to serve the file.
        self.answers = lambda request: None
        #: Added to every reply with a file.
        self.headers = {}
        self.requests = []
        self.sent = 0
        self.most_at_once = self.at_once = 0
        self.faults = defaultdict(deque)
        self.lock = threading.Lock()
        self.closing = threading.Event()

    def url(self, name=""):
        return f"http://127.0.0.1:{self.server_address[1]}/{quote(str(name), safe='/{}=')}"

    def fail(self, name, *faults):
        """Spoils the next GET requests for `name`, one for each fault."""
        self.faults[name].extend(faults)

    def take_count(self):
        """The bytes of bodies sent since the last call."""
        with self.lock:
            sent, self.sent = self.sent, 0
        return sent

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *details):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Connection(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError):
            while (request := self._request()) and self._answer(request):
                pass

    def _request(self):
        line = self.rfile.readline().decode()
        if not line:
            return None
        method, target, _ = line.split()
        headers = {}
        while header := self.rfile.readline().decode().strip():
            name, _, value = header.partition(":")
            headers[name.lower()] = value.strip()
        body = self.rfile.read(int(headers.get("content-length", 0)))
        path, _, query = target.partition("?")
        return Request(method, unquote(path[1:]), query, headers, target, body)

    def _answer(self, request):
        """Whether the connection stays open."""
        server = self.server
        with server.lock:
            server.requests.append(request)
            server.at_once += 1
            server.most_at_once = max(server.most_at_once, server.at_once)
            faults = server.faults[request.name]
            fault = faults.popleft() if faults and request.method == "GET" else None
        time.sleep(server.delay)
        with server.lock:
            server.at_once -= 1

        answer = None if fault else server.answers(request)
        if "reset" in (fault, answer):
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            os.close(self.connection.detach())
            return False
        if fault == "stall":
            server.closing.wait()
            return False
        answer = (int(fault), {}, b"") if str(fault).isdigit() else answer
        status, headers, body = answer or self._reply(request)
        if server.lengths:
            headers.setdefault("Content-Length", len(body))
        else:
            headers.pop("Content-Length", None)
            headers["Transfer-Encoding"] = "chunked"
        if request.method == "HEAD":
            body = b""
        if fault in ("short", "stall-body"):
            body = body[: len(body) // 2]
        with server.lock:
            server.sent += len(body)
        if not server.lengths and request.method == "GET" and status != 304:
            body = (b"%x\r\n%s\r\n" % (len(body), body) if body else b"") + (b"" if fault else b"0\r\n\r\n")
        head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self.wfile.write(f"HTTP/1.1 {status} Status\r\n{head}\r\n".encode() + body)
        if fault == "stall-body":
            server.closing.wait()
        return fault not in ("short", "stall-body")

    def _reply(self, request):
        server, path = self.server, self.server.root / request.name
        if not server.allows(request) or (request.method == "HEAD" and not server.heads):
            return 403, {}, b""
        if not path.is_file():
            return 404, {}, b""
        found = path.stat()
        headers, size = {}, found.st_size
        if server.etags:
            headers["ETag"] = f'"{found.st_mtime_ns:x}-{size:x}"'
        if server.dates:
            headers["Last-Modified"] = formatdate(found.st_mtime, usegmt=True)
        headers.update(server.headers)
        if request.headers.get("if-none-match", "") == headers.get("ETag"):
            return 304, headers, b""
        if request.method == "HEAD":
            return 200, {**headers, "Content-Length": size}, b""
        status, start, stop = 200, 0, size
        if server.ranges and (asked := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("range", ""))):
            status, start, stop = 206, int(asked[1]), min(int(asked[2] or size) + 1, size)
            if start >= size:
                return 416, {"Content-Range": f"bytes */{size}"}, b""
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        with open(path, "rb") as file:
            file.seek(start)
            return status, headers, file.read(stop - start)


@pytest.fixture
def server(tmp_path):
    """Serves the empty folder `server.root`."""
    root = tmp_path / "served"
    root.mkdir()
    with FaultyServer(root) as running:
        yield running
