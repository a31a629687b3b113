"""Readers of typed columns: Arrow, Parquet, Lance, NumPy and tables in memory."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from stoker.dataset import Dataset, dataset_of
from stoker.sources.tables.arrow import open_arrow
from stoker.sources.tables.lance import open_lance
from stoker.sources.tables.memory import MemorySource
from stoker.sources.tables.npy import open_numpy
from stoker.sources.tables.parquet import open_parquet
from stoker.storage import Paths, StorageOptions


def read_arrow(
    path: Paths,
    split: str | None = None,
    *,
    columns: Sequence[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
) -> Dataset:
    """Reads Arrow IPC files and streams (Feather too), or a folder from Hugging Face's `save_to_disk`.

    `split` chooses among the splits of such a folder, and is needed where there are several. An image struct
    becomes its bytes, and the names of a `ClassLabel` become `dataset.classes`.
    """
    return dataset_of(
        open_arrow(path, split, columns, StorageOptions(storage_options, cache_dir, cache_size))
    )


def read_parquet(
    path: Paths,
    *,
    columns: Sequence[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
) -> Dataset:
    """Reads Parquet files. Folders named `key=value` add a column for each key.

    Files may differ in the order of their columns, or by a widening that changes no value. Hugging Face's
    images and class names are treated as in `read_arrow`.
    """
    return dataset_of(open_parquet(path, columns, StorageOptions(storage_options, cache_dir, cache_size)))


def read_lance(
    path: Paths,
    version: int | str | None = None,
    *,
    columns: Sequence[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
) -> Dataset:
    """Reads the live rows of a Lance dataset: of `version` (a number or a tag), or of the latest one now.

    Later changes to the dataset are not seen. Name `_rowid` in `columns` to get it, as int64.
    `storage_options` go to Lance's own store, which does not use `cache_dir`. Needs the `lance` extra.
    """
    return dataset_of(
        open_lance(path, version, columns, StorageOptions(storage_options, cache_dir, cache_size))
    )


def read_numpy(
    path: Paths,
    *,
    columns: Sequence[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
) -> Dataset:
    """Reads `.npy` files as the column `array`, or `.npz` files as a column for each key.

    The first axis is the rows, and several files follow one another. Arrays of objects are refused, since
    unpickling them could run code.
    """
    return dataset_of(open_numpy(path, columns, StorageOptions(storage_options, cache_dir, cache_size)))


def from_table(table: Any, *, columns: Sequence[str] | None = None) -> Dataset:
    """Wraps a pyarrow, pandas or Polars table, a Hugging Face `Dataset`, or a dict of columns.

    Those may be arrays, tensors or lists. Arrays are shared, so leave them unchanged while a loader runs.
    """
    return dataset_of(MemorySource(table, columns))
