"""Refuses folders of Delta Lake, Iceberg and Hudi tables, which also hold deleted and replaced rows."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Iterator, Sequence

from stoker.core.errors import ConfigError, printable
from stoker.storage import File, Paths, display, list_files
from stoker.storage.addresses import address_of, is_http, split_url
from stoker.storage.patterns import is_glob

#: For each kind of table: the folder of its log, and the way to list its live files.
_LOGS = {
    "Delta Lake": ("_delta_log", "deltalake.DeltaTable(path).file_uris(), if it has no deletion vectors"),
    "Iceberg": (
        "metadata",
        "the file paths of table.scan().plan_files() in PyIceberg, if it has no delete files",
    ),
    "Hudi": (".hoodie", "the base files of hudi.HudiTable(path).get_file_slices(), if it is copy-on-write"),
}
#: Above the `key=value` folders, a table's root is at most this far from its files, as in `2024/03/14/`.
_MOST_LEVELS = 3
#: All three name their files by a UUID. A store is asked for a log only then, since each look is a request.
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def refuse_table_with_log(asker: str, path: Paths, files: Sequence[File]) -> None:
    """Files that were named one by one are taken to be the live ones."""
    given = [path] if isinstance(path, str | os.PathLike) else path
    named = {address_of(one) for one in given if not is_glob(os.fspath(one))}
    found = [file for file in files if file.address not in named and not is_http(file.address)]
    suspects = [file for file in found if not file.remote or _UUID.search(file.name)]
    by_folder = {posixpath.dirname(file.address): file for file in suspects}
    folders = {
        folder: file
        for file in (list(by_folder.values())[:1] if suspects and suspects[0].remote else by_folder.values())
        for folder in _folders_above(file)
    }
    for folder, file in folders.items():
        for kind, (log, way) in _LOGS.items():
            if _has_log(posixpath.join(folder, log), file):
                raise ConfigError(
                    f"{asker}: {printable(display(folder))} is a {kind} table, whose folder also holds "
                    f"deleted and replaced rows. Pass the list of its current files: {way}. Otherwise export "
                    "it to plain Parquet."
                )


def _folders_above(file: File) -> Iterator[str]:
    folder, levels = posixpath.dirname(file.address), 0
    while levels <= _MOST_LEVELS:
        yield folder
        if not (split_url(folder)[1] if file.remote else posixpath.basename(folder)):
            return
        levels += "=" not in posixpath.basename(folder)
        folder = posixpath.dirname(folder)


def _has_log(log: str, file: File) -> bool:
    is_iceberg = log.endswith("/metadata")
    if not file.remote and not os.path.isdir(log):
        return False
    if not is_iceberg and not file.remote:
        return True
    try:
        return bool(len(list_files(f"{log}/*.metadata.json*" if is_iceberg else f"{log}/", file.options)))
    except (FileNotFoundError, PermissionError):
        return False
