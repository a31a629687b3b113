"""HDF5 files, read with h5py."""

from __future__ import annotations

import itertools
import os
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import h5py
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stoker.core.errors import ConfigError, DataError, quoted
from stoker.core.keys import Ints, digest
from stoker.core.ranges import bounds_of
from stoker.sources.chosen import named_columns
from stoker.sources.custom.chunked import ChunkedArray, blocks_of, chosen_arrays, read_rows
from stoker.sources.tables.files import decoding, locate, sample_digest
from stoker.sources.tables.schemas import unify
from stoker.sources.wrong_files import explaining_wrong_file
from stoker.storage import File, release

_FORMAT = "HDF5 data"
#: Each open file takes a descriptor. Past this many, all are closed once their reads end.
_MOST_OPEN = 64


class Hdf5Files:
    """The object behind `read_hdf5`. Its files follow one another."""

    thread_safe = True

    def __init__(self, name: str, files: Sequence[File], columns: Sequence[str] | None) -> None:
        self._files = files
        self._open: dict[int, dict[str, Any]] = {}
        named = None if columns is None else named_columns(columns, name)
        self._arrays = [_arrays_of(file, named) for file in files]
        schemas = [
            (file.location, pa.schema((key, array.type) for key, array in arrays.items()))
            for file, arrays in zip(files, self._arrays, strict=True)
        ]
        self.schema = unify(schemas, named, name)
        blocks = [blocks_of(name, list(arrays.values())) for arrays in self._arrays]
        self.blocks = np.concatenate(blocks)
        self._first_blocks = bounds_of(np.array([len(some) for some in blocks]))
        self._first_rows = bounds_of(self.blocks)
        self.fingerprint = digest("hdf5", [sample_digest(file) for file in files])

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_open": {}}

    def read(self, block: int, rows: Ints, columns: Sequence[str]) -> dict[str, Any]:
        number = int(locate(self._first_blocks, np.array([block]))[0])
        rows = rows + self._first_rows[block] - self._first_rows[self._first_blocks[number]]
        file, arrays = self._files[number], self._arrays[number]
        # This raises if the file has changed since it was opened.
        file.read(0, 1)
        with decoding(file.location, _FORMAT):
            if (stored := self._open.get(number)) is None:
                root = _open(file)
                stored = {name: _range_reader(file, root, root[name]) for name in arrays}
                self._open = {**(self._open if len(self._open) < _MOST_OPEN else {}), number: stored}
            return {key: read_rows(stored[key], arrays[key], rows) for key in columns}

    def place(self, row: int) -> str:
        starts = self._first_rows[self._first_blocks]
        number = int(locate(starts, np.array([row]))[0])
        return f"{self._files[number].location}, row {row - starts[number]}"

    def cache_key(self) -> str:
        return digest([file.cache_key for file in self._files])

    def release(self) -> None:
        self._open = {}
        release(self._files[0].options)


def _open(file: File) -> Any:
    # Without a lock, since HDF5's fails on many network file systems, and nothing is written.
    is_plain = not file.remote and os.path.isfile(file.address)
    return (
        h5py.File(file.address, "r", locking=False) if is_plain else h5py.File(file.stream(0, 1 << 16), "r")
    )


def _arrays_of(file: File, columns: Sequence[str] | None) -> dict[str, ChunkedArray]:
    with explaining_wrong_file(file, must_be_plain=True), decoding(file.location, _FORMAT):
        root = _open(file)
        links: list[str] = []
        root.visit_links(links.append)
        found = {}
        for name in links:
            if file.remote and isinstance(root.get(name, getlink=True), h5py.ExternalLink):
                continue
            if columns is None or name in columns or not set(columns) <= set(links):
                found[name] = root.get(name)
        if columns is None and any("pandas_type" in getattr(one, "attrs", ()) for one in found.values()):
            raise ConfigError(
                f"{file.location} holds a pandas table in pandas' own layout. Use "
                "stoker.from_table(pandas.read_hdf(path))."
            )
        stored = {name: one for name, one in found.items() if isinstance(one, h5py.Dataset) and one.shape}
        described = {name: ChunkedArray(one.shape, _dtype(one), one.chunks) for name, one in stored.items()}
        chosen = chosen_arrays(file.location, described, columns)
        for name in chosen:
            _check_readable(file, name, stored[name])
        return chosen


