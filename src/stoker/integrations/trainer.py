"""`stoker.integrations.Trainer`."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

try:
    import accelerate  # noqa: F401
    import transformers
    from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR
except ModuleNotFoundError as error:
    raise ImportError(
        f'The Trainer adapter needs {error.name}. Install the extra: pip install "stoker[transformers]".'
    ) from error

from stoker.core.errors import ConfigError, describe, printable, warn
from stoker.dataset import Dataset
from stoker.integrations.trainer_arguments import (
    changes_to_loader,
    column_to_bucket_by,
    options_for_dataset,
    options_for_stream,
)
from stoker.integrations.trainer_feed import EvaluationFeed, ModelInputs, TrainerFeed
from stoker.integrations.trainer_packing import is_packed, needs_packed_inputs
from stoker.loader import Loader
from stoker.loading.view import LoaderView
from stoker.streaming import Stream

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
    """Transformers' `Trainer`, which also takes a `stoker.Loader`, `Dataset` or `Stream` for any dataset.

    A loader's own settings hold. For a dataset, they come from the `TrainingArguments`. Checkpoints hold the
    loader's state, so a resume replays no data, and evaluation counts each row once on any number of ranks.

    Columns that the model does not take are left out, and `label` becomes `labels`. Predictions are in the
    dataset's order unless the loader reorders its rows, and on several ranks only tensors are gathered. The
    loader's state is `stoker_loader.json` in the checkpoint, and `get_train_dataloader().report()` gives the
    report.

    Rows packed with `style="transformers"` reach the model as they are. Other packed rows get that form if
    the collator is `DataCollatorForLanguageModeling(mlm=False)`. Any other collator gets a warning if its
    output does not keep the documents apart.
    """

    _train_batch_size: int
    _feed: TrainerFeed | None = None
    _resumption: _Resumption | None = None
    _checkpoint: str | None = None
    #: All that `_feed` was made from.
    _feed_is_for: tuple[Any, ...] = ()
    #: The global step and the loader's state from before the batches that are now being trained on.
    _settled: tuple[int, Callable[[], dict[str, Any]]] | None = None

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self.train_dataset, Loader):
            # The search of `auto_find_batch_size` starts here.
            self._train_batch_size = self.train_dataset.batch_size
        return super().train(*args, **kwargs)

    def get_train_dataloader(self) -> Any:
        data = self.train_dataset
        if not isinstance(data, Loader | Dataset | Stream):
            self._feed = None
            return super().get_train_dataloader()
        if not hasattr(transformers.Trainer, "get_resumed_dataloader"):
            raise ConfigError(
                f"Transformers {transformers.__version__} is too old to train from a loader. "
                'Upgrade it: pip install "stoker[transformers]".'
            )
        options = self._training_options(data)
        # Asking again gives the loader that has trained, and so its report.
        if self._feed is None or self._feed_is_for != (data, self.data_collator, options):
            self._feed = TrainerFeed(*self._loader(data, options))
            self._feed_is_for = (data, self.data_collator, options)
        LoaderView(self._feed.loader).check_for("the Trainer", trains=True)
        if isinstance(data, Loader):
            self._train_batch_size = self._feed.batch_size
        return self._feed

    def _training_options(self, data: Loader | Dataset | Stream) -> dict[str, Any]:
        args, size = self.args, self._train_batch_size
        if not isinstance(data, Loader):
            options, dataset = options_for_dataset(args, size, training=True), data
        else:
            options, dataset = changes_to_loader(args, data, size), data.dataset
            if LoaderView(data).options.bucket_by is not None:
                return options
        if isinstance(dataset, Stream):
            return options | options_for_stream(args, data)
        column = column_to_bucket_by(args, dataset, self.processing_class)
        if column and self._checkpoint and not args.ignore_data_skip:
            saved = _read_state(Path(self._checkpoint))["loader"]
            if saved.get("bucket_by") is None:
                warn("the checkpoint's run did not group rows by length, so this one does not either.")
                return options
        return {**options, "bucket_by": column} if column else options

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        data = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        feed = self._evaluation_feed(self.eval_dataset if data is None else data)
        return super().get_eval_dataloader(eval_dataset) if feed is None else feed

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        feed = self._evaluation_feed(test_dataset)
        return super().get_test_dataloader(test_dataset) if feed is None else feed

    def _evaluation_feed(self, data: Any) -> EvaluationFeed | None:
        if not isinstance(data, Loader | Dataset | Stream):
            return None
        args = self.args
        if isinstance(data, Loader):
            # Results are gathered in every step, so all ranks must make each. Every row still counts once.
            options: dict[str, Any] = {} if LoaderView(data).options.equal_steps else {"equal_steps": True}
        else:
            options = options_for_dataset(args, args.eval_batch_size, training=False)
        if isinstance(data.dataset if isinstance(data, Loader) else data, Stream):
            # A stream's shares cannot be made equal, so the feed keeps the ranks in step.
            is_endless = isinstance(data, Loader) and LoaderView(data).options.steps
            options = {} if is_endless else options | {"equal_steps": False}
        loader, inputs = self._loader(data, options)
        if loader is self.train_dataset:
            # Training must keep its place.
            loader = copy.copy(loader)
            loader.set_epoch(0)
        return EvaluationFeed(loader, inputs, self.accelerator)

    def _loader(self, data: Loader | Dataset | Stream, options: dict[str, Any]) -> tuple[Loader, ModelInputs]:
        """A loader with these options, and the way from its batches to the model's inputs."""
        self._set_signature_columns_if_needed()
        collator = None if self.data_collator is transformers.default_data_collator else self.data_collator
        own = LoaderView(data).options.collate_fn if isinstance(data, Loader) else None
        dataset = data.dataset if isinstance(data, Loader) else data
        applies = bool(own) or not isinstance(data, Loader)
        packed = needs_packed_inputs(dataset, own or collator, self._signature_columns, applies=applies)
        accepted = self._signature_columns if packed or self.args.remove_unused_columns else None
        checked = self._signature_columns if is_packed(dataset) and not packed else None
        inputs = ModelInputs(accepted, self.label_names, packed, checked)
        if isinstance(data, Loader):
            automatic = type(collator) is transformers.DataCollatorWithPadding and self.processing_class
            if collator and not (automatic or own or packed):
                warn("`data_collator` is not applied to a loader. Pass it to the loader as `collate_fn`.")
            options = {**options, "collate_fn": None} if own and packed else options
            return (Loader(dataset, **vars(LoaderView(data).options) | options) if options else data), inputs
        if self.get_tp_size() * self.get_cp_size() * self.get_sp_size() > 1:
            raise ConfigError(
                "Some processes of this model must get the same rows. Pass a stoker.Loader whose `rank` and "
                "`world_size` are those of the data-parallel group."
            )
        collate_fn = self._get_collator_with_removed_columns(collator) if collator and not packed else None
        return Loader(data, **options, collate_fn=collate_fn), inputs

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
        self._checkpoint, self._resumption, self._settled = resume_from_checkpoint, None, None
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
        saved = _read_state(folder)
        global_step, pace, lead = saved["global_step"], saved["pace"], saved["lead"]
        loader.load_state_dict(saved["loader"])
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

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        if self._feed is not None:
            self._settled = (self.state.global_step, LoaderView(self._feed.loader).state_for_later())
        return super().get_batch_samples(*args, **kwargs)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        # Ours comes first, so that a checkpoint that has trainer_state.json has it too.
        if self._feed is not None:
            step, loader = self.state.global_step, self._feed.loader
            # A checkpoint from the middle of a step lacks what that step's batches would have taught.
            settled_at, settled = self._settled or (None, loader.state_dict)
            # Every rank asks, since a stream's state is put together from all of theirs.
            saved = {
                "version": _VERSION,
                "loader": settled() if settled_at == step else loader.state_dict(),
                "global_step": step,
                "pace": self._pace(loader),
                "lead": self._resumption.lead if self._resumption else 0,
            }
            folder = Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{step}")
            if self.args.should_save:
                folder.mkdir(parents=True, exist_ok=True)
                (folder / STATE_FILE).write_text(json.dumps(saved))
        super()._save_checkpoint(model, trial)


def _read_state(checkpoint: Path) -> dict[str, Any]:
    try:
        saved = json.loads((checkpoint / STATE_FILE).read_text())
        if saved["version"] > _VERSION:
            raise ValueError("a newer Stoker wrote it")
        return {
            "loader": dict(saved["loader"]),
            **{key: saved[key] for key in ("global_step", "pace", "lead")},
        }
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ConfigError(
            f"{printable(checkpoint / STATE_FILE)} should say which rows the run had, but cannot be read "
            f"({describe(error)}). Set ignore_data_skip=True to start the checkpoint's epoch again."
        ) from error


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
