"""`from_source`, and the two readers that are built on it: `read_hdf5` and `read_zarr`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from stoker.core.errors import ConfigError
from stoker.core.extras import require_extra
from stoker.dataset import Dataset, dataset_of
from stoker.sources.custom.source import CustomSource, StoredArraysSource
from stoker.sources.file_sets import file_set_doubts
from stoker.sources.indexed import files_with
from stoker.sources.suffixes import HDF5, with_extension
from stoker.storage import Paths, StorageOptions, call_name
from stoker.storage.addresses import address_of


def from_source(obj: Any) -> Dataset:
    """Reads a format of your own, which is then shuffled, sharded and resumed as the built-in ones are.

    `obj` has these:

    - `schema`: a pyarrow schema. A column of arbitrary Python objects has the type `pa.null()`.
    - `blocks`: the number of rows in each block. A block is what is efficient to read at once.
    - `fingerprint`: text that changes whenever the data does. Checkpoints and `cache()` rely on it.
    - `read(block, rows, columns)`: returns a dict with an array or a list for each name in `columns`.
      `rows` is an array of ascending, distinct row numbers, counted from the block's start.

    It may also have `row_bytes`, the mean size of a row; `random_access`, if single rows are cheap to read;
    and `thread_safe`, if `read` may run on several threads at once.

    Blocks of 4 to 32 MiB shuffle well, and the fingerprint should not change when the data is copied. What
    `read` returns is checked against the schema. If it raises, the rows asked for are bad rows. It runs in
    the training process, so put heavy Python work in a `map`.
    """
    return dataset_of(CustomSource(f"from_source({type(obj).__name__})", obj))


def read_hdf5(
    path: Paths,
    columns: Sequence[str] | None = None,
    *,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
) -> Dataset:
    """Reads the arrays of HDF5 files as columns, whose first axis is the rows. Needs the `hdf5` extra.

    An array in a group is named by its path, as in "train/x". Several files follow one another.

    Chunks that span many rows make large blocks, which shuffle poorly. gzip chunks are decoded on all cores,
    and other filters on one. A chunk that was never written gives the array's fill value.
    """
    call = call_name("read_hdf5", path)
    require_extra(call, "hdf5")
    from stoker.sources.custom.hdf5 import Hdf5Files

    options = StorageOptions(storage_options, cache_dir, cache_size)
    files = files_with(path, options, call, ".h5", with_extension(HDF5))
    source = StoredArraysSource(call, Hdf5Files(call, files, columns))
    return dataset_of(source, file_set_doubts(call, path, files))


def read_zarr(
    path: str | os.PathLike[str],
    columns: Sequence[str] | None = None,
    *,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
) -> Dataset:
    """Reads the arrays of a Zarr group as columns, whose first axis is the rows. Needs the `zarr` extra.

    An array in an inner group is named by its path, as in "train/x". A lone array is the column `array`.

    A chunk whose file is missing gives the array's fill value. Over HTTP, a group needs `columns` or
    consolidated metadata.
    """
    call = call_name("read_zarr", path)
    if not isinstance(path, str | os.PathLike):
        raise ConfigError(f"{call}: it opens one group or array. Join several with stoker.concat.")
    require_extra(call, "zarr")
    from stoker.sources.custom.zarr import ZarrArrays

    options = StorageOptions(storage_options, cache_dir, cache_size)
    return dataset_of(StoredArraysSource(call, ZarrArrays(call, address_of(path), columns, options)))
