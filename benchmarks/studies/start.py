"""What it costs to start worker processes in a script that has imported a large library."""

from __future__ import annotations

from pathlib import Path
from statistics import median

import numpy as np
import psutil

from benchmarks.data import photos
from benchmarks.harness.process import Failure, apart
from benchmarks.harness.turns import clock, load
from benchmarks.harness.workload import Figure, Settings, Study

BATCH = 32
#: A worker's memory is measured after this many batches, when it has touched what it needs.
_BATCHES = 8


def _prepare(picture) -> np.ndarray:
    """A function that needs timm wherever it runs."""
    from timm.data import IMAGENET_DEFAULT_MEAN

    return np.asarray(picture.resize((64, 64)), np.float32) / 255 - np.float32(IMAGENET_DEFAULT_MEAN)


def _stoker(folder: Path, cores: int):
    import stoker

    data = stoker.read(folder).map_image(_prepare, mode="RGB")
    return stoker.Loader(data, BATCH, num_workers=cores)


def _torch(folder: Path, cores: int):
    from torch.utils.data import DataLoader
    from torchvision.datasets import ImageFolder

    return DataLoader(ImageFolder(folder, _prepare), BATCH, num_workers=cores)


def _two_loaders(make, folder: Path, cores: int) -> tuple[float, float, float, float]:
    """Returns each loader's time to its first batch, a worker's private bytes, and that batch's mean."""
    load(("torch", "timm", "stoker"))
    seconds, private, loops = [], 0, []
    for _ in range(2):
        started = clock()
        loops.append(loop := iter(make(folder, cores)))
        batch = next(loop)
        seconds.append(clock() - started)
        for _ in zip(range(_BATCHES), loop, strict=False):
            pass
        workers = psutil.Process().children(recursive=True)
        private = max(private, *(worker.memory_full_info().uss for worker in workers))
        for _ in loop:
            pass
    pixels = batch["image"] if isinstance(batch, dict) else batch[0]
    return *seconds, private, float(pixels.mean())


def measure(settings: Settings) -> list[Figure]:
    folder = photos.fewer_class_folders(settings).path
    runs = [
        [apart(settings.work, _two_loaders, make, folder, settings.cores) for make in (_stoker, _torch)]
        for _ in range(settings.runs)
    ]
    if any(abs(ours[-1] - theirs[-1]) > 1e-4 for ours, theirs in runs):
        raise Failure("Stoker's first batch differs from DataLoader's")
    figures = []
    for name, results in zip(("Stoker", "DataLoader"), zip(*runs, strict=True), strict=True):
        first, second, private, _ = map(median, zip(*results, strict=True))
        seconds, megabytes = (0.5, 80) if name == "Stoker" else (None, None)
        figures += [
            Figure(f"{name}: the first batch", first, "s", seconds),
            Figure(f"{name}: a second loader's first batch", second, "s", seconds),
            Figure(f"{name}: a worker's private memory", private / 1e6, "MB", megabytes),
        ]
    return figures


STUDY = Study("start", "Starting workers for a Python function on photos, with timm imported", measure)
