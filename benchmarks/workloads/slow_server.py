"""Serves a folder on loopback, and waits before every answer as an object store does.

It shares the contenders' cores, so it does as little as it can: keep-alive, and `sendfile` for bodies.
"""

from __future__ import annotations

import contextlib
import os
import re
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
_RANGE = re.compile(rb"range: *bytes=(\d*)-(\d*)", re.IGNORECASE)


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads, request_queue_size = True, 1024
    files: dict[bytes, tuple[str, int]]


class _Connection(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True
    server: _Server

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):
            while request := self.rfile.readline():
                headers = b"".join(iter(lambda: self.rfile.readline().rstrip(b"\r\n"), b""))
                time.sleep(DELAY)
                self._answer(*request.split()[:2], _RANGE.search(headers))

    def _answer(self, method: bytes, name: bytes, asked: re.Match[bytes] | None) -> None:
        if name not in self.server.files:
            return self._head("404 Not Found", 0)
        file, size = self.server.files[name]
        start, stop = 0, size
        if not asked:
            self._head("200 OK", size)
        else:
            first, last = asked.groups()
            start = int(first) if first else max(size - int(last), 0)
            stop = min(int(last) + 1, size) if first and last else size
            if start >= stop:
                return self._head("416 Range Not Satisfiable", 0, f"Content-Range: bytes */{size}")
            self._head("206 Partial Content", stop - start, f"Content-Range: bytes {start}-{stop - 1}/{size}")
        if method == b"GET":
            with open(file, "rb", buffering=0) as body:
                while start < stop:
                    start += os.sendfile(self.request.fileno(), body.fileno(), start, stop - start)

    def _head(self, status: str, length: int, *more: str) -> None:
        fixed = ("Accept-Ranges: bytes", 'ETag: "1"', "Last-Modified: Mon, 01 Jan 2024 00:00:00 GMT")
        lines = (f"HTTP/1.1 {status}", f"Content-Length: {length}", *fixed, *more, "", "")
        self.request.sendall("\r\n".join(lines).encode())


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
