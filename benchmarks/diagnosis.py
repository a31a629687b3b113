"""Checks `loader.report()` on pipelines whose limit is known: `python -m benchmarks.diagnosis [--runs 20]`.

For each it counts the runs in which the bottleneck is named correctly, compares `wait_fraction` with a
stopwatch, and follows the advice to see what that gains. It exits with 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import os
import re
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

import stoker
from benchmarks.workloads import slow_server
from stoker import image
from stoker.core.clock import timed
from stoker.reporting import Report
from stoker.runtime.stats import Stats

#: The most that `wait_fraction` may differ from a stopwatch, and that keeping the counts may cost.
MOST_DIFFERENCE, MOST_COST = 0.03, 0.01
_AUGMENT = (image.RandomResizedCrop(224), image.RandomHorizontalFlip(), image.Normalize())


@dataclass(frozen=True)
class Case:
    name: str
    bottleneck: str
    dataset: Callable[[], stoker.Dataset]
    batch_size: int
    #: The seconds of a training step.
    step: float = 0.0
    #: Words that the advice must hold, and the dataset of one who follows them.
    advice: str = ""
    advised: Callable[[], stoker.Dataset] | None = None


@dataclass(frozen=True)
class Timed:
    report: Report
    seconds: float
    waited: float


class _Rationed(slow_server._Connection):
    """Starts two answers at a time, slowly. Unlike latency, that cannot be hidden by reading ahead."""

    turns = threading.Semaphore(2)

    def _answer(self, method: bytes, name: bytes, asked: re.Match[bytes] | None) -> None:
        if method == b"GET":
            with self.turns:
                time.sleep(0.02 + self.server.files[name][1] / 3e6)
        super()._answer(method, name, asked)


@contextlib.contextmanager
def slow_store(folder: Path) -> Iterator[str]:
    with slow_server._Server(("127.0.0.1", 0), _Rationed) as server:
        files = [file for file in folder.rglob("*") if file.is_file()]
        server.files = {f"/{f.relative_to(folder)}".encode(): (str(f), f.stat().st_size) for f in files}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


def write_data(folder: Path, photos: int) -> None:
    """JPEGs of a photograph's size and grain, and numbers in Parquet files that are dear to decompress."""
    rng = np.random.default_rng(0)
    (folder / "photos").mkdir()
    pictures = []
    for _ in range(8):
        blots = Image.fromarray(rng.integers(30, 225, (24, 32, 3), np.uint8)).resize((640, 480))
        grainy = np.asarray(blots) + rng.integers(-12, 12, (480, 640, 3))
        Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).save(out := io.BytesIO(), "JPEG", quality=90)
        pictures.append(out.getvalue())
    for number in range(photos):
        (folder / "photos" / f"{number:04}.jpg").write_bytes(pictures[number % len(pictures)])
    (folder / "table").mkdir()
    values = pa.FixedSizeListArray.from_arrays(rng.integers(0, 1000, 2000 * 64).astype(np.float64) / 7, 64)
    first = folder / "table" / "00.parquet"
    pq.write_table(
        pa.table({"x": values}), first, compression="brotli", compression_level=1, use_dictionary=False
    )
    for number in range(1, max(photos // 12, 8)):
        first.with_stem(f"{number:02}").write_bytes(first.read_bytes())


def count_divisors(row: dict) -> dict:
    return {"divisors": sum((row["n"] + 20_000) % other == 0 for other in range(1, 20_000))}


def cases(folder: Path, url: str) -> list[Case]:
    names = sorted(os.listdir(folder / "photos"))
    photos = partial(stoker.read_images, folder / "photos")
    fetched = partial(stoker.read_images, [f"{url}/photos/{name}" for name in names[: len(names) // 3]])
    tables = partial(
        stoker.read_parquet, [f"{url}/table/{name}" for name in sorted(os.listdir(folder / "table"))[:8]]
    )
    numbers = partial(stoker.from_table, {"n": np.arange(len(names) // 2)})
    cache = partial(tempfile.mkdtemp, dir=folder)
    return [
        Case(
            "files from a slow store",
            "storage",
            lambda: fetched().map_image(*_AUGMENT),
            8,
            advice="cache_dir",
            advised=lambda: fetched(cache_dir=cache()).map_image(*_AUGMENT),
        ),
        Case(
            "JPEGs",
            "decode",
            lambda: photos().map_image(*_AUGMENT),
            16,
            advice=".map_image(image.Resize(256)).cache() before it",
            advised=lambda: photos().map_image(image.Resize(256)).cache(cache()).map_image(*_AUGMENT),
        ),
        Case(
            "a Python function",
            "transform",
            lambda: numbers().map(count_divisors),
            16,
            advice="put .cache() after it",
            advised=lambda: numbers().map(count_divisors).cache(cache()),
        ),
        Case(
            "a slow training step",
            "training",
            lambda: photos().take(24).map_image(*_AUGMENT),
            2,
            0.1,
        ),
        Case(
            "Parquet from a slow store",
            "storage",
            tables,
            500,
            advice="cache_dir",
            advised=lambda: tables(cache_dir=cache()),
        ),
        Case("compressed Parquet", "decode", partial(stoker.read_parquet, folder / "table"), 2000),
    ]


def epochs(dataset: stoker.Dataset, case: Case, count: int, **options: object) -> list[Timed]:
    """With a stopwatch around `next`."""
    clock, results = time.perf_counter, []
    with stoker.Loader(dataset, case.batch_size, shuffle=True, output="numpy", **options) as loader:
        for _ in range(count):
            batches, waited, started = iter(loader), 0.0, clock()
            while True:
                asked = clock()
                batch = next(batches, None)
                waited += clock() - asked
                if batch is None:
                    break
                if case.step:
                    time.sleep(case.step)
            seconds = clock() - started
            results.append(Timed(loader.report(), seconds, waited))
    return results


def seconds_an_event() -> float:
    """The CPU time that it takes to time a step and count it, where each is a task of its own: the most."""
    stats, count, before = Stats(), 20_000, time.thread_time()
    for _ in range(count):
        with timed(timings := [], "step", "storage", 1):
            pass
        stats.add(timings)
    return (time.thread_time() - before) / count


def check(case: Case, runs: int, event: float) -> bool:
    results = [epochs(case.dataset(), case, 1)[0] for _ in range(runs)]
    right = sum(one.report.bottleneck == case.bottleneck for one in results)
    difference = max(abs(one.report.wait_fraction - one.waited / one.seconds) for one in results)
    events = [len(one.report._timeline.events) + len(one.report._timeline.waits) for one in results]
    cost = statistics.median(events) * event / statistics.median(one.seconds for one in results)
    line = (
        f"{case.name:<27} {case.bottleneck:<10} {right:>2} of {runs:<2} {100 * difference:>9.2f} {cost:>6.2%}"
    )
    passed = right == runs and difference <= MOST_DIFFERENCE and cost < MOST_COST
    if case.advised:
        expected = statistics.median(one.report.expected_gain or 1 for one in results)
        # After two epochs workers have started, and caches and buffers are full.
        plain, advised = (epochs(dataset(), case, 6)[2:] for dataset in (case.dataset, case.advised))
        gain = sum(one.seconds for one in plain) / sum(one.seconds for one in advised)
        line += f" {expected:>8.1f}x {gain:>8.1f}x"
        passed &= gain > 1.2 and all(case.advice in one.report.advice for one in results)
    print(line if passed else f"{line}  MISSED", flush=True)
    for one in results:
        if one.report.bottleneck != case.bottleneck or case.advice not in one.report.advice:
            print(one.report)
            break
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--only", default="", help="Run the pipelines whose names hold this text.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        os.environ["STOKER_CACHE_DIR"] = str(folder / "cache")
        write_data(folder, 288)
        url, event = stack.enter_context(slow_store(folder)), seconds_an_event()
        print(f"{'pipeline':<27} limit         named stopwatch   cost  expected    gained")
        passed = [
            check(case, arguments.runs, event) for case in cases(folder, url) if arguments.only in case.name
        ]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
