"""Finds the folder in which caches are kept."""

from __future__ import annotations

import os
from pathlib import Path


def cache_home(part: str) -> Path:
    """A subfolder of the user's cache: "indexes", "remote" or "rows". It may not exist yet."""
    home = os.environ.get("STOKER_CACHE_DIR")
    if not home:
        import platformdirs

        home = platformdirs.user_cache_dir("stoker")
    return Path(home).expanduser().absolute() / part
