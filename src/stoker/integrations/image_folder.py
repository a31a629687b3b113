"""Recognises folders of images whose `__getitem__` is known: torchvision's and timm's.

Stoker can make their rows on its own threads, without calling the dataset. Neither library is imported.
"""

from __future__ import annotations

import bisect
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import ConcatDataset, Subset

from stoker.core.keys import Ints, digest
from stoker.image.map_image import MapImage
from stoker.integrations.fast_transform import longest_run, steps_in
from stoker.protocols.source import Source, Stored
from stoker.storage import local
from stoker.storage.names import pack_names
from stoker.table.to_torch import to_tensor

_TORCHVISION, _TIMM = "torchvision.datasets.folder", "timm.data.dataset"
_TIMM_READER = "timm.data.readers.reader_image_folder"

#: Takes an index of a dataset, and returns the row that it names among the samples of all its folders.
Locate = Callable[[Any], int]


@dataclass(frozen=True)
class NativeFolder:
    """Folders with one transform, as they were when a loop began, which is what torch's workers would see."""

    locate: Locate
    files: SampleFiles
    step: MapImage
    #: The class of tensor that the transform returns.
    kind: type
    target_transform: Callable[[Any], Any] | None

    @staticmethod
    def of(dataset: Any) -> NativeFolder | None:
        """Returns None unless the kernel alone gives what the dataset's own code would."""
        folders: list[Any] = []
        samples: list[Any] = []
        if (locate := _locator(dataset, folders, samples)) is None:
            return None
        transform, target_transform = folders[0].transform, folders[0].target_transform
        if any(
            each.transform is not transform or each.target_transform is not target_transform
            for each in folders
        ):
            return None
        run = longest_run(steps := steps_in(transform), "PIL")
        if run is None or run.count < len(steps) or not issubclass(run.kind, torch.Tensor):
            return None
        return NativeFolder(locate, SampleFiles(samples), run.step, run.kind, target_transform)

    def rows_of(self, indices: Iterable[Any]) -> Ints | None:
        """Returns the rows that some indices name, or None where the dataset's own code must judge them."""
        try:
            rows = [self.locate(index) for index in indices]
            return np.fromiter(rows, np.int64) if rows else None
        except (TypeError, ValueError, LookupError):
            return None

    def targets(self, rows: Ints) -> list[Any]:
        targets = [target for _, target in map(self.files.samples.__getitem__, rows.tolist())]
        return targets if self.target_transform is None else [self.target_transform(t) for t in targets]

    def items(self, rows: Ints, images: Any) -> list[tuple[Any, Any]]:
        """Returns what the dataset would for each of `rows`."""
        tensors = (to_tensor(image).as_subclass(self.kind) for image in images)
        return list(zip(tensors, self.targets(rows), strict=True))


class SampleFiles(Source):
    """The files that the (path, target) pairs of an `ImageFolder` name."""

    name = "ImageFolder"
    schema = pa.schema([("image", pa.large_binary())])
    direct = True
    #: Only a first guess for the size of tasks: the sampler, not Stoker, decides the order.
    row_bytes = 1 << 17

    def __init__(self, samples: list[Any]) -> None:
        self.samples = samples
        self.blocks = np.array([len(samples)], np.int64)

    @property
    def fingerprint(self) -> str:  # type: ignore[override]
        return digest(self.samples)

    def read(self, block: int, rows: Ints, columns: Sequence[str]) -> Stored:
        paths = pack_names(os.fsdecode(self.samples[row][0]) for row in rows.tolist())
        files, faults = local.read_files("", paths, np.arange(len(rows)))
        return Stored({"image": files}, faults)

    def place(self, row: int) -> str:
        return str(self.samples[row][0])

    def cache_key(self) -> str:
        return self.fingerprint


