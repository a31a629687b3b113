"""The recipes that the image workloads share, and how their outputs are compared."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness.agreement import alike, as_array, equal
from benchmarks.harness.workload import Batch, Check, Contender, Data, Epochs

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def geometry(job: str, library) -> list:
    """`library` is `stoker.image` or either of torchvision's transform modules."""
    return {
        "augment": lambda: [library.RandomResizedCrop(224), library.RandomHorizontalFlip()],
        "resize": lambda: [library.Resize((224, 224))],
        "pairs": lambda: [library.Resize(512), library.RandomCrop(256)],
        "tiny": lambda: [library.RandomCrop(32, padding=4), library.RandomHorizontalFlip()],
    }[job]()


def stoker_steps(job: str) -> list:
    from stoker import image

    return [*geometry(job, image), image.ToFloat() if job == "resize" else image.Normalize()]


def pillow_transform(job: str):
    from torchvision import transforms

    normalise = [] if job == "resize" else [transforms.Normalize(MEAN, STD, inplace=True)]
    return transforms.Compose([*geometry(job, transforms), transforms.ToTensor(), *normalise])


def tensor_transform(job: str):
    """What torchvision advises for speed: v2 transforms on uint8 tensors."""
    import torch
    from torchvision.transforms import v2

    normalise = [] if job == "resize" else [v2.Normalize(MEAN, STD, inplace=True)]
    return v2.Compose([*geometry(job, v2), v2.ToDtype(torch.float32, scale=True), *normalise])


def named(loader: Iterable, *names: str) -> Epochs:
    return Epochs(lambda: (dict(zip(names, batch, strict=True)) for batch in loader))


def first_epochs(open_loader: Callable[[Data], Any]) -> Contender:
    """Opens the data anew for each epoch, so that no JPEG has marks from an earlier one."""
    return Contender("Stoker, first epoch", partial(_opened_anew, open_loader))


def _opened_anew(open_loader: Callable[[Data], Any], data: Data) -> Epochs:
    def epoch() -> Iterator[Batch]:
        with open_loader(data) as loader:
            yield from loader

    return Epochs(epoch)


def torch_loader(dataset, batch_size: int | None, data: Data, **options):
    from torch.utils.data import DataLoader

    return DataLoader(dataset, batch_size, num_workers=data.cores, persistent_workers=True, **options)


def _traits(columns: tuple[str, ...], sharp: bool, batch: Batch) -> np.ndarray:
    """Each image's mean colour, contrast and sharpness, from a few of its lines."""
    traits = []
    for column in columns:
        lines = as_array(batch[column][:, :, :: batch[column].shape[2] // 8])
        traits += [lines.mean(axis=(2, 3)), lines[:, 1].std(axis=(1, 2))]
        if sharp:
            traits.append(np.abs(np.diff(lines[:, 1])).mean(axis=(1, 2)))
    return np.column_stack(traits)


def _pixels(batch: Batch) -> np.ndarray:
    return as_array(batch["image"][:, :, 5::16, 5::16]).reshape(len(batch["image"]), -1)


def same_photos(*columns: str, sharp: bool = True, batches: int = 4) -> Check:
    return Check("label", partial(_traits, columns, sharp), alike, unique=False, batches=batches)


#: Decoders and filters differ a little: a photo may be off by 4 levels of 255 on average.
SAME_PIXELS = Check("label", _pixels, partial(equal, tolerance=4 / 255), unique=False)
