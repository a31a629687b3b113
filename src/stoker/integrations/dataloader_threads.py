"""The iterator of a `stoker.DataLoader` whose images are made on Stoker's threads.

The sampler and the user's functions run in the loop's thread, so that they draw from the global generators
at the same moments in every run. Each batch that the sampler gives is submitted to the engine.
"""

from __future__ import annotations

import contextlib
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import data
from torch.utils.data._utils.pin_memory import pin_memory
from torch.utils.data.dataloader import _BaseDataLoaderIter, _DatasetKind

from stoker.batch.deliver import Delivery
from stoker.batch.on_error import LocatedFailure
from stoker.core.draws import seeded
from stoker.core.errors import printable
from stoker.core.keys import Ints, derive
from stoker.engine.engine import Engine
from stoker.executors.cores import share_of_cores
from stoker.executors.threads import finished, start
from stoker.graph.chain import Leaf, Step
from stoker.graph.pipeline import Pipeline
from stoker.integrations.image_folder import NativeFolder
from stoker.runtime.resources import RunSettings
from stoker.table.columns import Column
from stoker.table.to_torch import to_tensor

_MEMORY = 1 << 30
#: Samplers that have made all of their draws by the time that they give their first index.
_DRAWN_AT_ONCE = (
    data.SequentialSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
)


@dataclass(frozen=True)
class _MadeImages:
    images: Column
    #: The images as one tensor, if they agree in size.
    stacked: torch.Tensor | None
    faults: Sequence[LocatedFailure]


@dataclass(frozen=True)
class _Order:
    """A batch that the sampler has given. Without `made`, the dataset's own code makes it."""

    index: Any
    rows: Ints | None = None
    made: futures.Future[_MadeImages] | None = None


class ThreadedIterator(_BaseDataLoaderIter):  # type: ignore[misc]
    """torch's base class starts the sampler and draws the base seed, as it does for torch's iterators."""

    def __init__(self, loader: Any, folder: NativeFolder) -> None:
        super().__init__(loader)
        self._folder = folder
        #: How many batches torch would take from the sampler ahead of the loop.
        self._depth = loader.num_workers * (loader.prefetch_factor or 0)
        self._stacks = self._auto_collation and self._collate_fn is data.default_collate
        self._as_written = _DatasetKind.create_fetcher(
            self._dataset_kind, self._dataset, self._auto_collation, self._collate_fn, self._drop_last
        )
        self._cores = share_of_cores()
        self._engine = Engine(
            Pipeline.of(Step(Leaf(folder.files), folder.step)), RunSettings(_MEMORY, self._cores)
        )
        weakref.finalize(self, self._engine.close)
        self._epochs = 0
        self._begin()
        if self._num_workers:
            # torch starts the sampler a second time for its workers, and a sampler may draw each time.
            super()._reset(loader, first_iter=True)
            self._pull(ahead=self._depth)

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        """The next epoch under `persistent_workers`."""
        super()._reset(loader, first_iter)
        self._engine.close()
        self._begin()
        self._pull(ahead=self._depth)

    def _begin(self) -> None:
        self._epoch = self._engine.epoch(self._base_seed, self._epochs)
        self._epochs += 1
        self._orders: deque[_Order] = deque()
        self._pulled = self._position = self._delivered = 0
        self._exhausted = False
        self._harmless = _harmless_pulls(self._index_sampler)

    def _pull(self, ahead: int) -> None:
        """Takes as many batches from the sampler as torch would, and more only where nobody can tell."""
        while not self._exhausted and (len(self._orders) < ahead or self._wants_more()):
            try:
                index = self._next_index()
            except StopIteration:
                self._exhausted = True
            else:
                self._pulled += 1
                self._orders.append(self._order(index))

    def _wants_more(self) -> bool:
        if self._pulled >= self._harmless:
            return False
        latest = self._orders[-1].rows if self._orders else None
        return len(self._orders) < max(
            2, 0 if latest is None else self._engine.batches_to_submit(len(latest))
        )

    def _order(self, index: Any) -> _Order:
        if self._auto_collation and isinstance(index, list | Iterator):
            index = list(index)  # a sampler may fill the same list again
        rows = self._folder.rows_of(index if self._auto_collation else [index])
        if rows is None:
            return _Order(index)
        # Draws follow the position in the epoch, so a row that comes twice is cropped in two ways.
        ids = np.arange(self._position, self._position + len(rows))
        self._position += len(rows)
        pieces = 1 if self._harmless else -(-self._cores // (self._depth or 1))
        delivery = self._engine.submit(rows, ids, self._epoch, least_pieces=pieces)
        return _Order(index, rows, start(_make(delivery, self._stacks and self._pin_memory)))

    def _next_data(self) -> Any:
        self._pull(ahead=1)
        if not self._orders:
            self._engine.close()
            raise StopIteration
        order, made = self._orders[0], None
        if order.made:
            if not futures.wait([order.made], self._timeout or None).done:
                raise RuntimeError(f"DataLoader timed out after {self._timeout} seconds")
            made = order.made.result()
        self._orders.popleft()
        self._delivered += 1
        self._pull(ahead=self._depth)
        with self._draws_of_a_worker(made):
            batch = self._collated(order, made)
        return pin_memory(batch, self._pin_memory_device) if self._pin_memory else batch

    def _collated(self, order: _Order, made: _MadeImages | None) -> Any:
        if made is None or made.faults:
            return self._fetched_as_written(order, made.faults if made else [])
        assert order.rows is not None
        if self._stacks and made.stacked is not None:
            return [made.stacked, data.default_collate(tuple(self._folder.targets(order.rows)))]
        items = self._folder.items(order.rows, made.images)
        return self._collate_fn(items if self._auto_collation else items[0])

    def _fetched_as_written(self, order: _Order, faults: Sequence[LocatedFailure]) -> Any:
        """The dataset's own code has the last word on a bad row, so scripts catch what they caught."""
        try:
            return self._as_written.fetch(order.index)
        except Exception as error:
            if faults and hasattr(error, "add_note"):
                error.add_note(f"The batch's first bad file is {printable(faults[0].record.place)}")
            raise

    def _draws_of_a_worker(self, made: _MadeImages | None) -> contextlib.AbstractContextManager[None]:
        """Code that torch would run in a worker must not move the caller's generators."""
        stock = self._folder.target_transform is None and made is not None and not made.faults
        if stock or not self._num_workers:
            return contextlib.nullcontext()
        return seeded(derive(self._base_seed, self._epochs, self._delivered))


async def _make(submitted: futures.Future[Delivery], pins: bool) -> _MadeImages:
    delivery = await finished(submitted)
    images = delivery.batch.to_columns()[0].get("image")
    stacked = to_tensor(images) if isinstance(images, np.ndarray) else None
    return _MadeImages(
        images, stacked.pin_memory() if pins and stacked is not None else stacked, delivery.failures
    )


def _harmless_pulls(index_sampler: Any) -> int:
    """How many batches can be taken early without running a user's code or moving a shared generator."""
    batched = type(index_sampler) is data.BatchSampler
    sampler = index_sampler.sampler if batched else index_sampler
    if type(sampler) is data.RandomSampler:
        at_once = sampler.generator is None or (
            not sampler.replacement and len(sampler) <= len(sampler.data_source)
        )
    else:
        at_once = type(sampler) in _DRAWN_AT_ONCE
    # Only full batches count: a RandomSampler draws once more as it runs out.
    return len(sampler) // (index_sampler.batch_size if batched else 1) if at_once else 0
