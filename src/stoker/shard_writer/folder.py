"""The folder that `pack` writes to. Shards stay in a hidden subfolder until all of them are written."""

from __future__ import annotations

import contextlib
import re
import shutil
import tarfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from stoker.core.errors import ConfigError, printable, quoted
from stoker.sources.shards.manifest import MANIFEST, Manifest, ShardEntry, index_name, index_to_bytes
from stoker.sources.shards.tar_index import SECTOR, index_tar
from stoker.storage import AtomicFile, StorageOptions, open_file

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


class ShardWriter:
    def __init__(self, folder: Path, shard_size: int) -> None:
        self._folder, self._shard_size = folder, shard_size
        self._open: AtomicFile | None = None
        self._finished: list[AtomicFile] = []
        self._rows = 0
        self.shards: dict[str, ShardEntry] = {}

    def add(self, members: Mapping[str, bytes]) -> None:
        pieces = []
        for suffix, data in members.items():
            # Its time and owner stay zero, so that the same rows always give the same bytes.
            info = tarfile.TarInfo(f"{self._rows:09d}.{suffix}")
            info.size = len(data)
            pieces += [info.tobuf(tarfile.PAX_FORMAT), data, bytes(-len(data) % SECTOR)]
        if self._open and self._open.out.tell() + sum(map(len, pieces)) + 2 * SECTOR > self._shard_size:
            self.finish_shard()
        self._open = self._open or self._stage(self._name())
        self._open.out.writelines(pieces)
        self._rows += 1

    def finish_shard(self) -> None:
        shard, name = self._open, self._name()
        if shard is None:
            return
        shard.out.write(bytes(2 * SECTOR))
        shard.finish()
        self._open = None
        # Scanning what was written gives the very index that a reader would build without this one.
        file = open_file(shard.draft, StorageOptions())
        index = index_tar(file)
        stored = index_to_bytes(index)
        self._finished += [self._staged(index_name(name), stored), shard]
        self.shards[name] = ShardEntry(int(index["blocks"].sum()), file.size, zlib.crc32(stored))

    def publish(self, manifest: Manifest) -> None:
        """Moves the shards into place over any earlier pack. Meanwhile the manifest says "incomplete"."""
        self._staged(MANIFEST, replace(manifest, complete=False).to_bytes()).publish()
        for path in self._folder.iterdir():
            if _OWN.fullmatch(path.name) and path.name != MANIFEST:
                path.unlink()
        for file in self._finished:
            file.publish()
        self._staged(MANIFEST, manifest.to_bytes()).publish()

    def abandon(self) -> None:
        if self._open:
            self._open.discard()

    def _name(self) -> str:
        return f"shard-{len(self.shards):06d}.tar"

    def _stage(self, name: str) -> AtomicFile:
        draft = self._folder / _STAGING / (name + _DRAFT)
        return AtomicFile(self._folder / name, sync=True, draft=draft, buffering=1 << 20)

    def _staged(self, name: str, data: bytes) -> AtomicFile:
        file = self._stage(name)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(file.discard)
            file.out.write(data)
            file.finish()
            on_failure.pop_all()
        return file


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
