"""Addresses that lead into ZIP archives, such as `photos.zip/cat/1.jpg`."""

from __future__ import annotations

import contextlib
import posixpath
import re
from collections.abc import Sequence
from dataclasses import replace
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from stoker.core.ranges import bounds_of
from stoker.storage.addresses import is_http
from stoker.storage.binary import binary_array
from stoker.storage.file import open_file, read_loose_files
from stoker.storage.options import StorageOptions
from stoker.storage.zips import Archive

_ZIP = re.compile(r"\.zip(?=/|$)", re.IGNORECASE)


def locate(address: str, options: StorageOptions) -> tuple[Archive, str] | None:
    """The archive that an address names or leads into, and the path inside it. None if there is none."""
    on_web = is_http(address)
    path, mark, query = address.partition("?") if on_web else (address, "", "")
    for match in _ZIP.finditer(path):
        if archive := _archive_at(path[: match.end()] + mark + query, options):
            inner = path[match.end() :].strip("/")
            return archive, unquote(inner, errors="surrogateescape") if on_web else inner
    return None


def _archive_at(address: str, options: StorageOptions) -> Archive | None:
    if address not in options.archives:
        file = None
        # A folder may be called "photos.zip" too, and a store answers for one as for a missing key.
        with contextlib.suppress(FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError):
            file = open_file(address, replace(options, archives={}))
        is_marker = file is not None and file.remote and not file.size
        options.archives[address] = Archive.of(file) if file and not is_marker else None
    return options.archives[address]


def read_whole_files(
    addresses: Sequence[str], options: StorageOptions, stamps: Sequence[tuple[int, str] | None] = ()
) -> tuple[pa.LargeBinaryArray, dict[int, Exception]]:
    """Files at absolute paths or URLs, fetched together, and the errors of those that failed, by index."""
    members: dict[Archive, dict[int, str]] = {}
    for at, address in enumerate(addresses):
        if ".zip/" in address.lower() and (found := locate(address, options)):
            members.setdefault(found[0], {})[at] = posixpath.normpath(found[1])
    if not members:
        return read_loose_files(addresses, options, stamps)
    results: dict[int, bytes | Exception] = {}
    for archive, names in members.items():
        results.update(zip(names, archive.read(list(names.values())), strict=True))
    if loose := [at for at in range(len(addresses)) if at not in results]:
        data, faults = read_loose_files(
            [addresses[at] for at in loose], options, stamps and [stamps[at] for at in loose]
        )
        results.update((at, faults.get(n) or data[n].as_py()) for n, at in enumerate(loose))
    files = [one if isinstance(one := results[at], bytes) else b"" for at in range(len(addresses))]
    offsets = bounds_of(np.fromiter(map(len, files), np.int64, len(files)))
    failed = {at: one for at, one in results.items() if isinstance(one, Exception)}
    return binary_array(b"".join(files), offsets), failed
