"""The files under a prefix of an object store."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from stoker.storage.addresses import split_url
from stoker.storage.failures import at_location
from stoker.storage.names import pack_names
from stoker.storage.options import StorageOptions
from stoker.storage.parallel import parallel_map
from stoker.storage.patterns import Glob, is_junk
from stoker.storage.remote.host import host_of
from stoker.storage.remote.object_client import PAGE, Entry, ObjectClient

#: With this many folders to list at once, splitting them further gains nothing.
_ENOUGH = 32


@dataclass(frozen=True)
class _Search:
    client: ObjectClient
    root: str
    glob: Glob

    def state(self, folder: str) -> frozenset[int]:
        """Empty where nothing in this folder, given by its key, can match."""
        state = self.glob.start
        for name in filter(None, folder[len(self.root) :].split("/")):
            state = frozenset() if is_junk(name) else self.glob.step(state, name)
        return state

    def lines(self, entries: list[Entry], states: dict[str, frozenset[int]]) -> Iterator[str]:
        for key, size, version in entries:
            folder, _, name = key.rpartition("/")
            if folder not in states:
                states[folder] = self.state(folder)
            # Consoles and FUSE drivers mark a folder by an empty key of its name.
            marker = len(key) < len(self.root) or (not size and "." not in name)
            if not marker and not is_junk(name) and self.glob.done(self.glob.step(states[folder], name)):
                yield f"{key[len(self.root) :]}\0{size} {version}"

    def scan(self, folder: str, may_split: bool) -> tuple[list[str], list[pa.Array]]:
        """Pages follow one another, so a large tree comes back as its folders, to list in parallel."""
        states: dict[str, frozenset[int]] = {}
        found: list[pa.Array] = []
        for page in self.client.pages(folder):
            nested = any("/" in key[len(folder) + 1 :] for key, _, _ in page)
            if may_split and not found and len(page) >= PAGE and nested:
                folders, entries = self.client.children(folder)
                return [one for one in folders if self.state(one)], [pack_names(self.lines(entries, states))]
            parents = {key.rpartition("/")[0] for key, _, _ in page}
            found.append(
                pack_names(
                    self.lines([entry for entry in page if entry[1] or entry[0] not in parents], states)
                )
            )
        return [], found


def list_keys(root: str, glob: Glob, options: StorageOptions) -> pa.LargeBinaryArray:
    """For each file under `root`: its relative name, a NUL, its size, a space and its version."""
    host = host_of(root, options)
    assert host.objects
    search = _Search(host.objects, split_url(root)[1], glob)
    pending, found = [search.root.rstrip("/")], [pack_names([])]
    while pending:
        scans = [partial(search.scan, folder, len(pending) < _ENOUGH) for folder in pending]
        with at_location(root):
            results = parallel_map(host.retrying, scans)
        pending = [folder for folders, _ in results for folder in folders]
        found += [array for _, arrays in results for array in arrays]
    return pa.concat_arrays(found)
