"""From what a user calls a path to a listing."""

from __future__ import annotations

import errno
import os
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from stoker.core.errors import ConfigError, printable
from stoker.storage.addresses import address_of, display, plain_path
from stoker.storage.failures import missing
from stoker.storage.listing import Listing
from stoker.storage.options import StorageOptions
from stoker.storage.packing import pack, unpack
from stoker.storage.patterns import Glob, expand_braces, is_glob
from stoker.storage.walk import walk

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
#: Says of a relative path whether the file is wanted.
Keep = Callable[[str], bool]


@dataclass(frozen=True)
class _Folder:
    """What was found under one folder. `root` ends in a slash."""

    root: str
    names: pa.LargeBinaryArray
    folders: tuple[str, ...]


def with_suffix(*suffixes: str) -> Keep:
    """Keeps the names that end in one of these lower-case suffixes, in any case."""
    return lambda name: name.lower().endswith(suffixes)


def list_files(path: Paths, options: StorageOptions, keep: Keep | None = None) -> Listing:
    """The files that `path` stands for. A missing path, or a glob that matches nothing, is a FileNotFoundError.

    `keep` chooses among the files that a folder or an open-ended glob brings, and may leave none. Files that the
    user named, or chose by their extension as in `*.txt`, are always taken.
    """
    found = [_find(one, options, keep) for address in _addresses(path) for one in _expand(address)]
    if len(found) == 1 and isinstance(only := found[0], _Folder):
        return Listing(only.root, only.names, only.names, options, only.folders)

    def addresses() -> Iterator[str]:
        for one in found:
            yield from [one] if isinstance(one, str) else (one.root + name for name in unpack(one.names))

    starts = [one if isinstance(one, str) else one.root for one in found]
    prefix = _common_folder(starts)
    root = _common_folder([plain_path(start) for start in starts])
    tails = pack(address[len(prefix) :] for address in addresses())
    relative = tails if root == prefix else pack(plain_path(address)[len(root) :] for address in addresses())
    return Listing(prefix, tails, relative, options)


def call_name(reader: str, path: Paths) -> str:
    """`read_parquet("data/train")`, free of credentials, for `Source.name` and for messages."""
    if isinstance(path, str | os.PathLike):
        return f'{reader}("{printable(display(path))}")'
    first = [f'"{printable(display(one))}"' for one in path[:1]]
    return f"{reader}([{', '.join(first + [f'and {len(path) - 1:,} more'] * (len(path) > 1))}])"


def _addresses(path: Paths) -> list[str]:
    if isinstance(path, str | bytes) or not isinstance(path, Sequence):
        return [address_of(path)]
    if not path:
        raise ConfigError("The list of paths is empty. Name at least one file or folder.")
    return [address_of(one) for one in path]


def _expand(address: str) -> list[str]:
    return [address] if "{" not in address or os.path.lexists(address) else expand_braces(address)


def _common_folder(paths: list[str]) -> str:
    shared = posixpath.commonprefix(paths)
    return shared[: shared.rfind("/") + 1]


def _find(address: str, options: StorageOptions, keep: Keep | None) -> str | _Folder:
    """The address itself if it is one file."""
    root, parts = address, []
    # The longest part that exists is taken as it is spelled, brackets and all.
    while not os.path.exists(root):
        root, name = os.path.split(root)
        parts.insert(0, name)
    if not os.path.isdir(root):
        if parts:
            raise missing(display(address))
        return address
    if parts and not is_glob(parts[0]):
        raise missing(display(address))
    folders: list[str] = []
    names = walk(root, Glob(parts), folders)
    return _Folder(
        root.rstrip("/") + "/", _chosen(address, names, parts, keep), () if parts else tuple(folders)
    )


def _chosen(address: str, names: Iterable[str], pattern: Sequence[str], keep: Keep | None) -> pa.Array:
    """The wanted names, sorted."""
    extension = posixpath.splitext(pattern[-1])[1] if pattern else ""
    if is_glob(extension):
        extension = ""
    matched = False

    def wanted(name: str) -> bool:
        nonlocal matched
        matched = True
        return keep is None or bool(extension and name.endswith(extension)) or keep(name)

    packed = pack(filter(wanted, names))
    if pattern and not matched:
        raise FileNotFoundError(errno.ENOENT, "No file matches", display(address))
    return packed.sort()
