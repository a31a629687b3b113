"""NumPy's `.npy` and `.npz` files. They are read by ranges, since mapped pages would pile up as memory."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stoker.core.errors import ConfigError, DataError, quoted
from stoker.core.keys import Ints, digest
from stoker.core.ranges import bounds_of
from stoker.protocols.source import Grain, Stored
from stoker.sources.chosen import chosen_columns
from stoker.sources.file_sets import file_set_doubts, names_each_file
from stoker.sources.tables.arrays import chained, groups_of, pick, runs_of, ungroup
from stoker.sources.tables.cursors import STEP_BYTES, Step, step_rows
from stoker.sources.tables.files import (
    DIRECT_ROW_BYTES,
    FileTableSource,
    decoding,
    even_blocks,
    files_with_data,
    locate,
    read_scattered,
    sample_digest,
)
from stoker.sources.tables.ndarrays import arrow_type, delivered
from stoker.sources.tables.npy_headers import (
    FORMAT,
    NPY_MAGIC,
    ZIP_MAGIC,
    Inflater,
    StoredArray,
    check_rows,
    find_arrays,
)
from stoker.sources.tables.npy_names import ROW_FOR_EACH_FILE, row_doubts
from stoker.sources.tables.schemas import column_missing
from stoker.storage import File, Paths, StorageOptions, call_name, list_files, parallel_map, with_suffix

SUFFIXES = (".npy", ".npz")
_BLOCK_BYTES = 4 << 20
#: A deflated array in Fortran order has no row complete before its end, so it is inflated whole.
_MOST_INFLATED = 256 << 20


def open_numpy(path: Paths, columns: Sequence[str] | None, options: StorageOptions) -> NumpySource:
    name = call_name("read_numpy", path)
    listing = list_files(path, options, with_suffix(*SUFFIXES))
    files = files_with_data(listing, lambda start: start.startswith((NPY_MAGIC, ZIP_MAGIC)))
    if not files:
        raise ConfigError(f"{name}: there are no .npy or .npz files with data. Check the path.")
    found = parallel_map(lambda file: (find_arrays(file), sample_digest(file)), files, listing.threads)
    try:
        source = NumpySource(
            name, files, [arrays for arrays, _ in found], [mark for _, mark in found], columns
        )
    except DataError as error:
        if len(files) == 1:
            raise
        raise DataError(f"{error} If each file is one sample, use {ROW_FOR_EACH_FILE}.") from None
    source.doubts += file_set_doubts(name, path, files)
    if len(files) > 1 and not names_each_file(path):
        source.doubts += row_doubts(name, source.file_rows)
    return source


class NumpySource(FileTableSource):
    def __init__(
        self,
        name: str,
        files: Sequence[File],
        arrays: Sequence[Mapping[str, StoredArray]],
        marks: Sequence[str],
        columns: Sequence[str] | None,
    ) -> None:
        owners = {key: file for file, some in zip(files, arrays, strict=True) for key in some}
        names = chosen_columns(columns, owners, name)
        counts = [_row_count(file, some, names, owners) for file, some in zip(files, arrays, strict=True)]
        kept = [number for number, count in enumerate(counts) if count] or [0]
        super().__init__(name, [files[number] for number in kept], [counts[number] for number in kept])
        self._arrays = {key: [arrays[number][key] for number in kept] for key in names}
        self._dtypes = {key: _common_dtype(key, self._files, some) for key, some in self._arrays.items()}
        shapes = {key: some[0].shape[1:] for key, some in self._arrays.items()}
        self.schema = pa.schema((key, arrow_type(self._dtypes[key], shapes[key])) for key in names)
        self._set_sizes({key: self._dtypes[key].itemsize * math.prod(shapes[key]) for key in names})
        self.fingerprint = digest("numpy", self._file_starts, [marks[number] for number in kept])

        every = [array for some in self._arrays.values() for array in some]
        self.direct = self.row_bytes >= DIRECT_ROW_BYTES and not any(
            one.deflated or one.by_columns for one in every
        )
        self._starts = {key: np.array([one.start for one in some]) for key, some in self._arrays.items()}
        self._uniform = {key for key, some in self._arrays.items() if len({one.dtype for one in some}) == 1}
        blocks = [np.zeros(0, np.int64)]
        for number, count in enumerate(np.diff(self._file_starts).tolist()):
            deflated = any(some[number].deflated for some in self._arrays.values())
            blocks.append(even_blocks(count, count if deflated else _BLOCK_BYTES / self.row_bytes))
        self.blocks = self._file_starts[-1:] if self.direct else np.concatenate(blocks)
        self._block_starts = bounds_of(self.blocks)

    def grain(self) -> Grain:
        deflated = any(array.deflated for some in self._arrays.values() for array in some)
        return self._grain_of_streams() if deflated else self._grain_of_ranges()

    def read(self, block: int, rows: Ints, columns: Sequence[str]) -> Stored:
        rows = rows + self._block_starts[block]
        files = locate(self._file_starts, rows if self.direct else rows[:1])
        rows -= self._file_starts[files]
        found = {
            name: self._read_direct(name, files, rows)
            if self.direct
            else self._read_block(name, files[0], rows)
            for name in columns
        }
        return Stored(
            {name: delivered(values.astype(self._dtypes[name], copy=False)) for name, values in found.items()}
        )

    def _read_direct(self, name: str, files: Ints, rows: Ints) -> NDArray[Any]:
        def read_from(files: Ints, rows: Ints) -> NDArray[Any]:
            array = self._arrays[name][files[0]]
            starts = self._starts[name][files] + rows * array.row_bytes
            data = read_scattered(self._files, files, starts, np.full(len(rows), array.row_bytes))
            return _shaped(data, array, len(rows))

        if name in self._uniform:
            return read_from(files, rows)
        positions = [at for _, at in groups_of(files)]
        return ungroup(
            [read_from(files[at], rows[at]).astype(self._dtypes[name]) for at in positions], positions
        )

    def _read_block(self, name: str, number: int, rows: Ints) -> NDArray[Any]:
        file, array = self._files[number], self._arrays[name][number]
        if array.deflated:
            with decoding(f"{file.location}, {quoted([name])}", FORMAT):
                read = self._cursors.read((number, name), array.shape[0], rows, lambda: _steps(file, array))
                return np.asarray(read["rows"])
        if not array.by_columns and rows[-1] - rows[0] > 2 * len(rows) and array.row_bytes >= 1024:
            starts, counts = runs_of(rows)
            return _shaped(
                file.read_ranges(array.start + starts * array.row_bytes, counts * array.row_bytes),
                array,
                len(rows),
            )
        # A stored member is in one block with its deflated neighbours, however large they are.
        step = STEP_BYTES // max(array.row_bytes, 1) + 1
        pieces = (
            [rows[at] for _, at in groups_of((rows - rows[0]) // step)]
            if rows[-1] - rows[0] >= step
            else [rows]
        )
        return chained(
            [
                pick(_read_range(file, array, int(some[0]), int(some[-1]) + 1), some - some[0])
                for some in pieces
            ]
        )


def _shaped(data: Any, array: StoredArray, rows: int) -> NDArray[Any]:
    return np.ndarray((rows, *array.shape[1:]), array.dtype, data, order="F" if array.by_columns else "C")


def _read_range(file: File, array: StoredArray, start: int, stop: int) -> NDArray[Any]:
    if array.by_columns:
        size, lanes = array.dtype.itemsize, np.arange(math.prod(array.shape[1:]))
        data = file.read_ranges(
            array.start + (lanes * array.shape[0] + start) * size, np.full(len(lanes), (stop - start) * size)
        )
    else:
        data = file.read_ranges([array.start + start * array.row_bytes], [(stop - start) * array.row_bytes])
    return _shaped(data, array, stop - start)


def _steps(file: File, array: StoredArray) -> Iterator[Step]:
    assert array.deflated
    size, header, checksum = array.deflated
    inflater, total = Inflater(file, array.start, size), array.shape[0]
    inflater.read(header)
    step = total if array.by_columns else step_rows(array.row_bytes, 1)
    for start in range(0, total, step):
        rows = min(step, total - start)
        data = inflater.read(rows * array.row_bytes)
        if len(data) < rows * array.row_bytes or (start + rows == total and inflater.checksum != checksum):
            raise ValueError("its checksum is wrong")
        yield Step({"rows": _shaped(data, array, rows)}, inflater.nbytes)


def _row_count(
    file: File, arrays: Mapping[str, StoredArray], names: Sequence[str], owners: Mapping[str, File]
) -> int:
    for name in names:
        if name not in arrays:
            raise column_missing(name, file.location, owners[name].location)
        array = arrays[name]
        check_rows(file, name, array)
        if array.deflated and array.by_columns and array.shape[0] * array.row_bytes > _MOST_INFLATED:
            raise DataError(
                f"{file.location}: {quoted([name])} is compressed in Fortran order and larger than 256 MiB, "
                "so it cannot be read in pieces. Save np.ascontiguousarray of it, or use np.savez."
            )
    lengths = {arrays[name].shape[0]: name for name in names}
    if len(lengths) > 1:
        (a, first), (b, second), *_ = lengths.items()
        raise DataError(
            f"{file.location}: {quoted([first])} has {a:,} rows but {quoted([second])} has {b:,}. Of "
            f"{quoted(arrays)}, choose arrays of one length with columns=."
        )
    return next(iter(lengths))


def _common_dtype(name: str, files: Sequence[File], arrays: Sequence[StoredArray]) -> np.dtype[Any]:
    first, common = arrays[0], arrays[0].dtype
    for file, array in zip(files, arrays, strict=True):
        wider = _widen(common, array.dtype)
        if wider is None or array.shape[1:] != first.shape[1:]:
            raise DataError(
                f"Column {quoted([name])} has rows of {first.dtype} {first.shape[1:]} in "
                f"{files[0].location} but of {array.dtype} {array.shape[1:]} in {file.location}. "
                "Save the files with one dtype and row shape, or read them apart and use stoker.zip."
            )
        common = wider
    return common


def _widen(a: np.dtype[Any], b: np.dtype[Any]) -> np.dtype[Any] | None:
    if a.newbyteorder("=") == b.newbyteorder("="):
        return a
    family = next(
        (kinds for kinds in ("iu", "f", "c", "U", "S", "M", "m") if a.kind in kinds and b.kind in kinds), ""
    )
    return wider if family and (wider := np.promote_types(a, b)).kind in family else None