def _dtype(array: Any) -> np.dtype[Any]:
    return np.dtype(str) if array.dtype.kind == "O" and h5py.check_string_dtype(array.dtype) else array.dtype


def _check_readable(file: File, name: str, array: Any) -> None:
    def refuse(problem: str) -> DataError:
        return DataError(f"{file.location}: {quoted([name])} {problem}, or leave it out with columns=.")

    if h5py.check_ref_dtype(array.dtype):
        raise refuse("holds references, which are no values. Store what they refer to")
    if file.remote and (array.external or array.is_virtual):
        raise refuse("is stored in other files, which a remote file may not name. Copy them all to a disk")
    for source in array.virtual_sources() if array.is_virtual else ():
        # HDF5 gives the fill value, in silence, for the rows of a file that it cannot find.
        places = (os.path.join(os.path.dirname(file.address), source.file_name), source.file_name)
        if source.file_name != "." and not any(map(os.path.exists, places)):
            raise refuse(f"takes rows from {quoted([source.file_name])}, which is missing. Restore that")
    for number in _filters(array):
        if not h5py.h5z.filter_avail(number):
            raise refuse(f"needs HDF5's filter {number}. Install hdf5plugin and import it first")


def _filters(array: Any) -> list[int]:
    settings = array.id.get_create_plist()
    return [settings.get_filter(index)[0] for index in range(settings.get_nfilters())]


def _range_reader(file: File, root: Any, array: Any) -> Callable[[int, int], NDArray[Any]]:
    """Numbers that lie in one piece are read outside h5py, in parallel and into recycled memory."""
    settings = array.id.get_create_plist()
    if (
        array.dtype.kind not in "iuf"
        or settings.get_layout() != h5py.h5d.CONTIGUOUS
        or settings.get_external_count()
        or array.id.fileno != root.id.fileno
        or array.id.get_storage_size() != array.nbytes
        or not array.nbytes
        or not array.id.get_type().equal(h5py.h5t.py_create(array.dtype))
    ):
        return partial(_read_range, array)
    offset, row_bytes = array.id.get_offset(), array.nbytes // len(array)
    dtype, shape = array.dtype, array.shape

    def read(start: int, stop: int) -> NDArray[Any]:
        data = file.read_ranges([offset + start * row_bytes], [(stop - start) * row_bytes])
        return data.view(dtype).reshape(-1, *shape[1:])

    return read


def _read_range(array: Any, start: int, stop: int) -> NDArray[Any]:
    if _dtype(array).kind == "U":
        return array.asstr("utf-8")[start:stop]
    inflated = _inflate(array, start, stop) if array.dtype.kind in "iuf" else None
    return array[start:stop] if inflated is None else inflated


def _inflate(array: Any, start: int, stop: int) -> NDArray[Any] | None:
    """Decodes gzip chunks outside h5py, whose one lock lets only one thread decode at a time.

    Returns None for what is left to h5py: other filters, and chunks that were never written or not filtered.
    """
    filters, chunks, dtype = _filters(array), array.chunks, array.dtype
    if filters not in ([h5py.h5z.FILTER_DEFLATE], [h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_DEFLATE]):
        return None
    if not array.id.get_type().equal(h5py.h5t.py_create(dtype)):
        return None
    size = int(np.prod(chunks)) * dtype.itemsize
    out = np.empty((stop - start, *array.shape[1:]), dtype)
    # Deflate may make incompressible data slightly larger.
    stored = np.empty(size + size // 100 + 64, np.uint8)
    first = [-(start % chunks[0])] + [0] * (out.ndim - 1)
    for corner in itertools.product(*map(range, first, out.shape, chunks)):
        try:
            skipped, data = array.id.read_direct_chunk((corner[0] + start, *corner[1:]), out=stored)
        except (OSError, RuntimeError, ValueError, OverflowError):
            return None
        if skipped:
            return None
        decoder = zlib.decompressobj()
        values = np.frombuffer(decoder.decompress(data, size), np.uint8)
        if not decoder.eof:
            raise ValueError("a chunk does not end where it should")
        if len(filters) == 2:
            values = np.stack(list(values.reshape(dtype.itemsize, -1)), axis=1)
        part = out[tuple(slice(max(at, 0), at + length) for at, length in zip(corner, chunks, strict=True))]
        chunk = values.view(dtype).reshape(chunks)[max(-corner[0], 0) :]
        part[...] = chunk[tuple(map(slice, part.shape))]
    return out
