"""The files under a prefix of an object store."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import pyarrow as pa

from stoker.storage.addresses import is_hub, split_url
from stoker.storage.failures import at_location
from stoker.storage.names import pack_names
from stoker.storage.options import StorageOptions
from stoker.storage.parallel import parallel_map
from stoker.storage.patterns import Glob, is_junk
from stoker.storage.remote.host import Host, host_of
from stoker.storage.remote.object_client import PAGE, Entry

#: With this many folders to list at once, splitting them further gains nothing.
_ENOUGH = 32


@dataclass(frozen=True)
class _Search:
    host: Host
    root: str
    glob: Glob
    #: The names of the folders directly in the root, whether or not they hold a file that matches.
    top_folders: set[str] = field(default_factory=set)

    def state(self, folder: str) -> frozenset[int]:
        """The glob's state in the folder with this key. It is empty if nothing in there can match."""
        state = self.glob.start
        for name in filter(None, folder[len(self.root) :].split("/")):
            state = frozenset() if is_junk(name) else self.glob.step(state, name)
        return state

    def lines(self, entries: list[Entry], folders: set[str]) -> Iterator[str]:
        states: dict[str, frozenset[int]] = {}
        for key, size, version in entries:
            folder, _, name = key.rpartition("/")
            if folder not in states:
                states[folder] = self.state(folder)
                self.top_folders.add(folder[len(self.root) :].partition("/")[0])
            # Consoles and FUSE drivers mark a folder by an empty key, whose final slash obstore removes.
            marker = len(key) < len(self.root) or (not size and ("." not in name or key in folders))
            if not marker and not is_junk(name) and self.glob.done(self.glob.step(states[folder], name)):
                yield f"{key[len(self.root) :]}\0{size} {version}"

    def scan(self, folder: str, *, may_split: bool) -> tuple[list[str], list[pa.Array]]:
        """Returns the subfolders that are still to be listed, and the files that were found."""
        found: list[pa.Array] = []
        known: set[str] | None = None
        for page in self._pages(folder):
            depths = [key.count("/", len(folder) + 1) for key, _, _ in page]
            # Pages follow one another, so a large tree is listed faster as its folders, all at once.
            if may_split and not found and len(page) >= PAGE and any(depths):
                folders, entries = self._children(folder)
                lines = self.lines(entries, set(folders))
                return [one for one in folders if self.state(one)], [pack_names(lines)]
            # Only a listing of children tells the marker of an empty folder from an empty file.
            empty = (len(key) > len(folder) and not size for key, size, _ in page)
            unclear = any(is_empty and not depth for is_empty, depth in zip(empty, depths, strict=True))
            if unclear and known is None and len(folder) <= len(self.root):
                known = set(self._children(folder)[0])
            parents = {key.rpartition("/")[0] for key, _, _ in page}
            found.append(pack_names(self.lines(page, parents | (known or set()))))
        return [], found

    def _children(self, folder: str) -> tuple[list[str], list[Entry]]:
        folders, entries = self.host.retrying(lambda: self.host.lister(folder).children(folder))
        self.top_folders.update(one[len(self.root) :].partition("/")[0] for one in folders)
        return folders, entries

    def _pages(self, folder: str) -> Iterator[list[Entry]]:
        """After a failure, the listing goes on from the last key that it has given."""
        pages: Iterator[list[Entry]] | None = None
        last: str | None = None

        def next_page() -> list[Entry]:
            nonlocal pages
            current, pages = pages or self.host.lister(folder).pages(folder, last), None
            page = next(current, [])
            pages = current
            return page

        while page := self.host.retrying(next_page):
            # Without its slash, a folder's marker sorts before keys that came earlier.
            last = max(last or "", *(key for key, _, _ in page))
            yield page


def list_keys(root: str, glob: Glob, options: StorageOptions) -> tuple[pa.LargeBinaryArray, tuple[str, ...]]:
    """Returns the files under `root`, and the folders directly in it.

    Each file is its relative name, a NUL, its size, a space and its version.
    """
    search = _Search(host_of(root, options), split_url(root)[1], glob)
    pending, found = [search.root.rstrip("/")], [pack_names([])]
    while pending:
        with at_location(root):
            # The Hub counts requests, and lists a whole tree in the fewest.
            may_split = len(pending) < _ENOUGH and not is_hub(root)
            results = parallel_map(partial(search.scan, may_split=may_split), pending)
        pending = [folder for folders, _ in results for folder in folders]
        found += [array for _, arrays in results for array in arrays]
    folders = sorted(name for name in search.top_folders if name and not is_junk(name))
    return pa.concat_arrays(found), tuple(folders)
