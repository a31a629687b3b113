"""`read_coco`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from stoker.core.errors import ConfigError, quoted
from stoker.dataset import Dataset, dataset_of
from stoker.sources.coco import CocoSource
from stoker.storage import StorageOptions, call_name, list_files, with_suffix
from stoker.storage.addresses import address_of


def read_coco(
    annotations: str | os.PathLike[str],
    images: str | os.PathLike[str],
    masks: bool = False,
    *,
    columns: Sequence[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
) -> Dataset:
    """Reads a COCO annotation file, with a row for each of its images, those without annotations included.

    The columns are `image` (bytes), `path`, `image_id`, `boxes` (N x 4, as "xyxy"), `labels` (the category
    ids) and `iscrowd`, and `keypoints` (N x K x 3) or `captions` where the file has them.
    `dataset.classes[id]` is a category's name.

    The first call parses the file whole and in memory, which takes about four times its size and is outside
    the loader's `memory`. Later calls use an index. Panoptic files are not read.

    Args:
        annotations: The JSON file, such as "annotations/instances_train2017.json".
        images: The folder in which each `file_name` is found.
        masks: Adds `masks`, N x H x W as uint8. It needs pycocotools.
    """
    options = StorageOptions(storage_options, cache_dir, cache_size)
    name, files = call_name("read_coco", annotations), list_files(annotations, options, with_suffix(".json"))
    if len(files) != 1:
        raise ConfigError(
            f"{name}: its first argument is one annotation file, and its second the folder of images. The "
            f"JSON files there are {quoted(files.names())}."
        )
    return dataset_of(
        CocoSource(name, files.file(0), address_of(images), options, columns, masks=bool(masks))
    )
