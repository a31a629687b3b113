"""Notices from their names that some files are not one whole dataset: mixed splits, gaps and repeats."""

from __future__ import annotations

import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import islice

from stoker.core.doubts import Doubt
from stoker.core.errors import quoted
from stoker.sources import suffixes
from stoker.storage import File, Paths
from stoker.storage.addresses import address_of
from stoker.storage.patterns import is_glob

_SPLIT = re.compile(r"(?<![a-z])(train|val|test|dev|eval)(?:ing|id|idation|uation)?(?![a-z])")
_SHARD = re.compile(r"(?<!\d)(?P<number>\d{1,9})[-_]?of[-_]?(?P<count>\d{1,9})(?!\d)")
_FORMATS = "|".join(
    (suffixes.PARQUET, suffixes.TAR, suffixes.HDF5, suffixes.CSV, suffixes.JSONL, suffixes.ARROW)
)
_FORM = re.compile(
    rf"(\.(snappy|gz|zstd))?(\.({_FORMATS}|json|txt|np[yz]|tfrec(ords?)?))?{suffixes.COMPRESSED}", re.I
)
#: What browsers and file managers add to the name of a second copy.
_COPY = re.compile(r"( ?\(\d{1,2}\)|( - |[ _-])copy( \d+)?)$", re.IGNORECASE)
_PART = re.compile(r"(?P<whole>.+?)([-_./](part|shard|chunk)[-_.]?\d[^/]*|[-_.]\d+-of-\d+[^/]*)")
_ALL_MEANT = "if all are meant, pass a list of paths."


def names_each_file(path: Paths) -> bool:
    """Whether `path` is a list or braces. Those name each file, so whatever they name is meant."""
    return not isinstance(path, str | os.PathLike) or "{" in os.fspath(path)


def file_set_doubts(asker: str, path: Paths, files: Sequence[File]) -> tuple[Doubt, ...]:
    """Returns the doubts that the names of the files in a folder or glob raise."""
    if not isinstance(path, str | os.PathLike) or names_each_file(path):
        return ()
    if len(files) == 1 and files[0].address == address_of(path):
        return ()
    names, pattern = [file.name for file in files], posixpath.basename(os.fspath(path))
    shards = shard_doubts(asker, names, pattern if is_glob(pattern) else "*")
    return (*_mixed_splits(asker, names), *shards, *islice(_repeats(asker, names), 1))


def _mixed_splits(asker: str, names: Sequence[str]) -> Iterator[Doubt]:
    examples: dict[str, str] = {}
    for name in names:
        # Hive's keys become a column, which tells the splits apart.
        if match := _SPLIT.search(re.sub(r"[^/]*=[^/]*/", "", name.lower())):
            examples.setdefault(match[1], name)
    if "train" in examples and len(examples) > 1:
        assumed = (
            f"files such as {quoted(examples.values())} look like different splits, and are read as one "
            "dataset."
        )
        yield Doubt(asker, assumed, f'Choose one with a glob such as "**/train*"; {_ALL_MEANT}')


def shard_doubts(asker: str, names: Sequence[str], pattern: str = "*") -> tuple[Doubt, ...]:
    """Checks the files that are named as in `train-00002-of-00004`, and returns the first doubt.

    A shard whose name would not fit the glob `pattern` was left out on purpose.
    """
    by_stem: dict[str, list[tuple[str, re.Match[str]]]] = {}
    for name in names:
        folder, _, base = name.rpartition("/")
        if match := _SHARD.search(base):
            by_stem.setdefault(base[: match.start()], []).append((folder, match))
    for shards in by_stem.values():
        # One set may be spread over folders, and each folder may have a set of its own.
        if not _problem(shards, pattern):
            continue
        by_folder: dict[str, list[tuple[str, re.Match[str]]]] = {}
        for shard in shards:
            by_folder.setdefault(shard[0], []).append(shard)
        for some in by_folder.values():
            if problem := _problem(some, pattern):
                return (Doubt(asker, *problem),)
    return ()


def _problem(shards: Sequence[tuple[str, re.Match[str]]], pattern: str) -> tuple[str, str] | None:
    names = [posixpath.join(folder, match.string) for folder, match in shards]
    counts = {int(match["count"]): name for (_, match), name in zip(shards, names, strict=True)}
    numbers = [int(match["number"]) for _, match in shards]
    # Hugging Face ends each shard's name with a hash of its own. Other endings are those of several sets.
    endings = [re.sub(r"^-[0-9a-f]{16}", "", match.string[match.end() :]) for _, match in shards]
    (repeated, times), *_ = Counter(zip(numbers, endings, strict=True)).most_common(1)
    if len(counts) > 1 or times > 1:
        twice = [name for name, number in zip(names, numbers, strict=True) if number == repeated[0]]
        return (
            f"{quoted(list(counts.values()) if len(counts) > 1 else twice, 3)} seem to be left by different "
            "writes of the same data, and all are read, so rows may come twice.",
            f"Remove the old shards, or choose one set with a glob; {_ALL_MEANT}",
        )
    (count,), (folder, match), present = counts, shards[0], set(numbers)
    if len(present) >= count or max(present) > count:
        return None
    first = int(count in present)
    absent = islice((n for n in range(first, first + count) if n not in present), 1000)
    head, tail = match.string[: match.start()], match.string[match.end("number") :]
    lost = [name for n in absent if fnmatchcase(name := f"{head}{n:0{len(match['number'])}}{tail}", pattern)]
    if not lost:
        return None
    return (
        f"only {len(present):,} of {count:,} shards are read, since others such as "
        f"{quoted([posixpath.join(folder, name) for name in lost[:3]])} are missing or empty.",
        "Copy the rest; if only these are meant, pass a list of paths.",
    )


def _repeats(asker: str, names: Sequence[str]) -> Iterator[Doubt]:
    """Finds one file in two forms or copies, and a whole file beside its parts."""
    stems = [name[: _form_start(name)] for name in names]
    firsts: dict[str, str] = {}
    for stem, name in zip(stems, names, strict=True):
        firsts.setdefault(stem, name)
    for stem, name in zip(stems, names, strict=True):
        part = _PART.fullmatch(stem)
        for original in (stem, _COPY.sub("", stem), part["whole"] if part else stem):
            if (other := firsts.get(original, name)) != name:
                assumed = (
                    f"{quoted([other])} and {quoted([name])} seem to hold the same data, and both are read."
                )
                yield Doubt(asker, assumed, f"Remove one, or choose with a glob; {_ALL_MEANT}")


def _form_start(name: str) -> int:
    """Returns where the suffixes start that name a file's format and compression."""
    dots = (dot.start() for dot in re.finditer(r"\.", name))
    return next((at for at in dots if _FORM.fullmatch(name, at)), len(name))
