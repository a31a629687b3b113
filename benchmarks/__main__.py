"""Runs benchmarks, prints their figures and saves them."""

from __future__ import annotations

import argparse
import json
import os
import signal
import sys
import time
from dataclasses import asdict, replace
from pathlib import Path

from benchmarks.catalogue import BENCHMARKS
from benchmarks.harness import commits, machine
from benchmarks.harness.process import Failure
from benchmarks.harness.race import race
from benchmarks.harness.workload import WORK, Settings, Study, Unavailable, Workload
from benchmarks.report import tables


def _existing(text: str) -> Path:
    if not Path(text).exists():
        raise argparse.ArgumentTypeError(f"{text} does not exist")
    return Path(text).resolve()


def _commit(text: str) -> str:
    if (commit := commits.resolve(text)) is None:
        raise argparse.ArgumentTypeError(f"this repository has no commit {text}")
    return commit


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "names",
        nargs="*",
        help=f"by default all. Any of: {', '.join(BENCHMARKS)}",
    )
    add("--photos", type=_existing, help="a folder of JPEG photos (default: generated stand-ins)")
    add(
        "--coco",
        type=_existing,
        help="a folder with COCO's annotations/ and train2017/ (default: the photos)",
    )
    add("--molecules", type=_existing, help="MoleculeNet's HIV.csv (default: generated stand-ins)")
    add("--videos", type=_existing, help="a folder of MP4 videos (default: generated stand-ins)")
    add("--speech", type=_existing, help="a folder of FLAC files at 16 kHz (default: generated stand-ins)")
    add("--work", type=Path, default=WORK, help="keeps data and results (default: %(default)s)")
    add("--cores", type=int, help="use only this many cores")
    add("--runs", type=int, default=5, help="timed runs of each contender (default: 5)")
    add("--seconds", type=float, default=2.0, help="the length of a peer's run (default: 2)")
    add("--scale", type=float, default=1.0, help="multiplies the rows of all data")
    add("--quick", action="store_true", help="only see that it runs: little data, one short run")
    add("--only", action="append", metavar="NAME", help="run only contenders whose name starts so")
    add("--against", type=_commit, metavar="COMMIT", help="race Stoker against that commit's, without peers")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in BENCHMARKS]:
        parser.error(f"there is no benchmark {unknown[0]!r}. Choose from: {', '.join(BENCHMARKS)}")
    if min(arguments.runs, arguments.seconds, arguments.scale) <= 0 or (arguments.cores or 1) < 1:
        parser.error("--cores, --runs, --seconds and --scale must be positive")
    if arguments.quick:
        arguments.scale, arguments.runs, arguments.seconds = 0.05, 1, 0.5
    return arguments


def _pin(cores: int | None) -> int:
    """Every process started from here inherits the same cores."""
    if not hasattr(os, "sched_setaffinity"):
        return os.cpu_count() or 1
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    return len(os.sched_getaffinity(0))


def _measure(benchmark: Workload | Study, settings: Settings) -> tables.Result:
    try:
        if isinstance(benchmark, Study):
            return {"figures": [asdict(figure) for figure in benchmark.measure(settings)]}
        return race(benchmark, settings)
    except Unavailable as reason:
        return {"skipped": str(reason)}
    except Failure as error:
        return {"failed": str(error)}


def _show(result: tables.Result) -> list[str]:
    """Prints a result, and returns what failed in it."""
    if "skipped" in result:
        print(f"  not run: {result['skipped']}")
    if "figures" in result:
        print(tables.aligned(tables.figures(result)))
    if "contenders" in result:
        print(f"  {result['data']}\n{tables.aligned(tables.contenders(result, cpu=True))}")
        print(tables.aligned(tables.targets([result])))
    failures = [one for one in (result, *result.get("contenders", ())) if one.get("failed")]
    for one in failures:
        print(f"  {one['name']} FAILED: {one['failed']}")
    return [result["name"]] if failures else []


def main() -> int:
    given = _arguments()
    # As with Ctrl-C, unwinding ends the stopped contenders and the server.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    cores = _pin(given.cores)
    settings = Settings(
        given.work.resolve(), cores, given.photos, given.molecules, given.scale, given.runs, given.seconds
    )
    settings = replace(settings, coco=given.coco, videos=given.videos, speech=given.speech)
    by_method = (
        given.scale == 1 and given.runs >= 3 and given.seconds >= 2 and not (given.only or given.against)
    )
    folder = settings.work / ("results" if by_method else "trials")
    folder.mkdir(parents=True, exist_ok=True)
    names = given.names or list(BENCHMARKS)
    where, failed = machine.describe(cores), []
    print(where)
    for name in names:
        benchmark, started = BENCHMARKS[name], time.monotonic()
        if given.only and isinstance(benchmark, Workload):
            chosen = (one for one in benchmark.contenders if one.name.startswith(tuple(given.only)))
            if not (benchmark := replace(benchmark, contenders=tuple(chosen))).contenders:
                continue
        if given.against:
            if not isinstance(benchmark, Workload):
                continue
            benchmark = commits.against(benchmark, given.against)
        print(f"\n{name}: {benchmark.job}", flush=True)
        result = {"name": name, "job": benchmark.job, "machine": where, **_measure(benchmark, settings)}
        (folder / f"{name}.json").write_text(json.dumps(result, indent=1))
        failed += _show(result)
        print(f"  ({time.monotonic() - started:.0f} s)", flush=True)
    print(f"\nThe results are in {folder}." + (f" Failed: {', '.join(failed)}." if failed else ""))
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
