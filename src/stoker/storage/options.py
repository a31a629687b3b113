"""The options that every reader takes for remote data."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class StorageOptions:
    """A reader's `storage_options`, `cache_dir` and `cache_size`, as the user gave them."""

    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)
    cache_dir: str | os.PathLike[str] | None = None
    cache_size: int | str | None = None
