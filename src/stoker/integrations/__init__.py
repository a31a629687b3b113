"""Stoker inside training frameworks."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stoker.integrations.trainer import Trainer

__all__ = ["Trainer"]


def __getattr__(name: str) -> Any:
    # Importing Transformers takes seconds, and it need not be installed.
    if name == "Trainer":
        return importlib.import_module("stoker.integrations.trainer").Trainer
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
