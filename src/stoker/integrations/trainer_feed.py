"""A loader as Transformers' Trainer goes through it, and the gathering of its uneven batches."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from accelerate.utils import recursively_apply
from torch.utils._pytree import tree_leaves

from stoker.core.errors import ConfigError, quoted
from stoker.integrations.trainer_packing import packed_inputs, warn_if_documents_mix
from stoker.loader import Loader
from stoker.loading.view import LoaderView


@dataclass(frozen=True)
class ModelInputs:
    """Gives batches the form that Transformers' own collators do."""

    #: The model's arguments, or None if it is to get every column.
    accepted: list[str] | None
    label_names: list[str]
    packed: bool
    #: The model's arguments, if the rows are packed and something other than `packed_inputs` prepares them.
    check_packing_for: list[str] | None

    def of(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        if self.packed:
            return packed_inputs(batch, self.accepted or ())
        inputs = {name: v for name, v in batch.items() if self.accepted is None or name in self.accepted}
        if not inputs:
            raise ConfigError(
                f"The model takes none of the loader's columns, {quoted(batch)}. Give them the names of its "
                f"arguments with .rename(): {quoted(self.accepted or ())}."
            )
        for name in ("label", "label_ids"):
            if name in inputs:
                labels = inputs.pop(name)
                is_bool = isinstance(labels, torch.Tensor) and labels.dtype == torch.bool
                inputs.setdefault("labels", labels.long() if is_bool else labels)
        for name in inputs.keys() & {"input_ids", "labels", *self.label_names}:
            inputs[name] = _as_from_python(inputs[name])
        return inputs


def _as_from_python(values: Any) -> Any:
    """Losses and embeddings expect the types that torch gives to Python's numbers."""
    if not isinstance(values, torch.Tensor) or values.dtype == torch.bool or values.is_complex():
        return values
    return values.to(torch.get_default_dtype() if values.is_floating_point() else torch.int64)


class TrainerFeed:
    """What `get_train_dataloader` returns."""

    def __init__(self, loader: Loader, inputs: ModelInputs) -> None:
        self.loader, self._inputs = loader, inputs
        self.dataset, self.batch_size = loader.dataset, loader.batch_size
        self.set_epoch, self.report = loader.set_epoch, loader.report

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        is_collated = LoaderView(self.loader).options.collate_fn is not None
        arguments = self._inputs.check_packing_for
        for batch in self.loader:
            inputs = self._inputs.of(batch) if isinstance(batch, Mapping) and not is_collated else batch
            if arguments is not None and isinstance(inputs, Mapping):
                warn_if_documents_mix(inputs, arguments)
                arguments = None
            yield inputs


class EvaluationFeed(TrainerFeed):
    """Also gathers results, which Accelerate does only where all ranks' batches are equally large."""

    #: Read by Accelerate's gradient state. -1 tells it to cut nothing off the last batch.
    end_of_dataloader, remainder = False, -1

    def __init__(self, loader: Loader, inputs: ModelInputs, accelerator: Any) -> None:
        super().__init__(loader, inputs)
        self._accelerator = accelerator
        #: The rows in this process's batch, and how many of them count. Stand-ins, which come last, do not.
        self._rows = self._counting = 0
        #: Whether this process is the first with its share. Those of a tensor-parallel group have the same.
        self._speaks = True
        #: For each step, the rows that count on each process.
        self._counts: list[list[int]] = []
        self._loss_comes_next = False

    @property
    def total(self) -> int:
        return sum(map(sum, self._counts))

    def __iter__(self) -> Iterator[Any]:
        ranks = self._from_all(LoaderView(self.loader).rank)
        self._speaks = ranks.index(LoaderView(self.loader).rank) == self._accelerator.process_index
        self._counts = []
        steps = self._steps()
        coming = next(steps, None)
        # Accelerate asks the latest to register. That must not be the loader, which is a step ahead.
        self._accelerator.gradient_state._add_dataloader(self)
        try:
            while coming is not None:
                # `len` does not tell the last step, since a batch that lost every row may be omitted.
                (inputs, self._rows, repeated), coming = coming, next(steps, None)
                self.end_of_dataloader = coming is None
                self._counting = self._rows - repeated if self._speaks else 0
                self._counts.append(self._from_all(self._counting))
                yield inputs
        finally:
            self._accelerator.gradient_state._remove_dataloader(self)

    def _steps(self) -> Iterator[tuple[Any, int, int]]:
        rows, repeated, step, view = 0, 0, None, LoaderView(self.loader)
        is_uneven = not view.options.equal_steps and self._accelerator.num_processes > 1
        for inputs in super().__iter__():
            step = inputs, view.stats.rows - rows, view.stats.repeated - repeated
            rows, repeated = view.stats.rows, view.stats.repeated
            if is_uneven:
                self._others_go_on(step, is_done=False)
            yield step
        # A rank whose share of a stream has ended repeats its last batch, of which no row counts.
        while is_uneven and self._others_go_on(step, is_done=True) and step:
            yield step[0], step[1], step[1]

    def _others_go_on(self, step: object, *, is_done: bool) -> bool:
        if not all(self._from_all(int(step is not None))):
            raise ConfigError("The stream has too few rows to give every process a batch. Evaluate on more.")
        return not all(self._from_all(int(is_done)))

    def predicted(self, outputs: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        """Takes note of a prediction step's loss, logits and labels, which are gathered in that order."""
        self._loss_comes_next = outputs[0] is not None
        return outputs

    def gather(self, values: Any) -> Any:
        """All processes' values for the rows that count."""
        if self._loss_comes_next:
            # The batch's mean loss, repeated for a batch size that is not ours.
            self._loss_comes_next, values = False, values.mean().repeat(self._rows)
        only_tensors = all(isinstance(leaf, torch.Tensor | None) for leaf in tree_leaves(values))
        if not only_tensors and self._accelerator.num_processes > 1:
            raise ConfigError(
                "Only tensors can be gathered from a loader's uneven batches, even with "
                "eval_use_gather_object. Make the model's outputs and labels tensors."
            )
        return recursively_apply(self._gather_tensor, values)

    def _gather_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = torch.atleast_1d(tensor)
        if len(tensor) == self._rows or not self._speaks:
            tensor = tensor[: self._counting]
        sizes = self._from_all(len(tensor))
        most = max(*sizes, 1)
        padded = tensor.new_zeros((most, *tensor.shape[1:]))
        padded[: len(tensor)] = tensor
        parts = self._accelerator.gather(padded).split(most)
        return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])

    def _from_all(self, number: int) -> list[int]:
        return self._accelerator.gather(torch.tensor([number], device=self._accelerator.device)).tolist()

    def by_share(self, gathered: Any, concatenated: bool) -> Any:
        """Results that were gathered step by step, share by share: without `shuffle`, the dataset's order."""
        counts = np.array(self._counts)
        if gathered is None or counts.shape[1] == 1:
            return gathered

        def pick(value: Any, rows: Any, out_of: int) -> Any:
            def take(array: Any) -> Any:
                return array[rows] if len(array) == out_of else array

            return recursively_apply(take, value, test_type=lambda each: isinstance(each, np.ndarray))

        if concatenated:
            owners = np.repeat(np.tile(np.arange(counts.shape[1]), len(counts)), counts.ravel())
            return pick(gathered, np.argsort(owners, kind="stable"), len(owners))
        ends = counts.cumsum(axis=1)
        return [
            pick(batch, slice(ends[step, process] - count, ends[step, process]), ends[step, -1])
            for process in range(counts.shape[1])
            for step, batch in enumerate(gathered)
            if (count := counts[step, process])
        ]
