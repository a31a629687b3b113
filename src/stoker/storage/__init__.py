"""Bytes from a disk or an object store. Callers never need to know which."""

from stoker.storage.addresses import display, is_remote
from stoker.storage.archives import read_whole_files
from stoker.storage.atomic import AtomicFile, write_atomically
from stoker.storage.file import File, open_file, release
from stoker.storage.home import cache_home
from stoker.storage.indexes import Index, cached_index
from stoker.storage.listing import Listing
from stoker.storage.options import StorageOptions
from stoker.storage.parallel import parallel_map
from stoker.storage.resolve import Paths, call_name, list_files, with_suffix

__all__ = [
    "AtomicFile",
    "File",
    "Index",
    "Listing",
    "Paths",
    "StorageOptions",
    "cache_home",
    "cached_index",
    "call_name",
    "display",
    "is_remote",
    "list_files",
    "open_file",
    "parallel_map",
    "read_whole_files",
    "release",
    "with_suffix",
    "write_atomically",
]
