"""Readers for which each file is a row."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from stoker.core.doubts import Doubt
from stoker.core.errors import ConfigError, quoted
from stoker.dataset import Dataset, dataset_of
from stoker.sources.chosen import named_columns
from stoker.sources.folder import FolderSource
from stoker.sources.folder_classes import Classes, label_files
from stoker.sources.folder_metadata import read_metadata
from stoker.sources.folder_sidecars import Sidecars, is_metadata, sidecar_doubt
from stoker.sources.suffixes import IMAGE_SUFFIXES, PLUGIN_SUFFIXES
from stoker.storage import Paths, StorageOptions, call_name, list_files

_OWN_COLUMNS = {"image", "path", "label"}


def read_images(
    path: Paths,
    classes: Classes = None,
    *,
    columns: Sequence[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
) -> Dataset:
    """Reads images, flat or in class folders, without decoding them.

    The columns are `image` (bytes), `path` (relative) and, with class folders, `label` (int64).
    `dataset.classes` has the folders' names, numbered as torchvision's `ImageFolder` numbers them.
    `classes=train.classes` fixes the numbering, and `classes=False` reads any tree without labels.
    A `metadata.csv`, `.jsonl` or `.parquet` in Hugging Face's layout adds its columns.
    """
    options = StorageOptions(storage_options, cache_dir, cache_size)
    unread: list[str] = []
    sidecars = Sidecars()
    asks_for_more = columns is None or not _OWN_COLUMNS.issuperset(named_columns(columns, "read_images"))

    def keep(relative: str) -> bool:
        if (lower := relative.lower()).endswith(IMAGE_SUFFIXES):
            return True
        if lower.endswith(PLUGIN_SUFFIXES):
            unread.append(relative)
        return asks_for_more and sidecars.keep(relative)

    listing, others = sidecars.split(list_files(path, options, keep))
    name = call_name("read_images", path)
    if not len(listing):
        raise ConfigError(
            f"{name}: no file there has an image's extension ({' '.join(IMAGE_SUFFIXES)}). For images under "
            'other names, use a glob such as "photos/**/*.heic", or read_files.'
        )
    doubts = []
    if unread:
        assumed = (
            f"{len(unread):,} photo(s), such as {quoted([min(unread)])}, are left out, since Pillow needs a "
            "plugin for their format."
        )
        doubts.append(Doubt(name, assumed, "Convert them to JPEG, or choose the files with a glob."))
    files = label_files(name, listing, classes)
    tables = [others.file(at) for at, other in enumerate(others.names()) if is_metadata(other)]
    metadata = read_metadata(files.listing, tables) if tables else None
    doubts += metadata.doubts if metadata else filter(None, [sidecar_doubt(files.listing, others)])
    return dataset_of(FolderSource(name, files, "image", columns, metadata), doubts)


def read_files(
    path: Paths,
    classes: Classes = None,
    *,
    columns: Sequence[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
) -> Dataset:
    """Reads files of any kind, laid out as for `read_images`, into the columns `bytes`, `path` and `label`.

    Hidden files, READMEs and licences are left out. A glob such as `"clips/**/*.wav"` picks one kind.
    """
    options = StorageOptions(storage_options, cache_dir, cache_size)
    listing = list_files(path, options)
    name = call_name("read_files", path)
    if not len(listing):
        raise ConfigError(f"{name}: there are no files there, apart from hidden ones, READMEs and licences.")
    return dataset_of(FolderSource(name, label_files(name, listing, classes), "bytes", columns))
