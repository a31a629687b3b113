"""Zarr groups and arrays, of format 2 or 3, read with zarr."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import zarr
from zarr.abc.store import OffsetByteRequest, RangeByteRequest, Store

from stoker.core.errors import ConfigError, printable
from stoker.core.keys import Ints, digest
from stoker.core.ranges import bounds_of
from stoker.sources.chosen import named_columns
from stoker.sources.custom.chunked import ChunkedArray, blocks_of, chosen_arrays, read_rows
from stoker.sources.tables.files import DamageError, decoding
from stoker.storage import StorageOptions, display, is_remote, list_files, open_file, release
from stoker.storage.addresses import is_http
from stoker.storage.failures import missing

_FORMAT = "Zarr data"


class ZarrArrays:
    """The object behind `read_zarr`."""

    thread_safe = True

    def __init__(self, name: str, address: str, columns: Sequence[str] | None, options: StorageOptions):
        self._address, self._options, self._location = address, options, printable(display(address))
        with decoding(self._location, _FORMAT):
            stored = self._find(name, None if columns is None else named_columns(columns, name))
            described = {key: ChunkedArray(one.shape, one.dtype, one.chunks) for key, one in stored.items()}
        self._arrays = chosen_arrays(self._location, described, columns)
        self._stored = {key: stored[key] for key in self._arrays}
        self.schema = pa.schema((key, array.type) for key, array in self._arrays.items())
        self.blocks = blocks_of(name, list(self._arrays.values()))
        self._starts = bounds_of(self.blocks)
        self.fingerprint = digest("zarr", str(self.schema), *self._ends())

    def _find(self, name: str, columns: Sequence[str] | None) -> dict[str, Any]:
        if os.path.isdir(self._address):
            store: Any = self._address
        elif is_remote(self._address):
            store = _RemoteStore(self._address, self._options)
        elif os.path.exists(self._address):
            store = zarr.storage.ZipStore(self._address, mode="r")
        else:
            raise missing(self._address)
        try:
            root = zarr.open(store, mode="r")
        except zarr.errors.NodeNotFoundError:
            raise ConfigError(f"{name}: name the folder that holds zarr.json, .zgroup or .zarray.") from None
        if isinstance(root, zarr.Array):
            return {"array": root}
        # Named arrays are opened without a listing, which HTTP could not give.
        members = {key: root.get(key) for key in columns or ()}
        if not members or not all(isinstance(one, zarr.Array) for one in members.values()):
            members = dict(sorted(root.members(max_depth=None)))
        return {key: one for key, one in members.items() if isinstance(one, zarr.Array)}

    def _ends(self) -> list[Any]:
        """Returns the first and last rows, since Zarr's metadata is the same for all data of one shape."""
        ends: list[Any] = []
        for block in sorted({0, len(self.blocks) - 1}) if len(self.blocks) else ():
            # Damage is reported when its rows are read.
            with contextlib.suppress(DamageError):
                rows = np.unique([0, self.blocks[block] - 1])
                ends += self.read(block, rows, self.schema.names).values()
        return ends

    def read(self, block: int, rows: Ints, columns: Sequence[str]) -> dict[str, Any]:
        def column(name: str) -> Any:
            stored = self._stored[name]
            return read_rows(lambda start, stop: stored[start:stop], self._arrays[name], rows)

        rows = rows + self._starts[block]
        with decoding(self._location, _FORMAT):
            return {name: column(name) for name in columns}

    def place(self, row: int) -> str:
        return f"{self._location}, row {row}"

    def cache_key(self) -> str:
        if is_http(self._address):
            return digest(self._location, self._options.opened)
        return list_files(self._address, self._options).cache_key()

    def release(self) -> None:
        release(self._options)


class _RemoteStore(Store):  # type: ignore[misc]
    """Gives zarr the bytes of a remote folder, through Stoker's own clients, retries and cache."""

    supports_writes = supports_deletes = False
    supports_listing = True

    def __init__(self, address: str, options: StorageOptions) -> None:
        super().__init__(read_only=True)
        self._address, self._options = address, options

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _RemoteStore) and other._address == self._address

    def _inside(self, key: str) -> str:
        folder, mark, query = self._address.partition("?")
        return f"{folder.rstrip('/')}/{key}{mark}{query}"

    def _read(self, key: str, part: Any) -> bytes | None:
        try:
            file = open_file(self._inside(key), self._options)
        except FileNotFoundError:
            return None
        if isinstance(part, RangeByteRequest):
            return file.read(part.start, part.end - part.start)
        return file.read(
            0 if part is None else part.offset if isinstance(part, OffsetByteRequest) else -part.suffix
        )

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        data = await asyncio.to_thread(self._read, key, byte_range)
        return None if data is None else prototype.buffer.from_bytes(data)

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        if is_http(self._address):
            raise ConfigError("HTTP cannot list a Zarr group. Name its arrays with columns=.")
        listing = await asyncio.to_thread(list_files, self._inside(prefix), self._options)
        for name in sorted({name.partition("/")[0] for name in listing.names() if "/" in name}):
            yield name

    def _unused(self, *arguments: Any) -> Any:
        raise NotImplementedError("zarr asked a read-only store for more than its files")

    delete = exists = get_partial_values = list = list_prefix = set = _unused
