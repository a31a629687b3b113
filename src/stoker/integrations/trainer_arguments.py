"""Turns Transformers' `TrainingArguments` into a loader's options, and refuses those that cannot apply."""

from __future__ import annotations

from typing import Any

from stoker.core.errors import ConfigError, quoted, warn
from stoker.dataset import Dataset
from stoker.loader import Loader
from stoker.loading.view import LoaderView

_STRATEGIES = ("random", "sequential", "group_by_length")


def options_for_dataset(args: Any, batch_size: int, *, training: bool) -> dict[str, Any]:
    if args.accelerator_config.split_batches:
        if batch_size % args.world_size:
            raise ConfigError(
                f"split_batches=True divides a batch of {batch_size} among {args.world_size} processes. "
                "Make the batch size a multiple of their number."
            )
        batch_size //= args.world_size
    return {
        "batch_size": batch_size,
        "shuffle": training and _strategy(args) != "sequential",
        "drop_last": args.dataloader_drop_last,
        "seed": args.seed if args.data_seed is None else args.data_seed,
        # 0 is the default, and so says nothing of what the user wants.
        "num_workers": args.dataloader_num_workers or None,
    }


def options_for_stream(args: Any, data: object) -> dict[str, Any]:
    """The Trainer plans its schedule by a loader's length, so a stream gets one loop of all the steps."""
    if _strategy(args) == "group_by_length":
        raise ConfigError(
            'A stream cannot be grouped by length. Leave out "group_by_length", and pack it instead.'
        )
    if isinstance(data, Loader) and LoaderView(data).options.steps:
        return {}
    if args.max_steps <= 0:
        raise ConfigError("A stream has no length. Set max_steps, or pass a stoker.Loader that has `steps`.")
    return {"steps": args.max_steps * args.gradient_accumulation_steps, "equal_steps": True}


def changes_to_loader(args: Any, loader: Loader, batch_size: int) -> dict[str, Any]:
    """The options of a training loader that the arguments ask to change. Its other options hold."""
    options = LoaderView(loader).options
    if _strategy(args) == "sequential" and options.shuffle:
        raise ConfigError(
            'train_sampling_strategy="sequential" contradicts the loader. Leave out its shuffle.'
        )
    if args.accelerator_config.split_batches and args.world_size > 1:
        raise ConfigError(
            "A loader's batch_size counts the rows of one process, so split_batches=True cannot apply. "
            "Divide batch_size by the number of processes, and leave out split_batches."
        )
    if args.data_seed not in (None, options.seed):
        warn(f"data_seed={args.data_seed} is not applied to a loader. Pass it to the loader as `seed`.")
    changes: dict[str, Any] = {}
    if args.dataloader_drop_last and not options.drop_last:
        changes["drop_last"] = True
    if args.auto_find_batch_size and batch_size < options.batch_size:
        changes["batch_size"] = batch_size
    return changes


def column_to_bucket_by(args: Any, dataset: Dataset, processor: Any) -> str | None:
    """The column by which Transformers would group rows of similar length, if it is asked to."""
    if _strategy(args) != "group_by_length":
        return None
    main_input = getattr(processor, "model_input_names", ["input_ids"])[0]
    columns = dataset.columns
    if columns is None and len(dataset):
        # What a function returns is known only from a row.
        columns = list(dataset[0])
    for name in (args.length_column_name, main_input):
        if name in (columns or ()):
            return name
    raise ConfigError(
        f'train_sampling_strategy="group_by_length" needs a column {quoted([args.length_column_name])} or '
        f"{quoted([main_input])}, but there are only {quoted(columns or ())}. Set length_column_name."
    )


def _strategy(args: Any) -> str:
    if args.train_sampling_strategy not in _STRATEGIES:
        raise ConfigError(
            f"train_sampling_strategy={quoted([args.train_sampling_strategy])} cannot be used with Stoker's "
            f"data. Choose one of {quoted(_STRATEGIES)}."
        )
    return args.train_sampling_strategy
