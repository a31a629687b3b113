"""Finds the folder of the caches on disk, and tracks whether the current read is building an index."""

from __future__ import annotations

import os
from contextvars import ContextVar
from pathlib import Path

#: True while an index is being built. The cache of remote bytes evicts what such a scan fetched before
#: anything else, since this rank may never read those bytes again.
scanning = ContextVar("scanning", default=False)


def cache_home(part: str) -> Path:
    """A subfolder of the user's cache: "indexes", "remote" or "rows". It may not exist yet."""
    home = os.environ.get("STOKER_CACHE_DIR")
    if not home:
        import platformdirs

        home = platformdirs.user_cache_dir("stoker")
    return Path(home).expanduser().absolute() / part
