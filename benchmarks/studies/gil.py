"""How long `augment` holds the GIL, which is what limits a loader on many cores."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

from benchmarks.data import photos
from benchmarks.harness.process import ROOT
from benchmarks.harness.turns import Stream
from benchmarks.harness.workload import Figure, Settings, Study, Unavailable
from benchmarks.workloads.photo_jobs import stoker_steps

RATE = 500


def _profiled(folder: str, seconds: str, workers: str, out: str) -> None:
    import stoker

    dataset = stoker.read(folder).map_image(*stoker_steps("augment"))
    stream = Stream(stoker.Loader(dataset, 32, shuffle=True, num_workers=int(workers)), "label")
    before = time.process_time()
    images, _ = stream.run(float(seconds), float("inf"), 1)
    Path(out).write_text(json.dumps([images, time.process_time() - before]))
    os._exit(0)


def _seconds_held(profile: str) -> float:
    """Counts the loop and the loader's threads, apart from what they import."""
    samples = 0
    for line in profile.splitlines():
        stack, count = line.rsplit(" ", 1)
        if ("turns.py" in stack or "threading.py" in stack) and "importlib" not in stack:
            samples += int(count)
    return samples / RATE


def measure(settings: Settings) -> list[Figure]:
    if not (spy := shutil.which("py-spy", path=sysconfig.get_path("scripts"))):
        raise Unavailable("py-spy is not installed")
    data = photos.class_folders(settings)
    with tempfile.TemporaryDirectory() as scratch:
        profile, counts = Path(scratch, "profile"), Path(scratch, "counts")
        options = ["--gil", "--nonblocking", "--format=raw", f"--rate={RATE}", f"--output={profile}"]
        # Half the cores stay free: a thread that waits for a core while it holds the GIL is sampled too.
        workers = max(settings.cores // 2, 1)
        loop = [sys.executable, "-m", __name__, data.path, str(settings.seconds * 5), str(workers), counts]
        done = subprocess.run(
            [spy, "record", *options, "--", *loop], cwd=ROOT, capture_output=True, text=True
        )
        if not (profile.exists() and counts.exists()):
            raise Unavailable(f"py-spy could not profile the loop: {done.stderr[-500:]}")
        (images, cpu), held = json.loads(counts.read_text()), _seconds_held(profile.read_text())
    if not held:
        raise Unavailable("py-spy took no sample under the GIL")
    return [
        Figure("CPU time for an image", cpu / images * 1e6, "µs"),
        Figure("Under the GIL for an image", held / images * 1e6, "µs"),
        Figure("Under the GIL for a batch of 32", held / images * 32e6, "µs"),
        Figure("The GIL's share of an image's cost", 100 * held / cpu, "%", 2),
        Figure("Projected, not measured: the most that one process could deliver", images / held, "images/s"),
    ]


STUDY = Study("gil", "The time that `augment` spends under the GIL, sampled by py-spy", measure)

if __name__ == "__main__":
    _profiled(*sys.argv[1:])
