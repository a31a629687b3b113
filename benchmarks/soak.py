"""python -m benchmarks.soak: many epochs over mixed sources, while things go wrong.

Loops are broken off and resumed under other batch sizes, workers are killed, and reads fail. Each epoch must
still give exactly its planned rows with the right contents, and the process must not grow. Then training
and validation loaders take turns, and their workers start again and again beside other loaders at work.
"""

from __future__ import annotations

import argparse
import contextlib
import faulthandler
import gc
import io
import json
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

import stoker
from stoker import image

ROWS = 400
#: Rows whose number leaves these remainders are dropped by a function, or raise in it.
PERIOD, DROPPED, BROKEN = 97, 5, 11
HANG_SECONDS = 120
STEP_SECONDS = 0.03
MOST_GROWTH = 64 << 20
OPTIONS = {"shuffle": True, "shuffle_window": 300, "on_error": "skip", "output": "numpy", "memory": "32MiB"}


def level(number: int) -> int:
    return number % 251


def png(number: int) -> bytes:
    file = io.BytesIO()
    Image.new("RGB", (40, 30), (level(number),) * 3).save(file, "PNG")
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
    if not np.array_equal(batch["level"], level(batch["x"])):
        raise SystemExit(f"Wrong rows: {batch}")
    return batch["x"].tolist()


def troubled_epoch(loader: stoker.Loader, epoch: int, chance: random.Random, events: Counter[str]):
    """The epoch's rows, and the loader that finished it."""
    seen: Counter[int] = Counter()
    loader.set_epoch(epoch)
    killed = False
    while True:
        for batch in loader:
            seen.update(checked(batch))
            # One death a loop: a row that is there at two would rightly be skipped.
            if (
                not killed
                and chance.random() < 0.02
                and (workers := psutil.Process().children(recursive=True))
            ):
                with contextlib.suppress(psutil.NoSuchProcess):
                    chance.choice(workers).kill()
                killed = True
                events["killed workers"] += 1
            if chance.random() < 0.02:
                break
        else:
            return seen, loader
        events["breaks"] += 1
        state = json.loads(json.dumps(loader.state_dict()))
        if chance.random() < 0.5:
            loader = stoker.Loader(loader.dataset, chance.randint(16, 64), **OPTIONS)
            events["new loaders"] += 1
        loader.load_state_dict(state)
        loader.set_epoch(epoch)


def held() -> dict[str, int]:
    gc.collect()
    me = psutil.Process()
    ours = sum(thread.name.startswith("stoker") for thread in threading.enumerate())
    return {"threads": ours, "processes": len(me.children(recursive=True)), "descriptors": me.num_fds()}


def soak(data: stoker.Dataset, epochs: int, seed: int, events: Counter[str]) -> list[int]:
    """Returns the process's memory after each epoch."""
    chance, sizes = random.Random(seed), []
    loader = stoker.Loader(data, 32, **OPTIONS)
    with stoker.Loader(data, 500, executor="threads", **OPTIONS) as calm:
        for epoch in range(epochs):
            faulthandler.dump_traceback_later(HANG_SECONDS, exit=True, file=sys.__stderr__)
            planned = Counter(row for batch in calm for row in checked(batch))
            seen, loader = troubled_epoch(loader, epoch, chance, events)
            if seen != planned:
                raise SystemExit(f"Epoch {epoch} lost {planned - seen} and added {seen - planned}.")
            events["rows"] += seen.total()
            sizes.append(psutil.Process().memory_info().rss)
    faulthandler.cancel_dump_traceback_later()
    return sizes


class Shifted:
    """A step whose result the script changes before each loop. It uses NumPy, so each loop forks anew."""

    shift = 0

    def __call__(self, row: dict) -> dict:
        forked = int(hasattr(sys, "is_the_soak"))
        return {"x": row["x"], "level": np.add(row["level"], self.shift), "forked": forked}


def multiply(row: dict) -> dict:
    """Keeps OpenBLAS's threads at work, which a fork must not interrupt."""
    ones = np.ones((200, 200))
    return {**row, "level": int((ones @ ones).mean()) * row["level"] // 200}


@contextlib.contextmanager
def busy_loaders(data: stoker.Dataset, local: stoker.Dataset, events: Counter[str]) -> Iterator[None]:
    """Loops on other threads: one on Stoker's own threads, one with a function on them, one with workers."""
    stop = threading.Event()

    def loop(dataset: stoker.Dataset, **options: object) -> None:
        with stoker.Loader(dataset, 16, **OPTIONS, **options) as loader:
            while not stop.is_set():
                for batch in loader:
                    events["rows beside them"] += len(checked(batch))
                    # Without a training step, these loops would keep the GIL from the one under test.
                    if stop.wait(STEP_SECONDS):
                        return

    with ThreadPoolExecutor() as pool:
        loops = [
            pool.submit(loop, local),
            pool.submit(loop, local.map(multiply), executor="threads", num_workers=1),
            pool.submit(loop, data),
        ]
        try:
            yield
        finally:
            stop.set()
        for each in loops:
            each.result()


def alternate(local: stoker.Dataset, remote: stoker.Dataset, starts: int, events: Counter[str]) -> list[int]:
    """Runs `starts` loops, of four loaders in turn. Returns the process's memory after each."""
    step, sizes = Shifted(), []
    parts = [part for data in (local, remote) for part in data.take(range(16)).split(0.75, 0.25)]
    expected = [sorted(row["x"] for row in part) for part in parts]
    with contextlib.ExitStack() as stack:
        options = {**OPTIONS, "on_error": "raise"}
        loaders = [stack.enter_context(stoker.Loader(part.map(step), 2, **options)) for part in parts]
        for start in range(starts):
            faulthandler.dump_traceback_later(HANG_SECONDS, exit=True, file=sys.__stderr__)
            step.shift, seen, forked = start, [], True
            for batch in loaders[start % len(loaders)]:
                seen += checked({**batch, "level": batch["level"] - start})
                forked &= batch["forked"].all()
            if sorted(seen) != expected[start % len(loaders)]:
                raise SystemExit(f"Start {start} gave the rows {sorted(seen)}.")
            events["starts of workers"] += 1
            events["of them in fresh interpreters"] += int(not forked)
            sizes.append(psutil.Process().memory_info().rss)
    return sizes


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--starts", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    Flaky.events = events = Counter[str]()
    Flaky.failed_last = set()
    with tempfile.TemporaryDirectory() as scratch, Server(("127.0.0.1", 0), Flaky) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        parts = sources(Path(scratch), f"http://127.0.0.1:{server.server_port}")
        data = stoker.mix(parts, [4, 3, 2, 1])
        # The first epochs load libraries, which keep descriptors of their own.
        soak(data, 1, options.seed, Counter())
        time.sleep(2)
        before, sizes = held(), soak(data, options.epochs, options.seed, events)
        sys.is_the_soak = True
        with busy_loaders(data, parts[0], events):
            later_sizes = alternate(parts[0], parts[-1], options.starts, events)
        faulthandler.cancel_dump_traceback_later()
        time.sleep(2)
        after = held()
        server.shutdown()
    growth = max(each[-1] - each[len(each) // 4] for each in (sizes, later_sizes))
    print(f"{options.epochs} epochs: " + ", ".join(f"{count:,} {name}" for name, count in events.items()))
    print(f"Memory grew by {growth / 1e6:.1f} MB after the first quarter. Left over: {after}, from {before}.")
    if growth > MOST_GROWTH or any(after[name] > before[name] for name in before):
        raise SystemExit("Something leaks.")
    print("No wrong or lost row, no hang and no leak.")


if __name__ == "__main__":
    main()
