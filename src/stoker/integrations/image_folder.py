"""Recognises a torchvision `ImageFolder` whose images the kernel can make, without importing torchvision."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from torch.utils.data import Subset, get_worker_info

from stoker.core.buffers import BufferPool
from stoker.core.keys import Ints, digest
from stoker.image import kernel
from stoker.image.counterparts import torchvision_name
from stoker.image.decode import Decoder
from stoker.image.fused import Fused
from stoker.image.map_image import MapImage
from stoker.image.pixels import Array, from_pil
from stoker.protocols.source import Source, Stored
from stoker.protocols.transform import Context
from stoker.storage import local
from stoker.storage.names import pack_names
from stoker.table.columns import Column
from stoker.table.to_torch import to_tensor

_MODULE = "torchvision.datasets.folder"


@dataclass(frozen=True)
class NativeFolder:
    """An `ImageFolder` as it was when a loop began, which is also what torch's workers would see."""

    folder: Any
    #: The indices of each `Subset` around it, from the outside in.
    subsets: tuple[Sequence[Any], ...]
    files: SampleFiles
    step: MapImage
    #: The class of tensor that its transform returns.
    kind: type
    target_transform: Callable[[Any], Any] | None

    @staticmethod
    def of(dataset: Any) -> NativeFolder | None:
        """None unless the kernel gives what the dataset's own code would."""
        subsets = []
        while type(dataset) is Subset and _is_stock(dataset, Subset.__module__):
            subsets.append(dataset.indices)
            dataset = dataset.dataset
        if not _is_plain_folder(dataset) or not _is_unhooked(dataset.transform):
            return None
        if (counterpart := _counterpart(dataset.transform)) is None:
            return None
        files = SampleFiles(list(dataset.samples))
        return NativeFolder(dataset, tuple(subsets), files, *counterpart, dataset.target_transform)

    def rows_of(self, indices: Iterable[Any]) -> Ints | None:
        """The places in `samples` that some indices name. None where the dataset's own code must judge."""
        try:
            for places in (*self.subsets, range(len(self.files.samples))):
                indices = [places[index] for index in indices]
            return np.fromiter(indices, np.int64) if indices else None
        except (TypeError, ValueError, LookupError):
            return None

    def targets(self, rows: Ints) -> list[Any]:
        targets = [target for _, target in map(self.files.samples.__getitem__, rows.tolist())]
        return targets if self.target_transform is None else [self.target_transform(t) for t in targets]

    def items(self, rows: Ints, images: Column) -> list[tuple[Any, Any]]:
        """What the dataset returns for each of `rows`."""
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


def speed_up_worker(worker_init_fn: Callable[[int], None] | None, worker: int) -> None:
    """Runs in one of torch's workers, and gives its copy of the folder a native `__getitems__`."""
    if worker_init_fn is not None:
        worker_init_fn(worker)
    dataset = get_worker_info().dataset
    if (native := NativeFolder.of(dataset)) is None:
        return
    folder, native = native.folder, replace(native, subsets=())
    buffers = BufferPool(1 << 30)

    def allocate(column: str, rows: int, shape: tuple[int, ...], dtype: Any) -> Array:
        return buffers.empty((rows, *shape), dtype)

    def get_items(indices: list[Any]) -> list[Any]:
        if (rows := native.rows_of(indices)) is not None:
            stored = native.files.read(0, rows, ["image"])
            key = int(torch.empty((), dtype=torch.int64).random_())
            context = Context(np.arange(len(rows)), key, allocator=allocate)
            images = native.step(stored.columns, context)["image"]
            if not stored.faults and not context.lost:
                return native.items(rows, images)
        return [folder[index] for index in indices]

    folder.__getitems__ = get_items


def _is_plain_folder(dataset: Any) -> bool:
    module = sys.modules.get(_MODULE)
    if module is None or type(dataset) is not module.ImageFolder or not _is_stock(dataset, _MODULE):
        return False
    loaders = (module.default_loader, module.pil_loader)
    return (
        any(dataset.loader is loader for loader in loaders)
        and all(_is_from(loader, _MODULE) for loader in loaders)
        and sys.modules["torchvision"].get_image_backend() == "PIL"
        and type(dataset.samples) in (list, tuple, np.ndarray)
        and len(dataset.samples) > 0
    )


def _is_stock(dataset: Any, module: str) -> bool:
    """Whether the ways to fetch its rows are still those that its class was written with."""
    methods = (getattr(dataset, name, None) for name in ("__getitem__", "__getitems__"))
    return all(method is None or _is_from(method, module) for method in methods)


def _is_from(function: Any, module: str) -> bool:
    # `functools.wraps` copies a function's module name, but not its globals.
    return getattr(function, "__globals__", {}).get("__name__") == module


def _parts(transform: Any) -> Iterator[Any]:
    yield transform
    if torchvision_name(transform) == "Compose":
        for inner in transform.transforms:
            yield from _parts(inner)


def _is_unhooked(transform: Any) -> bool:
    """Whether all of it is torchvision's own, with no hook and no method replaced."""
    return all(
        torchvision_name(part) is not None
        and not getattr(part, "_forward_hooks", None)
        and not getattr(part, "_forward_pre_hooks", None)
        and not any(callable(getattr(type(part), name, None)) for name in vars(part))
        for part in _parts(transform)
    )


def _counterpart(transform: Any) -> tuple[MapImage, type] | None:
    """The native step, and the class of the transform's result."""
    try:
        # Past Pillow's limit a row fails here, and so gets Pillow's own warning or error.
        step = MapImage([transform], exif=False, max_pixels=Image.MAX_IMAGE_PIXELS or sys.maxsize)
        if not step.native or kernel.native is None:
            return None
        fused = [stage for stage in step.stages if isinstance(stage, Fused)]
        step.stages = tuple(replace(each, decoder=_ClippingDecoder(**vars(each.decoder))) for each in fused)
        # Stoker takes orders that torchvision refuses or treats otherwise, such as Normalize on a PIL image.
        side = max([8, *(n for stage in fused for each in stage.steps for n in getattr(each, "size", ()))])
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            result = transform(Image.new("RGB", (side, side)))
    except Exception:
        return None
    alike = isinstance(result, torch.Tensor) and result.dtype == to_tensor(np.empty(0, fused[-1].dtype)).dtype
    return (step, type(result)) if alike else None


class _ClippingDecoder(Decoder):
    """Converts as `ImageFolder` does, which clips 16-bit grey where Stoker scales it."""

    def pixels(self, value: Any) -> Array:
        stored = self._stored(value)
        return from_pil(stored.convert("RGB")) if isinstance(stored, Image.Image) else super().pixels(stored)
