"""`stoker.DataLoader`: torch's loader, which decides at the start of each loop what may run natively."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

from torch.utils import data

from stoker.core.errors import ConfigError, printable
from stoker.dataset import Dataset
from stoker.integrations.dataloader_threads import ThreadedIterator
from stoker.integrations.image_folder import NativeFolder, speed_up_worker

T_co = TypeVar("T_co", covariant=True)


class DataLoader(data.DataLoader[T_co]):  # type: ignore[misc]
    """torch's `DataLoader` for map-style datasets, with its arguments, order, batches and exceptions.

    An unmodified torchvision `ImageFolder`, or a `Subset` of one, whose transforms all have counterparts
    in `stoker.image` is decoded by Stoker's native kernel. Every other dataset runs as written, in torch's
    own iterator.

    Args:
        native: False keeps an `ImageFolder` off the native kernel.
    """

    # The arguments are spelled out because Lightning rebuilds a loader from its signature.
    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: Any = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        native: bool = True,
    ) -> None:
        _refuse_unfit(dataset)
        self.native = native
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            # Older versions of torch lack this argument.
            **({} if in_order else {"in_order": in_order}),
        )

    def _get_iterator(self) -> Any:
        refused_by_torch = not self.prefetch_factor if self.num_workers else self.timeout
        folder = NativeFolder.of(self.dataset) if self.native and not refused_by_torch else None
        if folder is None:
            return super()._get_iterator()
        stock = self.worker_init_fn is None and self.collate_fn in (
            data.default_collate,
            data.default_convert,
        )
        if stock or not self.num_workers:
            return ThreadedIterator(self, folder)
        # A worker_init_fn may do anything to its process, and a collate_fn such as mixup would hold up the
        # training thread. So they get the processes that they were written for.
        twin = copy.copy(self)
        twin.native, twin.worker_init_fn = False, partial(speed_up_worker, self.worker_init_fn)
        return twin._get_iterator()

    def __getstate__(self) -> dict[str, Any]:
        """Persistent workers stay behind."""
        return {**vars(self), "_iterator": None}


def _refuse_unfit(dataset: object) -> None:
    if isinstance(dataset, data.IterableDataset):
        raise ConfigError(
            f"stoker.DataLoader needs a dataset with __getitem__, and {printable(type(dataset).__name__)} is "
            "an IterableDataset. Open its files with stoker.read() and pass that to stoker.Loader, which "
            "shuffles, shards and resumes them, or keep torch.utils.data.DataLoader for this dataset."
        )
    if isinstance(dataset, Dataset):
        raise ConfigError(
            "stoker.DataLoader is for torch's datasets. It would read a stoker.Dataset a row at a time, with "
            "the same random draws in every epoch. Use stoker.Loader(dataset, batch_size)."
        )
