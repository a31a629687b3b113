"""Serves a folder on loopback, and waits before every answer as an object store does.

It shares the contenders' cores, so it does as little as it can: keep-alive, and `sendfile` for bodies.
"""

from __future__ import annotations

import contextlib
import os
import re
import socket
import socketserver
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks.harness.page_cache import files_in
from benchmarks.harness.process import ROOT
from benchmarks.harness.workload import Data

DELAY = 0.020
_FIXED = 'Accept-Ranges: bytes\r\nETag: "1"\r\nLast-Modified: Mon, 01 Jan 2024 00:00:00 GMT\r\n'
_RANGE = re.compile(rb"range: *bytes=(\d*)-(\d*)")


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads, request_queue_size = True, 1024
    files: dict[bytes, tuple[str, int]]


class _Connection(socketserver.BaseRequestHandler):
    server: _Server

    def handle(self) -> None:
        self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        request = b""
        with contextlib.suppress(ConnectionError):
            while received := self.request.recv(4096):
                if (request := request + received).endswith(b"\r\n\r\n"):
                    time.sleep(DELAY)
                    self._answer(*request.split(None, 2)[:2], _RANGE.search(request.lower()))
                    request = b""

    def _answer(self, method: bytes, name: bytes, asked: re.Match[bytes] | None) -> None:
        if name not in self.server.files:
            return self._head("404 Not Found", 0)
        file, size = self.server.files[name]
        start, stop, status, more = 0, size, "200 OK", ""
        if asked:
            first, last = asked.groups()
            start = int(first) if first else max(size - int(last), 0)
            stop = min(int(last) + 1, size) if first and last else size
            if start >= stop:
                return self._head("416 Range Not Satisfiable", 0, f"Content-Range: bytes */{size}\r\n")
            status, more = "206 Partial Content", f"Content-Range: bytes {start}-{stop - 1}/{size}\r\n"
        if method != b"GET" or not size:
            return self._head(status, stop - start, more)
        self._head(status, stop - start, more, socket.MSG_MORE)
        body = os.open(file, os.O_RDONLY)
        try:
            while start < stop:
                start += os.sendfile(self.request.fileno(), body, start, stop - start)
        finally:
            os.close(body)

    def _head(self, status: str, length: int, more: str = "", flags: int = 0) -> None:
        self.request.sendall(
            f"HTTP/1.1 {status}\r\nContent-Length: {length}\r\n{more}{_FIXED}\r\n".encode(), flags
        )


@contextlib.contextmanager
def serving(data: Data) -> Iterator[Data]:
    command = [sys.executable, "-m", __name__, str(data.path)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=ROOT) as server:
        try:
            yield replace(data, url=f"http://127.0.0.1:{int(server.stdout.readline())}")
        finally:
            server.kill()


def _serve(folder: Path) -> None:
    with _Server(("127.0.0.1", 0), _Connection) as server:
        server.files = {
            file.removeprefix(str(folder)).encode(): (file, os.path.getsize(file))
            for file in files_in(folder)
        }
        print(server.server_address[1], flush=True)
        server.serve_forever()


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
