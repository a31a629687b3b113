"""`stoker.integrations.Trainer`."""

from __future__ import annotations

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

try:
    import accelerate  # noqa: F401
    import transformers
except ModuleNotFoundError as error:
    raise ImportError(
        f'The Trainer adapter needs {error.name}. Install the extra: pip install "stoker[transformers]".'
    ) from error

from stoker.core.errors import ConfigError, describe, printable, warn
from stoker.dataset import Dataset
from stoker.integrations.trainer_feed import EvaluationFeed, TrainerFeed
from stoker.loader import Loader, LoaderView

#: The file in each checkpoint folder.
STATE_FILE = "stoker_loader.json"
_VERSION = 1


@dataclass(frozen=True)
class _Resumption:
    epoch: int
    #: The batches that the Trainer is to count as done in that epoch.
    batches: int
    #: How far the global step is ahead of a run that had always had today's world size and batch size.
    lead: int


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """Transformers' `Trainer`, which also takes a `stoker.Loader` or a `stoker.Dataset` for any dataset.

    A loader's own settings hold. For a dataset, they come from the `TrainingArguments`. Checkpoints hold the
    loader's state, so a resume replays no data, and evaluation counts each row once on any number of ranks.
    """

    _train_batch_size: int
    _feed: TrainerFeed | None = None
    _resumption: _Resumption | None = None
    _checkpoint: str | None = None

    def get_train_dataloader(self) -> Any:
        self._feed = None
        if not isinstance(self.train_dataset, Loader | Dataset):
            return super().get_train_dataloader()
        if not hasattr(transformers.Trainer, "get_resumed_dataloader"):
            raise ConfigError(
                f"Transformers {transformers.__version__} is too old to train from a loader. "
                'Upgrade it: pip install "stoker[transformers]".'
            )
        loader = self._loader(self.train_dataset, self._train_batch_size, training=True)
        self._train_batch_size = loader.batch_size
        self._feed = TrainerFeed(loader, self._accepted_columns())
        return self._feed

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        data = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        feed = self._evaluation_feed(self.eval_dataset if data is None else data)
        return super().get_eval_dataloader(eval_dataset) if feed is None else feed

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        feed = self._evaluation_feed(test_dataset)
        return super().get_test_dataloader(test_dataset) if feed is None else feed

    def _evaluation_feed(self, data: Any) -> EvaluationFeed | None:
        if not isinstance(data, Loader | Dataset):
            return None
        loader = self._loader(data, self.args.eval_batch_size, training=False)
        if loader is self.train_dataset:
            # Training must keep its place.
            loader = copy.copy(loader)
            loader.set_epoch(0)
        return EvaluationFeed(loader, self._accepted_columns(), self.accelerator)

    def _loader(self, data: Loader | Dataset, batch_size: int, training: bool) -> Loader:
        args = self.args
        collator = None if self.data_collator is transformers.default_data_collator else self.data_collator
        if isinstance(data, Loader):
            automatic = type(collator) is transformers.DataCollatorWithPadding and self.processing_class
            if collator and not automatic and not LoaderView(data).has_collate_fn:
                warn("`data_collator` is not applied to a loader. Pass it to the loader as `collate_fn`.")
            return data
        if self.get_tp_size() * self.get_cp_size() * self.get_sp_size() > 1:
            raise ConfigError(
                "Some processes of this model must get the same rows. Pass a stoker.Loader whose `rank` and "
                "`world_size` are those of the data-parallel group."
            )
        return Loader(
            data,
            batch_size,
            shuffle=training and args.train_sampling_strategy != "sequential",
            drop_last=args.dataloader_drop_last,
            seed=args.seed if args.data_seed is None else args.data_seed,
            collate_fn=collator and self._get_collator_with_removed_columns(collator),
        )

    def _accepted_columns(self) -> list[str] | None:
        self._set_signature_columns_if_needed()
        return self._signature_columns if self.args.remove_unused_columns else None

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(feed := dataloader, EvaluationFeed):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        step, compute, concatenated = (
            self.prediction_step,
            self.compute_metrics,
            self.args.eval_do_concat_batches,
        )

        def compute_by_share(results: Any) -> Any:
            names = ("predictions", "label_ids", "inputs", "losses")
            ordered = {name: feed.by_share(getattr(results, name), concatenated) for name in names}
            return compute(transformers.EvalPrediction(**ordered))

        with _replaced(
            self,
            gather_function=feed.gather,
            prediction_step=lambda *given, **named: feed.predicted(step(*given, **named)),
            compute_metrics=compute if compute is None or self.args.batch_eval_metrics else compute_by_share,
        ):
            output = super().evaluation_loop(feed, *args, **kwargs)
        return output._replace(
            predictions=feed.by_share(output.predictions, concatenated),
            label_ids=feed.by_share(output.label_ids, concatenated),
            num_samples=feed.total,
        )

    # Transformers works out where to resume from the global step, and skips batches up to there. The methods
    # below take the place from the loader's state instead, which also holds on another world size.

    def _inner_training_loop(self, *args: Any, resume_from_checkpoint: Any = None, **kwargs: Any) -> Any:
        self._checkpoint, self._resumption = resume_from_checkpoint, None
        return super()._inner_training_loop(*args, resume_from_checkpoint=resume_from_checkpoint, **kwargs)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        epochs, updates, *others, max_steps = super().set_initial_training_values(args, dataloader)
        if self._feed is not None and self._checkpoint and not args.ignore_data_skip:
            self._resumption = self._restore(self._feed.loader, Path(self._checkpoint), updates)
            if args.max_steps > 0:
                epochs = -(-(max_steps - self._resumption.lead) // updates)
            else:
                max_steps += self._resumption.lead
        return epochs, updates, *others, max_steps

    def _restore(self, loader: Loader, folder: Path, updates: int) -> _Resumption:
        try:
            saved = json.loads((folder / STATE_FILE).read_text())
            if saved["version"] > _VERSION:
                raise ValueError("a newer Stoker wrote it")
            state, global_step, pace, lead = (saved[key] for key in ("loader", "global_step", "pace", "lead"))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ConfigError(
                f"{printable(folder / STATE_FILE)} should say which rows the run had, but cannot be read "
                f"({describe(error)}). Set ignore_data_skip=True to start the checkpoint's epoch again."
            ) from error
        loader.load_state_dict(state)
        (epoch, left), accumulation = LoaderView(loader).next_loop(), self.args.gradient_accumulation_steps
        if pace != self._pace(loader):
            lead = global_step + -(-left // accumulation) - (epoch + 1) * updates
        return _Resumption(epoch, (len(loader) - left) // accumulation * accumulation, lead)

    def _pace(self, loader: Loader) -> list[int]:
        return [len(loader), self.args.gradient_accumulation_steps]

    def _init_training_state(self, *args: Any, **kwargs: Any) -> Any:
        place = super()._init_training_state(*args, **kwargs)
        return (self._resumption.epoch, self._resumption.batches) if self._resumption else place

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader if self._resumption else super().get_resumed_dataloader(dataloader, num_batches)

    def _save_rng_state(self, output_dir: str) -> None:
        # This runs before trainer_state.json is written, so a checkpoint that has that file has ours too.
        super()._save_rng_state(output_dir)
        if self._feed is not None and self.args.should_save:
            saved = {
                "version": _VERSION,
                "loader": self._feed.loader.state_dict(),
                "global_step": self.state.global_step,
                "pace": self._pace(self._feed.loader),
                "lead": self._resumption.lead if self._resumption else 0,
            }
            Path(output_dir, STATE_FILE).write_text(json.dumps(saved))


@contextmanager
def _replaced(target: object, **attributes: Any) -> Iterator[None]:
    """Unlike overriding, this holds whatever a user's subclass overrides in turn."""
    before = {name: value for name, value in vars(target).items() if name in attributes}
    vars(target).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            vars(target).pop(name, None)
        vars(target).update(before)
