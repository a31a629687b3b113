"""The iterator of a `stoker.DataLoader` whose images are made on Stoker's threads.

The sampler and the user's functions run in the loop's thread, so that they draw from the global generators
at the same moments in every run. Each batch that the sampler gives becomes one group of the engine.
"""

from __future__ import annotations

import contextlib
import os
import random
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator
from concurrent import futures
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import data
from torch.utils.data._utils.pin_memory import pin_memory
from torch.utils.data.dataloader import _BaseDataLoaderIter, _DatasetKind

from stoker.core.errors import printable
from stoker.core.keys import Ints, derive
from stoker.engine.budget import Sizer
from stoker.engine.group import Epoch, Fault, Group
from stoker.engine.pipeline import Pipeline
from stoker.engine.resources import Resources, Settings
from stoker.engine.stats import Stats
from stoker.executors.cores import share_of_cores
from stoker.executors.threads import start
from stoker.fetch.span import Span
from stoker.graph.chain import Leaf, Step
from stoker.integrations.image_folder import NativeFolder
from stoker.plan.batches import Batching
from stoker.plan.epoch import Draw, EpochPlan, Leg, Recipe
from stoker.table.columns import Column
from stoker.table.to_torch import to_tensor

_MEMORY = 1 << 30
_CLOSE_SECONDS = 1.0
#: Samplers that have made all of their draws by the time that they give their first index.
_DRAWN_AT_ONCE = (
    data.SequentialSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
)


@dataclass(frozen=True)
class _Made:
    images: Column
    #: The images as one tensor, if they agree in size.
    stacked: torch.Tensor | None
    faults: list[Fault]


@dataclass(frozen=True)
class _Order:
    """A batch that the sampler has given. Without a group, the dataset's own code makes it."""

    index: Any
    rows: Ints | None = None
    group: Group | None = None


class ThreadedIterator(_BaseDataLoaderIter):  # type: ignore[misc]
    """torch's base class starts the sampler and draws the base seed, as it does for torch's iterators."""

    def __init__(self, loader: Any, folder: NativeFolder) -> None:
        super().__init__(loader)
        self._folder = folder
        self._pipeline = Pipeline.of(Step(Leaf(folder.files), folder.step))
        #: How many batches torch would take from the sampler ahead of the loop.
        self._depth = loader.num_workers * (loader.prefetch_factor or 0)
        self._stacks = self._auto_collation and self._collate_fn is data.default_collate
        self._as_written = _DatasetKind.create_fetcher(
            self._dataset_kind, self._dataset, self._auto_collation, self._collate_fn, self._drop_last
        )
        self._cores = share_of_cores()
        self._sizer = Sizer(self._pipeline, loader.batch_size or 1, self._cores, _MEMORY)
        self._epochs = 0
        self._begin()
        if self._num_workers:
            # torch starts the sampler a second time for its workers, and a sampler may draw each time.
            super()._reset(loader, first_iter=True)
            self._pull(ahead=self._depth)

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        """The next epoch under `persistent_workers`."""
        super()._reset(loader, first_iter)
        self._close()
        self._begin()
        self._pull(ahead=self._depth)

    def _begin(self) -> None:
        self._resources = Resources(self._pipeline, Settings(_MEMORY, self._cores), None)
        self._close = weakref.finalize(self, _close, self._resources, os.getpid())
        recipe = Recipe(self._pipeline.root.layout(), self._base_seed)
        self._epoch = Epoch(EpochPlan(recipe, self._epochs, (Leg(Batching(1, 1, False)),), 0), 0, Stats())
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
        groups = [order.group for order in self._orders if order.group]
        return len(self._orders) < 2 or (
            len(self._orders) < self._sizer.depth
            and sum(group.tasks for group in groups) < self._sizer.depth
            and sum(group.rows for group in groups) * self._sizer.row_bytes < _MEMORY / 2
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
        span = Span.routed(self._pipeline, 0, rows, ids, Draw())
        tasks = self._sizer.tasks_in_a_batch(len(rows))
        if not self._harmless:
            tasks = max(tasks, min(-(-self._cores // (self._depth or 1)), len(rows)))
        group = Group(self._resources, self._epoch, self._pulled, np.array([0, len(rows)]), [span], tasks, 0)
        for gate in (span.ready, group.turn, group.epoch_turn):
            gate.set_result(None)
        group.result = start(_make(group, self._sizer, self._stacks and self._pin_memory))
        return _Order(index, rows, group)

    def _next_data(self) -> Any:
        self._pull(ahead=1)
        if not self._orders:
            self._close()
            raise StopIteration
        order, made = self._orders[0], None
        if order.group:
            if not futures.wait([order.group.result], self._timeout or None).done:
                raise RuntimeError(f"DataLoader timed out after {self._timeout} seconds")
            made = order.group.result.result()
            # The group and its future refer to each other, which would keep the batch's buffer from reuse.
            order.group.result = futures.Future()
        self._orders.popleft()
        self._delivered += 1
        self._pull(ahead=self._depth)
        with self._draws_of_a_worker(made):
            batch = self._collated(order, made)
        return pin_memory(batch, self._pin_memory_device) if self._pin_memory else batch

    def _collated(self, order: _Order, made: _Made | None) -> Any:
        if made is None or made.faults:
            return self._fetched_as_written(order, made.faults if made else [])
        assert order.rows is not None
        if self._stacks and made.stacked is not None:
            return [made.stacked, data.default_collate(tuple(self._folder.targets(order.rows)))]
        items = self._folder.items(order.rows, made.images)
        return self._collate_fn(items if self._auto_collation else items[0])

    def _fetched_as_written(self, order: _Order, faults: list[Fault]) -> Any:
        """The dataset's own code has the last word on a bad row, so scripts catch what they caught."""
        try:
            return self._as_written.fetch(order.index)
        except Exception as error:
            if faults and hasattr(error, "add_note"):
                error.add_note(f"The batch's first bad file is {printable(faults[0].record.place)}")
            raise

    def _draws_of_a_worker(self, made: _Made | None) -> contextlib.AbstractContextManager[None]:
        """Code that torch would run in a worker must not move the caller's generators."""
        stock = self._folder.target_transform is None and made is not None and not made.faults
        if stock or not self._num_workers:
            return contextlib.nullcontext()
        return _seeded(derive(self._base_seed, self._epochs, self._delivered))


async def _make(group: Group, sizer: Sizer, pins: bool) -> _Made:
    outcome = await group.make()
    sizer.learn(group.rows, group.size(outcome)[0], sum(group.seconds))
    images = outcome.rows.columns().get("image")
    stacked = to_tensor(images) if isinstance(images, np.ndarray) else None
    return _Made(images, stacked.pin_memory() if pins and stacked is not None else stacked, outcome.faults)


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


@contextlib.contextmanager
def _seeded(key: int) -> Iterator[None]:
    """Seeds the global generators for a while. `torch.manual_seed` would seed those of the GPUs too."""
    generator = torch.default_generator
    states = random.getstate(), np.random.get_state(legacy=False), generator.get_state()
    random.seed(key)
    np.random.seed(key >> 32)
    generator.manual_seed(key)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        generator.set_state(states[2])


def _close(resources: Resources, pid: int) -> None:
    if os.getpid() == pid:
        deadline = time.monotonic() + _CLOSE_SECONDS
        for thread in resources.close():
            if thread is not threading.current_thread():
                thread.join(max(deadline - time.monotonic(), 0))
