"""Keeps made data from one run to the next."""

from __future__ import annotations

import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.harness.process import apart
from benchmarks.harness.workload import Settings


def made(settings: Settings, name: str, write: Callable[..., None], *args: Any) -> Path:
    """The folder that `write(folder, *args)` fills, unless an earlier run has."""
    folder = settings.work / "data" / f"{name}-{hashlib.sha256(repr(args).encode()).hexdigest()[:10]}"
    if not folder.exists():
        draft = folder.with_suffix(f".{os.getpid()}.draft")
        draft.mkdir(parents=True)
        try:
            apart(settings.work, write, draft, *args)
            # Writing back would otherwise take CPU time from whichever contender runs first.
            os.sync()
            draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return folder
