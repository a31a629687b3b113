"""`stoker cache list` and `stoker cache clear`."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from stoker.caching.catalog import clear_caches, list_caches
from stoker.cli.help import Command, CommandGroup
from stoker.cli.terminal import Json, counted, print_json, print_table, say
from stoker.core.errors import ConfigError, quoted
from stoker.core.sizes import format_bytes
from stoker.storage import cache_home

app = typer.Typer(
    cls=CommandGroup,
    help="""List or delete what Stoker keeps on disk.

All of it is made again when needed. [bold]rows[/] are the results of .cache(); [bold]remote[/] is bytes \
fetched from a store; [bold]indexes[/] spare a scan of CSV, JSON Lines and shards; [bold]unpacked[/] are \
seekable copies of compressed files. STOKER_CACHE_DIR moves them all.""",
    no_args_is_help=True,
)
Folder = Annotated[
    str | None,
    typer.Option("--dir", metavar="DIR", help="A folder that was given to .cache() or as cache_dir."),
]

_KINDS = ("rows", "remote", "indexes", "unpacked")
#: The files that Stoker writes in these folders, drafts included. Anything else there is somebody else's.
_FILES = {
    "indexes": re.compile(r"\.?[a-z-]+-[0-9a-f]{32}(\.[0-9a-f]+\.draft)?"),
    "unpacked": re.compile(r"[0-9a-f]{32}(\.draft)?"),
}
_REMOTE_DATASET = re.compile(r"[0-9a-f]{16}")
_SHOWN_ID = 8


@dataclass(frozen=True)
class Entry:
    kind: str
    #: Empty where a kind is one entry.
    id: str
    path: Path
    size: int
    modified: float
    about: str
    delete: Callable[[], object]

    def to_json(self) -> dict[str, object]:
        facts = {"kind": self.kind, "id": self.id, "path": str(self.path), "bytes": self.size}
        return {**facts, "modified": self.modified, "about": self.about}


def _entries(folder: str | None) -> list[Entry]:
    if folder is not None and not Path(folder).expanduser().is_dir():
        raise ConfigError(f"--dir {quoted([folder])} is not a folder.")
    entries = []
    for info in list_caches(folder):
        part = "" if info.kept == info.rows else f"{info.kept:,} of "
        about, name = f"{part}{counted(info.rows, 'row')}: {info.dataset}", info.path.name
        entries.append(
            Entry(
                "rows",
                name,
                info.path,
                info.size,
                info.modified,
                about,
                partial(clear_caches, folder, [name]),
            )
        )
    remote = (cache_home("remote") if folder is None else Path(folder).expanduser()) / "stoker-1"
    for dataset in _children(remote, _REMOTE_DATASET, Path.is_dir):
        if files := list(_statuses(dataset.rglob("*"))):
            about = f"{counted(len(files), 'piece')} of a remote dataset"
            entries.append(
                _entry("remote", dataset.name, dataset, files, about, partial(_delete_remote, dataset))
            )
    for kind, pattern in _FILES.items() if folder is None else ():
        paths = _children(cache_home(kind), pattern, Path.is_file)
        if files := list(_statuses(iter(paths))):
            entries.append(
                _entry(
                    kind, "", cache_home(kind), files, counted(len(files), "file"), partial(_delete, paths)
                )
            )
    return entries


def _entry(
    kind: str, id: str, path: Path, files: list[os.stat_result], about: str, delete: Callable[[], None]
) -> Entry:
    size, modified = sum(file.st_size for file in files), max(file.st_mtime for file in files)
    return Entry(kind, id, path, size, modified or path.stat().st_mtime, about, delete)


def _children(folder: Path, name: re.Pattern[str], is_kind: Callable[[Path], bool]) -> list[Path]:
    paths = sorted(folder.iterdir()) if folder.is_dir() else []
    return [path for path in paths if name.fullmatch(path.name) and not path.is_symlink() and is_kind(path)]


def _statuses(paths: Iterator[Path]) -> Iterator[os.stat_result]:
    for path in paths:
        # A running loader may have replaced it.
        with contextlib.suppress(FileNotFoundError):
            if not path.is_dir():
                yield path.lstat()


def _delete(paths: list[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)


def _delete_remote(dataset: Path) -> None:
    """Deletes cached remote bytes and their ledger under the writers' lock, so running loaders recount."""
    from filelock import FileLock

    with FileLock(dataset.parent / "lock", timeout=30):
        (dataset.parent / "used").unlink(missing_ok=True)
        shutil.rmtree(dataset)


def _age(modified: float) -> str:
    seconds = time.time() - modified
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= length:
            return f"{seconds // length:.0f} {unit} ago"
    return "just now"


@app.command("list", cls=Command)
def list_entries(folder: Folder = None, as_json: Json = False) -> None:
    """List the caches, with their sizes."""
    entries, where = _entries(folder), folder or str(cache_home(""))
    total = sum(entry.size for entry in entries)
    if as_json:
        print_json({"folder": where, "bytes": total, "caches": [entry.to_json() for entry in entries]})
    elif entries:
        rows = [(e.kind, e.id[:_SHOWN_ID], format_bytes(e.size), _age(e.modified), e.about) for e in entries]
        print_table(("Kind", "ID", "Size", "Changed", "Holds"), rows, right=[2])
        say()
        say(f"{format_bytes(total)} in {where}")
    else:
        say(f"Nothing is cached in {where}")


@app.command(cls=Command)
def clear(
    which: Annotated[
        list[str] | None,
        typer.Argument(metavar="KIND|ID", help="As `stoker cache list` prints them. By default, all."),
    ] = None,
    folder: Folder = None,
    as_json: Json = False,
) -> None:
    """Delete caches. Files that Stoker did not write are left alone.

    A loader that is running fetches or computes again what it misses.

    [dim]$ stoker cache clear
    $ stoker cache clear remote 3fa85f64[/]
    """
    entries = _entries(folder)
    for name in which or ():
        matches = sum(bool(name) and entry.id.startswith(name) for entry in entries)
        if name not in _KINDS and matches != 1:
            problem = "starts several IDs" if matches else f"is neither an ID nor one of {quoted(_KINDS)}"
            raise ConfigError(f"{quoted([name])} {problem}. See `stoker cache list`. Nothing was deleted.")
    chosen = [e for e in entries if not which or e.kind in which or e.id.startswith(tuple(which))]
    for entry in chosen:
        entry.delete()
    freed = sum(entry.size for entry in chosen)
    if as_json:
        print_json({"bytes": freed, "caches": [entry.to_json() for entry in chosen]})
    else:
        say(f"Freed {format_bytes(freed)}." if chosen else "There was nothing to delete.")
