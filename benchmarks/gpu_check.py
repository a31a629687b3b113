"""Runs the CUDA tests, and then trains ResNet-50 on the `recipe` workload from each loader in turn.

It downloads and builds nothing, so it works from a wheel on a machine with no network.
"""

from __future__ import annotations

import argparse
import importlib.util
import itertools
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
_NEEDED = {
    **{name: name for name in ("torch", "torchvision", "psutil", "pytest", "hypothesis")},
    "pytest_timeout": "pytest-timeout",
}
NO_GPU = (
    "There is no GPU here. These few steps ran on the CPU to show that the check itself works, and they "
    "prove nothing about a GPU."
)


@dataclass(frozen=True)
class Job:
    device: str
    batch_size: int
    #: The steps before the clock starts. They also use up the batches that a loader has made ahead.
    warm_up: int
    seconds: float

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"


def _one_batch(data, job: Job) -> Iterator:
    """Gives the rate that no loader can exceed."""
    import torch

    images = torch.randn(job.batch_size, 3, 224, 224, device=job.device)
    labels = torch.zeros(job.batch_size, dtype=torch.int64, device=job.device)
    yield from itertools.repeat((images, labels))


def _stoker(data, job: Job) -> Iterator:
    import stoker
    from benchmarks.workloads.recipes import recipe

    dataset = stoker.read(data.path).map_image(recipe(stoker.image))
    with stoker.Loader(dataset, job.batch_size, shuffle=True, drop_last=True, device=job.device) as loader:
        while True:
            for batch in loader:
                yield batch["image"], batch["label"]


def _dataloader(data, job: Job) -> Iterator:
    from torch.utils.data import DataLoader, RandomSampler
    from torchvision import datasets, transforms

    from benchmarks.workloads.recipes import recipe

    dataset = datasets.ImageFolder(data.path, recipe(transforms))
    # One long epoch, since its workers would run dry at the end of each of these short ones.
    sampler = RandomSampler(dataset, num_samples=10**8)
    yield from DataLoader(
        dataset, job.batch_size, sampler=sampler, num_workers=data.cores, pin_memory=job.on_gpu
    )


def _dali(data, job: Job) -> Iterator:
    from benchmarks.workloads import dali

    epochs = dali.recipe(data, job.batch_size, gpu=job.on_gpu)
    while True:
        for batch in epochs:
            yield batch["image"], batch["label"].flatten().long()


def _training_step(job: Job) -> Callable:
    import torch
    from torchvision.models import resnet50

    torch.backends.cudnn.benchmark = True
    model = resnet50(weights=None).to(job.device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
    half = torch.bfloat16 if not job.on_gpu or torch.cuda.get_device_capability()[0] >= 8 else torch.float16

    def step(images, labels) -> None:
        with torch.autocast(job.device, half, enabled=job.on_gpu):
            logits = model(images.contiguous(memory_format=torch.channels_last))
            loss = torch.nn.functional.cross_entropy(logits, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


class _HostEvent:
    """The part of a CUDA event that `train` uses, for the CPU."""

    def record(self) -> None:
        self._time = time.perf_counter()

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, later: _HostEvent) -> float:
        return 1000 * (later._time - self._time)


def train(batches: Iterator, step: Callable, job: Job) -> tuple[float, float]:
    """Returns the images per second, and the share of the device's time that passed between steps."""
    import torch

    def mark():
        event = torch.cuda.Event(enable_timing=True) if job.on_gpu else _HostEvent()
        event.record()
        return event

    def timed_step():
        images, labels = (tensor.to(job.device, non_blocking=True) for tensor in next(batches))
        assert images.shape == (job.batch_size, 3, 224, 224), images.shape
        began = mark()
        step(images, labels)
        return began, mark()

    for _ in range(job.warm_up):
        timed_step()
    start = mark()
    start.synchronize()
    deadline = time.monotonic() + job.seconds
    steps = [timed_step()]
    while time.monotonic() < deadline:
        steps.append(timed_step())
    end = steps[-1][1]
    end.synchronize()
    total, busy = start.elapsed_time(end), sum(began.elapsed_time(ended) for began, ended in steps)
    return 1000 * len(steps) * job.batch_size / total, 1 - busy / total


def _refuse_if_incomplete() -> None:
    if not importlib.util.find_spec("stoker"):
        sys.exit(f"Stoker is not installed for {sys.executable}. Install it, or pass PYTHON= to make.")
    if missing := [package for name, package in _NEEDED.items() if not importlib.util.find_spec(name)]:
        sys.exit(f"The check needs more packages: {sys.executable} -m pip install {' '.join(missing)}")

    from stoker.image import kernel

    if not (kernel.native and kernel.native.JPEG_LIBRARY):
        sys.exit(
            "This Stoker was built without libjpeg-turbo's headers, so Pillow would do its decoding. "
            "Install a repaired wheel, which needs no headers: see Wheels in docs/install.md."
        )


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--photos", type=Path, help="a folder of JPEG files; by default they are generated")
    parser.add_argument("--work", type=Path, help="where to keep the data")
    parser.add_argument("--batch-size", type=int, default=128, help="on a GPU")
    parser.add_argument("--seconds", type=float, default=30, help="for each loader, on a GPU")
    parser.add_argument("--no-tests", action="store_true", help="only train")
    return parser.parse_args()


def main() -> int:
    given = _arguments()
    _refuse_if_incomplete()
    # First, and in a process of their own, so that they have the GPU's memory to themselves.
    tests = [sys.executable, "-m", "pytest", "-q", "tests/device"]
    failed = not given.no_tests and subprocess.run(tests, cwd=ROOT).returncode != 0

    import torch

    from benchmarks.data import photos
    from benchmarks.harness import machine
    from benchmarks.harness.workload import WORK, Settings
    from stoker.executors.cores import usable_cores

    cores, on_gpu = usable_cores(), torch.cuda.is_available()
    job = Job("cuda", given.batch_size, 2 * cores + 10, given.seconds) if on_gpu else Job("cpu", 2, 1, 0)
    data = photos.class_folders(Settings(given.work or WORK, cores, given.photos, scale=1 if on_gpu else 0))
    loaders = {"No loader": _one_batch, "Stoker": _stoker, "DataLoader": _dataloader}
    if importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali"):
        loaders["DALI"] = _dali

    print(f"\n{torch.cuda.get_device_name() if on_gpu else 'No GPU'}; {machine.describe(cores)}")
    print(f"ResNet-50, batch {job.batch_size}; {data.label}\n")
    print(f"{'':12}{'images/s':>10}{'GPU idle' if on_gpu else 'CPU idle':>10}")
    step = _training_step(job)
    for name, batches_of in loaders.items():
        with closing(batches_of(data, job)) as batches:
            rate, idle = train(batches, step, job)
        print(f"{name:12}{rate:10,.1f}{idle:10.1%}", flush=True)
    if not on_gpu:
        print(f"\n{NO_GPU}")
    if failed:
        print("\nThe tests in tests/device FAILED; their output is above.")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
