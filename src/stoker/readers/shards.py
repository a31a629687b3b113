"""`read_tar`, `read_tfrecord` and `read_recordio`."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from stoker.dataset import Dataset, dataset_of
from stoker.sources.conventions.opening import open_converted
from stoker.sources.file_sets import file_set_doubts
from stoker.sources.indexed import files_with
from stoker.sources.pairs import pair_doubts
from stoker.sources.suffixes import RECORDIO, TAR, TFRECORD, matching, with_extension
from stoker.storage import Paths, StorageOptions, call_name

TAR_FILES = with_extension(TAR)
#: TensorFlow's own scripts write `train-00000-of-01024`.
TFRECORD_FILES = matching(rf"\.{TFRECORD}|-\d+-of-\d+")
_RECORDIO_FILES = with_extension(RECORDIO)


def read_tar(
    path: Paths,
    *,
    columns: Sequence[str] | Mapping[str, str] | None = None,
    types: Mapping[str, Any] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
) -> Dataset:
    """Reads WebDataset shards, plain or compressed: `__key__` and a column for each extension.

    `cls` is int64, `txt` is text, `npy` an array, `json` a Python object, and the rest are bytes.
    Shards that `stoker.pack` wrote have the packed dataset's columns and classes, and open without a scan.

    A row is all the members of a shard that share a key, which is a name up to the first dot of its base
    name. A member that a row lacks is null, and one that ends in `.gz` is decompressed. The first call scans
    other shards than Stoker's: on a disk it reads little more than the headers, and in a store it reads them
    whole.

    Args:
        columns: The columns to read, or new names for them: `{"image": "jpg;png"}` takes the first found.
        types: Another type for some columns, as in `{"id": "int64"}`.
    """
    from stoker.sources.shards.tar import TarSource

    call = call_name("read_tar", path)
    files = files_with(path, StorageOptions(storage_options, cache_dir, cache_size), call, ".tar", TAR_FILES)
    # A folder promises all of a pack's shards; names and patterns choose among them.
    is_folder = isinstance(path, str | os.PathLike) and not re.search(r"[*?{[]|\.tar$", os.fspath(path))
    source = open_converted(call, lambda chosen, _: TarSource(call, files, chosen, is_folder), columns, types)
    return dataset_of(source, file_set_doubts(call, path, files))


def read_tfrecord(
    path: Paths,
    *,
    columns: Sequence[str] | None = None,
    types: Mapping[str, Any] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
) -> Dataset:
    """Reads `tf.train.Example` or `SequenceExample` records, plain or compressed, and verifies checksums.

    Each feature is a column of bytes, float32 or int64: a scalar if it always has one value, else a list.
    `types={"tags": "list"}` makes it a list whatever its values.

    A feature that a record lacks is null, and a feature list has an entry for each step. A record with a
    wrong checksum is a bad row. The first call reads each file whole, to index it.
    """
    from stoker.sources.shards.tfrecord import TfRecordSource

    call = call_name("read_tfrecord", path)
    files = files_with(
        path, StorageOptions(storage_options, cache_dir, cache_size), call, ".tfrecord", TFRECORD_FILES
    )
    source = open_converted(call, lambda chosen, _: TfRecordSource(call, files, chosen), columns, types)
    return dataset_of(
        source, (*file_set_doubts(call, path, files), *pair_doubts(source, files[0], types or {}))
    )


def read_recordio(
    path: Paths,
    *,
    columns: Sequence[str] | None = None,
    types: Mapping[str, Any] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
) -> Dataset:
    """Reads MXNet `.rec` image files as `image` (bytes) and `label`.

    `label` is int64 where every record has one whole number, and otherwise float32 or a list of float32.

    Records without an image, which face datasets use for their tables, are not rows. The `.idx` file is not
    needed.
    """
    from stoker.sources.shards.recordio import RecordIoSource

    call = call_name("read_recordio", path)
    files = files_with(
        path, StorageOptions(storage_options, cache_dir, cache_size), call, ".rec", _RECORDIO_FILES
    )
    source = open_converted(call, lambda chosen, _: RecordIoSource(call, files, chosen), columns, types)
    return dataset_of(
        source, (*file_set_doubts(call, path, files), *pair_doubts(source, files[0], types or {}))
    )
