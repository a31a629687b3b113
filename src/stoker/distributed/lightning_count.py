"""Keeps a loader and Lightning agreed on where an epoch stands, above all after a resume on other sizes.

Lightning goes on from the old run's count and ends the epoch at today's `len`, which would leave rows out. It
has no hook through which a loader can reach the trainer: it only calls `sampler.set_epoch`. So the trainer is
found among the callers of that method. The count is private to Lightning, and where a release has moved it,
the resume is refused.
"""

from __future__ import annotations

import inspect
import math
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from stoker.core.errors import ConfigError, warn

if TYPE_CHECKING:
    from stoker.loading.view import LoaderView

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_COUNTS = ("ready", "started", "processed", "completed")
#: Beside a loader that has no length, an epoch is taken to hold at most so many passes.
_MOST_PASSES = 1 << 20


@dataclass(frozen=True)
class Fit:
    """A training loader's part in Lightning's `fit`, at the start of one of Lightning's epochs."""

    #: Lightning starts a loader again for as long as a longer one has batches. Each pass is an epoch of the
    #: loader, so Lightning's epoch `e` begins with the loader's `e * passes`.
    passes: int = 1
    is_mid_epoch: bool = False
    #: The loader's state in the checkpoint, if Lightning has failed to load it. It loads states only while it
    #: sets up the data, and `estimated_stepping_batches` makes it do so before it has read them.
    forgotten_state: Any = None
    #: False for a loader that is not being fitted on.
    trains: bool = False


def announced_epoch(view: LoaderView, epoch: int) -> int:
    """Returns the loader's epoch for the one that `sampler.set_epoch` was given, by Lightning or a script."""
    loader, (trainer, _) = view.loader, _calling_trainer()
    fit = _fit_of(loader)
    if trainer is not None:
        view.check_for("Lightning", trains=fit.trains)
    if fit.forgotten_state:
        loader.load_state_dict(fit.forgotten_state)
    restored = view.restored_epoch
    if fit.passes > 1:
        epoch = restored if restored is not None and fit.is_mid_epoch else epoch * fit.passes
    if trainer is not None and (left := view.steps_left_after_resize()) is not None:
        _recount(loader, len(loader) - left if epoch == restored else None)
    return epoch


def _fit_of(loader: Any) -> Fit:
    """Returns the defaults unless the caller is a Lightning trainer that is fitting on `loader`."""
    trainer, package = _calling_trainer()
    try:
        if trainer is None or trainer.state.fn != "fit":
            return Fit()
        loop, combined = trainer.fit_loop, trainer.fit_loop._combined_loader
        stateful = (
            [one for one in combined.flattened if hasattr(one, "load_state_dict")]
            if combined is not None
            else []
        )
        if not any(one is loader for one in stateful):
            return Fit()
        states = zip(stateful, loop._combined_loader_states_to_load if loop.restarting else (), strict=False)
        forgotten = next((state for one, state in states if one is loader), None)
        if len(combined.flattened) == 1 or combined._mode != "max_size_cycle":
            return Fit(forgotten_state=forgotten, trains=True)
        passes = math.ceil(min(loop.max_batches / len(loader), _MOST_PASSES))
        is_mid_epoch = 0 < loop.epoch_loop.batch_progress.current.ready < loop.max_batches
        return Fit(passes, is_mid_epoch, forgotten, trains=True)
    except AttributeError:
        warn(
            f"Lightning {sys.modules[package].__version__} does not keep its training loaders where Stoker "
            "looks for them, so a resume, or the shorter of two loaders, may repeat batches. Upgrade Stoker."
        )
        return Fit()


def _recount(loader: object, done: int | None) -> None:
    """Tells a Lightning trainer that is fitting on `loader` how many batches of the epoch are behind it.

    `done` is counted in batches of today's size, and is None if the restored epoch is over. Outside
    Lightning's `fit`, and with several training loaders, nothing happens.
    """
    trainer, package = _calling_trainer()
    try:
        if trainer is None or trainer.state.fn != "fit":
            return
        loop = trainer.fit_loop
        loaders: Any = () if loop._combined_loader is None else loop._combined_loader.flattened
        if len(loaders) != 1 or loaders[0] is not loader:
            return
        progress = loop.epoch_loop.batch_progress.current
        counts = {name: getattr(progress, name) for name in _COUNTS}
        shift = (loop.max_batches if done is None else min(done, loop.max_batches)) - counts["ready"]
        for name, count in counts.items():
            setattr(progress, name, count + shift)
    except AttributeError as error:
        raise ConfigError(
            "This checkpoint was saved with another batch size or number of devices, and Lightning "
            f"{sys.modules[package].__version__} does not keep its count of batches where Stoker can correct "
            "it, so rows would be lost. Resume with the sizes that it was saved with, or upgrade Stoker."
        ) from error


def _calling_trainer() -> tuple[Any, str]:
    """Returns the Lightning `Trainer` whose method led to this call and the name of its package, or None."""
    frame = inspect.currentframe()
    while frame is not None:
        for package in _PACKAGES:
            if str(frame.f_globals.get("__name__")).startswith(f"{package}."):
                owner = frame.f_locals.get("self")
                if isinstance(owner, sys.modules[package].Trainer):
                    return owner, package
        frame = frame.f_back
    return None, ""
