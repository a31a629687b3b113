"""python -m benchmarks.soak: many epochs of many kinds, while things go wrong.

Loops are broken off and resumed under other batch sizes and numbers of ranks, workers are killed, and reads
fail. Each epoch must still give exactly its rows with the right contents, and the process must not grow.
"""

from __future__ import annotations

import argparse
import faulthandler
import gc
import re
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import psutil

import stoker
from benchmarks.soak import forks, mixed, ranks
from benchmarks.soak.jobs import batching_jobs, stream_jobs
from benchmarks.soak.sources import flaky_server, sources
from benchmarks.soak.trouble import require

MOST_GROWTH = 64 << 20
#: Workers that have been told to end are gone by then.
SETTLING_SECONDS = 2


def held() -> dict[str, int]:
    gc.collect()
    time.sleep(SETTLING_SECONDS)
    me = psutil.Process()
    ours = sum(thread.name.startswith("stoker") for thread in threading.enumerate())
    return {"threads": ours, "processes": len(me.children(recursive=True)), "descriptors": me.num_fds()}


def timed(name: str, part: Callable[..., list[int]], *arguments: object) -> list[int]:
    started, sizes = time.perf_counter(), part(*arguments)
    print(f"{name}: right, in {time.perf_counter() - started:.0f} s.", flush=True)
    return sizes


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=100, help="of a mix of local and remote sources")
    parser.add_argument("--rounds", type=int, default=6, help="of each batching and stream, on 1 to 3 ranks")
    parser.add_argument("--starts", type=int, default=1000, help="of workers, beside other loaders at work")
    parser.add_argument("--only", default="", help="Run the batchings and streams whose names match this.")
    parser.add_argument("--seed", type=int, default=0)
    options, events = parser.parse_args(arguments), Counter[str]()
    with tempfile.TemporaryDirectory() as scratch, flaky_server(events) as url:
        parts = sources(Path(scratch), url)
        data = stoker.mix(parts, mixed.WEIGHTS)
        jobs = [*batching_jobs(Path(scratch)), *stream_jobs(Path(scratch), url)]
        jobs = [job for job in jobs if re.search(options.only, job.name)]
        # The first epochs load libraries, which keep descriptors of their own.
        mixed.run(data, 1, options.seed, Counter())
        before = held()
        sizes = [timed("The mix", mixed.run, data, options.epochs, options.seed, events)]
        sizes.append(timed("Batchings and streams", ranks.run, jobs, options.rounds, options.seed, events))
        with forks.busy_loaders(data, parts[0], events):
            sizes.append(timed("Starts", forks.alternate, parts[0], parts[-1], options.starts, events))
        faulthandler.cancel_dump_traceback_later()
        after = held()
    growth = max((each[-1] - each[len(each) // 4] for each in sizes if each), default=0)
    print(f"{options.epochs} epochs: " + ", ".join(f"{count:,} {name}" for name, count in events.items()))
    print(f"Memory grew by {growth / 1e6:.1f} MB after the first quarter. Left over: {after}, from {before}.")
    require(growth <= MOST_GROWTH and all(after[name] <= before[name] for name in before), "Something leaks.")
    print("No wrong or lost row, no hang and no leak.")


if __name__ == "__main__":
    main()
