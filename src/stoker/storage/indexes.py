"""Indexes that took a scan to build, kept on disk until their file changes.

An index file is the line `stoker index 1`, the CRC-32 of all that follows the next line as 8 hex digits on
that line, a line of JSON, and the raw bytes of each array and bytes value that the JSON lists.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stoker.core.errors import printable, warn
from stoker.core.keys import digest
from stoker.storage.atomic import write_atomically
from stoker.storage.file import File
from stoker.storage.home import cache_home, scanning

#: Each value is a NumPy array of numbers, bytes, or anything that JSON holds (tuples come back as lists).
Index = dict[str, Any]

_MAGIC = b"stoker index 1\n"


def cached_index(
    kind: str, version: int, files: File | Sequence[File], build: Callable[[], Index], *settings: object
) -> Index:
    """Returns `build()`, or its saved result if the files, `kind`, `version` and settings are unchanged."""
    every = [files] if isinstance(files, File) else files
    if not all(file.version for file in every):
        return _scan(build)
    # The name leaves out the files' versions, so that a new index replaces the one that it outdates.
    path = cache_home("indexes") / f"{kind}-{digest(version, settings, [file.key for file in every])}"
    stamp = digest([(file.size, file.version) for file in every])
    index = _load(path, stamp)
    if index is None:
        index = _scan(build)
        try:
            write_atomically(path, _encode(index, stamp))
        except OSError as error:
            warn(
                f"Indexes cannot be kept in {printable(path.parent)} ({error.strerror}), so each run builds "
                "them again. Set STOKER_CACHE_DIR to a writable folder with free space."
            )
    return index


def _scan(build: Callable[[], Index]) -> Index:
    token = scanning.set(True)
    try:
        return build()
    finally:
        scanning.reset(token)


def _encode(index: Index, stamp: str) -> list[Any]:
    values, layout, payloads = {}, [], []
    for name, value in index.items():
        if isinstance(value, np.ndarray):
            payloads.append(value.tobytes())
            layout.append([name, len(payloads[-1]), value.dtype.str, value.shape])
        elif isinstance(value, bytes):
            payloads.append(value)
            layout.append([name, len(value), None, None])
        else:
            values[name] = value
    body = [json.dumps({"stamp": stamp, "values": values, "layout": layout}).encode() + b"\n", *payloads]
    checksum = 0
    for piece in body:
        checksum = zlib.crc32(piece, checksum)
    return [_MAGIC, b"%08x\n" % checksum, *body]


def _load(path: Path, stamp: str) -> Index | None:
    """Reads a saved index. Returns None if it is missing, outdated or damaged."""
    try:
        data = memoryview(path.read_bytes())
    except OSError:
        return None
    at = len(_MAGIC) + 9
    if data[:at] != _MAGIC + b"%08x\n" % zlib.crc32(data[at:]):
        return None
    assert isinstance(data.obj, bytes)
    end = data.obj.index(b"\n", at) + 1
    head = json.loads(data.obj[at:end])
    if head["stamp"] != stamp:
        return None
    index: Index = head["values"]
    for name, size, dtype, shape in head["layout"]:
        payload = data[end : end + size]
        index[name] = np.frombuffer(payload, dtype).reshape(shape).copy() if dtype else bytes(payload)
        end += size
    return index
