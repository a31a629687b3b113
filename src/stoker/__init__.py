"""Stoker feeds PyTorch training from data where it already lies.

What this module, `stoker.image`, `stoker.audio` and `stoker.integrations` export is public. Everything else
is private.
"""

import importlib
from typing import TYPE_CHECKING

from stoker import audio, image
from stoker.combine import concat, mix, zip
from stoker.core.errors import ConfigError, DataError, StokerError, WorkerError
from stoker.core.rng import rng
from stoker.dataset import Dataset
from stoker.loader import Loader
from stoker.readers.coco import read_coco
from stoker.readers.custom import from_source, read_hdf5, read_zarr
from stoker.readers.detect import read
from stoker.readers.folders import read_audio, read_files, read_images, read_videos
from stoker.readers.objects import from_dataset
from stoker.readers.shards import read_recordio, read_tar, read_tfrecord
from stoker.readers.streams import from_iterable, stream
from stoker.readers.tables import from_table, read_arrow, read_lance, read_numpy, read_parquet
from stoker.readers.text import read_csv, read_json, read_jsonl, read_text
from stoker.readers.tokens import read_tokens
from stoker.shard_writer import pack
from stoker.streaming import Stream
from stoker.table.finish import Ragged

if TYPE_CHECKING:
    from stoker.integrations.dataloader import DataLoader

__all__ = [
    "ConfigError",
    "DataError",
    "DataLoader",
    "Dataset",
    "Loader",
    "Ragged",
    "StokerError",
    "Stream",
    "WorkerError",
    "audio",
    "concat",
    "from_dataset",
    "from_iterable",
    "from_source",
    "from_table",
    "image",
    "mix",
    "pack",
    "read",
    "read_arrow",
    "read_audio",
    "read_coco",
    "read_csv",
    "read_files",
    "read_hdf5",
    "read_images",
    "read_json",
    "read_jsonl",
    "read_lance",
    "read_numpy",
    "read_parquet",
    "read_recordio",
    "read_tar",
    "read_text",
    "read_tfrecord",
    "read_tokens",
    "read_videos",
    "read_zarr",
    "rng",
    "stream",
    "zip",
]


if not TYPE_CHECKING:  # a type checker would take this to mean that every name exists

    def __getattr__(name):
        # DataLoader subclasses torch's, and importing torch takes seconds.
        if name == "DataLoader":
            from stoker.integrations.dataloader import DataLoader

            return DataLoader
        if name == "integrations":
            return importlib.import_module("stoker.integrations")
        raise AttributeError(f"module 'stoker' has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})
