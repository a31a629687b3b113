"""Where caches live, and how a file gets there whole or not at all."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def cache_home(part: str) -> Path:
    """A subfolder of the user's cache: "indexes", "remote" or "rows". It may not exist yet."""
    home = os.environ.get("STOKER_CACHE_DIR")
    if not home:
        import platformdirs

        home = platformdirs.user_cache_dir("stoker")
    return Path(home).expanduser().absolute() / part


def write_atomically(path: Path, pieces: Iterable[Any]) -> None:
    """Writes bytes-like pieces so that a reader, even after a crash, finds all of them or none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.urandom(6).hex()}.draft")
    try:
        with open(draft, "xb") as out:
            out.writelines(pieces)
        os.replace(draft, path)
    except BaseException:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise
