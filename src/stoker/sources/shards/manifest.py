"""The manifest and indexes that `stoker.pack` writes beside its shards, so opening them takes no scan.

`stoker.json` lists the shards, the columns and the classes. Each shard has an `.idx` file: an uncompressed
`.npz` of its index. Neither holds a path or a time, so both outlive a copy or an upload.
"""

from __future__ import annotations

import io
import json
import re
import zlib
from dataclasses import asdict, dataclass

import numpy as np

from stoker.core.errors import DataError, describe, printable
from stoker.sources.shards.members import TarColumn
from stoker.storage import File, Index

FORMAT_VERSION = 1
MANIFEST = "stoker.json"
SHARD_NAME = re.compile(r"shard-\d{6,}\.tar")


@dataclass(frozen=True)
class ShardEntry:
    rows: int
    size: int
    #: The CRC-32 of its `.idx` file.
    index_checksum: int


@dataclass(frozen=True)
class Manifest:
    columns: tuple[TarColumn, ...]
    classes: tuple[str, ...] | None
    shards: dict[str, ShardEntry]
    #: False while the shards are being moved into place.
    complete: bool = True

    def to_bytes(self) -> bytes:
        return json.dumps({"version": FORMAT_VERSION, **asdict(self)}, indent=1).encode() + b"\n"


def index_name(shard: str) -> str:
    return shard.removesuffix(".tar") + ".idx"


def read_manifest(file: File) -> Manifest:
    try:
        stored = json.loads(file.read())
        if stored["version"] != FORMAT_VERSION:
            raise DataError(
                f"{file.location} has format version {printable(stored['version'])}, and this Stoker reads "
                f"version {FORMAT_VERSION}. Upgrade Stoker."
            )
        columns = tuple(TarColumn(c["name"], tuple(c["suffixes"]), c["form"]) for c in stored["columns"])
        for column in columns:
            _ = column.type
        classes = None if stored["classes"] is None else tuple(stored["classes"])
        shards = {name: ShardEntry(**entry) for name, entry in stored["shards"].items()}
        complete = stored["complete"]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise DataError(
            f"{file.location} is damaged ({printable(describe(error))}). Copy it again, or remove it to read "
            "the shards as plain WebDataset files."
        ) from error
    if not complete:
        raise DataError(
            f"{file.location}: packing was interrupted, so shards are missing. Pack the data again."
        )
    return Manifest(columns, classes, shards)


def index_to_bytes(index: Index) -> bytes:
    arrays: Index = {name: value for name, value in index.items() if isinstance(value, np.ndarray)}
    others = json.dumps({name: value for name, value in index.items() if name not in arrays})
    out = io.BytesIO()
    np.savez(out, **arrays, json=np.frombuffer(others.encode(), np.uint8))
    return out.getvalue()


def index_from_bytes(data: bytes, entry: ShardEntry) -> Index | None:
    """Parses an index file. Returns None unless its checksum and row count match the manifest's entry."""
    if zlib.crc32(data) != entry.index_checksum:
        return None
    try:
        with np.load(io.BytesIO(data), allow_pickle=False) as stored:
            index = dict(stored)
    except (ValueError, MemoryError):
        return None
    if sum(index["blocks"].tolist()) != len(index["key_offsets"]) - 1:
        return None
    return {**json.loads(index.pop("json").tobytes()), **index}
