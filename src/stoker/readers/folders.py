"""Readers for which each file is a row."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from stoker.core.doubts import Doubt
from stoker.core.errors import ConfigError, quoted
from stoker.core.extras import require_extra
from stoker.dataset import Dataset, dataset_of, node_of
from stoker.graph.chain import Leaf
from stoker.sources.chosen import named_columns
from stoker.sources.folder import FolderSource
from stoker.sources.folder_classes import Classes, label_files
from stoker.sources.folder_metadata import read_metadata
from stoker.sources.folder_sidecars import Sidecars, is_metadata, noun_for, sidecar_doubt
from stoker.sources.recordings import RecordingsSource
from stoker.sources.suffixes import AUDIO_SUFFIXES, IMAGE_SUFFIXES, PLUGIN_SUFFIXES, VIDEO_SUFFIXES
from stoker.storage import Paths, StorageOptions, call_name, list_files

#: By the column of the files: the reader, their suffixes, and one that only a glob chooses.
_KINDS = {
    "image": ("read_images", IMAGE_SUFFIXES, "photos/**/*.heic"),
    "audio": ("read_audio", AUDIO_SUFFIXES, "speech/**/*.webm"),
    "video": ("read_videos", VIDEO_SUFFIXES, "clips/**/*.ts"),
}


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

    That table names each image in `file_name`, and is held in memory. A column of it that is called `image`,
    `path` or `label` becomes `metadata_image` and so on where the folder gives one of that name. Pass
    `columns=["image", "path", "label"]` to read the images alone.

    Links are followed, and a folder is entered once. A checkpoint recognises the data by all the names and by
    the sizes of 32 files.
    """
    return _read_folder(
        "image", path, classes, columns, StorageOptions(storage_options, cache_dir, cache_size)
    )


def read_audio(
    path: Paths,
    classes: Classes = None,
    *,
    columns: Sequence[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
) -> Dataset:
    """Reads sound files, laid out as for `read_images`, without decoding them. Needs the `audio` extra.

    The columns are `audio` (bytes), `path`, `label`, and `duration` in seconds. That comes from the files'
    headers, which are read only if it is used.

    The duration of an MP3 file without a Xing, Info or VBRI header is an estimate, and raw AAC is read whole
    for it.
    """
    require_extra(call_name("read_audio", path), "audio")
    return _read_folder(
        "audio", path, classes, columns, StorageOptions(storage_options, cache_dir, cache_size)
    )


def read_videos(
    path: Paths,
    classes: Classes = None,
    *,
    columns: Sequence[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
) -> Dataset:
    """Lists videos, laid out as for `read_images`, without reading them. Needs the `video` extra.

    The columns are `video`, `path`, `label`, and `duration` in seconds. That comes from the files' headers,
    which are read only if it is used. A `video` is a reference, of which `map_video` reads only the bytes
    that a clip needs. For your own code, its `open()` gives a file object and its `read()` all its bytes.
    """
    require_extra(call_name("read_videos", path), "video")
    return _read_folder(
        "video", path, classes, columns, StorageOptions(storage_options, cache_dir, cache_size)
    )


def _read_folder(
    content: str, path: Paths, classes: Classes, columns: Sequence[str] | None, options: StorageOptions
) -> Dataset:
    reader, suffixes, other = _KINDS[content]
    own = {content, "path", "label", *(() if content == "image" else ["duration"])}
    unread: list[str] = []
    sidecars = Sidecars()
    asks_for_more = columns is None or not own.issuperset(named_columns(columns, reader))

    def keep(relative: str) -> bool:
        if (lower := relative.lower()).endswith(suffixes):
            return True
        if content == "image" and lower.endswith(PLUGIN_SUFFIXES):
            unread.append(relative)
        return asks_for_more and sidecars.keep(relative)

    listing, others = sidecars.split(list_files(path, options, keep))
    name, noun = call_name(reader, path), noun_for(content)
    if not len(listing):
        raise ConfigError(
            f"{name}: no file there has {'an' if content == 'image' else 'a'} {noun}'s extension "
            f'({" ".join(suffixes)}). For {noun}s under other names, use a glob such as "{other}", or '
            "read_files."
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
    metadata = read_metadata(files.listing, tables, content) if tables else None
    doubts += metadata.doubts if metadata else filter(None, [sidecar_doubt(files.listing, others, content)])
    source = FolderSource if content == "image" else RecordingsSource
    return dataset_of(source(name, files, content, columns, metadata), doubts)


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


def files_or_recordings(kind: str, path: Paths, options: Mapping[str, Any]) -> Dataset:
    """Opens a folder of "audio" or "videos" for `read`, whose callers may rely on the rows of `read_files`.

    It gives those rows, and leaves `map_audio` or `map_video` the means to open the folder as recordings.
    """
    reopen = partial(read_audio if kind == "audio" else read_videos, path, **options)
    # `read_files` refuses columns that it lacks, such as "duration", and too many files without a class.
    with contextlib.suppress(ConfigError):
        files = read_files(path, **options)
        leaf = node_of(files, "read")
        assert isinstance(leaf, Leaf)
        assert isinstance(leaf.source, FolderSource)
        if options.get("columns") is None:
            leaf.source.as_recordings = {kind.removesuffix("s"): reopen}
        return files
    return reopen()
