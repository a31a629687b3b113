"""Corrects Lightning's count of an epoch's batches after a resume on another world size or batch size.

Lightning goes on from the old run's count and ends the epoch at today's `len`, which would leave rows out.
It hands a loader nothing but `sampler.set_epoch`, so its loop is found among that call's callers.
"""

from __future__ import annotations

import inspect
from typing import Any


def recount(loader: object, done: int | None) -> None:
    """`done` is the steps of today's size that the restored epoch has behind it, or None if it is over."""
    loop = _calling_fit_loop()
    loaders: Any = getattr(getattr(loop, "_combined_loader", None), "flattened", ())
    if len(loaders) != 1 or loaders[0] is not loader:
        return
    counts = loop.epoch_loop.batch_progress.current
    shift = (loop.max_batches if done is None else min(done, loop.max_batches)) - counts.ready
    for name in ("ready", "started", "processed", "completed"):
        setattr(counts, name, getattr(counts, name) + shift)


def _calling_fit_loop() -> Any:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").endswith(".loops.fit_loop"):
            return frame.f_locals.get("self")
        frame = frame.f_back
    return None
