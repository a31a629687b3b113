"""Readers of typed columns: Arrow, Parquet, Lance, NumPy and tables in memory."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from stoker.dataset import Dataset, dataset_of
from stoker.sources.conventions.cards import chosen_by_card, without_card
from stoker.sources.conventions.opening import open_converted
from stoker.sources.tables.arrow import open_arrow
from stoker.sources.tables.lance import open_lance
from stoker.sources.tables.memory import MemorySource
from stoker.sources.tables.npy import open_numpy
from stoker.sources.tables.parquet import open_parquet
from stoker.storage import Paths, StorageOptions, call_name

if TYPE_CHECKING:
    from lance import LanceDataset


def read_arrow(
    path: Paths,
    split: str | None = None,
    *,
    columns: Sequence[str] | None = None,
    types: Mapping[str, Any] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
) -> Dataset:
    """Reads Arrow IPC files and streams (Feather too), or a folder from Hugging Face's `save_to_disk`.

    `split` chooses among the splits of such a folder, and is needed where there are several. An image struct
    becomes its bytes, and the names of a `ClassLabel` become `dataset.classes`.

    `types` gives columns another type, as in `{"id": "int64"}`. The word "stored" stands for a column as it
    is stored, where its writer means something else by it, such as JSON or a sparse vector.

    Files are read by ranges and never mapped, so memory does not grow with the data. Feather version 1 and
    big-endian files are refused. Where an image is stored as a relative path, it is looked for beside the
    table and then in the working directory. A remote table may name URLs and files beside it, but no local
    files, and its `storage_options` go to its own store only.
    """
    options = StorageOptions(storage_options, cache_dir, cache_size)
    source = open_converted(
        "read_arrow", lambda chosen, _: open_arrow(path, split, chosen, options), columns, types
    )
    return dataset_of(source)


def read_parquet(
    path: Paths,
    *,
    name: str | None = None,
    split: str | None = None,
    columns: Sequence[str] | None = None,
    types: Mapping[str, Any] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
) -> Dataset:
    """Reads Parquet files. Folders named `key=value` add a column for each key.

    Files may differ in the order of their columns, or by a widening that changes no value. Hugging Face's
    images and class names are treated as in `read_arrow`, and so is `types`. In a copy of a dataset from
    their Hub, `name` and `split` choose among the configs and splits that its README declares.

    Numbers and lists of numbers, uncompressed or in Snappy, are the fastest case. A shuffle reads a column's
    dictionary again for most windows, so write large tables of random floats with `use_dictionary=False`.
    Encrypted files are refused. So is a folder inside a Delta Lake, Iceberg or Hudi table, since it also
    holds deleted rows: pass the list of the table's current files.
    """
    options, call = StorageOptions(storage_options, cache_dir, cache_size), call_name("read_parquet", path)
    choice = chosen_by_card(call, path, name, split, options) or without_card(call, path, name, split)
    source = open_converted(
        call, lambda chosen, own: open_parquet(choice.path, chosen, options, own), columns, types
    )
    return dataset_of(source, choice.doubts)


def read_lance(
    path: Paths | LanceDataset,
    version: int | str | None = None,
    *,
    columns: Sequence[str] | None = None,
    types: Mapping[str, Any] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
) -> Dataset:
    """Reads the live rows of a Lance dataset: of `version` (a number or a tag), or of the latest one now.

    `path` may also be an open `LanceDataset`, which is read at its own version and with its own options.
    Later changes to the dataset are not seen. Name `_rowid` in `columns` to get it, as int64.
    `storage_options` go to Lance's own store, which does not use `cache_dir`. Needs the `lance` extra.

    Blob columns come as bytes, and bfloat16 vectors as bfloat16. Uncompressed vectors without nulls on a
    local disk are the fastest case. A `profile` in `storage_options` must hold fixed keys.
    """
    options = StorageOptions(storage_options, cache_dir, cache_size)
    source = open_converted(
        "read_lance", lambda chosen, _: open_lance(path, version, chosen, options), columns, types
    )
    return dataset_of(source)


def read_numpy(
    path: Paths,
    *,
    columns: Sequence[str] | None = None,
    types: Mapping[str, Any] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
) -> Dataset:
    """Reads `.npy` files as the column `array`, or `.npz` files as a column for each key.

    The first axis is the rows, and several files follow one another. Arrays of objects are refused, since
    unpickling them could run code.

    A structured array becomes a nested dict. A compressed array in Fortran order cannot be read in pieces,
    and is refused above 256 MiB. For a row for each file, use `read_files` and call `np.load` in a `map`.
    """
    options, call = StorageOptions(storage_options, cache_dir, cache_size), call_name("read_numpy", path)
    return dataset_of(
        open_converted(call, lambda chosen, _: open_numpy(path, chosen, options), columns, types)
    )


def from_table(
    table: Any, *, columns: Sequence[str] | None = None, types: Mapping[str, Any] | None = None
) -> Dataset:
    """Wraps a pyarrow, pandas or Polars table, a Hugging Face `Dataset`, or a dict of columns.

    Those may be arrays, tensors or lists. Arrays are shared, so leave them unchanged while a loader runs.

    A pandas index becomes columns if it has names, and its NaN counts as null for `fill_null` and filters. A
    Hugging Face `Dataset` keeps its order, but its format and transform are not applied. A checkpoint tells
    tables apart by their length, their types and a sample of their rows.
    """
    return dataset_of(
        open_converted("from_table", lambda chosen, _: MemorySource(table, chosen), columns, types)
    )
