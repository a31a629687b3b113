"""`stoker.DataLoader`: torch's loader, which decides at the start of each loop what may run natively."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from torch.utils import data

from stoker.core.errors import ConfigError, describe, printable
from stoker.dataset import Dataset
from stoker.image import kernel
from stoker.image.explain import lines_for
from stoker.integrations.dataloader_threads import ThreadedIterator
from stoker.integrations.image_folder import NativeFolder
from stoker.integrations.replacements import Copies, Search, speed_up_worker

T_co = TypeVar("T_co", covariant=True)

_COMPOSE = "For images, stoker.image.Compose runs on the kernel in any dataset."
_ONLY_RGB = (
    "These steps use the kernel only for RGB images. A call with a grey or RGBA image runs as written. "
    'If the model takes RGB, call .convert("RGB") first.'
)


class DataLoader(data.DataLoader[T_co]):  # type: ignore[misc]
    """torch's `DataLoader`, with its arguments, order, batches and exceptions, and faster image transforms.

    It runs the torchvision and timm transforms that it finds in the dataset on Stoker's native kernel, where
    that gives the same results in distribution. The dataset itself is never changed, and all other code runs
    as written. `explain()` tells what runs where.

    Wherever the result could differ, the code runs as written: a dataset that seeds or rewinds a random
    generator, a transform whose attribute is named after targets, masks or labels, a call with anything but
    one RGB image, and a step that is a subclass or has a hook. A rewind is found by reading the code that
    `__getitem__` can reach. Pass `native=False` for one behind `eval`, in compiled code, in a module that is
    first imported during the loop, deep inside an installed library, or in a step that only one of
    torchvision's own datasets calls.

    A folder of images whose transform is all on the kernel is made on threads. There `get_worker_info()` is
    None, batches always come in order, and `target_transform` and the sampler run in the loop's thread. With
    `num_workers=0`, random steps take other numbers from torch's generator than torchvision's do, so later
    draws differ, the next epoch's shuffle included.

    Args:
        native: False runs the whole dataset as written.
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
        if isinstance(dataset, Dataset):
            raise ConfigError(
                "stoker.DataLoader is for torch's datasets. It would read a stoker.Dataset a row at a time, "
                "with the same random draws in every epoch. Use stoker.Loader(dataset, batch_size)."
            )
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

    def explain(self) -> str:
        """Returns a few lines on how a loop that began now would run.

        They list each step of the dataset's transforms, whether it runs on the kernel and, if not, why.
        """
        route = self._route()
        lines = [route.summary]
        if route.search:
            for found in route.search.found:
                decoder = "decodes only the crop" if found.decodes else "given one decoded RGB image"
                lines += [f"{printable(found.place)} ({decoder}):", *lines_for(found.placements)]
            if route.search.gains and not all(found.decodes for found in route.search.found):
                lines.append(_ONLY_RGB)
        return "\n".join(lines)

    def _route(self) -> _Route:
        """Decides how the dataset runs. Both the loop and `explain` go by this."""
        name = printable(type(self.dataset).__name__)
        as_written = f"{name} runs as written, in Python"
        if not self.native:
            return _Route(f"{as_written}, because native=False.")
        if isinstance(self.dataset, data.IterableDataset):
            return _Route(f"{as_written}, as every IterableDataset does. {_COMPOSE}")
        if kernel.native is None:
            return _Route(f"{as_written}, because the image kernel was {kernel.describe()}")
        if not self.prefetch_factor if self.num_workers else self.timeout:
            return _Route(f"{as_written}, and torch will refuse its prefetch_factor or timeout.")

        copies = Copies()
        search = Search((lambda owner, _: owner) if self.num_workers else copies.assign)
        try:
            fetched = search.run(self.dataset)
        except Exception as error:  # a proxy among its attributes, say, that fails when it is looked at
            return _Route(f"{as_written}: looking for its transforms failed with {describe(error)}.")
        if not search.found:
            return _Route(
                f"{as_written}: none of its attributes is a torchvision or timm transform. {_COMPOSE}"
            )
        # A worker_init_fn may do anything to its process, and a collate_fn such as mixup would hold up the
        # training thread. So they get the processes that they were written for.
        stock = self.worker_init_fn is None and self.collate_fn in (
            data.default_collate,
            data.default_convert,
        )
        if (stock or not self.num_workers) and (folder := NativeFolder.of(self.dataset)):
            for found in search.found:
                found.gets_files = True
            return _Route(f"{name} is read on Stoker's threads, one for each core.", search, folder=folder)
        if owner := search.reseeding_class:
            return _Route(
                f"{as_written}: the code of {printable(owner)} seeds or rewinds a random generator, so it "
                "may count on its transform's exact draws. To move masks with images, use map_image(masks=)."
            )
        if copies.refused:
            return _Route(
                f"{as_written}: without workers Stoker fetches from a copy, and {printable(copies.refused)} "
                "has __del__, __slots__, a cached method or a built-in base class. Set num_workers."
            )
        where = (
            "in torch's workers"
            if self.num_workers
            else "in the loop's thread. Set num_workers to use more cores"
        )
        return _Route(f"{name} is read {where}.", search, fetched=fetched, copies=copies)

    def _get_iterator(self) -> Any:
        route = self._route()
        if route.folder:
            return ThreadedIterator(self, route.folder)
        if not route.search or not route.search.gains:
            return super()._get_iterator()
        if not self.num_workers:
            iterator = super()._get_iterator()
            iterator._dataset_fetcher.dataset = route.fetched
            iterator._dataset_fetcher = _CopyFetcher(iterator._dataset_fetcher, route.copies)
            return iterator
        twin = copy.copy(self)
        twin.worker_init_fn = partial(speed_up_worker, self.worker_init_fn)
        return super(DataLoader, twin)._get_iterator()

    def __getstate__(self) -> dict[str, Any]:
        """Leaves persistent workers behind."""
        return {**vars(self), "_iterator": None}


@dataclass(frozen=True)
class _Route:
    summary: str
    #: The transforms that were found, unless the dataset runs as written.
    search: Search | None = None
    #: Set if Stoker's threads make the rows.
    folder: NativeFolder | None = None
    #: Without workers, the dataset to fetch from and the copies that it consists of.
    fetched: Any = None
    copies: Copies = field(default_factory=Copies)


@dataclass(frozen=True)
class _CopyFetcher:
    """Takes the place of torch's fetcher, which it has pointed at a copy of the dataset."""

    fetcher: Any
    copies: Copies

    def fetch(self, index: Any) -> Any:
        with self.copies.in_step():
            return self.fetcher.fetch(index)
