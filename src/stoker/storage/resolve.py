"""Turns the path, glob or list that a user passed into a listing of files."""

from __future__ import annotations

import contextlib
import errno
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import chain

import pyarrow as pa

from stoker.core.errors import ConfigError, printable
from stoker.storage.addresses import address_of, display, inside, is_http, is_remote, plain_path, split_url
from stoker.storage.archives import locate
from stoker.storage.failures import missing
from stoker.storage.file import open_file
from stoker.storage.listing import Listing
from stoker.storage.names import each_name, pack_names
from stoker.storage.options import StorageOptions
from stoker.storage.parallel import parallel_map
from stoker.storage.patterns import Braces, Glob, is_glob, is_junk, is_paperwork
from stoker.storage.walk import walk

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
#: Says of a relative path whether the file is wanted.
Keep = Callable[[str], bool]

#: In a longer list, a key with an extension is taken for a file without asking the store.
_MOST_PROBES = 64
#: Braces that stand for this many names are checked on a sample first.
_SAMPLED_FROM = 50_000
#: An archive of only these is NumPy's `.npz`, whose arrays are columns, and so is read as one file.
_NPZ_MEMBER = re.compile(r"[^/]*\.npy")


@dataclass(frozen=True)
class _Folder:
    """What was found under one folder. `root` ends in a slash, but for a URL's query."""

    root: str
    names: pa.LargeBinaryArray
    stamps: pa.LargeBinaryArray | None = None
    folders: tuple[str, ...] = ()


def with_suffix(*suffixes: str) -> Keep:
    """Keeps the names that end in one of these lower-case suffixes, in any case."""
    return lambda name: name.lower().endswith(suffixes)


def list_files(path: Paths, options: StorageOptions, keep: Keep | None = None) -> Listing:
    """The files that `path` stands for. A missing path, or a glob without a match, is a FileNotFoundError.

    `keep` chooses among the files that a folder or an open-ended glob brings, and may leave none. Files that
    the user named, or chose by their extension as in `*.txt`, are always taken.
    """
    named = [one for address in _addresses(path) for one in _expand(address, options)]
    remote = any(map(is_remote, named))
    if remote and not options.dataset:
        options = replace(options, dataset=posixpath.commonprefix([display(min(named)), display(max(named))]))

    def find(address: str) -> str | _Folder:
        if ".zip" in address.lower() and (inside_archive := _find_in_archive(address, options, keep)):
            return inside_archive
        if not (remote and is_remote(address)):
            return _find_on_disk(address, keep)
        return _find_in_store(address, options, keep, len(named) <= _MOST_PROBES)

    threads = 32 if remote and not is_http(named[0]) else 1
    found = parallel_map(find, named, threads)
    only = found[0] if len(found) == 1 and isinstance(found[0], _Folder) else None
    # A glob for archives stands for their contents, unless the reader takes an archive itself as a row.
    if only and keep and re.search(r"[*?\]][^/]*\.zip$", named[0]) and not locate(named[0], options):
        archives = list(each_name(only.names))
        if archives and not keep(archives[0]):
            return _joined(
                parallel_map(find, [only.root + name for name in archives], threads), options, remote
            )
    if only and not is_http(only.root):
        return Listing(only.root, only.names, only.names, options, remote, only.stamps, only.folders)
    return replace(_joined(found, options, remote), folders=only.folders if only else ())


def call_name(reader: str, path: Paths) -> str:
    """Returns a call such as `read_parquet("data/train")`, without credentials, to name a source by."""
    if isinstance(path, str | os.PathLike):
        return f'{reader}("{printable(display(path))}")'
    addresses = _addresses(path, 1)
    more = f", and {len(path) - 1:,} more" if len(path) > 1 else ""
    return f'{reader}(["{printable(display(addresses[0]))}"{more}])'


def _addresses(path: Paths, most: int | None = None) -> list[str]:
    if isinstance(path, str | bytes) or not isinstance(path, Sequence):
        return [address_of(path)]
    if not path:
        raise ConfigError("The list of paths is empty. Name at least one file or folder.")
    return [address_of(one) for one in path[:most]]


