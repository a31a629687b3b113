"""Corrects Lightning's count of an epoch's batches after a resume on another world size or batch size.

Lightning goes on from the old run's count and ends the epoch at today's `len`, which would leave rows out. It
has no hook through which a loader can reach the trainer: it only calls `sampler.set_epoch`. So the trainer is
found among the callers of that method. The count is private to Lightning, and where a release has moved it,
the resume is refused.
"""

from __future__ import annotations

import inspect
import sys
from typing import Any

from stoker.core.errors import ConfigError

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_COUNTS = ("ready", "started", "processed", "completed")


def recount(loader: object, done: int | None) -> None:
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
