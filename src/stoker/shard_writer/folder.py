"""The folder that a pack goes into. Shards gather in a hidden one inside it and appear when all exist."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import tarfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import IO

from stoker.core.errors import ConfigError, printable, quoted
from stoker.sources.shards.manifest import MANIFEST, Manifest, ShardEntry, index_name, index_to_bytes
from stoker.sources.shards.tar_index import SECTOR, index_tar
from stoker.storage import StorageOptions, open_file

_STAGING = ".stoker-packing"
_LOCK = "lock"
#: Not even a glob that enters hidden folders takes a file with this ending for a shard.
_DRAFT = ".draft"
_OWN = re.compile(rf"shard-\d{{6,}}\.(tar|idx)|{re.escape(MANIFEST)}")


def _check_free(folder: Path, overwrite: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise ConfigError(f"pack: {printable(folder)} is a file. Name a folder for the shards.")
    present = sorted(path.name for path in folder.glob("*") if not path.name.startswith("."))
    if present and not overwrite:
        raise ConfigError(
            f"pack: {printable(folder)} already holds {quoted(present, 3)}. Name a new or empty folder, or "
            "pass overwrite=True (--overwrite) to replace an earlier pack there."
        )


def _write_durably(path: Path, data: bytes) -> None:
    with open(path, "wb") as out:
        out.write(data)
        out.flush()
        os.fsync(out.fileno())


class ShardWriter:
    def __init__(self, folder: Path, shard_size: int) -> None:
        self._folder, self._shard_size = folder, shard_size
        self._out: IO[bytes] | None = None
        self._rows = 0
        self.shards: dict[str, ShardEntry] = {}

    def add(self, members: Mapping[str, bytes]) -> None:
        pieces = []
        for suffix, data in members.items():
            # Its time and owner stay zero, so that the same rows always give the same bytes.
            info = tarfile.TarInfo(f"{self._rows:09d}.{suffix}")
            info.size = len(data)
            pieces += [info.tobuf(tarfile.PAX_FORMAT), data, bytes(-len(data) % SECTOR)]
        if self._out and self._out.tell() + sum(map(len, pieces)) + 2 * SECTOR > self._shard_size:
            self.finish_shard()
        self._out = self._out or open(self._draft(self._name()), "wb", buffering=1 << 20)  # noqa: SIM115
        self._out.writelines(pieces)
        self._rows += 1

    def finish_shard(self) -> None:
        if self._out is None:
            return
        with self._out as out:
            out.write(bytes(2 * SECTOR))
            out.flush()
            os.fsync(out.fileno())
        self._out = None
        name = self._name()
        # Scanning what was written gives the very index that a reader would build without this one.
        file = open_file(self._draft(name), StorageOptions())
        index = index_tar(file)
        stored = index_to_bytes(index)
        _write_durably(self._draft(index_name(name)), stored)
        self.shards[name] = ShardEntry(int(index["blocks"].sum()), file.size, zlib.crc32(stored))

    def publish(self, manifest: Manifest) -> None:
        """Replaces an earlier pack. Until the last step the manifest says that this one is not complete."""
        self._place_manifest(replace(manifest, complete=False))
        for path in self._folder.iterdir():
            if _OWN.fullmatch(path.name) and path.name != MANIFEST:
                path.unlink()
        for name in (name for shard in self.shards for name in (index_name(shard), shard)):
            os.replace(self._draft(name), self._folder / name)
        self._place_manifest(manifest)

    def abandon(self) -> None:
        if self._out:
            with contextlib.suppress(OSError):
                self._out.close()

    def _place_manifest(self, manifest: Manifest) -> None:
        _write_durably(self._draft(MANIFEST), manifest.to_bytes())
        os.replace(self._draft(MANIFEST), self._folder / MANIFEST)

    def _name(self) -> str:
        return f"shard-{len(self.shards):06d}.tar"

    def _draft(self, name: str) -> Path:
        return self._folder / _STAGING / (name + _DRAFT)


@contextlib.contextmanager
def writing_into(folder: Path, shard_size: int, overwrite: bool) -> Iterator[ShardWriter]:
    from filelock import FileLock, Timeout

    _check_free(folder, overwrite)
    created = not folder.exists()
    (folder / _STAGING).mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / _STAGING / _LOCK)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise ConfigError(
            f"pack: another process is packing into {printable(folder)}. Pack from one process only."
        ) from None
    writer = ShardWriter(folder, shard_size)
    try:
        # Another pack may have finished in the meantime.
        _check_free(folder, overwrite)
        for leftover in (folder / _STAGING).glob("*" + _DRAFT):
            leftover.unlink()
        yield writer
    finally:
        writer.abandon()
        shutil.rmtree(folder / _STAGING, ignore_errors=True)
        lock.release()
        if created:
            with contextlib.suppress(OSError):
                folder.rmdir()
