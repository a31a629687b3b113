"""What more data costs: a million files, and the workloads at ten times their rows."""

from __future__ import annotations

import gc
import os
import shutil
from dataclasses import replace
from pathlib import Path
from statistics import median

import psutil

from benchmarks.data.folder import made
from benchmarks.harness.page_cache import files_in
from benchmarks.harness.process import Failure, apart
from benchmarks.harness.race import race
from benchmarks.harness.turns import clock, load
from benchmarks.harness.workload import MOST_MEGABYTES, Figure, Settings, Study, Workload
from benchmarks.workloads import photos, tokens, vectors, wide


def _write_links(folder: Path, classes: int) -> None:
    from PIL import Image

    for label in range(classes):
        (home := folder / f"n{label:08}").mkdir()
        first, *others = (f"{home}/n{label:08}_{index:05}.jpg" for index in range(1000))
        Image.new("RGB", (8, 8)).save(first)
        for other in others:
            os.link(first, other)


def _open(folder: Path) -> list[Figure]:
    load(("torch", "stoker"))
    import stoker

    # One class first, so that code which is loaded on first use does not count as the listing's memory.
    stoker.read(next(folder.iterdir()))
    before, started = psutil.Process().memory_info().rss, clock()
    dataset = stoker.read(folder)
    files, opened = len(dataset), clock() - started
    gc.collect()
    held = psutil.Process().memory_info().rss - before
    started = clock()
    with stoker.Loader(dataset.map_image(), 32, shuffle=True) as loader:
        next(iter(loader))
        first = clock() - started
    return [
        Figure(f"Opening {files:,} files", opened, "s", 10),
        Figure("From there to the first shuffled batch", first, "s", 1),
        Figure("Memory for a file", held / files, "bytes", 200),
    ]


def million(settings: Settings) -> list[Figure]:
    return apart(settings.work, _open, made(settings, "million", _write_links, settings.rows(1000, 2)))


def _write_tenfold(folder: Path, source: Path) -> None:
    """Links to the same bytes, so that it takes neither time nor room."""
    shutil.copytree(source, folder, copy_function=os.link, dirs_exist_ok=True)
    if (source / "_versions").exists():
        import lance

        dataset = lance.dataset(folder)
        more = [replace(part.metadata, id=0) for _ in range(9) for part in dataset.get_fragments()]
        lance.LanceDataset.commit(folder, lance.LanceOperation.Append(more), read_version=dataset.version)
        return
    for file in map(Path, files_in(folder)):
        for copy in range(9):
            os.link(file, file.with_stem(f"{file.stem}-{copy}"))


def _alone(workload: Workload, settings: Settings, tenfold: bool) -> tuple[float, float]:
    data = workload.data(settings)
    if tenfold:
        data = replace(data, path=made(settings, "tenfold", _write_tenfold, data.path), rows=data.rows * 10)
    check = replace(workload.check, unique=False, every=1000)
    alone = replace(workload, data=lambda _: data, contenders=workload.contenders[:1], check=check)
    # At the usual size, three runs give the read-ahead time to reach its peak.
    (outcome,) = race(alone, replace(settings, runs=1) if tenfold else settings)["contenders"]
    if not outcome["rates"]:
        raise Failure(outcome["failed"] or outcome["skipped"])
    return outcome["megabytes"] or 0.0, median(outcome["rates"])


def growth(settings: Settings) -> list[Figure]:
    figures = []
    for workload in (photos.WORKLOADS[0], wide.WORKLOADS[1], vectors.WORKLOADS[1], tokens.WORKLOADS[0]):
        (memory, rate), (more_memory, more_rate) = (_alone(workload, settings, ten) for ten in (False, True))
        figures += [
            Figure(f"{workload.name}: memory", memory, "MB", MOST_MEGABYTES),
            Figure(f"{workload.name}: memory at ten times the rows", more_memory, "MB", MOST_MEGABYTES),
            Figure(f"{workload.name}: a row's time, against the usual size", rate / more_rate, "x"),
        ]
    return figures


STUDIES = (
    Study("million", "Opening class folders of a million files, with the directories cached", million),
    Study("growth", "Memory and speed at ten times the rows", growth),
)