def folder_library(dataset: Any) -> str | None:
    """Returns "torchvision" or "timm" if the dataset is that library's folder, and opens files as RGB.

    Subclasses count, whatever their own `__getitem__` does before or after it calls the inherited one.
    """
    bases: dict[tuple[str, str], Any] = {
        (base.__module__, base.__name__): base for base in type(dataset).__mro__
    }
    if base := bases.get((_TORCHVISION, "DatasetFolder")):
        module = sys.modules[_TORCHVISION]
        loaders = (module.default_loader, module.pil_loader)
        is_usual = (
            _is_from(base.__getitem__, _TORCHVISION)
            and all(is_plain_attribute(dataset, name) for name in ("loader", "transform"))
            and any(dataset.loader is loader for loader in loaders)
            and all(_is_from(loader, _TORCHVISION) for loader in loaders)
            and sys.modules["torchvision"].get_image_backend() == "PIL"
        )
        return "torchvision" if is_usual else None
    if base := bases.get((_TIMM, "ImageDataset")):
        is_usual = (
            _is_from(base.__getitem__, _TIMM)
            and all(is_plain_attribute(dataset, name) for name in ("reader", "load_bytes", "transform"))
            and not dataset.load_bytes
            and getattr(dataset, "input_img_mode", None) == "RGB"
            and _is_stock(dataset.reader, _TIMM_READER, "ReaderImageFolder")
        )
        return "timm" if is_usual else None
    return None


def is_plain_attribute(owner: object, name: str) -> bool:
    """Whether reading it gives what the object's `__dict__` holds, with no property in between."""
    kind = type(owner)
    described = inspect.isdatadescriptor(inspect.getattr_static(kind, name, None))
    return name in vars(owner) and not described and not inspect.isfunction(kind.__getattribute__)


def _locator(dataset: Any, folders: list[Any], samples: list[Any]) -> Locate | None:
    """Adds the folders inside `Subset`s and `ConcatDataset`s to `folders`, and their files to `samples`."""
    if _is_stock(dataset, Subset.__module__, "Subset"):
        inner, indices = _locator(dataset.dataset, folders, samples), dataset.indices
        return None if inner is None else lambda index: inner(indices[index])
    if _is_stock(dataset, ConcatDataset.__module__, "ConcatDataset"):
        parts = [part for each in dataset.datasets if (part := _locator(each, folders, samples))]
        starts = [0, *dataset.cumulative_sizes]

        def locate(index: Any) -> int:
            index = range(starts[-1])[index]
            part = bisect.bisect_right(starts, index) - 1
            return parts[part](index - starts[part])

        return locate if len(parts) == len(dataset.datasets) else None
    if not len(own := _samples_of(dataset)):
        return None
    folders.append(dataset)
    samples.extend(own)
    return range(len(samples) - len(own), len(samples)).__getitem__


def _samples_of(dataset: Any) -> Any:
    """Returns a folder's (path, target) pairs, or none unless they are all that its rows depend on."""
    library = folder_library(dataset)
    if library == "torchvision" and _is_stock(dataset, _TORCHVISION, "DatasetFolder"):
        holder = dataset
    elif library == "timm" and _is_stock(dataset, _TIMM, "ImageDataset"):
        holder = dataset.reader
    else:
        return ()
    is_plain = is_plain_attribute(holder, "samples") and is_plain_attribute(dataset, "target_transform")
    if not is_plain or type(holder.samples) not in (list, tuple, np.ndarray):
        return ()
    # timm gives -1 for a target of None, and does not pass it to the `target_transform`.
    return () if library == "timm" and any(each[1] is None for each in holder.samples) else holder.samples


def _is_stock(dataset: Any, module: str, name: str) -> bool:
    """Whether its rows are fetched by the methods of that class, as its library wrote them."""
    one, many = getattr(type(dataset), "__getitem__", None), getattr(dataset, "__getitems__", None)
    return all(
        _is_from(method, module) and getattr(method, "__qualname__", "").startswith(f"{name}.")
        for method in ([one] if many is None else [one, many])
    )


def _is_from(function: Any, module: str) -> bool:
    # `functools.wraps` copies a function's module name, but not its globals.
    return getattr(function, "__globals__", {}).get("__name__") == module
