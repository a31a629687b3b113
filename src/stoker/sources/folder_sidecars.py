"""Notices files of labels that lie among images, and names the call that reads each kind."""

from __future__ import annotations

import posixpath
import re
from collections import Counter

import numpy as np
import pyarrow.compute as pc

from stoker.core.doubts import Doubt
from stoker.core.errors import StokerError, quoted
from stoker.sources.suffixes import IMAGE_SUFFIXES
from stoker.storage import Listing
from stoker.storage.names import each_name, unpack_names

_TABLES = {".csv": "read_csv", ".tsv": "read_csv", ".jsonl": "read_jsonl", ".parquet": "read_parquet"}
_SUFFIXES = (*_TABLES, ".txt", ".json", ".xml", ".caption", ".cls")
#: Hugging Face's names for the table that describes the images in and below its folder.
is_metadata = re.compile(r"(.*/)?metadata\.(csv|jsonl|parquet)", re.DOTALL).fullmatch
#: Of each suffix, so many files are kept to be compared with the images' names, and so many are looked into.
_MOST_KEPT, _MOST_OPENED = 256, 8
_NAMES_AN_IMAGE = re.compile(rf"\w({'|'.join(map(re.escape, IMAGE_SUFFIXES))})\b".encode(), re.IGNORECASE)
_COCO = re.compile(rb'\s*\{\s*"(info|licenses|images|annotations|categories)"')


class Sidecars:
    """Picks, while a folder of images is listed, the other files that may hold their labels."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def keep(self, relative: str) -> bool:
        suffix = posixpath.splitext(relative)[1]
        if suffix not in _SUFFIXES:
            return False
        self._counts[suffix] += 1
        return self._counts[suffix] <= _MOST_KEPT or bool(is_metadata(relative))

    def split(self, listing: Listing) -> tuple[Listing, Listing]:
        """The images, and the files that `keep` chose."""
        if not self._counts:
            return listing, listing.take([])
        kept = pc.match_substring_regex(listing.relative, f"({'|'.join(map(re.escape, self._counts))})$")
        images, others = (np.from_dlpack(pc.indices_nonzero(one)) for one in (pc.invert(kept), kept))
        return listing.take(images.astype(np.int64)), listing.take(others.astype(np.int64))


def noun_for(content: str) -> str:
    """Returns what messages call one of a folder's files, given the name of their column."""
    return "recording" if content == "audio" else content


def sidecar_doubt(images: Listing, others: Listing, content: str = "image") -> Doubt | None:
    """The doubt about the file among `others` that most surely holds labels."""
    names, noun = unpack_names(others.relative), noun_for(content)

    def doubt(index: int, what: str, call: str) -> Doubt:
        remedy = f'{call} To read the {noun}s alone, pass columns=, as in columns=["{content}", "path"].'
        return Doubt(others.location(index), f"this {what}, and is not read.", remedy)

    def by_table(reader: str) -> str:
        return (
            f'Read it with {reader}, and add the {noun}s with load_files("{content}", "folder/{{column}}").'
        )

    for index, name in enumerate(names):
        if reader := _TABLES.get(posixpath.splitext(name)[1]):
            return doubt(index, f"table lies beside the {noun}s", by_table(reader))
    stems = {_stem(name): index for index, name in reversed(list(enumerate(names)))}
    for image in each_name(images.relative) if stems else ():
        # Some tools add their suffix to the image's whole name.
        if (own := stems.get(_stem(image), stems.get(posixpath.basename(image)))) is not None:
            template = f"folder/{{stem}}{posixpath.splitext(names[own])[1]}"
            call = f'Add such files with load_files("extra", "{template}").'
            return doubt(own, f"file seems to describe {quoted([image])}", call)
    for index in sorted(range(len(names)), key=lambda index: names[index].count("/"))[:_MOST_OPENED]:
        if content != "image":
            break
        try:
            head = others.file(index).read(0, 1 << 16)
        except (OSError, StokerError):
            continue
        if _COCO.match(head):
            call = "Read it with read_coco."
            return doubt(index, "file seems to hold COCO annotations", call)
        if _NAMES_AN_IMAGE.search(head):
            reader = "read_csv" if names[index].endswith(".txt") else "read_json"
            reader = "your own parser and from_table" if names[index].endswith(".xml") else reader
            return doubt(index, "file names images", by_table(reader))
    return None


def _stem(name: str) -> str:
    return posixpath.splitext(posixpath.basename(name))[0]
