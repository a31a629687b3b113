"""Local and remote data in which each row's contents follow from its number, `x`."""

from __future__ import annotations

import contextlib
import io
import random
import threading
from collections import Counter
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

import stoker
from benchmarks.soak.trouble import require
from stoker import image

ROWS = 400
#: Rows whose number leaves these remainders are dropped by a function, or raise in it.
PERIOD, DROPPED, BROKEN = 97, 5, 11


def level(number: int) -> int:
    return number % 251


def png(number: int, size: tuple[int, int] = (40, 30)) -> bytes:
    file = io.BytesIO()
    Image.new("RGB", size, (level(number),) * 3).save(file, "PNG")
    return file.getvalue()


class Flaky(BaseHTTPRequestHandler):
    """Serves /NUMBER.png. Now and then a request fails, but never twice running for one file."""

    protocol_version = "HTTP/1.1"
    events: Counter[str]
    chance = random.Random(0)
    failed_last: set[str]

    def do_GET(self) -> None:
        fault = self.chance.choices([None, "503", "short body", "no reply"], [97, 1, 1, 1])[0]
        if self.path in self.failed_last:
            fault = None
        (self.failed_last.add if fault else self.failed_last.discard)(self.path)
        self.events["failed reads"] += bool(fault)
        self.close_connection = bool(fault)
        if fault != "no reply":
            body = png(int(Path(self.path).stem))
            head = f"HTTP/1.1 {503 if fault == '503' else 200} -\r\nContent-Length: {len(body)}\r\n\r\n"
            self.wfile.write(head.encode() + (body[:20] if fault == "short body" else body))


class Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def handle_error(self, *arguments: object) -> None:
        """A closed loader drops its connections."""


@contextlib.contextmanager
def flaky_server(events: Counter[str]) -> Iterator[str]:
    Flaky.events, Flaky.failed_last = events, set()
    with Server(("127.0.0.1", 0), Flaky) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def survives(number: int) -> bool:
    """Tells whether `judge` lets a row through."""
    return number % PERIOD not in (DROPPED, BROKEN)


def judge(row: dict) -> dict | None:
    if row["x"] % PERIOD == BROKEN:
        raise ValueError("a bad row")
    return None if row["x"] % PERIOD == DROPPED else {"x": row["x"], "level": level(row["x"])}


def sources(folder: Path, url: str) -> list[stoker.Dataset]:
    """The first is local and the last remote. Each row has its own x, and a level that follows from it."""
    numbers = iter(np.arange(4 * ROWS).reshape(4, ROWS))
    x = next(numbers)
    pq.write_table(pa.table({"x": x, "level": level(x)}), folder / "a.parquet", row_group_size=23)
    (folder / "b.csv").write_text("x\n" + "".join(f"{number}\n" for number in next(numbers)))
    x = next(numbers)
    packed = stoker.from_table({"x": x, "image": [png(number) for number in x]})
    stoker.pack(packed, folder / "shards", shard_size="100KiB", progress=False)
    remote = stoker.from_table({"x": next(numbers)}).load_files("image", url + "/{x}.png")
    pictures = [
        part.map_image(image.RandomResizedCrop(16)).map(
            lambda r: {"x": r["x"], "level": int(r["image"].max())}
        )
        for part in (stoker.read(folder / "shards"), remote)
    ]
    return [stoker.read(folder / "a.parquet"), stoker.read(folder / "b.csv").map(judge), *pictures]


def checked(batch: dict) -> list[int]:
    require(np.array_equal(batch["level"], level(batch["x"])), f"Wrong rows: {batch}")
    return batch["x"].tolist()
