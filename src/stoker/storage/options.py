"""The options that every reader takes for remote data.

`storage_options` takes obstore's store and client options in one dict; fsspec's `anon`, `endpoint_url`,
`key`, `secret`, `token`, `profile`, `requester_pays`, `use_ssl` and `verify`; and `headers`, `read_timeout`
and `max_retries`. `cache_size` counts 4 KiB blocks, for all ranks and datasets that share the folder.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stoker.core.errors import ConfigError
from stoker.core.sizes import parse_bytes
from stoker.storage.home import cache_home

Commits = dict[tuple[str, str], str]
_shared_commits: ContextVar[Commits] = ContextVar("shared_commits")


@contextlib.contextmanager
def at_one_commit() -> Iterator[None]:
    """All options that are made inside the block see a dataset on the Hub at the same commit."""
    token = _shared_commits.set(_shared_commits.get({}))
    try:
        yield
    finally:
        _shared_commits.reset(token)


@dataclass(frozen=True)
class StorageOptions:
    """A reader's `storage_options`, `cache_dir` and `cache_size`. Make one for each opened dataset."""

    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)
    cache_dir: str | os.PathLike[str] | None = None
    cache_size: int | str | None = None
    #: Tells this dataset's entries in the cache from those of others. Listing files sets it.
    dataset: str = field(default="", repr=False, compare=False)
    #: When the dataset was opened, in nanoseconds. What was cached earlier may be out of date.
    opened: int = field(default_factory=time.time_ns, repr=False, compare=False)
    #: The ZIP archives that the dataset has opened, by address. None marks an address that is no archive.
    archives: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)
    #: The commit at which it reads each dataset and revision on Hugging Face's Hub.
    commits: Commits = field(default_factory=lambda: _shared_commits.get({}), repr=False, compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.storage_options, Mapping | None):
            raise ConfigError(f"storage_options takes a dict, not {type(self.storage_options).__name__}.")
        if self.cache_dir is not None:
            if not isinstance(self.cache_dir, str | os.PathLike) or "://" in os.fspath(self.cache_dir):
                raise ConfigError("cache_dir takes the path of a local folder.")
            object.__setattr__(self, "cache_dir", Path(self.cache_dir).expanduser().absolute())
        self.cache_bytes  # noqa: B018

    @property
    def caches(self) -> bool:
        return self.cache_bytes != 0 and (self.cache_dir is not None or self.cache_size is not None)

    @property
    def cache_folder(self) -> Path:
        return cache_home("remote") if self.cache_dir is None else Path(self.cache_dir)

    @property
    def cache_bytes(self) -> int | None:
        if self.cache_size is None or self.cache_size == 0:
            return None if self.cache_size is None else 0
        return parse_bytes(self.cache_size, "cache_size")
