"""Recognises folders whose files are pieces of one dataset, so that they are not taken for a row each."""

from __future__ import annotations

import contextlib
import os
import re

from stoker.storage import Listing, display, is_remote
from stoker.storage.addresses import address_of

_ZARR_METADATA = ("zarr.json", ".zgroup", ".zarray")
_ZARR_2_CHUNK = re.compile(r"(^|/)0(\.0)*$")


def format_by_path(path: str | os.PathLike[str]) -> str | None:
    """Tells Lance and Zarr without listing their files, where the name or a local folder shows them."""
    if match := re.search(r"\.(lance|zarr)(?:(?<=zarr)\.zip)?/*$", display(path)):
        return match[1]
    marks = () if is_remote(path) else (os.path.join(address_of(path), name) for name in _ZARR_METADATA)
    return "zarr" if any(map(os.path.isfile, marks)) else None


def is_zarr(listing: Listing) -> bool:
    names = listing.names()
    if any(name.rpartition("/")[2] == "zarr.json" for name in names):
        return True
    # Format 2 keeps its metadata in hidden files, which are not listed.
    first = next((index for index, name in enumerate(names) if _ZARR_2_CHUNK.search(name)), None)
    with contextlib.suppress(FileNotFoundError, PermissionError):
        return first is not None and bool(listing.file(first).sibling(".zarray"))
    return False
