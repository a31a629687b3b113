"""Notices folders that are read as classes, as `ImageFolder` reads them, but may be something else."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from stoker.core.doubts import Doubt
from stoker.core.errors import quoted
from stoker.storage.names import each_name, unpack_names
from stoker.table.columns import take_rows

_INPUTS = r"images?|imgs?|jpegimages|leftimg8bit|inputs?"
_ROLE = re.compile(
    rf"{_INPUTS}|masks?|labels?|annotations?|segmentation\w*|segs?|gt(fine|coarse)?|ground[-_ ]?truths?"
    r"|trimaps?|targets?|outputs?|depths?|rgb|[lh]r|[lh]q|thumb(nail)?s",
    re.IGNORECASE,
)
_SPLIT = re.compile(
    r"(.*[-_ ])?(train(ing)?|val(id|idation)?|test(ing)?|dev|eval|unlabell?ed|extra|query|gallery)"
    r"([ab]|[-_ ].*)?|(fold|split)[-_ ]?\d+",
    re.IGNORECASE,
)
_SHARD = re.compile(
    r"(part|shard|chunk|batch|bucket|block|folder|dir|data|images?|imgs?|archive|set)[-_= ]?\d+"
    r"|.*\.zip|(19|20)\d\d-\d\d(-\d\d)?",
    re.IGNORECASE,
)
#: More folders than this are not the roles or the splits of one dataset.
_MOST_ROLES = 8
_SETTLE = "Pass classes=False to read without labels, or list them in classes= if they are classes."


def class_doubt(
    name: str, paths: pa.LargeBinaryArray, classes: Sequence[str], labels: NDArray[np.int32]
) -> Doubt | None:
    """`labels` has each path's index in `classes`. One doubt is enough, since one option ends all."""

    def doubt(reason: str, remedy: str = "") -> Doubt:
        assumed = f"the folders {quoted(classes, 4)} are read as classes, though {reason}."
        return Doubt(name, assumed, f"{remedy} {_SETTLE}".lstrip())

    def many(pattern: re.Pattern[str]) -> bool:
        count = sum(bool(pattern.fullmatch(folder)) for folder in classes)
        return count > 1 and 2 * count >= len(classes)

    few = len(classes) <= _MOST_ROLES
    if len(classes) == 1:
        return Doubt(
            name,
            f"the only folder, {quoted(classes)}, is read as a class, so every label is 0.",
            f"Add it to the path if it only wraps the data, or pass classes=False to read without labels, or "
            f"classes=[{quoted(classes)}] if it is a class.",
        )
    pairing = "To pair the files, read one folder and add the others with load_files."
    if many(_ROLE) or (few and any(re.fullmatch(_INPUTS, folder, re.IGNORECASE) for folder in classes)):
        return doubt("their names are those of the parts of a sample", pairing)
    if many(_SPLIT):
        return doubt("their names are those of splits", "Read each split on its own.")
    if many(_SHARD) or _are_shard_numbers(classes):
        return doubt("their names look like the numbers of shards")
    if all(folder.isascii() and folder.isdigit() for folder in classes):
        numbers = list(map(int, classes))
        first = int(min(numbers) == 1)
        if wrong := [label for label, number in enumerate(numbers) if number != first + label]:
            return Doubt(
                name,
                f"the folders are numbered in the order of their names as text, so "
                f"{quoted([classes[wrong[0]]])} has the label {wrong[0]}.",
                f"Pass classes=[str(n) for n in range({max(numbers) + 1})] to make each folder's number its "
                "label, or classes=False to read without labels.",
            )
    if few and (inner := _shared_subfolders(paths, len(classes))):
        return doubt(
            f"each holds the same folders {quoted(inner, 3)}",
            "If those are the classes, read each on its own.",
        )
    if few and _hold_the_same_names(paths, labels, len(classes)):
        return doubt("their files have the same names, as the parts of a sample do", pairing)
    return None


def _are_shard_numbers(folders: Sequence[str]) -> bool:
    """Whether they are padded with more zeros than classes would be, or are the first digits of hashes."""
    if len(widths := set(map(len, folders))) > 1:
        return False
    if all(folder.isdigit() for folder in folders):
        return folders[0][0] == "0" and min(widths) > 1 and (min(widths) > 2 or folders[-1][0] == "0")
    is_hex = all(re.fullmatch("[0-9a-f]{2,3}", folder) for folder in folders)
    return is_hex and len(folders) > 15 and folders[0][0] == "0"


def _shared_subfolders(paths: pa.LargeBinaryArray, count: int) -> list[str]:
    """The folders that each of `count` top folders holds, if those are several, the same, and not counted."""
    pairs = pc.extract_regex(paths, "^(?P<folders>[^/]*/(?:[^/]*/|))").field(0).unique()
    inner = [pair.split("/")[1] for pair in unpack_names(pairs)]
    names = sorted(set(inner))
    is_shared = len(names) > 1 and all(names) and len(inner) == count * len(names)
    return names if is_shared and not _are_counted(names) else []


def _hold_the_same_names(paths: pa.LargeBinaryArray, labels: NDArray[np.int32], count: int) -> bool:
    sizes = np.bincount(labels, minlength=count)
    if sizes.min() < 3 or sizes.min() < sizes.max():
        return False

    def stems(label: int) -> list[str]:
        names = each_name(take_rows(paths, np.flatnonzero(labels == label)))
        return sorted(posixpath.splitext(name.partition("/")[2])[0] for name in names)

    first = stems(0)
    return not _are_counted(first) and all(stems(label) == first for label in range(1, count))


def _are_counted(names: Sequence[str]) -> bool:
    """Whether the names only count up, as they do in each class folder of many datasets."""
    numbers = [int(digits[-1][-18:]) for name in names if (digits := re.findall("[0-9]+", name))]
    return len(numbers) == len(names) and max(numbers) - min(numbers) < 2 * len(numbers)
