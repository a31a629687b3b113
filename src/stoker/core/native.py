"""The compiled modules, any of which may be missing."""

from __future__ import annotations

import importlib
from typing import Any


def native_module(name: str) -> Any:
    """Returns the module that `native/<name>` builds, or None if it was not built."""
    try:
        return importlib.import_module(f"stoker._{name}")
    except ImportError:
        return None