def _expand(address: str, options: StorageOptions) -> list[str]:
    if "{" not in address or os.path.lexists(address):
        return [address]
    before, mark, query = address.partition("?") if is_http(address) else (address, "", "")
    braces = Braces(before, mark + query)
    if braces.count >= _SAMPLED_FROM:
        _check_sample(
            [braces.name(at * (braces.count - 1) // _MOST_PROBES) for at in range(_MOST_PROBES + 1)], options
        )
    return braces.names()


def _check_sample(sample: list[str], options: StorageOptions) -> None:
    """Refuses a range with a mistaken end before its millions of names are made.

    Every local name must exist. A remote one may be a row that can be skipped, so a remote range is refused
    only if all of the sample after its first name is missing.
    """

    def failure_of(address: str) -> OSError | None:
        try:
            if is_http(address):
                open_file(address, options)
            else:
                _find_in_store(address, options, None, probe=True)
        except (FileNotFoundError, PermissionError) as error:
            return error
        return None

    if not is_remote(sample[0]):
        for address in sample:
            _find_on_disk(address, None)
    elif (failure := failure_of(sample[-1])) and all(parallel_map(failure_of, sample[1:-1])):
        raise failure


def _joined(found: list[str | _Folder], options: StorageOptions, remote: bool) -> Listing:
    def addresses() -> Iterator[str]:
        for one in found:
            yield from (
                [one] if isinstance(one, str) else (inside(one.root, name) for name in each_name(one.names))
            )

    def stamps_of(one: str | _Folder) -> Iterable[str]:
        if isinstance(one, str):
            return [""]
        return [""] * len(one.names) if one.stamps is None else each_name(one.stamps)

    starts = [one if isinstance(one, str) else one.root for one in found]
    prefix = _common_folder([start.partition("?")[0] if is_http(start) else start for start in starts])
    root = _common_folder([plain_path(start) for start in starts])
    tails = pack_names(address[len(prefix) :] for address in addresses())
    relative = pack_names(plain_path(address)[len(root) :] for address in addresses()) if remote else tails
    stamps = pack_names(chain.from_iterable(map(stamps_of, found))) if remote else None
    return Listing(prefix, tails, tails if relative.equals(tails) else relative, options, remote, stamps)


def _common_folder(paths: list[str]) -> str:
    shared = posixpath.commonprefix(paths)
    return shared[: shared.rfind("/") + 1]


def _find_in_archive(address: str, options: StorageOptions, keep: Keep | None) -> str | _Folder | None:
    """None unless the address names a ZIP archive or leads into one."""
    if (found := locate(address, options)) is None:
        return None
    archive, path = found
    if path and archive.find(path) is not None:
        return address
    if not path and len(archive.entries) and all(map(_NPZ_MEMBER.fullmatch, archive.each_name())):
        return address
    parts = path.split("/") if path else []
    # As on a disk, the longest part that exists is taken as it is spelled.
    for at in range(len(parts), -1, -1):
        root = "".join(f"{part}/" for part in parts[:at])
        if any(name.startswith(root) for name in archive.each_name()):
            break
    pattern, folders = parts[at:], set[str]()
    if pattern and not is_glob(pattern[0]):
        raise missing(display(address))
    glob = Glob(pattern)

    def members() -> Iterator[str]:
        for name in archive.each_name():
            steps = name.removeprefix(root).split("/")
            if name.startswith(root) and not any(map(is_junk, steps)):
                folders.update(steps[:1] if len(steps) > 1 and not pattern else ())
                if steps[-1] and (not pattern or glob.done(reduce(glob.step, steps, glob.start))):
                    yield name.removeprefix(root)

    names = _chosen(address, members(), pattern, keep)
    return _Folder(inside(archive.file.address, root), names, None, tuple(folders))


def _find_on_disk(address: str, keep: Keep | None) -> str | _Folder:
    """Returns the files found under a local address, or the address itself if it names one file."""
    if os.path.isfile(address):
        return address
    root, parts = address, list[str]()
    # The longest part that exists is taken as it is spelled, brackets and all.
    while not os.path.exists(root):
        root, name = os.path.split(root)
        parts.insert(0, name)
    if not os.path.isdir(root) and not parts:
        return address
    if not os.path.isdir(root) or (parts and not is_glob(parts[0])):
        # A folder that may not be entered is no missing one, and says so here.
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            os.stat(address)
        raise missing(address)
    folders: list[str] = []
    names = _chosen(address, walk(root, Glob(parts), folders), parts, keep)
    return _Folder(root.rstrip("/") + "/", names, None, () if parts else tuple(folders))


def _find_in_store(address: str, options: StorageOptions, keep: Keep | None, probe: bool) -> str | _Folder:
    origin, key, _ = split_url(address)
    name = key.rpartition("/")[2]
    if is_http(address):
        if not name or "*" in key:
            raise ConfigError(
                f"{printable(display(address))}: HTTP cannot list a folder. Give a list of URLs, or a range "
                'such as "shard-{000..127}.tar".'
            )
        return address
    is_empty_file = False
    if name and "*" not in key:
        if not probe and "." in name and not is_glob(key):
            return address
        # Where only a prefix may be read, S3 answers 403 for the key that a folder does not have.
        with contextlib.suppress(FileNotFoundError, *([] if "." in name else [PermissionError])):
            if open_file(address, options).size:
                return address
            # Some tools mark a folder by an empty key of the same name.
            is_empty_file = True

    from stoker.storage.remote.keys import list_keys

    parts = [part for part in key.split("/") if part]
    cuts = [at for at, part in enumerate(parts) if is_glob(part)] + [len(parts)]
    # As on a disk, a name with brackets is first taken as it is spelled.
    for at in reversed([cut for cut in cuts if "*" not in "".join(parts[:cut])]):
        root = "/".join([origin, *parts[:at], ""])
        try:
            lines, folders = list_keys(root, Glob(parts[at:]), options)
        except (PermissionError, ConfigError):
            if is_empty_file:
                return address
            raise
        if len(lines):
            lines = _chosen(address, each_name(lines), parts[at:], keep)
            names, stamps = (
                pack_names(line.split("\0")[half] for line in each_name(lines)) for half in (0, 1)
            )
            return _Folder(root, names, stamps, () if parts[at:] else folders)
        if is_empty_file:
            return address
    raise missing(display(address))


def _chosen(address: str, names: Iterable[str], pattern: Sequence[str], keep: Keep | None) -> pa.Array:
    """Filters and sorts names. Whatever follows a NUL in a name is ignored, and kept in the result."""
    extension = posixpath.splitext(pattern[-1])[1] if pattern else ""
    if is_glob(extension):
        extension = ""
    matched = False

    def wanted(line: str) -> bool:
        nonlocal matched
        matched = True
        name = line.partition("\0")[0]
        if extension and name.endswith(extension):
            return True
        return (keep is None or keep(name)) and not is_paperwork(name)

    packed = pack_names(filter(wanted, names))
    if pattern and not matched:
        raise FileNotFoundError(errno.ENOENT, "No file matches", display(address))
    return packed.sort()
