"""Whether a stream's start, memory and use of the disk depend on how many shards it has."""

from __future__ import annotations

import os
import tempfile
from itertools import islice
from pathlib import Path
from statistics import median

import psutil

from benchmarks.data import sources
from benchmarks.harness.process import apart
from benchmarks.harness.turns import clock, load
from benchmarks.harness.workload import MOST_MEGABYTES, Figure, Settings, Study
from benchmarks.workloads.corpus import BATCH, packed_rows

FEW, MANY = 50, 5000
#: About 240 MB of text, which takes a loader through several lanes of files.
_BATCHES = 1500


def _run(corpus: Path, folder: Path, batches: int) -> tuple[float, float, int]:
    """Returns the time to the first batch, the peak memory above an idle process, and the bytes written."""
    load(("torch", "stoker", "tokenizers"))
    import stoker

    tokenizer, process = sources.gpt2(corpus), psutil.Process()
    idle, written, started = process.memory_info().rss, process.io_counters().write_chars, clock()
    loop = iter(stoker.Loader(packed_rows(folder, tokenizer), BATCH, shuffle=True, steps=batches))
    next(loop)
    first, peak = clock() - started, 0
    for _ in islice(loop, batches):
        peak = max(peak, process.memory_info().rss)
    return first, peak - idle, process.io_counters().write_chars - written


def measure(settings: Settings) -> list[Figure]:
    corpus, _ = sources.corpus(settings)
    files, figures, peaks = sorted(corpus.glob("*.zst")), [], []
    for count in (FEW, MANY):
        with tempfile.TemporaryDirectory(dir=settings.work) as folder:
            for index in range(count):
                os.link(files[index % len(files)], Path(folder, f"part-{index:05}.jsonl.zst"))
            runs = [
                apart(settings.work, _run, corpus, Path(folder), settings.rows(_BATCHES, 8))
                for _ in range(settings.runs)
            ]
        first, peak, written = map(median, zip(*runs, strict=True))
        peaks.append(peak)
        figures += [
            Figure(f"{count:,} shards: the first batch", first, "s", 3.0),
            Figure(f"{count:,} shards: memory", peak / 1e6, "MB", MOST_MEGABYTES),
            Figure(f"{count:,} shards: written", written, "bytes", 0),
        ]
    return [*figures, Figure(f"Memory for {MANY:,} shards, against {FEW}", peaks[1] / peaks[0], "x", 1.15)]


STUDY = Study("shards", "The job of `corpus` on 50 and on 5,000 links to its files", measure)
