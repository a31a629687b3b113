"""The names that each format's files go by. `read` and the readers share them, so that they agree."""

from __future__ import annotations

import re
from collections.abc import Callable

#: Each is a regular expression for what follows a dot.
PARQUET = r"(?:parquet|parq|pq|pqt)(?:\.(?:snappy|lz4|br|brotli))?"
ARROW = "arrows?|feather|ipc"
TAR = "tar|tgz"
TFRECORD = r"(?:tfrec|tfrecords?|records?)(?:-\d+-of-\d+)?(?:\.(?:zlib|z))?"
RECORDIO = "rec"
HDF5 = "h5|hdf5|hdf|he5"
CSV = "csv|tsv"
JSONL = "jsonl|ndjson|jsonlines"
TEXT = "txt|text"
#: Text that may be in any format.
OTHER_TEXT = "data?|tab|psv"
#: What may follow any of those.
COMPRESSED = r"(?:\.(?:gz|gzip|bz2|xz|zst|zstd))?$"

IMAGE_SUFFIXES = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".ppm",
    ".pgm", ".pbm", ".pnm", ".jp2",
)  # fmt: skip
AUDIO_SUFFIXES = (
    ".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".m4a", ".aac", ".aif", ".aiff", ".au", ".caf", ".sph",
    ".wma", ".amr", ".mka",
)  # fmt: skip
#: Not ".ts", which is more often a program.
VIDEO_SUFFIXES = (
    ".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".m2ts", ".wmv", ".flv", ".3gp", ".ogv",
)  # fmt: skip
#: Photos that Pillow reads only with a plugin.
PLUGIN_SUFFIXES = (".heic", ".heif", ".jxl")


def matching(pattern: str) -> Callable[[str], bool]:
    """Keeps the names that end in `pattern`, in any case and with any compression."""
    search = re.compile(f"(?:{pattern}){COMPRESSED}", re.IGNORECASE).search
    return lambda name: search(name) is not None


def with_extension(extensions: str) -> Callable[[str], bool]:
    return matching(rf"\.(?:{extensions})")


def is_bare(name: str) -> bool:
    """Whether a file has no suffix, as those that Hive and Athena write."""
    return "." not in name.rpartition("/")[2]
